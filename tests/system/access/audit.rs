//! The audit trail, and the commands that say who could do what at any moment.

use std::{fs, net::TcpListener, time::Duration};

use allot_bus_schemas::{Named, action::Kind};
use allot_client::{Client, http, new_command};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::system::{
    cluster::{Cluster, column, refusal_of, text},
    people::PASSWORD,
};

fn last_entry(history: Value) -> Value {
    history.as_array().unwrap().last().unwrap().clone()
}

#[test]
fn sign_ins_refusals_and_submissions_record_who_acted_and_from_where() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let person = cluster.user("kim", "ai-practitioner", "project/default");
    refusal_of(&cluster.signed_out("other").login_with_password("kim", "a wrong guess", PASSWORD));
    person.ask("training submit w -- true");
    person.refusal("node cordon node-1");
    person.refusal("node list");
    person.ask("logout");

    let entries = cluster.ask("history --subject kim");
    let summarize = |entry: &Value| {
        let fields = ["action", "result", "entityType", "sourceIp", "httpMethod", "url"];
        fields.map(|field| entry[field].as_str().unwrap_or("-")).join(" ")
    };
    let summaries: Vec<_> = entries.as_array().unwrap().iter().map(summarize).collect();
    assert_eq!(
        summaries,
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

    // A colleague in the project sees only the submission, and not the address that it came from.
    let colleague = cluster.service_account("colleague", "viewer", "project/default");
    let seen_by_colleague = colleague.ask("history --subject kim --events");
    assert_eq!(column(&seen_by_colleague, "type"), ["workload-submitted"]);
    assert!(!seen_by_colleague.to_string().contains("127.0.0.1"));
}

#[test]
fn a_forwarded_address_is_accepted_only_from_a_trusted_proxy() {
    let cluster = Cluster::start("--nodes 1 --hollow");

    // The cluster's gateway trusts no proxy. A second one treats this test as a trusted proxy.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let line = format!(
        "gateway --config state/config/gateway.json --name behind --listen {address} \
         --trusted-proxy 127.0.0.1"
    );
    let _second_gateway =
        cluster.signed_out("unused").start(&line, "gateway.out", "gateway.errors");
    cluster.pid_of("behind");

    // A failed sign-in at each gateway puts the client's address into the history.
    for gateway in [cluster.url(), format!("http://{address}")] {
        let login = nkeys::KeyPair::new_user().public_key();
        let request = http::agent_for(&gateway, Duration::from_secs(60))
            .post(format!("{gateway}/api/v1/auth/sign-in"))
            .header("X-Forwarded-For", "192.0.2.1, 192.0.2.2");
        let body =
            json!({"login": login, "proof": {"client": {"clientId": "sa-0", "clientSecret": "x"}}});
        request.send_json(body).unwrap_err();
    }
    assert_eq!(
        column(&cluster.ask("history --action login --result failed"), "sourceIp"),
        ["127.0.0.1", "192.0.2.2"]
    );
}

#[test]
fn history_and_diff_show_each_changed_value_before_and_after() {
    fn change(field: &str, before: Option<&str>, after: Option<&str>) -> Value {
        json!({"field": field, "before": before, "after": after})
    }

    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create p --gpu-quota 2");
    cluster.ask("user create kim");
    let rule_id = cluster.grant("--user kim", "viewer", "project/p");
    for (command, expected) in [
        (
            "project update p --gpu-quota 4",
            vec![change("quota.default.gpu.deserved", Some("2"), Some("4"))],
        ),
        ("user update kim --uid 7", vec![change("uid", None, Some("7"))]),
        ("node label node-1 rack=a", vec![change("labels.rack", None, Some("a"))]),
        ("node cordon node-1", vec![change("cordoned", Some("false"), Some("true"))]),
        (
            "settings update --restrict-to-creator=false",
            vec![change("restrictToCreator", Some("true"), Some("false"))],
        ),
        (
            &format!("access-rule delete {rule_id}"),
            vec![
                change("role", Some("viewer"), None),
                change("scope", Some("project/p"), None),
                change("subject", Some("kim"), None),
            ],
        ),
    ] {
        let position_before = cluster.ask("status")["position"].clone();
        cluster.ask(command);
        assert_eq!(last_entry(cluster.ask("history"))["changes"], json!(expected), "{command}");
        let diff = cluster.ask(&format!("diff {position_before}"));
        assert_eq!(diff[0]["fields"], json!(expected), "{command}");
    }
}

#[test]
fn exports_are_recorded_and_hold_nothing_that_a_spreadsheet_would_run() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("user create kim --first-name '=cmd()'");
    cluster.grant("--group '@SUM(1)'", "viewer", "account");
    let auditor = cluster.service_account("auditor", "auditor", "account");
    for line in ["history --export all.csv", "history --export all.json"] {
        assert!(auditor.command(line).status().unwrap().success());
    }
    assert!(auditor.refusal("history --export all.csv").1.contains("choose a new file"));

    // A leading apostrophe makes a spreadsheet treat the cell as text instead of as a formula.
    let csv = fs::read_to_string(cluster.path("all.csv")).unwrap();
    assert!(csv.contains(",'@SUM(1),"));
    assert!(cluster.print("user list -o csv").contains(",'=cmd(),"));

    // The history says who exported what, and how many rows.
    let json: Value = serde_json::from_slice(&fs::read(cluster.path("all.json")).unwrap()).unwrap();
    let exports = cluster.ask("history --action export");
    let csv_rows = csv.lines().count() - 1;
    let json_rows = json.as_array().unwrap().len();
    assert_eq!(column(&exports, "subject"), ["auditor", "auditor", "admin"]);
    assert_eq!(column(&exports, "entityName"), ["history", "history", "user list"]);
    assert_eq!(
        column(&exports, "message")[..2],
        [format!("saved {csv_rows} rows as csv"), format!("saved {json_rows} rows as json")]
    );
}

