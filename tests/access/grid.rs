//! Every role, in every kind of scope, tries every command and every query.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Action, ActorType, DESCRIPTORS, EntityType, ErrorCode, LOG_VERSION, Question, Refusal, Word,
};
use allot_domain::{
    Transaction,
    access::{
        Grants, PREDEFINED_ROLES, Sender, authenticate, authorize_question,
        check::Attempt,
        sign_in::{Proven, sign_in},
    },
};
use serde_json::{Value, json};

use super::{Account, PASSWORD_HASH, login, secret_hash};

const SCOPES: [&str; 6] =
    ["account", "cluster/default", "department/d", "project/p", "project/q", "cluster/west"];

const LEGEND: &str = "Each cell has a mark for the role held in: account, cluster/default, department/d, project/p, project/q, cluster/west.
Objects are in project p, or else in its department d, its cluster or the account. Project q is in another department.
# allowed   . forbidden, and told which permission is missing   ? told that there is no such object";

/// Returns the ids of a rule and of a join token.
fn furnish(account: &mut Account) -> [u64; 2] {
    let work = |kind: &str| json!({"submitWorkload": {"kind": kind, "name": kind.to_lowercase(), "project": "p", "spec": {"command": "true"}}});
    let rule = account.set_up(json!([
        {"applyCluster": {"name": "spare"}},
        {"applyTopology": {"name": "t", "levels": ["rack"]}},
        {"applyNodePool": {"name": "pool", "label": {"key": "k", "value": "v"}}},
        {"enrollNode": {"name": "n", "login": login('N')}},
        work("Training"), work("Workspace"), work("Inference"),
        {"applyUser": {"name": "other", "scope": "project/p"}},
        {"resetPassword": {"name": "other", "hash": PASSWORD_HASH}},
        {"applyServiceAccount": {"name": "robot", "scope": "project/p"}},
        {"applyRole": {"name": "custom", "permissionSets": ["nodesReadAccess"]}},
        {"applyIdentityProvider": {"name": "idp", "issuer": "https://idp.example", "clientId": "c"}},
        {"applyAsset": {"type": "template", "name": "t", "scope": "project/p"}},
        {"setCredential": {"name": "c", "scope": "project/p", "values": {"k": "dg=="}}},
        {"applyPolicy": {"scope": "project/p", "workloadKind": "Workspace"}},
        {"applyAccessRule": {"group": "g", "role": "ai-practitioner", "scope": "project/p"}},
    ]));
    let node = authenticate(&account.0, &login('N'), 0).unwrap();
    account.send_as(node, json!({"reportNode": {"storageClasses": {"local": "disk"}}})).unwrap();
    account.set_up(json!([
        {"applyAsset": {"type": "volume", "name": "near", "scope": "project/p"}},
        {"applyAsset": {"type": "volume", "name": "far", "scope": "department/d"}},
    ]));
    account.set_up(super::rule("other", "ai-practitioner", "project/p"));
    account
        .send("other", json!({"createAccessKey": {"name": "theirs", "hash": secret_hash()}}))
        .unwrap();
    [
        rule,
        account.set_up(json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}})),
    ]
}

