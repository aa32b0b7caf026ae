//! When one replica's copy of the log is damaged, readers use the other replicas, and a warning
//! names the replica and says how to repair it.

use std::{fs, process::Command, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Cluster, damage};
use crate::system::cluster::{column, text, wait_for, wait_until};

/// The projects of [`stopped_cluster`], in the order of their creation.
const PROJECTS: [&str; 4] = ["default", "alpha", "omega", "last"];

/// Returns a stopped cluster whose three replicas each have the whole log, and the position of the
/// commit that created the project `alpha`.
fn stopped_cluster() -> (Cluster, u64) {
    let mut cluster = Cluster::start("--nodes 1 --hollow --replicas 3");
    for project in &PROJECTS[1..] {
        cluster.ask(&format!("project create {project}"));
    }
    let alpha_position =
        cluster.ask("history --entity-name alpha")[0]["position"].as_u64().unwrap();
    let has_last_commit =
        |replica| text(&fs::read(cluster.first_block(replica)).unwrap()).contains("last");
    wait_until("every replica to have every commit", || (0..3).all(has_last_commit));
    cluster.stop(Signal::SIGTERM);
    (cluster, alpha_position)
}

/// Deletes the folders of the projections services, so that the services read the log from its
/// start, as after an upgrade.
fn delete_projections(cluster: &Cluster) {
    for replica in 0..3 {
        fs::remove_dir_all(cluster.layout.of_replica("projections", replica)).unwrap();
    }
}

#[tokio::test]
async fn a_damaged_replica_is_bypassed_even_as_the_leader_and_is_reported_until_it_is_repaired() {
    let (mut cluster, alpha_position) = stopped_cluster();
    damage(&cluster.first_block(1), "alpha");
    delete_projections(&cluster);
    cluster.resume();

    // Make the damaged replica the leader. A request can fail during an election, so it is retried.
    let log = cluster.log().await;
    let prefer_damaged = json!({"placement": {"preferred": "bus-2"}});
    loop {
        if let Ok((_, servers)) = log.head_and_servers().await
            && servers[0] == "bus-2"
        {
            break;
        }
        log.jetstream
            .request::<_, _, Value>("STREAM.LEADER.STEPDOWN.ALLOT", &prefer_damaged)
            .await
            .ok();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }

    // Replays, backups and the history see the whole log every time.
    let expected_warning = format!("the replica on bus-2 is damaged at position {alpha_position}");
    for round in 0..8 {
        let replay = cluster.ask("replay");
        assert_eq!(replay["matchesLive"], true, "{replay}");
        assert!(replay["warnings"].to_string().contains(&expected_warning), "{replay}");
        assert_eq!(cluster.back_up(&format!("saved-{round}"))["commitHash"], replay["commitHash"]);
        let history = cluster.ask("history --entity-type project --events");
        assert_eq!(column(&history, "entityName"), PROJECTS);
    }
    let warnings = wait_for("a warning", || {
        let status = cluster.ask("status");
        status["warnings"].as_array().filter(|warnings| !warnings.is_empty()).cloned()
    });
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(warnings[0].as_str().unwrap().contains("empty its store"), "{warnings:?}");

    // Following that advice repairs the replica.
    cluster.stop(Signal::SIGTERM);
    let damaged_store = cluster.layout.of_replica("bus", 1);
    fs::remove_dir_all(&damaged_store).unwrap();
    cluster.resume();
    wait_until("the replica to copy the log", || {
        let mut grep = Command::new("grep");
        grep.args(["-rq", "--include=*.blk", "alpha"]).arg(&damaged_store);
        grep.status().unwrap().success()
    });
    assert_eq!(cluster.ask("replay")["warnings"], json!([]));
}

#[test]
fn unread_damage_is_found_and_a_commit_is_lost_only_if_every_replica_of_it_is_damaged() {
    let (mut cluster, alpha_position) = stopped_cluster();
    for replica in [0, 2] {
        damage(&cluster.first_block(replica), "alpha");
    }
    // The services start from their snapshots, and so do not need that commit.
    cluster.resume();
    let is_reported =
        |server| cluster.print("status").contains(&format!("the replica on {server} is damaged"));
    wait_until("both replicas to be reported", || is_reported("bus-1") && is_reported("bus-3"));
    assert_eq!(cluster.ask("replay")["matchesLive"], true);

    // Damage the last good copy too.
    cluster.stop(Signal::SIGTERM);
    damage(&cluster.first_block(1), "alpha");
    cluster.resume();
    cluster.assert_refusal_contains(
        "replay",
        &format!("the commit at position {alpha_position} is missing"),
    );
}

#[test]
fn truncating_one_replica_loses_nothing() {
    let (mut cluster, _) = stopped_cluster();
    let block = cluster.first_block(0);
    let bytes = fs::read(&block).unwrap();
    fs::write(&block, &bytes[..bytes.len() / 2]).unwrap();
    delete_projections(&cluster);

    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), PROJECTS);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}
