//! Makes the kernel kill the pod that is furthest over its request when the node runs out of
//! memory.
//!
//! The kernel kills the process with the highest score. A score is the process's resident memory,
//! plus its `oom_score_adj` in thousandths of all memory. Each pod's adjustment subtracts the pod's
//! request, and adds what its processes other than the largest use. The largest process of a pod
//! then scores what the whole pod uses beyond its request, plus a constant.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use procfs::{Current, Meminfo};
use tokio::{task::spawn_blocking, time::sleep};

use super::{Node, Run};
use crate::{
    lock,
    pods::tree::{Member, Table},
};

/// How often the adjustments are recomputed. In between, the kernel sees a pod's largest process
/// grow, and misses only the growth of the smaller ones.
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// This is the highest `oom_score_adj` that the kernel accepts.
const MAX_ADJUSTMENT: i64 = 1_000;

/// This is above the default of 0, so that a pod is killed before a service of the same size.
const MIN_ADJUSTMENT: i64 = 2;

/// Converts the bytes to add to each pod's score into values of `oom_score_adj`. All are shifted by
/// the same amount to fit the kernel's range, which keeps the differences between them.
fn adjustments(offsets_bytes: &[i64], total_bytes: u64) -> Vec<i32> {
    let highest = offsets_bytes.iter().copied().fold(0, i64::max);
    let adjustment = |offset: &i64| {
        let thousandths = i128::from(offset - highest) * 1_000 / i128::from(total_bytes.max(1));
        (i128::from(MAX_ADJUSTMENT) + thousandths).max(MIN_ADJUSTMENT.into()) as i32
    };
    offsets_bytes.iter().map(adjustment).collect()
}

/// Returns the bytes to add to the scores of a run's processes.
fn score_offset_bytes(run: &Run, processes: &[Member]) -> i64 {
    let sizes = || processes.iter().map(|process| process.resident_bytes);
    let cgroup_bytes = run.launch.cgroup.as_ref().and_then(|cgroup| cgroup.memory_in_use());
    let used_bytes = cgroup_bytes.unwrap_or_else(|| sizes().sum());
    let others_bytes = used_bytes.saturating_sub(sizes().max().unwrap_or(0));
    others_bytes.cast_signed() - run.launch.requested_memory_bytes().cast_signed()
}

fn update_adjustments(runs: &[Arc<Run>], total_bytes: u64) {
    let mut table = Table::read(&mut HashSet::new());
    let mut pods = Vec::new();
    let mut offsets_bytes = Vec::new();
    for run in runs {
        let processes = run.processes(&mut table);
        offsets_bytes.push(score_offset_bytes(run, &processes));
        pods.push(processes);
    }
    for (processes, adjustment) in pods.iter().zip(adjustments(&offsets_bytes, total_bytes)) {
        for process in processes {
            // The write fails if the process has ended meanwhile.
            let file = format!("/proc/{}/oom_score_adj", process.pid);
            fs::write(file, adjustment.to_string()).ok();
        }
    }
}

impl Node {
    /// Returns what the kernel measures adjustments against: the machine's memory, or the limit of
    /// a cgroup around the agent.
    fn total_memory_bytes(&self, memory: &Meminfo) -> u64 {
        let limit = self.cgroups.as_ref().ok().and_then(|cgroups| cgroups.memory_limit());
        limit.unwrap_or(u64::MAX).min(memory.mem_total + memory.swap_total)
    }

    /// Returns the adjustment for a pod that is about to start.
    pub(super) fn initial_oom_adjustment(&self, request_bytes: u64) -> i32 {
        let total_bytes =
            Meminfo::current().map_or(u64::MAX, |memory| self.total_memory_bytes(&memory));
        adjustments(&[-request_bytes.cast_signed()], total_bytes)[0]
    }

    /// Runs for as long as the agent does.
    pub(super) async fn keep_oom_order(&self) {
        loop {
            sleep(UPDATE_INTERVAL).await;
            let runs: Vec<_> = lock(&self.runs).values().cloned().collect();
            if runs.len() < 2 {
                continue;
            }
            let Ok(memory) = Meminfo::current() else { continue };
            let total_bytes = self.total_memory_bytes(&memory);
            // Reading every process is worth it only where memory can run out soon.
            let half_bytes = memory.mem_total / 2;
            let is_plentiful = memory.mem_available.is_some_and(|bytes| bytes > half_bytes);
            if is_plentiful && total_bytes > half_bytes {
                continue;
            }
            spawn_blocking(move || update_adjustments(&runs, total_bytes)).await.ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_score_belongs_to_the_pod_that_is_furthest_over_its_request() {
        const TOTAL: i64 = 100_000;
        // Each pod has a request, and processes of these sizes.
        let victim = |pods: &[(i64, &[i64])]| {
            let largest = |sizes: &[i64]| sizes.iter().copied().max().unwrap();
            let offsets: Vec<_> = pods
                .iter()
                .map(|(request, sizes)| sizes.iter().sum::<i64>() - largest(sizes) - request)
                .collect();
            let adjustments = adjustments(&offsets, TOTAL as u64);
            (0..pods.len()).max_by_key(|pod| {
                largest(pods[*pod].1) + i64::from(adjustments[*pod]) * TOTAL / 1_000
            })
        };
        assert_eq!(victim(&[(80_000, &[75_000]), (1_000, &[24_000])]), Some(1));
        assert_eq!(victim(&[(20_000, &[40_000]), (10_000, &[10_000; 6])]), Some(1));
        assert_eq!(victim(&[(5_000, &[40_000]), (55_000, &[10_000; 6])]), Some(0));
    }
}
