//! Roles and access rules.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    AccessRuleView, ActorType, ApplyAccessRule, EntityType, GetIdentity, List, Named,
    PredefinedRole, Refusal, RoleView, Word, action::Kind, question, units::format_time,
};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, list_of, only},
    scopes::{ScopeType, id_text},
    table::{Outcome, Table},
};

/// A predefined role has its number. A custom one has its id, and this on top.
const CUSTOM_ROLES_FROM: u64 = 1_000;

/// In one batch.
const MAX_RULES: usize = 100;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Role {
    id: u64,
    name: String,
    description: String,
    custom: bool,
    enabled: bool,
    permissions: Vec<Permission>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Permission {
    resource_type: String,
    actions: Vec<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SubjectType {
    User,
    /// The same as `service-account`.
    App,
    ServiceAccount,
    Group,
}

impl SubjectType {
    /// All three are names.
    pub fn rule(self, subject: &str, role: &str, scope: &str) -> ApplyAccessRule {
        let mut own = ApplyAccessRule {
            role: role.into(),
            scope: scope.into(),
            ..ApplyAccessRule::default()
        };
        *match self {
            Self::User => &mut own.user,
            Self::App | Self::ServiceAccount => &mut own.service_account,
            Self::Group => &mut own.group,
        } = subject.into();
        own
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewRule {
    /// Its name.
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

/// A rule for each subject in each scope.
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
    /// The rules' ids. All succeed, or none does.
    succeeded: Vec<String>,
}

pub fn add(table: &mut Table) {
    table.list(
        "/authorization/roles",
        "",
        ("roles", &[]),
        |call| async move { roles(&call).await },
    );
    table.add("GET /authorization/roles/{id}", "Get a role", |call| async move {
        only(roles(&call).await?.into_iter().filter(|own| own.id == call.id))
    });

    table.list(
        "/authorization/access-rules",
        "accessRules",
        ("access rules", &[]),
        |call| async move {
            Ok(call
                .list("", list_of(EntityType::AccessRule))
                .await?
                .access_rules
                .into_iter()
                .map(rule)
                .collect())
        },
    );
    table.list(
        "/authorization/me/access-rules",
        "accessRules",
        ("your own access rules", &[]),
        |call| async move {
            let identity = call
                .ask("", question::Kind::Identity(GetIdentity {}))
                .await?
                .identity
                .unwrap_or_default();
            let rules = match call.at {
                Some(_) => {
                    call.list(
                        "",
                        List { subject: identity.name, ..list_of(EntityType::AccessRule) },
                    )
                    .await?
                    .access_rules
                }
                None => identity.rules,
            };
            Ok(rules.into_iter().map(rule).collect())
        },
    );
    table.add("GET /authorization/access-rules/{id}", "Get an access rule", |call| async move {
        get(&call, call.id).await
    });
    table
        .with_body("POST /authorization/access-rules", "Create an access rule", create)
        .status(StatusCode::CREATED);
    table.add("DELETE /authorization/access-rules/{id}", "Delete an access rule", |call| {
        call.delete(EntityType::AccessRule, Kind::DeleteAccessRule)
    });
    table.with_body(
        "POST /authorization/access-rules/batch-create",
        "Create access rules",
        |call, NewRules { payload }| async move {
            create_all(&call, payload)
                .await
                .map(|ids| Succeeded { succeeded: ids.iter().map(u64::to_string).collect() })
        },
    );
    table.with_body(
        "POST /authorization/access-rules/batch",
        "Delete access rules",
        |call, RuleBatch { ids, action: BatchAction::Delete }| async move {
            check_count(ids.len())?;
            call.send_all(
                "",
                ids.iter()
                    .map(|id| Kind::DeleteAccessRule(Named { name: id.clone() }))
                    .collect::<Vec<_>>(),
            )
            .await?;
            Ok(Succeeded { succeeded: ids })
        },
    );
}

fn check_count(rules: usize) -> Outcome<()> {
    (1..=MAX_RULES)
        .contains(&rules)
        .then_some(())
        .ok_or_else(|| Refusal::invalid(format!("give from 1 to {MAX_RULES} rules at a time")))
}

fn role_id(custom: Option<u64>, name: &str) -> u64 {
    custom.map_or_else(
        || PredefinedRole::from_word(name).map_or(0, |own| own as u64),
        |id| CUSTOM_ROLES_FROM + id,
    )
}

async fn roles(call: &Call) -> Outcome<Vec<Role>> {
    let role = |view: RoleView| {
        let mut verbs = BTreeMap::<_, Vec<_>>::new();
        for (noun, verb) in view.permissions.iter().filter_map(|own| own.split_once(':')) {
            verbs.entry(noun.to_owned()).or_default().push(verb.to_owned());
        }
        let permissions = verbs
            .into_iter()
            .map(|(resource_type, actions)| Permission { resource_type, actions })
            .collect();
        Role {
            id: role_id(view.id, &view.name),
            name: view.name,
            description: view.description,
            custom: !view.predefined,
            enabled: !view.disabled,
            permissions,
        }
    };
    Ok(call.list("", list_of(EntityType::Role)).await?.roles.into_iter().map(role).collect())
}

fn rule(view: AccessRuleView) -> AccessRule {
    let (scope_type, scope_id) = ScopeType::of(view.lineage);
    AccessRule {
        id: view.id,
        subject_type: match view.subject_type() {
            ActorType::User => SubjectType::User,
            ActorType::ServiceAccount => SubjectType::ServiceAccount,
            _ => SubjectType::Group,
        },
        subject_id: view.subject,
        role_id: role_id(view.role_id, &view.role),
        role_name: view.role,
        scope_id: scope_id.to_string(),
        scope_type,
        scope_name: view.scope.rsplit('/').next().unwrap_or_default().to_owned(),
        cluster_id: id_text(view.lineage.and_then(|own| own.cluster_id)),
        created_by: view.created_by,
        created_at: format_time(view.created_at),
    }
}

async fn get(call: &Call, id: u64) -> Outcome<AccessRule> {
    only(call.describe(EntityType::AccessRule, id).await?.1.access_rules).map(rule)
}

async fn create(
    call: Call,
    NewRule { subject_id, subject_type, role_id, scope_id, scope_type, cluster_id }: NewRule,
) -> Outcome<AccessRule> {
    let (subjects, scopes) =
        (vec![Subject { subject_id, subject_type }], vec![Scope { scope_id, scope_type }]);
    get(
        &call,
        only(create_all(&call, EachInEach { role_id, cluster_id, subjects, scopes }).await?)?,
    )
    .await
}

async fn create_all(call: &Call, all: EachInEach) -> Outcome<Vec<u64>> {
    check_count(all.subjects.len() * all.scopes.len())?;
    let role = match all.role_id.checked_sub(CUSTOM_ROLES_FROM) {
        Some(id) => call.locate(EntityType::Role, id).await.map(|own| own.name).ok(),
        None => PredefinedRole::try_from(all.role_id as i32).ok().map(|own| own.word().to_owned()),
    };
    let role = role.filter(|name| !name.is_empty());
    let role = role.ok_or_else(|| {
        Refusal::not_found("no role has that id; list the roles").within("roleId")
    })?;
    let mut actions = Vec::new();
    for scope in &all.scopes {
        let found = call.scope(scope.scope_type, "scopeId", &scope.scope_id).await?;
        call.check_cluster(all.cluster_id.as_deref(), &found).await?;
        for Subject { subject_id, subject_type } in &all.subjects {
            actions.push(Kind::ApplyAccessRule(subject_type.rule(subject_id, &role, &found.scope)));
        }
    }
    Ok(call.send_all("", actions).await?.iter().map(|done| done.id).collect())
}
