//! Creating, changing and deleting users and service accounts.

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, ApplySubject, EntityType, Id, Outcome, Refusal, Subject, UpdateSubject,
    change::Kind,
};

use super::{
    Grants, Holder, Member, Noun, Permission, Place, Scope, Verb, departure::Departure, find_scope,
    keys, rules,
};
use crate::{
    ClusterId, State, SubjectId, Transaction, name_some,
    names::{check_count, check_name, check_text, check_user_name, missing, taken},
    nodes,
    outcome::result,
};

const MAX_MEMBERS: usize = 100_000;
const MAX_SUPPLEMENTAL_GROUPS: usize = 256;

pub(super) fn kind_word(member: &Member) -> &'static str {
    if member.is_user { "User" } else { "ServiceAccount" }
}

/// Names are in lower case, as e-mail addresses are compared.
pub(super) fn find_member(
    state: &State,
    grants: &Grants,
    kind: EntityType,
    name: &str,
) -> Result<Arc<Member>, Refusal> {
    let name = name.to_lowercase();
    let id = SubjectId(grants.find(state, kind, 0, &name)?);
    state.access.members.get(&id).cloned().ok_or_else(|| missing(kind, &name))
}

/// The scope that a new one belongs to, if the caller may create it there.
pub(super) fn home_for(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    scope: &str,
) -> Result<Place, Refusal> {
    let permission = Permission(
        if kind == EntityType::User { Noun::Users } else { Noun::ServiceAccount },
        Verb::Create,
    );
    grants.require_somewhere(permission)?;
    if !scope.is_empty() {
        let place = find_scope(state, grants, cluster, scope)?;
        return grants.require(permission, place).map(|()| place);
    }
    let widest = grants
        .places_with(permission)
        .find(|place| grants.places_with(permission).all(|other| place.contains(other)));
    widest.ok_or_else(|| {
        Refusal::invalid("you may create it in several scopes; name one").within("scope")
    })
}

pub(crate) fn check_form(kind: EntityType, apply: &ApplySubject) -> Result<(), Refusal> {
    if !apply.scope.is_empty() {
        Scope::read(&apply.scope).map_err(|refusal| refusal.within("scope"))?;
    }
    check_subject(kind, &subject_of(apply))
}

fn subject_of(apply: &ApplySubject) -> Subject {
    let ApplySubject {
        name,
        sso,
        disabled,
        first_name,
        last_name,
        description,
        uid,
        gid,
        supplemental_groups,
        ..
    } = apply.clone();
    let name = name.to_lowercase();
    Subject {
        id: 0,
        name,
        scope_id: 0,
        sso,
        disabled: disabled.unwrap_or(false),
        placeholder: false,
        first_name,
        last_name,
        description,
        uid,
        gid,
        supplemental_groups,
    }
}

fn check_subject(kind: EntityType, subject: &Subject) -> Result<(), Refusal> {
    if kind == EntityType::User {
        check_user_name(&subject.name)?;
    } else {
        check_name(&subject.name)?;
        if subject.sso || !subject.first_name.is_empty() || !subject.last_name.is_empty() {
            return Err(Refusal::invalid(
                "only a user has sso, firstName or lastName; leave those out",
            ));
        }
    }
    let texts = [
        ("firstName", &subject.first_name),
        ("lastName", &subject.last_name),
        ("description", &subject.description),
    ];
    texts
        .into_iter()
        .try_for_each(|(field, text)| check_text(text).map_err(|refusal| refusal.within(field)))?;
    check_ids(subject.uid, subject.gid, &subject.supplemental_groups)
}

/// The largest id means "none" to the kernel.
pub(super) fn check_ids(uid: Option<u32>, gid: Option<u32>, groups: &[u32]) -> Result<(), Refusal> {
    check_count(groups.len(), MAX_SUPPLEMENTAL_GROUPS, "supplemental groups")?;
    for (field, ids) in
        [("uid", uid.as_slice()), ("gid", gid.as_slice()), ("supplementalGroups", groups)]
    {
        if ids.iter().any(|id| [0, u32::MAX].contains(id)) {
            let problem = format!("nobody may be root; give a number from 1 to {}", u32::MAX - 1);
            return Err(Refusal::invalid(problem).within(field));
        }
    }
    Ok(())
}

pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    apply: &ApplySubject,
) -> Result<ActionResult, Refusal> {
    let stated = subject_of(apply);
    if let Ok(old) = find_member(&tx.state, grants, kind, &apply.name) {
        // Applying a repository again must not let back in someone who was shut out in a hurry.
        let disabled = apply.disabled.unwrap_or(old.subject.disabled);
        let new =
            Subject { id: old.subject.id, scope_id: old.subject.scope_id, disabled, ..stated };
        return change(tx, grants, cluster, &old, new, &apply.scope, Departure::default());
    }
    let scope_id = home_for(&tx.state, grants, cluster, kind, &apply.scope)?.id();
    require_for_ids(grants, &Subject::default(), &stated)?;
    let member = create(tx, kind, Subject { scope_id, ..stated })?;
    Ok(result(kind_word(&member), &member.name, member.subject.id, Outcome::Created))
}

pub(super) fn create(
    tx: &mut Transaction,
    kind: EntityType,
    subject: Subject,
) -> Result<Arc<Member>, Refusal> {
    check_subject(kind, &subject)?;
    if tx.state.member_named(&subject.name).is_some() {
        return Err(taken(&subject.name));
    }
    check_count(tx.state.access.members.len() + 1, MAX_MEMBERS, "users and service accounts")?;
    let id = tx.state.next_id();
    let created =
        if kind == EntityType::User { Kind::UserCreated } else { Kind::ServiceAccountCreated };
    tx.emit(created(Subject { id, ..subject }))?;
    Ok(tx.state.member(SubjectId(id))?.clone())
}

