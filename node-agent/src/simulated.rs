//! Makes up the inventory of a node that has no real GPUs.

use allot_bus_schemas::{Gpu, Inventory, features, keys, privileges, units::CORE};
use uuid::Uuid;

/// The hardware of a simulated node. `allot up` and `allot simulate` both use it.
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
    /// The GPUs' UUIDs are derived from `identity`, so they stay the same across restarts and
    /// differ between nodes.
    pub fn inventory(&self, identity: &str) -> Inventory {
        let mut inventory = Inventory {
            cpu_millicores: self.cpu_millicores,
            memory_bytes: self.memory_bytes,
            simulated: true,
            ..Inventory::default()
        };
        for index in 0..self.gpus {
            let uuid = Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{identity}/{index}").as_bytes());
            inventory.gpus.push(Gpu {
                uuid: format!("GPU-{uuid}"),
                model: self.gpu_model.clone(),
                memory_bytes: self.gpu_memory_bytes,
                ..Gpu::default()
            });
        }
        if self.gpus > 0 {
            inventory.labels.insert(keys::GPU_PRODUCT.to_owned(), self.gpu_model.replace(' ', "-"));
        }
        inventory
    }

    /// Returns the inventory of a hollow node: a simulated node that reports its pods as running
    /// but starts no processes. It can therefore claim every feature and allow every privilege.
    pub fn hollow_inventory(&self, identity: &str) -> Inventory {
        Inventory {
            features: features::ALL.map(str::to_owned).into(),
            allow: privileges::ALL.map(str::to_owned).into(),
            ..self.inventory(identity)
        }
    }
}
