//! Routes for access rules, each of which gives a subject a role in a scope.

use allot_bus_schemas::{
    AccessRuleView, ActorType, EntityType, GetIdentity, List, Named, Refusal, action::Kind,
    question, units::format_time,
};
use allot_compat_runai::access::{ScopeId, ScopeType, SubjectType};
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, NO_CLUSTER, first, id_text, list_of},
    roles::{role_id, role_name},
    table::{ListRoute, Outcome, Table},
};

const MAX_RULES_PER_BATCH: usize = 100;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewRule {
    /// The subject's name.
    subject_id: String,
    subject_type: SubjectType,
    role_id: u64,
    scope_id: String,
    scope_type: ScopeType,
    cluster_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct AccessRule {
    id: u64,
    subject_id: String,
    subject_type: SubjectType,
    role_id: u64,
    role_name: String,
    scope_id: String,
    scope_type: ScopeType,
    scope_name: String,
    cluster_id: Option<String>,
    created_by: String,
    created_at: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewRules {
    payload: EachInEach,
}

/// Stands for one rule for each subject in each scope.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct EachInEach {
    role_id: u64,
    cluster_id: Option<String>,
    subjects: Vec<Subject>,
    scopes: Vec<Scope>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Subject {
    subject_id: String,
    subject_type: SubjectType,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Scope {
    scope_id: String,
    scope_type: ScopeType,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RuleBatch {
    ids: Vec<String>,
    action: BatchAction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum BatchAction {
    Delete,
}

#[derive(Serialize, JsonSchema)]
struct Succeeded {
    /// The ids of all the rules. A batch succeeds whole or not at all.
    succeeded: Vec<String>,
}

pub fn add_routes(table: &mut Table) {
    const ALL: &str = "/authorization/access-rules";
    const ONE: &str = "/authorization/access-rules/{id}";
    table.list(ListRoute::new(ALL, "access rules").under("accessRules"), list);
    let callers_rules = ListRoute::new("/authorization/me/access-rules", "your own access rules");
    table.list(callers_rules.under("accessRules"), list_callers_rules);
    table.add(
        Method::GET,
        ONE,
        "Get an access rule",
        |call| async move { get(&call, call.id).await },
    );
    table.with_body(Method::POST, ALL, "Create an access rule", create).status(StatusCode::CREATED);
    table.add(Method::DELETE, ONE, "Delete an access rule", |call| {
        call.delete(EntityType::AccessRule, Kind::DeleteAccessRule)
    });
    table.with_body(
        Method::POST,
        &format!("{ALL}/batch-create"),
        "Create access rules",
        create_batch,
    );
    table.with_body(Method::POST, &format!("{ALL}/batch"), "Delete access rules", delete_batch);
}

async fn list(call: Call) -> Outcome<Vec<AccessRule>> {
    let views = call.list_in_account(EntityType::AccessRule).await?.access_rules;
    Ok(views.into_iter().map(AccessRule::new).collect())
}

async fn list_callers_rules(call: Call) -> Outcome<Vec<AccessRule>> {
    let answer = call.ask(NO_CLUSTER, question::Kind::Identity(GetIdentity {})).await?;
    let identity = answer.identity.unwrap_or_default();
    // The answer to `GetIdentity` has only the present rules, so those of a past moment must be
    // listed.
    let views = if call.at.is_some() {
        let list = List { subject: identity.name, ..list_of(EntityType::AccessRule) };
        call.list(NO_CLUSTER, list).await?.access_rules
    } else {
        identity.rules
    };
    Ok(views.into_iter().map(AccessRule::new).collect())
}

async fn get(call: &Call, id: u64) -> Outcome<AccessRule> {
    let answer = call.describe(EntityType::AccessRule, id).await?.answer;
    first(answer.access_rules).map(AccessRule::new)
}

async fn create(call: Call, new: NewRule) -> Outcome<AccessRule> {
    let rules = EachInEach {
        role_id: new.role_id,
        cluster_id: new.cluster_id,
        subjects: vec![Subject { subject_id: new.subject_id, subject_type: new.subject_type }],
        scopes: vec![Scope { scope_id: new.scope_id, scope_type: new.scope_type }],
    };
    let id = first(create_all(&call, rules).await?)?;
    get(&call, id).await
}

async fn create_batch(call: Call, new: NewRules) -> Outcome<Succeeded> {
    let ids = create_all(&call, new.payload).await?;
    Ok(Succeeded { succeeded: ids.iter().map(u64::to_string).collect() })
}

/// Creates the rules in one command, and returns their ids.
async fn create_all(call: &Call, rules: EachInEach) -> Outcome<Vec<u64>> {
    check_batch_size(rules.subjects.len() * rules.scopes.len())?;
    let role = role_name(call, rules.role_id).await?;
    let mut actions = Vec::new();
    for scope in &rules.scopes {
        let location = call.locate_scope(scope.scope_type, "scopeId", &scope.scope_id).await?;
        call.check_cluster(rules.cluster_id.as_deref(), &location).await?;
        for subject in &rules.subjects {
            let rule = subject.subject_type.rule(&subject.subject_id, &role, &location.scope);
            actions.push(Kind::ApplyAccessRule(rule));
        }
    }
    let results = call.send_all(NO_CLUSTER, actions).await?;
    Ok(results.iter().map(|result| result.id).collect())
}

async fn delete_batch(call: Call, batch: RuleBatch) -> Outcome<Succeeded> {
    let RuleBatch { ids, action: BatchAction::Delete } = batch;
    check_batch_size(ids.len())?;
    let actions = ids.iter().map(|id| Kind::DeleteAccessRule(Named { name: id.clone() })).collect();
    call.send_all(NO_CLUSTER, actions).await?;
    Ok(Succeeded { succeeded: ids })
}

fn check_batch_size(rules: usize) -> Outcome<()> {
    if !(1..=MAX_RULES_PER_BATCH).contains(&rules) {
        let message = format!("give from 1 to {MAX_RULES_PER_BATCH} rules at a time");
        return Err(Refusal::invalid(message));
    }
    Ok(())
}

impl AccessRule {
    fn new(view: AccessRuleView) -> Self {
        let scope = ScopeId::of(view.lineage);
        let subject_type = match view.subject_type() {
            ActorType::User => SubjectType::User,
            ActorType::ServiceAccount => SubjectType::ServiceAccount,
            _ => SubjectType::Group,
        };
        Self {
            id: view.id,
            subject_id: view.subject,
            subject_type,
            role_id: role_id(view.role_id, &view.role),
            role_name: view.role,
            scope_id: scope.id.to_string(),
            scope_type: scope.scope_type,
            scope_name: view.scope.rsplit('/').next().unwrap_or_default().to_owned(),
            cluster_id: id_text(view.lineage.and_then(|lineage| lineage.cluster_id)),
            created_by: view.created_by,
            created_at: format_time(view.created_at),
        }
    }
}
