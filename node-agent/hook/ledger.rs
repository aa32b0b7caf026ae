//! Counts how much GPU memory each of the pod's processes has. The Linux kernel keeps the count, in
//! the form of file locks.
//!
//! The ledger file is empty, and is only ever locked. Its range of offsets is divided into an area
//! for each GPU, and each area into slots. A process takes one slot in the area, and holds a lock
//! there that is as many bytes long as its allocations. Locks end with their process, so a process
//! that is killed gives its share back. There is nothing to repair, and no need for the agent or
//! for a writable file.

use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::ops::Range;

use crate::{
    process,
    sys::{Descriptor, READ_ONLY, address, call},
    terms::{self, Gpu},
    wire,
};

/// A slot can count 16 TiB, and a GPU's area has 4,096 slots.
const SLOT_BYTES: i64 = 1 << 44;
const AREA_BYTES: i64 = 1 << 56;

// These are for `fcntl`.
const F_GETLK: usize = 5;
const F_SETLK: usize = 6;
const F_RDLCK: i16 = 0;
const F_WRLCK: i16 = 1;
const F_UNLCK: i16 = 2;

// These are for `flock`.
const LOCK_EX: usize = 2;
const LOCK_UN: usize = 8;

/// C's `struct flock`.
#[repr(C)]
struct RangeLock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: i32,
}

#[derive(Clone, Copy)]
struct Slot {
    start: i64,
    held_bytes: u64,
}

/// This process's slots, by the GPU's index.
#[derive(Default)]
pub struct Ledger(BTreeMap<u32, Slot>);

impl Ledger {
    /// Returns how much more the pod may allocate on a GPU.
    pub fn available_bytes(&self, gpu: Gpu) -> u64 {
        self.available_beside(gpu, &locks_of_others(gpu))
    }

    fn available_beside(&self, gpu: Gpu, others: &[Range<i64>]) -> u64 {
        let held_bytes = self.0.get(&gpu.index).map_or(0, |slot| slot.held_bytes);
        let mut available = gpu.limit_bytes.min(SLOT_BYTES as u64 - 1).saturating_sub(held_bytes);
        for lock in others {
            available = available.saturating_sub(lock.end.abs_diff(lock.start));
        }
        available
    }

    /// Counts an allocation if the pod has that much left, and returns whether it was counted.
    pub fn reserve(&mut self, gpu: Gpu, bytes: u64) -> bool {
        // Locking the whole file keeps two processes from taking the same bytes or the same slot.
        unsafe { file().call(call::FLOCK, [LOCK_EX, 0, 0]) };
        let is_reserved = self.reserve_while_locked(gpu, bytes);
        unsafe { file().call(call::FLOCK, [LOCK_UN, 0, 0]) };
        is_reserved
    }

    fn reserve_while_locked(&mut self, gpu: Gpu, bytes: u64) -> bool {
        let others = locks_of_others(gpu);
        let slot = self.0.get(&gpu.index).copied().or_else(|| unused_slot(gpu, &others));
        let Some(mut slot) = slot else { return false };
        if bytes > self.available_beside(gpu, &others) {
            return false;
        }
        // To the kernel, a lock of length zero reaches to the end of the file.
        if bytes > 0 {
            slot.held_bytes += bytes;
            set_lock(F_RDLCK, slot.start..slot.start + slot.held_bytes as i64);
            self.0.insert(gpu.index, slot);
        }
        true
    }

    pub fn release(&mut self, gpu: Gpu, bytes: u64) {
        let Some(mut slot) = self.0.remove(&gpu.index) else { return };
        slot.held_bytes = slot.held_bytes.saturating_sub(bytes);
        set_lock(F_UNLCK, slot.start + slot.held_bytes as i64..slot.start + SLOT_BYTES);
        // A slot without a lock is free for any process to take.
        if slot.held_bytes > 0 {
            self.0.insert(gpu.index, slot);
        }
    }
}

fn file() -> &'static Descriptor {
    let file = &process::get().ledger;
    if file.number() < 0 {
        file.open(&terms::beside_library(wire::LEDGER), READ_ONLY);
    }
    file
}

fn area(gpu: Gpu) -> Range<i64> {
    i64::from(gpu.index) * AREA_BYTES..i64::from(gpu.index + 1) * AREA_BYTES
}

fn unused_slot(gpu: Gpu, others: &[Range<i64>]) -> Option<Slot> {
    let mut starts = area(gpu).step_by(SLOT_BYTES as usize);
    let start = starts.find(|start| others.iter().all(|lock| lock.start != *start))?;
    Some(Slot { start, held_bytes: 0 })
}

impl RangeLock {
    fn new(kind: i16, range: &Range<i64>) -> Self {
        Self { kind, whence: 0, start: range.start, length: range.end - range.start, pid: 0 }
    }
}

fn set_lock(kind: i16, range: Range<i64>) {
    let mut lock = RangeLock::new(kind, &range);
    unsafe { file().call(call::FCNTL, [F_SETLK, address(&raw mut lock), 0]) };
}

/// Returns any one lock that another process holds within the range.
fn find_lock(range: &Range<i64>) -> Option<Range<i64>> {
    if range.is_empty() {
        return None;
    }
    let mut lock = RangeLock::new(F_WRLCK, range);
    let status = unsafe { file().call(call::FCNTL, [F_GETLK, address(&raw mut lock), 0]) };
    if status != 0 || lock.kind == F_UNLCK || lock.length <= 0 {
        return None;
    }
    Some(lock.start..lock.start + lock.length)
}

/// Returns the locks that other processes hold in a GPU's area. The kernel names only one lock in a
/// range, so the search goes on to either side of each.
fn locks_of_others(gpu: Gpu) -> Vec<Range<i64>> {
    let mut found = Vec::new();
    let mut unsearched = vec![area(gpu)];
    while let Some(range) = unsearched.pop() {
        if let Some(lock) = find_lock(&range) {
            unsearched.push(range.start..lock.start);
            unsearched.push(lock.start.saturating_add(SLOT_BYTES)..range.end);
            found.push(lock);
        }
    }
    found
}
