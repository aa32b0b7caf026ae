//! What the agent finds, and what the doctor says of it.

use std::fs;

use serde_json::{Value, json};

use super::machine::{GIB, Machine, codes, on_a_machine};
use crate::system::cluster::{Background, column, text, wait_until};

#[test]
fn gpus_are_reported_with_their_topology_and_labels_less_what_the_operator_keeps_back() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(4);
        for (index, nvlink, switch) in [(0, "a", "x"), (1, "b", "x"), (2, "a", "y"), (3, "b", "z")]
        {
            machine.add_pci_device(index + 1, switch, index / 2);
            for (file, value) in [
                ("nvlink", nvlink),
                ("switch", switch),
                ("clique", "7"),
                ("reserved", &GIB.to_string()),
            ] {
                machine.set(&format!("gpu{index}/{file}"), value);
            }
        }
        let mut agent =
            machine.agent("--exclude-gpus 3 --reserve-cpu 0.5 --reserve-memory 1Gi --resource example.com/licence=2");
        let node = machine.wait_for_conditions(&["-", "-", "-", "excluded"]);
        let each = |field| column(&node["gpus"], field).join(" ");
        assert_eq!(
            ["uuid", "numaNode", "linkGroup", "pcieGroup"].map(each),
            ["GPU-0 GPU-1 GPU-2 GPU-3", "0 0 1 1", "1 2 1 2", "1 1 null null"]
        );
        assert_eq!(node["gpus"][0]["memoryBytes"], 79 * GIB);
        assert_eq!(
            node["cpuCores"],
            std::thread::available_parallelism().unwrap().get() as f64 - 0.5
        );
        let memory: u64 = machine.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").parse().unwrap();
        assert_eq!(
            (&node["memoryBytes"], &node["extendedResources"]),
            (&json!(memory * 1024 - GIB), &json!({"example.com/licence": 2}))
        );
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
        assert_eq!(machine.complete("linked -g 2", "echo $CUDA_VISIBLE_DEVICES"), "GPU-0,GPU-2");
        assert_eq!(machine.submit("too-many -g 4", "true")["reason"]["code"], "never-fits");

        // After a reboot the driver may count them in another order.
        machine.sh("cd driver; mv gpu0 was; mv gpu1 gpu0; mv was gpu1");
        agent.restart();
        assert_eq!(column(&machine.node()["gpus"], "uuid"), ["GPU-0", "GPU-1", "GPU-2", "GPU-3"]);
    });
}

/// Each is its slot, its profile and its GPU instance, whose two files have the minor numbers 10 and 11 times that.
fn divide(machine: &Machine, devices: &[(u32, &str, u32)]) {
    machine.sh("mkdir /dev/nvidia-caps /proc/driver/nvidia-caps");
    for (slot, profile, instance) in devices {
        let folder = format!("gpu0/mig{slot}");
        machine.add_device(
            &folder,
            &format!("MIG-{slot}"),
            &format!("NVIDIA H100 80GB HBM3 MIG {profile}"),
            10 * GIB,
        );
        machine.set(&format!("{folder}/instance"), instance);
        for (name, minor) in [("access", instance * 10), ("ci0/access", instance * 11)] {
            machine.sh(&format!(
                "echo gpu7/gi{instance}/{name} {minor} >> /proc/driver/nvidia-caps/mig-minors
                 mknod -m 444 /dev/nvidia-caps/nvidia-cap{minor} c 240 {minor}"
            ));
        }
    }
}

fn held(machine: &Machine) -> Value {
    machine.cluster.ask("project describe default")["queues"][0]["gpu"]["held"].take()
}

#[test]
fn under_the_single_strategy_a_mig_device_is_one_whole_gpu() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        divide(machine, &[(0, "3g.40gb", 1), (4, "3g.40gb", 2)]);
        let _agent = machine.agent("");
        let labels = &machine.node()["labels"];
        assert_eq!(
            [&labels["nvidia.com/gpu.product"], &labels["nvidia.com/mig.strategy"]],
            ["NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", "single"]
        );
        machine.submit(
            "w -g 1",
            "echo $CUDA_VISIBLE_DEVICES; can /dev/nvidia7 /dev/nvidia-caps/*; exec sleep 300",
        );
        assert_eq!(machine.output("w", 2), ["MIG-0", "nvidia7 nvidia-cap10 nvidia-cap11"]);
        assert_eq!(held(machine), 1);
        let fraction = machine.submit("fraction --gpu-portion-request 0.5", "true");
        assert!(
            fraction["reason"]["remedy"].as_str().unwrap().contains("MIG device has no fractions"),
            "{fraction}"
        );
    });
}

