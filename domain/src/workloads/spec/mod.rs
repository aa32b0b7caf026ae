//! Checks a submission's specs, fills in their defaults, and works out what their pods need.
//!
//! [`check`] is the whole procedure, and each submodule handles one group of fields. A function
//! named `normalise` checks its fields and also rewrites them into the one form that is stored.
//! Nothing here reads the state, so a client can run the same checks before it sends anything.

mod compute;
mod container;
mod defaults;
mod distributed;
mod environment;
mod fault;
mod lifecycle;
mod networks;
mod pod_needs;
mod ports;
mod security;
mod serving;
mod storage;

use allot_bus_schemas::{
    ClusterSettings, NamedValue, Needs, NetworkAttachment, PodNeeds, Preemptibility, Priority,
    Refusal, SubmitWorkload, WorkloadKind, WorkloadSpec, WorkloadSubmitted, features,
    fields::SPEC,
    keys,
    limits::{GPUS_PER_WORKLOAD, PODS_PER_WORKLOAD},
};
pub use compute::{gpu_share, limits};
use container::Runtime;
pub use container::check_upload;
pub(super) use defaults::Defaults;
pub(crate) use defaults::{DEFAULT_GRACE_SECONDS, DEFAULT_LONGEST_GRACE_SECONDS};
pub(super) use distributed::lists_all_peers;
use fault::{Fault, allow_incomplete};
use pod_needs::pod_needs;
pub(super) use pod_needs::require_node_types;
pub(super) use ports::MAX_PORTS;
pub(super) use security::supplemental_groups;
pub(super) use serving::can_grow;
pub use serving::request_timeout_seconds;

use super::{Role, Shape};
use crate::{
    names::{check_count, check_label, check_label_key, check_name, check_word},
    organization::{Ratios, kind_defaults, priority_value, ratios},
    policies::tree,
    role,
    within::Within,
};

const MAX_DATA_SOURCES: usize = 256;

/// This many labels are allowed, and as many annotations again.
const MAX_LABELS: usize = 256;

/// The event for a submission, as far as it has been worked out, and warnings for the submitter.
pub(super) struct Checked {
    pub submitted: WorkloadSubmitted,
    pub warnings: Vec<String>,
}

/// Checks a submission whose assets and policies have been applied. The event has no ids yet.
pub(super) fn check(submit: SubmitWorkload, defaults: &Defaults) -> Result<Checked, Fault> {
    check_name(&submit.name)?;
    check_count(submit.data_sources.len(), MAX_DATA_SOURCES, "data sources")?;
    let kind = kind_of(&submit)?;
    let ratios = ratios(&defaults.settings)?;
    let (priority, category) =
        kind_defaults(&defaults.settings, kind, &submit.source_kind).within("sourceKind")?;
    let SubmitWorkload { name, source_kind, spec, mut master_spec, mut leader_spec, .. } = submit;
    let mut spec = spec.unwrap_or_default();
    let has_leader = leader_spec.is_some();
    let mut warnings = Vec::new();

    let spec_field = Role::Worker.holder();
    defaults::fill(&mut spec, priority, category, &defaults.pools).within(spec_field)?;
    check_labels(&spec).within(spec_field)?;
    let networks = networks::attachments(&spec).within(spec_field)?;
    // The resources are checked before the program. Checking stops at the first thing that is
    // missing, and a spec often gets its program from an asset.
    let worker = pod_needs(&mut spec, &networks, ratios).within(spec_field)?;
    let is_set = lifecycle::normalise(&mut spec, kind, has_leader).within(spec_field)?;
    if let Some(autoscaling) = &spec.autoscaling {
        serving::warn_of_unused_settings(autoscaling, &mut warnings);
    }
    distributed::normalise(&mut spec, master_spec.as_deref()).within(spec_field)?;
    let runtime = Runtime::of(&spec);
    container::normalise(&mut spec, runtime, &mut warnings).within(spec_field)?;

    let first_pod = FirstPod { kind, workers: &spec, networks: &networks, ratios };
    let master = first_pod.check(Role::Master, master_spec.as_deref_mut(), &mut warnings)?;
    let leader = first_pod.check(Role::Leader, leader_spec.as_deref_mut(), &mut warnings)?;

    let size = distributed::size(&spec, kind, has_leader).within(spec_field)?;
    let mut needs = Needs {
        priority: priority_value(spec.priority_class()),
        preemptible: spec.preemptibility() == Preemptibility::Preemptible,
        pool_ids: Vec::new(),
        worker: Some(Box::new(worker)),
        master,
        leader,
        workers_per_replica: size.workers_per_replica,
        min_replicas: size.min_replicas,
        max_replicas: size.max_replicas,
        required_level: topology_level(&spec.annotations, keys::REQUIRED_LEVEL)?,
        preferred_level: topology_level(&spec.annotations, keys::PREFERRED_LEVEL)?,
    };
    check_total_size(Shape(&needs)).within(spec_field)?;
    let first_pods = [master_spec.as_deref(), leader_spec.as_deref()];
    distributed::require_shared_network(&mut needs, &spec, first_pods).within(spec_field)?;
    if spec.served_ports().next().is_some() {
        require_way_into_container(&mut needs);
    }

    // The specs of the workers, the master and the leader often have the same faults, and so give
    // the same warnings.
    warnings.sort();
    warnings.dedup();
    let submitted = WorkloadSubmitted {
        name,
        kind: kind.into(),
        spec: Some(spec),
        master_spec,
        leader_spec,
        needs: Some(needs),
        source_kind,
        is_set,
        ..WorkloadSubmitted::default()
    };
    Ok(Checked { submitted, warnings })
}

