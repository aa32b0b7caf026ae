//! Stacks a submission's assets and specs into one spec for each role (worker, master or leader),
//! before the policies apply.
//!
//! The assets (the template, the environment, the compute resource and the data sources) are the
//! lowest layers of every role's spec, so an asset's fields reach a master just as command-line
//! flags do. A master or a leader also inherits the program, the environment variables, the storage
//! and the like from the workers' spec, unless it specifies its own. A few fields make sense for
//! one pod only. Those go from the assets to the master or the leader instead of the workers.

use allot_bus_schemas::{
    Compute, EntityType, ExtendedResource, Framework, Refusal, Section, SubmitWorkload, Word,
    WorkerOverrides, WorkloadKind, WorkloadSpec,
    fields::{Field, SPEC, Shape},
};
use serde_json::{Value, json};

use super::{Role, templates};
use crate::{
    State,
    access::Place,
    policies::{Effective, Entry, tree},
    secrets::{Vault, open_any, reveal},
    within::Within,
};

/// A master or a leader takes these fields from the assets, but never from the workers' spec.
const PLACEMENT_FIELDS: [&str; 4] = ["compute", "nodeAffinityRequired", "nodeType", "tolerations"];

/// The fields of `compute` that a pod without GPUs does not inherit. Extended resources are among
/// them because they are mostly the network cards that go with the GPUs.
const GPU_FIELDS: [&str; 8] = [
    "gpuDevicesRequest",
    "gpuRequestType",
    "gpuPortionRequest",
    "gpuPortionLimit",
    "gpuMemoryRequest",
    "gpuMemoryLimit",
    "migProfile",
    "extendedResources",
];

/// The layers of one submission, as JSON trees.
pub(super) struct Layers<'a> {
    submit: &'a SubmitWorkload,
    /// All the assets, stacked.
    assets: Value,
    /// The submission's `spec`.
    spec: Value,
    /// `spec` laid over `assets`.
    spec_over_assets: Value,
}

pub(super) struct RoleSpec {
    /// What the assets and the submitter specify for the role.
    pub specified: Value,
    /// The policy settings that apply to the role.
    pub settings: Vec<Entry>,
}

impl<'a> Layers<'a> {
    pub fn new(
        state: &State,
        vault: &dyn Vault,
        place: Place,
        submit: &'a SubmitWorkload,
    ) -> Result<Self, Refusal> {
        let assets = stack_assets(state, vault, place, submit)?;
        let spec = match &submit.spec {
            Some(spec) => tree::of(spec).within(Role::Worker.holder())?,
            None => json!({}),
        };
        if submit.master_no_pvcs && submit.master_spec.is_none() {
            return Err(Refusal::invalid("there is no master; leave it out").within("masterNoPvcs"));
        }
        let mut spec_over_assets = assets.clone();
        lay_over(&mut spec_over_assets, &spec);
        Ok(Self { submit, assets, spec, spec_over_assets })
    }

    /// Stacks the layers of one role. `spec` is what the submitter wrote for that role.
    pub fn for_role(
        &self,
        role: Role,
        spec: &WorkloadSpec,
        policy: &Effective,
    ) -> Result<RoleSpec, Refusal> {
        match role {
            Role::Worker => Ok(RoleSpec {
                specified: self.for_workers()?,
                settings: policy.entries(Section::Worker),
            }),
            Role::Master => self.for_first_pod(Section::Master, spec, policy).within(role.holder()),
            Role::Leader => self.for_first_pod(Section::Leader, spec, policy).within(role.holder()),
        }
    }

    fn for_workers(&self) -> Result<Value, Refusal> {
        let mut workers = self.spec_over_assets.clone();
        for &field in self.first_pod_fields() {
            if self.assets.get(field).is_some() {
                remove(&mut workers, field);
                if let Some(value) = self.spec.get(field) {
                    workers[field] = value.clone();
                }
            }
        }
        if let Some(overrides) = self.submit.worker_overrides.clone() {
            let WorkerOverrides { command, args, image, gpu_devices_request } = overrides;
            if gpu_devices_request == Some(0) {
                remove_gpus(&mut workers);
            }
            let mut spec = WorkloadSpec { command, args, image, ..WorkloadSpec::default() };
            if gpu_devices_request.is_some() {
                spec.compute = Some(Compute { gpu_devices_request, ..Compute::default() });
            }
            lay_over(&mut workers, &tree::of(&spec)?);
        }
        Ok(workers)
    }

    /// Stacks the layers of the master or the leader.
    fn for_first_pod(
        &self,
        section: Section,
        spec: &WorkloadSpec,
        policy: &Effective,
    ) -> Result<RoleSpec, Refusal> {
        let written = tree::of(spec)?;
        let settings = policy.entries_inheriting(section, |_| false);
        if self.is_kubernetes_object() {
            return Ok(RoleSpec { specified: written, settings });
        }
        // A policy's default for this very role outranks whatever the role would inherit.
        let has_default = |field: &str| settings.iter().any(|entry| entry.sets(section, field));
        let has_value = |field: &str| written.get(field).is_some() || has_default(field);
        let has_own_program = has_value("command") || has_value("image");
        let has_no_gpus = self.has_no_gpus(section, spec);

        let mut specified = json!({});
        for field in SPEC {
            let is_withheld = match field.name {
                name if has_default(name) => true,
                "command" | "args" => has_own_program,
                "imagePullPolicy" => !spec.image.is_empty(),
                _ => false,
            };
            if !is_withheld && let Some(value) = self.inherited_value(field, &written) {
                specified[field.name] = value.clone();
            }
        }
        if has_no_gpus {
            remove_gpus(&mut specified);
        }
        if self.has_other_extended_resources(spec) {
            remove_inner(&mut specified, "compute", "extendedResources");
        }
        tree::overlay(SPEC, &mut specified, &written);
        if self.submit.master_no_pvcs {
            remove_inner(&mut specified, "storage", "pvc");
        }

        // The role inherits the policies' defaults for the workers, with the same exceptions.
        let inherits_default = |path: &str| match path.split_once('.').unwrap_or((path, "")) {
            ("command" | "args", _) => !has_own_program,
            ("compute", field) => !(has_no_gpus && GPU_FIELDS.contains(&field)),
            ("storage", "pvc") => !self.submit.master_no_pvcs,
            _ => true,
        };
        Ok(RoleSpec { specified, settings: policy.entries_inheriting(section, inherits_default) })
    }

