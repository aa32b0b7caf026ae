//! Creating, changing and deleting users and service accounts, which together are called members.
//!
//! A [`Subject`] is the part of a member that administrators set. Each member has a home scope,
//! whose administrators manage them. That is separate from the scopes in which they have rules.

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
    ClusterId, State, SubjectId, Transaction, assets,
    names::{
        check_count, check_name, check_text, check_user_name, list_first_names, missing, taken,
    },
    nodes,
    outcome::result,
};

const MAX_MEMBERS: usize = 100_000;
const MAX_SUPPLEMENTAL_GROUPS: usize = 256;

/// Returns the noun whose permissions guard users or service accounts.
pub(super) fn member_noun(kind: EntityType) -> Noun {
    if kind == EntityType::User { Noun::Users } else { Noun::ServiceAccount }
}

pub(super) fn result_for(member: &Member, outcome: Outcome) -> ActionResult {
    let kind = if member.is_user { "User" } else { "ServiceAccount" };
    result(kind, &member.name, member.subject.id, outcome)
}

/// Finds a member whom the caller may see. Letter case is ignored, as it is in e-mail addresses.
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

/// Returns the home scope for a new member, and checks that the caller may create one there. If
/// `scope` is empty, the home is the scope that contains every other scope in which the caller may
/// create members.
pub(super) fn home_for(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    scope: &str,
) -> Result<Place, Refusal> {
    let permission = Permission(member_noun(kind), Verb::Create);
    grants.require_somewhere(permission)?;
    if !scope.is_empty() {
        let place = find_scope(state, grants, cluster, scope)?;
        grants.require(permission, place)?;
        return Ok(place);
    }
    let widest = grants
        .places_with(permission)
        .find(|place| grants.places_with(permission).all(|other| place.contains(other)));
    widest.ok_or_else(|| {
        Refusal::invalid("you may create it in several scopes; name one").within("scope")
    })
}

/// Makes the checks that need no state.
pub(crate) fn check_form(kind: EntityType, apply: &ApplySubject) -> Result<(), Refusal> {
    if !apply.scope.is_empty() {
        Scope::read(&apply.scope).map_err(|refusal| refusal.within("scope"))?;
    }
    check_subject(kind, &subject_of(apply))
}

/// Returns the subject that a manifest describes, without its id or its home scope.
fn subject_of(apply: &ApplySubject) -> Subject {
    Subject {
        id: 0,
        name: apply.name.to_lowercase(),
        scope_id: 0,
        sso: apply.sso,
        disabled: apply.disabled.unwrap_or(false),
        placeholder: false,
        first_name: apply.first_name.clone(),
        last_name: apply.last_name.clone(),
        description: apply.description.clone(),
        uid: apply.uid,
        gid: apply.gid,
        supplemental_groups: apply.supplemental_groups.clone(),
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
    check_text(&subject.first_name).map_err(|refusal| refusal.within("firstName"))?;
    check_text(&subject.last_name).map_err(|refusal| refusal.within("lastName"))?;
    check_text(&subject.description).map_err(|refusal| refusal.within("description"))?;
    check_ids(subject.uid, subject.gid, &subject.supplemental_groups)
}

/// Checks Unix ids. 0 is root, and `u32::MAX` means "no id" to the kernel, so both are refused.
pub(super) fn check_ids(uid: Option<u32>, gid: Option<u32>, groups: &[u32]) -> Result<(), Refusal> {
    check_count(groups.len(), MAX_SUPPLEMENTAL_GROUPS, "supplemental groups")?;
    for (field, ids) in
        [("uid", uid.as_slice()), ("gid", gid.as_slice()), ("supplementalGroups", groups)]
    {
        if ids.contains(&0) || ids.contains(&u32::MAX) {
            let problem = format!("nobody may be root; give a number from 1 to {}", u32::MAX - 1);
            return Err(Refusal::invalid(problem).within(field));
        }
    }
    Ok(())
}

/// Creates a member, or replaces the subject of the one that has the name.
pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    apply: &ApplySubject,
) -> Result<ActionResult, Refusal> {
    let mut subject = subject_of(apply);
    if let Ok(old) = find_member(&tx.state, grants, kind, &apply.name) {
        subject.id = old.subject.id;
        subject.scope_id = old.subject.scope_id;
        // Applying old manifests again must not let in someone who was disabled in an emergency.
        subject.disabled = apply.disabled.unwrap_or(old.subject.disabled);
        return change(tx, grants, cluster, &old, subject, &apply.scope, Departure::default());
    }
    subject.scope_id = home_for(&tx.state, grants, cluster, kind, &apply.scope)?.id();
    authorize_unix_ids(grants, &Subject::default(), &subject)?;
    let member = create(tx, kind, subject)?;
    Ok(result_for(&member, Outcome::Created))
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
    let event =
        if kind == EntityType::User { Kind::UserCreated } else { Kind::ServiceAccountCreated };
    tx.emit(event(Subject { id, ..subject }))?;
    Ok(tx.state.member(SubjectId(id))?.clone())
}

