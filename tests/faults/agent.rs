//! A node's agent around the real reconciler, as in `node-agent/src/agent.rs`.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    Action, Assignment, PodReport, PodStatus, action::Kind, limits::HEARTBEAT_MS,
};
use allot_domain::Time;
use allot_node_agent::reconcile::{Effect, Reconciler, RunKey};

use super::{
    call::{Call, new_command, tell_control},
    machine::{Machine, interrupted},
    network::{Address, Envelope, Message, NEVER, Network, SECOND},
    simulation::{Process, World},
};

const PAUSE_AFTER_REFUSAL: Time = SECOND;

pub struct Node {
    address: Address,
    pub machine: Machine,
    agent: Option<Agent>,
    agent_starts_at: Time,
}

struct Agent {
    address: Address,
    reconciler: Reconciler,
    /// The runs that it follows, with what it last told the reconciler of each.
    followed: BTreeMap<RunKey, (bool, PodStatus)>,
    taken_up: BTreeSet<RunKey>,
    inventory_due: bool,
    reporting: Reporting,
    fetching: Option<Call>,
    heartbeat_inbox: u64,
    heartbeat_at: Time,
}

type Reports = Vec<(RunKey, PodReport)>;

enum Reporting {
    Idle,
    Pausing {
        until: Time,
    },
    /// It does nothing else until this has been taken.
    FirstInventory(Call),
    /// The pods' reports follow it.
    Inventory(Call, Reports),
    Pods(Call, Reports),
}

impl Node {
    pub fn new(number: usize, agent_starts_at: Time, network: &mut Network) -> Self {
        Self {
            address: Address::Node(number),
            machine: Machine::new(number, network),
            agent: None,
            agent_starts_at,
        }
    }

    pub fn crash_agent(&mut self, until: Time) {
        (self.agent, self.agent_starts_at) = (None, until);
    }

    pub fn fail_or_mend_a_gpu(&mut self, world: &mut World) {
        self.machine.fail_or_mend_a_gpu(&mut world.network);
        if let Some(agent) = &mut self.agent {
            agent.inventory_due = true;
            agent.report(&self.machine, &mut world.network);
        }
    }

    pub fn is_at_rest(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| {
            matches!(agent.reporting, Reporting::Idle) && agent.fetching.is_none()
        })
    }
}

impl Process for Node {
    fn due_at(&self) -> Time {
        let Some(agent) = &self.agent else { return self.machine.due_at.min(self.agent_starts_at) };
        let reporting = match &agent.reporting {
            Reporting::Idle => NEVER,
            Reporting::Pausing { until } => *until,
            Reporting::FirstInventory(call)
            | Reporting::Inventory(call, _)
            | Reporting::Pods(call, _) => call.due_at,
        };
        let fetching = agent.fetching.as_ref().map_or(NEVER, |call| call.due_at);
        self.machine.due_at.min(agent.heartbeat_at).min(reporting).min(fetching)
    }

    fn wake(&mut self, world: &mut World) {
        let network = &mut world.network;
        if network.now >= self.machine.due_at {
            self.machine.advance(network);
        }
        if self.agent.is_none() && network.now >= self.agent_starts_at {
            self.agent = Some(Agent::start(self.address, &self.machine, network));
        }
        if let Some(agent) = &mut self.agent {
            agent.keep_time(network);
            agent.act(&mut self.machine, world);
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        if let Some(agent) = &mut self.agent {
            agent.receive(envelope, world);
            agent.act(&mut self.machine, world);
        }
    }
}

fn send(address: Address, actions: Vec<Action>, network: &mut Network) -> Call {
    Call::new(address, Message::Command(new_command(address, actions, network)), network)
}

fn send_inventory(address: Address, machine: &Machine, network: &mut Network) -> Call {
    send(address, vec![Kind::ReportNode(machine.inventory.clone()).into()], network)
}

impl Agent {
    fn start(address: Address, machine: &Machine, network: &mut Network) -> Self {
        let mut reconciler = Reconciler::default();
        for key in machine.running.keys() {
            network.note("an agent adopted a pod");
            reconciler.adopt(*key);
        }
        Self {
            address,
            reconciler,
            followed: machine.running.keys().map(|key| (*key, Default::default())).collect(),
            taken_up: machine.running.keys().copied().collect(),
            inventory_due: false,
            reporting: Reporting::FirstInventory(send_inventory(address, machine, network)),
            fetching: None,
            heartbeat_inbox: 0,
            heartbeat_at: NEVER,
        }
    }

