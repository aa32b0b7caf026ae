//! Records the leading control service's verdict on a node whose heartbeats have stopped or
//! resumed.
//!
//! A silent node first becomes not ready, and gets no new pods. If the silence lasts, the node is
//! lost, and its pods are recorded as ended so that their workloads can run elsewhere.

use allot_bus_schemas::{
    EndCause, EvictionRule, Liveness, MarkNode, PodEnd, PodReport, Refusal, change::Kind,
};

use crate::{
    NodeId, Transaction,
    workloads::{self, displace_from},
};

pub(crate) fn mark(tx: &mut Transaction, mark: &MarkNode) -> Result<(), Refusal> {
    let id = NodeId(mark.node_id);
    // The node may have been deleted while this command was queued.
    let Some(node) = tx.state.nodes.get(&id) else { return Ok(()) };
    let ready = mark.liveness() == Liveness::Ready;
    if ready != node.ready {
        let event = if ready { Kind::NodeReady } else { Kind::NodeNotReady };
        tx.emit(event(id.into()))?;
    }
    if mark.liveness() == Liveness::Lost {
        give_up_pods(tx, id)?;
    }
    Ok(())
}

/// Records the node's pods as ended. They may still be running on the machine, in which case the
/// agent stops them when it reconnects.
pub(super) fn give_up_pods(tx: &mut Transaction, id: NodeId) -> Result<(), Refusal> {
    displace_from(tx, id, EvictionRule::NodeLost, |_, _| true)?;
    let runs: Vec<_> =
        tx.state.pods_on(tx.state.node(id)?).map(|(workload, pod)| workload.run_of(pod)).collect();
    for run in runs {
        let end = PodEnd { cause: EndCause::Lost.into(), ..PodEnd::default() };
        let report = PodReport { run: Some(run), end: Some(end), ..PodReport::default() };
        workloads::record_report(tx, id, &report)?;
    }
    Ok(())
}
