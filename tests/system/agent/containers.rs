//! Containers, through podman and through Docker.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    process::{Child, Command},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::machine::{GIB, IMAGE, Machine, PODMAN, codes, on_a_machine};
use crate::system::cluster::{signal, text, wait_for, wait_until};

const DOCKER: [&str; 3] = ["dockerd --version", "iptables --version", "busybox true"];

/// Of `open-sesame-42`.
const BCRYPT: &str = "$2b$04$XZ0L2swY1siKRWiOvnN8Eea.n7TVL3dP9DjPRFq4e.rZYNDkvfXBC";

pub fn image(workload: &str) -> String {
    format!("{workload} -i {IMAGE}")
}

/// It is asked to stop, so that it takes its own children and mounts with it.
struct Dockerd(Child);

impl Dockerd {
    fn start(machine: &Machine) -> Self {
        let log = File::create(machine.path("dockerd.log")).unwrap();
        let daemon = Self(
            Command::new("dockerd")
                .args(["--storage-driver=vfs", "--exec-opt=native.cgroupdriver=cgroupfs"])
                .stderr(log.try_clone().unwrap())
                .stdout(log)
                .spawn()
                .unwrap(),
        );
        wait_until("dockerd", || {
            machine.sh("docker -H unix:///run/docker.sock info > /dev/null 2>&1 && echo up || true")
                == "up"
        });
        daemon
    }
}

impl Drop for Dockerd {
    fn drop(&mut self) {
        signal(self.0.id() as i32, Signal::SIGTERM);
        self.0.wait().ok();
    }
}

/// The test is given the command that lists the engine's containers.
pub fn with_each_engine(flags: &str, test: impl Fn(&Machine, &str) + Sync) {
    on_a_machine(&[PODMAN.as_slice(), &["iptables --version"]].concat(), |machine| {
        machine.add_image("podman");
        let _agent = machine.agent(flags);
        test(machine, "podman ps --all --quiet");
    });
    on_a_machine(&DOCKER, |machine| {
        let _daemon = Dockerd::start(machine);
        machine.add_image("docker -H unix:///run/docker.sock");
        let _agent = machine.agent(&format!("--container-engine docker {flags}"));
        test(machine, "docker -H unix:///run/docker.sock ps --all --quiet");
    });
}

#[test]
fn a_container_gets_what_its_spec_says_and_no_more() {
    with_each_engine("", |machine, list| {
        let plain = "id -u; grep -e CapBnd -e NoNewPrivs /proc/self/status; df /dev/shm | awk 'END {print $2}'; touch /a; hostname";
        assert_eq!(
            machine.complete(&image("plain"), plain),
            "0\nCapBnd:\t00000000800405fb\nNoNewPrivs:\t1\n65536\nplain-0"
        );

        let flags = "--run-as-uid 1234 --run-as-gid 55 --supplemental-groups 56 --capability IPC_LOCK --large-shm \
                     --cpu-memory-limit 256Mi --cpu-core-limit 0.5 --read-only-root-filesystem --create-home-dir --working-dir /etc";
        let script = "id -u; id -G; grep CapBnd /proc/self/status; df /dev/shm | awk 'END {print $2}'; pwd; touch $HOME/a /tmp/a
                      awk '$2 == \"/\" {print substr($4, 1, 2)}' /proc/mounts; cd /sys/fs/cgroup; cat cpu/cpu.cfs_quota_us 2> /dev/null || cut -d' ' -f1 cpu.max";
        assert_eq!(
            machine.complete(&image(&format!("full {flags}")), script),
            "1234\n55 56\nCapBnd:\t00000000800445fb\n262144\n/etc\nro\n50000"
        );

        let (code, message) = machine.fail(
            &image("greedy --cpu-memory-limit 64Mi"),
            "dd if=/dev/zero of=/dev/null bs=200M count=1",
        );
        assert!(code == "out-of-memory" && message.contains("64Mi"), "{message}");
        assert!(
            machine
                .fail(&image("root --run-as-non-root"), "true")
                .1
                .contains("must not run as root")
        );

        let words = "--command -- printf '%s|' --privileged '$(id)' '[\"a\"]' '' 'a b'";
        assert_eq!(
            machine.cluster.print(&format!("training submit {} --wait {words}", image("words"))),
            "--privileged|$(id)|[\"a\"]||a b|"
        );
        assert_eq!(
            machine.cluster.run(&Machine::line(&image("status --wait"), "exit 42")).status.code(),
            Some(42)
        );
        let missing =
            machine.cluster.run(&format!("training submit {} --wait -- pythn", image("missing")));
        assert!(
            missing.status.code() == Some(127)
                && text(&missing.stdout).contains("cannot start pythn")
        );
        let engine = list.split(" ps").next().unwrap();
        machine.sh(&format!(
            "tar -C image -c . | {engine} import -c 'ENTRYPOINT [\"/bin/sh\", \"-c\"]' -c 'CMD [\"pwd\"]' -c 'WORKDIR /etc' - own:1"
        ));
        assert_eq!(machine.cluster.print("training submit usual -i own:1 --wait"), "/etc\n");
        assert_eq!(
            machine
                .cluster
                .print("training submit other -i own:1 --working-dir /new --wait -- 'echo $PWD'"),
            "/new\n"
        );
        assert_eq!(machine.sh(list), "");
    });
}

