//! Gangs of containers, on nodes that have nothing in common but a switch.

use super::{
    containers::with_each_engine,
    machine::{CAN_OPEN, IMAGE, Machine, PODMAN, on_a_machine},
};
use crate::system::cluster::{column, wait_until};

pub const NEEDS: [&str; 3] = ["iptables --version", "bridge -V", "nsenter --version"];

fn submit(machine: &Machine, name: &str, flags: &str, script: &str) {
    let script = shlex::try_quote(&format!("{CAN_OPEN}; {script}")).unwrap().into_owned();
    machine.cluster.ask(&format!(
        "pytorch submit {name} -i {IMAGE} --no-master --cpu-core-request 0.01 {flags} -c -- sh -c {script}"
    ));
}

/// Each pod fetches a megabyte from each, by name, at a port that nobody was told of.
const GREET: &str = r#"head -c 1000000 /dev/zero > /tmp/index.html; echo $ALLOT_POD > /tmp/name; httpd -h /tmp -p 7777
    for rank in $(seq 0 $((WORLD_SIZE - 1))); do
        until wget -qO- $ALLOT_WORKLOAD-$rank:7777/name 2> /dev/null; do sleep 0.1; done
        wget -qO- $ALLOT_WORKLOAD-$rank:7777/ | wc -c
    done | xargs
    wget -qO- $MASTER_ADDR:7777/name; exec sleep 600"#;

#[track_caller]
fn assert_all_have_met(machine: &Machine, name: &str, pods: u32) {
    let all: Vec<_> = (0..pods).map(|rank| format!("{name}-{rank} 1000000")).collect();
    for pod in 0..pods {
        assert_eq!(
            machine.output(&format!("{name} --pod {pod}"), 2),
            [all.join(" "), format!("{name}-0")]
        );
    }
}

#[test]
fn two_gangs_on_the_same_two_nodes_each_have_a_network_of_their_own() {
    on_a_machine(&[PODMAN.as_slice(), &NEEDS].concat(), |machine| {
        machine.add_image("podman");
        let _agents = machine.two_nodes("--container-network none");
        assert_eq!(
            column(&machine.cluster.ask("node list"), "address"),
            ["192.0.2.1", "192.0.2.2"]
        );
        submit(machine, "a", "--workers 3 --gpu-portion-request 0.34", GREET);
        submit(machine, "b", "--workers 2 --gpu-portion-request 0.3", GREET);
        assert_all_have_met(machine, "a", 3);
        assert_all_have_met(machine, "b", 2);
        let nodes = column(&machine.cluster.ask("workload describe a")["pods"], "node");
        assert!(nodes.contains(&"n1".into()) && nodes.contains(&"n2".into()));
    });
}

#[test]
fn a_gang_meets_under_each_engine() {
    with_each_engine("", |machine, _| {
        submit(machine, "w", "--workers 2", GREET);
        assert_all_have_met(machine, "w", 2);
    });
}

#[test]
fn the_pods_of_an_elastic_gang_hear_of_one_that_joins_later() {
    on_a_machine(&[PODMAN.as_slice(), &NEEDS].concat(), |machine| {
        machine.add_image("podman");
        let [mut first, _second] = machine.two_nodes("--container-network none");
        machine.cluster.ask("node cordon n2");
        submit(
            machine,
            "w",
            "--min-replicas 1 --max-replicas 2 -g 1",
            &format!("WORLD_SIZE=2; {GREET}"),
        );
        machine.cluster.reach("Running", "w");
        first.kill();
        machine.cluster.ask("node uncordon n2");
        first.restart();
        assert_all_have_met(machine, "w", 2);

        machine.cluster.ask("node drain n2");
        wait_until("it to shrink", || {
            column(&machine.cluster.ask("workload describe w")["pods"], "attempt") == ["1"]
        });
        machine.cluster.ask("node uncordon n2");
        machine.cluster.reach("Running", "w");
        wait_until("it to grow", || {
            column(&machine.cluster.ask("workload describe w")["pods"], "phase") == ["Running"; 2]
        });
        assert_all_have_met(machine, "w", 2);
    });
}

#[test]
fn a_gang_gets_infiniband_unasked_and_roce_where_the_operator_lends_the_nodes_network() {
    on_a_machine(&[PODMAN.as_slice(), &NEEDS].concat(), |machine| {
        machine.add_image("podman");
        machine
            .sh("mount -t tmpfs none /sys/class; mkdir /dev/infiniband; mknod -m 666 /dev/infiniband/rdma_cm c 242 9");
        for (number, layer) in ["InfiniBand", "Ethernet"].into_iter().enumerate() {
            machine.sh(&format!(
                "cd /sys/class; mkdir -p infiniband_verbs/uverbs{number} infiniband/mlx5_{number}/ports/1
                 echo mlx5_{number} > infiniband_verbs/uverbs{number}/ibdev; echo {layer} > infiniband/mlx5_{number}/ports/1/link_layer
                 mknod -m 666 /dev/infiniband/uverbs{number} c 242 {number}"
            ));
        }
        let script = "can /dev/infiniband/*; echo $NCCL_SOCKET_IFNAME";
        for (name, flags, expected) in [
            ("apart", "", ["rdma_cm uverbs0", "gang0"]),
            ("lent", "--allow host-network", ["rdma_cm uverbs0 uverbs1", "lo"]),
        ] {
            let _agent = machine.agent_named(name, flags);
            submit(machine, name, "--workers 2", script);
            assert_eq!(machine.output(name, 2), expected);
            machine.finish(name, "Completed");
            assert_eq!(machine.complete(&format!("{name}-alone -i {IMAGE}"), script), "");
            machine.cluster.ask(&format!("node delete {name}"));
        }
    });
}
