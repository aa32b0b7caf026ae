//! Creating and deleting access rules. A rule gives a user, a service account or a group a role in
//! a scope. Nobody can create or delete a rule that gives more than they hold themselves.
//!
//! This module also makes sure that the account always has an administrator who can sign in.

use std::sync::Arc;

use allot_bus_schemas::{
    AccessRule, ActionResult, ApplyAccessRule, EntityType, Id, Login, Outcome, PredefinedRole,
    Refusal, SignInMethod, Subject, change::Kind,
};

use super::{Access, Grants, Holder, Member, Place, RoleOf, Scope, find_scope, subjects};
use crate::{
    ClusterId, State, SubjectId, Transaction, assets,
    names::{check_count, check_text, id_in},
    outcome::result,
};

const MAX_RULES: usize = 500_000;

// Deleting a subject or a scope deletes its rules too. These bounds keep such a deletion small
// enough for one commit.
const MAX_RULES_PER_SUBJECT: usize = 1_000;
const MAX_RULES_PER_SCOPE: usize = 4_000;

pub const FIRST_ADMINISTRATOR: &str = "admin";

/// Makes the checks that need no state.
pub(crate) fn check_form(apply: &ApplyAccessRule) -> Result<(), Refusal> {
    let holders = [&apply.user, &apply.group, &apply.service_account];
    if holders.iter().filter(|name| !name.is_empty()).count() != 1 {
        return Err(Refusal::invalid(
            "a rule is for one subject; give one of user, group and serviceAccount",
        ));
    }
    if apply.role.is_empty() {
        let problem = "it is missing; `allot role list` shows the roles";
        return Err(Refusal::invalid(problem).within("role"));
    }
    check_text(&apply.group).map_err(|refusal| refusal.within("group"))?;
    Scope::read(&apply.scope).map_err(|refusal| refusal.within("scope"))?;
    Ok(())
}

/// Requires the caller to hold everything that the role gives in this place.
fn require_permissions_of(
    state: &State,
    grants: &Grants,
    role: RoleOf<'_>,
    place: Place,
) -> Result<(), Refusal> {
    let Some(missing) = grants.shortfall(role.permissions(), place) else { return Ok(()) };
    let scope = state.scope_text(place);
    Err(grants.lacking(&format!("{missing} in {scope}, which the role {} gives", role.name())))
}

/// Creates the rule, unless an identical one exists.
pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    apply: &ApplyAccessRule,
) -> Result<ActionResult, Refusal> {
    check_form(apply)?;
    let before = tx.state.clone();
    let place = find_scope(&before, grants, cluster, &apply.scope)?;
    let role = RoleOf::named(&before, &apply.role).map_err(|refusal| refusal.within("role"))?;
    require_permissions_of(&before, grants, role, place)?;

    let mut notes = Vec::new();
    let mut rule =
        AccessRule { group: apply.group.clone(), scope_id: place.id(), ..AccessRule::default() };
    match role {
        RoleOf::Predefined(role) => rule.set_predefined_role(role),
        RoleOf::Custom(role) => rule.role_id = role.id,
    }
    if !apply.service_account.is_empty() {
        let name = &apply.service_account;
        let account = subjects::find_member(&before, grants, EntityType::ServiceAccount, name)
            .map_err(|refusal| refusal.within("serviceAccount"))?;
        rule.subject_id = account.subject.id;
    } else if !apply.user.is_empty() {
        rule.subject_id = find_or_create_user(tx, &apply.user, &mut notes)
            .map_err(|refusal| Refusal { field: "user".into(), ..refusal })?;
    }

    for existing in before.access.rules_of(Holder::of(&rule)) {
        if (AccessRule { id: 0, ..AccessRule::clone(existing) }) == rule {
            return Ok(result_for(&before, existing, Outcome::Unchanged));
        }
    }
    if role.is_disabled() {
        let problem = format!("the role {} is disabled; enable it, or choose another", role.name());
        return Err(Refusal::conflict(problem).within("role"));
    }
    check_rule_counts(&before.access, &rule)?;
    notes.extend(secret_warning(&before, &rule, place));
    rule.id = tx.state.next_id();
    let result = ActionResult { notes, ..result_for(&tx.state, &rule, Outcome::Created) };
    tx.emit(Kind::AccessRuleCreated(rule))?;
    Ok(result)
}

