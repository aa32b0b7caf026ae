//! A `libnvidia-ml.so.1` whose answers are the files in the folder that [`FOLDER`] names. They are read at each call.
//!
//! | File | Meaning |
//! |---|---|
//! | `hang`, `crash` | While it exists, calls do that |
//! | `cuda` | The version of CUDA that it supports, such as 12040 |
//! | `gpuN/`, `gpuN/migM/` | A GPU, and a MIG device in one of its slots |
//! | `uuid`, `name`, `minor`, `bus`, `memory`, `reserved`, `ecc`, `recovery`, `instance` | Its values |
//! | `nvlink`, `switch` | GPUs with the same text are joined by NVLink, or are under one PCIe switch |
//! | `clique` | Its clique in an NVLink domain, which only version 2 of the call tells |
//! | `lost` | It has fallen off the bus |
//! | `xid` | An event, which is told once |
//! | `processes/PID` | The bytes that the process holds, for as long as it lives |
//! | `graphics/PID` | The same, for one that draws |
//! | `busy/PID` | How much of the GPU the process keeps busy, in percent |
//! | `traffic` | The KiB that it sends over NVLink each second. It receives half as much |
//! | `profile` | It has profiling counters. Each reads as its number in NVML, plus this |
//! | `limits` | Each limit that is set is appended, if the file exists |

#![allow(
    unsafe_code,
    non_snake_case,
    non_upper_case_globals,
    clippy::missing_safety_doc,
    reason = "this is NVML's C interface"
)]

use std::{
    ffi::{CStr, c_char},
    fs,
    io::Write,
    path::PathBuf,
    ptr,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nvml_wrapper_sys::bindings::*;

pub const FOLDER: &str = "NVML_STAND_IN";

const NOT_SUPPORTED: u32 = nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
const NOT_FOUND: u32 = nvmlReturn_enum_NVML_ERROR_NOT_FOUND;
const MIG_SLOTS: usize = 7;

fn root() -> PathBuf {
    let root = PathBuf::from(std::env::var_os(FOLDER).unwrap_or_default());
    while root.join("hang").exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
    if root.join("crash").exists() {
        std::process::abort();
    }
    root
}

/// A handle's low byte is its GPU's index plus one, and the next its MIG slot plus one.
fn folder(device: nvmlDevice_t) -> Result<PathBuf, u32> {
    let (index, slot) = (device.addr() % 256, device.addr() / 256);
    let gpu = root().join(format!("gpu{}", index - 1));
    if gpu.join("lost").exists() {
        return Err(nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST);
    }
    Some(if slot == 0 { gpu } else { gpu.join(format!("mig{}", slot - 1)) })
        .filter(|own| own.exists())
        .ok_or(NOT_FOUND)
}

fn handle(number: usize) -> Result<nvmlDevice_t, u32> {
    let device = ptr::without_provenance_mut(number);
    folder(device).map(|_| device)
}

fn value<T: FromStr>(device: nvmlDevice_t, name: &str) -> Result<T, u32> {
    fs::read_to_string(folder(device)?.join(name))
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .ok_or(NOT_SUPPORTED)
}

fn cuda_version() -> i32 {
    fs::read_to_string(root().join("cuda"))
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(13_000)
}

fn share(a: nvmlDevice_t, b: nvmlDevice_t, name: &str) -> bool {
    value::<String>(a, name).is_ok_and(|own| value(b, name) == Ok(own))
}

fn processes(device: nvmlDevice_t, kind: &str) -> Result<Vec<(u32, u64)>, u32> {
    let process = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let is_alive =
            !fs::read_to_string(format!("/proc/{pid}/status")).ok()?.contains("State:\tZ");
        is_alive.then_some((pid, fs::read_to_string(entry.path()).ok()?.trim().parse().ok()?))
    };
    Ok(fs::read_dir(folder(device)?.join(kind))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(process)
        .collect())
}

unsafe fn write_text(text: &str, to: *mut c_char) {
    for (place, byte) in text.bytes().chain([0]).enumerate() {
        unsafe { to.add(place).write(byte as c_char) }
    }
}

unsafe fn write_processes(
    found: Vec<(u32, u64)>,
    count: *mut u32,
    to: *mut nvmlProcessInfo_t,
) -> Result<(), u32> {
    if (unsafe { ptr::replace(count, found.len() as u32) } as usize) < found.len() {
        return Err(nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE);
    }
    for (place, (pid, usedGpuMemory)) in found.into_iter().enumerate() {
        let process = nvmlProcessInfo_t {
            pid,
            usedGpuMemory,
            gpuInstanceId: u32::MAX,
            computeInstanceId: u32::MAX,
        };
        unsafe { to.add(place).write(process) }
    }
    Ok(())
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            (|| -> Result<(), u32> { let () = unsafe { $body }; Ok(()) })().err().unwrap_or(0)
        }
    )*};
}

