//! Denying devices in cgroup v2, which has no file for that and takes a small BPF program instead.
//!
//! The kernel runs the program at each access to a device, and permits the access if the program
//! returns 1. The constants and structures here are those of `linux/bpf.h`.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use nix::libc;

use super::DeviceNumber;

const BPF_PROG_LOAD: libc::c_long = 5;
const BPF_PROG_ATTACH: libc::c_long = 8;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
/// With this flag, the filters of the cgroups above and beneath apply as well.
const BPF_F_ALLOW_MULTI: u32 = 2;
const BPF_DEVCG_DEV_CHAR: i32 = 2;

// The opcodes. A skip jumps over as many instructions as its offset says.
const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
const EXIT: u8 = 0x95;

// The registers.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const SCRATCH: u8 = 2;

// The offsets of the context's three words. The first has the device's type in its low half.
const TYPE_OFFSET: i16 = 0;
const MAJOR_OFFSET: i16 = 4;
const MINOR_OFFSET: i16 = 8;

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

#[repr(C)]
struct LoadAttributes {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct AttachAttributes {
    cgroup: i32,
    program: i32,
    hook: u32,
    flags: u32,
}

fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction { code, registers, offset, value }
}

fn load(context_offset: i16) -> Instruction {
    instruction(LOAD_WORD, SCRATCH, CONTEXT, context_offset, 0)
}

fn return_with(value: i32) -> [Instruction; 2] {
    [instruction(SET, RESULT, 0, 0, value), instruction(EXIT, 0, 0, 0, 0)]
}

/// Returns a program that permits every device but these character devices.
fn program(denied: &[DeviceNumber]) -> Vec<Instruction> {
    const PERMIT: i32 = 1;
    const DENY: i32 = 0;
    let mut program = vec![
        load(TYPE_OFFSET),
        instruction(AND, SCRATCH, 0, 0, 0xffff),
        instruction(SKIP_IF_EQUAL, SCRATCH, 0, 2, BPF_DEVCG_DEV_CHAR),
    ];
    program.extend(return_with(PERMIT));
    // The numbers are loaded afresh for each device, which keeps the verifier's work linear in the
    // number of devices. Both skips lead to the next device.
    for device in denied {
        program.extend([
            load(MAJOR_OFFSET),
            instruction(SKIP_UNLESS_EQUAL, SCRATCH, 0, 4, device.major.cast_signed()),
            load(MINOR_OFFSET),
            instruction(SKIP_UNLESS_EQUAL, SCRATCH, 0, 2, device.minor.cast_signed()),
        ]);
        program.extend(return_with(DENY));
    }
    program.extend(return_with(PERMIT));
    program
}

/// Attaches a filter that denies these devices. It stays for as long as the cgroup does.
#[allow(unsafe_code, reason = "bpf(2) has no safe wrapper short of a whole BPF toolchain")]
pub fn attach(cgroup: &Path, denied: &[DeviceNumber]) -> io::Result<()> {
    fn bpf<T>(command: libc::c_long, arguments: &T) -> io::Result<libc::c_long> {
        // SAFETY: the kernel reads no more than the size given, and whatever `arguments` points at
        // outlives the call.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(arguments), size_of::<T>())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }
    let instructions = program(denied);
    let cgroup = File::open(cgroup)?;
    let load = LoadAttributes {
        kind: BPF_PROG_TYPE_CGROUP_DEVICE,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        licence: c"Apache-2.0".as_ptr() as u64,
    };
    let loaded = bpf(BPF_PROG_LOAD, &load)?;
    // SAFETY: the call has just returned this descriptor, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    let attach = AttachAttributes {
        cgroup: cgroup.as_raw_fd(),
        program: loaded.as_raw_fd(),
        hook: BPF_CGROUP_DEVICE,
        flags: BPF_F_ALLOW_MULTI,
    };
    bpf(BPF_PROG_ATTACH, &attach)?;
    Ok(())
}