    /// Returns the value that a master or a leader inherits for a field. `written` is the spec that
    /// the submitter wrote for that role.
    fn inherited_value(&self, field: &Field, written: &Value) -> Option<&Value> {
        let name = field.name;
        let layer = if matches!(name, "command" | "args") {
            &self.spec_over_assets
        } else if PLACEMENT_FIELDS.contains(&name) || self.first_pod_fields().contains(&name) {
            &self.assets
        } else if !field.is_inherited {
            return None;
        } else if written.get(name).is_none() {
            &self.spec_over_assets
        } else if matches!(field.shape, Shape::Group(_) | Shape::Items(_)) {
            // The role's own group or list replaces the workers', but is merged with the assets'.
            &self.assets
        } else {
            return None;
        };
        layer.get(name)
    }

    /// Returns the fields that the assets give to the master or the leader instead of the workers.
    /// People attach to a master and connect to its ports. Only a leader receives a model's
    /// requests, so only it gets the readiness probe.
    fn first_pod_fields(&self) -> &'static [&'static str] {
        let submit = self.submit;
        if self.is_kubernetes_object() {
            &[]
        } else if submit.master_spec.is_some() {
            &["stdin", "tty", "ports"]
        } else if submit.leader_spec.is_some() && submit.kind() == WorkloadKind::Inference {
            &["probes"]
        } else {
            &[]
        }
    }

    /// A Kubernetes object has a complete pod template for each role, so nothing is inherited.
    fn is_kubernetes_object(&self) -> bool {
        !self.submit.source_kind.is_empty()
    }

    fn has_no_gpus(&self, section: Section, spec: &WorkloadSpec) -> bool {
        if let Some(gpus) = spec.compute.as_ref().and_then(|compute| compute.gpu_devices_request) {
            return gpus == 0;
        }
        // MPI's launcher gets no GPUs unless it asks for them.
        section == Section::Master
            && self.spec_over_assets["distributedFramework"] == Framework::Mpi.word()
    }

    /// A role whose extended resources differ from the workers' gets none from the assets.
    fn has_other_extended_resources(&self, spec: &WorkloadSpec) -> bool {
        let resources = extended_resources(spec);
        let workers = self.submit.spec.as_deref().map(extended_resources);
        !resources.is_empty() && Some(resources) != workers
    }
}

fn extended_resources(spec: &WorkloadSpec) -> &[ExtendedResource] {
    spec.compute.as_ref().map_or(&[], |compute| &compute.extended_resources)
}

/// Stacks the specs of the assets that a submission names, with their secret values decrypted.
fn stack_assets(
    state: &State,
    vault: &dyn Vault,
    place: Place,
    submit: &SubmitWorkload,
) -> Result<Value, Refusal> {
    let mut references = vec![
        (EntityType::Template, "template", &submit.template),
        (EntityType::Environment, "environment", &submit.environment),
        (EntityType::ComputeResource, "computeResource", &submit.compute_resource),
    ];
    references.retain(|(_, _, name)| !name.is_empty());
    for name in &submit.data_sources {
        references.push((EntityType::DataSource, "dataSources", name));
    }

    let mut stacked = json!({});
    for (kind, field, name) in references {
        let layer = match (state.asset_for(kind, place, 0, name), templates::built_in(name)) {
            (Ok(asset), _) => {
                let mut spec = asset.spec.clone().unwrap_or_default();
                let values = open_any(vault, asset.sealed.as_ref())?;
                reveal(Role::Worker.holder(), &mut spec, &values);
                tree::of(&spec)?
            }
            (Err(_), Some(built_in)) if kind == EntityType::Template => tree::of(built_in)?,
            (Err(refusal), _) => return Err(refusal.within(field)),
        };
        lay_over(&mut stacked, &layer);
    }
    Ok(stacked)
}

/// Lays one spec over another. A new command does not get the arguments of the one it replaces.
pub(super) fn lay_over(base: &mut Value, top: &Value) {
    if top.get("command").is_some() {
        remove(base, "args");
    }
    tree::overlay(SPEC, base, top);
}

fn remove(group: &mut Value, field: &str) {
    if let Some(group) = group.as_object_mut() {
        group.shift_remove(field);
    }
}

fn remove_inner(spec: &mut Value, group: &str, field: &str) {
    if let Some(group) = spec.get_mut(group) {
        remove(group, field);
    }
}

fn remove_gpus(spec: &mut Value) {
    for field in GPU_FIELDS {
        remove_inner(spec, "compute", field);
    }
}
