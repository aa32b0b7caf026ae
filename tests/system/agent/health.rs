//! What happens when a GPU or a node breaks, and when a workload leaves its GPU idle.
//!
//! An XID is the number by which NVIDIA's driver reports an error of a GPU.

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{NO_GPUS_OR_CONTAINERS, codes, on_a_machine};
use crate::system::cluster::{column, signal, wait_for, wait_until};

#[test]
fn each_kind_of_fault_takes_its_gpu_out_of_service_and_moves_its_work() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(6);
        let mut agent = machine.agent("--fatal-xids 43 --ignore-xids 109");
        machine.submit("w -g 1 --preemptibility preemptible", "exec sleep 300");
        let wait_for_attempt = |attempt: usize| {
            wait_for("the next attempt", || {
                let workload = machine.describe("w");
                let is_running =
                    workload["phase"] == "Running" && workload["pods"][0]["attempt"] == attempt;
                if is_running { Some(workload) } else { None }
            })
        };
        wait_for_attempt(1);

        // XIDs 13 and 31 are harmless by default, and 109 because of `--ignore-xids`.
        for harmless_xid in [13, 31, 109] {
            machine.set("gpu0/xid", harmless_xid);
            wait_until("the XID to be read", || !machine.path("driver/gpu0/xid").exists());
        }

        // Each fault hits the GPU that the workload is on, and moves it to the next GPU without
        // using up a retry.
        let faults = [("xid", 79), ("xid", 43), ("ecc", 1), ("recovery", 1), ("lost", 1)];
        for (index, (file, value)) in faults.into_iter().enumerate() {
            machine.set(&format!("gpu{index}/{file}"), value);
            let moved = wait_for_attempt(index + 2);
            assert_eq!(moved["pods"][0]["gpus"], json!([format!("GPU-{}", index + 1)]));
            assert_eq!(moved["lastEviction"]["rule"], "gpu-fault");
            assert_eq!(moved["retries"], json!(0));
        }
        let messages = column(&machine.cluster.ask("history --entity-name n"), "message");
        let causes: Vec<_> = messages
            .iter()
            .filter_map(|message| message.split_once("(faulty): "))
            .map(|(_, cause)| cause)
            .collect();
        assert_eq!(
            causes,
            [
                "it had XID 79",
                "it had XID 43",
                "it had an uncorrectable ECC error",
                "the driver asks for the recovery action 1",
                "the driver has lost it"
            ]
        );

        // Faults survive a restart of the agent, even one that the driver no longer reports.
        machine.unset("gpu4/lost");
        agent.restart();
        machine.wait_for_conditions(&["faulty", "faulty", "faulty", "faulty", "faulty", "-"]);

        // After `clear-faults`, only the faults that the driver still reports remain.
        assert!(machine.agent_command("n", "clear-faults").output().unwrap().status.success());
        machine.wait_for_conditions(&["-", "-", "faulty", "faulty", "-", "-"]);
    });
}

#[test]
fn a_program_that_exits_because_of_a_gpu_fault_is_run_again_instead_of_failing() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        machine.sh("chmod 777 driver/gpu0");
        let _agent = machine.agent("");

        // On the first GPU the script raises a fatal XID, and exits at once.
        let script = "[ $CUDA_VISIBLE_DEVICES = GPU-1 ] || { echo 48 > driver/gpu0/xid; exit 1; }; \
                      echo $ALLOT_ATTEMPT";
        assert_eq!(machine.complete("w -g 1", script), "2");

        let (code, _) = machine.fail("own-fault -g 1", "exit 1");
        assert_eq!(code, "failed");
    });
}

#[test]
fn an_unreadable_gpu_is_withheld_until_it_can_be_read_and_a_pod_placed_on_it_is_requeued() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("");

        // The pod is placed while the agent is down, and the driver is broken when it comes back.
        agent.kill();
        machine.submit("w -g 1", "echo $ALLOT_ATTEMPT");
        machine.set("crash", "");
        agent.restart();
        machine.cluster.wait_for_phase("Pending", "w");

        machine.unset("crash");
        agent.restart();
        machine.finish("w", "Completed");
        assert_eq!(machine.output("w", 1), ["2"]);

        // The agent restarts its GPU watcher when that dies, and the watcher reads the GPUs anew.
        let kill_gpu_watcher = format!("pkill -KILL -P {} -f watch-gpus", agent.process.id());
        machine.unset("gpu0/minor");
        machine.sh(&kill_gpu_watcher);
        wait_until("the survey", || {
            codes(&machine.node()["findings"]).contains(&"gpu-unusable".to_owned())
        });
        machine.wait_for_conditions(&["driver-silent"]);

        machine.set("gpu0/minor", 7);
        machine.sh(&kill_gpu_watcher);
        machine.wait_for_conditions(&["-"]);
    });
}

#[test]
fn a_node_takes_no_work_while_its_disk_is_full_or_a_pod_is_stuck() {
    on_a_machine(&[], |machine| {
        machine.sh("mkdir n; mount -t tmpfs -o size=20m none n");
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let takes_no_work_because = |code: &str| {
            machine.node()["takesNoWork"] == true && codes(&machine.node()["findings"]) == [code]
        };

        // When a finished pod's files fill the disk, the agent deletes them and carries on.
        machine.cluster.print("training submit hog --wait -- sh -c 'head -c 19m /dev/zero > big'");
        machine.complete("after-hog", "true");
        assert_eq!(machine.sh("find n -name big"), "");

        // The agent does not delete a file that belongs to no pod, so work has to wait.
        machine.sh("head -c 19m /dev/zero > n/other");
        machine.submit("waits", "true");
        wait_until("the disk to be reported", || takes_no_work_because("disk-full"));
        machine.cluster.wait_for_phase("Pending", "waits");
        machine.sh("rm n/other");
        machine.finish("waits", "Completed");

        // A pod cannot end while its shim, the process that supervises it, is frozen.
        machine.submit("stuck --termination-grace-period 0", "echo $PPID; exec sleep 300");
        let shim = machine.output("stuck", 1)[0].parse().unwrap();
        signal(shim, Signal::SIGSTOP);
        machine.cluster.ask("workload delete stuck");
        wait_until("the pod to be reported", || takes_no_work_because("pod-stuck"));
        signal(shim, Signal::SIGCONT);
        machine.complete("at-last", "true");
    });
}

#[test]
fn a_workload_whose_gpu_stays_idle_is_stopped_and_a_busy_one_is_not() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let _agent = machine.agent("");
        machine.sh("mkdir -m 777 driver/gpu0/busy driver/gpu1/busy");
        machine.cluster.apply(
            "{kind: Project, name: default, schedulingRules: {training: {idleGpuLimit: 3s}}}",
        );

        let keep_gpu_busy = "for file in processes busy; \
                             do echo 40 > driver/gpu${CUDA_VISIBLE_DEVICES#GPU-}/$file/$$; done; \
                             echo up; exec sleep 300";
        machine.submit("busy -g 1", keep_gpu_busy);
        machine.submit("without", "exec sleep 300");
        machine.output("busy", 1);

        // The other two workloads started earlier, so the limit has passed for them too.
        machine.submit("idle -g 1", "exec sleep 300");
        assert_eq!(
            machine.cluster.wait_for_phase("Stopped", "idle")["reason"]["code"],
            "idle-gpu-limit"
        );
        for name in ["busy", "without"] {
            assert_eq!(machine.describe(name)["phase"], "Running");
        }
    });
}
