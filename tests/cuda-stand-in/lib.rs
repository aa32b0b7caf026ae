//! A `libcuda.so.1` whose launches take time. It shares the folder [`FOLDER`] with the stand-in for NVML, and adds:
//!
//! | File | Meaning |
//! |---|---|
//! | `gpuN/kernels` | Each that was launched: its pod's workload, and when it starts and ends, in nanoseconds of the wall clock |
//! | `gpuN/busy-until` | Kernels run in the order of their launches |
//! | `gpuN/swapped/PID` | Where `gpuN/processes/PID` is while the process is checkpointed |
//! | `states/PID` | Its state, if that is not running. Its calls then wait |
//! | `fail-STEP`, `hang-STEP`, `busy-STEP` | The next checkpoint call of that name, such as `Restore`, fails, hangs or times out |
//!
//! A kernel's argument, like a graph's handle, is the nanoseconds that it takes. Memory holds only the byte that it was last set to.

#![allow(
    unsafe_code,
    non_snake_case,
    clippy::missing_safety_doc,
    reason = "this is CUDA's C interface"
)]

mod gpus;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ffi::{CStr, c_char},
    sync::{Mutex, MutexGuard},
};

pub use gpus::FOLDER;
use gpus::{Gpu, now, sleep_until};

type Outcome<T = ()> = Result<T, u32>;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_CONTEXT: u32 = 201;
const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;
const CAPTURE_INVALIDATED: u32 = 901;

const RELAXED: u32 = 2;

struct Block {
    device: usize,
    bytes: u64,
    byte: u8,
    holders: u32,
    ends_with_context: bool,
}

struct Process {
    last_name: u64,
    blocks: BTreeMap<u64, Block>,
    mappings: BTreeMap<u64, u64>,
    /// How often each device's context is retained.
    contexts: BTreeMap<usize, u32>,
    busy_until: u64,
    /// When each is reached.
    events: BTreeMap<u64, u64>,
    /// The nanoseconds of what each stream has captured.
    captures: BTreeMap<usize, u64>,
    spoiled: BTreeSet<usize>,
}

thread_local! {
    /// A context is its device's number plus one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

fn own() -> MutexGuard<'static, Process> {
    static PROCESS: Mutex<Process> = Mutex::new(Process {
        last_name: 1,
        blocks: BTreeMap::new(),
        mappings: BTreeMap::new(),
        contexts: BTreeMap::new(),
        busy_until: 0,
        events: BTreeMap::new(),
        captures: BTreeMap::new(),
        spoiled: BTreeSet::new(),
    });
    PROCESS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn device() -> Outcome<usize> {
    CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

impl Process {
    fn name(&mut self) -> u64 {
        self.last_name += 1;
        self.last_name << 12
    }

    fn held(&self, device: usize) -> u64 {
        self.blocks.values().filter(|block| block.device == device).map(|block| block.bytes).sum()
    }

    fn allocate(&mut self, device: usize, bytes: u64, ends_with_context: bool) -> Outcome<u64> {
        Gpu::at(device)?.hold(self.held(device).saturating_add(bytes))?;
        let name = self.name();
        self.blocks.insert(name, Block { device, bytes, byte: 0, holders: 1, ends_with_context });
        Ok(name)
    }

    fn block(&mut self, name: u64) -> Outcome<&mut Block> {
        self.blocks.get_mut(&name).ok_or(INVALID_VALUE)
    }

    fn free(&mut self, name: u64) -> Outcome {
        let block = self.block(name)?;
        block.holders -= 1;
        let device = block.device;
        self.blocks.retain(|_, block| block.holders > 0);
        Gpu::at(device)?.hold(self.held(device))
    }

    fn end_context(&mut self, device: usize) -> Outcome {
        self.contexts.remove(&device);
        self.blocks.retain(|_, block| !(block.device == device && block.ends_with_context));
        Gpu::at(device)?.hold(self.held(device))
    }

    fn launch(&mut self, nanoseconds: u64, stream: usize) -> Outcome {
        match self.captures.get_mut(&stream) {
            Some(captured) => *captured += nanoseconds,
            None => self.busy_until = Gpu::at(device()?)?.run(nanoseconds),
        }
        Ok(())
    }

    fn spoil_captures(&mut self) {
        self.spoiled.extend(self.captures.keys());
    }
}

/// As with NVIDIA's, `cuGetProcAddress` takes a name without its suffix. What it gives is not the exported function.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        $(
            mod $name {
                #[allow(unused_imports)]
                use super::*;

                #[allow(unused_unsafe, clippy::redundant_closure_call)]
                pub unsafe extern "C" fn inner($($argument: $kind),*) -> u32 {
                    if !stringify!($name).starts_with("cuGet") {
                        gpus::wait_until_running();
                    }
                    (|| -> Outcome { let () = unsafe { $body }; Ok(()) })().err().unwrap_or(0)
                }
            }

            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
                unsafe { $name::inner($($argument),*) }
            }
        )*

        fn function(name: &str) -> Option<usize> {
            [$((stringify!($name), $name::inner as *const () as usize)),*].into_iter().find(|(own, _)| *own == name).map(|(_, address)| address)
        }
    };
}

