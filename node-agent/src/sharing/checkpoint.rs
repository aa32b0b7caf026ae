//! Moves the GPU memory of processes to host memory and back, with the driver's checkpoint
//! functions. The calls are made in a helper process, because they can hang.
//!
//! The driver takes a process from running through locked to checkpointed, and back the same way.
//! Each step here depends only on the state that the driver reports. A move can therefore be
//! repeated or undone after the agent has died in the middle of it.

use std::{fs::File, io, path::Path, process::Stdio, thread::sleep, time::Duration};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{
    Helper,
    gpus::cuda::{Cuda, NOT_READY, address_of, is_status},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    /// From the GPUs to host memory.
    Out,
    Back,
}

/// How long a lock waits for a process's work on the GPU before all locks are given up and retried.
const LOCK_TIMEOUT_MS: u32 = 5_000;

/// The driver can know that a process has ended a moment before the kernel shows it.
const EXIT_DELAY: Duration = Duration::from_millis(500);

// These are values of `CUprocessState`.
const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
const CHECKPOINTED: u32 = 2;

/// One of the driver's transitions between those states.
struct Step {
    from_state: u32,
    function: &'static str,
    timeout_ms: u32,
}

const LOCK: Step =
    Step { from_state: RUNNING, function: "cuCheckpointProcessLock", timeout_ms: LOCK_TIMEOUT_MS };
const CHECKPOINT: Step =
    Step { from_state: LOCKED, function: "cuCheckpointProcessCheckpoint", timeout_ms: 0 };
const RESTORE: Step =
    Step { from_state: CHECKPOINTED, function: "cuCheckpointProcessRestore", timeout_ms: 0 };
const UNLOCK: Step =
    Step { from_state: LOCKED, function: "cuCheckpointProcessUnlock", timeout_ms: 0 };

/// Moves the memory of one pod's processes. The helper locks the file `record`, so that it waits
/// for any helper that an earlier agent left working on the same pod.
pub async fn move_memory(
    record: &Path,
    direction: Direction,
    pids: &[i32],
    timeout: Duration,
) -> anyhow::Result<()> {
    let mut helper = Command::from(Helper::Swap { record: record.to_owned() }.command())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let request = serde_json::to_vec(&(direction, pids))?;
    helper.stdin.take().context("it has no input")?.write_all(&request).await?;
    let Ok(output) = tokio::time::timeout(timeout, helper.wait_with_output()).await else {
        bail!("the driver took more than {} s", timeout.as_secs());
    };
    let output = output?;
    match String::from_utf8_lossy(&output.stdout).trim() {
        "" if output.status.success() => Ok(()),
        "" => bail!("the driver's library crashed"),
        error => bail!("{error}"),
    }
}

/// The helper's main function. If it fails, it prints why on its standard output.
pub fn run(record: &Path) -> anyhow::Result<()> {
    let (direction, pids): (Direction, Vec<i32>) = serde_json::from_reader(io::stdin())?;
    let lock_file = File::open(record)?;
    lock_file.lock()?;
    move_processes(direction, &pids).inspect_err(|error| println!("{error:#}"))
}

/// All processes are locked before any is moved, and none is unlocked before all are back.
fn move_processes(direction: Direction, pids: &[i32]) -> anyhow::Result<()> {
    let cuda = Cuda::start()?;
    let final_state = match direction {
        Direction::Out => {
            // Locking a process times out if its GPU work is waiting for another process that is
            // already locked. All processes are then unlocked, and the locking starts again.
            while let Err(error) = step_all(&cuda, &LOCK, pids) {
                if !is_status(&error, NOT_READY) {
                    return Err(error);
                }
                step_all(&cuda, &UNLOCK, pids)?;
            }
            step_all(&cuda, &CHECKPOINT, pids)?;
            CHECKPOINTED
        }
        Direction::Back => {
            step_all(&cuda, &RESTORE, pids)?;
            step_all(&cuda, &UNLOCK, pids)?;
            RUNNING
        }
    };
    for_each_living(pids, |pid| {
        let state = state_of(&cuda, pid)?;
        ensure!(state == final_state, "the driver left a process in the state {state}");
        Ok(())
    })
}

/// Takes a step with each process that is in the state from which the step starts.
fn step_all(cuda: &Cuda, step: &Step, pids: &[i32]) -> anyhow::Result<()> {
    for_each_living(pids, |pid| {
        if state_of(cuda, pid)? == step.from_state {
            take_step(cuda, step, pid)?;
        }
        Ok(())
    })
}

/// Calls `attempt` for each process. A process may end at any time, and that is not a failure.
fn for_each_living(
    pids: &[i32],
    attempt: impl Fn(i32) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    for &pid in pids {
        if let Err(error) = attempt(pid) {
            sleep(EXIT_DELAY);
            if is_alive(pid) {
                return Err(error);
            }
        }
    }
    Ok(())
}

fn is_alive(pid: i32) -> bool {
    const ZOMBIE: char = 'Z';
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.state != ZOMBIE)
}

#[allow(unsafe_code, reason = "it calls the driver")]
fn state_of(cuda: &Cuda, pid: i32) -> anyhow::Result<u32> {
    let mut state = 0u32;
    // SAFETY: the function takes a process id, and writes an enum.
    unsafe { cuda.call("cuCheckpointProcessGetState", &[pid as usize, address_of(&mut state)]) }?;
    Ok(state)
}

#[allow(unsafe_code, reason = "it calls the driver")]
fn take_step(cuda: &Cuda, step: &Step, pid: i32) -> anyhow::Result<()> {
    let mut options = [u64::from(step.timeout_ms), 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: each of the four functions takes a process id, and 64 bytes of options that may be
    // zero. Only the lock has a timeout, which comes first.
    unsafe { cuda.call(step.function, &[pid as usize, address_of(&mut options)]) }
}
