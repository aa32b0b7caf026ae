//! Tracks the process's allocations, and refuses those that would take the pod over its limit.
//!
//! An allocation is counted in the pod's shared [`Ledger`] before the driver makes it. Under swap,
//! the mode in which the agent moves GPU memory out to the host, the agent must also grant it
//! first. It stays counted until after the driver has freed it. The count therefore never falls
//! below what the process really has.

use alloc::{collections::BTreeMap, vec::Vec};

use crate::{
    driver::{self, OUT_OF_MEMORY, SUCCESS, Status},
    ledger::Ledger,
    link, process,
    terms::{self, Gpu, Mode},
};

/// What the driver returns for an allocation. Values of different kinds may be equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pointer,
    Array,
    /// A handle to physical memory, which stays allocated while any handle or mapping refers to it.
    Handle,
}

/// A block's kind, and the pointer or handle that the driver returned for it.
type BlockId = (Kind, u64);

/// An allocation that the driver has made.
#[derive(Clone, Copy)]
struct Block {
    gpu: Gpu,
    bytes: u64,
    /// The context whose end frees the block, or zero if there is none.
    context: usize,
    references: u32,
}

#[derive(Default)]
pub struct Memory {
    ledger: Ledger,
    blocks: BTreeMap<BlockId, Block>,
    /// The handle that is mapped at each address.
    mappings: BTreeMap<u64, u64>,
}

/// An allocation that the program is about to make.
pub struct Allocation {
    pub kind: Kind,
    /// `None` for memory that is not counted.
    pub gpu: Option<Gpu>,
    pub bytes: u64,
    /// The context whose end will free the memory, or zero if there is none.
    pub context: usize,
}

impl Allocation {
    pub fn in_context(kind: Kind, bytes: u64) -> Self {
        Self { kind, gpu: Gpu::current(), bytes, context: driver::current_context() }
    }

    /// An allocation that is captured into a graph is not counted, because the graph makes it anew
    /// each time that it runs.
    pub fn in_stream(bytes: u64, stream: usize) -> Self {
        let mut gpu = Gpu::current();
        if gpu.is_some() && !driver::runs_work(stream) {
            gpu = None;
        }
        Self { kind: Kind::Pointer, gpu, bytes, context: 0 }
    }

    /// Makes the allocation if the pod may have it. `real` writes its pointer or handle to
    /// `result`.
    pub unsafe fn make(self, result: *const u64, real: impl FnOnce() -> Status) -> Status {
        let Self { kind, gpu: Some(gpu), bytes, context } = self else { return real() };
        let memory = &process::get().memory;
        if !memory.lock().ledger.reserve(gpu, bytes) {
            return OUT_OF_MEMORY;
        }
        if !link::request_memory(gpu, bytes) {
            memory.lock().ledger.release(gpu, bytes);
            return OUT_OF_MEMORY;
        }
        let status = real();

        let mut memory = memory.lock();
        let block = Block { gpu, bytes, context, references: 1 };
        if status != SUCCESS || result.is_null() {
            memory.uncount(block);
        } else if let Some(stale) = memory.blocks.insert((kind, unsafe { *result }), block) {
            // The driver has reused the id, so the old block was freed by a call that is not
            // intercepted.
            memory.uncount(stale);
        }
        status
    }
}

impl Memory {
    fn uncount(&mut self, Block { gpu, bytes, .. }: Block) {
        self.ledger.release(gpu, bytes);
        link::report_freed(gpu, bytes);
    }

    fn add_reference(&mut self, id: BlockId) {
        if let Some(block) = self.blocks.get_mut(&id) {
            block.references += 1;
        }
    }

    /// Removes and returns the block if this was its last reference.
    fn remove_reference(&mut self, id: BlockId) -> Option<Block> {
        let block = self.blocks.get_mut(&id)?;
        block.references -= 1;
        if block.references == 0 { self.blocks.remove(&id) } else { None }
    }
}

/// Calls `real`, which gives up one reference to each of these blocks.
fn release(ids: &[BlockId], real: impl FnOnce() -> Status) -> Status {
    // The blocks are removed first, because another thread may be given their ids as soon as the
    // driver has freed them.
    let memory = &process::get().memory;
    let removed: Vec<_> = ids.iter().map(|id| memory.lock().remove_reference(*id)).collect();
    let status = real();

    let mut memory = memory.lock();
    if status == SUCCESS {
        for block in removed.into_iter().flatten() {
            memory.uncount(block);
        }
    } else {
        // The removals are undone in reverse, because one block may be listed more than once.
        for (id, block) in ids.iter().zip(removed).rev() {
            if let Some(block) = block {
                memory.blocks.insert(*id, block);
            }
            memory.add_reference(*id);
        }
    }
    status
}

pub fn free(kind: Kind, pointer_or_handle: u64, real: impl FnOnce() -> Status) -> Status {
    release(&[(kind, pointer_or_handle)], real)
}

/// Records a new reference to physical memory: a further handle, or a mapping at an address.
pub fn retain_handle(handle: u64, mapped_at: Option<u64>) {
    let mut memory = process::get().memory.lock();
    memory.add_reference((Kind::Handle, handle));
    if let Some(address) = mapped_at {
        memory.mappings.insert(address, handle);
    }
}

pub fn unmap(start: u64, bytes: u64, real: impl FnOnce() -> Status) -> Status {
    let memory = &process::get().memory;
    let range = start..start.saturating_add(bytes);
    let mappings: Vec<_> = memory.lock().mappings.extract_if(range, |_, _| true).collect();
    let ids: Vec<_> = mappings.iter().map(|(_, handle)| (Kind::Handle, *handle)).collect();
    let status = release(&ids, real);
    if status != SUCCESS {
        memory.lock().mappings.extend(mappings);
    }
    status
}

/// Stops counting the blocks of a context that has been destroyed.
pub fn forget_context(context: usize) {
    if context == 0 {
        return;
    }
    let mut memory = process::get().memory.lock();
    let freed: Vec<_> = memory.blocks.extract_if(.., |_, block| block.context == context).collect();
    for (_, block) in freed {
        memory.uncount(block);
    }
}

/// Returns the free memory to show to the program. Under swap, what is really free does not limit
/// it, because other pods will be moved out.
pub fn visible_free_bytes(gpu: Gpu, really_free_bytes: u64) -> u64 {
    let available = process::get().memory.lock().ledger.available_bytes(gpu);
    if terms::mode() == Some(Mode::Swap) { available } else { available.min(really_free_bytes) }
}
