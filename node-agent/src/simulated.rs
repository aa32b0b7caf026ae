//! The driver of a node that has no real GPUs.

use allot_bus_schemas::{Gpu, Inventory, features, keys, privileges, units::CORE};
use uuid::Uuid;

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
            uuid: format!(
                "GPU-{}",
                Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{identity}/{index}").as_bytes())
            ),
            model: self.gpu_model.clone(),
            memory_bytes: self.gpu_memory_bytes,
            ..Gpu::default()
        };
        let product = (self.gpus > 0)
            .then(|| (keys::GPU_PRODUCT.to_owned(), self.gpu_model.replace(' ', "-")));
        Inventory {
            gpus: (0..self.gpus).map(gpu).collect(),
            cpu_millicores: self.cpu_millicores,
            memory_bytes: self.memory_bytes,
            labels: product.into_iter().collect(),
            simulated: true,
            ..Inventory::default()
        }
    }

    /// Of a node that starts nothing, and so can take any pod.
    pub fn hollow_inventory(&self, identity: &str) -> Inventory {
        Inventory {
            features: features::ALL.map(str::to_owned).into(),
            allow: privileges::ALL.map(str::to_owned).into(),
            ..self.inventory(identity)
        }
    }
}
