//! The machine on which a test runs real agents.
//!
//! [`on_a_machine`] gives the test mount and network namespaces of its own, starts a cluster in
//! them, and mounts empty file systems over `/dev`, `/run` and the parts of `/sys` that describe
//! hardware. The test then adds the GPUs, NICs and images that it needs, and starts agents. The
//! mounts are private to the namespace, so tests can run in parallel and the host's files stay as
//! they are.
//!
//! A GPU is a folder under `driver/`, from which the NVML stand-in reads its answers. The
//! `nvml-stand-in` crate lists the files. Relative paths here are in the test's temporary folder.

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
    cluster::{ALLOT, Background, Cluster, column, text, wait_for, wait_until},
    tools::in_namespaces,
};

pub const GIB: u64 = 1 << 30;

/// The image that [`Machine::add_image`] creates.
pub const IMAGE: &str = "localhost/test:1";

/// The commands that must work for a test to run containers with podman.
pub const PODMAN: [&str; 4] =
    ["podman --version", "runc --version", "catatonit --version", "busybox true"];

/// The flags of an agent that offers neither GPUs nor containers.
pub const NO_GPUS_OR_CONTAINERS: &str = "--exclude-gpus all --container-engine none";

/// Defines the shell function `can FILE...`, which prints the names of the device files that the
/// pod is allowed to open.
///
/// No driver is behind the device files, so opening one always fails. The error message tells
/// whether the file was forbidden or missing, or whether it was allowed and only the driver is
/// missing.
pub const CAN_OPEN: &str = concat!(
    r#"can() { for f in "$@"; do case $( (: <$f) 2>&1 ) in "#,
    r#"*"not permitted"*|*"No such file"*|*"no such file"*|*nonexistent*) ;; "#,
    r#"*) echo -n "${f##*/} ";; esac; done; echo; }"#,
);

