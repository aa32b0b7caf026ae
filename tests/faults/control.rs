//! A control service: the product's leader, with its I/O carried out on the simulated network.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, LazyLock},
};

use allot_bus_schemas::{Commit, EndCause, change::Kind};
use allot_commands::{
    Sealer,
    leader::{Leader, Now, Output},
    liveness::SharedWatch,
    writer::{Request, Term, Writer},
};
use allot_domain::{State, Time};
use allot_event_log::{
    append::{ACK_TIMEOUT, StreamAnswer, StreamRequest},
    lease::{POLL_EVERY, RENEW_EVERY},
};
use nkeys::XKey;
use prost::Message as _;

use super::{
    network::{Address, Envelope, Message, NEVER, Network, millis},
    simulation::{Process, World},
    work::NODE_LOST_AFTER,
};

/// A leader that is still due after this many polls without an output would spin.
const MAX_IDLE_POLLS: usize = 100;

/// Encrypts secrets for the log. Its key is fixed, because the public key is in the log and a new
/// one would make each simulation differ.
static SEALER: LazyLock<Arc<Sealer>> = LazyLock::new(|| {
    Arc::new(Sealer::new(&XKey::new_from_raw([7; 32]).seed().unwrap(), &[]).unwrap())
});

pub struct Control {
    address: Address,
    role: Role,
}

enum Role {
    Down { until: Time },
    Standby { state: Box<State>, polls_at: Time },
    Leading(Box<Shell>),
}

/// Carries out the leader's I/O and timers, as the control service's async code does.
struct Shell {
    address: Address,
    leader: Leader<Envelope>,
    watch: SharedWatch,
    is_listening: bool,
    /// Whether the next publish is the first attempt for a commit that has just been decided.
    has_new_commit: bool,
    renews_at: Time,
    polls_at: Time,
    call: Option<StreamCall>,
    /// When each node's last heartbeat was answered, by its login (public key). This is kept apart
    /// from the product's liveness `watch`, so that the watch can be checked against it.
    last_heard: BTreeMap<String, Time>,
    began_at: Time,
}

struct StreamCall {
    request: StreamRequest,
    /// This is `None` until the request's delay is over and it has been sent.
    inbox: Option<u64>,
    /// When the request is sent, and after that when it times out.
    due_at: Time,
}

struct TermEnded;

impl Control {
    pub fn new(number: usize, network: &mut Network) -> Self {
        Self { address: Address::Control(number), role: Role::Down { until: network.after(0..50) } }
    }

    /// Returns the writer, if this service thinks that it leads.
    pub fn writer(&self) -> Option<&Writer> {
        match &self.role {
            Role::Leading(shell) => Some(shell.leader.writer()),
            Role::Down { .. } | Role::Standby { .. } => None,
        }
    }

    pub fn crash(&mut self, until: Time) {
        self.role = Role::Down { until };
    }

    /// Gives a leader an input, and then carries out its outputs.
    fn lead(
        &mut self,
        world: &mut World,
        input: impl FnOnce(&mut Shell, &mut World) -> Result<(), TermEnded>,
    ) {
        let Role::Leading(shell) = &mut self.role else { return };
        if input(shell, world).and_then(|()| shell.poll(&mut world.network)).is_err() {
            self.role = Role::Down { until: world.network.now + millis(POLL_EVERY) };
        }
    }
}

impl Process for Control {
    fn due_at(&self) -> Time {
        match &self.role {
            Role::Down { until } => *until,
            Role::Standby { polls_at, .. } => *polls_at,
            Role::Leading(shell) => {
                let call_due_at = shell.call.as_ref().map_or(NEVER, |call| call.due_at);
                shell.renews_at.min(shell.polls_at).min(call_due_at)
            }
        }
    }

    fn wake(&mut self, world: &mut World) {
        let address = self.address;
        let now = world.network.now;
        match &mut self.role {
            Role::Down { .. } => {
                self.role = Role::Standby { state: world.snapshot.clone().into(), polls_at: now };
            }
            Role::Standby { state, polls_at } => {
                *polls_at = now + millis(POLL_EVERY);
                if world.network.reaches_bus(address) && world.stream.claim_lease(address, now) {
                    // A real standby follows the log all along. Reading it only at the takeover
                    // gives the same state with less work.
                    while state.head.position < world.stream.head() {
                        world.stream.read_next(state);
                    }
                    let shell = Shell::take_over(address, mem::take(state), &world.network);
                    self.role = Role::Leading(shell.into());
                    self.lead(world, |_, _| Ok(()));
                }
            }
            Role::Leading(_) => self.lead(world, Shell::check_timers),
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        self.lead(world, |shell, world| {
            shell.receive(envelope, &mut world.network);
            Ok(())
        });
    }
}

fn clocks(address: Address, network: &Network) -> Now {
    let date = network.wall_clock(address);
    Now { monotonic_ms: network.now, date, system_date: date }
}

impl Shell {
    fn take_over(address: Address, state: State, network: &Network) -> Self {
        let term = Term {
            name: &format!("{address:?}"),
            admin_login: &Address::Users.login(),
            sealer: SEALER.clone(),
            ..Term::default()
        };
        let watch = SharedWatch::new(network.now);
        let leader = Leader::take_over(state, term, watch.clone(), clocks(address, network));
        Self {
            address,
            leader: leader.unwrap(),
            watch,
            is_listening: false,
            has_new_commit: false,
            renews_at: network.now + millis(RENEW_EVERY),
            polls_at: network.now,
            call: None,
            last_heard: BTreeMap::new(),
            began_at: network.now,
        }
    }

