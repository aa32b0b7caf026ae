//! `exec`, `bash`, `attach` and `port-forward`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::Stdio,
    time::Duration,
};

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Purpose};
use nix::sys::signal::Signal;

use super::{binary, python, terminal::Terminal, web, with_a_pod};
use crate::system::cluster::{
    Background, Cluster, column, is_alive, run_with_input, signal, text, wait_for, wait_until,
};

#[test]
fn exec_is_exact_about_bytes_arguments_streams_and_status() {
    let cluster = with_a_pod();
    let done = run_with_input(
        cluster.command("workload exec w -i -- sh -c 'cat; echo oh >&2; exit 5'"),
        &binary(),
    );
    assert!(done.stdout == binary());
    assert_eq!((done.status.code(), &text(&done.stderr)[..]), (Some(5), "oh\n"));

    let words = ["", "a b", "'\"", "$HOME", "--pod", "-o", "é\n"];
    let done = cluster.command("training exec w -- printf '[%s]'").args(words).output().unwrap();
    assert_eq!(text(&done.stdout), words.map(|word| format!("[{word}]")).concat());
    let seen =
        cluster.print("workload exec w -- sh -c 'echo $GREETING ${CUDA_VISIBLE_DEVICES%%-*} $ALLOT_POD $PWD; cat'");
    assert_eq!(
        seen.trim_end(),
        format!("hello GPU w-0 {}", cluster.path("").display()).trim_end_matches('/')
    );

    assert_eq!(
        run_with_input(cluster.command("workload exec w -i -- sh -c 'exit 3'"), &binary())
            .status
            .code(),
        Some(3)
    );
    assert_eq!(cluster.run("workload exec w -- absent").status.code(), Some(127));
    assert_eq!(cluster.print("workload exec w -- sh -c 'sleep 600 & echo left'"), "left\n");
    assert_eq!(cluster.refusal("workload exec w --pod 1 -- true").0, "conflict");
}

#[test]
fn a_shell_has_a_terminal_that_resizes_and_takes_ctrl_c_and_is_put_back() {
    let cluster = with_a_pod();
    let mut terminal = Terminal::run(cluster.command("workload bash w"));
    terminal.press("echo $TERM $(stty size)\r");
    terminal.expect("vt100 30 100");
    terminal.resize(50, 132);
    terminal.press("sh -c 'echo $((6*7)); exec sleep 600'\r");
    terminal.expect("42");
    terminal.press("\x03");
    terminal.expect("^C");
    terminal.press("exit 9\r");
    assert_eq!((terminal.status(), terminal.is_raw()), (Some(9), false));
}

#[test]
fn attaching_types_to_the_program_and_leaving_does_not_end_it() {
    let cluster = Cluster::start("--nodes 1");
    let mut first = Terminal::run(
        cluster.command("workspace submit w --preemptible --stdin -t --attach -- sh"),
    );
    first.press("kept=$((6*7)); echo set$kept\r");
    first.expect("set42");
    first.press("\x10\x11");
    assert_eq!(first.status(), Some(0));

    let mut second = Terminal::run(cluster.command("workspace attach w"));
    second.resize(40, 90);
    second.press("exit $kept\r");
    assert_eq!(second.status(), Some(42));
    assert!(cluster.print("workspace logs w").contains("set42"));
    assert_eq!(
        cluster.print("training submit quick --stdin --attach -- echo at once"),
        "at once\n"
    );
    assert_eq!(
        text(
            &run_with_input(
                cluster.command("training submit count --stdin --attach -- wc -c"),
                b"abc"
            )
            .stdout
        ),
        "3\n"
    );
}

#[test]
fn a_visitors_program_ends_with_its_visitor_or_with_the_pod() {
    let cluster = with_a_pod();
    let start = |file: &str| {
        let visitor = Background(
            cluster
                .command(&format!("workload exec w -- sh -c 'echo $$ > {file}; exec sleep 600'"))
                .spawn()
                .unwrap(),
        );
        (visitor, cluster.pid_in(file))
    };
    let ((first, first_pid), (mut second, second_pid)) = (start("first"), start("second"));
    signal(first.0.id() as i32, Signal::SIGINT);
    wait_until("a hang-up", || !is_alive(first_pid));
    assert!(is_alive(second_pid));
    cluster.ask("workload suspend w");
    cluster.reach("Stopped", "w");
    assert_eq!((is_alive(second_pid), second.0.wait().unwrap().code()), (false, Some(143)));
}

#[test]
fn a_session_outlasts_the_bus_and_loses_nothing() {
    let cluster = with_a_pod();
    let mut command = cluster.command("workload exec w -i -- cat");
    let mut session =
        Background(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut input, mut output) =
        (session.0.stdin.take().unwrap(), BufReader::new(session.0.stdout.take().unwrap()).lines());
    writeln!(input, "before").unwrap();
    assert_eq!(output.next().unwrap().unwrap(), "before");
    let bus = cluster.pid_of("bus-1");
    signal(bus, Signal::SIGSTOP);
    writeln!(input, "during").unwrap();
    signal(bus, Signal::SIGKILL);
    writeln!(input, "after").unwrap();
    drop(input);
    assert_eq!(output.map(Result::unwrap).collect::<Vec<_>>(), ["during", "after"]);
    assert!(session.0.wait().unwrap().success());
}

