//! Amounts of the three resources that have quotas: GPUs, CPU and memory.
//!
//! The arithmetic is marked `#[inline]`, because the scheduler, in another crate, spends a fifth of
//! its time on it otherwise.

use std::{
    array,
    iter::Sum,
    ops::{Add, AddAssign, Index, IndexMut, Sub, SubAssign},
};

use allot_bus_schemas::{Resource, units};
use serde::{Deserialize, Serialize};

pub const RESOURCES: [Resource; 3] = [Resource::Gpu, Resource::Cpu, Resource::Memory];

/// The amount of an unlimited quota. Sums saturate at this value, so anything plus an unlimited
/// quota is unlimited. Real amounts stay far below it.
pub const UNLIMITED: u128 = u128::MAX;

/// An amount of each resource: GPUs in millionths, CPU in millicores and memory in bytes.
/// All arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amounts([u128; 3]);

impl Amounts {
    pub const ZERO: Self = Self([0; 3]);

    #[inline]
    pub fn new(gpu: u64, cpu: u64, memory: u64) -> Self {
        Self([gpu.into(), cpu.into(), memory.into()])
    }

    pub fn from_fn(amount: impl FnMut(Resource) -> u128) -> Self {
        Self(RESOURCES.map(amount))
    }

    #[inline]
    pub fn gpu(&self) -> u128 {
        self[Resource::Gpu]
    }

    #[must_use]
    #[inline]
    pub fn times(self, count: impl Into<u128>) -> Self {
        let count = count.into();
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }

    #[must_use]
    #[inline]
    pub fn min(self, other: Self) -> Self {
        self.zip(other, u128::min)
    }

    #[must_use]
    #[inline]
    pub fn max(self, other: Self) -> Self {
        self.zip(other, u128::max)
    }

    /// Returns the first resource in which this amount is above the bound.
    #[inline]
    pub fn above(&self, bound: &Self) -> Option<Resource> {
        RESOURCES.into_iter().find(|&resource| self[resource] > bound[resource])
    }

    /// Returns the first resource in which adding the request would take this amount beyond the
    /// bound. A resource that the request does not ask for never counts, even if it is exceeded.
    #[inline]
    pub fn exceeded_with(&self, request: &Self, bound: &Self) -> Option<Resource> {
        let total = *self + *request;
        RESOURCES
            .into_iter()
            .find(|&resource| request[resource] > 0 && total[resource] > bound[resource])
    }

    #[inline]
    pub fn stays_within(&self, request: &Self, bound: &Self) -> bool {
        self.exceeded_with(request, bound).is_none()
    }

    #[inline]
    fn zip(self, other: Self, combine: impl Fn(u128, u128) -> u128) -> Self {
        Self(array::from_fn(|index| combine(self.0[index], other.0[index])))
    }
}

#[inline]
fn index_of(resource: Resource) -> usize {
    match resource {
        Resource::Gpu | Resource::Unspecified => 0,
        Resource::Cpu => 1,
        Resource::Memory => 2,
    }
}

impl Index<Resource> for Amounts {
    type Output = u128;

    #[inline]
    fn index(&self, resource: Resource) -> &u128 {
        &self.0[index_of(resource)]
    }
}

impl IndexMut<Resource> for Amounts {
    #[inline]
    fn index_mut(&mut self, resource: Resource) -> &mut u128 {
        &mut self.0[index_of(resource)]
    }
}

impl Add for Amounts {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        self.zip(other, u128::saturating_add)
    }
}

impl Sub for Amounts {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.zip(other, u128::saturating_sub)
    }
}

impl AddAssign for Amounts {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amounts {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Amounts {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// Returns the value that stands for one GPU, one core or one byte in an [`Amounts`].
pub fn per_unit(resource: Resource) -> u64 {
    match resource {
        Resource::Gpu | Resource::Unspecified => units::GPU,
        Resource::Cpu => units::CORE,
        Resource::Memory => 1,
    }
}

/// Formats an amount for use in a sentence, such as `1.5 GPUs`, `1 core` or `16Gi of memory`.
pub fn format_amount(resource: Resource, amount: impl Into<u128>) -> String {
    let amount = amount.into();
    let noun = match resource {
        Resource::Gpu | Resource::Unspecified => "GPU",
        Resource::Cpu => "core",
        Resource::Memory => return format!("{} of memory", units::format_bytes(amount)),
    };
    let number = units::format_decimal(units::to_decimal(amount, per_unit(resource)));
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}
