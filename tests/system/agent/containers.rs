//! Pods that run in containers, under podman and under Docker.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    process::{Child, Command},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    machine::{GIB, IMAGE, Machine, PODMAN, codes, on_a_machine},
    tenants::tenants,
};
use crate::system::{
    cluster::{signal, text, wait_for, wait_until},
    tools::can_run,
};

/// The commands that must work for a test to run containers with Docker.
const DOCKER: [&str; 3] = ["dockerd --version", "iptables --version", "busybox true"];

/// The bcrypt hash of the test registry's password, `open-sesame-42`.
const PASSWORD_HASH: &str = "$2b$04$XZ0L2swY1siKRWiOvnN8Eea.n7TVL3dP9DjPRFq4e.rZYNDkvfXBC";

/// Adds the test image to a workload's name and flags, so that it runs in a container.
pub fn image(workload: &str) -> String {
    format!("{workload} -i {IMAGE}")
}

/// A Docker daemon that belongs to one test.
struct Dockerd(Child);

impl Dockerd {
    fn start(machine: &Machine) -> Self {
        let log = File::create(machine.path("dockerd.log")).unwrap();
        let process = Command::new("dockerd")
            .args(["--storage-driver=vfs", "--exec-opt=native.cgroupdriver=cgroupfs"])
            .stderr(log.try_clone().unwrap())
            .stdout(log)
            .spawn();
        let daemon = Self(process.unwrap());
        let probe = "docker -H unix:///run/docker.sock info > /dev/null 2>&1 && echo up || true";
        wait_until("dockerd", || machine.sh(probe) == "up");
        daemon
    }
}

impl Drop for Dockerd {
    fn drop(&mut self) {
        // SIGTERM lets the daemon stop its child processes and remove its mounts.
        signal(self.0.id() as i32, Signal::SIGTERM);
        self.0.wait().ok();
    }
}

/// Runs `test` once with podman and once with Docker, each time on a new machine that has the test
/// image and an agent. The test's second argument is the engine's shell command.
pub fn with_each_engine(agent_flags: &str, test: impl Fn(&Machine, &str) + Sync) {
    on_a_machine(&[PODMAN.as_slice(), &["iptables --version"]].concat(), |machine| {
        let engine = "podman";
        machine.add_image(engine);
        let _agent = machine.agent(agent_flags);
        test(machine, engine);
    });
    on_a_machine(&DOCKER, |machine| {
        let _daemon = Dockerd::start(machine);
        let engine = "docker -H unix:///run/docker.sock";
        machine.add_image(engine);
        let _agent = machine.agent(&format!("--container-engine docker {agent_flags}"));
        test(machine, engine);
    });
}

/// Returns the ids of the engine's containers, running or not, one to a line.
pub fn list_containers(machine: &Machine, engine: &str) -> String {
    machine.sh(&format!("{engine} ps --all --quiet"))
}

