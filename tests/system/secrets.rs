//! Credentials and the values of environment variables: who gets them, and where they never are.

use std::fs;

use allot_bus_schemas::{ErrorCode, PodRun, question};
use allot_client::{Client, ConfigFile};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    access::secrets::assert_nowhere,
    cluster::{Cluster, column, wait_until},
};

const VALUES: [&str; 6] = [
    "in-a-shared-credential",
    "in-a-personal-credential",
    "in-a-plain-variable",
    "in-a-template-variable",
    "in-a-policy-variable",
    "in-a-refused-variable",
];

#[test]
fn values_reach_the_pod_and_its_owner_and_are_stored_nowhere_in_the_clear() {
    let cluster = Cluster::start("--nodes 1 --trust owner");
    let [shared, personal, plain, template, policy, refused] = VALUES;
    let (owner, other) = (
        cluster.robot("owner", "ai-practitioner", "account"),
        cluster.robot("other", "editor", "account"),
    );
    cluster.ask(&format!("credential create hub --scope account --from-literal k={shared}"));
    owner.ask(&format!("credential create my/hub --from-literal k={personal}"));
    cluster.ask(&format!("template create t --scope account -e D={template}"));
    let variables =
        json!({"environmentVariables": {"instances": [{"name": "E", "value": policy}]}});
    let locked = json!({"environmentVariables": {"instances": {"locked": ["E"]}}});
    cluster.apply(&json!({"kind": "Policy", "scope": "account", "workloadKind": "Training", "defaults": variables, "rules": locked}).to_string());

    assert_eq!(owner.refusal(&format!("training submit w -e E={refused} -- true")).0, "policy");
    owner.ask(&format!(
        "training submit w --template t --env-secret A=hub,key=k --env-secret B=my/hub,key=k -e C={plain} --working-dir . -- sh -c 'echo $A $B $C $D $E > seen'"
    ));
    assert_eq!(cluster.lines("seen", 1), [VALUES[..5].join(" ")]);
    cluster.reach("Completed", "w");

    assert!(owner.ask("workload describe w").to_string().contains(plain));
    let shown = [
        cluster.ask("workload describe w"),
        other.ask("workload describe w"),
        owner.ask("credential describe my/hub"),
    ];
    assert!(VALUES.iter().all(|value| !json!(shown).to_string().contains(value)), "{shown:?}");
    assert_eq!(
        [owner, other].map(|own| column(&own.ask("credential list"), "name")),
        [&["hub", "my/hub"][..], &["hub"]]
    );
    assert_nowhere(cluster, &VALUES.map(str::to_owned));
}

#[tokio::test]
async fn a_node_gets_only_the_values_that_a_pod_of_its_own_uses() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("node delete node-1");
    let mut agents = Vec::new();
    for name in ["a", "b"] {
        cluster.ask(&format!("node enroll {name} --config {name}.json"));
        agents.push(
            Client::connect(ConfigFile::load(&cluster.path(&format!("{name}.json"))).unwrap())
                .await
                .unwrap(),
        );
    }
    let inventory =
        json!({"cpuMillicores": 1_000, "memoryBytes": 1 << 30, "features": ["host-processes"]});
    let report: allot_bus_schemas::Action =
        serde_json::from_value(json!({"reportNode": inventory})).unwrap();
    agents[0].send(&allot_client::new_command([report])).await.unwrap();
    cluster
        .ask("credential create hub --scope account --from-literal used=1 --from-literal unused=2");
    let placed = cluster.ask("training submit w --env-secret A=hub,key=used -- true");
    assert_eq!(placed["phase"], "Initializing", "{placed}");

    let question = || {
        question::Kind::PodSecrets(PodRun {
            workload_id: placed["id"].as_u64().unwrap(),
            index: 0,
            attempt: 1,
        })
    };
    let given = agents[0].ask_all(question()).await.unwrap().pod_secrets.unwrap();
    assert_eq!(given.credentials["hub"].values.keys().collect::<Vec<_>>(), ["used"]);
    assert_eq!(agents[1].ask_all(question()).await.unwrap_err().code(), ErrorCode::NotFound);
    assert_eq!(
        cluster.client().await.ask_all(question()).await.unwrap_err().code(),
        ErrorCode::Forbidden
    );
}

#[test]
fn after_a_rotation_live_values_no_longer_need_the_old_key() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.ask("credential create hub --scope account --from-literal k=first");
    cluster.submit("w --env-secret A=hub,key=k -e B=own", "echo $A $B >> seen; exec sleep 300");
    cluster.lines("seen", 1);

    cluster.stop(Signal::SIGTERM);
    cluster.flags = "--nodes 1 --rotate-sealing-key".into();
    cluster.resume();
    wait_until("both to be sealed again", || {
        column(&cluster.ask("history"), "type").iter().filter(|event| *event == "resealed").count()
            == 2
    });
    cluster.lines("seen", 2);
    cluster.stop(Signal::SIGTERM);

    let file = cluster.layout.root().join("cluster.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert!(record["keys"].as_object_mut().unwrap().remove("earlierSealing").is_some());
    fs::write(file, record.to_string()).unwrap();
    cluster.flags = "--nodes 1".into();
    cluster.resume();
    cluster.lines("seen", 3);
    cluster.ask("credential update hub --from-literal k=second");
    cluster.ask("node drain node-1");
    cluster.ask("node uncordon node-1");
    assert_eq!(cluster.lines("seen", 4), ["first own", "first own", "first own", "second own"]);
}