#[test]
fn a_reader_that_does_not_read_holds_the_writer_back() {
    let cluster = with_a_pod();
    let mut command =
        cluster.command("workload exec w -- sh -c 'echo $$ > pid; exec cat /dev/zero'");
    let (_session, pid) =
        (Background(command.stdout(Stdio::piped()).spawn().unwrap()), cluster.pid_in("pid"));
    let written = || {
        let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let mut last = 0;
    let bytes = wait_for("the writer to block", || {
        std::thread::sleep(Duration::from_millis(500));
        Some(written()).filter(|now| *now > 100_000 && std::mem::replace(&mut last, *now) == *now)
    });
    assert!(bytes < 32 << 20, "{bytes}");
}

#[test]
fn port_forward_reaches_the_port_that_the_spec_names() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask(&format!(
        "training submit w --external-url 8000 --readiness-probe 8000 -- {}",
        python("server.py")
    ));
    cluster.reach("Running", "w");
    let mut command = cluster.command("workload port-forward w --port 0:8000");
    let mut forward =
        Background(command.stderr(File::create(cluster.path("said")).unwrap()).spawn().unwrap());
    let url = format!("http://{}/", cluster.lines("said", 1)[0].split(' ').nth(1).unwrap());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(
                    web::json(web::send("POST", &url, &[], &binary()))["body"],
                    binary().len()
                )
            });
        }
    });
    signal(forward.0.id() as i32, Signal::SIGINT);
    assert!(forward.0.wait().unwrap().success());
}

#[test]
fn entering_takes_the_permission_is_in_the_history_and_ends_with_a_revocation() {
    let cluster = with_a_pod();
    let (viewer, ann) =
        (cluster.robot("viewer", "viewer", "project/default"), cluster.robot("ann", "", ""));
    let rule = cluster.grant("--service-account ann", "project-administrator", "project/default");
    let (code, message) = viewer.refusal("workload exec w -- true");
    assert!(code == "forbidden" && message.contains("workloads:exec"), "{message}");

    let mut session = ann.start(
        "workload exec w -i -- sh -c 'echo $$ > pid; exec sleep 600' a-secret-argument",
        "out",
        "errors",
    );
    let pid = cluster.pid_in("pid");
    cluster.ask(&format!("access-rule delete {rule}"));
    assert_eq!(session.0.wait().unwrap().code(), Some(1));
    assert!(cluster.lines("errors", 1)[0].contains("your access has ended"));
    wait_until("its program to end", || !is_alive(pid));

    let history = cluster.ask("history --action connect");
    assert_eq!(
        (column(&history, "subject"), column(&history, "result")),
        (vec!["viewer".into(), "ann".into()], vec!["failed".into(), "succeeded".into()])
    );
    assert_eq!(
        (&history[1]["entityName"], &history[1]["message"]),
        (&"w".into(), &"pod 0 entered by exec sh".into())
    );
}

#[test]
fn only_its_creator_enters_a_workload_that_has_a_personal_credential() {
    let cluster = Cluster::start("--nodes 1");
    let ann = cluster.robot("ann", "ai-practitioner", "project/default");
    ann.ask("credential create my/key --from-literal key=hers");
    ann.ask("training submit w --env-secret KEY=my/key,key=key -- sleep 600");
    cluster.reach("Running", "w");
    assert!(cluster.refusal("workload exec w -- printenv KEY").1.contains("personal credential"));
    assert_eq!(text(&ann.run("workload exec w -- printenv KEY").stdout), "hers\n");
}

#[tokio::test]
async fn a_tunnel_carries_only_what_the_history_says() {
    let cluster = with_a_pod();
    let passage =
        Some(Passage { purpose: Purpose::Exec.into(), program: "true".into(), ports: Vec::new() });
    let (client, connect) =
        (cluster.client().await, Connect { name: "w".into(), passage, ..Connect::default() });
    let run = |program: &str| Open { command: vec![program.into()], ..Open::default() };
    for other in
        [run("sh"), Open { port: 22, ..Open::default() }, Open { attach: true, ..Open::default() }]
    {
        let tunnel = client.tunnel(connect.clone()).await.unwrap();
        assert_eq!(tunnel.open(&other).await.err().unwrap().code(), ErrorCode::Forbidden);
    }
    let tunnel = client.tunnel(connect).await.unwrap();
    assert_eq!(
        [tunnel.open(&run("true")).await.is_ok(), tunnel.open(&run("true")).await.is_ok()],
        [true, false]
    );
}
