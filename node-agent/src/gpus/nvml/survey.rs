//! Finding the GPUs, their MIG devices, and how they are joined.

use nvml_wrapper::{
    Device as Handle, Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
    error::NvmlError,
};

use super::{Watched, raw};
use crate::{
    gpus::messages::{Device, Mig, Survey},
    machine::pci,
};

pub fn survey(nvml: &Nvml) -> Result<(Survey, Vec<Watched<'_>>), NvmlError> {
    let mut survey = Survey {
        driver_version: nvml.sys_driver_version()?,
        cuda_version: nvml
            .sys_cuda_driver_version()
            .ok()
            .map(|version| (version / 1000, version % 1000 / 10)),
        ..Survey::default()
    };
    let mut watched = Vec::new();
    for index in 0..nvml.device_count()? {
        match gpu(nvml, index) {
            Ok((devices, _)) if devices.is_empty() => {
                survey.errors.push(format!("GPU {index} has MIG on, but no MIG device"))
            }
            Ok((devices, own)) => {
                survey.devices.extend(devices);
                watched.push(own);
            }
            Err(error) => {
                survey.errors.push(format!("GPU {index} cannot be read: {error}"));
                survey.incomplete = true;
            }
        }
    }
    let links = groups(&watched, |a, b| {
        matches!(a.gpu.p2p_status(&b.gpu, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok))
    });
    let switches = groups(&watched, |a, b| {
        let level = nvml
            .device_by_uuid(b.uuid.as_str())
            .and_then(|other| a.gpu.topology_common_ancestor(other));
        matches!(
            level,
            Ok(TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple)
        )
    });
    for (own, groups) in watched.iter().zip(links.into_iter().zip(switches)) {
        survey
            .devices
            .iter_mut()
            .filter(|device| device.uuid == own.uuid)
            .for_each(|device| (device.link_group, device.pcie_group) = groups);
    }
    if let Some(Watched { gpu, .. }) = watched.first() {
        survey.family = gpu.architecture().ok().map(|family| family.to_string().replace(' ', "-"));
        survey.compute_capability =
            gpu.cuda_compute_capability().ok().map(|version| (version.major, version.minor));
        survey.mig_capable = gpu.mig_mode().is_ok();
        // GPUs that disagree are in no one domain.
        survey.clique = raw::clique(gpu).filter(|first| {
            watched.iter().all(|own| raw::clique(&own.gpu).as_ref() == Some(first))
        });
    }
    Ok((survey, watched))
}

fn gpu(nvml: &Nvml, index: u32) -> Result<(Vec<Device>, Watched<'_>), NvmlError> {
    let gpu = nvml.device_by_index(index)?;
    let address = gpu
        .pci_info()
        .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device))
        .unwrap_or_default();
    let whole = Device {
        parent: gpu.uuid()?,
        index,
        minor: gpu.minor_number()?,
        // The library's own NUMA id is that of the GPU's memory, on machines where the kernel maps it.
        numa_node: pci::Place::of_address(&address).numa_node,
        pci_address: address,
        model: gpu.name()?,
        ..Device::default()
    };
    let divided = gpu.mig_mode().is_ok_and(|mode| mode.current == 1);
    let handles = match divided {
        // The count is of the slots, of which some are empty.
        true => (0..gpu.mig_device_count()?)
            .filter_map(|slot| gpu.mig_device_by_index(slot).ok())
            .collect(),
        false => vec![nvml.device_by_index(index)?],
    };
    let (mut devices, mut watched) =
        (Vec::new(), Watched { uuid: whole.parent.clone(), gpu, devices: Vec::new() });
    for handle in handles {
        let (uuid, memory) = (handle.uuid()?, handle.memory_info()?);
        let mig = divided.then(|| mig(&handle)).transpose()?;
        let model = mig
            .as_ref()
            .map_or(whole.model.clone(), |mig| format!("{} MIG {}", whole.model, mig.profile));
        let (total_bytes, memory_bytes) =
            (memory.total, memory.total.saturating_sub(memory.reserved).max(1));
        devices.push(Device {
            uuid: uuid.clone(),
            model,
            memory_bytes,
            total_bytes,
            mig,
            ..whole.clone()
        });
        watched.devices.push((uuid, handle));
    }
    Ok((devices, watched))
}

fn mig(device: &Handle<'_>) -> Result<Mig, NvmlError> {
    // Its name ends in its profile, as in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`. A resource's name cannot hold a plus.
    let profile =
        device.name()?.rsplit_once(" MIG ").ok_or(NvmlError::NotSupported)?.1.replace('+', ".");
    let (gpu_instance, compute_instance) = raw::instance_ids(device)?;
    Ok(Mig { profile, gpu_instance, compute_instance })
}

/// For each, a number from 1 that it shares with those that it is joined to, or 0 if it stands alone.
fn groups<T>(all: &[T], joined: impl Fn(&T, &T) -> bool) -> Vec<u32> {
    let mut groups = vec![0; all.len()];
    for (later, own) in all.iter().enumerate() {
        if let Some(earlier) = all[..later].iter().position(|other| joined(other, own)) {
            if groups[earlier] == 0 {
                groups[earlier] = groups.iter().max().unwrap_or(&0) + 1;
            }
            groups[later] = groups[earlier];
        }
    }
    groups
}
