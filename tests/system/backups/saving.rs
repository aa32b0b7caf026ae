//! Making, extending and verifying backups, and what a backup reveals about the live log.

use std::{
    fs::{self, File, OpenOptions},
    io::Write,
    os::unix::fs::PermissionsExt,
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{AS_SERVICE, Cluster, damage};
use crate::system::cluster::column;

/// This file of the backup `saved` holds all of a test's short log.
const COMMITS_FILE: &str = "saved/log/00000000000000000001.commits";

const VERIFY: &str = "backup saved --verify";

#[test]
fn a_backup_is_incremental_survives_an_interruption_and_is_verified_without_a_cluster() {
    // Two workloads wait for more GPUs than the node has. One has a secret and an upload, and the
    // other names an upload that was never stored.
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    fs::create_dir(cluster.path("code")).unwrap();
    fs::write(cluster.path("code/train.py"), "pass").unwrap();
    cluster.ask("training submit w -g 9 --upload code -e TOKEN=secret -- true");
    let unknown_hash = "a".repeat(64);
    cluster.apply(&format!(
        "{{kind: Training, name: x, spec: {{command: 'true', compute: {{gpuDevicesRequest: 9}}, \
         upload: {{sha256: {unknown_hash}, parts: 1}}}}}}"
    ));

    // The first backup copies everything, and says which key its secrets need.
    let first = cluster.back_up("saved");
    let status = cluster.ask("status");
    assert_eq!(first["position"], status["position"]);
    assert_eq!(first["commitsCopied"], status["position"]);
    assert_eq!(first["sealingKeys"], json!([{"publicKey": status["sealingKey"], "secrets": 1}]));
    assert_eq!(first["uploads"], 1, "{first}");
    assert!(first["absentUploads"][0].as_str().unwrap().ends_with(&unknown_hash), "{first}");

    // Only the backup's owner has access to its files.
    let upload_file =
        fs::read_dir(cluster.path("saved/uploads")).unwrap().next().unwrap().unwrap().path();
    let other_paths =
        ["saved", "saved/log", "saved/backup.json", COMMITS_FILE].map(|name| cluster.path(name));
    for path in other_paths.iter().chain([&upload_file]) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }

    // A backup that is killed can leave half a record and a temporary file. They do no harm.
    let commits_file = OpenOptions::new().append(true).open(cluster.path(COMMITS_FILE));
    commits_file.unwrap().write_all(&[0, 0, 9, 9, 1]).unwrap();
    cluster.touch("saved/.tmpHalf");
    assert_eq!(cluster.ask(VERIFY)["head"], first["head"]);

    // The next backup cleans up, and copies only the new commit.
    cluster.ask("project create later");
    let second = cluster.back_up("saved");
    assert_eq!(second["commitsCopied"], 1);
    assert_eq!(second["commitHash"], cluster.ask("replay")["commitHash"]);
    assert!(!cluster.path("saved/.tmpHalf").exists());
    assert_eq!(cluster.back_up("saved")["commitsCopied"], 0);

    // A backup refuses a folder that is locked or has other files, and a user's credentials.
    let lock = File::open(cluster.path("saved/lock")).unwrap();
    lock.lock().unwrap();
    cluster.assert_refusal_contains(
        &format!("backup saved {AS_SERVICE}"),
        "another backup is writing",
    );
    lock.unlock().unwrap();
    cluster.assert_refusal_contains(&format!("backup code {AS_SERVICE}"), "has other files");
    cluster.assert_refusal_contains(
        "backup other --config state/admin.json",
        "give --config a service's file",
    );

    // Verification needs no cluster, and can check the backup against a known head (a commit's
    // position and hash).
    cluster.stop(Signal::SIGTERM);
    let first_head = first["head"].as_str().unwrap();
    let printed = cluster.print(&format!("{VERIFY} --head {first_head}"));
    assert!(printed.contains(status["sealingKey"].as_str().unwrap()), "{printed}");
    assert!(printed.contains("cluster.json"), "{printed}");
    cluster.assert_refusal_contains(
        &format!("{VERIFY} --head 1:{unknown_hash}"),
        "position 1 has another hash",
    );
    cluster.assert_refusal_contains("backup code --verify", "is not a backup");

    // Verification finds a damaged upload, an altered commit, a missing file and a newer format.
    fs::write(&upload_file, "something else").unwrap();
    cluster.assert_refusal_contains(VERIFY, "is missing or damaged");
    damage(&cluster.path(COMMITS_FILE), "later");
    let altered = format!("position {} has been altered", second["position"]);
    cluster.assert_refusal_contains(VERIFY, &altered);
    fs::remove_file(cluster.path(COMMITS_FILE)).unwrap();
    cluster.assert_refusal_contains(VERIFY, "position 1 is missing");
    fs::write(cluster.path("saved/backup.json"), r#"{"format": 2}"#).unwrap();
    cluster.assert_refusal_contains(VERIFY, "upgrade Allot");
}

#[test]
fn a_consistently_rewritten_history_is_exposed_by_a_recorded_head_and_by_its_backup() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let before = cluster.back_up("saved");
    cluster.ask("project create embarrassing");
    let after = cluster.back_up("saved");
    let head_before = before["head"].as_str().unwrap();
    let head_after = after["head"].as_str().unwrap();
    assert_eq!(cluster.ask(&format!("replay --head {head_after}"))["matchesLive"], true);

    // Restoring to an earlier position removes the project, and leaves a valid hash chain.
    cluster.stop(Signal::SIGTERM);
    cluster.erase_bus_store();
    cluster.flags += &format!(" --restore saved --restore-to {}", before["position"]);
    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default"]);
    assert_eq!(cluster.ask(&format!("replay --head {head_before}"))["matchesLive"], true);

    // A head that was recorded later does not match. Nor does one beyond the log's end, and a
    // malformed one is a usage error.
    cluster.assert_refusal_contains(&format!("replay --head {head_after}"), "has another hash");
    cluster.assert_refusal_contains(
        &format!("replay --head 999:{}", "0".repeat(64)),
        "before the 999 of --head",
    );
    assert_eq!(cluster.run("replay --head 3:abc").status.code(), Some(2));

    // The backup keeps the original history.
    cluster.assert_refusal_contains(
        &format!("backup saved {AS_SERVICE}"),
        "no continuation of this backup",
    );
    assert_eq!(cluster.ask(VERIFY)["head"], after["head"]);
}

