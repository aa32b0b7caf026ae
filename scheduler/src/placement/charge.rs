//! What a placement is charged to its queues (its project and department), and placing within their
//! caps, which are their quotas and limits.
//!
//! A request for GPU memory is charged as a fraction of the GPU that it lands on: 20Gi is a quarter
//! of an 80Gi GPU, and half of a 40Gi one. In a pool with GPUs of several sizes, the placement that
//! the strategy prefers can therefore exceed a cap that a placement on larger GPUs stays within.

use std::{collections::btree_set, iter};

use allot_bus_schemas::PodPlacement;
use allot_domain::Amounts;

use super::{Overlay, Placer};
use crate::index::{CapViolation, Horizon, Host};

impl<'a> Placer<'a> {
    pub fn charge(&self, pods: &[PodPlacement]) -> Amounts {
        pods.iter().map(|pod| self.shape.charge(pod.index, pod.gpu_charge.into())).sum()
    }

    /// Returns the first cap that this charge would exceed, on top of what the queues hold.
    pub fn cap_violation(&self, charge: &Amounts) -> Option<CapViolation> {
        self.pool.caps(self.project, self.shape).find_map(|usage| usage.violation(charge))
    }

    /// Returns the least that the workload's minimum of pods could be charged, or `None` if it
    /// would not fit even on empty nodes.
    pub fn min_charge(&self) -> Option<Amounts> {
        if self.charge_depends_on_gpu() {
            let mut overlay = Overlay::new(Horizon::Empty);
            let pods = self.place_cheapest(&mut overlay, &self.min_pods(), None)?;
            Some(self.charge(&pods))
        } else if self.fits_empty_nodes(|_| true) {
            Some(self.pool.estimate(self.shape, self.shape.0.min_replicas))
        } else {
            None
        }
    }

    /// Like [`Self::place`], but exceeds no cap. `already_charged` is for the pods that the caller
    /// has placed in the overlay before, which the queues do not count yet.
    pub fn place_within_caps(
        &self,
        overlay: &mut Overlay,
        pods: &[u32],
        among: Option<&[&'a Host]>,
        already_charged: Amounts,
    ) -> Option<Vec<PodPlacement>> {
        let is_within_caps = |placed: &[PodPlacement]| {
            self.cap_violation(&(already_charged + self.charge(placed))).is_none()
        };
        let preferred = self.place(overlay, pods, among)?;
        if is_within_caps(&preferred) {
            return Some(preferred);
        }
        self.unplace(overlay, &preferred);

        if !self.charge_depends_on_gpu() {
            return None;
        }
        let cheapest = self.place_cheapest(overlay, pods, among)?;
        if is_within_caps(&cheapest) {
            return Some(cheapest);
        }
        self.unplace(overlay, &cheapest);
        None
    }

    /// Returns this placer, and then placers that keep to larger and larger GPUs, if the workload
    /// is charged less there.
    pub fn with_ever_larger_gpus(self) -> impl DoubleEndedIterator<Item = Self> {
        let mut larger_sizes = btree_set::Iter::default();
        if self.charge_depends_on_gpu() {
            larger_sizes = self.pool.gpu_sizes_bytes.iter();
            larger_sizes.next();
        }
        iter::once(self).chain(larger_sizes.map(move |size| Self { min_gpu_bytes: *size, ..self }))
    }

    fn charge_depends_on_gpu(&self) -> bool {
        self.pool.gpu_sizes_bytes.len() > 1
            && self.shape.counts(1).any(|(pod, _)| pod.gpu_memory_bytes > 0)
    }

    /// Fills the largest GPUs first. A gang that must stay in one topology domain is placed in one
    /// piece, with the highest `min_gpu_bytes` at which it fits.
    fn place_cheapest(
        &self,
        overlay: &mut Overlay,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let largest_first = || self.with_ever_larger_gpus().rev();
        if !self.shape.0.required_level.is_empty() {
            return largest_first().find_map(|placer| placer.place(overlay, pods, among));
        }
        let mut placed = Vec::new();
        for batch in self.batches(pods) {
            let mut remaining = batch.pods.as_slice();
            for placer in largest_first() {
                let more = placer.place_greedily(overlay, batch.needs, remaining, among);
                remaining = &remaining[more.len()..];
                placed.extend(more);
            }
        }
        if placed.len() < pods.len() {
            self.unplace(overlay, &placed);
            return self.place(overlay, pods, among);
        }
        placed.sort_by_key(|pod| pod.index);
        Some(placed)
    }
}
