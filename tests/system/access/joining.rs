//! Nodes that join the default cluster, or a second one, with a join token.

use allot_bus_schemas::{ErrorCode, Inventory, action::Kind};
use allot_client::{Client, ConfigFile, new_command};
use serde_json::{Value, json};

use crate::system::cluster::{Background, Cluster, column, refusal_of, wait_until};

/// Turns the command that `node join-token` printed into the arguments for an agent of this name,
/// which has two simulated GPUs.
fn agent_line(join_command: &str, name: &str) -> String {
    let arguments = join_command.trim().strip_prefix("allot ").unwrap();
    format!("{arguments} --name {name} --dir {name} --simulate-gpus 2 --host-processes")
}

fn start_agent(cluster: &Cluster, join_command: &str, name: &str) -> Background {
    Background(cluster.command(&agent_line(join_command, name)).spawn().unwrap())
}

#[tokio::test]
async fn a_node_joins_with_the_printed_command_and_is_locked_out_once_deleted() {
    let cluster = Cluster::start("--nodes 1 --gpus 0");

    // The token gives the node its label, and works only once.
    let join_command = cluster.print("node join-token --label team=vision");
    let agent = start_agent(&cluster, &join_command, "fresh");
    cluster.pid_of("fresh");
    assert_eq!(cluster.ask("node describe fresh")["labels"]["team"], "vision");
    assert!(cluster.refusal(&agent_line(&join_command, "second")).1.contains("used up"));

    // The same command restarts the agent, which has saved an identity of its own.
    drop(agent);
    let _restarted_agent = start_agent(&cluster, &join_command, "fresh");
    cluster.ask("training submit w -g 2 -- true");
    assert_eq!(cluster.wait_for_phase("Completed", "w")["pods"][0]["node"], "fresh");

    // A node cannot give itself arbitrary labels, or override one that an administrator has set.
    let identity = ConfigFile::load(&cluster.path("fresh/identity.json")).unwrap();
    let node_client = Client::connect(identity).await.unwrap();
    let report_label = |key: &str| {
        new_command([Kind::ReportNode(Inventory {
            labels: [(key.to_owned(), "claimed".to_owned())].into(),
            ..Inventory::default()
        })])
    };
    let refusal = node_client.send(&report_label("team")).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Forbidden);
    cluster.ask("node label fresh nvidia.com/gpu.product=stated");
    node_client.send(&report_label("nvidia.com/gpu.product")).await.unwrap();
    assert_eq!(cluster.ask("node describe fresh")["labels"]["nvidia.com/gpu.product"], "stated");

    cluster.ask("node delete fresh");
    let refusal = node_client.send(&report_label("nvidia.com/x")).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Unauthenticated);
}

#[test]
fn a_join_token_replaces_no_node_and_ends_on_deletion_expiry_or_its_creators_loss_of_access() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let refusal_to_join = |token: &Value, name| {
        let line = agent_line(token["command"].as_str().unwrap(), name);
        refusal_of(&cluster.run(&format!("-o json {line}")))
    };

    // Joining under an existing node's name is refused, and does not count as a use.
    let token = cluster.ask("node join-token --uses 5");
    assert_eq!(refusal_to_join(&token, "node-1").0, "conflict");
    assert_eq!(cluster.ask("join-token list")[0]["usesLeft"], 5);

    cluster.ask(&format!("join-token delete {}", token["id"]));
    assert_eq!(refusal_to_join(&token, "late").0, "unauthenticated");

    let short_lived_token = cluster.ask("node join-token --valid-for 1s");
    wait_until("the token to expire", || cluster.ask("join-token list") == json!([]));
    assert_eq!(refusal_to_join(&short_lived_token, "late").0, "unauthenticated");

    // A token can do no more than its creator may, either when it is created or when it is used.
    cluster.ask("role create installer --permission-sets nodesJoinAccess");
    let installer = cluster.service_account("installer", "installer", "cluster/default");
    assert!(installer.refusal("node join-token --label team=a").1.contains("nodes:label"));
    let installers_token = installer.ask("node join-token");
    cluster.ask("role disable installer");
    assert!(refusal_to_join(&installers_token, "late").1.contains("may no longer join"));
    assert_eq!(column(&cluster.ask("node list"), "name"), ["node-1"]);
}

#[test]
fn each_cluster_has_its_own_nodes_projects_and_status() {
    let cluster = Cluster::start("--nodes 1 --gpus 8 --hollow");
    let west_status = || cluster.ask("cluster describe west")["status"].clone();

    // The cluster `west` has no node yet, and its workload cannot use the default cluster's GPUs.
    cluster.apply(
        "[{kind: Cluster, name: west, settings: {nodeNotReadyAfter: 6s}}, \
          {kind: Project, name: default, cluster: west},
          {kind: Training, name: w, cluster: west, \
           spec: {command: 'true', compute: {gpuDevicesRequest: 1}}}]",
    );
    assert_eq!(west_status(), "waiting-to-connect");
    assert_eq!(cluster.ask("workload describe w --cluster west")["reason"]["code"], "never-fits");
    cluster.submit("w -g 8", "true");

    // With this agent, each cluster has its own `node-1`, project `default` and workload `w`.
    let agent = start_agent(&cluster, &cluster.print("node join-token --cluster west"), "node-1");
    cluster.wait_for_phase("Completed", "w --cluster west");
    assert_eq!(west_status(), "connected");
    assert_eq!(cluster.ask("workload describe w")["gpusHeld"], 8);
    let west_projects = cluster.ask("project list --cluster west");
    assert_eq!(west_projects[0]["queues"].as_array().unwrap().len(), 1);
    let rerun = cluster.ask("simulate --from-history --cluster west");
    assert_eq!(rerun["after"]["total"]["workloads"], json!(1));
    assert_eq!(rerun["refused"], json!([]));

    // A rule in one cluster gives no access to the other.
    let robot = cluster.service_account("ci", "ai-practitioner", "project/west/default");
    assert_eq!(robot.refusal("workload describe w").0, "not-found");
    robot.ask("cluster set west");
    assert_eq!(robot.ask("workload describe w")["phase"], "Completed");
    assert_eq!(column(&robot.ask("cluster list"), "name"), ["west"]);

    // A cluster can be deleted once it is empty, and that leaves the other as it was.
    drop(agent);
    wait_until("the cluster to be disconnected", || west_status() == "disconnected");
    assert_eq!(cluster.refusal("cluster delete west").0, "conflict");
    cluster.ask("node delete node-1 --cluster west");
    cluster.ask("project delete default --cluster west");
    cluster.ask("cluster delete west");
    assert_eq!(robot.ask("whoami")["rules"], json!([]));
    assert_eq!(cluster.ask("node list")[0]["ready"], json!(true));
    assert_eq!(cluster.ask("replay")["matchesLive"], json!(true));
}
