//! The pod's terms: how it shares its GPUs (the mode), and its memory limit on each. They are read
//! from a file beside this library, which is loaded into the pod's programs, so they do not depend
//! on an environment variable being passed on.

use alloc::{ffi::CString, vec, vec::Vec};
use core::{ptr, str, time::Duration};

use crate::{
    driver,
    sync::Once,
    sys::{self, Descriptor, READ_ONLY, address, call},
    wire,
};

/// This is enough for the 64 GPUs that a pod can have.
const MAX_FILE_BYTES: usize = 8192;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Limits,
    /// A process releases its lease, the right to launch kernels, after `idle_after` without work.
    TimeSlicing {
        idle_after: Duration,
    },
    Swap,
}

pub struct Terms {
    pub mode: Mode,
    /// Each GPU, with its UUID.
    gpus: Vec<(u128, Gpu)>,
}

/// One of the pod's GPUs.
#[derive(Clone, Copy)]
pub struct Gpu {
    /// The GPU's position in the terms, which identifies it in messages to the agent and in the
    /// ledger, the file that counts the pod's GPU memory.
    pub index: u32,
    pub limit_bytes: u64,
}

/// Returns `None` if the terms cannot be read. Every call then passes through to the driver.
pub fn get() -> Option<&'static Terms> {
    static TERMS: Once<Option<Terms>> = Once::new();
    TERMS.get(read).as_ref()
}

pub fn mode() -> Option<Mode> {
    get().map(|terms| terms.mode)
}

/// Returns the path of a file in the folder that the library was loaded from.
pub fn beside_library(name: &str) -> CString {
    // Finding the folder takes the loader's lock. A later caller may hold one of this library's
    // locks, and could then deadlock, so the folder is found once, when the terms are first read.
    static FOLDER: Once<Vec<u8>> = Once::new();
    let folder = FOLDER.get(|| {
        let mut info = [ptr::null(); 4];
        sys::dladdr(beside_library as *const (), &mut info);
        let path = unsafe { sys::c_bytes(info[0]) };
        let length = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        path[..length].to_vec()
    });
    // Neither part can contain a NUL.
    CString::new([folder, name.as_bytes()].concat()).unwrap_or_default()
}

fn read() -> Option<Terms> {
    let mut buffer = vec![0u8; MAX_FILE_BYTES];
    let file = Descriptor::closed();
    file.open(&beside_library(wire::TERMS), READ_ONLY);
    let length = unsafe { file.call(call::READ, [address(buffer.as_mut_ptr()), buffer.len(), 0]) };
    file.close();
    let text = str::from_utf8(&buffer[..usize::try_from(length).ok()?]).ok()?;

    let mut lines = text.lines().filter_map(parse_line);
    let mode = match lines.next()? {
        (wire::LIMITS, _) => Mode::Limits,
        (wire::TURNS, idle_ms) => Mode::TimeSlicing { idle_after: Duration::from_millis(idle_ms) },
        (wire::SWAP, _) => Mode::Swap,
        _ => return None,
    };
    let mut gpus = Vec::new();
    for (index, (uuid, limit_bytes)) in (0..).zip(lines) {
        gpus.push((parse_uuid(uuid.as_bytes()), Gpu { index, limit_bytes }));
    }
    Some(Terms { mode, gpus })
}

fn parse_line(line: &str) -> Option<(&str, u64)> {
    let (word, number) = line.split_once(' ')?;
    Some((word, number.parse().ok()?))
}

/// Parses a UUID as NVML writes it, with the prefix `GPU-`.
pub fn parse_uuid(text: &[u8]) -> u128 {
    let digits = text.iter().skip("GPU-".len()).filter_map(|byte| char::from(*byte).to_digit(16));
    digits.fold(0, |number, digit| number << 4 | u128::from(digit))
}

impl Gpu {
    /// Returns `None` for a GPU that is not in the terms, on which nothing is counted.
    pub fn with_uuid(uuid: u128) -> Option<Self> {
        let (_, gpu) = get()?.gpus.iter().find(|(listed, _)| *listed == uuid)?;
        Some(*gpu)
    }

    /// Finds a CUDA device by its UUID, because a program may renumber its devices.
    pub fn of_device(device: i32) -> Option<Self> {
        Self::with_uuid(driver::uuid_of(device)?)
    }

    pub fn current() -> Option<Self> {
        Self::of_device(driver::current_device()?)
    }
}
