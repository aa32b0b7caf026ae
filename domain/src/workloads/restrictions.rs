//! Applies to a new workload the scheduling rules of its project and department.
//!
//! The node types are checked here. The time limits are copied into the workload, and enforced
//! while it runs.

use allot_bus_schemas::{Violation, WorkloadSubmitted, units::format_duration_exactly};

use super::spec::require_node_types;
use crate::{ProjectId, State, organization::Restrictions, role};

pub(super) fn apply_scheduling_rules(
    state: &State,
    project: ProjectId,
    submitted: &mut WorkloadSubmitted,
    violations: &mut Vec<Violation>,
) {
    let mut needs = submitted.needs.take().unwrap_or_default();
    let rules = Restrictions::of(state, project, submitted.kind(), needs.preemptible);
    submitted.time_limit_seconds = rules.time.unwrap_or(0);
    submitted.idle_gpu_limit_seconds = rules.idle.unwrap_or(0);
    if let Some(allowed) = &rules.node_types {
        for (role, spec) in role::specs(submitted) {
            let Some(pod) = role.needs_mut(&mut needs) else { continue };
            if spec.node_type.is_empty() && !allowed.is_empty() {
                require_node_types(&mut pod.affinity, allowed);
            } else if !allowed.contains(&spec.node_type) {
                violations.push(Violation {
                    field: format!("{}.nodeType", role.holder()),
                    value: spec.node_type.clone(),
                    rule: "nodeTypes".into(),
                    source: state.scope_text(state.place_or_account(project.0)),
                    message: node_type_remedy(allowed),
                });
            }
        }
    }
    submitted.needs = Some(needs);
}

fn node_type_remedy(allowed: &[String]) -> String {
    if allowed.is_empty() {
        "the project and its department allow no node type in common; ask an administrator".into()
    } else {
        format!("use one of {}", allowed.join(", "))
    }
}

/// Returns a warning if the scheduling rules stop the workload sooner than its own time limit does.
/// Call it after [`apply_scheduling_rules`].
pub(super) fn shortened_time_limit_warning(submitted: &WorkloadSubmitted) -> Option<String> {
    let asked_seconds = u64::from(submitted.spec.as_ref()?.time_limit_seconds?);
    let allowed_seconds = submitted.time_limit_seconds;
    if allowed_seconds == 0 || asked_seconds <= allowed_seconds {
        return None;
    }
    let asked = format_duration_exactly(asked_seconds as i64 * 1000);
    let allowed = format_duration_exactly(allowed_seconds as i64 * 1000);
    Some(format!(
        "its time limit of {asked} is cut to {allowed} by the scheduling rules of its project or \
         department"
    ))
}
