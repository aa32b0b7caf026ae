//! Programs seldom link to the driver. They ask `dlsym` for `cuGetProcAddress`, and that for all the rest.
//!
//! Both are asked as usual, and an answer is replaced only if it is the very function that a hook stands for. So a version
//! of a call that is not known here, or a namesake in another library, passes through.

use alloc::ffi::CString;
use core::{
    ffi::c_char,
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    activity,
    calls::HOOKS,
    driver::{self, Real, SUCCESS, Status},
    sys, terms,
};

pub struct Hook {
    pub real: &'static Real,
    /// The version of CUDA for which `cuGetProcAddress` gives this one.
    pub since: i32,
    pub own: *const (),
}

// SAFETY: the pointer is to a function.
unsafe impl Sync for Hook {}

const NEXT: isize = -1;
const DEFAULT: isize = 0;

pub fn real_dlsym() -> usize {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    if REAL.load(Relaxed) == 0 {
        REAL.store(
            unsafe { sys::dlvsym(NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) },
            Relaxed,
        );
    }
    REAL.load(Relaxed)
}

pub unsafe fn ask_real_dlsym(handle: usize, name: *const c_char) -> usize {
    unsafe {
        mem::transmute::<usize, extern "C" fn(usize, *const c_char) -> usize>(real_dlsym())(
            handle, name,
        )
    }
}

/// The real one goes by its return address to find the next library, so it must be jumped to and not called.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlsym(handle: isize, name: *const c_char) -> usize {
    core::arch::naked_asm!(
        "push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax", sym choose_dlsym
    )
}

/// A search without a handle comes upon this library's exports by itself.
unsafe extern "C" fn choose_dlsym(handle: isize, name: *const c_char) -> usize {
    let name = unsafe { sys::text(name) };
    let may_be_drivers = ![NEXT, DEFAULT].contains(&handle)
        && (name.starts_with(b"cu") || name.starts_with(b"nvml"));
    if may_be_drivers { hooked_dlsym as *const () as usize } else { real_dlsym() }
}

unsafe extern "C" fn hooked_dlsym(handle: usize, name: *const c_char) -> usize {
    let (found, text) = unsafe { (ask_real_dlsym(handle, name), sys::text(name)) };
    if found == 0 || found != unsafe { driver::exported(name, driver::IF_LOADED) } {
        return found;
    }
    match HOOKS.iter().find(|hook| hook.real.name().as_bytes() == text) {
        Some(hook) => hook.own as usize,
        // Functions are such as `cuInit`, and the debugger's variables such as `cudbgIpcFlag`.
        None if text.get(2).is_some_and(u8::is_ascii_uppercase) => activity::noting_calls_of(found),
        None => found,
    }
}

/// After the real `cuGetProcAddress`, which takes names without their suffixes.
pub unsafe fn replace(status: Status, name: *const c_char, found: *mut usize) -> Status {
    let Some(found) = unsafe { found.as_mut() }.filter(|found| status == SUCCESS && **found != 0)
    else {
        return status;
    };
    let name = unsafe { sys::text(name) };
    let stands_for_it = |hook: &&Hook| {
        let own = hook.real.name();
        // A driver may give out other addresses than it exports.
        let given =
            || driver::function(&CString::new(name).ok()?, hook.since, own.ends_with("_ptsz"));
        own.split('_').next().map(str::as_bytes) == Some(name)
            && hook.real.address().is_some_and(|real| real == *found || given() == Some(*found))
    };
    if terms::get().is_some() {
        *found = HOOKS
            .iter()
            .find(stands_for_it)
            .map_or_else(|| activity::noting_calls_of(*found), |hook| hook.own as usize);
    }
    status
}
