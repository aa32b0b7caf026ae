//! GPUs and nodes that break.

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{codes, on_a_machine};
use crate::system::cluster::{column, signal, wait_for, wait_until};

#[test]
fn each_kind_of_fault_takes_its_gpu_out_of_service_and_moves_its_work() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(6);
        let mut agent = machine.agent("--fatal-xids 43 --ignore-xids 109");
        machine.submit("w -g 1 --preemptibility preemptible", "exec sleep 300");
        let run = |attempt: usize| {
            wait_for("the next attempt", || {
                let seen = machine.cluster.ask("workload describe w");
                (seen["phase"] == "Running" && seen["pods"][0]["attempt"] == attempt)
                    .then_some(seen)
            })
        };
        run(1);
        for harmless in [13, 31, 109] {
            machine.set("gpu0/xid", harmless);
            wait_until("the XID to be read", || !machine.path("driver/gpu0/xid").exists());
        }
        for (index, (file, value)) in
            [("xid", 79), ("xid", 43), ("ecc", 1), ("recovery", 1), ("lost", 1)]
                .into_iter()
                .enumerate()
        {
            machine.set(&format!("gpu{index}/{file}"), value);
            let moved = run(index + 2);
            assert_eq!(moved["pods"][0]["gpus"], json!([format!("GPU-{}", index + 1)]));
            assert_eq!(
                (&moved["lastEviction"]["rule"], &moved["retries"]),
                (&json!("gpu-fault"), &json!(0))
            );
        }
        let history = machine.cluster.ask("history --entity-name n");
        let messages: Vec<_> = column(&history, "message")
            .into_iter()
            .filter_map(|own| Some(own.split_once("(faulty): ")?.1.to_owned()))
            .collect();
        assert_eq!(
            messages,
            [
                "it had XID 79",
                "it had XID 43",
                "it had an uncorrectable ECC error",
                "the driver asks for the recovery action 1",
                "the driver has lost it"
            ]
        );

        machine.unset("gpu4/lost");
        agent.restart();
        machine.wait_for_conditions(&["faulty", "faulty", "faulty", "faulty", "faulty", "-"]);
        assert!(machine.agent_command("n", "clear-faults").output().unwrap().status.success());
        machine.wait_for_conditions(&["-", "-", "faulty", "faulty", "-", "-"]);
    });
}

#[test]
fn a_program_that_dies_of_its_gpus_fault_has_not_failed() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        machine.sh("chmod 777 driver/gpu0");
        let _agent = machine.agent("");
        let script = "[ $CUDA_VISIBLE_DEVICES = GPU-1 ] || { echo 48 > driver/gpu0/xid; exit 1; }; echo $ALLOT_ATTEMPT";
        assert_eq!(machine.complete("w -g 1", script), "2");
        assert_eq!(machine.fail("own-fault -g 1", "exit 1").0, "failed");
    });
}

#[test]
fn a_gpu_that_cannot_be_read_is_withheld_only_for_now_and_a_pod_placed_on_it_queues_again() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("");
        agent.kill();
        machine.submit("w -g 1", "echo $ALLOT_ATTEMPT");
        machine.set("crash", "");
        agent.restart();
        machine.cluster.reach("Pending", "w");
        machine.unset("crash");
        agent.restart();
        machine.finish("w", "Completed");
        assert_eq!(machine.output("w", 1), ["2"]);

        machine.unset("gpu0/minor");
        machine.sh(&format!("pkill -KILL -P {} -f watch-gpus", agent.process.id()));
        wait_until("the survey", || {
            codes(&machine.node()["findings"]).contains(&"gpu-unusable".to_owned())
        });
        machine.wait_for_conditions(&["driver-silent"]);
        machine.set("gpu0/minor", 7);
        machine.sh(&format!("pkill -KILL -P {} -f watch-gpus", agent.process.id()));
        machine.wait_for_conditions(&["-"]);
    });
}

#[test]
fn a_node_takes_no_work_while_its_disk_is_full_or_a_pod_is_stuck() {
    on_a_machine(&[], |machine| {
        machine.sh("mkdir n; mount -t tmpfs -o size=20m none n");
        let _agent = machine.agent("--exclude-gpus all --container-engine none");
        let is_unfit_for = |code: &str| {
            machine.node()["takesNoWork"] == true && codes(&machine.node()["findings"]) == [code]
        };
        machine.cluster.print("training submit hog --wait -- sh -c 'head -c 19m /dev/zero > big'");
        machine.complete("after-hog", "true");
        assert_eq!(machine.sh("find n -name big"), "");

        machine.sh("head -c 19m /dev/zero > n/other");
        machine.submit("waits", "true");
        wait_until("the disk to be reported", || is_unfit_for("disk-full"));
        machine.cluster.reach("Pending", "waits");
        machine.sh("rm n/other");
        machine.finish("waits", "Completed");

        machine.submit("stuck --termination-grace-period 0", "echo $PPID; exec sleep 300");
        let shim = machine.output("stuck", 1)[0].parse().unwrap();
        signal(shim, Signal::SIGSTOP);
        machine.cluster.ask("workload delete stuck");
        wait_until("the pod to be reported", || is_unfit_for("pod-stuck"));
        signal(shim, Signal::SIGCONT);
        machine.complete("at-last", "true");
    });
}

#[test]
fn a_workload_whose_gpu_stays_idle_is_stopped_and_one_at_work_is_not() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let _agent = machine.agent("");
        machine.sh("mkdir -m 777 driver/gpu0/busy driver/gpu1/busy");
        machine.cluster.apply(
            "{kind: Project, name: default, schedulingRules: {training: {idleGpuLimit: 3s}}}",
        );
        let working = "for file in processes busy; do echo 40 > driver/gpu${CUDA_VISIBLE_DEVICES#GPU-}/$file/$$; done; echo up; exec sleep 300";
        machine.submit("busy -g 1", working);
        machine.submit("without", "exec sleep 300");
        machine.output("busy", 1);
        machine.submit("idle -g 1", "exec sleep 300");
        assert_eq!(machine.cluster.reach("Stopped", "idle")["reason"]["code"], "idle-gpu-limit");
        for name in ["busy", "without"] {
            assert_eq!(
                machine.cluster.ask(&format!("workload describe {name}"))["phase"],
                "Running"
            );
        }
    });
}
