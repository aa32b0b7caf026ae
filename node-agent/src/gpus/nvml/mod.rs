//! The helper process that has NVIDIA's management library loaded. Any call here may hang.

mod measure;
mod raw;
mod survey;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::mpsc,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use nix::sys::{prctl, signal::Signal};
use nvml_wrapper::{
    Device, EventSet, Nvml,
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

use super::messages::{DeviceLook, Look, Reply, Request};

/// A storm of them must not keep the look from ending.
const XIDS_AT_ONCE: usize = 256;

/// A whole GPU, and the devices that it gives: itself, or its MIG devices.
struct Watched<'a> {
    uuid: String,
    gpu: Device<'a>,
    devices: Vec<(String, Device<'a>)>,
}

fn is_absent(error: &NvmlError) -> bool {
    matches!(error, NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded)
}

pub fn has_gpus() -> anyhow::Result<bool> {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(Nvml::init().and_then(|nvml| nvml.device_count())));
    match receiver
        .recv_timeout(TIMEOUT)
        .context("NVIDIA's driver does not answer; check it with nvidia-smi")?
    {
        Err(error) if is_absent(&error) => Ok(false),
        count => Ok(count.context("NVIDIA's driver failed; check it with nvidia-smi")? > 0),
    }
}

pub fn serve() -> anyhow::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let nvml = Nvml::init();
    let (mut watched, mut events, mut looked_at) = (Vec::new(), Vec::new(), SystemTime::now());
    let mut meters = measure::Meters::default();
    for line in io::stdin().lines() {
        let reply = match (&nvml, serde_json::from_str(&line?)?) {
            (Err(error), _) if is_absent(error) => Reply::Absent(error.to_string()),
            (Err(error), _) => Reply::Failed(error.to_string()),
            (Ok(nvml), Request::Survey) => survey::survey(nvml).map_or_else(
                |error| Reply::Failed(error.to_string()),
                |(survey, mut found)| {
                    listen(nvml, &found, &mut events);
                    // The handle of one that could not be read will tell whether it is lost.
                    watched.retain(|old: &Watched<'_>| {
                        survey.incomplete && found.iter().all(|new| new.uuid != old.uuid)
                    });
                    found.append(&mut watched);
                    watched = found;
                    Reply::Survey(survey)
                },
            ),
            (Ok(_), Request::Look { with_activity }) => {
                let since = Some(std::mem::replace(&mut looked_at, SystemTime::now()))
                    .filter(|_| with_activity);
                Reply::Look(Look {
                    xids: xids(&events),
                    devices: watched.iter().flat_map(|own| look(own, since)).collect(),
                })
            }
            (Ok(_), Request::Measure) => Reply::Measured(meters.read(&watched)),
            (Ok(_), Request::Limit { uuid, cgroup, guaranteed_bytes, most_bytes }) => {
                let gpu = watched.iter().find(|watched| watched.uuid == uuid);
                Reply::Limited(gpu.is_some_and(|own| {
                    raw::limit_memory(&own.gpu, &cgroup, guaranteed_bytes, most_bytes).is_ok()
                }))
            }
        };
        writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}

/// Each GPU has a set of its own, since a registration that fails takes the whole set with it.
fn listen<'a>(nvml: &'a Nvml, gpus: &[Watched<'a>], events: &mut Vec<(String, EventSet<'a>)>) {
    for own in gpus {
        if events.iter().all(|(uuid, _)| *uuid != own.uuid) {
            let set = nvml
                .create_event_set()
                .ok()
                .and_then(|set| own.gpu.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
            events.extend(set.map(|set| (own.uuid.clone(), set)));
        }
    }
}

fn xids(events: &[(String, EventSet<'_>)]) -> Vec<(String, u64)> {
    let mut xids = Vec::new();
    for (uuid, set) in events {
        for event in std::iter::from_fn(|| set.wait(0).ok()).take(XIDS_AT_ONCE) {
            if let Some(XidError::Value(xid)) = event.event_data {
                xids.push((uuid.clone(), xid));
            }
        }
    }
    xids
}

/// The mean percentage that each has kept busy. `None` if the driver cannot tell, as under MIG; or if the GPU is at
/// work, and the driver does not say for whom.
fn busy_processes(device: &Device<'_>, since: SystemTime) -> Option<BTreeMap<i32, f64>> {
    let samples = match device
        .process_utilization_stats(since.duration_since(UNIX_EPOCH).ok()?.as_micros() as u64)
    {
        Err(NvmlError::NotFound) => Vec::new(),
        samples => samples.ok()?,
    };
    let mean = |pid: u32| {
        let own = || samples.iter().filter(|sample| sample.pid == pid);
        own().map(|sample| f64::from(sample.sm_util)).sum::<f64>() / own().count() as f64
    };
    let working =
        samples.iter().filter(|own| own.sm_util + own.mem_util + own.enc_util + own.dec_util > 0);
    let busy: BTreeMap<_, _> =
        working.map(|sample| (sample.pid.cast_signed(), mean(sample.pid))).collect();
    (!busy.is_empty() || device.utilization_rates().ok()?.gpu == 0).then_some(busy)
}

/// With the bytes that each holds.
fn processes(device: &Device<'_>) -> BTreeMap<i32, u64> {
    // One that does both is in both lists.
    let listed = [device.running_graphics_processes(), device.running_compute_processes()];
    let with_bytes = listed.into_iter().flatten().flatten().map(|process| {
        let bytes =
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { bytes } else { 0 };
        (process.pid.cast_signed(), bytes)
    });
    with_bytes.collect()
}

/// Without `since`, every process counts as busy.
fn look(Watched { gpu, devices, .. }: &Watched<'_>, since: Option<SystemTime>) -> Vec<DeviceLook> {
    let uncorrected_errors =
        gpu.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).unwrap_or(0);
    let field = gpu
        .field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)])
        .ok()
        .and_then(|mut values| values.pop()?.ok()?.value.ok());
    let recovery_action = match field {
        Some(SampleValue::U32(action)) => action.into(),
        Some(SampleValue::U64(action)) => action,
        _ => 0,
    };
    let look = |(uuid, device): &(String, Device<'_>)| {
        let (memory, processes) = (device.memory_info(), processes(device));
        let busy = since.and_then(|since| busy_processes(device, since));
        DeviceLook {
            busy: busy.map_or_else(
                || processes.keys().copied().collect(),
                |busy| busy.into_keys().collect(),
            ),
            uuid: uuid.clone(),
            lost: matches!(memory, Err(NvmlError::GpuLost | NvmlError::ResetRequired)),
            uncorrected_errors,
            recovery_action,
            // Not knowing must not count as a full GPU.
            free_bytes: memory.map_or(allot_bus_schemas::units::MAX_BYTES, |memory| memory.free),
            processes: processes.into_iter().collect(),
        }
    };
    devices.iter().map(look).collect()
}
