//! A workload's life, as real processes.

use std::{collections::BTreeSet, process::Stdio};

use nix::sys::signal::Signal;
use serde_json::json;

use super::cluster::{Background, Cluster, column, is_alive, signal, text, wait_until};

#[test]
fn a_job_gets_its_gpus_by_uuid_and_nothing_of_the_agents_environment() {
    let cluster = Cluster::start("--nodes 1 --gpus 4");
    let printed = cluster.print("training submit show -g 2 --wait -- env");
    let gpus = &cluster.reach("Completed", "show")["pods"][0]["gpus"];
    let offered = column(&cluster.ask("node describe node-1")["gpus"], "uuid");
    assert_eq!(*gpus, json!(offered[..2]));

    let mut variables: Vec<_> =
        printed.lines().filter(|line| !line.starts_with("ALLOT_RUN_TOKEN=")).collect();
    variables.sort_unstable();
    let devices = format!("CUDA_VISIBLE_DEVICES={}", offered[..2].join(","));
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let own = [
        "ALLOT_ATTEMPT=1",
        "ALLOT_NODE=node-1",
        "ALLOT_POD=show-0",
        "ALLOT_PROJECT=default",
        "ALLOT_RANK=0",
        "ALLOT_WORKLOAD=show",
    ];
    assert_eq!(variables, [&own[..], &[&devices, path]].concat());
    assert!(
        cluster
            .print("training submit none --wait -- env")
            .lines()
            .any(|line| line == "CUDA_VISIBLE_DEVICES=")
    );
}

#[test]
fn arguments_output_and_the_exit_status_pass_unchanged() {
    let cluster = Cluster::start("--nodes 1");
    let done = cluster.run(r#"training submit a --wait -- sh -c 'printf "%s|" "$@"; printf "\377"; echo oops >&2; exit 7' sh '$HOME' 'a  b' '' -o"#);
    assert_eq!(
        (done.status.code(), done.stdout.as_slice()),
        (Some(7), b"$HOME|a  b||-o|\xffoops\n".as_slice())
    );
    assert_eq!(cluster.run("workload logs a").stdout, done.stdout);

    let long = cluster.run("training submit long --wait -- head -c 3000000 /dev/zero");
    assert_eq!(long.stdout.len(), 3_000_000);
}

#[test]
fn a_program_that_cannot_start_or_is_killed_fails_with_the_cause() {
    let cluster = Cluster::start("--nodes 1");
    for (name, words, code, cause) in [
        ("missing", "-- no-such-program", 127, "cannot start \"no-such-program\""),
        (
            "homeless",
            "--working-dir /no/such/folder -- true",
            127,
            "cannot work in /no/such/folder",
        ),
        ("killed", "-- sh -c 'kill -KILL 0'", 137, "SIGKILL"),
        ("exotic", "-- sh -c 'sleep 600 & kill -40 $$'", 255, "real-time signal"),
    ] {
        assert_eq!(
            cluster.run(&format!("training submit {name} --wait {words}")).status.code(),
            Some(code),
            "{name}"
        );
        let reason = &cluster.reach("Failed", name)["reason"]["message"];
        assert!(reason.as_str().unwrap().contains(cause), "{reason}");
    }
}

#[test]
fn a_failure_is_retried_up_to_the_backoff_limit() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("hopeless --backoff-limit 2", "echo $ALLOT_ATTEMPT >> attempts; exit 3");
    cluster.submit("flaky --backoff-limit 2", "test $ALLOT_ATTEMPT = 2");
    let failed = cluster.reach("Failed", "hopeless");
    assert_eq!((&failed["exitCode"], &failed["retries"]), (&json!(3), &json!(2)));
    assert_eq!(cluster.lines("attempts", 3), ["1", "2", "3"]);
    assert_eq!(cluster.reach("Completed", "flaky")["retries"], 1);
}