fn check_rule_counts(access: &Access, new: &AccessRule) -> Result<(), Refusal> {
    let of_subject = access.rules_of(Holder::of(new)).count();
    check_count(of_subject + 1, MAX_RULES_PER_SUBJECT, "access rules of one subject")?;
    let in_scope = access.rules_in(new.scope_id).count();
    check_count(in_scope + 1, MAX_RULES_PER_SCOPE, "access rules in one scope")?;
    check_count(access.rules.len() + 1, MAX_RULES, "access rules")
}

/// Warns about a rule outside its holder's home scope, the scope whose administrators manage the
/// holder. Those administrators may have set the holder's secret, and could then use the rule
/// themselves.
fn secret_warning(state: &State, rule: &AccessRule, place: Place) -> Option<String> {
    let holder = state.access.members.get(&SubjectId(rule.subject_id))?;
    if holder.subject.sso || state.place_or_account(holder.subject.scope_id).contains(place) {
        return None;
    }
    Some(format!(
        "warning: {} signs in with a secret, and belongs to a scope that this rule reaches beyond; \
         if its administrators may know the secret, replace it",
        holder.name
    ))
}

/// Returns the id of the named user. A rule may name any user, even one whom the caller cannot
/// otherwise see. An e-mail address that has yet to sign in through the identity provider gets a
/// placeholder user to hold the rule.
fn find_or_create_user(
    tx: &mut Transaction,
    name: &str,
    notes: &mut Vec<String>,
) -> Result<u64, Refusal> {
    let name = name.to_lowercase();
    let found = tx.state.find(EntityType::User, 0, &name);
    let could_use_sso = tx.state.access.provider.is_some() && name.contains('@');
    if found.is_ok() || !could_use_sso {
        return found;
    }
    notes.push(format!(
        "{name} has not signed in yet; the rule is for whoever the identity provider gives that \
         address"
    ));
    let placeholder = Subject { name, sso: true, placeholder: true, ..Subject::default() };
    Ok(subjects::create(tx, EntityType::User, placeholder)?.subject.id)
}

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    id: &str,
) -> Result<ActionResult, Refusal> {
    let before = tx.state.clone();
    let rule = id_in(EntityType::AccessRule, id, |id| before.access.rules.get(&id))?;
    if let Some(role) = RoleOf::rule(&before, rule) {
        require_permissions_of(&before, grants, role, before.place_or_account(rule.scope_id))?;
    }
    remove(tx, rule)?;
    Ok(result_for(&before, rule, Outcome::Deleted))
}

/// Deletes a rule. A placeholder user who has never signed in is deleted with their last rule.
fn remove(tx: &mut Transaction, rule: &AccessRule) -> Result<(), Refusal> {
    tx.emit(Kind::AccessRuleDeleted(Id { id: rule.id }))?;
    let access = &tx.state.access;
    let holder = access.members.get(&SubjectId(rule.subject_id));
    if holder.is_some_and(|holder| holder.subject.placeholder && holder.claims.is_none())
        && access.rules_of(Holder::of(rule)).next().is_none()
    {
        tx.emit(Kind::UserDeleted(Id { id: rule.subject_id }))?;
    }
    Ok(())
}

/// Deletes the rules of something that is being deleted. Returns a note if there were any.
pub(crate) fn delete_all<'a>(
    tx: &mut Transaction,
    rules: impl Iterator<Item = &'a Arc<AccessRule>>,
) -> Result<Option<String>, Refusal> {
    let mut count = 0;
    for rule in rules {
        remove(tx, rule)?;
        count += 1;
    }
    if count == 0 {
        return Ok(None);
    }
    Ok(Some(format!("access rules deleted with it: {count}")))
}

