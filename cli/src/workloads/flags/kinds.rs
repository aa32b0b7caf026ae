//! The flags that only workspaces, sweeps or gangs have. A sweep runs one command many times, and a
//! gang is a group of pods that start together.

use allot_bus_schemas::{
    CleanPodPolicy, Compute, Framework, Preemptibility, RestartPolicy, SubmitWorkload,
    WorkloadKind, WorkloadSpec, split_words,
};
use anyhow::ensure;
use clap::Args;

use super::{resources::extended_resources, traits::KindFlags};
use crate::parsers::{key_value, word};

#[derive(Args)]
pub struct Workspace {
    /// Let the workspace borrow beyond its project's quota, and be preempted. This is short for
    /// --preemptibility preemptible
    #[arg(long, conflicts_with = "preemptibility", help_heading = "Scheduling")]
    preemptible: bool,
}

impl KindFlags for Workspace {
    const KIND: WorkloadKind = WorkloadKind::Workspace;

    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        if self.preemptible {
            submit.spec.get_or_insert_default().set_preemptibility(Preemptibility::Preemptible);
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sweep")]
pub struct Sweep {
    /// Run the command this many times. Each run gets its number, from 0, in ALLOT_INDEX [default:
    /// the value of --parallelism]
    #[arg(long, alias = "completions", value_name = "COUNT")]
    runs: Option<u32>,
    /// How many runs may run at the same time [default: 1]
    #[arg(long, value_name = "COUNT")]
    parallelism: Option<u32>,
}

impl KindFlags for Sweep {
    const KIND: WorkloadKind = WorkloadKind::Training;

    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        spec.completions = self.runs;
        spec.parallelism = self.parallelism;
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Gang")]
pub struct Gang {
    /// The number of workers, not counting the master [default: --min-replicas, or 1]
    #[arg(long, value_name = "COUNT")]
    workers: Option<u32>,
    /// Start only workers, and no master. A JAX gang never has a master
    #[arg(long, conflicts_with_all = [
        "master_command",
        "master_args",
        "master_gpu_devices_request",
        "master_extended_resource",
        "master_no_pvcs",
        "master_restart_policy",
    ])]
    no_master: bool,
    /// Make the gang elastic, so that it can keep running with as few as this many workers
    #[arg(long, value_name = "COUNT")]
    min_replicas: Option<u32>,
    /// The largest number of workers to which an elastic gang grows
    #[arg(long, value_name = "COUNT")]
    max_replicas: Option<u32>,
    /// The number of processes in each worker [default: one for each GPU]
    #[arg(long, value_name = "COUNT")]
    slots_per_worker: Option<u32>,
    /// What happens when the first pod succeeds: Running or All stops the other pods, and None
    /// waits for them [default: Running for MPI]
    #[arg(long, value_name = "POLICY", value_parser = word::<CleanPodPolicy>)]
    clean_pod_policy: Option<CleanPodPolicy>,
    /// The master's command, which is split into words as a shell would split it [default: the
    /// workers' command]
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    master_command: Option<String>,
    /// The master's arguments, which are split in the same way
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    master_args: Option<String>,
    /// The number of GPUs for the master [default: as many as a worker has, or 0 for MPI's
    /// launcher]
    #[arg(long, value_name = "COUNT")]
    master_gpu_devices_request: Option<u32>,
    /// Request this extended resource for the master, instead of those of the workers
    #[arg(long, value_name = "NAME=QUANTITY", value_parser = key_value)]
    master_extended_resource: Vec<(String, String)>,
    /// Do not mount the workers' named volumes in the master. It still gets their other mounts
    #[arg(long)]
    master_no_pvcs: bool,
    /// The master's restart policy. It must equal --restart-policy, because a gang restarts as a
    /// whole
    #[arg(long, value_name = "POLICY", value_parser = word::<RestartPolicy>)]
    master_restart_policy: Option<RestartPolicy>,
}

/// Splits a flag's value into words as a shell would.
pub(super) fn shell_words(line: Option<String>) -> anyhow::Result<Vec<String>> {
    split_words(&line.unwrap_or_default()).map_err(anyhow::Error::msg)
}

/// Returns a worker's resources with a different number of GPUs. With no GPUs, only the cores and
/// memory are kept, since the other fields describe GPUs or the devices that go with them.
fn with_gpus(worker: Compute, gpus: u32) -> Compute {
    if gpus > 0 {
        return Compute { gpu_devices_request: Some(gpus), ..worker };
    }
    Compute {
        gpu_devices_request: Some(0),
        cpu_core_request: worker.cpu_core_request,
        cpu_core_limit: worker.cpu_core_limit,
        cpu_memory_request: worker.cpu_memory_request,
        cpu_memory_limit: worker.cpu_memory_limit,
        large_shm_request: worker.large_shm_request,
        ..Compute::default()
    }
}

impl KindFlags for Gang {
    const KIND: WorkloadKind = WorkloadKind::Distributed;

    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        ensure!(
            self.master_restart_policy.is_none_or(|policy| policy == spec.restart_policy()),
            "a gang restarts as one, so its master has no policy of its own; use \
             --restart-policy, which is for all its pods"
        );
        spec.min_replicas = self.min_replicas;
        spec.max_replicas = self.max_replicas;
        spec.slots_per_worker = self.slots_per_worker;
        spec.set_clean_pod_policy(self.clean_pod_policy.unwrap_or_default());
        spec.num_workers = self.workers;
        // A default here would override the number that --min-replicas or a template implies.
        if self.workers.is_none() && self.min_replicas.is_none() && submit.template.is_empty() {
            spec.num_workers = Some(1);
        }

        let is_mpi = spec.distributed_framework() == Framework::Mpi;
        let mut master = WorkloadSpec {
            command: shell_words(self.master_command)?,
            args: shell_words(self.master_args)?,
            ..spec.placement_fields()
        };
        let default_master_gpus = if is_mpi { Some(0) } else { None };
        if let Some(gpus) = self.master_gpu_devices_request.or(default_master_gpus) {
            master.compute = Some(with_gpus(master.compute.unwrap_or_default(), gpus));
        }
        if !self.master_extended_resource.is_empty() {
            master.compute.get_or_insert_default().extended_resources =
                extended_resources(self.master_extended_resource);
        }

        if self.no_master || spec.distributed_framework() == Framework::Jax {
            // MPI's master gets no GPUs by default, so it differs from the workers even when no
            // flag was given.
            let has_master_flags = self.master_no_pvcs || master != spec.placement_fields();
            ensure!(is_mpi || !has_master_flags, "JAX has no master; leave out the --master flags");
            return Ok(());
        }
        // The master is the first pod, so it is the one that people attach to and that publishes
        // ports.
        master.stdin = spec.stdin.take();
        master.tty = spec.tty.take();
        master.ports = std::mem::take(&mut spec.ports);
        submit.master_spec = Some(Box::new(master));
        submit.master_no_pvcs = self.master_no_pvcs;
        Ok(())
    }
}
