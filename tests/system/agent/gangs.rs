//! Gangs of containers: how their pods find and reach each other, also on nodes that share nothing
//! but a network switch.

use super::{
    containers::with_each_engine,
    machine::{CAN_OPEN, IMAGE, Machine, PODMAN, on_a_machine},
};
use crate::system::cluster::{column, wait_until};

/// The commands that must work for a test to connect pods on several nodes.
pub const NETWORK_TOOLS: [&str; 3] = ["iptables --version", "bridge -V", "nsenter --version"];

fn submit_gang(machine: &Machine, name: &str, flags: &str, script: &str) {
    let script = shlex::try_quote(&format!("{CAN_OPEN}; {script}")).unwrap().into_owned();
    machine.cluster.ask(&format!(
        "pytorch submit {name} -i {IMAGE} --no-master --cpu-core-request 0.01 {flags} \
         -c -- sh -c {script}"
    ));
}

/// Each pod serves its name and a megabyte of data at a port that the workload does not declare.
/// It fetches both from every pod by host name, and prints the names and sizes on one line. On a
/// second line it prints the name of the pod at `MASTER_ADDR`.
const FETCH_FROM_ALL_PODS: &str = "head -c 1000000 /dev/zero > /tmp/index.html; \
    echo $ALLOT_POD > /tmp/name; httpd -h /tmp -p 7777
    for rank in $(seq 0 $((WORLD_SIZE - 1))); do
        until wget -qO- $ALLOT_WORKLOAD-$rank:7777/name 2> /dev/null; do sleep 0.1; done
        wget -qO- $ALLOT_WORKLOAD-$rank:7777/ | wc -c
    done | xargs
    wget -qO- $MASTER_ADDR:7777/name; exec sleep 600";

/// Checks the output of [`FETCH_FROM_ALL_PODS`] in each pod of the workload.
#[track_caller]
fn assert_pods_reach_each_other(machine: &Machine, name: &str, pod_count: u32) {
    let fetched: Vec<_> = (0..pod_count).map(|rank| format!("{name}-{rank} 1000000")).collect();
    for pod in 0..pod_count {
        let output = machine.output(&format!("{name} --pod {pod}"), 2);
        assert_eq!(output, [fetched.join(" "), format!("{name}-0")]);
    }
}

#[test]
fn two_gangs_on_the_same_two_nodes_each_have_a_network_of_their_own() {
    on_a_machine(&[PODMAN.as_slice(), &NETWORK_TOOLS].concat(), |machine| {
        machine.add_image("podman");
        let _agents = machine.two_nodes("--container-network none");
        let addresses = column(&machine.cluster.ask("node list"), "address");
        assert_eq!(addresses, ["192.0.2.1", "192.0.2.2"]);

        // Three pods of 0.34 GPUs do not fit one node, so the gang `a` has to use both.
        submit_gang(machine, "a", "--workers 3 --gpu-portion-request 0.34", FETCH_FROM_ALL_PODS);
        submit_gang(machine, "b", "--workers 2 --gpu-portion-request 0.3", FETCH_FROM_ALL_PODS);
        assert_pods_reach_each_other(machine, "a", 3);
        assert_pods_reach_each_other(machine, "b", 2);
        let nodes = column(&machine.describe("a")["pods"], "node");
        assert!(nodes.contains(&"n1".into()) && nodes.contains(&"n2".into()));
    });
}

#[test]
fn the_pods_of_a_gang_reach_each_other_under_each_engine() {
    with_each_engine("", |machine, _| {
        submit_gang(machine, "w", "--workers 2", FETCH_FROM_ALL_PODS);
        assert_pods_reach_each_other(machine, "w", 2);
    });
}

#[test]
fn the_pods_of_an_elastic_gang_reach_one_that_joins_later() {
    on_a_machine(&[PODMAN.as_slice(), &NETWORK_TOOLS].concat(), |machine| {
        let cluster = &machine.cluster;
        machine.add_image("podman");
        let [mut first_agent, _second_agent] = machine.two_nodes("--container-network none");
        cluster.ask("node cordon n2");
        let script = format!("WORLD_SIZE=2; {FETCH_FROM_ALL_PODS}");
        submit_gang(machine, "w", "--min-replicas 1 --max-replicas 2 -g 1", &script);
        cluster.wait_for_phase("Running", "w");

        // The second node becomes available while the first pod's agent is down.
        first_agent.kill();
        cluster.ask("node uncordon n2");
        first_agent.restart();
        assert_pods_reach_each_other(machine, "w", 2);

        // The second pod leaves and comes back, and the first is not restarted.
        cluster.ask("node drain n2");
        wait_until("it to shrink", || column(&machine.describe("w")["pods"], "attempt") == ["1"]);
        cluster.ask("node uncordon n2");
        cluster.wait_for_phase("Running", "w");
        wait_until("it to grow", || {
            column(&machine.describe("w")["pods"], "phase") == ["Running"; 2]
        });
        assert_pods_reach_each_other(machine, "w", 2);
    });
}

#[test]
fn a_gang_gets_infiniband_by_default_and_roce_only_where_the_host_network_is_allowed() {
    on_a_machine(&[PODMAN.as_slice(), &NETWORK_TOOLS].concat(), |machine| {
        machine.add_image("podman");

        // `uverbs0` is an InfiniBand device, and `uverbs1` does RDMA over Ethernet (RoCE).
        machine.sh("mount -t tmpfs none /sys/class; mkdir /dev/infiniband; \
                    mknod -m 666 /dev/infiniband/rdma_cm c 242 9");
        for (number, link_layer) in ["InfiniBand", "Ethernet"].into_iter().enumerate() {
            machine.sh(&format!(
                "cd /sys/class; \
                     mkdir -p infiniband_verbs/uverbs{number} infiniband/mlx5_{number}/ports/1
                 echo mlx5_{number} > infiniband_verbs/uverbs{number}/ibdev; \
                     echo {link_layer} > infiniband/mlx5_{number}/ports/1/link_layer
                 mknod -m 666 /dev/infiniband/uverbs{number} c 242 {number}"
            ));
        }

        let script = "can /dev/infiniband/*; echo $NCCL_SOCKET_IFNAME";
        for (name, agent_flags, expected) in [
            ("apart", "", ["rdma_cm uverbs0", "gang0"]),
            ("lent", "--allow host-network", ["rdma_cm uverbs0 uverbs1", "lo"]),
        ] {
            let _agent = machine.agent_named(name, agent_flags);
            submit_gang(machine, name, "--workers 2", script);
            assert_eq!(machine.output(name, 2), expected);
            machine.finish(name, "Completed");

            // A pod that is not in a gang gets neither device.
            assert_eq!(machine.complete(&format!("{name}-alone -i {IMAGE}"), script), "");
            machine.cluster.ask(&format!("node delete {name}"));
        }
    });
}
