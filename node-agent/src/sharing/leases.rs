//! Time slicing: which pod may launch on which GPUs.
//!
//! In each plan a pod is credited its share of the time. A lease is for all of the pod's GPUs and processes, and is charged
//! until all that was launched in it has run. What a pod overruns it owes in the next plan, and whoever waited is owed it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use allot_bus_schemas::LeaseTerms;

use super::{Caller, wire::Message};

/// Less is not worth a change of hands. All amounts are seconds.
const MIN_CREDIT: f64 = 0.005;

pub struct Leases<K> {
    pods: BTreeMap<K, Pod>,
    charged_until: f64,
    last_turn: u64,
}

#[derive(Default)]
struct Pod {
    gpus: Vec<String>,
    share: f64,
    terms: LeaseTerms,
    plan_ends: f64,
    credit: f64,
    /// What it has had in this plan of the time that others left.
    spare: f64,
    /// For how long in this plan it has been kept from its credit.
    waited: f64,
    was_owed: bool,
    held: f64,
    lease: Option<Lease>,
    waiting: BTreeSet<Caller>,
    /// With the number of each one's turn.
    holding: BTreeMap<Caller, u64>,
}

#[derive(Clone, Copy)]
enum Lease {
    Until(f64),
    /// It has been told to stop. If its work has not run by then, the others go on beside it.
    Draining {
        until: f64,
    },
}

impl Pod {
    fn plan(&self) -> f64 {
        f64::from(self.terms.plan_ms) / 1e3
    }

    fn has_credit(&self) -> bool {
        self.credit >= MIN_CREDIT
    }

    fn meets(&self, other: &Self) -> bool {
        self.gpus.iter().any(|gpu| other.gpus.contains(gpu))
    }

    /// Lower goes first. `None` if it has no claim to a new lease.
    fn rank(&self, now: f64) -> Option<f64> {
        let asks = match self.lease {
            None => !self.waiting.is_empty(),
            Some(Lease::Until(end)) => end <= now,
            Some(Lease::Draining { .. }) => false,
        };
        let rank = if self.has_credit() {
            Some(-self.credit / self.share)
        } else {
            self.terms.fair.then_some(self.spare)
        };
        rank.filter(|_| asks)
    }
}

impl<K: Ord + Copy> Leases<K> {
    pub fn new() -> Self {
        Self { pods: BTreeMap::new(), charged_until: 0.0, last_turn: 0 }
    }

    pub fn join(&mut self, key: K, gpus: Vec<String>, share: f64, terms: LeaseTerms) {
        self.pods.insert(key, Pod { gpus, share, terms, ..Pod::default() });
    }

    pub fn leave(&mut self, key: K) {
        self.pods.remove(&key);
    }

    pub fn hear(&mut self, key: K, caller: Caller, message: Message) {
        let Some(pod) = self.pods.get_mut(&key) else { return };
        match message {
            Message::WantsTurn => drop(pod.waiting.insert(caller)),
            Message::Yields(turn) => {
                pod.holding.retain(|own, number| (*own, *number) != (caller, turn))
            }
            _ => {}
        }
    }

    pub fn hang_up(&mut self, key: K, caller: Caller) {
        if let Some(pod) = self.pods.get_mut(&key) {
            pod.waiting.remove(&caller);
            pod.holding.remove(&caller);
        }
    }

    /// Whether time alone can change anything.
    pub fn is_busy(&self) -> bool {
        self.pods.values().any(|pod| pod.lease.is_some() || !pod.waiting.is_empty())
    }

    /// The seconds for which it has had a lease.
    pub fn held(&self, key: K) -> Option<f64> {
        self.pods.get(&key).map(|pod| pod.held)
    }

