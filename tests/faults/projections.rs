//! A projections service: the product's sequencer (which keeps commits in order) and placement feed
//! (which tells agents what to run), on the simulated network.

use allot_bus_schemas::Answer;
use allot_domain::{State, Time, access::authenticate, heartbeats};
use allot_event_log::sequencer::{OnDelivery, OnSilence, SILENCE_TIMEOUT, Sequencer};
use allot_projections::feed;

use super::{
    network::{Address, Envelope, Message, NODES, Network, millis},
    simulation::{Process, World},
};

/// This is far fewer than in the product, so that restarts often begin from a snapshot.
const COMMITS_PER_SNAPSHOT: u64 = 10;

pub struct Projections {
    address: Address,
    /// This is `None` while the service is down.
    running: Option<Running>,
    due_at: Time,
}

struct Running {
    address: Address,
    state: State,
    sequencer: Sequencer,
    consumer_inbox: u64,
    /// The position of the newest commit when the service started. Agents are told only of later
    /// commits.
    head_at_start: u64,
    /// The unanswered queries, each with the position of the newest commit when it arrived. A query
    /// is answered once the state has reached that position.
    queries: Vec<(u64, Envelope)>,
}

impl Projections {
    pub fn new(number: usize) -> Self {
        Self { address: Address::Projections(number), running: None, due_at: 0 }
    }

    pub fn state(&self) -> Option<&State> {
        self.running.as_ref().map(|running| &running.state)
    }

    pub fn crash(&mut self, until: Time) {
        self.running = None;
        self.due_at = until;
    }
}

impl Process for Projections {
    fn due_at(&self) -> Time {
        self.due_at
    }

    fn wake(&mut self, world: &mut World) {
        self.due_at = world.network.now + millis(SILENCE_TIMEOUT);
        if !world.network.reaches_bus(self.address) {
            return;
        }
        match &mut self.running {
            Some(running) => running.check_head(world),
            None => self.running = Some(Running::start(self.address, world)),
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        let Some(running) = &mut self.running else { return };
        match envelope.message {
            Message::Delivery { position, number } if envelope.inbox == running.consumer_inbox => {
                self.due_at = world.network.now + millis(SILENCE_TIMEOUT);
                running.take_delivery(position, number, world);
            }
            Message::GetAssignments if world.network.reaches_bus(self.address) => {
                running.queries.push((world.stream.head(), envelope));
            }
            _ => {}
        }
        running.answer_queries(&mut world.network);
    }
}

impl Running {
    fn start(address: Address, world: &mut World) -> Self {
        let state = world.snapshot.clone();
        let mut running = Self {
            address,
            sequencer: Sequencer::new(state.head.position, 1),
            state,
            consumer_inbox: 0,
            head_at_start: world.stream.head(),
            queries: Vec::new(),
        };
        running.open_consumer(&mut world.network);
        running
    }

    fn open_consumer(&mut self, network: &mut Network) {
        let request = Message::OpenConsumer(self.sequencer.wanted());
        self.consumer_inbox = network.request(self.address, [Address::Stream], &request);
        self.sequencer.consumer_opened();
    }

    fn check_head(&mut self, world: &mut World) {
        match self.sequencer.on_silence(Some(world.stream.head())) {
            OnSilence::Wait => return,
            OnSilence::Reopen => {}
            OnSilence::Probe { position, .. } => {
                assert!(world.stream.commit_at(position).is_some(), "a reader is ahead of the log");
            }
        }
        world.network.note("a reader noticed that its consumer was silent");
        self.open_consumer(&mut world.network);
    }

    fn take_delivery(&mut self, position: u64, number: u64, world: &mut World) {
        match self.sequencer.on_delivery(world.stream.commit_at(position).unwrap(), number) {
            OnDelivery::Accept => self.apply(position, world),
            OnDelivery::Skip => {}
            OnDelivery::Reopen => {
                world.network.note("a reader noticed a lost delivery");
                self.open_consumer(&mut world.network);
            }
            OnDelivery::AskOtherReplicas | OnDelivery::Missing => {
                panic!("a reader took a sound log for damaged")
            }
        }
    }

    fn apply(&mut self, position: u64, world: &mut World) {
        let World { network, stream, snapshot, .. } = world;
        let before = self.state.clone();
        let touched = stream.read_next(&mut self.state);
        assert_eq!(self.state.head.position, position, "a reader skipped or repeated a commit");
        if position >= snapshot.head.position + COMMITS_PER_SNAPSHOT {
            snapshot.clone_from(&self.state);
        }
        if position <= self.head_at_start {
            return;
        }
        for node in touched.occupied {
            let Some((login, change)) = feed::change(&before, &self.state, node) else { continue };
            if change.previous_number.is_none() {
                network.note("a change was too large to send");
            }
            let agent = (0..NODES).map(Address::Node).find(|agent| agent.login() == login);
            network.request(self.address, agent, &Message::Placements(change));
        }
    }

    fn answer_queries(&mut self, network: &mut Network) {
        let state = &self.state;
        for (_, query) in self.queries.extract_if(.., |(head, _)| *head <= state.head.position) {
            let date = network.wall_clock(self.address);
            let sender = authenticate(state, &query.from.login(), date).unwrap();
            let node = &state.nodes[&sender.node().unwrap()];
            let pods = state.pods_on(node);
            let answer = Answer {
                generation: Some(heartbeats::generation(state, node)),
                assignments: pods
                    .map(|(workload, pod)| feed::assignment(state, workload, pod))
                    .collect(),
                ..Answer::default()
            };
            network.answer(&query, Message::Assignments(answer.into()));
        }
    }
}
