//! When the agent sends its heartbeats.
//!
//! Each reply gives the interval to the next heartbeat, which grows with the size of the cluster.
//! After a heartbeat that got no reply, the next one follows at the default interval. The control
//! service relies on these intervals when it decides that a node has fallen silent, so jitter may
//! make a heartbeat early, but never late.

use allot_bus_schemas::{HeartbeatReply, Refusal, limits::HEARTBEAT_MS};
use fastrand::Rng;

use super::Effect;

#[derive(Default)]
pub(super) struct Heartbeats {
    is_in_flight: bool,
    last_sent_at_ms: u64,
    /// This is `None` before the first heartbeat, which is due at once, and while one is in flight.
    next_at_ms: Option<u64>,
    /// Whether the latest heartbeat, not counting one still in flight, got no reply.
    missed_reply: bool,
    /// The refusal in the latest reply, which is kept so that a lasting one is logged only once.
    last_refusal: Option<Refusal>,
}

impl Heartbeats {
    pub fn poll(&mut self, now_ms: u64) -> Option<Effect> {
        if self.is_in_flight || self.next_at_ms.is_some_and(|next_ms| now_ms < next_ms) {
            return None;
        }
        self.is_in_flight = true;
        self.last_sent_at_ms = now_ms;
        self.next_at_ms = None;
        Some(Effect::Heartbeat { timeout_ms: HEARTBEAT_MS })
    }

    pub fn answered(&mut self, reply: HeartbeatReply, jitter: &mut Rng) {
        if let Some(refusal) = &reply.refusal
            && reply.refusal != self.last_refusal
        {
            tracing::error!("the cluster refuses this node: {refusal}");
        }
        self.last_refusal = reply.refusal;

        let mut interval_ms = reply.interval_ms.max(HEARTBEAT_MS);
        if self.missed_reply {
            // When an outage ends, every agent is answered within one default interval. One wait
            // of random length spreads them over the whole of a longer interval again.
            interval_ms = jitter.u64(HEARTBEAT_MS..=interval_ms);
        }
        self.missed_reply = false;
        self.schedule_next(interval_ms);
    }

    pub fn unanswered(&mut self) {
        self.missed_reply = true;
        self.schedule_next(HEARTBEAT_MS);
    }

    pub fn wake_at_ms(&self) -> Option<u64> {
        self.next_at_ms
    }

    fn schedule_next(&mut self, interval_ms: u64) {
        self.is_in_flight = false;
        self.next_at_ms = Some(self.last_sent_at_ms.saturating_add(interval_ms));
    }
}
