//! The flags that only some kinds of workload have.

use allot_bus_schemas::{
    Audience, Autoscaling, CleanPodPolicy, Compute, ExtendedResource, Framework, Metric,
    Preemptibility, Protocol, RestartPolicy, ServingConfiguration, ServingPort, SubmitWorkload,
    WorkerOverrides, WorkloadKind, WorkloadSpec, split_words,
};
use anyhow::ensure;
use clap::Args;

use super::{Fields, Flags, container::number, stated};
use crate::arguments::{key_value, seconds_or_duration, word};

pub trait OfKind: Args {
    const KIND: WorkloadKind;

    /// `submit` has the spec of all the other flags.
    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()>;
}

#[derive(Args)]
pub struct Workspace {
    /// Short for --preemptibility preemptible, so that it can borrow beyond its project's quota
    #[arg(long, conflicts_with = "preemptibility", help_heading = "Scheduling")]
    preemptible: bool,
}

impl OfKind for Workspace {
    const KIND: WorkloadKind = WorkloadKind::Workspace;

    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        submit
            .spec
            .iter_mut()
            .filter(|_| self.preemptible)
            .for_each(|spec| spec.set_preemptibility(Preemptibility::Preemptible));
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sweep")]
pub struct Sweep {
    /// Run it this many times, with ALLOT_INDEX from 0 [default: the parallelism]
    #[arg(long, alias = "completions", value_name = "COUNT")]
    runs: Option<u32>,
    /// How many runs at once [default: 1]
    #[arg(long, value_name = "COUNT")]
    parallelism: Option<u32>,
}

impl OfKind for Sweep {
    const KIND: WorkloadKind = WorkloadKind::Training;

    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        (spec.completions, spec.parallelism) = (self.runs, self.parallelism);
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Gang")]
pub struct Gang {
    /// How many, besides the master [default: the least replicas, or 1]
    #[arg(long, value_name = "COUNT")]
    workers: Option<u32>,
    /// Have only workers. JAX never has a master
    #[arg(long, conflicts_with_all = ["master_command", "master_args", "master_gpu_devices_request", "master_extended_resource", "master_no_pvcs", "master_restart_policy"])]
    no_master: bool,
    /// Make it elastic: the fewest workers that it can go on with
    #[arg(long, value_name = "COUNT")]
    min_replicas: Option<u32>,
    /// The most workers that it grows to
    #[arg(long, value_name = "COUNT")]
    max_replicas: Option<u32>,
    /// Processes in each worker [default: one for each GPU]
    #[arg(long, value_name = "COUNT")]
    slots_per_worker: Option<u32>,
    /// When the first pod ends well: Running or All stop the others, and None waits for them [default: Running for MPI]
    #[arg(long, value_name = "POLICY", value_parser = word::<CleanPodPolicy>)]
    clean_pod_policy: Option<CleanPodPolicy>,
    /// Split into words as a shell would [default: the workers']
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    master_command: Option<String>,
    /// The master's own arguments
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    master_args: Option<String>,
    /// The master's GPUs [default: a worker's, and none for MPI's launcher]
    #[arg(long, value_name = "COUNT")]
    master_gpu_devices_request: Option<u32>,
    /// The master's own, instead of the workers'
    #[arg(long, value_name = "NAME=QUANTITY", value_parser = key_value)]
    master_extended_resource: Vec<(String, String)>,
    /// The master mounts all that the workers do, but for their named volumes
    #[arg(long)]
    master_no_pvcs: bool,
    /// A gang restarts as one, so it can only be the same as --restart-policy
    #[arg(long, value_name = "POLICY", value_parser = word::<RestartPolicy>)]
    master_restart_policy: Option<RestartPolicy>,
}

fn words(line: Option<String>) -> anyhow::Result<Vec<String>> {
    split_words(&line.unwrap_or_default()).map_err(anyhow::Error::msg)
}

fn with_gpus(compute: Option<Compute>, gpus: u32) -> Option<Compute> {
    let own = compute.unwrap_or_default();
    let (extended_resources, large_shm_request) = (Vec::new(), own.large_shm_request);
    let Compute { cpu_core_request, cpu_core_limit, cpu_memory_request, cpu_memory_limit, .. } =
        own.clone();
    let plain = Compute {
        cpu_core_request,
        cpu_core_limit,
        cpu_memory_request,
        cpu_memory_limit,
        large_shm_request,
        extended_resources,
        ..Compute::default()
    };
    Some(Compute { gpu_devices_request: Some(gpus), ..if gpus == 0 { plain } else { own } })
}

impl OfKind for Gang {
    const KIND: WorkloadKind = WorkloadKind::Distributed;

    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        ensure!(
            self.master_restart_policy.is_none_or(|policy| policy == spec.restart_policy()),
            "a gang restarts as one, so its master has no policy of its own; use --restart-policy, which is for all its pods"
        );
        let is_mpi = spec.distributed_framework() == Framework::Mpi;
        (spec.min_replicas, spec.max_replicas, spec.slots_per_worker) =
            (self.min_replicas, self.max_replicas, self.slots_per_worker);
        spec.num_workers = self
            .workers
            .or((self.min_replicas.is_none() && submit.template.is_empty()).then_some(1));
        spec.set_clean_pod_policy(self.clean_pod_policy.unwrap_or_default());

