//! A stand-in for NVIDIA's CUDA driver, `libcuda.so.1`, with which tests share GPUs on a machine
//! that has none.
//!
//! It computes nothing, but its GPUs have limited memory and its kernels take time. A kernel's one
//! argument is its duration in nanoseconds, and so is a graph's handle. An allocation stores only
//! the byte that it was last filled with.
//!
//! The GPUs are those of the NVML stand-in, whose files are in [`FOLDER`]. This library adds:
//!
//! | File | Meaning |
//! |---|---|
//! | `gpuN/kernels` | A line for each kernel: its workload, start and end, in Unix nanoseconds |
//! | `gpuN/busy-until` | When the last kernel will end. Kernels run in the order of their launch |
//! | `gpuN/swapped/PID` | Where `gpuN/processes/PID` is moved while the process is checkpointed |
//! | `states/PID` | The checkpoint state of a process that is not running. Its calls then block |
//! | `fail-STEP` | The next checkpoint call of that name, such as `Restore`, fails |
//! | `hang-STEP` | That call hangs |
//! | `busy-STEP` | That call reports that it has timed out |

#![allow(
    unsafe_code,
    non_snake_case,
    clippy::missing_safety_doc,
    reason = "this is CUDA's C interface"
)]

mod gpus;
mod process;
mod status;

use std::ffi::{CStr, c_char};

pub use gpus::FOLDER;
use gpus::{CheckpointStep, Gpu, now_ns, sleep_until};
use process::{CAPTURE_MODE, CONTEXT, Owner, current_device, process};
use status::{NO_DEVICE, NOT_FOUND, NOT_READY, NOT_SUPPORTED, Outcome, SUCCESS};

/// CUDA's `CU_STREAM_CAPTURE_MODE_RELAXED`, in which a thread may query events during a capture.
const CAPTURE_MODE_RELAXED: u32 = 2;

/// CUDA's `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`, which selects the `_ptsz` functions.
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// Exports each function with the C ABI, and defines `find_function` to look them up by name.
///
/// A body is unsafe code in which `?` returns a status code. A function may leave out trailing
/// parameters that it does not use, since the C ABI lets a caller pass more.
///
/// As in NVIDIA's driver, `cuGetProcAddress` returns an inner function and not the exported symbol.
/// A library that only replaced the symbols would therefore miss those calls.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {
        $(
            mod $name {
                #[allow(unused_imports)]
                use super::*;

                #[allow(unused_unsafe, clippy::redundant_closure_call)]
                pub unsafe extern "C" fn inner($($argument: $kind),*) -> u32 {
                    // A process that is locked or checkpointed can still look up functions.
                    if !stringify!($name).starts_with("cuGet") {
                        gpus::wait_until_running();
                    }
                    let outcome = (|| -> Outcome {
                        let () = unsafe { $body };
                        Ok(())
                    })();
                    outcome.err().unwrap_or(SUCCESS)
                }
            }

            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
                unsafe { $name::inner($($argument),*) }
            }
        )*

        /// Returns the address of the inner function that has exactly this name.
        fn find_function(name: &str) -> Option<usize> {
            match name {
                $(stringify!($name) => Some($name::inner as *const () as usize),)*
                _ => None,
            }
        }
    };
}

/// Implements `cuGetProcAddress`. As in NVIDIA's driver, the name has no suffix. The caller's CUDA
/// version and the flags decide which variant of the function it gets.
unsafe fn look_up(name: *const c_char, version: i32, flags: u64) -> Outcome<usize> {
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let suffixes: &[&str] = match (&*name, version, flags) {
        // The `_v2` variants of these two appeared in CUDA 12.0 and 3.2.
        ("cuGetProcAddress", ..12000, _) | ("cuMemAlloc", ..3020, _) => &[""],
        (_, _, PER_THREAD_DEFAULT_STREAM) => &["_ptsz", "_v2", ""],
        _ => &["_v2", ""],
    };
    suffixes.iter().find_map(|suffix| find_function(&format!("{name}{suffix}"))).ok_or(NOT_FOUND)
}

