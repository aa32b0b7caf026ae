//! Isolation of pods that have network namespaces of their own.

use std::{fs, process::Command};

use serde_json::json;

use super::{fetch, serve};
use crate::system::{
    agent::{
        containers::{image, with_each_engine},
        machine::{Machine, NO_GPUS_OR_CONTAINERS, PODMAN, on_a_machine},
        tenants::tenants,
    },
    cluster::Background,
};

/// Prints the IPv4 address of the interface `$INTERFACE`.
const PRINT_ADDRESS: &str =
    "busybox ip -o -4 address show $INTERFACE | grep -oE '[0-9]+([.][0-9]+){3}' | head -n 1";

/// Returns a script that serves at each port, prints the pod's address, and keeps running.
fn serve_and_print_address(interface: &str, ports: &[&str]) -> String {
    let servers: Vec<_> = ports.iter().map(|port| serve(port)).collect();
    format!("{}; INTERFACE={interface}; {PRINT_ADDRESS}; wait", servers.join("\n"))
}

/// Starts a web server on the node itself, whose page is `node`.
fn start_node_service(machine: &Machine, port: u16) -> Background {
    machine.sh("mkdir -p www; echo node > www/index.html");
    machine.serve(port, &format!("busybox httpd -f -p {port} -h www"))
}