unsafe fn look_up(name: *const c_char, version: i32, flags: u64) -> Outcome<usize> {
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let suffixes = match (&*name, version, flags) {
        ("cuGetProcAddress", ..12000, _) | ("cuMemAlloc", ..3020, _) => &[""][..],
        (_, _, 2) => &["_ptsz", "_v2", ""],
        _ => &["_v2", ""],
    };
    suffixes.iter().find_map(|suffix| function(&format!("{name}{suffix}"))).ok_or(NOT_FOUND)
}

exports! {
    fn cuGetProcAddress(name: *const c_char, to: *mut usize, version: i32, flags: u64) { *to = look_up(name, version, flags)? }
    fn cuGetProcAddress_v2(name: *const c_char, to: *mut usize, version: i32, flags: u64, _why_not: usize) { *to = look_up(name, version, flags).unwrap_or(0) }
    fn cuGetExportTable() { Err(NOT_SUPPORTED)? }
    fn cuDriverGetVersion(to: *mut i32) { *to = 13_090 }
    fn cuInit() { Gpu::at(0).map_err(|_| NO_DEVICE)?; }
    fn cuDeviceGetCount(to: *mut i32) { *to = Gpu::visible().len() as i32 }
    fn cuDeviceGetUuid(to: *mut [u8; 16], device: u32) { *to = Gpu::at(device as usize)?.uuid() }
    fn cuDeviceTotalMem_v2(to: *mut u64, device: u32) { *to = Gpu::at(device as usize)?.total() }

    fn cuDevicePrimaryCtxRetain(to: *mut usize, device: u32) { *own().contexts.entry(device as usize).or_default() += 1; *to = device as usize + 1 }
    fn cuDevicePrimaryCtxRelease_v2(device: u32) {
        let left = own().contexts.get_mut(&(device as usize)).map(|count| { *count -= 1; *count }).ok_or(INVALID_CONTEXT)?;
        if left == 0 { own().end_context(device as usize)? }
    }
    fn cuDevicePrimaryCtxReset_v2(device: u32) { own().end_context(device as usize)? }
    fn cuDevicePrimaryCtxGetState(device: u32, _flags: usize, to: *mut i32) { *to = own().contexts.contains_key(&(device as usize)).into() }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    fn cuCtxGetCurrent(to: *mut usize) { *to = CONTEXT.get() }
    fn cuCtxGetDevice(to: *mut u32) { *to = device()? as u32 }
    fn cuCtxSynchronize() { own().spoil_captures(); let until = own().busy_until; sleep_until(until) }

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let gpu = Gpu::at(device()?)?;
        [(free, gpu.free()), (total, gpu.total())].into_iter().filter(|(to, _)| !to.is_null()).for_each(|(to, bytes)| *to = bytes)
    }
    fn cuMemAlloc() { Err(NOT_SUPPORTED)? }
    fn cuMemAlloc_v2(to: *mut u64, bytes: u64) { *to = own().allocate(device()?, bytes, true)? }
    fn cuMemAllocManaged(to: *mut u64, bytes: u64) { *to = own().allocate(device()?, bytes, true)? }
    fn cuMemAllocPitch_v2(to: *mut u64, _pitch: usize, width: u64, height: u64) { *to = own().allocate(device()?, width * height, true)? }
    fn cuMemAllocAsync(to: *mut u64, bytes: u64) { *to = own().allocate(device()?, bytes, false)? }
    fn cuMemAllocFromPoolAsync(to: *mut u64, bytes: u64) { *to = own().allocate(device()?, bytes, false)? }
    fn cuArray3DCreate_v2(to: *mut u64, sides: *const [u64; 3]) { *to = own().allocate(device()?, (*sides).iter().product(), true)? }
    fn cuMemCreate(to: *mut u64, bytes: u64, properties: *const [u32; 4]) { *to = own().allocate((*properties)[3] as usize, bytes, false)? }
    fn cuMemMap(address: u64, _bytes: u64, _offset: u64, handle: u64) { own().block(handle)?.holders += 1; own().mappings.insert(address, handle); }
    fn cuMemUnmap(address: u64) { let handle = own().mappings.remove(&address).ok_or(INVALID_VALUE)?; own().free(handle)? }
    fn cuMemFree_v2(name: u64) { own().free(name)? }
    fn cuMemFreeAsync(name: u64) { own().free(name)? }
    fn cuMemRelease(name: u64) { own().free(name)? }
    fn cuArrayDestroy(name: u64) { own().free(name)? }
    fn cuMemsetD8_v2(name: u64, byte: u8) { own().block(name)?.byte = byte }
    fn cuMemcpyDtoH_v2(to: *mut u8, name: u64, bytes: usize) { to.write_bytes(own().block(name)?.byte, bytes) }

    fn cuModuleLoadData() {}
    fn cuModuleGetFunction() {}
    fn cuLaunchKernel(_kernel: usize, _x: u32, _y: u32, _z: u32, _bx: u32, _by: u32, _bz: u32, _shared: u32, stream: usize, arguments: *const *const u64) { own().launch(**arguments, stream)? }
    fn cuLaunchKernelEx_ptsz(how: *const [usize; 5], _kernel: usize, arguments: *const *const u64) { own().launch(**arguments, (*how)[4])? }
    fn cuGraphLaunch(graph: u64, stream: usize) { own().launch(graph, stream)? }
    fn cuStreamBeginCapture_v2(stream: usize) { own().captures.insert(stream, 0); }
    fn cuStreamIsCapturing(stream: usize, to: *mut u32) { *to = own().captures.contains_key(&stream).into() }
    fn cuStreamEndCapture(stream: usize, to: *mut u64) {
        let mut own = own();
        *to = own.captures.remove(&stream).filter(|_| !own.spoiled.remove(&stream)).ok_or(CAPTURE_INVALIDATED)?
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = CAPTURE_MODE.replace(*mode) }
    fn cuEventCreate(to: *mut u64) { *to = own().name() }
    fn cuEventDestroy_v2(event: u64) { own().events.remove(&event); }
    fn cuEventRecord(event: u64, stream: usize) {
        let own = &mut *own();
        own.spoiled.extend(own.captures.contains_key(&stream).then_some(stream));
        own.events.insert(event, own.busy_until);
    }
    fn cuEventQuery(event: u64) {
        if CAPTURE_MODE.get() != RELAXED { own().spoil_captures() }
        if own().events.get(&event).is_some_and(|reached| *reached > now()) { Err(NOT_READY)? }
    }

    fn cuCheckpointProcessGetState(pid: u32, to: *mut u32) { *to = gpus::state_of(pid)? }
    fn cuCheckpointProcessLock(pid: u32) { gpus::checkpoint_step("Lock", pid, [0, 1])? }
    fn cuCheckpointProcessCheckpoint(pid: u32) { gpus::checkpoint_step("Checkpoint", pid, [1, 2])? }
    fn cuCheckpointProcessRestore(pid: u32) { gpus::checkpoint_step("Restore", pid, [2, 1])? }
    fn cuCheckpointProcessUnlock(pid: u32) { gpus::checkpoint_step("Unlock", pid, [1, 0])? }
}
