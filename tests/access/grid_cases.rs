//! The rows of the access grid, and the objects that they act on.

use std::collections::BTreeSet;

use allot_bus_schemas::{Action, DESCRIPTORS, EntityType, LOG_VERSION, Word};
use allot_domain::access::authenticate;
use prost_reflect::DescriptorPool;
use serde_json::{Value, json};

use super::{Account, PASSWORD_HASH, login, secret_hash};

/// A row: a few words that tell it from the other rows of its kind, and an action or a question.
type Row = (&'static str, Value);

/// The ids of the objects that have no name.
#[derive(Default)]
pub struct Ids {
    access_rule: u64,
    join_token: u64,
}

/// Returns the kind of an action or a question, which is its only key.
pub fn kind_name(case: &Value) -> &str {
    case.as_object().unwrap().keys().next().unwrap()
}

/// Creates the objects that the rows act on. The node `n` gets `login('N')` as its login, which is
/// its public key on the bus.
pub fn create_objects(account: &mut Account) -> Ids {
    let submit = |kind: &str| {
        json!({"submitWorkload": {
            "kind": kind,
            "name": kind.to_lowercase(),
            "project": "p",
            "spec": {"command": "true"},
        }})
    };
    let access_rule = account.set_up(json!([
        {"applyCluster": {"name": "spare"}},
        {"applyTopology": {"name": "t", "levels": ["rack"]}},
        {"applyNodePool": {"name": "pool", "label": {"key": "k", "value": "v"}}},
        {"enrollNode": {"name": "n", "login": login('N')}},
        submit("Training"),
        submit("Workspace"),
        submit("Inference"),
        {"applyUser": {"name": "other", "scope": "project/p"}},
        {"resetPassword": {"name": "other", "hash": PASSWORD_HASH}},
        {"applyServiceAccount": {"name": "robot", "scope": "project/p"}},
        {"applyRole": {"name": "custom", "permissionSets": ["nodesReadAccess"]}},
        {"applyIdentityProvider": {
            "name": "idp",
            "issuer": "https://idp.example",
            "clientId": "c",
        }},
        {"applyAsset": {"type": "template", "name": "t", "scope": "project/p"}},
        {"setCredential": {"name": "c", "scope": "project/p", "values": {"k": "dg=="}}},
        {"applyPolicy": {"scope": "project/p", "workloadKind": "Workspace"}},
        {"applyAccessRule": {"group": "g", "role": "ai-practitioner", "scope": "project/p"}},
    ]));

    // A volume needs a storage class, which a node must report first.
    let node = authenticate(&account.state, &login('N'), 0).unwrap();
    account.send_as(node, json!({"reportNode": {"storageClasses": {"local": "disk"}}})).unwrap();
    account.set_up(json!([
        {"applyAsset": {"type": "volume", "name": "near", "scope": "project/p"}},
        {"applyAsset": {"type": "volume", "name": "far", "scope": "department/d"}},
    ]));

    account.set_up(super::rule("other", "ai-practitioner", "project/p"));
    account
        .send("other", json!({"createAccessKey": {"name": "theirs", "hash": secret_hash()}}))
        .unwrap();
    let join_token =
        account.set_up(json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}}));
    Ids { access_rule, join_token }
}

