//! Swap: whose memory is on the GPUs, and whose is in host memory.
//!
//! A pod moves whole, on all its GPUs. To change places with another it must be out while that one still is, so the host's
//! budget has to hold every pod of a GPU that is promised more than it has. No allocation is granted that would break that.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{Caller, checkpoint::Direction, wire::Message};

/// Without a call to the driver.
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// A turn lasts at least this long, and this many times the pod's last move, so that moving is not all that gets done.
const SHORTEST_TURN: Duration = Duration::from_secs(5);
const MOVES_IN_A_TURN: u32 = 8;

/// A pod may be stuck in a call that the library did not see. So it comes back unasked once there has long been room.
const RETURN_UNASKED_AFTER: Duration = Duration::from_secs(10);

/// The caller of the needs that stand for a pinned pod's requests.
const NOBODY: Caller = Caller::MAX;

pub struct Slice {
    pub uuid: String,
    pub request: u64,
    /// What all pods together may have on the GPU.
    pub capacity: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<K> {
    Tell(Caller, Message),
    /// To be answered with [`Residence::moved`].
    Move(K, Direction),
    /// The budget cannot hold what it has borrowed, and the owner of that needs it.
    Requeue(K),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    In,
    Moving(Direction),
    Out,
    /// It is being killed, and may have any of its memory on the GPUs until it is gone.
    Doomed,
}

#[derive(Default)]
struct Pod {
    slices: Vec<Slice>,
    priority: u32,
    budget: u64,
    is_pinned: bool,
    place: Place,
    /// By caller and slice.
    held: BTreeMap<(Caller, usize), u64>,
    needs: VecDeque<(Caller, usize, u64)>,
    wants_back: bool,
    waiting_since: Option<Duration>,
    /// Others have been moved for it, so it goes before all.
    is_promised: bool,
    has_room_since: Option<Duration>,
    active_at: Duration,
    move_began: Duration,
    last_move: Duration,
    turn_ends: Duration,
}

impl Pod {
    fn size_on(&self, uuid: &str) -> u64 {
        self.held
            .iter()
            .filter(|((_, slice), _)| self.slices[*slice].uuid == uuid)
            .map(|(_, bytes)| bytes)
            .sum()
    }

    /// With its next need met.
    fn wanted_on(&self, uuid: &str) -> u64 {
        let need = self.needs.front().filter(|(_, slice, _)| self.slices[*slice].uuid == uuid);
        self.size_on(uuid) + need.map_or(0, |(.., bytes)| *bytes)
    }

    /// Beyond its requests.
    fn borrowed(&self, size: impl Fn(&Self, &str) -> u64) -> u64 {
        self.slices.iter().map(|slice| size(self, &slice.uuid).saturating_sub(slice.request)).sum()
    }

    fn is_on_any(&self, gpus: &BTreeSet<String>) -> bool {
        self.slices.iter().any(|slice| gpus.contains(&slice.uuid))
    }

    fn is_idle(&self, now: Duration) -> bool {
        now >= self.active_at + IDLE_AFTER
    }

    /// From when on it makes way for the other, if ever while it is busy. Priority counts only over borrowed memory.
    fn yields_to(&self, other: &Self, now: Duration) -> Option<Duration> {
        let has_borrowed = self.borrowed(Self::size_on) > 0;
        if self.is_pinned || self.place == Place::Doomed {
            None
        } else if self.place != Place::In {
            Some(Duration::MAX)
        } else if self.is_idle(now) || (self.priority < other.priority && has_borrowed) {
            Some(Duration::ZERO)
        } else {
            let is_owed = has_borrowed && other.borrowed(Self::wanted_on) == 0;
            (self.priority <= other.priority || is_owed).then_some(self.turn_ends)
        }
    }

