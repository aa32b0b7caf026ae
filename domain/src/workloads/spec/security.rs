//! Checks the form of a spec's `security` section. Whether the workload's project may have those
//! settings is decided later, in `privileges.rs`.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Refusal, SeccompProfile, Security, UidGidSource, WorkloadSpec, privileges,
};

use super::fault::{Fault, incomplete, invalid};
use crate::{
    names::{check_count, check_word},
    within::Within,
};

const MAX_GROUPS: usize = 256;

pub(super) fn normalise(security: &mut Security) -> Result<(), Fault> {
    let mut capabilities = BTreeSet::new();
    for name in &security.capabilities {
        capabilities.insert(privileges::read_capability(name).within("capabilities")?);
    }
    security.capabilities = capabilities.into_iter().collect();
    check_word::<SeccompProfile>(security.seccomp_profile_type, "seccompProfileType")?;

    // These are all the user and group ids that the spec chooses.
    let mut ids = supplemental_groups(security).within("supplementalGroups")?;
    ids.extend(security.run_as_uid);
    ids.extend(security.run_as_gid);
    let source: UidGidSource = check_word(security.uid_gid_source, "uidGidSource")?;
    if !ids.is_empty() && source == UidGidSource::FromIdpToken {
        return invalid("uidGidSource", "make it custom, or leave out the ids");
    }
    if security.run_as_non_root() && security.run_as_uid == Some(0) {
        return invalid("runAsUid", "0 is root; give another, or leave out runAsNonRoot");
    }
    if ids.iter().any(|id| *id > i32::MAX as u32) {
        return invalid("runAsUid", "give ids below 2^31");
    }
    if ids.is_empty() && source == UidGidSource::Custom {
        return incomplete("uidGidSource", "give runAsUid too");
    }
    if security.run_as_gid.is_some() && security.run_as_uid.is_none() {
        return incomplete("runAsGid", "give runAsUid too");
    }
    if !ids.is_empty() {
        security.set_uid_gid_source(UidGidSource::Custom);
    }
    Ok(())
}

/// Parses the comma-separated list of supplemental group ids.
pub(crate) fn supplemental_groups(security: &Security) -> Result<Vec<u32>, Refusal> {
    let words = security.supplemental_groups.split(',').map(str::trim);
    let groups: Vec<u32> =
        words.filter(|word| !word.is_empty()).map(str::parse).collect::<Result<_, _>>().map_err(
            |_| Refusal::invalid("give numbers with commas between them, such as 100,2001"),
        )?;
    check_count(groups.len(), MAX_GROUPS, "supplemental groups")?;
    Ok(groups)
}

pub(super) fn uses_host_network(spec: &WorkloadSpec) -> bool {
    spec.security.as_ref().is_some_and(|security| security.host_network())
}
