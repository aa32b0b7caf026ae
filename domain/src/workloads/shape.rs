//! How a workload's pods are numbered, and what each is charged.

use std::{ops::Range, sync::LazyLock};

use allot_bus_schemas::{Gpu, Needs, PodNeeds, WorkloadSubmitted, units::GPU};

use crate::{Amounts, PoolId};

static NO_NEEDS: LazyLock<Needs> = LazyLock::new(Needs::default);
static NO_POD: LazyLock<PodNeeds> = LazyLock::new(PodNeeds::default);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Master,
    Leader,
    Worker,
}

impl Role {
    /// The field that has its spec.
    pub fn holder(self) -> &'static str {
        match self {
            Self::Master => "masterSpec",
            Self::Leader => "leaderSpec",
            Self::Worker => "spec",
        }
    }
}

/// A view of [`Needs`].
#[derive(Clone, Copy)]
pub struct Shape<'a>(pub &'a Needs);

impl<'a> Shape<'a> {
    pub fn of(submitted: &'a WorkloadSubmitted) -> Self {
        Self(submitted.needs.as_ref().unwrap_or_else(|| &NO_NEEDS))
    }

    pub fn pools(self) -> impl Iterator<Item = PoolId> {
        self.0.pool_ids.iter().copied().map(PoolId)
    }

    pub fn is_elastic(self) -> bool {
        self.0.max_replicas > self.0.min_replicas
    }

    /// The pods that must start together.
    pub fn minimum(self) -> Range<u32> {
        0..self.pods_with(self.0.min_replicas)
    }

    pub fn pods_with(self, replicas: u32) -> u32 {
        self.masters().saturating_add(replicas.saturating_mul(self.replica_size()))
    }

    pub fn pods_of(self, replica: u32) -> Range<u32> {
        self.pods_with(replica)..self.pods_with(replica + 1)
    }

    /// `None` for the master.
    pub fn replica_of(self, index: u32) -> Option<u32> {
        index.checked_sub(self.masters()).map(|index| index / self.replica_size())
    }

    pub fn replicas_in(self, pods: usize) -> u32 {
        (pods as u32).saturating_sub(self.masters()) / self.replica_size()
    }

    pub fn role(self, index: u32) -> Role {
        match index.checked_sub(self.masters()) {
            None => Role::Master,
            Some(index) if self.0.leader.is_some() && index % self.replica_size() == 0 => {
                Role::Leader
            }
            Some(_) => Role::Worker,
        }
    }

    pub fn pod(self, index: u32) -> &'a PodNeeds {
        self.needs_of(self.role(index))
    }

    pub fn needs_of(self, role: Role) -> &'a PodNeeds {
        let needs = match role {
            Role::Master => &self.0.master,
            Role::Leader => &self.0.leader,
            Role::Worker => &self.0.worker,
        };
        needs.as_deref().unwrap_or_else(|| &NO_POD)
    }

    /// How many pods of each role this many replicas come to.
    pub fn counts(self, replicas: u32) -> impl Iterator<Item = (&'a PodNeeds, u64)> {
        let replicas = u64::from(replicas);
        let counts = [
            (&self.0.master, 1),
            (&self.0.leader, replicas),
            (&self.0.worker, replicas * u64::from(self.0.workers_per_replica)),
        ];
        counts
            .into_iter()
            .filter_map(|(needs, count)| Some((needs.as_deref()?, count)))
            .filter(|(_, count)| *count > 0)
    }

    pub fn charge(self, index: u32, gpu_charge: u64) -> Amounts {
        let pod = self.pod(index);
        Amounts::new(gpu_charge, pod.cpu_millicores, pod.memory_bytes)
    }

    fn masters(self) -> u32 {
        self.0.master.is_some().into()
    }

    fn replica_size(self) -> u32 {
        self.0.workers_per_replica.saturating_add(self.0.leader.is_some().into()).max(1)
    }
}

pub fn is_fraction(pod: &PodNeeds) -> bool {
    pod.gpu_devices > 0 && u64::from(pod.gpu_portion) < GPU
}

/// The bytes that the pod takes of a GPU that offers this many. Rounded down, so that ten tenths fit.
pub fn gpu_bytes(pod: &PodNeeds, offered: u64) -> u64 {
    match u64::from(pod.gpu_portion) {
        0 => pod.gpu_memory_bytes,
        GPU => offered,
        portion => ((u128::from(offered) * u128::from(portion) / u128::from(GPU)) as u64).max(1),
    }
}

/// The millionths that the pod is charged for a GPU that offers this many bytes.
pub fn gpu_charge(pod: &PodNeeds, offered: u64) -> u64 {
    match pod.gpu_portion {
        0 => (u128::from(pod.gpu_memory_bytes) * u128::from(GPU) / u128::from(offered.max(1)))
            .clamp(1, GPU.into()) as u64,
        portion if pod.mig_profile.is_empty() => portion.into(),
        portion => u64::from(portion) * slices_in(&pod.mig_profile).unwrap_or(1),
    }
}

/// The `3` of a MIG profile such as `3g.40gb`, and the `1` of `1c.3g.40gb`, which is a third of that.
pub(super) fn slices_in(profile: &str) -> Option<u64> {
    profile
        .split('.')
        .find_map(|part| part.strip_suffix(['c', 'g'])?.parse().ok())
        .filter(|slices| (1..=16).contains(slices))
}

/// How many GPUs the device counts as.
pub fn gpu_weight(gpu: &Gpu) -> u64 {
    slices_in(&gpu.mig_profile).filter(|_| gpu.only_by_profile).unwrap_or(1)
}

/// Whether the device is of the kind that the pod asks for.
pub fn may_use(pod: &PodNeeds, gpu: &Gpu) -> bool {
    match gpu.only_by_profile {
        true => pod.mig_profile == gpu.mig_profile,
        false => pod.mig_profile.is_empty() && (gpu.mig_profile.is_empty() || !is_fraction(pod)),
    }
}
