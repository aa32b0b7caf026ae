//! How a workload's pods are numbered, and what each is charged against its project's quota.
//!
//! The master, if there is one, has index 0. The replicas follow, one after another. A replica is
//! its leader, if there is one, followed by its workers.

use std::{ops::Range, sync::LazyLock};

use allot_bus_schemas::{Gpu, Needs, PodNeeds, WorkloadSubmitted, units::GPU};

use crate::{Amounts, PoolId, role::Role};

static EMPTY_NEEDS: LazyLock<Needs> = LazyLock::new(Needs::default);
static EMPTY_POD_NEEDS: LazyLock<PodNeeds> = LazyLock::new(PodNeeds::default);

/// Answers questions about a workload's pods from its [`Needs`].
#[derive(Clone, Copy)]
pub struct Shape<'a>(pub &'a Needs);

impl<'a> Shape<'a> {
    pub fn of(submitted: &'a WorkloadSubmitted) -> Self {
        Self(submitted.needs.as_ref().unwrap_or_else(|| &EMPTY_NEEDS))
    }

    pub fn pools(self) -> impl Iterator<Item = PoolId> {
        self.0.pool_ids.iter().copied().map(PoolId)
    }

    pub fn is_elastic(self) -> bool {
        self.0.max_replicas > self.0.min_replicas
    }

    /// Returns the indexes of the pods that must start together.
    #[inline]
    pub fn minimum(self) -> Range<u32> {
        0..self.pods_with(self.0.min_replicas)
    }

    /// Returns how many pods the workload has when it has this many replicas.
    #[inline]
    pub fn pods_with(self, replicas: u32) -> u32 {
        self.masters().saturating_add(replicas.saturating_mul(self.pods_per_replica()))
    }

    /// Returns the indexes of one replica's pods.
    pub fn pods_of(self, replica: u32) -> Range<u32> {
        self.pods_with(replica)..self.pods_with(replica + 1)
    }

    /// Returns the replica that a pod belongs to, or `None` for the master.
    pub fn replica_of(self, index: u32) -> Option<u32> {
        index.checked_sub(self.masters()).map(|index| index / self.pods_per_replica())
    }

    /// Returns how many whole replicas the workload has when it has this many pods.
    pub fn replicas_in(self, pods: usize) -> u32 {
        (pods as u32).saturating_sub(self.masters()) / self.pods_per_replica()
    }

    #[inline]
    pub fn role(self, index: u32) -> Role {
        let Some(index) = index.checked_sub(self.masters()) else { return Role::Master };
        if self.0.leader.is_some() && index % self.pods_per_replica() == 0 {
            Role::Leader
        } else {
            Role::Worker
        }
    }

    #[inline]
    pub fn pod(self, index: u32) -> &'a PodNeeds {
        self.needs_of(self.role(index))
    }

    #[inline]
    pub fn needs_of(self, role: Role) -> &'a PodNeeds {
        let needs = match role {
            Role::Master => &self.0.master,
            Role::Leader => &self.0.leader,
            Role::Worker => &self.0.worker,
        };
        needs.as_deref().unwrap_or_else(|| &EMPTY_POD_NEEDS)
    }

    /// Returns the needs of each role, with how many such pods there are in this many replicas.
    #[inline]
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

    /// Returns a pod's charge. Its GPU part is passed in, because it depends on the GPUs it got.
    pub fn charge(self, index: u32, gpu_charge: u64) -> Amounts {
        let pod = self.pod(index);
        Amounts::new(gpu_charge, pod.cpu_millicores, pod.memory_bytes)
    }

    #[inline]
    fn masters(self) -> u32 {
        u32::from(self.0.master.is_some())
    }

    #[inline]
    fn pods_per_replica(self) -> u32 {
        let leaders = u32::from(self.0.leader.is_some());
        self.0.workers_per_replica.saturating_add(leaders).max(1)
    }
}

/// Returns whether the pod asks for part of each GPU. A pod that asks by memory has a portion of 0.
#[inline]
pub fn is_fraction(pod: &PodNeeds) -> bool {
    pod.gpu_devices > 0 && u64::from(pod.gpu_portion) < GPU
}

/// Returns how much memory the pod takes of a GPU that offers `offered_bytes`. A portion is rounded
/// down, so that ten tenths fit.
#[inline]
pub fn gpu_bytes(pod: &PodNeeds, offered_bytes: u64) -> u64 {
    match u64::from(pod.gpu_portion) {
        0 => pod.gpu_memory_bytes,
        GPU => offered_bytes,
        portion => {
            let bytes = u128::from(offered_bytes) * u128::from(portion) / u128::from(GPU);
            (bytes as u64).max(1)
        }
    }
}

/// Returns how many millionths of a GPU the pod is charged for one that offers `offered_bytes`.
pub fn gpu_charge(pod: &PodNeeds, offered_bytes: u64) -> u64 {
    let portion = u64::from(pod.gpu_portion);
    if portion == 0 {
        let millionths =
            u128::from(pod.gpu_memory_bytes) * u128::from(GPU) / u128::from(offered_bytes.max(1));
        millionths.clamp(1, GPU.into()) as u64
    } else if pod.mig_profile.is_empty() {
        portion
    } else {
        portion * mig_slices(&pod.mig_profile).unwrap_or(1)
    }
}

/// Returns the number of compute slices in a MIG profile: 3 for `3g.40gb`, and 1 for `1c.3g.40gb`,
/// which is a third of that.
pub(super) fn mig_slices(profile: &str) -> Option<u64> {
    let slices = profile.split('.').find_map(|part| part.strip_suffix(['c', 'g'])?.parse().ok())?;
    if (1..=16).contains(&slices) { Some(slices) } else { None }
}

/// Returns how many GPUs the device counts as. A MIG device under NVIDIA's mixed strategy, where
/// pods ask for it by profile, counts as one for each of its slices.
pub fn gpu_weight(gpu: &Gpu) -> u64 {
    if gpu.only_by_profile { mig_slices(&gpu.mig_profile).unwrap_or(1) } else { 1 }
}

/// Returns whether the device is of the kind that the pod asks for. A MIG device under NVIDIA's
/// single strategy, where pods name no profile, serves as a whole GPU, but is not divided further.
pub fn may_use(pod: &PodNeeds, gpu: &Gpu) -> bool {
    if gpu.only_by_profile {
        return pod.mig_profile == gpu.mig_profile;
    }
    pod.mig_profile.is_empty() && (gpu.mig_profile.is_empty() || !is_fraction(pod))
}