        let mut master = WorkloadSpec {
            command: words(self.master_command)?,
            args: words(self.master_args)?,
            ..spec.placed_alike()
        };
        if let Some(gpus) = self.master_gpu_devices_request.or(is_mpi.then_some(0)) {
            master.compute = with_gpus(master.compute, gpus);
        }
        if !self.master_extended_resource.is_empty() {
            let extended =
                |(resource, quantity)| ExtendedResource { resource, quantity, exclude: false };
            master.compute.get_or_insert_default().extended_resources =
                self.master_extended_resource.into_iter().map(extended).collect();
        }
        let has_none = self.no_master || spec.distributed_framework() == Framework::Jax;
        ensure!(
            !has_none || (master == spec.placed_alike() && !self.master_no_pvcs) || is_mpi,
            "JAX has no master; leave out the --master flags"
        );
        // The one that people attach to and publish ports from is the first.
        if !has_none {
            (master.stdin, master.tty, master.ports) =
                (spec.stdin.take(), spec.tty.take(), std::mem::take(&mut spec.ports));
            submit.master_spec = Some(Box::new(master));
            submit.master_no_pvcs = self.master_no_pvcs;
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Serving")]
pub struct Serving {
    /// PORT, or container=8000,protocol=grpc,authorization-type=public,authorized-users=ann:bo,authorized-groups=ml
    #[arg(long, value_name = "PORT", value_parser = serving_port)]
    serving_port: Option<ServingPort>,
    /// A fixed number of them
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["min_replicas", "max_replicas", "metric"])]
    replicas: Option<u32>,
    /// With 0 it stops when it is idle, and a request wakes it [default: 1]
    #[arg(long, value_name = "COUNT")]
    min_replicas: Option<u32>,
    /// The most that it grows to. A metric needs it
    #[arg(long, value_name = "COUNT")]
    max_replicas: Option<u32>,
    /// At the start [default: the least, or 1]
    #[arg(long, value_name = "COUNT")]
    initial_replicas: Option<u32>,
    /// On waking from zero [default: 1]
    #[arg(long, value_name = "COUNT")]
    activation_replicas: Option<u32>,
    /// Scale by concurrency (open requests), throughput (requests a second) or latency (milliseconds)
    #[arg(long, value_parser = word::<Metric>)]
    metric: Option<Metric>,
    /// The most of it that one replica should have
    #[arg(long, value_name = "NUMBER")]
    metric_threshold: Option<u32>,
    /// Aim at this much of that [default: 70]
    #[arg(long, value_name = "PERCENT")]
    metric_threshold_percentage: Option<f64>,
    /// Further requests for a replica wait at the gateway
    #[arg(long, value_name = "COUNT")]
    concurrency_hard_limit: Option<u32>,
    /// It shrinks when fewer have sufficed for this long [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    scale_down_delay_seconds: Option<u32>,
    /// The last replica stays this much longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    scale_to_zero_retention_seconds: Option<u32>,
    /// A replica that is not ready by then fails
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    initialization_timeout_seconds: Option<u32>,
    /// For a reply to begin, and for each silence in it [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    request_timeout_seconds: Option<u32>,
}

fn serving_port(text: &str) -> Result<ServingPort, String> {
    if let Ok(container) = text.parse() {
        return Ok(ServingPort { container, ..ServingPort::default() });
    }
    let own = Fields::read(
        text,
        "container=8000,protocol=http,authorization-type=public,authorized-users=ann:bo,authorized-groups=ml",
    )?;
    Ok(ServingPort {
        container: own.get("container").map(number).transpose()?.unwrap_or(0),
        protocol: own.word::<Protocol>("protocol")?,
        authorization_type: own.word::<Audience>("authorization-type")?,
        authorized_users: own.list("authorized-users"),
        authorized_groups: own.list("authorized-groups"),
    })
}

impl Flags for Serving {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        spec.serving_port = self.serving_port;
        spec.autoscaling = stated(Autoscaling {
            min_replicas: self.min_replicas.or(self.replicas),
            max_replicas: self.max_replicas.or(self.replicas),
            initial_replicas: self.initial_replicas,
            activation_replicas: self.activation_replicas,
            metric: self.metric.unwrap_or_default().into(),
            metric_threshold: self.metric_threshold,
            metric_threshold_percentage: self.metric_threshold_percentage,
            concurrency_hard_limit: self.concurrency_hard_limit,
            scale_down_delay_seconds: self.scale_down_delay_seconds,
            scale_to_zero_retention_seconds: self.scale_to_zero_retention_seconds,
        });
        let Self { initialization_timeout_seconds, request_timeout_seconds, .. } = self;
        spec.serving_configuration = stated(ServingConfiguration {
            initialization_timeout_seconds,
            request_timeout_seconds,
        });
        Ok(())
    }
}

impl OfKind for Serving {
    const KIND: WorkloadKind = WorkloadKind::Inference;

    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        self.fill(submit.spec.get_or_insert_default())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Workers")]
pub struct Led {
    /// Beside each leader. They are like it, but for the flags below
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    workers: u32,
    /// Split into words as a shell would
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    worker_command: Option<String>,
    /// The workers' own arguments
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    worker_args: Option<String>,
    /// The workers' own image
    #[arg(long, value_name = "IMAGE")]
    worker_image: Option<String>,
    /// GPUs of each worker
    #[arg(long, value_name = "COUNT")]
    worker_gpu_devices_request: Option<u32>,
    #[command(flatten)]
    serving: Serving,
}

impl OfKind for Led {
    const KIND: WorkloadKind = WorkloadKind::Inference;

    fn shape(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        self.serving.fill(spec)?;
        if self.workers == 0 {
            return Ok(());
        }
        let leader = WorkloadSpec { probes: spec.probes.take(), ..spec.placed_alike() };
        spec.num_workers = Some(self.workers);
        submit.leader_spec = Some(Box::new(leader));
        submit.worker_overrides = stated(WorkerOverrides {
            command: words(self.worker_command)?,
            args: words(self.worker_args)?,
            image: self.worker_image.unwrap_or_default(),
            gpu_devices_request: self.worker_gpu_devices_request,
        });
        Ok(())
    }
}