#[test]
fn a_container_is_ready_when_it_serves_its_published_port_and_stops_with_grace() {
    with_each_engine("--publish-address 127.0.0.1", |machine, list| {
        let script = "trap 'echo term; exit 0' TERM; mkdir /www; echo up > /www/ready; echo hello > /www/index.html; httpd -p 8000 -h /www
                      while :; do nc -l -p 9000 > /tmp/order & wait; [ $(cat /tmp/order) = off ] && rm /www/ready || echo up > /www/ready; done";
        let probe = json!({"periodSeconds": 1, "failureThreshold": 1, "handler": {"httpGet": {"path": "/ready", "port": 8000}}});
        let spec = json!({
            "image": IMAGE, "command": ["sh", "-c", script], "probes": {"readiness": probe},
            "ports": [{"container": 8000, "external": 30080}, {"container": 9000}],
        });
        machine.cluster.apply(
            &json!({"kind": "Training", "name": "server", "project": "default", "spec": spec})
                .to_string(),
        );
        let ports = machine.cluster.reach("Running", "server")["pods"][0]["ports"].take();
        let (mut link, mut page) = (TcpStream::connect("127.0.0.1:30080").unwrap(), String::new());
        link.write_all(b"GET / HTTP/1.0\r\n\r\n")
            .and_then(|()| link.read_to_string(&mut page))
            .unwrap();
        assert!(page.ends_with("hello\n") && ports[0]["external"] == 30080, "{page}");
        assert_eq!(
            machine
                .cluster
                .refusal(&Machine::line(&image("rival --port container=1,external=30080"), "true"))
                .0,
            "conflict"
        );

        let order = |word: &str, phase: &str| {
            wait_for(phase, || {
                TcpStream::connect(format!("127.0.0.1:{}", ports[1]["external"]))
                    .and_then(|mut link| link.write_all(word.as_bytes()))
                    .ok();
                Some(machine.cluster.ask("workload describe server"))
                    .filter(|seen| seen["phase"] == phase)
            })
        };
        assert_eq!(
            order("off", "Degraded")["reason"]["message"],
            "pod 0: its readiness probe fails: GET /ready on port 8000: the answer is 404"
        );
        order("on", "Running");

        machine.submit(
            &image("deaf --readiness-probe 1 --termination-grace-period 1s"),
            "trap '' TERM; echo up; sleep 300",
        );
        machine.output("deaf", 1);
        let deaf = wait_for("its reason", || {
            Some(machine.cluster.ask("workload describe deaf"))
                .filter(|seen| seen["reason"]["code"] == "not-ready")
        });
        assert_eq!(deaf["phase"], "Initializing");
        for name in ["server", "deaf"] {
            machine.cluster.ask(&format!("workload suspend {name}"));
            machine.cluster.reach("Stopped", name);
        }
        assert_eq!(
            (machine.output("server", 1).pop().unwrap(), machine.sh(list)),
            ("term".to_owned(), String::new())
        );
    });
}

