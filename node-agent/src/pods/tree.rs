//! Finding, measuring and signalling the processes of a run (one attempt of a pod), by way of
//! `/proc`.
//!
//! Processes can end at any moment, so one that cannot be read is treated as gone.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ffi::CStr,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::{Pid, geteuid},
};
use procfs::{FromRead, process::Stat};

/// The process name of a shim, the process that supervises a pod. An agent also finds the shims of
/// other versions by this name, so the name must not change.
pub const SHIM_NAME: &CStr = c"allot-shepherd";

#[derive(Clone, Copy)]
struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
    session: Pid,
    cpu_ticks: u64,
    /// The CPU time of the children that the process has reaped.
    reaped_cpu_ticks: u64,
    resident_bytes: u64,
}

impl Process {
    /// Returns `None` if the process has ended. A zombie still counts while other threads of it
    /// run.
    fn read(pid: i32) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        if stat.state == 'Z' && stat.num_threads == 1 {
            return None;
        }
        Some(Self {
            pid: Pid::from_raw(pid),
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp),
            session: Pid::from_raw(stat.session),
            cpu_ticks: stat.utime + stat.stime,
            reaped_cpu_ticks: u64::try_from(stat.cutime + stat.cstime).unwrap_or(0),
            resident_bytes: stat.rss * procfs::page_size(),
        })
    }
}

/// A snapshot of the machine's processes. Each query removes the descendants that it finds.
pub struct Table {
    children_by_parent: HashMap<Pid, Vec<Process>>,
}

/// What a tree of processes has used.
#[derive(Clone, Copy)]
pub struct TreeUsage {
    pub cpu_seconds: f64,
    /// A page that several processes share is counted once for each of them.
    pub resident_bytes: u64,
}

/// One process of a pod.
pub struct Member {
    pub pid: Pid,
    pub resident_bytes: u64,
}

impl Table {
    /// Reads every process but those in `skipped`, and removes from `skipped` those that have
    /// ended.
    pub fn read(skipped: &mut HashSet<i32>) -> Self {
        let (still_skipped, wanted): (Vec<_>, Vec<_>) =
            all_pids().partition(|pid| skipped.contains(pid));
        *skipped = still_skipped.into_iter().collect();
        Self::of(wanted.into_iter().filter_map(Process::read))
    }

    fn of(processes: impl IntoIterator<Item = Process>) -> Self {
        let mut children_by_parent: HashMap<Pid, Vec<Process>> = HashMap::new();
        for process in processes {
            children_by_parent.entry(process.parent).or_default().push(process);
        }
        Self { children_by_parent }
    }

    /// Returns the processes that no query has removed from the table.
    pub fn rest(self) -> impl Iterator<Item = i32> {
        self.children_by_parent.into_values().flatten().map(|process| process.pid.as_raw())
    }

    /// Returns the roots followed by all their descendants, which it removes from the table.
    fn take_trees(&mut self, roots: Vec<Process>) -> Vec<Process> {
        let mut found = roots;
        let mut next = 0;
        while let Some(process) = found.get(next) {
            if let Some(children) = self.children_by_parent.remove(&process.pid) {
                found.extend(children);
            }
            next += 1;
        }
        found
    }

    /// Returns the descendants of a process, and the process itself if `includes_root`.
    pub fn members(&mut self, root: i32, includes_root: bool) -> Vec<Member> {
        let Some(root) = Process::read(root) else { return Vec::new() };
        self.take_trees(vec![root])
            .into_iter()
            .filter(|process| includes_root || process.pid != root.pid)
            .map(|process| Member { pid: process.pid, resident_bytes: process.resident_bytes })
            .collect()
    }

    /// Adds up what the living and the reaped descendants of a process have used, and what the
    /// process itself has if `includes_root`.
    pub fn tally(&mut self, root: i32, includes_root: bool) -> Option<TreeUsage> {
        let mut root = Process::read(root)?;
        if !includes_root {
            root.cpu_ticks = 0;
            root.resident_bytes = 0;
        }
        let tree = self.take_trees(vec![root]);
        let ticks: u64 =
            tree.iter().map(|process| process.cpu_ticks + process.reaped_cpu_ticks).sum();
        Some(TreeUsage {
            cpu_seconds: ticks as f64 / procfs::ticks_per_second() as f64,
            resident_bytes: tree.iter().map(|process| process.resident_bytes).sum(),
        })
    }
}

