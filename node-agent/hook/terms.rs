//! What the pod may have. It is read from beside the library, so it does not depend on any variable being passed on.

use alloc::{ffi::CString, vec, vec::Vec};
use core::{ptr, str, time::Duration};

use crate::{
    driver,
    sys::{self, Descriptor, Once, address, call},
    wire,
};

/// Enough for the 64 GPUs that a pod can have.
const MAX_BYTES: usize = 8192;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Limits,
    Turns { idle_after: Duration },
    Swap,
}

pub struct Terms {
    pub mode: Mode,
    /// Each one's UUID and limit.
    gpus: Vec<(u128, u64)>,
}

#[derive(Clone, Copy)]
pub struct Gpu {
    pub place: u32,
    pub limit: u64,
}

/// Without them, every call passes through.
pub fn get() -> Option<&'static Terms> {
    static TERMS: Once<Option<Terms>> = Once::new();
    TERMS.get(read).as_ref()
}

pub fn mode() -> Option<Mode> {
    get().map(|terms| terms.mode)
}

pub fn beside_library(name: &str) -> CString {
    // The first call, for the terms, takes the loader's lock. Later ones may be under another.
    static FOLDER: Once<Vec<u8>> = Once::new();
    let folder = FOLDER.get(|| {
        let mut found = [ptr::null(); 4];
        sys::dladdr(beside_library as *const (), &mut found);
        let own = unsafe { sys::text(found[0]) };
        own[..own.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1)].to_vec()
    });
    CString::new([folder, name.as_bytes()].concat()).unwrap_or_default()
}

fn read() -> Option<Terms> {
    let (file, mut bytes) = (Descriptor::closed(), vec![0u8; MAX_BYTES]);
    file.open(&beside_library(wire::TERMS), 0);
    let length = unsafe { file.call(call::READ, [address(bytes.as_mut_ptr()), MAX_BYTES, 0]) };
    file.close();
    let mut lines =
        str::from_utf8(&bytes[..usize::try_from(length).ok()?]).ok()?.lines().filter_map(|line| {
            let (word, number) = line.split_once(' ')?;
            Some((word, number.parse().ok()?))
        });
    let mode = match lines.next()? {
        (wire::LIMITS, _) => Mode::Limits,
        (wire::TURNS, milliseconds) => {
            Mode::Turns { idle_after: Duration::from_millis(milliseconds) }
        }
        (wire::SWAP, _) => Mode::Swap,
        _ => return None,
    };
    Some(Terms {
        mode,
        gpus: lines.map(|(uuid, limit)| (number_of(uuid.as_bytes()), limit)).collect(),
    })
}

/// Of a UUID as NVML writes it, `GPU-` and all.
pub fn number_of(uuid: &[u8]) -> u128 {
    let digits = uuid.iter().skip("GPU-".len()).filter_map(|byte| char::from(*byte).to_digit(16));
    digits.fold(0, |number, digit| number << 4 | u128::from(digit))
}

impl Gpu {
    pub fn with_uuid(uuid: u128) -> Option<Self> {
        let (place, (_, limit)) = (0..).zip(&get()?.gpus).find(|(_, (own, _))| *own == uuid)?;
        Some(Self { place, limit: *limit })
    }

    /// By its UUID, since a program may renumber its devices.
    pub fn of_device(device: i32) -> Option<Self> {
        Self::with_uuid(driver::uuid_of(device)?)
    }

    pub fn current() -> Option<Self> {
        Self::of_device(driver::current_device()?)
    }
}
