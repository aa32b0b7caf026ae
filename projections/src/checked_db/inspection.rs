//! Opens and scans a database in a child process, so that damage cannot crash or hang the service.

use std::{fs, io, os::unix::process::ExitStatusExt, path::Path, process::Stdio, time::Duration};

use allot_bus_schemas::limits::MIB;
use anyhow::{Context, bail};
use nix::sys::signal::Signal;
use tokio::{process::Command, runtime::Handle, task::block_in_place, time::timeout};

use crate::no_space;

/// The hidden subcommand of this program that calls [`inspect_in_this_process`].
pub const SUBCOMMAND: &str = "inspect-store";

// The child reports what it found with these exit codes.
const WHOLE: i32 = 0;
const INCOMPLETE: i32 = 10;
const UNREADABLE: i32 = 11;
const CANNOT_TELL: i32 = 12;

/// An inspection gets this long, and a second more for each MiB. A scan reads tens of MiB a second,
/// so only one that hangs runs out of time.
const BASE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    Whole,
    /// The database can be read, but lacks some of what was written.
    Incomplete,
    Unreadable,
}

/// Checks the database in `folder`. Fails if something other than damage prevents the inspection,
/// such as a full disk.
pub(crate) fn inspect(folder: &Path) -> anyhow::Result<Condition> {
    if !folder.exists() {
        return Ok(Condition::Whole);
    }
    let size_mib = fs::metadata(folder.join("db")).map_or(0, |file| file.len()) / MIB as u64;
    // This path leads to the running program even after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("allot").arg(SUBCOMMAND).arg(folder).stdin(Stdio::null()).kill_on_drop(true);
    // The child dies with the thread that started it, so this thread blocks until the child ends.
    let limit = BASE_TIMEOUT + Duration::from_secs(size_mib);
    let finished = block_in_place(|| Handle::current().block_on(timeout(limit, command.output())));
    let Ok(output) = finished else { return Ok(Condition::Unreadable) };
    let output = output.context("cannot start a process to inspect it")?;
    let was_asked_to_stop = [Signal::SIGTERM, Signal::SIGINT]
        .iter()
        .any(|signal| output.status.signal() == Some(*signal as i32));
    let parent = folder.parent().unwrap_or(folder);
    match output.status.code() {
        Some(WHOLE) => Ok(Condition::Whole),
        Some(INCOMPLETE) => Ok(Condition::Incomplete),
        Some(CANNOT_TELL) => bail!("{}", String::from_utf8_lossy(&output.stderr).trim()),
        _ if was_asked_to_stop => bail!("its inspection was interrupted"),
        // Sled can also panic because the disk is full.
        _ if !no_space::has_free_space(parent) => bail!("its disk is full"),
        _ => Ok(Condition::Unreadable),
    }
}

/// Runs as the child of `inspect`, and exits with a code that says what it found.
pub fn inspect_in_this_process(folder: &Path) -> ! {
    // A panic in one of sled's threads would leave the others waiting for it.
    std::panic::set_hook(Box::new(|_| std::process::exit(UNREADABLE)));
    std::process::exit(match super::is_whole(folder) {
        Ok(true) => WHOLE,
        Ok(false) => INCOMPLETE,
        Err(sled::Error::Io(error)) if is_the_machines_fault(&error) => {
            eprintln!("{error}");
            CANNOT_TELL
        }
        Err(_) => UNREADABLE,
    })
}

fn is_the_machines_fault(error: &io::Error) -> bool {
    use io::ErrorKind::{
        OutOfMemory, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull,
    };
    // Sled gives this error no kind of its own.
    let is_locked = error.to_string().starts_with("could not acquire lock");
    is_locked
        || matches!(
            error.kind(),
            OutOfMemory | PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull
        )
}
