//! Routes for users, service accounts and access keys.
//!
//! A new password or secret is made here and shown once, in the reply. Only its hash goes on to
//! the control service.

use allot_bus_schemas::{
    AccessKeyName, AccessKeyView, ActionResult, ApplySubject, CreateAccessKey, EntityType, Refusal,
    SetSecret, SubjectView, UpdateSubject, action::Kind, credentials::ClientId, units::format_time,
};
use allot_client::secrets::{CLIENT_SECRET, hash_password, hash_secret, new_password, new_secret};
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, NO_CLUSTER, first, not_found},
    clusters::OnlyName,
    table::{ListRoute, Outcome, Table},
};
use crate::Gateway;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewUser {
    email: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct User {
    id: String,
    username: String,
    is_local: bool,
    groups: Vec<String>,
    created_by: String,
    created_at: String,
    updated_at: String,
    last_login: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Password {
    id: String,
    username: String,
    temp_password: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Enabling {
    enabled: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ServiceAccount {
    id: String,
    name: String,
    client_id: Option<String>,
    enabled: bool,
    created_by: String,
    created_at: String,
    updated_at: String,
    last_login: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct AccessKey {
    id: String,
    name: String,
    client_id: String,
    created_by: String,
    created_at: String,
    expires_at: String,
    last_login: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Secret {
    id: String,
    name: String,
    client_id: String,
    client_secret: String,
}

pub fn add_routes(table: &mut Table) {
    table.list(ListRoute::new("/users", "users"), list_users);
    table.add(Method::GET, "/users/{id}", "Get a user", get_user);
    table
        .with_body(Method::POST, "/users", "Create a local user", create_user)
        .status(StatusCode::CREATED);
    let summary = "Give a user a temporary password";
    table.add(Method::POST, "/users/{id}/password", summary, reset_password);
    table.add(Method::DELETE, "/users/{id}", "Delete a user", |call| {
        call.delete(EntityType::User, Kind::DeleteUser)
    });

    const ACCOUNT: &str = "/service-accounts/{id}";
    table.list(ListRoute::new("/service-accounts", "service accounts"), list_service_accounts);
    table.add(Method::GET, ACCOUNT, "Get a service account", get_service_account);
    let summary = "Create a service account";
    table
        .with_body(Method::POST, "/service-accounts", summary, create_service_account)
        .status(StatusCode::CREATED);
    let summary = "Replace a service account's secret";
    table.add(Method::POST, "/service-accounts/{id}/secret", summary, rotate_secret);
    table.with_body(Method::PATCH, ACCOUNT, "Enable or disable a service account", set_enabled);
    table.add(Method::DELETE, ACCOUNT, "Delete a service account", |call| {
        call.delete(EntityType::ServiceAccount, Kind::DeleteServiceAccount)
    });

    table.list(ListRoute::new("/access-keys", "the access keys that you may see"), list_keys);
    table.add(Method::GET, "/access-keys/{id}", "Get an access key", |call| async move {
        find_key(&call).await.map(AccessKey::new)
    });
    table
        .with_body(Method::POST, "/access-keys", "Create an access key of your own", create_key)
        .status(StatusCode::CREATED);
    table.add(Method::DELETE, "/access-keys/{id}", "Delete an access key", delete_key);
}

impl Gateway {
    /// Makes a temporary password, and returns its hash and the password, in that order.
    pub async fn new_password(&self) -> Outcome<(String, String)> {
        let password = new_password()?;
        let _permit = self.throttle.wait_for_heavy_permit().await;
        let hashing =
            tokio::task::spawn_blocking(move || Ok((hash_password(&password)?, password)));
        hashing.await.map_err(|error| Refusal::unavailable(error.to_string()))?
    }
}

fn new_subject(name: &str) -> ApplySubject {
    ApplySubject { name: name.into(), create_only: true, ..ApplySubject::default() }
}

async fn list_users(call: Call) -> Outcome<Vec<User>> {
    let views = call.list_in_account(EntityType::User).await?.users;
    Ok(views.into_iter().map(User::new).collect())
}

async fn get_user(call: Call) -> Outcome<User> {
    let answer = call.describe(EntityType::User, call.id).await?.answer;
    first(answer.users).map(User::new)
}

async fn create_user(call: Call, new: NewUser) -> Outcome<Password> {
    let create = Kind::ApplyUser(new_subject(&new.email));
    send_with_new_password(&call, vec![create], new.email).await
}

async fn reset_password(call: Call) -> Outcome<Password> {
    let name = call.locate(EntityType::User, call.id).await?.name;
    send_with_new_password(&call, Vec::new(), name).await
}

/// Sends `actions`, and gives the user `name` a temporary password in the same command.
async fn send_with_new_password(
    call: &Call,
    mut actions: Vec<Kind>,
    name: String,
) -> Outcome<Password> {
    let (hash, temp_password) = call.gateway.new_password().await?;
    actions.push(Kind::ResetPassword(SetSecret { name, hash }));
    let result = first(call.send_all(NO_CLUSTER, actions).await?)?;
    Ok(Password { id: result.id.to_string(), username: result.name, temp_password })
}

async fn list_service_accounts(call: Call) -> Outcome<Vec<ServiceAccount>> {
    let views = call.list_in_account(EntityType::ServiceAccount).await?.service_accounts;
    Ok(views.into_iter().map(ServiceAccount::new).collect())
}

async fn get_service_account(call: Call) -> Outcome<ServiceAccount> {
    let answer = call.describe(EntityType::ServiceAccount, call.id).await?.answer;
    first(answer.service_accounts).map(ServiceAccount::new)
}

async fn create_service_account(call: Call, OnlyName { name }: OnlyName) -> Outcome<Secret> {
    let create = Kind::ApplyServiceAccount(new_subject(&name));
    send_with_new_secret(&call, vec![create], name).await
}

async fn rotate_secret(call: Call) -> Outcome<Secret> {
    let name = call.locate(EntityType::ServiceAccount, call.id).await?.name;
    send_with_new_secret(&call, Vec::new(), name).await
}

/// Sends `actions`, and gives the service account `name` a new secret in the same command.
async fn send_with_new_secret(
    call: &Call,
    mut actions: Vec<Kind>,
    name: String,
) -> Outcome<Secret> {
    let client_secret = new_secret(CLIENT_SECRET)?;
    actions.push(Kind::RotateSecret(SetSecret { name, hash: hash_secret(&client_secret) }));
    let result = first(call.send_all(NO_CLUSTER, actions).await?)?;
    Ok(Secret::new(ClientId::ServiceAccount(result.id), result, client_secret))
}

async fn set_enabled(call: Call, Enabling { enabled }: Enabling) -> Outcome<()> {
    let name = call.locate(EntityType::ServiceAccount, call.id).await?.name;
    let update = UpdateSubject { name, disabled: Some(!enabled), ..UpdateSubject::default() };
    call.send(NO_CLUSTER, Kind::UpdateServiceAccount(update)).await?;
    Ok(())
}

async fn list_keys(call: Call) -> Outcome<Vec<AccessKey>> {
    let views = call.list_in_account(EntityType::AccessKey).await?.access_keys;
    Ok(views.into_iter().map(AccessKey::new).collect())
}

/// Finds the access key whose id is in the path.
async fn find_key(call: &Call) -> Outcome<AccessKeyView> {
    let views = call.list_in_account(EntityType::AccessKey).await?.access_keys;
    views.into_iter().find(|view| view.id == call.id).ok_or_else(not_found)
}

async fn create_key(call: Call, OnlyName { name }: OnlyName) -> Outcome<Secret> {
    let client_secret = new_secret(CLIENT_SECRET)?;
    // A lifetime of 0 asks for the default one.
    let create = CreateAccessKey { name, hash: hash_secret(&client_secret), valid_for_seconds: 0 };
    let result = call.send(NO_CLUSTER, Kind::CreateAccessKey(create)).await?;
    Ok(Secret::new(ClientId::AccessKey(result.id), result, client_secret))
}

async fn delete_key(call: Call) -> Outcome<()> {
    let AccessKeyView { name, user, .. } = find_key(&call).await?;
    call.send(NO_CLUSTER, Kind::DeleteAccessKey(AccessKeyName { name, user })).await?;
    Ok(())
}

impl User {
    fn new(view: SubjectView) -> Self {
        Self {
            id: view.id.to_string(),
            username: view.name,
            is_local: !view.sso,
            groups: view.groups,
            created_by: view.created_by,
            created_at: format_time(view.created_at),
            updated_at: format_time(view.updated_at),
            last_login: view.last_sign_in_at.map(format_time),
        }
    }
}

impl ServiceAccount {
    fn new(view: SubjectView) -> Self {
        Self {
            id: view.id.to_string(),
            name: view.name,
            client_id: view.client_id,
            enabled: !view.disabled,
            created_by: view.created_by,
            created_at: format_time(view.created_at),
            updated_at: format_time(view.updated_at),
            last_login: view.last_sign_in_at.map(format_time),
        }
    }
}

impl AccessKey {
    fn new(view: AccessKeyView) -> Self {
        Self {
            id: view.id.to_string(),
            name: view.name,
            client_id: view.client_id,
            created_by: view.user,
            created_at: format_time(view.created_at),
            expires_at: format_time(view.expires_at),
            last_login: view.last_used_at.map(format_time),
        }
    }
}

impl Secret {
    fn new(client_id: ClientId, result: ActionResult, client_secret: String) -> Self {
        Self {
            id: result.id.to_string(),
            name: result.name,
            client_id: client_id.text(),
            client_secret,
        }
    }
}
