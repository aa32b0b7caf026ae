//! What a placement is charged. For a slice in bytes that depends on the GPU, and so must a placement under a cap.

use allot_bus_schemas::PodPlacement;
use allot_domain::Amounts;

use super::{Draft, Placer};
use crate::index::{Horizon, Host};

impl<'a> Placer<'a> {
    pub fn charge(&self, pods: &[PodPlacement]) -> Amounts {
        pods.iter().map(|pod| self.shape.charge(pod.index, pod.gpu_charge.into())).sum()
    }

    /// The least that its minimum could be charged. `None` if it would not fit even on empty nodes.
    pub fn least_charge(&self) -> Option<Amounts> {
        if !self.charge_varies() {
            return self
                .fits_empty_nodes()
                .then(|| self.pool.estimate(self.shape, self.shape.0.min_replicas));
        }
        self.place_cheaply(&mut Draft::new(Horizon::Empty), &self.minimum(), None)
            .map(|pods| self.charge(&pods))
    }

    /// Like [`Self::place`], but breaks no cap, even beside what the draft has `charged` to the project already.
    pub fn place_within_caps(
        &self,
        draft: &mut Draft,
        pods: &[u32],
        among: Option<&[&'a Host]>,
        charged: Amounts,
    ) -> Option<Vec<PodPlacement>> {
        let keep_if_affordable = |draft: &mut Draft, placed: Vec<PodPlacement>| {
            let capped = self.pool.capped(
                self.project,
                &(charged + self.charge(&placed)),
                self.shape.0.preemptible,
                false,
            );
            if capped.is_some() {
                self.take_back(draft, &placed);
            }
            capped.is_none().then_some(placed)
        };
        let preferred = self.place(draft, pods, among)?;
        keep_if_affordable(draft, preferred).or_else(|| {
            let cheapest =
                self.charge_varies().then(|| self.place_cheaply(draft, pods, among))??;
            keep_if_affordable(draft, cheapest)
        })
    }

    /// This placer, and then ones that keep to ever larger GPUs, where the charge is less.
    pub fn ever_cheaper(self) -> impl DoubleEndedIterator<Item = Self> {
        let larger = self.pool.gpu_sizes.iter().skip(1).filter(move |_| self.charge_varies());
        [self].into_iter().chain(larger.map(move |size| Self { smallest_gpu: *size, ..self }))
    }

    fn charge_varies(&self) -> bool {
        self.pool.gpu_sizes.len() > 1
            && self.shape.counts(1).any(|(pod, _)| pod.gpu_memory_bytes > 0)
    }

    /// Fills the largest GPUs first. A gang that must keep to one domain takes the largest size that suffices.
    fn place_cheaply(
        &self,
        draft: &mut Draft,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        if !self.shape.0.required_level.is_empty() {
            return self.ever_cheaper().rev().find_map(|placer| placer.place(draft, pods, among));
        }
        let mut placed = Vec::new();
        for batch in self.batches(pods) {
            let before = placed.len();
            for placer in self.ever_cheaper().rev() {
                let more =
                    placer.fill(draft, batch.needs, &batch.pods[placed.len() - before..], among);
                placed.extend(more);
            }
        }
        if placed.len() < pods.len() {
            self.take_back(draft, &placed);
            return self.place(draft, pods, among);
        }
        placed.sort_by_key(|pod| pod.index);
        Some(placed)
    }
}
