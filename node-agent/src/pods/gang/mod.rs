//! Where a pod's peers are, and how each framework is told so.

pub mod overlay;

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
};

use allot_bus_schemas::{Framework, Gang, GangNetwork};
use serde_json::json;

use super::{launch::Launch, ports};

pub struct Peers<'a> {
    launch: &'a Launch,
    gang: &'a Gang,
    index: u32,
}

impl<'a> Peers<'a> {
    pub fn of(launch: &'a Launch) -> Option<Self> {
        Some(Self {
            launch,
            gang: launch.assignment.gang.as_ref()?,
            index: launch.assignment.run?.index,
        })
    }

    pub fn is_mpi(&self) -> bool {
        self.gang.framework() == Framework::Mpi
    }

    pub fn rank(&self) -> u32 {
        self.index - self.gang.first
    }

    fn has_overlay(&self) -> bool {
        self.gang.network() == GangNetwork::Overlay
    }

    /// Those that it starts with.
    fn all(&self) -> Range<u32> {
        self.gang.first..self.gang.first + self.gang.least_pods
    }

    fn workers(&self) -> Range<u32> {
        self.gang.first + u32::from(self.gang.has_head)..self.all().end
    }

    fn name(&self, index: u32) -> String {
        let own = &self.launch.assignment;
        format!("{}-{}", own.workload, own.pod_number - self.index + index)
    }

    fn host(&self, index: u32) -> IpAddr {
        let of_node = self
            .gang
            .nodes
            .get(&index)
            .filter(|_| self.gang.most_pods > 1)
            .and_then(|own| own.parse().ok());
        if self.has_overlay() {
            overlay::address(index).into()
        } else {
            of_node.unwrap_or(Ipv4Addr::LOCALHOST.into())
        }
    }

    /// On a network of its own a gang has its framework's usual one.
    fn port(&self, index: u32) -> u32 {
        match self.gang.framework() {
            _ if !self.has_overlay() => {
                ports::RANGE.start + (self.gang.seed + index) % ports::RANGE.len() as u32
            }
            Framework::Tf | Framework::Mpi => 2222,
            _ => 29_500,
        }
    }

    fn address(&self, index: u32) -> String {
        SocketAddr::new(self.host(index), self.port(index) as u16).to_string()
    }

    /// The one that this pod will listen on, if that is in the node's network.
    pub fn port_on_node(&self) -> Option<u32> {
        let listens = self.rank() == 0
            || matches!(self.gang.framework(), Framework::Tf | Framework::Mpi | Framework::Xgboost);
        (listens && !self.has_overlay()).then(|| self.port(self.index))
    }

    /// For `/etc/hosts`.
    pub fn names(&self) -> impl Iterator<Item = (String, IpAddr)> {
        (self.gang.first..self.gang.first + self.gang.most_pods)
            .filter(|_| self.has_overlay())
            .map(|index| (self.name(index), self.host(index)))
    }

    /// By name, since `mpirun` would take two workers on one node for one host, and start both itself.
    pub fn host_file(&self) -> String {
        let host =
            |index| if index == self.gang.first { "localhost".into() } else { self.name(index) };
        self.workers().map(|index| format!("{} slots={}\n", host(index), self.gang.slots)).collect()
    }

    pub fn address_file(&self) -> String {
        self.all().map(|index| format!("{} {}\n", self.name(index), self.address(index))).collect()
    }

