//! Reading the past with `allot history`, `--at` and `allot diff`, and rerunning it under other
//! rules with `allot simulate --from-history`.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use allot_bus_schemas::{History, question};
use serde_json::{Value, json};

use super::cluster::{Background, Cluster, column, wait_until};

/// Returns a manifest of the workloads `w0`, `w1` and so on, each of which requests `gpus` GPUs.
fn workloads_manifest(count: usize, gpus: u32) -> String {
    let spec = json!({"command": "true", "compute": {"gpuDevicesRequest": gpus}});
    let workload = |number| json!({"kind": "Training", "name": format!("w{number}"), "spec": spec});
    (0..count).map(workload).collect::<Value>().to_string()
}

#[test]
fn every_list_and_describe_answers_as_of_a_position_or_a_time() {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.apply(
        "[{kind: Department, name: d}, \
          {kind: Project, name: p, department: d, quota: {default: {gpu: {deserved: 1}}}},
          {kind: Topology, name: t, levels: [rack]}, \
          {kind: NodePool, name: n, label: {key: a, value: b}}]",
    );
    cluster.ask("training submit w -p p -g 1 -- true");
    cluster.wait_for_phase("Running", "w -p p");

    let queries = [
        "workload list -A",
        "project list",
        "department list",
        "node list",
        "nodepool list",
        "topology list",
        "cluster list",
        "workload describe w -p p",
        "project describe p",
        "department describe d",
        "node describe node-1",
        "nodepool describe n",
        "topology describe t",
        "cluster describe default",
    ];
    let original_answers = queries.map(|query| cluster.ask(query));
    let last_event = cluster.ask("history").as_array().unwrap().last().unwrap().clone();

    // The test deletes or changes every object that those answers describe.
    cluster.ask("workload delete w -p p");
    wait_until("the workload to go", || cluster.ask("workload list -A") == json!([]));
    cluster.ask("project delete p");
    cluster.ask("department delete d");
    cluster.ask("nodepool delete n");
    cluster.ask("topology delete t");
    cluster.ask("node delete node-1");
    cluster.apply("{kind: Cluster, name: default, settings: {overPromise: refuse}}");

    for (query, original_answer) in queries.iter().zip(original_answers) {
        for moment in [&last_event["position"], &last_event["time"]] {
            let line = format!("{query} --at {moment}");
            assert_eq!(cluster.ask(&line), original_answer, "{line}");
        }
    }

    for before_the_log in ["0", "2h", "2001-01-01"] {
        assert_eq!(cluster.ask(&format!("node list --at {before_the_log}")), json!([]));
    }
    let (_, message) = cluster.refusal("project describe p --at 1");
    assert!(message.starts_with("at position 1 there is no project"));
    let (_, message) = cluster.refusal("node list --at 99999");
    assert!(message.contains("the log ends at"));
}

#[test]
fn diff_lists_what_was_added_removed_and_changed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("[{kind: Project, name: stays}, {kind: Project, name: goes}]");
    let from = cluster.ask("status")["position"].clone();
    cluster.ask("project update stays --gpu-quota 3");
    cluster.ask("project delete goes");
    cluster.ask("node label node-1 rack=a");
    cluster.ask("training submit w -g 9 -- true");
    let to = cluster.ask("status")["position"].clone();
    cluster.ask("project create later");

    insta::assert_snapshot!(cluster.print(&format!("diff {from} {to}")), @r"
    CHANGE   ENTITY TYPE  ENTITY     FIELDS
    changed  node         node-1     labels.rack none -> a
    changed  project      stays      quota.default.gpu.deserved none -> 3
    removed  project      goes       department default
    added    workload     default/w  phase Pending
    ");
    assert_eq!(column(&cluster.ask(&format!("diff {to}")), "entityName"), ["later"]);
    assert_eq!(cluster.ask(&format!("diff {to} {to}")), json!([]));
}

