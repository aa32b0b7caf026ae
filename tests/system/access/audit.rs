//! The audit trail, and asking who could do what.

use std::fs;

use serde_json::{Value, json};

use crate::system::{
    cluster::{Cluster, column, refusal_of},
    people::PASSWORD,
};

fn last(entries: Value) -> Value {
    entries.as_array().unwrap().last().unwrap().clone()
}

#[test]
fn sign_ins_refusals_and_submissions_say_who_and_from_where() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let person = cluster.user("kim", "ai-practitioner", "project/default");
    refusal_of(&cluster.stranger("other").with_password("kim", "a wrong guess", PASSWORD));
    person.ask("training submit w -- true");
    person.refusal("node cordon node-1");
    person.refusal("node list");
    person.ask("logout");

    let entries = cluster.ask("history --subject kim");
    let line = |entry: &Value| {
        ["action", "result", "entityType", "sourceIp", "httpMethod", "url"]
            .map(|field| entry[field].as_str().unwrap_or("-"))
            .join(" ")
    };
    assert_eq!(
        entries.as_array().unwrap().iter().map(line).collect::<Vec<_>>(),
        [
            "password-set succeeded user 127.0.0.1 POST /api/v1/auth/sign-in",
            "login succeeded user 127.0.0.1 POST /api/v1/auth/sign-in",
            "login failed user 127.0.0.1 POST /api/v1/auth/sign-in",
            "create succeeded workload 127.0.0.1 - -",
            "update failed node 127.0.0.1 - -",
            "read failed node 127.0.0.1 - -",
            "logout succeeded user 127.0.0.1 - -",
        ]
    );
    let colleague = cluster
        .robot("colleague", "viewer", "project/default")
        .ask("history --subject kim --events");
    assert_eq!(column(&colleague, "type"), ["workload-submitted"]);
    assert!(!colleague.to_string().contains("127.0.0.1"));
}

#[test]
fn a_forwarded_address_is_believed_only_from_a_trusted_proxy() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let listen = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let line = format!(
        "gateway --config state/config/gateway.json --name behind --listen {listen} --trusted-proxy 127.0.0.1"
    );
    let _behind = cluster.stranger("unused").start(&line, "gateway.out", "gateway.errors");
    cluster.pid_of("behind");
    for gateway in [cluster.url(), format!("http://{listen}")] {
        let login = nkeys::KeyPair::new_user().public_key();
        let request = allot_client::http::agent_for(&gateway, std::time::Duration::from_secs(60))
            .post(format!("{gateway}/api/v1/auth/sign-in"));
        let body =
            json!({"login": login, "proof": {"client": {"clientId": "sa-0", "clientSecret": "x"}}});
        request.header("X-Forwarded-For", "192.0.2.1, 192.0.2.2").send_json(body).unwrap_err();
    }
    assert_eq!(
        column(&cluster.ask("history --action login --result failed"), "sourceIp"),
        ["127.0.0.1", "192.0.2.2"]
    );
}

#[test]
fn changes_have_their_values_before_and_after() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create p --gpu-quota 2");
    cluster.ask("user create kim");
    let rule = cluster.grant("--user kim", "viewer", "project/p");
    let change = |field: &str, before: Value, after: Value| json!({"field": field, "before": before, "after": after});
    for (command, expected) in [
        (
            "project update p --gpu-quota 4",
            vec![change("quota.default.gpu.deserved", json!("2"), json!("4"))],
        ),
        ("user update kim --uid 7", vec![change("uid", Value::Null, json!("7"))]),
        ("node label node-1 rack=a", vec![change("labels.rack", Value::Null, json!("a"))]),
        ("node cordon node-1", vec![change("cordoned", json!("false"), json!("true"))]),
        (
            "settings update --restrict-to-creator=false",
            vec![change("restrictToCreator", json!("true"), json!("false"))],
        ),
        (
            &format!("access-rule delete {rule}"),
            [("role", "viewer"), ("scope", "project/p"), ("subject", "kim")]
                .map(|(field, was)| change(field, json!(was), Value::Null))
                .into(),
        ),
    ] {
        let before = cluster.ask("status")["position"].clone();
        cluster.ask(command);
        assert_eq!(last(cluster.ask("history"))["changes"], json!(expected), "{command}");
        assert_eq!(
            cluster.ask(&format!("diff {before}"))[0]["fields"],
            json!(expected),
            "{command}"
        );
    }
}

