//! Choosing the number of replicas of each inference workload.
//!
//! A workload scales up as soon as its load calls for more replicas. It scales down only to the
//! highest number that was needed during its scale-down delay. Its last replica stays for the
//! scale-to-zero retention after that.
//!
//! Nothing here does I/O. The history of the load is kept only in the memory of the leading control
//! service, so a new leader starts each delay afresh.

use std::collections::{BTreeMap, VecDeque};

use allot_bus::traffic::Traffic;
use allot_bus_schemas::{Autoscaling, Load, LoadReport, Metric, Scale};
use allot_domain::{
    State, Time, WorkloadId,
    workloads::{Stage, Workload},
};

/// The load is averaged over this period.
const WINDOW_MS: Time = 5_000;

#[derive(Default)]
pub struct Autoscaler {
    traffic: Traffic,
    histories: BTreeMap<WorkloadId, History>,
}

struct History {
    /// When each number of replicas was last needed. Later entries have smaller numbers.
    peaks: VecDeque<Peak>,
    /// When a replica was last not ready. Latency from before then does not reflect the
    /// workload's present size.
    not_ready_at: Time,
}

struct Peak {
    replicas: u32,
    time: Time,
}

impl Autoscaler {
    /// Takes a gateway's report, and returns the changes that are now due.
    pub fn take(&mut self, report: LoadReport, state: &State, now: Time) -> Vec<Scale> {
        self.traffic.take(report, now);
        // Only workloads that are still autoscaled get their histories back in the loop below.
        let mut old_histories = std::mem::take(&mut self.histories);
        let mut changes = Vec::new();
        for workload in state.services.iter().filter_map(|id| state.workloads.get(id)) {
            let autoscaling = workload.spec().autoscaling;
            let has_range =
                autoscaling.is_some_and(|rules| rules.min_replicas < rules.max_replicas);
            if workload.stage != Stage::Supervising || !has_range {
                continue;
            }
            let mut history = old_histories.remove(&workload.id()).unwrap_or_else(|| History {
                peaks: [Peak { replicas: workload.wanted_replicas(), time: now }].into(),
                not_ready_at: now,
            });
            let load = self.traffic.total(workload.id().0, WINDOW_MS, now);
            changes.extend(history.decide(state, workload, &load, now));
            self.histories.insert(workload.id(), history);
        }
        changes
    }
}

impl History {
    fn decide(
        &mut self,
        state: &State,
        workload: &Workload,
        load: &Load,
        now: Time,
    ) -> Option<Scale> {
        let rules = workload.spec().autoscaling?;
        let current = workload.wanted_replicas();
        let members =
            || state.active_members(workload).filter(|member| member.stage != Stage::Deleting);
        if members().any(|member| !member.is_ready()) {
            self.not_ready_at = now;
        }
        let is_steady = now - self.not_ready_at >= WINDOW_MS;
        let (mut needed, why) = needed_for(load, &rules, current, is_steady);
        if current == 0 && needed > 0 {
            needed = needed.max(rules.activation_replicas());
        }
        // A model that takes long to load is allowed to finish, and its scale-down delay starts
        // only then.
        if members().any(|member| member.stage == Stage::Placed && !member.is_ready()) {
            needed = needed.max(1);
        }
        while self.peaks.pop_back_if(|peak| peak.replicas <= needed).is_some() {}
        self.peaks.push_back(Peak { replicas: needed, time: now });

        let delay_ms = i64::from(rules.scale_down_delay_seconds()) * 1000;
        let retention_ms = i64::from(rules.scale_to_zero_retention_seconds()) * 1000;
        while self.peaks.pop_front_if(|peak| now - peak.time > delay_ms + retention_ms).is_some() {}
        let replicas_kept_by = |peak: &Peak| {
            if now - peak.time <= delay_ms { peak.replicas } else { peak.replicas.min(1) }
        };
        // An earlier peak only delays scaling down. It never scales the workload up again.
        let replicas = self.peaks.iter().map(replicas_kept_by).max()?.min(current.max(needed));
        let replicas = replicas.min(rules.max_replicas()).max(rules.min_replicas());
        if replicas == current {
            return None;
        }
        Some(Scale { workload_id: workload.id().0, replicas, why })
    }
}

/// Returns how many replicas the load needs, and the reason to show in the history.
fn needed_for(load: &Load, rules: &Autoscaling, current: u32, is_steady: bool) -> (u32, String) {
    if load.requests == 0 && load.open == 0 && load.open_microseconds == 0 {
        return (0, "there are no requests".into());
    }
    let seconds = WINDOW_MS as f64 / 1000.0;
    let threshold = f64::from(rules.metric_threshold());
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
                _ if !is_steady || load.requests == 0 => current,
                ratio if ratio > 1.0 => (f64::from(current) * ratio.min(2.0)).ceil() as u32,
                ratio if ratio < 0.5 => current - 1,
                _ => current,
            };
            (needed, format!("requests take {mean:.0} ms"))
        }
    };
    (needed.max(1), why)
}
