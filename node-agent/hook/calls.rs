//! The hooks: wrappers for functions of NVIDIA's driver, which this library exports under the
//! driver's own names.
//!
//! In the body of each hook, `real` is a closure that calls the driver's function with the
//! arguments that the hook was given. A name that ends in `_ptsz` is the variant of a function in
//! which stream zero means the calling thread's own stream.

#![allow(non_snake_case, reason = "these are the driver's names")]

use core::{ffi::c_char, ptr};

use crate::{
    activity,
    arrays::{Descriptor2d, Descriptor3d},
    driver::{self, Real, SUCCESS, Status},
    lease,
    look_up::{self, Hook},
    memory::{self, Allocation, Kind},
    terms::{self, Gpu, Mode},
};

/// Defines the hooks, and lists them in `HOOKS`. Each entry has a name, the version of CUDA that
/// introduced the function (or 0 for NVML's), the arguments and a body.
macro_rules! hooks {
    ($real:ident; $($name:ident $since:literal ($($argument:ident: $kind:ty),*) $body:block)*) => {
        $(
            mod $name {
                pub static REAL: super::Real = super::Real::named(concat!(stringify!($name), "\0"));
            }

            #[unsafe(no_mangle)]
            #[allow(unused_unsafe)]
            pub unsafe extern "C" fn $name($($argument: $kind),*) -> Status {
                activity::note_call();
                let $real = || unsafe {
                    $name::REAL.call(|function: extern "C" fn($($kind),*) -> Status| {
                        function($($argument),*)
                    })
                };
                unsafe { $body }
            }
        )*

        pub static HOOKS: &[Hook] =
            &[$(Hook { real: &$name::REAL, since_version: $since, address: $name as *const () }),*];
    };
}

