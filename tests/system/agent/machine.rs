//! A machine in mount and network namespaces of its own, whose `/dev`, `/run` and hardware the test furnishes.

use std::{
    fs::{self, File},
    net::TcpStream,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
};

use allot_node_agent::Pods;
use serde_json::{Value, json};

use crate::system::{
    cluster::{ALLOT, Background, Cluster, text, wait_for, wait_until},
    tools::in_namespaces,
};

pub const GIB: u64 = 1 << 30;
pub const IMAGE: &str = "localhost/test:1";
pub const PODMAN: [&str; 4] =
    ["podman --version", "runc --version", "catatonit --version", "busybox true"];

/// Nothing is behind the device files, so opening one fails either way, and the error tells which.
pub const CAN_OPEN: &str = r#"can() { for f in "$@"; do case $( (: <$f) 2>&1 ) in *"not permitted"*|*"No such file"*|*"no such file"*|*nonexistent*) ;; *) echo -n "${f##*/} ";; esac; done; echo; }"#;

const FURNISH: &str = "
    mkdir $T/lib
    for folder in /dev /run /sys/bus /sys/class/net /sys/devices/system/node /proc/driver; do mount -t tmpfs -o mode=755 none $folder; done
    for file in null:3 zero:5 full:7 random:8 urandom:9; do mknod -m 666 /dev/${file%:*} c 1 ${file#*:}; done
    mknod -m 666 /dev/fuse c 10 229
    mkdir /dev/pts; mount -t devpts -o newinstance,ptmxmode=666 none /dev/pts; ln -s pts/ptmx /dev/ptmx
    mkdir -m 1777 /dev/shm; ln -s /proc/self/fd /dev/fd; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
    mount --bind $T/lib /var/lib
    mkdir -p /sys/bus/pci/devices /run/cdi /run/library $T/driver $T/networks
    touch /run/allot-program; mount --bind $ALLOT /run/allot-program
    mknod -m 666 /dev/nvidiactl c 195 255
    chmod 755 $T; mkdir -m 777 $T/out
";

pub struct Machine {
    pub cluster: Cluster,
}

/// The test is skipped without root, or unless each of `needs` runs.
pub fn on_a_machine(needs: &[&str], test: impl FnOnce(&Machine) + Send) {
    in_namespaces(needs, || {
        let machine = Machine { cluster: Cluster::start("--nodes 1 --hollow") };
        machine.cluster.ask("node delete node-1");
        machine.sh(FURNISH);
        let library = std::env::current_exe().unwrap().with_file_name("libnvml_stand_in.so");
        fs::copy(library, "/run/library/libnvidia-ml.so.1").unwrap();
        test(&machine);
    });
}

impl Machine {
    pub fn path(&self, name: &str) -> PathBuf {
        self.cluster.path(name)
    }

    /// In the test's folder, which is also `$T`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let done = Command::new("sh")
            .args(["-ec", script])
            .env("T", self.path(""))
            .env("ALLOT", ALLOT)
            .current_dir(self.path(""))
            .output()
            .unwrap();
        assert!(done.status.success(), "{script}: {}", text(&done.stderr));
        text(&done.stdout).trim().to_owned()
    }

    /// A file of the stand-in driver.
    pub fn set(&self, file: &str, value: impl ToString) {
        let path = self.path("driver").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value.to_string()).unwrap();
    }

    pub fn unset(&self, file: &str) {
        fs::remove_file(self.path("driver").join(file)).unwrap();
    }

    /// `GPU-0` and onwards, of 80Gi. Their minor numbers run the other way, from 7 down.
    pub fn add_gpus(&self, count: u32) {
        for index in 0..count {
            let minor = 7 - index;
            self.add_device(
                &format!("gpu{index}"),
                &format!("GPU-{index}"),
                "NVIDIA H100 80GB HBM3",
                80 * GIB,
            );
            self.set(&format!("gpu{index}/minor"), minor);
            self.set(&format!("gpu{index}/bus"), index + 1);
            self.sh(&format!("mknod -m 666 /dev/nvidia{minor} c 195 {minor}"));
        }
    }

    pub fn add_device(&self, folder: &str, uuid: &str, name: &str, bytes: u64) {
        for (file, value) in [("uuid", uuid), ("name", name), ("memory", &bytes.to_string())] {
            self.set(&format!("{folder}/{file}"), value);
        }
        self.sh(&format!("mkdir -m 777 driver/{folder}/processes"));
    }

    /// Returns its folder. The GPU with the index N is on the bus N + 1.
    pub fn add_pci_device(&self, bus: u32, switch: &str, numa_node: u32) -> PathBuf {
        let address = format!("0000:{bus:02x}:00.0");
        let folder = Path::new("/sys/bus/tree").join(switch).join(&address);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("numa_node"), numa_node.to_string()).unwrap();
        symlink(&folder, Path::new("/sys/bus/pci/devices").join(address)).unwrap();
        folder
    }

    /// As NVIDIA's toolkit would, for the first GPUs.
    pub fn write_cdi(&self, count: u32, version: &str) {
        let device = |index| json!({"name": format!("GPU-{index}"), "containerEdits": {"deviceNodes": [{"path": format!("/dev/nvidia{}", 7 - index)}]}});
        let devices: Vec<_> = (0..count).map(device).collect();
        fs::write(
            "/run/cdi/nvidia.json",
            json!({"cdiVersion": version, "kind": "nvidia.com/gpu", "devices": devices})
                .to_string(),
        )
        .unwrap();
    }

    /// Busybox, whose user 1234 is in the groups 0 and 77 as well. `engine` is the command that imports it.
    pub fn add_image(&self, engine: &str) {
        self.sh(&format!(
            "mkdir -p image/bin image/etc image/tmp; chmod 1777 image/tmp; cp $(command -v busybox) image/bin
             for name in $(busybox --list); do [ -e image/bin/$name ] || ln -s busybox image/bin/$name; done
             printf 'root:x:0:0::/:/bin/sh\\nsly:x:1234:0::/:/bin/sh\\n' > image/etc/passwd
             printf 'root:x:0:sly\\nothers:x:77:sly\\n' > image/etc/group
             tar -C image -c . | {engine} import --change 'ENV PATH=/bin' - {IMAGE}"
        ));
    }

    /// Runs the command until it is dropped, and returns once the port takes connections.
    pub fn serve(&self, port: u16, command: &str) -> Background {
        let line = format!("exec {command} > server-{port}.log 2>&1");
        let server = Command::new("sh")
            .args(["-c", &line])
            .env("T", self.path(""))
            .current_dir(self.path(""))
            .spawn();
        let server = Background(server.unwrap());
        wait_until(command, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }

    /// `allot agent WORDS`, for the node of this name.
    pub fn agent_command(&self, name: &str, words: &str) -> Command {
        let mut command = Command::new("/run/allot-program");
        command
            .arg("agent")
            .args(shlex::split(words).unwrap())
            .args(["--dir", name])
            .current_dir(self.path(""));
        command
            .env("LD_LIBRARY_PATH", "/run/library")
            .env(nvml_stand_in::FOLDER, self.path("driver"));
        command
            .env("ALLOT_NETWORKS_DIR", self.path("networks"))
            .env("DOCKER_HOST", "unix:///run/docker.sock");
        command.env("CONTAINERS_REGISTRIES_CONF", self.path("registries.conf"));
        fs::write(
            self.path("registries.conf"),
            "[[registry]]\nlocation = '127.0.0.1:5000'\ninsecure = true\n",
        )
        .unwrap();
        command
    }

    pub fn enroll(&self, name: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
        fs::set_permissions(self.path(name), PermissionsExt::from_mode(0o700)).unwrap();
        self.cluster.ask(&format!("node enroll {name} --config {name}/identity.json"));
    }

    /// The node `n`, which runs host processes. Returns once it is ready.
    pub fn agent(&self, flags: &str) -> Agent<'_> {
        self.agent_named("n", flags)
    }

    pub fn agent_named(&self, name: &str, flags: &str) -> Agent<'_> {
        self.enroll(name);
        self.start_agent(name, self.agent_command(name, &format!("--host-processes {flags}")))
    }

    /// The nodes `n1` and `n2`, each with one simulated GPU, in a network namespace of its own with a cable to a switch.
    pub fn two_nodes(&self, flags: &str) -> [Agent<'_>; 2] {
        // The cluster listens only on loopback, which each node reaches at the switch's address.
        self.sh("ip link add switch up type bridge; ip address add 192.0.2.254/24 dev switch
                 echo 1 > /proc/sys/net/ipv4/conf/switch/route_localnet
                 iptables -t nat -A PREROUTING -d 192.0.2.254 -j DNAT --to-destination 127.0.0.1");
        [1, 2].map(|number| {
            let name = format!("n{number}");
            self.enroll(&name);
            self.sh(&format!(
                "ip netns add {name}; ip link add {name} up master switch type veth peer name eth0 netns {name}
                 ip -n {name} address add 192.0.2.{number}/24 dev eth0; ip -n {name} link set eth0 up; ip -n {name} link set lo up
                 sed -i s/127.0.0.1/192.0.2.254/ {name}/identity.json"
            ));
            let inner = self.agent_command(&name, &format!("--simulate-gpus 1 {flags}"));
            let mut command = Command::new("nsenter");
            command.arg(format!("--net=/run/netns/{name}")).arg(inner.get_program()).args(inner.get_args()).current_dir(self.path(""));
            command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
            self.start_agent(&name, command)
        })
    }

    pub fn start_agent(&self, name: &str, mut command: Command) -> Agent<'_> {
        command.stderr(File::create(self.path(&format!("{name}.log"))).unwrap());
        let mut agent = Agent {
            machine: self,
            name: name.to_owned(),
            process: command.spawn().unwrap(),
            command,
        };
        agent.wait_until_heard();
        agent
    }

    pub fn node(&self) -> Value {
        self.cluster.ask("node describe n")
    }

    /// Waits until the node's GPUs are withheld for these reasons, with `-` for none.
    #[track_caller]
    pub fn wait_for_conditions(&self, expected: &[&str]) -> Value {
        wait_for(&format!("the GPUs to be {expected:?}"), || {
            let node = self.node();
            let conditions = node["gpus"]
                .as_array()
                .unwrap()
                .iter()
                .map(|gpu| gpu["withheld"]["condition"].as_str().unwrap_or("-"));
            conditions.eq(expected.iter().copied()).then(|| node.clone())
        })
    }

    /// A shell script, in the test's folder unless it has an image. It asks for little CPU, since the machine may have few.
    pub fn line(workload: &str, script: &str) -> String {
        let cpu =
            if workload.contains("--cpu-core-request") { "" } else { "--cpu-core-request 0.01" };
        let place = if workload.contains("-i ") { "--command" } else { "--working-dir ." };
        format!(
            "training submit {workload} {cpu} {place} -- sh -c {}",
            shlex::try_quote(&format!("{CAN_OPEN}; {script}")).unwrap()
        )
    }

    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> Value {
        self.cluster.ask(&Self::line(workload, script))
    }

    /// Returns its output.
    #[track_caller]
    pub fn complete(&self, workload: &str, script: &str) -> String {
        let name = self.submit(workload, script)["name"].as_str().unwrap().to_owned();
        self.finish(&name, "Completed");
        self.cluster.print(&format!("workload logs {name}")).trim().to_owned()
    }

    /// Returns the code and the message of its reason.
    #[track_caller]
    pub fn fail(&self, workload: &str, script: &str) -> (String, String) {
        let reason = self.finish(self.submit(workload, script)["name"].as_str().unwrap(), "Failed")
            ["reason"]
            .take();
        (
            reason["code"].as_str().unwrap().to_owned(),
            reason["message"].as_str().unwrap().to_owned(),
        )
    }

    #[track_caller]
    pub fn finish(&self, name: &str, phase: &str) -> Value {
        let seen = wait_for(&format!("{name} to finish"), || {
            let seen = self.cluster.ask(&format!("workload describe {name}"));
            assert_ne!(seen["reason"]["code"], "never-fits", "{seen}");
            (seen["phase"] == "Completed" || seen["phase"] == "Failed").then_some(seen)
        });
        assert_eq!(
            seen["phase"],
            phase,
            "{}\n{}",
            seen["reason"],
            text(&self.cluster.run(&format!("workload logs {name}")).stdout)
        );
        seen
    }

    /// Waits until its output has this many whole lines.
    #[track_caller]
    pub fn output(&self, workload: &str, lines: usize) -> Vec<String> {
        wait_for(&format!("the output of {workload}"), || {
            let output = text(&self.cluster.run(&format!("workload logs {workload}")).stdout);
            (output.matches('\n').count() >= lines)
                .then(|| output.lines().map(|line| line.trim().to_owned()).collect())
        })
    }
}

pub struct Agent<'a> {
    machine: &'a Machine,
    name: String,
    command: Command,
    pub process: Child,
}

impl Agent<'_> {
    pub fn kill(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.process = self.command.spawn().unwrap();
        self.wait_until_heard();
    }

    /// It sends its first heartbeat once it has reported its node.
    fn wait_until_heard(&mut self) {
        wait_until("the agent", || {
            assert!(self.process.try_wait().unwrap().is_none(), "the agent has ended");
            self.machine.cluster.ask("status")["components"]
                .as_array()
                .unwrap()
                .iter()
                .any(|component| component["pid"] == self.process.id())
        });
    }
}

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        self.kill();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Pods::open(&self.machine.path(&self.name)).unwrap().stop_all()).unwrap();
        if thread::panicking() {
            eprintln!(
                "the agent said:\n{}",
                fs::read_to_string(self.machine.path(&format!("{}.log", self.name))).unwrap()
            );
        }
    }
}

pub fn codes(findings: &Value) -> Vec<String> {
    crate::system::cluster::column(findings, "code")
}
