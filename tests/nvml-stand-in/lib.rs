//! A stand-in for NVIDIA's management library, `libnvidia-ml.so.1`, with which tests give an agent
//! GPUs on a machine that has none.
//!
//! Its answers come from files, in the folder that the environment variable [`FOLDER`] names. Each
//! call reads them anew, so a test can change the hardware while an agent runs.
//!
//! | File | Meaning |
//! |---|---|
//! | `hang` | Calls block while this file exists |
//! | `crash` | Calls abort the process while this file exists |
//! | `cuda` | The CUDA version that the driver supports, such as 12040 for 12.4 |
//! | `gpuN/` | The folder of the GPU with index N |
//! | `gpuN/migM/` | The folder of the MIG device in that GPU's slot M |
//!
//! A device's folder can have these files:
//!
//! | File | Meaning |
//! |---|---|
//! | `uuid`, `name` | The device's UUID and product name |
//! | `minor`, `bus` | The minor number of its device file, and its PCI bus |
//! | `memory`, `reserved` | Its total memory and the part that the driver reserves, in bytes |
//! | `instance` | The id of a MIG device's GPU instance |
//! | `nvlink` | GPUs that have the same text here are joined by NVLink |
//! | `switch` | GPUs that have the same text here are under one PCIe switch |
//! | `clique` | Its clique in an NVLink domain. Only version 2 of the fabric query returns it |
//! | `ecc` | Its count of ECC errors |
//! | `recovery` | The recovery action that the driver asks for |
//! | `lost` | The GPU has fallen off the bus |
//! | `xid` | The number of an XID error. The file is removed when the error has been reported |
//! | `processes/PID` | The bytes that a compute process uses, for as long as it lives |
//! | `graphics/PID` | The same for a graphics process |
//! | `busy/PID` | The percentage of the GPU that a process keeps busy |
//! | `traffic` | The KiB that the GPU sends over NVLink each second. It receives half as much |
//! | `profile` | Enables profiling counters. Each reads as its NVML id plus the number here |
//! | `limits` | Enables memory limits. Each one that is set is appended as `CGROUP SOFT HARD` |

#![allow(
    unsafe_code,
    non_snake_case,
    non_upper_case_globals,
    clippy::missing_safety_doc,
    reason = "this is NVML's C interface"
)]

mod files;

use std::{
    ffi::{CStr, c_char},
    fs::{self, File},
    io::Write,
    ptr,
    time::{SystemTime, UNIX_EPOCH},
};

use files::{
    ProcessUse, cuda_version, device_folder, find_gpu, gpu_handle, have_same, mig_handle, read,
    read_processes, root,
};
use nvml_wrapper_sys::bindings::{
    field_id::{
        NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    },
    *,
};

/// The name of the environment variable that holds the path of the stand-in's folder.
pub const FOLDER: &str = "NVML_STAND_IN";

/// The result of an NVML call. An error is an `nvmlReturn_t`.
type Outcome<T = ()> = Result<T, u32>;

const NOT_SUPPORTED: u32 = nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
const NOT_FOUND: u32 = nvmlReturn_enum_NVML_ERROR_NOT_FOUND;

/// An H100 can be divided into at most seven MIG devices.
const MIG_SLOTS: usize = 7;

/// The scope with which a caller asks for the sum over all of a GPU's NVLinks.
const ALL_LINKS: u32 = u32::MAX;

/// Writes a C string. The caller's buffer is assumed to be large enough.
unsafe fn write_text(text: &str, out: *mut c_char) {
    for (index, byte) in text.bytes().chain([0]).enumerate() {
        unsafe { out.add(index).write(byte as c_char) }
    }
}

/// Follows NVML's convention for lists: `count` holds the capacity of the caller's buffer, and
/// receives the list's length. Fails if the list does not fit.
unsafe fn write_count(length: usize, count: *mut u32) -> Outcome {
    let capacity = unsafe { ptr::replace(count, length as u32) };
    if (capacity as usize) < length {
        return Err(nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE);
    }
    Ok(())
}

unsafe fn write_processes(
    processes: Vec<ProcessUse>,
    count: *mut u32,
    out: *mut nvmlProcessInfo_t,
) -> Outcome {
    unsafe { write_count(processes.len(), count) }?;
    for (index, process) in processes.into_iter().enumerate() {
        let info = nvmlProcessInfo_t {
            pid: process.pid,
            usedGpuMemory: process.amount,
            gpuInstanceId: u32::MAX,
            computeInstanceId: u32::MAX,
        };
        unsafe { out.add(index).write(info) }
    }
    Ok(())
}

/// Returns a counter of the KiB that the GPU has sent over NVLink. It grows at the rate in the file
/// `traffic`, as if it had done so since 1970.
fn nvlink_sent_kib(device: nvmlDevice_t) -> Outcome<u64> {
    let seconds =
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |time| time.as_secs_f64());
    Ok((seconds * read::<f64>(device, "traffic")?) as u64)
}

/// Exports each function with the C ABI. A body is unsafe code in which `?` returns an error code.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            let outcome = (|| -> Outcome {
                let () = unsafe { $body };
                Ok(())
            })();
            outcome.err().unwrap_or(nvmlReturn_enum_NVML_SUCCESS)
        }
    )*};
}

