//! Which allocations the process has, and refusing those that the pod has no room for.

use alloc::{collections::BTreeMap, vec::Vec};

use crate::{
    driver::{self, OUT_OF_MEMORY, SUCCESS, Status},
    ledger::Ledger,
    link, process,
    terms::{self, Gpu, Mode},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pointer,
    Array,
    /// Physical memory, which lasts while it has a handle or is mapped.
    Handle,
}

#[derive(Clone, Copy)]
struct Block {
    gpu: Gpu,
    bytes: u64,
    /// That it ends with, if any.
    context: usize,
    holders: u32,
}

#[derive(Default)]
pub struct Memory {
    ledger: Ledger,
    blocks: BTreeMap<(Kind, u64), Block>,
    /// The handle that is mapped at each address.
    mappings: BTreeMap<u64, u64>,
}

pub struct Wanted {
    pub kind: Kind,
    /// `None` for memory that is not counted.
    pub gpu: Option<Gpu>,
    pub bytes: u64,
    pub context: usize,
}

impl Wanted {
    pub fn in_context(kind: Kind, bytes: u64) -> Self {
        Self { kind, gpu: Gpu::current(), bytes, context: driver::current_context() }
    }

    /// What a graph allocates is the graph's, each time it runs.
    pub fn in_stream(bytes: u64, stream: usize) -> Self {
        Self {
            kind: Kind::Pointer,
            gpu: Gpu::current().filter(|_| driver::runs_work(stream)),
            bytes,
            context: 0,
        }
    }

    /// `real` writes its pointer or handle to `made`.
    pub unsafe fn allocate(self, made: *const u64, real: impl FnOnce() -> Status) -> Status {
        let Self { kind, gpu: Some(gpu), bytes, context } = self else { return real() };
        if !process::get().memory.lock().ledger.take(gpu, bytes) {
            return OUT_OF_MEMORY;
        }
        if !link::ask_for_room(gpu, bytes) {
            process::get().memory.lock().ledger.give_back(gpu, bytes);
            return OUT_OF_MEMORY;
        }
        let (status, mut memory) = (real(), process::get().memory.lock());
        let block = Block { gpu, bytes, context, holders: 1 };
        // One that was under the same name has been freed in some way that is not seen here.
        let gone = match unsafe { made.as_ref() }.filter(|_| status == SUCCESS) {
            Some(made) => memory.blocks.insert((kind, *made), block),
            None => Some(block),
        };
        memory.give_back(gone);
        status
    }
}

impl Memory {
    fn give_back(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for Block { gpu, bytes, .. } in blocks {
            self.ledger.give_back(gpu, bytes);
            link::tell_of_freeing(gpu, bytes);
        }
    }

    /// Returns the block if that was its last holder.
    fn let_go(&mut self, key: (Kind, u64)) -> Option<Block> {
        let block = self.blocks.get_mut(&key)?;
        block.holders -= 1;
        if block.holders == 0 { self.blocks.remove(&key) } else { None }
    }

    fn hold(&mut self, key: (Kind, u64), gone: Option<Block>) {
        self.blocks.extend(gone.map(|block| (key, block)));
        self.blocks.entry(key).and_modify(|block| block.holders += 1);
    }
}

/// The blocks are struck off first, since another thread may get their names as soon as the driver has freed them.
fn release(keys: Vec<(Kind, u64)>, real: impl FnOnce() -> Status) -> Status {
    let memory = &process::get().memory;
    let gone: Vec<_> = keys.iter().map(|key| memory.lock().let_go(*key)).collect();
    let (status, mut memory) = (real(), memory.lock());
    match status {
        SUCCESS => memory.give_back(gone.into_iter().flatten()),
        _ => keys.into_iter().zip(gone).rev().for_each(|(key, gone)| memory.hold(key, gone)),
    }
    status
}

pub fn free(kind: Kind, name: u64, real: impl FnOnce() -> Status) -> Status {
    release([(kind, name)].into(), real)
}

/// There is another handle to it, or it has been mapped.
pub fn hold(handle: u64, mapped_at: Option<u64>) {
    let mut memory = process::get().memory.lock();
    memory.hold((Kind::Handle, handle), None);
    memory.mappings.extend(mapped_at.map(|address| (address, handle)));
}

pub fn unmap(start: u64, bytes: u64, real: impl FnOnce() -> Status) -> Status {
    let memory = &process::get().memory;
    let mapped: Vec<_> = memory
        .lock()
        .mappings
        .extract_if(start..start.saturating_add(bytes), |_, _| true)
        .collect();
    let status = release(mapped.iter().map(|(_, handle)| (Kind::Handle, *handle)).collect(), real);
    if status != SUCCESS {
        memory.lock().mappings.extend(mapped);
    }
    status
}

pub fn forget_context(context: usize) {
    let mut memory = process::get().memory.lock();
    let gone: Vec<_> =
        memory.blocks.extract_if(.., |_, block| context != 0 && block.context == context).collect();
    memory.give_back(gone.into_iter().map(|(_, block)| block));
}

/// The free and the total bytes as the pod sees them, given what is really free.
pub fn seen(gpu: Gpu, really_free: u64) -> (u64, u64) {
    let left = process::get().memory.lock().ledger.left(gpu);
    (if terms::mode() == Some(Mode::Swap) { left } else { left.min(really_free) }, gpu.limit)
}
