//! The free capacity of one node.

use smallvec::{SmallVec, smallvec};

/// Some of a node's GPUs, as indexes into [`Host::devices`](super::Host::devices). An index differs
/// from the GPU's number when one of the node's GPUs is withheld, that is, out of service.
pub type GpuIndexes = SmallVec<[usize; 8]>;

/// What is free on a node. The amounts are signed, because a node can come back from a restart with
/// less than its pods were given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// The free memory of each GPU, in the order of the host's devices.
    pub gpu_bytes: SmallVec<[i64; 8]>,
    pub cpu_millicores: i64,
    pub memory_bytes: i64,
    /// The free amount of each extended resource, in the order of the node's inventory.
    pub extended: SmallVec<[i64; 2]>,
}

impl Capacity {
    /// Returns what is free in both.
    pub fn intersection(&self, other: &Self) -> Self {
        let smaller = |(a, b): (&i64, &i64)| *a.min(b);
        Self {
            gpu_bytes: self.gpu_bytes.iter().zip(&other.gpu_bytes).map(smaller).collect(),
            cpu_millicores: self.cpu_millicores.min(other.cpu_millicores),
            memory_bytes: self.memory_bytes.min(other.memory_bytes),
            extended: self.extended.iter().zip(&other.extended).map(smaller).collect(),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.cpu_millicores = self.cpu_millicores.saturating_add(other.cpu_millicores);
        self.memory_bytes = self.memory_bytes.saturating_add(other.memory_bytes);
        for (amount, more) in self.gpu_bytes.iter_mut().zip(&other.gpu_bytes) {
            *amount = amount.saturating_add(*more);
        }
        for (amount, more) in self.extended.iter_mut().zip(&other.extended) {
            *amount = amount.saturating_add(*more);
        }
    }

    /// Returns a capacity with the same devices and resources, and none of any.
    pub fn emptied(&self) -> Self {
        Self {
            gpu_bytes: smallvec![0; self.gpu_bytes.len()],
            cpu_millicores: 0,
            memory_bytes: 0,
            extended: smallvec![0; self.extended.len()],
        }
    }

    pub fn has_more_of_anything(&self, other: &Self) -> bool {
        self.amounts().zip(other.amounts()).any(|(amount, other)| amount > other)
    }

    pub fn is_overcommitted(&self) -> bool {
        self.amounts().any(|amount| amount < 0)
    }

    /// Returns the free CPU, which is 0 if the node is overcommitted.
    pub fn usable_millicores(&self) -> u64 {
        self.cpu_millicores.max(0) as u64
    }

    fn amounts(&self) -> impl Iterator<Item = i64> {
        let lists = self.gpu_bytes.iter().chain(&self.extended).copied();
        [self.cpu_millicores, self.memory_bytes].into_iter().chain(lists)
    }
}
