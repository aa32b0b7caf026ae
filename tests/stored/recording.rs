//! Records the stored log of a new log version. Run it with
//! `cargo test record_the_current_version -- --ignored`.
//!
//! The test drives a real cluster through as many kinds of event as it can, and `rare_events`
//! appends the rest. A test in `mod.rs` fails if any kind is missing.

use std::fs;

use allot_bus_schemas::LOG_VERSION;
use nix::sys::signal::Signal;

use super::{path, rare_events};
use crate::system::cluster::{Cluster, wait_until};

#[tokio::test]
#[ignore = "writes the stored log of a new log version"]
async fn record_the_current_version() {
    assert!(!path(LOG_VERSION).exists(), "a stored log is never replaced");
    let mut cluster = Cluster::start("--nodes 2 --gpus 2");
    run_jobs(&cluster);
    run_services_and_sweeps(&cluster);
    manage_access_and_assets(&cluster);
    restore_from_a_backup(&mut cluster);

    let log = cluster.log().await;
    let mut commits = Vec::new();
    for position in 1..=log.head().await.unwrap() {
        commits.push(log.commit_at(position).await.unwrap().unwrap().to_vec());
    }
    rare_events::add(&mut commits, &cluster.control_config());

    let mut file = Vec::new();
    for commit in commits {
        prost::encode_length_delimiter(commit.len(), &mut file).unwrap();
        file.extend(commit);
    }
    fs::write(path(LOG_VERSION), file).unwrap();
}

fn run_jobs(cluster: &Cluster) {
    cluster.apply(
        "[{kind: Topology, name: t, levels: [rack]}, \
          {kind: NodePool, name: spare, label: {key: spare, value: 'yes'}, topology: t},
          {kind: Department, name: d}, {kind: Project, name: gone},
          {kind: Project, name: owner, department: d, \
          quota: {default: {rank: high, gpu: {deserved: 3.5, limit: 4}, memory: {limit: 1Ti}}}},
          {kind: Cluster, name: default, settings: {keepFinishedAtMost: 1}},
          {kind: Distributed, name: wide, spec: {command: sleep 600, numWorkers: 2, \
          maxReplicas: 4, compute: {gpuDevicesRequest: 1}}}]",
    );

    // After each command, wait until the workload reaches the phase.
    for (command, phase, workload) in [
        ("project delete gone", "Running", "wide"),
        (
            "training submit slice -p owner --gpu-portion-request 0.5 -- sleep 600",
            "Running",
            "slice -p owner",
        ),
        ("training submit pair -p owner -g 2 -- sleep 600", "Running", "pair -p owner"),
        ("training submit flaky --backoff-limit 1 -- false", "Failed", "flaky"),
        ("workload suspend pair -p owner", "Running", "wide"),
        ("workload delete slice -p owner", "Stopped", "pair -p owner"),
        ("workload resume pair -p owner", "Running", "pair -p owner"),
        ("node label node-2 spare=yes rack=a", "Running", "pair -p owner"),
        ("node taint node-2 old:NoSchedule", "Running", "pair -p owner"),
        ("node drain node-2", "Pending", "wide"),
        ("training submit done -- true", "Completed", "done"),
    ] {
        cluster.ask(command);
        cluster.wait_for_phase(phase, workload);
    }
}

fn run_services_and_sweeps(cluster: &Cluster) {
    for (command, phase, workload) in [
        (
            "inference submit model --preemptibility preemptible --replicas 2 -- sleep 600",
            "Running",
            "model",
        ),
        ("inference update model -e VERSION=2", "Running", "model"),
        ("training submit sweep --runs 2 -- sleep 1", "Running", "sweep"),
        ("training submit next --after sweep -- sleep 600", "Running", "next"),
    ] {
        cluster.ask(command);
        cluster.wait_for_phase(phase, workload);
    }

    cluster.print("workload exec next -- true");
    cluster.ask(
        "inference submit idle --preemptibility preemptible --serving-port 80 \
         --min-replicas 0 --scale-down-delay-seconds 0 -g 9 -- true",
    );
    wait_until("scaling", || cluster.ask("inference describe idle")["members"]["wanted"] == 0);
    cluster.refusal("project delete owner");
}

fn manage_access_and_assets(cluster: &Cluster) {
    cluster.apply(
        "[{kind: Cluster, name: west}, {kind: Settings, restrictToCreator: false}, \
          {kind: Role, name: r, permissionSets: [nodesReadAccess]},
          {kind: IdentityProvider, name: idp, issuer: 'https://idp.example', clientId: c}, \
          {kind: User, name: u, uid: 7},
          {kind: AccessRule, user: u, role: r, scope: cluster/west}, \
          {kind: AccessRule, group: g, role: viewer, scope: project/owner}]",
    );

    cluster.ask("credential create hub --scope account --from-literal token=t");
    cluster.apply(
        "[{kind: DataSource, name: sets, scope: account, \
          spec: {storage: {s3: [{bucket: b, path: /b}]}}}, \
          {kind: Volume, name: v, scope: account},
          {kind: Policy, scope: account, workloadKind: Inference, rules: {backoffLimit: {max: 1}}, \
          imposedAssets: [sets]},
          {kind: Project, name: brief, schedulingRules: {training: {timeLimit: 1s}}},
          {kind: Training, name: timed, project: brief, \
          spec: {command: sleep 600, environmentVariables: [{name: A, value: b}]}}]",
    );
    cluster.wait_for_phase("Stopped", "timed -p brief");

    cluster.ask("volume create data --scope project/default");
    cluster.touch("notes.txt");
    cluster.print("cp notes.txt volume/data:copy");
    cluster.ask("volume delete v");

    cluster.user("person", "editor", "department/d").ask("access-key create k");
    cluster.service_account("robot", "auditor", "account").ask("logout");
    for command in [
        "node join-token",
        "user disable u",
        "cluster delete west",
        "service-account rotate-secret robot",
    ] {
        cluster.ask(command);
    }

    // The cluster keeps only one finished workload, so the older ones are retired.
    wait_until("retirement", || !cluster.run("workload describe flaky").status.success());
}

fn restore_from_a_backup(cluster: &mut Cluster) {
    cluster.ask("backup saved --config state/config/projections.json");
    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.bus()).unwrap();
    cluster.flags += " --restore saved";
    cluster.resume();
}
