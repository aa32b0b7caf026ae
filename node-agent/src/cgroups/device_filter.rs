//! Denying devices in cgroup v2, which has no file for that: it takes a small BPF program.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use nix::libc;

use super::DeviceNumber;

const PROGRAM_LOAD: libc::c_long = 5;
const PROGRAM_ATTACH: libc::c_long = 8;
const DEVICE_PROGRAM: u32 = 15;
const DEVICE_HOOK: u32 = 6;
/// Filters above and beneath it apply as well.
const ALLOW_MULTIPLE: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    hook: u32,
    flags: u32,
}

fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction { code, registers, offset, value }
}

/// Register 1 points at three words: the access with the device's type in its low half, the major, and the minor.
fn program(denied: &[DeviceNumber]) -> Vec<Instruction> {
    let verdict =
        |allowed: bool| [instruction(SET, 0, 0, 0, allowed.into()), instruction(EXIT, 0, 0, 0, 0)];
    let mut program = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(SKIP_IF_EQUAL, 2, 0, 2, CHARACTER_DEVICE),
    ];
    program.extend(verdict(true));
    // The numbers are loaded afresh for each device, which keeps the verifier's work in line with their count.
    for device in denied {
        program.extend([
            instruction(LOAD_WORD, 2, 1, 4, 0),
            instruction(SKIP_UNLESS_EQUAL, 2, 0, 4, device.major.cast_signed()),
            instruction(LOAD_WORD, 2, 1, 8, 0),
            instruction(SKIP_UNLESS_EQUAL, 2, 0, 2, device.minor.cast_signed()),
        ]);
        program.extend(verdict(false));
    }
    program.extend(verdict(true));
    program
}

/// The filter stays for as long as the cgroup does.
#[allow(unsafe_code, reason = "bpf(2) has no safe wrapper short of a whole BPF toolchain")]
pub fn attach(cgroup: &Path, denied: &[DeviceNumber]) -> io::Result<()> {
    fn bpf<T>(command: libc::c_long, arguments: &T) -> io::Result<libc::c_long> {
        // SAFETY: the kernel reads no more than the size given, and whatever `arguments` points at outlives the call.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(arguments), size_of::<T>())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }
    let (instructions, cgroup) = (program(denied), File::open(cgroup)?);
    let (count, licence) = (instructions.len() as u32, c"Apache-2.0".as_ptr() as u64);
    let loaded = bpf(
        PROGRAM_LOAD,
        &Load { kind: DEVICE_PROGRAM, count, instructions: instructions.as_ptr() as u64, licence },
    )?;
    // SAFETY: the call has just returned this descriptor, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    let attach = Attach {
        cgroup: cgroup.as_raw_fd(),
        program: loaded.as_raw_fd(),
        hook: DEVICE_HOOK,
        flags: ALLOW_MULTIPLE,
    };
    bpf(PROGRAM_ATTACH, &attach).map(drop)
}