/// Hides the host's devices and state, and creates the few files that every test needs. Pods run
/// as other users, so they get the folder `out/`, in which anyone can write.
const SET_UP_FILE_SYSTEMS: &str = "
    mkdir $T/lib
    for folder in /dev /run /sys/bus /sys/class/net /sys/devices/system/node /proc/driver; \
        do mount -t tmpfs -o mode=755 none $folder; done
    for file in null:3 zero:5 full:7 random:8 urandom:9; \
        do mknod -m 666 /dev/${file%:*} c 1 ${file#*:}; done
    mknod -m 666 /dev/fuse c 10 229
    mkdir /dev/pts; mount -t devpts -o newinstance,ptmxmode=666 none /dev/pts; \
        ln -s pts/ptmx /dev/ptmx
    mkdir -m 1777 /dev/shm; ln -s /proc/self/fd /dev/fd; \
        ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
    mount --bind $T/lib /var/lib
    mkdir -p /sys/bus/pci/devices /run/cdi /run/library $T/driver $T/networks
    touch /run/allot-program; mount --bind $ALLOT /run/allot-program
    mknod -m 666 /dev/nvidiactl c 195 255
    chmod 755 $T; mkdir -m 777 $T/out
";

/// A test's machine, with a cluster that has no nodes until the test starts an agent.
pub struct Machine {
    pub cluster: Cluster,
}

/// Runs `test` on a new machine. The test is skipped without root, or if one of the commands in
/// `needs` fails.
pub fn on_a_machine(needs: &[&str], test: impl FnOnce(&Machine) + Send) {
    in_namespaces(needs, || {
        let machine = Machine { cluster: Cluster::start("--nodes 1 --hollow") };
        machine.cluster.ask("node delete node-1");
        machine.sh(SET_UP_FILE_SYSTEMS);
        let library = std::env::current_exe().unwrap().with_file_name("libnvml_stand_in.so");
        fs::copy(library, "/run/library/libnvidia-ml.so.1").unwrap();
        test(&machine);
    });
}

/// Files, hardware and servers.
impl Machine {
    /// Returns the path of a file in the test's folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.cluster.path(name)
    }

    /// Runs a shell script as root in the test's folder, which the script can also name as `$T`.
    /// Returns its trimmed output, and panics if it fails.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .env("T", self.path(""))
            .env("ALLOT", ALLOT)
            .current_dir(self.path(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
        text(&output.stdout).trim().to_owned()
    }

    /// Writes one of the files that control the stand-in driver, such as `gpu0/xid`.
    pub fn set(&self, file: &str, value: impl ToString) {
        let path = self.path("driver").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value.to_string()).unwrap();
    }

    /// Removes one of the files that control the stand-in driver.
    pub fn unset(&self, file: &str) {
        fs::remove_file(self.path("driver").join(file)).unwrap();
    }

    /// Adds GPUs of 80Gi with the UUIDs `GPU-0`, `GPU-1` and so on. Their device files are
    /// `/dev/nvidia7`, `/dev/nvidia6` and so on.
    pub fn add_gpus(&self, count: u32) {
        for index in 0..count {
            let folder = format!("gpu{index}");
            let minor = minor_number(index);
            self.add_device(&folder, &format!("GPU-{index}"), "NVIDIA H100 80GB HBM3", 80 * GIB);
            self.set(&format!("gpu{index}/minor"), minor);
            self.set(&format!("gpu{index}/bus"), index + 1);
            self.sh(&format!("mknod -m 666 /dev/nvidia{minor} c 195 {minor}"));
        }
    }

    /// Adds a GPU or a MIG device to the stand-in driver, without a device file.
    pub fn add_device(&self, folder: &str, uuid: &str, name: &str, bytes: u64) {
        for (file, value) in [("uuid", uuid), ("name", name), ("memory", &bytes.to_string())] {
            self.set(&format!("{folder}/{file}"), value);
        }
        self.sh(&format!("mkdir -m 777 driver/{folder}/processes"));
    }

    /// Adds a PCI device to sysfs under the named PCIe switch, and returns its folder there. The
    /// GPU with index N is the device on bus N + 1.
    pub fn add_pci_device(&self, bus: u32, switch: &str, numa_node: u32) -> PathBuf {
        let address = format!("0000:{bus:02x}:00.0");
        let folder = Path::new("/sys/bus/tree").join(switch).join(&address);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("numa_node"), numa_node.to_string()).unwrap();
        symlink(&folder, Path::new("/sys/bus/pci/devices").join(address)).unwrap();
        folder
    }

    /// Writes a Container Device Interface (CDI) file for the first `count` GPUs, as NVIDIA's
    /// container toolkit would.
    pub fn write_cdi(&self, count: u32, version: &str) {
        let device = |index| {
            let path = format!("/dev/nvidia{}", minor_number(index));
            json!({
                "name": format!("GPU-{index}"),
                "containerEdits": {"deviceNodes": [{"path": path}]},
            })
        };
        let devices: Vec<_> = (0..count).map(device).collect();
        let spec = json!({"cdiVersion": version, "kind": "nvidia.com/gpu", "devices": devices});
        fs::write("/run/cdi/nvidia.json", spec.to_string()).unwrap();
    }

    /// Builds [`IMAGE`] from busybox, and imports it with the command `engine`. Its files stay in
    /// `image/`, from which a test can build further images.
    ///
    /// The image lists user 1234 as a member of the groups 0 and 77, so that a test can check that
    /// a pod gains no groups from its image.
    pub fn add_image(&self, engine: &str) {
        self.sh(&format!(
            "mkdir -p image/bin image/etc image/tmp; chmod 1777 image/tmp; \
                 cp $(command -v busybox) image/bin
             for name in $(busybox --list); \
                 do [ -e image/bin/$name ] || ln -s busybox image/bin/$name; done
             printf 'root:x:0:0::/:/bin/sh\\nsly:x:1234:0::/:/bin/sh\\n' > image/etc/passwd
             printf 'root:x:0:sly\\nothers:x:77:sly\\n' > image/etc/group
             tar -C image -c . | {engine} import --change 'ENV PATH=/bin' - {IMAGE}"
        ));
    }

    /// Starts a server, and waits until `port` accepts connections. The server runs until the
    /// returned value is dropped.
    pub fn serve(&self, port: u16, command: &str) -> Background {
        let script = format!("exec {command} > server-{port}.log 2>&1");
        let process = Command::new("sh")
            .args(["-c", &script])
            .env("T", self.path(""))
            .current_dir(self.path(""))
            .spawn();
        let server = Background(process.unwrap());
        wait_until(command, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }
}

/// Minor numbers count down while indexes count up, so a test fails if the agent confuses the two.
fn minor_number(gpu_index: u32) -> u32 {
    7 - gpu_index
}

/// Agents and their nodes.
impl Machine {
    /// Builds the command `allot agent ARGUMENTS` for the node `name`. The agent keeps its state in
    /// the folder of that name.
    pub fn agent_command(&self, name: &str, arguments: &str) -> Command {
        let mut command = Command::new("/run/allot-program");
        command
            .arg("agent")
            .args(shlex::split(arguments).unwrap())
            .args(["--dir", name])
            .current_dir(self.path(""))
            .env("LD_LIBRARY_PATH", "/run/library")
            .env(nvml_stand_in::FOLDER, self.path("driver"))
            .env("ALLOT_NETWORKS_DIR", self.path("networks"))
            .env("DOCKER_HOST", "unix:///run/docker.sock")
            .env("CONTAINERS_REGISTRIES_CONF", self.path("registries.conf"));
        // The registry that tests run on loopback has no TLS.
        let registries = "[[registry]]\nlocation = '127.0.0.1:5000'\ninsecure = true\n";
        fs::write(self.path("registries.conf"), registries).unwrap();
        command
    }