hooks! {
    real;

    // Looking up functions.

    cuGetProcAddress 11030 (name: *const c_char, found: *mut usize, version: i32, flags: u64) {
        look_up::replace_with_hook(real(), name, found)
    }
    cuGetProcAddress_v2 12000 (
        name: *const c_char, found: *mut usize, version: i32, flags: u64, symbol_status: usize
    ) {
        look_up::replace_with_hook(real(), name, found)
    }

    // Memory that belongs to a context.

    cuMemAlloc_v2 3020 (pointer: *mut u64, bytes: u64) {
        Allocation::in_context(Kind::Pointer, bytes).make(pointer, real)
    }
    cuMemAllocManaged 6000 (pointer: *mut u64, bytes: u64, flags: u32) {
        // The driver cannot swap managed memory out to the host. Refusing it here is better than
        // killing the pod later, when a neighbour needs the GPU.
        if terms::mode() == Some(Mode::Swap) {
            return driver::NOT_SUPPORTED;
        }
        Allocation::in_context(Kind::Pointer, bytes).make(pointer, real)
    }
    cuMemAllocPitch_v2 3020 (
        pointer: *mut u64, pitch: *mut u64, width_bytes: u64, height: u64, element_bytes: u32
    ) {
        let row_bytes = width_bytes.div_ceil(PITCH_BYTES).saturating_mul(PITCH_BYTES);
        Allocation::in_context(Kind::Pointer, row_bytes.saturating_mul(height)).make(pointer, real)
    }
    cuMemFree_v2 3020 (pointer: u64) {
        memory::free(Kind::Pointer, pointer, real)
    }

    // Memory that is allocated in a stream.

    cuMemAllocAsync 11020 (pointer: *mut u64, bytes: u64, stream: usize) {
        Allocation::in_stream(bytes, stream).make(pointer, real)
    }
    cuMemAllocAsync_ptsz 11020 (pointer: *mut u64, bytes: u64, stream: usize) {
        Allocation::in_stream(bytes, per_thread(stream)).make(pointer, real)
    }
    cuMemAllocFromPoolAsync 11020 (pointer: *mut u64, bytes: u64, pool: usize, stream: usize) {
        Allocation::in_stream(bytes, stream).make(pointer, real)
    }
    cuMemAllocFromPoolAsync_ptsz 11020 (pointer: *mut u64, bytes: u64, pool: usize, stream: usize) {
        Allocation::in_stream(bytes, per_thread(stream)).make(pointer, real)
    }
    cuMemFreeAsync 11020 (pointer: u64, stream: usize) {
        memory::free(Kind::Pointer, pointer, real)
    }
    cuMemFreeAsync_ptsz 11020 (pointer: u64, stream: usize) {
        memory::free(Kind::Pointer, pointer, real)
    }

    // Physical memory that the program maps by itself.

    cuMemCreate 10020 (
        handle: *mut u64, bytes: u64, properties: *const AllocationProperties, flags: u64
    ) {
        let gpu = properties.as_ref().and_then(AllocationProperties::gpu);
        Allocation { kind: Kind::Handle, gpu, bytes, context: 0 }.make(handle, real)
    }
    cuMemRetainAllocationHandle 11000 (handle: *mut u64, address: u64) {
        on_success(real(), || memory::retain_handle(*handle, None))
    }
    cuMemMap 10020 (address: u64, bytes: u64, offset: u64, handle: u64, flags: u64) {
        on_success(real(), || memory::retain_handle(handle, Some(address)))
    }
    cuMemUnmap 10020 (address: u64, bytes: u64) {
        memory::unmap(address, bytes, real)
    }
    cuMemRelease 10020 (handle: u64) {
        memory::free(Kind::Handle, handle, real)
    }

    // Arrays.

    cuArrayCreate_v2 3020 (array: *mut u64, shape: *const Descriptor2d) {
        let bytes = shape.as_ref().map_or(0, Descriptor2d::bytes);
        Allocation::in_context(Kind::Array, bytes).make(array, real)
    }
    cuArray3DCreate_v2 3020 (array: *mut u64, shape: *const Descriptor3d) {
        let bytes = shape.as_ref().map_or(0, |shape| shape.bytes(1));
        Allocation::in_context(Kind::Array, bytes).make(array, real)
    }
    cuMipmappedArrayCreate 5000 (array: *mut u64, shape: *const Descriptor3d, levels: u32) {
        let bytes = shape.as_ref().map_or(0, |shape| shape.bytes(levels));
        Allocation::in_context(Kind::Array, bytes).make(array, real)
    }
    cuArrayDestroy 2000 (array: u64) {
        memory::free(Kind::Array, array, real)
    }
    cuMipmappedArrayDestroy 5000 (array: u64) {
        memory::free(Kind::Array, array, real)
    }

    // The end of a context, which frees its memory.

    cuCtxDestroy_v2 4000 (context: usize) {
        destroy_context(Some(context), real)
    }
    cuDevicePrimaryCtxReset 7000 (device: i32) {
        destroy_context(driver::primary_context(device), real)
    }
    cuDevicePrimaryCtxReset_v2 11000 (device: i32) {
        destroy_context(driver::primary_context(device), real)
    }
    cuDevicePrimaryCtxRelease 7000 (device: i32) {
        release_primary_context(device, real)
    }
    cuDevicePrimaryCtxRelease_v2 11000 (device: i32) {
        release_primary_context(device, real)
    }

    // Showing the pod's limit as the GPU's total memory.

    cuDeviceTotalMem_v2 3020 (total: *mut u64, device: i32) {
        on_success(real(), || show_limit(Gpu::of_device(device), ptr::null_mut(), total))
    }
    cuMemGetInfo_v2 3020 (free: *mut u64, total: *mut u64) {
        on_success(real(), || show_limit(Gpu::current(), free, total))
    }
    nvmlDeviceGetMemoryInfo 0 (device: usize, info: *mut NvmlMemory) {
        on_success(real(), || {
            let Some(gpu) = gpu_of_nvml_device(device) else { return };
            let total = gpu.limit_bytes;
            let free = memory::visible_free_bytes(gpu, (*info).free);
            *info = NvmlMemory { total, free, used: total - free };
        })
    }
    nvmlDeviceGetMemoryInfo_v2 0 (device: usize, info: *mut NvmlMemoryV2) {
        on_success(real(), || {
            let Some(gpu) = gpu_of_nvml_device(device) else { return };
            let version = (*info).version;
            let total = gpu.limit_bytes;
            let free = memory::visible_free_bytes(gpu, (*info).free);
            *info = NvmlMemoryV2 { version, total, reserved: 0, free, used: total - free };
        })
    }

    // Launches, which under time slicing need a lease: the pod's turn on the GPU.

    cuLaunchKernel 4000 (
        kernel: usize,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, arguments: usize, extra: usize
    ) {
        lease::launch(stream, real)
    }
    cuLaunchKernel_ptsz 7000 (
        kernel: usize,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, arguments: usize, extra: usize
    ) {
        lease::launch(per_thread(stream), real)
    }
    cuLaunchCooperativeKernel 9000 (
        kernel: usize,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, arguments: usize
    ) {
        lease::launch(stream, real)
    }
    cuLaunchCooperativeKernel_ptsz 9000 (
        kernel: usize,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, arguments: usize
    ) {
        lease::launch(per_thread(stream), real)
    }
    cuLaunchKernelEx 11060 (
        config: *const LaunchConfig, kernel: usize, arguments: usize, extra: usize
    ) {
        let stream = config.as_ref().map_or(0, |config| config.stream);
        lease::launch(stream, real)
    }
    cuLaunchKernelEx_ptsz 11060 (
        config: *const LaunchConfig, kernel: usize, arguments: usize, extra: usize
    ) {
        let stream = config.as_ref().map_or(0, |config| config.stream);
        lease::launch(per_thread(stream), real)
    }
    cuGraphLaunch 10000 (graph: usize, stream: usize) {
        lease::launch(stream, real)
    }
    cuGraphLaunch_ptsz 10000 (graph: usize, stream: usize) {
        lease::launch(per_thread(stream), real)
    }
}

