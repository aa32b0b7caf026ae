//! Workloads that wait for others to complete. A spec names those dependencies in `after`.
//!
//! A dependency must exist before the workload that waits for it, so there can be no cycle.

use std::collections::BTreeMap;

use allot_bus_schemas::{EntityType, Refusal, WorkloadSubmitted};

use super::{Stage, Workload};
use crate::{ProjectId, State, WorkloadId};

/// Returns the name and id of each dependency of a new workload that has not completed yet.
pub(super) fn unfinished_dependencies(
    state: &State,
    project: ProjectId,
    submitted: &WorkloadSubmitted,
) -> Result<BTreeMap<String, u64>, Refusal> {
    let mut unfinished = BTreeMap::new();
    let Some(spec) = &submitted.spec else { return Ok(unfinished) };
    for name in &spec.after {
        let Some(id) = state.names.get(EntityType::Workload, project.0, name) else {
            let problem = format!("its project has no workload {name}; submit that first");
            return Err(Refusal::not_found(problem).within("spec.after"));
        };
        if state.workload(WorkloadId(id))?.stage != Stage::Completed {
            unfinished.insert(name.clone(), id);
        }
    }
    Ok(unfinished)
}

/// If one of the workload's dependencies can no longer complete, returns a sentence that says so.
pub(super) fn broken_dependency(state: &State, workload: &Workload) -> Option<String> {
    for (name, &id) in &workload.submitted.awaited {
        if !workload.awaited.contains(&WorkloadId(id)) {
            continue;
        }
        let fate = match state.workloads.get(&WorkloadId(id)).map(|dependency| dependency.stage) {
            Some(Stage::Failed) => "failed",
            None | Some(Stage::Deleting) => "was deleted",
            Some(_) => continue,
        };
        return Some(format!("it was to run after {name}, which {fate}"));
    }
    None
}