#[test]
fn a_container_gets_what_its_spec_says_and_no_more() {
    with_each_engine("", |machine, engine| {
        let cluster = &machine.cluster;

        // By default a container runs as root with few capabilities, and has 64Mi of shared memory.
        let script = "id -u; grep -e CapBnd -e NoNewPrivs /proc/self/status; \
                      df /dev/shm | awk 'END {print $2}'; touch /a; hostname";
        assert_eq!(
            machine.complete(&image("plain"), script),
            "0\nCapBnd:\t00000000800405fb\nNoNewPrivs:\t1\n65536\nplain-0"
        );

        // Each flag takes effect. The groups that the image lists for user 1234 are not added.
        let flags = "--run-as-uid 1234 --run-as-gid 55 --supplemental-groups 56 \
                     --capability IPC_LOCK --large-shm --cpu-memory-limit 256Mi \
                     --cpu-core-limit 0.5 --read-only-root-filesystem --create-home-dir \
                     --working-dir /etc";
        let script = "id -u; id -G; grep CapBnd /proc/self/status; \
                          df /dev/shm | awk 'END {print $2}'; pwd; touch $HOME/a /tmp/a
                      awk '$2 == \"/\" {print substr($4, 1, 2)}' /proc/mounts; cd /sys/fs/cgroup; \
                          cat cpu/cpu.cfs_quota_us 2> /dev/null || cut -d' ' -f1 cpu.max";
        assert_eq!(
            machine.complete(&image(&format!("full {flags}")), script),
            "1234\n55 56\nCapBnd:\t00000000800445fb\n262144\n/etc\nro\n50000"
        );

        let use_200_mib = "dd if=/dev/zero of=/dev/null bs=200M count=1";
        let (code, message) = machine.fail(&image("greedy --cpu-memory-limit 64Mi"), use_200_mib);
        assert_eq!(code, "out-of-memory", "{message}");
        assert!(message.contains("64Mi"), "{message}");
        let (_, message) = machine.fail(&image("root --run-as-non-root"), "true");
        assert!(message.contains("must not run as root"));

        // Arguments reach the program unchanged, even those that mean something to an engine or a
        // shell.
        let arguments = "--command -- printf '%s|' --privileged '$(id)' '[\"a\"]' '' 'a b'";
        assert_eq!(
            cluster.print(&format!("training submit {} --wait {arguments}", image("words"))),
            "--privileged|$(id)|[\"a\"]||a b|"
        );

        // `--wait` exits with the program's status, or with 127 if there is no such program.
        let exited = cluster.run(&Machine::line(&image("status --wait"), "exit 42"));
        assert_eq!(exited.status.code(), Some(42));
        let missing = cluster.run(&format!("training submit {} --wait -- pythn", image("missing")));
        assert_eq!(missing.status.code(), Some(127));
        assert!(text(&missing.stdout).contains("cannot start pythn"));

        // An image's entry point, command and working directory are the defaults.
        machine.sh(&format!(
            "tar -C image -c . | {engine} import -c 'ENTRYPOINT [\"/bin/sh\", \"-c\"]' \
             -c 'CMD [\"pwd\"]' -c 'WORKDIR /etc' - own:1"
        ));
        assert_eq!(cluster.print("training submit usual -i own:1 --wait"), "/etc\n");
        let overridden = "training submit other -i own:1 --working-dir /new --wait -- 'echo $PWD'";
        assert_eq!(cluster.print(overridden), "/new\n");

        assert_eq!(list_containers(machine, engine), "");
    });
}

#[test]
fn a_container_is_ready_when_it_serves_its_published_port_and_stops_gracefully() {
    with_each_engine("--publish-address 127.0.0.1", |machine, engine| {
        let cluster = &machine.cluster;

        // The server has its pages at port 8000. The word `off` at port 9000 removes the page that
        // the readiness probe requests, and any other word restores it.
        let script = "trap 'echo term; exit 0' TERM; mkdir /www; echo up > /www/ready; \
                          echo hello > /www/index.html; httpd -p 8000 -h /www
                      while :; do nc -l -p 9000 > /tmp/order & wait; \
                          [ $(cat /tmp/order) = off ] && rm /www/ready || echo up > /www/ready; \
                          done";
        let probe = json!({
            "periodSeconds": 1,
            "failureThreshold": 1,
            "handler": {"httpGet": {"path": "/ready", "port": 8000}},
        });
        let spec = json!({
            "image": IMAGE,
            "command": ["sh", "-c", script],
            "probes": {"readiness": probe},
            "ports": [{"container": 8000, "external": 30080}, {"container": 9000}],
        });
        let manifest =
            json!({"kind": "Training", "name": "server", "project": "default", "spec": spec});
        cluster.apply(&manifest.to_string());

        // The published port answers as soon as the workload is running, and no other workload can
        // claim it.
        let ports = cluster.wait_for_phase("Running", "server")["pods"][0]["ports"].take();
        let mut connection = TcpStream::connect("127.0.0.1:30080").unwrap();
        connection.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        connection.read_to_string(&mut page).unwrap();
        assert!(page.ends_with("hello\n"), "{page}");
        assert_eq!(ports[0]["external"], 30080);
        let rival = Machine::line(&image("rival --port container=1,external=30080"), "true");
        let (code, _) = cluster.refusal(&rival);
        assert_eq!(code, "conflict");

        // The phase follows the probe. The word is sent again until it has had its effect, because
        // `nc` does not listen all the time.
        let control_address = format!("127.0.0.1:{}", ports[1]["external"]);
        let send_until_phase = |word: &str, phase: &str| {
            wait_for(phase, || {
                if let Ok(mut connection) = TcpStream::connect(&control_address) {
                    connection.write_all(word.as_bytes()).ok();
                }
                let server = machine.describe("server");
                if server["phase"] == phase { Some(server) } else { None }
            })
        };
        assert_eq!(
            send_until_phase("off", "Degraded")["reason"]["message"],
            "pod 0: its readiness probe fails: GET /ready on port 8000: the answer is 404"
        );
        send_until_phase("on", "Running");

        // This container never becomes ready, and ignores SIGTERM.
        machine.submit(
            &image("deaf --readiness-probe 1 --termination-grace-period 1s"),
            "trap '' TERM; echo up; sleep 300",
        );
        machine.output("deaf", 1);
        let deaf = wait_for("its reason", || {
            let deaf = machine.describe("deaf");
            if deaf["reason"]["code"] == "not-ready" { Some(deaf) } else { None }
        });
        assert_eq!(deaf["phase"], "Initializing");

        // Both containers stop, and the server gets to handle SIGTERM.
        for name in ["server", "deaf"] {
            machine.suspend(name);
        }
        assert_eq!(machine.output("server", 1).pop().unwrap(), "term");
        assert_eq!(list_containers(machine, engine), "");
    });
}