#[test]
fn damage_in_the_store_of_the_bus_is_located_and_an_earlier_backup_gets_past_it() {
    // Two commits are damaged. The backup has the first of them, and the second ends the log.
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create rotten");
    let first_damaged = cluster.back_up("saved")["position"].as_u64().unwrap();
    cluster.ask("project create sound");
    cluster.ask("project create rotting");
    let last_damaged = cluster.ask("status")["position"].as_u64().unwrap();
    cluster.stop(Signal::SIGTERM);
    for project in ["rotten", "rotting"] {
        damage(&cluster.first_block(0), project);
    }

    // A service and a new backup stop at the first damage. The backup keeps what precedes it.
    let bus = cluster.start_bus_alone();
    let missing = |position| format!("the commit at position {position} is missing");
    cluster.assert_refusal_contains(
        "control --name c --config state/config/control.json",
        &missing(first_damaged),
    );
    cluster
        .assert_refusal_contains(&format!("backup salvaged {AS_SERVICE}"), &missing(first_damaged));
    assert_eq!(cluster.ask("backup salvaged --verify")["position"], first_damaged - 1);

    // The earlier backup is extended up to the last commit. That commit's loss is noticed even
    // though no later commit follows to reveal a gap.
    cluster.assert_refusal_contains(&format!("backup saved {AS_SERVICE}"), &missing(last_damaged));
    drop(bus);

    cluster.erase_bus_store();
    cluster.flags += " --restore saved";
    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "rotten", "sound"]);
}