#[test]
fn under_the_mixed_strategy_a_mig_device_is_asked_for_by_profile_and_charged_by_its_slices() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        divide(machine, &[(0, "1g.10gb", 1), (1, "3g.40gb", 2)]);
        let _agent = machine.agent("");
        assert_eq!(machine.node()["labels"]["nvidia.com/mig-3g.40gb.count"], "1");
        let gpus =
            |workload: &str| machine.submit(workload, "exec sleep 300")["pods"][0]["gpus"].clone();
        assert_eq!(gpus("slice --extended-resource nvidia.com/mig-3g.40gb=1"), json!(["MIG-1"]));
        assert_eq!(held(machine), 3);
        assert_eq!(gpus("whole -g 1"), json!(["GPU-1"]));
        assert_eq!(
            [gpus("second -g 1"), gpus("again --extended-resource nvidia.com/mig-3g.40gb=1")],
            [Value::Null, Value::Null]
        );
    });
}

#[test]
fn a_gpu_that_a_foreign_process_uses_is_withheld_until_it_leaves() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(2);
        let stranger = Background(std::process::Command::new("sleep").arg("300").spawn().unwrap());
        machine.set(&format!("gpu1/graphics/{}", stranger.0.id()), GIB);
        let _agent = machine.agent("");
        assert!(machine.node()["gpus"][1]["withheld"].is_object());
        machine.submit("own -g 1", "echo 1 > driver/gpu0/processes/$$; exec sleep 300");
        let node = machine.wait_for_conditions(&["-", "foreign-process"]);
        assert_eq!(
            node["gpus"][1]["withheld"]["message"],
            format!("process {} (sleep) is using it", stranger.0.id())
        );
        assert_eq!(machine.submit("next -g 1", "true")["phase"], "Pending");
        drop(stranger);
        machine.finish("next", "Completed");
        let types = column(&machine.cluster.ask("history --entity-name n"), "type");
        assert_eq!(
            types.iter().filter(|own| own.starts_with("gpu-")).collect::<Vec<_>>(),
            ["gpu-withheld", "gpu-restored"]
        );
    });
}

#[test]
fn a_driver_that_hangs_or_crashes_stops_neither_the_agent_nor_running_work() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        let mut agent = machine.agent("--container-engine none");
        machine.submit("w -g 1", "exec sleep 300");
        machine.cluster.reach("Running", "w");

        machine.set("hang", "");
        assert_eq!(machine.complete("meanwhile", "echo done"), "done");
        assert_eq!(
            codes(&machine.wait_for_conditions(&["driver-silent"])["findings"]),
            ["driver-silent"]
        );
        agent.restart();
        assert_eq!(machine.complete("later", "echo done"), "done");
        machine.unset("hang");
        machine.wait_for_conditions(&["-"]);

        machine.set("crash", "");
        wait_until("the crash to be reported", || {
            codes(&machine.node()["findings"]) == ["driver-failed"]
        });
        let workload = machine.cluster.ask("workload describe w");
        assert_eq!(
            (&workload["phase"], &workload["pods"][0]["attempt"]),
            (&json!("Running"), &json!(1))
        );
    });
}

#[test]
fn the_doctor_names_each_fault_with_its_remedy_and_is_content_once_they_are_mended() {
    on_a_machine(&["podman --version", "iptables --version"], |machine| {
        let doctor = |flags: &str| {
            let done =
                machine.agent_command("n", &format!("doctor -o json {flags}")).output().unwrap();
            let findings = serde_json::from_slice::<Value>(&done.stdout)
                .unwrap_or_else(|_| panic!("{}", text(&done.stderr)))["findings"]
                .take();
            assert!(column(&findings, "remedy").iter().all(|remedy| remedy.len() > 10));
            assert_eq!(done.status.success(), findings == json!([]));
            codes(&findings)
        };
        fs::remove_dir(machine.path("driver")).unwrap();
        assert_eq!(
            doctor("--container-engine none"),
            ["runs-nothing", "driver-missing", "not-joined"]
        );

        machine.add_gpus(1);
        machine.enroll("n");
        machine.write_cdi(0, "0.5.0");
        machine.sh("chmod 644 n/identity.json; echo '{' > networks/rail.conf");
        assert_eq!(
            doctor("--exclude-gpus GPU-9 --copy-output-to absent"),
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
        assert_eq!(
            doctor(
                "--host-processes --container-network typo --publish-address 198.18.0.1 --copy-output-to out"
            ),
            [
                "no-containers",
                "network-unusable",
                "no-publish-address",
                "identity-exposed",
                "copies-exposed"
            ]
        );
        let refused = machine.agent_command("n", "--host-processes").output().unwrap();
        assert!(text(&refused.stderr).contains("chmod 600"), "{}", text(&refused.stderr));

        machine.write_cdi(1, "0.5.0");
        machine.sh("chmod 600 n/identity.json; rm networks/rail.conf");
        assert_eq!(doctor("--host-processes"), [""; 0]);
        assert!(
            text(&machine.agent_command("n", "--copy-output-to out").output().unwrap().stderr)
                .contains("chmod go-w")
        );
        for (url, cause) in
            [("127.0.0.1:1", "start it with"), (machine.cluster.url().as_str(), "join token")]
        {
            let refused = machine
                .agent_command("new", &format!("--url {url} --join-token junk"))
                .output()
                .unwrap();
            assert!(
                text(&refused.stderr).contains(cause)
                    && !machine.path("new/identity.json").exists()
            );
        }
    });
}