    /// Enrolls a node, and writes its identity into its agent's folder.
    pub fn enroll(&self, name: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
        fs::set_permissions(self.path(name), PermissionsExt::from_mode(0o700)).unwrap();
        self.cluster.ask(&format!("node enroll {name} --config {name}/identity.json"));
    }

    /// Calls [`Self::agent_named`] for the node `n`, which is the only node of most tests.
    pub fn agent(&self, flags: &str) -> Agent<'_> {
        self.agent_named("n", flags)
    }

    /// Enrolls a node and starts its agent, with host processes allowed. Returns once the agent
    /// has reported the node.
    pub fn agent_named(&self, name: &str, flags: &str) -> Agent<'_> {
        self.enroll(name);
        self.start_agent(name, self.agent_command(name, &format!("--host-processes {flags}")))
    }

    /// Starts the nodes `n1` and `n2`, each with one simulated GPU and a network namespace of its
    /// own. They are at 192.0.2.1 and 192.0.2.2, and a bridge at 192.0.2.254 connects them.
    pub fn two_nodes(&self, flags: &str) -> [Agent<'_>; 2] {
        // The cluster listens only on loopback, so the bridge's address is forwarded there.
        self.sh("ip link add switch up type bridge; ip address add 192.0.2.254/24 dev switch
                 echo 1 > /proc/sys/net/ipv4/conf/switch/route_localnet
                 iptables -t nat -A PREROUTING -d 192.0.2.254 -j DNAT --to-destination 127.0.0.1");
        [1, 2].map(|number| {
            let name = format!("n{number}");
            self.enroll(&name);
            self.sh(&format!(
                "ip netns add {name}; \
                     ip link add {name} up master switch type veth peer name eth0 netns {name}
                 ip -n {name} address add 192.0.2.{number}/24 dev eth0; \
                     ip -n {name} link set eth0 up; ip -n {name} link set lo up
                 sed -i s/127.0.0.1/192.0.2.254/ {name}/identity.json"
            ));
            let agent = self.agent_command(&name, &format!("--simulate-gpus 1 {flags}"));
            let mut nsenter = Command::new("nsenter");
            nsenter.arg(format!("--net=/run/netns/{name}"));
            self.start_agent(&name, wrap_command(nsenter, &agent))
        })
    }

    /// Starts an agent with its log in `NAME.log`, and waits until it has reported its node.
    pub fn start_agent(&self, name: &str, mut command: Command) -> Agent<'_> {
        command.stderr(File::create(self.path(&format!("{name}.log"))).unwrap());
        let process = command.spawn().unwrap();
        let mut agent = Agent { machine: self, name: name.to_owned(), command, process };
        agent.wait_for_heartbeat();
        agent
    }

    /// Describes the node `n`.
    pub fn node(&self) -> Value {
        self.cluster.ask("node describe n")
    }

    /// Waits until the GPUs of the node `n` are withheld for the `expected` reasons, and returns
    /// the node. There is one reason for each GPU, and `-` stands for a GPU that is in service.
    #[track_caller]
    pub fn wait_for_conditions(&self, expected: &[&str]) -> Value {
        wait_for(&format!("the GPUs to be {expected:?}"), || {
            let node = self.node();
            let gpus = node["gpus"].as_array().unwrap();
            let conditions: Vec<_> = gpus
                .iter()
                .map(|gpu| gpu["withheld"]["condition"].as_str().unwrap_or("-"))
                .collect();
            if conditions == expected { Some(node) } else { None }
        })
    }
}

/// Makes `wrapper` run `inner`, with the working directory and the variables of `inner`. The
/// wrapper must take a command as its last arguments, as `nsenter` does.
pub fn wrap_command(mut wrapper: Command, inner: &Command) -> Command {
    wrapper.arg(inner.get_program()).args(inner.get_args());
    wrapper.current_dir(inner.get_current_dir().unwrap());
    for (name, value) in inner.get_envs() {
        if let Some(value) = value {
            wrapper.env(name, value);
        }
    }
    wrapper
}