#[test]
fn an_evicted_job_gets_its_grace_period_and_later_runs_again() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.ask("project create owner --gpu-quota 1");
    let saves_on_term =
        "trap 'until [ -e saved ]; do sleep 0.01; done; echo saved >> story; exit 0' TERM";
    cluster.submit(
        "loan -g 1",
        &format!(
            "{saves_on_term}; echo loan >> story; test $ALLOT_ATTEMPT = 2 || sleep 600 & wait"
        ),
    );
    cluster.lines("story", 1);

    let preview = cluster.ask("training submit urgent -p owner -g 1 --dry-run -- true");
    assert_eq!(
        (&preview["nodes"], &preview["evictions"][0]["victim"]),
        (&json!(["node-1"]), &json!("default/loan"))
    );
    assert_eq!(cluster.ask("workload describe loan")["preemptions"], 0);

    let waiting = cluster.submit("urgent -p owner -g 1", "echo urgent >> story");
    assert_eq!(waiting["reason"]["code"], "waiting-for-eviction");
    cluster.touch("saved");
    let loan = cluster.reach("Completed", "loan");
    assert_eq!(cluster.lines("story", 4), ["loan", "saved", "urgent", "loan"]);
    assert_eq!(
        (&loan["preemptions"], &loan["retries"], &loan["lastEviction"]["by"]),
        (&json!(1), &json!(0), &json!("owner/urgent"))
    );
}

#[test]
fn a_gpu_is_bound_again_only_when_every_process_that_ignored_sigterm_is_killed() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    let daemon = "setsid env -i sh -c 'trap \"\" TERM; echo $$ > daemon; while :; do sleep 1; done' & sleep 600";
    cluster.submit("stubborn -g 1 --termination-grace-period 1s", daemon);
    let daemon = cluster.pid_in("daemon");
    cluster.submit("next -g 1", &format!("test ! -e /proc/{daemon}"));
    cluster.ask("workload delete stubborn");
    cluster.reach("Completed", "next");
    assert_eq!(cluster.refusal("workload describe stubborn").0, "not-found");
}

#[test]
fn what_a_finished_job_leaves_behind_is_killed() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("untidy", "setsid sleep 600 & echo $! > stray");
    cluster.reach("Completed", "untidy");
    assert!(!is_alive(cluster.pid_in("stray")));
}

#[test]
fn suspending_frees_the_gpu_and_resuming_starts_a_new_attempt() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.submit("w -g 1", "echo $$ >> pids; echo attempt $ALLOT_ATTEMPT; exec sleep 600");
    let first = cluster.pid_in("pids");
    wait_until("output", || cluster.print("workload logs w") == "attempt 1\n");
    assert_eq!(cluster.ask("workload suspend w")["result"], "updated");
    assert_eq!(cluster.reach("Stopped", "w")["pods"], json!([]));
    assert!(!is_alive(first));
    assert_eq!(cluster.ask("node describe node-1")["gpus"][0]["allocated"], 0);
    assert_eq!(cluster.ask("workload suspend w")["result"], "unchanged");
    assert_eq!(cluster.print("workload logs w"), "attempt 1\n");

    cluster.ask("workload resume w");
    wait_until("the second attempt's output", || cluster.print("workload logs w") == "attempt 2\n");
}

#[test]
fn a_gangs_pods_run_on_distinct_gpus_and_one_failure_stops_them_all() {
    let cluster = Cluster::start("--nodes 2 --gpus 2");
    let script = "echo $ALLOT_RANK $CUDA_VISIBLE_DEVICES | tee -a pods; until [ -e fail-$ALLOT_RANK ]; do sleep 0.01; done; exit 9";
    let spec = json!({"numWorkers": 4, "command": ["sh", "-c", script], "workingDir": cluster.path(""), "compute": {"gpuDevicesRequest": 1}});
    cluster.apply(&json!({"kind": "Distributed", "name": "gang", "spec": spec}).to_string());
    let pods = cluster.lines("pods", 4);
    for field in 0..2 {
        assert_eq!(
            pods.iter()
                .map(|line| line.split(' ').nth(field).unwrap())
                .collect::<BTreeSet<_>>()
                .len(),
            4
        );
    }
    cluster.touch("fail-2");
    assert_eq!(cluster.reach("Failed", "gang")["exitCode"], 9);
    let phases = || column(&cluster.ask("workload describe gang")["pods"], "phase");
    wait_until("the other pods to stop", || {
        phases() == ["Stopped", "Stopped", "Failed", "Stopped"]
    });
    assert!(cluster.print("workload logs gang --pod gang-2").starts_with("2 GPU-"));
}