#[test]
fn exports_are_recorded_and_hold_nothing_that_a_spreadsheet_would_run() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("user create kim --first-name '=cmd()'");
    cluster.grant("--group '@SUM(1)'", "viewer", "account");
    let auditor = cluster.robot("auditor", "auditor", "account");
    for line in ["history --export all.csv", "history --export all.json"] {
        assert!(auditor.command(line).status().unwrap().success());
    }
    assert!(auditor.refusal("history --export all.csv").1.contains("choose a new file"));
    let csv = fs::read_to_string(cluster.path("all.csv")).unwrap();
    assert!(csv.contains(",'@SUM(1),") && cluster.print("user list -o csv").contains(",'=cmd(),"));

    let json: Value = serde_json::from_slice(&fs::read(cluster.path("all.json")).unwrap()).unwrap();
    let (exports, rows) = (cluster.ask("history --action export"), json.as_array().unwrap().len());
    assert_eq!(column(&exports, "subject"), ["auditor", "auditor", "admin"]);
    assert_eq!(column(&exports, "entityName"), ["history", "history", "user list"]);
    assert_eq!(
        column(&exports, "message")[..2],
        [
            format!("saved {} rows as csv", csv.lines().count() - 1),
            format!("saved {rows} rows as json")
        ]
    );
}

#[test]
fn check_and_who_can_answer_for_any_moment() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (ann, lead) = (
        cluster.user("ann", "", ""),
        cluster.user("lead", "project-administrator", "project/default"),
    );
    let rule = cluster.grant("--user ann", "ai-practitioner", "department/default");
    cluster.grant("--group interns", "viewer", "project/default");
    cluster.submit("w", "true");
    cluster.ask("settings update --restrict-to-creator=false");
    let open = cluster.ask("status")["position"].clone();
    cluster.ask("settings update --restrict-to-creator");
    let restricted = cluster.ask("status")["position"].clone();
    assert!(ann.refusal("workload delete w").1.contains("workloads:administer"));
    assert_eq!(ann.ask("access check ann delete workload/default/w")["allowed"], false);
    assert_eq!(ann.refusal("access check lead delete workload/default/w").0, "forbidden");
    let seen_by_lead = lead.run("access who-can output workload/default/w");
    assert!(crate::system::cluster::text(&seen_by_lead.stderr).contains("2 more"));
    lead.ask("workload delete w");
    cluster.ask("user delete ann");

    let verdict = cluster.ask(&format!("access check ann delete workload/default/w --at {open}"));
    assert_eq!(
        (&verdict["allowed"], &verdict["permission"], &verdict["rules"][0]["id"]),
        (&json!(true), &json!("trainings:delete"), &rule)
    );
    let who = |action: &str, at: &Value| {
        column(
            &cluster.ask(&format!("access who-can {action} workload/default/w --at {at}")),
            "subject",
        )
    };
    assert_eq!(who("exec", &open), ["admin", "ann", "lead"]);
    assert_eq!(who("exec", &restricted), ["admin", "lead"]);
    assert_eq!(who("output", &restricted), ["admin", "ann", "lead", "interns"]);
    assert_eq!(cluster.refusal("access check ann submit project/default").0, "not-found");
    assert_eq!(cluster.refusal("access who-can fly project/default").0, "invalid");
}

#[tokio::test]
async fn refusals_are_filed_under_whom_and_where_they_concern() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (robot, auditor) = (
        cluster.robot("ci", "ai-practitioner", "project/default"),
        cluster.robot("eye", "auditor", "department/default"),
    );
    robot.refusal("access-rule create --service-account ci --role editor --scope project/default");
    let seen = last(auditor.ask("history --result failed"));
    assert!(seen["message"].as_str().unwrap().contains("(editor in project/default)"), "{seen}");

    let open = allot_client::Client::connect(robot.config()).await.unwrap();
    cluster.ask("service-account delete ci");
    let cordon = allot_bus_schemas::action::Kind::CordonNode(allot_bus_schemas::Named {
        name: "node-1".into(),
    });
    open.send(&allot_client::new_command([cordon])).await.unwrap_err();
    assert_eq!(last(cluster.ask("history --result failed --entity-type node"))["subject"], "ci");
}

#[test]
fn stopping_records_the_failures_that_were_only_counted() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    for _ in 0..22 {
        refusal_of(
            &cluster
                .stranger("guess")
                .with_client(&json!({"clientId": "sa-0", "clientSecret": "x"})),
        );
    }
    cluster.stop(nix::sys::signal::Signal::SIGTERM);
    cluster.resume();
    let summary = last(cluster.ask("history --action login --result failed"));
    assert!(
        summary["message"].as_str().unwrap().starts_with("2 more sign-ins failed"),
        "{summary}"
    );
}

#[test]
fn a_deleted_cluster_still_has_its_past() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for line in [
        "cluster create gone",
        "--cluster gone project create g",
        "--cluster gone training submit w -p g -- true",
    ] {
        cluster.ask(line);
    }
    let then = cluster.ask("status")["position"].clone();
    for line in [
        "--cluster gone workload delete w -p g",
        "--cluster gone project delete g",
        "cluster delete gone",
    ] {
        cluster.ask(line);
    }
    assert_eq!(
        cluster.ask("--cluster gone history --entity-name g/w --subject Admin")[0]["type"],
        "workload-submitted"
    );
    assert_eq!(
        column(&cluster.ask(&format!("--cluster gone workload list -A --at {then}")), "name"),
        ["w"]
    );
    let allowed =
        cluster.ask(&format!("--cluster gone access who-can delete workload/g/w --at {then}"));
    assert_eq!(column(&allowed, "subject"), ["admin"]);
}
