//! GPUs that break.

use serde_json::json;

use super::machine::on_a_machine;
use crate::system::cluster::{column, wait_for, wait_until};

#[test]
fn each_kind_of_fault_takes_its_gpu_out_of_service_and_moves_its_work() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(6);
        let mut agent = machine.agent("--fatal-xids 43 --ignore-xids 109");
        machine.submit("w -g 1 --preemptibility preemptible", "exec sleep 300");
        let run = |attempt: usize| {
            wait_for("the next attempt", || {
                let seen = machine.cluster.ask("workload describe w");
                (seen["phase"] == "Running" && seen["pods"][0]["attempt"] == attempt).then_some(seen)
            })
        };
        run(1);
        for harmless in [13, 31, 109] {
            machine.set("gpu0/xid", harmless);
            wait_until("the XID to be read", || !machine.path("driver/gpu0/xid").exists());
        }
        for (index, (file, value)) in
            [("xid", 79), ("xid", 43), ("ecc", 1), ("recovery", 1), ("lost", 1)].into_iter().enumerate()
        {
            machine.set(&format!("gpu{index}/{file}"), value);
            let moved = run(index + 2);
            assert_eq!(moved["pods"][0]["gpus"], json!([format!("GPU-{}", index + 1)]));
            assert_eq!((&moved["lastEviction"]["rule"], &moved["retries"]), (&json!("gpu-fault"), &json!(0)));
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
