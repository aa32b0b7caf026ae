//! The functions of the C library, and the system calls of Linux on x86-64, that the hook library
//! uses. The hook library is loaded into pods that share a GPU.

use alloc::ffi::CString;
use core::{
    ffi::{CStr, c_char},
    sync::atomic::{AtomicI32, Ordering::SeqCst},
    time::Duration,
};

unsafe extern "C" {
    #[cfg(panic = "abort")]
    pub safe fn malloc(bytes: usize) -> *mut u8;
    #[cfg(panic = "abort")]
    pub fn free(block: *mut u8);
    #[cfg(panic = "abort")]
    pub safe fn abort() -> !;
    pub safe fn _exit(status: i32) -> !;
    pub fn dlopen(name: *const c_char, flags: i32) -> usize;
    pub fn dlvsym(handle: isize, name: *const c_char, version: *const c_char) -> usize;
    pub safe fn dladdr(address: *const (), found: &mut [*const c_char; 4]) -> i32;
    pub safe fn dlerror() -> usize;
    pub safe fn __register_atfork(
        before: usize,
        in_parent: usize,
        in_child: extern "C" fn(),
        library: usize,
    ) -> i32;
    safe fn pthread_create(
        thread: &mut usize,
        attributes: usize,
        run: extern "C" fn(usize),
        argument: usize,
    ) -> i32;
    safe fn pthread_sigmask(how: i32, set: &[u64; 16], old: &mut [u64; 16]) -> i32;
    safe fn clock_gettime(clock: i32, time: &mut [i64; 2]) -> i32;
}

/// The numbers of the system calls.
pub mod call {
    pub const READ: usize = 0;
    pub const OPEN: usize = 2;
    pub const CLOSE: usize = 3;
    pub const POLL: usize = 7;
    pub const SOCKET: usize = 41;
    pub const CONNECT: usize = 42;
    pub const SEND: usize = 44;
    pub const RECEIVE: usize = 45;
    pub const FCNTL: usize = 72;
    pub const FLOCK: usize = 73;
    pub const FUTEX: usize = 202;
}

// These are flags for opening a file.
pub const READ_ONLY: usize = 0;
pub const CLOSE_ON_EXEC: usize = 0o2000000;

/// Makes a system call, and repeats it if a signal interrupts it. Returns its result, or the
/// negated number of its error. Unlike the C library's wrappers, this leaves the program's `errno`
/// alone.
pub unsafe fn system_call(number: usize, arguments: [usize; 4]) -> isize {
    const EINTR: isize = 4;
    loop {
        let result: isize;
        unsafe {
            core::arch::asm!(
                "syscall",
                inlateout("rax") number => result,
                in("rdi") arguments[0],
                in("rsi") arguments[1],
                in("rdx") arguments[2],
                in("r10") arguments[3],
                in("r8") 0,
                in("r9") 0,
                lateout("rcx") _,
                lateout("r11") _,
                options(nostack),
            );
        }
        if result != -EINTR {
            return result;
        }
    }
}

/// Turns a pointer into an argument for a system call.
pub fn address<T: ?Sized>(value: *const T) -> usize {
    value.expose_provenance()
}

/// A file descriptor, which is negative while closed. It can be closed without a lock, as it must
/// be in the child of a fork. Dropping it does not close it.
pub struct Descriptor(AtomicI32);

impl Descriptor {
    pub const fn closed() -> Self {
        Self(AtomicI32::new(-1))
    }

    /// If the file cannot be opened, the descriptor stays closed and every call on it fails.
    pub fn open(&self, path: &CString, flags: usize) {
        let arguments = [address(path.as_ptr()), flags | CLOSE_ON_EXEC, 0, 0];
        self.set(unsafe { system_call(call::OPEN, arguments) });
    }

    /// Stores the result of a system call that returns a descriptor.
    pub fn set(&self, result: isize) {
        self.0.store(result as i32, SeqCst);
    }

    pub fn number(&self) -> i32 {
        self.0.load(SeqCst)
    }

    /// Makes a system call whose first argument is this descriptor.
    pub unsafe fn call(&self, number: usize, [second, third, fourth]: [usize; 3]) -> isize {
        unsafe { system_call(number, [self.number() as usize, second, third, fourth]) }
    }

    pub fn close(&self) {
        let number = self.0.swap(-1, SeqCst);
        unsafe { system_call(call::CLOSE, [number as usize, 0, 0, 0]) };
    }
}

pub fn now() -> Duration {
    const CLOCK_MONOTONIC: i32 = 1;
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC, &mut time);
    let [seconds, nanoseconds] = time;
    Duration::new(seconds as u64, nanoseconds as u32)
}

/// Starts a thread, and returns whether that worked. The thread inherits a mask that blocks every
/// signal, so that it never receives a signal that is meant for the program.
pub fn spawn(run: extern "C" fn(usize)) -> bool {
    const SIG_SETMASK: i32 = 2;
    let mut previous_mask = [0; 16];
    pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut previous_mask);
    let status = pthread_create(&mut 0, 0, run, 0);
    pthread_sigmask(SIG_SETMASK, &previous_mask, &mut [0; 16]);
    status == 0
}

/// Returns the bytes of a C string, or none for a null pointer.
pub unsafe fn c_bytes<'a>(string: *const c_char) -> &'a [u8] {
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}