#[repr(C)]
pub struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

exports! {
    fn nvmlInit_v2() { root().exists().then_some(()).ok_or(nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED)? }
    fn nvmlShutdown() {}
    fn nvmlSystemGetDriverVersion(to: *mut c_char, _length: u32) { write_text("580.95.05", to) }
    fn nvmlSystemGetCudaDriverVersion_v2(to: *mut i32) { *to = cuda_version() }
    fn nvmlSystemGetCudaDriverVersion(to: *mut i32) { *to = cuda_version() }
    fn nvmlDeviceGetCount_v2(to: *mut u32) { *to = (0..).take_while(|index| root().join(format!("gpu{index}")).exists()).count() as u32 }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, to: *mut nvmlDevice_t) { *to = handle(index as usize + 1)? }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, to: *mut nvmlDevice_t) {
        let uuid = CStr::from_ptr(uuid).to_string_lossy().into_owned();
        *to = (1..256).flat_map(handle).find(|device| value(*device, "uuid").as_ref() == Ok(&uuid)).ok_or(NOT_FOUND)?;
    }

    fn nvmlDeviceGetUUID(device: nvmlDevice_t, to: *mut c_char, _length: u32) { write_text(&value::<String>(device, "uuid")?, to) }
    fn nvmlDeviceGetName(device: nvmlDevice_t, to: *mut c_char, _length: u32) { write_text(&value::<String>(device, "name")?, to) }
    fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, to: *mut u32) { *to = value(device, "minor")? }
    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, to: *mut nvmlPciInfo_t) { (*to).bus = value(device, "bus")? }
    fn nvmlDeviceGetArchitecture(_device: nvmlDevice_t, to: *mut u32) { *to = NVML_DEVICE_ARCH_HOPPER }
    fn nvmlDeviceGetCudaComputeCapability(_device: nvmlDevice_t, major: *mut i32, minor: *mut i32) { (*major, *minor) = (9, 0) }
    fn nvmlDeviceGetMemoryInfo_v2(device: nvmlDevice_t, to: *mut nvmlMemory_v2_t) {
        let (total, reserved): (u64, u64) = (value(device, "memory")?, value(device, "reserved").unwrap_or(0));
        let used = processes(device, "processes")?.iter().map(|(_, bytes)| bytes).sum();
        *to = nvmlMemory_v2_t { total, reserved, used, free: (total - reserved).saturating_sub(used), ..*to };
    }

    fn nvmlDeviceGetP2PStatus(a: nvmlDevice_t, b: nvmlDevice_t, _kind: u32, to: *mut u32) {
        *to = if share(a, b, "nvlink") { nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK } else { nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED };
    }
    fn nvmlDeviceGetTopologyCommonAncestor(a: nvmlDevice_t, b: nvmlDevice_t, to: *mut u32) {
        *to = if share(a, b, "switch") { nvmlGpuLevel_enum_NVML_TOPOLOGY_SINGLE } else { nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM };
    }
    fn nvmlDeviceGetGpuFabricInfoV(device: nvmlDevice_t, to: *mut nvmlGpuFabricInfo_v2_t) {
        if (*to).version != 2 << 24 | size_of::<nvmlGpuFabricInfo_v2_t>() as u32 {
            return Err(nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
        }
        ((*to).clusterUuid, (*to).cliqueId, (*to).state) = ([0xab; 16], value(device, "clique")?, NVML_GPU_FABRIC_STATE_COMPLETED as u8);
    }

    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut u32, pending: *mut u32) {
        *current = (1..=MIG_SLOTS).any(|slot| handle(device.addr() + 256 * slot).is_ok()).into();
        *pending = *current;
    }
    fn nvmlDeviceGetMaxMigDeviceCount(_device: nvmlDevice_t, to: *mut u32) { *to = MIG_SLOTS as u32 }
    fn nvmlDeviceGetMigDeviceHandleByIndex(device: nvmlDevice_t, slot: u32, to: *mut nvmlDevice_t) { *to = handle(device.addr() + 256 * (slot as usize + 1))? }
    fn nvmlDeviceGetGpuInstanceId(device: nvmlDevice_t, to: *mut u32) { *to = value(device, "instance")? }
    fn nvmlDeviceGetComputeInstanceId(_device: nvmlDevice_t, to: *mut u32) { *to = 0 }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut u32, to: *mut nvmlProcessInfo_t) { write_processes(processes(device, "processes")?, count, to)? }
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: nvmlDevice_t, count: *mut u32, to: *mut nvmlProcessInfo_t) { write_processes(processes(device, "graphics")?, count, to)? }
    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, to: *mut nvmlUtilization_t) { (*to).gpu = processes(device, "busy")?.iter().map(|own| own.1 as u32).sum() }
    fn nvmlDeviceGetProcessUtilization(device: nvmlDevice_t, to: *mut nvmlProcessUtilizationSample_t, count: *mut u32, _since: u64) {
        let found = Some(processes(device, "busy")?).filter(|found| !found.is_empty()).ok_or(NOT_FOUND)?;
        if (ptr::replace(count, found.len() as u32) as usize) < found.len() {
            return Err(nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE);
        }
        for (place, (pid, percent)) in found.into_iter().enumerate() {
            ((*to.add(place)).pid, (*to.add(place)).smUtil) = (pid, percent as u32);
        }
    }
    fn nvmlDeviceGetTotalEccErrors(device: nvmlDevice_t, _kind: u32, _counter: u32, to: *mut u64) { *to = value(device, "ecc")? }
    fn nvmlDeviceGetFieldValues(device: nvmlDevice_t, _count: i32, to: *mut nvmlFieldValue_t) {
        if let (way @ (138 | 139), u32::MAX) = ((*to).fieldId, (*to).scopeId) {
            let sent = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64() * value::<f64>(device, "traffic")?;
            (*to).value.ullVal = sent as u64 / u64::from(way - 137);
            return Ok(());
        }
        let action = value(device, "recovery").ok().filter(|_| (*to).fieldId == field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
        ((*to).valueType, (*to).value.uiVal) = (nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT, action.ok_or(NOT_SUPPORTED)?);
    }

    fn nvmlGpmQueryDeviceSupport(device: nvmlDevice_t, to: *mut nvmlGpmSupport_t) { (*to).isSupportedDevice = value::<f64>(device, "profile").is_ok().into() }
    fn nvmlGpmSampleAlloc(to: *mut nvmlGpmSample_t) { *to = Box::into_raw(Box::new(0.0_f64)).cast() }
    fn nvmlGpmSampleFree(sample: nvmlGpmSample_t) { drop(Box::from_raw(sample.cast::<f64>())) }
    fn nvmlGpmSampleGet(device: nvmlDevice_t, sample: nvmlGpmSample_t) { *sample.cast() = value::<f64>(device, "profile")? }
    fn nvmlGpmMetricsGet(request: *mut nvmlGpmMetricsGet_t) {
        let request = &mut *request;
        request.metrics.iter_mut().for_each(|metric| metric.value = f64::from(metric.metricId) + *request.sample2.cast::<f64>());
    }

    fn nvmlEventSetCreate(to: *mut nvmlEventSet_t) { *to = Box::into_raw(Box::new(ptr::null_mut::<nvmlDevice_st>())).cast() }
    fn nvmlEventSetFree(_set: nvmlEventSet_t) {}
    fn nvmlDeviceRegisterEvents(device: nvmlDevice_t, _kinds: u64, set: nvmlEventSet_t) { *set.cast::<nvmlDevice_t>() = device }
    fn nvmlEventSetWait_v2(set: nvmlEventSet_t, to: *mut nvmlEventData_t, _milliseconds: u32) {
        let device = *set.cast::<nvmlDevice_t>();
        let xid = value(device, "xid").map_err(|_| nvmlReturn_enum_NVML_ERROR_TIMEOUT)?;
        fs::remove_file(folder(device)?.join("xid")).ok();
        ((*to).device, (*to).eventType, (*to).eventData) = (device, nvmlEventTypeXidCriticalError.into(), xid);
    }

    fn nvmlDeviceSetMemoryLimits_v1(device: nvmlDevice_t, limits: *const Limits) {
        let mut file = fs::File::options().append(true).open(folder(device)?.join("limits")).map_err(|_| NOT_SUPPORTED)?;
        let cgroup = CStr::from_ptr((*limits).cgroup).to_string_lossy();
        fs::metadata(format!("{cgroup}/cgroup.controllers")).map_err(|_| nvmlReturn_enum_NVML_ERROR_OPERATING_SYSTEM)?;
        writeln!(file, "{cgroup} {} {}", (*limits).soft, (*limits).hard).map_err(|_| NOT_SUPPORTED)?;
    }
}