    fn keep_time(&mut self, network: &mut Network) {
        if network.now >= self.heartbeat_at {
            self.heartbeat_at = network.now + HEARTBEAT_MS as Time;
            self.heartbeat_inbox = tell_control(self.address, &Message::Heartbeat, network);
        }
        self.fetching.take_if(|call| !call.keep_trying(network));
        let is_inventory = matches!(self.reporting, Reporting::Inventory(..));
        match &mut self.reporting {
            Reporting::Pausing { until } if *until <= network.now => {
                self.reporting = Reporting::Idle
            }
            Reporting::Idle | Reporting::Pausing { .. } => {}
            Reporting::FirstInventory(call) => {
                if !call.keep_trying(network) {
                    call.persist(network);
                }
            }
            Reporting::Inventory(call, _) | Reporting::Pods(call, _) => {
                if !call.keep_trying(network) {
                    self.inventory_due |= is_inventory;
                    self.reporting =
                        Reporting::Pausing { until: network.now + PAUSE_AFTER_REFUSAL };
                }
            }
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        let now = world.network.now;
        match envelope.message {
            Message::Placements(change) => self.reconciler.take_change(change),
            Message::HeartbeatReply(reply) if envelope.inbox == self.heartbeat_inbox => {
                self.heartbeat_inbox = 0;
                self.reconciler.take_heartbeat(&reply);
            }
            Message::Assignments(answer)
                if self.fetching.take_if(|call| call.inbox == envelope.inbox).is_some() =>
            {
                if self.reconciler.has_a_set() {
                    world.network.note("an agent fetched its set after a gap");
                } else {
                    self.heartbeat_at = now;
                }
                self.reconciler
                    .take_whole_set(answer.generation.unwrap_or_default(), answer.assignments);
            }
            Message::Reply(ref reply) => {
                let (Reporting::FirstInventory(call)
                | Reporting::Inventory(call, _)
                | Reporting::Pods(call, _)) = &mut self.reporting
                else {
                    return;
                };
                if call.is_settled_by(&envelope, now) {
                    assert_eq!(reply.refusal, None, "a report was refused");
                    self.take_acknowledgement(world);
                }
            }
            _ => {}
        }
    }

    fn take_acknowledgement(&mut self, world: &mut World) {
        match std::mem::replace(&mut self.reporting, Reporting::Idle) {
            Reporting::Inventory(_, reports) => self.report_pods(reports, &mut world.network),
            Reporting::Pods(_, reports) => {
                for (key, report) in &reports {
                    world.oracle.check_acknowledged_report(report);
                    self.reconciler.acknowledge(*key, report);
                }
            }
            _ => {}
        }
    }

    fn act(&mut self, machine: &mut Machine, world: &mut World) {
        if matches!(self.reporting, Reporting::FirstInventory(_)) {
            return;
        }
        self.look_at_runs(machine);
        let effects = self.reconciler.effects();
        let is_done = effects.is_empty();
        for effect in effects {
            match effect {
                Effect::Run(key, assignment) => self.take_up(key, *assignment, machine, world),
                Effect::Stop(key) => {
                    world.network.trace(|| format!("{}: stop {:?}", machine.name, key.1));
                    world.oracle.check_stop(key.1, &mut world.network);
                    machine.stop(key, &mut world.network);
                }
                Effect::Regroup(key, gang) => {
                    world.network.note("a pod was told of new peers");
                    machine
                        .running
                        .get_mut(&key)
                        .into_iter()
                        .for_each(|run| run.peers.clone_from(&gang.nodes));
                }
            }
        }
        // A run that is taken up from its record has ended at once.
        if !is_done {
            return self.act(machine, world);
        }
        if self.reconciler.needs_whole_set() && self.fetching.is_none() {
            self.fetching =
                Some(Call::new(self.address, Message::GetAssignments, &mut world.network));
        }
        self.report(machine, &mut world.network);
    }

    fn take_up(
        &mut self,
        key: RunKey,
        assignment: Assignment,
        machine: &mut Machine,
        world: &mut World,
    ) {
        world.network.trace(|| format!("{}: run {:?}", machine.name, key.1));
        assert!(self.taken_up.insert(key), "{:?} was taken up twice", key.1);
        world.oracle.check_start(key.1, &machine.name);
        self.followed.insert(key, Default::default());
        if !(machine.has_record_of(key) || assignment.stop || assignment.started) {
            machine.start(key, assignment, &mut world.network);
        }
    }

    fn look_at_runs(&mut self, machine: &Machine) {
        self.followed.retain(|key, told| {
            let Some(run) = machine.running.get(key) else {
                let (started, end) =
                    machine.ended.get(key).cloned().unwrap_or((false, interrupted()));
                self.reconciler.progressed(*key, started, told.1.clone());
                self.reconciler.ended(*key, end);
                return false;
            };
            if (run.started, &run.status) != (told.0, &told.1) {
                *told = (run.started, run.status.clone());
                self.reconciler.progressed(*key, run.started, run.status.clone());
            }
            true
        });
    }

    fn report(&mut self, machine: &Machine, network: &mut Network) {
        if matches!(self.reporting, Reporting::Idle) {
            self.inventory_due |= self.reconciler.restate_if_in_doubt();
            let reports = self.reconciler.reports().collect();
            if std::mem::take(&mut self.inventory_due) {
                self.reporting =
                    Reporting::Inventory(send_inventory(self.address, machine, network), reports);
            } else {
                self.report_pods(reports, network);
            }
        }
    }

    fn report_pods(&mut self, reports: Reports, network: &mut Network) {
        if !reports.is_empty() {
            let actions =
                reports.iter().map(|(_, report)| Kind::ReportPod(report.clone()).into()).collect();
            self.reporting = Reporting::Pods(send(self.address, actions, network), reports);
        }
    }
}
