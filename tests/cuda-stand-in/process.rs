//! The state that is private to one process: its contexts, allocations, events and stream captures.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard},
};

use crate::{
    gpus::Gpu,
    status::{INVALID_CONTEXT, INVALID_VALUE, Outcome, STREAM_CAPTURE_INVALIDATED},
};

thread_local! {
    /// The thread's current context. A context is its device's number plus one, and zero is none.
    pub static CONTEXT: Cell<usize> = const { Cell::new(0) };

    /// The thread's `CUstreamCaptureMode`.
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// Returns the device of the thread's current context.
pub fn current_device() -> Outcome<usize> {
    CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

/// Says whether an allocation is freed when its device's context ends.
#[derive(PartialEq)]
pub enum Owner {
    Context,
    Process,
}

pub struct Allocation {
    device: usize,
    bytes: u64,
    /// The value that the memory was last set to. No other contents are stored.
    pub fill_byte: u8,
    /// Counts the allocation's handle and each of its mappings. It is freed when none is left.
    references: u32,
    owner: Owner,
}

pub struct Process {
    handle_counter: u64,
    /// The allocations, by handle. A handle also serves as the allocation's device address.
    allocations: BTreeMap<u64, Allocation>,
    /// The handle of the allocation that is mapped at each address.
    mappings: BTreeMap<u64, u64>,
    /// How many times each device's primary context has been retained and not yet released.
    pub retained_contexts: BTreeMap<usize, u32>,
    /// When the last kernel that this process has launched will end.
    pub busy_until_ns: u64,
    /// When each recorded event will be reached.
    pub events: BTreeMap<u64, u64>,
    /// For each stream that is capturing a graph, the nanoseconds of the kernels captured so far.
    pub captures: BTreeMap<usize, u64>,
    /// The streams whose capture a forbidden call has invalidated.
    invalidated_captures: BTreeSet<usize>,
}

/// Locks this process's state.
pub fn process() -> MutexGuard<'static, Process> {
    static PROCESS: Mutex<Process> = Mutex::new(Process {
        handle_counter: 1,
        allocations: BTreeMap::new(),
        mappings: BTreeMap::new(),
        retained_contexts: BTreeMap::new(),
        busy_until_ns: 0,
        events: BTreeMap::new(),
        captures: BTreeMap::new(),
        invalidated_captures: BTreeSet::new(),
    });
    PROCESS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Process {
    /// Returns an unused handle, which is page-aligned like an address.
    pub fn new_handle(&mut self) -> u64 {
        self.handle_counter += 1;
        self.handle_counter << 12
    }

    fn allocated_bytes(&self, device: usize) -> u64 {
        let on_device = self.allocations.values().filter(|allocation| allocation.device == device);
        on_device.map(|allocation| allocation.bytes).sum()
    }

    /// Allocates memory, and returns its handle.
    pub fn allocate(&mut self, device: usize, bytes: u64, owner: Owner) -> Outcome<u64> {
        Gpu::at(device)?.set_allocated(self.allocated_bytes(device).saturating_add(bytes))?;
        let handle = self.new_handle();
        let allocation = Allocation { device, bytes, fill_byte: 0, references: 1, owner };
        self.allocations.insert(handle, allocation);
        Ok(handle)
    }

    pub fn allocation(&mut self, handle: u64) -> Outcome<&mut Allocation> {
        self.allocations.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    /// Drops one reference to an allocation, and frees it if that was the last.
    pub fn release(&mut self, handle: u64) -> Outcome {
        let allocation = self.allocation(handle)?;
        allocation.references -= 1;
        let device = allocation.device;
        self.allocations.retain(|_, allocation| allocation.references > 0);
        Gpu::at(device)?.set_allocated(self.allocated_bytes(device))
    }

    pub fn map(&mut self, address: u64, handle: u64) -> Outcome {
        self.allocation(handle)?.references += 1;
        self.mappings.insert(address, handle);
        Ok(())
    }

    pub fn unmap(&mut self, address: u64) -> Outcome {
        let handle = self.mappings.remove(&address).ok_or(INVALID_VALUE)?;
        self.release(handle)
    }

    /// Releases a device's primary context once, and ends it if nothing else retains it.
    pub fn release_context(&mut self, device: usize) -> Outcome {
        let count = self.retained_contexts.get_mut(&device).ok_or(INVALID_CONTEXT)?;
        *count -= 1;
        if *count == 0 {
            self.end_context(device)?;
        }
        Ok(())
    }

    /// Ends a device's primary context, and frees the allocations that it owns.
    pub fn end_context(&mut self, device: usize) -> Outcome {
        self.retained_contexts.remove(&device);
        self.allocations.retain(|_, allocation| {
            allocation.device != device || allocation.owner == Owner::Process
        });
        Gpu::at(device)?.set_allocated(self.allocated_bytes(device))
    }

    /// Runs a kernel on the current device, or adds it to the graph that the stream is capturing.
    pub fn launch(&mut self, duration_ns: u64, stream: usize) -> Outcome {
        match self.captures.get_mut(&stream) {
            Some(captured_ns) => *captured_ns += duration_ns,
            None => self.busy_until_ns = Gpu::at(current_device()?)?.launch(duration_ns),
        }
        Ok(())
    }

    /// Ends a stream's capture, and returns the graph.
    pub fn end_capture(&mut self, stream: usize) -> Outcome<u64> {
        let graph = self.captures.remove(&stream).ok_or(STREAM_CAPTURE_INVALIDATED)?;
        if self.invalidated_captures.remove(&stream) {
            return Err(STREAM_CAPTURE_INVALIDATED);
        }
        Ok(graph)
    }

    /// Invalidates every capture in progress. The tests thereby notice when the hook, Allot's
    /// library that intercepts a pod's CUDA calls, makes a call that would break a program's
    /// capture.
    pub fn invalidate_captures(&mut self) {
        self.invalidated_captures.extend(self.captures.keys());
    }

    /// Records an event that is reached when the kernels launched so far have ended. Recording one
    /// on a stream that is capturing invalidates its capture.
    pub fn record_event(&mut self, event: u64, stream: usize) {
        if self.captures.contains_key(&stream) {
            self.invalidated_captures.insert(stream);
        }
        self.events.insert(event, self.busy_until_ns);
    }
}
