//! The library that a fractional pod preloads. It stands between the pod's programs and NVIDIA's driver.
//!
//! | Module | Job |
//! |---|---|
//! | [`look_up`] | Hands out the functions of [`calls`] to whoever asks for the driver's |
//! | [`memory`], [`ledger`] | Keep the pod's processes together within its limit |
//! | [`link`], [`turn`], [`activity`] | Do as the agent says, under time slicing and swap |
//!
//! `build.rs` compiles it alone. It uses no standard library and names no version of any C function, so that it loads
//! beside a C library that is older than the one it was built with.

#![no_std]
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "it is called as C, and calls only C")]

extern crate alloc;

mod activity;
mod calls;
mod driver;
mod launches;
mod ledger;
mod link;
mod look_up;
mod memory;
mod process;
mod sys;
mod terms;
mod turn;
pub mod wire;

/// Where the dynamic loader starts when it is given the library as a program, which is how the agent tries an image.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allot_try_loading() -> ! {
    extern "C" fn end() -> ! {
        let works =
            terms::mode().is_some_and(|mode| mode == terms::Mode::Limits || link::get().has_way);
        sys::_exit((look_up::real_dlsym() == 0 || !works).into())
    }
    core::arch::naked_asm!("and rsp, -16", "call {}", sym end)
}

/// Cargo builds it too, for the linter, and then the standard library has these.
#[cfg(panic = "abort")]
mod freestanding {
    use core::alloc::{GlobalAlloc, Layout};

    use crate::sys;

    #[global_allocator]
    static HEAP: Heap = Heap;

    struct Heap;

    // SAFETY: nothing here is aligned to more than the 16 bytes that `malloc` gives.
    unsafe impl GlobalAlloc for Heap {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            sys::malloc(layout.size())
        }

        unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
            unsafe { sys::free(block) }
        }
    }

    // The compiled `alloc` names these, though nothing unwinds. Exported, they would take the place of the program's own.
    core::arch::global_asm!(
        ".globl rust_eh_personality, _Unwind_Resume",
        ".hidden rust_eh_personality, _Unwind_Resume",
        "rust_eh_personality:",
        "_Unwind_Resume: ud2",
    );

    #[panic_handler]
    fn give_up(_: &core::panic::PanicInfo) -> ! {
        sys::abort()
    }
}
