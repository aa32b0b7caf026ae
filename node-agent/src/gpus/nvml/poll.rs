//! Reads the errors and the processes of each device.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use allot_bus_schemas::units::MAX_BYTES;
use nvml_wrapper::{
    Device as Handle, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{EccCounter, MemoryError},
    enums::{
        device::{SampleValue, UsedGpuMemory},
        event::XidError,
    },
    error::NvmlError,
    structs::device::FieldId,
    sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
};

use super::{DeviceHandle, GpuHandles};
use crate::gpus::messages::{DeviceStatus, Xid};

/// An XID is the driver's code for an error. One poll takes at most this many from a GPU, so that a
/// flood of them cannot keep the poll from returning.
const MAX_XIDS_PER_POLL: usize = 256;

/// The event set of each GPU, by UUID. Each GPU has a set of its own, because a registration that
/// fails destroys the whole set.
#[derive(Default)]
pub(super) struct XidListeners<'a>(BTreeMap<String, EventSet<'a>>);

impl<'a> XidListeners<'a> {
    /// Starts listening to those of the GPUs that have no listener yet.
    pub fn add(&mut self, nvml: &'a Nvml, gpus: &[GpuHandles<'a>]) {
        for gpu in gpus {
            if !self.0.contains_key(&gpu.uuid)
                && let Ok(set) = nvml.create_event_set()
                && let Ok(set) = gpu.handle.register_events(EventTypes::CRITICAL_XID_ERROR, set)
            {
                self.0.insert(gpu.uuid.clone(), set);
            }
        }
    }

    pub fn take_xids(&self) -> Vec<Xid> {
        let mut xids = Vec::new();
        for (uuid, set) in &self.0 {
            for _ in 0..MAX_XIDS_PER_POLL {
                let Ok(event) = set.wait(0) else { break };
                if let Some(XidError::Value(code)) = event.event_data {
                    xids.push(Xid { gpu: uuid.clone(), code });
                }
            }
        }
        xids
    }
}

/// Returns the status of each device of a GPU. Every process counts as busy if `busy_since` is
/// `None`, or if the driver cannot tell which are.
pub(super) fn statuses(gpu: &GpuHandles<'_>, busy_since: Option<SystemTime>) -> Vec<DeviceStatus> {
    // A GPU without ECC has no such errors.
    let uncorrected_errors =
        gpu.handle.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).unwrap_or(0);
    let recovery_action = recovery_action(&gpu.handle).unwrap_or(0);
    let status = |DeviceHandle { uuid, handle }: &DeviceHandle<'_>| {
        let memory = handle.memory_info();
        let process_bytes = process_bytes(handle);
        let busy_pids = match busy_since.and_then(|since| busy_percent(handle, since)) {
            Some(busy) => busy.into_keys().collect(),
            None => process_bytes.keys().copied().collect(),
        };
        DeviceStatus {
            uuid: uuid.clone(),
            lost: matches!(memory, Err(NvmlError::GpuLost | NvmlError::ResetRequired)),
            uncorrected_errors,
            recovery_action,
            // An unknown amount must not look like a full GPU, or the watchdog would kill pods.
            free_bytes: memory.map_or(MAX_BYTES, |memory| memory.free),
            process_bytes,
            busy_pids,
        }
    };
    gpu.devices.iter().map(status).collect()
}

fn recovery_action(gpu: &Handle<'_>) -> Option<u64> {
    let mut fields = gpu.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?;
    match fields.pop()?.ok()?.value.ok()? {
        SampleValue::U32(action) => Some(action.into()),
        SampleValue::U64(action) => Some(action),
        _ => None,
    }
}

/// Returns the mean percentage of the device that each working process has kept busy.
///
/// Returns `None` if the driver cannot tell, as under MIG, or if the GPU is busy and the driver
/// does not say with which processes.
pub(super) fn busy_percent(device: &Handle<'_>, since: SystemTime) -> Option<BTreeMap<i32, f64>> {
    let since_us = since.duration_since(UNIX_EPOCH).ok()?.as_micros() as u64;
    let samples = match device.process_utilization_stats(since_us) {
        Ok(samples) => samples,
        Err(NvmlError::NotFound) => Vec::new(),
        Err(_) => return None,
    };
    let mean_percent = |pid: u32| {
        let of_process = || samples.iter().filter(|sample| sample.pid == pid);
        let sum: f64 = of_process().map(|sample| f64::from(sample.sm_util)).sum();
        sum / of_process().count() as f64
    };
    let mut busy = BTreeMap::new();
    for sample in &samples {
        if sample.sm_util + sample.mem_util + sample.enc_util + sample.dec_util > 0 {
            busy.insert(sample.pid.cast_signed(), mean_percent(sample.pid));
        }
    }
    if busy.is_empty() && device.utilization_rates().ok()?.gpu != 0 {
        return None;
    }
    Some(busy)
}

/// Returns the memory that each process holds on the device, by process id.
pub(super) fn process_bytes(device: &Handle<'_>) -> BTreeMap<i32, u64> {
    let mut bytes_by_pid = BTreeMap::new();
    // A process that does both graphics and compute is in both lists, and is counted once.
    for list in [device.running_graphics_processes(), device.running_compute_processes()] {
        let Ok(processes) = list else { continue };
        for process in processes {
            let bytes = match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => bytes,
                UsedGpuMemory::Unavailable => 0,
            };
            bytes_by_pid.insert(process.pid.cast_signed(), bytes);
        }
    }
    bytes_by_pid
}