#[test]
fn history_filters_pages_and_exports_every_matching_row() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let start = cluster.ask("status")["position"].clone();
    cluster.apply(&workloads_manifest(2_500, 9));
    cluster.refusal("training submit w7 -- true");
    cluster.ask("project create late");

    let history = cluster.ask("history");
    let rows = history.as_array().unwrap();
    let consecutive_ids: Vec<_> = (1..=rows.len()).map(|id| id.to_string()).collect();
    assert_eq!(column(&history, "id"), consecutive_ids);

    // Each filter must select the same rows of the whole history as its predicate does.
    let assert_selects = |flags: &str, predicate: &dyn Fn(&Value) -> bool| {
        let expected: Value = rows.iter().filter(|row| predicate(row)).cloned().collect();
        assert_ne!(expected, json!([]), "{flags}");
        // `assert_eq!` would print thousands of rows.
        assert!(cluster.ask(&format!("history {flags}")) == expected, "{flags}");
    };
    assert_selects("--entity-type Workload", &|row| row["entityType"] == "workload");
    assert_selects("--entity-name w7", &|row| row["entityName"] == "w7");
    assert_selects("--entity-name w7 --result succeeded", &|row| {
        row["entityName"] == "w7" && row["result"] == "succeeded"
    });
    assert_selects("--subject node-1", &|row| row["subject"] == "node-1");
    assert_selects("-p late", &|row| row["project"] == "late");
    let middle = &history[1_200];
    assert_selects(&format!("--since {}", middle["time"]), &|row| {
        row["time"].as_str() >= middle["time"].as_str()
    });
    let positions = start.as_u64()..=middle["position"].as_u64();
    assert_selects(&format!("--since {start} --until {}", middle["position"]), &|row| {
        positions.contains(&row["position"].as_u64())
    });

    assert_eq!(column(&cluster.ask("history --limit 2 --after 1500"), "id"), ["1501", "1502"]);
    assert_eq!(cluster.ask("history --limit 1001").as_array().unwrap().len(), 1_001);

    // Other formats and other queries also return every page.
    let yaml = cluster.print("history -o yaml");
    assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), history);
    let csv = cluster.print("history -o csv");
    let mut csv_reader = csv::Reader::from_reader(csv.as_bytes());
    let csv_ids: Vec<_> = csv_reader.records().map(|row| row.unwrap()[0].to_owned()).collect();
    assert_eq!(csv_ids, column(&history, "id"));
    assert_eq!(column(&cluster.ask("workload list"), "name").len(), 2_500);
    assert_eq!(column(&cluster.ask(&format!("diff {start}")), "entityName").len(), 2_501);
}

#[test]
fn a_workload_too_large_for_one_page_is_returned_whole() {
    let cluster = Cluster::start("--nodes 20 --gpus 64 --hollow");
    cluster.apply(
        "{kind: Distributed, name: wide, spec: {command: 'true', numWorkers: 400, \
         compute: {gpuDevicesRequest: 64, gpuPortionRequest: 0.05, cpuCoreRequest: 1}}}",
    );
    let pods = cluster.wait_for_phase("Running", "wide")["pods"].clone();
    let every_index: Vec<_> = (0..400).map(|index| index.to_string()).collect();
    assert_eq!(column(&pods, "index"), every_index);
    assert_eq!(cluster.ask("workload list")[0]["pods"], pods);
}

#[test]
fn following_the_history_prints_new_events() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let mut follow = cluster.command("history --follow --entity-type project -o json");
    let mut follower = Background(follow.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let mut next_project = || {
        let event: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        event["entityName"].clone()
    };

    assert_eq!(next_project(), "default");
    for name in ["one", "two"] {
        cluster.ask(&format!("project create {name}"));
        assert_eq!(next_project(), name);
    }
}

#[test]
fn formulas_and_terminal_escapes_in_a_users_text_are_neutralized_in_csv_and_tables() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.refusal("project create '=cmd|x\u{1b}[2J'");
    assert!(cluster.print("history --result failed -o csv").contains(",'=cmd|x\\u{1b}[2J,"));
    assert!(!cluster.print("history --result failed").contains('\u{1b}'));
}

/// The totals of one simulated run.
#[derive(Debug, PartialEq)]
struct Totals {
    preemptions: u64,
    waiting: u64,
}