pub(crate) fn update(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    update: &UpdateSubject,
) -> Result<ActionResult, Refusal> {
    let old = find_member(&tx.state, grants, kind, &update.name)?;
    let (mut new, update) = (old.subject.clone(), update.clone());
    if update.clear_ids {
        (new.uid, new.gid, new.supplemental_groups) = Default::default();
    }
    if !update.supplemental_groups.is_empty() {
        new.supplemental_groups = update.supplemental_groups;
    }
    let new = Subject {
        disabled: update.disabled.unwrap_or(new.disabled),
        first_name: update.first_name.unwrap_or(new.first_name),
        last_name: update.last_name.unwrap_or(new.last_name),
        description: update.description.unwrap_or(new.description),
        uid: update.uid.or(new.uid),
        gid: update.gid.or(new.gid),
        placeholder: false,
        ..new
    };
    let departure =
        Departure { stop_workloads: update.stop_workloads, keep_endpoints: update.keep_endpoints };
    if update.disabled != Some(true) && (departure.stop_workloads || departure.keep_endpoints) {
        return Err(Refusal::invalid(
            "stopWorkloads and keepEndpoints go with `disabled: true`; add that, or leave them out",
        ));
    }
    let mut result = change(tx, grants, cluster, &old, new, &update.scope, departure)?;
    // Disabling again lists their work again, and is the way to stop it later.
    if update.disabled == Some(true) && old.subject.disabled {
        result.notes = departure.carry_out(tx, grants, &old)?;
    }
    Ok(result)
}

fn change(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    old: &Member,
    mut new: Subject,
    scope: &str,
    departure: Departure,
) -> Result<ActionResult, Refusal> {
    let kind = if old.is_user { EntityType::User } else { EntityType::ServiceAccount };
    check_subject(kind, &new)?;
    if new.sso != old.subject.sso {
        let problem = "a user cannot change between local and single sign-on; delete them, and create them again";
        return Err(Refusal::conflict(problem).within("sso"));
    }
    if !scope.is_empty() && find_scope(&tx.state, grants, cluster, scope)?.id() != new.scope_id {
        new.scope_id = home_for(&tx.state, grants, cluster, kind, scope)?.id();
    }
    require_for_ids(grants, &old.subject, &new)?;
    let mut result = result(kind_word(old), &old.name, new.id, Outcome::Unchanged);
    if new != old.subject {
        result.set_result(Outcome::Updated);
        if new.disabled && !old.subject.disabled {
            result.notes = departure.carry_out(tx, grants, old)?;
            result.notes.extend(nodes::delete_tokens_of(tx, new.id)?);
        }
        tx.emit(updated(old, new))?;
    }
    Ok(result)
}

/// A UID opens files on shared storage, which belongs to no one scope.
pub(super) fn require_for_ids(
    grants: &Grants,
    old: &Subject,
    new: &Subject,
) -> Result<(), Refusal> {
    let permission = Permission(Noun::Users, Verb::Update);
    let same = (old.uid, old.gid, &old.supplemental_groups)
        == (new.uid, new.gid, &new.supplemental_groups);
    if same || grants.allows(permission, Place::ACCOUNT) {
        return Ok(());
    }
    Err(grants.lacking(&format!(
        "the permission {permission} in account, which anything to do with a UID or GID takes"
    )))
}

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    kind: EntityType,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let member = find_member(&tx.state, grants, kind, name)?;
    let mut notes = Departure::default().carry_out(tx, grants, &member)?;
    notes.extend(remove(tx, &member)?);
    if member.subject.sso {
        notes.push("they can sign in again, with what their groups hold; to stop that, disable them instead".into());
    }
    Ok(ActionResult {
        notes,
        ..result(kind_word(&member), &member.name, member.subject.id, Outcome::Deleted)
    })
}

/// Returns notes on what went with it.
pub(super) fn remove(tx: &mut Transaction, member: &Member) -> Result<Vec<String>, Refusal> {
    let (id, access) = (member.subject.id, tx.state.access.clone());
    let credentials = crate::assets::delete_all_in(tx, id)?;
    let rules = rules::delete_all(tx, access.rules_of(Holder::Member(SubjectId(id))))?;
    let tokens = nodes::delete_tokens_of(tx, id)?;
    keys::delete_all(tx, id)?;
    // A user who was only there to hold rules has gone with the last of them.
    if tx.state.access.members.contains_key(&SubjectId(id)) {
        tx.emit(if member.is_user {
            Kind::UserDeleted(Id { id })
        } else {
            Kind::ServiceAccountDeleted(Id { id })
        })?;
    }
    Ok(rules.into_iter().chain(tokens).chain(credentials).collect())
}

/// Gives the users and service accounts of a scope that is being deleted to the scope above it.
pub(super) fn move_up_from(tx: &mut Transaction, scope: u64) -> Result<Option<String>, Refusal> {
    let (access, above) = (tx.state.access.clone(), tx.state.place_or_account(scope).parent());
    let members = || access.members.values().filter(|member| member.subject.scope_id == scope);
    members().try_for_each(|member| {
        tx.emit(updated(member, Subject { scope_id: above.id(), ..member.subject.clone() }))
    })?;
    let names = name_some(members().map(|member| &member.name));
    Ok(names.map(|names| {
        format!(
            "its users and service accounts ({names}) now belong to {}",
            tx.state.scope_text(above)
        )
    }))
}

fn updated(member: &Member, subject: Subject) -> Kind {
    if member.is_user { Kind::UserUpdated(subject) } else { Kind::ServiceAccountUpdated(subject) }
}
