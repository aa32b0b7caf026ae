//! Drives the product's agent state machine. This file only carries its messages over the simulated
//! network, and its effects to the simulated machine.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Assignment, ErrorCode, PodReport, PodStatus, Refusal, action::Kind};
use allot_domain::Time;
use allot_node_agent::{
    agent::{Agent, Effect, Input},
    reconcile::{RunEffect, RunKey},
};

use super::{
    call::{Call, new_command, tell_control},
    machine::{Machine, interrupted},
    network::{Address, Envelope, Message, NEVER, Network},
    simulation::{Process, World},
};

/// A machine, and the agent on it unless that has crashed.
pub struct Node {
    address: Address,
    pub machine: Machine,
    driver: Option<Driver>,
    agent_starts_at: Time,
}

/// Carries out the agent's I/O from its start until it crashes, as async code does in the product.
struct Driver {
    address: Address,
    agent: Agent,
    /// The runs (attempts of a pod) whose end the agent has not been told of yet, each with the
    /// progress that the agent was last told.
    followed: BTreeMap<RunKey, Progress>,
    /// Every run that this agent has started or adopted.
    known_runs: BTreeSet<RunKey>,
    has_fetched: bool,
    fetch: Option<Call>,
    report: Option<PendingReport>,
    heartbeat: Option<PendingHeartbeat>,
}

#[derive(Default, PartialEq)]
struct Progress {
    started: bool,
    status: PodStatus,
}

struct PendingReport {
    call: Call,
    pods: Vec<PodReport>,
}

struct PendingHeartbeat {
    inbox: u64,
    times_out_at: Time,
}

impl Node {
    pub fn new(number: usize, agent_starts_at: Time, network: &mut Network) -> Self {
        Self {
            address: Address::Node(number),
            machine: Machine::new(number, network),
            driver: None,
            agent_starts_at,
        }
    }

    pub fn crash_agent(&mut self, until: Time) {
        self.driver = None;
        self.agent_starts_at = until;
    }

    pub fn fail_or_mend_a_gpu(&mut self, world: &mut World) {
        self.machine.fail_or_mend_a_gpu(&mut world.network);
        if let Some(driver) = &mut self.driver {
            let inventory = Box::new(self.machine.inventory.clone());
            driver.give(Input::Inventory(inventory), &world.network);
            driver.act(&mut self.machine, world);
        }
    }

    pub fn is_at_rest(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.agent.is_idle())
    }
}

impl Process for Node {
    fn due_at(&self) -> Time {
        let agent_due_at = self.driver.as_ref().map_or(self.agent_starts_at, Driver::due_at);
        self.machine.due_at.min(agent_due_at)
    }

    fn wake(&mut self, world: &mut World) {
        let network = &mut world.network;
        if network.now >= self.machine.due_at {
            self.machine.advance(network);
        }
        if self.driver.is_none() && network.now >= self.agent_starts_at {
            self.driver = Some(Driver::start(self.address, &self.machine, network));
        }
        if let Some(driver) = &mut self.driver {
            driver.check_timeouts(network);
            driver.act(&mut self.machine, world);
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        if let Some(driver) = &mut self.driver {
            driver.receive(envelope, world);
            driver.act(&mut self.machine, world);
        }
    }
}

impl Driver {
    fn start(address: Address, machine: &Machine, network: &mut Network) -> Self {
        let adopted: BTreeSet<RunKey> = machine.running.keys().copied().collect();
        for _ in &adopted {
            network.note("an agent adopted a pod");
        }
        let seed = network.random.u64(..);
        Self {
            address,
            agent: Agent::new(machine.inventory.clone(), adopted.clone(), seed),
            followed: adopted.iter().map(|key| (*key, Progress::default())).collect(),
            known_runs: adopted,
            has_fetched: false,
            fetch: None,
            report: None,
            heartbeat: None,
        }
    }

    fn due_at(&self) -> Time {
        let timers = [
            self.agent.wake_at_ms().map(|time_ms| time_ms as Time),
            self.fetch.as_ref().map(|call| call.due_at),
            self.report.as_ref().map(|report| report.call.due_at),
            self.heartbeat.as_ref().map(|heartbeat| heartbeat.times_out_at),
        ];
        timers.into_iter().flatten().min().unwrap_or(NEVER)
    }

    fn give(&mut self, input: Input, network: &Network) {
        self.agent.handle(network.now as u64, input).expect("the agent exited");
    }

