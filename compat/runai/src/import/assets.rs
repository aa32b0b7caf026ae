//! Converts credentials, compute resources, environments and data sources.

use std::mem;

use allot_bus_schemas::{Refusal, Word, WorkloadSpec};
use serde_json::{Value, json};

use super::{
    importer::{Conversion, Converted, Importer, manifest},
    json::{into_items, into_object, take, text},
    object::{ObjectKind, RunaiObject},
    report::Status,
    specs,
};
use crate::{credentials::CredentialKind, spec::command_line};

/// The fields in which a data source refers to a credential by id, each with Allot's field for the
/// credential's name.
const CREDENTIAL_FIELDS: [(&str, &str); 4] = [
    ("passwordAssetId", "passwordSecret"),
    ("credentialId", "passwordSecret"),
    ("accessKeyAssetId", "accessKeySecret"),
    ("credentialAssetId", "secret"),
];

/// Takes an asset's scope. A private asset is refused, since everyone in the scope could use it.
pub fn take_asset_scope(importer: &Importer, object: &mut RunaiObject) -> Result<String, Refusal> {
    let scope = importer.take_scope(object)?;
    if object.body["private"] == true {
        return Err(Refusal::invalid(
            "it is private, and would be shared here; have its creator make it again",
        ));
    }
    Ok(scope)
}

/// Makes the manifest of an asset that holds this part of a workload's spec.
pub fn asset_manifest(object: &mut RunaiObject, scope: &str, spec: &WorkloadSpec) -> Conversion {
    if *spec == WorkloadSpec::default() {
        return Err(Refusal::invalid(
            "it has no spec that can be carried over; save the whole asset, or make it again",
        ));
    }
    if let Some(storage) = &spec.storage {
        if !storage.host_path.is_empty() || !storage.nfs.is_empty() {
            let message = "a host path or NFS takes a privilege; run `allot project allow` for \
                the projects that use it";
            object.note(Status::ToDo, "", message);
        }
        if !storage.pvc.is_empty() || !storage.data_volume.is_empty() {
            let message =
                "volumes are not carried over; run `allot volume create`, and copy the files";
            object.note(Status::ToDo, "", message);
        }
        if !storage.config_map_volume.is_empty() {
            let message =
                "Run:ai's API does not give a config map's data; run `allot config-map create`";
            object.note(Status::ToDo, "", message);
        }
    }
    let asset = json!({
        "name": object.allot_name(),
        "scope": scope,
        "description": object.take("description"),
        "spec": spec,
    });
    Ok(Converted::Manifest(manifest(object.kind, None, &asset)))
}

/// Takes the spec of a data source or a credential. Run:ai's list of all of them wraps each spec
/// in a field named after its kind, here `wrapper`. Its lists of a single kind do not.
fn take_unwrapped_spec(object: &mut RunaiObject, wrapper: &str) -> Value {
    let mut spec = object.take("spec");
    if spec[wrapper].is_object() { take(&mut spec, wrapper) } else { into_object(spec) }
}

/// A credential gets no manifest, but a note with the command that creates it. Only its keys are
/// read, so that its values cannot end up in the output.
pub fn credential(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = take_asset_scope(importer, object)?;
    let runai_kind = object.take_text("kind");
    let spec = take_unwrapped_spec(object, &runai_kind);
    let name = object.allot_name();

    // Specs refer to a credential by the name of the Kubernetes secret that holds it.
    for secret in into_items(object.body["clusterInfo"]["resources"].clone()) {
        object.aliases.push(text(&secret["name"]));
    }
    object.aliases.push(text(&spec["existingSecretName"]));

    let kind = match runai_kind.as_str() {
        "password" => CredentialKind::Password,
        "dockerRegistry" => CredentialKind::DockerRegistry,
        "accessKey" => CredentialKind::AccessKey,
        _ => CredentialKind::GenericSecret,
    };
    let mut keys: Vec<_> = kind.keys().map(str::to_owned).collect();
    for pair in into_items(spec["keyValuePairs"].clone()) {
        keys.push(text(&pair["key"]));
    }
    if keys.is_empty() {
        keys.push("KEY".into());
    }

    let credential_type = kind.credential_type().word();
    let words =
        ["allot", "credential", "create", &name, "--scope", &scope, "--type", credential_type];
    let mut words = words.map(str::to_owned).to_vec();
    words.extend(keys.iter().map(|key| format!("--from-file={key}=FILE")));
    let message =
        format!("a credential's values are never in a manifest; run `{}`", command_line(&words));
    object.note(Status::ToDo, "", &message);
    object.body = json!({});
    Ok(Converted::ReferenceOnly(json!({"name": name})))
}

