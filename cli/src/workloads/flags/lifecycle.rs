//! The flags that say when a workload starts, restarts, ends and is deleted.

use allot_bus_schemas::{RestartPolicy, WorkloadSpec};
use clap::Args;

use super::traits::SpecFlags;
use crate::{
    parsers::{seconds, word},
    switch::Switch,
};

#[derive(Args)]
#[command(next_help_heading = "Lifecycle")]
pub struct Lifecycle {
    /// Wait until these workloads of the same project have completed, and fail if one of them
    /// fails. Separate names with commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    after: Vec<String>,
    /// The longest time that the workload may run, such as 90m. At the limit a job fails, and any
    /// other workload is stopped
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    time_limit: Option<u32>,
    /// When to restart a pod that has ended: Never, OnFailure or Always [default: Always for
    /// inference replicas, and Never otherwise]
    #[arg(long, value_name = "POLICY", value_parser = word::<RestartPolicy>)]
    restart_policy: Option<RestartPolicy>,
    /// How many times to restart the workload [default: 6 with OnFailure, unlimited with Always,
    /// and 0 otherwise]
    #[arg(long, value_name = "COUNT")]
    backoff_limit: Option<u32>,
    /// Fail the workload if it is preempted, instead of putting it back in the queue
    #[arg(long, switch())]
    terminate_after_preemption: Option<bool>,
    /// How long to wait between SIGTERM and SIGKILL when stopping a pod [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    termination_grace_period: Option<u32>,
    /// Delete the workload this long after it has completed or failed, such as 1h
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    auto_deletion_time_after_completion: Option<u32>,
}

impl SpecFlags for Lifecycle {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        *spec = WorkloadSpec {
            after: self.after,
            time_limit_seconds: self.time_limit,
            restart_policy: self.restart_policy.unwrap_or_default().into(),
            backoff_limit: self.backoff_limit,
            terminate_after_preemption: self.terminate_after_preemption,
            termination_grace_period_seconds: self.termination_grace_period,
            auto_deletion_time_after_completion_seconds: self.auto_deletion_time_after_completion,
            ..std::mem::take(spec)
        };
        Ok(())
    }
}
