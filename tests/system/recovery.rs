//! A cluster recovers when one of its processes, or all of them, are killed, frozen or restarted.
//! No command is lost and none is repeated.
//!
//! Many scripts here append their process id to the file `starts`, so the number of its lines is
//! the number of times that the workload has started.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::{Background, Cluster, column, is_alive, signal, text, wait_until};

#[test]
fn killing_every_service_loses_no_acknowledged_job_and_restarts_none() {
    let mut cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.submit("long -g 1", "echo $$ >> starts; until [ -e go ]; do sleep 0.01; done");
    let pid = cluster.wait_for_pid_file("starts");
    for number in 0..5 {
        cluster.submit(&format!("queued-{number} -g 1"), "echo $ALLOT_WORKLOAD >> ran");
    }

    cluster.crash();
    cluster.resume();
    assert!(is_alive(pid));
    cluster.wait_for_phase("Running", "long");

    cluster.touch("go");
    cluster.wait_for_phase("Completed", "queued-4");
    let ran = cluster.lines("ran", 5);
    assert_eq!(ran, ["queued-0", "queued-1", "queued-2", "queued-3", "queued-4"]);
    assert_eq!(cluster.lines("starts", 1).len(), 1);
}

#[test]
fn a_job_that_ends_while_no_agent_runs_keeps_its_exit_code_and_output() {
    let mut cluster = Cluster::start("--nodes 1");
    let script = "echo $$ >> starts; until [ -e go ]; do sleep 0.01; done; echo farewell; exit 3";
    cluster.submit("w", script);
    let pid = cluster.wait_for_pid_file("starts");

    cluster.crash();
    cluster.touch("go");
    wait_until("the job to end", || !is_alive(pid));

    cluster.resume();
    assert_eq!(cluster.wait_for_phase("Failed", "w")["exitCode"], 3);
    assert_eq!(cluster.print("workload logs w"), "farewell\n");
    assert_eq!(cluster.lines("starts", 1).len(), 1);
}

#[test]
fn each_killed_component_is_restarted_and_workloads_keep_running() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("steady", "echo $$ > steady; exec sleep 600");
    let steady_pid = cluster.wait_for_pid_file("steady");

    for component in ["bus-1", "control-1", "projections-1", "gateway-1", "node-1"] {
        let old_pid = cluster.pid_of(component);
        signal(old_pid, Signal::SIGKILL);
        let line = format!("training submit after-{component} --wait -- echo done");
        assert_eq!(cluster.print(&line), "done\n");
        assert_ne!(cluster.pid_of(component), old_pid);
    }
    assert!(is_alive(steady_pid));

    // The new agent has adopted the workload that the old one started, and can therefore stop that
    // workload.
    cluster.ask("workload delete steady");
    wait_until("the adopted job to be stopped", || !is_alive(steady_pid));
}

#[test]
fn a_clean_stop_ends_the_workloads_and_the_next_start_queues_them_again() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("w", "echo $$ >> starts; exec sleep 600");
    let pid = cluster.wait_for_pid_file("starts");
    let url = cluster.ask("status")["url"].clone();

    cluster.stop(Signal::SIGINT);
    assert!(!is_alive(pid));

    // The second attempt counts as neither a retry nor a preemption.
    cluster.resume();
    cluster.lines("starts", 2);
    let workload = cluster.wait_for_phase("Running", "w");
    assert_eq!(workload["pods"][0]["attempt"], 2);
    assert_eq!(workload["retries"], 0);
    assert_eq!(workload["preemptions"], 0);
    assert_eq!(cluster.ask("status")["url"], url);
}

#[test]
fn a_killed_shim_leaves_no_process_on_the_gpu() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    // The first attempt leaves two processes that are hard to trace to the pod: one in another
    // session, and one without its environment. The second attempt exits at once.
    cluster.submit(
        "w -g 1",
        "test $ALLOT_ATTEMPT = 2 && exit; (setsid sleep 600 & echo $! > daemon); \
         echo $$ > main; echo $PPID > shim; exec env -i sleep 600",
    );
    signal(cluster.wait_for_pid_file("shim"), Signal::SIGKILL);
    cluster.wait_for_phase("Completed", "w");
    assert!(!is_alive(cluster.wait_for_pid_file("daemon")));
    assert!(!is_alive(cluster.wait_for_pid_file("main")));
}

