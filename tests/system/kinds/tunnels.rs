//! The commands that reach into a running pod through a tunnel: `exec`, `bash`, `attach` and
//! `port-forward`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::Stdio,
    thread,
    time::Duration,
};

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Purpose};
use nix::sys::signal::Signal;

use super::{binary, cluster_with_running_pod, python, terminal::Terminal, web};
use crate::system::cluster::{
    Background, Cluster, column, is_alive, run_with_input, signal, text, wait_for, wait_until,
};

const CTRL_C: &str = "\x03";

/// Ctrl-P and then Ctrl-Q leave an attached program running.
const DETACH_KEYS: &str = "\x10\x11";

#[test]
fn exec_preserves_bytes_arguments_streams_and_exit_status() {
    let cluster = cluster_with_running_pod();
    let echo = cluster.command("workload exec w -i -- sh -c 'cat; echo oh >&2; exit 5'");
    let output = run_with_input(echo, &binary());
    // `assert_eq!` would print megabytes on a failure.
    assert!(output.stdout == binary());
    assert_eq!(output.status.code(), Some(5));
    assert_eq!(text(&output.stderr), "oh\n");

    // Neither a shell nor Allot's own parser touches the arguments.
    let arguments = ["", "a b", "'\"", "$HOME", "--pod", "-o", "é\n"];
    let output =
        cluster.command("training exec w -- printf '[%s]'").args(arguments).output().unwrap();
    assert_eq!(text(&output.stdout), arguments.map(|argument| format!("[{argument}]")).concat());

    // The program has the pod's variables and working directory. Without `-i`, its input is empty.
    let printed = cluster.print(
        "workload exec w \
         -- sh -c 'echo $GREETING ${CUDA_VISIBLE_DEVICES%%-*} $ALLOT_POD $PWD; cat'",
    );
    let expected = format!("hello GPU w-0 {}", cluster.path("").display());
    assert_eq!(printed.trim_end(), expected.trim_end_matches('/'));

    // The session ends with its program, even if input is unread or a child process remains.
    let ignores_input = cluster.command("workload exec w -i -- sh -c 'exit 3'");
    assert_eq!(run_with_input(ignores_input, &binary()).status.code(), Some(3));
    assert_eq!(cluster.run("workload exec w -- absent").status.code(), Some(127));
    assert_eq!(cluster.print("workload exec w -- sh -c 'sleep 600 & echo left'"), "left\n");

    assert_eq!(cluster.refusal("workload exec w --pod 1 -- true").0, "conflict");
}

#[test]
fn a_shell_follows_resizes_takes_ctrl_c_and_restores_the_terminal_when_it_exits() {
    let cluster = cluster_with_running_pod();
    let mut terminal = Terminal::run(cluster.command("workload bash w"));
    terminal.press("echo $TERM $(stty size)\r");
    terminal.expect("vt100 30 100");
    terminal.resize(50, 132);

    // The program computes 42, so that the echo of the typed line cannot pass for its output.
    terminal.press("sh -c 'echo $((6*7)); exec sleep 600'\r");
    terminal.expect("42");
    terminal.press(CTRL_C);
    terminal.expect("^C");

    terminal.press("exit 9\r");
    assert_eq!(terminal.status(), Some(9));
    assert!(!terminal.is_raw());
}

#[test]
fn attach_sends_input_to_the_pods_program_and_detaching_does_not_end_it() {
    let cluster = Cluster::start("--nodes 1");
    let mut first = Terminal::run(
        cluster.command("workspace submit w --preemptible --stdin -t --attach -- sh"),
    );
    first.press("kept=$((6*7)); echo set$kept\r");
    first.expect("set42");
    first.press(DETACH_KEYS);
    assert_eq!(first.status(), Some(0));

    // A second session reaches the same shell, which still has the variable.
    let mut second = Terminal::run(cluster.command("workspace attach w"));
    second.resize(40, 90);
    second.press("exit $kept\r");
    assert_eq!(second.status(), Some(42));
    assert!(cluster.print("workspace logs w").contains("set42"));

    // Without a terminal, no output of a brief program is lost, and the end of input is passed on.
    let printed = cluster.print("training submit quick --stdin --attach -- echo at once");
    assert_eq!(printed, "at once\n");
    let count_bytes = cluster.command("training submit count --stdin --attach -- wc -c");
    assert_eq!(text(&run_with_input(count_bytes, b"abc").stdout), "3\n");
}

