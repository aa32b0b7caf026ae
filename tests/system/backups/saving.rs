use std::{
    fs::{self, File, OpenOptions},
    io::Write,
    os::unix::fs::PermissionsExt,
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{AS_SERVICE, Cluster, assert_says, damage};
use crate::system::cluster::column;

const FIRST_FILE: &str = "saved/log/00000000000000000001.commits";

#[test]
fn a_backup_adds_only_what_is_new_outlives_an_interruption_and_is_checked_without_a_cluster() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    fs::create_dir(cluster.path("code"))
        .and_then(|()| fs::write(cluster.path("code/train.py"), "pass"))
        .unwrap();
    cluster.ask("training submit w -g 9 --upload code -e TOKEN=secret -- true");
    let never_stored = "a".repeat(64);
    cluster.apply(&format!(
        "{{kind: Training, name: x, spec: {{command: 'true', compute: {{gpuDevicesRequest: 9}}, upload: {{sha256: {never_stored}, parts: 1}}}}}}"
    ));
    let (first, status) = (cluster.back_up("saved"), cluster.ask("status"));
    assert_eq!([&first["position"], &first["commitsCopied"]], [&status["position"]; 2]);
    assert_eq!(first["sealingKeys"], json!([{"publicKey": status["sealingKey"], "secrets": 1}]));
    assert!(
        first["uploads"] == 1
            && first["absentUploads"][0].as_str().unwrap().ends_with(&never_stored),
        "{first}"
    );
    let upload =
        fs::read_dir(cluster.path("saved/uploads")).unwrap().next().unwrap().unwrap().path();
    for path in ["saved", "saved/log", "saved/backup.json", FIRST_FILE]
        .map(|own| cluster.path(own))
        .iter()
        .chain([&upload])
    {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }

    // What a backup that is killed leaves: half a record, and half a file.
    OpenOptions::new()
        .append(true)
        .open(cluster.path(FIRST_FILE))
        .unwrap()
        .write_all(&[0, 0, 9, 9, 1])
        .unwrap();
    cluster.touch("saved/.tmpHalf");
    assert_eq!(cluster.ask("backup saved --verify")["head"], first["head"]);
    cluster.ask("project create later");
    let second = cluster.back_up("saved");
    assert_eq!(
        (&second["commitsCopied"], &second["commitHash"]),
        (&json!(1), &cluster.ask("replay")["commitHash"])
    );
    assert!(
        !cluster.path("saved/.tmpHalf").exists() && cluster.back_up("saved")["commitsCopied"] == 0
    );

    let lock = File::open(cluster.path("saved/lock")).unwrap();
    lock.lock().unwrap();
    assert_says(
        cluster.refusal(&format!("backup saved {AS_SERVICE}")),
        "another backup is writing",
    );
    lock.unlock().unwrap();
    assert_says(cluster.refusal(&format!("backup code {AS_SERVICE}")), "has other files");
    assert_says(
        cluster.refusal("backup other --config state/admin.json"),
        "give --config a service's file",
    );

    cluster.stop(Signal::SIGTERM);
    let head = first["head"].as_str().unwrap();
    let said = cluster.print(&format!("backup saved --verify --head {head}"));
    assert!(
        said.contains(status["sealingKey"].as_str().unwrap()) && said.contains("cluster.json"),
        "{said}"
    );
    assert_says(
        cluster.refusal(&format!("backup saved --verify --head 1:{never_stored}")),
        "position 1 has another hash",
    );
    assert_says(cluster.refusal("backup code --verify"), "is no backup");
    fs::write(&upload, "something else").unwrap();
    assert_says(cluster.refusal("backup saved --verify"), "is missing or damaged");
    damage(&cluster.path(FIRST_FILE), "later");
    assert_says(
        cluster.refusal("backup saved --verify"),
        &format!("position {} has been altered", second["position"]),
    );
    fs::remove_file(cluster.path(FIRST_FILE)).unwrap();
    assert_says(cluster.refusal("backup saved --verify"), "position 1 is missing");
    fs::write(cluster.path("saved/backup.json"), r#"{"format": 2}"#).unwrap();
    assert_says(cluster.refusal("backup saved --verify"), "upgrade Allot");
}

#[test]
fn a_history_that_was_rewritten_whole_is_exposed_by_a_head_and_by_its_backup() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let before = cluster.back_up("saved");
    cluster.ask("project create embarrassing");
    let after = cluster.back_up("saved");
    let [head_before, head_after] =
        [&before, &after].map(|own| own["head"].as_str().unwrap().to_owned());
    assert_eq!(cluster.ask(&format!("replay --head {head_after}"))["matchesLive"], true);

    cluster.stop(Signal::SIGTERM);
    cluster.lose_the_log();
    cluster.flags += &format!(" --restore saved --restore-to {}", before["position"]);
    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default"]);
    assert_eq!(cluster.ask(&format!("replay --head {head_before}"))["matchesLive"], true);
    assert_says(cluster.refusal(&format!("replay --head {head_after}")), "has another hash");
    assert_says(
        cluster.refusal(&format!("replay --head 999:{}", "0".repeat(64))),
        "before the 999 of --head",
    );
    assert_eq!(cluster.run("replay --head 3:abc").status.code(), Some(2));
    assert_says(
        cluster.refusal(&format!("backup saved {AS_SERVICE}")),
        "no continuation of this backup",
    );
    assert_eq!(cluster.ask("backup saved --verify")["head"], after["head"]);
}

#[test]
fn damage_in_the_buss_store_is_located_and_a_backup_from_before_it_loses_nothing() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create rotten");
    let rotten = cluster.back_up("saved")["position"].as_u64().unwrap();
    cluster.ask("project create sound");
    cluster.ask("project create rotting");
    let rotting = cluster.ask("status")["position"].as_u64().unwrap();
    cluster.stop(Signal::SIGTERM);
    ["rotten", "rotting"]
        .into_iter()
        .for_each(|name| damage(&cluster.stream_folder(0).join("1.blk"), name));

    let bus = cluster.start_the_bus_alone();
    let missing = |position| format!("the commit at position {position} is missing");
    assert_says(
        cluster.refusal("control --name c --config state/config/control.json"),
        &missing(rotten),
    );
    assert_says(cluster.refusal(&format!("backup salvaged {AS_SERVICE}")), &missing(rotten));
    assert_eq!(cluster.ask("backup salvaged --verify")["position"], rotten - 1);
    // No gap follows the last commit to show that it is gone.
    assert_says(cluster.refusal(&format!("backup saved {AS_SERVICE}")), &missing(rotting));
    drop(bus);

    cluster.lose_the_log();
    cluster.flags += " --restore saved";
    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "rotten", "sound"]);
}
