//! Nodes that join with a token, in the one cluster or another.

use allot_bus_schemas::{ErrorCode, Inventory, action::Kind};
use allot_client::{Client, ConfigFile, new_command};
use serde_json::{Value, json};

use crate::system::cluster::{Background, Cluster, column, refusal_of, wait_until};

fn agent_line(printed: &str, name: &str) -> String {
    format!(
        "{} --name {name} --dir {name} --simulate-gpus 2 --host-processes",
        printed.trim().strip_prefix("allot ").unwrap()
    )
}

fn start(cluster: &Cluster, line: &str) -> Background {
    Background(cluster.command(line).spawn().unwrap())
}

#[tokio::test]
async fn a_node_joins_with_the_printed_line_and_is_shut_out_once_removed() {
    let cluster = Cluster::start("--nodes 1 --gpus 0");
    let printed = cluster.print("node join-token --label team=vision");
    let agent = start(&cluster, &agent_line(&printed, "fresh"));
    cluster.pid_of("fresh");
    assert_eq!(cluster.ask("node describe fresh")["labels"]["team"], "vision");
    assert!(cluster.refusal(&agent_line(&printed, "second")).1.contains("used up"));

    drop(agent);
    let _again = start(&cluster, &agent_line(&printed, "fresh"));
    cluster.ask("training submit w -g 2 -- true");
    assert_eq!(cluster.reach("Completed", "w")["pods"][0]["node"], "fresh");

    let own = Client::connect(ConfigFile::load(&cluster.path("fresh/identity.json")).unwrap())
        .await
        .unwrap();
    let claim = |key: &str| {
        new_command([Kind::ReportNode(Inventory {
            labels: [(key.to_owned(), "claimed".to_owned())].into(),
            ..Inventory::default()
        })])
    };
    assert_eq!(own.send(&claim("team")).await.unwrap_err().code(), ErrorCode::Forbidden);
    cluster.ask("node label fresh nvidia.com/gpu.product=stated");
    own.send(&claim("nvidia.com/gpu.product")).await.unwrap();
    assert_eq!(cluster.ask("node describe fresh")["labels"]["nvidia.com/gpu.product"], "stated");

    cluster.ask("node delete fresh");
    assert_eq!(
        own.send(&claim("nvidia.com/x")).await.unwrap_err().code(),
        ErrorCode::Unauthenticated
    );
}

#[test]
fn a_token_takes_over_no_node_and_ends_with_its_time_its_deletion_or_its_makers_right() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let refused = |token: &Value, name| {
        refusal_of(
            &cluster
                .run(&format!("-o json {}", agent_line(token["command"].as_str().unwrap(), name))),
        )
    };
    let token = cluster.ask("node join-token --uses 5");
    assert_eq!(refused(&token, "node-1").0, "conflict");
    assert_eq!(cluster.ask("join-token list")[0]["usesLeft"], 5);
    cluster.ask(&format!("join-token delete {}", token["id"]));
    assert_eq!(refused(&token, "late").0, "unauthenticated");

    let brief = cluster.ask("node join-token --valid-for 1s");
    wait_until("the token to expire", || cluster.ask("join-token list") == json!([]));
    assert_eq!(refused(&brief, "late").0, "unauthenticated");

    cluster.ask("role create installer --permission-sets nodesJoinAccess");
    let installer = cluster.robot("installer", "installer", "cluster/default");
    assert!(installer.refusal("node join-token --label team=a").1.contains("nodes:label"));
    let theirs = installer.ask("node join-token");
    cluster.ask("role disable installer");
    assert!(refused(&theirs, "late").1.contains("may no longer join"));
    assert_eq!(column(&cluster.ask("node list"), "name"), ["node-1"]);
}

#[test]
fn each_cluster_has_its_own_nodes_projects_and_status() {
    let cluster = Cluster::start("--nodes 1 --gpus 8 --hollow");
    let status = || cluster.ask("cluster describe west")["status"].clone();
    cluster.apply(
        "[{kind: Cluster, name: west, settings: {nodeNotReadyAfter: 6s}}, {kind: Project, name: default, cluster: west},
          {kind: Training, name: w, cluster: west, spec: {command: 'true', compute: {gpuDevicesRequest: 1}}}]",
    );
    assert_eq!(status(), "waiting-to-connect");
    assert_eq!(cluster.ask("workload describe w --cluster west")["reason"]["code"], "never-fits");
    cluster.submit("w -g 8", "true");

    let agent =
        start(&cluster, &agent_line(&cluster.print("node join-token --cluster west"), "node-1"));
    cluster.reach("Completed", "w --cluster west");
    assert_eq!(status(), "connected");
    assert_eq!(cluster.ask("workload describe w")["gpusHeld"], 8);
    assert_eq!(
        cluster.ask("project list --cluster west")[0]["queues"].as_array().unwrap().len(),
        1
    );
    let rerun = cluster.ask("simulate --from-history --cluster west");
    assert_eq!((&rerun["after"]["total"]["workloads"], &rerun["refused"]), (&json!(1), &json!([])));

    let robot = cluster.robot("ci", "ai-practitioner", "project/west/default");
    assert_eq!(robot.refusal("workload describe w").0, "not-found");
    robot.ask("cluster set west");
    assert_eq!(robot.ask("workload describe w")["phase"], "Completed");
    assert_eq!(column(&robot.ask("cluster list"), "name"), ["west"]);

    drop(agent);
    wait_until("the cluster to be disconnected", || status() == "disconnected");
    assert_eq!(cluster.refusal("cluster delete west").0, "conflict");
    for command in [
        "node delete node-1 --cluster west",
        "project delete default --cluster west",
        "cluster delete west",
    ] {
        cluster.ask(command);
    }
    assert_eq!(robot.ask("whoami")["rules"], json!([]));
    assert_eq!(
        (
            cluster.ask("node list")[0]["ready"].clone(),
            cluster.ask("replay")["matchesLive"].clone()
        ),
        (json!(true), json!(true))
    );
}
