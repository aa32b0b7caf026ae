//! The life cycle of a workload, from its start through failures and evictions to its retirement,
//! when a finished workload is dropped from the live state and remains only in the history.

use std::{collections::BTreeSet, fs, process::Stdio};

use allot_node_agent::HOLLOW_EXIT;
use nix::sys::signal::Signal;
use serde_json::json;

use super::cluster::{Background, Cluster, column, is_alive, signal, text, wait_until};

#[test]
fn a_job_gets_its_gpus_by_uuid_and_nothing_of_the_agents_environment() {
    let cluster = Cluster::start("--nodes 1 --gpus 4");
    let environment = cluster.print("training submit show -g 2 --wait -- env");
    let workload = cluster.wait_for_phase("Completed", "show");
    let node_gpus = column(&cluster.ask("node describe node-1")["gpus"], "uuid");
    assert_eq!(workload["pods"][0]["gpus"], json!(node_gpus[..2]));

    // `ALLOT_RUN_TOKEN` is left out of the comparison, because it differs each time.
    let mut variables: Vec<_> =
        environment.lines().filter(|line| !line.starts_with("ALLOT_RUN_TOKEN=")).collect();
    variables.sort_unstable();
    let visible_devices = format!("CUDA_VISIBLE_DEVICES={}", node_gpus[..2].join(","));
    let expected = [
        "ALLOT_ATTEMPT=1",
        "ALLOT_NODE=node-1",
        "ALLOT_POD=show-0",
        "ALLOT_PROJECT=default",
        "ALLOT_RANK=0",
        "ALLOT_WORKLOAD=show",
        &visible_devices,
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    ];
    assert_eq!(variables, expected);

    // A job without GPUs needs an empty list, because CUDA shows every GPU if the list is unset.
    let environment = cluster.print("training submit none --wait -- env");
    assert!(environment.lines().any(|line| line == "CUDA_VISIBLE_DEVICES="));
}

#[test]
fn arguments_output_and_the_exit_status_pass_unchanged() {
    let cluster = Cluster::start("--nodes 1");
    // The script prints its arguments, a byte that is not UTF-8, and a line on standard error.
    let script = r#"printf "%s|" "$@"; printf "\377"; echo oops >&2; exit 7"#;
    let arguments = "'$HOME' 'a  b' '' -o";
    let output =
        cluster.run(&format!("training submit a --wait -- sh -c '{script}' sh {arguments}"));
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(output.stdout, b"$HOME|a  b||-o|\xffoops\n");
    assert_eq!(cluster.run("workload logs a").stdout, output.stdout);

    let output = cluster.run("training submit long --wait -- head -c 3000000 /dev/zero");
    assert_eq!(output.stdout.len(), 3_000_000);
}

#[test]
fn a_program_that_cannot_start_or_is_killed_fails_with_the_cause() {
    let cluster = Cluster::start("--nodes 1");
    for (name, arguments, exit_code, cause) in [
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
        let output = cluster.run(&format!("training submit {name} --wait {arguments}"));
        assert_eq!(output.status.code(), Some(exit_code), "{name}");
        let reason = &cluster.wait_for_phase("Failed", name)["reason"]["message"];
        assert!(reason.as_str().unwrap().contains(cause), "{reason}");
    }
}

#[test]
fn a_failure_is_retried_up_to_the_backoff_limit() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("hopeless --backoff-limit 2", "echo $ALLOT_ATTEMPT >> attempts; exit 3");
    cluster.submit("flaky --backoff-limit 2", "test $ALLOT_ATTEMPT = 2");

    let failed = cluster.wait_for_phase("Failed", "hopeless");
    assert_eq!(failed["exitCode"], 3);
    assert_eq!(failed["retries"], 2);
    assert_eq!(cluster.lines("attempts", 3), ["1", "2", "3"]);
    assert_eq!(cluster.wait_for_phase("Completed", "flaky")["retries"], 1);
}