#[test]
fn a_finished_workload_leaves_the_live_state_and_stays_in_history() {
    let cluster = Cluster::start("--nodes 1");
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedAtMost: 1}}");
    for name in ["first", "second"] {
        cluster.print(&format!("training submit {name} --wait -- true"));
    }
    let listed = || column(&cluster.ask("workload list"), "name");
    wait_until("the older to retire", || listed() == ["second"]);
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedFor: 1s}}");
    wait_until("the newer to retire", || listed().is_empty());

    let story = [
        "workload-submitted",
        "workload-placed",
        "pod-started",
        "pod-ended",
        "workload-completed",
        "workload-retired",
    ];
    assert_eq!(column(&cluster.ask("history --entity-name first"), "type"), story);
    assert!(cluster.run("training submit first --wait -- true").status.success());
}

#[test]
fn retiring_keeps_up_with_the_commits() {
    let cluster = Cluster::start("--nodes 20 --hollow");
    let job = |number| {
        format!(
            "{{kind: Training, name: j{number}, spec: {{command: {}}}}}",
            allot_node_agent::HOLLOW_EXIT
        )
    };
    cluster.apply(&format!("[{}]", (0..2_001).map(job).collect::<Vec<_>>().join(",")));
    wait_until("all to finish", || {
        column(&cluster.ask("workload list"), "phase") == ["Completed"; 2_001]
    });
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedAtMost: 1}}");
    for name in ["one", "two"] {
        cluster.ask(&format!("project create {name}"));
    }
    assert_eq!(column(&cluster.ask("workload list"), "name").len(), 1);
}

#[test]
fn a_container_waits_for_a_node_that_can_run_one_and_says_so() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("node delete node-1");
    cluster.ask("node enroll bare --config bare.json");
    let mut agent = cluster
        .command("agent --config bare.json --dir bare --simulate-gpus 1 --container-engine none");
    let _agent = Background(agent.stderr(Stdio::null()).spawn().unwrap());
    cluster.pid_of("bare");
    let said = text(&cluster.run("training submit boxed -i trainer:1").stdout);
    assert!(said.contains("never-fits") && said.contains("containers"), "{said}");
}

#[test]
fn waiting_gives_all_the_output_of_every_attempt() {
    let cluster = Cluster::start("--nodes 1");
    let done = cluster
        .run("training submit w --backoff-limit 3 --wait -- sh -c 'seq 200000; echo trace $ALLOT_ATTEMPT; exit 1'");
    let printed = text(&done.stdout);
    assert_eq!(
        printed.lines().filter(|line| line.starts_with("trace")).collect::<Vec<_>>(),
        ["trace 1", "trace 2", "trace 3", "trace 4"]
    );
    assert_eq!((printed.lines().count(), done.status.code()), (4 * 200_001, Some(1)));
    assert!(cluster.print("workload logs w --attempt 2").ends_with("trace 2\n"));

    std::fs::remove_dir_all(cluster.layout.node("node-1").join("pods")).unwrap();
    assert!(cluster.refusal("workload logs w").1.contains("no longer keeps"));
}

#[test]
fn waiting_gives_the_status_of_its_own_workload_even_if_nobody_reads_the_output() {
    let cluster = Cluster::start("--nodes 1");
    let waiter = |line: &str| {
        Background(
            cluster.command(line).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(),
        )
    };
    let mut unread = waiter("training submit loud --wait -- sh -c 'seq 100000; exit 9'");
    drop(unread.0.stdout.take());
    assert_eq!(unread.0.wait().unwrap().code(), Some(9));

    let mut replaced = waiter("training submit w -g 64 --wait -- true");
    wait_until("the submission", || cluster.run("workload describe w").status.success());
    signal(replaced.0.id() as i32, Signal::SIGSTOP);
    cluster.ask("workload delete w");
    cluster.print("training submit w --wait -- true");
    signal(replaced.0.id() as i32, Signal::SIGCONT);
    assert_eq!(replaced.0.wait().unwrap().code(), Some(1));
}

#[test]
fn a_pod_that_is_interrupted_again_and_again_fails() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("w", "kill $PPID; exec sleep 600");
    let failed = cluster.reach("Failed", "w");
    assert!(failed["reason"]["message"].as_str().unwrap().contains("interruptions in a minute"));
    assert_eq!(failed["pods"][0]["attempt"], 11);
}
