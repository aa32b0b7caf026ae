//! The UIDs, GIDs and ports that Allot assigns on nodes.

use std::ops::RangeInclusive;

use crate::{Port, PosixUser, ServiceType};

/// The UIDs and GIDs that Allot assigns. They lie above the ranges that systemd gives to
/// containers, and below 2^31, which some programs cannot handle.
pub const ASSIGNED_IDS: RangeInclusive<u32> = 1_880_000_000..=2_139_999_999;

/// The node ports that a user may choose for a workload. Kubernetes uses the same range.
pub const FIXED_PORTS: RangeInclusive<u32> = 30_000..=32_767;

/// Returns the UID for a user who has not been given one, or the GID of a project. One range serves
/// both, because a user and a project never have the same entity id.
pub fn assigned_id(entity_id: u64) -> u32 {
    let count = u64::from(ASSIGNED_IDS.end() - ASSIGNED_IDS.start() + 1);
    ASSIGNED_IDS.start() + (entity_id % count) as u32
}

impl PosixUser {
    /// Whether new files belong to a project's group, and so should be writable by that group.
    pub fn has_project_group(&self) -> bool {
        self.gid.is_some_and(|gid| ASSIGNED_IDS.contains(&gid))
    }
}

impl Port {
    /// Whether the port is open to everyone who can reach its node.
    pub fn is_public(&self) -> bool {
        self.service_type() == ServiceType::NodePort
    }
}
