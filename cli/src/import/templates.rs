//! Templates. Run:ai's can refer to assets by id, where Allot's hold a spec, so the assets are copied in.

use allot_bus_schemas::Refusal;
use serde_json::{Value, json};

use super::{
    assets::{asset, scope_of},
    draft::{Draft, fields, items, take, text},
    export::Sort,
    importer::{Importer, Outcome},
    report::Status,
    specs,
};

pub fn template(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let scope = scope_of(all, draft)?;
    if draft.take_text("workloadType") == "DistributedInference" {
        return Err(Refusal::invalid(
            "a template here has no leader; keep it as a manifest with a leaderSpec",
        ));
    }
    let (mut own, mut assets) = (fields(draft.take("spec")), draft.take("assets"));
    if let Value::Object(combined) = draft.take("combinedSpec") {
        (own, assets) = (combined.into(), Value::Null);
        draft.take("combinedMasterSpec");
    }
    let mut connections = Vec::new();
    if draft.body["kind"] == "workload-template" {
        assets = take(&mut own, "assets");
        own = from_legacy(draft, own);
        connections = items(take(&mut own, "connections"));
    }
    let mut spec = from_assets(all, draft, assets)?;
    connections.into_iter().for_each(|connection| connect(draft, &mut spec, connection));
    lay_over(&mut spec, json!(specs::read(all, draft, own)?));
    let spec = specs::read(all, draft, spec)?;
    asset(draft, &scope, &spec)
}

/// The older templates have other names for some fields.
fn from_legacy(draft: &mut Draft, mut stated: Value) -> Value {
    let (mut own, mut gang) =
        (fields(take(&mut stated, "specificEnv")), take(&mut stated, "distributed"));
    let mut scaling = fields(take(&mut own, "autoScaling"));
    scaling["metric"] = take(&mut scaling, "thresholdMetric");
    scaling["metricThreshold"] = take(&mut scaling, "thresholdValue");
    own["servingConfiguration"] =
        json!({"initializationTimeoutSeconds": take(&mut scaling, "initializationTimeoutSeconds")});
    own["autoscaling"] = scaling;
    own["servingPort"] = take(&mut own, "servingPortAccess");
    own["numWorkers"] = take(&mut gang, "numWorkers");
    own["distributedFramework"] = take(&mut gang, "distFramework");
    draft.leave("spec.distributed", &gang);
    draft.leave("spec", &stated);
    own
}

fn from_assets(all: &Importer, draft: &mut Draft, mut assets: Value) -> Result<Value, Refusal> {
    let mut spec = json!({});
    let sorts = [
        ("environment", Sort::Environment),
        ("compute", Sort::ComputeResource),
        ("datasources", Sort::DataSource),
    ];
    for (key, sort) in sorts {
        for reference in items(take(&mut assets, key)) {
            let id = text(reference.get("id").unwrap_or(&reference));
            let mut part = all.find(sort, &id)?["spec"].clone();
            if let Some(path) = reference["overrides"].get("containerPath") {
                let lists =
                    part["storage"].as_object_mut().into_iter().flat_map(|all| all.values_mut());
                for item in lists.filter_map(|list| list.get_mut(0)) {
                    let key = if item.get("mountPath").is_some() { "mountPath" } else { "path" };
                    item[key] = path.clone();
                }
            }
            lay_over(&mut spec, part);
            all.handed_on
                .get(&(sort, id))
                .into_iter()
                .for_each(|own| lay_over(&mut spec, own.clone()));
            let message =
                "a template here holds copies of its assets; change it too when you change them";
            draft.note(Status::Changed, "", message);
        }
    }
    draft.leave("assets", &assets);
    Ok(spec)
}

/// Who may use one of its environment's URLs.
fn connect(draft: &mut Draft, spec: &mut Value, mut connection: Value) {
    let name = take(&mut connection, "name");
    let mut urls = spec.get_mut("exposedUrls").and_then(Value::as_array_mut).into_iter().flatten();
    if let Some(url) = urls.find(|url| url["toolName"] == name) {
        ["authorizedUsers", "authorizedGroups"]
            .into_iter()
            .for_each(|key| url[key] = take(&mut connection, key));
    }
    draft.leave(&format!("spec.connections[{}]", text(&name)), &connection);
}

/// Field by field. A list of items gains the new ones, each in place of any with its name.
fn lay_over(below: &mut Value, above: Value) {
    match (below, above) {
        (Value::Object(all), Value::Object(own)) => {
            own.into_iter()
                .for_each(|(key, value)| lay_over(all.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(all), Value::Array(own)) if own.iter().all(Value::is_object) => {
            all.retain(|old| {
                !own.iter().any(|new| new.get("name").is_some_and(|name| *name == old["name"]))
            });
            all.extend(own);
        }
        (below, above) => *below = above,
    }
}
