//! The driver's own functions, and the few that the library calls for itself.

use core::{
    ffi::{CStr, c_char},
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{look_up, sys};

pub type Status = u32;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NOT_READY: Status = 600;
pub const NOT_SUPPORTED: Status = 801;

pub struct Real {
    /// With a NUL at its end.
    name: &'static str,
    address: AtomicUsize,
}

impl Real {
    pub const fn named(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    pub fn address(&self) -> Option<usize> {
        self.find(IF_LOADED)
    }

    fn find(&self, flags: i32) -> Option<usize> {
        if self.address.load(Relaxed) == 0 {
            self.address.store(unsafe { exported(self.name.as_ptr().cast(), flags) }, Relaxed);
        }
        Some(self.address.load(Relaxed)).filter(|address| *address != 0)
    }

    /// `F` is the type of the function. A program that has found a hook takes the driver to be loaded, so then it is.
    pub unsafe fn call<F: Copy>(&self, with: impl FnOnce(F) -> Status) -> Status {
        self.find(0)
            .map_or(NOT_INITIALIZED, |address| with(unsafe { mem::transmute_copy(&address) }))
    }
}

pub const IF_LOADED: i32 = 4;

/// Zero if the driver has no such symbol. Its library then stays loaded.
pub unsafe fn exported(name: *const c_char, flags: i32) -> usize {
    const LAZILY: i32 = 1;
    let library = if unsafe { sys::text(name) }.starts_with(b"nvml") {
        c"libnvidia-ml.so.1"
    } else {
        c"libcuda.so.1"
    };
    let found = match unsafe { sys::dlopen(library.as_ptr(), LAZILY | flags) } {
        0 => 0,
        handle => unsafe { look_up::ask_real_dlsym(handle, name) },
    };
    // Or the program would take the error for its own.
    sys::dlerror();
    found
}

macro_rules! real {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                pub static REAL: super::Real = super::Real::named(concat!(stringify!($name), "\0"));
            }

            #[allow(non_snake_case)]
            fn $name($($argument: $kind),*) -> Status {
                unsafe { $name::REAL.call(|real: extern "C" fn($($kind),*) -> Status| real($($argument),*)) }
            }
        )*
    };
}

real! {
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

fn answer<T: Default>(ask: impl FnOnce(&mut T) -> Status) -> Option<T> {
    let mut answer = T::default();
    (ask(&mut answer) == SUCCESS).then_some(answer)
}

pub fn current_context() -> usize {
    answer(cuCtxGetCurrent).unwrap_or(0)
}

pub fn current_device() -> Option<i32> {
    answer(cuCtxGetDevice)
}

pub fn uuid_of(device: i32) -> Option<u128> {
    answer(|uuid| cuDeviceGetUuid(uuid, device)).map(u128::from_be_bytes)
}

pub fn managed_uuid_of(device: usize) -> Option<u128> {
    let mut uuid = [0; 96];
    (nvmlDeviceGetUUID(device, &mut uuid, 96) == SUCCESS).then(|| crate::terms::number_of(&uuid))
}

/// If it is active.
pub fn primary_context(device: i32) -> Option<usize> {
    answer(|is_active| cuDevicePrimaryCtxGetState(device, &mut 0, is_active))
        .filter(|is_active| *is_active != 0)?;
    answer(|context| cuDevicePrimaryCtxRetain(context, device))
        .inspect(|_| _ = cuDevicePrimaryCtxRelease_v2(device))
}

pub fn function(name: &CStr, version: i32, is_per_thread: bool) -> Option<usize> {
    answer(|found| {
        cuGetProcAddress(name.as_ptr(), found, version, if is_per_thread { 2 } else { 1 })
    })
}

/// Whether what is given to the stream runs, and does not go into a graph.
pub fn runs_work(stream: usize) -> bool {
    answer(|status| cuStreamIsCapturing(stream, status)) == Some(0)
}

/// It marks a place in a stream.
pub struct Event(usize);

impl Event {
    /// Finding a function takes the loader's lock, which a library holds while its constructor launches kernels. So these are
    /// found before any lock of this library's is taken.
    pub fn find_functions() {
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
        const UNTIMED: u32 = 2;
        answer(|event| cuEventCreate(event, UNTIMED)).map(Self)
    }

    pub fn mark(&self, stream: usize) -> bool {
        cuEventRecord(self.0, stream) == SUCCESS
    }

    /// In the usual mode, asking would spoil a graph that another stream is capturing.
    pub fn is_ahead(&self) -> bool {
        const RELAXED: u32 = 2;
        let mut mode = RELAXED;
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