/// Workloads. The parameter `workload` is a name followed by any flags, such as `"w -g 1"`.
impl Machine {
    /// Builds the command line that submits a shell script as a training workload.
    ///
    /// The script can call `can` (see [`CAN_OPEN`]). It runs in the test's folder unless it has an
    /// image. By default it requests very little CPU, because the machine may have few cores.
    pub fn line(workload: &str, script: &str) -> String {
        let cpu =
            if workload.contains("--cpu-core-request") { "" } else { "--cpu-core-request 0.01" };
        let has_image = workload.contains("-i ");
        let run_flag = if has_image { "--command" } else { "--working-dir ." };
        let script = format!("{CAN_OPEN}; {script}");
        let script = shlex::try_quote(&script).unwrap();
        format!("training submit {workload} {cpu} {run_flag} -- sh -c {script}")
    }

    /// Submits a script as [`Self::line`] describes, and returns the new workload.
    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> Value {
        self.cluster.ask(&Self::line(workload, script))
    }

    /// Runs a script that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn complete(&self, workload: &str, script: &str) -> String {
        let submitted = self.submit(workload, script);
        let name = submitted["name"].as_str().unwrap();
        self.finish(name, "Completed");
        self.cluster.print(&format!("workload logs {name}")).trim().to_owned()
    }

    /// Runs a script whose workload must fail, and returns the reason's code and message.
    #[track_caller]
    pub fn fail(&self, workload: &str, script: &str) -> (String, String) {
        let submitted = self.submit(workload, script);
        let failed = self.finish(submitted["name"].as_str().unwrap(), "Failed");
        let code = failed["reason"]["code"].as_str().unwrap();
        let message = failed["reason"]["message"].as_str().unwrap();
        (code.to_owned(), message.to_owned())
    }

    /// Returns the workload as `allot workload describe` shows it.
    #[track_caller]
    pub fn describe(&self, name: &str) -> Value {
        self.cluster.ask(&format!("workload describe {name}"))
    }

    /// Suspends the workload, and waits until it has stopped.
    #[track_caller]
    pub fn suspend(&self, name: &str) {
        self.cluster.ask(&format!("workload suspend {name}"));
        self.cluster.wait_for_phase("Stopped", name);
    }

    /// Waits until the workload ends, checks that it ended in `phase`, and returns it.
    #[track_caller]
    pub fn finish(&self, name: &str, phase: &str) -> Value {
        let workload = wait_for(&format!("{name} to finish"), || {
            let workload = self.describe(name);
            assert_ne!(workload["reason"]["code"], "never-fits", "{workload}");
            let has_ended = workload["phase"] == "Completed" || workload["phase"] == "Failed";
            if has_ended { Some(workload) } else { None }
        });
        assert_eq!(workload["phase"], phase, "{}\n{}", workload["reason"], self.logs(name));
        workload
    }

    /// Returns the workload's output so far, which is empty if it cannot be read yet. The flags in
    /// `workload` are those of `allot workload logs`.
    pub fn logs(&self, workload: &str) -> String {
        text(&self.cluster.run(&format!("workload logs {workload}")).stdout)
    }

    /// Waits until [`Self::logs`] has at least `lines` whole lines, and returns each line trimmed.
    #[track_caller]
    pub fn output(&self, workload: &str, lines: usize) -> Vec<String> {
        wait_for(&format!("the output of {workload}"), || {
            let output = self.logs(workload);
            if output.matches('\n').count() < lines {
                return None;
            }
            Some(output.lines().map(|line| line.trim().to_owned()).collect())
        })
    }
}

/// A running agent. Dropping it kills the agent and stops its pods.
pub struct Agent<'a> {
    machine: &'a Machine,
    name: String,
    command: Command,
    pub process: Child,
}

impl Agent<'_> {
    /// Kills the agent with SIGKILL. Its pods keep running.
    pub fn kill(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }

    /// Kills the agent if it is running, starts it again, and waits until it has reported its node.
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.command.spawn().unwrap();
        self.wait_for_heartbeat();
    }

    /// Waits for the agent's first heartbeat, which it sends only after it has reported its node.
    fn wait_for_heartbeat(&mut self) {
        wait_until("the agent", || {
            assert!(self.process.try_wait().unwrap().is_none(), "the agent has ended");
            let status = self.machine.cluster.ask("status");
            let components = status["components"].as_array().unwrap();
            components.iter().any(|component| component["pid"] == self.process.id())
        });
    }
}

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        self.kill();

        // Pods outlive their agent, and would outlive the test too.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Pods::open(&self.machine.path(&self.name)).unwrap().stop_all()).unwrap();

        if thread::panicking() {
            let log = self.machine.path(&format!("{}.log", self.name));
            eprintln!("the agent said:\n{}", fs::read_to_string(log).unwrap());
        }
    }
}

/// Returns the code of each finding, from a node's description or from `allot agent doctor`.
pub fn codes(findings: &Value) -> Vec<String> {
    column(findings, "code")
}