#[test]
fn an_exec_program_ends_with_its_session_or_with_the_pod() {
    let cluster = cluster_with_running_pod();
    let start_session = |pid_file: &str| {
        let line = format!("workload exec w -- sh -c 'echo $$ > {pid_file}; exec sleep 600'");
        Background(cluster.command(&line).spawn().unwrap())
    };
    let first_session = start_session("first");
    let first_program = cluster.wait_for_pid_file("first");
    let mut second_session = start_session("second");
    let second_program = cluster.wait_for_pid_file("second");

    signal(first_session.0.id() as i32, Signal::SIGINT);
    wait_until("the first program to end", || !is_alive(first_program));
    assert!(is_alive(second_program));

    cluster.ask("workload suspend w");
    cluster.wait_for_phase("Stopped", "w");
    assert!(!is_alive(second_program));
    // 143 is the status of a program that SIGTERM ended.
    assert_eq!(second_session.0.wait().unwrap().code(), Some(143));
}

#[test]
fn an_exec_session_survives_a_restart_of_the_bus_and_loses_nothing() {
    let cluster = cluster_with_running_pod();
    let mut command = cluster.command("workload exec w -i -- cat");
    let mut session =
        Background(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut input = session.0.stdin.take().unwrap();
    let mut output = BufReader::new(session.0.stdout.take().unwrap()).lines();
    writeln!(input, "before").unwrap();
    assert_eq!(output.next().unwrap().unwrap(), "before");

    // The frozen server never delivers "during". `allot up` restarts the server once it is killed.
    let bus_pid = cluster.pid_of("bus-1");
    signal(bus_pid, Signal::SIGSTOP);
    writeln!(input, "during").unwrap();
    signal(bus_pid, Signal::SIGKILL);
    writeln!(input, "after").unwrap();

    // Closing the input ends `cat`.
    drop(input);
    assert_eq!(output.map(Result::unwrap).collect::<Vec<_>>(), ["during", "after"]);
    assert!(session.0.wait().unwrap().success());
}

#[test]
fn a_client_that_does_not_read_blocks_the_program_that_writes() {
    let cluster = cluster_with_running_pod();
    let mut command =
        cluster.command("workload exec w -- sh -c 'echo $$ > pid; exec cat /dev/zero'");
    let _session = Background(command.stdout(Stdio::piped()).spawn().unwrap());
    let pid = cluster.wait_for_pid_file("pid");
    let bytes_written = || {
        let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok()).unwrap()
    };

    // The writer counts as blocked once it is under way and writes nothing between two samples.
    let mut previous_bytes = 0;
    let buffered_bytes = wait_for("the writer to block", || {
        thread::sleep(Duration::from_millis(500));
        let bytes = bytes_written();
        if bytes > 100_000 {
            if bytes == previous_bytes {
                return Some(bytes);
            }
            previous_bytes = bytes;
        }
        None
    });
    assert!(buffered_bytes < 32 << 20, "{buffered_bytes}");
}

#[test]
fn port_forward_reaches_the_port_that_the_spec_names() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask(&format!(
        "training submit w --external-url 8000 --readiness-probe 8000 -- {}",
        python("server.py")
    ));
    cluster.wait_for_phase("Running", "w");

    // With local port 0, the command picks a port. Its first message has the address.
    let mut command = cluster.command("workload port-forward w --port 0:8000");
    command.stderr(File::create(cluster.path("said")).unwrap());
    let mut forward = Background(command.spawn().unwrap());
    let first_message = cluster.lines("said", 1).remove(0);
    let address = first_message.split(' ').nth(1).unwrap();
    let url = format!("http://{address}/");

    // The server replies with the length of each request's body.
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let reply = web::json(web::send("POST", &url, &[], &binary()));
                assert_eq!(reply["body"], binary().len());
            });
        }
    });

    signal(forward.0.id() as i32, Signal::SIGINT);
    assert!(forward.0.wait().unwrap().success());
}

