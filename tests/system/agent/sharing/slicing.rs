//! Pods take turns, by what the stand-in's GPU ran and when.

use std::{collections::BTreeMap, fs, ops::Range};

use nix::sys::signal::Signal;

use super::{cuda, measure, with_cuda};
use crate::system::{
    agent::machine::Machine,
    cluster::{signal, wait_for, wait_until},
    notifications::metrics,
};

const SECOND: u64 = 1_000_000_000;

fn kernels(machine: &Machine) -> Vec<(String, Range<u64>)> {
    let read = |line: &str| {
        let [workload, start, end] =
            line.strip_suffix('\n')?.split(' ').collect::<Vec<_>>().try_into().ok()?;
        Some((workload.to_owned(), start.parse().ok()?..end.parse().ok()?))
    };
    fs::read_to_string(machine.path("driver/gpu0/kernels"))
        .unwrap()
        .split_inclusive('\n')
        .filter_map(read)
        .collect()
}

/// The percentage of the GPU's time that each workload has, in the seconds that begin after the first from now.
fn shares(machine: &Machine, wait: u64, seconds: u64) -> BTreeMap<String, f64> {
    let last = || kernels(machine).last().map(|(_, time)| time.end);
    let from = wait_for("a kernel", last) + wait * SECOND;
    let until = from + seconds * SECOND;
    wait_until("the time to pass", || last() >= Some(until));
    let mut shares = BTreeMap::new();
    for (workload, time) in
        kernels(machine).into_iter().filter(|(_, time)| (from..until).contains(&time.start))
    {
        *shares.entry(workload).or_default() +=
            100.0 * (time.end - time.start) as f64 / (until - from) as f64;
    }
    shares
}

#[track_caller]
fn assert_near(shares: &BTreeMap<String, f64>, expected: &[(&str, f64)]) {
    let is_near = |(workload, share): &(&str, f64)| {
        shares.get(*workload).is_some_and(|own| (own - share).abs() <= 5.0)
    };
    assert!(shares.len() == expected.len() && expected.iter().all(is_near), "{shares:?}");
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
        let (_, large) =
            (machine.output("small", 1), machine.output("large", 1)[0].parse().unwrap());
        assert_near(&shares(machine, 5, 10), &[("small", 25.0), ("large", 75.0)]);
        measure(machine, "workloads large", "gpu-lease-share", |percent| {
            (65.0..85.0).contains(&percent)
        });
        assert!(
            metrics(&machine.cluster)
                .contains("allot_workload_gpu_lease_share{cluster=\"default\",project=\"default\",workload=\"large\"}")
        );

        signal(large, Signal::SIGKILL);
        agent.kill();
        assert!(shares(machine, 1, 1)["small"] > 50.0, "it waits for the agent");
        agent.restart();
        assert_near(&shares(machine, 5, 10), &[("small", 25.0)]);
    });
}

#[test]
fn fair_gives_a_pod_the_time_of_an_idle_neighbour_until_that_wants_it() {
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
        assert_near(&shares(machine, 1, 4), &[("small", 100.0)]);
        machine.cluster.touch("out/wake");
        assert_near(&shares(machine, 3, 10), &[("small", 25.0), ("large", 75.0)]);
    });
}

#[test]
fn a_holder_that_is_killed_frees_its_lease_though_its_child_lives() {
    with_cuda(1, "timeSlicing: fair\nleaseTime: 1m\nplanTime: 10m", &[], |machine| {
        let _agent = machine.agent("");
        machine.submit(
            "holder --gpu-portion-request 0.5",
            &format!("{}; exec sleep 300", cuda("kernels=0.01 fork pid say kernels=3600")),
        );
        let holder = machine.output("holder", 1)[0].parse().unwrap();
        machine.submit("next --gpu-portion-request 0.5", &cuda("say kernels=0.1"));
        machine.output("next", 1);
        assert_eq!(shares(machine, 0, 1).into_keys().collect::<Vec<_>>(), ["holder"]);

        signal(holder, Signal::SIGKILL);
        machine.finish("next", "Completed");
        let all = kernels(machine);
        assert!(
            all[all.len() - 1].1.end < all[0].1.start + 60 * SECOND,
            "the lease ran to its end"
        );
    });
}
