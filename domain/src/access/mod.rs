//! Who sent a request, and what they may do. `docs/operators/access.md` describes this for users.
//!
//! A request arrives with a login (the public key of its NATS user), which [`authenticate`] turns
//! into a [`Sender`]. The sender's access rules are collected into [`Grants`]. [`authorize_action`]
//! and [`authorize_question`] then check those against the permission that the request requires.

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
pub use rules::{FIRST_ADMINISTRATOR, install_administrator};
use serde::{Deserialize, Serialize};

use crate::{Corrupt, NodeId, State, SubjectId, Time};

/// The authenticated sender of a request.
#[derive(Clone, Debug)]
pub struct Sender {
    pub actor: Actor,
    /// `None` for the control service and the simulator, which act without a login.
    pub login: Option<Arc<Login>>,
    /// The request's W3C `traceparent`, if it is traced.
    pub trace_parent: Option<Arc<str>>,
}

impl Sender {
    pub const CONTROL: Self = Self::new(ActorType::Control, 0);

    pub const fn new(kind: ActorType, id: u64) -> Self {
        Self { actor: Actor { r#type: kind as i32, id }, login: None, trace_parent: None }
    }

    /// Whether the rules of the sender's groups apply. They apply only under single sign-on,
    /// because only then does the identity provider keep confirming the groups.
    pub fn has_groups(&self) -> bool {
        self.login.as_ref().is_some_and(|login| login.method() == SignInMethod::Sso)
    }

    /// Returns the address to record with the sender's events. An agent's is left out, because each
    /// of its many reports would repeat it.
    pub fn origin(&self) -> Option<Origin> {
        let login = self.login.as_ref()?;
        if self.node().is_some() || login.address.is_empty() {
            return None;
        }
        Some(Origin { address: login.address.clone(), ..Origin::default() })
    }

    /// Returns the sender's node, if the sender is an agent.
    pub fn node(&self) -> Option<NodeId> {
        match self.actor.r#type() {
            ActorType::Node => Some(NodeId(self.actor.id)),
            _ => None,
        }
    }
}

/// The part of the state that decides who may sign in and what they may do.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    pub members: OrdMap<SubjectId, Arc<Member>>,
    pub keys: OrdMap<u64, Arc<Key>>,
    /// The custom roles. The predefined ones are in [`PREDEFINED_ROLES`].
    pub roles: OrdMap<u64, Arc<Role>>,
    pub rules: OrdMap<u64, Arc<AccessRule>>,
    /// An index of `rules`, as pairs of a holder and a rule's id.
    rules_by_holder: OrdSet<(Holder, u64)>,
    /// An index of `rules`, as pairs of a scope's id and a rule's id.
    rules_by_scope: OrdSet<(u64, u64)>,
    /// The logins, by public key.
    pub logins: OrdMap<String, Arc<Login>>,
    /// An index of `logins`, as pairs of an actor's id and a public key.
    logins_by_actor: OrdSet<(u64, String)>,
    /// The join tokens. A node's agent enrolls itself with one. A token's `uses` counts the uses
    /// that it has left.
    pub join_tokens: OrdMap<u64, Arc<JoinToken>>,
    /// Everything that will expire, soonest first.
    expiring: OrdSet<(Time, Expiring)>,
    pub provider: Option<Arc<Provider>>,
    pub settings: Arc<AccountSettings>,
    /// The public key to which secrets are encrypted before they are stored.
    pub sealing_key: Arc<str>,
    /// Increases whenever anyone's permissions could have changed.
    pub version: u64,
}

/// A user or a service account.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub subject: Subject,
    pub name: Arc<str>,
    pub is_user: bool,
    /// The hash of the user's password, or of the service account's client secret.
    pub secret: Option<SecretSet>,
    /// What the identity provider last said about the user.
    pub claims: Option<Claims>,
    pub last_sign_in_at: Option<Time>,
}

/// A user's access key, with which a program signs in as that user.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub key: AccessKey,
    pub last_used_at: Option<Time>,
}

