//! Submitting a workload.

use allot_bus_schemas::{
    ActionResult, EntityType, Framework, GANG_SECRET, Outcome, Refusal, SubmitWorkload, Values,
    Word, WorkloadSubmitted, change::Kind,
};
use prost::Message;
use sha2::{Digest, Sha256};

use super::{
    Stage, Workload,
    compose::{Composed, compose},
    gangs, lifecycle,
    needs::Usual,
    privileges,
    restrictions::{cut_time_limit, restrict},
    update,
};
use crate::{
    ClusterId, PoolId, ProjectId, State, Transaction, WorkloadId,
    assets::resolve_references,
    names::check_count,
    organization::find_pools,
    outcome::result,
    policies,
    secrets::{Vault, conceal, holders, open_any, reveal, seal_any, specs_of},
};

const MAX_WORKLOADS: usize = 2_000_000;

pub(crate) fn submit(
    tx: &mut Transaction,
    vault: &dyn Vault,
    cluster: ClusterId,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    let state = &tx.state;
    let project = ProjectId(
        state
            .find(EntityType::Project, cluster.0, &submit.project)
            .map_err(|r| r.within("project"))?,
    );
    if let Some(id) = state.names.get(EntityType::Workload, project.0, &submit.name) {
        let existing = state.workload(WorkloadId(id))?.clone();
        return submit_again(tx, vault, &existing, submit);
    }
    check_count(state.workloads.len() + 1, MAX_WORKLOADS, "workloads")?;
    let usual = Usual::of(state, cluster, default_pools(state, cluster, project));
    let (mut submitted, warnings) = settle(tx, vault, cluster, project, submit, &usual)?;
    submitted.awaited =
        lifecycle::awaited(&tx.state, project, &submitted.spec.clone().unwrap_or_default())?;
    submitted.id = tx.state.next_id();

    let result = ActionResult { notes: warnings, ..result_for(&submitted, Outcome::Created) };
    tx.emit(Kind::WorkloadSubmitted(Box::new(submitted)))?;
    Ok(result)
}

/// All of the event but its id and its dependencies, and warnings.
pub(super) fn settle(
    tx: &mut Transaction,
    vault: &dyn Vault,
    cluster: ClusterId,
    project: ProjectId,
    submit: &SubmitWorkload,
    usual: &Usual,
) -> Result<(WorkloadSubmitted, Vec<String>), Refusal> {
    let (state, place) = (&tx.state, tx.state.place_or_account(project.0));
    let Composed { mut submitted, mut warnings, mut violations } =
        compose(state, vault, place, submit, usual)?;
    restrict(state, project, &mut submitted, &mut violations);
    policies::refuse(violations)?;
    warnings.extend(cut_time_limit(&submitted));

    submitted.project_id = project.0;
    if let Some((needs, spec)) = submitted.needs.as_mut().zip(submitted.spec.as_ref()) {
        needs.pool_ids =
            find_pools(state, cluster, &spec.node_pools).map_err(|r| r.within("spec.nodePools"))?;
    }
    gangs::prefer_host_network(state, &mut submitted);
    super::trust::check_submitter(state, cluster, tx.actor)?;
    privileges::settle(state, cluster, tx.actor, &mut submitted)?;
    resolve_references(tx, vault, place, &mut submitted)?;
    let mut values = Values::default();
    specs_of(&mut submitted).for_each(|(holder, spec)| conceal(holder, spec, &mut values));
    if submitted.spec.as_ref().is_some_and(|spec| spec.distributed_framework() == Framework::Mpi) {
        values.values.insert(GANG_SECRET.into(), vault.new_secret()?.into_bytes());
    }
    (submitted.sealed, submitted.fingerprint) = (seal_any(vault, &values)?, fingerprint(submit).0);
    Ok((submitted, warnings))
}

/// It is the same workload if it is written the same, though policies may have changed since; or if it comes to the same.
fn submit_again(
    tx: &mut Transaction,
    vault: &dyn Vault,
    existing: &Workload,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    let (state, mut old) = (&tx.state, WorkloadSubmitted::clone(&existing.submitted));
    let (fingerprint, stated) = fingerprint(submit);
    // Nobody else may test guesses at its values.
    let may_compare = existing.creator == tx.actor || stated.values.is_empty();
    if submit.if_absent && existing.stage != Stage::Deleting && may_compare {
        let values = open_any(vault, old.sealed.as_ref())?;
        let is_written_the_same = fingerprint == old.fingerprint
            && stated
                .values
                .iter()
                .all(|(slot, value)| values.values.get(slot).is_none_or(|old| old == value));
        specs_of(&mut old).for_each(|(holder, spec)| reveal(holder, spec, &values));
        let usual = usual_of(state, existing);
        let specs = |own: &WorkloadSubmitted| {
            (own.kind, own.spec.clone(), own.master_spec.clone(), own.leader_spec.clone())
        };
        let again =
            || compose(state, vault, state.place_or_account(old.project_id), submit, &usual);
        if is_written_the_same || again().is_ok_and(|again| specs(&again.submitted) == specs(&old))
        {
            return Ok(result_for(&old, Outcome::Unchanged));
        }
        if existing.can_be_updated() && submit.kind == existing.submitted.kind {
            return update::revise(tx, vault, existing, submit);
        }
    }
    let differing = match (submit.if_absent, may_compare) {
        (false, _) => "",
        (true, true) => ", and a submitted workload cannot be changed",
        (true, false) => ", and only its creator can compare its environment",
    };
    Err(Refusal::conflict(format!(
        "workload {} exists ({}){differing}; choose another name, or `allot workload delete` it first",
        state.full_name(existing),
        existing.phase().word(),
    )))
}

/// Its pools are those that were the project's default then, which may not be today's.
pub(super) fn usual_of(state: &State, existing: &Workload) -> Usual {
    Usual::of(state, existing.cluster, existing.spec().node_pools.clone())
}

/// With the values that it leaves out.
fn fingerprint(submit: &SubmitWorkload) -> (Vec<u8>, Values) {
    let (mut own, mut values) =
        (SubmitWorkload { if_absent: false, ..submit.clone() }, Values::default());
    holders([&mut own.spec, &mut own.master_spec, &mut own.leader_spec])
        .for_each(|(holder, spec)| conceal(holder, spec, &mut values));
    (Sha256::digest(own.encode_to_vec()).to_vec(), values)
}

fn default_pools(state: &State, cluster: ClusterId, project: ProjectId) -> Vec<String> {
    let ids = state
        .projects
        .get(&project)
        .map(|project| project.default_pool_ids.as_slice())
        .unwrap_or_default();
    let fallback = [state.default_pool(cluster).0];
    let ids = if ids.is_empty() { &fallback } else { ids };
    ids.iter().map(|id| state.pool_name(PoolId(*id)).to_owned()).collect()
}

/// The spec is left out: the event has it, and results are remembered in the log too.
pub(super) fn result_for(submitted: &WorkloadSubmitted, outcome: Outcome) -> ActionResult {
    result(submitted.kind().word(), &submitted.name, submitted.id, outcome)
}
