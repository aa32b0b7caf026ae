//! A lone JetStream server: the log, its consumers, the lease, and a disk that can fill up.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus::full_disk::Sign;
use allot_domain::{State, Time, Touched};
use allot_event_log::{
    Stored, advance,
    append::{Failure, StreamAnswer, StreamRequest},
    hash,
    lease::LIFETIME,
};
use bytes::Bytes;

use super::{
    network::{Address, Envelope, Message, Network, millis},
    simulation::World,
};

#[derive(Default)]
pub struct Stream {
    commits: Vec<Stored>,
    /// The control service that holds the lease, and until when.
    pub lease: Option<(Address, Time)>,
    /// How the server shows that it is full, and until when it is.
    pub full: Option<(Sign, Time)>,
    /// The inboxes of the publishes that were refused for lack of space.
    refused: BTreeSet<u64>,
    /// Each projections service has at most one consumer, which is kept under its number.
    consumers: BTreeMap<usize, Consumer>,
}

struct Consumer {
    inbox: u64,
    start_position: u64,
    deliveries: u64,
}

impl Stream {
    pub fn head(&self) -> u64 {
        self.commits.len() as u64
    }

    pub fn commit_at(&self, position: u64) -> Option<&Stored> {
        self.commits.get(position as usize - 1)
    }

    /// Applies the commit that follows the state's, and returns what it changed.
    pub fn read_next(&self, state: &mut State) -> Touched {
        let mut touched = Touched::default();
        let outcome = advance(state, &self.commits[state.head.position as usize], &mut touched);
        outcome.unwrap_or_else(|damage| panic!("a reader has stopped: {damage}"));
        touched
    }

    /// Returns whether the caller holds the lease now. A service that has restarted inherits the
    /// lease that it held before.
    pub fn claim_lease(&mut self, claimant: Address, now: Time) -> bool {
        let is_free = self.lease.is_none_or(|(holder, until)| until <= now || holder == claimant);
        if is_free {
            self.lease = Some((claimant, now + millis(LIFETIME)));
        }
        is_free
    }

    fn open_consumer(&mut self, request: &Envelope, start_position: u64) {
        let Address::Projections(number) = request.from else {
            unreachable!("{:?} opened a consumer", request.from)
        };
        let is_newest = self.consumers.get(&number).is_none_or(|old| old.inbox < request.inbox);
        if is_newest {
            let consumer = Consumer { inbox: request.inbox, start_position, deliveries: 0 };
            self.consumers.insert(number, consumer);
        }
    }

    /// Sends each consumer the commits that it has not been sent.
    fn deliver(&mut self, network: &mut Network) {
        let head = self.head();
        for (number, consumer) in &mut self.consumers {
            for position in consumer.start_position + consumer.deliveries..=head {
                consumer.deliveries += 1;
                network.send(Envelope {
                    from: Address::Stream,
                    to: Address::Projections(*number),
                    inbox: consumer.inbox,
                    message: Message::Delivery { position, number: consumer.deliveries },
                });
            }
        }
    }
}

pub fn serve(envelope: &Envelope, world: &mut World) {
    match &envelope.message {
        Message::ToStream(request) => {
            if let Some(answer) = answer(request, envelope.inbox, world) {
                world.network.answer(envelope, Message::FromStream(answer));
            }
        }
        Message::OpenConsumer(position) => world.stream.open_consumer(envelope, *position),
        other => unreachable!("the stream got {other}"),
    }
    world.stream.deliver(&mut world.network);
}

fn answer(request: &StreamRequest, inbox: u64, world: &mut World) -> Option<StreamAnswer> {
    let stream = &world.stream;
    Some(match request {
        StreamRequest::Publish { position, commit } => publish(*position, commit, inbox, world)?,
        StreamRequest::ReadCommit { position } => {
            StreamAnswer::Commit(stream.commit_at(*position).map(|stored| stored.bytes.clone()))
        }
        StreamRequest::ReadInfo => StreamAnswer::Info { head: stream.head(), replicas: 1 },
        StreamRequest::ReadHead => StreamAnswer::Head(stream.head()),
    })
}

fn publish(position: u64, commit: &Bytes, inbox: u64, world: &mut World) -> Option<StreamAnswer> {
    let World { network, stream, oracle, .. } = world;
    // The simulated network repeats messages, but TCP does not. A writer takes a refusal to mean
    // that the commit is not stored, so a repeat of a refused publish must be dropped.
    if stream.refused.contains(&inbox) {
        return None;
    }
    if position != stream.head() + 1 {
        return Some(StreamAnswer::PositionTaken);
    }
    if let Some((sign, until)) = stream.full
        && network.now < until
    {
        stream.refused.insert(inbox);
        if sign == Sign::Silence {
            return None;
        }
        return Some(StreamAnswer::Failed(Failure { sign: Some(sign), problem: "full".into() }));
    }
    let stated_hash = Some(hex::encode(hash(commit)));
    stream.commits.push(Stored { position, bytes: commit.clone(), stated_hash });
    oracle.follow(stream, commit, network);
    Some(StreamAnswer::Stored)
}
