//! Swap: decides whose memory is on the GPUs, and whose is in host memory. This does no I/O.
//!
//! Before a process allocates, its hook library (which intercepts its calls to the driver) asks for
//! the memory and waits. If the allocation does not fit beside the other pods, some of those are
//! moved out first: idle ones at once, and busy ones by priority or at the end of their *time
//! slice*. A pod that is swapped out waits in the same way to come back, from when it next calls
//! the driver.
//!
//! A pod moves whole, on all its GPUs together. For two pods to change places, both must be out
//! for a moment. The budget of host memory must therefore hold every pod of each overcommitted GPU.
//! No allocation is granted that would break this rule, so there is always space to move a pod out.

mod pod;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use pod::{Allocation, Location, Pod};

use super::{ConnectionId, checkpoint::Direction, wire::Message};

/// A pod that is swapped out may be stuck in a call that the hook library did not see. It is
/// therefore brought back without asking once there has been space for it for this long.
const RETURN_UNASKED_AFTER: Duration = Duration::from_secs(10);

/// A pinned pod (see [`Swapper::pin`]) has no connection, so the allocations that stand for its
/// requests use this id.
const NO_CONNECTION: ConnectionId = ConnectionId::MAX;

/// Amounts from a pod are capped at this. No GPU has as much, and sums of it cannot overflow.
const MAX_BYTES: u64 = 1 << 44;

/// A pod's part of one GPU.
pub struct Slice {
    pub uuid: String,
    pub request_bytes: u64,
    /// What all pods together may have on the GPU.
    pub capacity_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<K> {
    Send(ConnectionId, Message),
    /// Move the pod's memory, and then call [`Swapper::finish_move`].
    Move(K, Direction),
    /// Kill the pod. It has borrowed memory that another pod requested and now needs, and the
    /// budget of host memory has no space to swap it out.
    Requeue(K),
}

/// `K` identifies a pod.
pub struct Swapper<K> {
    pods: BTreeMap<K, Pod>,
}

/// The order in which waiting pods are served. The fields are compared from the top, and the lowest
/// goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition<K> {
    /// Whether other pods have already been moved out to make space for this one.
    is_promised: Reverse<bool>,
    would_borrow: bool,
    priority: Reverse<u32>,
    waiting_since: Duration,
    key: K,
}

/// The state of one pass over the waiting pods. It keeps later pods from overtaking earlier ones.
struct Pass<K> {
    now: Duration,
    /// Pods are being moved off these GPUs for an earlier waiter, so no other pod may grow there.
    clearing: BTreeSet<String>,
    /// An earlier waiter needs time slices to end on these GPUs, so no other pod may begin one.
    awaited: BTreeSet<String>,
    effects: Vec<Effect<K>>,
}

/// What became of an attempt to serve a pod.
#[derive(PartialEq)]
enum Attempt {
    /// The pod got an answer or is coming back, and its next allocation may be tried.
    Answered,
    NothingMoreNow,
}

impl<K: Ord + Copy> Swapper<K> {
    pub fn new() -> Self {
        Self { pods: BTreeMap::new() }
    }

    pub fn join(
        &mut self,
        key: K,
        slices: Vec<Slice>,
        priority: u32,
        host_budget_bytes: u64,
        now: Duration,
    ) {
        let pod = Pod { slices, priority, host_budget_bytes, ..Pod::default() };
        self.pods.entry(key).or_insert(pod).begin_time_slice(now);
    }

    pub fn leave(&mut self, key: K) {
        self.pods.remove(&key);
    }

