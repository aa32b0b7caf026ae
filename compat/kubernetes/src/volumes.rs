//! From a pod's volumes and its container's mounts to a workload's storage.

use allot_bus_schemas::Refusal;
use serde_json::{Value, json};

use super::taking::{
    at, is_empty, list, refuse_if_stated, take, take_all, take_as, take_flag, take_text,
};

const KINDS: &str = "hostPath, emptyDir, nfs, configMap, secret or persistentVolumeClaim";

/// A volume that nothing mounts is left.
pub fn storage(
    pod: &mut Value,
    container: &mut Value,
    warnings: &mut Vec<String>,
) -> Result<Value, Refusal> {
    let (mut storage, mut sources) = (json!({}), Vec::<(Value, &str, Value)>::new());
    for mount in list(container, "volumeMounts") {
        let name = take(mount, "name");
        let is_first = sources.iter().all(|(known, ..)| *known != name);
        if let Some(volume) = list(pod, "volumes")
            .find(|volume| is_first && !name.is_null() && volume["name"] == name)
        {
            take(volume, "name");
            let (field, source) = source(volume).map_err(|refusal| refusal.within("volumes"))?;
            sources.push((name.clone(), field, source));
        }
        let found = sources.iter().find(|(known, ..)| *known == name);
        let missing =
            || Refusal::invalid(format!("the pod has no volume {name}; add it")).within("volumes");
        let (_, field, mut item) = found.ok_or_else(missing)?.clone();
        if !is_first && field == "emptyDirVolume" {
            warnings.push(format!("each mount of the emptyDir {name} is a folder of its own"));
        }
        // An item's name is its key, so only the first mount of a volume has it.
        item["name"] = if is_first { name } else { Value::Null };
        place(field, &mut item, mount)
            .map_err(|refusal| refusal.within("volumeMounts").within("containers"))?;
        match &mut storage[field] {
            Value::Array(all) => all.push(item),
            none => *none = json!([item]),
        }
    }
    Ok(if is_empty(&storage) { Value::Null } else { storage })
}

fn source(volume: &mut Value) -> Result<(&'static str, Value), Refusal> {
    let kind = volume
        .as_object()
        .into_iter()
        .flat_map(|own| own.keys())
        .find(|key| *key != "name")
        .cloned()
        .unwrap_or_default();
    let own = at(volume, &kind);
    refuse_if_stated(own, "items", "mount all of it, or one key by subPath")?;
    Ok(match kind.as_str() {
        "hostPath" => {
            // The others would create it.
            if ["", "Directory", "File", "Socket"].iter().any(|kind| own["type"] == *kind) {
                take(own, "type");
            }
            ("hostPath", take_all(own, &["path"]))
        }
        "emptyDir" | "" => ("emptyDirVolume", take_all(own, &["medium", "sizeLimit"])),
        "nfs" => ("nfs", take_all(own, &["server", "path", "readOnly"])),
        "configMap" => ("configMapVolume", take_as(own, &[("name", "configMap")])),
        "secret" => ("secretVolume", take_as(own, &[("secretName", "secret")])),
        "persistentVolumeClaim" => ("pvc", take_all(own, &["claimName", "readOnly"])),
        other => {
            return Err(Refusal::invalid(format!("Allot cannot mount a {other:?}; use {KINDS}")));
        }
    })
}

/// In Kubernetes a mount is writable unless it or its volume says otherwise.
fn place(field: &str, item: &mut Value, mount: &mut Value) -> Result<(), Refusal> {
    refuse_if_stated(mount, "subPathExpr", "variables are not expanded; mount the whole volume")?;
    item[if ["pvc", "emptyDirVolume"].contains(&field) { "path" } else { "mountPath" }] =
        take(mount, "mountPath");
    match (field, take_text(mount, "subPath").filter(|part| !part.is_empty())) {
        ("configMapVolume" | "secretVolume", part) => item["subPath"] = part.into(),
        ("hostPath" | "nfs", Some(part)) => {
            item["path"] = format!("{}/{part}", item["path"].as_str().unwrap_or_default()).into()
        }
        (_, Some(_)) => return Err(Refusal::invalid("mount the whole volume, without subPath")),
        (_, None) => {}
    }
    match field {
        "emptyDirVolume" => {}
        "configMapVolume" | "secretVolume" => drop(take(mount, "readOnly")),
        _ => item["readOnly"] = (take_flag(mount, "readOnly") | take_flag(item, "readOnly")).into(),
    }
    if field == "pvc" {
        item["existingPvc"] = true.into();
    }
    Ok(())
}
