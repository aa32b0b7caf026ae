//! Scheduling rules, as Run:ai writes them. Those that it has no field for stay as they are.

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

/// Values of the node label `run.ai/type`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NodeTypes {
    training: Vec<String>,
    workspace: Vec<String>,
}

pub fn show(rules: Option<SchedulingRules>) -> (TimeLimits, NodeTypes) {
    let rules = rules.unwrap_or_default();
    let [training, workspace, preemptible] =
        [rules.training, rules.workspace, rules.preemptible_workspace]
            .map(Option::unwrap_or_default);
    let seconds =
        |duration: Option<String>| u32::try_from(parse_duration(&duration?).ok()? / 1000).ok();
    let limits = TimeLimits {
        interactive_job_time_limit_seconds: seconds(workspace.time_limit),
        interactive_job_max_idle_duration_seconds: seconds(workspace.idle_gpu_limit),
        interactive_job_preempt_idle_duration_seconds: seconds(preemptible.idle_gpu_limit),
        training_job_time_limit_seconds: seconds(training.time_limit),
        training_job_max_idle_duration_seconds: seconds(training.idle_gpu_limit),
    };
    (limits, NodeTypes { training: training.node_types, workspace: workspace.node_types })
}

pub fn read(
    old: Option<SchedulingRules>,
    limits: Option<TimeLimits>,
    types: Option<NodeTypes>,
) -> Option<SchedulingRules> {
    let (old, limits, types) =
        (old.unwrap_or_default(), limits.unwrap_or_default(), types.unwrap_or_default());
    let duration = |seconds: Option<u32>| seconds.map(|own| format!("{own}s"));
    let stated = |rule: SchedulingRule| Some(rule).filter(|own| *own != SchedulingRule::default());
    let rule = |time, idle, node_types| {
        stated(SchedulingRule {
            time_limit: duration(time),
            idle_gpu_limit: duration(idle),
            node_types,
        })
    };
    let mut rules = SchedulingRules {
        training: rule(
            limits.training_job_time_limit_seconds,
            limits.training_job_max_idle_duration_seconds,
            types.training,
        ),
        workspace: rule(
            limits.interactive_job_time_limit_seconds,
            limits.interactive_job_max_idle_duration_seconds,
            types.workspace,
        ),
        preemptible_workspace: stated(SchedulingRule {
            idle_gpu_limit: duration(limits.interactive_job_preempt_idle_duration_seconds),
            ..old.preemptible_workspace.clone().unwrap_or_default()
        }),
        inference: old.inference,
    };
    for (new, old) in [
        (&mut rules.training, &old.training),
        (&mut rules.workspace, &old.workspace),
        (&mut rules.preemptible_workspace, &old.preemptible_workspace),
    ] {
        if let Some((new, old)) = new.as_mut().zip(old.as_ref()) {
            keep_spelling(&mut new.time_limit, &old.time_limit, parse_duration);
            keep_spelling(&mut new.idle_gpu_limit, &old.idle_gpu_limit, parse_duration);
        }
    }
    Some(rules).filter(|own| *own != SchedulingRules::default())
}