    /// Pins a pod that lacks the hook library. Such a pod can neither report its memory nor ask to
    /// come back, so it is never moved, and counts as holding its requests.
    pub fn pin(&mut self, key: K) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        if pod.is_pinned {
            return;
        }
        pod.is_pinned = true;
        for (index, slice) in pod.slices.iter().enumerate() {
            let bytes = slice.request_bytes;
            pod.pending.push_back(Allocation { connection: NO_CONNECTION, slice: index, bytes });
        }
    }

    /// Starts moving a pod out. The arbiter also calls this for a pod that an earlier agent had
    /// moved out, or was moving.
    pub fn move_out(&mut self, key: K, now: Duration) -> Option<Effect<K>> {
        let pod = self.pods.get_mut(&key)?;
        pod.begin_move(Direction::Out, now);
        pod.wants_back = !pod.is_idle(now);
        pod.waiting_since = None;
        Some(Effect::Move(key, Direction::Out))
    }

    pub fn finish_move(&mut self, key: K, succeeded: bool, now: Duration) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        pod.last_move_took = now - pod.move_began_at;
        pod.location = match pod.location {
            Location::Moving(Direction::Out) if succeeded => Location::Host,
            Location::Moving(Direction::Back) if succeeded => Location::Gpu,
            _ => Location::Dying,
        };
        if pod.location == Location::Gpu {
            pod.wants_back = false;
            pod.begin_time_slice(now);
        }
    }

    /// Takes a message from a pod's process. The process is not trusted, so a message about a GPU
    /// that the pod does not have is ignored, as is a second request while one is pending.
    pub fn receive(&mut self, key: K, connection: ConnectionId, message: Message, now: Duration) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        let gpu_count = pod.slices.len();
        match message {
            Message::Holds(gpu, bytes) if (gpu as usize) < gpu_count => {
                pod.held.insert((connection, gpu as usize), bytes.min(MAX_BYTES));
            }
            Message::Needs(gpu, bytes) if (gpu as usize) < gpu_count => {
                if pod.pending.iter().any(|pending| pending.connection == connection) {
                    return;
                }
                let bytes = bytes.min(MAX_BYTES);
                pod.pending.push_back(Allocation { connection, slice: gpu as usize, bytes });
            }
            Message::Frees(gpu, bytes) => {
                if let Some(held) = pod.held.get_mut(&(connection, gpu as usize)) {
                    *held = held.saturating_sub(bytes);
                }
            }
            Message::Active => {
                pod.active_at = now;
                pod.wants_back = pod.location != Location::Gpu;
            }
            _ => {}
        }
    }

    pub fn disconnect(&mut self, key: K, connection: ConnectionId) {
        if let Some(pod) = self.pods.get_mut(&key) {
            pod.held.retain(|(holder, _), _| *holder != connection);
            pod.pending.retain(|pending| pending.connection != connection);
        }
    }

    /// Whether the passing of time alone can change a decision.
    pub fn needs_ticks(&self) -> bool {
        self.pods.values().any(|pod| pod.location == Location::Host || !pod.pending.is_empty())
    }

    /// Returns the UUID of each of a pod's GPUs, with how much from it is in host memory.
    pub fn swapped_bytes(&self, key: K) -> Vec<(&str, u64)> {
        let Some(pod) = self.pods.get(&key) else { return Vec::new() };
        let mut swapped = Vec::new();
        for slice in &pod.slices {
            let bytes = if pod.location == Location::Host { pod.held_on(&slice.uuid) } else { 0 };
            swapped.push((slice.uuid.as_str(), bytes));
        }
        swapped
    }

    /// Makes the decisions that are due.
    pub fn advance(&mut self, now: Duration) -> Vec<Effect<K>> {
        let mut pass =
            Pass { now, clearing: BTreeSet::new(), awaited: BTreeSet::new(), effects: Vec::new() };
        for QueuePosition { key, .. } in self.queue(now) {
            while self.serve(key, &mut pass) == Attempt::Answered {}
        }
        self.return_unasked(&mut pass);
        pass.effects
    }

    /// Returns the waiting pods in the order in which they are served.
    fn queue(&mut self, now: Duration) -> Vec<QueuePosition<K>> {
        let mut queue = Vec::new();
        for (key, pod) in &mut self.pods {
            if !pod.is_waiting() {
                pod.waiting_since = None;
                pod.is_promised = false;
                continue;
            }
            queue.push(QueuePosition {
                is_promised: Reverse(pod.is_promised),
                would_borrow: pod.would_borrow(),
                priority: Reverse(pod.priority),
                waiting_since: *pod.waiting_since.get_or_insert(now),
                key: *key,
            });
        }
        queue.sort();
        queue
    }

    fn return_unasked(&mut self, pass: &mut Pass<K>) {
        let swapped_out = self.pods.iter().filter(|(_, pod)| pod.location == Location::Host);
        let keys: Vec<K> = swapped_out.map(|(key, _)| *key).collect();
        for key in keys {
            let fits = self.fits_now(key);
            let Some(pod) = self.pods.get_mut(&key) else { continue };
            if !fits || pod.uses_any(&pass.clearing) || pod.uses_any(&pass.awaited) {
                pod.fits_since = None;
                continue;
            }
            let fits_since = *pod.fits_since.get_or_insert(pass.now);
            if pass.now >= fits_since + RETURN_UNASKED_AFTER {
                self.admit(key, pass);
            }
        }
    }

    /// Returns the GPUs on which a pod with its next allocation would not fit beside the others,
    /// if those that `is_gone` accepts were moved out.
    fn gpus_short_of_space(&self, key: K, is_gone: impl Fn(K, &Pod) -> bool) -> BTreeSet<String> {
        let mut staying = Vec::new();
        for (other_key, other) in &self.pods {
            if *other_key != key && other.location != Location::Host && !is_gone(*other_key, other)
            {
                staying.push(other);
            }
        }
        let pod = &self.pods[&key];
        let mut short = BTreeSet::new();
        for slice in &pod.slices {
            let taken_bytes: u64 = staying.iter().map(|other| other.held_on(&slice.uuid)).sum();
            if pod.wanted_on(&slice.uuid) > slice.capacity_bytes.saturating_sub(taken_bytes) {
                short.insert(slice.uuid.clone());
            }
        }
        short
    }

    fn fits_without(&self, key: K, is_gone: impl Fn(K, &Pod) -> bool) -> bool {
        self.gpus_short_of_space(key, is_gone).is_empty()
    }

    fn fits_now(&self, key: K) -> bool {
        self.fits_without(key, |_, _| false)
    }

    /// Tries to grant a pod's next allocation, and to bring the pod back if it is swapped out.
    fn serve(&mut self, key: K, pass: &mut Pass<K>) -> Attempt {
        let pod = &self.pods[&key];
        let is_on_gpu = pod.location == Location::Gpu;
        let has_pending = !pod.pending.is_empty();
        let needs_serving = pod.location == Location::Host || (is_on_gpu && has_pending);
        if !needs_serving || pod.uses_any(&pass.clearing) {
            return Attempt::NothingMoreNow;
        }
        let is_behind_another = pod.uses_any(&pass.awaited);

        if has_pending {
            let loser = self.loser_over_budget(key);
            let can_ever_fit = self.fits_without(key, |_, other| !other.is_pinned);
            if loser == Some(key) || !can_ever_fit {
                self.deny(key, pass);
                return Attempt::Answered;
            }
            if let Some(loser) = loser {
                self.requeue(loser, pass);
                return Attempt::NothingMoreNow;
            }
        }
        if self.fits_now(key) && (is_on_gpu || !is_behind_another) {
            self.admit(key, pass);
            return Attempt::Answered;
        }
        if !is_behind_another {
            self.preempt_for(key, pass);
        }
        Attempt::NothingMoreNow
    }

    /// Checks whether a pod's next allocation would break the host's budget, and if so returns the
    /// pod that must do without. That is the pod itself, unless it stays within its requests; then
    /// it is the pod that has borrowed most.
    fn loser_over_budget(&self, key: K) -> Option<K> {
        let bytes_on = |pod_key: K, uuid: &str| {
            let pod = &self.pods[&pod_key];
            if pod_key == key { pod.wanted_on(uuid) } else { pod.held_on(uuid) }
        };
        let mut overcommitted = BTreeSet::new();
        for slice in self.pods.values().flat_map(|pod| &pod.slices) {
            let total_bytes: u64 = self.pods.keys().map(|any| bytes_on(*any, &slice.uuid)).sum();
            if total_bytes > slice.capacity_bytes {
                overcommitted.insert(slice.uuid.clone());
            }
        }
        if overcommitted.is_empty() {
            return None;
        }

        // These are the pods that are in host memory, or may have to be.
        let mut swappable = Vec::new();
        let mut swappable_bytes = 0;
        for (pod_key, pod) in &self.pods {
            if !pod.is_pinned && (pod.location != Location::Gpu || pod.uses_any(&overcommitted)) {
                swappable.push((*pod_key, pod));
                for slice in &pod.slices {
                    swappable_bytes += bytes_on(*pod_key, &slice.uuid);
                }
            }
        }
        let asker = &self.pods[&key];
        if swappable_bytes <= asker.host_budget_bytes {
            return None;
        }
        if asker.would_borrow() {
            return Some(key);
        }
        // A pod that is dying already is chosen first, so that no second pod is killed meanwhile.
        let (loser, _) = swappable
            .into_iter()
            .max_by_key(|(_, pod)| (pod.location == Location::Dying, pod.borrowed_bytes()))?;
        Some(loser)
    }

    fn deny(&mut self, key: K, pass: &mut Pass<K>) {
        if let Some(pod) = self.pods.get_mut(&key)
            && let Some(allocation) = pod.pending.pop_front()
        {
            pass.effects.push(Effect::Send(allocation.connection, Message::Denied));
        }
    }

    fn requeue(&mut self, key: K, pass: &mut Pass<K>) {
        if let Some(pod) = self.pods.get_mut(&key)
            && pod.location != Location::Dying
        {
            pod.location = Location::Dying;
            pass.effects.push(Effect::Requeue(key));
        }
    }

    /// Brings a pod back if it is swapped out, and grants its next allocation.
    fn admit(&mut self, key: K, pass: &mut Pass<K>) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        if pod.is_promised {
            pod.is_promised = false;
            pod.begin_time_slice(pass.now);
        }
        pod.active_at = pass.now;
        pod.waiting_since = None;
        pod.fits_since = None;
        if pod.location == Location::Host {
            pod.begin_move(Direction::Back, pass.now);
            pass.effects.push(Effect::Move(key, Direction::Back));
        }
        if let Some(Allocation { connection, slice, bytes }) = pod.pending.pop_front() {
            *pod.held.entry((connection, slice)).or_default() += bytes;
            pass.effects.push(Effect::Send(connection, Message::Granted));
        }
    }

    /// Moves other pods out so that this one fits. If that has to wait for time slices to end, the
    /// pod's GPUs are marked as awaited instead.
    fn preempt_for(&mut self, key: K, pass: &mut Pass<K>) {
        let now = pass.now;
        let pod = &self.pods[&key];
        let gpus: Vec<_> = pod.slices.iter().map(|slice| slice.uuid.clone()).collect();
        let Some(victims) = self.choose_victims(key, now) else {
            if self.fits_without(key, |_, other| other.yields_to(pod, now).is_some()) {
                pass.awaited.extend(gpus);
            }
            return;
        };
        for victim in victims {
            if let Some(effect) = self.move_out(victim, now) {
                pass.effects.push(effect);
            }
        }
        if let Some(pod) = self.pods.get_mut(&key) {
            pod.is_promised = true;
        }
        pass.clearing.extend(gpus);
    }

    /// Returns the pods to move out so that this one fits, or `None` if too few of them can be
    /// moved now. The list is empty if the pods that are moving out already free enough.
    fn choose_victims(&self, key: K, now: Duration) -> Option<Vec<K>> {
        let pod = &self.pods[&key];
        let short_without = |victims: &[K]| {
            self.gpus_short_of_space(key, |other_key, other| {
                other.location == Location::Moving(Direction::Out) || victims.contains(&other_key)
            })
        };
        let yields_now = |other: &Pod| other.yields_to(pod, now).is_some_and(|from| from <= now);
        let mut candidates: Vec<_> = self.pods.iter().collect();
        candidates.retain(|(other_key, other)| **other_key != key && yields_now(other));
        candidates.sort_by_key(|(_, other)| {
            (!other.is_idle(now), other.priority, other.time_slice_ends_at)
        });

        let mut victims = Vec::new();
        let mut short = short_without(&victims);
        for (candidate_key, candidate) in candidates {
            if short.iter().any(|uuid| candidate.held_on(uuid) > 0) {
                victims.push(*candidate_key);
                short = short_without(&victims);
            }
        }
        if !short.is_empty() {
            return None;
        }
        // A later victim can make an earlier one unnecessary.
        for index in (0..victims.len()).rev() {
            let mut others = victims.clone();
            others.remove(index);
            if short_without(&others).is_empty() {
                victims = others;
            }
        }
        Some(victims)
    }
}
