//! Credentials and the values of environment variables reach only the pods and the people that need
//! them, and are stored only in sealed (encrypted) form.

use std::fs;

use allot_bus_schemas::{Action, ErrorCode, PodRun, question};
use allot_client::{Client, ConfigFile, new_command};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    access::secrets::assert_secrets_not_leaked,
    cluster::{Cluster, column, wait_until},
};

/// There is one value for each way in which a secret can enter the cluster.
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
    let [shared, personal, plain, from_template, from_policy, refused] = VALUES;
    let owner = cluster.service_account("owner", "ai-practitioner", "account");
    let editor = cluster.service_account("other", "editor", "account");
    cluster.ask(&format!("credential create hub --scope account --from-literal k={shared}"));
    owner.ask(&format!("credential create my/hub --from-literal k={personal}"));
    cluster.ask(&format!("template create t --scope account -e D={from_template}"));
    let policy = json!({
        "kind": "Policy",
        "scope": "account",
        "workloadKind": "Training",
        "defaults": {"environmentVariables": {"instances": [{"name": "E", "value": from_policy}]}},
        "rules": {"environmentVariables": {"instances": {"locked": ["E"]}}},
    });
    cluster.apply(&policy.to_string());

    // The pod gets every value but the one that the policy refused.
    let (code, _) = owner.refusal(&format!("training submit w -e E={refused} -- true"));
    assert_eq!(code, "policy");
    owner.ask(&format!(
        "training submit w --template t --env-secret A=hub,key=k --env-secret B=my/hub,key=k \
         -e C={plain} --working-dir . -- sh -c 'echo $A $B $C $D $E > seen'"
    ));
    let expected = [shared, personal, plain, from_template, from_policy].join(" ");
    assert_eq!(cluster.lines("seen", 1), [expected]);
    cluster.wait_for_phase("Completed", "w");

    // Only the owner sees the workload's variables, and nobody sees a credential's value.
    assert!(owner.ask("workload describe w").to_string().contains(plain));
    let shown = json!([
        cluster.ask("workload describe w"),
        editor.ask("workload describe w"),
        owner.ask("credential describe my/hub"),
    ])
    .to_string();
    for value in VALUES {
        assert!(!shown.contains(value), "{shown}");
    }

    // A personal credential is listed only for its owner.
    assert_eq!(column(&owner.ask("credential list"), "name"), ["hub", "my/hub"]);
    assert_eq!(column(&editor.ask("credential list"), "name"), ["hub"]);
    assert_secrets_not_leaked(cluster, &VALUES.map(str::to_owned));
}

/// Enrolls a node, and connects to the bus in place of its agent.
async fn connect_as_new_node(cluster: &Cluster, name: &str) -> Client {
    cluster.ask(&format!("node enroll {name} --config {name}.json"));
    let config = ConfigFile::load(&cluster.path(&format!("{name}.json"))).unwrap();
    Client::connect(config).await.unwrap()
}

#[tokio::test]
async fn a_node_gets_only_the_values_that_its_pods_use() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("node delete node-1");
    let pods_node = connect_as_new_node(&cluster, "a").await;
    let other_node = connect_as_new_node(&cluster, "b").await;

    // Only the first node reports any capacity, so the pod is placed there.
    let inventory =
        json!({"cpuMillicores": 1_000, "memoryBytes": 1 << 30, "features": ["host-processes"]});
    let report: Action = serde_json::from_value(json!({"reportNode": inventory})).unwrap();
    pods_node.send(&new_command([report])).await.unwrap();
    cluster
        .ask("credential create hub --scope account --from-literal used=1 --from-literal unused=2");
    let workload = cluster.ask("training submit w --env-secret A=hub,key=used -- true");
    assert_eq!(workload["phase"], "Initializing", "{workload}");

    let workload_id = workload["id"].as_u64().unwrap();
    let query = || question::Kind::PodSecrets(PodRun { workload_id, index: 0, attempt: 1 });
    let secrets = pods_node.ask_all(query()).await.unwrap().pod_secrets.unwrap();
    assert_eq!(secrets.credentials["hub"].values.keys().collect::<Vec<_>>(), ["used"]);
    assert_eq!(other_node.ask_all(query()).await.unwrap_err().code(), ErrorCode::NotFound);
    let admin = cluster.client().await;
    assert_eq!(admin.ask_all(query()).await.unwrap_err().code(), ErrorCode::Forbidden);
}

#[test]
fn after_the_sealing_key_is_rotated_live_values_no_longer_need_the_old_key() {
    // Each start of the workload appends a credential's value and a variable's to the file `seen`.
    let mut cluster = Cluster::start("--nodes 1");
    cluster.ask("credential create hub --scope account --from-literal k=first");
    cluster.submit("w --env-secret A=hub,key=k -e B=own", "echo $A $B >> seen; exec sleep 300");
    cluster.lines("seen", 1);

    // The rotation seals the credential and the workload's variable again, with the new key.
    cluster.stop(Signal::SIGTERM);
    cluster.flags = "--nodes 1 --rotate-sealing-key".into();
    cluster.resume();
    wait_until("both to be sealed again", || {
        let events = column(&cluster.ask("history"), "type");
        events.iter().filter(|event| *event == "resealed").count() == 2
    });
    cluster.lines("seen", 2);
    cluster.stop(Signal::SIGTERM);

    // The workload still starts when the old key has been deleted.
    let path = cluster.layout.root().join("cluster.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let old_keys = record["keys"].as_object_mut().unwrap().remove("earlierSealing");
    assert!(old_keys.is_some());
    fs::write(path, record.to_string()).unwrap();
    cluster.flags = "--nodes 1".into();
    cluster.resume();
    cluster.lines("seen", 3);

    // The drain restarts the workload, which then gets the credential's new value.
    cluster.ask("credential update hub --from-literal k=second");
    cluster.ask("node drain node-1");
    cluster.ask("node uncordon node-1");
    assert_eq!(cluster.lines("seen", 4), ["first own", "first own", "first own", "second own"]);
}
