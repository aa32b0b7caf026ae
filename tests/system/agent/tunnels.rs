//! Reaching into containers and confined host processes.

use std::fs;

use nix::sys::signal::Signal;

use super::{
    containers::{image, with_each_engine},
    machine::{IMAGE, on_a_machine},
};
use crate::system::{
    cluster::{Background, run_with_input, signal, wait_until},
    kinds::{binary, terminal::Terminal, web},
};

const STANDING: &str = "id -u; grep -E 'CapEff|NoNewPrivs|Seccomp:' /proc/self/status; cat /proc/self/cgroup; can /dev/nvidia?; echo $SECRET $PWD";

#[test]
fn a_visitor_in_a_host_process_is_confined_as_it_is() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let mut agent = machine.agent("");
        machine.submit(
            "w -g 1 --cpu-memory-limit 200Mi -e SECRET=s",
            &format!("({STANDING}) > out/pod; echo done; exec sleep 600"),
        );
        machine.output("w", 1);
        agent.restart();
        let script = format!("{}; {STANDING}", super::machine::CAN_OPEN);
        let seen = machine
            .cluster
            .command("workload exec w -- sh -c")
            .arg(script)
            .output()
            .unwrap()
            .stdout;
        assert_eq!(
            String::from_utf8(seen).unwrap(),
            fs::read_to_string(machine.path("out/pod")).unwrap()
        );
        assert!(!machine.sh("head -1 out/pod").starts_with('0'));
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
        let flags = "-e SECRET=s --run-as-uid 1234 --upload code --external-url 8000 --stdin -t --cpu-core-request 0.01";
        let script = "httpd -p 127.0.0.1:$PORT; echo ready; exec sh";
        let url = cluster.ask(&format!(
            "workspace submit w --preemptible -i {IMAGE} {flags} -c -- sh -c '{script}'"
        ))["url"]
            .take();
        machine.output("w", 1);
        cluster.reach("Running", "w");
        assert_eq!(
            cluster.print(
                "workload exec w -- sh -c 'echo $(id -u) $SECRET $PWD $(hostname); touch new'"
            ),
            "1234 s /upload w-0\n"
        );
        let done = run_with_input(
            cluster.command("workload exec w -i -- sh -c 'cat; echo oh >&2; exit 5'"),
            &binary(),
        );
        assert!(done.stdout == binary() && done.stderr == b"oh\n" && done.status.code() == Some(5));
        assert_eq!(cluster.run("workload exec w -- absent").status.code(), Some(127));

        fs::write(machine.path("page"), "copied").unwrap();
        cluster.print("cp page w:other.html");
        let page = |name: &str| {
            web::get(
                &format!("{}{name}", url.as_str().unwrap()),
                &[("authorization", &cluster.bearer())],
            )
            .into_body()
            .read_to_string()
            .unwrap()
        };
        assert_eq!([page(""), page("other.html")], ["uploaded\n", "copied"]);

        let sleeps = || cluster.print("workload exec w -- ps").contains("sleep 777");
        let visitor = Background(
            cluster.command("workload exec w -- sh -c 'sleep 777; true'").spawn().unwrap(),
        );
        wait_until("its program", || {
            cluster.print("workload exec w -- ps").contains(" sleep 777\n")
        });
        signal(visitor.0.id() as i32, Signal::SIGINT);
        wait_until("a hang-up", || !sleeps());

        for line in ["workspace bash w", "workspace attach w"] {
            let mut terminal = Terminal::run(cluster.command(line));
            terminal.resize(50, 132);
            terminal.press("exit 9\r");
            assert_eq!(terminal.status(), Some(9), "{line}");
        }
    });
}

#[test]
fn a_containers_replica_is_ready_once_it_listens_on_its_own_port() {
    with_each_engine("", |machine, _| {
        let flags = "--serving-port 8000 --replicas 2 --cpu-core-request 0.01";
        let line = format!(
            "inference submit {} {flags} -c -- sh -c 'echo $PORT > /tmp/index.html; exec httpd -f -h /tmp -p $PORT'",
            image("model")
        );
        let url = machine.cluster.ask(&line)["url"].take();
        let reply =
            web::get(url.as_str().unwrap(), &[("authorization", &machine.cluster.bearer())]);
        assert_eq!(reply.into_body().read_to_string().unwrap(), "8000\n");
    });
}
