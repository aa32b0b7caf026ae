//! Converts templates.
//!
//! Run:ai's templates can refer to assets by id, but Allot's hold only a spec. So the assets' specs
//! are copied in, and the template's own spec is merged over them.

use allot_bus_schemas::Refusal;
use serde_json::{Value, json};

use super::{
    assets::{asset_manifest, take_asset_scope},
    importer::{Conversion, Importer},
    json::{fields_mut, into_items, into_object, take, text},
    object::{ObjectKind, RunaiObject},
    report::Status,
    specs,
};

/// The fields in which a template refers to assets, in the order in which they are merged.
const ASSET_FIELDS: [(&str, ObjectKind); 3] = [
    ("environment", ObjectKind::Environment),
    ("compute", ObjectKind::ComputeResource),
    ("datasources", ObjectKind::DataSource),
];

pub fn template(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let scope = take_asset_scope(importer, object)?;
    if object.take_text("workloadType") == "DistributedInference" {
        return Err(Refusal::invalid(
            "a template here has no leader; keep it as a manifest with a leaderSpec",
        ));
    }
    // Allot already applies a template to a workload's master pod as well as to its workers.
    // Dropping this flag therefore loses nothing, and the import's report need not mention it.
    if text(&object.body["masterSpecSameAsWorker"]) == "true" {
        object.take("masterSpecSameAsWorker");
    }

    let mut template_spec = into_object(object.take("spec"));
    let mut assets = object.take("assets");
    // Run:ai may have merged the assets in already.
    if let Value::Object(combined) = object.take("combinedSpec") {
        template_spec = combined.into();
        assets = Value::Null;
        object.take("combinedMasterSpec");
    }
    let mut connections = Vec::new();
    let is_legacy = object.body["kind"] == "workload-template";
    if is_legacy {
        assets = take(&mut template_spec, "assets");
        template_spec = convert_legacy_spec(object, template_spec);
        connections = into_items(take(&mut template_spec, "connections"));
    }

    let mut spec = merge_assets(importer, object, assets)?;
    for connection in connections {
        authorize_url(object, &mut spec, connection);
    }
    merge(&mut spec, json!(specs::read(importer, object, template_spec)?));
    let spec = specs::read(importer, object, spec)?;
    asset_manifest(object, &scope, &spec)
}

/// Converts the spec of an older template, which has other names for some fields.
fn convert_legacy_spec(object: &mut RunaiObject, mut legacy: Value) -> Value {
    let mut spec = into_object(take(&mut legacy, "specificEnv"));

    let mut autoscaling = into_object(take(&mut spec, "autoScaling"));
    autoscaling["metric"] = take(&mut autoscaling, "thresholdMetric");
    autoscaling["metricThreshold"] = take(&mut autoscaling, "thresholdValue");
    let timeout_seconds = take(&mut autoscaling, "initializationTimeoutSeconds");
    spec["servingConfiguration"] = json!({"initializationTimeoutSeconds": timeout_seconds});
    spec["autoscaling"] = autoscaling;
    spec["servingPort"] = take(&mut spec, "servingPortAccess");

    let mut distributed = take(&mut legacy, "distributed");
    spec["numWorkers"] = take(&mut distributed, "numWorkers");
    spec["distributedFramework"] = take(&mut distributed, "distFramework");

    object.report_left_out("spec.distributed", &distributed);
    object.report_left_out("spec", &legacy);
    spec
}

/// Merges the specs of the assets that a template refers to.
fn merge_assets(
    importer: &Importer,
    object: &mut RunaiObject,
    mut assets: Value,
) -> Result<Value, Refusal> {
    let mut spec = json!({});
    for (field, kind) in ASSET_FIELDS {
        for reference in into_items(take(&mut assets, field)) {
            let id = text(reference.get("id").unwrap_or(&reference));
            let mut asset_spec = importer.find(kind, &id)?["spec"].clone();
            if let Some(path) = reference["overrides"].get("containerPath") {
                set_mount_path(&mut asset_spec, path);
            }
            merge(&mut spec, asset_spec);
            if kind == ObjectKind::Environment
                && let Some(connections) = importer.environment_connections.get(&id)
            {
                merge(&mut spec, connections.clone());
            }
            let message =
                "a template here holds copies of its assets; change it too when you change them";
            object.note(Status::Changed, "", message);
        }
    }
    object.report_left_out("assets", &assets);
    Ok(spec)
}

/// Changes where the one item of a data source's spec is mounted.
fn set_mount_path(data_source: &mut Value, path: &Value) {
    for (_, list) in fields_mut(&mut data_source["storage"]) {
        if let Some(item) = list.get_mut(0) {
            let field = if item.get("mountPath").is_some() { "mountPath" } else { "path" };
            item[field] = path.clone();
        }
    }
}

/// Applies a template's `connection`, which says who may use one of its environment's URLs.
fn authorize_url(object: &mut RunaiObject, spec: &mut Value, mut connection: Value) {
    let name = take(&mut connection, "name");
    if let Some(Value::Array(urls)) = spec.get_mut("exposedUrls")
        && let Some(url) = urls.iter_mut().find(|url| url["toolName"] == name)
    {
        url["authorizedUsers"] = take(&mut connection, "authorizedUsers");
        url["authorizedGroups"] = take(&mut connection, "authorizedGroups");
    }
    object.report_left_out(&format!("spec.connections[{}]", text(&name)), &connection);
}

/// Merges `overlay` into `base`, field by field. A list of objects gains the overlay's items, each
/// of which replaces any item of the same name. Any other value is replaced.
fn merge(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(fields), Value::Object(new_fields)) => {
            for (name, value) in new_fields {
                merge(fields.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(items), Value::Array(new_items))
            if new_items.iter().all(Value::is_object) =>
        {
            items
                .retain(|item| !new_items.iter().any(|new| new.get("name") == Some(&item["name"])));
            items.extend(new_items);
        }
        (base, overlay) => *base = overlay,
    }
}
