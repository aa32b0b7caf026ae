//! Reaching into containers and confined host processes, with `exec`, `attach`, `cp` and URLs.

use std::fs;

use nix::sys::signal::Signal;

use super::{
    containers::{image, with_each_engine},
    machine::{CAN_OPEN, IMAGE, on_a_machine},
};
use crate::system::{
    cluster::{Background, run_with_input, signal, wait_until},
    kinds::{binary, terminal::Terminal, web},
};

/// Prints a process's user, privileges, cgroups and GPUs, a variable, and its working directory.
const PRINT_CONFINEMENT: &str = "id -u; grep -E 'CapEff|NoNewPrivs|Seccomp:' /proc/self/status; \
                                 cat /proc/self/cgroup; can /dev/nvidia?; echo $SECRET $PWD";

#[test]
fn an_exec_session_in_a_host_process_is_confined_like_the_pod() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let mut agent = machine.agent("");
        machine.submit(
            "w -g 1 --cpu-memory-limit 200Mi -e SECRET=s",
            &format!("({PRINT_CONFINEMENT}) > out/pod; echo done; exec sleep 600"),
        );
        machine.output("w", 1);
        agent.restart();

        let mut exec = machine.cluster.command("workload exec w -- sh -c");
        exec.arg(format!("{CAN_OPEN}; {PRINT_CONFINEMENT}"));
        let in_session = String::from_utf8(exec.output().unwrap().stdout).unwrap();
        let in_pod = fs::read_to_string(machine.path("out/pod")).unwrap();
        assert_eq!(in_session, in_pod);
        assert!(!machine.sh("head -1 out/pod").starts_with('0'), "the pod runs as root");

        // The session's user can open its own terminal by name.
        let terminal = Terminal::run(machine.cluster.command("workload bash w"));
        terminal.press("echo $((6*7)) > $(tty)\r");
        terminal.expect("42");
    });
}

#[test]
fn a_container_can_be_entered_attached_to_copied_to_and_served() {
    with_each_engine("", |machine, _| {
        let cluster = &machine.cluster;
        machine.sh("mkdir code; echo uploaded > code/index.html");
        let flags = "-e SECRET=s --run-as-uid 1234 --upload code --external-url 8000 --stdin -t \
                     --cpu-core-request 0.01";
        let script = "httpd -p 127.0.0.1:$PORT; echo ready; exec sh";
        let workspace = cluster.ask(&format!(
            "workspace submit w --preemptible -i {IMAGE} {flags} -c -- sh -c '{script}'"
        ));
        machine.output("w", 1);
        cluster.wait_for_phase("Running", "w");

        // An exec session has the container's user, variables, working directory and host name.
        let exec = "workload exec w -- sh -c 'echo $(id -u) $SECRET $PWD $(hostname); touch new'";
        assert_eq!(cluster.print(exec), "1234 s /upload w-0\n");

        // It passes on binary input, both output streams and the exit status.
        let echo = cluster.command("workload exec w -i -- sh -c 'cat; echo oh >&2; exit 5'");
        let echoed = run_with_input(echo, &binary());
        assert!(echoed.stdout == binary(), "the output differs from the input");
        assert_eq!(echoed.stderr, b"oh\n");
        assert_eq!(echoed.status.code(), Some(5));
        assert_eq!(cluster.run("workload exec w -- absent").status.code(), Some(127));

        // The URL serves both the uploaded file and one that is copied in later.
        fs::write(machine.path("page"), "copied").unwrap();
        cluster.print("cp page w:other.html");
        let fetch_page = |name: &str| {
            let url = format!("{}{name}", workspace["url"].as_str().unwrap());
            let reply = web::get(&url, &[("authorization", &cluster.bearer())]);
            reply.into_body().read_to_string().unwrap()
        };
        assert_eq!(fetch_page(""), "uploaded\n");
        assert_eq!(fetch_page("other.html"), "copied");

        // Interrupting the client ends the session's processes, children included.
        let list_processes = || cluster.print("workload exec w -- ps");
        let mut exec = cluster.command("workload exec w -- sh -c 'sleep 777; true'");
        let client = Background(exec.spawn().unwrap());
        wait_until("its program", || list_processes().contains(" sleep 777\n"));
        signal(client.0.id() as i32, Signal::SIGINT);
        wait_until("a hang-up", || !list_processes().contains("sleep 777"));

        // A new shell and the container's own shell both work in a terminal.
        for line in ["workspace bash w", "workspace attach w"] {
            let mut terminal = Terminal::run(cluster.command(line));
            terminal.resize(50, 132);
            terminal.press("exit 9\r");
            assert_eq!(terminal.status(), Some(9), "{line}");
        }
    });
}

#[test]
fn a_replica_in_a_container_is_ready_once_it_listens_on_its_own_port() {
    with_each_engine("", |machine, _| {
        let flags = "--serving-port 8000 --replicas 2 --cpu-core-request 0.01";
        let line = format!(
            "inference submit {} {flags} -c -- \
             sh -c 'echo $PORT > /tmp/index.html; exec httpd -f -h /tmp -p $PORT'",
            image("model")
        );
        let url = machine.cluster.ask(&line)["url"].take();
        let reply =
            web::get(url.as_str().unwrap(), &[("authorization", &machine.cluster.bearer())]);
        assert_eq!(reply.into_body().read_to_string().unwrap(), "8000\n");
    });
}
