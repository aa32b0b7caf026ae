//! Restoring a backup: what happens to running work, to an interrupted restore, and without keys.

use std::{fs, process::Stdio};

use allot_commands::restore::copy;
use nix::sys::signal::Signal;

use super::{AS_SERVICE, Cluster};
use crate::system::cluster::{Background, column, is_alive, wait_until};

#[test]
fn an_agent_that_outlives_a_restore_keeps_what_the_backup_knows_and_stops_the_rest() {
    // All work goes to an agent that the test starts itself, and so survives the end of `allot up`.
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("node cordon node-1");
    cluster.ask("node enroll lasting --config lasting.json");
    let mut agent_command = cluster
        .command("agent --trust admin --simulate-gpus 1 --config lasting.json --dir lasting");
    let mut agent = Background(agent_command.stderr(Stdio::null()).spawn().unwrap());

    // The backup has a running job, and a waiting job that needs an upload and a sealed (encrypted)
    // variable.
    cluster.submit("kept", "echo $$ >> kept; until [ -e go ]; do sleep 0.01; done");
    cluster.wait_for_phase("Running", "kept");
    fs::create_dir(cluster.path("code")).unwrap();
    // Hashes do not compress, so this upload takes more than one part.
    let noise: Vec<_> =
        (0..20_000_u32).flat_map(|index| allot_event_log::hash(&index.to_le_bytes())).collect();
    fs::write(cluster.path("code/noise"), &noise).unwrap();
    cluster.ask(
        "training submit next --after kept --upload code -e WORD=sealed \
         -- sh -c 'echo $WORD $(wc -c < noise)'",
    );
    let backup = cluster.back_up("saved");

    // These jobs are not in the backup. Each change to a node's set of pods raises the node's
    // generation number, so the agent will have seen a far higher number than the restored log has.
    for run in 0..3 {
        cluster.print(&format!("training submit lost-{run} --wait -- true"));
    }
    cluster.submit("lost", "echo $$ > lost; until [ -e go ]; do sleep 0.01; done");
    let kept_pid = cluster.wait_for_pid_file("kept");
    let lost_pid = cluster.wait_for_pid_file("lost");

    cluster.stop(Signal::SIGTERM);
    cluster.erase_bus_store();
    cluster.flags += " --restore saved";
    cluster.resume();
    wait_until("the forgotten job to be stopped", || !is_alive(lost_pid));
    assert!(is_alive(kept_pid));
    assert!(agent.0.try_wait().unwrap().is_none(), "the agent must still be running");
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["kept", "next"]);

    // The running job ends without having been restarted, and the waiting job has all it needs.
    cluster.touch("go");
    cluster.wait_for_phase("Completed", "next");
    assert_eq!(cluster.print("workload logs next"), format!("sealed {}\n", noise.len()));
    assert_eq!(cluster.lines("kept", 1).len(), 1);

    // The first commit after the backup records the restore, and the backup can still be extended.
    let backup_position = backup["position"].as_u64().unwrap();
    let entry = &cluster.ask(&format!("history --since {} --limit 1", backup_position + 1))[0];
    assert_eq!(entry["type"], "log-restored");
    let message = entry["message"].as_str().unwrap();
    assert!(message.contains(&format!("position {backup_position},")), "{entry}");
    assert_eq!(cluster.back_up("saved")["commitHash"], cluster.ask("replay")["commitHash"]);
}

#[tokio::test]
async fn a_restore_needs_an_empty_log_and_a_half_restored_log_is_unusable_until_it_is_finished() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create first");
    let time_of_first = cluster.back_up("saved")["time"].as_str().unwrap().to_owned();
    cluster.ask("project create second");
    let last_position = cluster.back_up("saved")["position"].as_u64().unwrap();
    let restore = |flags: &str| format!("restore saved {AS_SERVICE} {flags}");
    cluster.assert_refusal_contains(&restore(""), "a restore needs an empty one");

    // Keep two commits, with which to imitate an interrupted restore below.
    let original_log = cluster.log().await;
    let mut first_commits = Vec::new();
    for position in 1..=2 {
        first_commits.push(original_log.commit_at(position).await.unwrap().unwrap());
    }
    cluster.stop(Signal::SIGTERM);
    cluster.erase_bus_store();
    let bus = cluster.start_bus_alone();

    // A restore is refused while a service runs, and if `--to` is outside the backup.
    let start_projections =
        "projections --name early --config state/config/projections.json --dir early";
    let projections = Background(cluster.command(start_projections).spawn().unwrap());
    wait_until("the service", || cluster.path("early/usage").exists());
    cluster.assert_refusal_contains(&restore(""), "stop early");
    drop(projections);
    cluster.assert_refusal_contains(&restore("--to 999"), "no position 999");
    cluster.assert_refusal_contains(&restore("--to 2001-01-01"), "no commit that early");

    // Neither the services nor a backup will use a half-restored log.
    let log = cluster.log().await;
    for (position, commit) in (1..).zip(&first_commits) {
        copy(&log, position, commit).await.unwrap();
    }
    for command in [
        "control --name c --config state/config/control.json",
        start_projections,
        &format!("backup b {AS_SERVICE}"),
    ] {
        cluster.assert_refusal_contains(command, "half restored, as far as position 2");
    }
    cluster.assert_refusal_contains(&restore("--to 1"), "beyond where this restore would stop");
    assert_eq!(log.head().await, Ok(2));

    // Another restore copies only the missing commits, up to the one before `second` was created.
    // Repeating it copies nothing.
    let restore_to_first = restore(&format!("--to {time_of_first}"));
    let finished = cluster.ask(&restore_to_first);
    let repeated = cluster.ask(&restore_to_first);
    assert_eq!(finished["position"], last_position - 1);
    assert_eq!(finished["commitsCopied"], last_position - 3);
    assert_eq!(repeated["commitsCopied"], 0);
    drop(bus);

    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "first"]);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn a_restore_without_the_clusters_keys_needs_restore_admin_and_names_the_missing_key() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("credential create hub --scope account --from-literal token=t");
    cluster.ask("training submit w -g 1 -- true");
    cluster.wait_for_phase("Running", "w");
    let backup = cluster.back_up("saved");
    let sealing_key = backup["sealingKeys"][0]["publicKey"].as_str().unwrap();

    // Everything but the backup is lost, including `cluster.json`, which has the keys.
    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.root()).unwrap();
    cluster.assert_refusal_contains(
        "up --port 0 --nodes 1 --hollow --dir state --restore saved",
        "cluster.json",
    );

    cluster.flags += " --restore saved --restore-admin";
    cluster.resume();
    let up_log = fs::read_to_string(cluster.path("up.log")).unwrap();
    assert!(up_log.contains(&format!("lacks the sealing key {sealing_key}")));
    assert_eq!(column(&cluster.ask("credential list"), "name"), ["hub"]);
    cluster.wait_for_phase("Running", "w");
}
