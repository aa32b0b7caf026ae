//! A control service around the real writer and watch, as in `commands/src/{service,leader,append,callers}.rs`.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{Arc, LazyLock},
};

use allot_bus_schemas::{Action, Command, Expire, Liveness, Refusal, Reply, action};
use allot_commands::{
    Sealer,
    liveness::Watch,
    writer::{Request, Term, Writer},
};
use allot_domain::{NodeId, State, Time, access::authenticate};
use bytes::Bytes;
use nkeys::XKey;

use super::{
    network::{Address, Envelope, Message, Network, SECOND},
    simulation::{Process, World},
    work::NODE_LOST_AFTER,
};

const POLL_EVERY: Time = 200;
const RENEW_EVERY: Time = 400;
const HOUSEKEEPING_EVERY: Time = SECOND;
const OUTAGE: Time = 3 * SECOND;
const STREAM_TIMEOUT: Time = 2 * SECOND;

/// A writer that is still due after this many steps without a commit would spin.
const MAX_IDLE_STEPS: usize = 100;

/// Its public key is in the log, so a new one would make each run differ.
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
    Leader(Box<Leader>),
}

struct Leader {
    address: Address,
    writer: Writer,
    /// None until its first commit is stored, before which it hears nobody.
    committed: Option<State>,
    watch: Watch,
    /// Kept apart from the watch, to check it.
    last_heard: BTreeMap<NodeId, Time>,
    began_at: Time,
    renewed_at: Time,
    renews_at: Time,
    housekeeping_at: Time,
    steps_at: Time,
    waiting: VecDeque<Envelope>,
    storing: Option<Storing>,
}

/// A step whose replies wait for the stream.
struct Storing {
    commit: Option<Bytes>,
    replies: Vec<(Envelope, Reply)>,
    inbox: u64,
    times_out_at: Time,
}

struct Deposed;

impl Control {
    pub fn new(number: usize, network: &mut Network) -> Self {
        Self { address: Address::Control(number), role: Role::Down { until: network.after(0..50) } }
    }

    /// Of a service that thinks it leads.
    pub fn writer(&self) -> Option<&Writer> {
        if let Role::Leader(leader) = &self.role { Some(&leader.writer) } else { None }
    }

    pub fn crash(&mut self, until: Time) {
        self.role = Role::Down { until };
    }

    fn lead(
        &mut self,
        world: &mut World,
        act: impl FnOnce(&mut Leader, &mut World) -> Result<(), Deposed>,
    ) {
        if let Role::Leader(leader) = &mut self.role {
            match act(leader, world) {
                Ok(()) => leader.serve(&mut world.network),
                Err(Deposed) => self.role = Role::Down { until: world.network.now + POLL_EVERY },
            }
        }
    }
}

impl Process for Control {
    fn due_at(&self) -> Time {
        match &self.role {
            Role::Down { until } => *until,
            Role::Standby { polls_at, .. } => *polls_at,
            Role::Leader(leader) => leader
                .renews_at
                .min(leader.storing.as_ref().map_or(leader.steps_at, |own| own.times_out_at)),
        }
    }

    fn wake(&mut self, world: &mut World) {
        let (address, now) = (self.address, world.network.now);
        match &mut self.role {
            Role::Down { .. } => {
                self.role = Role::Standby { state: world.snapshot.clone().into(), polls_at: now }
            }
            Role::Standby { state, polls_at } => {
                *polls_at = now + POLL_EVERY;
                if world.network.reaches_bus(address) && world.stream.claim_lease(address, now) {
                    // Reading only now comes to the same state as following all along, and takes less time.
                    while state.head.position < world.stream.head() {
                        world.stream.read_next(state);
                    }
                    self.role = Role::Leader(
                        Leader::take_over(address, mem::take(state), &mut world.network).into(),
                    );
                }
            }
            Role::Leader(_) => self.lead(world, Leader::keep_time),
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        self.lead(world, |leader, world| leader.receive(envelope, &mut world.network));
    }
}

impl Leader {
    fn take_over(address: Address, state: State, network: &mut Network) -> Self {
        let (name, admin_login, now) =
            (format!("{address:?}"), Address::Users.login(), network.now);
        let term = Term {
            name: &name,
            admin_login: &admin_login,
            restore_admin: false,
            sealer: SEALER.clone(),
            salt: "",
        };
        let mut leader = Self {
            address,
            writer: Writer::take_over(state, term, network.wall_clock(address)).unwrap(),
            committed: None,
            watch: Watch::new(now),
            last_heard: BTreeMap::new(),
            began_at: now,
            renewed_at: now,
            renews_at: now + RENEW_EVERY,
            housekeeping_at: now,
            steps_at: now,
            waiting: VecDeque::new(),
            storing: None,
        };
        leader.step(Vec::new(), network);
        leader
    }

    fn keep_time(&mut self, World { network, stream, .. }: &mut World) -> Result<(), Deposed> {
        let now = network.now;
        if now >= self.renews_at {
            self.renews_at = now + RENEW_EVERY;
            if network.reaches_bus(self.address) && !network.chance(network.weather.lost) {
                if !stream.claim_lease(self.address, now) {
                    return Err(Deposed);
                }
                if now - mem::replace(&mut self.renewed_at, now) >= OUTAGE {
                    self.watch.restart_clocks(now);
                }
            }
        }
        match self.storing.take_if(|storing| storing.times_out_at <= now) {
            Some(Storing { commit: commit @ Some(_), replies, .. }) => {
                network.note("the outcome of a publish was unknown");
                self.store(commit, replies, network);
            }
            Some(Storing { mut replies, .. }) => {
                let unknown = Reply {
                    refusal: Some(Refusal::unavailable("the log cannot be read")),
                    ..Reply::default()
                };
                replies.iter_mut().for_each(|(_, reply)| reply.clone_from(&unknown));
                self.reply(replies, network);
            }
            None => {}
        }
        Ok(())
    }

