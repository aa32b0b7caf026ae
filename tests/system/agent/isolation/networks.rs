//! Pods that have networks of their own.

use std::fs;

use serde_json::json;

use super::{serve, visit};
use crate::system::{
    agent::{
        containers::{image, with_each_engine},
        machine::{Machine, PODMAN, on_a_machine},
        tenants::tenants,
    },
    cluster::Background,
};

const ADDRESS: &str =
    "busybox ip -o -4 address show $INTERFACE | grep -oE '[0-9]+([.][0-9]+){3}' | head -n 1";

fn serve_and_tell_address(interface: &str, ports: &[&str]) -> String {
    let servers: Vec<_> = ports.iter().map(|port| serve(port)).collect();
    format!("{}; INTERFACE={interface}; {ADDRESS}; wait", servers.join("\n"))
}

fn node_service(machine: &Machine, port: u16) -> Background {
    machine.sh("mkdir -p www; echo node > www/index.html");
    machine.serve(port, &format!("busybox httpd -f -p {port} -h www"))
}

#[test]
fn a_container_reaches_only_what_is_published_or_opened_and_the_world_outside() {
    with_each_engine("--open-to-pods 7001", |machine, _| {
        let [ann, amy, bo] = tenants(machine);
        machine.sh("ip address add 192.0.2.1/32 dev lo; ip address add 169.254.77.1/32 dev lo
                    ip netns add world; ip link add out type veth peer name eth0 netns world
                    ip address add 198.51.100.1/24 dev out; ip link set out up
                    ip -n world address add 198.51.100.2/24 dev eth0; ip -n world link set eth0 up
                    mkdir world; echo world > world/index.html");
        let _services = [7000, 7001].map(|port| node_service(machine, port));
        let mut world = std::process::Command::new("ip");
        world
            .args(["netns", "exec", "world", "busybox", "httpd", "-f", "-h"])
            .arg(machine.path("world"));
        let _world = Background(world.spawn().unwrap());

        let ports = "--port container=8001 --port container=8002,service-type=NodePort";
        let script = serve_and_tell_address("eth0", &["8000", "8001", "8002"]);
        let (server, address) = ann.start(&image(&format!("server {ports}")), &script);
        let [private, public] =
            [0, 1].map(|place| server["pods"][0]["ports"][place]["external"].to_string());
        let gateway = format!("{}.1", address.rsplit_once('.').unwrap().0);

        let closed = [
            format!("{address}:8000"),
            format!("{address}:8001"),
            format!("192.0.2.1:{private}"),
            format!("{gateway}:7000"),
            "192.0.2.1:7000".into(),
            "169.254.77.1:7000".into(),
        ];
        let closed: Vec<_> = closed.iter().map(String::as_str).collect();
        assert_eq!(bo.complete(&image("closed"), &visit(&closed)), ["closed"; 6].join(" "));
        let open = visit(&[&format!("192.0.2.1:{public}"), "192.0.2.1:7001", "198.51.100.2:80"]);
        assert_eq!(bo.complete(&image("open"), &open), "server node world");

        // A port that was not made public is for its owner, on its node.
        let from_node = visit(&[&format!("127.0.0.1:{private}"), closed[0], closed[1]]);
        assert_eq!(ann.complete("owner", &from_node), "server closed server");
        assert_eq!(amy.complete("colleague", &from_node), "closed closed closed");
        let from_outside =
            visit(&[&format!("198.51.100.1:{private}"), &format!("198.51.100.1:{public}")]);
        assert_eq!(
            machine.sh(&format!("ip netns exec world sh -c '{from_outside}'")),
            "closed server"
        );

        ann.person.ask("workload suspend server");
        machine.cluster.reach("Stopped", "server");
        assert_eq!(machine.sh("nft list tables | grep allot || true"), "");
    });
}

#[test]
fn a_container_cannot_reach_another_node_and_no_pod_can_send_to_an_overlay() {
    on_a_machine(&[PODMAN.as_slice(), &["iptables --version"]].concat(), |machine| {
        machine.add_image("podman");
        let _agents = machine.two_nodes("--host-processes");
        let [ann, _, bo] = tenants(machine);
        machine.cluster.ask("node cordon n1");
        ann.start("server", &format!("{}; echo up; wait", serve("7000")));
        machine.cluster.ask("node uncordon n1");
        machine.cluster.ask("node cordon n2");
        assert_eq!(machine.sh(&visit(&["192.0.2.2:7000"])), "server");
        assert_eq!(bo.complete(&image("visitor"), &visit(&["192.0.2.2:7000"])), "closed");

        // Each pod sends one packet to the overlays' port and one to the port beside it, of a machine that counts them.
        machine.sh("nft 'add table ip count; add chain ip count in { type filter hook prerouting priority raw; }
                         add rule ip count in udp dport 8471 counter; add rule ip count in udp dport 8472 counter'");
        let send = "for port in 8471 8472; do busybox timeout 1 busybox tftp -g -r x 192.0.2.254 $port; done 2> /dev/null; true";
        let counted = || {
            machine
                .sh("nft list table ip count | grep -oE 'packets [0-9]+' | cut -d' ' -f2 | xargs")
        };
        let mut last = counted();
        for workload in [image("contained"), "on-host".into()] {
            bo.complete(&workload, send);
            let now = counted();
            assert!(now.starts_with("0 ") && now != last, "{workload}: {now}");
            last = now;
        }
    });
}

#[test]
fn a_further_network_joins_the_pods_of_one_project_and_no_others() {
    on_a_machine(&["test -x /usr/lib/cni/bridge", "busybox true"], |machine| {
        let addresses = json!({"type": "host-local", "subnet": "203.0.113.0/24", "dataDir": machine.path("leases")});
        let plugins = json!([{"type": "bridge", "bridge": "rail", "ipam": addresses}]);
        let network = json!({"cniVersion": "1.0.0", "name": "rail", "plugins": plugins});
        fs::write(machine.path("networks/rail.conflist"), network.to_string()).unwrap();
        let _agent = machine.agent("--exclude-gpus all --container-engine none");
        let [ann, amy, bo] = tenants(machine);
        let attached = "--annotation k8s.v1.cni.cncf.io/networks=rail";
        let (_, address) =
            ann.start(&format!("server {attached}"), &serve_and_tell_address("net1", &["8000"]));

        let insist = format!("until busybox wget -qO- http://{address}:8000/; do :; done");
        assert_eq!(amy.complete(&format!("colleague {attached}"), &insist), "server");
        let target = format!("{address}:8000");
        assert_eq!(
            bo.complete(&format!("stranger {attached}"), &visit(&[&target, &target])),
            "closed closed"
        );
    });
}
