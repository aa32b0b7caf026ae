//! The labels and annotations of an object and of its pod templates, with those that Run:ai and KAI give a meaning.

use std::collections::BTreeMap;

use allot_bus_schemas::limits::NAME_CHARACTERS;
use serde_json::{Value, json};

use super::taking::{at, take, take_all, take_text};

/// The first that is there counts.
const QUEUE_LABELS: [&str; 3] = ["runai/queue", "kai.scheduler/queue", "project"];

const FRACTIONS: [&str; 4] =
    ["gpu-fraction", "gpu-memory", "gpu-fraction-num-devices", "gpu-fraction-container-name"];

/// Older names of priorities, which KAI keeps.
const PRIORITIES: [(&str, &str); 5] = [
    ("train", "low"),
    ("build-preemptible", "medium-low"),
    ("interactive-preemptible", "medium-low"),
    ("build", "high"),
    ("inference", "very-high"),
];

/// What Kubernetes writes there itself.
const BOOKKEEPING: [&str; 5] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "uid"];

#[derive(Default)]
pub struct Metadata {
    namespace: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    /// The object's own. They are for the pods whose templates have none.
    pub fractions: Value,
    pub priority_class: Option<String>,
}

/// A key that it has with another value is left.
fn take_new(from: &mut Value, into: &mut BTreeMap<String, String>) {
    for (key, value) in from.as_object_mut().into_iter().flatten() {
        if value
            .as_str()
            .is_some_and(|text| into.entry(key.clone()).or_insert_with(|| text.to_owned()) == text)
        {
            value.take();
        }
    }
}

/// As in Kubernetes, a name wins over it, and one that is too long is cut.
pub fn name_prefix(metadata: &mut Value) -> Option<String> {
    let stated = take_text(metadata, "generateName").filter(|_| metadata["name"].is_null())?;
    let room = NAME_CHARACTERS - "-01234567".len();
    Some(stated.chars().take(room).collect::<String>().trim_end_matches('-').to_owned())
}

impl Metadata {
    /// Returns its name.
    pub fn read_object(&mut self, metadata: &mut Value) -> Value {
        self.namespace = take_text(metadata, "namespace");
        take(at(metadata, "annotations"), "kubectl.kubernetes.io/last-applied-configuration");
        self.fractions = self.read_template(metadata);
        take(metadata, "name")
    }

    /// Returns its annotations for a fraction of a GPU.
    pub fn read_template(&mut self, metadata: &mut Value) -> Value {
        take_all(metadata, &BOOKKEEPING);
        let fractions = take_all(at(metadata, "annotations"), &FRACTIONS);
        take_new(at(metadata, "labels"), &mut self.labels);
        take_new(at(metadata, "annotations"), &mut self.annotations);
        fractions
    }

    pub fn write(mut self, submission: &mut Value, warnings: &mut Vec<String>) {
        let queue = QUEUE_LABELS.iter().find_map(|label| self.labels.get(*label)).cloned();
        let namespace =
            self.namespace.map(|name| name.strip_prefix("runai-").unwrap_or(&name).to_owned());
        submission["project"] = queue.or(namespace).into();

        let spec = &mut submission["spec"];
        let priority = self.labels.remove("priorityClassName").or(self.priority_class);
        let renamed = |name: String| {
            PRIORITIES
                .iter()
                .find(|(old, _)| *old == name)
                .map_or(name, |(_, new)| (*new).to_owned())
        };
        spec["priorityClass"] = priority.map(renamed).into();
        spec["preemptibility"] = self.labels.remove("kai.scheduler/preemptibility").into();
        if let Some(name) = self.annotations.get("kai.scheduler/topology") {
            warnings.push(format!(
                "it is placed by its node pool's topology, whether or not that is {name}"
            ));
        }
        for (field, all) in [("labels", self.labels), ("annotations", self.annotations)] {
            spec[field] = all
                .into_iter()
                .map(|(name, value)| json!({"name": name, "value": value}))
                .collect();
        }
    }
}