#[test]
fn exec_needs_permission_is_recorded_in_the_history_and_ends_when_access_is_revoked() {
    let cluster = cluster_with_running_pod();
    let viewer = cluster.service_account("viewer", "viewer", "project/default");
    // Ann's role is granted separately, because the test needs the rule's id.
    let ann = cluster.service_account("ann", "", "");
    let rule_id =
        cluster.grant("--service-account ann", "project-administrator", "project/default");

    let (code, message) = viewer.refusal("workload exec w -- true");
    assert_eq!(code, "forbidden", "{message}");
    assert!(message.contains("workloads:exec"), "{message}");

    // Deleting Ann's rule ends both her session and its program.
    let mut session = ann.start(
        "workload exec w -i -- sh -c 'echo $$ > pid; exec sleep 600' a-secret-argument",
        "out",
        "errors",
    );
    let pid = cluster.wait_for_pid_file("pid");
    cluster.ask(&format!("access-rule delete {rule_id}"));
    assert_eq!(session.0.wait().unwrap().code(), Some(1));
    assert!(cluster.lines("errors", 1)[0].contains("your access has ended"));
    wait_until("the session's program to end", || !is_alive(pid));

    // The history has both attempts. It names the program, but not its arguments.
    let history = cluster.ask("history --action connect");
    assert_eq!(column(&history, "subject"), ["viewer", "ann"]);
    assert_eq!(column(&history, "result"), ["failed", "succeeded"]);
    assert_eq!(history[1]["entityName"], "w");
    assert_eq!(history[1]["message"], "pod 0 entered by exec sh");
}

#[test]
fn an_exec_that_no_agent_answers_is_not_recorded_as_an_entry() {
    let cluster = cluster_with_running_pod();
    let entries = || cluster.print("history --entity-name w").matches("entered by exec").count();
    let agent = cluster.pid_of("node-1");
    signal(agent, Signal::SIGSTOP);
    let unanswered = cluster.run("workload exec w -- true");
    signal(agent, Signal::SIGCONT);
    assert!(!unanswered.status.success());
    assert_eq!(entries(), 0);

    cluster.print("workload exec w -- true");
    assert_eq!(entries(), 1);
}

#[test]
fn only_its_creator_can_exec_in_a_workload_that_has_a_personal_credential() {
    let cluster = Cluster::start("--nodes 1");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    ann.ask("credential create my/key --from-literal key=hers");
    ann.ask("training submit w --env-secret KEY=my/key,key=key -- sleep 600");
    cluster.wait_for_phase("Running", "w");

    let (_, message) = cluster.refusal("workload exec w -- printenv KEY");
    assert!(message.contains("personal credential"), "{message}");
    assert_eq!(text(&ann.run("workload exec w -- printenv KEY").stdout), "hers\n");
}

#[tokio::test]
async fn a_tunnel_allows_only_the_use_that_was_recorded_in_the_history() {
    let cluster = cluster_with_running_pod();
    let client = cluster.client().await;
    let exec_true =
        Passage { purpose: Purpose::Exec.into(), program: "true".into(), ports: Vec::new() };
    let connect = Connect { name: "w".into(), passage: Some(exec_true), ..Connect::default() };
    let run = |program: &str| Open { command: vec![program.into()], ..Open::default() };

    // A tunnel that was requested for running `true` allows nothing else.
    let forward_port = Open { port: 22, ..Open::default() };
    let attach = Open { attach: true, ..Open::default() };
    for other_use in [run("sh"), forward_port, attach] {
        let tunnel = client.tunnel(connect.clone()).await.unwrap();
        assert_eq!(tunnel.open(&other_use).await.err().unwrap().code(), ErrorCode::Forbidden);
    }

    // The tunnel runs `true` only once.
    let tunnel = client.tunnel(connect).await.unwrap();
    let first_run = tunnel.open(&run("true")).await;
    let second_run = tunnel.open(&run("true")).await;
    assert!(first_run.is_ok());
    assert!(second_run.is_err());
}
