//! The simulated GPUs of the tests' stand-in for the CUDA driver. All processes that load the
//! stand-in share this state: each GPU's memory and time, and which processes are checkpointed.
//!
//! All of it is in files under [`FOLDER`]. A process locks that folder while it changes them, so
//! two processes cannot both take the same memory or the same time.

use std::{
    env,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    process,
    sync::LazyLock,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::status::{
    ILLEGAL_STATE, INVALID_VALUE, NOT_FOUND, NOT_READY, NOT_SUPPORTED, OUT_OF_MEMORY, Outcome,
};

/// The folder of the stand-in's files. The path is fixed, because pods do not inherit a test's
/// environment variables.
pub const FOLDER: &str = "/run/driver";

/// A launch blocks while the GPU has more work than this queued, as it would on a full queue.
const MAX_QUEUED_NS: u64 = 1_000_000_000;

/// A process uses this much of a GPU beyond what it has allocated, as a real context does.
const CONTEXT_BYTES: u64 = 300 << 20;

// The checkpoint states of a process, numbered as in CUDA's `CUprocessState`.
const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
const CHECKPOINTED: u32 = 2;

/// Returns the wall-clock time, which all processes agree on.
pub fn now_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64)
}

pub fn sleep_until(time_ns: u64) {
    sleep(Duration::from_nanos(time_ns.saturating_sub(now_ns())));
}

/// Reads the number in a file. A file that is missing or empty counts as zero.
fn read_number(file: &Path) -> u64 {
    fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

/// Whether the process exists and is not a zombie.
fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Locks [`FOLDER`] against other processes until the returned file is dropped.
fn lock_folder() -> Option<File> {
    let folder = File::open(FOLDER).ok()?;
    folder.lock().ok()?;
    Some(folder)
}

/// Locks [`FOLDER`] at a moment when this process is neither locked nor checkpointed. The state is
/// checked again under the lock, since a checkpoint can begin just after the wait.
fn lock_folder_while_running() -> File {
    loop {
        wait_until_running();
        if let Some(lock) = lock_folder()
            && state_of(process::id()) == Ok(RUNNING)
        {
            return lock;
        }
    }
}

pub struct Gpu {
    folder: PathBuf,
}

impl Gpu {
    fn all() -> impl Iterator<Item = Self> {
        (0..)
            .map(|index| Self { folder: Path::new(FOLDER).join(format!("gpu{index}")) })
            .take_while(|gpu| gpu.folder.exists())
    }

    /// Returns the GPUs that this process can use, in the order of their device numbers.
    pub fn visible() -> &'static [Self] {
        static VISIBLE: LazyLock<Vec<Gpu>> =
            LazyLock::new(|| match env::var("CUDA_VISIBLE_DEVICES") {
                Ok(uuids) => uuids
                    .split(',')
                    .filter_map(|uuid| Gpu::all().find(|gpu| gpu.uuid_text() == uuid))
                    .filter(Gpu::is_accessible)
                    .collect(),
                Err(_) => Gpu::all().filter(Gpu::is_accessible).collect(),
            });
        &VISIBLE
    }

    /// Returns the visible GPU that has this device number.
    pub fn at(device: usize) -> Outcome<&'static Self> {
        Self::visible().get(device).ok_or(INVALID_VALUE)
    }

    /// Whether this process is allowed to open the GPU's device file. No driver is behind the file,
    /// so opening it fails in any case, and only the kind of error shows whether access was denied.
    fn is_accessible(&self) -> bool {
        let minor = read_number(&self.folder.join("minor"));
        match File::open(format!("/dev/nvidia{minor}")) {
            Ok(_) => true,
            Err(error) => {
                !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound)
            }
        }
    }

    /// Returns the UUID as `CUDA_VISIBLE_DEVICES` spells it, or nothing if the test has set none.
    fn uuid_text(&self) -> String {
        fs::read_to_string(self.folder.join("uuid")).unwrap_or_default()
    }

    pub fn uuid(&self) -> [u8; 16] {
        let hex_digits = self.uuid_text().replace("GPU", "").replace('-', "");
        u128::from_str_radix(&hex_digits, 16).unwrap_or(0).to_be_bytes()
    }

    pub fn total_bytes(&self) -> u64 {
        read_number(&self.folder.join("memory"))
    }

    /// Returns the memory that no living process uses.
    pub fn free_bytes(&self) -> u64 {
        let mut free_bytes = self.total_bytes();
        let Ok(files) = fs::read_dir(self.folder.join("processes")) else { return free_bytes };
        for file in files.flatten() {
            if is_alive(&file.file_name().to_string_lossy()) {
                free_bytes = free_bytes.saturating_sub(read_number(&file.path()));
            }
        }
        free_bytes
    }

    /// Records the total that this process has allocated on the GPU, or fails if it does not fit.
    pub fn set_allocated(&self, bytes: u64) -> Outcome {
        let _lock = lock_folder_while_running();
        let file = self.folder.join(format!("processes/{}", process::id()));
        let used_bytes = bytes.saturating_add(CONTEXT_BYTES);
        if used_bytes > self.free_bytes() + read_number(&file) {
            return Err(OUT_OF_MEMORY);
        }
        // Readers do not take the lock, so the file is replaced in one step.
        let new_file = file.with_extension("new");
        fs::write(&new_file, used_bytes.to_string()).map_err(|_| NOT_SUPPORTED)?;
        fs::rename(new_file, file).map_err(|_| NOT_SUPPORTED)
    }

    /// Queues a kernel behind those of all processes, and returns the time at which it will end.
    pub fn launch(&self, duration_ns: u64) -> u64 {
        let busy_until = self.folder.join("busy-until");
        sleep_until(read_number(&busy_until).saturating_sub(MAX_QUEUED_NS));

        let _lock = lock_folder();
        let start_ns = read_number(&busy_until).max(now_ns());
        let end_ns = start_ns + duration_ns;
        // A process that is not in a pod is recorded without a workload.
        let workload = env::var("ALLOT_WORKLOAD").unwrap_or_default();
        overwrite(&busy_until, &end_ns.to_string()).ok();
        append(&self.folder.join("kernels"), &format!("{workload} {start_ns} {end_ns}\n")).ok();
        end_ns
    }
}

