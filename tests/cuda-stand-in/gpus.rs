//! What processes share: the GPUs' memory and time, and who is checkpointed. All of it is in files.

use std::{
    env,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
    process,
    sync::LazyLock,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, OUT_OF_MEMORY, Outcome};

/// Pods get none of a test's variables.
pub const FOLDER: &str = "/run/driver";

/// A launch waits while the GPU is this far behind.
const QUEUE_NANOSECONDS: u64 = 1_000_000_000;

const ILLEGAL_STATE: u32 = 401;

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub fn sleep_until(time: u64) {
    sleep(Duration::from_nanos(time.saturating_sub(now())));
}

fn number(file: &Path) -> u64 {
    fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Until it is dropped.
fn lock() -> Option<File> {
    File::open(FOLDER).ok().filter(|folder| folder.lock().is_ok())
}

pub struct Gpu(PathBuf);

impl Gpu {
    fn all() -> impl Iterator<Item = Self> {
        (0..)
            .map(|index| Self(Path::new(FOLDER).join(format!("gpu{index}"))))
            .take_while(|gpu| gpu.0.exists())
    }

    fn name(&self) -> String {
        fs::read_to_string(self.0.join("uuid")).unwrap_or_default()
    }

    pub fn visible() -> &'static [Self] {
        static VISIBLE: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
            // Nothing is behind a device file, so opening it fails either way.
            let is_kept_from_it =
                |kind| [ErrorKind::PermissionDenied, ErrorKind::NotFound].contains(&kind);
            let can_open = |gpu: &Gpu| {
                !File::open(format!("/dev/nvidia{}", number(&gpu.0.join("minor"))))
                    .is_err_and(|error| is_kept_from_it(error.kind()))
            };
            match env::var("CUDA_VISIBLE_DEVICES") {
                Ok(names) => names
                    .split(',')
                    .filter_map(|name| Gpu::all().find(|gpu| gpu.name() == name))
                    .filter(can_open)
                    .collect(),
                Err(_) => Gpu::all().filter(can_open).collect(),
            }
        });
        &VISIBLE
    }

    pub fn at(device: usize) -> Outcome<&'static Self> {
        Self::visible().get(device).ok_or(INVALID_VALUE)
    }

    pub fn uuid(&self) -> [u8; 16] {
        u128::from_str_radix(&self.name().replace("GPU", "").replace('-', ""), 16)
            .unwrap_or(0)
            .to_be_bytes()
    }

    pub fn total(&self) -> u64 {
        number(&self.0.join("memory"))
    }

    pub fn free(&self) -> u64 {
        let files = fs::read_dir(self.0.join("processes")).into_iter().flatten().flatten();
        let living = files.filter(|file| is_alive(&file.file_name().to_string_lossy()));
        living.map(|file| number(&file.path())).fold(self.total(), u64::saturating_sub)
    }

    /// All that this process has of it. Like a real context, the process takes a little more than it has asked for.
    pub fn hold(&self, bytes: u64) -> Outcome {
        const CONTEXT_BYTES: u64 = 300 << 20;
        let _lock = loop {
            wait_until_running();
            if let lock @ Some(_) = lock().filter(|_| state_of(process::id()) == Ok(0)) {
                break lock;
            }
        };
        let (file, bytes) = (
            self.0.join(format!("processes/{}", process::id())),
            bytes.saturating_add(CONTEXT_BYTES),
        );
        if bytes > self.free() + number(&file) {
            return Err(OUT_OF_MEMORY);
        }
        let draft = file.with_extension("new");
        fs::write(&draft, bytes.to_string())
            .and_then(|()| fs::rename(draft, file))
            .map_err(|_| NOT_SUPPORTED)
    }

    /// Returns when it will have run.
    pub fn run(&self, nanoseconds: u64) -> u64 {
        let timeline = self.0.join("busy-until");
        sleep_until(number(&timeline).saturating_sub(QUEUE_NANOSECONDS));
        let _lock = lock();
        let start = number(&timeline).max(now());
        let (end, workload) = (start + nanoseconds, env::var("ALLOT_WORKLOAD").unwrap_or_default());
        // Overwritten in place, since truncating it would have the disk written each time.
        let write = |file, appends, text: String| {
            File::options()
                .write(true)
                .append(appends)
                .create(true)
                .truncate(false)
                .open(file)?
                .write_all(text.as_bytes())
        };
        write(timeline, false, end.to_string())
            .and(write(self.0.join("kernels"), true, format!("{workload} {start} {end}\n")))
            .ok();
        end
    }
}

fn state_file(pid: u32) -> PathBuf {
    Path::new(FOLDER).join(format!("states/{pid}"))
}

pub fn state_of(pid: u32) -> Outcome<u32> {
    let is_known = pid == process::id() || is_alive(&pid.to_string());
    is_known.then(|| number(&state_file(pid)) as u32).ok_or(NOT_FOUND)
}

pub fn wait_until_running() {
    while state_file(process::id()).exists() {
        sleep(Duration::from_millis(5));
    }
}

pub fn checkpoint_step(step: &str, pid: u32, [from, to]: [u32; 2]) -> Outcome {
    let is_due =
        |fault: &str| fs::remove_file(Path::new(FOLDER).join(format!("{fault}-{step}"))).is_ok();
    if is_due("hang") {
        sleep(Duration::from_secs(600));
    }
    if is_due("busy") {
        return Err(crate::NOT_READY);
    }
    let _lock = lock();
    if is_due("fail") || state_of(pid)? != from {
        return Err(ILLEGAL_STATE);
    }
    for gpu in Gpu::all() {
        let [held, swapped] =
            ["processes", "swapped"].map(|folder| gpu.0.join(format!("{folder}/{pid}")));
        match step {
            "Checkpoint" => drop(fs::rename(held, swapped)),
            "Restore" if number(&swapped) > gpu.free() => return Err(OUT_OF_MEMORY),
            "Restore" => drop(fs::rename(swapped, held)),
            _ => {}
        }
    }
    let file = state_file(pid);
    if to == 0 { fs::remove_file(file) } else { fs::write(file, to.to_string()) }
        .map_err(|_| NOT_SUPPORTED)
}