/// Changes the fields that `update` specifies, and keeps the others.
pub(crate) fn update(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    update: &UpdateSubject,
) -> Result<ActionResult, Refusal> {
    let old = find_member(&tx.state, grants, kind, &update.name)?;
    let is_disabling = update.disabled == Some(true);
    if !is_disabling && (update.stop_workloads || update.keep_endpoints) {
        return Err(Refusal::invalid(
            "stopWorkloads and keepEndpoints go with `disabled: true`; add that, or leave them out",
        ));
    }
    let departure =
        Departure { stop_workloads: update.stop_workloads, keep_endpoints: update.keep_endpoints };
    let new = patched(old.subject.clone(), update.clone());
    let mut result = change(tx, grants, cluster, &old, new, &update.scope, departure)?;
    // Disabling a member who is already disabled lists their workloads once more. It is also how an
    // administrator stops those workloads later.
    if is_disabling && old.subject.disabled {
        result.notes = departure.carry_out(tx, grants, &old)?;
    }
    Ok(result)
}

fn patched(mut subject: Subject, update: UpdateSubject) -> Subject {
    if update.clear_ids {
        subject.uid = None;
        subject.gid = None;
        subject.supplemental_groups.clear();
    }
    if !update.supplemental_groups.is_empty() {
        subject.supplemental_groups = update.supplemental_groups;
    }
    Subject {
        disabled: update.disabled.unwrap_or(subject.disabled),
        first_name: update.first_name.unwrap_or(subject.first_name),
        last_name: update.last_name.unwrap_or(subject.last_name),
        description: update.description.unwrap_or(subject.description),
        uid: update.uid.or(subject.uid),
        gid: update.gid.or(subject.gid),
        placeholder: false,
        ..subject
    }
}

/// Replaces a member's subject with `new`. A `scope` that is not empty becomes their home scope.
fn change(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    old: &Member,
    mut new: Subject,
    scope: &str,
    departure: Departure,
) -> Result<ActionResult, Refusal> {
    check_subject(old.entity_type(), &new)?;
    if new.sso != old.subject.sso {
        let problem = "a user cannot change between local and single sign-on; delete them, and \
                       create them again";
        return Err(Refusal::conflict(problem).within("sso"));
    }
    if !scope.is_empty() && find_scope(&tx.state, grants, cluster, scope)?.id() != new.scope_id {
        new.scope_id = home_for(&tx.state, grants, cluster, old.entity_type(), scope)?.id();
    }
    authorize_unix_ids(grants, &old.subject, &new)?;
    if new == old.subject {
        return Ok(result_for(old, Outcome::Unchanged));
    }
    let mut result = result_for(old, Outcome::Updated);
    if new.disabled && !old.subject.disabled {
        result.notes = departure.carry_out(tx, grants, old)?;
        result.notes.extend(nodes::delete_tokens_of(tx, new.id)?);
    }
    tx.emit(update_event(old, new))?;
    Ok(result)
}

/// Requires `users:update` in the whole account if the Unix ids differ between the two subjects.
/// Those ids give access to files on shared storage, which belongs to no single scope.
pub(super) fn authorize_unix_ids(
    grants: &Grants,
    old: &Subject,
    new: &Subject,
) -> Result<(), Refusal> {
    let permission = Permission(Noun::Users, Verb::Update);
    let unchanged = old.uid == new.uid
        && old.gid == new.gid
        && old.supplemental_groups == new.supplemental_groups;
    if unchanged || grants.allows(permission, Place::ACCOUNT) {
        return Ok(());
    }
    Err(grants.lacking(&format!(
        "the permission {permission} in account, which is needed to set a UID or GID, or the \
         secret of someone who has one"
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
        let note = "they can sign in again, with what their groups hold; to stop that, disable \
                    them instead";
        notes.push(note.into());
    }
    Ok(ActionResult { notes, ..result_for(&member, Outcome::Deleted) })
}

/// Deletes a member with their credentials, rules, join tokens and keys. Returns notes on those.
pub(super) fn remove(tx: &mut Transaction, member: &Member) -> Result<Vec<String>, Refusal> {
    let id = member.subject.id;
    let before = tx.state.access.clone();
    let credential_notes = assets::delete_all_in(tx, id)?;
    let mut notes = Vec::new();
    notes.extend(rules::delete_all(tx, before.rules_of(Holder::Member(SubjectId(id))))?);
    notes.extend(nodes::delete_tokens_of(tx, id)?);
    notes.extend(credential_notes);
    keys::delete_all(tx, id)?;
    // A placeholder user, who existed only to hold rules, was deleted with the last of them.
    if tx.state.access.members.contains_key(&SubjectId(id)) {
        let event = if member.is_user { Kind::UserDeleted } else { Kind::ServiceAccountDeleted };
        tx.emit(event(Id { id }))?;
    }
    Ok(notes)
}

/// Moves the members of a scope that is being deleted to its parent. Returns a note if it had any.
pub(super) fn move_up_from(tx: &mut Transaction, scope: u64) -> Result<Option<String>, Refusal> {
    let parent = tx.state.place_or_account(scope).parent();
    let all_members = tx.state.access.members.values();
    let members: Vec<_> =
        all_members.filter(|member| member.subject.scope_id == scope).cloned().collect();
    for member in &members {
        let moved = Subject { scope_id: parent.id(), ..member.subject.clone() };
        tx.emit(update_event(member, moved))?;
    }
    let Some(names) = list_first_names(members.iter().map(|member| &member.name)) else {
        return Ok(None);
    };
    let parent = tx.state.scope_text(parent);
    Ok(Some(format!("its users and service accounts ({names}) now belong to {parent}")))
}

fn update_event(member: &Member, subject: Subject) -> Kind {
    if member.is_user { Kind::UserUpdated(subject) } else { Kind::ServiceAccountUpdated(subject) }
}