/// Overwrites the start of a file. Truncating it instead would cause a disk write for each kernel.
fn overwrite(file: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).create(true).truncate(false).open(file)?.write_all(text.as_bytes())
}

fn append(file: &Path, text: &str) -> io::Result<()> {
    File::options().append(true).create(true).open(file)?.write_all(text.as_bytes())
}

fn state_file(pid: u32) -> PathBuf {
    Path::new(FOLDER).join(format!("states/{pid}"))
}

/// Returns a process's checkpoint state. A running process has no state file.
pub fn state_of(pid: u32) -> Outcome<u32> {
    if pid != process::id() && !is_alive(&pid.to_string()) {
        return Err(NOT_FOUND);
    }
    Ok(read_number(&state_file(pid)) as u32)
}

/// Blocks while this process is locked or checkpointed.
pub fn wait_until_running() {
    while state_file(process::id()).exists() {
        sleep(Duration::from_millis(5));
    }
}

/// The calls that swap a process out and back in, in their order. Their names are also those in the
/// files with which a test injects a fault, such as `fail-Restore`.
#[derive(Clone, Copy, Debug)]
pub enum CheckpointStep {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

impl CheckpointStep {
    /// Takes this step for the process `pid`.
    pub fn run(self, pid: u32) -> Outcome {
        if self.take_fault("hang") {
            sleep(Duration::from_secs(600));
        }
        if self.take_fault("busy") {
            return Err(NOT_READY);
        }

        let (required_state, next_state) = match self {
            Self::Lock => (RUNNING, LOCKED),
            Self::Checkpoint => (LOCKED, CHECKPOINTED),
            Self::Restore => (CHECKPOINTED, LOCKED),
            Self::Unlock => (LOCKED, RUNNING),
        };
        let _lock = lock_folder();
        if self.take_fault("fail") || state_of(pid)? != required_state {
            return Err(ILLEGAL_STATE);
        }

        for gpu in Gpu::all() {
            let resident = gpu.folder.join(format!("processes/{pid}"));
            let swapped = gpu.folder.join(format!("swapped/{pid}"));
            // A rename fails, harmlessly, for a GPU that the process does not use.
            match self {
                Self::Checkpoint => {
                    fs::rename(resident, swapped).ok();
                }
                Self::Restore => {
                    if read_number(&swapped) > gpu.free_bytes() {
                        return Err(OUT_OF_MEMORY);
                    }
                    fs::rename(swapped, resident).ok();
                }
                Self::Lock | Self::Unlock => {}
            }
        }

        let saved = if next_state == RUNNING {
            fs::remove_file(state_file(pid))
        } else {
            fs::write(state_file(pid), next_state.to_string())
        };
        saved.map_err(|_| NOT_SUPPORTED)
    }

    /// Whether the test has asked for this fault. Its file is removed, so it happens only once.
    fn take_fault(self, fault: &str) -> bool {
        fs::remove_file(Path::new(FOLDER).join(format!("{fault}-{self:?}"))).is_ok()
    }
}
