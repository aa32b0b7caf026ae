//! GPU sharing: cooperative memory limits, time slicing and swap.
//!
//! All three rely on the hook library, which the agent preloads into a pod to intercept its CUDA
//! calls. The pods here run `tests/programs/cuda.py` against a stand-in for the CUDA driver. That
//! program's opening comment lists its steps, such as `alloc=8`, and what each prints.

mod limits;
mod self_test;
mod slicing;
mod swap;

use std::{fs, path::Path};

use serde_json::Value;

use super::machine::{Machine, on_a_machine};
use crate::system::cluster::{Cluster, refusal_of, wait_until};

const PYTHON: &str = "/usr/bin/python3";

/// Returns a well-formed UUID for a GPU. CUDA reports a UUID as 16 bytes, so `GPU-0` will not do.
fn gpu_uuid(index: u32) -> String {
    format!("GPU-5eed0000-0000-4000-8000-00000000000{index}")
}

/// Runs `test` on a machine with this many GPUs, whose default pool has the YAML `pool_settings`.
///
/// Pods find the CUDA and NVML stand-ins through the loader's cache, as they would find a real
/// driver. `cuda.py` and `runtime.py` are in the test's folder.
fn with_cuda(
    gpu_count: u32,
    pool_settings: &str,
    needs: &[&str],
    test: impl FnOnce(&Machine) + Send,
) {
    let python_works = format!("{PYTHON} --version");
    on_a_machine(&[&[python_works.as_str()], needs].concat(), |machine| {
        machine.add_gpus(gpu_count);
        for index in 0..gpu_count {
            machine.set(&format!("gpu{index}/uuid"), gpu_uuid(index));
        }
        let library = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        fs::copy(library, "/run/library/libcuda.so.1").unwrap();
        let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs");
        machine.sh(&format!(
            "cp {programs}/cuda.py {programs}/runtime.py .; ln -s $T/driver {driver}; \
                 mkdir driver/states
             for gpu in driver/gpu*; do mkdir $gpu/swapped; touch $gpu/kernels $gpu/busy-until; \
                 done; chmod -R a+rwX driver
             ldconfig -X -C ld.so.cache /run/library; mount --bind ld.so.cache /etc/ld.so.cache",
            programs = programs.display(),
            driver = cuda_stand_in::FOLDER
        ));
        machine.cluster.apply(&format!("kind: NodePool\nname: default\n{pool_settings}"));
        test(machine);
    });
}

/// Returns the shell command that runs these steps of `cuda.py`. The program looks up the driver's
/// functions in the same way as NVIDIA's CUDA runtime.
fn cuda(steps: &str) -> String {
    format!("{PYTHON} cuda.py runtime {steps}")
}

/// Waits until the first row of `allot top SUBJECT` has a value for `measure` that `is_wanted`
/// accepts.
#[track_caller]
fn wait_for_measure(
    machine: &Machine,
    subject: &str,
    measure: &str,
    is_wanted: impl Fn(f64) -> bool,
) {
    wait_until(&format!("{measure} of {subject}"), || {
        let rows = machine.cluster.ask(&format!("top {subject}"));
        rows[0]["values"][measure].as_f64().is_some_and(&is_wanted)
    });
}

/// Waits until the workload is running, and returns its first pod.
fn running_pod(machine: &Machine, workload: &str) -> Value {
    machine.cluster.wait_for_phase("Running", workload)["pods"][0].take()
}

#[test]
fn a_node_that_does_not_support_its_pools_sharing_says_so_and_takes_no_fractions() {
    with_cuda(1, "", &[], |machine| {
        // CUDA 12.4 is too old for swap, which does not matter until the pool asks for swap.
        machine.set("cuda", 12_040);
        let _agent = machine.agent("");
        assert_eq!(machine.complete("plain --gpu-portion-request 0.5", &cuda("info")), "80/80");
        assert!(!machine.node()["findings"].to_string().contains("swap"));

        machine.cluster.apply("kind: NodePool\nname: default\nswap: {cpuMemory: 1Gi}");
        let node = machine.node();
        let findings = node["findings"].as_array().unwrap();
        let no_swap = findings.iter().find(|finding| finding["code"] == "no-swap").unwrap();
        assert_eq!(no_swap["remedy"], "install the driver 570 or a later one");

        machine.submit("fraction --gpu-portion-request 0.5", "true");
        machine.complete("whole -g 1", "true");
        let fraction = machine.describe("fraction");
        assert_eq!(fraction["phase"], "Pending", "{fraction}");
        assert!(fraction["reason"].to_string().contains("swap"), "{fraction}");
    });
}

#[test]
fn a_pool_refuses_invalid_sharing_settings_and_changes_its_sharing_mode_only_while_idle() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let pool = |settings: &str| format!("{{kind: NodePool, name: default, {settings}}}");
    let refusal_message = |settings| {
        let (_, message) = refusal_of(&cluster.try_apply(&pool(settings)));
        message
    };
    for (settings, problem) in [
        ("planTime: 1s", "planTime: it needs `timeSlicing: strict` or `fair`"),
        ("timeSlicing: fair, leaseTime: 1ms", "leaseTime: give from 20ms to 1m"),
        ("timeSlicing: fair, leaseTime: 3s", "planTime: give at least twice leaseTime"),
        ("timeSlicing: strict, swap: {}", "exclude each other"),
    ] {
        let message = refusal_message(settings);
        assert!(message.contains(problem), "{message}");
    }

    // While a fraction runs, cooperative limits can be turned on, but time slicing cannot.
    cluster.submit("w --gpu-portion-request 0.5", "sleep 300");
    cluster.wait_for_phase("Running", "w");
    cluster.apply(&pool("cooperativeLimits: true"));
    assert!(refusal_message("timeSlicing: fair").contains("only in an idle pool"));
}