    fn begin_turn(&mut self, now: Duration) {
        (self.active_at, self.turn_ends) =
            (now, now + SHORTEST_TURN.max(self.last_move * MOVES_IN_A_TURN));
    }
}

pub struct Residence<K>(BTreeMap<K, Pod>);

/// What the earlier waiters of one pass keep from the later.
#[derive(Default)]
struct Kept {
    /// Room is being made on these, and nobody else may grow into it.
    cleared: BTreeSet<String>,
    /// One is waiting for turns to end on these, and nobody else may begin one.
    awaited: BTreeSet<String>,
}

impl<K: Ord + Copy> Residence<K> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn join(&mut self, key: K, slices: Vec<Slice>, priority: u32, budget: u64, now: Duration) {
        self.0
            .entry(key)
            .or_insert(Pod { slices, priority, budget, ..Pod::default() })
            .begin_turn(now);
    }

    pub fn leave(&mut self, key: K) {
        self.0.remove(&key);
    }

    /// It cannot tell of its memory or be brought back, so it is never moved and counts as having its requests.
    pub fn pin(&mut self, key: K) {
        if let Some(pod) = self.0.get_mut(&key).filter(|pod| !pod.is_pinned) {
            pod.is_pinned = true;
            pod.needs.extend(
                pod.slices.iter().enumerate().map(|(place, slice)| (NOBODY, place, slice.request)),
            );
        }
    }

    /// For one that an earlier agent had moved out, or was moving.
    pub fn move_out(&mut self, key: K, now: Duration) -> Option<Effect<K>> {
        let pod = self.0.get_mut(&key)?;
        (pod.place, pod.move_began, pod.wants_back) =
            (Place::Moving(Direction::Out), now, !pod.is_idle(now));
        pod.waiting_since = None;
        Some(Effect::Move(key, Direction::Out))
    }

    pub fn moved(&mut self, key: K, has_worked: bool, now: Duration) {
        let Some(pod) = self.0.get_mut(&key) else { return };
        pod.last_move = now - pod.move_began;
        pod.place = match pod.place {
            Place::Moving(Direction::Out) if has_worked => Place::Out,
            Place::Moving(Direction::Back) if has_worked => Place::In,
            _ => Place::Doomed,
        };
        if pod.place == Place::In {
            pod.wants_back = false;
            pod.begin_turn(now);
        }
    }

    pub fn hear(&mut self, key: K, caller: Caller, message: Message, now: Duration) {
        let Some(pod) = self.0.get_mut(&key) else { return };
        // No GPU has that much, and sums of it cannot overflow.
        let within = |gpu: u32, bytes: u64| {
            pod.slices.get(gpu as usize).map(|_| (gpu as usize, bytes.min(1 << 44)))
        };
        match message {
            Message::Holds(gpu, bytes) => {
                pod.held.extend(within(gpu, bytes).map(|(slice, bytes)| ((caller, slice), bytes)))
            }
            Message::Needs(gpu, bytes) if pod.needs.iter().all(|(own, ..)| *own != caller) => {
                pod.needs.extend(within(gpu, bytes).map(|(slice, bytes)| (caller, slice, bytes)));
            }
            Message::Frees(gpu, bytes) => {
                pod.held
                    .entry((caller, gpu as usize))
                    .and_modify(|held| *held = held.saturating_sub(bytes));
            }
            Message::Active => (pod.active_at, pod.wants_back) = (now, pod.place != Place::In),
            _ => {}
        }
    }

    pub fn hang_up(&mut self, key: K, caller: Caller) {
        if let Some(pod) = self.0.get_mut(&key) {
            pod.held.retain(|(own, _), _| *own != caller);
            pod.needs.retain(|(own, ..)| *own != caller);
        }
    }

    /// Whether time alone can change anything.
    pub fn is_busy(&self) -> bool {
        self.0.values().any(|pod| pod.place == Place::Out || !pod.needs.is_empty())
    }

    /// What it has in host memory, of each of its GPUs.
    pub fn swapped(&self, key: K) -> impl Iterator<Item = (&str, u64)> {
        self.0.get(&key).into_iter().flat_map(|pod| {
            pod.slices.iter().map(|slice| {
                (
                    &slice.uuid[..],
                    if pod.place == Place::Out { pod.size_on(&slice.uuid) } else { 0 },
                )
            })
        })
    }

