//! CUDA's status codes. Each constant has the value of the `CUDA_ERROR_` constant of that name.

/// The result of a driver call. An error is one of the codes below.
pub type Outcome<T = ()> = Result<T, u32>;

pub const SUCCESS: u32 = 0;
pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_CONTEXT: u32 = 201;
pub const ILLEGAL_STATE: u32 = 401;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const NOT_SUPPORTED: u32 = 801;
pub const STREAM_CAPTURE_INVALIDATED: u32 = 901;
