//! Where a node's inventory comes from: NVIDIA's driver, or a simulated one.

use std::{fs, sync::mpsc, thread, time::Duration};

use allot_bus_schemas::{Gpu, Inventory, keys, units::CORE};
use anyhow::Context;
use nvml_wrapper::{Nvml, error::NvmlError};
use uuid::Uuid;

/// A wedged driver never returns.
const DRIVER_PATIENCE: Duration = Duration::from_secs(20);

/// A simulated node. It is the same in `allot up` and in `allot simulate`.
pub struct Simulated {
    pub gpus: u32,
    pub gpu_model: String,
    pub gpu_memory_bytes: u64,
    pub cpu_millicores: u64,
    pub memory_bytes: u64,
}

impl Default for Simulated {
    fn default() -> Self {
        Self {
            gpus: 8,
            gpu_model: "H100".into(),
            gpu_memory_bytes: 80 << 30,
            cpu_millicores: 64 * CORE,
            memory_bytes: 512 << 30,
        }
    }
}

impl Simulated {
    /// The GPUs' UUIDs follow from `identity`, so they stay the same across restarts and differ between nodes.
    pub fn inventory(&self, identity: &str) -> Inventory {
        let gpu = |index| Gpu {
            uuid: format!("GPU-{}", Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{identity}/{index}").as_bytes())),
            model: self.gpu_model.clone(),
            memory_bytes: self.gpu_memory_bytes,
            ..Gpu::default()
        };
        Inventory {
            simulated: true,
            ..inventory((0..self.gpus).map(gpu).collect(), self.cpu_millicores, self.memory_bytes)
        }
    }
}

/// This machine's cores, memory and GPUs. A machine without NVIDIA's driver has no GPUs.
pub fn discover() -> anyhow::Result<Inventory> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(nvidia_gpus()));
    let gpus =
        receiver.recv_timeout(DRIVER_PATIENCE).context("NVIDIA's driver does not answer; check it with nvidia-smi")?;
    let gpus = gpus.context("NVIDIA's driver failed; check it with nvidia-smi")?;

    let meminfo = fs::read_to_string("/proc/meminfo").context("cannot read /proc/meminfo")?;
    let total =
        meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<u64>().ok());
    let cores = thread::available_parallelism()?.get() as u64;
    Ok(inventory(gpus, cores * CORE, total.context("/proc/meminfo has no MemTotal")? * 1024))
}

fn nvidia_gpus() -> Result<Vec<Gpu>, NvmlError> {
    let nvml = match Nvml::init() {
        Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => return Ok(Vec::new()),
        nvml => nvml?,
    };
    let gpu = |index| {
        let device = nvml.device_by_index(index)?;
        Ok(Gpu {
            uuid: device.uuid()?,
            model: device.name()?,
            memory_bytes: device.memory_info()?.total,
            ..Gpu::default()
        })
    };
    (0..nvml.device_count()?).map(gpu).collect()
}

fn inventory(gpus: Vec<Gpu>, cpu_millicores: u64, memory_bytes: u64) -> Inventory {
    let product = gpus.first().map(|gpu| (keys::GPU_PRODUCT.to_owned(), gpu.model.replace(' ', "-")));
    Inventory { labels: product.into_iter().collect(), gpus, cpu_millicores, memory_bytes, ..Inventory::default() }
}
