//! Routes for roles.

use std::collections::BTreeMap;

use allot_bus_schemas::{EntityType, PredefinedRole, Refusal, RoleView, Word};
use axum::http::Method;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, not_found},
    table::{ListRoute, Outcome, Table},
};

/// Run:ai gives every role an id, but Allot's predefined roles have none. So in this API a
/// predefined role's id is its number in `PredefinedRole`, and a custom role's is its id on the bus
/// plus this offset.
const CUSTOM_ROLE_ID_OFFSET: u64 = 1_000;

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

pub fn add_routes(table: &mut Table) {
    table.list(ListRoute::new("/authorization/roles", "roles"), list);
    table.add(Method::GET, "/authorization/roles/{id}", "Get a role", get);
}

async fn list(call: Call) -> Outcome<Vec<Role>> {
    let views = call.list_in_account(EntityType::Role).await?.roles;
    Ok(views.into_iter().map(Role::new).collect())
}

async fn get(call: Call) -> Outcome<Role> {
    let id = call.id;
    list(call).await?.into_iter().find(|role| role.id == id).ok_or_else(not_found)
}

/// Returns a role's id in this API. `custom_id` is its id on the bus, if it is a custom role.
pub fn role_id(custom_id: Option<u64>, name: &str) -> u64 {
    match custom_id {
        Some(id) => CUSTOM_ROLE_ID_OFFSET + id,
        None => PredefinedRole::from_word(name).map_or(0, |role| role as u64),
    }
}

/// Returns the name of the role with a request's `roleId`.
pub async fn role_name(call: &Call, role_id: u64) -> Outcome<String> {
    let name = match role_id.checked_sub(CUSTOM_ROLE_ID_OFFSET) {
        Some(id) => call.locate(EntityType::Role, id).await.ok().map(|role| role.name),
        None => PredefinedRole::try_from(role_id as i32).ok().map(|role| role.word().to_owned()),
    };
    match name {
        Some(name) if !name.is_empty() => Ok(name),
        _ => Err(Refusal::not_found("no role has that id; list the roles").within("roleId")),
    }
}

impl Role {
    fn new(view: RoleView) -> Self {
        let mut actions_by_resource = BTreeMap::<String, Vec<String>>::new();
        for permission in &view.permissions {
            if let Some((resource, action)) = permission.split_once(':') {
                actions_by_resource.entry(resource.into()).or_default().push(action.into());
            }
        }
        let permissions = actions_by_resource
            .into_iter()
            .map(|(resource_type, actions)| Permission { resource_type, actions })
            .collect();
        Self {
            id: role_id(view.id, &view.name),
            name: view.name,
            description: view.description,
            custom: !view.predefined,
            enabled: !view.disabled,
            permissions,
        }
    }
}
