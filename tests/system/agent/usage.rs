//! What the agent measures, as `allot top` and the consumption report show it.

use serde_json::{Value, json};

use super::machine::{GIB, IMAGE, Machine, PODMAN, on_a_machine};
use crate::system::{cluster::wait_for, notifications::story, receivers::Receiver};

/// Waits until a row of `allot top SUBJECT` has a value for `measure` that `is_wanted` accepts.
/// Returns all the values of that row.
#[track_caller]
fn wait_for_top(
    machine: &Machine,
    subject: &str,
    row: usize,
    measure: &str,
    is_wanted: impl Fn(f64) -> bool,
) -> Value {
    wait_for(&format!("{measure} in top {subject}"), || {
        let values = machine.cluster.ask(&format!("top {subject}"))[row]["values"].take();
        let value = values[measure].as_f64()?;
        if is_wanted(value) { Some(values) } else { None }
    })
}

/// Returns the values of these measures as a JSON array, with `null` for one that is missing.
fn select(values: &Value, measures: &[&str]) -> Value {
    measures.iter().map(|measure| values[*measure].clone()).collect()
}

#[test]
fn each_gpu_and_each_share_of_one_is_measured_and_adds_up() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(3);
        machine.sh("mkdir -m 777 driver/gpu0/busy driver/gpu1/busy; \
                    echo 1000 > driver/gpu0/traffic; echo 50 > driver/gpu0/profile");
        let _agent = machine.agent("");

        // One workload has the first GPU, two share the second, and the third GPU stays free.
        for (name, flags, gibibytes, busy_percent) in [
            ("whole", "-g 1", 30, 90),
            ("busy", "--gpu-portion-request 0.25", 10, 40),
            ("lazy", "--gpu-portion-request 0.5", 20, 0),
        ] {
            let gpu = "driver/gpu${CUDA_VISIBLE_DEVICES#GPU-}";
            let bytes = gibibytes * GIB;
            let script = format!(
                "echo {bytes} > {gpu}/processes/$$; echo {busy_percent} > {gpu}/busy/$$; \
                 echo $CUDA_VISIBLE_DEVICES; exec sleep 300"
            );
            machine.submit(&format!("{name} {flags}"), &script);
            let expected_gpu = if name == "whole" { "GPU-0" } else { "GPU-1" };
            assert_eq!(machine.output(name, 1), [expected_gpu]);
        }

        // The measures are right for a workload, a pod and a GPU, and for each kind of total.
        let gpu_use = |values: &Value| {
            let measures =
                ["gpu-utilization", "gpu-memory-used-bytes", "gpus-allocated", "gpus-idle"];
            select(values, &measures)
        };
        let lazy =
            wait_for_top(machine, "workloads lazy", 0, "gpu-idle-seconds", |seconds| seconds > 7.0);
        assert_eq!(gpu_use(&lazy), json!([0, 20 * GIB, 0.5, 0.5]));
        let top_row =
            |subject, row| wait_for_top(machine, subject, row, "gpu-utilization", |_| true);
        assert_eq!(gpu_use(&top_row("pods busy", 0)), json!([40, 10 * GIB, 0.25, 0]));
        assert_eq!(gpu_use(&top_row("gpus n", 1)), json!([40, 30 * GIB, 0.75, 0.5]));
        assert_eq!(gpu_use(&top_row("gpus n", 2)), json!([0, 0, 0, null]));
        for subject in ["nodes", "pools", "cluster", "projects", "departments"] {
            let totals = gpu_use(&top_row(subject, 0));
            assert_eq!(totals, json!([43.333333, 60 * GIB, 1.75, 0.5]), "{subject}");
        }

        // A GPU's profiling counters are shown for a pod only if it has the whole GPU. The stand-in
        // reports each as its NVML id (2, 5 and 20) plus the 50 in `gpu0/profile`.
        let whole = top_row("workloads whole", 0);
        let counters = ["sm-activity", "tensor-activity", "pcie-sent-bytes-per-second"];
        assert_eq!(select(&whole, &counters), json!([52, 55, 70 << 20]));
        assert_eq!(select(&lazy, &counters), json!([null, null, null]));
        let nvlink_kib_per_second = |direction: &str| {
            whole[format!("nvlink-{direction}-bytes-per-second")].as_f64().unwrap() / 1024.0
        };
        let sent = nvlink_kib_per_second("sent");
        let received = nvlink_kib_per_second("received");
        assert!((sent - 1000.0).abs() < 100.0, "{sent}");
        assert!((received - 500.0).abs() < 50.0, "{received}");

        let table = machine.cluster.print("top");
        assert!(table.contains("90%") && table.contains("30Gi"), "{table}");
        assert!(!table.contains("QUOTA"), "{table}");

        // Of the 1.75 allocated GPUs 0.5 are idle, which is less than half of the sampled hours.
        let report = wait_for("idle hours", || {
            let report = machine.cluster.ask("report consumption")[0].take();
            let idle_hours = report["sampledIdleGpuHours"].as_f64()?;
            if idle_hours > 0.0 { Some(report) } else { None }
        });
        let idle_hours = report["sampledIdleGpuHours"].as_f64().unwrap();
        let gpu_hours = report["gpuHours"].as_f64().unwrap();
        let sampled_percent = report["sampledPercent"].as_f64().unwrap();
        let sampled_hours = gpu_hours * sampled_percent / 100.0;
        assert!(sampled_percent <= 100.0, "{report}");
        assert!(idle_hours < sampled_hours / 2.0, "{report}");

        // A GPU's fault is sent to a notification channel.
        let webhook = Receiver::http();
        let line = format!("channel set ops --webhook {} --events gpu-fault", webhook.url);
        machine.cluster.ask(&line);
        machine.set("gpu2/xid", 79);
        webhook.expect("GPU-2", 200);
        assert_eq!(story(&webhook), ["channel-set", "gpu-fault n"]);
    });
}

#[test]
fn the_cores_and_memory_of_processes_and_containers_are_measured() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agent = machine.agent("--exclude-gpus all");

        // The shell holds 40 MB. All the computing is done by children that have ended by the time
        // of the next sample, and their time must count too.
        let script = "held=$(head -c 40000000 /dev/zero | tr '\\0' x); \
                      while :; do head -c 5000000 /dev/zero | md5sum > /dev/null; done";
        for workload in ["process".to_owned(), format!("container -i {IMAGE}")] {
            // On a busy machine, a pod gets CPU time in proportion to its request. These pods
            // therefore request as much as their limit.
            machine
                .submit(&format!("{workload} --cpu-core-request 0.3 --cpu-core-limit 0.3"), script);
        }
        machine.submit("asleep", "exec sleep 300");

        for name in ["process", "container"] {
            let subject = format!("workloads {name}");
            wait_for_top(machine, &subject, 0, "cpu-used-cores", |cores| {
                (0.05..0.4).contains(&cores)
            });
            wait_for_top(machine, &subject, 0, "memory-used-bytes", |bytes| {
                (40e6..250e6).contains(&bytes)
            });
        }
        let asleep =
            wait_for_top(machine, "workloads asleep", 0, "cpu-used-cores", |cores| cores == 0.0);
        assert!(asleep["memory-used-bytes"].as_f64().unwrap() < 20e6, "{asleep}");
        assert!(asleep["gpu-utilization"].is_null(), "{asleep}");
        wait_for_top(machine, "nodes", 0, "cpu-used-cores", |cores| cores > 0.1);
    });
}