/// Signals each descendant of the calling shim once. The shim is a subreaper, so those include
/// every orphan of the run, even a daemon.
///
/// `main_group` is signalled as a whole, which also reaches a child that is forked during the
/// search.
pub fn signal_descendants(main_group: Pid, signal: Signal) {
    let shim = Pid::this();
    let (in_main_group, others): (Vec<_>, Vec<_>) = find_trees(|process| process.parent == shim)
        .into_iter()
        .partition(|process| process.group == main_group);
    if !in_main_group.is_empty() {
        killpg(main_group, signal).ok();
    }
    for process in others {
        kill(process.pid, signal).ok();
    }
}

/// Kills the processes that are in the session or have `mark` in their environment, and their
/// descendants. Returns how many it killed.
pub fn kill_orphans(mark: &str, session: Option<Pid>) -> usize {
    let is_orphan =
        |process: &Process| Some(process.session) == session || has_any_mark(process.pid, &[mark]);
    let mut killed = 0;
    for process in find_trees(is_orphan) {
        if kill(process.pid, Signal::SIGKILL).is_ok() {
            killed += 1;
        }
    }
    killed
}

/// Returns the processes that have one of the `marks` in their environment or are children of
/// `parents`, and their descendants.
pub fn marked_or_beneath(marks: &[String], parents: &[Pid]) -> Vec<Pid> {
    let is_root =
        |process: &Process| parents.contains(&process.parent) || has_any_mark(process.pid, marks);
    find_trees(is_root).into_iter().map(|process| process.pid).collect()
}

/// Returns every value that this variable has in a process of the machine.
pub fn values_in_environments(variable: &str) -> BTreeSet<String> {
    let prefix = format!("{variable}=");
    let value_in = |pid| {
        let environment = environment_of(Pid::from_raw(pid));
        let value = environment
            .split(|byte| *byte == 0)
            .find_map(|entry| entry.strip_prefix(prefix.as_bytes()))?;
        String::from_utf8(value.to_vec()).ok()
    };
    all_pids().filter_map(value_in).collect()
}

/// Returns this user's shims whose lock file was beneath `records` and has been deleted. A shim's
/// lock file is its standard input.
pub fn shims_without_record(records: &Path) -> Vec<Pid> {
    let is_shim_without_record = |pid: &i32| {
        let process = Path::new("/proc").join(pid.to_string());
        let lock = process.join("fd/0");
        fs::read(process.join("comm"))
            .is_ok_and(|name| name.trim_ascii_end() == SHIM_NAME.to_bytes())
            && fs::metadata(&process).is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())
            && fs::read_link(&lock).is_ok_and(|path| path.starts_with(records))
            && fs::metadata(&lock).is_ok_and(|metadata| metadata.nlink() == 0)
    };
    all_pids().filter(is_shim_without_record).map(Pid::from_raw).collect()
}

/// Returns nothing for a process that has ended, or that this user may not read.
fn environment_of(pid: Pid) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()
}

/// A mark is a whole entry of the environment, `NAME=VALUE`.
fn has_any_mark(pid: Pid, marks: &[impl AsRef<str>]) -> bool {
    let is_mark = |entry: &[u8]| marks.iter().any(|mark| entry == mark.as_ref().as_bytes());
    environment_of(pid).split(|byte| *byte == 0).any(is_mark)
}

pub fn is_beneath(pid: Pid, ancestor: Pid) -> bool {
    let parent_of = |pid: &Pid| Process::read(pid.as_raw()).map(|process| process.parent);
    std::iter::successors(parent_of(&pid), parent_of).any(|above| above == ancestor)
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns the processes that `is_root` accepts, and all their descendants.
fn find_trees(is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (roots, others): (Vec<_>, Vec<_>) = all_pids().filter_map(Process::read).partition(is_root);
    Table::of(others).take_trees(roots)
}

#[cfg(test)]
mod tests {
    use std::{
        ffi::OsStr,
        os::unix::{ffi::OsStrExt, fs::symlink},
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let folder = tempfile::tempdir().unwrap();
        for name in [&b"a) Z 1 1 (b"[..], b"\xff\xfe", b"two\nlines)"] {
            // A process is named after the link by which it was started.
            let program = folder.path().join(OsStr::from_bytes(name));
            symlink("/bin/sh", &program).unwrap();
            let mut child = Command::new(program).stdin(Stdio::piped()).spawn().unwrap();
            let is_found = is_beneath(Pid::from_raw(child.id().cast_signed()), Pid::this());
            // Waiting closes the shell's input, which ends it.
            child.wait().unwrap();
            assert!(is_found, "{name:?}");
        }
    }
}
