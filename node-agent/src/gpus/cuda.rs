//! NVIDIA's CUDA driver. Only helpers load it, so that neither its hanging nor its crashing reaches the agent.

#![allow(unsafe_code, reason = "it calls a C library")]

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
};

use anyhow::Context;
use libloading::Library;

/// The first with `cuGetProcAddress`. Each function is asked for as it was then, or else as it first was.
const OLDEST: i32 = 11030;
const WITH_CHECKPOINTS: i32 = 12080;

pub const OUT_OF_MEMORY: u32 = 2;
pub const NO_DEVICE: u32 = 100;
pub const NOT_READY: u32 = 600;

#[derive(Debug, thiserror::Error)]
#[error("{function} gave {name}")]
pub struct Failure {
    function: &'static str,
    name: String,
    pub status: u32,
}

pub struct Cuda {
    look_up: extern "C" fn(*const c_char, &mut *const (), i32, u64) -> u32,
    _library: Library,
}

/// Each argument is an integer or a pointer, so on the processors that CUDA runs on each is passed in the same way.
type Function = unsafe extern "C" fn(
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
) -> u32;

impl Cuda {
    pub fn start() -> anyhow::Result<Self> {
        // SAFETY: it is NVIDIA's library, and this is the function's type in `cuda.h`.
        let cuda = unsafe {
            let library = Library::new("libcuda.so.1").context("the driver has no CUDA library")?;
            Self {
                look_up: *library.get(b"cuGetProcAddress\0").context("the driver is too old")?,
                _library: library,
            }
        };
        // SAFETY: it takes flags.
        unsafe { cuda.call("cuInit", &[0]) }.map(|()| cuda)
    }

    /// As the CUDA runtime does, so that a pod's hook library is tried in the way that matters.
    fn function(&self, name: &str) -> anyhow::Result<Function> {
        let (version, mut found) =
            (if name.starts_with("cuCheckpoint") { WITH_CHECKPOINTS } else { OLDEST }, ptr::null());
        let status = (self.look_up)(CString::new(name)?.as_ptr(), &mut found, version, 0);
        anyhow::ensure!(status == 0 && !found.is_null(), "the driver has no {name}");
        // SAFETY: in C's calling conventions a function passes over further arguments.
        Ok(unsafe { std::mem::transmute::<*const (), Function>(found) })
    }

    /// # Safety
    ///
    /// The arguments must be as `cuda.h` has them. Those that are left out are zero.
    pub unsafe fn call(&self, function: &'static str, arguments: &[usize]) -> anyhow::Result<()> {
        let [a, b, c, d, e, f, g, h, i, j, k] =
            std::array::from_fn(|place| arguments.get(place).copied().unwrap_or(0));
        match unsafe { self.function(function)?(a, b, c, d, e, f, g, h, i, j, k) } {
            0 => Ok(()),
            status => Err(Failure { function, name: self.name_of(status), status }.into()),
        }
    }

    /// For a function whose first argument is where it writes its answer.
    ///
    /// # Safety
    ///
    /// As for [`Self::call`], and the answer must be a `T`.
    pub unsafe fn get<T: Default>(
        &self,
        function: &'static str,
        further: &[usize],
    ) -> anyhow::Result<T> {
        let mut answer = T::default();
        unsafe { self.call(function, &[&[at(&mut answer)], further].concat()) }.map(|()| answer)
    }

    fn name_of(&self, status: u32) -> String {
        let mut name: *const c_char = ptr::null();
        // SAFETY: it writes the address of a constant text, or nothing.
        let named = self.function("cuGetErrorName").ok().and_then(|ask| unsafe {
            ask(status as usize, at(&mut name), 0, 0, 0, 0, 0, 0, 0, 0, 0);
            name.as_ref().map(|first| CStr::from_ptr(first).to_string_lossy().into_owned())
        });
        named.unwrap_or_else(|| format!("the error {status}"))
    }
}

pub fn at<T: ?Sized>(value: &mut T) -> usize {
    ptr::from_mut(value).expose_provenance()
}

pub fn is_status(error: &anyhow::Error, status: u32) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.status == status)
}