/// Checks a submission without its assets and policies. Refuses only the faults that no asset or
/// policy could correct.
pub(crate) fn check_submission(submit: &SubmitWorkload) -> Result<(), Refusal> {
    let mut copy = submit.clone();
    for (role, spec) in
        role::specs_mut([&mut copy.spec, &mut copy.master_spec, &mut copy.leader_spec])
    {
        *spec = without_excluded_items(spec).within(role.holder())?;
    }
    allow_incomplete(check(copy, &Defaults::default()))
}

/// Checks the part of a spec that an asset has. Refuses only the faults that the rest of the spec
/// could not correct.
pub(crate) fn check_part_of_spec(spec: &WorkloadSpec) -> Result<(), Refusal> {
    let mut spec = without_excluded_items(spec)?;
    defaults::fill(&mut spec, Priority::Low, String::new(), &[])?;
    check_labels(&spec)?;
    allow_incomplete(pod_needs(&mut spec, &[], ratios(&ClusterSettings::default())?))?;
    // Another asset or the submitter may supply an image, so the asset may have whatever a
    // container allows.
    allow_incomplete(container::normalise(&mut spec, Runtime::Container, &mut Vec::new()))
}

/// Drops the list items that only exclude an item of an asset or a policy, and so are not complete
/// items.
fn without_excluded_items(spec: &WorkloadSpec) -> Result<WorkloadSpec, Refusal> {
    let mut tree = tree::of(spec)?;
    tree::drop_excluded(SPEC, &mut tree);
    tree::into_spec(tree)
}

pub(super) fn kind_of(submit: &SubmitWorkload) -> Result<WorkloadKind, Refusal> {
    Ok(match check_word(submit.kind, "kind")? {
        WorkloadKind::Unspecified => WorkloadKind::Training,
        kind => kind,
    })
}

/// What the check of a master's or a leader's spec needs to know about the rest of the workload.
struct FirstPod<'a> {
    kind: WorkloadKind,
    workers: &'a WorkloadSpec,
    networks: &'a [NetworkAttachment],
    ratios: [Ratios; 2],
}

impl FirstPod<'_> {
    /// Checks and normalises the role's spec, if the workload has one, and returns its needs.
    fn check(
        &self,
        role: Role,
        spec: Option<&mut WorkloadSpec>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Box<PodNeeds>>, Fault> {
        let Some(spec) = spec else { return Ok(None) };
        self.check_is_allowed(role, spec).within(role.holder())?;
        // Extended resources are mostly network cards. A pod that does not get the workers' cards
        // does not get their networks either.
        let lacks_cards = has_extended_resources(self.workers) && !has_extended_resources(spec);
        let networks = if lacks_cards { &[] } else { self.networks };
        let needs = pod_needs(spec, networks, self.ratios).within(role.holder())?;
        container::normalise(spec, Runtime::of(spec), warnings).within(role.holder())?;
        Ok(Some(Box::new(needs)))
    }

    fn check_is_allowed(&self, role: Role, spec: &WorkloadSpec) -> Result<(), Refusal> {
        let is_inference_leader = self.kind == WorkloadKind::Inference && role == Role::Leader;
        if self.kind != WorkloadKind::Distributed && !is_inference_leader {
            return Err(Refusal::invalid(
                "only the kind Distributed has one; change the kind, or remove it",
            ));
        }
        let specified = tree::of(spec)?;
        if SPEC.iter().any(|field| !field.describes_pod && specified.get(field.name).is_some()) {
            return Err(Refusal::invalid(
                "it may set only what describes one pod, such as command, image and compute; move \
                 its other fields to `spec`",
            ));
        }
        Ok(())
    }
}

fn has_extended_resources(spec: &WorkloadSpec) -> bool {
    spec.compute.as_ref().is_some_and(|compute| !compute.extended_resources.is_empty())
}

fn check_labels(spec: &WorkloadSpec) -> Result<(), Refusal> {
    let count = spec.labels.len().max(spec.annotations.len());
    check_count(count, MAX_LABELS, "labels or annotations")?;
    for label in &spec.labels {
        check_label(&label.name, &label.value).within("labels")?;
    }
    for annotation in &spec.annotations {
        check_label_key(&annotation.name).within("annotations")?;
    }
    Ok(())
}

/// Checks the number of pods and GPUs that the workload has at its largest.
fn check_total_size(shape: Shape<'_>) -> Result<(), Refusal> {
    let roles = || shape.counts(shape.0.max_replicas);
    let pods = roles().map(|(_, count)| count).fold(0, u64::saturating_add);
    check_count(pods as usize, PODS_PER_WORKLOAD as usize, "pods in one workload")
        .within("numWorkers")?;
    let gpus: u64 = roles().map(|(pod, count)| u64::from(pod.gpu_devices) * count).sum();
    check_count(gpus as usize, GPUS_PER_WORKLOAD as usize, "GPU devices in one workload")
}

/// Returns the topology level that the named annotation asks for, or an empty string for none.
fn topology_level(annotations: &[NamedValue], name: &str) -> Result<String, Refusal> {
    let Some(annotation) = annotations.iter().rfind(|annotation| annotation.name == name) else {
        return Ok(String::new());
    };
    check_label_key(&annotation.value).within("spec.annotations")?;
    Ok(annotation.value.clone())
}

/// The gateway's requests go to the first pod. To pass them on, its agent needs a way into the
/// container's network, which is the same node feature that probes need.
fn require_way_into_container(needs: &mut Needs) {
    let first_pod = needs.master.as_mut().or(needs.leader.as_mut()).or(needs.worker.as_mut());
    if let Some(pod) = first_pod
        && pod.features.iter().any(|feature| feature == features::CONTAINERS)
    {
        pod.features.push(features::CONTAINER_PROBES.into());
    }
}
