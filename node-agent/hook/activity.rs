//! Notices when the program calls NVIDIA's driver at all. This matters only under swap, the mode in
//! which the agent moves a process's GPU memory out to host memory.
//!
//! The driver blocks every call from a process that is swapped out, so the agent must hear of any
//! call in order to bring the process back. Each of the driver's functions that has no hook (a
//! wrapper in this library) is therefore handed out as a stub, which sets a flag and jumps on to
//! the function.

use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::terms::{self, Mode};

/// This leaves plenty to spare, as CUDA 13 has some 700 functions.
const STUB_COUNT: usize = 2048;
const STUB_BYTES: usize = 16;

static HAS_CALLED: AtomicBool = AtomicBool::new(false);

/// The address that each stub jumps to, or zero while the stub is unused.
static TARGETS: [AtomicUsize; STUB_COUNT] = [const { AtomicUsize::new(0) }; STUB_COUNT];

#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    core::arch::naked_asm!(
        ".set allot_stub, 0",
        ".rept {count}",
        "mov byte ptr [rip + {flag}], 1",
        "jmp qword ptr [rip + {targets} + 8 * allot_stub]",
        // The two instructions take 7 and 6 bytes, and this padding makes that `STUB_BYTES`.
        ".byte 0xcc, 0xcc, 0xcc",
        ".set allot_stub, allot_stub + 1",
        ".endr",
        count = const STUB_COUNT,
        flag = sym HAS_CALLED,
        targets = sym TARGETS,
    )
}

/// Returns the address of a stub for the function. Outside swap, or if no stub is left, it returns
/// the function itself.
pub fn stub_for(function: usize) -> usize {
    if function == 0 || terms::mode() != Some(Mode::Swap) {
        return function;
    }
    for (index, target) in TARGETS.iter().enumerate() {
        let leads_to_function = match target.compare_exchange(0, function, SeqCst, SeqCst) {
            Ok(_) => true,
            Err(existing) => existing == function,
        };
        if leads_to_function {
            return stubs as *const () as usize + index * STUB_BYTES;
        }
    }
    function
}

/// Sets the flag that a stub would set. Every hook calls this.
pub fn note_call() {
    if !HAS_CALLED.load(SeqCst) {
        HAS_CALLED.store(true, SeqCst);
    }
}

/// Returns whether the driver has been called since this was last asked.
pub fn take() -> bool {
    HAS_CALLED.swap(false, SeqCst)
}
