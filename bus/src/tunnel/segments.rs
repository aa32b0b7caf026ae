//! One side of a reliable byte stream over messages that may be lost, as a state machine.
//!
//! The bus loses messages while either side reconnects, but never reorders them. So the protocol is
//! go-back-N. Each segment carries the offset of its data, and acknowledges the bytes that this
//! side's application has consumed. A receiver discards data that lies beyond a gap. A sender whose
//! data stays unacknowledged sends all of it again. Because only consumed bytes are acknowledged, a
//! slow application slows the sender down, and the bus never holds more than one window.
//!
//! Time is counted in ticks, whose length the caller chooses.

use std::collections::VecDeque;

use allot_bus_schemas::{
    Segment,
    limits::{KIB, MIB},
};

pub const SEGMENT_BYTES: usize = 64 * KIB;

/// A side accepts no more data to send while this much is unacknowledged.
const WINDOW_BYTES: usize = 2 * MIB;

/// The wait before a resend starts here, and doubles with each resend up to the maximum.
const RESEND_AFTER_TICKS: u32 = 3;
const MAX_RESEND_AFTER_TICKS: u32 = 24;

/// An idle side sends an empty segment at this interval, to show that it is alive.
const KEEP_ALIVE_TICKS: u32 = 10;
const GIVE_UP_AFTER_TICKS: u32 = 150;

#[derive(Default)]
pub struct Side {
    /// The unacknowledged bytes. They start at `acknowledged_offset`.
    outgoing: VecDeque<u8>,
    acknowledged_offset: u64,
    sent_offset: u64,
    /// The bytes that have arrived and are not yet consumed. They start at `consumed_offset`.
    incoming: VecDeque<u8>,
    consumed_offset: u64,
    /// The last `consumed_offset` that was sent to the peer.
    reported_offset: u64,
    must_acknowledge: bool,
    ticks_unacknowledged: u32,
    resends: u32,
    ticks_since_sent: u32,
    ticks_since_heard: u32,
}

impl Side {
    pub fn can_send(&self) -> bool {
        self.outgoing.len() < WINDOW_BYTES
    }

    pub fn is_all_acknowledged(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Queues at most one segment of data. Call it only while [`Self::can_send`] is true.
    pub fn send(&mut self, bytes: &[u8]) {
        self.outgoing.extend(bytes);
    }

    /// Returns some of the bytes that wait to be consumed.
    pub fn arrived(&self) -> &[u8] {
        self.incoming.as_slices().0
    }

    pub fn consume(&mut self, count: usize) {
        self.incoming.drain(..count);
        self.consumed_offset += count as u64;
        // Acknowledging each quarter of the window keeps the sender from ever having to stop.
        if self.consumed_offset - self.reported_offset >= WINDOW_BYTES as u64 / 4 {
            self.must_acknowledge = true;
        }
    }

    /// Processes a segment from the peer.
    pub fn hear(&mut self, segment: &Segment) {
        self.ticks_since_heard = 0;
        self.handle_acknowledgement(segment.received);

        let expected_offset = self.consumed_offset + self.incoming.len() as u64;
        let Some(known_bytes) = expected_offset.checked_sub(segment.offset) else {
            // The segment lies beyond a gap. The peer will go back and send it again.
            return;
        };
        if let Some(new_data) = segment.data.get(known_bytes as usize..)
            && self.incoming.len() + new_data.len() <= WINDOW_BYTES + SEGMENT_BYTES
        {
            self.incoming.extend(new_data);
        }
        // Repeated data suggests that our acknowledgement was lost.
        if known_bytes > 0 && !segment.data.is_empty() {
            self.must_acknowledge = true;
        }
    }

    fn handle_acknowledgement(&mut self, offset: u64) {
        let count = offset.saturating_sub(self.acknowledged_offset).min(self.outgoing.len() as u64);
        if count == 0 {
            return;
        }
        self.outgoing.drain(..count as usize);
        self.acknowledged_offset += count;
        self.sent_offset = self.sent_offset.max(self.acknowledged_offset);
        self.ticks_unacknowledged = 0;
        self.resends = 0;
    }

    /// Advances time. Returns false once the peer has been silent for too long.
    pub fn tick(&mut self) -> bool {
        self.ticks_since_sent += 1;
        self.ticks_since_heard += 1;
        if self.consumed_offset > self.reported_offset || self.ticks_since_sent >= KEEP_ALIVE_TICKS
        {
            self.must_acknowledge = true;
        }
        if self.is_all_acknowledged() {
            self.ticks_unacknowledged = 0;
        } else {
            self.ticks_unacknowledged += 1;
        }
        // The wait grows, so that a slow link is not filled with copies.
        let resend_after = (RESEND_AFTER_TICKS << self.resends.min(8)).min(MAX_RESEND_AFTER_TICKS);
        if self.ticks_unacknowledged >= resend_after {
            self.sent_offset = self.acknowledged_offset;
            self.ticks_unacknowledged = 0;
            self.resends += 1;
        }
        self.ticks_since_heard < GIVE_UP_AFTER_TICKS
    }

    /// Returns the next segment to publish, if there is data to send or to acknowledge.
    pub fn next_segment(&mut self) -> Option<Segment> {
        let start = (self.sent_offset - self.acknowledged_offset) as usize;
        let (front, back) = self.outgoing.as_slices();
        let unsent =
            if start < front.len() { &front[start..] } else { &back[start - front.len()..] };
        let data = unsent[..unsent.len().min(SEGMENT_BYTES)].to_vec();
        if data.is_empty() && !self.must_acknowledge {
            return None;
        }
        let offset = self.sent_offset;
        self.sent_offset += data.len() as u64;
        self.reported_offset = self.consumed_offset;
        self.must_acknowledge = false;
        self.ticks_since_sent = 0;
        Some(Segment { offset, data, received: self.consumed_offset, ..Segment::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_once_and_in_order_whatever_is_lost_and_the_window_holds() {
        let whole: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(20_000);
        for seed in 1..=20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut chance = |in_ten: u8| random.u8(0..10) < in_ten;
            let mut sender = Side::default();
            let mut receiver = Side::default();
            let mut received = Vec::<u8>::new();
            let mut unsent = whole.chunks(SEGMENT_BYTES - seed as usize);
            while received.len() < whole.len() || !sender.is_all_acknowledged() {
                while sender.can_send()
                    && let Some(bytes) = unsent.next()
                {
                    sender.send(bytes);
                }
                while let Some(segment) = sender.next_segment() {
                    let max_offset = received.len() + WINDOW_BYTES + SEGMENT_BYTES;
                    assert!(segment.offset <= max_offset as u64);
                    if chance(9) {
                        receiver.hear(&segment);
                    }
                }
                if chance(7) {
                    received.extend(receiver.arrived());
                    receiver.consume(receiver.arrived().len());
                }
                if let Some(segment) = receiver.next_segment()
                    && chance(7)
                {
                    sender.hear(&segment);
                }
                assert!(sender.tick() && receiver.tick());
            }
            assert!(received == whole, "seed {seed}");
        }
    }

    #[test]
    fn a_side_that_hears_nothing_gives_up() {
        let mut side = Side::default();
        assert_eq!((0..1_000).take_while(|_| side.tick()).count() as u32, GIVE_UP_AFTER_TICKS - 1);
    }
}
