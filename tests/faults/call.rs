//! One request with its retries, as in `client/src/client.rs`.

use allot_bus_schemas::{Action, Command, Refusal};
use allot_domain::Time;
use uuid::Builder;

use super::network::{Address, CONTROLS, Envelope, Message, Network, PROJECTIONS, SECOND};

const TIMEOUT: Time = 8 * SECOND;
const COMMAND_ATTEMPT: Time = 2 * SECOND;
const QUERY_ATTEMPT: Time = 4 * SECOND;
const RETRY_DELAY: Time = 250;

/// Its id has the date of the sender's own clock.
pub fn new_command(sender: Address, actions: Vec<Action>, network: &mut Network) -> Command {
    let mut counter = [0; 10];
    counter[2..].copy_from_slice(&network.new_number().to_be_bytes());
    let id = Builder::from_unix_timestamp_millis(network.wall_clock(sender) as u64, &counter)
        .into_uuid();
    Command { id: id.to_string(), actions, ..Command::default() }
}

/// Each control service that thinks it leads hears it.
pub fn tell_control(from: Address, message: &Message, network: &mut Network) -> u64 {
    network.request(from, (0..CONTROLS).map(Address::Control), message)
}

pub struct Call {
    from: Address,
    request: Message,
    pub inbox: u64,
    pub due_at: Time,
    gives_up_at: Time,
}

impl Call {
    pub fn new(from: Address, request: Message, network: &mut Network) -> Self {
        let mut call =
            Self { from, request, inbox: 0, due_at: 0, gives_up_at: network.now + TIMEOUT };
        call.send(network);
        call
    }

    fn send(&mut self, network: &mut Network) {
        (self.inbox, self.due_at) = if matches!(self.request, Message::Command(_)) {
            (tell_control(self.from, &self.request, network), network.now + COMMAND_ATTEMPT)
        } else {
            let one = Address::Projections(network.number_below(PROJECTIONS));
            (network.request(self.from, [one], &self.request), network.now + QUERY_ATTEMPT)
        };
    }

    /// Tries again if that is due. Returns false once it has given up, which leaves the outcome
    /// unknown.
    pub fn keep_trying(&mut self, network: &mut Network) -> bool {
        if network.now >= self.due_at {
            if network.now >= self.gives_up_at {
                network.note("a caller gave up");
                return false;
            }
            self.send(network);
        }
        true
    }

    /// Starts its patience afresh, with the same request.
    pub fn persist(&mut self, network: &mut Network) {
        self.gives_up_at = network.now + TIMEOUT;
        self.send(network);
    }

    /// Only the first answer to the latest try is heard, and a transient refusal leads to another
    /// try.
    pub fn is_settled_by(&mut self, answer: &Envelope, now: Time) -> bool {
        if answer.inbox != self.inbox {
            return false;
        }
        let may_pass = matches!(&answer.message, Message::Reply(reply) if reply.refusal.as_ref().is_some_and(Refusal::is_transient));
        if may_pass {
            (self.inbox, self.due_at) = (0, now + RETRY_DELAY);
        }
        !may_pass
    }
}
