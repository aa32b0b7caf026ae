//! The names, addresses and ports of the pods in a gang, a group of pods that start together.
//!
//! Every pod computes all of these from its own assignment, so the pods agree without talking to
//! each other. A pod is identified by its index within the workload. [`frameworks`] turns the
//! result into the variables that each framework expects.

mod frameworks;
pub mod overlay;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
};

use allot_bus_schemas::{Framework, Gang, GangNetwork};

use super::{launch::Launch, ports};

/// The ports that the frameworks conventionally use. A gang gets them when it has its own network.
const TENSORFLOW_AND_MPI_PORT: u32 = 2222;
const PYTORCH_PORT: u32 = 29_500;

/// A gang as one of its pods sees it.
pub struct Peers<'a> {
    launch: &'a Launch,
    gang: &'a Gang,
    /// This pod's index.
    index: u32,
}

impl<'a> Peers<'a> {
    /// Returns `None` for a pod that is not part of a gang.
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

    /// Returns the indexes of the pods with which the gang starts.
    fn initial_pods(&self) -> Range<u32> {
        self.gang.first..self.gang.first + self.gang.least_pods
    }

    fn workers(&self) -> Range<u32> {
        self.gang.first + u32::from(self.gang.has_head)..self.initial_pods().end
    }

    fn name(&self, index: u32) -> String {
        let assignment = &self.launch.assignment;
        format!("{}-{}", assignment.workload, assignment.pod_number - self.index + index)
    }

    fn host(&self, index: u32) -> IpAddr {
        if self.has_overlay() {
            return overlay::address(index).into();
        }
        let node_address = self.gang.nodes.get(&index).and_then(|address| address.parse().ok());
        match node_address {
            Some(address) if self.gang.most_pods > 1 => address,
            _ => Ipv4Addr::LOCALHOST.into(),
        }
    }

    fn port(&self, index: u32) -> u32 {
        if !self.has_overlay() {
            // Pods share their node's ports, so each derives its port from the gang's seed and its
            // own index.
            return ports::RANGE.start + (self.gang.seed + index) % ports::RANGE.len() as u32;
        }
        match self.gang.framework() {
            Framework::Tf | Framework::Mpi => TENSORFLOW_AND_MPI_PORT,
            _ => PYTORCH_PORT,
        }
    }

    fn address(&self, index: u32) -> String {
        SocketAddr::new(self.host(index), self.port(index) as u16).to_string()
    }

    /// Returns the port on which this pod will listen, if that is in the node's network.
    pub fn port_on_node(&self) -> Option<u32> {
        let listens = self.rank() == 0
            || matches!(self.gang.framework(), Framework::Tf | Framework::Mpi | Framework::Xgboost);
        if listens && !self.has_overlay() { Some(self.port(self.index)) } else { None }
    }

    /// Returns the entries for `/etc/hosts`. Only pods on an overlay (a private network) have
    /// addresses of their own.
    pub fn host_entries(&self) -> Vec<(String, IpAddr)> {
        if !self.has_overlay() {
            return Vec::new();
        }
        let possible_pods = self.gang.first..self.gang.first + self.gang.most_pods;
        possible_pods.map(|index| (self.name(index), self.host(index))).collect()
    }

    /// Returns MPI's host file. It lists workers by name, because by address `mpirun` would take
    /// two workers on one node for one host, and start both itself.
    pub fn host_file(&self) -> String {
        let host =
            |index| if index == self.gang.first { "localhost".into() } else { self.name(index) };
        self.workers().map(|index| format!("{} slots={}\n", host(index), self.gang.slots)).collect()
    }

    /// Returns the file that maps each name in the host file to an address. The starter, the small
    /// program that stands in for `ssh` under `mpirun`, reads it.
    pub fn address_file(&self) -> String {
        let line = |index| format!("{} {}\n", self.name(index), self.address(index));
        self.initial_pods().map(line).collect()
    }
}
