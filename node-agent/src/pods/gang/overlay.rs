//! A network of one gang's own, over VXLAN.
//!
//! Each pod has a VXLAN device with an id of its own, and is told the node and the id of each peer. So there is no
//! broadcast, nothing is shared between the pods of a node, and all of it goes with the pod's namespace.

use std::{fs::File, net::Ipv4Addr, path::Path, time::Duration};

use allot_bus_schemas::Gang;
use anyhow::{Context, ensure};

use crate::{
    machine::programs::run_script,
    pods::{launch::Launch, network},
};

/// A bridge with one port. Linux hands a packet for a peer on the same node straight to that peer's device, still with the
/// sender's route, for which it is dropped there. A bridge takes the route off.
pub const INTERFACE: &str = "gang0";
const PORT: &str = "vxlan-gang";

/// Not VXLAN's usual one, which another network on the node may have opened with other options.
pub const UDP_PORT: u16 = 8471;

/// With IPv6 outside.
const OVERHEAD_BYTES: u32 = 70;

/// The kernel frees the id of a pod that has just gone only a little later.
const TRIES: u32 = 20;
const TRY_AGAIN: Duration = Duration::from_millis(100);

/// In the range that is set aside for benchmarks, which no real host should have.
pub fn address(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + index)
}

fn hardware_address(index: u32) -> String {
    format!("02:a1:10:70:{:02x}:{:02x}", index >> 8, index & 0xff)
}

fn id(gang: &Gang, index: u32) -> u32 {
    (gang.seed + index) % 0xff_ffff + 1
}

pub async fn join(launch: &Launch, gang: &Gang, namespace: &Path) -> anyhow::Result<()> {
    let index = launch.assignment.run.unwrap_or_default().index;
    let node = gang.nodes.get(&index).context("its node has no address")?;
    // Made from the node's namespace, so that its socket stays there.
    let device = format!(
        "link add {PORT} mtu {} netns {} type vxlan id {} local {node} dstport {UDP_PORT} nolearning\n",
        launch.mtu - OVERHEAD_BYTES,
        namespace.display(),
        id(gang, index),
    );
    let mut tries = 1;
    while let Err(error) = run("ip", &device) {
        ensure!(tries < TRIES, error);
        tries += 1;
        tokio::time::sleep(TRY_AGAIN).await;
    }
    let setup = format!(
        "link add {INTERFACE} address {} up type bridge\nlink set {PORT} master {INTERFACE} up\naddress add {}/16 dev {INTERFACE}\n",
        hardware_address(index),
        address(index),
    );
    network::within(File::open(namespace)?, move || run("ip", &setup)).await??;
    introduce(gang, index, namespace).await
}

/// It may be repeated, with the peers that the gang has then.
pub async fn introduce(gang: &Gang, own: u32, namespace: &Path) -> anyhow::Result<()> {
    let (mut neighbours, mut routes) = (String::new(), String::new());
    for (index, node) in
        gang.nodes.iter().filter(|(index, node)| **index != own && !node.is_empty())
    {
        let hardware = hardware_address(*index);
        neighbours += &format!(
            "neighbour replace {} lladdr {hardware} dev {INTERFACE} nud permanent\n",
            address(*index)
        );
        routes += &format!(
            "fdb replace {hardware} dev {PORT} self permanent dst {node} vni {}\n",
            id(gang, *index)
        );
    }
    network::within(File::open(namespace)?, move || {
        run("ip", &neighbours).and_then(|()| run("bridge", &routes))
    })
    .await?
}

fn run(program: &str, lines: &str) -> anyhow::Result<()> {
    run_script(program, &["-batch", "-"], lines)
}
