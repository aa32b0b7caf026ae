//! Remembering that a workload has too few slots, so that it need not search again.
//!
//! A [`Shortfall`] is a proof: as of a position in the pool's journal of gains, one of the
//! workload's roles had too few slots (see [`super::slots`]). Only a node that has gained capacity
//! since can have more. To bring the proof up to date, it is therefore enough to count the slots on
//! those nodes. On a full site they nearly always have none, so the cost for each waiting workload
//! does not depend on the size of the pool.

use allot_bus_schemas::{PodNeeds, Reservation};
use allot_domain::NodeId;

use super::{Placer, slots::RolePods};
use crate::{
    effort::Effort,
    index::{Gain, Horizon, Host, Resident},
};

/// Which capacity a workload counts on. Each of the first four includes those before it.
#[derive(Clone, Copy)]
pub enum Outlook<'a> {
    /// What is free at present.
    Now,
    /// What is free once the stopping pods have gone.
    Later,
    /// Also what the backfill on the workload's reserved nodes occupies.
    AfterBackfill(&'a Reservation),
    /// Also what the lower priorities of its project occupy.
    AfterPreemption(Option<&'a Reservation>),
    /// What the unreserved nodes would have without their preemptible work.
    Reservable,
}

#[derive(Clone)]
pub struct Shortfall {
    /// The role's position in [`Placer::roles`].
    role: usize,
    needed_gpu: u64,
    /// Every node that had a slot. This is left empty if the workload requires a topology level,
    /// because it is then quicker to count a domain again.
    nodes: Vec<NodeId>,
    gains_seen: u64,
}

impl Shortfall {
    /// Returns the least GPU that a node must have free to have a slot for the role that is short,
    /// if nothing is evicted there.
    pub fn needed_gpu(&self) -> u64 {
        self.needed_gpu
    }

    /// Replaces `narrower` with `wider` if that is more recent. Too few slots in one outlook are
    /// too few in every outlook that it includes.
    pub fn inherit(narrower: &mut Option<Self>, wider: &Option<Self>) {
        let gains_seen = |known: &Option<Self>| known.as_ref().map(|known| known.gains_seen);
        if gains_seen(wider) > gains_seen(narrower) {
            narrower.clone_from(wider);
        }
    }
}

impl Placer<'_> {
    /// Whether every role has enough slots. `known` is what earlier calls with the same outlook
    /// have proved, and is brought up to date. The work of a new proof is added to `effort`.
    pub fn might_fit(
        &self,
        outlook: Outlook<'_>,
        known: &mut Option<Shortfall>,
        effort: &Effort,
    ) -> bool {
        let mut role_with_enough = None;
        if let Some(shortfall) = known {
            match self.still_holds(shortfall, outlook) {
                Some(true) => return false,
                // The proof is kept, since it holds again once another workload takes the slots.
                Some(false) => role_with_enough = Some(shortfall.role),
                None => *known = None,
            }
        }
        for (position, role) in self.roles().enumerate() {
            if role_with_enough == Some(position) {
                continue;
            }
            let nodes = self.nodes_in_outlook(role.needs, outlook);
            let found = self.find_slots(role, nodes, |host| self.slots_under(host, role, outlook));
            if !found.are_enough {
                effort.add_slot_counts(found.nodes_counted);
                let mut nodes = Vec::new();
                if self.shape.0.required_level.is_empty() {
                    nodes.extend(found.nodes);
                }
                let gains_seen = self.pool.gains.position();
                let needed_gpu = self.min_free_gpu(role.needs);
                *known = Some(Shortfall { role: position, needed_gpu, nodes, gains_seen });
                return false;
            }
        }
        true
    }

    /// Returns `None` if the proof is too old to be brought up to date.
    fn still_holds(&self, shortfall: &mut Shortfall, outlook: Outlook<'_>) -> Option<bool> {
        let pool = self.pool;
        if shortfall.gains_seen == pool.gains.position() {
            return Some(true);
        }
        let needed_gpu = shortfall.needed_gpu;
        let might_help =
            |gain: &&Gain| gain.free_gpu >= needed_gpu || self.might_evict_on(gain, outlook);
        let mut gains = pool.gains.since(shortfall.gains_seen)?.filter(might_help).peekable();
        if gains.peek().is_none() {
            shortfall.gains_seen = pool.gains.position();
            return Some(true);
        }

        let role = self.roles().nth(shortfall.role)?;
        let slots_on = |host: &Host| self.slots_under(host, role, outlook);
        let gained = pool.hosts_of(gains.map(|gain| gain.node));
        let mut with_slots = gained.filter(|host| slots_on(host) > 0).peekable();

        if with_slots.peek().is_some() {
            if role.count == 1 && self.shape.0.required_level.is_empty() {
                return Some(false);
            }
            let depth = self.required_depth()?;
            let found = if depth == 0 {
                let nodes = with_slots.map(Host::id).chain(shortfall.nodes.iter().copied());
                self.find_slots(role, nodes, slots_on)
            } else {
                let mut domains: Vec<_> = with_slots.map(|host| host.domain_at(depth)).collect();
                domains.sort_unstable();
                domains.dedup();
                let nodes = domains.iter().flat_map(|number| pool.domains.members(depth, *number));
                self.find_slots(role, nodes.copied(), slots_on)
            };
            if found.are_enough {
                return Some(false);
            }
            if depth == 0 {
                shortfall.nodes = Vec::from_iter(found.nodes);
            }
        }
        shortfall.gains_seen = pool.gains.position();
        Some(true)
    }

    /// Whether the node might have pods that the outlook treats as evicted, so that the workload
    /// could use more there than `gain` shows as free.
    fn might_evict_on(&self, gain: &Gain, outlook: Outlook<'_>) -> bool {
        let has_backfill = gain.reserved_by == Some(self.workload);
        match outlook {
            Outlook::Now | Outlook::Later => false,
            Outlook::AfterBackfill(_) => has_backfill,
            Outlook::AfterPreemption(_) => has_backfill || gain.might_have_victims_in(self.project),
            Outlook::Reservable => gain.reserved_by.is_none(),
        }
    }

    fn slots_under(&self, host: &Host, role: RolePods<'_>, outlook: Outlook<'_>) -> usize {
        let pod = role.needs;
        let is_backfill = |resident: &Resident| {
            resident.backfill_for == Some(self.workload) && host.reserved_by == Some(self.workload)
        };
        let has_lower_priority = |resident: &Resident| {
            resident.project == self.project && resident.priority < self.shape.0.priority
        };
        match outlook {
            Outlook::Now => self.slots(host, pod, Horizon::Now),
            Outlook::Later => self.slots(host, pod, Horizon::Later),
            Outlook::AfterBackfill(_) => self.slots_after_evicting(host, pod, is_backfill),
            Outlook::AfterPreemption(_) => self.slots_after_evicting(host, pod, |resident| {
                has_lower_priority(resident) || is_backfill(resident)
            }),
            Outlook::Reservable if host.reserved_by.is_some() => 0,
            Outlook::Reservable => self.slots(host, pod, Horizon::AllPreempted),
        }
    }

    /// Lists every node that could have a slot.
    fn nodes_in_outlook<'s>(
        &'s self,
        pod: &'s PodNeeds,
        outlook: Outlook<'s>,
    ) -> Box<dyn Iterator<Item = NodeId> + 's> {
        let free = self.indexed_nodes(pod);
        let reserved =
            |reservation: &'s Reservation| reservation.node_ids.iter().copied().map(NodeId);
        match outlook {
            Outlook::Now | Outlook::Later => Box::new(free),
            Outlook::AfterBackfill(reservation) => Box::new(reserved(reservation).chain(free)),
            Outlook::AfterPreemption(reservation) => {
                let project = self.pool.projects.get(&self.project);
                let with_victims = project.into_iter().flat_map(|queue| {
                    queue
                        .victim_nodes
                        .that_would_free(self.min_free_gpu(pod), self.shape.0.priority)
                });
                let reserved = reservation.into_iter().flat_map(reserved);
                Box::new(reserved.chain(with_victims).chain(free))
            }
            Outlook::Reservable => Box::new(self.pool.hosts.keys().copied()),
        }
    }
}
