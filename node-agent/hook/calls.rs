//! The driver's functions that the library stands in for. Each says what it adds to `real`, which makes the call as it came.

#![allow(non_snake_case, reason = "these are the driver's names")]

use core::ffi::c_char;

use crate::{
    activity,
    driver::{self, Real, SUCCESS, Status},
    look_up::{self, Hook},
    memory::{self, Kind, Wanted},
    terms::{self, Gpu, Mode},
    turn,
};

/// Each has its name, and the version of CUDA that brought it.
macro_rules! hooks {
    ($real:ident; $($name:ident $since:literal ($($argument:ident: $kind:ty),*) $body:block)*) => {
        $(
            mod $name {
                pub static REAL: super::Real = super::Real::named(concat!(stringify!($name), "\0"));
            }

            #[unsafe(no_mangle)]
            #[allow(unused_unsafe)]
            pub unsafe extern "C" fn $name($($argument: $kind),*) -> Status {
                activity::note();
                let $real = || unsafe { $name::REAL.call(|real: extern "C" fn($($kind),*) -> Status| real($($argument),*)) };
                unsafe { $body }
            }
        )*

        pub static HOOKS: &[Hook] = &[$(Hook { real: &$name::REAL, since: $since, own: $name as *const () }),*];
    };
}

hooks! {
    real;
    cuGetProcAddress 11030 (name: *const c_char, found: *mut usize, version: i32, flags: u64) { look_up::replace(real(), name, found) }
    cuGetProcAddress_v2 12000 (name: *const c_char, found: *mut usize, version: i32, flags: u64, why_not: usize) { look_up::replace(real(), name, found) }

    cuMemAlloc_v2 3020 (made: *mut u64, bytes: u64) { Wanted::in_context(Kind::Pointer, bytes).allocate(made, real) }
    cuMemAllocManaged 6000 (made: *mut u64, bytes: u64, flags: u32) {
        // The driver could not move it, and the pod would be killed later for a neighbour's sake.
        if terms::mode() == Some(Mode::Swap) { driver::NOT_SUPPORTED } else { Wanted::in_context(Kind::Pointer, bytes).allocate(made, real) }
    }
    cuMemAllocPitch_v2 3020 (made: *mut u64, pitch: *mut u64, width: u64, height: u64, element: u32) {
        Wanted::in_context(Kind::Pointer, width.div_ceil(PITCH).saturating_mul(PITCH).saturating_mul(height)).allocate(made, real)
    }
    cuMemFree_v2 3020 (pointer: u64) { memory::free(Kind::Pointer, pointer, real) }

    cuMemAllocAsync 11020 (made: *mut u64, bytes: u64, stream: usize) { Wanted::in_stream(bytes, stream).allocate(made, real) }
    cuMemAllocAsync_ptsz 11020 (made: *mut u64, bytes: u64, stream: usize) { Wanted::in_stream(bytes, per_thread(stream)).allocate(made, real) }
    cuMemAllocFromPoolAsync 11020 (made: *mut u64, bytes: u64, pool: usize, stream: usize) { Wanted::in_stream(bytes, stream).allocate(made, real) }
    cuMemAllocFromPoolAsync_ptsz 11020 (made: *mut u64, bytes: u64, pool: usize, stream: usize) { Wanted::in_stream(bytes, per_thread(stream)).allocate(made, real) }
    cuMemFreeAsync 11020 (pointer: u64, stream: usize) { memory::free(Kind::Pointer, pointer, real) }
    cuMemFreeAsync_ptsz 11020 (pointer: u64, stream: usize) { memory::free(Kind::Pointer, pointer, real) }

    cuMemCreate 10020 (made: *mut u64, bytes: u64, properties: *const Properties, flags: u64) {
        let gpu = properties.as_ref().filter(|own| own.location == ON_DEVICE).and_then(|own| Gpu::of_device(own.device));
        Wanted { kind: Kind::Handle, gpu, bytes, context: 0 }.allocate(made, real)
    }
    cuMemRetainAllocationHandle 11000 (handle: *mut u64, address: u64) { after(real(), || memory::hold(*handle, None)) }
    cuMemMap 10020 (address: u64, bytes: u64, offset: u64, handle: u64, flags: u64) { after(real(), || memory::hold(handle, Some(address))) }
    cuMemUnmap 10020 (address: u64, bytes: u64) { memory::unmap(address, bytes, real) }
    cuMemRelease 10020 (handle: u64) { memory::free(Kind::Handle, handle, real) }

    cuArrayCreate_v2 3020 (made: *mut u64, shape: *const Plane) { Wanted::in_context(Kind::Array, shape.as_ref().map_or(0, Plane::bytes)).allocate(made, real) }
    cuArray3DCreate_v2 3020 (made: *mut u64, shape: *const Solid) { Wanted::in_context(Kind::Array, shape.as_ref().map_or(0, |own| own.bytes(1))).allocate(made, real) }
    cuMipmappedArrayCreate 5000 (made: *mut u64, shape: *const Solid, levels: u32) { Wanted::in_context(Kind::Array, shape.as_ref().map_or(0, |own| own.bytes(levels))).allocate(made, real) }
    cuArrayDestroy 2000 (array: u64) { memory::free(Kind::Array, array, real) }
    cuMipmappedArrayDestroy 5000 (array: u64) { memory::free(Kind::Array, array, real) }

    cuCtxDestroy_v2 4000 (context: usize) { end_context(Some(context), real, || true) }
    cuDevicePrimaryCtxReset 7000 (device: i32) { end_context(driver::primary_context(device), real, || true) }
    cuDevicePrimaryCtxReset_v2 11000 (device: i32) { end_context(driver::primary_context(device), real, || true) }
    cuDevicePrimaryCtxRelease 7000 (device: i32) { end_context(driver::primary_context(device), real, || driver::primary_context(device).is_none()) }
    cuDevicePrimaryCtxRelease_v2 11000 (device: i32) { end_context(driver::primary_context(device), real, || driver::primary_context(device).is_none()) }

    cuDeviceTotalMem_v2 3020 (total: *mut u64, device: i32) { after(real(), || show(Gpu::of_device(device), core::ptr::null_mut(), total)) }
    cuMemGetInfo_v2 3020 (free: *mut u64, total: *mut u64) { after(real(), || show(Gpu::current(), free, total)) }
    nvmlDeviceGetMemoryInfo 0 (device: usize, to: *mut [u64; 3]) {
        after(real(), || if let Some(gpu) = driver::managed_uuid_of(device).and_then(Gpu::with_uuid) {
            let (free, total) = memory::seen(gpu, (*to)[1]);
            *to = [total, free, total - free];
        })
    }
    nvmlDeviceGetMemoryInfo_v2 0 (device: usize, to: *mut [u64; 5]) {
        after(real(), || if let Some(gpu) = driver::managed_uuid_of(device).and_then(Gpu::with_uuid) {
            let ((free, total), version, reserved) = (memory::seen(gpu, (*to)[3]), (*to)[0], 0);
            *to = [version, total, reserved, free, total - free];
        })
    }

    cuLaunchKernel 4000 (kernel: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize, arguments: usize, extra: usize) { turn::launch(stream, real) }
    cuLaunchKernel_ptsz 7000 (kernel: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize, arguments: usize, extra: usize) { turn::launch(per_thread(stream), real) }
    cuLaunchCooperativeKernel 9000 (kernel: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize, arguments: usize) { turn::launch(stream, real) }
    cuLaunchCooperativeKernel_ptsz 9000 (kernel: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize, arguments: usize) { turn::launch(per_thread(stream), real) }
    cuLaunchKernelEx 11060 (how: *const Configuration, kernel: usize, arguments: usize, extra: usize) { turn::launch(how.as_ref().map_or(0, |own| own.stream), real) }
    cuLaunchKernelEx_ptsz 11060 (how: *const Configuration, kernel: usize, arguments: usize, extra: usize) { turn::launch(per_thread(how.as_ref().map_or(0, |own| own.stream)), real) }
    cuGraphLaunch 10000 (graph: usize, stream: usize) { turn::launch(stream, real) }
    cuGraphLaunch_ptsz 10000 (graph: usize, stream: usize) { turn::launch(per_thread(stream), real) }
}