#[test]
fn an_evicted_job_gets_its_grace_period_and_later_runs_again() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.ask("project create owner --gpu-quota 1");
    // `loan` borrows the owner's GPU. On SIGTERM it pretends to save a checkpoint, which takes
    // until the test creates the file `saved`. Its second attempt ends at once.
    let script = "trap 'until [ -e saved ]; do sleep 0.01; done; echo saved >> story; exit 0' \
                  TERM; echo loan >> story; test $ALLOT_ATTEMPT = 2 || sleep 600 & wait";
    cluster.submit("loan -g 1", script);
    cluster.lines("story", 1);

    // A dry run predicts the eviction without causing it.
    let preview = cluster.ask("training submit urgent -p owner -g 1 --dry-run -- true");
    assert_eq!(preview["nodes"], json!(["node-1"]));
    assert_eq!(preview["evictions"][0]["victim"], "default/loan");
    assert_eq!(cluster.ask("workload describe loan")["preemptions"], 0);

    let urgent = cluster.submit("urgent -p owner -g 1", "echo urgent >> story");
    assert_eq!(urgent["reason"]["code"], "waiting-for-eviction");
    cluster.touch("saved");
    let loan = cluster.wait_for_phase("Completed", "loan");
    assert_eq!(cluster.lines("story", 4), ["loan", "saved", "urgent", "loan"]);
    assert_eq!(loan["preemptions"], 1);
    assert_eq!(loan["retries"], 0);
    assert_eq!(loan["lastEviction"]["by"], "owner/urgent");
}

#[test]
fn a_gpu_is_reused_only_after_every_process_that_ignored_sigterm_is_killed() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    // The daemon leaves the pod's session, drops its environment and ignores SIGTERM.
    let script = "setsid env -i sh -c \
                  'trap \"\" TERM; echo $$ > daemon; while :; do sleep 1; done' & sleep 600";
    cluster.submit("stubborn -g 1 --termination-grace-period 1s", script);
    let daemon_pid = cluster.wait_for_pid_file("daemon");

    // The next job fails if the daemon still exists when the job starts.
    cluster.submit("next -g 1", &format!("test ! -e /proc/{daemon_pid}"));
    cluster.ask("workload delete stubborn");
    cluster.wait_for_phase("Completed", "next");
    let (code, _) = cluster.refusal("workload describe stubborn");
    assert_eq!(code, "not-found");
}

#[test]
fn processes_that_a_finished_job_leaves_behind_are_killed() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("untidy", "setsid sleep 600 & echo $! > stray");
    cluster.wait_for_phase("Completed", "untidy");
    assert!(!is_alive(cluster.wait_for_pid_file("stray")));
}

#[test]
fn suspending_frees_the_gpu_and_resuming_starts_a_new_attempt() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.submit("w -g 1", "echo $$ >> pids; echo attempt $ALLOT_ATTEMPT; exec sleep 600");
    let first_attempt_pid = cluster.wait_for_pid_file("pids");
    wait_until("output", || cluster.print("workload logs w") == "attempt 1\n");

    assert_eq!(cluster.ask("workload suspend w")["result"], "updated");
    assert_eq!(cluster.wait_for_phase("Stopped", "w")["pods"], json!([]));
    assert!(!is_alive(first_attempt_pid));
    assert_eq!(cluster.ask("node describe node-1")["gpus"][0]["allocated"], 0);
    assert_eq!(cluster.ask("workload suspend w")["result"], "unchanged");
    assert_eq!(cluster.print("workload logs w"), "attempt 1\n");

    cluster.ask("workload resume w");
    wait_until("the second attempt's output", || cluster.print("workload logs w") == "attempt 2\n");
}

#[test]
fn a_gangs_pods_run_on_distinct_gpus_and_one_failure_stops_them_all() {
    let cluster = Cluster::start("--nodes 2 --gpus 2");
    // Each pod records its rank and its GPU, and fails when the test creates `fail-RANK`.
    let script = "echo $ALLOT_RANK $CUDA_VISIBLE_DEVICES | tee -a pods; \
                  until [ -e fail-$ALLOT_RANK ]; do sleep 0.01; done; exit 9";
    let spec = json!({
        "numWorkers": 4,
        "command": ["sh", "-c", script],
        "workingDir": cluster.path(""),
        "compute": {"gpuDevicesRequest": 1},
    });
    cluster.apply(&json!({"kind": "Distributed", "name": "gang", "spec": spec}).to_string());

    let mut ranks = BTreeSet::new();
    let mut gpus = BTreeSet::new();
    for line in cluster.lines("pods", 4) {
        let words: Vec<_> = line.split(' ').collect();
        ranks.insert(words[0].to_owned());
        gpus.insert(words[1].to_owned());
    }
    assert_eq!(ranks.len(), 4);
    assert_eq!(gpus.len(), 4);

    cluster.touch("fail-2");
    assert_eq!(cluster.wait_for_phase("Failed", "gang")["exitCode"], 9);
    wait_until("the other pods to stop", || {
        let phases = column(&cluster.ask("workload describe gang")["pods"], "phase");
        phases == ["Stopped", "Stopped", "Failed", "Stopped"]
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

    // The first workload is retired because of the count, and the second because of its age.
    let listed = || column(&cluster.ask("workload list"), "name");
    wait_until("the older to retire", || listed() == ["second"]);
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedFor: 1s}}");
    wait_until("the newer to retire", || listed().is_empty());

    let expected_events = [
        "workload-submitted",
        "workload-placed",
        "pod-started",
        "pod-ended",
        "workload-completed",
        "workload-retired",
    ];
    assert_eq!(column(&cluster.ask("history --entity-name first"), "type"), expected_events);
    // A retired workload's name can be used again.
    assert!(cluster.run("training submit first --wait -- true").status.success());
}

