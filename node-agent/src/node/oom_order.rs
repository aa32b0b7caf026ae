//! Making the kernel kill the pod that is furthest over its request when the node runs out of memory.
//!
//! The kernel kills the process with the highest score: its resident memory, plus its `oom_score_adj` in thousandths of
//! all memory. Each pod's adjustment subtracts its request, and adds what its processes use apart from the largest. The
//! largest process of a pod then scores what the whole pod uses beyond its request, plus a constant.

use std::{collections::HashSet, fs, time::Duration};

use procfs::{Current, Meminfo};
use tokio::{task::spawn_blocking, time::sleep};

use super::Node;
use crate::{lock, pods::tree::Table};

/// Only the growth of a pod's smaller processes goes unseen between two updates.
const UPDATE_EVERY: Duration = Duration::from_secs(1);

const HIGHEST_ADJUSTMENT: i64 = 1_000;

/// Above the default of 0, so that a pod is killed before a service of the same size.
const LOWEST_ADJUSTMENT: i64 = 2;

/// `handicaps` has, for each pod, the bytes to add to its score. The results keep their differences.
fn adjustments(handicaps: &[i64], total_bytes: u64) -> Vec<i32> {
    let highest = handicaps.iter().copied().max().unwrap_or(0).max(0);
    let adjustment = |handicap: &i64| {
        let thousandths = i128::from(handicap - highest) * 1_000 / i128::from(total_bytes.max(1));
        (i128::from(HIGHEST_ADJUSTMENT) + thousandths).max(LOWEST_ADJUSTMENT.into()) as i32
    };
    handicaps.iter().map(adjustment).collect()
}

impl Node {
    /// What the kernel measures adjustments against: the machine's memory, or the limit of a cgroup around the agent.
    fn memory_for_pods(&self, memory: &Meminfo) -> u64 {
        let limit = self.cgroups.as_ref().ok().and_then(|cgroups| cgroups.memory_limit());
        limit.unwrap_or(u64::MAX).min(memory.mem_total + memory.swap_total)
    }

    /// For a pod that is about to start.
    pub(super) fn first_oom_adjustment(&self, request_bytes: u64) -> i32 {
        let total_bytes =
            Meminfo::current().map_or(u64::MAX, |memory| self.memory_for_pods(&memory));
        adjustments(&[-request_bytes.cast_signed()], total_bytes)[0]
    }

    /// Never returns.
    pub(super) async fn keep_oom_order(&self) {
        loop {
            sleep(UPDATE_EVERY).await;
            let runs: Vec<_> = lock(&self.runs).values().cloned().collect();
            if runs.len() < 2 {
                continue;
            }
            let Ok(memory) = Meminfo::current() else { continue };
            let total_bytes = self.memory_for_pods(&memory);
            // Reading every process is worth it only where memory can run out soon.
            let is_plentiful =
                memory.mem_available.is_some_and(|bytes| bytes > memory.mem_total / 2);
            if is_plentiful && total_bytes > memory.mem_total / 2 {
                continue;
            }
            let update = move || {
                let mut table = Table::read(&mut HashSet::new());
                let pods: Vec<_> = runs.iter().map(|run| run.processes(&mut table)).collect();
                let mut handicaps = Vec::new();
                for (run, processes) in runs.iter().zip(&pods) {
                    let sizes = || processes.iter().map(|process| process.resident_bytes);
                    let in_cgroup =
                        run.launch.cgroup.as_ref().and_then(|cgroup| cgroup.memory_in_use());
                    let others_bytes = in_cgroup
                        .unwrap_or_else(|| sizes().sum())
                        .saturating_sub(sizes().max().unwrap_or(0));
                    handicaps.push(
                        others_bytes.cast_signed()
                            - run.launch.requested_memory_bytes().cast_signed(),
                    );
                }
                for (processes, adjustment) in pods.iter().zip(adjustments(&handicaps, total_bytes))
                {
                    for process in processes {
                        // The process may have ended.
                        fs::write(
                            format!("/proc/{}/oom_score_adj", process.pid),
                            adjustment.to_string(),
                        )
                        .ok();
                    }
                }
            };
            spawn_blocking(update).await.ok();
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
            let handicaps: Vec<_> = pods
                .iter()
                .map(|(request, sizes)| sizes.iter().sum::<i64>() - largest(sizes) - request)
                .collect();
            let adjustments = adjustments(&handicaps, TOTAL as u64);
            (0..pods.len()).max_by_key(|pod| {
                largest(pods[*pod].1) + i64::from(adjustments[*pod]) * TOTAL / 1_000
            })
        };
        assert_eq!(victim(&[(80_000, &[75_000]), (1_000, &[24_000])]), Some(1));
        assert_eq!(victim(&[(20_000, &[40_000]), (10_000, &[10_000; 6])]), Some(1));
        assert_eq!(victim(&[(5_000, &[40_000]), (55_000, &[10_000; 6])]), Some(0));
    }
}
