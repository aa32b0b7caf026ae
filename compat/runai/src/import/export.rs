//! Collects the objects in saved responses of Run:ai's API.
//!
//! An object's kind is recognized by its shape, so the files may have any names and any order.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    mem,
};

use allot_bus_schemas::{Refusal, limits::MIB};
use allot_documents::Problem;
use serde_json::{Value, json};

use super::{
    json::{prune, text},
    object::{ObjectKind, RunaiObject, id_of},
    report::{Note, ObjectName, Status},
};

// The whole export is held in memory, so its size is limited.
const MAX_FILES: usize = 10_000;
const MAX_OBJECTS: usize = 100_000;
const MAX_TOTAL_BYTES: usize = 64 * MIB;

/// The keys under which responses hold their lists, each with the kind of object in that list.
/// `entries` can hold any kind of asset.
const LISTS: [(&str, Option<ObjectKind>); 9] = [
    ("networkTopologies", Some(ObjectKind::Topology)),
    ("nodepools", Some(ObjectKind::NodePool)),
    ("departments", Some(ObjectKind::Department)),
    ("projects", Some(ObjectKind::Project)),
    ("roles", Some(ObjectKind::Role)),
    ("accessRules", Some(ObjectKind::AccessRule)),
    ("policies", Some(ObjectKind::Policy)),
    ("templates", Some(ObjectKind::Template)),
    ("entries", None),
];

#[derive(Default)]
pub struct Export {
    objects: BTreeMap<ObjectKind, Vec<Value>>,
    /// Where an object is in `objects`, by its kind and its id.
    index_by_id: BTreeMap<(ObjectKind, String), usize>,
    expected_counts: BTreeMap<ObjectKind, ExpectedCount>,
    object_count: usize,
    total_bytes: usize,
    notes: Vec<Note>,
}

/// The least number of objects that a list must have, according to the page saved in `file`.
#[derive(Default, PartialEq, PartialOrd)]
struct ExpectedCount {
    count: u64,
    file: String,
}

pub fn check_file_count(count: usize) -> Result<(), Refusal> {
    check_limit(count, MAX_FILES, "files")
}

fn check_limit(count: usize, max: usize, unit: &str) -> Result<(), Refusal> {
    if count > max {
        let message = format!("the export has over {max} {unit}; import one cluster at a time");
        return Err(Refusal::too_large(message));
    }
    Ok(())
}

impl Export {
    /// Adds the objects in a file, which may hold several responses one after another.
    pub fn add_file(&mut self, file: &str, source: impl Read) -> Result<(), Refusal> {
        let content = allot_documents::read_text(source, MAX_TOTAL_BYTES)
            .map_err(|problem| problem.in_file(file))?;
        self.total_bytes += content.len();
        check_limit(self.total_bytes.div_ceil(MIB), MAX_TOTAL_BYTES / MIB, "MiB")?;
        if content.trim().is_empty() {
            self.note_skipped("File", file, "it is empty; save it again");
        }
        for response in serde_json::Deserializer::from_str(&content).into_iter() {
            let response = response.map_err(|error| {
                let message =
                    format!("this is not valid JSON: {error}; save the API's answer as it is");
                Problem::invalid(error.line() as u32, message).in_file(file)
            })?;
            self.add_value(response, None, file)?;
        }
        Ok(())
    }

    /// Adds an array, a page of a list, or one object. `list_kind` is the kind of object that the
    /// enclosing list holds, if that is known.
    fn add_value(
        &mut self,
        mut value: Value,
        list_kind: Option<ObjectKind>,
        file: &str,
    ) -> Result<(), Refusal> {
        if let Value::Array(items) = value {
            return items.into_iter().try_for_each(|item| self.add_value(item, list_kind, file));
        }
        if let Some((key, kind)) = LISTS.into_iter().find(|(key, _)| is_page_of(&value, key)) {
            let items = value[key].take();
            if let Some(kind) = kind.or_else(|| recognize(&items[0])) {
                self.record_expected_count(kind, &value, file);
            }
            return if items.is_null() { Ok(()) } else { self.add_value(items, kind, file) };
        }

        self.object_count += 1;
        check_limit(self.object_count, MAX_OBJECTS, "objects")?;
        match list_kind.or_else(|| recognize(&value)) {
            Some(kind) if value.is_object() => self.add_object(kind, value),
            _ => self.note_unrecognized(&value, file),
        }
        Ok(())
    }

    fn record_expected_count(&mut self, kind: ObjectKind, page: &Value, file: &str) {
        let next_offset = page["next"].as_u64().or(page["pagination"]["nextOffset"].as_u64());
        let count = match (page["totalRecords"].as_u64(), next_offset) {
            (Some(total), _) => total,
            // There is a further page, so there is at least one object at its offset.
            (None, Some(offset)) if offset > 0 => offset.saturating_add(1),
            (None, _) => return,
        };
        let expected = ExpectedCount { count, file: file.into() };
        let highest = self.expected_counts.entry(kind).or_default();
        if expected > *highest {
            *highest = expected;
        }
    }