/// Each with what sets it apart from the others of its kind.
fn commands([rule, token]: [u64; 2]) -> Vec<(&'static str, Value)> {
    let named = |name: &str| json!({"name": name});
    let work = |name: &str| json!({"name": name, "project": "p"});
    let submit = |kind: &str| json!({"submitWorkload": {"kind": kind, "name": "new", "project": "p", "spec": {"command": "true"}}});
    let grant = |role: &str, scope: &str| json!({"applyAccessRule": {"group": "new", "role": role, "scope": scope}});
    let quota = |kind: &str, name: &str| json!({"updateQuota": {"type": kind, "name": name, "quota": {"gpu": {"deserved": 1}}}});
    let asset = |kind: &str, name: &str, scope: &str| json!({"applyAsset": {"type": kind, "name": name, "scope": scope}});
    let credential = |name: &str, scope: &str, update: bool| json!({"setCredential": {"name": name, "scope": scope, "update": update, "values": {"k": "dg=="}}});
    let policy = |kind: &str, scope: &str, rules: Value| json!({"applyPolicy": {"workloadKind": kind, "scope": scope, "rules": rules}});
    let delete = |kind: &str, name: &str| json!({"deleteAsset": {"type": kind, "name": name, "scope": "project/p"}});
    vec![
        ("new", json!({"applyCluster": named("new")})),
        ("", json!({"applyCluster": named("default")})),
        ("another", json!({"deleteCluster": named("spare")})),
        ("", json!({"applySettings": {"restrictToCreator": false}})),
        ("", json!({"updateSettings": {"tokenLifetime": "1h"}})),
        ("", json!({"raiseLogVersion": {"version": LOG_VERSION}})),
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
        ("", json!({"applyNodePool": named("default")})),
        ("", json!({"deleteNodePool": named("pool")})),
        ("", json!({"applyTopology": {"name": "t", "levels": ["row"]}})),
        ("", json!({"deleteTopology": named("t")})),
        ("", json!({"enrollNode": {"name": "new", "login": login('M')}})),
        ("", json!({"createJoinToken": {"hash": secret_hash(), "validForSeconds": 60}})),
        ("", json!({"deleteJoinToken": named(&token.to_string())})),
        ("", json!({"cordonNode": named("n")})),
        ("", json!({"uncordonNode": named("n")})),
        ("", json!({"drainNode": named("n")})),
        ("", json!({"labelNode": named("n")})),
        ("", json!({"taintNode": named("n")})),
        ("", json!({"deleteNode": named("n")})),
        ("training", submit("Training")),
        ("workspace", submit("Workspace")),
        ("inference", submit("Inference")),
        ("", json!({"updateWorkload": work("inference")})),
        ("", json!({"suspendWorkload": work("training")})),
        ("", json!({"resumeWorkload": work("workspace")})),
        ("", json!({"deleteWorkload": work("inference")})),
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
            json!({"setChannel": {"name": "new", "scope": "project/p", "channel": {"type": "slack", "url": "https://chat.example/x"}}}),
        ),
        ("template", delete("template", "t")),
        ("credential", delete("credential", "c")),
        ("policy", delete("policy", "workspace")),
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
        ("", json!({"deleteAccessRule": named(&rule.to_string())})),
        (
            "",
            json!({"applyIdentityProvider": {"name": "idp", "issuer": "https://other.example", "clientId": "c"}}),
        ),
        ("", json!({"setProviderSecret": named("idp")})),
        ("", json!({"deleteIdentityProvider": named("idp")})),
        ("", json!({"createLogin": {"login": login('L'), "validForSeconds": 60}})),
        ("", json!({"signOut": {}})),
        ("", json!({"recordExport": {}})),
        ("", json!({"reportNode": {}})),
        ("", json!({"reportPod": {}})),
        ("", json!({"reportDeletion": {}})),
        ("", json!({"markNode": {}})),
        ("", json!({"expire": {}})),
        ("", json!({"scaleWorkload": {}})),
    ]
}

