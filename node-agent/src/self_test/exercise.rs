//! The program in the self-test's pods. It uses CUDA as a workload would, and writes what it saw beside its task.

#![allow(
    unsafe_code,
    reason = "every call is to the driver, with the arguments that `cuda.h` gives it"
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

use crate::gpus::cuda::{Cuda, NO_DEVICE, OUT_OF_MEMORY, at, is_status};

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Gives the UUIDs of the GPUs that it can reach.
    List,
    /// Gives the total memory that it is shown, and whether each of these allocations was granted.
    Allocate(Vec<u64>),
    /// Keeps the GPU busy until the second time, and gives the percentage since the first that its kernels ran.
    Compute(SystemTime, SystemTime),
    /// Fills memory, makes the first file, rests until the second is there, and checks the memory.
    Keep { bytes: u64, pattern: u8, filled: PathBuf, awaited: PathBuf },
}

/// One thread that waits for as many nanoseconds as its argument says.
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

const KERNEL_TIME: Duration = Duration::from_millis(2);
const KERNELS_AT_A_TIME: u32 = 10;

pub fn answer_file(task: &Path) -> PathBuf {
    task.with_extension("answer")
}

pub fn run(file: &Path) -> anyhow::Result<()> {
    let answer = unsafe { carry_out(serde_json::from_slice(&fs::read(file)?)?) }
        .map_err(|error| format!("{error:#}"));
    Ok(fs::write(answer_file(file), serde_json::to_vec(&answer)?)?)
}

unsafe fn carry_out(task: Task) -> anyhow::Result<Value> {
    let cuda = match Cuda::start() {
        Err(error) if matches!(task, Task::List) && is_status(&error, NO_DEVICE) => {
            return Ok(json!([]));
        }
        started => started?,
    };
    let begin =
        || unsafe { cuda.call("cuCtxSetCurrent", &[cuda.get("cuDevicePrimaryCtxRetain", &[0])?]) };
    let allocate = |bytes: u64| unsafe { cuda.get::<usize>("cuMemAlloc", &[bytes as usize]) };
    match task {
        Task::List => {
            let uuid = |device| unsafe { cuda.get("cuDeviceGetUuid", &[device as usize]) };
            let all = (0..unsafe { cuda.get::<i32>("cuDeviceGetCount", &[]) }?).map(uuid);
            all.map(|bytes| Ok(format!("GPU-{}", uuid::Uuid::from_bytes(bytes?)))).collect()
        }
        Task::Allocate(sizes) => {
            let mut total = 0u64;
            begin().and_then(|()| unsafe { cuda.get::<u64>("cuMemGetInfo", &[at(&mut total)]) })?;
            let is_granted = |bytes| {
                allocate(bytes).map(|_| true).or_else(|error| {
                    if is_status(&error, OUT_OF_MEMORY) { Ok(false) } else { Err(error) }
                })
            };
            Ok(json!([
                total,
                sizes.into_iter().map(is_granted).collect::<anyhow::Result<Vec<_>>>()?
            ]))
        }
        Task::Compute(from, until) => {
            begin().and_then(|()| unsafe { compute(&cuda, from, until) }).map(Value::from)
        }
        Task::Keep { bytes, pattern, filled, awaited } => {
            let (memory, mut copy) =
                (begin().and_then(|()| allocate(bytes))?, vec![!pattern; bytes as usize]);
            unsafe {
                cuda.call("cuMemsetD8", &[memory, pattern.into(), copy.len()])
                    .and(cuda.call("cuCtxSynchronize", &[]))
            }?;
            fs::write(filled, "")?;
            while !awaited.exists() {
                sleep(Duration::from_millis(20));
            }
            unsafe { cuda.call("cuMemcpyDtoH", &[at(&mut copy[..]), memory, copy.len()]) }?;
            ensure!(copy == vec![pattern; copy.len()], "its memory came back changed");
            Ok(Value::Null)
        }
    }
}

unsafe fn compute(cuda: &Cuda, from: SystemTime, until: SystemTime) -> anyhow::Result<f64> {
    let module: usize =
        unsafe { cuda.get("cuModuleLoadData", &[KERNEL.as_ptr().expose_provenance()]) }?;
    let kernel = unsafe {
        cuda.get("cuModuleGetFunction", &[module, c"wait".as_ptr().expose_provenance()])
    }?;
    let (mut nanoseconds, mut worked) = (KERNEL_TIME.as_nanos() as u64, Duration::ZERO);
    let mut arguments = [at(&mut nanoseconds)];
    while SystemTime::now() < until {
        for _ in 0..KERNELS_AT_A_TIME {
            unsafe {
                cuda.call("cuLaunchKernel", &[kernel, 1, 1, 1, 1, 1, 1, 0, 0, at(&mut arguments)])
            }?;
        }
        unsafe { cuda.call("cuCtxSynchronize", &[]) }?;
        if (from..until).contains(&SystemTime::now()) {
            worked += KERNEL_TIME * KERNELS_AT_A_TIME;
        }
    }
    Ok(100.0 * worked.div_duration_f64(until.duration_since(from)?))
}
