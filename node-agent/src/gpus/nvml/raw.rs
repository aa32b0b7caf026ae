//! The calls of NVIDIA's library that nvml-wrapper does not wrap.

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

/// A MIG device's GPU instance and compute instance.
pub fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let [gpu, compute] =
        [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(
            |call| {
                let mut id = 0;
                // SAFETY: the handle lives as long as `device`, and the call writes one integer.
                nvml_try(unsafe { nvml_sym(call.as_ref())?(device.handle(), &raw mut id) })
                    .map(|()| id)
            },
        );
    Ok((gpu?, compute?))
}

/// The GPU's NVLink domain, as `CLUSTER-UUID.CLIQUE`, once it has joined one.
pub fn clique(device: &Device<'_>) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
    let ask = |version: u32, size: usize| {
        // SAFETY: zeros are valid for all of its integers. Version 2 is the front of version 3, so either fits.
        unsafe {
            let mut info = nvmlGpuFabricInfo_v3_t {
                version: version << 24 | size as u32,
                ..std::mem::zeroed()
            };
            nvml_try(call(device.handle(), &raw mut info)).ok().map(|()| info)
        }
    };
    let info = ask(3, size_of::<nvmlGpuFabricInfo_v3_t>())
        .or_else(|| ask(2, size_of::<nvmlGpuFabricInfo_v2_t>()))?;
    let cluster = Uuid::from_bytes(info.clusterUuid);
    // A machine whose switches join only its own GPUs has a cluster of zeros.
    let joined = u32::from(info.state) == NVML_GPU_FABRIC_STATE_COMPLETED
        && info.status == 0
        && !cluster.is_nil();
    joined.then(|| format!("{cluster}.{}", info.cliqueId))
}

/// What the GPU has sent, and received, over all its links.
pub fn nvlink_kib(device: &Device<'_>) -> Option<[u64; 2]> {
    const ALL_LINKS: u32 = u32::MAX;
    let call = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    let [sent, received] =
        [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX].map(|id| {
            // SAFETY: zeros are valid for all of its numbers, and the call fills in this one value.
            unsafe {
                let mut field =
                    nvmlFieldValue_t { fieldId: id, scopeId: ALL_LINKS, ..std::mem::zeroed() };
                let read = nvml_try(call(device.handle(), 1, &raw mut field))
                    .and_then(|()| nvml_try(field.nvmlReturn));
                read.ok().map(|()| field.value.ullVal)
            }
        });
    Some([sent?, received?])
}

#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft_bytes: u64,
    hard_bytes: u64,
}

/// Drivers from release 615 on have it, for cgroup v2 and whole GPUs.
pub fn limit_memory(
    device: &Device<'_>,
    cgroup: &Path,
    soft_bytes: u64,
    hard_bytes: u64,
) -> anyhow::Result<()> {
    let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
    let mut limits = MemoryLimits { cgroup: cgroup.as_ptr(), soft_bytes, hard_bytes };
    // SAFETY: the library is loaded already, so opening it runs no code. The types are those of nvml.h, and the path
    // outlives the call.
    unsafe {
        let library = libloading::Library::new("libnvidia-ml.so.1")?;
        let call = library.get::<unsafe extern "C" fn(nvmlDevice_t, *mut MemoryLimits) -> c_uint>(
            b"nvmlDeviceSetMemoryLimits_v1",
        )?;
        Ok(nvml_try(call(device.handle(), &raw mut limits))?)
    }
}