fn questions() -> Vec<(&'static str, Value)> {
    let listable =
        EntityType::WORDS.iter().filter(|(_, word)| !["account", "login"].contains(word));
    let lists = listable.map(|(_, word)| (*word, json!({"list": {"type": word}})));
    let plain = [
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
    lists.chain(plain.map(|kind| ("", json!({kind: {}})))).chain(others).collect()
}

/// An account in which `x` is signed in, and has only this rule.
fn signed_in(furnished: &Account, role: &str, scope: &str) -> (Account, Sender) {
    let mut account = furnished.clone();
    account.add_user("x", role, scope);
    account.set_up(json!({"resetPassword": {"name": "x", "hash": PASSWORD_HASH}}));
    let user = allot_domain::SubjectId(account.sender("x").actor.id);
    let mut tx = Transaction::by(ActorType::Control, account.0, 0);
    let proven =
        Proven::Password { user, hash: PASSWORD_HASH.into(), new_hash: Some("new".into()) };
    assert!(sign_in(&mut tx, &login('X'), proven).is_ok());
    let sender = authenticate(&tx.state, &login('X'), 0).unwrap();
    (Account(tx.state), sender)
}

fn mark(outcome: Result<(), Refusal>) -> char {
    match outcome.as_ref().map_err(Refusal::code) {
        Err(ErrorCode::Forbidden) => '.',
        Err(ErrorCode::NotFound) => '?',
        // What is left is what may be deleted, but not while it is in use.
        Err(ErrorCode::Conflict)
            if outcome.as_ref().is_err_and(|refusal| refusal.message.contains("delete")) =>
        {
            '#'
        }
        Err(_) => panic!("the case is not a fair try: {outcome:?}"),
        Ok(()) => '#',
    }
}

fn ask(account: &Account, sender: &Sender, question: &Value) -> Result<(), Refusal> {
    let (question, state): (Question, _) =
        (serde_json::from_value(question.clone()).unwrap(), &account.0);
    authorize_question(
        state,
        &Grants::of(state, sender),
        state.find_cluster("").unwrap(),
        &question.kind.unwrap(),
    )
}

#[test]
fn the_grid_of_role_by_scope_by_action_is_as_agreed() {
    let mut furnished = Account::new();
    let ids = furnish(&mut furnished);
    let roles: Vec<_> = PREDEFINED_ROLES.iter().map(|(role, ..)| role.word()).collect();
    let cells: Vec<_> =
        roles.iter().map(|role| SCOPES.map(|scope| signed_in(&furnished, role, scope))).collect();
    let agent = authenticate(&furnished.0, &login('N'), 0).unwrap();

    let mut lines = vec![LEGEND.to_owned(), String::new()];
    lines.extend(
        roles
            .iter()
            .chain(&["a node's agent"])
            .enumerate()
            .map(|(column, role)| format!("{:44}{}{role}", "", "|       ".repeat(column))),
    );
    let mut row = |name: String, attempt: &dyn Fn(&Account, &Sender) -> Result<(), Refusal>| {
        let marks = cells.iter().map(|scopes| {
            scopes
                .iter()
                .map(|(account, sender)| mark(attempt(account, sender)))
                .collect::<String>()
        });
        lines.push(format!(
            "{name:44}{}  {}",
            marks.collect::<Vec<_>>().join("  "),
            mark(attempt(&furnished, &agent))
        ));
    };
    let name = |case: &Value, detail: &str| {
        format!("{} {detail}", case.as_object().unwrap().keys().next().unwrap())
    };
    for (detail, case) in commands(ids) {
        row(name(&case, detail), &|account, sender| {
            account.clone().send_as(sender.clone(), case.clone()).map(drop)
        });
    }
    for (detail, case) in questions() {
        row(format!("ask {}", name(&case, detail)), &|account, sender| ask(account, sender, &case));
    }
    for (action, object) in
        [("exec", "workload/p/training"), ("administer", "project/p"), ("backup", "account")]
    {
        row(format!("holds {action}"), &|Account(state), sender| {
            let everything = Grants::of(state, &furnished.sender("admin"));
            let attempt =
                Attempt::read(state, &everything, state.find_cluster("")?, action, object)?;
            Grants::of(state, sender).require(attempt.permission, attempt.place)
        });
    }
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn every_command_and_query_has_a_case_in_the_grid() {
    let pool = prost_reflect::DescriptorPool::decode(DESCRIPTORS).unwrap();
    for (message, cases) in [("Action", commands([0, 0])), ("Question", questions())] {
        let fields = pool
            .get_message_by_name(&format!("allot.v1.{message}"))
            .unwrap()
            .fields()
            .map(|field| field.json_name().to_owned())
            .collect();
        let tried: BTreeSet<_> =
            cases.iter().flat_map(|(_, case)| case.as_object().unwrap().keys().cloned()).collect();
        assert_eq!(tried, fields);
    }
    assert!(
        commands([0, 0])
            .into_iter()
            .all(|(_, case)| serde_json::from_value::<Action>(case).is_ok())
    );
}
