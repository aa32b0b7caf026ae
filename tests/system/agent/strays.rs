//! A stray is a running pod whose records the agent has lost. The agent must stop it before it
//! gives the pod's GPUs to another pod.

use std::process::Command;

use nix::sys::signal::Signal;

use super::{
    containers::image,
    machine::{Machine, NO_GPUS_OR_CONTAINERS, PODMAN, on_a_machine},
};
use crate::system::cluster::{is_alive, signal, wait_until};

const AGENT_FLAGS: &str = "--simulate-gpus 1 --config identity.json";

const HOST_PROCESSES_ONLY: &str = "--host-processes --container-engine none";

/// Locks a file that stands for the GPU, and records in `out/starts` whether it was free. The
/// process then clears its environment, so that no variable identifies it as a pod's. The first
/// attempt also ignores SIGTERM.
const HOLD_GPU: &str = "exec 3>> out/gpu; \
                        flock -n 3 && echo alone >> out/starts || echo beside another >> out/starts
                    echo $$ $PPID >> out/pids; [ $ALLOT_ATTEMPT = 1 ] && trap '' TERM; \
                        exec env -i sleep 600";

/// Enrolls the node `n`, and returns its agent's command. The identity is kept outside the agent's
/// folder, so that the agent can still connect after the test has deleted that folder.
fn agent_with_separate_identity(machine: &Machine, flags: &str) -> Command {
    machine.cluster.ask("node enroll n --config identity.json");
    machine.agent_command("n", &format!("{AGENT_FLAGS} {flags}"))
}

/// The pids of a pod's program, and of the shim that supervises the program.
struct Pids {
    process: i32,
    shim: i32,
}

/// Starts the workload `w` with [`HOLD_GPU`], and returns the pids of its first attempt.
fn start_gpu_holder(machine: &Machine) -> Pids {
    machine.submit("w -g 1 --termination-grace-period 1s", HOLD_GPU);
    let line = machine.cluster.lines("out/pids", 1).remove(0);
    machine.cluster.wait_for_phase("Running", "w");
    let (process, shim) = line.split_once(' ').unwrap();
    Pids { process: process.parse().unwrap(), shim: shim.parse().unwrap() }
}

#[test]
fn an_agent_that_starts_without_its_folder_stops_what_still_runs() {
    for kills_shim in [false, true] {
        on_a_machine(&[], |machine| {
            let command = agent_with_separate_identity(machine, HOST_PROCESSES_ONLY);
            let mut agent = machine.start_agent("n", command);
            let first_attempt = start_gpu_holder(machine);

            agent.kill();
            if kills_shim {
                signal(first_attempt.shim, Signal::SIGKILL);
            }
            machine.sh("rm -r n");
            agent.restart();

            assert_eq!(machine.cluster.lines("out/starts", 2), ["alone", "alone"]);
            assert!(!is_alive(first_attempt.process));
        });
    }
}

#[test]
fn a_pod_whose_folder_is_removed_while_the_agent_runs_is_stopped_and_runs_again() {
    // After a restart the pod is one that the agent has adopted, rather than started.
    for restarts_agent in [false, true] {
        on_a_machine(&[], |machine| {
            let command = agent_with_separate_identity(machine, HOST_PROCESSES_ONLY);
            let mut agent = machine.start_agent("n", command);
            let first_attempt = start_gpu_holder(machine);
            if restarts_agent {
                agent.restart();
            }

            machine.sh("rm -r n/pods");
            assert_eq!(machine.cluster.lines("out/starts", 2), ["alone", "alone"]);
            assert!(!is_alive(first_attempt.process));

            machine.cluster.ask("workload delete w");
            wait_until("it to go", || !machine.cluster.run("workload describe w").status.success());
        });
    }
}

#[test]
fn a_stray_container_is_removed_and_another_agents_pods_are_left_alone() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _neighbour = machine.agent_named("other", NO_GPUS_OR_CONTAINERS);
        machine.submit("theirs", "echo $$ > out/theirs; exec sleep 600");
        let neighbours_pid = machine.cluster.wait_for_pid_file("out/theirs");

        let command = agent_with_separate_identity(machine, "--container-network none");
        let mut agent = machine.start_agent("n", command);
        machine.submit(&image("w"), "echo up; exec sleep 600");
        machine.output("w", 1);
        machine.cluster.wait_for_phase("Running", "w");
        let first_container = machine.sh("podman ps --quiet");

        // The container is left without its agent, its shim and its records.
        agent.kill();
        let shim = machine.sh("cat n/pods/*/lock").parse().unwrap();
        signal(shim, Signal::SIGKILL);
        machine.sh("rm -r n");
        agent.restart();

        // The second attempt's output begins with a notice that the first one's files are lost.
        let output = machine.output("w --attempt 2", 2);
        assert!(output[0].ends_with("n no longer has them"), "{output:?}");
        assert!(!machine.sh("podman ps --all --quiet").contains(&first_container));
        assert!(is_alive(neighbours_pid));
    });
}