    /// An object may be seen twice, because pages overlap, or because two responses each have part
    /// of a policy or a role. The second copy then adds only the fields that the first lacks.
    fn add_object(&mut self, kind: ObjectKind, mut object: Value) {
        prune(&mut object);
        let id = id_of(&object);
        let objects = self.objects.entry(kind).or_default();
        let mut index = objects.len();
        if !id.is_empty() {
            index = *self.index_by_id.entry((kind, id)).or_insert(index);
        }
        match (objects.get_mut(index), object) {
            (Some(Value::Object(first)), Value::Object(second)) => {
                for (field, value) in second {
                    first.entry(field).or_insert(value);
                }
            }
            (_, object) => objects.push(object),
        }
    }

    fn note_unrecognized(&mut self, value: &Value, file: &str) {
        if let Some(code) = value["code"].as_u64() {
            let message =
                format!("it holds Run:ai's error {code}; save it again, as a system administrator");
            self.note_skipped("File", file, &message);
            return;
        }
        let name = match value["meta"]["name"].as_str().or(value["name"].as_str()) {
            Some(name) => format!("{name} in {file}"),
            None => format!("in {file}"),
        };
        let message = "it is nothing that can be imported; docs/operators/import.md lists what is";
        self.note_skipped("Object", &name, message);
    }

    fn note_skipped(&mut self, kind: &str, name: &str, message: &str) {
        let object = ObjectName { kind: kind.into(), name: name.into(), scope: String::new() };
        self.notes.push(Note::new(Status::Skipped, object, "", message));
    }

    /// Returns the notes on the files. Call it after the last file, and before taking any objects.
    pub(super) fn take_notes(&mut self) -> Vec<Note> {
        for (kind, expected) in mem::take(&mut self.expected_counts) {
            let saved_count = self.objects.get(&kind).map_or(0, Vec::len) as u64;
            if saved_count < expected.count {
                let message =
                    "its list goes on beyond what was saved; save the further pages, by offset";
                self.note_skipped("File", &expected.file, message);
            }
        }
        mem::take(&mut self.notes)
    }

    pub(super) fn take(&mut self, kind: ObjectKind) -> Vec<RunaiObject> {
        let objects = self.objects.remove(&kind).unwrap_or_default();
        objects.into_iter().map(|body| RunaiObject::new(kind, body)).collect()
    }

    /// Takes the saved clusters. If none was saved, but the other objects all refer to the same
    /// cluster, returns a placeholder with that cluster's id.
    pub(super) fn take_clusters(&mut self) -> Vec<RunaiObject> {
        let saved = self.take(ObjectKind::Cluster);
        if !saved.is_empty() {
            return saved;
        }
        let mut cluster_ids = BTreeSet::new();
        for object in self.objects.values().flatten() {
            cluster_ids.insert(text(&object["clusterId"]));
            cluster_ids.insert(text(&object["meta"]["clusterId"]));
        }
        cluster_ids.remove("");
        if cluster_ids.len() != 1 {
            return Vec::new();
        }
        vec![RunaiObject::new(ObjectKind::Cluster, json!({"uuid": cluster_ids.first()}))]
    }
}

/// Whether a value is a page that holds its list under `key`. An object with a name is not a page,
/// even if it has such a field.
fn is_page_of(value: &Value, key: &str) -> bool {
    value.get("name").is_none() && value.get(key).is_some_and(|list| !list.is_object())
}

fn recognize(object: &Value) -> Option<ObjectKind> {
    let has = |field| object.get(field).is_some();
    let meta = &object["meta"];
    Some(match meta["kind"].as_str() {
        Some("compute") => ObjectKind::ComputeResource,
        Some("environment") => ObjectKind::Environment,
        Some("workload-template") => ObjectKind::Template,
        Some("accessKey" | "dockerRegistry" | "password" | "genericSecret" | "ngcApiKey") => {
            ObjectKind::Credential
        }
        Some("s3" | "git" | "nfs" | "pvc" | "hostPath" | "config-map" | "secret-volume") => {
            ObjectKind::DataSource
        }
        Some(_) => return None,
        None if meta.get("scopeType").is_some() => ObjectKind::Template,
        None if has("meta") && (has("policy") || has("effective") || has("type")) => {
            ObjectKind::Policy
        }
        None if has("subjectId") => ObjectKind::AccessRule,
        None if has("username") => ObjectKind::User,
        None if has("permissions") || has("permissionSets") => ObjectKind::Role,
        None if has("clientId") && has("enabled") => ObjectKind::ServiceAccount,
        None if has("uuid") => ObjectKind::Cluster,
        None if has("levels") => ObjectKind::Topology,
        None if has("labelKey") || has("overProvisioningRatio") => ObjectKind::NodePool,
        None if has("resources") && (has("parentId") || has("parent")) => ObjectKind::Project,
        None if has("resources") && has("clusterId") => ObjectKind::Department,
        None => return None,
    })
}