    pub fn advance(&mut self, now: Duration) -> Vec<Effect<K>> {
        let mut waiters = Vec::new();
        for (key, pod) in &mut self.0 {
            let is_settled = [Place::In, Place::Out].contains(&pod.place);
            if is_settled && (!pod.needs.is_empty() || (pod.place == Place::Out && pod.wants_back))
            {
                let borrows = pod.borrowed(Pod::wanted_on) > 0;
                waiters.push((
                    !pod.is_promised,
                    borrows,
                    Reverse(pod.priority),
                    *pod.waiting_since.get_or_insert(now),
                    *key,
                ));
            } else {
                (pod.waiting_since, pod.is_promised) = (None, false);
            }
        }
        waiters.sort();
        let (mut effects, mut kept) = (Vec::new(), Kept::default());
        for (.., key) in waiters {
            while self.serve(key, now, &mut kept, &mut effects) {}
        }
        for key in self
            .0
            .iter()
            .filter(|(_, pod)| pod.place == Place::Out)
            .map(|(key, _)| *key)
            .collect::<Vec<_>>()
        {
            let pod = &self.0[&key];
            let has_room = !pod.is_on_any(&kept.cleared)
                && !pod.is_on_any(&kept.awaited)
                && self.lacking(key, |_, _| false).is_empty();
            let Some(pod) = self.0.get_mut(&key) else { continue };
            pod.has_room_since = pod.has_room_since.or(Some(now)).filter(|_| has_room);
            if pod.has_room_since.is_some_and(|since| now >= since + RETURN_UNASKED_AFTER) {
                self.admit(key, now, &mut effects);
            }
        }
        effects
    }

    /// The GPUs on which it would not fit beside the pods that are there, less those that are `gone`.
    fn lacking(&self, key: K, gone: impl Fn(K, &Pod) -> bool) -> BTreeSet<String> {
        let (pod, others) = (&self.0[&key], || {
            self.0.iter().filter(|(other, pod)| {
                **other != key && pod.place != Place::Out && !gone(**other, pod)
            })
        });
        let taken = |uuid| others().map(|(_, other)| other.size_on(uuid)).sum::<u64>();
        let short = pod.slices.iter().filter(|slice| {
            pod.wanted_on(&slice.uuid) > slice.capacity.saturating_sub(taken(&slice.uuid))
        });
        short.map(|slice| slice.uuid.clone()).collect()
    }

    /// Returns whether to go on with its next need.
    fn serve(
        &mut self,
        key: K,
        now: Duration,
        kept: &mut Kept,
        effects: &mut Vec<Effect<K>>,
    ) -> bool {
        let pod = &self.0[&key];
        let is_waiting =
            pod.place == Place::Out || (pod.place == Place::In && !pod.needs.is_empty());
        if !is_waiting || pod.is_on_any(&kept.cleared) {
            return false;
        }
        if !pod.needs.is_empty() {
            let furthest_over = self.over_budget(key);
            if furthest_over == Some(key)
                || !self.lacking(key, |_, other| !other.is_pinned).is_empty()
            {
                let need = self.0.get_mut(&key).and_then(|pod| pod.needs.pop_front());
                effects.extend(need.map(|(caller, ..)| Effect::Tell(caller, Message::NoRoom)));
                return true;
            } else if let Some(other) = furthest_over {
                if let Some(pod) = self.0.get_mut(&other).filter(|pod| pod.place != Place::Doomed) {
                    pod.place = Place::Doomed;
                    effects.push(Effect::Requeue(other));
                }
                return false;
            }
        }
        let (fits, is_behind) =
            (self.lacking(key, |_, _| false).is_empty(), pod.is_on_any(&kept.awaited));
        if fits && (pod.place == Place::In || !is_behind) {
            self.admit(key, now, effects);
            return true;
        }
        if !is_behind {
            self.make_room(key, now, kept, effects);
        }
        false
    }

