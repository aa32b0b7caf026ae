//! Cooperative limits, time slicing and swap, with a stand-in for the CUDA driver.

mod limits;
mod self_test;
mod slicing;
mod swap;

use std::{fs, path::Path};

use serde_json::Value;

use super::machine::{Machine, on_a_machine};
use crate::system::cluster::{Cluster, refusal_of, wait_for};

const PYTHON: &str = "/usr/bin/python3";

fn uuid(index: u32) -> String {
    format!("GPU-5eed0000-0000-4000-8000-00000000000{index}")
}

/// Pods find both stand-ins as they would the driver, and have the test's programs in their folder.
fn with_cuda(gpus: u32, pool: &str, needs: &[&str], test: impl FnOnce(&Machine) + Send) {
    on_a_machine(&[&[&*format!("{PYTHON} --version")], needs].concat(), |machine| {
        machine.add_gpus(gpus);
        (0..gpus).for_each(|index| machine.set(&format!("gpu{index}/uuid"), uuid(index)));
        let library = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        fs::copy(library, "/run/library/libcuda.so.1").unwrap();
        let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs");
        machine.sh(&format!(
            "cp {}/cuda.py {0}/runtime.py .; ln -s $T/driver {}; mkdir driver/states
             for gpu in driver/gpu*; do mkdir $gpu/swapped; touch $gpu/kernels $gpu/busy-until; done; chmod -R a+rwX driver
             ldconfig -X -C ld.so.cache /run/library; mount --bind ld.so.cache /etc/ld.so.cache",
            programs.display(),
            cuda_stand_in::FOLDER
        ));
        machine.cluster.apply(&format!("kind: NodePool\nname: default\n{pool}"));
        test(machine);
    });
}

/// The script that takes these steps of `cuda.py`, finding functions as the CUDA runtime does.
fn cuda(steps: &str) -> String {
    format!("{PYTHON} cuda.py runtime {steps}")
}

/// Waits until `allot top WHAT` has a first row whose measure is as wanted.
#[track_caller]
fn measure(machine: &Machine, what: &str, measure: &str, is_wanted: impl Fn(f64) -> bool) {
    let value = || machine.cluster.ask(&format!("top {what}"))[0]["values"][measure].as_f64();
    wait_for(&format!("{measure} of {what}"), || value().filter(|own| is_wanted(*own)));
}

fn pod(machine: &Machine, workload: &str) -> Value {
    machine.cluster.reach("Running", workload)["pods"][0].take()
}

#[test]
fn a_node_that_cannot_give_what_its_pool_asks_for_says_so_and_takes_no_fractions() {
    with_cuda(1, "", &[], |machine| {
        machine.set("cuda", 12_040);
        let _agent = machine.agent("");
        assert_eq!(machine.complete("plain --gpu-portion-request 0.5", &cuda("info")), "80/80");
        assert!(!machine.node()["findings"].to_string().contains("swap"));

        machine.cluster.apply("kind: NodePool\nname: default\nswap: {cpuMemory: 1Gi}");
        let findings = machine.node()["findings"].take();
        let lack =
            findings.as_array().unwrap().iter().find(|own| own["code"] == "no-swap").unwrap();
        assert_eq!(lack["remedy"], "install the driver 570 or a later one");
        machine.submit("fraction --gpu-portion-request 0.5", "true");
        machine.complete("whole -g 1", "true");
        let waiting = machine.cluster.ask("workload describe fraction");
        assert!(
            waiting["phase"] == "Pending" && waiting["reason"].to_string().contains("swap"),
            "{waiting}"
        );
    });
}

#[test]
fn a_pool_takes_only_settings_that_work_and_changes_its_way_of_sharing_only_while_idle() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let pool = |settings: &str| format!("{{kind: NodePool, name: default, {settings}}}");
    let refusal = |settings| refusal_of(&cluster.try_apply(&pool(settings))).1;
    for (settings, problem) in [
        ("planTime: 1s", "planTime: it needs `timeSlicing: strict` or `fair`"),
        ("timeSlicing: fair, leaseTime: 1ms", "leaseTime: give from 20ms to 1m"),
        ("timeSlicing: fair, leaseTime: 3s", "planTime: give at least twice leaseTime"),
        ("timeSlicing: strict, swap: {}", "exclude each other"),
    ] {
        assert!(refusal(settings).contains(problem), "{}", refusal(settings));
    }

    cluster.submit("w --gpu-portion-request 0.5", "sleep 300");
    cluster.reach("Running", "w");
    cluster.apply(&pool("cooperativeLimits: true"));
    assert!(refusal("timeSlicing: fair").contains("only in an idle pool"));
}
