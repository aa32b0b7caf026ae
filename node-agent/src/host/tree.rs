//! Finding and signalling all the processes of one run.

use std::{collections::HashMap, fs};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// Signals everything below this process. As a subreaper it has every orphan of the run there, daemons included.
pub fn signal_descendants(signal: Signal) {
    for pid in with_descendants(vec![Pid::this()]).into_iter().skip(1) {
        kill(pid, signal).ok();
    }
}

/// Signals the processes with this entry in their environment, and their descendants. Returns how many there were.
pub fn signal_marked(mark: &str, signal: Signal) -> usize {
    let marked = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|all| all.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes()))
    };
    with_descendants(processes().filter(marked).collect()).into_iter().filter(|pid| kill(*pid, signal).is_ok()).count()
}

fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

fn with_descendants(mut found: Vec<Pid>) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (pid, parent) in processes().filter_map(|pid| Some((pid, parent_of(pid)?))) {
        children.entry(parent).or_default().push(pid);
    }
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// The program's name comes before it, in brackets, and may hold any bytes.
fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok().map(Pid::from_raw)
}
