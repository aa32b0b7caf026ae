//! What the library needs of the C library and of Linux on x86-64, and locks made of that.

use alloc::{boxed::Box, ffi::CString};
use core::{
    cell::UnsafeCell,
    ffi::{CStr, c_char},
    ops::{Deref, DerefMut},
    ptr,
    sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst},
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

const INTERRUPTED: isize = -4;

/// The result, or minus the error's number. Unlike the C library's calls, it leaves the program's `errno` alone.
pub unsafe fn system_call(number: usize, [a, b, c, d]: [usize; 4]) -> isize {
    loop {
        let result: isize;
        unsafe {
            core::arch::asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
                in("r10") d, in("r8") 0, in("r9") 0, lateout("rcx") _, lateout("r11") _, options(nostack));
        }
        if result != INTERRUPTED {
            return result;
        }
    }
}

pub fn address<T: ?Sized>(value: *const T) -> usize {
    value.expose_provenance()
}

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

pub const CLOSE_ON_EXEC: usize = 0o2000000;

/// It can be closed without a lock, as it must be in the child of a fork. Dropping it does not close it.
pub struct Descriptor(AtomicI32);

impl Descriptor {
    pub const fn closed() -> Self {
        Self(AtomicI32::new(-1))
    }

    pub fn open(&self, path: &CString, flags: usize) {
        self.set(unsafe {
            system_call(call::OPEN, [address(path.as_ptr()), flags | CLOSE_ON_EXEC, 0, 0])
        });
    }

    pub fn set(&self, result: isize) {
        self.0.store(result as i32, SeqCst);
    }

    pub fn number(&self) -> i32 {
        self.0.load(SeqCst)
    }

    /// A system call whose first argument it is.
    pub unsafe fn call(&self, number: usize, [b, c, d]: [usize; 3]) -> isize {
        unsafe { system_call(number, [self.number() as usize, b, c, d]) }
    }

    pub fn close(&self) {
        unsafe { system_call(call::CLOSE, [self.0.swap(-1, SeqCst) as usize, 0, 0, 0]) };
    }
}

pub fn now() -> Duration {
    let mut time = [0; 2];
    clock_gettime(1, &mut time);
    Duration::new(time[0] as u64, time[1] as u32)
}

/// The thread takes none of the program's signals.
pub fn spawn(run: extern "C" fn(usize)) -> bool {
    const SET_MASK: i32 = 2;
    let mut before = [0; 16];
    pthread_sigmask(SET_MASK, &[u64::MAX; 16], &mut before);
    let status = pthread_create(&mut 0, 0, run, 0);
    pthread_sigmask(SET_MASK, &before, &mut [0; 16]);
    status == 0
}

pub unsafe fn text<'a>(from: *const c_char) -> &'a [u8] {
    if from.is_null() { &[] } else { unsafe { CStr::from_ptr(from) }.to_bytes() }
}

/// Made when first needed, and never freed. Threads that race may each make one, and all get the same.
pub struct Once<T>(AtomicPtr<T>);

impl<T: Sync> Once<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self, make: impl FnOnce() -> T) -> &'static T {
        if self.0.load(SeqCst).is_null() {
            self.0
                .compare_exchange(ptr::null_mut(), Box::into_raw(Box::new(make())), SeqCst, SeqCst)
                .ok();
        }
        unsafe { &*self.0.load(SeqCst) }
    }

    /// Only while there is no other thread.
    pub unsafe fn forget(&self) -> Option<&'static T> {
        unsafe { self.0.swap(ptr::null_mut(), SeqCst).as_ref() }
    }
}

/// Returns when woken or after the time, and at once if the word is not as expected.
fn sleep_on(word: &AtomicU32, expected: u32, at_most: Duration) {
    let time = [at_most.as_secs(), at_most.subsec_nanos().into()];
    unsafe { system_call(call::FUTEX, [address(word), 128, expected as usize, address(&time)]) };
}

fn wake_all(word: &AtomicU32) {
    unsafe { system_call(call::FUTEX, [address(word), 129, i32::MAX as usize, 0]) };
}

/// A mutex with a condition variable.
#[derive(Default)]
pub struct Monitor<T> {
    /// 0 is free, 1 is held, and 2 is held and waited for.
    lock: AtomicU32,
    changes: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the one guard.
unsafe impl<T: Send> Sync for Monitor<T> {}

pub struct Guard<'a, T>(&'a Monitor<T>);

impl<T> Monitor<T> {
    pub fn lock(&self) -> Guard<'_, T> {
        if self.lock.compare_exchange(0, 1, SeqCst, SeqCst).is_err() {
            while self.lock.swap(2, SeqCst) != 0 {
                sleep_on(&self.lock, 2, Duration::from_secs(60));
            }
        }
        Guard(self)
    }
}

impl<T> Guard<'_, T> {
    pub fn announce(&self) {
        self.0.changes.fetch_add(1, SeqCst);
        wake_all(&self.0.changes);
    }

    /// Lets go until the next announcement.
    pub fn wait(self, at_most: Duration) -> Self {
        let (monitor, seen) = (self.0, self.0.changes.load(SeqCst));
        drop(self);
        sleep_on(&monitor.changes, seen, at_most);
        monitor.lock()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        if self.0.lock.swap(0, SeqCst) == 2 {
            wake_all(&self.0.lock);
        }
    }
}