/// What the driver rounds a row up to.
const PITCH: u64 = 512;

const ON_DEVICE: u32 = 1;

/// To a function that ends in `_ptsz`, no stream means the thread's own.
fn per_thread(stream: usize) -> usize {
    if stream == 0 { 2 } else { stream }
}

fn after(status: Status, success: impl FnOnce()) -> Status {
    if status == SUCCESS {
        success();
    }
    status
}

fn end_context(
    context: Option<usize>,
    real: impl FnOnce() -> Status,
    has_ended: impl FnOnce() -> bool,
) -> Status {
    turn::forget_launches();
    after(real(), || context.filter(|_| has_ended()).into_iter().for_each(memory::forget_context))
}

/// Either may be null.
unsafe fn show(gpu: Option<Gpu>, free: *mut u64, total: *mut u64) {
    let Some(gpu) = gpu else { return };
    if let Some(free) = unsafe { free.as_mut() } {
        *free = memory::seen(gpu, *free).0;
    }
    if let Some(total) = unsafe { total.as_mut() } {
        *total = gpu.limit;
    }
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
pub struct Configuration {
    sizes: [u32; 7],
    stream: usize,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    types: [u32; 2],
    location: u32,
    device: i32,
}

/// `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
pub struct Plane {
    sides: [u64; 2],
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
pub struct Solid {
    sides: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

impl Plane {
    fn bytes(&self) -> u64 {
        Solid {
            sides: [self.sides[0], self.sides[1], 0],
            format: self.format,
            channels: self.channels,
            flags: 0,
        }
        .bytes(1)
    }
}

impl Solid {
    /// At least: padding is left out, and a format that is not known counts as a byte.
    fn bytes(&self, levels: u32) -> u64 {
        const MAPPED_LATER: u32 = 0x40 | 0x80;
        let channel_bytes = match self.format {
            _ if self.flags & MAPPED_LATER != 0 => 0,
            0x03 | 0x0a | 0x20 => 4,
            0x02 | 0x09 | 0x10 => 2,
            _ => 1,
        };
        let element = channel_bytes * u64::from(self.channels);
        let level = |level: u32| {
            self.sides.iter().map(|side| (side >> level).max(1)).fold(element, u64::saturating_mul)
        };
        (0..levels.clamp(1, 32)).map(level).fold(0, u64::saturating_add)
    }
}
