//! The functions of NVIDIA's management library that `nvml-wrapper` does not wrap.

#![allow(unsafe_code, reason = "these are calls into a C library")]

use std::{
    ffi::{CString, c_char, c_uint},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED,
    field_id::{NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX},
    nvmlDevice_t, nvmlFieldValue_t, nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfo_v3_t,
};
use uuid::Uuid;

pub fn gpu_instance_id(mig_device: &Device<'_>) -> Result<u32, NvmlError> {
    let call = nvml_sym(mig_device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let mut id = 0;
    // SAFETY: the handle lives as long as the device, and the call writes one integer.
    nvml_try(unsafe { call(mig_device.handle(), &raw mut id) })?;
    Ok(id)
}

pub fn compute_instance_id(mig_device: &Device<'_>) -> Result<u32, NvmlError> {
    let call = nvml_sym(mig_device.nvml().lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut id = 0;
    // SAFETY: the handle lives as long as the device, and the call writes one integer.
    nvml_try(unsafe { call(mig_device.handle(), &raw mut id) })?;
    Ok(id)
}

/// Returns the GPU's NVLink domain as `CLUSTER-UUID.CLIQUE`, if it has joined one.
pub fn clique(device: &Device<'_>) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
    let read_info = |version: u32, size: usize| {
        // SAFETY: zero is valid for all of the struct's integers. Version 2 of the struct is a
        // prefix of version 3, so either fits.
        unsafe {
            let mut info = nvmlGpuFabricInfo_v3_t {
                version: version << 24 | size as u32,
                ..std::mem::zeroed()
            };
            nvml_try(call(device.handle(), &raw mut info)).ok()?;
            Some(info)
        }
    };
    let info = read_info(3, size_of::<nvmlGpuFabricInfo_v3_t>())
        .or_else(|| read_info(2, size_of::<nvmlGpuFabricInfo_v2_t>()))?;
    let has_joined = u32::from(info.state) == NVML_GPU_FABRIC_STATE_COMPLETED && info.status == 0;
    let cluster = Uuid::from_bytes(info.clusterUuid);
    // A machine whose switches join only its own GPUs has a cluster UUID of zeros.
    if !has_joined || cluster.is_nil() {
        return None;
    }
    Some(format!("{cluster}.{}", info.cliqueId))
}

/// The totals over all of a GPU's links.
#[derive(Clone, Copy)]
pub struct NvlinkTraffic {
    pub sent_kib: u64,
    pub received_kib: u64,
}

pub fn nvlink_traffic(device: &Device<'_>) -> Option<NvlinkTraffic> {
    const ALL_LINKS: u32 = u32::MAX;
    let call = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    let read_field = |id| {
        // SAFETY: zero is valid for all of the struct's numbers, and the call fills in one struct.
        unsafe {
            let mut field =
                nvmlFieldValue_t { fieldId: id, scopeId: ALL_LINKS, ..std::mem::zeroed() };
            nvml_try(call(device.handle(), 1, &raw mut field)).ok()?;
            nvml_try(field.nvmlReturn).ok()?;
            Some(field.value.ullVal)
        }
    };
    Some(NvlinkTraffic {
        sent_kib: read_field(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX)?,
        received_kib: read_field(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)?,
    })
}

#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft_bytes: u64,
    hard_bytes: u64,
}

/// Makes the driver limit a cgroup's use of a GPU's memory. Drivers from release 615 on can do
/// that, for cgroup v2 and whole GPUs.
pub fn limit_memory(
    device: &Device<'_>,
    cgroup: &Path,
    soft_bytes: u64,
    hard_bytes: u64,
) -> anyhow::Result<()> {
    type SetMemoryLimits = unsafe extern "C" fn(nvmlDevice_t, *mut MemoryLimits) -> c_uint;
    let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
    let mut limits = MemoryLimits { cgroup: cgroup.as_ptr(), soft_bytes, hard_bytes };
    // SAFETY: the library is loaded already, so opening it runs no code. The types are those of
    // `nvml.h`, and the path outlives the call.
    unsafe {
        let library = libloading::Library::new("libnvidia-ml.so.1")?;
        let call = library.get::<SetMemoryLimits>(b"nvmlDeviceSetMemoryLimits_v1")?;
        Ok(nvml_try(call(device.handle(), &raw mut limits))?)
    }
}
