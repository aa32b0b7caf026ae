//! The roles that a workload's pods can have. Each role has a spec of its own.

use allot_bus_schemas::{Needs, PodNeeds, WorkloadSpec, WorkloadSubmitted};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The first pod of a distributed workload that has a `masterSpec`.
    Master,
    /// The first pod of each replica, in a workload that has a `leaderSpec`.
    Leader,
    /// Every other pod. The workers' spec also has the fields that describe the whole workload.
    Worker,
}

impl Role {
    /// Returns the name of the field of a submission that holds this role's spec.
    pub fn holder(self) -> &'static str {
        match self {
            Self::Master => "masterSpec",
            Self::Leader => "leaderSpec",
            Self::Worker => "spec",
        }
    }

    /// Returns what each pod of this role needs, or `None` if the workload has no such pods.
    pub(crate) fn needs_mut(self, needs: &mut Needs) -> Option<&mut PodNeeds> {
        match self {
            Self::Master => needs.master.as_deref_mut(),
            Self::Leader => needs.leader.as_deref_mut(),
            Self::Worker => needs.worker.as_deref_mut(),
        }
    }

    pub(crate) fn spec(self, submitted: &WorkloadSubmitted) -> Option<&WorkloadSpec> {
        match self {
            Self::Master => submitted.master_spec.as_deref(),
            Self::Leader => submitted.leader_spec.as_deref(),
            Self::Worker => submitted.spec.as_deref(),
        }
    }
}

/// Returns the specs that a workload has, each with its role. The workers' is first.
pub(crate) fn specs(submitted: &WorkloadSubmitted) -> impl Iterator<Item = (Role, &WorkloadSpec)> {
    let roles = [Role::Worker, Role::Master, Role::Leader];
    roles.into_iter().filter_map(|role| Some((role, role.spec(submitted)?)))
}

/// Returns the given specs that are not `None`, each with its role.
pub(crate) fn specs_mut(
    [worker, master, leader]: [&mut Option<Box<WorkloadSpec>>; 3],
) -> impl Iterator<Item = (Role, &mut WorkloadSpec)> {
    let specs = [(Role::Worker, worker), (Role::Master, master), (Role::Leader, leader)];
    specs.into_iter().filter_map(|(role, spec)| Some((role, spec.as_deref_mut()?)))
}

/// Returns the needs of each role that a workload has.
pub(crate) fn all_needs_mut(needs: &mut Needs) -> impl Iterator<Item = &mut PodNeeds> {
    let all = [&mut needs.worker, &mut needs.master, &mut needs.leader];
    all.into_iter().filter_map(|pod| pod.as_deref_mut())
}
