//! A replica whose copy of the log is damaged is read around, named, and mended as the warning says.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{Cluster, assert_says, damage};
use crate::system::cluster::{column, text, wait_for, wait_until};

const PROJECTS: [&str; 4] = ["default", "alpha", "omega", "last"];

/// A stopped cluster of three replicas, and the position of the commit that has the text `alpha`.
fn stopped_cluster() -> (Cluster, u64) {
    let mut cluster = Cluster::start("--nodes 1 --hollow --replicas 3");
    for project in &PROJECTS[1..] {
        cluster.ask(&format!("project create {project}"));
    }
    let position = cluster.ask("history --entity-name alpha")[0]["position"].as_u64().unwrap();
    let has_all = |replica| {
        text(&fs::read(cluster.stream_folder(replica).join("1.blk")).unwrap()).contains("last")
    };
    wait_until("every replica to have every commit", || (0..3).all(has_all));
    cluster.stop(Signal::SIGTERM);
    (cluster, position)
}

/// The services then read the log from its start, as they do after an upgrade.
fn forget_projections(cluster: &Cluster) {
    for replica in 0..3 {
        fs::remove_dir_all(cluster.layout.of_replica("projections", replica)).unwrap();
    }
}

#[tokio::test]
async fn one_damaged_replica_is_read_around_even_as_the_leader_and_is_named_until_it_is_mended() {
    let (mut cluster, position) = stopped_cluster();
    damage(&cluster.stream_folder(1).join("1.blk"), "alpha");
    forget_projections(&cluster);
    cluster.resume();
    let log = cluster.log().await;
    while log.head_and_servers().await.ok().is_none_or(|(_, servers)| servers[0] != "bus-2") {
        let to_the_damaged = json!({"placement": {"preferred": "bus-2"}});
        log.jetstream
            .request::<_, _, serde_json::Value>("STREAM.LEADER.STEPDOWN.ALLOT", &to_the_damaged)
            .await
            .ok();
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }

    let named = format!("the replica on bus-2 is damaged at position {position}");
    for round in 0..8 {
        let replay = cluster.ask("replay");
        assert!(
            replay["matchesLive"] == true && replay["warnings"].to_string().contains(&named),
            "{replay}"
        );
        assert_eq!(cluster.back_up(&format!("saved-{round}"))["commitHash"], replay["commitHash"]);
        assert_eq!(
            column(&cluster.ask("history --entity-type project --events"), "entityName"),
            PROJECTS
        );
    }
    let warnings = wait_for("a warning", || {
        cluster.ask("status")["warnings"].as_array().filter(|all| !all.is_empty()).cloned()
    });
    assert!(
        warnings.len() == 1 && warnings[0].as_str().unwrap().contains("empty its store"),
        "{warnings:?}"
    );

    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.of_replica("bus", 1)).unwrap();
    cluster.resume();
    let is_copied = || {
        let mut grep = Command::new("grep");
        grep.args(["-rq", "--include=*.blk", "alpha"])
            .arg(cluster.layout.of_replica("bus", 1))
            .status()
            .unwrap()
            .success()
    };
    wait_until("the replica to copy the log", is_copied);
    assert_eq!(cluster.ask("replay")["warnings"], json!([]));
}

#[test]
fn damage_that_nobody_has_read_is_found_and_the_log_is_damaged_only_where_every_replica_is() {
    let (mut cluster, position) = stopped_cluster();
    for replica in [0, 2] {
        damage(&cluster.stream_folder(replica).join("1.blk"), "alpha");
    }
    // The services start from their snapshots, and so do not need that commit.
    cluster.resume();
    let is_named =
        |server| cluster.print("status").contains(&format!("the replica on {server} is damaged"));
    wait_until("both replicas to be named", || is_named("bus-1") && is_named("bus-3"));
    assert_eq!(cluster.ask("replay")["matchesLive"], true);

    cluster.stop(Signal::SIGTERM);
    damage(&cluster.stream_folder(1).join("1.blk"), "alpha");
    cluster.resume();
    assert_says(
        cluster.refusal("replay"),
        &format!("the commit at position {position} is missing"),
    );
}

#[test]
fn a_replica_that_was_cut_short_loses_nothing() {
    let (mut cluster, _) = stopped_cluster();
    let block = cluster.stream_folder(0).join("1.blk");
    let bytes = fs::read(&block).unwrap();
    fs::write(&block, &bytes[..bytes.len() / 2]).unwrap();
    forget_projections(&cluster);
    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), PROJECTS);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}
