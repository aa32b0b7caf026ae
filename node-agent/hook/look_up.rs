//! Hands out the hooks, this library's wrappers for the functions of NVIDIA's driver, to programs
//! that look those functions up at run time.
//!
//! Programs seldom link to the driver. They ask `dlsym` for `cuGetProcAddress`, and ask that for
//! all the rest, so this library intercepts both. It asks the real function first, and replaces the
//! answer only if that is the very function that a hook stands for. A version of a function that is
//! unknown here, or a function of the same name in another library, therefore passes through.

use alloc::ffi::CString;
use core::{
    ffi::c_char,
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    activity,
    calls::HOOKS,
    driver::{self, Load, Real, SUCCESS, Status},
    sys, terms,
};

pub struct Hook {
    pub real: &'static Real,
    /// The version of CUDA for which `cuGetProcAddress` returns this variant of the function.
    pub since_version: i32,
    /// The address of the hook itself.
    pub address: *const (),
}

// SAFETY: the pointer is to a function.
unsafe impl Sync for Hook {}

const RTLD_NEXT: isize = -1;
const RTLD_DEFAULT: isize = 0;

/// Returns the address of the C library's `dlsym`, or zero if the C library is not glibc.
pub fn real_dlsym() -> usize {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    if REAL.load(Relaxed) == 0 {
        let found = unsafe { sys::dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) };
        REAL.store(found, Relaxed);
    }
    REAL.load(Relaxed)
}

pub unsafe fn call_real_dlsym(handle: usize, name: *const c_char) -> usize {
    type Dlsym = extern "C" fn(usize, *const c_char) -> usize;
    let function = unsafe { mem::transmute::<usize, Dlsym>(real_dlsym()) };
    function(handle, name)
}

/// Asks [`choose_dlsym`] which function should answer, and jumps to it. The real `dlsym` must be
/// jumped to and not called, because it uses its return address to resolve `RTLD_NEXT`.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlsym(handle: isize, name: *const c_char) -> usize {
    core::arch::naked_asm!(
        // The arguments are saved across the call. The third push only aligns the stack.
        "push rdi",
        "push rsi",
        "push rax",
        "call {}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        sym choose_dlsym
    )
}

unsafe extern "C" fn choose_dlsym(handle: isize, name: *const c_char) -> usize {
    let name = unsafe { sys::c_bytes(name) };
    // A search without a library's handle finds this library's exports without any help.
    let searches_one_library = handle != RTLD_NEXT && handle != RTLD_DEFAULT;
    let may_be_in_driver = name.starts_with(b"cu") || name.starts_with(b"nvml");
    if searches_one_library && may_be_in_driver {
        hooked_dlsym as *const () as usize
    } else {
        real_dlsym()
    }
}

unsafe extern "C" fn hooked_dlsym(handle: usize, name: *const c_char) -> usize {
    let found = unsafe { call_real_dlsym(handle, name) };
    if found == 0 || found != unsafe { driver::exported(name, Load::Never) } {
        return found;
    }
    let name = unsafe { sys::c_bytes(name) };
    if let Some(hook) = HOOKS.iter().find(|hook| hook.real.name().as_bytes() == name) {
        return hook.address as usize;
    }
    // Functions have names like `cuInit`, and the debugger's variables names like `cudbgIpcFlag`.
    let is_function = name.get(2).is_some_and(u8::is_ascii_uppercase);
    if is_function { activity::stub_for(found) } else { found }
}

/// Replaces the function that the real `cuGetProcAddress` has found with its hook. A function
/// without a hook may get a stub from [`activity::stub_for`].
pub unsafe fn replace_with_hook(status: Status, name: *const c_char, found: *mut usize) -> Status {
    let Some(found) = (unsafe { found.as_mut() }) else { return status };
    if status != SUCCESS || *found == 0 || terms::get().is_none() {
        return status;
    }
    let name = unsafe { sys::c_bytes(name) };
    *found = match HOOKS.iter().find(|hook| hook.stands_for(name, *found)) {
        Some(hook) => hook.address as usize,
        None => activity::stub_for(*found),
    };
    status
}

impl Hook {
    /// Whether this hook is for the function that `cuGetProcAddress` has found. `cuGetProcAddress`
    /// takes names without their suffixes, such as `_v2`.
    fn stands_for(&self, base_name: &[u8], found: usize) -> bool {
        let full_name = self.real.name();
        if full_name.split('_').next().map(str::as_bytes) != Some(base_name) {
            return false;
        }
        let Some(exported) = self.real.address() else { return false };
        if exported == found {
            return true;
        }
        // A driver may hand out other addresses than those that it exports.
        let Ok(base_name) = CString::new(base_name) else { return false };
        let is_per_thread = full_name.ends_with("_ptsz");
        driver::proc_address(&base_name, self.since_version, is_per_thread) == Some(found)
    }
}
