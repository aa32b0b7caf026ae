//! How the agent discovers a node's hardware, and what `allot agent doctor` reports about it.

use std::{fs, process::Command, thread};

use serde_json::{Value, json};

use super::machine::{GIB, Machine, codes, on_a_machine};
use crate::system::cluster::{Background, column, text, wait_until};

#[test]
fn a_node_reports_its_gpus_topology_and_labels_without_what_the_operator_reserves() {
    on_a_machine(&[], |machine| {
        // NVLink joins GPU 0 to 2, and 1 to 3. Only GPUs 0 and 1 share a PCIe switch.
        machine.add_gpus(4);
        let topology = [(0, "a", "x"), (1, "b", "x"), (2, "a", "y"), (3, "b", "z")];
        for (index, nvlink, switch) in topology {
            let numa_node = index / 2;
            machine.add_pci_device(index + 1, switch, numa_node);
            for (file, value) in [
                ("nvlink", nvlink),
                ("switch", switch),
                ("clique", "7"),
                ("reserved", &GIB.to_string()),
            ] {
                machine.set(&format!("gpu{index}/{file}"), value);
            }
        }
        let mut agent = machine.agent(
            "--exclude-gpus 3 --reserve-cpu 0.5 --reserve-memory 1Gi \
             --resource example.com/licence=2",
        );

        let node = machine.wait_for_conditions(&["-", "-", "-", "excluded"]);
        let of_each_gpu = |field| column(&node["gpus"], field).join(" ");
        assert_eq!(of_each_gpu("uuid"), "GPU-0 GPU-1 GPU-2 GPU-3");
        assert_eq!(of_each_gpu("numaNode"), "0 0 1 1");
        assert_eq!(of_each_gpu("linkGroup"), "1 2 1 2");
        assert_eq!(of_each_gpu("pcieGroup"), "1 1 null null");

        // What the driver or the operator reserves is subtracted.
        assert_eq!(node["gpus"][0]["memoryBytes"], 79 * GIB);
        let cores = thread::available_parallelism().unwrap().get() as f64;
        assert_eq!(node["cpuCores"], cores - 0.5);
        let memory_kib: u64 =
            machine.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").parse().unwrap();
        assert_eq!(node["memoryBytes"], json!(memory_kib * 1024 - GIB));
        assert_eq!(node["extendedResources"], json!({"example.com/licence": 2}));

        for (label, value) in [
            ("gpu.product", "NVIDIA-H100-80GB-HBM3"),
            ("gpu.count", "4"),
            ("gpu.memory", "81920"),
            ("gpu.family", "hopper"),
            ("gpu.compute.major", "9"),
            ("cuda.driver-version.major", "580"),
            ("cuda.runtime-version.full", "13.0"),
            ("mig.strategy", "none"),
            ("gpu.clique", "abababab-abab-abab-abab-abababababab.7"),
        ] {
            assert_eq!(node["labels"][format!("nvidia.com/{label}")], value, "{label}");
        }

        // The scheduler prefers GPUs that NVLink joins, and does not count the excluded one.
        assert_eq!(machine.complete("linked -g 2", "echo $CUDA_VISIBLE_DEVICES"), "GPU-0,GPU-2");
        assert_eq!(machine.submit("too-many -g 4", "true")["reason"]["code"], "never-fits");

        // After a reboot the driver may list the GPUs in another order. The node's order stays.
        machine.sh("cd driver; mv gpu0 was; mv gpu1 gpu0; mv was gpu1");
        agent.restart();
        assert_eq!(column(&machine.node()["gpus"], "uuid"), ["GPU-0", "GPU-1", "GPU-2", "GPU-3"]);
    });
}

/// One partition of a Multi-Instance GPU (MIG).
struct MigDevice {
    /// The device's index in NVML. Its UUID is `MIG-` followed by this index.
    slot: u32,
    profile: &'static str,
    /// The id of its GPU instance. A process needs two capability files to use the device, and
    /// their minor numbers here are 10 and 11 times this id.
    instance: u32,
}