/// The argument of `nvmlDeviceSetMemoryLimits_v1`, which the bindings do not define.
#[repr(C)]
pub struct Limits {
    cgroup: *const c_char,
    soft_bytes: u64,
    hard_bytes: u64,
}

exports! {
    // The driver and its devices.

    fn nvmlInit_v2() {
        if !root().exists() {
            return Err(nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED);
        }
    }
    fn nvmlShutdown() {}
    fn nvmlSystemGetDriverVersion(out: *mut c_char, _length: u32) {
        write_text("580.95.05", out);
    }
    fn nvmlSystemGetCudaDriverVersion_v2(out: *mut i32) {
        *out = cuda_version();
    }
    fn nvmlSystemGetCudaDriverVersion(out: *mut i32) {
        *out = cuda_version();
    }
    fn nvmlDeviceGetCount_v2(out: *mut u32) {
        *out = (0..).take_while(|index| root().join(format!("gpu{index}")).exists()).count() as u32;
    }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut nvmlDevice_t) {
        *out = gpu_handle(index as usize)?;
    }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut nvmlDevice_t) {
        *out = find_gpu(&CStr::from_ptr(uuid).to_string_lossy())?;
    }

    // The properties of a device.

    fn nvmlDeviceGetUUID(device: nvmlDevice_t, out: *mut c_char, _length: u32) {
        write_text(&read::<String>(device, "uuid")?, out);
    }
    fn nvmlDeviceGetName(device: nvmlDevice_t, out: *mut c_char, _length: u32) {
        write_text(&read::<String>(device, "name")?, out);
    }
    fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, out: *mut u32) {
        *out = read(device, "minor")?;
    }
    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, out: *mut nvmlPciInfo_t) {
        (*out).bus = read(device, "bus")?;
    }
    fn nvmlDeviceGetArchitecture(_device: nvmlDevice_t, out: *mut u32) {
        *out = NVML_DEVICE_ARCH_HOPPER;
    }
    fn nvmlDeviceGetCudaComputeCapability(_device: nvmlDevice_t, major: *mut i32, minor: *mut i32) {
        *major = 9;
        *minor = 0;
    }
    fn nvmlDeviceGetMemoryInfo_v2(device: nvmlDevice_t, out: *mut nvmlMemory_v2_t) {
        let total: u64 = read(device, "memory")?;
        let reserved: u64 = read(device, "reserved").unwrap_or(0);
        let used = read_processes(device, "processes")?.iter().map(|process| process.amount).sum();
        let free = (total - reserved).saturating_sub(used);
        *out = nvmlMemory_v2_t { total, reserved, used, free, ..*out };
    }

    // Topology.

    fn nvmlDeviceGetP2PStatus(
        first: nvmlDevice_t,
        second: nvmlDevice_t,
        _kind: u32,
        out: *mut u32,
    ) {
        *out = if have_same(first, second, "nvlink") {
            nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK
        } else {
            nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED
        };
    }
    fn nvmlDeviceGetTopologyCommonAncestor(
        first: nvmlDevice_t,
        second: nvmlDevice_t,
        out: *mut u32,
    ) {
        *out = if have_same(first, second, "switch") {
            nvmlGpuLevel_enum_NVML_TOPOLOGY_SINGLE
        } else {
            nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM
        };
    }
    fn nvmlDeviceGetGpuFabricInfoV(device: nvmlDevice_t, out: *mut nvmlGpuFabricInfo_v2_t) {
        // NVML encodes a struct's version in the top byte, and its size in the other three.
        let version_2 = (2 << 24) | size_of::<nvmlGpuFabricInfo_v2_t>() as u32;
        if (*out).version != version_2 {
            return Err(nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
        }
        (*out).cliqueId = read(device, "clique")?;
        (*out).clusterUuid = [0xab; 16];
        (*out).state = NVML_GPU_FABRIC_STATE_COMPLETED as u8;
    }

    // Multi-Instance GPU (MIG).

    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut u32, pending: *mut u32) {
        *current = (0..MIG_SLOTS).any(|slot| mig_handle(device, slot).is_ok()).into();
        *pending = *current;
    }
    fn nvmlDeviceGetMaxMigDeviceCount(_device: nvmlDevice_t, out: *mut u32) {
        *out = MIG_SLOTS as u32;
    }
    fn nvmlDeviceGetMigDeviceHandleByIndex(gpu: nvmlDevice_t, slot: u32, out: *mut nvmlDevice_t) {
        *out = mig_handle(gpu, slot as usize)?;
    }
    fn nvmlDeviceGetGpuInstanceId(device: nvmlDevice_t, out: *mut u32) {
        *out = read(device, "instance")?;
    }
    fn nvmlDeviceGetComputeInstanceId(_device: nvmlDevice_t, out: *mut u32) {
        *out = 0;
    }

    // Processes, utilization and health.

    fn nvmlDeviceGetComputeRunningProcesses_v3(
        device: nvmlDevice_t,
        count: *mut u32,
        out: *mut nvmlProcessInfo_t,
    ) {
        write_processes(read_processes(device, "processes")?, count, out)?;
    }
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(
        device: nvmlDevice_t,
        count: *mut u32,
        out: *mut nvmlProcessInfo_t,
    ) {
        write_processes(read_processes(device, "graphics")?, count, out)?;
    }
    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, out: *mut nvmlUtilization_t) {
        let processes = read_processes(device, "busy")?;
        (*out).gpu = processes.iter().map(|process| process.amount as u32).sum();
    }
    fn nvmlDeviceGetProcessUtilization(
        device: nvmlDevice_t,
        out: *mut nvmlProcessUtilizationSample_t,
        count: *mut u32,
        _since: u64,
    ) {
        let processes = read_processes(device, "busy")?;
        if processes.is_empty() {
            return Err(NOT_FOUND);
        }
        write_count(processes.len(), count)?;
        for (index, process) in processes.into_iter().enumerate() {
            let sample = out.add(index);
            (*sample).pid = process.pid;
            (*sample).smUtil = process.amount as u32;
        }
    }
    fn nvmlDeviceGetTotalEccErrors(device: nvmlDevice_t, _kind: u32, _counter: u32, out: *mut u64) {
        *out = read(device, "ecc")?;
    }
    // Only the first of the requested fields is answered.
    fn nvmlDeviceGetFieldValues(device: nvmlDevice_t, _count: i32, field: *mut nvmlFieldValue_t) {
        match ((*field).fieldId, (*field).scopeId) {
            (NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS) => {
                (*field).value.ullVal = nvlink_sent_kib(device)?;
            }
            (NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS) => {
                (*field).value.ullVal = nvlink_sent_kib(device)? / 2;
            }
            (field_id, _) => {
                let action = read(device, "recovery").map_err(|_| NOT_SUPPORTED)?;
                if field_id != NVML_FI_DEV_GET_GPU_RECOVERY_ACTION {
                    return Err(NOT_SUPPORTED);
                }
                (*field).valueType = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
                (*field).value.uiVal = action;
            }
        }
    }

    // Profiling counters (GPM). A sample is a box that holds the number in the file `profile`.

    fn nvmlGpmQueryDeviceSupport(device: nvmlDevice_t, out: *mut nvmlGpmSupport_t) {
        (*out).isSupportedDevice = read::<f64>(device, "profile").is_ok().into();
    }
    fn nvmlGpmSampleAlloc(out: *mut nvmlGpmSample_t) {
        *out = Box::into_raw(Box::new(0.0_f64)).cast();
    }
    fn nvmlGpmSampleFree(sample: nvmlGpmSample_t) {
        drop(Box::from_raw(sample.cast::<f64>()));
    }
    fn nvmlGpmSampleGet(device: nvmlDevice_t, sample: nvmlGpmSample_t) {
        *sample.cast() = read::<f64>(device, "profile")?;
    }
    fn nvmlGpmMetricsGet(request: *mut nvmlGpmMetricsGet_t) {
        let request = &mut *request;
        let offset = *request.sample2.cast::<f64>();
        for metric in &mut request.metrics {
            metric.value = f64::from(metric.metricId) + offset;
        }
    }

    // Events. An event set is a box that holds the device that was last registered with it.

    fn nvmlEventSetCreate(out: *mut nvmlEventSet_t) {
        *out = Box::into_raw(Box::new(ptr::null_mut::<nvmlDevice_st>())).cast();
    }
    fn nvmlEventSetFree(_set: nvmlEventSet_t) {}
    fn nvmlDeviceRegisterEvents(device: nvmlDevice_t, _kinds: u64, set: nvmlEventSet_t) {
        *set.cast::<nvmlDevice_t>() = device;
    }
    fn nvmlEventSetWait_v2(set: nvmlEventSet_t, out: *mut nvmlEventData_t, _timeout_ms: u32) {
        let device = *set.cast::<nvmlDevice_t>();
        let xid = read(device, "xid").map_err(|_| nvmlReturn_enum_NVML_ERROR_TIMEOUT)?;
        fs::remove_file(device_folder(device)?.join("xid")).ok();
        (*out).device = device;
        (*out).eventType = nvmlEventTypeXidCriticalError.into();
        (*out).eventData = xid;
    }

    // Memory limits.

    fn nvmlDeviceSetMemoryLimits_v1(device: nvmlDevice_t, limits: *const Limits) {
        let path = device_folder(device)?.join("limits");
        let mut file = File::options().append(true).open(path).map_err(|_| NOT_SUPPORTED)?;
        let Limits { cgroup, soft_bytes, hard_bytes } = *limits;
        let cgroup = CStr::from_ptr(cgroup).to_string_lossy();
        // The path must be that of an existing cgroup of version 2.
        fs::metadata(format!("{cgroup}/cgroup.controllers"))
            .map_err(|_| nvmlReturn_enum_NVML_ERROR_OPERATING_SYSTEM)?;
        writeln!(file, "{cgroup} {soft_bytes} {hard_bytes}").map_err(|_| NOT_SUPPORTED)?;
    }
}
