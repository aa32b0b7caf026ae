//! NICs and further networks. The NICs are ends of veth pairs, whose other ends are on one bridge.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{IMAGE, Machine, PODMAN, on_a_machine};
use crate::system::cluster::{signal, wait_until};

const PLUGINS: &str = "test -x /usr/lib/cni/host-device";
const ATTACHED: &str = "-g 1 --extended-resource nvidia.com/sriov_resource=1 --annotation k8s.v1.cni.cncf.io/networks=rail-0 --capability IPC_LOCK";

/// Two GPUs, each under a switch with a virtual function of `pf`: `vf1` is beside the first GPU, and `vf0` the second.
fn furnish(machine: &Machine) {
    machine.add_gpus(2);
    machine.sh("ip link add fabric up type bridge; mkdir -p /sys/class/net/pf/device /dev/infiniband; mknod -m 666 /dev/infiniband/rdma_cm c 242 9");
    for (number, switch) in [(0, "right"), (1, "left")] {
        machine.add_pci_device(2 - number, switch, 0);
        let function = machine.add_pci_device(0x10 + number, switch, 0);
        for folder in [format!("net/vf{number}"), format!("infiniband_verbs/uverbs{number}")] {
            fs::create_dir_all(function.join(folder)).unwrap();
        }
        symlink(function, format!("/sys/class/net/pf/device/virtfn{number}")).unwrap();
        machine.sh(&format!(
            "ip link add vf{number} address 02:00:00:00:00:0{number} type veth peer name port{number}; ip link set port{number} master fabric up
             mknod -m 666 /dev/infiniband/uverbs{number} c 242 {number}"
        ));
    }
    let addresses =
        json!({"type": "host-local", "subnet": "198.18.0.0/24", "dataDir": machine.path("leases")});
    let plugins =
        json!([{"type": "host-device", "ipam": addresses}, {"type": "tuning", "mtu": 1400}]);
    let network = json!({"cniVersion": "1.0.0", "name": "rail-0", "resourceName": "nvidia.com/sriov_resource", "plugins": plugins});
    fs::write(machine.path("networks/rail.conflist"), network.to_string()).unwrap();
}

fn all_is_given_back(machine: &Machine) -> bool {
    machine.sh("ip -o link | grep -c ': vf' || true; ls leases/rail-0 | grep -c 198 || true; ls /run/allot") == "2\n0"
}

#[test]
fn a_container_and_a_host_process_talk_over_the_nics_nearest_their_gpus() {
    on_a_machine(&[PODMAN.as_slice(), &[PLUGINS]].concat(), |machine| {
        furnish(machine);
        machine.write_cdi(2, "0.5.0");
        machine.add_image("podman");
        let _agents = [
            machine.agent("--nic nvidia.com/sriov_resource=pf"),
            machine.agent_named("plain", "--exclude-gpus all --networks-dir absent"),
        ];
        let node = machine.node();
        assert_eq!(
            (&node["extendedResources"], &node["networks"]),
            (&json!({"nvidia.com/sriov_resource": 2}), &json!(["rail-0"]))
        );

        let describe = "busybox ip -o link show net1 | grep -oE 'mtu [0-9]+|02:00:[0-9:]+' | xargs; can /dev/infiniband/*; ulimit -l";
        machine.submit(
            &format!("server -i {IMAGE} {ATTACHED}"),
            &format!("{describe}; echo hello | nc -l -p 7000"),
        );
        let server = machine.output("server", 3);
        assert_eq!(server[..2], ["mtu 1400 02:00:00:00:00:01", "rdma_cm uverbs1"]);
        let client = machine.complete(
            &format!("client {ATTACHED}"),
            &format!("{describe}; until busybox nc 198.18.0.2 7000 2> /dev/null | grep .; do sleep 0.1; done"),
        );
        assert_eq!(
            client,
            format!("mtu 1400 02:00:00:00:00:00\nrdma_cm uverbs0 \n{}\nhello", server[2])
        );
        assert!([machine.sh("ulimit -Hl"), "unlimited".into()].contains(&server[2]), "{server:?}");
        machine.finish("server", "Completed");
        assert!(all_is_given_back(machine));

        let elsewhere =
            machine.submit("lost --annotation k8s.v1.cni.cncf.io/networks=rail-9", "true");
        assert_eq!(
            elsewhere["reason"]["message"],
            "no node of pool default has the network rail-9"
        );
        let misspelt = machine.submit("misspelt --extended-resource nvidia.com/sriov=1", "true");
        assert_eq!(
            misspelt["reason"]["message"],
            "no node of pool default offers nvidia.com/sriov"
        );
        assert!(
            machine
                .fail("no-nic --annotation k8s.v1.cni.cncf.io/networks=rail-0", "true")
                .1
                .contains("ask for one more nvidia.com/sriov_resource")
        );
    });
}