#[test]
fn host_paths_open_only_what_is_allowed_and_only_as_the_submitter() {
    let flags = "--allow host-path:/run/data,host-path-read:/run/reference,\
                 host-path-read:/tmp,host-path:/run/disk --storage-class c=/run/class";
    with_each_engine(flags, |machine, _| {
        let cluster = &machine.cluster;
        machine.sh(
            "mkdir -m 777 /run/data /run/reference '/run/data/a,ro:z'; ln -s /etc /run/data/link
             mkdir -m 700 /run/data/private; mkdir -m 777 /run/data/private/inner
             mkdir -m 755 /run/disk /run/disk/allot-volumes; ln -s /run/disk /run/class",
        );
        let robot = cluster.service_account("ci", "ai-practitioner", "project/default");
        cluster.ask("service-account update ci --uid 1234 --gid 2000");

        // A container with host paths runs as its submitter, without capabilities. The first path
        // contains characters that separate an engine's mount options.
        let mounts = json!([
            {"path": "/run/data/a,ro:z", "mountPath": "/data", "readOnly": false},
            {"path": "/run/reference", "mountPath": "/reference", "readOnly": true},
        ]);
        let script = "id -G; grep CapEff /proc/self/status; touch /data/mine; \
                      ! touch /reference/mine 2> /dev/null";
        let spec = json!({
            "image": IMAGE,
            "command": ["sh", "-c", script],
            "storage": {"hostPath": mounts},
        });
        let manifest = json!({"kind": "Training", "name": "w", "project": "default", "spec": spec});
        fs::write(machine.path("w.json"), manifest.to_string()).unwrap();
        robot.ask("apply -f w.json");
        let project_gid = cluster.ask("project describe default")["uid"].take();
        machine.finish("w", "Completed");
        assert_eq!(
            machine.output("w", 2),
            [&format!("2000 {project_gid}"), "CapEff:\t0000000000000000"]
        );
        assert_eq!(machine.sh("stat -c %u:%g /run/data/a*/mine"), "1234:2000");

        // Each of these paths is under an allowed one, and yet the node refuses to mount it.
        let agent_folder = machine.path("n");
        for (name, path, cause) in [
            ("link", "/run/data/link", "leads out of what is allowed"),
            ("closed", "/run/data/private/inner", "Permission denied"),
            ("absent", "/run/data/absent", "No such file"),
            ("agent", agent_folder.parent().unwrap().to_str().unwrap(), "the agent's own files"),
            ("linked-class", "/run/disk", "the agent's own files"),
        ] {
            let workload = image(&format!("{name} --host-path path={path},mount=/data"));
            let (code, message) = machine.fail(&workload, "true");
            assert!(code == "not-started" && message.contains(cause), "{name}: {message}");
        }

        // A working directory does not get the pod past a folder that its user cannot enter.
        let sly = "sly --host-path path=/run/data,mount=/data,readwrite";
        machine.fail(&image(&format!("{sly} --working-dir /data/private/inner")), "true");
        let output = machine.output("sly", 1);
        assert!(output[0].contains("cannot work in /data/private/inner: Permission denied"));

        // Nothing can be mounted inside a writable host path.
        let nested_mount = "--host-path path=/run/data,mount=/data/in";
        let line = Machine::line(&image(&format!("too-{sly} {nested_mount}")), "true");
        let (_, message) = cluster.refusal(&line);
        assert!(message.contains("side by side"));

        // Root with a host path, the node's namespaces and NET_ADMIN each need a privilege.
        let privileged_flags = "--host-path path=/run/data --run-as-uid 0 --host-network \
                                --host-ipc --capability NET_ADMIN";
        let privileged = image(&format!("bold {privileged_flags}"));
        let (code, message) = robot.refusal(&Machine::line(&privileged, "true"));
        assert_eq!(code, "policy", "{message}");
        let needed = "needs any-user capability:NET_ADMIN host-ipc host-network,";
        assert!(message.contains(needed), "{message}");

        cluster.ask("project allow default any-user host-network host-ipc capability:NET_ADMIN");
        let print_namespaces = "readlink /proc/self/ns/net; readlink /proc/self/ns/ipc";
        let output =
            machine.complete(&privileged, &format!("ls /run/data/private; {print_namespaces}"));
        assert_eq!(output, format!("inner\n{}", machine.sh(print_namespaces)));

        // No mount is left behind, and the allowed folder still has its three entries.
        assert_eq!(machine.sh("ls /run/allot; ls /run/data | wc -l"), "3");
    });
}

