//! Connecting to a pod's ports, for its URLs, its probe and `port-forward`.
//!
//! In a network namespace of the pod's own, whatever listens is the pod's. On the node's network it
//! may be anyone's, so a connection counts only if one of the pod's processes has held the
//! listening socket both before and after it was made.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    path::PathBuf,
    sync::Mutex,
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use nix::{
    sched::{CloneFlags, setns},
    unistd::{Pid, Uid, setfsuid},
};
use procfs::{FromBufReadSI, net::TcpNetEntries};

use super::tree::{self, Table};
use crate::lock;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";

/// Where a pod's listening sockets are.
pub enum Listeners {
    InNamespace(File),
    OnNode {
        processes: Processes,
        /// The pod's firewall admits only connections of this user.
        uid: u32,
        /// The sockets that were last found, by port.
        known: Mutex<BTreeMap<u16, Listener>>,
    },
}

/// How to find the processes of a pod on the node's network.
pub enum Processes {
    /// The descendants of this process, the pod's supervising shim, for a pod that runs as host
    /// processes.
    BeneathShim,
    /// The processes in the PID namespace whose `/proc/PID/ns/pid` links have this target.
    InContainer(PathBuf),
}

/// A listening socket that one of the pod's processes holds.
#[derive(Clone)]
pub struct Listener {
    /// The loopback address that leads to it.
    address: IpAddr,
    /// The path in `/proc` of the process's descriptor.
    descriptor: PathBuf,
    /// What that descriptor linked to when it was found, which identifies the socket.
    socket: PathBuf,
}

impl Listeners {
    pub fn on_node(processes: Processes, uid: u32) -> Self {
        Self::OnNode { processes, uid, known: Mutex::default() }
    }

    /// Runs `talk` with the address of the pod's port, and fails if anyone but the pod may have
    /// answered. It blocks.
    pub fn reach<T: Send>(
        &self,
        port: u32,
        talk: impl Fn(SocketAddr) -> anyhow::Result<T> + Sync,
    ) -> anyhow::Result<T> {
        let port = u16::try_from(port)?;
        let enter_and_talk = || match self {
            Self::InNamespace(namespace) => {
                setns(namespace, CloneFlags::CLONE_NEWNET)
                    .context("entering its network takes root")?;
                let [v4, v6] = LOOPBACK.map(|address| SocketAddr::new(address, port));
                talk(v4).or_else(|error| talk(v6).map_err(|_| error))
            }
            Self::OnNode { processes, uid, known } => {
                let cached = lock(known).get(&port).cloned().filter(Listener::is_held);
                let listener = cached.or_else(|| Listener::find(processes, port));
                let listener = listener.context("none of the pod's processes listens there")?;
                lock(known).insert(port, listener.clone());
                // A socket belongs to the file system UID of the thread that opens it.
                let shim_uid = setfsuid(Uid::from_raw(*uid));
                let outcome = talk(SocketAddr::new(listener.address, port));
                setfsuid(shim_uid);
                ensure!(listener.is_held(), "the pod has just stopped listening there");
                outcome
            }
        };
        // This takes a new thread, since a thread that has entered a namespace stays there.
        thread::scope(|scope| scope.spawn(enter_and_talk).join())
            .map_err(|_| anyhow!("its thread failed"))?
    }

    pub fn connect(&self, port: u32, timeout: Duration) -> anyhow::Result<TcpStream> {
        self.reach(port, |address| Ok(TcpStream::connect_timeout(&address, timeout)?))
    }
}

impl Processes {
    fn list(&self) -> Vec<Pid> {
        match self {
            Self::BeneathShim => {
                let members = Table::read(&mut HashSet::new()).members(Pid::this().as_raw(), false);
                members.into_iter().map(|member| member.pid).collect()
            }
            Self::InContainer(namespace) => {
                let is_inside = |pid: &i32| {
                    fs::read_link(format!("/proc/{pid}/ns/pid"))
                        .is_ok_and(|link| link == *namespace)
                };
                tree::all_pids().filter(is_inside).map(Pid::from_raw).collect()
            }
        }
    }
}

impl Listener {
    fn is_held(&self) -> bool {
        fs::read_link(&self.descriptor).is_ok_and(|socket| socket == self.socket)
    }

    fn find(processes: &Processes, port: u16) -> Option<Self> {
        let mut sockets = BTreeMap::new();
        // A machine without IPv6 has no second table.
        let tables = ["tcp", "tcp6"].into_iter().filter_map(|table| listening_in(table).ok());
        for entry in tables.flat_map(|table| table.0) {
            let bound = entry.local_address.ip().to_canonical();
            let loopback = LOOPBACK[usize::from(bound.is_ipv6())];
            if entry.local_address.port() == port && (bound.is_unspecified() || bound == loopback) {
                sockets.insert(PathBuf::from(format!("socket:[{}]", entry.inode)), loopback);
            }
        }
        if sockets.is_empty() {
            return None;
        }
        let descriptors =
            processes.list().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
        descriptors.flatten().flatten().find_map(|entry| {
            let socket = fs::read_link(entry.path()).ok()?;
            Some(Self { address: *sockets.get(&socket)?, descriptor: entry.path(), socket })
        })
    }
}

/// Reads the listening sockets from a table in `/proc/net`. They come first in it, so the many
/// connections of a busy node are not read.
fn listening_in(table: &str) -> anyhow::Result<TcpNetEntries> {
    let lines =
        BufReader::new(File::open(format!("/proc/net/{table}"))?).lines().map_while(io::Result::ok);
    // The fourth column is the state, which the header line calls `st`.
    let is_wanted =
        |line: &String| matches!(line.split_whitespace().nth(3), Some("st" | LISTENING));
    let text: Vec<_> = lines.take_while(is_wanted).collect();
    Ok(TcpNetEntries::from_buf_read(text.join("\n").as_bytes(), procfs::current_system_info())?)
}
