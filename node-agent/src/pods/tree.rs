//! Finding and signalling all the processes of one run.

use std::{collections::HashMap, fs};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

#[derive(Clone, Copy)]
struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
    session: Pid,
}

/// Signals everything below this process, once. As a subreaper it has every orphan of the run there, daemons included.
///
/// The `main` group is signalled as a whole, which also reaches a child that is forked while the others are looked for.
pub fn signal_descendants(main: Pid, signal: Signal) {
    let own = Pid::this();
    let (grouped, others): (Vec<_>, Vec<_>) =
        with_descendants(|process| process.parent == own).into_iter().partition(|process| process.group == main);
    if !grouped.is_empty() {
        killpg(main, signal).ok();
    }
    for process in others {
        kill(process.pid, signal).ok();
    }
}

/// Kills the processes that are in the session or have this entry in their environment, and their descendants.
/// Returns how many there were.
pub fn kill_orphans(mark: &str, session: Option<Pid>) -> usize {
    let belongs = |process: &Process| {
        let environment = || fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        Some(process.session) == session || environment().split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes())
    };
    with_descendants(belongs).into_iter().filter(|process| kill(process.pid, Signal::SIGKILL).is_ok()).count()
}

pub fn is_beneath(pid: Pid, ancestor: Pid) -> bool {
    let parent = |pid: &Pid| Process::read(pid.as_raw()).map(|process| process.parent);
    std::iter::successors(parent(&pid), parent).any(|above| above == ancestor)
}

fn with_descendants(is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?));
    let (mut found, others): (Vec<_>, Vec<_>) = all.partition(is_root);
    let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
    for process in others {
        children.entry(process.parent).or_default().push(process);
    }
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found
}

impl Process {
    /// `None` for a zombie, unless other threads of it still run.
    fn read(pid: i32) -> Option<Self> {
        const THREADS: usize = 17;
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold any bytes.
        let fields: Vec<_> =
            str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace().collect();
        let id = |place: usize| fields.get(place)?.parse().ok().map(Pid::from_raw);
        let gone = fields.first() == Some(&"Z") && fields.get(THREADS) == Some(&"1");
        (!gone).then_some(Self { pid: Pid::from_raw(pid), parent: id(1)?, group: id(2)?, session: id(3)? })
    }
}
