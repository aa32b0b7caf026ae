//! Reads the stand-in's answers from the files that a test has written.
//!
//! A device handle is a number and not a real pointer. Its low byte is the GPU's index plus one.
//! The next byte is the MIG slot plus one, or zero for the GPU itself.

use std::{env, fs, path::PathBuf, process, ptr, str::FromStr, thread, time::Duration};

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST};

use crate::{FOLDER, NOT_FOUND, NOT_SUPPORTED, Outcome};

/// The handles of neighbouring MIG slots differ by this much, which is one in their second byte.
const SLOT_STRIDE: usize = 256;

/// The CUDA version, 13.0, that the driver supports unless a test writes another.
const DEFAULT_CUDA_VERSION: i32 = 13_000;

/// Returns the folder of all the files. Every call that reads a file passes through here, so this
/// is also where the driver hangs or crashes when a test asks for that.
pub fn root() -> PathBuf {
    // Without the variable the path is empty, and the driver then counts as not loaded.
    let root = PathBuf::from(env::var_os(FOLDER).unwrap_or_default());
    while root.join("hang").exists() {
        thread::sleep(Duration::from_millis(20));
    }
    if root.join("crash").exists() {
        process::abort();
    }
    root
}

/// Returns the folder of a GPU or a MIG device.
pub fn device_folder(device: nvmlDevice_t) -> Outcome<PathBuf> {
    let gpu_index = device.addr() % SLOT_STRIDE - 1;
    let gpu_folder = root().join(format!("gpu{gpu_index}"));
    if gpu_folder.join("lost").exists() {
        return Err(nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST);
    }
    let folder = match (device.addr() / SLOT_STRIDE).checked_sub(1) {
        Some(slot) => gpu_folder.join(format!("mig{slot}")),
        None => gpu_folder,
    };
    if folder.exists() { Ok(folder) } else { Err(NOT_FOUND) }
}

/// Returns the handle with this number, if its device exists and is not lost.
fn checked_handle(number: usize) -> Outcome<nvmlDevice_t> {
    let device = ptr::without_provenance_mut(number);
    device_folder(device)?;
    Ok(device)
}

pub fn gpu_handle(index: usize) -> Outcome<nvmlDevice_t> {
    checked_handle(index + 1)
}

pub fn mig_handle(gpu: nvmlDevice_t, slot: usize) -> Outcome<nvmlDevice_t> {
    checked_handle(gpu.addr() + SLOT_STRIDE * (slot + 1))
}

pub fn find_gpu(uuid: &str) -> Outcome<nvmlDevice_t> {
    let mut gpus = (1..SLOT_STRIDE).flat_map(checked_handle);
    gpus.find(|gpu| read::<String>(*gpu, "uuid").is_ok_and(|text| text == uuid)).ok_or(NOT_FOUND)
}

/// Reads one of a device's files. Without that file, the device does not support the query.
pub fn read<T: FromStr>(device: nvmlDevice_t, file: &str) -> Outcome<T> {
    let text = fs::read_to_string(device_folder(device)?.join(file)).map_err(|_| NOT_SUPPORTED)?;
    text.trim().parse().map_err(|_| NOT_SUPPORTED)
}

pub fn cuda_version() -> i32 {
    let text = fs::read_to_string(root().join("cuda")).ok();
    text.and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_CUDA_VERSION)
}

/// Whether both devices have this file, with the same text in it.
pub fn have_same(first: nvmlDevice_t, second: nvmlDevice_t, file: &str) -> bool {
    read::<String>(first, file).is_ok_and(|text| read(second, file) == Ok(text))
}

/// How much of a device one process uses.
pub struct ProcessUse {
    pub pid: u32,
    /// This is a percentage in the folder `busy`, and a number of bytes in the others.
    pub amount: u64,
}

/// Reads a device's folder that has one file for each process, and skips the processes that have
/// ended. A missing folder has no processes.
pub fn read_processes(device: nvmlDevice_t, folder: &str) -> Outcome<Vec<ProcessUse>> {
    match fs::read_dir(device_folder(device)?.join(folder)) {
        Ok(files) => Ok(files.flatten().filter_map(read_living_process).collect()),
        Err(_) => Ok(Vec::new()),
    }
}

fn read_living_process(file: fs::DirEntry) -> Option<ProcessUse> {
    let pid: u32 = file.file_name().to_str()?.parse().ok()?;
    let is_zombie = fs::read_to_string(format!("/proc/{pid}/status")).ok()?.contains("State:\tZ");
    if is_zombie {
        return None;
    }
    let amount = fs::read_to_string(file.path()).ok()?.trim().parse().ok()?;
    Some(ProcessUse { pid, amount })
}