#[test]
fn host_paths_open_only_what_is_allowed_and_only_as_the_submitter() {
    let flags = "--allow host-path:/run/data,host-path-read:/run/reference,host-path-read:/tmp,host-path:/run/disk --storage-class c=/run/class";
    with_each_engine(flags, |machine, _| {
        let cluster = &machine.cluster;
        machine.sh(
            "mkdir -m 777 /run/data /run/reference '/run/data/a,ro:z'; ln -s /etc /run/data/link
             mkdir -m 700 /run/data/private; mkdir -m 777 /run/data/private/inner
             mkdir -m 755 /run/disk /run/disk/allot-volumes; ln -s /run/disk /run/class",
        );
        let robot = cluster.robot("ci", "ai-practitioner", "project/default");
        cluster.ask("service-account update ci --uid 1234 --gid 2000");
        let mounts = [("/run/data/a,ro:z", "/data", false), ("/run/reference", "/reference", true)];
        let mounts = mounts.map(
            |(path, at, read_only)| json!({"path": path, "mountPath": at, "readOnly": read_only}),
        );
        let script = "id -G; grep CapEff /proc/self/status; touch /data/mine; ! touch /reference/mine 2> /dev/null";
        let spec = json!({"image": IMAGE, "command": ["sh", "-c", script], "storage": {"hostPath": mounts}});
        fs::write(
            machine.path("w.json"),
            json!({"kind": "Training", "name": "w", "project": "default", "spec": spec})
                .to_string(),
        )
        .unwrap();
        robot.ask("apply -f w.json");
        let project_gid = machine.cluster.ask("project describe default")["uid"].take();
        machine.finish("w", "Completed");
        assert_eq!(
            machine.output("w", 2),
            [&format!("2000 {project_gid}"), "CapEff:\t0000000000000000"]
        );
        assert_eq!(machine.sh("stat -c %u:%g /run/data/a*/mine"), "1234:2000");

        let own = machine.path("n");
        for (name, path, cause) in [
            ("link", "/run/data/link", "leads out of what is allowed"),
            ("closed", "/run/data/private/inner", "Permission denied"),
            ("absent", "/run/data/absent", "No such file"),
            ("agent", own.parent().unwrap().to_str().unwrap(), "the agent's own files"),
            ("linked-class", "/run/disk", "the agent's own files"),
        ] {
            let (code, message) = machine
                .fail(&image(&format!("{name} --host-path path={path},mount=/data")), "true");
            assert!(code == "not-started" && message.contains(cause), "{name}: {message}");
        }

        let (sly, mount) = (
            "sly --host-path path=/run/data,mount=/data,readwrite",
            "--host-path path=/run/data,mount=/data/in",
        );
        machine.fail(&image(&format!("{sly} --working-dir /data/private/inner")), "true");
        assert!(
            machine.output("sly", 1)[0]
                .contains("cannot work in /data/private/inner: Permission denied")
        );
        assert!(
            cluster
                .refusal(&Machine::line(&image(&format!("too-{sly} {mount}")), "true"))
                .1
                .contains("side by side")
        );

        let bold = "--host-path path=/run/data --run-as-uid 0 --host-network --host-ipc --capability NET_ADMIN";
        let (code, message) =
            robot.refusal(&Machine::line(&image(&format!("bold {bold}")), "true"));
        assert!(
            code == "policy"
                && message.contains("needs any-user capability:NET_ADMIN host-ipc host-network,"),
            "{message}"
        );
        cluster.ask("project allow default any-user host-network host-ipc capability:NET_ADMIN");
        let namespaces = "readlink /proc/self/ns/net; readlink /proc/self/ns/ipc";
        let seen = machine.complete(
            &image(&format!("bold {bold}")),
            &format!("ls /run/data/private; {namespaces}"),
        );
        assert_eq!(seen, format!("inner\n{}", machine.sh(namespaces)));
        assert_eq!(machine.sh("ls /run/allot; ls /run/data | wc -l"), "3");
    });
}