pub fn commands(ids: Ids) -> Vec<Row> {
    let named = |name: &str| json!({"name": name});
    let workload = |name: &str| json!({"name": name, "project": "p"});
    let submit = |kind: &str| {
        json!({"submitWorkload": {
            "kind": kind,
            "name": "new",
            "project": "p",
            "spec": {"command": "true"},
        }})
    };
    let grant = |role: &str, scope: &str| {
        json!({
            "applyAccessRule": {"group": "new", "role": role, "scope": scope},
        })
    };
    let quota = |kind: &str, name: &str| {
        json!({
            "updateQuota": {"type": kind, "name": name, "quota": {"gpu": {"deserved": 1}}},
        })
    };
    let asset = |kind: &str, name: &str, scope: &str| {
        json!({
            "applyAsset": {"type": kind, "name": name, "scope": scope},
        })
    };
    let credential = |name: &str, scope: &str, update: bool| {
        json!({"setCredential": {
            "name": name,
            "scope": scope,
            "update": update,
            "values": {"k": "dg=="},
        }})
    };
    let policy = |kind: &str, scope: &str, rules: Value| {
        json!({
            "applyPolicy": {"workloadKind": kind, "scope": scope, "rules": rules},
        })
    };
    let delete = |kind: &str, name: &str| {
        json!({
            "deleteAsset": {"type": kind, "name": name, "scope": "project/p"},
        })
    };

    vec![
        // Clusters and settings.
        ("new", json!({"applyCluster": named("new")})),
        ("", json!({"applyCluster": named("default")})),
        ("another", json!({"deleteCluster": named("spare")})),
        ("", json!({"applySettings": {"restrictToCreator": false}})),
        ("", json!({"updateSettings": {"tokenLifetime": "1h"}})),
        ("", json!({"raiseLogVersion": {"version": LOG_VERSION}})),
        // Departments and projects.
        ("new", json!({"applyDepartment": named("new")})),
        ("", json!({"applyDepartment": named("d")})),
        ("", json!({"deleteDepartment": named("d")})),
        ("department", quota("department", "d")),
        ("new", json!({"applyProject": {"name": "new", "department": "d"}})),
        ("", json!({"applyProject": {"name": "p", "department": "d"}})),
        ("move", json!({"applyProject": {"name": "p", "department": "e"}})),
        (
            "allow",
            json!({"applyProject": {"name": "p", "department": "d", "allow": ["privileged"]}}),
        ),
        ("", json!({"allowInProject": {"name": "p", "add": ["privileged"]}})),
        ("", json!({"deleteProject": named("p")})),
        ("project", quota("project", "p")),
        // Pools and nodes.
        ("", json!({"applyNodePool": named("default")})),
        ("", json!({"deleteNodePool": named("pool")})),
        ("", json!({"applyTopology": {"name": "t", "levels": ["row"]}})),
        ("", json!({"deleteTopology": named("t")})),
        ("", json!({"enrollNode": {"name": "new", "login": login('M')}})),
        ("", json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}})),
        ("", json!({"deleteJoinToken": named(&ids.join_token.to_string())})),
        ("", json!({"cordonNode": named("n")})),
        ("", json!({"uncordonNode": named("n")})),
        ("", json!({"drainNode": named("n")})),
        ("", json!({"labelNode": named("n")})),
        ("", json!({"taintNode": named("n")})),
        ("", json!({"deleteNode": named("n")})),
        // Workloads.
        ("training", submit("Training")),
        ("workspace", submit("Workspace")),
        ("inference", submit("Inference")),
        ("", json!({"updateWorkload": workload("inference")})),
        ("", json!({"suspendWorkload": workload("training")})),
        ("", json!({"resumeWorkload": workload("workspace")})),
        ("", json!({"deleteWorkload": workload("inference")})),
        // Assets and policies.
        ("new environment", asset("environment", "new", "project/p")),
        ("new compute-resource", asset("compute-resource", "new", "project/p")),
        ("new data-source", asset("data-source", "new", "project/p")),
        ("new config-map", asset("config-map", "new", "project/p")),
        ("new template", asset("template", "new", "project/p")),
        ("new template in d", asset("template", "new", "department/d")),
        ("template", asset("template", "t", "project/p")),
        ("new", credential("new", "project/p", false)),
        ("personal", credential("my/new", "", false)),
        ("", credential("c", "project/p", true)),
        ("new", policy("Training", "project/p", json!({}))),
        ("new in d", policy("Training", "department/d", json!({}))),
        ("", policy("Workspace", "project/p", json!({}))),
        (
            "privileged",
            policy("Training", "project/p", json!({"security": {"privileged": {"canEdit": true}}})),
        ),
        (
            "new",
            json!({"setChannel": {
                "name": "new",
                "scope": "project/p",
                "channel": {"type": "slack", "url": "https://chat.example/x"},
            }}),
        ),
        ("template", delete("template", "t")),
        ("credential", delete("credential", "c")),
        ("policy", delete("policy", "workspace")),
        // Subjects, roles and sign-in.
        ("new", json!({"applyUser": {"name": "new", "scope": "project/p"}})),
        ("", json!({"updateUser": {"name": "other", "disabled": true}})),
        ("uid", json!({"updateUser": {"name": "other", "uid": 1000}})),
        ("", json!({"resetPassword": {"name": "other", "hash": PASSWORD_HASH}})),
        ("admin", json!({"resetPassword": {"name": "admin", "hash": PASSWORD_HASH}})),
        ("", json!({"deleteUser": named("other")})),
        ("new", json!({"applyServiceAccount": {"name": "new", "scope": "project/p"}})),
        ("", json!({"updateServiceAccount": {"name": "robot", "disabled": true}})),
        ("", json!({"rotateSecret": {"name": "robot", "hash": secret_hash()}})),
        ("", json!({"deleteServiceAccount": named("robot")})),
        ("", json!({"createAccessKey": {"name": "new", "hash": secret_hash()}})),
        ("another's", json!({"deleteAccessKey": {"name": "theirs", "user": "other"}})),
        ("new", json!({"applyRole": {"name": "new", "permissionSets": ["nodesReadAccess"]}})),
        ("", json!({"updateRole": {"name": "custom", "disabled": true}})),
        ("", json!({"deleteRole": named("custom")})),
        ("viewer", grant("viewer", "project/p")),
        ("ai-practitioner", grant("ai-practitioner", "project/p")),
        ("project-administrator", grant("project-administrator", "project/p")),
        ("department-viewer", grant("department-viewer", "department/d")),
        ("system-administrator", grant("system-administrator", "account")),
        ("", json!({"deleteAccessRule": named(&ids.access_rule.to_string())})),
        (
            "",
            json!({"applyIdentityProvider": {
                "name": "idp",
                "issuer": "https://other.example",
                "clientId": "c",
            }}),
        ),
        ("", json!({"setProviderSecret": named("idp")})),
        ("", json!({"deleteIdentityProvider": named("idp")})),
        ("", json!({"createLogin": {"login": login('L'), "validForSeconds": 60}})),
        ("", json!({"signOut": {}})),
        ("", json!({"recordExport": {}})),
        // What agents and the control plane send.
        ("", json!({"reportNode": {}})),
        ("", json!({"reportPod": {}})),
        ("", json!({"reportDeletion": {}})),
        ("", json!({"markNode": {}})),
        ("", json!({"expire": {}})),
        ("", json!({"scaleWorkload": {}})),
    ]
}

