//! When a waiting workload can start, as far as the time limits of running work tell.

use allot_domain::{Amounts, Time, workloads::Workload};

use super::Explainer;
use crate::{
    index::{Choice, Group, Horizon},
    placement::Draft,
};

/// Each of these ends is followed by a try at placing all that are ahead.
const MAX_ENDS: usize = 256;
const MAX_AHEAD: u64 = 32;

impl Explainer<'_> {
    /// Those that are ahead of it in its project are taken to be its size. Other projects' waiting work is not counted.
    pub fn estimate_start(&self, workload: &Workload) -> Option<Time> {
        let group = self.index.groups.all.get(&self.index.entries.get(&workload.id())?.group?)?;
        let turns = self.place_in_queue(workload).filter(|place| *place <= MAX_AHEAD)?;
        group.open_choices().filter_map(|choice| self.room_at(group, choice, turns)).min()
    }

    fn room_at(&self, group: &Group, choice: &Choice, turns: u64) -> Option<Time> {
        let pool = self.index.pools.get(&choice.pool)?;
        let (placer, preemptible) =
            (group.placer(pool, Default::default()), group.needs.preemptible);
        let wanted: Amounts = (0..turns).map(|_| choice.request).sum();
        let mut caps: Vec<_> = pool
            .caps(group.project, preemptible)
            .map(|(cap, queue)| (cap, queue.id, queue.against(cap)))
            .collect();
        let mut draft = Draft::new(Horizon::Later);
        let ending = self.state.by_deadline().filter(|other| other.pool == Some(pool.id));
        for (other, end) in
            ending.filter_map(|other| Some((other, other.runs_until()?))).take(MAX_ENDS)
        {
            for pod in other.pods.iter().filter(|pod| pod.is_held()) {
                let Some(host) = pool.hosts.get(&pod.node) else { continue };
                host.give_back(draft.room_mut(host), other.shape().pod(pod.index), &pod.gpus);
            }
            for (cap, queue) in pool.caps(other.project(), other.shape().0.preemptible) {
                let shared = caps.iter_mut().filter(|(own, id, _)| (*own, *id) == (cap, queue.id));
                shared.for_each(|(.., (held, _))| *held -= other.held());
            }
            let mut trial = draft.clone();
            if caps.iter().all(|(.., (held, bound))| held.stays_within(&wanted, bound))
                && (0..turns).all(|_| placer.place(&mut trial, &placer.minimum(), None).is_some())
            {
                return Some(end.max(self.now));
            }
        }
        None
    }
}