    /// Repeats the calls that are due, as the client does, and reports those that have timed out.
    fn check_timeouts(&mut self, network: &mut Network) {
        let timeout = || Refusal::unavailable("no answer came");
        if self.fetch.take_if(|call| !call.keep_trying(network)).is_some() {
            self.give(Input::FetchOutcome(Err(timeout())), network);
        }
        if self.report.take_if(|report| !report.call.keep_trying(network)).is_some() {
            self.give(Input::ReportOutcome(Err(timeout())), network);
        }
        if self.heartbeat.take_if(|heartbeat| heartbeat.times_out_at <= network.now).is_some() {
            self.give(Input::HeartbeatOutcome(None), network);
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        let network = &mut world.network;
        let inbox = envelope.inbox;
        match envelope.message {
            Message::Placements(change) => self.give(Input::Placements(change), network),
            Message::HeartbeatReply(reply) => {
                if self.heartbeat.take_if(|heartbeat| heartbeat.inbox == inbox).is_none() {
                    return;
                }
                self.give(Input::HeartbeatOutcome(Some(reply)), network);
            }
            Message::Assignments(answer) => {
                if self.fetch.take_if(|call| call.inbox == inbox).is_none() {
                    return;
                }
                if self.has_fetched {
                    network.note("an agent fetched its set after a gap");
                }
                self.has_fetched = true;
                self.give(Input::FetchOutcome(Ok(answer)), network);
            }
            Message::Reply(ref reply) => {
                let now = network.now;
                let answered = self.report.take_if(|sent| sent.call.accept_answer(&envelope, now));
                let Some(report) = answered else { return };
                if let Some(refusal) = &reply.refusal {
                    assert_eq!(
                        refusal.code(),
                        ErrorCode::NoSpace,
                        "a report was refused: {refusal}"
                    );
                    return self.give(Input::ReportOutcome(Err(refusal.clone())), network);
                }
                for pod in &report.pods {
                    world.oracle.check_acknowledged_report(pod);
                }
                self.give(Input::ReportOutcome(Ok(())), network);
            }
            _ => {}
        }
    }

    /// Polls until the agent has nothing more to do. One round is not enough, because a run that
    /// the agent asks to start may have ended already, according to the machine's record of it.
    fn act(&mut self, machine: &mut Machine, world: &mut World) {
        loop {
            for input in self.observe_runs(machine) {
                self.give(input, &world.network);
            }
            let effects = self.agent.poll(world.network.now as u64);
            if effects.is_empty() {
                return;
            }
            for effect in effects {
                self.carry_out(effect, machine, world);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect, machine: &mut Machine, world: &mut World) {
        let network = &mut world.network;
        match effect {
            Effect::Run(RunEffect::Start(key, assignment)) => {
                self.start_run(key, *assignment, machine, world);
            }
            Effect::Run(RunEffect::Stop { key, .. }) => {
                network.trace(|| format!("{}: stop {:?}", machine.name, key.1));
                world.oracle.check_stop(key.1, network);
                machine.stop(key, network);
            }
            Effect::Run(RunEffect::UpdatePeers(key, gang)) => {
                network.note("a pod was told of new peers");
                if let Some(run) = machine.running.get_mut(&key) {
                    run.peers = gang.nodes;
                }
            }
            Effect::FetchAssignments => {
                assert!(self.fetch.is_none(), "two fetches are in flight");
                self.fetch = Some(Call::new(self.address, Message::GetAssignments, network));
            }
            Effect::Report(actions) => self.send_report(actions, network),
            Effect::Heartbeat { timeout_ms } => {
                assert!(self.heartbeat.is_none(), "two heartbeats are in flight");
                let inbox = tell_control(self.address, &Message::Heartbeat, network);
                let times_out_at = network.now + timeout_ms as Time;
                self.heartbeat = Some(PendingHeartbeat { inbox, times_out_at });
            }
        }
    }

    fn send_report(&mut self, actions: Vec<Kind>, network: &mut Network) {
        assert!(self.report.is_none(), "two reports are in flight");
        let mut pods = Vec::new();
        for action in &actions {
            if let Kind::ReportPod(pod) = action {
                pods.push(pod.clone());
            }
        }
        let actions = actions.into_iter().map(Into::into).collect();
        let command = new_command(self.address, actions, network);
        let call = Call::new(self.address, Message::Command(command), network);
        self.report = Some(PendingReport { call, pods });
    }

    fn start_run(
        &mut self,
        key: RunKey,
        assignment: Assignment,
        machine: &mut Machine,
        world: &mut World,
    ) {
        world.network.trace(|| format!("{}: run {:?}", machine.name, key.1));
        assert!(self.known_runs.insert(key), "{:?} was started twice", key.1);
        world.oracle.check_start(key.1, &machine.name);
        self.followed.insert(key, Progress::default());
        if !(machine.has_record_of(key) || assignment.stop || assignment.started) {
            machine.start(key, assignment, &mut world.network);
        }
    }

    /// Returns what has happened to the followed runs since the last call.
    fn observe_runs(&mut self, machine: &Machine) -> Vec<Input> {
        let mut inputs = Vec::new();
        self.followed.retain(|&key, heard| {
            let Some(run) = machine.running.get(&key) else {
                let record = machine.ended.get(&key).cloned();
                let (started, end) = record.unwrap_or((false, interrupted()));
                inputs.push(Input::RunProgressed { key, started, status: heard.status.clone() });
                inputs.push(Input::RunEnded { key, end });
                return false;
            };
            let current = Progress { started: run.started, status: run.status.clone() };
            if current != *heard {
                let status = current.status.clone();
                inputs.push(Input::RunProgressed { key, started: current.started, status });
                *heard = current;
            }
            true
        });
        inputs
    }
}