#[test]
fn an_image_is_pulled_by_its_policy_and_a_failed_pull_is_the_reason() {
    if !can_run("pulling images", &["docker-registry --version"]) {
        return;
    }
    with_each_engine("", |machine, engine| {
        let cluster = &machine.cluster;
        let mut config = json!({
            "version": 0.1,
            "http": {"addr": "127.0.0.1:5000"},
            "storage": {"filesystem": {"rootdirectory": machine.path("registry")}},
        });
        let start_registry = |config: &Value| {
            fs::write(machine.path("registry.yml"), config.to_string()).unwrap();
            machine.serve(5000, "docker-registry serve registry.yml")
        };
        let assert_pull_fails = |workload: &str, cause: &str| {
            let (code, message) = machine.fail(workload, "true");
            assert!(code == "image-pull" && message.contains(cause), "{message}");
        };

        // The test image is moved from the node to the registry.
        let registry = start_registry(&config);
        let remote = "127.0.0.1:5000/test:1";
        machine.sh(&format!(
            "export CONTAINERS_REGISTRIES_CONF=$T/registries.conf; {engine} tag {IMAGE} {remote}; \
             {engine} push {remote}; {engine} rmi {IMAGE} {remote}"
        ));
        let never = format!("never -i {remote} --image-pull-policy Never");
        assert_pull_fails(&never, "not on the node");
        assert_pull_fails("typo -i 127.0.0.1:5000/test:2", "manifest unknown");
        assert_eq!(machine.complete(&format!("first -i {remote}"), "echo pulled"), "pulled");
        let history = cluster.print("history --entity-name first");
        assert!(history.contains("pulling 127.0.0.1:5000/test:1"));

        // A short name does not match the image that came from this registry.
        assert_pull_fails("namesake -i test:1 --image-pull-policy Never", "not on the node");

        // Without the registry, the node's copy serves every policy but `Always`.
        drop(registry);
        machine.complete(&format!("kept -i {remote}"), "true");
        let always = format!("always -i {remote} --image-pull-policy Always");
        assert_pull_fails(&always, "connection refused");

        // The registry comes back, and requires a password.
        fs::write(machine.path("passwords"), format!("kim:{PASSWORD_HASH}\n")).unwrap();
        config["auth"] = json!({"htpasswd": {"realm": "test", "path": machine.path("passwords")}});
        let registry = start_registry(&config);
        let values = "--from-literal url=127.0.0.1:5000 --from-literal username=kim \
                      --from-literal password=open-sesame-42";
        cluster.ask(&format!("credential create hub --scope account --type registry {values}"));
        machine.complete(
            &format!("signed-in -i {remote} --image-pull-policy Always --image-pull-secret hub"),
            "true",
        );
        assert_pull_fails(&format!("anonymous -i {remote} --image-pull-policy Always"), "auth");

        // The node forgets the image, and Ann pulls it with the password. The node's copy is then
        // only for workloads that have a secret with which the image was pulled.
        machine.sh(&format!("{engine} rmi {remote}; rm -r n/images"));
        let [ann, _, bo] = tenants(machine);
        ann.complete(&format!("private -i {remote} --image-pull-secret hub"), "true");
        let wrong = values.replace("open-sesame-42", "guess");
        cluster.ask(&format!("credential create guess --scope account --type registry {wrong}"));
        for workload in
            ["none", "guessed --image-pull-secret guess", "cached --image-pull-policy Never"]
        {
            let name = bo.submit(&format!("{workload} -i {remote}"), "true");
            assert_eq!(machine.finish(&name, "Failed")["reason"]["code"], "image-pull");
        }
        drop(registry);
        bo.complete(&format!("offline -i {remote} --image-pull-secret hub"), "true");

        // No file has the password, either plainly or as the Base64 of `kim:open-...`.
        let find_password =
            "grep -rlas -e open-sesame -e a2ltOm9wZW4t n /run /var/lib/containers || true";
        assert_eq!(machine.sh(find_password), "");
    });
}

