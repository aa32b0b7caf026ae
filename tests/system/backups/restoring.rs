use std::{fs, process::Stdio};

use allot_commands::restore::copy;
use nix::sys::signal::Signal;
use serde_json::json;

use super::{AS_SERVICE, Cluster, assert_says};
use crate::system::cluster::{Background, column, is_alive, wait_until};

#[test]
fn an_agent_that_outlives_a_restore_keeps_what_the_backup_knows_and_stops_the_rest() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("node cordon node-1");
    cluster.ask("node enroll lasting --config lasting.json");
    let mut agent = cluster
        .command("agent --trust admin --simulate-gpus 1 --config lasting.json --dir lasting");
    let mut agent = Background(agent.stderr(Stdio::null()).spawn().unwrap());
    cluster.submit("kept", "echo $$ >> kept; until [ -e go ]; do sleep 0.01; done");
    cluster.reach("Running", "kept");
    fs::create_dir(cluster.path("code")).unwrap();
    // Over one part, even when it is compressed.
    let noise: Vec<_> =
        (0..20_000_u32).flat_map(|own| allot_event_log::hash(&own.to_le_bytes())).collect();
    fs::write(cluster.path("code/noise"), &noise).unwrap();
    cluster
        .ask("training submit next --after kept --upload code -e WORD=sealed -- sh -c 'echo $WORD $(wc -c < noise)'");
    let saved = cluster.back_up("saved");
    // The agent is then far ahead of any number that the restored log gives it.
    (0..3)
        .for_each(|run| drop(cluster.print(&format!("training submit lost-{run} --wait -- true"))));
    cluster.submit("lost", "echo $$ > lost; until [ -e go ]; do sleep 0.01; done");
    let [kept, lost] = ["kept", "lost"].map(|name| cluster.pid_in(name));

    cluster.stop(Signal::SIGTERM);
    cluster.lose_the_log();
    cluster.flags += " --restore saved";
    cluster.resume();
    wait_until("the forgotten job to be stopped", || !is_alive(lost));
    assert!(is_alive(kept) && agent.0.try_wait().unwrap().is_none());
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["kept", "next"]);
    cluster.touch("go");
    cluster.reach("Completed", "next");
    assert_eq!(cluster.print("workload logs next"), format!("sealed {}\n", noise.len()));
    assert_eq!(cluster.lines("kept", 1).len(), 1);

    let entry = &cluster
        .ask(&format!("history --since {} --limit 1", saved["position"].as_u64().unwrap() + 1))[0];
    assert_eq!(entry["type"], "log-restored");
    assert!(
        entry["message"].as_str().unwrap().contains(&format!("position {},", saved["position"])),
        "{entry}"
    );
    assert_eq!(cluster.back_up("saved")["commitHash"], cluster.ask("replay")["commitHash"]);
}

#[tokio::test]
async fn a_restore_takes_only_an_empty_log_and_one_that_is_interrupted_is_used_by_nobody_until_it_is_resumed()
 {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create first");
    let time = cluster.back_up("saved")["time"].as_str().unwrap().to_owned();
    cluster.ask("project create second");
    let end = cluster.back_up("saved")["position"].as_u64().unwrap();
    let restore = |flags: &str| format!("restore saved {AS_SERVICE} {flags}");
    assert_says(cluster.refusal(&restore("")), "a restore needs an empty one");
    let (log, mut commits) = (cluster.log().await, Vec::new());
    for position in 1..=2 {
        commits.push(log.commit_at(position).await.unwrap().unwrap());
    }

    cluster.stop(Signal::SIGTERM);
    cluster.lose_the_log();
    let bus = cluster.start_the_bus_alone();
    let projections = "projections --name early --config state/config/projections.json --dir early";
    let service = Background(cluster.command(projections).spawn().unwrap());
    wait_until("the service", || cluster.path("early/usage").exists());
    assert_says(cluster.refusal(&restore("")), "stop early");
    drop(service);
    assert_says(cluster.refusal(&restore("--to 999")), "no position 999");
    assert_says(cluster.refusal(&restore("--to 2001-01-01")), "no commit that early");

    let log = cluster.log().await;
    for (position, commit) in (1..).zip(&commits) {
        copy(&log, position, commit).await.unwrap();
    }
    for command in [
        "control --name c --config state/config/control.json",
        projections,
        &format!("backup b {AS_SERVICE}"),
    ] {
        assert_says(cluster.refusal(command), "half restored, as far as position 2");
    }
    assert_says(cluster.refusal(&restore("--to 1")), "beyond where this restore would stop");
    assert_eq!(log.head().await, Ok(2));
    let [done, again] = [(); 2].map(|()| cluster.ask(&restore(&format!("--to {time}"))));
    assert_eq!(
        [&done["position"], &done["commitsCopied"], &again["commitsCopied"]],
        [&json!(end - 1), &json!(end - 3), &json!(0)]
    );
    drop(bus);

    cluster.resume();
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "first"]);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn without_its_keys_a_backup_is_restored_only_on_purpose_and_says_what_is_lost() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("credential create hub --scope account --from-literal token=t");
    cluster.ask("training submit w -g 1 -- true");
    cluster.reach("Running", "w");
    let key = cluster.back_up("saved")["sealingKeys"][0]["publicKey"].as_str().unwrap().to_owned();
    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.root()).unwrap();
    assert_says(
        cluster.refusal("up --port 0 --nodes 1 --hollow --dir state --restore saved"),
        "cluster.json",
    );

    cluster.flags += " --restore saved --restore-admin";
    cluster.resume();
    assert!(
        fs::read_to_string(cluster.path("up.log"))
            .unwrap()
            .contains(&format!("lacks the sealing key {key}"))
    );
    assert_eq!(column(&cluster.ask("credential list"), "name"), ["hub"]);
    cluster.reach("Running", "w");
}
