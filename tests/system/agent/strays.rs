//! Pods whose records are lost are stopped before their GPUs are given out again.

use nix::sys::signal::Signal;

use super::{
    containers::image,
    machine::{Machine, PODMAN, on_a_machine},
};
use crate::system::cluster::{is_alive, signal, wait_until};

const FLAGS: &str = "--simulate-gpus 1 --config identity.json";

/// Takes the GPU's lock, and says whether it was free. The first attempt sheds its environment and ignores SIGTERM.
const HOLD: &str = "exec 3>> out/gpu; flock -n 3 && echo alone >> out/starts || echo beside another >> out/starts
                    echo $$ $PPID >> out/pids; [ $ALLOT_ATTEMPT = 1 ] && trap '' TERM; exec env -i sleep 600";

fn with_identity_outside_its_folder(machine: &Machine, flags: &str) -> std::process::Command {
    machine.cluster.ask("node enroll n --config identity.json");
    machine.agent_command("n", &format!("{FLAGS} {flags}"))
}

/// Returns the process and the shim of the first attempt.
fn start_holder(machine: &Machine) -> (i32, i32) {
    machine.submit("w -g 1 --termination-grace-period 1s", HOLD);
    let line = machine.cluster.lines("out/pids", 1).remove(0);
    machine.cluster.reach("Running", "w");
    let (process, shim) = line.split_once(' ').unwrap();
    (process.parse().unwrap(), shim.parse().unwrap())
}

#[test]
fn an_agent_that_starts_without_its_folder_stops_what_still_runs() {
    for kills_shim in [false, true] {
        on_a_machine(&[], |machine| {
            let command = with_identity_outside_its_folder(
                machine,
                "--host-processes --container-engine none",
            );
            let mut agent = machine.start_agent("n", command);
            let (process, shim) = start_holder(machine);
            agent.kill();
            if kills_shim {
                signal(shim, Signal::SIGKILL);
            }
            machine.sh("rm -r n");
            agent.restart();
            assert_eq!(machine.cluster.lines("out/starts", 2), ["alone", "alone"]);
            assert!(!is_alive(process));
        });
    }
}

#[test]
fn a_pod_whose_folder_is_removed_under_the_agent_is_stopped_and_runs_again() {
    for is_adopted in [false, true] {
        on_a_machine(&[], |machine| {
            let command = with_identity_outside_its_folder(
                machine,
                "--host-processes --container-engine none",
            );
            let mut agent = machine.start_agent("n", command);
            let (process, _) = start_holder(machine);
            if is_adopted {
                agent.restart();
            }
            machine.sh("rm -r n/pods");
            assert_eq!(machine.cluster.lines("out/starts", 2), ["alone", "alone"]);
            assert!(!is_alive(process));
            machine.cluster.ask("workload delete w");
            wait_until("it to go", || !machine.cluster.run("workload describe w").status.success());
        });
    }
}

#[test]
fn a_stray_container_is_removed_and_another_agents_pods_are_left_alone() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _neighbour = machine.agent_named("other", "--exclude-gpus all --container-engine none");
        machine.submit("theirs", "echo $$ > out/theirs; exec sleep 600");
        let theirs = machine.cluster.pid_in("out/theirs");
        let mut agent = machine.start_agent(
            "n",
            with_identity_outside_its_folder(machine, "--container-network none"),
        );
        machine.submit(&image("w"), "echo up; exec sleep 600");
        machine.output("w", 1);
        machine.cluster.reach("Running", "w");
        let first = machine.sh("podman ps --quiet");

        agent.kill();
        signal(machine.sh("cat n/pods/*/lock").parse().unwrap(), Signal::SIGKILL);
        machine.sh("rm -r n");
        agent.restart();
        let output = machine.output("w --attempt 2", 2);
        assert!(output[0].ends_with("n no longer has them"), "{output:?}");
        assert!(!machine.sh("podman ps --all --quiet").contains(&first) && is_alive(theirs));
    });
}
