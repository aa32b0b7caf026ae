//! Submitting a workload. `resolve.rs` describes how a submission becomes the specs that will run.

use allot_bus_schemas::{
    ActionResult, EntityType, Outcome, Refusal, SubmitWorkload, Word, WorkloadSubmitted,
    change::Kind,
};

use super::{
    Stage, Workload,
    dependencies::unfinished_dependencies,
    fingerprint::Fingerprint,
    resolve::{admit, resolve},
    result_for,
    spec::Defaults,
    update,
};
use crate::{
    ClusterId, ProjectId, Transaction, WorkloadId,
    names::check_count,
    secrets::{Vault, open_any, reveal_all},
    within::Within,
};

/// The most workloads that the live state holds, across all clusters.
const MAX_WORKLOADS: usize = 2_000_000;

pub(crate) fn submit(
    tx: &mut Transaction,
    vault: &dyn Vault,
    cluster: ClusterId,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    let project_id = tx.state.find(EntityType::Project, cluster.0, &submit.project);
    let project = ProjectId(project_id.within("project")?);
    if let Some(id) = tx.state.names.get(EntityType::Workload, project.0, &submit.name) {
        let existing = tx.state.workload(WorkloadId(id))?.clone();
        return submit_again(tx, vault, &existing, submit);
    }
    check_count(tx.state.workloads.len() + 1, MAX_WORKLOADS, "workloads")?;

    let defaults = Defaults::for_project(&tx.state, cluster, project);
    let resolved = resolve(&tx.state, vault, project, submit, &defaults)?;
    let admitted = admit(tx, vault, cluster, project, submit, resolved)?;
    let mut submitted = admitted.submitted;
    submitted.awaited = unfinished_dependencies(&tx.state, project, &submitted)?;
    submitted.id = tx.state.next_id();

    let mut result = result_for(&submitted, Outcome::Created);
    result.notes = admitted.warnings;
    tx.emit(Kind::WorkloadSubmitted(Box::new(submitted)))?;
    Ok(result)
}

/// Decides a submission whose name is taken.
///
/// With `if_absent`, submitting the same workload again changes nothing. It counts as the same if
/// it is written the same, although policies may have changed since, or if it resolves to the same
/// specs. A different submission updates the workload if its kind allows that.
fn submit_again(
    tx: &mut Transaction,
    vault: &dyn Vault,
    existing: &Workload,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    if !submit.if_absent {
        return Err(name_is_taken(tx, existing, ""));
    }
    let fingerprint = Fingerprint::of(submit);
    // Only the creator may compare environment variables. Otherwise anybody could test guesses at
    // their values.
    if existing.creator != tx.actor && fingerprint.has_values() {
        let reason = ", and only its creator can compare its environment";
        return Err(name_is_taken(tx, existing, reason));
    }
    let cannot_change = ", and a submitted workload cannot be changed";
    if existing.stage == Stage::Deleting {
        return Err(name_is_taken(tx, existing, cannot_change));
    }

    let unchanged = result_for(&existing.submitted, Outcome::Unchanged);
    let values = open_any(vault, existing.submitted.sealed.as_ref())?;
    if fingerprint.matches(&existing.submitted.fingerprint, &values) {
        return Ok(unchanged);
    }
    let old = reveal_all(&existing.submitted, &values);
    let defaults = Defaults::for_existing(&tx.state, existing);
    let resolved = resolve(&tx.state, vault, existing.project(), submit, &defaults);
    if resolved.as_ref().is_ok_and(|resolved| has_same_specs(&resolved.submitted, &old)) {
        return Ok(unchanged);
    }
    if existing.can_be_updated() && submit.kind == existing.submitted.kind {
        return update::revise(tx, vault, existing, &old, submit, resolved?);
    }
    Err(name_is_taken(tx, existing, cannot_change))
}

fn has_same_specs(new: &WorkloadSubmitted, old: &WorkloadSubmitted) -> bool {
    new.kind == old.kind
        && new.spec == old.spec
        && new.master_spec == old.master_spec
        && new.leader_spec == old.leader_spec
}

fn name_is_taken(tx: &Transaction, existing: &Workload, reason: &str) -> Refusal {
    Refusal::conflict(format!(
        "workload {} exists ({}){reason}; choose another name, or `allot workload delete` it first",
        tx.state.full_name(existing),
        existing.phase().word(),
    ))
}