#[test]
fn a_container_gets_its_gpus_by_cdi_is_watched_and_outlives_the_agent_but_not_its_shim() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_gpus(2);
        machine.add_image("podman");
        let mut agent = machine.agent("--container-network none");

        // A container cannot have a GPU until the node has a CDI file.
        assert_eq!(codes(&machine.node()["findings"]), ["no-container-gpus"]);
        let script = "can /dev/nvidia*; echo $CUDA_VISIBLE_DEVICES; exec sleep 300";
        let submitted = machine.submit(&image("w --gpu-portion-request 0.5"), script);
        assert_eq!(submitted["reason"]["code"], "never-fits");
        machine.write_cdi(2, "0.5.0");
        agent.restart();
        assert_eq!(machine.output("w", 2), ["nvidia7", "GPU-0"]);
        machine.cluster.wait_for_phase("Running", "w");

        // The container survives a restart of the agent, and is replaced when its shim (the process
        // that supervises the pod) is killed.
        agent.restart();
        let first_container = machine.sh("podman ps --quiet");
        let shim = machine.sh("cat ${T}n/pods/[0-9]*/lock").parse().unwrap();
        signal(shim, Signal::SIGKILL);
        wait_until("the next attempt", || {
            machine.cluster.wait_for_phase("Running", "w")["pods"][0]["attempt"] == 2
        });
        let second_container = list_containers(machine, "podman");
        assert_ne!(second_container, first_container);
        assert_eq!(second_container.lines().count(), 1);

        // The container's program, a child of its init process, exceeds its limit of 40Gi.
        machine.output("w", 2);
        let pid = machine.sh(&format!(
            "pgrep -P $(podman inspect --format '{{{{.State.Pid}}}}' {second_container})"
        ));
        machine.set(&format!("gpu0/processes/{pid}"), 41 * GIB);
        assert_eq!(machine.finish("w", "Failed")["reason"]["code"], "gpu-memory-limit");
    });
}
