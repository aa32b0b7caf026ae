//! Finding, measuring and signalling all the processes of one run.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ffi::CStr,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

/// What a shim is called in the process table.
pub const SHIM_NAME: &CStr = c"allot-shepherd";

#[derive(Clone, Copy)]
struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
    session: Pid,
    /// In clock ticks: its own, and that of the children that it has reaped.
    own_time: u64,
    reaped_time: u64,
    resident_pages: u64,
}

/// Every process of the machine, by its parent.
pub struct Table(HashMap<Pid, Vec<Process>>);

#[derive(Clone, Copy)]
pub struct Tally {
    pub cpu_seconds: f64,
    /// Pages that processes share are counted for each.
    pub resident_bytes: u64,
}

/// One process of a pod.
pub struct Member {
    pub pid: Pid,
    pub resident_bytes: u64,
}

impl Table {
    /// It leaves out the processes in `skipped`, and drops from that those that have ended.
    pub fn read(skipped: &mut HashSet<i32>) -> Self {
        let (still, others): (Vec<_>, Vec<_>) = all_pids().partition(|pid| skipped.contains(pid));
        *skipped = still.into_iter().collect();
        Self::of(others.into_iter().filter_map(Process::read))
    }

    /// Those that no tally has found beneath its root.
    pub fn rest(self) -> impl Iterator<Item = i32> {
        self.0.into_values().flatten().map(|process| process.pid.as_raw())
    }

    fn of(processes: impl IntoIterator<Item = Process>) -> Self {
        let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
        processes
            .into_iter()
            .for_each(|process| children.entry(process.parent).or_default().push(process));
        Self(children)
    }

    /// Those that it adds are taken out of the table.
    fn add_descendants(&mut self, mut found: Vec<Process>) -> Vec<Process> {
        let mut next = 0;
        while let Some(process) = found.get(next) {
            found.extend(self.0.remove(&process.pid).unwrap_or_default());
            next += 1;
        }
        found
    }

    /// The processes beneath this one, and itself if it `counts`.
    pub fn members(&mut self, root: i32, counts: bool) -> Vec<Member> {
        let all = self.add_descendants(Vec::from_iter(Process::read(root)));
        let member = |process: Process| Member {
            pid: process.pid,
            resident_bytes: process.resident_pages * procfs::page_size(),
        };
        all.into_iter().skip(usize::from(!counts)).map(member).collect()
    }

    /// Of all that is or has been beneath the process, and of itself if it `counts`.
    pub fn tally(&mut self, root: i32, counts: bool) -> Option<Tally> {
        let root = Process::read(root)?;
        let root = if counts { root } else { Process { own_time: 0, resident_pages: 0, ..root } };
        let all = self.add_descendants(vec![root]);
        let ticks: u64 = all.iter().map(|process| process.own_time + process.reaped_time).sum();
        Some(Tally {
            cpu_seconds: ticks as f64 / procfs::ticks_per_second() as f64,
            resident_bytes: all.iter().map(|process| process.resident_pages).sum::<u64>()
                * procfs::page_size(),
        })
    }
}

/// Signals everything below this process, once. As a subreaper it has every orphan of the run there, daemons included.
///
/// The `main` group is signalled as a whole, which also reaches a child that is forked while the others are looked for.
pub fn signal_descendants(main: Pid, signal: Signal) {
    let own = Pid::this();
    let (grouped, others): (Vec<_>, Vec<_>) = with_descendants(|process| process.parent == own)
        .into_iter()
        .partition(|process| process.group == main);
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
    let belongs =
        |process: &Process| Some(process.session) == session || has_any_mark(process.pid, &[mark]);
    with_descendants(belongs)
        .into_iter()
        .filter(|process| kill(process.pid, Signal::SIGKILL).is_ok())
        .count()
}

/// The processes that have one of these entries in their environment or are children of `parents`, and their descendants.
pub fn marked_or_beneath(marks: &[String], parents: &[Pid]) -> Vec<Pid> {
    let belongs =
        |process: &Process| parents.contains(&process.parent) || has_any_mark(process.pid, marks);
    with_descendants(belongs).into_iter().map(|process| process.pid).collect()
}

/// Every value that this variable has in a process of the machine.
pub fn values_in_environments(variable: &str) -> BTreeSet<String> {
    let prefix = format!("{variable}=");
    let value = |pid| {
        let environment = environment_of(Pid::from_raw(pid));
        let value = environment
            .split(|byte| *byte == 0)
            .find_map(|entry| entry.strip_prefix(prefix.as_bytes()))?;
        String::from_utf8(value.to_vec()).ok()
    };
    all_pids().filter_map(value).collect()
}

/// The shims of this user whose lock was beneath `records`, and has been deleted. It is their standard input.
pub fn shims_without_record(records: &Path) -> Vec<Pid> {
    let is_one = |pid: &i32| {
        let process = Path::new("/proc").join(pid.to_string());
        let lock = process.join("fd/0");
        fs::read(process.join("comm"))
            .is_ok_and(|name| name.trim_ascii_end() == SHIM_NAME.to_bytes())
            && fs::metadata(&process)
                .is_ok_and(|metadata| metadata.uid() == nix::unistd::geteuid().as_raw())
            && fs::read_link(&lock).is_ok_and(|path| path.starts_with(records))
            && fs::metadata(&lock).is_ok_and(|metadata| metadata.nlink() == 0)
    };
    all_pids().filter(is_one).map(Pid::from_raw).collect()
}

fn environment_of(pid: Pid) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()
}

fn has_any_mark(pid: Pid, marks: &[impl AsRef<str>]) -> bool {
    let is_mark = |entry: &[u8]| marks.iter().any(|mark| entry == mark.as_ref().as_bytes());
    environment_of(pid).split(|byte| *byte == 0).any(is_mark)
}

pub fn is_beneath(pid: Pid, ancestor: Pid) -> bool {
    let parent = |pid: &Pid| Process::read(pid.as_raw()).map(|process| process.parent);
    std::iter::successors(parent(&pid), parent).any(|above| above == ancestor)
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn with_descendants(is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (found, others): (Vec<_>, Vec<_>) = all_pids().filter_map(Process::read).partition(is_root);
    Table::of(others).add_descendants(found)
}

impl Process {
    /// `None` for a zombie, unless other threads of it still run.
    fn read(pid: i32) -> Option<Self> {
        const THREADS: usize = 17;
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold any bytes.
        let fields: Vec<_> = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?)
            .ok()?
            .split_whitespace()
            .collect();
        let id = |place: usize| fields.get(place)?.parse().ok().map(Pid::from_raw);
        let gone = fields.first() == Some(&"Z") && fields.get(THREADS) == Some(&"1");
        let count = |place: usize| fields.get(place).and_then(|own| own.parse().ok()).unwrap_or(0);
        (!gone).then_some(Self {
            pid: Pid::from_raw(pid),
            parent: id(1)?,
            group: id(2)?,
            session: id(3)?,
            own_time: count(11) + count(12),
            reaped_time: count(13) + count(14),
            resident_pages: count(21),
        })
    }
}
