//! Sharing a GPU more closely than its driver does. `docs/operators/sharing.md` is the manual.
//!
//! [`leases`] and [`residence`] decide, and do no I/O. Times in them are since the agent started. The node's arbiter
//! carries their decisions to the hook library in each pod, and to the driver's [`checkpoint`] calls.

pub mod checkpoint;
pub mod counts;
pub mod leases;
pub mod residence;
#[path = "../../hook/wire.rs"]
pub mod wire;

use allot_bus_schemas::{Finding, Inventory, features};

use crate::{Settings, gpus::Gpus, pods::hook};

/// One connection of a pod's process. No number is used twice.
pub type Caller = u64;

/// It came with the driver 570.
const CUDA_WITH_CHECKPOINTS: (i32, i32) = (12, 8);

/// Each feature goes among those that it has, or those that it lacks.
pub fn describe(inventory: &mut Inventory, gpus: &Gpus, settings: &Settings) {
    let elsewhere = "move it to another pool";
    let for_all = if gpus.devices().is_empty() {
        Some(("it has no real GPUs", elsewhere))
    } else if hook::LIBRARY.is_empty() {
        Some(("there is no hook library for its processor", elsewhere))
    } else if gpus.devices().iter().all(|device| device.mig.is_some()) {
        Some(("all its GPUs are divided by MIG", "turn MIG off, or move it to another pool"))
    } else {
        None
    };
    let for_swap = if gpus.cuda_version() < Some(CUDA_WITH_CHECKPOINTS) {
        Some(("its driver cannot checkpoint a process", "install the driver 570 or a later one"))
    } else if !settings.is_personal() && !nix::unistd::geteuid().is_root() {
        Some(("its agent is not root", "run the agent as root"))
    } else {
        None
    };
    let obstacles = [
        (features::COOPERATIVE_LIMITS, for_all),
        (features::TIME_SLICING, for_all),
        (features::SWAP, for_all.or(for_swap)),
    ];
    for (feature, obstacle) in obstacles {
        match obstacle {
            Some((why, remedy)) => inventory.lacks.push(Finding::new(feature, why, remedy)),
            None => inventory.features.push(feature.to_owned()),
        }
    }
}
