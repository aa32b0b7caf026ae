//! Time slicing: decides which pod may launch kernels on which GPUs. This does no I/O.
//!
//! Time is divided into *plans* of a few seconds. In each plan a pod is credited its share of the
//! time, and it spends that credit in *leases*. A lease covers all of the pod's GPUs and processes,
//! and no two pods that share a GPU hold one at once.
//!
//! Kernels cannot be interrupted, so a lease that has expired *drains*: the pod is charged until
//! all that it launched has run. A pod that overruns owes that time in the next plan, and the pods
//! that it kept waiting are owed the same. Under fair time slicing, a pod without credit may also
//! have the *spare* time that no pod with credit wants.
//!
//! All times and credits are seconds.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use allot_bus_schemas::LeaseTerms;

use super::{ConnectionId, wire::Message};

/// Less credit than this is not worth handing the GPU over for.
const MIN_CREDIT_SECONDS: f64 = 0.005;

/// `K` identifies a pod.
pub struct Leases<K> {
    pods: BTreeMap<K, Pod>,
    charged_until: f64,
    last_grant_id: u64,
}

#[derive(Default)]
struct Pod {
    gpus: Vec<String>,
    /// The pod's part of the time, from 0 to 1.
    share: f64,
    terms: LeaseTerms,
    plan_ends_at: f64,
    /// What is left of the pod's share in this plan. It is negative after an overrun.
    credit: f64,
    /// How much spare time the pod has had in this plan.
    spare_used: f64,
    /// How long in this plan the pod has waited although it had credit.
    waited: f64,
    /// Whether the pod was left waiting with credit by the last decision.
    is_kept_waiting: bool,
    /// How long the pod has held leases in all.
    held: f64,
    lease: Option<Lease>,
    /// The connections that have asked to launch, and have not been answered.
    waiting: BTreeSet<ConnectionId>,
    /// The connections that were granted the lease and have not released it, with each grant's id.
    holders: BTreeMap<ConnectionId, u64>,
}

#[derive(Clone, Copy)]
enum Lease {
    Active {
        until: f64,
    },
    /// The pod has been told to stop launching. If its work has not run by `until`, the other pods
    /// get leases anyway.
    Draining {
        until: f64,
    },
}

impl Pod {
    fn plan_seconds(&self) -> f64 {
        f64::from(self.terms.plan_ms) / 1e3
    }

    fn has_credit(&self) -> bool {
        self.credit >= MIN_CREDIT_SECONDS
    }

    fn shares_gpu_with(&self, other: &Self) -> bool {
        self.gpus.iter().any(|gpu| other.gpus.contains(gpu))
    }

    /// Returns the pod's rank for a new lease, where lower goes first, or `None` if it has no
    /// claim. Ranks with credit are negative, so those pods go before any that want spare time.
    fn rank(&self, now: f64) -> Option<f64> {
        let wants_lease = match self.lease {
            None => !self.waiting.is_empty(),
            Some(Lease::Active { until }) => until <= now,
            Some(Lease::Draining { .. }) => false,
        };
        if !wants_lease {
            None
        } else if self.has_credit() {
            Some(-self.credit / self.share)
        } else if self.terms.fair {
            Some(self.spare_used)
        } else {
            None
        }
    }

    fn begin_lease(&mut self, now: f64) {
        let mut length = f64::from(self.terms.lease_ms) / 1e3;
        if self.has_credit() {
            length = length.min(self.credit);
        }
        self.lease = Some(Lease::Active { until: now + length });
    }

    fn end_lease_if_done(&mut self, now: f64) {
        let has_timed_out = matches!(self.lease, Some(Lease::Draining { until }) if until <= now);
        if self.holders.is_empty() || has_timed_out {
            self.lease = None;
            self.holders.clear();
        }
    }

    fn begin_plan(&mut self, now: f64) {
        let plan = self.plan_seconds();
        let ends_at = ((now / plan).floor() + 1.0) * plan;
        // A pod that has been quiet for several plans has paid off its debt in them. It saves
        // nothing up, and gets at most its share of the rest of this plan.
        let debt = self.credit.clamp(-plan, 0.0);
        let earned = self.share * (ends_at - self.plan_ends_at);
        let due = (debt + earned).min(self.share * (ends_at - now));
        // Unused credit carries over only as far as others kept the pod from using it.
        let carried_over = self.credit.clamp(0.0, self.waited.min(self.share * plan));

        self.plan_ends_at = ends_at;
        self.credit = due + carried_over;
        self.spare_used = 0.0;
        self.waited = 0.0;
    }
}

impl<K: Ord + Copy> Leases<K> {
    pub fn new() -> Self {
        Self { pods: BTreeMap::new(), charged_until: 0.0, last_grant_id: 0 }
    }

    pub fn join(&mut self, key: K, gpus: Vec<String>, share: f64, terms: LeaseTerms) {
        self.pods.insert(key, Pod { gpus, share, terms, ..Pod::default() });
    }

