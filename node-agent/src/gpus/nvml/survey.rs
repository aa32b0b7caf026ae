//! Finds the GPUs, their MIG devices, and how the GPUs are connected to each other.

use nvml_wrapper::{
    Device as Handle, Nvml,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel},
    error::NvmlError,
};

use super::{DeviceHandle, GpuHandles, raw};
use crate::{
    gpus::messages::{Device, Mig, Survey},
    machine::pci,
};

/// Returns the survey, and the handles of the GPUs that provide a device.
pub fn survey(nvml: &Nvml) -> Result<(Survey, Vec<GpuHandles<'_>>), NvmlError> {
    let mut survey = Survey { driver_version: nvml.sys_driver_version()?, ..Survey::default() };
    if let Ok(version) = nvml.sys_cuda_driver_version() {
        survey.cuda_version = Some((version / 1000, version % 1000 / 10));
    }
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count()? {
        match read_gpu(nvml, index) {
            Ok((devices, _)) if devices.is_empty() => {
                survey.errors.push(format!("GPU {index} has MIG on, but no MIG device"));
            }
            Ok((devices, handles)) => {
                survey.devices.extend(devices);
                gpus.push(handles);
            }
            Err(error) => {
                survey.errors.push(format!("GPU {index} cannot be read: {error}"));
                survey.incomplete = true;
            }
        }
    }
    add_topology(nvml, &gpus, &mut survey.devices);
    if let Some(GpuHandles { handle: first, .. }) = gpus.first() {
        survey.family =
            first.architecture().ok().map(|family| family.to_string().replace(' ', "-"));
        survey.compute_capability =
            first.cuda_compute_capability().ok().map(|version| (version.major, version.minor));
        survey.mig_capable = first.mig_mode().is_ok();
        // The node is in an NVLink domain only if all of its GPUs are in the same one.
        let clique = raw::clique(first);
        if clique.is_some() && gpus.iter().all(|gpu| raw::clique(&gpu.handle) == clique) {
            survey.clique = clique;
        }
    }
    Ok((survey, gpus))
}

/// Fills in the NVLink and PCIe groups of the devices that are whole GPUs.
fn add_topology(nvml: &Nvml, gpus: &[GpuHandles<'_>], devices: &mut [Device]) {
    let link_groups = number_groups(gpus, |a, b| {
        let status = a.handle.p2p_status(&b.handle, P2pCapabilitiesIndex::NvLink);
        matches!(status, Ok(P2pStatus::Ok))
    });
    let pcie_groups = number_groups(gpus, |a, b| {
        // The call consumes the second handle, so it gets a new one.
        let Ok(other) = nvml.device_by_uuid(b.uuid.as_str()) else { return false };
        matches!(
            a.handle.topology_common_ancestor(other),
            Ok(TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple)
        )
    });
    for (index, gpu) in gpus.iter().enumerate() {
        for device in devices.iter_mut().filter(|device| device.uuid == gpu.uuid) {
            device.link_group = link_groups[index];
            device.pcie_group = pcie_groups[index];
        }
    }
}

fn read_gpu(nvml: &Nvml, index: u32) -> Result<(Vec<Device>, GpuHandles<'_>), NvmlError> {
    let gpu = nvml.device_by_index(index)?;
    let pci_address = match gpu.pci_info() {
        Ok(pci) => format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device),
        Err(_) => String::new(),
    };
    let whole = Device {
        parent: gpu.uuid()?,
        index,
        minor: gpu.minor_number()?,
        // The library's own NUMA id is no use here. It identifies the GPU's own memory, on machines
        // where the kernel maps that memory.
        numa_node: pci::Location::of_address(&pci_address).numa_node,
        pci_address,
        model: gpu.name()?,
        ..Device::default()
    };
    let has_mig = gpu.mig_mode().is_ok_and(|mode| mode.current == 1);
    let device_handles = if has_mig {
        // The count is of slots, and some of those are empty.
        let slots = 0..gpu.mig_device_count()?;
        slots.filter_map(|slot| gpu.mig_device_by_index(slot).ok()).collect()
    } else {
        vec![nvml.device_by_index(index)?]
    };

    let mut devices = Vec::new();
    let mut handles = GpuHandles { uuid: whole.parent.clone(), handle: gpu, devices: Vec::new() };
    for handle in device_handles {
        let uuid = handle.uuid()?;
        let memory = handle.memory_info()?;
        let mut device = Device {
            uuid: uuid.clone(),
            total_bytes: memory.total,
            memory_bytes: memory.total.saturating_sub(memory.reserved).max(1),
            ..whole.clone()
        };
        if has_mig {
            let mig = read_mig(&handle)?;
            device.model = format!("{} MIG {}", whole.model, mig.profile);
            device.mig = Some(mig);
        }
        devices.push(device);
        handles.devices.push(DeviceHandle { uuid, handle });
    }
    Ok((devices, handles))
}

fn read_mig(device: &Handle<'_>) -> Result<Mig, NvmlError> {
    // The device's name ends in its profile, as in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    let name = device.name()?;
    let (_model, profile) = name.rsplit_once(" MIG ").ok_or(NvmlError::NotSupported)?;
    Ok(Mig {
        // The profile becomes part of a resource's name, which cannot contain a plus sign.
        profile: profile.replace('+', "."),
        gpu_instance: raw::gpu_instance_id(device)?,
        compute_instance: raw::compute_instance_id(device)?,
    })
}

/// Gives each item the number of its group. Items that are connected share a number from 1 up, and
/// an item that is connected to no other gets 0.
fn number_groups<T>(items: &[T], are_connected: impl Fn(&T, &T) -> bool) -> Vec<u32> {
    let mut groups = vec![0; items.len()];
    let mut last_group = 0;
    for first in 0..items.len() {
        if groups[first] != 0 {
            continue;
        }
        // Find every item that can be reached from this one, directly or through others.
        let mut members = vec![first];
        let mut next = 0;
        while let Some(&member) = members.get(next) {
            next += 1;
            for other in first + 1..items.len() {
                if !members.contains(&other) && are_connected(&items[member], &items[other]) {
                    members.push(other);
                }
            }
        }
        if members.len() > 1 {
            last_group += 1;
            for member in members {
                groups[member] = last_group;
            }
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_that_are_linked_only_through_a_later_one_share_its_group() {
        let links = [(0, 2), (1, 2), (4, 5)];
        let are_linked = |a: &u32, b: &u32| links.contains(&(*a.min(b), *a.max(b)));
        assert_eq!(number_groups(&[0, 1, 2, 3, 4, 5], are_linked), [1, 1, 1, 0, 2, 2]);
    }
}