/// The driver rounds each row of a pitched allocation up to a multiple of this.
const PITCH_BYTES: u64 = 512;

/// Translates the stream argument of a `_ptsz` function into one that any function understands.
fn per_thread(stream: usize) -> usize {
    const CU_STREAM_PER_THREAD: usize = 2;
    if stream == 0 { CU_STREAM_PER_THREAD } else { stream }
}

fn on_success(status: Status, action: impl FnOnce()) -> Status {
    if status == SUCCESS {
        action();
    }
    status
}

fn destroy_context(context: Option<usize>, real: impl FnOnce() -> Status) -> Status {
    lease::forget_launches();
    on_success(real(), || {
        if let Some(context) = context {
            memory::forget_context(context);
        }
    })
}

/// A primary context is destroyed only when its last reference is released.
fn release_primary_context(device: i32, real: impl FnOnce() -> Status) -> Status {
    let context = driver::primary_context(device);
    lease::forget_launches();
    on_success(real(), || {
        if let Some(context) = context
            && driver::primary_context(device).is_none()
        {
            memory::forget_context(context);
        }
    })
}

/// Replaces the driver's figures with the pod's. Either pointer may be null.
unsafe fn show_limit(gpu: Option<Gpu>, free: *mut u64, total: *mut u64) {
    let Some(gpu) = gpu else { return };
    if let Some(free) = unsafe { free.as_mut() } {
        *free = memory::visible_free_bytes(gpu, *free);
    }
    if let Some(total) = unsafe { total.as_mut() } {
        *total = gpu.limit_bytes;
    }
}

fn gpu_of_nvml_device(device: usize) -> Option<Gpu> {
    Gpu::with_uuid(driver::uuid_of_nvml_device(device)?)
}

/// NVML's `nvmlMemory_t`.
#[repr(C)]
pub struct NvmlMemory {
    total: u64,
    free: u64,
    used: u64,
}

/// NVML's `nvmlMemory_v2_t`.
#[repr(C)]
pub struct NvmlMemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// The first fields of `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
}

/// The first fields of `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    device: i32,
}

impl AllocationProperties {
    /// Returns `None` unless the memory is to be on one of the pod's GPUs.
    fn gpu(&self) -> Option<Gpu> {
        const CU_MEM_LOCATION_TYPE_DEVICE: u32 = 1;
        if self.location_type != CU_MEM_LOCATION_TYPE_DEVICE {
            return None;
        }
        Gpu::of_device(self.device)
    }
}
