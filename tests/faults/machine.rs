//! A node's GPUs, and its runs (attempts of a pod), both running and ended. All of these outlive a
//! crash of the agent.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Assignment, EndCause, GpuCondition, GpuShare, Inventory, PodEnd, PodStatus, Readiness,
    Withholding,
};
use allot_domain::Time;
use allot_node_agent::{Simulated, reconcile::RunKey};

use super::{
    chaos::FAULTS_END,
    network::{NEVER, Network, SECOND},
};

pub struct Machine {
    pub name: String,
    pub inventory: Inventory,
    pub running: BTreeMap<RunKey, Run>,
    /// For each run that has ended, whether it had started, and how it ended.
    pub ended: BTreeMap<RunKey, (bool, PodEnd)>,
    pub due_at: Time,
}

pub struct Run {
    gpus: Vec<GpuShare>,
    pub peers: BTreeMap<u32, String>,
    pub started: bool,
    pub status: PodStatus,
    has_probe: bool,
    is_stopping: bool,
    changes_at: Time,
    ends_at: Time,
}

pub fn interrupted() -> PodEnd {
    PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() }
}

pub fn node_name(number: usize) -> String {
    format!("n{number}")
}

/// Returns `time`, or [`NEVER`] if the faults are over by then. Programs stop changing by
/// themselves after the faults, so that there is a state to converge on.
fn while_faults_last(time: Time) -> Time {
    if time < FAULTS_END { time } else { NEVER }
}

impl Machine {
    pub fn new(number: usize, network: &mut Network) -> Self {
        let (name, hardware) = (
            node_name(number),
            Simulated { gpus: network.pick(&[2, 2, 4]), ..Simulated::default() },
        );
        let inventory = Inventory {
            address: format!("192.0.2.{}", number + 1),
            ..hardware.hollow_inventory(&name)
        };
        Self { name, inventory, running: BTreeMap::new(), ended: BTreeMap::new(), due_at: NEVER }
    }

    pub fn has_record_of(&self, key: RunKey) -> bool {
        self.running.contains_key(&key) || self.ended.contains_key(&key)
    }

    pub fn start(&mut self, key: RunKey, assignment: Assignment, network: &mut Network) {
        let run = Run {
            gpus: assignment.gpus,
            peers: assignment.gang.map(|gang| gang.nodes).unwrap_or_default(),
            started: false,
            status: PodStatus::default(),
            has_probe: assignment.awaits_port || network.chance(20),
            is_stopping: false,
            changes_at: network.after(10..SECOND),
            ends_at: while_faults_last(network.after(SECOND / 2..35 * SECOND)),
        };
        self.due_at = self.due_at.min(run.changes_at).min(run.ends_at);
        self.running.insert(key, run);
        self.check_owners(network);
    }

    /// Checks that the running processes overcommit no GPU. The log is not consulted, since it may
    /// count a GPU as free while a process still has it.
    fn check_owners(&self, network: &mut Network) {
        for gpu in &self.inventory.gpus {
            let share = |run: &Run| {
                run.gpus
                    .iter()
                    .find(|share| share.uuid == gpu.uuid)
                    .map(|share| share.request_bytes)
            };
            let owners: Vec<_> =
                self.running.iter().filter_map(|(key, run)| Some((key.1, share(run)?))).collect();
            let taken: u64 = owners
                .iter()
                .map(|(_, bytes)| if *bytes == 0 { gpu.memory_bytes } else { *bytes })
                .sum();
            assert!(taken <= gpu.memory_bytes, "a GPU of {} has two owners: {owners:?}", self.name);
            if owners.len() > 1 {
                network.note("a GPU was shared");
            }
        }
    }

    pub fn stop(&mut self, key: RunKey, network: &mut Network) {
        if let Some(run) = self.running.get_mut(&key) {
            let longest = network.pick(&[100, 100, 4 * SECOND]);
            (run.is_stopping, run.ends_at) = (true, run.ends_at.min(network.after(1..longest)));
            self.due_at = self.due_at.min(run.ends_at);
        }
    }

    pub fn restart(&mut self) {
        let runs = std::mem::take(&mut self.running);
        self.ended.extend(runs.into_iter().map(|(key, run)| (key, (run.started, interrupted()))));
    }

    /// Makes a random GPU fail, or mends the failed GPU if there is one.
    pub fn fail_or_mend_a_gpu(&mut self, network: &mut Network) {
        let gpus = &mut self.inventory.gpus;
        if gpus.iter_mut().find_map(|gpu| gpu.withheld.take()).is_none() {
            network.note("a GPU failed");
            let fault =
                Withholding { condition: GpuCondition::Faulty.into(), message: "Xid 79".into() };
            let number = network.number_below(gpus.len());
            gpus[number].withheld = Some(fault);
        }
    }

    pub fn advance(&mut self, network: &mut Network) {
        let now = network.now;
        for run in self.running.values_mut().filter(|run| run.changes_at <= now) {
            (run.started, run.changes_at) = (true, NEVER);
            if run.has_probe {
                let (readiness, changes_at) = match run.status.readiness() {
                    Readiness::Unspecified => (Readiness::Starting, network.after(100..2 * SECOND)),
                    Readiness::Ready => (Readiness::Unready, network.after(100..8 * SECOND)),
                    _ => (Readiness::Ready, while_faults_last(network.after(SECOND..20 * SECOND))),
                };
                run.status.set_readiness(readiness);
                run.changes_at = changes_at;
            }
        }
        for (key, run) in self.running.extract_if(.., |_, run| run.ends_at <= now) {
            let exit_code = Some(network.pick(&[0, 0, 1]));
            let exited = PodEnd { cause: EndCause::Exited.into(), exit_code, ..PodEnd::default() };
            // A program may end by itself just as it is told to stop.
            let end = if run.is_stopping && network.chance(90) { interrupted() } else { exited };
            network.trace(|| format!("{}: {:?} ends with {end:?}", self.name, key.1));
            self.ended.insert(key, (run.started, end));
        }
        self.due_at =
            self.running.values().map(|run| run.changes_at.min(run.ends_at)).min().unwrap_or(NEVER);
    }
}
