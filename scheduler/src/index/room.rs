//! What is free on one node.

use smallvec::SmallVec;

/// Some of a node's GPUs, by their places in its list.
pub type Gpus = SmallVec<[usize; 8]>;

/// Amounts are signed, since a node can come back smaller than what runs on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// Free bytes of each GPU.
    pub gpus: SmallVec<[i64; 8]>,
    pub cpu: i64,
    pub memory: i64,
    /// In the order of the node's extended resources.
    pub extended: SmallVec<[i64; 2]>,
}

impl Room {
    /// What is free in both.
    pub fn least(&self, other: &Self) -> Self {
        Self {
            gpus: self.gpus.iter().zip(&other.gpus).map(|(a, b)| *a.min(b)).collect(),
            cpu: self.cpu.min(other.cpu),
            memory: self.memory.min(other.memory),
            extended: self.extended.iter().zip(&other.extended).map(|(a, b)| *a.min(b)).collect(),
        }
    }

    pub fn has_more_of_anything(&self, other: &Self) -> bool {
        self.amounts().zip(other.amounts()).any(|(own, other)| own > other)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.amounts().any(|amount| amount < 0)
    }

    fn amounts(&self) -> impl Iterator<Item = i64> {
        [self.cpu, self.memory].into_iter().chain(self.gpus.iter().chain(&self.extended).copied())
    }
}
