//! A projections service around the real reader and feed, as in `projections/src/{live.rs,queries/agents.rs}`.

use allot_bus_schemas::Answer;
use allot_domain::{State, Time, access::authenticate};
use allot_projections::feed;

use super::{
    network::{Address, Envelope, Message, NODES},
    simulation::{Process, World},
};

/// After this much silence a reader looks at the stream's head.
const QUIET: Time = 500;
const COMMITS_PER_SNAPSHOT: u64 = 10;

pub struct Projections {
    address: Address,
    /// None while it is down.
    pub state: Option<State>,
    /// Agents are told only of later commits.
    quiet_until: u64,
    due_at: Time,
}

impl Projections {
    pub fn new(number: usize) -> Self {
        Self { address: Address::Projections(number), state: None, quiet_until: 0, due_at: 0 }
    }

    pub fn crash(&mut self, until: Time) {
        (self.state, self.due_at) = (None, until);
    }

    fn follow(&mut self, position: u64, World { network, stream, snapshot, .. }: &mut World) {
        let Some(state) = &mut self.state else { return };
        while state.head.position < position {
            let before = state.clone();
            let nodes = stream
                .read_next(state)
                .occupied
                .into_iter()
                .filter(|_| state.head.position > self.quiet_until);
            for (login, change) in nodes.filter_map(|node| feed::change(&before, state, node)) {
                if change.previous_number.is_none() {
                    network.note("a change was too large to send");
                }
                let agent = (0..NODES).map(Address::Node).find(|agent| agent.login() == login);
                network.request(self.address, agent, &Message::Placements(change));
            }
            if state.head.position >= snapshot.head.position + COMMITS_PER_SNAPSHOT {
                snapshot.clone_from(state);
            }
            self.due_at = network.now + QUIET;
        }
    }
}

impl Process for Projections {
    fn due_at(&self) -> Time {
        self.due_at
    }

    fn wake(&mut self, world: &mut World) {
        self.due_at = world.network.now + QUIET;
        if world.network.reaches_bus(self.address) {
            if self.state.is_none() {
                (self.state, self.quiet_until) =
                    (Some(world.snapshot.clone()), world.stream.head());
            }
            self.follow(world.stream.head(), world);
        }
    }

    fn receive(&mut self, envelope: Envelope, world: &mut World) {
        match envelope.message {
            Message::Delivery(position) => self.follow(position, world),
            Message::GetAssignments if world.network.reaches_bus(self.address) => {
                self.follow(world.stream.head(), world);
                let Some(state) = &self.state else { return };
                let sender = authenticate(
                    state,
                    &envelope.from.login(),
                    world.network.wall_clock(self.address),
                );
                let node = &state.nodes[&sender.unwrap().node().unwrap()];
                let answer = Answer {
                    generation: Some(allot_domain::heartbeats::generation(state, node)),
                    assignments: state
                        .pods_on(node)
                        .map(|(workload, pod)| feed::assignment(state, workload, pod))
                        .collect(),
                    ..Answer::default()
                };
                world.network.answer(&envelope, Message::Assignments(answer.into()));
            }
            _ => {}
        }
    }
}
