//! Killing each part, and all of them, loses nothing and repeats nothing.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::{Background, Cluster, column, is_alive, signal, text, wait_until};

#[test]
fn killing_everything_loses_no_acknowledged_job_and_restarts_none() {
    let mut cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.submit("long -g 1", "echo $$ >> starts; until [ -e go ]; do sleep 0.01; done");
    let pid = cluster.pid_in("starts");
    for number in 0..5 {
        cluster.submit(&format!("queued-{number} -g 1"), "echo $ALLOT_WORKLOAD >> ran");
    }
    cluster.crash();
    cluster.resume();
    assert!(is_alive(pid));
    cluster.reach("Running", "long");
    cluster.touch("go");
    cluster.reach("Completed", "queued-4");
    assert_eq!(
        cluster.lines("ran", 5),
        ["queued-0", "queued-1", "queued-2", "queued-3", "queued-4"]
    );
    assert_eq!(cluster.lines("starts", 1).len(), 1);
}

#[test]
fn an_exit_and_its_output_while_no_agent_runs_are_kept() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "w",
        "echo $$ >> starts; until [ -e go ]; do sleep 0.01; done; echo farewell; exit 3",
    );
    let pid = cluster.pid_in("starts");
    cluster.crash();
    cluster.touch("go");
    wait_until("the job to end", || !is_alive(pid));
    cluster.resume();
    assert_eq!(cluster.reach("Failed", "w")["exitCode"], 3);
    assert_eq!(
        (cluster.print("workload logs w").as_str(), cluster.lines("starts", 1).len()),
        ("farewell\n", 1)
    );
}

#[test]
fn each_part_is_restarted_and_work_goes_on() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("steady", "echo $$ > steady; exec sleep 600");
    let steady = cluster.pid_in("steady");
    for part in ["bus-1", "control-1", "projections-1", "gateway-1", "node-1"] {
        let pid = cluster.pid_of(part);
        signal(pid, Signal::SIGKILL);
        assert_eq!(
            cluster.print(&format!("training submit after-{part} --wait -- echo done")),
            "done\n"
        );
        assert_ne!(cluster.pid_of(part), pid);
    }
    assert!(is_alive(steady));
    cluster.ask("workload delete steady");
    wait_until("the adopted job to be stopped", || !is_alive(steady));
}

#[test]
fn a_clean_stop_ends_the_workloads_and_the_next_start_queues_them_again() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("w", "echo $$ >> starts; exec sleep 600");
    let pid = cluster.pid_in("starts");
    let url = cluster.ask("status")["url"].clone();
    cluster.stop(Signal::SIGINT);
    assert!(!is_alive(pid));
    cluster.resume();
    cluster.lines("starts", 2);
    let again = cluster.reach("Running", "w");
    assert_eq!(
        (&again["pods"][0]["attempt"], &again["retries"], &again["preemptions"]),
        (&json!(2), &json!(0), &json!(0))
    );
    assert_eq!(cluster.ask("status")["url"], url);
}

#[test]
fn a_killed_shim_leaves_no_process_on_the_gpu() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.submit(
        "w -g 1",
        "test $ALLOT_ATTEMPT = 2 && exit; (setsid sleep 600 & echo $! > daemon); echo $$ > main; echo $PPID > shim; exec env -i sleep 600",
    );
    signal(cluster.pid_in("shim"), Signal::SIGKILL);
    cluster.reach("Completed", "w");
    assert!(!is_alive(cluster.pid_in("daemon")) && !is_alive(cluster.pid_in("main")));
}

#[test]
fn each_shim_names_its_pods_folder_and_outlives_the_agent() {
    let cluster = Cluster::start("--nodes 1 --gpus 2");
    let names = ["first", "second"];
    let shims = names.map(|name| {
        let script = format!("echo $PPID > {name}; until test -e go; do sleep 0.05; done");
        cluster.submit(&format!("{name} -g 1"), &script);
        cluster.pid_in(name)
    });
    for shim in shims {
        let command_line = std::fs::read_to_string(format!("/proc/{shim}/cmdline")).unwrap();
        let folder = command_line.strip_prefix("allot\0shim\0").unwrap().trim_end_matches('\0');
        let recorded_pid = std::fs::read_to_string(format!("{folder}/lock")).unwrap();
        assert_eq!(recorded_pid.trim(), shim.to_string());
    }

    let agent = cluster.pid_of("node-1");
    signal(agent, Signal::SIGKILL);
    wait_until("the agent to end", || !is_alive(agent));
    assert!(shims.into_iter().all(is_alive));
    cluster.touch("go");
    for name in names {
        assert_eq!(cluster.reach("Completed", name)["pods"][0]["attempt"], 1);
    }
}

#[test]
fn a_silent_nodes_work_runs_elsewhere_and_its_old_attempt_is_stopped_when_it_returns() {
    let cluster = Cluster::start("--nodes 2 --gpus 1");
    cluster.submit("w -g 1", "echo $$ >> starts; exec sleep 600");
    let (old, agent) = (cluster.pid_in("starts"), cluster.pid_of("node-1"));
    cluster.apply(
        "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s, nodeLostAfter: 7s}}",
    );
    signal(agent, Signal::SIGSTOP);
    cluster.lines("starts", 2);
    let moved = cluster.reach("Running", "w");
    assert_eq!(
        (&moved["pods"][0]["node"], &moved["lastEviction"]["rule"]),
        (&json!("node-2"), &json!("node-lost"))
    );
    assert_eq!(cluster.ask("node describe node-1")["ready"], false);

    signal(agent, Signal::SIGCONT);
    wait_until("the node to be back without its old pod", || {
        !is_alive(old) && cluster.ask("node describe node-1")["ready"] == true
    });
    assert_eq!(cluster.reach("Running", "w")["pods"][0]["attempt"], 2);
}

