//! Moving processes' GPU memory to host memory and back, in a helper.
//!
//! Each step goes by the state that the driver has a process in. So a move can be repeated or undone after the agent has
//! died in the middle of it.

use std::{fs::File, io, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::{
    Helper,
    gpus::cuda::{Cuda, NOT_READY, at, is_status},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Out,
    Back,
}

const LOCK_TIMEOUT_MS: u32 = 5_000;

const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
const CHECKPOINTED: u32 = 2;

/// Helpers take turns by locking `record`.
pub async fn move_memory(
    record: &Path,
    direction: Direction,
    pids: &[i32],
    patience: Duration,
) -> anyhow::Result<()> {
    let mut command = Command::from(Helper::Swap { record: record.to_owned() }.command());
    let mut helper = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    helper
        .stdin
        .take()
        .context("it has no input")?
        .write_all(&serde_json::to_vec(&(direction, pids))?)
        .await?;
    let hung = || format!("the driver took more than {} s", patience.as_secs());
    let ended = timeout(patience, helper.wait_with_output()).await.ok().with_context(hung)??;
    match String::from_utf8_lossy(&ended.stdout).trim() {
        "" if ended.status.success() => Ok(()),
        "" => bail!("the driver's library crashed"),
        complaint => bail!("{complaint}"),
    }
}

/// The helper. It prints why it failed.
pub fn run(record: &Path) -> anyhow::Result<()> {
    let (direction, pids): (_, Vec<i32>) = serde_json::from_reader(io::stdin())?;
    let turn = File::open(record)?;
    turn.lock()?;
    take_steps(direction, &pids).inspect_err(|error| println!("{error:#}"))
}

/// All are locked before any is moved, and none is unlocked before all are back.
fn take_steps(direction: Direction, pids: &[i32]) -> anyhow::Result<()> {
    let cuda = Cuda::start()?;
    let all = |from, function, timeout_ms| {
        for_each_living(pids, |pid| {
            if state_of(&cuda, pid)? == from {
                step(&cuda, function, pid, timeout_ms)
            } else {
                Ok(())
            }
        })
    };
    let unlock = || all(LOCKED, "cuCheckpointProcessUnlock", 0);
    let goal = match direction {
        Direction::Out => {
            // One's work may be waiting for another that is locked already.
            while let Err(error) = all(RUNNING, "cuCheckpointProcessLock", LOCK_TIMEOUT_MS) {
                if is_status(&error, NOT_READY) { unlock() } else { Err(error) }?;
            }
            all(LOCKED, "cuCheckpointProcessCheckpoint", 0).map(|()| CHECKPOINTED)?
        }
        Direction::Back => all(CHECKPOINTED, "cuCheckpointProcessRestore", 0)
            .and_then(|()| unlock())
            .map(|()| RUNNING)?,
    };
    for_each_living(pids, |pid| match state_of(&cuda, pid)? {
        state if state == goal => Ok(()),
        state => bail!("the driver left a process in the state {state}"),
    })
}

/// A process may end at any time, and that is no failure. The driver can know of it a moment before the kernel shows it.
fn for_each_living(
    pids: &[i32],
    attempt: impl Fn(i32) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let has_ended = |pid| {
        std::thread::sleep(Duration::from_millis(500));
        procfs::process::Process::new(pid)
            .and_then(|process| process.stat())
            .ok()
            .is_none_or(|stat| stat.state == 'Z')
    };
    pids.iter().try_for_each(|pid| {
        attempt(*pid).or_else(|error| if has_ended(*pid) { Ok(()) } else { Err(error) })
    })
}

#[allow(unsafe_code, reason = "it calls the driver")]
fn state_of(cuda: &Cuda, pid: i32) -> anyhow::Result<u32> {
    let mut state = 0u32;
    // SAFETY: it takes a process, and writes an enum.
    unsafe { cuda.call("cuCheckpointProcessGetState", &[pid as usize, at(&mut state)]) }
        .map(|()| state)
}

#[allow(unsafe_code, reason = "it calls the driver")]
fn step(cuda: &Cuda, function: &'static str, pid: i32, timeout_ms: u32) -> anyhow::Result<()> {
    // SAFETY: each of the four takes a process, and 64 bytes of options that may be zero. Only a lock has a timeout.
    unsafe {
        cuda.call(function, &[pid as usize, at(&mut [u64::from(timeout_ms), 0, 0, 0, 0, 0, 0, 0])])
    }
}
