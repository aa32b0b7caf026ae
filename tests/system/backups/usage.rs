//! Backups include the usage history, and a damaged usage store is set aside and replaced.

use std::{
    fs,
    path::{Path, PathBuf},
};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{AS_SERVICE, Cluster};
use crate::system::{
    api::Api,
    cluster::{column, wait_for, wait_until},
};

/// A workload that held two GPUs and was deleted, so that only the usage history has its samples.
struct PastWorkload {
    id: Value,
    /// A position of the log at which the workload existed. The API needs it to find the workload.
    position: Value,
}

impl PastWorkload {
    /// Runs the workload until its usage has been sampled, and then deletes it.
    fn run_on(cluster: &Cluster) -> Self {
        cluster.ask("training submit pair -g 2 -- sleep 600");
        let id = cluster.wait_for_phase("Running", "pair")["id"].clone();
        let position = cluster.ask("status")["position"].clone();
        let workload = Self { id, position };
        wait_until("a sample", || workload.mean_gpus(cluster) == "2");
        cluster.ask("workload delete pair");
        wait_until("the workload to be deleted", || {
            !cluster.run("workload describe pair").status.success()
        });
        workload
    }

    /// Returns the workload's mean GPU allocation in the last hour, according to the usage history.
    /// The string is empty if the history has no samples of it.
    fn mean_gpus(&self, cluster: &Cluster) -> String {
        let start = format_time(wall_clock() - 3_600_000);
        let end = format_time(wall_clock());
        let Self { id, position } = self;
        let query = format!(
            "metricType=GPU_ALLOCATION&start={start}&end={end}&numberOfSamples=1&at={position}"
        );
        let reply =
            Api::new(cluster, cluster.bearer()).get(&format!("/workloads/{id}/metrics?{query}"));
        column(&reply["measurements"][0]["values"], "value").concat()
    }
}

fn usage_store(cluster: &Cluster) -> PathBuf {
    cluster.layout.projections().join("usage")
}

#[test]
fn a_restore_brings_the_usage_history_back() {
    let mut cluster = Cluster::start("--nodes 1");
    let workload = PastWorkload::run_on(&cluster);
    let spans = cluster.back_up("saved")["usageSpans"].as_u64().unwrap();
    assert!(spans >= 3, "the backup must have a span each for a minute, an hour and a day");

    // Verification finds a damaged usage file, and the next backup repairs it.
    let usage_file =
        fs::read_dir(cluster.path("saved/usage")).unwrap().next().unwrap().unwrap().path();
    fs::write(&usage_file, "rotten").unwrap();
    cluster.assert_refusal_contains("backup saved --verify", "is damaged");
    cluster.back_up("saved");
    assert!(cluster.ask("backup saved --verify")["usageSpans"].as_u64().unwrap() >= spans);
    assert!(usage_file.exists());

    cluster.stop(Signal::SIGTERM);
    cluster.erase_bus_store();
    fs::remove_dir_all(cluster.layout.projections()).unwrap();
    cluster.flags += " --restore saved";
    cluster.resume();
    wait_until("the samples", || workload.mean_gpus(&cluster) == "2");
}

#[test]
fn a_damaged_usage_store_is_set_aside_and_a_backup_fills_the_new_one() {
    let mut cluster = Cluster::start("--nodes 1");
    let workload = PastWorkload::run_on(&cluster);
    cluster.back_up("saved");

    for (round, file) in ["conf", "db"].into_iter().enumerate() {
        // The cluster starts even though one of the store's files is overwritten.
        cluster.stop(Signal::SIGTERM);
        let path = usage_store(&cluster).join(file);
        let length = fs::read(&path).unwrap().len();
        fs::write(&path, vec![0xff; length]).unwrap();
        cluster.resume();
        assert_eq!(column(&cluster.ask("project list"), "name"), ["default"]);

        // Each round adds a warning, which says where the damaged store was moved to.
        let warning =
            wait_for("a warning", || cluster.ask("status")["warnings"].get(round).cloned());
        let warning = warning.as_str().unwrap();
        let after_prefix = warning.split("set aside in ").nth(1).unwrap();
        let moved_to = after_prefix.split(';').next().unwrap();
        assert!(Path::new(moved_to).join(file).exists(), "{warning}");
        assert_eq!(workload.mean_gpus(&cluster), "");

        // Backing up the empty history removes nothing from the backup.
        cluster.back_up("saved");
        cluster.ask(&format!("restore saved --usage-only {AS_SERVICE}"));
        wait_until("the samples", || workload.mean_gpus(&cluster) == "2");

        // The bus keeps restored usage for a day. Deleting it imitates that day's end, so that the
        // next round's store starts empty.
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(async {
            cluster.log().await.jetstream.delete_stream("ALLOT_USAGE").await.unwrap()
        });
    }
}

#[test]
fn what_is_left_of_an_incomplete_usage_store_is_kept() {
    let mut cluster = Cluster::start("--nodes 1");
    let workload = PastWorkload::run_on(&cluster);
    cluster.stop(Signal::SIGTERM);

    // The file `flushed` counts the writes that reached the disk. With a count this high, the store
    // appears to have lost some.
    fs::write(usage_store(&cluster).join("flushed"), "1000000").unwrap();
    cluster.resume();
    wait_until("a warning", || cluster.print("status").contains("set aside"));
    assert_eq!(workload.mean_gpus(&cluster), "2");
}
