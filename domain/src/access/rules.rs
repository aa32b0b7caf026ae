//! Access rules: a subject has a role in a scope.

use std::sync::Arc;

use allot_bus_schemas::{
    AccessRule, ActionResult, ApplyAccessRule, EntityType, Id, Login, Outcome, PredefinedRole,
    Refusal, SignInMethod, Subject, change::Kind,
};

use super::{Access, Grants, Holder, Place, RoleOf, Scope, find_scope, subjects};
use crate::{
    ClusterId, State, SubjectId, Transaction,
    names::{check_count, check_text, id_in},
    outcome::result,
};

const MAX_RULES: usize = 500_000;

/// These keep the rules that go with a subject or a scope within one command.
const MAX_RULES_OF_ONE: usize = 1_000;
const MAX_RULES_IN_ONE: usize = 4_000;

pub const FIRST_ADMINISTRATOR: &str = "admin";

pub(crate) fn check_form(apply: &ApplyAccessRule) -> Result<(), Refusal> {
    if [&apply.user, &apply.group, &apply.service_account]
        .iter()
        .filter(|name| !name.is_empty())
        .count()
        != 1
    {
        return Err(Refusal::invalid(
            "a rule is for one subject; give one of user, group and serviceAccount",
        ));
    }
    if apply.role.is_empty() {
        return Err(
            Refusal::invalid("it is missing; `allot role list` shows the roles").within("role")
        );
    }
    check_text(&apply.group).map_err(|refusal| refusal.within("group"))?;
    Scope::read(&apply.scope).map(drop).map_err(|refusal| refusal.within("scope"))
}

fn require_all_of(
    state: &State,
    grants: &Grants,
    role: RoleOf<'_>,
    place: Place,
) -> Result<(), Refusal> {
    grants.shortfall(role.permissions(), place).map_or(Ok(()), |lacking| {
        Err(grants.lacking(&format!(
            "{lacking} in {}, which the role {} gives",
            state.scope_text(place),
            role.name()
        )))
    })
}

pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    apply: &ApplyAccessRule,
) -> Result<ActionResult, Refusal> {
    check_form(apply)?;
    let state = tx.state.clone();
    let place = find_scope(&state, grants, cluster, &apply.scope)?;
    let role = RoleOf::named(&state, &apply.role).map_err(|refusal| refusal.within("role"))?;
    require_all_of(&state, grants, role, place)?;

    let mut notes = Vec::new();
    let mut rule =
        AccessRule { group: apply.group.clone(), scope_id: place.id(), ..AccessRule::default() };
    match role {
        RoleOf::Predefined(role) => rule.set_predefined_role(role),
        RoleOf::Custom(role) => rule.role_id = role.id,
    }
    if !apply.service_account.is_empty() {
        let member = subjects::find_member(
            &state,
            grants,
            EntityType::ServiceAccount,
            &apply.service_account,
        );
        rule.subject_id = member.map_err(|refusal| refusal.within("serviceAccount"))?.subject.id;
    } else if !apply.user.is_empty() {
        rule.subject_id = user_for(tx, &apply.user, &mut notes)
            .map_err(|refusal| Refusal { field: "user".into(), ..refusal })?;
    }

    let own = || state.access.rules_of(Holder::of(&rule));
    if let Some(same) = own().find(|other| AccessRule { id: 0, ..AccessRule::clone(other) } == rule)
    {
        return Ok(result_for(&state, same, Outcome::Unchanged));
    }
    if role.is_disabled() {
        let problem = format!("the role {} is disabled; enable it, or choose another", role.name());
        return Err(Refusal::conflict(problem).within("role"));
    }
    check_count(own().count() + 1, MAX_RULES_OF_ONE, "access rules of one subject")?;
    check_count(
        state.access.rules_in(place.id()).count() + 1,
        MAX_RULES_IN_ONE,
        "access rules in one scope",
    )?;
    check_count(state.access.rules.len() + 1, MAX_RULES, "access rules")?;
    let holder =
        state.access.members.get(&SubjectId(rule.subject_id)).filter(|holder| !holder.subject.sso);
    if let Some(holder) =
        holder.filter(|holder| !state.place_or_account(holder.subject.scope_id).contains(place))
    {
        notes.push(format!(
            "warning: {} signs in with a secret, and belongs to a scope that this rule reaches beyond; \
             if its administrators may know the secret, replace it",
            holder.name
        ));
    }
    rule.id = tx.state.next_id();
    let result = ActionResult { notes, ..result_for(&tx.state, &rule, Outcome::Created) };
    tx.emit(Kind::AccessRuleCreated(rule))?;
    Ok(result)
}

