//! NICs that are handed to pods, and the additional networks that CNI plugins attach.
//!
//! Each NIC here is one end of a veth pair. The other ends are all on one bridge.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{IMAGE, Machine, PODMAN, on_a_machine};
use crate::system::cluster::{signal, wait_until};

/// A command that works only where the CNI plugins are installed.
const CNI_PLUGINS: &str = "test -x /usr/lib/cni/host-device";

/// The flags of a pod that has one GPU and one NIC, and attaches the NIC to the network `rail-0`.
const GPU_AND_NIC: &str = "-g 1 --extended-resource nvidia.com/sriov_resource=1 \
                           --annotation k8s.v1.cni.cncf.io/networks=rail-0 --capability IPC_LOCK";

/// Adds two GPUs, the NIC `pf` with two SR-IOV virtual functions, and the network `rail-0`.
///
/// The first GPU shares a PCIe switch with `vf1`, and the second with `vf0`. An agent that paired
/// them by number instead of by distance would therefore fail the tests.
fn add_gpus_and_nics(machine: &Machine) {
    machine.add_gpus(2);
    machine.sh("ip link add fabric up type bridge; \
                mkdir -p /sys/class/net/pf/device /dev/infiniband; \
                mknod -m 666 /dev/infiniband/rdma_cm c 242 9");
    for (number, switch) in [(0, "right"), (1, "left")] {
        let gpu_bus = 2 - number;
        machine.add_pci_device(gpu_bus, switch, 0);
        let virtual_function = machine.add_pci_device(0x10 + number, switch, 0);
        for folder in [format!("net/vf{number}"), format!("infiniband_verbs/uverbs{number}")] {
            fs::create_dir_all(virtual_function.join(folder)).unwrap();
        }
        symlink(virtual_function, format!("/sys/class/net/pf/device/virtfn{number}")).unwrap();
        machine.sh(&format!(
            "ip link add vf{number} address 02:00:00:00:00:0{number} \
                 type veth peer name port{number}; ip link set port{number} master fabric up
             mknod -m 666 /dev/infiniband/uverbs{number} c 242 {number}"
        ));
    }

    let ipam =
        json!({"type": "host-local", "subnet": "198.18.0.0/24", "dataDir": machine.path("leases")});
    let plugins = json!([{"type": "host-device", "ipam": ipam}, {"type": "tuning", "mtu": 1400}]);
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "rail-0",
        "resourceName": "nvidia.com/sriov_resource",
        "plugins": plugins,
    });
    fs::write(machine.path("networks/rail.conflist"), network.to_string()).unwrap();
}

/// Whether both NICs are back on the node, no address is leased, and no pod has left anything in
/// `/run/allot`.
fn everything_is_released(machine: &Machine) -> bool {
    let script = "ip -o link | grep -c ': vf' || true; \
                  ls leases/rail-0 | grep -c 198 || true; ls /run/allot";
    machine.sh(script) == "2\n0"
}

#[test]
fn a_container_and_a_host_process_talk_over_the_nics_nearest_their_gpus() {
    on_a_machine(&[PODMAN.as_slice(), &[CNI_PLUGINS]].concat(), |machine| {
        add_gpus_and_nics(machine);
        machine.write_cdi(2, "0.5.0");
        machine.add_image("podman");
        let _agents = [
            machine.agent("--nic nvidia.com/sriov_resource=pf"),
            machine.agent_named("plain", "--exclude-gpus all --networks-dir absent"),
        ];
        let node = machine.node();
        assert_eq!(node["extendedResources"], json!({"nvidia.com/sriov_resource": 2}));
        assert_eq!(node["networks"], json!(["rail-0"]));

        // Each pod prints its NIC's MTU and MAC address, its RDMA devices and its memlock limit.
        let describe_nic = "busybox ip -o link show net1 | \
                            grep -oE 'mtu [0-9]+|02:00:[0-9:]+' | xargs; \
                            can /dev/infiniband/*; ulimit -l";
        machine.submit(
            &format!("server -i {IMAGE} {GPU_AND_NIC}"),
            &format!("{describe_nic}; echo hello | nc -l -p 7000"),
        );
        let server = machine.output("server", 3);
        assert_eq!(server[..2], ["mtu 1400 02:00:00:00:00:01", "rdma_cm uverbs1"]);
        let memlock_limit = &server[2];

        let script = format!(
            "{describe_nic}; \
             until busybox nc 198.18.0.2 7000 2> /dev/null | grep .; do sleep 0.1; done"
        );
        assert_eq!(
            machine.complete(&format!("client {GPU_AND_NIC}"), &script),
            format!("mtu 1400 02:00:00:00:00:00\nrdma_cm uverbs0 \n{memlock_limit}\nhello")
        );
        let highest_limits = [machine.sh("ulimit -Hl"), "unlimited".into()];
        assert!(highest_limits.contains(memlock_limit), "{server:?}");
        machine.finish("server", "Completed");
        assert!(everything_is_released(machine));

        // An unknown network, an unknown resource and a missing NIC are each explained.
        let lost = machine.submit("lost --annotation k8s.v1.cni.cncf.io/networks=rail-9", "true");
        assert_eq!(lost["reason"]["message"], "no node of pool default has the network rail-9");
        let misspelt = machine.submit("misspelt --extended-resource nvidia.com/sriov=1", "true");
        assert_eq!(
            misspelt["reason"]["message"],
            "no node of pool default offers nvidia.com/sriov"
        );
        let (_, message) =
            machine.fail("no-nic --annotation k8s.v1.cni.cncf.io/networks=rail-0", "true");
        assert!(message.contains("ask for one more nvidia.com/sriov_resource"));
    });
}

