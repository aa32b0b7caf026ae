//! Who a login is, and what they may do. `docs/operators/access.md` teaches the rules.

pub(crate) mod apply;
mod authorize;
mod catalog;
pub mod check;
mod departure;
mod grants;
pub(crate) mod keys;
pub(crate) mod logins;
mod permissions;
mod places;
pub(crate) mod provider;
pub(crate) mod roles;
pub(crate) mod rules;
pub mod settings;
pub mod sign_in;
pub(crate) mod subjects;

use std::sync::Arc;

use allot_bus_schemas::{
    AccessKey, AccessRule, AccountSettings, Actor, ActorType, Claims, EntityType,
    IdentityProviderSettings, JoinToken, Login, Origin, Role, Sealed, SecretSet, SignInMethod,
    Subject, Word,
};
pub use authorize::{authorize_action, authorize_entry, authorize_question, authorize_volume_copy};
pub use catalog::{PERMISSION_SETS, PREDEFINED_ROLES};
pub use grants::Grants;
use imbl::{OrdMap, OrdSet};
pub use logins::{authenticate, credentials_end};
pub use permissions::{Noun, Permission, Permissions, Verb};
pub use places::{Level, Place, Scope, find_scope, scope_text};
pub use roles::RoleOf;
pub use rules::FIRST_ADMINISTRATOR;
pub use rules::install_administrator;
use serde::{Deserialize, Serialize};

use crate::{Corrupt, NodeId, State, SubjectId, Time};

/// Whoever sent a request, once the state has vouched for their login.
#[derive(Clone, Debug)]
pub struct Sender {
    pub actor: Actor,
    /// The control service and the simulator have none.
    pub login: Option<Arc<Login>>,
    /// Of this request, if it is traced.
    pub trace_parent: Option<Arc<str>>,
}

impl Sender {
    pub const CONTROL: Self = Self::new(ActorType::Control, 0);

    pub const fn new(kind: ActorType, id: u64) -> Self {
        Self { actor: Actor { r#type: kind as i32, id }, login: None, trace_parent: None }
    }

    /// Groups count only in a session that the identity provider keeps vouching for.
    pub fn has_groups(&self) -> bool {
        self.login.as_ref().is_some_and(|login| login.method() == SignInMethod::Sso)
    }

    /// Left out for an agent, whose many reports would all repeat it.
    pub fn origin(&self) -> Option<Origin> {
        let login = self
            .login
            .as_ref()
            .filter(|login| self.node().is_none() && !login.address.is_empty())?;
        Some(Origin { address: login.address.clone(), ..Origin::default() })
    }

    pub fn node(&self) -> Option<NodeId> {
        (self.actor.r#type() == ActorType::Node).then_some(NodeId(self.actor.id))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    pub members: OrdMap<SubjectId, Arc<Member>>,
    pub keys: OrdMap<u64, Arc<Key>>,
    pub roles: OrdMap<u64, Arc<Role>>,
    pub rules: OrdMap<u64, Arc<AccessRule>>,
    rules_by_holder: OrdSet<(Holder, u64)>,
    rules_by_scope: OrdSet<(u64, u64)>,
    pub logins: OrdMap<String, Arc<Login>>,
    logins_by_actor: OrdSet<(u64, String)>,
    /// With the uses that are left.
    pub join_tokens: OrdMap<u64, Arc<JoinToken>>,
    /// Soonest first.
    expiring: OrdSet<(Time, Expiring)>,
    pub provider: Option<Arc<Provider>>,
    pub settings: Arc<AccountSettings>,
    pub sealing_key: Arc<str>,
    /// Grows whenever what someone may do could have changed.
    pub version: u64,
}

/// A user or a service account.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub subject: Subject,
    pub name: Arc<str>,
    pub is_user: bool,
    /// Its password's or client secret's hash.
    pub secret: Option<SecretSet>,
    pub claims: Option<Claims>,
    pub last_sign_in_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub key: AccessKey,
    pub last_used_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Provider {
    pub id: u64,
    pub settings: IdentityProviderSettings,
    pub secret: Option<Sealed>,
}

/// Whom a rule is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    Member(SubjectId),
    Group(String),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Expiring {
    Login(String),
    Key(u64),
    JoinToken(u64),
}

impl Holder {
    pub fn of(rule: &AccessRule) -> Self {
        match rule.subject_id {
            0 => Self::Group(rule.group.clone()),
            id => Self::Member(SubjectId(id)),
        }
    }
}

impl Member {
    pub fn actor(&self) -> Actor {
        Sender::new(
            if self.is_user { ActorType::User } else { ActorType::ServiceAccount },
            self.subject.id,
        )
        .actor
    }

    fn noun(&self) -> Noun {
        if self.is_user { Noun::Users } else { Noun::ServiceAccount }
    }

    pub fn groups(&self) -> &[String] {
        self.claims.as_ref().map_or(&[], |claims| &claims.groups)
    }

    pub fn holders(&self, with_groups: bool) -> impl Iterator<Item = Holder> {
        let groups = self.groups().iter().filter(move |_| with_groups).cloned().map(Holder::Group);
        [Holder::Member(SubjectId(self.subject.id))].into_iter().chain(groups)
    }

    /// Its subject, with what the identity provider says wherever an administrator has said nothing.
    pub fn profile(&self) -> Subject {
        let (mut own, Some(claims)) = (self.subject.clone(), &self.claims) else {
            return self.subject.clone();
        };
        (own.uid, own.gid) = (own.uid.or(claims.uid), own.gid.or(claims.gid));
        for (name, claimed) in
            [(&mut own.first_name, &claims.first_name), (&mut own.last_name, &claims.last_name)]
        {
            if name.is_empty() {
                name.clone_from(claimed);
            }
        }
        if own.supplemental_groups.is_empty() {
            own.supplemental_groups.clone_from(&claims.supplemental_groups);
        }
        own
    }
}

impl Access {
    pub fn rules_of(&self, holder: Holder) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.rules_by_holder
            .range((holder.clone(), 0)..=(holder, u64::MAX))
            .filter_map(|(_, id)| self.rules.get(id))
    }

    /// Not those beneath it.
    pub fn rules_in(&self, scope: u64) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.rules_by_scope
            .range((scope, 0)..=(scope, u64::MAX))
            .filter_map(|(_, id)| self.rules.get(id))
    }

    pub fn logins_of(&self, actor: u64) -> impl Iterator<Item = &Arc<Login>> {
        let own = self.logins_by_actor.range((actor, String::new())..(actor + 1, String::new()));
        own.filter_map(|(_, login)| self.logins.get(login))
    }
}

impl State {
    pub fn member(&self, id: SubjectId) -> Result<&Arc<Member>, Corrupt> {
        self.access.members.get(&id).ok_or(Corrupt::Missing("subject", id.0))
    }

    /// Users and service accounts share their names, so that the history needs only a name to say who acted.
    pub(crate) fn member_named(&self, name: &str) -> Option<&Arc<Member>> {
        let mut kinds = [EntityType::User, EntityType::ServiceAccount].into_iter();
        self.access.members.get(&SubjectId(kinds.find_map(|kind| self.names.get(kind, 0, name))?))
    }

    pub fn name_of(&self, actor: Actor) -> Arc<str> {
        let member = self.access.members.get(&SubjectId(actor.id)).map(|member| &member.name);
        let named = member.or_else(|| self.nodes.get(&NodeId(actor.id)).map(|node| &node.name));
        named.cloned().unwrap_or_else(|| actor.r#type().word().into())
    }
}
