//! Decides when a request is sent again, and when its sender gives up.
//!
//! A request is sent again after a transient refusal, which includes a timeout. That is safe,
//! because a query changes nothing, and the control service recognises a repeated command by its
//! id. This module does no I/O, so the client and the fault simulator both use it.

use std::time::Duration;

use allot_bus_schemas::{ErrorCode, Refusal};

/// A command is sent again after this long, in case the control service that got it has stopped.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(2);
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(4);

/// A request is retried for this long, which is enough for another control service to take over.
pub const TIME_LIMIT: Duration = Duration::from_secs(8);

/// On a replicated bus, the servers must also have time to elect another leader.
pub const REPLICATED_TIME_LIMIT: Duration = Duration::from_secs(15);

const FIRST_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_millis(250);

/// The attempts to send one request.
pub struct Attempts {
    time_limit: Duration,
    next_delay: Duration,
    /// The last refusal that left the request's outcome unknown.
    unknown_outcome: Option<Refusal>,
}

impl Attempts {
    pub fn new(time_limit: Duration) -> Self {
        Self { time_limit, next_delay: FIRST_DELAY, unknown_outcome: None }
    }

    /// Returns the maximum pause before the next attempt. If the sender should give up, it returns
    /// the refusal to report instead. `elapsed` is the time since the first attempt began.
    pub fn after_refusal(
        &mut self,
        refusal: Refusal,
        elapsed: Duration,
    ) -> Result<Duration, Refusal> {
        if !refusal.is_transient() {
            return Err(refusal);
        }
        if refusal.code() == ErrorCode::Unavailable {
            self.unknown_outcome = Some(refusal.clone());
        }
        let delay = self.next_delay;
        if elapsed + delay >= self.time_limit {
            // `busy` says that nothing happened, which is no longer certain once an attempt has
            // gone unanswered.
            return Err(self.unknown_outcome.take().unwrap_or(refusal));
        }
        self.next_delay = (delay * 2).min(MAX_DELAY);
        Ok(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unanswered_attempt_is_reported_even_if_a_later_one_was_told_busy() {
        let mut attempts = Attempts::new(TIME_LIMIT);
        let unanswered = Refusal::unavailable("no answer");
        assert_eq!(attempts.after_refusal(unanswered.clone(), COMMAND_TIMEOUT), Ok(FIRST_DELAY));
        assert_eq!(attempts.after_refusal(Refusal::busy("busy"), TIME_LIMIT), Err(unanswered));
    }
}
