//! Logs that earlier versions wrote must go on replaying to the same state.
//!
//! A file holds the stored bytes of each commit, with its length in front as a protobuf varint.

use std::{fs, path::PathBuf};

use allot_bus_schemas::{Asset, LOG_VERSION, Word};
use allot_domain::{State, Touched};
use allot_projections::{
    log::{Stored, advance, hash},
    views,
};
use allot_scheduler::Engine;
use serde_json::json;

use crate::system::cluster::Cluster;

fn path(version: u32) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/stored/version-{version}.log"))
}

/// Each workload's standing after each commit that changed it, and the nodes, projects and access at the end.
fn story(mut log: &[u8]) -> String {
    let (mut state, mut lines) = (State::default(), Vec::new());
    while !log.is_empty() {
        let length = prost::decode_length_delimiter(&mut log).unwrap();
        let bytes = log.split_off(..length).unwrap();
        let stored = Stored {
            position: state.head.position + 1,
            bytes: bytes.to_vec().into(),
            stated_hash: Some(hex::encode(hash(bytes))),
        };
        let mut touched = Touched::default();
        advance(&mut state, &stored, &mut touched).unwrap();
        let mut engine = Engine::new(state.clone());
        let explainer = engine.explainer(state.head.time);
        for id in touched.workloads {
            let view = state.workloads.get(&id).map(|workload| views::workload(&explainer, workload));
            let standing = view.map_or("gone".to_owned(), |w| {
                let pods: Vec<_> = w
                    .pods
                    .iter()
                    .map(|pod| format!("{}#{} {} {}", pod.node, pod.attempt, pod.gpus.len(), pod.phase().word()))
                    .collect();
                format!(
                    "{}/{} {} held {} preemptions {} retries {} exit {:?} {pods:?}",
                    w.project,
                    w.name,
                    w.phase().word(),
                    w.gpus_held,
                    w.preemptions,
                    w.retries,
                    w.exit_code
                )
            });
            lines.push(format!("{} workload {}: {standing}", stored.position, id.0));
        }
    }
    lines.extend(state.nodes.values().map(|node| {
        format!("node {} in {} cordoned {} {:?}", node.name, state.pool_name(node.pool), node.cordoned, node.set_labels)
    }));
    lines.extend(
        state
            .projects
            .values()
            .map(|project| format!("project {} {}", project.name, json!(views::by_pool_name(&state, &project.quota)))),
    );
    lines.extend(state.access.members.values().map(|member| {
        let logins = state.access.logins_of(member.subject.id).count();
        format!("subject {} secret {} logins {logins}", json!(member.subject), member.secret.is_some())
    }));
    lines.extend(state.access.rules.values().map(|rule| format!("rule {}", json!(rule))));
    lines.extend(state.assets.values().map(|asset| {
        format!("asset {} sealed {}", json!(Asset { sealed: None, ..Asset::clone(asset) }), asset.sealed.is_some())
    }));
    let access = &state.access;
    lines.push(format!(
        "keys {} join tokens {} {}",
        access.keys.len(),
        access.join_tokens.len(),
        json!(access.settings)
    ));
    lines.join("\n")
}

#[test]
fn a_log_of_version_1_replays_to_the_same_story() {
    insta::assert_snapshot!(story(&fs::read(path(1)).unwrap()));
}

#[tokio::test]
#[ignore = "writes the stored log of a new log version"]
async fn record_the_current_version() {
    assert!(!path(LOG_VERSION).exists(), "a stored log is never replaced");
    let cluster = Cluster::start("--nodes 2 --gpus 2");
    cluster.apply(
        "[{kind: Topology, name: t, levels: [rack]}, {kind: NodePool, name: spare, label: {key: spare, value: 'yes'}, topology: t},
          {kind: Department, name: d}, {kind: Project, name: gone},
          {kind: Project, name: owner, department: d, quota: {default: {rank: high, gpu: {deserved: 3.5, limit: 4}, memory: {limit: 1Ti}}}},
          {kind: Cluster, name: default, settings: {keepFinishedAtMost: 1}},
          {kind: Distributed, name: wide, spec: {command: sleep 600, numWorkers: 2, maxReplicas: 4, compute: {gpuDevicesRequest: 1}}}]",
    );
    for (command, phase, workload) in [
        ("project delete gone", "Running", "wide"),
        ("training submit slice -p owner --gpu-portion-request 0.5 -- sleep 600", "Running", "slice -p owner"),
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
        cluster.reach(phase, workload);
    }
    for (command, phase, workload) in [
        ("inference submit model --preemptibility preemptible --replicas 2 -- sleep 600", "Running", "model"),
        ("inference update model -e VERSION=2", "Running", "model"),
        ("training submit sweep --runs 2 -- sleep 1", "Running", "sweep"),
        ("training submit next --after sweep -- sleep 600", "Running", "next"),
    ] {
        cluster.ask(command);
        cluster.reach(phase, workload);
    }
    cluster.print("workload exec next -- true");
    cluster.ask("inference submit idle --preemptibility preemptible --serving-port 80 --min-replicas 0 --scale-down-delay-seconds 0 -g 9 -- true");
    crate::system::cluster::wait_until("scaling", || cluster.ask("inference describe idle")["members"]["wanted"] == 0);
    cluster.refusal("project delete owner");
    cluster.apply(
        "[{kind: Cluster, name: west}, {kind: Settings, restrictToCreator: true}, {kind: Role, name: r, permissionSets: [nodesReadAccess]},
          {kind: IdentityProvider, name: idp, issuer: 'https://idp.example', clientId: c}, {kind: User, name: u, uid: 7},
          {kind: AccessRule, user: u, role: r, scope: cluster/west}, {kind: AccessRule, group: g, role: viewer, scope: project/owner}]",
    );
    cluster.ask("credential create hub --scope account --from-literal token=t");
    cluster.apply(
        "[{kind: DataSource, name: sets, scope: account, spec: {storage: {s3: [{bucket: b, path: /b}]}}}, {kind: Volume, name: v, scope: account},
          {kind: Policy, scope: account, workloadKind: Inference, rules: {backoffLimit: {max: 1}}, imposedAssets: [sets]},
          {kind: Project, name: brief, schedulingRules: {training: {timeLimit: 1s}}},
          {kind: Training, name: timed, project: brief, spec: {command: sleep 600, environmentVariables: [{name: A, value: b}]}}]",
    );
    cluster.reach("Stopped", "timed -p brief");
    cluster.ask("volume delete v");
    cluster.user("person", "editor", "department/d").ask("access-key create k");
    cluster.robot("robot", "auditor", "account").ask("logout");
    for command in ["node join-token", "user disable u", "cluster delete west", "service-account rotate-secret robot"] {
        cluster.ask(command);
    }
    crate::system::cluster::wait_until("retirement", || !cluster.run("workload describe flaky").status.success());

    let (log, mut file) = (cluster.log().await, Vec::new());
    for position in 1..=log.head().await.unwrap() {
        let commit = log.commit_at(position).await.unwrap().unwrap();
        prost::encode_length_delimiter(commit.len(), &mut file).unwrap();
        file.extend(commit);
    }
    fs::write(path(LOG_VERSION), file).unwrap();
}