pub fn compute(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = take_asset_scope(importer, object)?;
    let spec = json!({"compute": object.take("spec")});
    let spec = specs::read(importer, object, spec)?;
    asset_manifest(object, &scope, &spec)
}

pub fn environment(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = take_asset_scope(importer, object)?;
    let mut spec = into_object(object.take("spec"));
    convert_connections(object, &mut spec);
    let mut spec = specs::read(importer, object, spec)?;

    // In Allot an environment describes one pod, and the exposed URLs and the serving port belong
    // to a whole workload.
    let connections = WorkloadSpec {
        exposed_urls: mem::take(&mut spec.exposed_urls),
        serving_port: spec.serving_port.take(),
        ..WorkloadSpec::default()
    };
    let converted = asset_manifest(object, &scope, &spec)?;
    if connections != WorkloadSpec::default() {
        let message = "an environment has no URLs or serving port here, but the templates that \
            use it get them; give them to other workloads with --external-url or --serving-port";
        object.note(Status::LeftOut, "spec.connections", message);
        importer.environment_connections.insert(object.id.clone(), json!(connections));
    }
    Ok(converted)
}

/// Replaces an environment's `connections` by `exposedUrls`, `ports` and `servingPort`.
fn convert_connections(object: &mut RunaiObject, spec: &mut Value) {
    let mut urls = Vec::new();
    let mut ports = Vec::new();
    for connection in into_items(take(spec, "connections")) {
        let name = text(&connection["name"]);
        let path = format!("spec.connections[{name}]");
        let tool = &connection["internalToolInfo"];
        let port = &tool["containerPort"];
        match tool["connectionType"].as_str() {
            Some("ExternalUrl") => {
                urls.push(
                    json!({"container": port, "toolType": tool["toolType"], "toolName": name}),
                );
            }
            Some("NodePort") => ports.push(json!({"container": port, "serviceType": "NodePort"})),
            Some("ServingPort") => {
                let protocol = &tool["servingPortInfo"]["protocol"];
                spec["servingPort"] = json!({"container": port, "protocol": protocol});
            }
            _ => {
                let message = "Allot has no load balancers or links to tools; use an exposed URL";
                object.note(Status::LeftOut, &path, message);
            }
        }
        object.report_left_out(&path, &tool["externalUrlInfo"]);
        object.report_left_out(&path, &tool["nodePortInfo"]);
    }
    spec["exposedUrls"] = urls.into();
    spec["ports"] = ports.into();
}

pub fn data_source(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = take_asset_scope(importer, object)?;
    let runai_kind = object.take_text("kind");
    let (wrapper, storage_field) = match runai_kind.as_str() {
        "config-map" => ("config_map", "configMapVolume"),
        "secret-volume" => ("secret", "secretVolume"),
        same => (same, same),
    };
    let mut item = take_unwrapped_spec(object, wrapper);
    for (id_field, name_field) in CREDENTIAL_FIELDS {
        if item.get(id_field).is_some() {
            let name = importer
                .name_of(ObjectKind::Credential, &take(&mut item, id_field))
                .map_err(|refusal| refusal.within(id_field))?;
            item[name_field] = name.into();
        }
    }
    let spec = specs::read(importer, object, json!({"storage": {storage_field: [item]}}))?;
    asset_manifest(object, &scope, &spec)
}
