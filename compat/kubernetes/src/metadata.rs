//! Collects the labels and annotations of an object and of its pod templates.
//!
//! Run:ai and the KAI scheduler give some of them a meaning, which Allot honours.

use std::collections::BTreeMap;

use allot_bus_schemas::{NamedValue, Preemptibility, Priority, Refusal, SubmitWorkload};

use crate::{
    ignored::{self, Part, is_ignored},
    objects::{Metadata, TextByKey},
    values::take_word,
};

/// The labels that can name the project. The first one that the object has decides.
const PROJECT_LABELS: [&str; 3] = ["runai/queue", "kai.scheduler/queue", "project"];

/// What a workload gets from the metadata of its object and of all its pod templates.
#[derive(Default)]
pub struct WorkloadMetadata {
    namespace: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    /// The fraction that the object's annotations ask for. It applies to the pods whose templates
    /// ask for none.
    pub default_gpu_fraction: GpuFraction,
    /// The `priorityClassName` of the first pod template that has one.
    priority_class: Option<String>,
}

/// The annotations with which a pod asks for part of a GPU.
#[derive(Clone, Default, PartialEq)]
pub struct GpuFraction {
    pub portion: Option<String>,
    pub memory_mib: Option<String>,
    pub devices: Option<String>,
}

impl WorkloadMetadata {
    pub fn take_from_object(&mut self, metadata: &mut Metadata) {
        self.namespace = metadata.namespace.take();
        metadata.annotations.retain(|key, _| !is_ignored(Part::ObjectAnnotations, key));
        self.default_gpu_fraction = self.take_labels_and_annotations(metadata);
    }

    /// Takes a pod template's metadata, and returns the GPU fraction that its pods get.
    pub fn take_from_template(&mut self, metadata: &mut Metadata) -> GpuFraction {
        let fraction = self.take_labels_and_annotations(metadata);
        if fraction == GpuFraction::default() {
            self.default_gpu_fraction.clone()
        } else {
            fraction
        }
    }

    fn take_labels_and_annotations(&mut self, metadata: &mut Metadata) -> GpuFraction {
        ignored::discard(Part::Metadata, &mut metadata.other);
        let annotations = &mut metadata.annotations;
        annotations.retain(|key, _| !is_ignored(Part::Annotations, key));
        let fraction = GpuFraction {
            portion: annotations.shift_remove("gpu-fraction").flatten(),
            memory_mib: annotations.shift_remove("gpu-memory").flatten(),
            devices: annotations.shift_remove("gpu-fraction-num-devices").flatten(),
        };
        take_unless_conflicting(&mut metadata.labels, &mut self.labels);
        take_unless_conflicting(annotations, &mut self.annotations);
        fraction
    }

    /// Takes a pod's `priorityClassName`, unless an earlier pod had a different one.
    pub fn take_priority_class(&mut self, name: &mut Option<String>) {
        if self.priority_class.is_none() || self.priority_class == *name {
            self.priority_class = name.take();
        }
    }

    pub fn apply_to(
        mut self,
        submit: &mut SubmitWorkload,
        warnings: &mut Vec<String>,
    ) -> Result<(), Refusal> {
        if let Some(project) = PROJECT_LABELS.iter().find_map(|label| self.labels.get(*label)) {
            submit.project.clone_from(project);
        } else if let Some(namespace) = &self.namespace {
            // Run:ai keeps a project's workloads in the namespace `runai-PROJECT`.
            submit.project = namespace.strip_prefix("runai-").unwrap_or(namespace).to_owned();
        }

        let spec = submit.spec.get_or_insert_default();
        let priority = self.labels.remove("priorityClassName").or(self.priority_class);
        let mut priority = priority.map(|name| current_priority_name(&name).to_owned());
        spec.priority_class = take_word::<Priority>(&mut priority, "spec.priorityClass")?;

        let mut preemptibility = self.labels.remove("kai.scheduler/preemptibility");
        spec.preemptibility =
            take_word::<Preemptibility>(&mut preemptibility, "spec.preemptibility")?;

        if let Some(name) = self.annotations.get("kai.scheduler/topology") {
            warnings.push(format!(
                "it is placed by its node pool's topology, whether or not that is {name}"
            ));
        }
        spec.labels = named_values(self.labels);
        spec.annotations = named_values(self.annotations);
        Ok(())
    }
}

/// Moves entries to `collected`. An entry whose key is already there with another value stays in
/// `entries`, and is later reported in a warning as left out.
fn take_unless_conflicting(entries: &mut TextByKey, collected: &mut BTreeMap<String, String>) {
    for (key, value) in entries {
        let Some(text) = value else { continue };
        let first_value = collected.entry(key.clone()).or_insert_with(|| text.clone());
        if first_value == text {
            *value = None;
        }
    }
}

/// Translates the older names of priorities, which the KAI scheduler still takes.
fn current_priority_name(name: &str) -> &str {
    match name {
        "train" => "low",
        "build-preemptible" | "interactive-preemptible" => "medium-low",
        "build" => "high",
        "inference" => "very-high",
        current => current,
    }
}

fn named_values(entries: BTreeMap<String, String>) -> Vec<NamedValue> {
    entries.into_iter().map(|(name, value)| NamedValue { name, value, exclude: false }).collect()
}
