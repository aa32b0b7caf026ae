//! Tries manifests against the real rules, in a cluster in memory. If only an optional part of a
//! manifest is refused, that part is removed and the rest is kept.

use allot_bus_schemas::{ActionResult, Refusal};
use allot_documents::to_yaml;
use serde_json::Value;

use super::{
    json::{prune, take},
    object::RunaiObject,
    report::Status,
};

/// The most parts that are removed from one manifest. If it is still refused, it is skipped.
const MAX_REMOVED_PARTS: usize = 100;

/// A cluster in memory. The caller provides it, because this crate does not know Allot's rules.
///
/// Both methods take one manifest, as the very text that will be written.
pub trait Rehearsal {
    /// Says whether the manifest would be refused, and changes nothing.
    fn check(&self, yaml: &str) -> Result<(), Refusal>;

    fn apply(&mut self, yaml: &str) -> Result<ActionResult, Refusal>;
}

/// Removes refused parts from a manifest one at a time, and notes each on `object`. Fails if the
/// refused part is one that the object must not be imported without.
pub(super) fn remove_refused_parts(
    rehearsal: &dyn Rehearsal,
    manifest: &mut Value,
    object: &mut RunaiObject,
) -> Result<(), Refusal> {
    for _ in 0..MAX_REMOVED_PARTS {
        let Err(refusal) = rehearsal.check(&to_yaml(manifest)?) else { break };
        let path = existing_path(manifest, &refusal.field);
        if !is_optional(&path) {
            return Err(refusal);
        }

        let mut field = path.join(".");
        let faulty_index = find_faulty_item(rehearsal, manifest, &path, &refusal);
        if let Some(index) = faulty_index
            && let Some(Value::Array(items)) = value_at(manifest, &path)
        {
            // A list that this leaves empty is pruned below.
            let item = items.remove(index);
            match item.as_str().or(item["name"].as_str()) {
                Some(name) => field += &format!("[{name}]"),
                None => field += &format!("[{index}]"),
            }
        } else if let Some((name, parent_path)) = path.split_last()
            && let Some(parent) = value_at(manifest, parent_path)
        {
            take(parent, name);
        }
        prune(manifest);
        object.note(Status::LeftOut, &field, &refusal.message);
    }
    Ok(())
}

/// Whether importing an object without this part is better than skipping the object.
fn is_optional(path: &[&str]) -> bool {
    matches!(
        path,
        ["description" | "imposedAssets" | "minRuntime" | "permissionSets"]
            | ["schedulingRules" | "defaults" | "rules", _, ..]
    )
}

/// If `path` leads to a list, finds an item that causes the same refusal when it is alone in it.
fn find_faulty_item(
    rehearsal: &dyn Rehearsal,
    manifest: &Value,
    path: &[&str],
    refusal: &Refusal,
) -> Option<usize> {
    let mut trial = manifest.clone();
    let items = value_at(&mut trial, path)?.as_array()?.clone();
    for (index, item) in items.into_iter().enumerate() {
        *value_at(&mut trial, path)? = Value::Array(vec![item]);
        if rehearsal.check(&to_yaml(&trial).ok()?).as_ref() == Err(refusal) {
            return Some(index);
        }
    }
    None
}

/// Splits a refusal's field into keys, as far as they lead through the manifest's mappings.
fn existing_path<'a>(manifest: &Value, field: &'a str) -> Vec<&'a str> {
    let mut path = Vec::new();
    let mut value = manifest;
    for key in field.split(['.', '[']) {
        let Some(child) = value.get(key) else { break };
        value = child;
        path.push(key);
    }
    path
}

fn value_at<'a>(manifest: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(manifest, |value, key| value.get_mut(key))
}
