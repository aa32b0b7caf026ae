//! The library that a pod with a fraction of a GPU preloads. It stands between the pod's programs
//! and NVIDIA's driver.
//!
//! A *hook* is a wrapper for one of the driver's functions. Under *time slicing*, pods take turns
//! on a GPU, and a *lease* is one turn. Under *swap*, the agent moves a process's GPU memory out to
//! host memory when another pod needs the GPU.
//!
//! | Module | Job |
//! |---|---|
//! | [`look_up`] | Hands out the hooks in [`calls`] to whoever asks for the driver's functions |
//! | [`memory`], [`ledger`] | Keep the pod's total GPU memory within its limit |
//! | [`link`] | Talks to the agent, under time slicing and swap |
//! | [`lease`], [`launches`] | Launch kernels only while the pod has a lease |
//! | [`activity`] | Tells the agent that the program is using the driver, under swap |
//!
//! `build.rs` compiles the library by itself. It uses no standard library and names no version of
//! any C function, so that it loads beside a C library older than the one it was built with.

#![no_std]
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "it is called as C, and calls only C")]

extern crate alloc;

mod activity;
mod arrays;
mod calls;
mod driver;
mod launches;
mod lease;
mod ledger;
mod link;
mod look_up;
mod memory;
mod process;
mod sync;
mod sys;
mod terms;
pub mod wire;

use terms::Mode;

/// The entry point when the dynamic loader is given the library as a program. The agent does that
/// to find out whether the library works in an image. The exit status is zero if it does.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allot_try_loading() -> ! {
    extern "C" fn check_and_exit() -> ! {
        let has_what_it_needs = match terms::mode() {
            None => false,
            Some(Mode::Limits) => true,
            Some(Mode::TimeSlicing { .. } | Mode::Swap) => link::lock().can_reach_socket,
        };
        let works = has_what_it_needs && look_up::real_dlsym() != 0;
        sys::_exit(if works { 0 } else { 1 })
    }
    // A call needs a stack that is aligned to 16 bytes.
    core::arch::naked_asm!("and rsp, -16", "call {}", sym check_and_exit)
}

/// The allocator and the panic handler, which a `no_std` library must provide. Cargo also builds
/// these sources for the linter, and the standard library then provides all this.
#[cfg(panic = "abort")]
mod freestanding {
    use core::alloc::{GlobalAlloc, Layout};

    use crate::sys;

    #[global_allocator]
    static HEAP: Heap = Heap;

    struct Heap;

    // SAFETY: nothing in this library needs more than the 16-byte alignment that `malloc` gives.
    unsafe impl GlobalAlloc for Heap {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            sys::malloc(layout.size())
        }

        unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
            unsafe { sys::free(block) }
        }
    }

    // The precompiled `alloc` crate refers to these symbols, although nothing here unwinds. They
    // are hidden, because exported ones would take the place of the program's own.
    core::arch::global_asm!(
        ".globl rust_eh_personality, _Unwind_Resume",
        ".hidden rust_eh_personality, _Unwind_Resume",
        "rust_eh_personality:",
        "_Unwind_Resume: ud2",
    );

    #[panic_handler]
    fn abort_on_panic(_: &core::panic::PanicInfo) -> ! {
        sys::abort()
    }
}
