//! A sweep: so many runs of one spec, each with its index. One that fails stops no other.

use allot_bus_schemas::{
    Failure, Finding, Refusal, WorkloadSpec, change::Kind, codes, limits::MIB,
};
use prost::Message;

use super::{Stage, Workload, needs::check_faults, oversee::failure_of, set::add_members};
use crate::{Corrupt, Transaction, names::check_count};

const MAX_RUNS: usize = 10_000;
const MAX_AT_ONCE: usize = 1_000;

/// Each run has a copy of the spec.
const BYTES_OF_ALL_RUNS: usize = 64 * MIB;

/// Returns whether it is one.
pub(super) fn normalise(spec: &mut WorkloadSpec) -> Result<bool, Refusal> {
    if spec.completions.or(spec.parallelism).is_none() {
        return Ok(false);
    }
    let at_once = *spec.parallelism.get_or_insert(1) as usize;
    let runs = *spec.completions.get_or_insert(at_once as u32) as usize;
    let none = "give a number from 1";
    check_faults(&[(at_once == 0, "parallelism", none), (runs == 0, "completions", none)], &[])?;
    check_count(at_once, MAX_AT_ONCE, "runs at once")
        .map_err(|refusal| refusal.within("parallelism"))?;
    let most = MAX_RUNS.min(BYTES_OF_ALL_RUNS / spec.encoded_len());
    check_count(runs, most, "runs of a spec of this size")
        .map_err(|refusal| refusal.within("completions"))?;
    Ok(true)
}

pub(super) fn oversee(tx: &mut Transaction, sweep: &Workload) -> Result<(), Corrupt> {
    let active: Vec<_> = tx.state.active_members(sweep).cloned().collect();
    for run in &active {
        match (sweep.stage, run.stage) {
            (Stage::Suspended, Stage::Waiting | Stage::Held | Stage::Placed) => {
                tx.emit(Kind::WorkloadSuspended(run.id().into()))?
            }
            (Stage::Supervising, Stage::Suspended) => {
                tx.emit(Kind::WorkloadResumed(run.id().into()))?
            }
            _ => {}
        }
    }
    let (spec, begun) = (sweep.spec(), sweep.set.as_ref().map_or(0, |set| set.next_number));
    let left = spec.completions().saturating_sub(begun) as usize;
    match sweep.stage {
        Stage::Supervising if left > 0 => add_members(
            tx,
            sweep,
            left.min((spec.parallelism() as usize).saturating_sub(active.len())),
        ),
        Stage::Supervising | Stage::Suspended if left == 0 && active.is_empty() => {
            conclude(tx, sweep)
        }
        _ => Ok(()),
    }
}

fn conclude(tx: &mut Transaction, sweep: &Workload) -> Result<(), Corrupt> {
    let failed: Vec<_> = tx.state.members(sweep).filter(|run| run.stage == Stage::Failed).collect();
    let Some(first) = failed.first().map(|run| failure_of(run)) else {
        return tx.emit(Kind::WorkloadCompleted(sweep.id().into()));
    };
    let message = format!(
        "{} of its {} runs failed, the first being {}",
        failed.len(),
        sweep.spec().completions(),
        first.pod
    );
    tx.emit(Kind::WorkloadFailed(Failure {
        reason: Some(Finding::new(codes::RUNS_FAILED, message, "")),
        ..first
    }))
}
