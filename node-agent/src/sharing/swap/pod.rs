//! What the swapper knows about one pod, and the rules that concern only one or two pods. The
//! swapper lets pods share a GPU by moving their GPU memory to the host's memory and back.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::Slice;
use crate::sharing::{ConnectionId, checkpoint::Direction};

/// A pod counts as idle after this long without a call to the driver.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// A time slice lasts at least this long.
const MIN_TIME_SLICE: Duration = Duration::from_secs(5);

/// A time slice also lasts this many times as long as the pod's last move took, so that the GPU
/// does more than move memory.
const TIME_SLICE_PER_MOVE: u32 = 8;

/// Where a pod's GPU memory is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Location {
    #[default]
    Gpu,
    Moving(Direction),
    Host,
    /// The pod is being killed. Until it is gone, any of its memory may be on the GPUs.
    Dying,
}

/// An allocation that a process is waiting to make.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub connection: ConnectionId,
    /// The index of the GPU among the pod's slices, which are its shares of GPUs.
    pub slice: usize,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Pod {
    pub slices: Vec<Slice>,
    pub priority: u32,
    /// How much of the host's memory all pods together may be swapped into.
    pub host_budget_bytes: u64,
    /// Whether the pod is never moved, because it lacks the library that reports its GPU memory.
    pub is_pinned: bool,
    pub location: Location,
    /// The bytes that the pod has allocated, by connection and by the index of the slice.
    pub held: BTreeMap<(ConnectionId, usize), u64>,
    pub pending: VecDeque<Allocation>,
    /// Whether the pod has called the driver while it is swapped out, or just before.
    pub wants_back: bool,
    pub waiting_since: Option<Duration>,
    /// Whether others have been moved out for this pod. If so, it is served before all of them.
    pub is_promised: bool,
    /// Since when there has been space for the pod to come back, while it is swapped out.
    pub fits_since: Option<Duration>,
    pub active_at: Duration,
    pub move_began_at: Duration,
    pub last_move_took: Duration,
    pub time_slice_ends_at: Duration,
}

impl Pod {
    /// Returns what the pod has allocated on a GPU, wherever that memory is now.
    pub fn held_on(&self, uuid: &str) -> u64 {
        let on_gpu = self.held.iter().filter(|((_, slice), _)| self.slices[*slice].uuid == uuid);
        on_gpu.map(|(_, bytes)| bytes).sum()
    }

    /// Returns what the pod would hold on a GPU if its next allocation were granted.
    pub fn wanted_on(&self, uuid: &str) -> u64 {
        match self.pending.front() {
            Some(next) if self.slices[next.slice].uuid == uuid => self.held_on(uuid) + next.bytes,
            _ => self.held_on(uuid),
        }
    }

    /// Returns what the pod holds beyond its requests.
    pub fn borrowed_bytes(&self) -> u64 {
        let excess = |slice: &Slice| self.held_on(&slice.uuid).saturating_sub(slice.request_bytes);
        self.slices.iter().map(excess).sum()
    }

    /// Whether the pod would be beyond a request if its next allocation were granted.
    pub fn would_borrow(&self) -> bool {
        self.slices.iter().any(|slice| self.wanted_on(&slice.uuid) > slice.request_bytes)
    }

    pub fn uses_any(&self, gpus: &BTreeSet<String>) -> bool {
        self.slices.iter().any(|slice| gpus.contains(&slice.uuid))
    }

    pub fn is_idle(&self, now: Duration) -> bool {
        now >= self.active_at + IDLE_AFTER
    }

    /// Whether the pod waits to allocate or to come back. One that is moving or dying does not.
    pub fn is_waiting(&self) -> bool {
        match self.location {
            Location::Gpu => !self.pending.is_empty(),
            Location::Host => !self.pending.is_empty() || self.wants_back,
            Location::Moving(_) | Location::Dying => false,
        }
    }

    /// Returns the earliest time at which this pod may be moved out for `other`, or `None` if it
    /// cannot be moved while it stays busy. Priority matters only for borrowed memory, which is
    /// what a pod holds beyond its requests.
    pub fn yields_to(&self, other: &Self, now: Duration) -> Option<Duration> {
        if self.is_pinned || self.location == Location::Dying {
            return None;
        }
        if self.location != Location::Gpu {
            // The pod cannot be moved out now, but it does not block `other` for good.
            return Some(Duration::MAX);
        }
        let has_borrowed = self.borrowed_bytes() > 0;
        if self.is_idle(now) || (has_borrowed && self.priority < other.priority) {
            return Some(Duration::ZERO);
        }
        let owes_other = has_borrowed && !other.would_borrow();
        if self.priority <= other.priority || owes_other {
            return Some(self.time_slice_ends_at);
        }
        None
    }

    pub fn begin_time_slice(&mut self, now: Duration) {
        self.active_at = now;
        self.time_slice_ends_at =
            now + MIN_TIME_SLICE.max(self.last_move_took * TIME_SLICE_PER_MOVE);
    }

    pub fn begin_move(&mut self, direction: Direction, now: Duration) {
        self.location = Location::Moving(direction);
        self.move_began_at = now;
    }
}
