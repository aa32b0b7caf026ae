//! The flags that say when a workload starts, runs again and goes.

use allot_bus_schemas::{RestartPolicy, WorkloadSpec};
use clap::Args;

use super::Flags;
use crate::arguments::{seconds, word};

#[derive(Args)]
#[command(next_help_heading = "Lifecycle")]
pub struct Lifecycle {
    /// Queue only once these workloads of its project have completed. If one fails, so does this
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    after: Vec<String>,
    /// The longest that it may run, such as 90m. A job then fails, and any other workload is stopped
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    time_limit: Option<u32>,
    /// Never, OnFailure or Always [default: Always for replicas, else Never]
    #[arg(long, value_name = "POLICY", value_parser = word::<RestartPolicy>)]
    restart_policy: Option<RestartPolicy>,
    /// How often to run it again [default: 0, 6 with OnFailure, and without end with Always]
    #[arg(long, value_name = "COUNT")]
    backoff_limit: Option<u32>,
    /// Fail if it is preempted, rather than queue again
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    terminate_after_preemption: Option<bool>,
    /// The time between SIGTERM and SIGKILL when it is stopped [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    termination_grace_period: Option<u32>,
    /// Delete it this long after it has completed or failed
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    auto_deletion_time_after_completion: Option<u32>,
}

impl Flags for Lifecycle {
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