#[test]
fn with_the_bus_down_a_command_exits_3_and_its_retry_applies_once() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (bus, control) = (cluster.pid_of("bus-1"), cluster.pid_of("control-1"));
    signal(bus, Signal::SIGSTOP);
    let unanswered = cluster.run("project create first");
    signal(bus, Signal::SIGCONT);
    assert_eq!(unanswered.status.code(), Some(3), "{}", text(&unanswered.stderr));

    // This one does reach the writer, several times over, but its answer comes too late.
    signal(control, Signal::SIGSTOP);
    let unanswered = cluster.run("-o json project create second");
    signal(control, Signal::SIGCONT);
    assert_eq!(unanswered.status.code(), Some(3));
    let error: Value = serde_json::from_slice(&unanswered.stderr).unwrap();
    let id = error["message"]
        .as_str()
        .unwrap()
        .split("--command-id ")
        .nth(1)
        .unwrap()
        .split('`')
        .next()
        .unwrap();
    assert_eq!(
        cluster.ask(&format!("project create second --command-id {id}"))["result"],
        "created"
    );
    assert_eq!(column(&cluster.ask("history --entity-name second"), "type"), ["project-created"]);
    assert_eq!(cluster.refusal(&format!("project create third --command-id {id}")).0, "conflict");
}

#[test]
fn a_standby_takes_over_from_a_frozen_writer_which_then_steps_down() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let mut standby = cluster.command("control --name control-2 --config");
    let _standby = Background(standby.arg(cluster.layout.config("control.json")).spawn().unwrap());
    cluster.pid_of("control-2");
    let leaders = || {
        let components = cluster.ask("status")["components"].as_array().unwrap().clone();
        column(
            &components
                .into_iter()
                .filter(|part| part["kind"] == "control" && part["leader"] == true)
                .collect(),
            "name",
        )
    };
    let first = cluster.pid_of("control-1");
    signal(first, Signal::SIGSTOP);
    wait_until("the standby to lead", || leaders().contains(&"control-2".to_owned()));
    cluster.ask("project create meanwhile");
    signal(first, Signal::SIGCONT);
    cluster.ask("project create afterwards");

    wait_until("the old writer to stand by", || {
        fs::read_to_string(cluster.path("up.log")).unwrap().contains("standing by")
    });
    assert_eq!(
        column(&cluster.ask("history --entity-type project"), "entityName"),
        ["default", "meanwhile", "afterwards"]
    );
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn a_start_with_fewer_nodes_removes_the_others_and_moves_their_work() {
    let mut cluster = Cluster::start("--nodes 3 --gpus 1");
    cluster.ask("node cordon node-1");
    cluster.submit("w -g 1", "echo $$ >> starts; exec sleep 600");
    let old = cluster.pid_in("starts");
    cluster.ask("node uncordon node-1");
    cluster.crash();
    cluster.flags = "--nodes 1 --gpus 1".into();
    cluster.resume();
    assert_eq!(column(&cluster.ask("node list"), "name"), ["node-1"]);
    assert_eq!(cluster.reach("Running", "w")["pods"][0]["node"], "node-1");
    assert!(!is_alive(old));
}

#[test]
fn a_second_up_on_the_same_folder_is_refused_and_harms_nothing() {
    let cluster = Cluster::start("--nodes 1");
    assert!(cluster.refusal("up --port 0 --nodes 1 --dir state").1.contains("another `allot up`"));
    assert!(cluster.run("training submit w --wait -- true").status.success());
}

#[test]
fn after_a_backup_is_restored_new_work_is_not_mistaken_for_the_work_that_had_its_ids() {
    let mut cluster = Cluster::start("--nodes 1");
    let (bus, backup) = (cluster.layout.bus(), cluster.path("backup"));
    cluster.stop(Signal::SIGTERM);
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([&bus, &backup])
            .status()
            .unwrap()
            .success()
    );
    cluster.resume();
    assert_eq!(cluster.print("training submit lost --wait -- echo old"), "old\n");
    let id = cluster.ask("workload describe lost")["id"].clone();

    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(&bus).and_then(|()| fs::rename(&backup, &bus)).unwrap();
    cluster.flags += " --accept-loss";
    cluster.resume();
    assert_eq!(cluster.print("training submit fresh --wait -- echo new"), "new\n");
    assert_eq!(column(&cluster.ask("workload list"), "id"), [id.to_string()]);
    assert_eq!(cluster.ask("history --entity-name lost"), json!([]));
}

#[test]
fn a_hollow_start_stops_the_processes_of_a_real_one() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("w", "echo $$ > pid; exec sleep 600");
    let pid = cluster.pid_in("pid");
    cluster.crash();
    cluster.flags += " --hollow";
    cluster.resume();
    assert!(!is_alive(pid));
}

#[test]
fn a_node_gets_a_new_login_only_when_idle_and_is_then_not_ready() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    cluster.ask("training submit w -g 1 -- true");
    assert_eq!(cluster.refusal("node enroll node-1 --config new.json").0, "conflict");
    cluster.ask("node enroll node-2 --config new.json");
    assert_eq!(cluster.ask("training submit big -g 8 -- true")["reason"]["code"], "no-room");
}
