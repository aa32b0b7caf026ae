//! What JetStream keeps: the log, and the lease.

use allot_domain::{State, Time, Touched};
use allot_event_log::{Stored, advance, hash};
use bytes::Bytes;

use super::{
    network::{Address, Envelope, Message, PROJECTIONS},
    simulation::World,
};

const LEASE_MS: Time = 1_500;

#[derive(Default)]
pub struct Stream {
    commits: Vec<Stored>,
    /// The control service that holds it, and until when.
    pub lease: Option<(Address, Time)>,
}

impl Stream {
    pub fn head(&self) -> u64 {
        self.commits.len() as u64
    }

    fn commit_at(&self, position: u64) -> Option<Bytes> {
        self.commits.get(position as usize - 1).map(|stored| stored.bytes.clone())
    }

    /// Applies the commit that follows the state's, and returns what it changed.
    pub fn read_next(&self, state: &mut State) -> Touched {
        let mut touched = Touched::default();
        let outcome = advance(state, &self.commits[state.head.position as usize], &mut touched);
        outcome.unwrap_or_else(|damage| panic!("a reader has stopped: {damage}"));
        touched
    }

    /// Returns whether the caller holds it now. A service that has just restarted inherits its own.
    pub fn claim_lease(&mut self, claimant: Address, now: Time) -> bool {
        let is_free = self.lease.is_none_or(|(holder, until)| until <= now || holder == claimant);
        if is_free {
            self.lease = Some((claimant, now + LEASE_MS));
        }
        is_free
    }
}

pub fn serve(request: &Envelope, world: &mut World) {
    let World { network, stream, oracle, .. } = world;
    let answer = match &request.message {
        Message::Publish { position, .. } if *position != stream.head() + 1 => {
            Message::WrongLastSequence
        }
        Message::Publish { commit, .. } => {
            let position = stream.head() + 1;
            stream.commits.push(Stored {
                position,
                bytes: commit.clone(),
                stated_hash: Some(hex::encode(hash(commit))),
            });
            oracle.follow(stream, commit, network);
            network.request(
                Address::Stream,
                (0..PROJECTIONS).map(Address::Projections),
                &Message::Delivery(position),
            );
            Message::Stored
        }
        Message::GetCommit(position) => Message::Commit(stream.commit_at(*position)),
        Message::GetHead => Message::Head(stream.head()),
        other => unreachable!("the stream got {other}"),
    };
    network.answer(request, answer);
}