    fn receive(&mut self, envelope: Envelope, network: &mut Network) -> Result<(), Deposed> {
        match (&envelope.message, &self.committed) {
            (Message::Command(_), Some(_)) => self.waiting.push_back(envelope),
            (Message::Heartbeat, Some(state)) => {
                let sender =
                    authenticate(state, &envelope.from.login(), network.wall_clock(self.address))
                        .unwrap();
                let node = &state.nodes[&sender.node().unwrap()];
                let reply = allot_domain::heartbeats::heartbeat_reply(state, node);
                self.watch.hear(node, network.now, reply.interval_ms);
                self.last_heard.insert(node.id, network.now);
                network.answer(&envelope, Message::HeartbeatReply(reply));
            }
            _ => {
                if let Some(storing) =
                    self.storing.take_if(|storing| storing.inbox == envelope.inbox)
                {
                    return self.hear_from_stream(storing, envelope.message, network);
                }
            }
        }
        Ok(())
    }

    fn hear_from_stream(
        &mut self,
        storing: Storing,
        answer: Message,
        network: &mut Network,
    ) -> Result<(), Deposed> {
        let position = self.writer.position();
        match answer {
            Message::Stored => {}
            Message::WrongLastSequence => {
                self.ask_stream(
                    Message::GetCommit(position),
                    storing.commit,
                    storing.replies,
                    network,
                );
                return Ok(());
            }
            Message::Commit(stored) if stored == storing.commit => {
                network.note("a writer found its own commit in its place");
            }
            Message::Commit(_) => {
                network.note("a writer was fenced");
                return Err(Deposed);
            }
            Message::Head(head) if head == position => {}
            Message::Head(_) => {
                network.note("a stale writer held back its replies");
                return Err(Deposed);
            }
            other => unreachable!("the stream said {other}"),
        }
        self.reply(storing.replies, network);
        Ok(())
    }

    fn reply(&mut self, replies: Vec<(Envelope, Reply)>, network: &mut Network) {
        if let Some(state) = self.writer.committed_state() {
            self.committed = Some(state.clone());
        }
        replies
            .into_iter()
            .for_each(|(request, reply)| network.answer(&request, Message::Reply(reply)));
    }

    /// Steps until it must wait for the stream, or has nothing to do.
    fn serve(&mut self, network: &mut Network) {
        let (now, wall_clock) = (network.now, network.wall_clock(self.address));
        for _ in 0..MAX_IDLE_STEPS {
            if self.storing.is_some() {
                return;
            }
            let due_at = self.writer.due_at().map(|due| now + due - wall_clock);
            self.steps_at =
                due_at.map_or(self.housekeeping_at, |due| due.min(self.housekeeping_at));
            if self.waiting.is_empty() && now < self.steps_at {
                return;
            }
            let own = if now >= self.housekeeping_at { self.chores(now) } else { Vec::new() };
            self.step(own, network);
        }
        panic!("the writer is always due, and commits nothing");
    }

    fn chores(&mut self, now: Time) -> Vec<Action> {
        self.housekeeping_at = now + HOUSEKEEPING_EVERY;
        let state = self.committed.as_ref().expect("the first commit is incomplete");
        let mut actions = if now - self.renewed_at < OUTAGE {
            self.watch.transitions(state, now)
        } else {
            Vec::new()
        };
        for action in &actions {
            if let Some(action::Kind::MarkNode(mark)) = &action.kind
                && mark.liveness() == Liveness::Lost
            {
                let silence =
                    now - self.last_heard.get(&NodeId(mark.node_id)).unwrap_or(&self.began_at);
                assert!(
                    silence >= NODE_LOST_AFTER,
                    "node {} was given up after {silence} ms",
                    mark.node_id
                );
            }
        }
        actions.push(action::Kind::Expire(Expire {}).into());
        actions
    }

    fn step(&mut self, own: Vec<Action>, network: &mut Network) {
        let (own_count, mut own, mut callers) = (own.len(), own.into_iter(), Vec::new());
        let step = self.writer.step(network.wall_clock(self.address), || {
            if let Some(action) = own.next() {
                return Some(Request::Own(Command { actions: vec![action], ..Command::default() }));
            }
            let mut caller = self.waiting.pop_front()?;
            let Message::Command(command) = &mut caller.message else { unreachable!() };
            let (login, command) = (caller.from.login(), Ok(mem::take(command)));
            callers.push(caller);
            Some(Request::Client { login, command, trace_parent: None })
        });
        let mut replies = step.replies.into_iter();
        for reply in replies.by_ref().take(own_count) {
            assert_eq!(reply.refusal, None, "the leader's own command was refused");
        }
        if step.commit.is_some() || !callers.is_empty() {
            self.store(step.commit, callers.into_iter().zip(replies).collect(), network);
        }
    }

    fn store(
        &mut self,
        commit: Option<Bytes>,
        replies: Vec<(Envelope, Reply)>,
        network: &mut Network,
    ) {
        let position = self.writer.position();
        let request =
            commit.clone().map_or(Message::GetHead, |commit| Message::Publish { position, commit });
        self.ask_stream(request, commit, replies, network);
    }

    fn ask_stream(
        &mut self,
        request: Message,
        commit: Option<Bytes>,
        replies: Vec<(Envelope, Reply)>,
        network: &mut Network,
    ) {
        let inbox = network.request(self.address, [Address::Stream], &request);
        self.storing =
            Some(Storing { commit, replies, inbox, times_out_at: network.now + STREAM_TIMEOUT });
    }
}
