//! The ids and the ports that Allot hands out on nodes.

use std::ops::RangeInclusive;

use crate::{Port, PosixUser, ServiceType};

/// Between the ranges that systemd gives to containers and 2^31, which some programs cannot count beyond.
pub const ASSIGNED_IDS: RangeInclusive<u32> = 1_880_000_000..=2_139_999_999;

/// The ports that anyone may fix for a workload. It is the range that Kubernetes uses.
pub const FIXED_PORTS: RangeInclusive<u32> = 30_000..=32_767;

/// The UID of a user who has none of their own, or the GID of a project. Users and projects never share an id.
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
    /// Whether it is open to all who can reach its node.
    pub fn is_public(&self) -> bool {
        self.service_type() == ServiceType::NodePort
    }
}