#[test]
fn shims_outlive_their_fork_helper_and_their_agent() {
    let cluster = Cluster::start("--nodes 1 --gpus 2");
    // A pod's parent is its shim, and the shim's parent is the helper that forked it.
    let start_pod_and_find_helper = |name: &str| {
        let script = format!(
            "ps -o ppid= -p $PPID | tr -d ' ' > {name}; until test -e go; do sleep 0.05; done"
        );
        cluster.submit(&format!("{name} -g 1"), &script);
        cluster.wait_for_pid_file(name)
    };
    let names = ["first", "second"];
    let first_helper = start_pod_and_find_helper(names[0]);
    assert_ne!(first_helper, cluster.pid_of("node-1"));
    signal(first_helper, Signal::SIGKILL);
    wait_until("the helper to end", || !is_alive(first_helper));

    let second_helper = start_pod_and_find_helper(names[1]);
    assert_ne!(second_helper, first_helper);
    signal(cluster.pid_of("node-1"), Signal::SIGKILL);
    wait_until("the helper to end with its agent", || !is_alive(second_helper));

    cluster.touch("go");
    for name in names {
        assert_eq!(cluster.wait_for_phase("Completed", name)["pods"][0]["attempt"], 1);
    }
}

#[test]
fn a_silent_nodes_work_runs_elsewhere_and_its_old_attempt_is_stopped_when_it_returns() {
    let cluster = Cluster::start("--nodes 2 --gpus 1");
    cluster.submit("w -g 1", "echo $$ >> starts; exec sleep 600");
    let first_attempt_pid = cluster.wait_for_pid_file("starts");
    let agent_pid = cluster.pid_of("node-1");
    cluster.apply(
        "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s, nodeLostAfter: 7s}}",
    );

    signal(agent_pid, Signal::SIGSTOP);
    cluster.lines("starts", 2);
    let workload = cluster.wait_for_phase("Running", "w");
    assert_eq!(workload["pods"][0]["node"], "node-2");
    assert_eq!(workload["lastEviction"]["rule"], "node-lost");
    assert_eq!(cluster.ask("node describe node-1")["ready"], false);

    signal(agent_pid, Signal::SIGCONT);
    wait_until("the node to be back without its old pod", || {
        !is_alive(first_attempt_pid) && cluster.ask("node describe node-1")["ready"] == true
    });
    assert_eq!(cluster.wait_for_phase("Running", "w")["pods"][0]["attempt"], 2);
}

#[test]
fn an_unanswered_command_exits_3_and_its_retry_applies_once() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let bus_pid = cluster.pid_of("bus-1");
    let control_pid = cluster.pid_of("control-1");

    signal(bus_pid, Signal::SIGSTOP);
    let unanswered = cluster.run("project create first");
    signal(bus_pid, Signal::SIGCONT);
    assert_eq!(unanswered.status.code(), Some(3), "{}", text(&unanswered.stderr));

    // The client sends this command several times, and each copy reaches the control service. That
    // service is frozen, so its answer comes too late.
    signal(control_pid, Signal::SIGSTOP);
    let unanswered = cluster.run("-o json project create second");
    signal(control_pid, Signal::SIGCONT);
    assert_eq!(unanswered.status.code(), Some(3));

    // The error gives the id with which to retry. That id is valid for no other command.
    let error: Value = serde_json::from_slice(&unanswered.stderr).unwrap();
    let after_flag = error["message"].as_str().unwrap().split("--command-id ").nth(1).unwrap();
    let id = after_flag.split('`').next().unwrap();
    let retry = cluster.ask(&format!("project create second --command-id {id}"));
    assert_eq!(retry["result"], "created");
    assert_eq!(column(&cluster.ask("history --entity-name second"), "type"), ["project-created"]);
    let (code, _) = cluster.refusal(&format!("project create third --command-id {id}"));
    assert_eq!(code, "conflict");
}