/// Allocates memory on the current device, and returns its handle.
fn allocate(bytes: u64, owner: Owner) -> Outcome<u64> {
    process().allocate(current_device()?, bytes, owner)
}

exports! {
    // The driver and its devices.

    fn cuGetProcAddress(name: *const c_char, out: *mut usize, version: i32, flags: u64) {
        *out = look_up(name, version, flags)?;
    }
    fn cuGetProcAddress_v2(
        name: *const c_char,
        out: *mut usize,
        version: i32,
        flags: u64,
        _symbol_status: usize,
    ) {
        // This variant succeeds with a null pointer when there is no such function.
        *out = look_up(name, version, flags).unwrap_or(0);
    }
    fn cuGetExportTable() {
        Err(NOT_SUPPORTED)?
    }
    fn cuDriverGetVersion(out: *mut i32) {
        *out = 13_090;
    }
    fn cuInit() {
        Gpu::at(0).map_err(|_| NO_DEVICE)?;
    }
    fn cuDeviceGetCount(out: *mut i32) {
        *out = Gpu::visible().len() as i32;
    }
    fn cuDeviceGetUuid(out: *mut [u8; 16], device: u32) {
        *out = Gpu::at(device as usize)?.uuid();
    }
    fn cuDeviceTotalMem_v2(out: *mut u64, device: u32) {
        *out = Gpu::at(device as usize)?.total_bytes();
    }

    // Contexts.

    fn cuDevicePrimaryCtxRetain(out: *mut usize, device: u32) {
        *process().retained_contexts.entry(device as usize).or_default() += 1;
        *out = device as usize + 1;
    }
    fn cuDevicePrimaryCtxRelease_v2(device: u32) {
        process().release_context(device as usize)?;
    }
    fn cuDevicePrimaryCtxReset_v2(device: u32) {
        process().end_context(device as usize)?;
    }
    fn cuDevicePrimaryCtxGetState(device: u32, _flags: usize, is_active: *mut i32) {
        *is_active = process().retained_contexts.contains_key(&(device as usize)).into();
    }
    fn cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
    }
    fn cuCtxGetCurrent(out: *mut usize) {
        *out = CONTEXT.get();
    }
    fn cuCtxGetDevice(out: *mut u32) {
        *out = current_device()? as u32;
    }
    fn cuCtxSynchronize() {
        process().invalidate_captures();
        // The time is copied first, so that the lock is not held during the sleep.
        let busy_until_ns = process().busy_until_ns;
        sleep_until(busy_until_ns);
    }

    // Memory.

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        let gpu = Gpu::at(current_device()?)?;
        if !free.is_null() {
            *free = gpu.free_bytes();
        }
        if !total.is_null() {
            *total = gpu.total_bytes();
        }
    }
    fn cuMemAlloc() {
        Err(NOT_SUPPORTED)?
    }
    fn cuMemAlloc_v2(out: *mut u64, bytes: u64) {
        *out = allocate(bytes, Owner::Context)?;
    }
    fn cuMemAllocManaged(out: *mut u64, bytes: u64) {
        *out = allocate(bytes, Owner::Context)?;
    }
    fn cuMemAllocPitch_v2(out: *mut u64, _pitch: usize, width: u64, height: u64) {
        *out = allocate(width * height, Owner::Context)?;
    }
    fn cuMemAllocAsync(out: *mut u64, bytes: u64) {
        *out = allocate(bytes, Owner::Process)?;
    }
    fn cuMemAllocFromPoolAsync(out: *mut u64, bytes: u64) {
        *out = allocate(bytes, Owner::Process)?;
    }
    fn cuArray3DCreate_v2(out: *mut u64, dimensions: *const [u64; 3]) {
        *out = allocate((*dimensions).iter().product(), Owner::Context)?;
    }
    fn cuMemCreate(out: *mut u64, bytes: u64, properties: *const [u32; 4]) {
        // This is the field `location.id` of `CUmemAllocationProp`.
        let device = (*properties)[3] as usize;
        *out = process().allocate(device, bytes, Owner::Process)?;
    }
    fn cuMemMap(address: u64, _bytes: u64, _offset: u64, handle: u64) {
        process().map(address, handle)?;
    }
    fn cuMemUnmap(address: u64) {
        process().unmap(address)?;
    }
    fn cuMemFree_v2(handle: u64) {
        process().release(handle)?;
    }
    fn cuMemFreeAsync(handle: u64) {
        process().release(handle)?;
    }
    fn cuMemRelease(handle: u64) {
        process().release(handle)?;
    }
    fn cuArrayDestroy(handle: u64) {
        process().release(handle)?;
    }
    fn cuMemsetD8_v2(handle: u64, byte: u8) {
        process().allocation(handle)?.fill_byte = byte;
    }
    fn cuMemcpyDtoH_v2(out: *mut u8, handle: u64, bytes: usize) {
        out.write_bytes(process().allocation(handle)?.fill_byte, bytes);
    }

    // Kernels, graphs and events.

    fn cuModuleLoadData() {}
    fn cuModuleGetFunction() {}
    fn cuLaunchKernel(
        _kernel: usize,
        _grid_x: u32,
        _grid_y: u32,
        _grid_z: u32,
        _block_x: u32,
        _block_y: u32,
        _block_z: u32,
        _shared_bytes: u32,
        stream: usize,
        arguments: *const *const u64,
    ) {
        process().launch(**arguments, stream)?;
    }
    fn cuLaunchKernelEx_ptsz(
        config: *const [usize; 5],
        _kernel: usize,
        arguments: *const *const u64,
    ) {
        // This is the field `hStream` of `CUlaunchConfig`.
        let stream = (*config)[4];
        process().launch(**arguments, stream)?;
    }
    fn cuGraphLaunch(graph: u64, stream: usize) {
        process().launch(graph, stream)?;
    }
    fn cuStreamBeginCapture_v2(stream: usize) {
        process().captures.insert(stream, 0);
    }
    fn cuStreamIsCapturing(stream: usize, out: *mut u32) {
        *out = process().captures.contains_key(&stream).into();
    }
    fn cuStreamEndCapture(stream: usize, out: *mut u64) {
        *out = process().end_capture(stream)?;
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        *mode = CAPTURE_MODE.replace(*mode);
    }
    fn cuEventCreate(out: *mut u64) {
        *out = process().new_handle();
    }
    fn cuEventDestroy_v2(event: u64) {
        process().events.remove(&event);
    }
    fn cuEventRecord(event: u64, stream: usize) {
        process().record_event(event, stream);
    }
    fn cuEventQuery(event: u64) {
        if CAPTURE_MODE.get() != CAPTURE_MODE_RELAXED {
            process().invalidate_captures();
        }
        if process().events.get(&event).is_some_and(|reached_at_ns| *reached_at_ns > now_ns()) {
            return Err(NOT_READY);
        }
    }

    // Checkpoints, with which one process swaps another's GPU memory out and back in.

    fn cuCheckpointProcessGetState(pid: u32, out: *mut u32) {
        *out = gpus::state_of(pid)?;
    }
    fn cuCheckpointProcessLock(pid: u32) {
        CheckpointStep::Lock.run(pid)?;
    }
    fn cuCheckpointProcessCheckpoint(pid: u32) {
        CheckpointStep::Checkpoint.run(pid)?;
    }
    fn cuCheckpointProcessRestore(pid: u32) {
        CheckpointStep::Restore.run(pid)?;
    }
    fn cuCheckpointProcessUnlock(pid: u32) {
        CheckpointStep::Unlock.run(pid)?;
    }
}