    /// Returns what to tell whom.
    pub fn advance(&mut self, now: Duration) -> Vec<(Caller, Message)> {
        let now = now.as_secs_f64();
        self.charge(now);
        self.grant(now);
        let mut messages = Vec::new();
        for pod in self.pods.values_mut() {
            pod.was_owed = pod.lease.is_none() && !pod.waiting.is_empty() && pod.has_credit();
            match pod.lease {
                Some(Lease::Until(end)) if end <= now => {
                    pod.lease = Some(Lease::Draining { until: now + pod.plan() });
                    messages
                        .extend(pod.holding.keys().map(|caller| (*caller, Message::TurnIsOver)));
                }
                Some(Lease::Until(_)) => {
                    for caller in std::mem::take(&mut pod.waiting) {
                        self.last_turn += 1;
                        pod.holding.insert(caller, self.last_turn);
                        messages.push((caller, Message::Turn(self.last_turn)));
                    }
                }
                _ => {}
            }
        }
        messages
    }

    fn charge(&mut self, now: f64) {
        let time = now - std::mem::replace(&mut self.charged_until, now);
        let is_spare = |pod: &Pod| {
            let is_draining = matches!(pod.lease, Some(Lease::Draining { .. }));
            let keeps_waiting =
                || self.pods.values().any(|other| other.was_owed && other.meets(pod));
            pod.terms.fair && !pod.has_credit() && !(is_draining && keeps_waiting())
        };
        let spare: Vec<_> = self.pods.values().map(is_spare).collect();
        for (pod, is_spare) in self.pods.values_mut().zip(spare) {
            if pod.was_owed {
                pod.waited += time;
            }
            if let Some(lease) = pod.lease {
                pod.held += time;
                if is_spare {
                    pod.spare += time
                } else {
                    pod.credit -= time
                }
                if pod.holding.is_empty()
                    || matches!(lease, Lease::Draining { until } if until <= now)
                {
                    (pod.lease, pod.holding) = Default::default();
                }
            }
            if pod.plan_ends <= now {
                let next = ((now / pod.plan()).floor() + 1.0) * pod.plan();
                // One that has been quiet for some plans has paid off its debt in them, and gets the rest of this one.
                let due = (pod.credit.clamp(-pod.plan(), 0.0) + pod.share * (next - pod.plan_ends))
                    .min(pod.share * (next - now));
                let kept_from = pod.credit.clamp(0.0, pod.waited.min(pod.share * pod.plan()));
                (pod.plan_ends, pod.credit, pod.spare, pod.waited) =
                    (next, due + kept_from, 0.0, 0.0);
            }
        }
    }

