//! Shares a GPU between pods more closely than its driver does: with cooperative memory limits,
//! time slicing and swap. `docs/operators/sharing.md` is the manual.
//!
//! [`leases`] and [`swap`] make the decisions, and do no I/O. Times in them count from the agent's
//! start. The node's arbiter (`node/arbiter.rs`) carries their decisions to the hook library, which
//! intercepts each pod's calls to the driver, and to the driver's [`checkpoint`] functions.

pub mod checkpoint;
pub mod counters;
pub mod leases;
pub mod swap;
#[path = "../../hook/wire.rs"]
pub mod wire;

use allot_bus_schemas::{Finding, Inventory, features};

use crate::{Settings, gpus::Gpus, pods::hook};

/// Identifies one connection from a pod's process. No number is used twice.
pub type ConnectionId = u64;

/// The first version of CUDA that can checkpoint a process. It came with driver 570.
const CUDA_WITH_CHECKPOINTS: (i32, i32) = (12, 8);

/// Why a node lacks a feature.
#[derive(Clone, Copy)]
struct Obstacle {
    cause: &'static str,
    remedy: &'static str,
}

/// Adds each sharing feature either to those that the node has, or to those that it lacks.
pub fn describe(inventory: &mut Inventory, gpus: &Gpus, settings: &Settings) {
    let to_hook = obstacle_to_hook(gpus);
    let to_swap = to_hook.or_else(|| obstacle_to_swap(gpus, settings));
    for (feature, obstacle) in [
        (features::COOPERATIVE_LIMITS, to_hook),
        (features::TIME_SLICING, to_hook),
        (features::SWAP, to_swap),
    ] {
        match obstacle {
            Some(Obstacle { cause, remedy }) => {
                inventory.lacks.push(Finding::new(feature, cause, remedy));
            }
            None => inventory.features.push(feature.to_owned()),
        }
    }
}

/// Every sharing feature depends on the hook library.
fn obstacle_to_hook(gpus: &Gpus) -> Option<Obstacle> {
    let remedy = "move it to another pool";
    if gpus.devices().is_empty() {
        Some(Obstacle { cause: "it has no real GPUs", remedy })
    } else if hook::LIBRARY.is_empty() {
        Some(Obstacle { cause: "there is no hook library for its processor", remedy })
    } else if gpus.devices().iter().all(|device| device.mig.is_some()) {
        let remedy = "turn MIG off, or move it to another pool";
        Some(Obstacle { cause: "all its GPUs are divided by MIG", remedy })
    } else {
        None
    }
}

fn obstacle_to_swap(gpus: &Gpus, settings: &Settings) -> Option<Obstacle> {
    if gpus.cuda_version() < Some(CUDA_WITH_CHECKPOINTS) {
        let remedy = "install the driver 570 or a later one";
        Some(Obstacle { cause: "its driver cannot checkpoint a process", remedy })
    } else if !settings.is_personal() && !nix::unistd::geteuid().is_root() {
        Some(Obstacle { cause: "its agent is not root", remedy: "run the agent as root" })
    } else {
        None
    }
}