#[test]
fn access_check_and_who_can_answer_for_any_moment() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let ann = cluster.user("ann", "", "");
    let lead = cluster.user("lead", "project-administrator", "project/default");
    let anns_rule_id = cluster.grant("--user ann", "ai-practitioner", "department/default");
    cluster.grant("--group interns", "viewer", "project/default");
    cluster.submit("w", "true");
    cluster.ask("settings update --restrict-to-creator=false");
    let while_unrestricted = cluster.ask("status")["position"].clone();
    cluster.ask("settings update --restrict-to-creator");
    let while_restricted = cluster.ask("status")["position"].clone();

    // Ann may not delete another's workload. She can check that for herself, but not for others.
    assert!(ann.refusal("workload delete w").1.contains("workloads:administer"));
    assert_eq!(ann.ask("access check ann delete workload/default/w")["allowed"], false);
    assert_eq!(ann.refusal("access check lead delete workload/default/w").0, "forbidden");

    // The lead is told only how many users and groups have access through rules outside the
    // project.
    let seen_by_lead = lead.run("access who-can output workload/default/w");
    assert!(text(&seen_by_lead.stderr).contains("2 more"));

    // Questions about the past are answered even after the workload and the user are deleted.
    lead.ask("workload delete w");
    cluster.ask("user delete ann");
    let verdict = cluster
        .ask(&format!("access check ann delete workload/default/w --at {while_unrestricted}"));
    assert_eq!(verdict["allowed"], json!(true));
    assert_eq!(verdict["permission"], json!("trainings:delete"));
    assert_eq!(verdict["rules"][0]["id"], anns_rule_id);
    let who_can = |action: &str, position: &Value| {
        let line = format!("access who-can {action} workload/default/w --at {position}");
        column(&cluster.ask(&line), "subject")
    };
    assert_eq!(who_can("exec", &while_unrestricted), ["admin", "ann", "lead"]);
    assert_eq!(who_can("exec", &while_restricted), ["admin", "lead"]);
    assert_eq!(who_can("output", &while_restricted), ["admin", "ann", "lead", "interns"]);

    assert_eq!(cluster.refusal("access check ann submit project/default").0, "not-found");
    assert_eq!(cluster.refusal("access who-can fly project/default").0, "invalid");
}

#[tokio::test]
async fn a_refusal_is_recorded_under_its_scope_and_its_sender() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let robot = cluster.service_account("ci", "ai-practitioner", "project/default");
    let auditor = cluster.service_account("eye", "auditor", "department/default");

    // A department's auditor sees a refusal that concerns one of its projects.
    robot.refusal("access-rule create --service-account ci --role editor --scope project/default");
    let entry = last_entry(auditor.ask("history --result failed"));
    assert!(entry["message"].as_str().unwrap().contains("(editor in project/default)"), "{entry}");

    // A refusal names its sender even if the sender was deleted while its connection was open.
    let connection = Client::connect(robot.config()).await.unwrap();
    cluster.ask("service-account delete ci");
    let cordon = Kind::CordonNode(Named { name: "node-1".into() });
    connection.send(&new_command([cordon])).await.unwrap_err();
    let entry = last_entry(cluster.ask("history --result failed --entity-type node"));
    assert_eq!(entry["subject"], "ci");
}

#[test]
fn stopping_records_the_failed_sign_ins_that_were_only_counted() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    // The control service records the first 20 failed sign-ins in a minute one by one, and only
    // counts the rest.
    for _ in 0..22 {
        let wrong_credentials = json!({"clientId": "sa-0", "clientSecret": "x"});
        refusal_of(&cluster.signed_out("guess").login_with_client_secret(&wrong_credentials));
    }

    cluster.stop(Signal::SIGTERM);
    cluster.resume();
    let summary = last_entry(cluster.ask("history --action login --result failed"));
    let message = summary["message"].as_str().unwrap();
    assert!(message.starts_with("2 more sign-ins failed"), "{summary}");
}

#[test]
fn a_deleted_cluster_keeps_its_history() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("cluster create gone");
    cluster.ask("--cluster gone project create g");
    cluster.ask("--cluster gone training submit w -p g -- true");
    let before_deletion = cluster.ask("status")["position"].clone();
    cluster.ask("--cluster gone workload delete w -p g");
    cluster.ask("--cluster gone project delete g");
    cluster.ask("cluster delete gone");

    let history = cluster.ask("--cluster gone history --entity-name g/w --subject Admin");
    assert_eq!(history[0]["type"], "workload-submitted");
    let workloads = cluster.ask(&format!("--cluster gone workload list -A --at {before_deletion}"));
    assert_eq!(column(&workloads, "name"), ["w"]);
    let allowed = cluster
        .ask(&format!("--cluster gone access who-can delete workload/g/w --at {before_deletion}"));
    assert_eq!(column(&allowed, "subject"), ["admin"]);
}
