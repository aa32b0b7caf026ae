//! How many replicas each inference workload should have: up as soon as its load calls for it, and down after a delay.
//!
//! It does no I/O. What it remembers is lost with the leader, and the next one starts each delay afresh.

use std::collections::{BTreeMap, VecDeque};

use allot_bus::traffic::Traffic;
use allot_bus_schemas::{Autoscaling, Load, LoadReport, Metric, Scale};
use allot_domain::{
    State, Time, WorkloadId,
    workloads::{Stage, Workload},
};

/// The load is the mean over this long.
const WINDOW_MS: Time = 5_000;

#[derive(Default)]
pub struct Autoscaler {
    traffic: Traffic,
    memories: BTreeMap<WorkloadId, Memory>,
}

#[derive(Default)]
struct Memory {
    /// When each number of replicas was last called for. The numbers fall, and the times rise.
    peaks: VecDeque<(u32, Time)>,
    /// When it last had a replica that was not ready. Latency from before says nothing of its present size.
    unsettled_at: Time,
}

impl Autoscaler {
    pub fn take(&mut self, report: LoadReport, state: &State, now: Time) -> Vec<Scale> {
        self.traffic.take(report, now);
        let services = state.services.iter().filter_map(|id| state.workloads.get(id));
        let scaled = services.filter(|set| {
            set.stage == Stage::Supervising
                && set.spec().autoscaling.is_some_and(|own| own.min_replicas < own.max_replicas)
        });
        let mut earlier = std::mem::take(&mut self.memories);
        let decide = |set: &std::sync::Arc<Workload>| {
            let fresh =
                || Memory { peaks: [(set.wanted_replicas(), now)].into(), unsettled_at: now };
            let memory = self
                .memories
                .entry(set.id())
                .or_insert(earlier.remove(&set.id()).unwrap_or_else(fresh));
            memory.decide(state, set, &self.traffic.total(set.id().0, WINDOW_MS, now), now)
        };
        scaled.filter_map(decide).collect()
    }
}

impl Memory {
    fn decide(&mut self, state: &State, set: &Workload, load: &Load, now: Time) -> Option<Scale> {
        let (rules, current) = (set.spec().autoscaling?, set.wanted_replicas());
        let members = || state.active_members(set).filter(|member| member.stage != Stage::Deleting);
        if members().any(|member| !member.is_ready()) {
            self.unsettled_at = now;
        }
        let (mut needed, why) =
            needed_for(load, &rules, current, now - self.unsettled_at >= WINDOW_MS);
        if current == 0 && needed > 0 {
            needed = needed.max(rules.activation_replicas());
        }
        // A model that takes long to load gets to finish, and its delay starts then.
        if members().any(|member| member.stage == Stage::Placed && !member.is_ready()) {
            needed = needed.max(1);
        }
        while self.peaks.pop_back_if(|(count, _)| *count <= needed).is_some() {}
        self.peaks.push_back((needed, now));

        let delay = i64::from(rules.scale_down_delay_seconds()) * 1000;
        let last_delay = delay + i64::from(rules.scale_to_zero_retention_seconds()) * 1000;
        while self.peaks.pop_front_if(|(_, time)| now - *time > last_delay).is_some() {}
        let lasting = |(count, time): &(u32, Time)| {
            if now - time <= delay { *count } else { (*count).min(1) }
        };
        let replicas = self.peaks.iter().map(lasting).max()?.min(current.max(needed));
        let replicas = replicas.min(rules.max_replicas()).max(rules.min_replicas());
        (replicas != current).then(|| Scale { workload_id: set.id().0, replicas, why })
    }
}

/// With why, for people.
fn needed_for(load: &Load, rules: &Autoscaling, current: u32, is_settled: bool) -> (u32, String) {
    if load.requests == 0 && load.open == 0 && load.open_microseconds == 0 {
        return (0, "there are no requests".into());
    }
    let (seconds, threshold) = (WINDOW_MS as f64 / 1000.0, f64::from(rules.metric_threshold()));
    let replicas_for = |amount: f64| {
        (amount / (threshold * rules.metric_threshold_percentage() / 100.0)).ceil() as u32
    };
    let (needed, why) = match rules.metric() {
        _ if current == 0 => (1, "a request waits".into()),
        Metric::Unspecified => (1, "there are requests".into()),
        Metric::Concurrency => {
            let open = load.open_microseconds as f64 / 1e6 / seconds;
            (replicas_for(open), format!("{open:.1} requests are open"))
        }
        Metric::Throughput => {
            let rate = load.requests as f64 / seconds;
            (replicas_for(rate), format!("there are {rate:.1} requests a second"))
        }
        Metric::Latency => {
            let mean = load.latency_microseconds as f64 / 1000.0 / load.requests.max(1) as f64;
            let needed = match mean / threshold {
                _ if !is_settled || load.requests == 0 => current,
                ratio if ratio > 1.0 => (f64::from(current) * ratio.min(2.0)).ceil() as u32,
                ratio if ratio < 0.5 => current - 1,
                _ => current,
            };
            (needed, format!("requests take {mean:.0} ms"))
        }
    };
    (needed.max(1), why)
}