/// Partitions the first GPU into these devices.
fn add_mig_devices(machine: &Machine, devices: &[MigDevice]) {
    machine.sh("mkdir /dev/nvidia-caps /proc/driver/nvidia-caps");
    for MigDevice { slot, profile, instance } in devices {
        let folder = format!("gpu0/mig{slot}");
        let uuid = format!("MIG-{slot}");
        let name = format!("NVIDIA H100 80GB HBM3 MIG {profile}");
        machine.add_device(&folder, &uuid, &name, 10 * GIB);
        machine.set(&format!("{folder}/instance"), instance);
        for (capability, minor) in [("access", instance * 10), ("ci0/access", instance * 11)] {
            machine.sh(&format!(
                "echo gpu7/gi{instance}/{capability} {minor} >> /proc/driver/nvidia-caps/mig-minors
                 mknod -m 444 /dev/nvidia-caps/nvidia-cap{minor} c 240 {minor}"
            ));
        }
    }
}

/// Returns how many GPUs count against the quota of the project `default`.
fn gpus_charged(machine: &Machine) -> Value {
    machine.cluster.ask("project describe default")["queues"][0]["gpu"]["held"].take()
}

#[test]
fn under_the_single_strategy_a_mig_device_is_one_whole_gpu() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let devices = [
            MigDevice { slot: 0, profile: "3g.40gb", instance: 1 },
            MigDevice { slot: 4, profile: "3g.40gb", instance: 2 },
        ];
        add_mig_devices(machine, &devices);
        let _agent = machine.agent("");
        let labels = &machine.node()["labels"];
        assert_eq!(labels["nvidia.com/gpu.product"], "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb");
        assert_eq!(labels["nvidia.com/mig.strategy"], "single");

        // The pod can open the GPU, and the capability files of its own device only.
        let script =
            "echo $CUDA_VISIBLE_DEVICES; can /dev/nvidia7 /dev/nvidia-caps/*; exec sleep 300";
        machine.submit("w -g 1", script);
        assert_eq!(machine.output("w", 2), ["MIG-0", "nvidia7 nvidia-cap10 nvidia-cap11"]);
        assert_eq!(gpus_charged(machine), 1);

        let fraction = machine.submit("fraction --gpu-portion-request 0.5", "true");
        let remedy = fraction["reason"]["remedy"].as_str().unwrap();
        assert!(remedy.contains("MIG device has no fractions"), "{fraction}");
    });
}

#[test]
fn under_the_mixed_strategy_a_mig_device_is_requested_by_profile_and_charged_by_its_slices() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let devices = [
            MigDevice { slot: 0, profile: "1g.10gb", instance: 1 },
            MigDevice { slot: 1, profile: "3g.40gb", instance: 2 },
        ];
        add_mig_devices(machine, &devices);
        let _agent = machine.agent("");
        assert_eq!(machine.node()["labels"]["nvidia.com/mig-3g.40gb.count"], "1");

        let gpus_given_to =
            |workload: &str| machine.submit(workload, "exec sleep 300")["pods"][0]["gpus"].clone();
        assert_eq!(
            gpus_given_to("slice --extended-resource nvidia.com/mig-3g.40gb=1"),
            json!(["MIG-1"])
        );
        assert_eq!(gpus_charged(machine), 3);
        assert_eq!(gpus_given_to("whole -g 1"), json!(["GPU-1"]));

        // The small device is still free, but satisfies neither of these requests.
        assert!(gpus_given_to("second -g 1").is_null());
        assert!(gpus_given_to("again --extended-resource nvidia.com/mig-3g.40gb=1").is_null());
    });
}

#[test]
fn a_gpu_that_a_foreign_process_uses_is_withheld_until_it_leaves() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let foreign_process = Background(Command::new("sleep").arg("300").spawn().unwrap());
        let foreign_pid = foreign_process.0.id();
        machine.set(&format!("gpu1/graphics/{foreign_pid}"), GIB);
        let _agent = machine.agent("");
        assert!(machine.node()["gpus"][1]["withheld"].is_object());

        // A pod's process does not count as foreign.
        machine.submit("own -g 1", "echo 1 > driver/gpu0/processes/$$; exec sleep 300");
        let node = machine.wait_for_conditions(&["-", "foreign-process"]);
        assert_eq!(
            node["gpus"][1]["withheld"]["message"],
            format!("process {foreign_pid} (sleep) is using it")
        );

        assert_eq!(machine.submit("next -g 1", "true")["phase"], "Pending");
        drop(foreign_process);
        machine.finish("next", "Completed");
        let mut event_types = column(&machine.cluster.ask("history --entity-name n"), "type");
        event_types.retain(|event_type| event_type.starts_with("gpu-"));
        assert_eq!(event_types, ["gpu-withheld", "gpu-restored"]);
    });
}

