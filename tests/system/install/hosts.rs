//! Machines on one switch: the hosts `a`, `b` and `c`, the node `gpu`, and a `laptop` that can reach only port 443.

use std::{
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

const FURNISH: &str = r#"
    mount -t tmpfs none /run; cp -a /etc etc; mkdir -p etc/allot bin lib/allot; mount --bind etc /etc
    ln -s $ALLOT bin/allot; ln -s $NATS lib/allot/nats-server
    mount -t overlay -o lowerdir=$PWD/lib:/usr/lib none /usr/lib
    ip link add switch up type bridge
    number=0
    for host in a b c gpu laptop; do
        number=$((number + 1)); mkdir var-$host
        ip netns add $host; ip link add to-$host up master switch type veth peer name eth0 netns $host
        ip -n $host address add 192.0.2.$number/24 dev eth0; ip -n $host link set eth0 up; ip -n $host link set lo up
        echo 192.0.2.$number $host.test >> /etc/hosts
    done
    for number in 1 2 3; do echo 192.0.2.$number allot.test >> /etc/hosts; done
    echo multi on > /etc/host.conf
    ip netns exec laptop nft 'add table ip out; add chain ip out out { type filter hook output priority 0; }
                              add rule ip out out tcp dport != 443 reject'
"#;

pub struct Hosts(TempDir);

pub fn on_hosts(test: impl FnOnce(&Hosts) + Send) {
    in_namespaces(&["nft --version", "curl --version", "openssl version"], || {
        let hosts = Hosts(tempfile::tempdir().unwrap());
        let mut furnish = Command::new("sh");
        furnish
            .args(["-ec", FURNISH])
            .env("ALLOT", ALLOT)
            .env("NATS", allot_deploy::nats_server::find().unwrap());
        assert!(furnish.current_dir(hosts.path("")).status().unwrap().success());
        test(&hosts);
    });
}

impl Hosts {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Each host has its own `/etc/allot` and `/var/lib`.
    fn command(&self, host: &str, script: &str) -> Command {
        let own = format!("site/hosts/{host}.test");
        let script = format!(
            "mount --bind var-{host} /var/lib; [ ! -d {own} ] || mount --bind {own} /etc/allot\n{script}"
        );
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", host, "sh", "-ec", &script])
            .current_dir(self.path(""))
            .env_clear();
        command.env(
            "PATH",
            format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap()),
        );
        command.env("ALLOT_CONFIG", "site/admin.json");
        command
    }

    #[track_caller]
    pub fn sh(&self, host: &str, script: &str) -> String {
        let done = self.command(host, script).output().unwrap();
        assert!(done.status.success(), "{script}: {}", text(&done.stderr));
        text(&done.stdout).trim().to_owned()
    }

    /// As the administrator, from the laptop.
    pub fn try_ask(&self, line: &str) -> Option<Value> {
        let done = self.command("laptop", &format!("allot -o json {line}")).output().unwrap();
        eprint!("{}", text(&done.stderr));
        serde_json::from_slice(&done.stdout).ok()
    }

    pub fn start(&self, host: &str, line: &str) -> Background {
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.path(&format!("{host}.log")))
            .unwrap();
        Background(self.command(host, &format!("exec {line}")).stderr(log).spawn().unwrap())
    }

    /// Runs the unit's own command. A service is restarted as the unit says, and a server is the very process that is returned.
    pub fn unit(&self, host: &str, name: &str) -> Background {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("../deploy/systemd/allot-{name}.service"));
        let unit = fs::read_to_string(path).unwrap();
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        let again = format!("while :; do setpriv --pdeathsig KILL {line}; sleep 1; done");
        let script = if name == "bus" { format!("exec {line}") } else { again };
        self.start(host, &format!("sh -c '. /etc/allot/environment; {script}'"))
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(Pods::open(&self.path("agent")).unwrap().stop_all()).unwrap();
        for host in ["a", "b", "c", "gpu"].into_iter().filter(|_| thread::panicking()) {
            let said = fs::read_to_string(self.path(&format!("{host}.log"))).unwrap_or_default();
            let lines: Vec<_> =
                said.lines().filter(|line| !line.contains("trying to connect to route")).collect();
            eprintln!("{host} said:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