/// The account's OpenID Connect identity provider.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provider {
    pub id: u64,
    pub settings: IdentityProviderSettings,
    pub secret: Option<Sealed>,
}

/// The member or the group to whom an access rule gives its role.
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
        let kind = if self.is_user { ActorType::User } else { ActorType::ServiceAccount };
        Actor { r#type: kind.into(), id: self.subject.id }
    }

    fn entity_type(&self) -> EntityType {
        if self.is_user { EntityType::User } else { EntityType::ServiceAccount }
    }

    fn noun(&self) -> Noun {
        subjects::member_noun(self.entity_type())
    }

    pub fn groups(&self) -> &[String] {
        self.claims.as_ref().map_or(&[], |claims| &claims.groups)
    }

    /// Returns the holders whose rules apply to this member: the member, and optionally its groups.
    pub fn holders(&self, with_groups: bool) -> impl Iterator<Item = Holder> {
        let groups = if with_groups { self.groups() } else { &[] };
        let member = Holder::Member(SubjectId(self.subject.id));
        std::iter::once(member).chain(groups.iter().cloned().map(Holder::Group))
    }

    /// Returns the member's `subject` (the fields that administrators set), with the identity
    /// provider's claims in each field that no administrator has set.
    pub fn profile(&self) -> Subject {
        let mut profile = self.subject.clone();
        let Some(claims) = &self.claims else { return profile };
        profile.uid = profile.uid.or(claims.uid);
        profile.gid = profile.gid.or(claims.gid);
        if profile.first_name.is_empty() {
            profile.first_name.clone_from(&claims.first_name);
        }
        if profile.last_name.is_empty() {
            profile.last_name.clone_from(&claims.last_name);
        }
        if profile.supplemental_groups.is_empty() {
            profile.supplemental_groups.clone_from(&claims.supplemental_groups);
        }
        profile
    }
}

impl Access {
    pub fn rules_of(&self, holder: Holder) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.rules_by_holder
            .range((holder.clone(), 0)..=(holder, u64::MAX))
            .filter_map(|(_, id)| self.rules.get(id))
    }

    /// Returns the rules of the member and of all its groups.
    fn rules_of_member(&self, member: &Member) -> impl Iterator<Item = &Arc<AccessRule>> {
        member.holders(true).flat_map(|holder| self.rules_of(holder))
    }

    /// Returns the rules in exactly this scope, and not those in the scopes beneath it.
    pub fn rules_in(&self, scope: u64) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.rules_by_scope
            .range((scope, 0)..=(scope, u64::MAX))
            .filter_map(|(_, id)| self.rules.get(id))
    }

    pub fn logins_of(&self, actor: u64) -> impl Iterator<Item = &Arc<Login>> {
        self.logins_by_actor
            .range((actor, String::new())..(actor + 1, String::new()))
            .filter_map(|(_, login)| self.logins.get(login))
    }
}

impl State {
    pub fn member(&self, id: SubjectId) -> Result<&Arc<Member>, Corrupt> {
        self.access.members.get(&id).ok_or(Corrupt::Missing("subject", id.0))
    }

    /// Finds a user or a service account. They share one namespace, so that a name in the history
    /// is enough to say who acted.
    pub(crate) fn member_named(&self, name: &str) -> Option<&Arc<Member>> {
        let user_id = self.names.get(EntityType::User, 0, name);
        let id = user_id.or_else(|| self.names.get(EntityType::ServiceAccount, 0, name))?;
        self.access.members.get(&SubjectId(id))
    }

    /// Returns the name of a member or a node. Any other actor is named after its type.
    pub fn name_of(&self, actor: Actor) -> Arc<str> {
        if let Some(member) = self.access.members.get(&SubjectId(actor.id)) {
            member.name.clone()
        } else if let Some(node) = self.nodes.get(&NodeId(actor.id)) {
            node.name.clone()
        } else {
            actor.r#type().word().into()
        }
    }
}