pub fn questions() -> Vec<Row> {
    let listable =
        EntityType::WORDS.iter().filter(|(_, word)| !["account", "login"].contains(word));
    let lists = listable.map(|(_, word)| (*word, json!({"list": {"type": word}})));
    let without_arguments = [
        "status",
        "history",
        "replay",
        "diff",
        "dryRun",
        "identity",
        "permits",
        "locate",
        "readings",
        "consumption",
        "settings",
        "checkAccess",
        "assignments",
        "podSecrets",
        "checkTunnel",
        "readUpload",
        "fetchFiles",
        "retention",
        "networkMap",
        "visit",
        "route",
    ];
    let copy = |purpose: &str, mut connect: Value| {
        connect["project"] = "p".into();
        connect["passage"] = json!({"purpose": purpose});
        json!({"connect": connect})
    };
    let others = [
        ("complete", json!({"history": {"complete": true}})),
        ("of the cluster", json!({"usage": {"level": "cluster"}})),
        ("of pools", json!({"usage": {"level": "pool"}})),
        ("of GPUs", json!({"usage": {"level": "gpu"}})),
        ("of departments", json!({"usage": {"level": "department"}})),
        ("of projects", json!({"usage": {"level": "project-pool"}})),
        ("of pods", json!({"usage": {"level": "pod"}})),
        ("", json!({"readOutput": {"project": "p"}})),
        ("", json!({"connect": {"project": "p", "name": "training"}})),
        ("for stored files", copy("copy-out", json!({"name": "training"}))),
        ("from a volume of p", copy("copy-out", json!({"volume": "near"}))),
        ("to a volume of p", copy("copy-in", json!({"volume": "near"}))),
        ("from a volume of d", copy("copy-out", json!({"volume": "far"}))),
        ("to a volume of d", copy("copy-in", json!({"volume": "far"}))),
        ("", json!({"storeUpload": {"project": "p"}})),
    ];
    lists.chain(without_arguments.map(|kind| ("", json!({kind: {}})))).chain(others).collect()
}

#[test]
fn every_command_and_query_has_a_case_in_the_grid() {
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    for (name, rows) in [("Action", commands(Ids::default())), ("Question", questions())] {
        let message = pool.get_message_by_name(&format!("allot.v1.{name}")).unwrap();
        let defined = message.fields().map(|field| field.json_name().to_owned()).collect();
        let tried: BTreeSet<_> =
            rows.iter().flat_map(|(_, case)| case.as_object().unwrap().keys().cloned()).collect();
        assert_eq!(tried, defined);
    }
    for (_, action) in commands(Ids::default()) {
        serde_json::from_value::<Action>(action).unwrap();
    }
}
