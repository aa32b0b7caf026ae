//! What the workers, and a master or a leader, each have before the policies give their defaults.
//!
//! The assets lie beneath every role's spec, so a master gets from them what it would get from flags. It also inherits
//! the program, the variables, the storage and the like from the workers' spec, unless it states its own. A few fields
//! make sense for one pod alone, and go from the assets to the master or the leader instead of the workers.

use allot_bus_schemas::{
    Compute, Framework, Refusal, Section, SubmitWorkload, Word, WorkerOverrides, WorkloadKind,
    WorkloadSpec,
    fields::{SPEC, Shape},
};
use serde_json::{Value, json};

use super::lay_over;
use crate::policies::{Effective, Entry, tree};

/// A master or a leader takes these from the assets, but not from the workers' spec.
const PLACEMENT: [&str; 4] = ["compute", "nodeAffinityRequired", "nodeType", "tolerations"];

/// The fields of `compute` that a pod without GPUs does not inherit. Extended resources are mostly the GPUs' NICs.
const OF_GPUS: [&str; 8] = [
    "gpuDevicesRequest",
    "gpuRequestType",
    "gpuPortionRequest",
    "gpuPortionLimit",
    "gpuMemoryRequest",
    "gpuMemoryLimit",
    "migProfile",
    "extendedResources",
];

pub(super) struct Roles<'a> {
    submit: &'a SubmitWorkload,
    assets: Value,
    /// The assets with `spec` laid over them.
    shared: Value,
}

impl<'a> Roles<'a> {
    pub fn new(submit: &'a SubmitWorkload, assets: Value) -> Result<Self, Refusal> {
        let mut shared = assets.clone();
        if let Some(spec) = &submit.spec {
            lay_over(&mut shared, spec).map_err(|refusal| refusal.within("spec"))?;
        }
        if submit.master_no_pvcs && submit.master_spec.is_none() {
            return Err(Refusal::invalid("there is no master; leave it out").within("masterNoPvcs"));
        }
        Ok(Self { submit, assets, shared })
    }

    pub fn workers(&self) -> Result<Value, Refusal> {
        let mut workers = self.shared.clone();
        for field in self.fields_of_the_first_pod() {
            if self.assets.get(field).is_some() {
                remove(&mut workers, field);
                let stated = tree::of(&self.submit.spec.clone().unwrap_or_default())?;
                if let Some(value) = stated.get(field) {
                    workers[field] = value.clone();
                }
            }
        }
        if let Some(WorkerOverrides { command, args, image, gpu_devices_request }) =
            self.submit.worker_overrides.clone()
        {
            if gpu_devices_request == Some(0) {
                remove_gpus(&mut workers);
            }
            let compute =
                gpu_devices_request.map(|_| Compute { gpu_devices_request, ..Compute::default() });
            lay_over(
                &mut workers,
                &WorkloadSpec { command, args, image, compute, ..WorkloadSpec::default() },
            )?;
        }
        Ok(workers)
    }

    /// The spec of the master or the leader, and the settings of the policies that hold for it.
    pub fn first_pod(
        &self,
        section: Section,
        spec: &WorkloadSpec,
        policy: &Effective,
    ) -> Result<(Value, Vec<Entry>), Refusal> {
        let stated = tree::of(spec)?;
        // A Kubernetes object has a whole template for each role.
        if !self.submit.source_kind.is_empty() {
            return Ok((stated, policy.entries_lending(section, |_| false)));
        }
        let entries = policy.entries_lending(section, |_| false);
        let has_default = |field: &str| entries.iter().any(|entry| entry.sets(section, field));
        let has_program = ["command", "image"]
            .iter()
            .any(|field| stated.get(field).is_some() || has_default(field));
        let has_no_gpus = self.has_no_gpus(section, spec);

        let mut inherited = json!({});
        for field in SPEC.iter().filter(|field| !has_default(field.name)) {
            let is_stated = stated.get(field.name).is_some();
            let is_merged = matches!(field.shape, Shape::Group(_) | Shape::Items(_));
            let source = match field.name {
                "command" | "args" if has_program => continue,
                "imagePullPolicy" if !spec.image.is_empty() => continue,
                "command" | "args" => &self.shared,
                name if PLACEMENT.contains(&name)
                    || self.fields_of_the_first_pod().contains(&name) =>
                {
                    &self.assets
                }
                _ if field.is_inherited && !is_stated => &self.shared,
                _ if field.is_inherited && is_merged => &self.assets,
                _ => continue,
            };
            if let Some(value) = source.get(field.name) {
                inherited[field.name] = value.clone();
            }
        }
        if has_no_gpus {
            remove_gpus(&mut inherited);
        }
        if self.has_other_extended_resources(spec)
            && let Some(compute) = inherited.get_mut("compute")
        {
            remove(compute, "extendedResources");
        }
        tree::overlay(SPEC, &mut inherited, &stated);
        if self.submit.master_no_pvcs
            && let Some(storage) = inherited.get_mut("storage")
        {
            remove(storage, "pvc");
        }

        let is_lent = |path: &str| match path.split_once('.').unwrap_or((path, "")) {
            ("command" | "args", _) => !has_program,
            ("compute", field) => !(has_no_gpus && OF_GPUS.contains(&field)),
            ("storage", "pvc") => !self.submit.master_no_pvcs,
            _ => true,
        };
        Ok((inherited, policy.entries_lending(section, is_lent)))
    }

    /// People attach to a master and reach its ports, and only a leader takes the requests that a probe tests for.
    fn fields_of_the_first_pod(&self) -> &'static [&'static str] {
        if !self.submit.source_kind.is_empty() {
            &[]
        } else if self.submit.master_spec.is_some() {
            &["stdin", "tty", "ports"]
        } else if self.submit.leader_spec.is_some() && self.submit.kind() == WorkloadKind::Inference
        {
            &["probes"]
        } else {
            &[]
        }
    }

    /// MPI's launcher has none unless it asks.
    fn has_no_gpus(&self, section: Section, spec: &WorkloadSpec) -> bool {
        let is_launcher = section == Section::Master
            && self.shared["distributedFramework"] == Framework::Mpi.word();
        match spec.compute.as_ref().and_then(|compute| compute.gpu_devices_request) {
            Some(gpus) => gpus == 0,
            None => is_launcher,
        }
    }

    /// Those that it has instead of the workers' replace the assets' too.
    fn has_other_extended_resources(&self, spec: &WorkloadSpec) -> bool {
        let of = |spec: &WorkloadSpec| spec.compute.clone().unwrap_or_default().extended_resources;
        !of(spec).is_empty() && Some(of(spec)) != self.submit.spec.as_deref().map(of)
    }
}

fn remove(group: &mut Value, field: &str) {
    if let Some(group) = group.as_object_mut() {
        group.shift_remove(field);
    }
}

fn remove_gpus(spec: &mut Value) {
    if let Some(compute) = spec.get_mut("compute") {
        for field in OF_GPUS {
            remove(compute, field);
        }
    }
}
