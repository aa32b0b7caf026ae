//! Time slicing: a pod may launch kernels only while it holds the GPU's lease.
//!
//! The CUDA stand-in records when each kernel ran and for which workload. The tests compute each
//! workload's share of the GPU's time from that record.

use std::{collections::BTreeMap, fs};

use nix::sys::signal::Signal;

use super::{cuda, wait_for_measure, with_cuda};
use crate::system::{
    agent::machine::Machine,
    cluster::{signal, wait_for, wait_until},
    notifications::metrics,
};

const NANOSECONDS_PER_SECOND: u64 = 1_000_000_000;

/// How many percentage points a measured share may differ from the expected one.
const SHARE_TOLERANCE: f64 = 5.0;

struct Kernel {
    workload: String,
    start_ns: u64,
    end_ns: u64,
}

impl Kernel {
    /// Parses a line of the stand-in's record. Returns `None` for one that is still being written.
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.strip_suffix('\n')?.split(' ').collect();
        let [workload, start, end] = words[..] else { return None };
        Some(Self {
            workload: workload.to_owned(),
            start_ns: start.parse().ok()?,
            end_ns: end.parse().ok()?,
        })
    }
}

/// Returns the kernels that have been launched on the first GPU, in the order in which they run.
fn launched_kernels(machine: &Machine) -> Vec<Kernel> {
    let record = fs::read_to_string(machine.path("driver/gpu0/kernels")).unwrap();
    record.split_inclusive('\n').filter_map(Kernel::parse).collect()
}

/// Measures each workload's percentage of the GPU's time during `duration_seconds`. The period
/// begins `delay_seconds` after the end of the latest kernel, so that the shares can settle first.
fn measure_shares(
    machine: &Machine,
    delay_seconds: u64,
    duration_seconds: u64,
) -> BTreeMap<String, f64> {
    let latest_end_ns = || launched_kernels(machine).last().map(|kernel| kernel.end_ns);
    let from_ns = wait_for("a kernel", latest_end_ns) + delay_seconds * NANOSECONDS_PER_SECOND;
    let until_ns = from_ns + duration_seconds * NANOSECONDS_PER_SECOND;
    wait_until("the time to pass", || latest_end_ns().is_some_and(|end_ns| end_ns >= until_ns));

    let mut shares = BTreeMap::new();
    for Kernel { workload, start_ns, end_ns } in launched_kernels(machine) {
        if (from_ns..until_ns).contains(&start_ns) {
            let percent = 100.0 * (end_ns - start_ns) as f64 / (until_ns - from_ns) as f64;
            *shares.entry(workload).or_default() += percent;
        }
    }
    shares
}

/// Checks that only the `expected` workloads ran, and that each had about its expected percentage.
#[track_caller]
fn assert_shares(shares: &BTreeMap<String, f64>, expected: &[(&str, f64)]) {
    assert_eq!(shares.len(), expected.len(), "{shares:?}");
    for (workload, expected_share) in expected {
        let is_near = |share: &f64| (share - expected_share).abs() <= SHARE_TOLERANCE;
        assert!(shares.get(*workload).is_some_and(is_near), "{shares:?}");
    }
}

#[test]
fn strict_shares_hold_for_kernels_and_graphs_and_beside_an_idle_neighbour_and_through_a_restart() {
    with_cuda(1, "timeSlicing: strict", &[], |machine| {
        let mut agent = machine.agent("");
        machine
            .submit("small --cpu-core-request 0.9 --gpu-portion-request 0.25", &cuda("say graphs"));
        machine.submit(
            "large --cpu-core-request 0.9 --gpu-memory-request 60Gi",
            &format!("{}; exec sleep 300", cuda("pid say kernels")),
        );
        machine.output("small", 1);
        let large_pid = machine.output("large", 1)[0].parse().unwrap();
        assert_shares(&measure_shares(machine, 5, 10), &[("small", 25.0), ("large", 75.0)]);

        // The share is also reported in `allot top` and as a metric.
        wait_for_measure(machine, "workloads large", "gpu-lease-share", |percent| {
            (65.0..85.0).contains(&percent)
        });
        let series = "allot_workload_gpu_lease_share\
                      {cluster=\"default\",project=\"default\",workload=\"large\"}";
        assert!(metrics(&machine.cluster).contains(series));

        // The large pod goes idle. While the agent is down, the small pod runs without a lease.
        signal(large_pid, Signal::SIGKILL);
        agent.kill();
        assert!(measure_shares(machine, 1, 1)["small"] > 50.0, "the pod waits for the agent");

        // With the agent back, the small pod is held to its share although the GPU is free.
        agent.restart();
        assert_shares(&measure_shares(machine, 5, 10), &[("small", 25.0)]);
    });
}

#[test]
fn fair_slicing_lends_a_pod_the_time_of_an_idle_neighbour_until_the_neighbour_needs_it() {
    with_cuda(1, "timeSlicing: fair\nleaseTime: 200ms\nplanTime: 2s", &[], |machine| {
        let _agent = machine.agent("");
        machine.submit(
            "large --cpu-core-request 0.9 --gpu-portion-request 0.75",
            &cuda("kernels=0.1 say await=out/wake kernels"),
        );
        machine.output("large", 1);
        machine.submit(
            "small --cpu-core-request 0.9 --gpu-portion-request 0.25",
            &cuda("say extended"),
        );
        machine.output("small", 1);
        assert_shares(&measure_shares(machine, 1, 4), &[("small", 100.0)]);

        machine.cluster.touch("out/wake");
        assert_shares(&measure_shares(machine, 3, 10), &[("small", 25.0), ("large", 75.0)]);
    });
}

#[test]
fn a_killed_process_frees_its_lease_although_its_child_lives() {
    with_cuda(1, "timeSlicing: fair\nleaseTime: 1m\nplanTime: 10m", &[], |machine| {
        let _agent = machine.agent("");
        machine.submit(
            "holder --gpu-portion-request 0.5",
            &format!("{}; exec sleep 300", cuda("kernels=0.01 fork pid say kernels=3600")),
        );
        let holder_pid = machine.output("holder", 1)[0].parse().unwrap();

        // The lease lasts a minute, so the second pod has to wait.
        machine.submit("next --gpu-portion-request 0.5", &cuda("say kernels=0.1"));
        machine.output("next", 1);
        assert_eq!(measure_shares(machine, 0, 1).into_keys().collect::<Vec<_>>(), ["holder"]);

        // Once the holder is killed, the second pod finishes before that minute is over.
        signal(holder_pid, Signal::SIGKILL);
        machine.finish("next", "Completed");
        let kernels = launched_kernels(machine);
        let lease_end_ns = kernels[0].start_ns + 60 * NANOSECONDS_PER_SECOND;
        assert!(kernels.last().unwrap().end_ns < lease_end_ns, "the lease ran to its end");
    });
}
