//! How the agent holds pods that share a GPU to their GPU memory limits.

use std::fs;

use super::machine::{GIB, Machine, on_a_machine};
use crate::system::cluster::wait_for;

/// Returns a shell command that uses this much of the first GPU's memory until it is killed.
fn use_gpu_memory(gibibytes: u64) -> String {
    let bytes = gibibytes * GIB;
    format!("sh -c 'echo {bytes} > driver/gpu0/processes/$$; echo holding; exec sleep 300'")
}

/// Waits until the workload runs. Returns how the node says that it enforces limits, and then how
/// the limit of the workload's pod is enforced.
fn node_and_pod_enforcement(machine: &Machine, workload: &str) -> [String; 2] {
    let pod = machine.cluster.wait_for_phase("Running", workload)["pods"][0].take();
    [machine.node(), pod].map(|view| view["gpuMemoryEnforcement"].as_str().unwrap().to_owned())
}

#[test]
fn with_an_older_driver_limits_are_only_watched_and_a_process_over_its_limit_is_killed() {
    on_a_machine(&["sed --version"], |machine| {
        machine.add_gpus(1);
        // Renaming the symbol gives a library that cannot set limits, like an older driver's.
        machine.sh("sed -i s/nvmlDeviceSetMemoryLimits_v1/nvmlDeviceNotInThisDriver_v1/g \
                    /run/library/libnvidia-ml.so.1");
        machine.set("gpu0/limits", "");
        let _agent = machine.agent("");

        let script = format!("exec {}", use_gpu_memory(20));
        machine.submit("modest --gpu-portion-request 0.25", &script);
        assert_eq!(node_and_pod_enforcement(machine, "modest"), ["watched", "watched"]);
        assert!(machine.cluster.print("workload describe modest").contains("only watched"));

        // The memory of a pod's processes is added up.
        let script = format!("{} & exec {}", use_gpu_memory(6), use_gpu_memory(6));
        let (code, message) = machine.fail("greedy --gpu-memory-request 10Gi", &script);
        assert_eq!(code, "gpu-memory-limit", "{message}");
        assert!(message.contains("used 12Gi of GPU memory, over its limit of 10Gi"), "{message}");

        // A pod survives when the process that is killed is not its main one.
        let script = format!("{}; exec sleep 300", use_gpu_memory(11));
        machine.submit("notebook --gpu-memory-request 10Gi", &script);
        let notebook = wait_for("its reason", || {
            let notebook = machine.describe("notebook");
            if notebook["reason"].is_null() { None } else { Some(notebook) }
        });
        assert_eq!(notebook["phase"], "Running");
        assert_eq!(notebook["reason"]["code"], "gpu-memory-limit");
        assert_eq!(machine.describe("modest")["pods"][0]["attempt"], 1);
    });
}

#[test]
fn borrowed_gpu_memory_is_reclaimed_from_the_pod_furthest_over_its_request() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("");

        // Both pods request 20Gi, and may use more while nobody else needs it.
        for (name, gibibytes) in [("slightly", 25), ("far", 45)] {
            machine.submit(
                &format!("{name} --gpu-portion-request 0.25 --gpu-portion-limit 1"),
                &format!("exec {}", use_gpu_memory(gibibytes)),
            );
            machine.output(name, 1);
        }
        agent.restart();
        assert_eq!(machine.describe("far")["phase"], "Running");

        machine.submit("owner --gpu-portion-request 0.5", &format!("exec {}", use_gpu_memory(40)));
        assert_eq!(machine.finish("far", "Failed")["reason"]["code"], "gpu-memory-reclaimed");
        machine.output("owner", 1);
        assert!(machine.cluster.wait_for_phase("Running", "slightly")["reason"].is_null());
    });
}

#[test]
fn a_driver_that_supports_limits_gets_them_for_the_pods_cgroup_before_the_pod_starts() {
    on_a_machine(&["grep -q cgroup2 /proc/mounts"], |machine| {
        machine.add_gpus(1);
        machine.set("gpu0/limits", "");
        let _agent = machine.agent("");

        let script =
            "tail -1 driver/gpu0/limits; sed -n 's/^0:://p' /proc/self/cgroup; exec sleep 300";
        machine.submit("w --gpu-portion-request 0.25 --gpu-portion-limit 0.5", script);
        assert_eq!(node_and_pod_enforcement(machine, "w"), ["hard", "hard"]);
        let output = machine.output("w", 2);
        let cgroup = &output[1];
        let expected_limits = format!("{cgroup} {} {}", 20 * GIB, 40 * GIB);
        assert!(output[0].ends_with(&expected_limits), "{output:?}");

        // Without this file the driver refuses limits, and the agent falls back to watching memory
        // use and killing a process that exceeds the limit.
        fs::remove_file(machine.path("driver/gpu0/limits")).unwrap();
        machine.submit("refused --gpu-portion-request 0.25", "exec sleep 300");
        assert_eq!(node_and_pod_enforcement(machine, "refused"), ["hard", "watched"]);
    });
}
