//! The usage history is in backups, and a damaged store of it is set aside.

use std::{fs, path::PathBuf};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{AS_SERVICE, Cluster, assert_says};
use crate::system::{
    api::Api,
    cluster::{column, wait_for, wait_until},
};

/// A workload that has held two GPUs, and has ended. So only the stored history has its samples.
struct Sampled {
    cluster: Cluster,
    id: Value,
    position: Value,
}

impl Sampled {
    fn start() -> Self {
        let cluster = Cluster::start("--nodes 1");
        cluster.ask("training submit pair -g 2 -- sleep 600");
        let id = cluster.reach("Running", "pair")["id"].clone();
        let position = cluster.ask("status")["position"].clone();
        let sampled = Self { cluster, id, position };
        wait_until("a sample", || sampled.gpus() == "2");
        sampled.cluster.ask("workload delete pair");
        wait_until("it to go", || !sampled.cluster.run("workload describe pair").status.success());
        sampled
    }

    /// The mean that the usage history has of its GPUs, or nothing.
    fn gpus(&self) -> String {
        let [start, end] = [3_600_000, 0].map(|ago| format_time(wall_clock() - ago));
        let Self { cluster, id, position } = self;
        let query = format!(
            "metricType=GPU_ALLOCATION&start={start}&end={end}&numberOfSamples=1&at={position}"
        );
        let reply =
            Api::new(cluster, cluster.bearer()).get(&format!("/workloads/{id}/metrics?{query}"));
        column(&reply["measurements"][0]["values"], "value").concat()
    }

    fn store(&self) -> PathBuf {
        self.cluster.layout.projections().join("usage")
    }
}

#[test]
fn a_restore_brings_the_usage_history_back() {
    let mut sampled = Sampled::start();
    let spans = sampled.cluster.back_up("saved")["usageSpans"].as_u64().unwrap();
    assert!(spans >= 3, "a minute, an hour and a day");

    // The next backup mends a file that is damaged.
    let file =
        fs::read_dir(sampled.cluster.path("saved/usage")).unwrap().next().unwrap().unwrap().path();
    fs::write(&file, "rotten").unwrap();
    assert_says(sampled.cluster.refusal("backup saved --verify"), "is damaged");
    sampled.cluster.back_up("saved");
    assert!(
        sampled.cluster.ask("backup saved --verify")["usageSpans"].as_u64().unwrap() >= spans
            && file.exists()
    );

    sampled.cluster.stop(Signal::SIGTERM);
    sampled.cluster.lose_the_log();
    fs::remove_dir_all(sampled.cluster.layout.projections()).unwrap();
    sampled.cluster.flags += " --restore saved";
    sampled.cluster.resume();
    wait_until("the samples", || sampled.gpus() == "2");
}

#[test]
fn a_damaged_usage_store_is_set_aside_and_a_backup_fills_the_new_one() {
    let mut sampled = Sampled::start();
    sampled.cluster.back_up("saved");
    for (earlier_damages, file) in ["conf", "db"].into_iter().enumerate() {
        sampled.cluster.stop(Signal::SIGTERM);
        let path = sampled.store().join(file);
        fs::write(&path, vec![0xff; fs::read(&path).unwrap().len()]).unwrap();
        sampled.cluster.resume();
        assert_eq!(column(&sampled.cluster.ask("project list"), "name"), ["default"]);
        let warning = wait_for("a warning", || {
            sampled.cluster.ask("status")["warnings"].get(earlier_damages).cloned()
        });
        let aside = warning
            .as_str()
            .unwrap()
            .split("set aside in ")
            .nth(1)
            .unwrap()
            .split(';')
            .next()
            .unwrap();
        assert!(PathBuf::from(aside).join(file).exists(), "{warning}");
        assert_eq!(sampled.gpus(), "");

        // An empty history takes nothing from the backup.
        sampled.cluster.back_up("saved");
        sampled.cluster.ask(&format!("restore saved --usage-only {AS_SERVICE}"));
        wait_until("the samples", || sampled.gpus() == "2");
        let runtime = tokio::runtime::Runtime::new().unwrap();
        // As a day later, when the bus has dropped what was restored.
        runtime.block_on(async {
            sampled.cluster.log().await.jetstream.delete_stream("ALLOT_USAGE").await.unwrap()
        });
    }
}

#[test]
fn what_is_left_of_an_incomplete_usage_store_is_kept() {
    let mut sampled = Sampled::start();
    sampled.cluster.stop(Signal::SIGTERM);
    // The store then lacks writes that are known to have reached the disk.
    fs::write(sampled.store().join("flushed"), "1000000").unwrap();
    sampled.cluster.resume();
    wait_until("a warning", || sampled.cluster.print("status").contains("set aside"));
    assert_eq!(sampled.gpus(), "2");
}