#[test]
fn a_backlog_of_finished_workloads_is_retired_within_a_few_commands() {
    let cluster = Cluster::start("--nodes 20 --hollow");
    let job =
        |number| format!("{{kind: Training, name: j{number}, spec: {{command: {HOLLOW_EXIT}}}}}");
    let jobs: Vec<_> = (0..2_001).map(job).collect();
    cluster.apply(&format!("[{}]", jobs.join(",")));
    wait_until("all to finish", || {
        column(&cluster.ask("workload list"), "phase") == ["Completed"; 2_001]
    });

    // At most 1,000 workloads are retired at a time, so this backlog needs further commands.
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

    let stdout = text(&cluster.run("training submit boxed -i trainer:1").stdout);
    assert!(stdout.contains("never-fits") && stdout.contains("containers"), "{stdout}");
}

#[test]
fn submitting_with_wait_prints_all_the_output_of_every_attempt() {
    let cluster = Cluster::start("--nodes 1");
    let output = cluster.run(
        "training submit w --backoff-limit 3 --wait -- \
         sh -c 'seq 200000; echo trace $ALLOT_ATTEMPT; exit 1'",
    );
    let stdout = text(&output.stdout);
    let last_lines: Vec<_> = stdout.lines().filter(|line| line.starts_with("trace")).collect();
    assert_eq!(last_lines, ["trace 1", "trace 2", "trace 3", "trace 4"]);
    assert_eq!(stdout.lines().count(), 4 * 200_001);
    assert_eq!(output.status.code(), Some(1));
    assert!(cluster.print("workload logs w --attempt 2").ends_with("trace 2\n"));

    // Output is stored only on the node.
    fs::remove_dir_all(cluster.layout.node("node-1").join("pods")).unwrap();
    let (_, message) = cluster.refusal("workload logs w");
    assert!(message.contains("no longer keeps"));
}

#[test]
fn submitting_with_wait_exits_with_its_own_workloads_status_even_if_nobody_reads_the_output() {
    let cluster = Cluster::start("--nodes 1");
    let start_in_background = |line: &str| {
        let mut command = cluster.command(line);
        Background(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap())
    };

    // The test closes its end of the pipe, so that the command's writes fail.
    let mut waiter =
        start_in_background("training submit loud --wait -- sh -c 'seq 100000; exit 9'");
    waiter.0.stdout = None;
    assert_eq!(waiter.0.wait().unwrap().code(), Some(9));

    // While this waiter is frozen, its workload is deleted and another of the same name succeeds.
    // The waiter must not report that success as its own.
    let mut waiter = start_in_background("training submit w -g 64 --wait -- true");
    let waiter_pid = waiter.0.id() as i32;
    wait_until("the submission", || cluster.run("workload describe w").status.success());
    signal(waiter_pid, Signal::SIGSTOP);
    cluster.ask("workload delete w");
    cluster.print("training submit w --wait -- true");
    signal(waiter_pid, Signal::SIGCONT);
    assert_eq!(waiter.0.wait().unwrap().code(), Some(1));
}

#[test]
fn a_pod_that_is_interrupted_again_and_again_fails() {
    let cluster = Cluster::start("--nodes 1");
    // The script sends SIGTERM to its shim (the process that supervises the pod), which counts as
    // an interruption. Ten interruptions are tolerated.
    cluster.submit("w", "kill $PPID; exec sleep 600");
    let failed = cluster.wait_for_phase("Failed", "w");
    assert!(failed["reason"]["message"].as_str().unwrap().contains("interruptions in a minute"));
    assert_eq!(failed["pods"][0]["attempt"], 11);
}