#[test]
fn a_network_is_detached_after_a_crash_and_after_a_failed_start() {
    on_a_machine(&[CNI_PLUGINS], |machine| {
        add_gpus_and_nics(machine);
        machine.sh("mkdir /sys/class/net/vf0 /sys/class/net/vf1");
        let mut agent =
            machine.agent("--nic nvidia.com/sriov_resource=vf0,nvidia.com/sriov_resource=vf1");
        machine.submit(&format!("w {GPU_AND_NIC}"), "echo $PPID; exec sleep 300");
        let shim = machine.output("w", 1)[0].parse().unwrap();

        // A NIC disappears from the node's sysfs while a pod has it. The agent still counts it.
        machine.sh("rmdir /sys/class/net/vf0");
        agent.restart();
        assert_eq!(machine.node()["extendedResources"]["nvidia.com/sriov_resource"], 2);

        // The agent and the shim (the pod's supervising process) both crash, so the next agent has
        // to clean up.
        agent.kill();
        signal(shim, Signal::SIGKILL);
        machine.cluster.ask("workload delete w");
        assert!(!everything_is_released(machine));
        agent.restart();
        wait_until("the NIC and its address", || everything_is_released(machine));

        // The second plugin fails, after the first has moved the NIC into the pod.
        machine.sh("sed -i 's/\"mtu\":1400/\"mtu\":99999999/' networks/rail.conflist; \
                    mkdir /sys/class/net/vf0");
        agent.restart();
        let (code, message) = machine.fail(&format!("broken {GPU_AND_NIC}"), "true");
        assert_eq!(code, "not-started", "{message}");
        assert!(message.contains("cannot attach the network rail-0: tuning"), "{message}");
        assert!(everything_is_released(machine));

        // The first plugin fails, because its subnet has no prefix length.
        machine.sh("sed -i 's/99999999/1400/; s,0.0/24,0.0,' networks/rail.conflist");
        agent.restart();
        let (_, message) = machine.fail(&format!("bad-range {GPU_AND_NIC}"), "true");
        assert!(message.contains("invalid CIDR"));
        assert!(everything_is_released(machine));

        // A reboot destroys the pod's network namespace, but leaves its address leased on disk.
        machine.sh("sed -i 's,18.0.0,18.0.0/24,' networks/rail.conflist");
        agent.restart();
        machine.submit(&format!("rebooted {GPU_AND_NIC}"), "echo $PPID; exec sleep 300");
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
    on_a_machine(&[PODMAN.as_slice(), &[CNI_PLUGINS]].concat(), |machine| {
        add_gpus_and_nics(machine);
        machine.add_image("podman");
        let _agent = machine.agent("--nic nvidia.com/sriov_resource=pf --container-network none");
        let script = "grep CapEff /proc/self/status; \
                      ip -o link show net1 | grep -o 'mtu [0-9]*'; ls /dev/infiniband | wc -l";
        // The bit 0x4000 is IPC_LOCK, and the others are a container's default capabilities.
        let expected = "CapEff:\t00000000800445fb\nmtu 1400\n2";

        // A Kubernetes Job asks for the capability, the NIC and the network.
        let nic = json!({"nvidia.com/sriov_resource": 1});
        let container = json!({
            "name": "main",
            "image": IMAGE,
            "command": ["sh", "-c", script],
            "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
            "resources": {"requests": nic, "limits": nic},
        });
        let template = json!({
            "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rail-0"}},
            "spec": {"containers": [container]},
        });
        let job = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "written"},
            "spec": {"template": template},
        });
        fs::write(machine.path("job.json"), job.to_string()).unwrap();
        machine.cluster.ask("project update default --gpu-quota 2");
        assert_eq!(machine.cluster.print("workload submit -f job.json --wait").trim(), expected);

        // A policy gives all three by default, and forbids other capabilities.
        let policy = "{kind: Policy, scope: project/default, workloadKind: Training, \
              rules: {security: {capabilities: {canEdit: false}}},
              defaults: {annotations: \
                         {instances: [{name: k8s.v1.cni.cncf.io/networks, value: rail-0}]}, \
                         security: {capabilities: [IPC_LOCK]},
                         compute: {extendedResources: \
                         {instances: [{resource: nvidia.com/sriov_resource, quantity: '1'}]}}}}";
        machine.cluster.apply(policy);
        assert_eq!(machine.complete(&format!("plain -i {IMAGE}"), script), expected);
        let line = format!("training submit other -i {IMAGE} --capability CHOWN");
        let (code, _) = machine.cluster.refusal(&line);
        assert_eq!(code, "policy");
    });
}
