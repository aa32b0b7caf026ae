//! Lazy initialization and a lock, built on atomics and futexes because there is no standard
//! library.

use alloc::boxed::Box;
use core::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    ptr,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use crate::sys::{address, call, system_call};

/// A value that is created at its first use, and never freed. Threads that race may each create
/// one, but all of them get the same.
pub struct Once<T>(AtomicPtr<T>);

impl<T: Sync> Once<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self, create: impl FnOnce() -> T) -> &'static T {
        if self.0.load(SeqCst).is_null() {
            let value = Box::into_raw(Box::new(create()));
            self.0.compare_exchange(ptr::null_mut(), value, SeqCst, SeqCst).ok();
        }
        unsafe { &*self.0.load(SeqCst) }
    }

    /// Makes the next use create a new value, and returns the old one. There must be no other
    /// thread.
    pub unsafe fn reset(&self) -> Option<&'static T> {
        unsafe { self.0.swap(ptr::null_mut(), SeqCst).as_ref() }
    }
}

/// Sleeps until woken or until the timeout. Returns at once if the word is not as expected.
fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    const FUTEX_WAIT_PRIVATE: usize = 128;
    let timespec = [timeout.as_secs(), timeout.subsec_nanos().into()];
    let arguments = [address(word), FUTEX_WAIT_PRIVATE, expected as usize, address(&timespec)];
    unsafe { system_call(call::FUTEX, arguments) };
}

fn futex_wake_all(word: &AtomicU32) {
    const FUTEX_WAKE_PRIVATE: usize = 129;
    unsafe { system_call(call::FUTEX, [address(word), FUTEX_WAKE_PRIVATE, i32::MAX as usize, 0]) };
}

// These are the states of a monitor's lock.
const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

/// A mutex with a condition variable.
#[derive(Default)]
pub struct Monitor<T> {
    state: AtomicU32,
    /// This counts the calls of [`Guard::notify_all`].
    notifications: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Monitor<T> {}

pub struct Guard<'a, T>(&'a Monitor<T>);

impl<T> Monitor<T> {
    pub fn lock(&self) -> Guard<'_, T> {
        if self.state.compare_exchange(FREE, HELD, SeqCst, SeqCst).is_err() {
            while self.state.swap(CONTENDED, SeqCst) != FREE {
                futex_wait(&self.state, CONTENDED, Duration::from_secs(60));
            }
        }
        Guard(self)
    }
}

impl<T> Guard<'_, T> {
    pub fn notify_all(&self) {
        self.0.notifications.fetch_add(1, SeqCst);
        futex_wake_all(&self.0.notifications);
    }

    /// Releases the lock until the next notification or the timeout, and then takes it again.
    pub fn wait(self, timeout: Duration) -> Self {
        let monitor = self.0;
        let seen = monitor.notifications.load(SeqCst);
        drop(self);
        futex_wait(&monitor.notifications, seen, timeout);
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
        if self.0.state.swap(FREE, SeqCst) == CONTENDED {
            futex_wake_all(&self.0.state);
        }
    }
}
