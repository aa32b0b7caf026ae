//! A private network for one gang (a group of pods that start together), over VXLAN.
//!
//! Each pod has a VXLAN device with its own id (VNI), and is told the node and the id of each peer.
//! So there is no broadcast, the pods of a node share nothing, and everything disappears with the
//! pod's namespace.

use std::{fs::File, net::Ipv4Addr, path::Path, time::Duration};

use allot_bus_schemas::Gang;
use anyhow::{Context, ensure};

use crate::{
    machine::programs::run_script,
    pods::{launch::Launch, network},
};

/// The pod's interface, which is a bridge with the VXLAN device as its only port.
///
/// Linux hands a packet for a peer on the same node straight to that peer's device, with the
/// sender's route still attached, and then drops the packet because of that route. Passing through
/// a bridge clears the route.
pub const INTERFACE: &str = "gang0";
const VXLAN_DEVICE: &str = "vxlan-gang";

/// This is not VXLAN's standard port, which another network on the node may have opened with other
/// options.
pub const UDP_PORT: u16 = 8471;

/// What VXLAN adds to each packet when the nodes talk IPv6, which is the worse case.
const OVERHEAD_BYTES: u32 = 70;

/// Creating the device is retried, because the kernel frees the id of a pod that has just ended
/// only a little later.
const MAX_CREATE_TRIES: u32 = 20;
const CREATE_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Returns a pod's address. It is in the range that is reserved for benchmarks, which no real host
/// should use.
pub fn address(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + index)
}

fn hardware_address(index: u32) -> String {
    format!("02:a1:10:70:{:02x}:{:02x}", index >> 8, index & 0xff)
}

/// Returns a nonzero id of 24 bits.
fn vxlan_id(gang: &Gang, index: u32) -> u32 {
    (gang.seed + index) % 0xff_ffff + 1
}

/// Creates the overlay's devices in the pod's namespace.
pub async fn join(launch: &Launch, gang: &Gang, namespace: &Path) -> anyhow::Result<()> {
    let index = launch.assignment.run.unwrap_or_default().index;
    let node = gang.nodes.get(&index).context("its node has no address")?;
    // The device is created from the node's namespace, so that its UDP socket stays there.
    let device = format!(
        "link add {VXLAN_DEVICE} mtu {} netns {} \
         type vxlan id {} local {node} dstport {UDP_PORT} nolearning\n",
        launch.mtu - OVERHEAD_BYTES,
        namespace.display(),
        vxlan_id(gang, index),
    );
    let mut tries = 1;
    while let Err(error) = run_batch("ip", &device) {
        ensure!(tries < MAX_CREATE_TRIES, error);
        tries += 1;
        tokio::time::sleep(CREATE_RETRY_INTERVAL).await;
    }
    let setup = format!(
        "link add {INTERFACE} address {} up type bridge\n\
         link set {VXLAN_DEVICE} master {INTERFACE} up\n\
         address add {}/16 dev {INTERFACE}\n",
        hardware_address(index),
        address(index),
    );
    network::within(File::open(namespace)?, move || run_batch("ip", &setup)).await??;
    introduce(gang, index, namespace).await
}

/// Tells a pod's namespace where its peers are. It is called again whenever the peers change.
pub async fn introduce(gang: &Gang, pod_index: u32, namespace: &Path) -> anyhow::Result<()> {
    let mut neighbours = String::new();
    let mut forwarding = String::new();
    for (&peer, node) in &gang.nodes {
        if peer == pod_index || node.is_empty() {
            continue;
        }
        let ip = address(peer);
        let mac = hardware_address(peer);
        let id = vxlan_id(gang, peer);
        neighbours +=
            &format!("neighbour replace {ip} lladdr {mac} dev {INTERFACE} nud permanent\n");
        forwarding +=
            &format!("fdb replace {mac} dev {VXLAN_DEVICE} self permanent dst {node} vni {id}\n");
    }
    network::within(File::open(namespace)?, move || {
        run_batch("ip", &neighbours)?;
        run_batch("bridge", &forwarding)
    })
    .await?
}

fn run_batch(program: &str, lines: &str) -> anyhow::Result<()> {
    run_script(program, &["-batch", "-"], lines)
}
