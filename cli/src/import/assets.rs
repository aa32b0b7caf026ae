//! Credentials, compute resources, environments and data sources.

use allot_bus_schemas::{Refusal, Word, WorkloadSpec};
use allot_gateway::bodies::Credential;
use serde_json::{Value, json};

use super::{
    draft::{Draft, fields, items, take, text},
    export::Sort,
    importer::{Importer, Made, Outcome, document},
    report::Status,
    specs,
};

pub fn scope_of(all: &Importer, draft: &mut Draft) -> Result<String, Refusal> {
    let scope = all.scope_of(draft)?;
    if draft.body["private"] == true {
        return Err(Refusal::invalid(
            "it is private, and would be shared here; have its creator make it again",
        ));
    }
    Ok(scope)
}

pub fn asset(draft: &mut Draft, scope: &str, spec: &WorkloadSpec) -> Outcome {
    if *spec == WorkloadSpec::default() {
        return Err(Refusal::invalid(
            "it has no spec that can be carried over; save the whole asset, or make it again",
        ));
    }
    let storage = spec.storage.clone().unwrap_or_default();
    let needs = [
        (
            !storage.host_path.is_empty() || !storage.nfs.is_empty(),
            "a host path or NFS takes a privilege; run `allot project allow` for the projects that use it",
        ),
        (
            !storage.pvc.is_empty() || !storage.data_volume.is_empty(),
            "volumes are not carried over; run `allot volume create`, and copy the files",
        ),
        (
            !storage.config_map_volume.is_empty(),
            "Run:ai's API does not give a config map's data; run `allot config-map create`",
        ),
    ];
    needs
        .into_iter()
        .filter(|(applies, _)| *applies)
        .for_each(|(_, message)| draft.note(Status::ToDo, "", message));
    let own = json!({"name": draft.name(), "scope": scope, "description": draft.take("description"), "spec": spec});
    Ok(Made::Document(document(draft.sort, None, &own)))
}

/// The list of all data sources or credentials has each spec under its sort, where that of one sort has it bare.
fn bare_spec(draft: &mut Draft, key: &str) -> Value {
    let mut spec = draft.take("spec");
    fields(if spec[key].is_object() { take(&mut spec, key) } else { spec })
}

/// Only its keys are read, and never its values.
pub fn credential(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (scope, kind) = (scope_of(all, draft)?, draft.take_text("kind"));
    let (spec, name) = (bare_spec(draft, &kind), draft.name());
    let secrets = items(draft.body["clusterInfo"]["resources"].clone())
        .into_iter()
        .map(|own| text(&own["name"]));
    draft.aliases.extend(secrets.chain([text(&spec["existingSecretName"])]));
    let sort = match kind.as_str() {
        "password" => Credential::Password,
        "dockerRegistry" => Credential::DockerRegistry,
        "accessKey" => Credential::AccessKey,
        _ => Credential::GenericSecret,
    };
    let own_keys = items(spec["keyValuePairs"].clone()).into_iter().map(|pair| text(&pair["key"]));
    let mut keys: Vec<_> = sort.keys().map(str::to_owned).chain(own_keys).collect();
    keys.extend(keys.is_empty().then(|| "KEY".into()));
    let values = keys.iter().map(|key| format!("--from-file={key}=FILE"));
    let words =
        ["allot", "credential", "create", &name, "--scope", &scope, "--type", sort.r#type().word()];
    let words: Vec<_> = words.into_iter().map(str::to_owned).chain(values).collect();
    draft.body = json!({});
    let command = allot_gateway::bodies::line_of(&words);
    draft.note(
        Status::ToDo,
        "",
        &format!("a credential's values are never in a manifest; run `{command}`"),
    );
    Ok(Made::Known(json!({"name": name})))
}

pub fn compute(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (scope, spec) = (scope_of(all, draft)?, json!({"compute": draft.take("spec")}));
    let spec = specs::read(all, draft, spec)?;
    asset(draft, &scope, &spec)
}

pub fn environment(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (scope, mut spec) = (scope_of(all, draft)?, fields(draft.take("spec")));
    let (mut urls, mut ports) = (Vec::new(), Vec::new());
    for connection in items(take(&mut spec, "connections")) {
        let (name, tool) = (text(&connection["name"]), &connection["internalToolInfo"]);
        let (field, container) = (format!("spec.connections[{name}]"), &tool["containerPort"]);
        match tool["connectionType"].as_str().unwrap_or_default() {
            "ExternalUrl" => urls.push(
                json!({"container": container, "toolType": tool["toolType"], "toolName": name}),
            ),
            "NodePort" => ports.push(json!({"container": container, "serviceType": "NodePort"})),
            "ServingPort" => {
                spec["servingPort"] = json!({"container": container, "protocol": tool["servingPortInfo"]["protocol"]});
            }
            _ => draft.note(
                Status::LeftOut,
                &field,
                "Allot has no load balancers or links to tools; use an exposed URL",
            ),
        }
        ["externalUrlInfo", "nodePortInfo"]
            .into_iter()
            .for_each(|key| draft.leave(&field, &tool[key]));
    }
    (spec["exposedUrls"], spec["ports"]) = (urls.into(), ports.into());
    let mut spec = specs::read(all, draft, spec)?;
    // These are of a whole workload, and an environment is of a pod.
    let rest = WorkloadSpec {
        exposed_urls: std::mem::take(&mut spec.exposed_urls),
        serving_port: spec.serving_port.take(),
        ..WorkloadSpec::default()
    };
    let made = asset(draft, &scope, &spec)?;
    if rest != WorkloadSpec::default() {
        let message = "an environment has no URLs or serving port here, but the templates that use it get them; \
                       give them to other workloads with --external-url or --serving-port";
        draft.note(Status::LeftOut, "spec.connections", message);
        all.handed_on.insert((draft.sort, draft.id.clone()), json!(rest));
    }
    Ok(made)
}

pub fn data_source(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (scope, kind) = (scope_of(all, draft)?, draft.take_text("kind"));
    let (key, field) = match kind.as_str() {
        "config-map" => ("config_map", "configMapVolume"),
        "secret-volume" => ("secret", "secretVolume"),
        same => (same, same),
    };
    let mut item = bare_spec(draft, key);
    for (id, name) in [
        ("passwordAssetId", "passwordSecret"),
        ("credentialId", "passwordSecret"),
        ("accessKeyAssetId", "accessKeySecret"),
        ("credentialAssetId", "secret"),
    ] {
        if item.get(id).is_some() {
            item[name] = all
                .name_of(Sort::Credential, &take(&mut item, id))
                .map_err(|own| own.within(id))?
                .into();
        }
    }
    let spec = specs::read(all, draft, json!({"storage": {field: [item]}}))?;
    asset(draft, &scope, &spec)
}