#[test]
fn an_image_is_pulled_by_its_policy_and_a_failed_pull_is_the_reason() {
    if !crate::system::tools::all_work("pulling images", &["docker-registry --version"]) {
        return;
    }
    with_each_engine("", |machine, list| {
        let config = json!({"version": 0.1, "http": {"addr": "127.0.0.1:5000"}, "storage": {"filesystem": {"rootdirectory": machine.path("registry")}}});
        let serve = |config: &Value| {
            fs::write(machine.path("registry.yml"), config.to_string()).unwrap();
            machine.serve(5000, "docker-registry serve registry.yml")
        };
        let registry = serve(&config);
        let (engine, remote) = (list.split(" ps").next().unwrap(), "127.0.0.1:5000/test:1");
        machine.sh(&format!(
            "export CONTAINERS_REGISTRIES_CONF=$T/registries.conf; {engine} tag {IMAGE} {remote}; {engine} push {remote}; {engine} rmi {IMAGE} {remote}"
        ));

        let fails_with = |workload: &str, cause: &str| {
            let (code, message) = machine.fail(workload, "true");
            assert!(code == "image-pull" && message.contains(cause), "{message}");
        };
        fails_with(&format!("never -i {remote} --image-pull-policy Never"), "not on the node");
        fails_with("typo -i 127.0.0.1:5000/test:2", "manifest unknown");
        assert_eq!(machine.complete(&format!("first -i {remote}"), "echo pulled"), "pulled");
        assert!(
            machine
                .cluster
                .print("history --entity-name first")
                .contains("pulling 127.0.0.1:5000/test:1")
        );
        fails_with("namesake -i test:1 --image-pull-policy Never", "not on the node");
        drop(registry);
        machine.complete(&format!("kept -i {remote}"), "true");
        fails_with(&format!("always -i {remote} --image-pull-policy Always"), "connection refused");

        fs::write(machine.path("passwords"), format!("kim:{BCRYPT}\n")).unwrap();
        let mut guarded = config;
        guarded["auth"] = json!({"htpasswd": {"realm": "test", "path": machine.path("passwords")}});
        let registry = serve(&guarded);
        let values = "--from-literal url=127.0.0.1:5000 --from-literal username=kim --from-literal password=open-sesame-42";
        machine
            .cluster
            .ask(&format!("credential create hub --scope account --type registry {values}"));
        machine.complete(
            &format!("signed-in -i {remote} --image-pull-policy Always --image-pull-secret hub"),
            "true",
        );
        fails_with(&format!("anonymous -i {remote} --image-pull-policy Always"), "auth");

        // The image is on the node now, but only for those whose secret has worked.
        machine.sh(&format!("{engine} rmi {remote}; rm -r n/images"));
        let [ann, _, bo] = super::tenants::tenants(machine);
        ann.complete(&format!("private -i {remote} --image-pull-secret hub"), "true");
        let wrong = values.replace("open-sesame-42", "guess");
        machine
            .cluster
            .ask(&format!("credential create guess --scope account --type registry {wrong}"));
        for flags in
            ["none", "guessed --image-pull-secret guess", "cached --image-pull-policy Never"]
        {
            let name = bo.submit(&format!("{flags} -i {remote}"), "true");
            assert_eq!(machine.finish(&name, "Failed")["reason"]["code"], "image-pull");
        }
        drop(registry);
        bo.complete(&format!("offline -i {remote} --image-pull-secret hub"), "true");
        assert_eq!(
            machine
                .sh("grep -rlas -e open-sesame -e a2ltOm9wZW4t n /run /var/lib/containers || true"),
            ""
        );
    });
}

#[test]
fn a_container_gets_its_gpus_by_cdi_is_watched_and_outlives_the_agent_but_not_its_shim() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_gpus(2);
        machine.add_image("podman");
        let mut agent = machine.agent("--container-network none");
        assert_eq!(codes(&machine.node()["findings"]), ["no-container-gpus"]);
        let script = "can /dev/nvidia*; echo $CUDA_VISIBLE_DEVICES; exec sleep 300";
        assert_eq!(
            machine.submit(&image("w --gpu-portion-request 0.5"), script)["reason"]["code"],
            "never-fits"
        );
        machine.write_cdi(2, "0.5.0");
        agent.restart();
        assert_eq!(machine.output("w", 2), ["nvidia7", "GPU-0"]);
        machine.cluster.reach("Running", "w");

        agent.restart();
        let container = machine.sh("podman ps --quiet");
        signal(machine.sh("cat ${T}n/pods/[0-9]*/lock").parse().unwrap(), Signal::SIGKILL);
        wait_until("the next attempt", || {
            machine.cluster.reach("Running", "w")["pods"][0]["attempt"] == 2
        });
        let again = machine.sh("podman ps --all --quiet");
        assert!(again != container && again.lines().count() == 1);

        machine.output("w", 2);
        let pid = machine
            .sh(&format!("pgrep -P $(podman inspect --format '{{{{.State.Pid}}}}' {again})"));
        machine.set(&format!("gpu0/processes/{pid}"), 41 * GIB);
        assert_eq!(machine.finish("w", "Failed")["reason"]["code"], "gpu-memory-limit");
    });
}
