//! The flags that only inference workloads have.

use allot_bus_schemas::{
    Audience, Autoscaling, Metric, Protocol, ServingConfiguration, ServingPort, SubmitWorkload,
    WorkerOverrides, WorkloadKind, WorkloadSpec,
};
use clap::Args;

use super::{
    fields::{Fields, port_number},
    kinds::shell_words,
    traits::{KindFlags, SpecFlags},
};
use crate::parsers::{if_specified, seconds_or_duration, word};

const SERVING_PORT_EXAMPLE: &str = "container=8000,protocol=http,authorization-type=public,\
                                    authorized-users=ann:bo,authorized-groups=ml";

#[derive(Args)]
#[command(next_help_heading = "Serving")]
pub struct Serving {
    /// The port on which the model listens. Give a number, or fields such as
    /// container=8000,protocol=grpc,authorization-type=public. To name who may call it, add
    /// authorized-users=ann:bo or authorized-groups=ml
    #[arg(long, value_name = "PORT", value_parser = serving_port)]
    serving_port: Option<ServingPort>,
    /// Run exactly this many replicas, without autoscaling
    #[arg(
        long,
        value_name = "COUNT",
        conflicts_with_all = ["min_replicas", "max_replicas", "metric"]
    )]
    replicas: Option<u32>,
    /// The smallest number of replicas. With 0, the model stops when it is idle, and the next
    /// request starts it again [default: 1]
    #[arg(long, value_name = "COUNT")]
    min_replicas: Option<u32>,
    /// The largest number of replicas. --metric requires this
    #[arg(long, value_name = "COUNT")]
    max_replicas: Option<u32>,
    /// The number of replicas to start with [default: --min-replicas, or 1]
    #[arg(long, value_name = "COUNT")]
    initial_replicas: Option<u32>,
    /// The number of replicas to start when scaling up from zero [default: 1]
    #[arg(long, value_name = "COUNT")]
    activation_replicas: Option<u32>,
    /// The metric to scale by: concurrency (open requests), throughput (requests per second) or
    /// latency (milliseconds)
    #[arg(long, value_parser = word::<Metric>)]
    metric: Option<Metric>,
    /// The highest value of the metric that one replica should have
    #[arg(long, value_name = "NUMBER")]
    metric_threshold: Option<u32>,
    /// Scale so that each replica is at this percentage of the threshold [default: 70]
    #[arg(long, value_name = "PERCENT")]
    metric_threshold_percentage: Option<f64>,
    /// The most requests that one replica is sent at a time. Further requests wait at the gateway
    #[arg(long, value_name = "COUNT")]
    concurrency_hard_limit: Option<u32>,
    /// Scale down only after fewer replicas would have been enough for this many seconds [default:
    /// 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    scale_down_delay_seconds: Option<u32>,
    /// When scaling to zero, keep the last replica for this many seconds longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    scale_to_zero_retention_seconds: Option<u32>,
    /// Fail a replica that is not ready within this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    initialization_timeout_seconds: Option<u32>,
    /// Fail a request if its response does not begin, or pauses, for this many seconds [default:
    /// 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds_or_duration)]
    request_timeout_seconds: Option<u32>,
}

fn serving_port(text: &str) -> Result<ServingPort, String> {
    if let Ok(container) = text.parse() {
        return Ok(ServingPort { container, ..ServingPort::default() });
    }
    let fields = Fields::parse(text, SERVING_PORT_EXAMPLE)?;
    Ok(ServingPort {
        container: fields.get("container").map(port_number).transpose()?.unwrap_or(0),
        protocol: fields.word::<Protocol>("protocol")?,
        authorization_type: fields.word::<Audience>("authorization-type")?,
        authorized_users: fields.list("authorized-users"),
        authorized_groups: fields.list("authorized-groups"),
    })
}

impl SpecFlags for Serving {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        spec.serving_port = self.serving_port;
        spec.autoscaling = if_specified(Autoscaling {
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
        spec.serving_configuration = if_specified(ServingConfiguration {
            initialization_timeout_seconds: self.initialization_timeout_seconds,
            request_timeout_seconds: self.request_timeout_seconds,
        });
        Ok(())
    }
}

impl KindFlags for Serving {
    const KIND: WorkloadKind = WorkloadKind::Inference;

    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        self.fill(submit.spec.get_or_insert_default())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Workers")]
pub struct DistributedServing {
    /// The number of workers for each leader. Workers have the leader's settings, except for those
    /// that the --worker flags give
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    workers: u32,
    /// The workers' command, which is split into words as a shell would split it
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    worker_command: Option<String>,
    /// The workers' arguments, which are split in the same way
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    worker_args: Option<String>,
    /// The workers' container image
    #[arg(long, value_name = "IMAGE")]
    worker_image: Option<String>,
    /// The number of GPUs for each worker
    #[arg(long, value_name = "COUNT")]
    worker_gpu_devices_request: Option<u32>,
    #[command(flatten)]
    serving: Serving,
}

impl KindFlags for DistributedServing {
    const KIND: WorkloadKind = WorkloadKind::Inference;

    fn apply_to(self, submit: &mut SubmitWorkload) -> anyhow::Result<()> {
        let spec = submit.spec.get_or_insert_default();
        self.serving.fill(spec)?;
        if self.workers == 0 {
            return Ok(());
        }
        // Only the leader answers requests, so only the leader is probed.
        let leader = WorkloadSpec { probes: spec.probes.take(), ..spec.placement_fields() };
        spec.num_workers = Some(self.workers);
        submit.leader_spec = Some(Box::new(leader));
        submit.worker_overrides = if_specified(WorkerOverrides {
            command: shell_words(self.worker_command)?,
            args: shell_words(self.worker_args)?,
            image: self.worker_image.unwrap_or_default(),
            gpu_devices_request: self.worker_gpu_devices_request,
        });
        Ok(())
    }
}
