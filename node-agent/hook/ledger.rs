//! How much GPU memory each of the pod's processes has, as kept by the kernel.
//!
//! The file is empty, and only ever locked. A process has a slot in it for each GPU, and holds a lock there that is as many
//! bytes long as its allocations. Locks end with their process, so one that is killed gives its share back. There is nothing
//! to repair, and no need for the agent or a writable file.

use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::ops::Range;

use crate::{
    process,
    sys::{Descriptor, address, call},
    terms::{self, Gpu},
    wire,
};

/// 16 TiB in a slot, and 4,096 slots for a GPU.
const SLOT: i64 = 1 << 44;
const GPU: i64 = 1 << 56;

const GET_LOCK: usize = 5;
const SET_LOCK: usize = 6;
const SHARED: i16 = 0;
const EXCLUSIVE: i16 = 1;
const UNLOCKED: i16 = 2;
const LOCK_FILE: usize = 2;
const UNLOCK_FILE: usize = 8;

#[repr(C)]
struct Lock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: i32,
}

/// By GPU: where this process's slot starts, and what it has.
#[derive(Default)]
pub struct Ledger(BTreeMap<u32, (i64, u64)>);

impl Ledger {
    fn own(&self, gpu: Gpu) -> u64 {
        self.0.get(&gpu.place).map_or(0, |(_, bytes)| *bytes)
    }

    pub fn left(&self, gpu: Gpu) -> u64 {
        self.left_beside(gpu, &others(gpu))
    }

    fn left_beside(&self, gpu: Gpu, others: &[Range<i64>]) -> u64 {
        let theirs = others.iter().map(|lock| lock.end.abs_diff(lock.start));
        theirs.chain([self.own(gpu)]).fold(gpu.limit.min(SLOT as u64 - 1), u64::saturating_sub)
    }

    /// Returns whether the pod had that much left.
    pub fn take(&mut self, gpu: Gpu, bytes: u64) -> bool {
        unsafe { file().call(call::FLOCK, [LOCK_FILE, 0, 0]) };
        let others = others(gpu);
        let unused = || {
            area(gpu)
                .step_by(SLOT as usize)
                .find(|start| others.iter().all(|lock| lock.start != *start))
        };
        let own = self.0.get(&gpu.place).copied().or_else(|| Some((unused()?, 0)));
        let taken = own.filter(|_| bytes <= self.left_beside(gpu, &others));
        if let Some((start, had)) = taken.filter(|_| bytes > 0) {
            lock(SET_LOCK, SHARED, start..start + (had + bytes) as i64);
            self.0.insert(gpu.place, (start, had + bytes));
        }
        unsafe { file().call(call::FLOCK, [UNLOCK_FILE, 0, 0]) };
        taken.is_some()
    }

    pub fn give_back(&mut self, gpu: Gpu, bytes: u64) {
        let Some((start, had)) = self.0.remove(&gpu.place) else { return };
        let kept = had.saturating_sub(bytes);
        lock(SET_LOCK, UNLOCKED, start + kept as i64..start + SLOT);
        self.0.extend((kept > 0).then_some((gpu.place, (start, kept))));
    }
}

fn file() -> &'static Descriptor {
    let file = &process::get().ledger;
    if file.number() < 0 {
        file.open(&terms::beside_library(wire::LEDGER), 0);
    }
    file
}

fn area(gpu: Gpu) -> Range<i64> {
    i64::from(gpu.place) * GPU..i64::from(gpu.place + 1) * GPU
}

/// For `GET_LOCK`, returns a lock of another process that is in the way.
fn lock(command: usize, kind: i16, range: Range<i64>) -> Option<Range<i64>> {
    let mut lock =
        Lock { kind, whence: 0, start: range.start, length: range.end - range.start, pid: 0 };
    let status = unsafe { file().call(call::FCNTL, [command, address(&raw mut lock), 0]) };
    (status == 0 && lock.kind != UNLOCKED && lock.length > 0)
        .then(|| lock.start..lock.start + lock.length)
}

/// The kernel names only one lock in a range, so the search goes on to either side of it.
fn others(gpu: Gpu) -> Vec<Range<i64>> {
    let (mut found, mut unsearched) = (Vec::new(), vec![area(gpu)]);
    while let Some(range) = unsearched.pop() {
        if let Some(theirs) = Some(range.clone())
            .filter(|own| !own.is_empty())
            .and_then(|own| lock(GET_LOCK, EXCLUSIVE, own))
        {
            unsearched
                .extend([range.start..theirs.start, theirs.start.saturating_add(SLOT)..range.end]);
            found.push(theirs);
        }
    }
    found
}
