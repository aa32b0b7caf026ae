//! The program in the self-test's pods. It reads a task from a file, uses CUDA as a workload would,
//! and writes what it saw to a second file beside the first.

#![allow(
    unsafe_code,
    reason = "every call is to the driver, with the arguments that `cuda.h` specifies"
)]

use std::{
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, SystemTime},
};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gpus::cuda::{Cuda, NO_DEVICE, OUT_OF_MEMORY, address_of, is_status};

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Answer with the UUIDs of the GPUs that CUDA can reach.
    List,
    /// Make allocations of these sizes. Answer with the total memory that CUDA shows, and with
    /// whether each allocation was granted.
    Allocate(Vec<u64>),
    /// Keep the GPU busy until `until`. Answer with the percentage of the time since `from` in
    /// which the kernels ran.
    Compute { from: SystemTime, until: SystemTime },
    /// Fill memory with a pattern and create the file `filled`. Stay idle until the file `awaited`
    /// exists, and then check the memory.
    Keep { bytes: u64, pattern: u8, filled: PathBuf, awaited: PathBuf },
}

/// A kernel that waits for as many nanoseconds as its argument says.
const KERNEL: &std::ffi::CStr = c".version 6.3
.target sm_60
.address_size 64
.visible .entry wait(.param .u64 nanoseconds) {
    .reg .u64 %end, %now;
    .reg .pred %is_early;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %is_early, %now, %end;
    @%is_early bra again;
    ret;
}";

/// One batch of kernels takes 20 ms, which is well within one of the self-test's time slices.
const KERNEL_TIME: Duration = Duration::from_millis(2);
const KERNELS_PER_BATCH: u32 = 10;

pub const FILE_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn answer_file(task_file: &Path) -> PathBuf {
    task_file.with_extension("answer")
}

/// The helper's main function. A failure of the task is part of the answer, and not an error.
pub fn run(task_file: &Path) -> anyhow::Result<()> {
    let task = serde_json::from_slice(&fs::read(task_file)?)?;
    let answer = carry_out(task).map_err(|error| format!("{error:#}"));
    Ok(fs::write(answer_file(task_file), serde_json::to_vec(&answer)?)?)
}

fn carry_out(task: Task) -> anyhow::Result<Value> {
    match task {
        Task::List => Ok(json!(list_gpus()?)),
        Task::Allocate(sizes) => {
            let cuda = start_on_first_gpu()?;
            let mut total_bytes = 0u64;
            unsafe { cuda.get::<u64>("cuMemGetInfo", &[address_of(&mut total_bytes)]) }?;
            let mut granted = Vec::new();
            for bytes in sizes {
                match allocate(&cuda, bytes) {
                    Ok(_) => granted.push(true),
                    Err(error) if is_status(&error, OUT_OF_MEMORY) => granted.push(false),
                    Err(error) => return Err(error),
                }
            }
            Ok(json!([total_bytes, granted]))
        }
        Task::Compute { from, until } => Ok(json!(compute(from, until)?)),
        Task::Keep { bytes, pattern, filled, awaited } => {
            keep_memory(bytes, pattern, &filled, &awaited)?;
            Ok(Value::Null)
        }
    }
}

fn start_on_first_gpu() -> anyhow::Result<Cuda> {
    let cuda = Cuda::start()?;
    let context: usize = unsafe { cuda.get("cuDevicePrimaryCtxRetain", &[0]) }?;
    unsafe { cuda.call("cuCtxSetCurrent", &[context]) }?;
    Ok(cuda)
}

/// Returns the address of the new memory on the GPU.
fn allocate(cuda: &Cuda, bytes: u64) -> anyhow::Result<usize> {
    unsafe { cuda.get("cuMemAlloc", &[bytes as usize]) }
}

fn list_gpus() -> anyhow::Result<Vec<String>> {
    let cuda = match Cuda::start() {
        Ok(cuda) => cuda,
        Err(error) if is_status(&error, NO_DEVICE) => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let count: i32 = unsafe { cuda.get("cuDeviceGetCount", &[]) }?;
    let mut uuids = Vec::new();
    for device in 0..count {
        let bytes = unsafe { cuda.get("cuDeviceGetUuid", &[device as usize]) }?;
        uuids.push(format!("GPU-{}", uuid::Uuid::from_bytes(bytes)));
    }
    Ok(uuids)
}

fn keep_memory(bytes: u64, pattern: u8, filled: &Path, awaited: &Path) -> anyhow::Result<()> {
    let cuda = start_on_first_gpu()?;
    let memory = allocate(&cuda, bytes)?;
    let length = bytes as usize;
    let mut copy = vec![!pattern; length];
    unsafe { cuda.call("cuMemsetD8", &[memory, pattern.into(), length]) }?;
    unsafe { cuda.call("cuCtxSynchronize", &[]) }?;
    fs::write(filled, "")?;
    while !awaited.exists() {
        sleep(FILE_POLL_INTERVAL);
    }
    unsafe { cuda.call("cuMemcpyDtoH", &[address_of(&mut copy[..]), memory, length]) }?;
    ensure!(copy == vec![pattern; length], "its memory came back changed");
    Ok(())
}

fn compute(from: SystemTime, until: SystemTime) -> anyhow::Result<f64> {
    let cuda = start_on_first_gpu()?;
    let source = KERNEL.as_ptr().expose_provenance();
    let module: usize = unsafe { cuda.get("cuModuleLoadData", &[source]) }?;
    let name = c"wait".as_ptr().expose_provenance();
    let kernel: usize = unsafe { cuda.get("cuModuleGetFunction", &[module, name]) }?;

    let mut nanoseconds = KERNEL_TIME.as_nanos() as u64;
    let mut kernel_arguments = [address_of(&mut nanoseconds)];
    // The launch has one block of one thread, no shared memory, and the default stream.
    let launch = [kernel, 1, 1, 1, 1, 1, 1, 0, 0, address_of(&mut kernel_arguments)];
    let mut worked = Duration::ZERO;
    while SystemTime::now() < until {
        for _ in 0..KERNELS_PER_BATCH {
            unsafe { cuda.call("cuLaunchKernel", &launch) }?;
        }
        unsafe { cuda.call("cuCtxSynchronize", &[]) }?;
        if (from..until).contains(&SystemTime::now()) {
            worked += KERNEL_TIME * KERNELS_PER_BATCH;
        }
    }
    Ok(100.0 * worked.div_duration_f64(until.duration_since(from)?))
}
