//! Calls NVIDIA's CUDA driver. Only helper processes load it, so that a hang or a crash in it does
//! not reach the agent.

#![allow(unsafe_code, reason = "it calls a C library")]

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
};

use anyhow::Context;
use libloading::Library;

/// CUDA 11.3 is the first version with `cuGetProcAddress`. Each function is requested with the
/// signature that it had then, or in the version that introduced it.
const BASE_VERSION: i32 = 11030;

/// CUDA 12.8 introduced the checkpoint functions.
const CHECKPOINT_VERSION: i32 = 12080;

// These are values of `CUresult`.
const SUCCESS: u32 = 0;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NO_DEVICE: u32 = 100;
pub const NOT_READY: u32 = 600;

#[derive(Debug, thiserror::Error)]
#[error("{function} gave {status_name}")]
pub struct Failure {
    function: &'static str,
    status_name: String,
    pub status: u32,
}

pub struct Cuda {
    get_proc_address: extern "C" fn(*const c_char, &mut *const (), i32, u64) -> u32,
    _library: Library,
}

/// One type stands for every function of the driver. All their arguments are integers or pointers,
/// which are passed in the same way on the processors that CUDA runs on.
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
    /// Loads and initializes the driver.
    pub fn start() -> anyhow::Result<Self> {
        // SAFETY: this is NVIDIA's library, and the field has the function's type in `cuda.h`.
        let cuda = unsafe {
            let library = Library::new("libcuda.so.1").context("the driver has no CUDA library")?;
            let get_proc_address =
                *library.get(b"cuGetProcAddress\0").context("the driver is too old")?;
            Self { get_proc_address, _library: library }
        };
        // SAFETY: `cuInit` takes only flags.
        unsafe { cuda.call("cuInit", &[0]) }?;
        Ok(cuda)
    }

    /// Looks a function up as the CUDA runtime does, so that the self-test exercises the hook
    /// library, which intercepts a pod's calls to the driver, in the way that real programs do.
    fn function(&self, name: &str) -> anyhow::Result<Function> {
        let version =
            if name.starts_with("cuCheckpoint") { CHECKPOINT_VERSION } else { BASE_VERSION };
        let mut found = ptr::null();
        let status = (self.get_proc_address)(CString::new(name)?.as_ptr(), &mut found, version, 0);
        anyhow::ensure!(status == SUCCESS && !found.is_null(), "the driver has no {name}");
        // SAFETY: under C's calling conventions, a function ignores any extra arguments.
        Ok(unsafe { std::mem::transmute::<*const (), Function>(found) })
    }

    /// Calls a function of the driver. Arguments that are left out are zero.
    ///
    /// # Safety
    ///
    /// The arguments must be as `cuda.h` specifies them.
    pub unsafe fn call(&self, function: &'static str, arguments: &[usize]) -> anyhow::Result<()> {
        let [a, b, c, d, e, f, g, h, i, j, k] =
            std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        let status = unsafe { self.function(function)?(a, b, c, d, e, f, g, h, i, j, k) };
        if status == SUCCESS {
            return Ok(());
        }
        let status_name = self.name_of(status).unwrap_or_else(|| format!("the error {status}"));
        Err(Failure { function, status_name, status }.into())
    }

    /// Calls a function whose first argument is where it writes its result, and returns that
    /// result.
    ///
    /// # Safety
    ///
    /// The other arguments must be as `cuda.h` specifies them, and the result must be a `T`.
    pub unsafe fn get<T: Default>(
        &self,
        function: &'static str,
        other_arguments: &[usize],
    ) -> anyhow::Result<T> {
        let mut result = T::default();
        let arguments = [&[address_of(&mut result)], other_arguments].concat();
        unsafe { self.call(function, &arguments) }?;
        Ok(result)
    }

    fn name_of(&self, status: u32) -> Option<String> {
        let get_error_name = self.function("cuGetErrorName").ok()?;
        let mut name: *const c_char = ptr::null();
        // SAFETY: the function writes the address of a constant string, or nothing.
        unsafe {
            get_error_name(status as usize, address_of(&mut name), 0, 0, 0, 0, 0, 0, 0, 0, 0);
            if name.is_null() {
                return None;
            }
            Some(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }
}

/// Turns a reference into an argument for [`Cuda::call`].
pub fn address_of<T: ?Sized>(value: &mut T) -> usize {
    ptr::from_mut(value).expose_provenance()
}

/// Whether the error is a call's failure with this status.
pub fn is_status(error: &anyhow::Error, status: u32) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.status == status)
}
