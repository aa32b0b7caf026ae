//! One side of a reliable stream over messages that may be lost, as they are while either side reconnects to the bus.
//!
//! The bus keeps order, so after a loss the sender simply goes back. Nothing here does I/O.

use std::collections::VecDeque;

use allot_bus_schemas::{
    Segment,
    limits::{KIB, MIB},
};

pub const SEGMENT_BYTES: usize = 64 * KIB;

/// The most that is sent and not yet taken in. So the bus never holds more of a tunnel than this.
const WINDOW_BYTES: usize = 2 * MIB;

/// In ticks of the caller's.
const RESEND_AFTER: u32 = 3;
const MAX_RESEND_AFTER: u32 = 24;
const SAY_SOMETHING_EVERY: u32 = 10;
const GIVE_UP_AFTER: u32 = 150;

#[derive(Default)]
pub struct Side {
    /// What the other has yet to take in. It starts at `confirmed`, and has been sent as far as `sent`.
    outgoing: VecDeque<u8>,
    confirmed: u64,
    sent: u64,
    /// What has come and is not yet taken in. It starts at `taken`.
    incoming: VecDeque<u8>,
    taken: u64,
    /// The last `taken` that the other was told, and whether it seems not to have heard.
    told: u64,
    must_tell: bool,
    ticks_unconfirmed: u32,
    resends: u32,
    ticks_quiet: u32,
    ticks_unheard: u32,
}

impl Side {
    pub fn has_room(&self) -> bool {
        self.outgoing.len() < WINDOW_BYTES
    }

    pub fn is_confirmed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// At most a segment at a time, and only while it has room.
    pub fn send(&mut self, bytes: &[u8]) {
        self.outgoing.extend(bytes);
    }

    pub fn arrived(&self) -> &[u8] {
        self.incoming.as_slices().0
    }

    pub fn take(&mut self, count: usize) {
        self.incoming.drain(..count);
        self.taken += count as u64;
        self.must_tell |= self.taken - self.told >= WINDOW_BYTES as u64 / 4;
    }

    pub fn hear(&mut self, segment: &Segment) {
        self.ticks_unheard = 0;
        let newly = segment.received.saturating_sub(self.confirmed).min(self.outgoing.len() as u64);
        if newly > 0 {
            self.outgoing.drain(..newly as usize);
            (self.confirmed, self.ticks_unconfirmed, self.resends) = (self.confirmed + newly, 0, 0);
            self.sent = self.sent.max(self.confirmed);
        }
        let next = self.taken + self.incoming.len() as u64;
        let fresh =
            next.checked_sub(segment.offset).and_then(|known| segment.data.get(known as usize..));
        let fresh =
            fresh.filter(|fresh| self.incoming.len() + fresh.len() <= WINDOW_BYTES + SEGMENT_BYTES);
        self.incoming.extend(fresh.unwrap_or_default());
        self.must_tell |= segment.offset < next && !segment.data.is_empty();
    }

    /// Returns whether the other side has been heard from lately.
    pub fn tick(&mut self) -> bool {
        (self.ticks_quiet, self.ticks_unheard) = (self.ticks_quiet + 1, self.ticks_unheard + 1);
        self.must_tell |= self.taken > self.told || self.ticks_quiet >= SAY_SOMETHING_EVERY;
        self.ticks_unconfirmed = if self.is_confirmed() { 0 } else { self.ticks_unconfirmed + 1 };
        // A slow link is not to be filled with copies.
        if self.ticks_unconfirmed >= (RESEND_AFTER << self.resends.min(8)).min(MAX_RESEND_AFTER) {
            (self.sent, self.ticks_unconfirmed, self.resends) =
                (self.confirmed, 0, self.resends + 1);
        }
        self.ticks_unheard < GIVE_UP_AFTER
    }

    pub fn next_segment(&mut self) -> Option<Segment> {
        let (start, (front, back)) =
            ((self.sent - self.confirmed) as usize, self.outgoing.as_slices());
        let rest = front
            .get(start..)
            .filter(|rest| !rest.is_empty())
            .unwrap_or_else(|| &back[start - front.len()..]);
        let data = rest[..rest.len().min(SEGMENT_BYTES)].to_vec();
        if data.is_empty() && !self.must_tell {
            return None;
        }
        let offset = self.sent;
        (self.sent, self.told, self.must_tell, self.ticks_quiet) =
            (offset + data.len() as u64, self.taken, false, 0);
        Some(Segment { offset, data, received: self.taken, ..Segment::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_once_and_in_order_whatever_is_lost_and_the_window_holds() {
        for seed in 1..=20_u64 {
            let mut random = seed;
            let mut chance = |in_ten: u64| {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (random >> 33) % 10 < in_ten
            };
            let whole: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(20_000);
            let (mut sender, mut receiver, mut got) =
                (Side::default(), Side::default(), Vec::<u8>::new());
            let mut unsent = whole.chunks(SEGMENT_BYTES - seed as usize);
            while got.len() < whole.len() || !sender.is_confirmed() {
                while let Some(bytes) = sender.has_room().then(|| unsent.next()).flatten() {
                    sender.send(bytes);
                }
                while let Some(segment) = sender.next_segment() {
                    assert!(segment.offset <= (got.len() + WINDOW_BYTES + SEGMENT_BYTES) as u64);
                    chance(9).then(|| receiver.hear(&segment));
                }
                if chance(7) {
                    got.extend(receiver.arrived());
                    receiver.take(receiver.arrived().len());
                }
                receiver
                    .next_segment()
                    .filter(|_| chance(7))
                    .iter()
                    .for_each(|segment| sender.hear(segment));
                assert!(sender.tick() && receiver.tick());
            }
            assert!(got == whole, "seed {seed}");
        }
    }

    #[test]
    fn a_side_that_hears_nothing_gives_up() {
        let mut side = Side::default();
        assert_eq!((0..1_000).take_while(|_| side.tick()).count() as u32, GIVE_UP_AFTER - 1);
    }
}