#[test]
fn a_standby_takes_over_from_a_frozen_writer_which_then_steps_down() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let mut standby = cluster.command("control --name control-2 --config");
    standby.arg(cluster.layout.config("control.json"));
    let _standby = Background(standby.spawn().unwrap());
    cluster.pid_of("control-2");

    let old_leader_pid = cluster.pid_of("control-1");
    signal(old_leader_pid, Signal::SIGSTOP);
    wait_until("the standby to lead", || {
        let status = cluster.ask("status");
        status["components"].as_array().unwrap().iter().any(|component| {
            component["kind"] == "control"
                && component["name"] == "control-2"
                && component["leader"] == true
        })
    });
    cluster.ask("project create meanwhile");

    signal(old_leader_pid, Signal::SIGCONT);
    cluster.ask("project create afterwards");
    wait_until("the old writer to stand by", || {
        fs::read_to_string(cluster.path("up.log")).unwrap().contains("standing by")
    });
    let projects = column(&cluster.ask("history --entity-type project"), "entityName");
    assert_eq!(projects, ["default", "meanwhile", "afterwards"]);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn a_restart_with_fewer_nodes_removes_the_others_and_moves_their_work() {
    let mut cluster = Cluster::start("--nodes 3 --gpus 1");
    // The cordon puts the workload on one of the nodes that will be removed.
    cluster.ask("node cordon node-1");
    cluster.submit("w -g 1", "echo $$ >> starts; exec sleep 600");
    let first_attempt_pid = cluster.wait_for_pid_file("starts");
    cluster.ask("node uncordon node-1");

    cluster.crash();
    cluster.flags = "--nodes 1 --gpus 1".into();
    cluster.resume();
    assert_eq!(column(&cluster.ask("node list"), "name"), ["node-1"]);
    assert_eq!(cluster.wait_for_phase("Running", "w")["pods"][0]["node"], "node-1");
    assert!(!is_alive(first_attempt_pid));
}

#[test]
fn a_second_allot_up_on_the_same_folder_is_refused_and_harms_nothing() {
    let cluster = Cluster::start("--nodes 1");
    let (_, message) = cluster.refusal("up --port 0 --nodes 1 --dir state");
    assert!(message.contains("another `allot up`"));
    assert!(cluster.run("training submit w --wait -- true").status.success());
}

#[test]
fn after_a_restore_a_new_workload_is_not_mistaken_for_the_lost_one_that_had_its_id() {
    let mut cluster = Cluster::start("--nodes 1");
    let bus_folder = cluster.layout.bus();
    let backup = cluster.path("backup");
    cluster.stop(Signal::SIGTERM);
    let copied = Command::new("cp").arg("-a").args([&bus_folder, &backup]).status().unwrap();
    assert!(copied.success());

    cluster.resume();
    assert_eq!(cluster.print("training submit lost --wait -- echo old"), "old\n");
    let lost_id = cluster.ask("workload describe lost")["id"].clone();

    // Only the log is restored. The agent and the projections service still have files about
    // `lost`.
    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(&bus_folder).unwrap();
    fs::rename(&backup, &bus_folder).unwrap();
    cluster.flags += " --accept-loss";
    cluster.resume();

    assert_eq!(cluster.print("training submit fresh --wait -- echo new"), "new\n");
    assert_eq!(column(&cluster.ask("workload list"), "id"), [lost_id.to_string()]);
    assert_eq!(cluster.ask("history --entity-name lost"), json!([]));
}

#[test]
fn a_restart_with_hollow_nodes_stops_the_processes_that_real_nodes_left() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("w", "echo $$ > pid; exec sleep 600");
    let pid = cluster.wait_for_pid_file("pid");

    cluster.crash();
    cluster.flags += " --hollow";
    cluster.resume();
    assert!(!is_alive(pid));
}

#[test]
fn a_node_can_be_enrolled_again_only_when_idle_and_is_then_not_ready() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    cluster.ask("training submit w -g 1 -- true");
    let (code, _) = cluster.refusal("node enroll node-1 --config new.json");
    assert_eq!(code, "conflict");

    // No agent has node-2's new login (its key on the bus), so the node's eight free GPUs cannot be
    // used.
    cluster.ask("node enroll node-2 --config new.json");
    assert_eq!(cluster.ask("training submit big -g 8 -- true")["reason"]["code"], "no-room");
}