/// Empties a scope that is being deleted: deletes its rules and assets, and moves its users and
/// service accounts to the parent scope. Returns notes on what became of them.
pub(crate) fn leave_scope(tx: &mut Transaction, scope: u64) -> Result<Vec<String>, Refusal> {
    let before = tx.state.access.clone();
    let mut notes = Vec::new();
    notes.extend(delete_all(tx, before.rules_in(scope))?);
    notes.extend(assets::delete_all_in(tx, scope)?);
    notes.extend(subjects::move_up_from(tx, scope)?);
    Ok(notes)
}

fn result_for(state: &State, rule: &AccessRule, outcome: Outcome) -> ActionResult {
    let holder = match state.access.members.get(&SubjectId(rule.subject_id)) {
        Some(member) => member.name.to_string(),
        None => format!("group {}", rule.group),
    };
    let role = RoleOf::rule(state, rule).map_or("", RoleOf::name);
    let scope = state.scope_text(state.place_or_account(rule.scope_id));
    result("AccessRule", &format!("{holder} as {role} in {scope}"), rule.id, outcome)
}

/// Whether the rule makes its holder a system administrator of the whole account.
fn administers_account(rule: &AccessRule) -> bool {
    rule.scope_id == 0 && rule.predefined_role() == PredefinedRole::SystemAdministrator
}

fn is_administrator(access: &Access, member: &Member) -> bool {
    let holder = Holder::Member(SubjectId(member.subject.id));
    access.rules_of(holder).any(|rule| administers_account(rule))
}

/// Whether some user can sign in without the identity provider, and then repair anything.
fn has_local_administrator(access: &Access) -> bool {
    let rules = access.rules_in(0).filter(|rule| administers_account(rule));
    let mut members = rules.filter_map(|rule| access.members.get(&SubjectId(rule.subject_id)));
    members.any(|member| member.is_user && has_lasting_credential(access, member))
}

/// Whether the member is enabled, and has a password or a login (a NATS public key) that does not
/// expire.
fn has_lasting_credential(access: &Access, member: &Member) -> bool {
    if member.subject.disabled {
        return false;
    }
    member.secret.as_ref().is_some_and(|secret| secret.expires_at.is_none())
        || access.logins_of(member.subject.id).any(|login| login.expires_at.is_none())
}

/// Refuses a change that removes the account's last local administrator.
pub(crate) fn keep_an_administrator(before: &Access, after: &Access) -> Result<(), Refusal> {
    if before.version == after.version
        || has_local_administrator(after)
        || !has_local_administrator(before)
    {
        return Ok(());
    }
    Err(Refusal::conflict(
        "that would leave no local system administrator who can sign in; keep this one and their \
         rule in the account, or first make another user one and have them set their password",
    ))
}

/// Makes sure that the user `admin` exists, is enabled, has this login and administers the account.
pub fn install_administrator(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    let admin = find_or_create_administrator(tx)?;
    if admin.subject.disabled {
        tx.emit(Kind::UserUpdated(Subject { disabled: false, ..admin.subject.clone() }))?;
    }
    if !tx.state.access.logins.contains_key(login) {
        tx.emit(Kind::LoginCreated(Login {
            login: login.into(),
            actor: Some(admin.actor()),
            method: SignInMethod::Key.into(),
            ..Login::default()
        }))?;
    }
    if !is_administrator(&tx.state.access, &admin) {
        tx.emit(Kind::AccessRuleCreated(AccessRule {
            id: tx.state.next_id(),
            subject_id: admin.subject.id,
            predefined_role: PredefinedRole::SystemAdministrator.into(),
            ..AccessRule::default()
        }))?;
    }
    Ok(())
}

fn find_or_create_administrator(tx: &mut Transaction) -> Result<Arc<Member>, Refusal> {
    if let Some(member) = tx.state.member_named(FIRST_ADMINISTRATOR).cloned() {
        if member.is_user && is_administrator(&tx.state.access, &member) {
            return Ok(member);
        }
        // Anyone who manages users could have created this member or set its password, so it is
        // replaced rather than promoted.
        subjects::remove(tx, &member)?;
    }
    let subject = Subject { name: FIRST_ADMINISTRATOR.into(), ..Subject::default() };
    subjects::create(tx, EntityType::User, subject)
}
