//! One request on the simulated network. The product's [`Attempts`] decides when it is sent again.

use std::time::Duration;

use allot_bus::attempts::{Attempts, COMMAND_TIMEOUT, QUERY_TIMEOUT, TIME_LIMIT};
use allot_bus_schemas::{Action, Command, Refusal, Reply};
use allot_domain::Time;
use uuid::Builder;

use super::network::{Address, CONTROLS, Envelope, Message, Network, PROJECTIONS, millis};

/// Makes a command whose id is dated by the sender's clock, as a real client's is.
pub fn new_command(sender: Address, actions: Vec<Action>, network: &mut Network) -> Command {
    let mut counter = [0; 10];
    counter[2..].copy_from_slice(&network.new_number().to_be_bytes());
    let id = Builder::from_unix_timestamp_millis(network.wall_clock(sender) as u64, &counter)
        .into_uuid();
    Command { id: id.to_string(), actions, ..Command::default() }
}

/// Sends a message to every control service that thinks it leads, and returns the reply's inbox.
pub fn tell_control(from: Address, message: &Message, network: &mut Network) -> u64 {
    network.request(from, (0..CONTROLS).map(Address::Control), message)
}

pub struct Call {
    from: Address,
    request: Message,
    attempts: Attempts,
    began_at: Time,
    stage: Stage,
    /// The inbox of the latest attempt.
    pub inbox: u64,
    /// When the present stage ends.
    pub due_at: Time,
}

#[derive(PartialEq)]
enum Stage {
    /// An attempt has been sent, and neither its answer nor its timeout has come.
    Waiting,
    /// An attempt has failed, and the next one is not due yet.
    Pausing,
    GivenUp,
}

impl Call {
    pub fn new(from: Address, request: Message, network: &mut Network) -> Self {
        let mut call = Self {
            from,
            request,
            attempts: Attempts::new(TIME_LIMIT),
            began_at: network.now,
            stage: Stage::Waiting,
            inbox: 0,
            due_at: 0,
        };
        call.send(network);
        call
    }

    fn send(&mut self, network: &mut Network) {
        self.stage = Stage::Waiting;
        if matches!(self.request, Message::Command(_)) {
            self.inbox = tell_control(self.from, &self.request, network);
            self.due_at = network.now + millis(COMMAND_TIMEOUT);
        } else {
            let service = Address::Projections(network.number_below(PROJECTIONS));
            self.inbox = network.request(self.from, [service], &self.request);
            self.due_at = network.now + millis(QUERY_TIMEOUT);
        }
    }

    fn attempt_failed(&mut self, refusal: Refusal, now: Time) {
        let elapsed = Duration::from_millis((now - self.began_at) as u64);
        match self.attempts.after_refusal(refusal, elapsed) {
            Ok(delay) => {
                self.stage = Stage::Pausing;
                self.due_at = now + millis(delay);
            }
            Err(_) => {
                self.stage = Stage::GivenUp;
                self.due_at = now;
            }
        }
    }

    /// Does what is due. Returns false once it has given up, which leaves the outcome unknown.
    pub fn keep_trying(&mut self, network: &mut Network) -> bool {
        while network.now >= self.due_at {
            match self.stage {
                Stage::Waiting => {
                    self.attempt_failed(Refusal::unavailable("it timed out"), network.now);
                }
                Stage::Pausing => self.send(network),
                Stage::GivenUp => {
                    network.note("a caller gave up");
                    return false;
                }
            }
        }
        true
    }

    /// Sends the same request again with a new time limit, as a user does who reruns a command.
    pub fn restart(&mut self, network: &mut Network) {
        *self = Self::new(self.from, self.request.clone(), network);
    }

    /// Takes an answer, and returns whether it is final. Only the first answer to the latest
    /// attempt counts, and a transient refusal leads to another attempt.
    pub fn accept_answer(&mut self, answer: &Envelope, now: Time) -> bool {
        if answer.inbox != self.inbox || self.stage != Stage::Waiting {
            return false;
        }
        match &answer.message {
            Message::Reply(Reply { refusal: Some(refusal), .. }) if refusal.is_transient() => {
                self.attempt_failed(refusal.clone(), now);
                false
            }
            _ => true,
        }
    }
}