    /// If its next need would break the budget, the pod that must do without: itself, unless it is within its requests.
    fn over_budget(&self, key: K) -> Option<K> {
        let size = |own: &K, pod: &Pod, uuid: &str| {
            if *own == key { pod.wanted_on(uuid) } else { pod.size_on(uuid) }
        };
        let slices = self.0.values().flat_map(|pod| &pod.slices);
        let crowded = slices.filter(|slice| {
            self.0.iter().map(|(own, pod)| size(own, pod, &slice.uuid)).sum::<u64>()
                > slice.capacity
        });
        let crowded = crowded.map(|slice| slice.uuid.clone()).collect();
        let at_stake = || {
            self.0.iter().filter(|(_, pod)| {
                !pod.is_pinned && (pod.place != Place::In || pod.is_on_any(&crowded))
            })
        };
        let bytes = at_stake()
            .flat_map(|(own, pod)| pod.slices.iter().map(move |slice| size(own, pod, &slice.uuid)));
        if crowded.is_empty() || bytes.sum::<u64>() <= self.0[&key].budget {
            None
        } else if self.0[&key].borrowed(Pod::wanted_on) > 0 {
            Some(key)
        } else {
            at_stake()
                .max_by_key(|(_, pod)| (pod.place == Place::Doomed, pod.borrowed(Pod::size_on)))
                .map(|(own, _)| *own)
        }
    }

    /// Brings it back if it is out, and meets its next need.
    fn admit(&mut self, key: K, now: Duration, effects: &mut Vec<Effect<K>>) {
        let Some(pod) = self.0.get_mut(&key) else { return };
        if std::mem::take(&mut pod.is_promised) {
            pod.begin_turn(now);
        }
        (pod.active_at, pod.waiting_since, pod.has_room_since) = (now, None, None);
        if pod.place == Place::Out {
            (pod.place, pod.move_began) = (Place::Moving(Direction::Back), now);
            effects.push(Effect::Move(key, Direction::Back));
        }
        if let Some((caller, slice, bytes)) = pod.needs.pop_front() {
            *pod.held.entry((caller, slice)).or_default() += bytes;
            effects.push(Effect::Tell(caller, Message::Room));
        }
    }

    fn make_room(&mut self, key: K, now: Duration, kept: &mut Kept, effects: &mut Vec<Effect<K>>) {
        let pod = &self.0[&key];
        let (own, is_leaving): (Vec<_>, _) =
            (pod.slices.iter().map(|slice| slice.uuid.clone()).collect(), |other: &Pod| {
                other.place == Place::Moving(Direction::Out)
            });
        let yields_now = |other: &Pod| other.yields_to(pod, now).is_some_and(|from| from <= now);
        let mut willing: Vec<_> =
            self.0.iter().filter(|(other, pod)| **other != key && yields_now(pod)).collect();
        willing.sort_by_key(|(_, other)| (!other.is_idle(now), other.priority, other.turn_ends));
        let (mut chosen, mut lacking) =
            (Vec::new(), self.lacking(key, |_, other| is_leaving(other)));
        for (other, candidate) in willing {
            if lacking.iter().any(|uuid| candidate.size_on(uuid) > 0) {
                chosen.push(*other);
                lacking =
                    self.lacking(key, |own, other| is_leaving(other) || chosen.contains(&own));
            }
        }
        if lacking.is_empty() {
            // A later choice can make an earlier one needless.
            for spared in chosen.clone().into_iter().rev() {
                if self
                    .lacking(key, |own, other| {
                        is_leaving(other) || (own != spared && chosen.contains(&own))
                    })
                    .is_empty()
                {
                    chosen.retain(|own| *own != spared);
                }
            }
            effects.extend(chosen.into_iter().filter_map(|other| self.move_out(other, now)));
            self.0.entry(key).and_modify(|pod| pod.is_promised = true);
            kept.cleared.extend(own);
        } else if self.lacking(key, |_, other| other.yields_to(pod, now).is_some()).is_empty() {
            kept.awaited.extend(own);
        }
    }
}

#[cfg(test)]
mod tests;