    pub fn leave(&mut self, key: K) {
        self.pods.remove(&key);
    }

    pub fn receive(&mut self, key: K, connection: ConnectionId, message: Message) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        match message {
            Message::WantsLease => {
                pod.waiting.insert(connection);
            }
            // A late release of an earlier grant must not end the current one.
            Message::ReleasesLease(grant_id) if pod.holders.get(&connection) == Some(&grant_id) => {
                pod.holders.remove(&connection);
            }
            _ => {}
        }
    }

    pub fn disconnect(&mut self, key: K, connection: ConnectionId) {
        if let Some(pod) = self.pods.get_mut(&key) {
            pod.waiting.remove(&connection);
            pod.holders.remove(&connection);
        }
    }

    /// Whether the passing of time alone can change a decision.
    pub fn needs_ticks(&self) -> bool {
        self.pods.values().any(|pod| pod.lease.is_some() || !pod.waiting.is_empty())
    }

    /// Returns how long a pod has held leases in all.
    pub fn held_seconds(&self, key: K) -> Option<f64> {
        self.pods.get(&key).map(|pod| pod.held)
    }

    /// Makes the decisions that are due, and returns the messages to send.
    pub fn advance(&mut self, now: Duration) -> Vec<(ConnectionId, Message)> {
        let now = now.as_secs_f64();
        self.charge(now);
        self.grant(now);
        let mut messages = Vec::new();
        for pod in self.pods.values_mut() {
            pod.is_kept_waiting =
                pod.lease.is_none() && !pod.waiting.is_empty() && pod.has_credit();
            match pod.lease {
                Some(Lease::Active { until }) if until <= now => {
                    pod.lease = Some(Lease::Draining { until: now + pod.plan_seconds() });
                    for connection in pod.holders.keys() {
                        messages.push((*connection, Message::LeaseExpired));
                    }
                }
                Some(Lease::Active { .. }) => {
                    for connection in mem::take(&mut pod.waiting) {
                        self.last_grant_id += 1;
                        pod.holders.insert(connection, self.last_grant_id);
                        messages.push((connection, Message::LeaseGranted(self.last_grant_id)));
                    }
                }
                Some(Lease::Draining { .. }) | None => {}
            }
        }
        messages
    }

    /// Accounts for the time since the last call, and ends the leases and plans that are over.
    fn charge(&mut self, now: f64) {
        let elapsed = now - self.charged_until;
        self.charged_until = now;
        let on_spare_time: Vec<_> =
            self.pods.values().map(|pod| self.is_on_spare_time(pod)).collect();
        for (pod, is_on_spare_time) in self.pods.values_mut().zip(on_spare_time) {
            if pod.is_kept_waiting {
                pod.waited += elapsed;
            }
            if pod.lease.is_some() {
                pod.held += elapsed;
                if is_on_spare_time {
                    pod.spare_used += elapsed;
                } else {
                    pod.credit -= elapsed;
                }
                pod.end_lease_if_done(now);
            }
            if pod.plan_ends_at <= now {
                pod.begin_plan(now);
            }
        }
    }

    /// Spare time costs no credit. Time spent draining while a pod with credit waits is not spare.
    fn is_on_spare_time(&self, pod: &Pod) -> bool {
        let delays_another = matches!(pod.lease, Some(Lease::Draining { .. }))
            && self.pods.values().any(|other| other.is_kept_waiting && other.shares_gpu_with(pod));
        pod.terms.fair && !pod.has_credit() && !delays_another
    }

    /// Grants or renews leases in the order of rank. A pod that has to wait keeps those behind it
    /// off its GPUs, so that a pod with several GPUs gets all of them in the end.
    fn grant(&mut self, now: f64) {
        let mut claims: Vec<_> =
            self.pods.iter().filter_map(|(key, pod)| Some((pod.rank(now)?, *key))).collect();
        claims.sort_by(|(rank, _), (other_rank, _)| rank.total_cmp(other_rank));
        let mut ahead = Vec::new();
        for (_, key) in claims {
            let is_blocked = self.pods.iter().any(|(other_key, other)| {
                let has_precedence = other.lease.is_some() || ahead.contains(other_key);
                *other_key != key && has_precedence && other.shares_gpu_with(&self.pods[&key])
            });
            if !is_blocked && let Some(pod) = self.pods.get_mut(&key) {
                pod.begin_lease(now);
            }
            ahead.push(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRICT: LeaseTerms = LeaseTerms { lease_ms: 250, plan_ms: 5000, fair: false };
    const FAIR: LeaseTerms = LeaseTerms { fair: true, ..STRICT };

    /// A pod with one process, whose connection has the pod's number as its id.
    #[derive(Clone, Copy)]
    struct Load {
        /// The GPUs that the pod uses, with one letter for each GPU.
        gpus: &'static str,
        share: f64,
        /// How long the pod's work goes on after its lease has expired.
        overrun_ms: u64,
        /// The pod has work until this time.
        stops_at_ms: u64,
    }

    struct Work {
        grant_id: u64,
        ends_at_ms: u64,
    }

    fn busy(share: f64) -> Load {
        Load { gpus: "a", share, overrun_ms: 0, stops_at_ms: u64::MAX }
    }

    fn idle(share: f64) -> Load {
        Load { stops_at_ms: 0, ..busy(share) }
    }

    fn at(time_ms: u64) -> Duration {
        Duration::from_millis(time_ms)
    }

    /// Returns the percentage of a minute in which each pod has work on its GPUs, and checks that
    /// no two ever have work on one GPU at once.
    fn shares(terms: LeaseTerms, loads: &[Load]) -> Vec<u64> {
        let mut leases = Leases::new();
        for (pod, load) in (0..).zip(loads) {
            leases.join(pod, load.gpus.chars().map(String::from).collect(), load.share, terms);
            leases.receive(pod, pod, Message::WantsLease);
        }
        let mut working = BTreeMap::<u64, Work>::new();
        let mut worked_ms = vec![0; loads.len()];
        for now_ms in 0..60_000 {
            for (pod, message) in leases.advance(at(now_ms)) {
                let load = loads[pod as usize];
                if let Message::LeaseGranted(grant_id) = message {
                    working.insert(pod, Work { grant_id, ends_at_ms: load.stops_at_ms });
                    continue;
                }
                if let Some(work) = working.get_mut(&pod) {
                    work.ends_at_ms = now_ms + load.overrun_ms;
                }
                if now_ms < load.stops_at_ms {
                    leases.receive(pod, pod, Message::WantsLease);
                }
            }
            for (pod, work) in working.extract_if(.., |_, work| work.ends_at_ms <= now_ms) {
                leases.receive(pod, pod, Message::ReleasesLease(work.grant_id));
            }
            let mut used_gpus = BTreeSet::new();
            for &pod in working.keys() {
                worked_ms[pod as usize] += 1;
                for gpu in loads[pod as usize].gpus.chars() {
                    assert!(used_gpus.insert(gpu), "two pods use {gpu} at {now_ms} ms");
                }
            }
        }
        worked_ms.iter().map(|time_ms| (time_ms + 300) / 600).collect()
    }

    #[test]
    fn strict_gives_each_its_share_and_no_more() {
        assert_eq!(shares(STRICT, &[busy(0.25), busy(0.75)]), [25, 75]);
        assert_eq!(shares(STRICT, &[busy(0.25), idle(0.75)]), [25, 0]);
        assert_eq!(shares(STRICT, &[busy(0.01), busy(0.02)]), [1, 2]);
    }

    #[test]
    fn fair_divides_what_is_left_evenly() {
        assert_eq!(shares(FAIR, &[busy(0.25), busy(0.75)]), [25, 75]);
        assert_eq!(shares(FAIR, &[busy(0.25), idle(0.75)]), [100, 0]);
        assert_eq!(shares(FAIR, &[busy(0.1), busy(0.5)]), [30, 70]);
    }

    #[test]
    fn long_kernels_gain_a_pod_little() {
        for terms in [STRICT, FAIR] {
            let percents = shares(terms, &[Load { overrun_ms: 900, ..busy(0.25) }, busy(0.75)]);
            assert!(percents[0] <= 27 && percents[1] >= 68, "{percents:?}");
        }
    }

    #[test]
    fn a_quiet_pod_saves_nothing_up() {
        let mut leases = Leases::new();
        leases.join(0, vec!["a".into()], 0.25, STRICT);
        leases.advance(at(0));
        leases.receive(0, 0, Message::WantsLease);
        let expiry_ms = (60_000..65_000)
            .find(|now_ms| leases.advance(at(*now_ms)) == [(0, Message::LeaseExpired)]);
        assert!(expiry_ms.is_some_and(|time_ms| time_ms.abs_diff(61_250) < 10), "{expiry_ms:?}");
    }

    #[test]
    fn a_pod_with_two_gpus_gets_both_together() {
        let on = |gpus| Load { gpus, ..busy(0.5) };
        assert_eq!(shares(FAIR, &[on("a"), on("b"), on("ab")]), [50, 50, 50]);
    }

    #[test]
    fn a_holder_that_dies_frees_its_lease_at_once_and_one_that_hangs_after_a_plan() {
        let mut leases = Leases::new();
        for pod in 0..3 {
            leases.join(pod, vec!["a".into()], 0.3, STRICT);
            leases.receive(pod, pod, Message::WantsLease);
        }
        assert_eq!(leases.advance(at(0)), [(0, Message::LeaseGranted(1))]);
        leases.disconnect(0, 0);
        assert_eq!(leases.advance(at(1)), [(1, Message::LeaseGranted(2))]);
        assert_eq!(leases.advance(at(300)), [(1, Message::LeaseExpired)]);
        leases.receive(1, 1, Message::ReleasesLease(1));
        assert_eq!(leases.advance(at(5200)), []);
        assert_eq!(leases.advance(at(5400)), [(2, Message::LeaseGranted(3))]);
    }
}
