//! Scheduling rules, as Run:ai writes them. Run:ai calls a workspace an interactive job.

use allot_bus_schemas::{SchedulingRule, SchedulingRules, units::parse_duration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keep_spelling;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TimeLimits {
    interactive_job_time_limit_seconds: Option<u32>,
    interactive_job_max_idle_duration_seconds: Option<u32>,
    interactive_job_preempt_idle_duration_seconds: Option<u32>,
    training_job_time_limit_seconds: Option<u32>,
    training_job_max_idle_duration_seconds: Option<u32>,
}

/// The values of the node label `run.ai/type` on which each kind of workload may run.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NodeTypes {
    training: Vec<String>,
    workspace: Vec<String>,
}

impl TimeLimits {
    pub fn of(rules: &SchedulingRules) -> Self {
        let training = rules.training.clone().unwrap_or_default();
        let workspace = rules.workspace.clone().unwrap_or_default();
        let preemptible = rules.preemptible_workspace.clone().unwrap_or_default();
        Self {
            interactive_job_time_limit_seconds: seconds(workspace.time_limit),
            interactive_job_max_idle_duration_seconds: seconds(workspace.idle_gpu_limit),
            interactive_job_preempt_idle_duration_seconds: seconds(preemptible.idle_gpu_limit),
            training_job_time_limit_seconds: seconds(training.time_limit),
            training_job_max_idle_duration_seconds: seconds(training.idle_gpu_limit),
        }
    }
}

impl NodeTypes {
    pub fn of(rules: &SchedulingRules) -> Self {
        Self {
            training: rules.training.clone().unwrap_or_default().node_types,
            workspace: rules.workspace.clone().unwrap_or_default().node_types,
        }
    }
}

/// Replaces the rules that Run:ai has a field for, and keeps the others. Returns `None` if no rule
/// remains.
pub fn replace(
    old: SchedulingRules,
    limits: TimeLimits,
    node_types: NodeTypes,
) -> Option<SchedulingRules> {
    let training = SchedulingRule {
        time_limit: duration(limits.training_job_time_limit_seconds),
        idle_gpu_limit: duration(limits.training_job_max_idle_duration_seconds),
        node_types: node_types.training,
    };
    let workspace = SchedulingRule {
        time_limit: duration(limits.interactive_job_time_limit_seconds),
        idle_gpu_limit: duration(limits.interactive_job_max_idle_duration_seconds),
        node_types: node_types.workspace,
    };
    let preemptible_workspace = SchedulingRule {
        idle_gpu_limit: duration(limits.interactive_job_preempt_idle_duration_seconds),
        ..old.preemptible_workspace.clone().unwrap_or_default()
    };
    let rules = SchedulingRules {
        training: replace_rule(old.training, training),
        workspace: replace_rule(old.workspace, workspace),
        preemptible_workspace: replace_rule(old.preemptible_workspace, preemptible_workspace),
        inference: old.inference,
    };
    if rules == SchedulingRules::default() { None } else { Some(rules) }
}

fn replace_rule(old: Option<SchedulingRule>, mut new: SchedulingRule) -> Option<SchedulingRule> {
    if let Some(old) = old {
        keep_spelling(&mut new.time_limit, old.time_limit.as_deref(), parse_duration);
        keep_spelling(&mut new.idle_gpu_limit, old.idle_gpu_limit.as_deref(), parse_duration);
    }
    if new == SchedulingRule::default() { None } else { Some(new) }
}

fn seconds(duration: Option<String>) -> Option<u32> {
    let milliseconds = parse_duration(&duration?).ok()?;
    u32::try_from(milliseconds / 1000).ok()
}

fn duration(seconds: Option<u32>) -> Option<String> {
    seconds.map(|seconds| format!("{seconds}s"))
}