    /// `path` gives that of one of the starter's files.
    pub fn variables(&self, path: impl Fn(&str) -> String) -> Vec<(&'static str, String)> {
        let (first, rank, size) =
            (self.gang.first, self.rank().to_string(), self.gang.least_pods.to_string());
        let (host, port) = (self.host(first).to_string(), self.port(first).to_string());
        let mut all = Vec::new();
        let mut set = |names: &[&'static str], value: &str| {
            all.extend(names.iter().map(|name| (*name, value.to_owned())))
        };
        let interface =
            if self.has_overlay() { overlay::INTERFACE } else { &self.launch.interface };
        let has_interface = !interface.is_empty() && self.gang.most_pods > 1;
        if has_interface {
            set(&["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"], interface);
        }
        set(&["MASTER_ADDR"], &host);
        if !self.is_mpi() {
            set(&["MASTER_PORT"], &port);
            set(&["RANK"], &rank);
            set(&["WORLD_SIZE"], &size);
        }
        match self.gang.framework() {
            Framework::Unspecified => {
                set(&["LWS_LEADER_ADDRESS"], &host);
                set(&["LWS_WORKER_INDEX"], &rank);
                set(&["LWS_GROUP_SIZE"], &size);
            }
            Framework::Pytorch => {
                set(&["PYTHONUNBUFFERED"], "1");
                set(&["PET_NPROC_PER_NODE"], &self.gang.slots.to_string());
                set(&["PET_LOCAL_ADDR"], &self.host(self.index).to_string());
                if self.gang.most_pods > self.gang.least_pods {
                    set(&["PET_NNODES"], &format!("{size}:{}", self.gang.most_pods));
                    set(&["PET_RDZV_BACKEND"], "c10d");
                    set(&["PET_RDZV_ENDPOINT"], &self.address(first));
                    set(&["PET_RDZV_ID"], &self.launch.assignment.workload);
                    set(
                        &["PET_RDZV_CONF"],
                        &format!("is_host={},read_timeout=1800", u8::from(self.rank() == 0)),
                    );
                    // To the others, each worker that is taken away is a failure.
                    set(&["PET_MAX_RESTARTS"], "100");
                    // With a shared store, a worker that joins later waits for an address that is never written again.
                    set(&["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"], "1");
                } else {
                    set(&["PET_NNODES"], &size);
                    set(&["PET_NODE_RANK"], &rank);
                    set(&["PET_MASTER_ADDR"], &host);
                    set(&["PET_MASTER_PORT"], &port);
                }
            }
            Framework::Tf => set(&["TF_CONFIG"], &self.tensorflow_config()),
            Framework::Jax => {
                set(&["JAX_COORDINATOR_ADDRESS"], &self.address(first));
                set(&["COORDINATOR_ADDRESS"], &host);
                set(&["COORDINATOR_PORT"], &port);
                set(&["JAX_NUM_PROCESSES", "NUM_PROCESSES"], &size);
                set(&["JAX_PROCESS_ID", "PROCESS_ID"], &rank);
            }
            Framework::Xgboost => {
                set(&["DMLC_TRACKER_URI"], &host);
                set(&["DMLC_TRACKER_PORT"], &port);
                set(&["DMLC_TASK_ID"], &rank);
                set(&["DMLC_NUM_WORKER"], &(self.gang.least_pods * self.gang.slots).to_string());
                set(&["WORKER_PORT"], &self.port(self.index).to_string());
                set(
                    &["WORKER_ADDRS"],
                    &self
                        .workers()
                        .map(|index| self.host(index).to_string())
                        .collect::<Vec<_>>()
                        .join(","),
                );
            }
            Framework::Mpi => {
                // Open MPI 4's names, and then those of 5.
                set(
                    &["OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"],
                    &path("hostfile"),
                );
                set(&["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"], &path("gang-shell"));
                set(&["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1");
                set(&["ALLOT_GANG_PEERS"], &path("peers"));
                if has_interface {
                    set(&["OMPI_MCA_btl_tcp_if_include"], interface);
                }
                // It tells hosts apart by name, so two workers on one would mix up their ranks' shared memory and groups.
                if self.workers().map(|index| self.host(index)).collect::<BTreeSet<_>>().len()
                    < self.workers().len()
                {
                    set(&["OMPI_MCA_btl"], "^sm,vader");
                    set(&["OMPI_MCA_coll"], "^han");
                }
                // Its daemons refuse to be kept to loopback.
                if has_interface && interface != "lo" {
                    set(&["OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"], interface);
                }
            }
        }
        all
    }

    fn tensorflow_config(&self) -> String {
        let mut cluster =
            json!({"worker": self.workers().map(|index| self.address(index)).collect::<Vec<_>>()});
        if self.gang.has_head {
            cluster["chief"] = json!([self.address(self.gang.first)]);
        }
        let task = match self.index.checked_sub(self.workers().start) {
            Some(index) => json!({"type": "worker", "index": index}),
            None => json!({"type": "chief", "index": 0}),
        };
        json!({"cluster": cluster, "task": task, "environment": "cloud"}).to_string()
    }
}
