//! Parts of a workload's spec: where Run:ai's refer to a credential or differ in a word, and what Allot's lack.

use std::sync::LazyLock;

use allot_bus_schemas::{Refusal, WorkloadSpec};
use allot_gateway::bodies::{Spec, flat_spec, schema_of};
use serde_json::{Value, json};

use super::{
    draft::{Draft, fields, node, path_to, prune, take, text},
    export::Sort,
    importer::Importer,
    report::Status,
    secrets,
};

/// With the fields of `security` at the top too, where environments and older templates have them.
static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let mut schema = schema_of::<Spec>();
    let security = schema["properties"]["security"]["properties"].clone();
    security
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, own)| schema["properties"][key] = own.clone());
    schema
});

pub fn read(all: &Importer, draft: &mut Draft, spec: Value) -> Result<WorkloadSpec, Refusal> {
    let mut spec = fields(spec);
    adapt(all, draft, "spec", &mut spec);
    draft.sift("spec", &mut spec, &SCHEMA);
    flat_spec(&node(&spec)?)
}

/// For a policy's defaults as well, which have each list under `instances`.
pub fn adapt(all: &Importer, draft: &mut Draft, path: &str, spec: &mut Value) {
    secrets::remove(draft, path, spec);
    walk(all, draft, path, spec);
    prune(spec);
}

fn walk(all: &Importer, draft: &mut Draft, path: &str, value: &mut Value) {
    let field = path.trim_end_matches(".instances").rsplit('.').next().unwrap_or_default();
    if let Value::Array(items) = value {
        return items.retain_mut(|item| {
            let outcome = if item.is_object() { adapt_item(all, field, item) } else { Ok(()) };
            let name = text(item.get("name").unwrap_or(&item["container"]));
            outcome
                .map_err(|refusal| {
                    draft.note(Status::LeftOut, &format!("{path}[{name}]"), &refusal.message)
                })
                .is_ok()
        });
    }
    let is_listed = |own: &&mut Value| **own == "authorizedUsers" || **own == "authorizedGroups";
    if let Some(audience) = value.get_mut("authorizationType").filter(is_listed) {
        *audience = "authorizedUsersOrGroups".into();
    }
    for (key, own) in value.as_object_mut().into_iter().flatten() {
        walk(all, draft, &path_to(path, key), own);
    }
}

/// A refusal leaves the whole item out.
fn adapt_item(all: &Importer, field: &str, item: &mut Value) -> Result<(), Refusal> {
    if item["userCredential"] == true || item["userCredential"].is_object() {
        return Err(Refusal::invalid(
            "a personal credential cannot be shared; have each user name their own, as my/NAME",
        ));
    }
    match field {
        "environmentVariables" => {
            let credential = take(item, "credential");
            if !credential.is_null() {
                item["secret"] = json!({"name": all.name_of(Sort::Credential, &credential["assetId"])?, "key": credential["key"]});
            }
            if item["value"] == ""
                && ["secret", "configMap", "podFieldRef"].iter().any(|key| item.get(key).is_some())
            {
                take(item, "value");
            }
        }
        "ports" if item.get("serviceType").is_some_and(|own| own != "NodePort") => {
            return Err(Refusal::invalid(
                "ports are published only as NodePort; use that, or an exposed URL",
            ));
        }
        // Its lists say as much.
        "exposedUrls" if item["authorizationType"] != "authenticatedUsers" => {
            take(item, "authorizationType");
        }
        "git" => {
            let mut reference = take(item, "secretRef");
            for (from, to) in
                [("name", "passwordSecret"), ("secretKeyOfUser", ""), ("secretKeyOfPassword", "")]
            {
                let own = Some(take(&mut reference, from)).filter(|own| !own.is_null());
                own.into_iter().for_each(|own| item[if to.is_empty() { from } else { to }] = own);
            }
        }
        _ => {}
    }
    // A spec names the Kubernetes secret that Run:ai made of a credential.
    let own_name = (field == "imagePullSecrets").then_some("/name");
    for pointer in ["/secret/name", "/secret", "/passwordSecret", "/accessKeySecret"]
        .into_iter()
        .chain(own_name)
    {
        if let Some(secret) = item.pointer_mut(pointer)
            && let Ok(name) = all.name_of(Sort::Credential, secret)
        {
            *secret = name.into();
        }
    }
    Ok(())
}
