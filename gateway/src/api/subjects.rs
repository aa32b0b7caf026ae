//! Users, service accounts and access keys. A new secret is made here, shown once, and sent on only as its hash.

use allot_bus_schemas::{
    AccessKeyName, AccessKeyView, ApplySubject, CreateAccessKey, EntityType, Refusal, SetSecret,
    SubjectView, UpdateSubject, action::Kind, credentials::ClientId, units::format_time,
};
use allot_client::secrets::{CLIENT_SECRET, hash_password, hash_secret, new_password, new_secret};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, list_of, only},
    clusters::OnlyName,
    table::{Outcome, Table},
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

pub fn add(table: &mut Table) {
    use EntityType::{ServiceAccount, User};
    table.list("/users", "", ("users", &[]), |call| async move {
        Ok(call.list("", list_of(User)).await?.users.into_iter().map(user).collect())
    });
    table.add("GET /users/{id}", "Get a user", |call| async move {
        only(call.describe(User, call.id).await?.1.users).map(user)
    });
    table.with_body("POST /users", "Create a local user", create_user).status(StatusCode::CREATED);
    table.add("POST /users/{id}/password", "Give a user a temporary password", |call| async move {
        set_password(&call, call.locate(User, call.id).await?.name, None).await
    });
    table.add("DELETE /users/{id}", "Delete a user", |call| call.delete(User, Kind::DeleteUser));

    table.list("/service-accounts", "", ("service accounts", &[]), |call| async move {
        Ok(call
            .list("", list_of(ServiceAccount))
            .await?
            .service_accounts
            .into_iter()
            .map(service_account)
            .collect())
    });
    table.add("GET /service-accounts/{id}", "Get a service account", |call| async move {
        only(call.describe(ServiceAccount, call.id).await?.1.service_accounts).map(service_account)
    });
    let create = |call, OnlyName { name }| async move {
        set_secret(&call, name.clone(), Some(Kind::ApplyServiceAccount(creation(name)))).await
    };
    table
        .with_body("POST /service-accounts", "Create a service account", create)
        .status(StatusCode::CREATED);
    table.add(
        "POST /service-accounts/{id}/secret",
        "Replace a service account's secret",
        |call| async move {
            set_secret(&call, call.locate(ServiceAccount, call.id).await?.name, None).await
        },
    );
    table.with_body(
        "PATCH /service-accounts/{id}",
        "Enable or disable a service account",
        |call, Enabling { enabled }| async move {
            let name = call.locate(ServiceAccount, call.id).await?.name;
            let update =
                UpdateSubject { name, disabled: Some(!enabled), ..UpdateSubject::default() };
            call.send("", Kind::UpdateServiceAccount(update)).await.map(drop)
        },
    );
    table.add("DELETE /service-accounts/{id}", "Delete a service account", |call| {
        call.delete(ServiceAccount, Kind::DeleteServiceAccount)
    });

    table.list("/access-keys", "", ("the access keys that you may see", &[]), |call| async move {
        Ok(keys(&call).await?.into_iter().map(access_key).collect())
    });
    table.add("GET /access-keys/{id}", "Get an access key", |call| async move {
        key(&call).await.map(access_key)
    });
    table
        .with_body("POST /access-keys", "Create an access key of your own", create_key)
        .status(StatusCode::CREATED);
    table.add("DELETE /access-keys/{id}", "Delete an access key", |call| async move {
        let AccessKeyView { name, user, .. } = key(&call).await?;
        call.send("", Kind::DeleteAccessKey(AccessKeyName { name, user })).await.map(drop)
    });
}

fn creation(name: String) -> ApplySubject {
    ApplySubject { name, create_only: true, ..ApplySubject::default() }
}

fn user(view: SubjectView) -> User {
    User {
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

async fn create_user(call: Call, new: NewUser) -> Outcome<Password> {
    set_password(&call, new.email.clone(), Some(Kind::ApplyUser(creation(new.email)))).await
}

impl Gateway {
    /// A hash, and the temporary password that it is of.
    pub async fn new_password(&self) -> Outcome<(String, String)> {
        let (password, _turn) = (new_password()?, self.turns.for_heavy_work().await);
        let hashed = tokio::task::spawn_blocking(move || Ok((hash_password(&password)?, password)));
        hashed.await.map_err(|error| Refusal::unavailable(error.to_string()))?
    }
}

async fn set_password(call: &Call, name: String, creation: Option<Kind>) -> Outcome<Password> {
    let (hash, temp_password) = call.gateway.new_password().await?;
    let done = only(
        call.send_all(
            "",
            creation.into_iter().chain([Kind::ResetPassword(SetSecret { name, hash })]),
        )
        .await?,
    )?;
    Ok(Password { id: done.id.to_string(), username: done.name, temp_password })
}

fn service_account(view: SubjectView) -> ServiceAccount {
    let (client_id, enabled) = (view.client_id.clone(), !view.disabled);
    let User { id, username: name, created_by, created_at, updated_at, last_login, .. } =
        user(view);
    ServiceAccount { id, name, client_id, enabled, created_by, created_at, updated_at, last_login }
}

async fn set_secret(call: &Call, name: String, creation: Option<Kind>) -> Outcome<Secret> {
    let client_secret = new_secret(CLIENT_SECRET)?;
    let rotation = Kind::RotateSecret(SetSecret { name, hash: hash_secret(&client_secret) });
    let done = only(call.send_all("", creation.into_iter().chain([rotation])).await?)?;
    Ok(Secret {
        id: done.id.to_string(),
        name: done.name,
        client_id: ClientId::ServiceAccount(done.id).text(),
        client_secret,
    })
}

async fn keys(call: &Call) -> Outcome<Vec<AccessKeyView>> {
    Ok(call.list("", list_of(EntityType::AccessKey)).await?.access_keys)
}

async fn key(call: &Call) -> Outcome<AccessKeyView> {
    only(keys(call).await?.into_iter().filter(|own| own.id == call.id))
}

fn access_key(view: AccessKeyView) -> AccessKey {
    AccessKey {
        id: view.id.to_string(),
        name: view.name,
        client_id: view.client_id,
        created_by: view.user,
        created_at: format_time(view.created_at),
        expires_at: format_time(view.expires_at),
        last_login: view.last_used_at.map(format_time),
    }
}

async fn create_key(call: Call, OnlyName { name }: OnlyName) -> Outcome<Secret> {
    let client_secret = new_secret(CLIENT_SECRET)?;
    let done = call
        .send(
            "",
            Kind::CreateAccessKey(CreateAccessKey {
                name,
                hash: hash_secret(&client_secret),
                valid_for_seconds: 0,
            }),
        )
        .await?;
    Ok(Secret {
        id: done.id.to_string(),
        name: done.name,
        client_id: ClientId::AccessKey(done.id).text(),
        client_secret,
    })
}