impl Totals {
    fn of(run: &Value) -> Self {
        Self {
            preemptions: run["total"]["preemptions"].as_u64().unwrap(),
            waiting: run["total"]["waiting"].as_u64().unwrap(),
        }
    }
}

#[test]
fn the_recorded_past_is_rerun_under_other_quotas_and_nodes() {
    // In the recorded past, `urgent` preempts `loan`, which had borrowed the GPU of the project
    // `owner`.
    let cluster = Cluster::start("--nodes 1 --gpus 1 --hollow");
    cluster.ask("project create owner --gpu-quota 1");
    cluster.ask("training submit loan -g 1 -- true");
    cluster.wait_for_phase("Running", "loan");
    let since = cluster.ask("status")["position"].as_u64().unwrap() + 1;
    cluster.ask("node label node-1 rack=a");
    cluster.ask("training submit urgent -p owner -g 1 -- true");
    cluster.wait_for_phase("Running", "urgent -p owner");
    cluster.ask("workload delete urgent -p owner");
    cluster.wait_for_phase("Running", "loan");

    // Each of these changes avoids the preemption, and leaves this many workloads waiting.
    let cases = [
        ("{kind: Project, name: owner}", 1),
        ("addNodes: [{name: new, gpus: 1}]", 0),
        ("nodes: [{gpus: 2}]", 0),
        ("removeNodes: [node-1]", 2),
        ("objects: [{kind: NodePool, name: default, minRuntime: 1h}]", 1),
    ];
    let changes_path = cluster.path("changes.yaml");
    let simulate = "simulate --from-history --with changes.yaml";
    for flags in [String::new(), format!("--since {since}")] {
        for (changes, waiting) in cases {
            fs::write(&changes_path, changes).unwrap();
            let comparison = cluster.ask(&format!("{simulate} {flags}"));
            assert_eq!(comparison["refused"], json!([]));
            let before = Totals::of(&comparison["before"]);
            let after = Totals::of(&comparison["after"]);
            assert_eq!(before, Totals { preemptions: 1, waiting: 0 }, "{changes} {flags}");
            assert_eq!(after, Totals { preemptions: 0, waiting }, "{changes} {flags}");
        }
    }
    assert!(cluster.print(simulate).contains("1 -> 0"));

    fs::write(&changes_path, "\nkind: Project\nname: owner\ndepartment: nowhere").unwrap();
    let (_, message) = cluster.refusal(simulate);
    assert!(message.contains("changes.yaml, line 2"));
}

#[tokio::test]
async fn newest_first_gives_the_same_rows_in_reverse_for_any_filter_and_page_size() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    // Each round is one commit, with an event for each of 70 projects.
    for round in 0..4 {
        let quota = format!("{{default: {{gpu: {{limit: {round}}}}}}}");
        let project = |number| format!("{{kind: Project, name: p{number}, quota: {quota}}}");
        let projects: Vec<_> = (0..70).map(project).collect();
        cluster.apply(&format!("[{}]", projects.join(",")));
    }
    let client = cluster.client().await;
    let head = cluster.ask("status")["position"].as_u64().unwrap();
    let since = json!({"position": head - 2});
    let until = json!({"position": head - 1});

    // On the bus, `limit` is the size of a page, and `ask_all` fetches every page.
    for (filter, expected_count) in [
        (json!({"entityName": "p7", "limit": 1}), 4),
        (json!({"since": since, "until": until, "limit": 9}), 140),
        (json!({"entityType": "project", "until": until, "limit": 64}), 211),
    ] {
        let query: History = serde_json::from_value(filter.clone()).unwrap();
        let reversed_query = History { newest_first: true, ..query.clone() };
        let fetch =
            async |query| client.ask_all(question::Kind::History(query)).await.unwrap().history;
        let oldest_first = fetch(query).await;
        let newest_first = fetch(reversed_query).await;
        assert_eq!(oldest_first.len(), expected_count, "{filter}");
        assert!(oldest_first.iter().rev().eq(&newest_first), "{filter}");
    }
    assert_eq!(column(&cluster.ask("history --newest-first --limit 1"), "entityName"), ["p69"]);
}
