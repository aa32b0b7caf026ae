//! What happens to the workloads of a member (a user or a service account) who is disabled or
//! deleted.
//!
//! By default the workloads keep running, but anything that outsiders could reach is closed, since
//! the departed member might otherwise keep using it.

use std::sync::Arc;

use allot_bus_schemas::{Audience, Port, Word, WorkloadSubmitted, change::Kind};

use super::{Grants, Member, authorize::may_suspend};
use crate::{
    Corrupt, Transaction,
    workloads::{Stage, Workload, is_open_to_outsiders},
};

/// The most workloads that are listed, so that the reply fits in one message on the bus.
const MAX_NOTES: usize = 100;

/// The administrator's choices about the member's workloads.
#[derive(Clone, Copy, Default)]
pub(super) struct Departure {
    /// Whether to suspend every workload that the administrator is allowed to suspend.
    pub stop_workloads: bool,
    /// Whether to leave public ports and inference endpoints open.
    pub keep_endpoints: bool,
}

impl Departure {
    /// Applies these choices to the member's unfinished workloads, and returns a note on each one
    /// that the caller may see.
    pub fn carry_out(
        self,
        tx: &mut Transaction,
        grants: &Grants,
        member: &Member,
    ) -> Result<Vec<String>, Corrupt> {
        // The runs of a sweep and the replicas of a model follow the workload that they belong to.
        let is_theirs = |workload: &&Arc<Workload>| {
            workload.creator.id == member.subject.id
                && workload.member_of.is_none()
                && !workload.is_over()
        };
        let workloads: Vec<_> = tx.state.workloads.values().filter(is_theirs).cloned().collect();
        let mut notes = Vec::new();
        for workload in workloads {
            let status = self.apply_to(tx, grants, &workload)?;
            if grants.sees_workload(&tx.state, &workload) {
                let name = tx.state.full_name(&workload);
                let cluster = tx.state.cluster_name(workload.cluster.0);
                notes.push(format!("their workload {name} in cluster {cluster} {status}"));
            }
        }
        if notes.len() > MAX_NOTES {
            let more = notes.len() - MAX_NOTES;
            notes.truncate(MAX_NOTES);
            notes.push(format!(
                "and {more} more; `allot workload list -A --user {}` shows all",
                member.name
            ));
        }
        Ok(notes)
    }

    /// Handles one workload, and returns the end of a sentence about it, such as "is Running".
    fn apply_to(
        self,
        tx: &mut Transaction,
        grants: &Grants,
        workload: &Workload,
    ) -> Result<String, Corrupt> {
        let endpoint_closed = !self.keep_endpoints && close_serving_port(tx, workload)?;
        let endpoint_note =
            if endpoint_closed { "; it is now open only to its project's members" } else { "" };
        let is_active = matches!(
            workload.stage,
            Stage::Waiting | Stage::Held | Stage::Placed | Stage::Supervising
        );
        let phase = workload.phase().word();
        if !is_active {
            return Ok(format!("is {phase}{endpoint_note}"));
        }
        let status = if self.stop_workloads && may_suspend(&tx.state, grants, workload) {
            "has been suspended"
        } else if !self.keep_endpoints && has_public_port(&workload.submitted) {
            // A running container's ports cannot be changed, so only stopping it closes them.
            "has been suspended, since it publishes a port to all who can reach its node"
        } else {
            let reason = if self.stop_workloads { ", since you may not suspend it" } else { "" };
            return Ok(format!("is {phase}, and goes on{reason}{endpoint_note}"));
        };
        tx.emit(Kind::WorkloadSuspended(workload.id().into()))?;
        Ok(format!("{status}{endpoint_note}"))
    }
}

/// Restricts an inference workload's endpoint to its project's members, without restarting its
/// replicas. Returns whether the endpoint was open to anyone else.
fn close_serving_port(tx: &mut Transaction, workload: &Workload) -> Result<bool, Corrupt> {
    if !workload.can_be_updated() {
        return Ok(false);
    }
    let mut revised = WorkloadSubmitted::clone(&workload.submitted);
    let port = revised.spec.as_mut().and_then(|spec| spec.serving_port.as_mut());
    let Some(port) = port.filter(|port| is_open_to_outsiders(port)) else { return Ok(false) };
    port.set_authorization_type(Audience::ProjectMembers);
    // The workload no longer matches its manifest, so applying that again must count as a change.
    revised.fingerprint.clear();
    tx.emit(Kind::WorkloadUpdated(Box::new(revised)))?;
    Ok(true)
}

fn has_public_port(submitted: &WorkloadSubmitted) -> bool {
    let specs = [&submitted.spec, &submitted.master_spec, &submitted.leader_spec];
    specs.into_iter().flatten().flat_map(|spec| &spec.ports).any(Port::is_public)
}
