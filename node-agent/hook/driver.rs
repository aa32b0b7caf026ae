//! Finds the real functions of NVIDIA's driver, and wraps the few that the library calls for its
//! own use.

use core::{
    ffi::{CStr, c_char},
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{look_up, sys, terms};

/// CUDA's `CUresult`, or NVML's `nvmlReturn_t`.
pub type Status = u32;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NOT_READY: Status = 600;
pub const NOT_SUPPORTED: Status = 801;

/// Whether looking for a function may load the driver's library.
#[derive(Clone, Copy)]
pub enum Load {
    IfNeeded,
    Never,
}

/// One of the driver's functions, whose address is found at its first use.
pub struct Real {
    /// The name ends in a NUL.
    name: &'static str,
    /// Zero until the function has been found.
    address: AtomicUsize,
}

impl Real {
    pub const fn named(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    /// Returns `None` if the driver is not loaded, or lacks the function.
    pub fn address(&self) -> Option<usize> {
        self.find(Load::Never)
    }

    fn find(&self, load: Load) -> Option<usize> {
        if self.address.load(Relaxed) == 0 {
            self.address.store(unsafe { exported(self.name.as_ptr().cast(), load) }, Relaxed);
        }
        match self.address.load(Relaxed) {
            0 => None,
            address => Some(address),
        }
    }

    /// Passes the function, whose type must be `F`, to `caller`. This loads the driver if need be,
    /// because a program that has found a hook (this library's wrapper for the function) assumes
    /// that the driver is loaded.
    pub unsafe fn call<F: Copy>(&self, caller: impl FnOnce(F) -> Status) -> Status {
        match self.find(Load::IfNeeded) {
            Some(address) => caller(unsafe { mem::transmute_copy(&address) }),
            None => NOT_INITIALIZED,
        }
    }
}

/// Returns the address of a symbol in the driver's library, or zero if there is none. The library's
/// handle is never closed, so the address stays valid.
pub unsafe fn exported(name: *const c_char, load: Load) -> usize {
    const RTLD_LAZY: i32 = 1;
    const RTLD_NOLOAD: i32 = 4;
    let is_nvml = unsafe { sys::c_bytes(name) }.starts_with(b"nvml");
    let library = if is_nvml { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
    let flags = match load {
        Load::IfNeeded => RTLD_LAZY,
        Load::Never => RTLD_LAZY | RTLD_NOLOAD,
    };
    let found = match unsafe { sys::dlopen(library.as_ptr(), flags) } {
        0 => 0,
        handle => unsafe { look_up::call_real_dlsym(handle, name) },
    };
    // This clears any error, which the program would otherwise blame on one of its own calls.
    sys::dlerror();
    found
}

/// Defines a Rust function for each of these functions of the driver.
macro_rules! real_functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                pub static REAL: super::Real = super::Real::named(concat!(stringify!($name), "\0"));
            }

            #[allow(non_snake_case)]
            fn $name($($argument: $kind),*) -> Status {
                unsafe {
                    $name::REAL.call(|function: extern "C" fn($($kind),*) -> Status| {
                        function($($argument),*)
                    })
                }
            }
        )*
    };
}

real_functions! {
    cuCtxGetCurrent(context: &mut usize);
    cuCtxGetDevice(device: &mut i32);
    cuDeviceGetUuid(uuid: &mut [u8; 16], device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, is_active: &mut i32);
    cuDevicePrimaryCtxRetain(context: &mut usize, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuEventCreate(event: &mut usize, flags: u32);
    cuEventDestroy_v2(event: usize);
    cuEventQuery(event: usize);
    cuEventRecord(event: usize, stream: usize);
    cuGetProcAddress(name: *const c_char, found: &mut usize, version: i32, flags: u64);
    cuStreamIsCapturing(stream: usize, status: &mut u32);
    cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    nvmlDeviceGetUUID(device: usize, uuid: &mut [u8; 96], length: u32);
}

/// Calls a function that writes its result through a pointer, and returns that result on success.
fn result_of<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Option<T> {
    let mut result = T::default();
    if call(&mut result) == SUCCESS { Some(result) } else { None }
}

/// Returns zero if the thread has no context.
pub fn current_context() -> usize {
    result_of(cuCtxGetCurrent).unwrap_or(0)
}

pub fn current_device() -> Option<i32> {
    result_of(cuCtxGetDevice)
}

pub fn uuid_of(device: i32) -> Option<u128> {
    result_of(|uuid| cuDeviceGetUuid(uuid, device)).map(u128::from_be_bytes)
}

pub fn uuid_of_nvml_device(device: usize) -> Option<u128> {
    let mut text = [0; 96];
    if nvmlDeviceGetUUID(device, &mut text, 96) != SUCCESS {
        return None;
    }
    Some(terms::parse_uuid(&text))
}

/// Returns the device's primary context, if it is active.
pub fn primary_context(device: i32) -> Option<usize> {
    let is_active = result_of(|is_active| cuDevicePrimaryCtxGetState(device, &mut 0, is_active))?;
    if is_active == 0 {
        return None;
    }
    // The driver names the context only to a caller that takes a reference to it.
    let context = result_of(|context| cuDevicePrimaryCtxRetain(context, device))?;
    cuDevicePrimaryCtxRelease_v2(device);
    Some(context)
}

/// Asks the real `cuGetProcAddress` for a function.
pub fn proc_address(name: &CStr, version: i32, is_per_thread: bool) -> Option<usize> {
    const LEGACY_STREAM: u64 = 1;
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    let flags = if is_per_thread { PER_THREAD_DEFAULT_STREAM } else { LEGACY_STREAM };
    result_of(|found| cuGetProcAddress(name.as_ptr(), found, version, flags))
}

/// Whether work that is given to the stream runs, rather than being captured into a graph.
pub fn runs_work(stream: usize) -> bool {
    const NOT_CAPTURING: u32 = 0;
    result_of(|status| cuStreamIsCapturing(stream, status)) == Some(NOT_CAPTURING)
}

/// A CUDA event, which marks a position in a stream.
pub struct Event(usize);

impl Event {
    /// Finds the functions that events need. This must be called before any of this library's locks
    /// is taken, or it could deadlock: finding a function takes the loader's lock, which another
    /// library holds while its constructor launches kernels.
    pub fn resolve_functions() {
        for function in [
            &cuCtxGetCurrent::REAL,
            &cuEventCreate::REAL,
            &cuEventDestroy_v2::REAL,
            &cuEventQuery::REAL,
            &cuEventRecord::REAL,
            &cuThreadExchangeStreamCaptureMode::REAL,
        ] {
            function.address();
        }
    }

    pub fn new() -> Option<Self> {
        const DISABLE_TIMING: u32 = 2;
        result_of(|event| cuEventCreate(event, DISABLE_TIMING)).map(Self)
    }

    /// Puts the event at the end of a stream, and returns whether that worked.
    pub fn record(&self, stream: usize) -> bool {
        cuEventRecord(self.0, stream) == SUCCESS
    }

    /// Whether some work before the event has yet to run.
    pub fn is_pending(&self) -> bool {
        // In the default capture mode, the query would spoil a graph that another stream is
        // capturing. The second exchange restores the thread's mode.
        const CAPTURE_MODE_RELAXED: u32 = 2;
        let mut mode = CAPTURE_MODE_RELAXED;
        cuThreadExchangeStreamCaptureMode(&mut mode);
        let status = cuEventQuery(self.0);
        cuThreadExchangeStreamCaptureMode(&mut mode);
        status == NOT_READY
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        cuEventDestroy_v2(self.0);
    }
}
