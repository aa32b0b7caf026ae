//! Adapts the workload specs in assets, templates and policies.
//!
//! Most fields are the same in Allot. This module rewrites the few that are not, and replaces
//! references to credentials by their names in Allot.

use std::sync::LazyLock;

use allot_bus_schemas::{Refusal, WorkloadSpec};
use serde_json::{Value, json};

use super::{
    importer::Importer,
    json::{child_path, fields, fields_mut, into_object, prune, take, text, to_node},
    object::{ObjectKind, RunaiObject},
    report::Status,
    secrets,
};
use crate::{
    inline_schema,
    spec::{Spec, read_flat_spec},
};

/// The schema of a spec that may also have the fields of `security` at its top level, where
/// environments and older templates have them.
static FLAT_SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let mut schema = inline_schema::<Spec>();
    let security_fields = schema["properties"]["security"]["properties"].clone();
    for (name, field_schema) in fields(&security_fields) {
        schema["properties"][name] = field_schema.clone();
    }
    schema
});

/// Where a list's item can name a Kubernetes secret, as JSON pointers.
const SECRET_POINTERS: [&str; 4] =
    ["/secret/name", "/secret", "/passwordSecret", "/accessKeySecret"];

/// Reads a spec, and reports on `object` the fields that Allot does not support.
pub fn read(
    importer: &Importer,
    object: &mut RunaiObject,
    spec: Value,
) -> Result<WorkloadSpec, Refusal> {
    let mut spec = into_object(spec);
    adapt(importer, object, "spec", &mut spec);
    object.remove_unknown("spec", &mut spec, &FLAT_SCHEMA);
    read_flat_spec(&to_node(&spec)?)
}

/// Rewrites a spec in place. This also works on a policy's defaults, which hold each list under
/// `instances`.
pub fn adapt(importer: &Importer, object: &mut RunaiObject, path: &str, spec: &mut Value) {
    secrets::remove(object, path, spec);
    adapt_value(importer, object, path, spec);
    prune(spec);
}

fn adapt_value(importer: &Importer, object: &mut RunaiObject, path: &str, value: &mut Value) {
    if let Value::Array(items) = value {
        let list_name = path.trim_end_matches(".instances").rsplit('.').next().unwrap_or(path);
        items.retain_mut(|item| {
            if item.is_object()
                && let Err(refusal) = adapt_item(importer, list_name, item)
            {
                let name = text(item.get("name").unwrap_or(&item["container"]));
                object.note(Status::LeftOut, &format!("{path}[{name}]"), &refusal.message);
                return false;
            }
            true
        });
        return;
    }
    if let Some(audience) = value.get_mut("authorizationType")
        && matches!(audience.as_str(), Some("authorizedUsers" | "authorizedGroups"))
    {
        *audience = "authorizedUsersOrGroups".into();
    }
    for (field, child) in fields_mut(value) {
        adapt_value(importer, object, &child_path(path, field), child);
    }
}

/// Rewrites one item of the list `list_name`. If this fails, the whole item is left out.
fn adapt_item(importer: &Importer, list_name: &str, item: &mut Value) -> Result<(), Refusal> {
    if item["userCredential"] == true || item["userCredential"].is_object() {
        return Err(Refusal::invalid(
            "a personal credential cannot be shared; have each user name their own, as my/NAME",
        ));
    }
    match list_name {
        "environmentVariables" => adapt_variable(importer, item)?,
        "ports" if item.get("serviceType").is_some_and(|service| service != "NodePort") => {
            return Err(Refusal::invalid(
                "ports are published only as NodePort; use that, or an exposed URL",
            ));
        }
        // The URL's lists of users and groups already say who may use it.
        "exposedUrls" if item["authorizationType"] != "authenticatedUsers" => {
            take(item, "authorizationType");
        }
        "git" => flatten_secret_reference(item),
        _ => {}
    }
    for pointer in SECRET_POINTERS {
        rename_secret(importer, item, pointer);
    }
    if list_name == "imagePullSecrets" {
        rename_secret(importer, item, "/name");
    }
    Ok(())
}

fn adapt_variable(importer: &Importer, variable: &mut Value) -> Result<(), Refusal> {
    let credential = take(variable, "credential");
    if !credential.is_null() {
        let name = importer.name_of(ObjectKind::Credential, &credential["assetId"])?;
        variable["secret"] = json!({"name": name, "key": credential["key"]});
    }
    // Allot takes a value or a source, not both.
    let has_source =
        ["secret", "configMap", "podFieldRef"].iter().any(|source| variable.get(source).is_some());
    if has_source && variable["value"] == "" {
        take(variable, "value");
    }
    Ok(())
}

/// Moves the fields of a git source's `secretRef` up into the source itself.
fn flatten_secret_reference(git: &mut Value) {
    let mut reference = take(git, "secretRef");
    for (runai_field, allot_field) in [
        ("name", "passwordSecret"),
        ("secretKeyOfUser", "secretKeyOfUser"),
        ("secretKeyOfPassword", "secretKeyOfPassword"),
    ] {
        let value = take(&mut reference, runai_field);
        if !value.is_null() {
            git[allot_field] = value;
        }
    }
}

/// If the field at `pointer` names the Kubernetes secret of an imported credential, replaces that
/// name by the credential's.
fn rename_secret(importer: &Importer, item: &mut Value, pointer: &str) {
    if let Some(secret) = item.pointer_mut(pointer)
        && let Ok(name) = importer.name_of(ObjectKind::Credential, secret)
    {
        *secret = name.into();
    }
}
