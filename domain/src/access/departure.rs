//! What becomes of the workloads of someone who is disabled or deleted.

use std::sync::Arc;

use allot_bus_schemas::{Audience, Port, Word, WorkloadSubmitted, change::Kind};

use super::{Grants, Member, authorize::may_suspend};
use crate::{
    Corrupt, Transaction,
    workloads::{Stage, Workload, is_open_to_outsiders},
};

/// Keeps the reply within a message.
const MAX_NOTES: usize = 100;

#[derive(Clone, Copy, Default)]
pub(super) struct Departure {
    pub stop_workloads: bool,
    pub keep_endpoints: bool,
}

impl Departure {
    /// Returns a note on each of the member's unfinished workloads that the caller may see.
    pub fn carry_out(
        self,
        tx: &mut Transaction,
        grants: &Grants,
        member: &Member,
    ) -> Result<Vec<String>, Corrupt> {
        let is_theirs = |workload: &&Arc<Workload>| {
            workload.creator.id == member.subject.id
                && workload.member_of.is_none()
                && !workload.is_over()
        };
        let workloads: Vec<_> = tx.state.workloads.values().filter(is_theirs).cloned().collect();
        let mut notes = Vec::new();
        for workload in workloads {
            let fate = self.deal_with(tx, grants, &workload)?;
            if grants.sees_workload(&tx.state, &workload) {
                let name = tx.state.full_name(&workload);
                let cluster = tx.state.cluster_name(workload.cluster.0);
                notes.push(format!("their workload {name} in cluster {cluster} {fate}"));
            }
        }
        if notes.len() > MAX_NOTES {
            let more = notes.drain(MAX_NOTES..).count();
            notes.push(format!(
                "and {more} more; `allot workload list -A --user {}` shows all",
                member.name
            ));
        }
        Ok(notes)
    }

    /// Returns the end of a sentence that says what has become of it.
    fn deal_with(
        self,
        tx: &mut Transaction,
        grants: &Grants,
        workload: &Workload,
    ) -> Result<String, Corrupt> {
        let mut closed = "";
        if !self.keep_endpoints && close_model(tx, workload)? {
            closed = "; it is now open only to its project's members";
        }
        let is_active = matches!(
            workload.stage,
            Stage::Waiting | Stage::Held | Stage::Placed | Stage::Supervising
        );
        let fate = if is_active && self.stop_workloads && may_suspend(&tx.state, grants, workload) {
            "has been suspended"
        } else if is_active && !self.keep_endpoints && has_public_port(&workload.submitted) {
            // A running container's ports cannot be changed.
            "has been suspended, since it publishes a port to all who can reach its node"
        } else {
            let sequel = match (is_active, self.stop_workloads) {
                (false, _) => "",
                (true, false) => ", and goes on",
                (true, true) => ", and goes on, since you may not suspend it",
            };
            return Ok(format!("is {}{sequel}{closed}", workload.phase().word()));
        };
        tx.emit(Kind::WorkloadSuspended(workload.id().into()))?;
        Ok(format!("{fate}{closed}"))
    }
}

/// Returns whether it was open to outsiders. Its replicas go on.
fn close_model(tx: &mut Transaction, workload: &Workload) -> Result<bool, Corrupt> {
    if !workload.can_be_updated() {
        return Ok(false);
    }
    let mut revised = WorkloadSubmitted::clone(&workload.submitted);
    let port = revised.spec.as_mut().and_then(|spec| spec.serving_port.as_mut());
    let Some(port) = port.filter(|port| is_open_to_outsiders(port)) else { return Ok(false) };
    port.set_authorization_type(Audience::ProjectMembers);
    // Its manifest no longer says what it is.
    revised.fingerprint.clear();
    tx.emit(Kind::WorkloadUpdated(Box::new(revised)))?;
    Ok(true)
}

fn has_public_port(submitted: &WorkloadSubmitted) -> bool {
    let specs = [&submitted.spec, &submitted.master_spec, &submitted.leader_spec];
    specs.into_iter().flatten().flat_map(|spec| &spec.ports).any(Port::is_public)
}