/// Every role may name any user. One who has yet to sign in through the identity provider is created, to hold the rule.
fn user_for(tx: &mut Transaction, name: &str, notes: &mut Vec<String>) -> Result<u64, Refusal> {
    let name = name.to_lowercase();
    match tx.state.find(EntityType::User, 0, &name) {
        Err(_) if tx.state.access.provider.is_some() && name.contains('@') => {
            notes.push(format!("{name} is new here; the rule is for whoever the identity provider gives that address"));
            Ok(subjects::create(
                tx,
                EntityType::User,
                Subject { name, sso: true, placeholder: true, ..Subject::default() },
            )?
            .subject
            .id)
        }
        found => found,
    }
}

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    id: &str,
) -> Result<ActionResult, Refusal> {
    let state = tx.state.clone();
    let rule = id_in(EntityType::AccessRule, id, |id| state.access.rules.get(&id))?;
    if let Some(role) = RoleOf::rule(&state, rule) {
        require_all_of(&state, grants, role, state.place_or_account(rule.scope_id))?;
    }
    remove(tx, rule)?;
    Ok(result_for(&state, rule, Outcome::Deleted))
}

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

/// For the rules of something that is being deleted. Returns a note if there were any.
pub(crate) fn delete_all<'a>(
    tx: &mut Transaction,
    rules: impl Iterator<Item = &'a Arc<AccessRule>>,
) -> Result<Option<String>, Refusal> {
    let mut count = 0;
    for rule in rules {
        remove(tx, rule)?;
        count += 1;
    }
    Ok((count > 0).then(|| format!("access rules deleted with it: {count}")))
}

/// For a scope that is being deleted. Returns notes on what became of its rules and its subjects.
pub(crate) fn leave_scope(tx: &mut Transaction, scope: u64) -> Result<Vec<String>, Refusal> {
    let access = tx.state.access.clone();
    let rules = delete_all(tx, access.rules_in(scope))?;
    let assets = crate::assets::delete_all_in(tx, scope)?;
    Ok(rules.into_iter().chain(assets).chain(subjects::move_up_from(tx, scope)?).collect())
}

fn result_for(state: &State, rule: &AccessRule, outcome: Outcome) -> ActionResult {
    let member = state.access.members.get(&SubjectId(rule.subject_id));
    let holder =
        member.map_or_else(|| format!("group {}", rule.group), |member| member.name.to_string());
    let role = RoleOf::rule(state, rule).map_or("", RoleOf::name);
    let scope = state.scope_text(state.place_or_account(rule.scope_id));
    result("AccessRule", &format!("{holder} as {role} in {scope}"), rule.id, outcome)
}

fn is_over_all(rule: &AccessRule) -> bool {
    rule.scope_id == 0 && rule.predefined_role() == PredefinedRole::SystemAdministrator
}

/// Someone who can get in without the identity provider, and then mend anything.
fn has_local_administrator(access: &Access) -> bool {
    let holders = access.rules_in(0).filter(|rule| is_over_all(rule));
    holders.filter_map(|rule| access.members.get(&SubjectId(rule.subject_id))).any(|member| {
        let has_password = member.secret.as_ref().is_some_and(|secret| secret.expires_at.is_none());
        let has_key =
            || access.logins_of(member.subject.id).any(|login| login.expires_at.is_none());
        member.is_user && !member.subject.disabled && (has_password || has_key())
    })
}

pub(crate) fn keep_an_administrator(before: &Access, after: &Access) -> Result<(), Refusal> {
    if before.version == after.version
        || has_local_administrator(after)
        || !has_local_administrator(before)
    {
        return Ok(());
    }
    Err(Refusal::conflict(
        "that would leave no local system administrator who can sign in; keep this one and their rule in the account, \
         or first make another user one and have them set their password",
    ))
}

/// Gives the user `admin` this key and the whole account.
pub fn install_administrator(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    let is_administrator =
        |state: &State, id| state.access.rules_of(Holder::Member(id)).any(|rule| is_over_all(rule));
    let member = match tx.state.member_named(FIRST_ADMINISTRATOR).cloned() {
        Some(member)
            if member.is_user && is_administrator(&tx.state, SubjectId(member.subject.id)) =>
        {
            member
        }
        // Anyone who manages users may have taken the name, or set its password.
        other => {
            other.map(|other| subjects::remove(tx, &other)).transpose()?;
            subjects::create(
                tx,
                EntityType::User,
                Subject { name: FIRST_ADMINISTRATOR.into(), ..Subject::default() },
            )?
        }
    };
    let subject_id = member.subject.id;
    if member.subject.disabled {
        tx.emit(Kind::UserUpdated(Subject { disabled: false, ..member.subject.clone() }))?;
    }
    if !tx.state.access.logins.contains_key(login) {
        let (actor, method) = (Some(member.actor()), SignInMethod::Key.into());
        tx.emit(Kind::LoginCreated(Login {
            login: login.into(),
            actor,
            method,
            ..Login::default()
        }))?;
    }
    if !is_administrator(&tx.state, SubjectId(subject_id)) {
        let (id, predefined_role) =
            (tx.state.next_id(), PredefinedRole::SystemAdministrator.into());
        tx.emit(Kind::AccessRuleCreated(AccessRule {
            id,
            subject_id,
            predefined_role,
            ..AccessRule::default()
        }))?;
    }
    Ok(())
}
