//! A small network of simulated machines, each in a network namespace, on one bridge.
//!
//! | Machine | Address | Purpose |
//! |---|---|---|
//! | `a`, `b`, `c` | 192.0.2.1 to 192.0.2.3 | Control-plane hosts. `allot.test` names all three |
//! | `gpu` | 192.0.2.4 | A node |
//! | `laptop` | 192.0.2.5 | A user's machine, whose firewall allows TCP only to port 443 |
//!
//! Each machine is also named `MACHINE.test`. All of them work in the same temporary folder.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use allot_node_agent::Pods;
use serde_json::Value;
use tempfile::TempDir;

use crate::system::{
    cluster::{ALLOT, Background, text},
    tools::in_namespaces,
};

/// This script installs the binaries where the systemd units expect them, and builds the network.
///
/// It first mounts over `/run`, `/etc` and `/usr/lib`, so its changes stay within the test's mount
/// namespace.
const SET_UP_SCRIPT: &str = "
    mount -t tmpfs none /run; cp -a /etc etc; mkdir -p etc/allot bin lib/allot; \
        mount --bind etc /etc
    ln -s $ALLOT bin/allot; ln -s $NATS lib/allot/nats-server
    mount -t overlay -o lowerdir=$PWD/lib:/usr/lib none /usr/lib
    ip link add switch up type bridge
    number=0
    for host in a b c gpu laptop; do
        number=$((number + 1)); mkdir var-$host
        ip netns add $host; \
            ip link add to-$host up master switch type veth peer name eth0 netns $host
        ip -n $host address add 192.0.2.$number/24 dev eth0; \
            ip -n $host link set eth0 up; ip -n $host link set lo up
        echo 192.0.2.$number $host.test >> /etc/hosts
    done
    for number in 1 2 3; do echo 192.0.2.$number allot.test >> /etc/hosts; done
    echo multi on > /etc/host.conf
    ip netns exec laptop nft 'add table ip out; \
                              add chain ip out out { type filter hook output priority 0; }
                              add rule ip out out tcp dport != 443 reject'
";

/// The machines of one test. Dropping this stops the node's pods.
pub struct Hosts {
    folder: TempDir,
}

/// Sets up the machines and runs the test. It is skipped without root or the tools that it needs.
pub fn on_hosts(test: impl FnOnce(&Hosts) + Send) {
    in_namespaces(&["nft --version", "curl --version", "openssl version"], || {
        let hosts = Hosts { folder: tempfile::tempdir().unwrap() };
        let status = Command::new("sh")
            .args(["-ec", SET_UP_SCRIPT])
            .env("ALLOT", ALLOT)
            .env("NATS", allot_deploy::nats_server::find().unwrap())
            .current_dir(hosts.path(""))
            .status()
            .unwrap();
        assert!(status.success());
        test(&hosts);
    });
}

/// Returns the command line that a systemd unit runs.
pub fn exec_start(unit: &str) -> &str {
    unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap()
}

impl Hosts {
    /// Returns the path of a file in the folder that all machines share.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Builds the command that runs a script on a machine, with the administrator's credentials.
    ///
    /// Each machine has its own `/var/lib`. If `allot init` wrote a folder for the machine, that
    /// folder is its `/etc/allot`.
    fn command(&self, host: &str, script: &str) -> Command {
        let config_folder = format!("site/hosts/{host}.test");
        let script = format!(
            "mount --bind var-{host} /var/lib; \
             [ ! -d {config_folder} ] || mount --bind {config_folder} /etc/allot\n\
             {script}"
        );
        let search_path = format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap());
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", host, "sh", "-ec", &script])
            .current_dir(self.path(""))
            .env_clear()
            .env("PATH", search_path)
            .env("ALLOT_CONFIG", "site/admin.json");
        command
    }

    /// Runs a script on a machine, and returns its trimmed output. The script must succeed.
    #[track_caller]
    pub fn sh(&self, host: &str, script: &str) -> String {
        let output = self.command(host, script).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
        text(&output.stdout).trim().to_owned()
    }

    /// Runs an `allot` command on the laptop as the administrator. Returns its JSON output, or
    /// `None` if it printed none, as happens while the cluster is unreachable.
    pub fn try_ask(&self, line: &str) -> Option<Value> {
        let output = self.command("laptop", &format!("allot -o json {line}")).output().unwrap();
        eprint!("{}", text(&output.stderr));
        serde_json::from_slice(&output.stdout).ok()
    }

    /// Starts a program on a machine. Its standard error is appended to `MACHINE.log`.
    pub fn start(&self, host: &str, line: &str) -> Background {
        let log = File::options().append(true).create(true).open(self.log_path(host)).unwrap();
        Background(self.command(host, &format!("exec {line}")).stderr(log).spawn().unwrap())
    }

    /// Starts the command of the packaged unit `allot-NAME.service`.
    ///
    /// Allot's services run in a loop that restarts them, as systemd would. The bus is not put in
    /// such a loop, so that the returned process is the NATS server itself, and a test can signal
    /// it.
    pub fn start_unit(&self, host: &str, name: &str) -> Background {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("../deploy/systemd/allot-{name}.service"));
        let unit = fs::read_to_string(path).unwrap();
        let line = exec_start(&unit);
        let script = if name == "bus" {
            format!("exec {line}")
        } else {
            format!("while :; do setpriv --pdeathsig KILL {line}; sleep 1; done")
        };
        self.start(host, &format!("sh -c '. /etc/allot/environment; {script}'"))
    }

    fn log_path(&self, host: &str) -> PathBuf {
        self.path(&format!("{host}.log"))
    }

    /// Prints the end of a machine's log, without the bus's many attempts to reach its peers.
    fn print_log_tail(&self, host: &str) {
        // A machine on which nothing was started has no log.
        let log = fs::read_to_string(self.log_path(host)).unwrap_or_default();
        let lines: Vec<_> =
            log.lines().filter(|line| !line.contains("trying to connect to route")).collect();
        let tail = &lines[lines.len().saturating_sub(40)..];
        eprintln!("{host} said:\n{}", tail.join("\n"));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Pods outlive their agent, so killing the agent does not stop them.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Pods::open(&self.path("agent")).unwrap().stop_all()).unwrap();
        if thread::panicking() {
            for host in ["a", "b", "c", "gpu"] {
                self.print_log_tail(host);
            }
        }
    }
}
