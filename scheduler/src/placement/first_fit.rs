//! Finding the nodes on which a workload that does not fit is closest to fitting. These are the
//! nodes that it reserves, and the nodes that an explanation names.

use super::{Overlay, Placer};
use crate::index::{Horizon, Host};

impl<'a> Placer<'a> {
    /// Returns eligible nodes that would hold the workload's minimum of pods, counting as occupied
    /// only what `horizon` counts, the emptiest first. If the workload requires a topology level,
    /// they are from the domain in which those nodes have the most GPU free.
    pub fn emptiest_nodes_that_suffice(
        &self,
        horizon: Horizon,
        is_eligible: impl Fn(&Host) -> bool,
    ) -> Option<Vec<&'a Host>> {
        let mut best: Option<(u64, Vec<&Host>)> = None;
        for domain in self.pool.emptiest_domains(self.required_depth()?) {
            if best.as_ref().is_some_and(|(best_free_gpu, _)| *best_free_gpu >= domain.free_gpu) {
                break;
            }
            let hosts = || {
                self.pool.hosts_of(domain.nodes.iter().copied()).filter(|host| is_eligible(host))
            };
            let mut overlay = Overlay::new(horizon);
            if !self.first_fit(&mut overlay, hosts) {
                continue;
            }
            let used_count = overlay.changed_nodes().count();
            let used: Vec<_> =
                hosts().filter(|host| overlay.has_changed(host.id())).take(used_count).collect();
            let free_gpu = used.iter().map(|host| host.free_gpu(host.free(Horizon::Later))).sum();
            if best.as_ref().is_none_or(|(best_free_gpu, _)| free_gpu > *best_free_gpu) {
                best = Some((free_gpu, used));
            }
        }
        best.map(|(_, hosts)| hosts)
    }

    /// Puts each pod of the workload's minimum on the first of these nodes that can take it,
    /// without scoring them. Returns whether all pods fit. The pods that did fit stay in the
    /// overlay either way.
    pub fn first_fit<Hosts: Iterator<Item = &'a Host>>(
        &self,
        overlay: &mut Overlay,
        hosts: impl Fn() -> Hosts,
    ) -> bool {
        for batch in self.batches(&self.min_pods()) {
            let mut remaining = batch.pods.as_slice();
            for host in hosts() {
                if remaining.is_empty() {
                    break;
                }
                if !self.fits(host, overlay.free(host), batch.needs)
                    || !self.admits(host, batch.needs, overlay.horizon)
                {
                    continue;
                }
                while let [index, later @ ..] = remaining
                    && self.place_on(overlay, host, *index).is_some()
                {
                    remaining = later;
                }
            }
            if !remaining.is_empty() {
                return false;
            }
        }
        true
    }
}
