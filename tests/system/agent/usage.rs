//! What the agent measures, as `allot top` and the consumption report show it.

use serde_json::{Value, json};

use super::machine::{GIB, Machine, PODMAN, on_a_machine};
use crate::system::{cluster::wait_for, notifications::story, receivers::Receiver};

/// Waits until the row's values have this measure, and it is as wanted.
#[track_caller]
fn top(
    machine: &Machine,
    line: &str,
    row: usize,
    measure: &str,
    is_wanted: impl Fn(f64) -> bool,
) -> Value {
    wait_for(&format!("{measure} in top {line}"), || {
        Some(machine.cluster.ask(&format!("top {line}"))[row]["values"].take())
            .filter(|own| own[measure].as_f64().is_some_and(&is_wanted))
    })
}

fn pick(values: &Value, measures: &str) -> Value {
    measures.split(' ').map(|measure| values[measure].clone()).collect()
}

#[test]
fn each_gpu_and_each_share_of_one_is_measured_and_adds_up() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(3);
        machine.sh("mkdir -m 777 driver/gpu0/busy driver/gpu1/busy; echo 1000 > driver/gpu0/traffic; echo 50 > driver/gpu0/profile");
        let _agent = machine.agent("");
        for (name, flags, gibibytes, percent) in [
            ("whole", "-g 1", 30, 90),
            ("busy", "--gpu-portion-request 0.25", 10, 40),
            ("lazy", "--gpu-portion-request 0.5", 20, 0),
        ] {
            let gpu = "driver/gpu${CUDA_VISIBLE_DEVICES#GPU-}";
            let script = format!(
                "echo {} > {gpu}/processes/$$; echo {percent} > {gpu}/busy/$$; echo $CUDA_VISIBLE_DEVICES; exec sleep 300",
                gibibytes * GIB
            );
            machine.submit(&format!("{name} {flags}"), &script);
            assert_eq!(machine.output(name, 1), [if name == "whole" { "GPU-0" } else { "GPU-1" }]);
        }
        let gpu = "gpu-utilization gpu-memory-used-bytes gpus-allocated gpus-idle";
        let lazy = top(machine, "workloads lazy", 0, "gpu-idle-seconds", |seconds| seconds > 7.0);
        assert_eq!(pick(&lazy, gpu), json!([0, 20 * GIB, 0.5, 0.5]));
        let row = |line, row| top(machine, line, row, "gpu-utilization", |_| true);
        assert_eq!(pick(&row("pods busy", 0), gpu), json!([40, 10 * GIB, 0.25, 0]));
        assert_eq!(pick(&row("gpus n", 1), gpu), json!([40, 30 * GIB, 0.75, 0.5]));
        assert_eq!(pick(&row("gpus n", 2), gpu), json!([0, 0, 0, null]));
        for line in ["nodes", "pools", "cluster", "projects", "departments"] {
            assert_eq!(pick(&row(line, 0), gpu), json!([43.333333, 60 * GIB, 1.75, 0.5]), "{line}");
        }

        // Only a whole GPU's counters are its pod's.
        let (whole, counters) =
            (row("workloads whole", 0), "sm-activity tensor-activity pcie-sent-bytes-per-second");
        assert_eq!(
            [pick(&whole, counters), pick(&lazy, counters)],
            [json!([52, 55, 70 << 20]), json!([null, null, null])]
        );
        let [sent, received] = ["sent", "received"]
            .map(|way| whole[format!("nvlink-{way}-bytes-per-second")].as_f64().unwrap() / 1024.0);
        assert!(
            (sent - 1000.0).abs() < 100.0 && (received - 500.0).abs() < 50.0,
            "{sent} {received}"
        );
        let table = machine.cluster.print("top");
        assert!(
            table.contains("90%") && table.contains("30Gi") && !table.contains("QUOTA"),
            "{table}"
        );

        let report = wait_for("idle hours", || {
            Some(machine.cluster.ask("report consumption")[0].take())
                .filter(|own| own["sampledIdleGpuHours"].as_f64() > Some(0.0))
        });
        let [idle, hours, percent] = ["sampledIdleGpuHours", "gpuHours", "sampledPercent"]
            .map(|field| report[field].as_f64().unwrap());
        assert!(percent <= 100.0 && idle < hours * percent / 100.0 / 2.0, "{report}");

        let hook = Receiver::http();
        machine.cluster.ask(&format!("channel set ops --webhook {} --events gpu-fault", hook.url));
        machine.set("gpu2/xid", 79);
        hook.expect("GPU-2", 200);
        assert_eq!(story(&hook), ["channel-set", "gpu-fault n"]);
    });
}

#[test]
fn the_cores_and_memory_of_processes_and_containers_are_measured() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agent = machine.agent("--exclude-gpus all");
        // All the work is done by children that have ended by the time of a sample.
        let script = "held=$(head -c 40000000 /dev/zero | tr '\\0' x); while :; do head -c 5000000 /dev/zero | md5sum > /dev/null; done";
        for workload in ["process".to_owned(), format!("container -i {}", super::machine::IMAGE)] {
            machine.submit(&format!("{workload} --cpu-core-limit 0.3"), script);
        }
        machine.submit("asleep", "exec sleep 300");
        for name in ["process", "container"] {
            top(machine, &format!("workloads {name}"), 0, "cpu-used-cores", |cores| {
                (0.05..0.4).contains(&cores)
            });
            top(machine, &format!("workloads {name}"), 0, "memory-used-bytes", |bytes| {
                (40e6..250e6).contains(&bytes)
            });
        }
        let asleep = top(machine, "workloads asleep", 0, "cpu-used-cores", |cores| cores == 0.0);
        assert!(
            asleep["memory-used-bytes"].as_f64().unwrap() < 20e6
                && asleep["gpu-utilization"].is_null(),
            "{asleep}"
        );
        top(machine, "nodes", 0, "cpu-used-cores", |cores| cores > 0.1);
    });
}