#[test]
fn a_network_is_detached_after_a_crash_and_after_a_failed_start() {
    on_a_machine(&[PLUGINS], |machine| {
        furnish(machine);
        machine.sh("mkdir /sys/class/net/vf0 /sys/class/net/vf1");
        let mut agent =
            machine.agent("--nic nvidia.com/sriov_resource=vf0,nvidia.com/sriov_resource=vf1");
        machine.submit(&format!("w {ATTACHED}"), "echo $PPID; exec sleep 300");
        let shim = machine.output("w", 1)[0].parse().unwrap();
        machine.sh("rmdir /sys/class/net/vf0");
        agent.restart();
        assert_eq!(machine.node()["extendedResources"]["nvidia.com/sriov_resource"], 2);

        agent.kill();
        signal(shim, Signal::SIGKILL);
        machine.cluster.ask("workload delete w");
        assert!(!all_is_given_back(machine));
        agent.restart();
        wait_until("the NIC and its address", || all_is_given_back(machine));

        machine.sh("sed -i 's/\"mtu\":1400/\"mtu\":99999999/' networks/rail.conflist; mkdir /sys/class/net/vf0");
        agent.restart();
        let (code, message) = machine.fail(&format!("broken {ATTACHED}"), "true");
        assert!(
            code == "not-started" && message.contains("cannot attach the network rail-0: tuning"),
            "{message}"
        );
        assert!(all_is_given_back(machine));

        machine.sh("sed -i 's/99999999/1400/; s,0.0/24,0.0,' networks/rail.conflist");
        agent.restart();
        assert!(machine.fail(&format!("bad-range {ATTACHED}"), "true").1.contains("invalid CIDR"));
        assert!(all_is_given_back(machine));

        // As a reboot does.
        machine.sh("sed -i 's,18.0.0,18.0.0/24,' networks/rail.conflist");
        agent.restart();
        machine.submit(&format!("rebooted {ATTACHED}"), "echo $PPID; exec sleep 300");
        let shim = machine.output("rebooted", 1)[0].parse().unwrap();
        agent.kill();
        signal(shim, Signal::SIGKILL);
        machine.sh("umount /run/allot/*/net; rm -r /run/allot/*");
        machine.cluster.ask("workload delete rebooted");
        agent.restart();
        wait_until("its address", || machine.sh("ls leases/rail-0 | grep -c 198 || true") == "0");
    });
}

#[test]
fn a_policy_or_kubernetes_yaml_gives_a_pod_the_capability_the_nic_and_the_network() {
    on_a_machine(&[PODMAN.as_slice(), &[PLUGINS]].concat(), |machine| {
        furnish(machine);
        machine.add_image("podman");
        let _agent = machine.agent("--nic nvidia.com/sriov_resource=pf --container-network none");
        let script = "grep CapEff /proc/self/status; ip -o link show net1 | grep -o 'mtu [0-9]*'; ls /dev/infiniband | wc -l";
        let expected = "CapEff:\t00000000800445fb\nmtu 1400\n2";

        let nic = json!({"nvidia.com/sriov_resource": 1});
        let container = json!({
            "name": "main", "image": IMAGE, "command": ["sh", "-c", script],
            "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}, "resources": {"requests": nic, "limits": nic},
        });
        let template = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rail-0"}}, "spec": {"containers": [container]}});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "written"}, "spec": {"template": template}});
        fs::write(machine.path("job.json"), job.to_string()).unwrap();
        machine.cluster.ask("project update default --gpu-quota 2");
        assert_eq!(machine.cluster.print("workload submit -f job.json --wait").trim(), expected);

        machine.cluster.apply(
            "{kind: Policy, scope: project/default, workloadKind: Training, rules: {security: {capabilities: {canEdit: false}}},
              defaults: {annotations: {instances: [{name: k8s.v1.cni.cncf.io/networks, value: rail-0}]}, security: {capabilities: [IPC_LOCK]},
                         compute: {extendedResources: {instances: [{resource: nvidia.com/sriov_resource, quantity: '1'}]}}}}",
        );
        assert_eq!(machine.complete(&format!("plain -i {IMAGE}"), script), expected);
        assert_eq!(
            machine
                .cluster
                .refusal(&format!("training submit other -i {IMAGE} --capability CHOWN"))
                .0,
            "policy"
        );
    });
}
