//! Under swap: noticing that the program calls the driver at all.
//!
//! The driver holds up any call of a process that is swapped out, so the agent must hear of any call to bring it back. Each
//! function is therefore handed out as a stub, which sets a flag and jumps on.

use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::terms::{self, Mode};

/// CUDA 13 has some 700 functions.
const STUBS: usize = 2048;
const STUB_BYTES: usize = 16;

static HAS_CALLED: AtomicBool = AtomicBool::new(false);
static TARGETS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];

#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    core::arch::naked_asm!(
        ".set allot_stub, 0",
        ".rept {count}",
        "mov byte ptr [rip + {flag}], 1",
        "jmp qword ptr [rip + {targets} + 8 * allot_stub]",
        // With these, the 7 and 6 bytes of the instructions make 16.
        ".byte 0xcc, 0xcc, 0xcc",
        ".set allot_stub, allot_stub + 1",
        ".endr",
        count = const STUBS,
        flag = sym HAS_CALLED,
        targets = sym TARGETS,
    )
}

pub fn noting_calls_of(function: usize) -> usize {
    let leads_to_it = |target: &AtomicUsize| {
        target.compare_exchange(0, function, SeqCst, SeqCst).err().is_none_or(|own| own == function)
    };
    let stub = (function != 0 && terms::mode() == Some(Mode::Swap))
        .then(|| TARGETS.iter().position(leads_to_it));
    stub.flatten().map_or(function, |place| stubs as *const () as usize + place * STUB_BYTES)
}

pub fn note() {
    if !HAS_CALLED.load(SeqCst) {
        HAS_CALLED.store(true, SeqCst);
    }
}

/// Whether there was a call since the last time.
pub fn take() -> bool {
    HAS_CALLED.swap(false, SeqCst)
}