    /// Whoever is next keeps later ones off its GPUs, so that a pod with several comes to have them all.
    fn grant(&mut self, now: f64) {
        let mut claims: Vec<_> =
            self.pods.iter().filter_map(|(key, pod)| Some((pod.rank(now)?, *key))).collect();
        claims.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (place, (_, key)) in claims.iter().enumerate() {
            let is_before = |other: &K| claims[..place].iter().any(|(_, earlier)| earlier == other);
            let mut in_the_way = self
                .pods
                .iter()
                .filter(|(other, pod)| *other != key && (pod.lease.is_some() || is_before(other)));
            if !in_the_way.any(|(_, other)| other.meets(&self.pods[key]))
                && let Some(pod) = self.pods.get_mut(key)
            {
                let whole = f64::from(pod.terms.lease_ms) / 1e3;
                pod.lease = Some(Lease::Until(
                    now + if pod.has_credit() { whole.min(pod.credit) } else { whole },
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pod of one process. It has work until `stops_at`, and after a lease its work goes on for `overrun`.
    #[derive(Clone, Copy)]
    struct Load {
        gpus: &'static str,
        share: f64,
        overrun_ms: u64,
        stops_at_ms: u64,
    }

    fn busy(share: f64) -> Load {
        Load { gpus: "a", share, overrun_ms: 0, stops_at_ms: u64::MAX }
    }

    /// The percentage of a minute for which each has work on its GPUs. No two ever have at once.
    fn shares(fair: bool, loads: &[Load]) -> Vec<u64> {
        let mut leases = Leases::new();
        for (pod, load) in (0..).zip(loads) {
            let terms = LeaseTerms { lease_ms: 250, plan_ms: 5000, fair };
            leases.join(pod, load.gpus.chars().map(String::from).collect(), load.share, terms);
            leases.hear(pod, pod, Message::WantsTurn);
        }
        let (mut turns, mut worked) = (BTreeMap::<u64, (u64, u64)>::new(), vec![0; loads.len()]);
        for now in 0..60_000 {
            for (pod, message) in leases.advance(Duration::from_millis(now)) {
                let load = loads[pod as usize];
                if let Message::Turn(number) = message {
                    turns.insert(pod, (number, load.stops_at_ms));
                } else {
                    turns.entry(pod).and_modify(|(_, ends)| *ends = now + load.overrun_ms);
                    (now < load.stops_at_ms).then(|| leases.hear(pod, pod, Message::WantsTurn));
                }
            }
            turns
                .extract_if(.., |_, (_, ends)| *ends <= now)
                .for_each(|(pod, (number, _))| leases.hear(pod, pod, Message::Yields(number)));
            let used: Vec<_> =
                turns.keys().flat_map(|pod| loads[*pod as usize].gpus.chars()).collect();
            assert_eq!(used.len(), used.iter().collect::<BTreeSet<_>>().len(), "at {now} ms");
            turns.keys().for_each(|pod| worked[*pod as usize] += 1);
        }
        worked.iter().map(|time| (time + 300) / 600).collect()
    }

    #[test]
    fn strict_gives_each_its_share_and_no_more() {
        assert_eq!(shares(false, &[busy(0.25), busy(0.75)]), [25, 75]);
        assert_eq!(shares(false, &[busy(0.25), Load { stops_at_ms: 0, ..busy(0.75) }]), [25, 0]);
        assert_eq!(shares(false, &[busy(0.01), busy(0.02)]), [1, 2]);
    }

    #[test]
    fn fair_divides_what_is_left_evenly() {
        assert_eq!(shares(true, &[busy(0.25), busy(0.75)]), [25, 75]);
        assert_eq!(shares(true, &[busy(0.25), Load { stops_at_ms: 0, ..busy(0.75) }]), [100, 0]);
        assert_eq!(shares(true, &[busy(0.1), busy(0.5)]), [30, 70]);
    }

    #[test]
    fn long_kernels_gain_a_pod_little() {
        for fair in [false, true] {
            let [greedy, other] =
                shares(fair, &[Load { overrun_ms: 900, ..busy(0.25) }, busy(0.75)])[..]
            else {
                panic!()
            };
            assert!(greedy <= 27 && other >= 68, "{greedy} and {other}");
        }
    }

    #[test]
    fn a_quiet_pod_saves_nothing_up() {
        let (mut leases, at) = (Leases::new(), Duration::from_millis);
        leases.join(
            0,
            vec!["a".into()],
            0.25,
            LeaseTerms { lease_ms: 250, plan_ms: 5000, fair: false },
        );
        leases.advance(at(0));
        leases.hear(0, 0, Message::WantsTurn);
        let ends =
            (60_000..65_000).find(|now| leases.advance(at(*now)) == [(0, Message::TurnIsOver)]);
        assert!(ends.is_some_and(|ends| ends.abs_diff(61_250) < 10), "{ends:?}");
    }

    #[test]
    fn a_pod_with_two_gpus_gets_both_together() {
        let on = |gpus| Load { gpus, ..busy(0.5) };
        assert_eq!(shares(true, &[on("a"), on("b"), on("ab")]), [50, 50, 50]);
    }

    #[test]
    fn a_holder_that_dies_frees_its_lease_at_once_and_one_that_hangs_after_a_plan() {
        let (mut leases, at) = (Leases::new(), Duration::from_millis);
        for pod in 0..3 {
            leases.join(
                pod,
                vec!["a".into()],
                0.3,
                LeaseTerms { lease_ms: 250, plan_ms: 5000, fair: false },
            );
            leases.hear(pod, pod, Message::WantsTurn);
        }
        assert_eq!(leases.advance(at(0)), [(0, Message::Turn(1))]);
        leases.hang_up(0, 0);
        assert_eq!(leases.advance(at(1)), [(1, Message::Turn(2))]);
        assert_eq!(leases.advance(at(300)), [(1, Message::TurnIsOver)]);
        leases.hear(1, 1, Message::Yields(1));
        assert_eq!(leases.advance(at(5200)), []);
        assert_eq!(leases.advance(at(5400)), [(2, Message::Turn(3))]);
    }
}
