//! Finding the nodes on which a workload that does not fit is closest to fitting. These are the
//! nodes that it reserves, and the nodes that an explanation names.

use std::cmp::Reverse;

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
        let free_gpu = |host: &Host| host.free_gpu(host.free(Horizon::Later));
        let domains = self.domains_at(self.required_depth()?);
        let sufficient = domains.into_iter().filter_map(|mut hosts| {
            hosts.retain(|host| is_eligible(host));
            hosts.sort_by_cached_key(|host| {
                Reverse((free_gpu(host), host.free(Horizon::Later).cpu_millicores))
            });
            let mut overlay = Overlay::new(horizon);
            if !self.first_fit(&mut overlay, &hosts) {
                return None;
            }
            hosts.retain(|host| overlay.has_changed(host.id()));
            Some(hosts)
        });
        sufficient.min_by_key(|hosts| Reverse(hosts.iter().map(|host| free_gpu(host)).sum::<u64>()))
    }

    /// Puts each pod of the workload's minimum on the first of these nodes that can take it,
    /// without scoring them. Returns whether all pods fit. The pods that did fit stay in the
    /// overlay either way.
    pub fn first_fit(&self, overlay: &mut Overlay, hosts: &[&Host]) -> bool {
        for batch in self.batches(&self.min_pods()) {
            let mut remaining = batch.pods.as_slice();
            for host in hosts {
                if remaining.is_empty() {
                    break;
                }
                if !self.admits(host, batch.needs, overlay.horizon) {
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
