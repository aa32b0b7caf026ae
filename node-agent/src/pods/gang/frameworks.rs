//! The environment variables by which each framework finds the other pods of its gang, the group of
//! pods that start together.

use std::collections::BTreeSet;

use allot_bus_schemas::Framework;
use serde_json::json;

use super::{Peers, overlay};

#[derive(Default)]
struct Variables(Vec<(&'static str, String)>);

impl Variables {
    fn set(&mut self, name: &'static str, value: impl ToString) {
        self.0.push((name, value.to_string()));
    }
}

impl Peers<'_> {
    /// Returns this pod's variables. `path_of` gives the path at which the pod sees a file that the
    /// agent provides, such as MPI's host file.
    pub fn variables(&self, path_of: impl Fn(&str) -> String) -> Vec<(&'static str, String)> {
        let mut variables = Variables::default();
        if let Some(interface) = self.interface() {
            variables.set("GLOO_SOCKET_IFNAME", interface);
            variables.set("NCCL_SOCKET_IFNAME", interface);
            variables.set("TP_SOCKET_IFNAME", interface);
        }
        variables.set("MASTER_ADDR", self.host(self.gang.first));
        if !self.is_mpi() {
            variables.set("MASTER_PORT", self.port(self.gang.first));
            variables.set("RANK", self.rank());
            variables.set("WORLD_SIZE", self.gang.least_pods);
        }
        match self.gang.framework() {
            Framework::Unspecified => self.add_leader_worker_set(&mut variables),
            Framework::Pytorch => self.add_pytorch(&mut variables),
            Framework::Tf => variables.set("TF_CONFIG", self.tensorflow_config()),
            Framework::Jax => self.add_jax(&mut variables),
            Framework::Xgboost => self.add_xgboost(&mut variables),
            Framework::Mpi => self.add_mpi(&mut variables, path_of),
        }
        variables.0
    }

    /// Returns the network interface that leads to the peers, if there can be any and it is known.
    fn interface(&self) -> Option<&str> {
        let name = if self.has_overlay() { overlay::INTERFACE } else { &self.launch.interface };
        if name.is_empty() || self.gang.most_pods <= 1 { None } else { Some(name) }
    }

    /// A gang without a framework gets the variables of Kubernetes's LeaderWorkerSet.
    fn add_leader_worker_set(&self, variables: &mut Variables) {
        variables.set("LWS_LEADER_ADDRESS", self.host(self.gang.first));
        variables.set("LWS_WORKER_INDEX", self.rank());
        variables.set("LWS_GROUP_SIZE", self.gang.least_pods);
    }

    /// `torchrun` reads each of its options from a variable that starts with `PET_`.
    fn add_pytorch(&self, variables: &mut Variables) {
        let gang = self.gang;
        variables.set("PYTHONUNBUFFERED", 1);
        variables.set("PET_NPROC_PER_NODE", gang.slots);
        variables.set("PET_LOCAL_ADDR", self.host(self.index));
        let is_elastic = gang.most_pods > gang.least_pods;
        if !is_elastic {
            variables.set("PET_NNODES", gang.least_pods);
            variables.set("PET_NODE_RANK", self.rank());
            variables.set("PET_MASTER_ADDR", self.host(gang.first));
            variables.set("PET_MASTER_PORT", self.port(gang.first));
            return;
        }
        variables.set("PET_NNODES", format!("{}:{}", gang.least_pods, gang.most_pods));
        variables.set("PET_RDZV_BACKEND", "c10d");
        variables.set("PET_RDZV_ENDPOINT", self.address(gang.first));
        variables.set("PET_RDZV_ID", &self.launch.assignment.workload);
        let is_host = u8::from(self.rank() == 0);
        variables.set("PET_RDZV_CONF", format!("is_host={is_host},read_timeout=1800"));
        // The remaining workers count each worker that the scheduler takes away as a failure, and
        // restart.
        variables.set("PET_MAX_RESTARTS", 100);
        // With a shared store, a worker that joins later waits for an address that is never written
        // again.
        variables.set("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", 1);
    }

    fn tensorflow_config(&self) -> String {
        let workers: Vec<_> = self.workers().map(|index| self.address(index)).collect();
        let mut cluster = json!({"worker": workers});
        if self.gang.has_head {
            cluster["chief"] = json!([self.address(self.gang.first)]);
        }
        let task = match self.index.checked_sub(self.workers().start) {
            Some(index) => json!({"type": "worker", "index": index}),
            None => json!({"type": "chief", "index": 0}),
        };
        json!({"cluster": cluster, "task": task, "environment": "cloud"}).to_string()
    }

    fn add_jax(&self, variables: &mut Variables) {
        let gang = self.gang;
        variables.set("JAX_COORDINATOR_ADDRESS", self.address(gang.first));
        variables.set("JAX_NUM_PROCESSES", gang.least_pods);
        variables.set("JAX_PROCESS_ID", self.rank());
        variables.set("COORDINATOR_ADDRESS", self.host(gang.first));
        variables.set("COORDINATOR_PORT", self.port(gang.first));
        variables.set("NUM_PROCESSES", gang.least_pods);
        variables.set("PROCESS_ID", self.rank());
    }

    fn add_xgboost(&self, variables: &mut Variables) {
        let gang = self.gang;
        variables.set("DMLC_TRACKER_URI", self.host(gang.first));
        variables.set("DMLC_TRACKER_PORT", self.port(gang.first));
        variables.set("DMLC_TASK_ID", self.rank());
        variables.set("DMLC_NUM_WORKER", gang.least_pods * gang.slots);
        variables.set("WORKER_PORT", self.port(self.index));
        let hosts: Vec<_> = self.workers().map(|index| self.host(index).to_string()).collect();
        variables.set("WORKER_ADDRS", hosts.join(","));
    }

    /// Where a setting is given twice, `OMPI_` is for Open MPI 4 and `PRTE_` for Open MPI 5.
    fn add_mpi(&self, variables: &mut Variables, path_of: impl Fn(&str) -> String) {
        variables.set("OMPI_MCA_orte_default_hostfile", path_of("hostfile"));
        variables.set("PRTE_MCA_prte_default_hostfile", path_of("hostfile"));
        variables.set("OMPI_MCA_plm_rsh_agent", path_of("gang-shell"));
        variables.set("PRTE_MCA_plm_ssh_agent", path_of("gang-shell"));
        variables.set("OMPI_ALLOW_RUN_AS_ROOT", 1);
        variables.set("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1);
        variables.set("ALLOT_GANG_PEERS", path_of("peers"));
        if let Some(interface) = self.interface() {
            variables.set("OMPI_MCA_btl_tcp_if_include", interface);
            // Open MPI's daemons refuse to be restricted to loopback.
            if interface != "lo" {
                variables.set("OMPI_MCA_oob_tcp_if_include", interface);
                variables.set("PRTE_MCA_prte_if_include", interface);
            }
        }
        // Open MPI tells hosts apart by name, so two workers on one host would mix up their ranks'
        // shared memory and groups.
        let hosts: BTreeSet<_> = self.workers().map(|index| self.host(index)).collect();
        if hosts.len() < self.workers().len() {
            variables.set("OMPI_MCA_btl", "^sm,vader");
            variables.set("OMPI_MCA_coll", "^han");
        }
    }
}