#[test]
fn a_container_reaches_only_what_is_published_or_opened_and_the_world_outside() {
    with_each_engine("--open-to-pods 7001", |machine, _| {
        let [ann, amy, bo] = tenants(machine);

        // The node gets an ordinary address and a link-local one. The network namespace `world`
        // stands for everything outside the cluster.
        machine.sh("ip address add 192.0.2.1/32 dev lo; ip address add 169.254.77.1/32 dev lo
                    ip netns add world; ip link add out type veth peer name eth0 netns world
                    ip address add 198.51.100.1/24 dev out; ip link set out up
                    ip -n world address add 198.51.100.2/24 dev eth0; ip -n world link set eth0 up
                    mkdir world; echo world > world/index.html");
        let _services = [7000, 7001].map(|port| start_node_service(machine, port));
        let mut world_server = Command::new("ip");
        world_server
            .args(["netns", "exec", "world", "busybox", "httpd", "-f", "-h"])
            .arg(machine.path("world"));
        let _world_server = Background(world_server.spawn().unwrap());

        // Ann's container listens at an undeclared port, a private one and a public one.
        let port_flags = "--port container=8001 --port container=8002,service-type=NodePort";
        let script = serve_and_print_address("eth0", &["8000", "8001", "8002"]);
        let (server, address) = ann.start(&image(&format!("server {port_flags}")), &script);
        let ports = &server["pods"][0]["ports"];
        let private_port = ports[0]["external"].to_string();
        let public_port = ports[1]["external"].to_string();
        let undeclared_in_pod = format!("{address}:8000");
        let private_in_pod = format!("{address}:8001");
        let (subnet, _) = address.rsplit_once('.').unwrap();
        let gateway = format!("{subnet}.1");

        // Another project's container reaches the public port, the node's port that the operator
        // has opened, and the world, and nothing else.
        let closed = fetch(&[
            &undeclared_in_pod,
            &private_in_pod,
            &format!("192.0.2.1:{private_port}"),
            &format!("{gateway}:7000"),
            "192.0.2.1:7000",
            "169.254.77.1:7000",
        ]);
        assert_eq!(bo.complete(&image("closed"), &closed), ["closed"; 6].join(" "));
        let open =
            fetch(&[&format!("192.0.2.1:{public_port}"), "192.0.2.1:7001", "198.51.100.2:80"]);
        assert_eq!(bo.complete(&image("open"), &open), "server node world");

        // The private port answers only its owner's processes on the same node.
        let from_node =
            fetch(&[&format!("127.0.0.1:{private_port}"), &undeclared_in_pod, &private_in_pod]);
        assert_eq!(ann.complete("owner", &from_node), "server closed server");
        assert_eq!(amy.complete("colleague", &from_node), "closed closed closed");
        let from_outside = fetch(&[
            &format!("198.51.100.1:{private_port}"),
            &format!("198.51.100.1:{public_port}"),
        ]);
        let answers = machine.sh(&format!("ip netns exec world sh -c '{from_outside}'"));
        assert_eq!(answers, "closed server");

        // The firewall rules are removed with the last pod.
        ann.person.ask("workload suspend server");
        machine.cluster.wait_for_phase("Stopped", "server");
        assert_eq!(machine.sh("nft list tables | grep allot || true"), "");
    });
}

#[test]
fn a_container_cannot_reach_another_node_and_no_pod_can_send_to_an_overlay() {
    on_a_machine(&[PODMAN.as_slice(), &["iptables --version"]].concat(), |machine| {
        machine.add_image("podman");
        let _agents = machine.two_nodes("--host-processes");
        let [ann, _, bo] = tenants(machine);

        // A host process on `n2` is reachable from the network, but not from a container on `n1`.
        machine.cluster.ask("node cordon n1");
        ann.start("server", &format!("{}; echo up; wait", serve("7000")));
        machine.cluster.ask("node uncordon n1");
        machine.cluster.ask("node cordon n2");
        assert_eq!(machine.sh(&fetch(&["192.0.2.2:7000"])), "server");
        assert_eq!(bo.complete(&image("visitor"), &fetch(&["192.0.2.2:7000"])), "closed");

        // Overlay networks, which connect a gang's pods across nodes, use UDP port 8471. Each pod
        // sends to that port and to 8472, at a machine that counts the packets. Those to 8472 must
        // arrive, which shows that the pod did send.
        machine.sh("nft 'add table ip count; \
                         add chain ip count in { type filter hook prerouting priority raw; }
                         add rule ip count in udp dport 8471 counter; \
                         add rule ip count in udp dport 8472 counter'");
        let send = "for port in 8471 8472; \
                    do busybox timeout 1 busybox tftp -g -r x 192.0.2.254 $port; \
                    done 2> /dev/null; true";
        let print_counts =
            "nft list table ip count | grep -oE 'packets [0-9]+' | cut -d' ' -f2 | xargs";
        let mut previous_counts = machine.sh(print_counts);
        for workload in [image("contained"), "on-host".into()] {
            bo.complete(&workload, send);
            let counts = machine.sh(print_counts);
            assert!(counts.starts_with("0 "), "{workload}: {counts}");
            assert_ne!(counts, previous_counts, "{workload}");
            previous_counts = counts;
        }
    });
}

#[test]
fn a_further_network_joins_the_pods_of_one_project_and_no_others() {
    on_a_machine(&["test -x /usr/lib/cni/bridge", "busybox true"], |machine| {
        let ipam = json!({
            "type": "host-local",
            "subnet": "203.0.113.0/24",
            "dataDir": machine.path("leases"),
        });
        let plugins = json!([{"type": "bridge", "bridge": "rail", "ipam": ipam}]);
        let network = json!({"cniVersion": "1.0.0", "name": "rail", "plugins": plugins});
        fs::write(machine.path("networks/rail.conflist"), network.to_string()).unwrap();
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let [ann, amy, bo] = tenants(machine);

        let attach = "--annotation k8s.v1.cni.cncf.io/networks=rail";
        let script = serve_and_print_address("net1", &["8000"]);
        let (_, address) = ann.start(&format!("server {attach}"), &script);

        let retry = format!("until busybox wget -qO- http://{address}:8000/; do :; done");
        assert_eq!(amy.complete(&format!("colleague {attach}"), &retry), "server");

        let target = format!("{address}:8000");
        let try_twice = fetch(&[&target, &target]);
        assert_eq!(bo.complete(&format!("stranger {attach}"), &try_twice), "closed closed");
    });
}