#[test]
fn a_driver_that_hangs_or_crashes_stops_neither_the_agent_nor_running_work() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("--container-engine none");
        machine.submit("w -g 1", "exec sleep 300");
        machine.cluster.wait_for_phase("Running", "w");

        // While the driver hangs, the agent runs work without GPUs, and can even be restarted.
        machine.set("hang", "");
        assert_eq!(machine.complete("meanwhile", "echo done"), "done");
        let node = machine.wait_for_conditions(&["driver-silent"]);
        assert_eq!(codes(&node["findings"]), ["driver-silent"]);
        agent.restart();
        assert_eq!(machine.complete("later", "echo done"), "done");
        machine.unset("hang");
        machine.wait_for_conditions(&["-"]);

        machine.set("crash", "");
        wait_until("the crash to be reported", || {
            codes(&machine.node()["findings"]) == ["driver-failed"]
        });
        let workload = machine.describe("w");
        assert_eq!(workload["phase"], "Running");
        assert_eq!(workload["pods"][0]["attempt"], json!(1));
    });
}

/// Runs `allot agent doctor`, and returns the codes of its findings. Checks that each finding has a
/// remedy, and that the command succeeds only if there are none.
fn doctor(machine: &Machine, flags: &str) -> Vec<String> {
    let output = machine.agent_command("n", &format!("doctor -o json {flags}")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
    let findings = &report["findings"];
    assert!(column(findings, "remedy").iter().all(|remedy| remedy.len() > 10));
    assert_eq!(output.status.success(), *findings == json!([]));
    codes(findings)
}

/// Runs an agent that is expected to exit at once, and returns what it printed to stderr.
fn startup_error(machine: &Machine, name: &str, flags: &str) -> String {
    text(&machine.agent_command(name, flags).output().unwrap().stderr)
}

#[test]
fn the_doctor_names_each_problem_with_a_remedy_and_passes_once_they_are_fixed() {
    on_a_machine(&["podman --version", "iptables --version"], |machine| {
        // At first nothing is set up.
        fs::remove_dir(machine.path("driver")).unwrap();
        assert_eq!(
            doctor(machine, "--container-engine none"),
            ["runs-nothing", "driver-missing", "not-joined"]
        );

        // The node gets a GPU and an identity, but its files and flags are wrong in many ways.
        machine.add_gpus(1);
        machine.enroll("n");
        machine.write_cdi(0, "0.5.0");
        machine.sh("chmod 644 n/identity.json; echo '{' > networks/rail.conf");
        assert_eq!(
            doctor(machine, "--exclude-gpus GPU-9 --copy-output-to absent"),
            [
                "network-unusable",
                "no-container-gpus",
                "unknown-gpu",
                "identity-exposed",
                "no-uvm",
                "folder-unwritable"
            ]
        );
        machine.sh("touch /dev/nvidia-uvm");
        let flags = "--host-processes --container-network typo --publish-address 198.18.0.1 \
                     --copy-output-to out";
        assert_eq!(
            doctor(machine, flags),
            [
                "no-containers",
                "network-unusable",
                "no-publish-address",
                "identity-exposed",
                "copies-exposed"
            ]
        );
        let error = startup_error(machine, "n", "--host-processes");
        assert!(error.contains("chmod 600"), "{error}");

        // Once the files are fixed, the doctor finds nothing.
        machine.write_cdi(1, "0.5.0");
        machine.sh("chmod 600 n/identity.json; rm networks/rail.conf");
        assert_eq!(doctor(machine, "--host-processes"), Vec::<String>::new());

        // An agent refuses to copy output to a folder in which anyone can write.
        assert!(startup_error(machine, "n", "--copy-output-to out").contains("chmod go-w"));

        // An agent that cannot join says why, and stores no identity.
        let cluster_url = machine.cluster.url();
        for (url, cause) in [("127.0.0.1:1", "start it with"), (cluster_url.as_str(), "join token")]
        {
            let error = startup_error(machine, "new", &format!("--url {url} --join-token junk"));
            assert!(error.contains(cause), "{error}");
            assert!(!machine.path("new/identity.json").exists());
        }
    });
}
