//! Keeping fractions to their GPU memory.

use std::fs;

use super::machine::{GIB, Machine, on_a_machine};
use crate::system::cluster::wait_for;

/// A command that holds this many GiB of the first GPU until it is killed.
fn hold(gibibytes: u64) -> String {
    format!(
        "sh -c 'echo {} > driver/gpu0/processes/$$; echo holding; exec sleep 300'",
        gibibytes * GIB
    )
}

fn enforcement(machine: &Machine, workload: &str) -> [String; 2] {
    let pod = machine.cluster.reach("Running", workload)["pods"][0].take();
    [machine.node(), pod].map(|own| own["gpuMemoryEnforcement"].as_str().unwrap().to_owned())
}

#[test]
fn with_an_older_driver_a_limit_is_watched_and_says_so() {
    on_a_machine(&["sed --version"], |machine| {
        machine.add_gpus(1);
        machine
            .sh("sed -i s/nvmlDeviceSetMemoryLimits_v1/nvmlDeviceNotInThisDriver_v1/g /run/library/libnvidia-ml.so.1");
        machine.set("gpu0/limits", "");
        let _agent = machine.agent("");
        machine.submit("modest --gpu-portion-request 0.25", &format!("exec {}", hold(20)));
        assert_eq!(enforcement(machine, "modest"), ["watched", "watched"]);
        assert!(machine.cluster.print("workload describe modest").contains("only watched"));

        // Its two processes count together.
        let (code, message) = machine
            .fail("greedy --gpu-memory-request 10Gi", &format!("{} & exec {}", hold(6), hold(6)));
        assert!(
            code == "gpu-memory-limit"
                && message.contains("used 12Gi of GPU memory, over its limit of 10Gi"),
            "{message}"
        );

        machine
            .submit("notebook --gpu-memory-request 10Gi", &format!("{}; exec sleep 300", hold(11)));
        let survivor = wait_for("its reason", || {
            Some(machine.cluster.ask("workload describe notebook"))
                .filter(|seen| !seen["reason"].is_null())
        });
        assert_eq!(
            [&survivor["phase"], &survivor["reason"]["code"]],
            ["Running", "gpu-memory-limit"]
        );
        assert_eq!(machine.cluster.ask("workload describe modest")["pods"][0]["attempt"], 1);
    });
}

#[test]
fn a_burst_lasts_until_the_owner_comes_and_costs_the_one_furthest_over() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("");
        for (name, used) in [("slightly", 25), ("far", 45)] {
            machine.submit(
                &format!("{name} --gpu-portion-request 0.25 --gpu-portion-limit 1"),
                &format!("exec {}", hold(used)),
            );
            machine.output(name, 1);
        }
        agent.restart();
        assert_eq!(machine.cluster.ask("workload describe far")["phase"], "Running");

        machine.submit("owner --gpu-portion-request 0.5", &format!("exec {}", hold(40)));
        assert_eq!(machine.finish("far", "Failed")["reason"]["code"], "gpu-memory-reclaimed");
        machine.output("owner", 1);
        assert!(machine.cluster.reach("Running", "slightly")["reason"].is_null());
    });
}

#[test]
fn a_driver_that_takes_limits_gets_them_for_the_pods_cgroup_before_it_starts() {
    on_a_machine(&["grep -q cgroup2 /proc/mounts"], |machine| {
        machine.add_gpus(1);
        machine.set("gpu0/limits", "");
        let _agent = machine.agent("");
        let script =
            "tail -1 driver/gpu0/limits; sed -n 's/^0:://p' /proc/self/cgroup; exec sleep 300";
        machine.submit("w --gpu-portion-request 0.25 --gpu-portion-limit 0.5", script);
        assert_eq!(enforcement(machine, "w"), ["hard", "hard"]);
        let output = machine.output("w", 2);
        assert!(
            output[0].ends_with(&format!("{} {} {}", output[1], 20 * GIB, 40 * GIB)),
            "{output:?}"
        );

        fs::remove_file(machine.path("driver/gpu0/limits")).unwrap();
        machine.submit("refused --gpu-portion-request 0.25", "exec sleep 300");
        assert_eq!(enforcement(machine, "refused"), ["hard", "watched"]);
    });
}
