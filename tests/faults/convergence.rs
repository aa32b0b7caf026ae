//! What must come true once the faults have stopped.

use allot_bus_schemas::{EndCause, Gpu};
use allot_commands::writer::EVENTS_PER_PASS;
use allot_domain::workloads::Stage;
use allot_event_log::snapshots::digest;
use allot_scheduler::Engine;
use anyhow::{Context, Result, bail, ensure};

use super::{
    agent::Node,
    control::Control,
    machine::{Machine, interrupted},
    network::Address,
    oracle::Oracle,
    simulation::Simulation,
};

impl Simulation {
    /// Checks that the cluster has converged. The error says what has yet to settle.
    pub fn check_converged(&self) -> Result<()> {
        let oracle = &self.world.oracle;
        let state = &oracle.state;
        ensure!(self.users.are_served_again, "no new command has been taken");
        ensure!(self.nodes.iter().all(Node::is_at_rest), "an agent is still reporting or fetching");
        for projections in &self.projections {
            ensure!(
                projections.state().is_some_and(|projected| projected.head == state.head),
                "a projection is behind"
            );
        }
        for node in &self.nodes {
            check_machine(&node.machine, oracle).with_context(|| node.machine.name.clone())?;
        }
        for workload in state.workloads.values() {
            ensure!(workload.stage != Stage::Deleting, "{} is not deleted", workload.name());
            ensure!(
                workload.held_placement.is_none(),
                "{} has not started in the room that was made",
                workload.name()
            );
        }

        let now = self.world.network.wall_clock(Address::Stream).max(state.head.time);
        let undecided = Engine::new(state.clone()).schedule(now, EVENTS_PER_PASS)?;
        ensure!(undecided.is_empty(), "a new scheduler would decide {undecided:?}");
        let [writer] = self.controls.iter().filter_map(Control::writer).collect::<Vec<_>>()[..]
        else {
            bail!("there is not just one writer");
        };
        let written = writer
            .committed_state()
            .filter(|committed| committed.head == state.head)
            .context("the writer is busy")?;
        assert_eq!(
            digest(written),
            digest(state),
            "the writer's state is not what its log replays to"
        );
        Ok(())
    }
}

/// Checks that the log and the machine agree on the GPUs, on which pods run and with what status,
/// and on how the other pods ended.
fn check_machine(machine: &Machine, oracle: &Oracle) -> Result<()> {
    let state = &oracle.state;
    let node = state
        .nodes
        .values()
        .find(|node| *node.name == machine.name)
        .context("it is not enrolled")?;
    ensure!(node.ready, "it is not ready");
    let conditions = |gpus: &[Gpu]| gpus.iter().map(|gpu| gpu.withheld.clone()).collect::<Vec<_>>();
    ensure!(
        conditions(&node.inventory.gpus) == conditions(&machine.inventory.gpus),
        "the log has other GPUs withheld"
    );

    ensure!(
        node.pods.len() == machine.running.len(),
        "it runs {:?}, and not {:?}",
        machine.running.keys(),
        node.pods
    );
    for (workload, pod) in state.pods_on(node) {
        let id = workload.run_of(pod);
        let run = machine
            .running
            .get(&(pod.placed_at, id))
            .with_context(|| format!("{id:?} does not run"))?;
        ensure!(pod.started && !pod.stopping, "{id:?} is still starting or stopping");
        let status = pod.status.as_deref().cloned().unwrap_or_default();
        ensure!(status == run.status, "the log has an old status of {id:?}");
        for peer in workload.pods.iter().filter(|peer| workload.has_overlay() && peer.is_charged())
        {
            let address = &state.nodes[&peer.node].inventory.address;
            ensure!(
                run.peers.get(&peer.index) == Some(address),
                "{id:?} cannot reach its peer {}",
                peer.index
            );
        }
    }

    let ended_here = oracle.ended.iter().filter(|(run, _)| oracle.placed[*run] == machine.name);
    for (run, end) in ended_here.filter(|(_, end)| end.cause() != EndCause::Lost) {
        let record = machine.ended.iter().find(|(key, _)| key.1 == *run);
        assert_eq!(
            *end,
            record.map_or(interrupted(), |(_, (_, end))| end.clone()),
            "{run:?} ended otherwise"
        );
    }
    Ok(())
}
