//! The command lines of a local cluster's processes. The services and agents are the same
//! subcommands of `allot` that production runs.

use std::{collections::BTreeSet, ffi::OsString, io, path::Path};

use super::{
    nodes::Nodes,
    setup::{Setup, replica_name},
    supervisor::Child,
};

/// Builds a list of arguments from a mix of strings and paths.
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$(OsString::from($argument)),*] };
}

fn start_subcommand(name: &str, arguments: Vec<OsString>) -> io::Result<Child> {
    Child::start(name, &std::env::current_exe()?, arguments)
}

pub fn start_nats(setup: &Setup, program: &Path, replica: usize) -> io::Result<Child> {
    let config = setup.layout.replica_config("bus", replica, "conf");
    Child::start(&replica_name("bus", replica), program, arguments!["--config", config])
}

pub fn start_control(setup: &Setup, replica: usize, restore_admin: bool) -> io::Result<Child> {
    let layout = &setup.layout;
    let snapshots = layout.of_replica("projections", replica).join("snapshots");
    let mut flags =
        arguments!["--dir", layout.of_replica("control", replica), "--snapshots", snapshots];
    if restore_admin {
        flags.push("--restore-admin".into());
    }
    start_service("control", replica, &layout.replica_config("control", replica, "json"), flags)
}

pub fn start_projections(setup: &Setup, replica: usize) -> io::Result<Child> {
    let config = setup.layout.replica_config("projections", replica, "json");
    let flags = arguments!["--dir", setup.layout.of_replica("projections", replica)];
    start_service("projections", replica, &config, flags)
}

pub fn start_gateway(setup: &Setup, replica: usize) -> io::Result<Child> {
    let servers = &setup.record.servers;
    let mut flags = arguments!["--listen", format!("127.0.0.1:{}", setup.record.gateway_port)];
    for ports in servers {
        flags.push(format!("--bus-websocket=ws://127.0.0.1:{}", ports.websockets).into());
    }
    if servers.len() > 1 {
        flags.push("--share-port".into());
    }
    start_service("gateway", replica, &setup.layout.config("gateway.json"), flags)
}

fn start_service(
    service: &str,
    replica: usize,
    config: &Path,
    flags: Vec<OsString>,
) -> io::Result<Child> {
    let name = replica_name(service, replica);
    let mut arguments = arguments![service, "--config", config, "--name", &name];
    arguments.extend(flags);
    start_subcommand(&name, arguments)
}

/// Starts one process for each node, or a single process for all nodes if they are hollow, which
/// means that they only pretend to run pods.
pub fn start_agents(setup: &Setup, trusted_users: &BTreeSet<String>) -> io::Result<Vec<Child>> {
    let layout = &setup.layout;
    let nodes = setup.record.nodes;
    if let Nodes::Simulated { gpus, hollow: true, .. } = nodes {
        let configs = layout.config("hollow-agents.json");
        let mut arguments =
            arguments!["hollow-agents", "--configs", configs, "--gpus", gpus.to_string()];
        if setup.hollow_nodes_send_samples {
            arguments.push("--samples".into());
        }
        return Ok(vec![start_subcommand("the hollow agents", arguments)?]);
    }
    let mut agents = Vec::new();
    for name in nodes.names() {
        let mut arguments = arguments![
            "agent",
            "--image-records",
            layout.config("images"),
            "--publish-address=127.0.0.1",
            format!("--storage-class=local={}", layout.volumes().display()),
            "--config",
            layout.agent_config(&name),
            "--dir",
            layout.node(&name)
        ];
        for user in trusted_users {
            arguments.push(format!("--trust={user}").into());
        }
        if let Nodes::Simulated { gpus, .. } = nodes {
            arguments.extend(arguments!["--simulate-gpus", gpus.to_string()]);
        }
        agents.push(start_subcommand(&format!("the agent of {name}"), arguments)?);
    }
    Ok(agents)
}