    fn check_timers(&mut self, world: &mut World) -> Result<(), TermEnded> {
        let World { network, stream, .. } = world;
        let now = network.now;
        if now >= self.renews_at {
            self.renews_at = now + millis(RENEW_EVERY);
            if network.reaches_bus(self.address) && !network.chance(network.weather.lost) {
                if !stream.claim_lease(self.address, now) {
                    return Err(TermEnded);
                }
                self.watch.lock().lease_renewed(now);
            }
        }
        match self.call.take_if(|call| call.due_at <= now) {
            Some(StreamCall { request, inbox: None, .. }) => self.send(request, network),
            Some(StreamCall { request, .. }) => {
                if matches!(request, StreamRequest::Publish { .. }) {
                    network.note("the outcome of a publish was unknown");
                }
                self.leader
                    .handle_answer(request.timed_out(), clocks(self.address, network))
                    .unwrap();
            }
            None => {}
        }
        Ok(())
    }

    fn send(&mut self, request: StreamRequest, network: &mut Network) {
        if let StreamRequest::Publish { commit, .. } = &request
            && mem::take(&mut self.has_new_commit)
        {
            self.check_lost_nodes(&Commit::decode(commit.clone()).unwrap(), network.now);
        }
        let message = Message::ToStream(request.clone());
        let inbox = Some(network.request(self.address, [Address::Stream], &message));
        self.call = Some(StreamCall { request, inbox, due_at: network.now + millis(ACK_TIMEOUT) });
    }

    /// A node's pods may be given up only after it has been silent for long enough.
    fn check_lost_nodes(&self, commit: &Commit, now: Time) {
        let state = self.leader.committed();
        for event in &commit.events {
            let Some(Kind::PodEnded(ended)) = &event.change.as_ref().unwrap().kind else {
                continue;
            };
            if ended.end.as_ref().unwrap().cause() != EndCause::Lost {
                continue;
            }
            let node = state.nodes.values().find(|node| {
                state.pods_on(node).any(|(workload, pod)| ended.run == Some(workload.run_of(pod)))
            });
            let node = node.expect("a pod that is on no node was given up");
            let silence_ms = now - self.last_heard.get(&*node.login).unwrap_or(&self.began_at);
            assert!(silence_ms >= NODE_LOST_AFTER, "{} was lost in {silence_ms} ms", node.name);
        }
    }

    fn receive(&mut self, envelope: Envelope, network: &mut Network) {
        let now = clocks(self.address, network);
        let login = envelope.from.login();
        match &envelope.message {
            Message::Command(command) if self.is_listening => {
                let command = Ok(command.clone());
                let request = Request::Client { login, command, trace_parent: None };
                self.leader.submit(request, envelope);
            }
            Message::Heartbeat if self.is_listening => {
                let state = self.leader.committed();
                let reply =
                    self.watch.lock().answer_heartbeat(state, &login, now.date, network.now);
                let Some(reply) = reply else {
                    return network.note("a leader that was cut off ignored a heartbeat");
                };
                self.last_heard.insert(login, network.now);
                network.answer(&envelope, Message::HeartbeatReply(reply));
            }
            Message::FromStream(answer) => {
                if self.call.take_if(|call| call.inbox == Some(envelope.inbox)).is_none() {
                    return;
                }
                self.leader.handle_answer(answer.clone(), now).unwrap();
                self.note_outcome(answer, network);
            }
            _ => {}
        }
    }

    /// Counts how the leader took the stream's answer. A leader that is idle now has accepted the
    /// answer. One that is not was fenced: another writer has taken over.
    fn note_outcome(&self, answer: &StreamAnswer, network: &mut Network) {
        match (answer, self.leader.is_idle()) {
            (StreamAnswer::Commit(_), true) => {
                network.note("a writer found its own commit in its place");
            }
            (StreamAnswer::Commit(_), false) => network.note("a writer was fenced"),
            (StreamAnswer::Head(_), false) => network.note("a stale writer held back its replies"),
            _ => {}
        }
    }

    /// Carries out the leader's outputs until it has to wait.
    fn poll(&mut self, network: &mut Network) -> Result<(), TermEnded> {
        let now = clocks(self.address, network);
        for _ in 0..MAX_IDLE_POLLS {
            while let Some(output) = self.leader.poll(now) {
                self.carry_out(output, network)?;
            }
            let due_in_ms = self.leader.due_in_ms(now);
            if due_in_ms != Some(0) {
                self.polls_at = due_in_ms.map_or(NEVER, |wait_ms| network.now + wait_ms as Time);
                return Ok(());
            }
        }
        panic!("the leader is always due, and commits nothing");
    }

    fn carry_out(
        &mut self,
        output: Output<Envelope>,
        network: &mut Network,
    ) -> Result<(), TermEnded> {
        match output {
            Output::Ask { request, delay } if delay.is_zero() => self.send(request, network),
            Output::Ask { request, delay } => {
                let due_at = network.now + millis(delay);
                self.call = Some(StreamCall { request, inbox: None, due_at });
            }
            Output::Reply(request, reply) => network.answer(&request, Message::Reply(reply)),
            Output::Listen => self.is_listening = true,
            Output::BusFull(_) => network.note("a leader found the bus full"),
            Output::BusHasSpace => network.note("a leader went on after the bus was full"),
            Output::Decided => self.has_new_commit = true,
            Output::Stored | Output::Elected => {}
            Output::End => return Err(TermEnded),
        }
        Ok(())
    }
}
