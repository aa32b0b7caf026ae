//! Holding a workload to the scheduling rules: its node types at submission, and its limits while it runs.

use allot_bus_schemas::{Violation, WorkloadSubmitted, units::format_duration_exactly};

use super::{Stage, Workload, pod_needs::require_node_types};
use crate::{ProjectId, State, organization::Restrictions, secrets::specs_of};

pub(super) fn restrict(
    state: &State,
    project: ProjectId,
    submitted: &mut WorkloadSubmitted,
    violations: &mut Vec<Violation>,
) {
    let mut needs = submitted.needs.take().unwrap_or_default();
    let rules = Restrictions::of(state, project, submitted.kind(), needs.preemptible);
    (submitted.time_limit_seconds, submitted.idle_gpu_limit_seconds) =
        (rules.time.unwrap_or(0), rules.idle.unwrap_or(0));
    let pods = [&mut needs.worker, &mut needs.master, &mut needs.leader].into_iter().flatten();
    for (((holder, spec), pod), types) in
        specs_of(submitted).zip(pods).zip(rules.node_types.iter().cycle())
    {
        if spec.node_type.is_empty() && !types.is_empty() {
            require_node_types(&mut pod.affinity, types);
        } else if !types.contains(&spec.node_type) {
            violations.push(Violation {
                field: format!("{holder}.nodeType"),
                value: spec.node_type.clone(),
                rule: "nodeTypes".into(),
                source: state.scope_text(state.place_or_account(project.0)),
                message: match types.join(", ") {
                    none if none.is_empty() => {
                        "it and its department have none in common; ask an administrator".into()
                    }
                    names => format!("use one of {names}"),
                },
            });
        }
    }
    submitted.needs = Some(needs);
}

/// Of a workload that has been given its rules: a warning if they stop it sooner than it asks.
pub(super) fn cut_time_limit(submitted: &WorkloadSubmitted) -> Option<String> {
    let asked = u64::from(submitted.spec.as_ref()?.time_limit_seconds?);
    let allowed = submitted.time_limit_seconds;
    if allowed == 0 || asked <= allowed {
        return None;
    }
    let [asked, allowed] =
        [asked, allowed].map(|seconds| format_duration_exactly(seconds as i64 * 1000));
    Some(format!(
        "its time limit of {asked} is cut to {allowed} by the scheduling rules of its project or department"
    ))
}

impl Workload {
    /// All its pods that have GPUs say so.
    pub(super) fn is_idle(&self) -> bool {
        let mut pods =
            self.pods.iter().filter(|pod| pod.is_held() && !pod.gpus.is_empty()).peekable();
        self.submitted.idle_gpu_limit_seconds > 0
            && self.stage == Stage::Placed
            && pods.peek().is_some()
            && pods.all(|pod| pod.status.as_ref().is_some_and(|status| status.idle))
    }
}
