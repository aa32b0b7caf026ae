//! The past: `history`, `--at`, `diff`, and rerunning it under other rules.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::{Value, json};

use super::cluster::{Background, Cluster, column, wait_until};

fn workloads(count: usize, gpus: u32) -> String {
    let workload = |number| json!({"kind": "Training", "name": format!("w{number}"), "spec": {"command": "true", "compute": {"gpuDevicesRequest": gpus}}});
    (0..count).map(workload).collect::<Value>().to_string()
}

#[test]
fn every_list_and_describe_answers_as_of_a_position_or_a_time() {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.apply(
        "[{kind: Department, name: d}, {kind: Project, name: p, department: d, quota: {default: {gpu: {deserved: 1}}}},
          {kind: Topology, name: t, levels: [rack]}, {kind: NodePool, name: n, label: {key: a, value: b}}]",
    );
    cluster.ask("training submit w -p p -g 1 -- true");
    cluster.reach("Running", "w -p p");
    let named = [
        ("workload", "w -p p"),
        ("project", "p"),
        ("department", "d"),
        ("node", "node-1"),
        ("nodepool", "n"),
        ("topology", "t"),
        ("cluster", "default"),
    ];
    let lists = named
        .map(|(noun, _)| format!("{noun} list{}", if noun == "workload" { " -A" } else { "" }));
    let questions: Vec<_> = lists
        .into_iter()
        .chain(named.map(|(noun, name)| format!("{noun} describe {name}")))
        .collect();
    let then: Vec<_> = questions.iter().map(|question| cluster.ask(question)).collect();
    let last = cluster.ask("history").as_array().unwrap().last().unwrap().clone();

    cluster.ask("workload delete w -p p");
    wait_until("the workload to go", || cluster.ask("workload list -A") == json!([]));
    for deletion in [
        "project delete p",
        "department delete d",
        "nodepool delete n",
        "topology delete t",
        "node delete node-1",
    ] {
        cluster.ask(deletion);
    }
    cluster.apply("{kind: Cluster, name: default, settings: {overPromise: refuse}}");
    for (question, then) in questions.iter().zip(then) {
        for moment in [&last["position"], &last["time"]] {
            assert_eq!(
                cluster.ask(&format!("{question} --at {moment}")),
                then,
                "{question} --at {moment}"
            );
        }
    }
    for before_the_log in ["0", "2h", "2001-01-01"] {
        assert_eq!(cluster.ask(&format!("node list --at {before_the_log}")), json!([]));
    }
    assert!(
        cluster
            .refusal("project describe p --at 1")
            .1
            .starts_with("at position 1 there is no project")
    );
    assert!(cluster.refusal("node list --at 99999").1.contains("the log ends at"));
}

#[test]
fn diff_says_what_came_went_and_changed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("[{kind: Project, name: stays}, {kind: Project, name: goes}]");
    let from = cluster.ask("status")["position"].clone();
    for change in [
        "project update stays --gpu-quota 3",
        "project delete goes",
        "node label node-1 rack=a",
        "training submit w -g 9 -- true",
    ] {
        cluster.ask(change);
    }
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
    cluster.apply(&workloads(2_500, 9));
    cluster.refusal("training submit w7 -- true");
    cluster.ask("project create late");

    let all = cluster.ask("history");
    let matching = |test: &dyn Fn(&Value) -> bool| {
        all.as_array().unwrap().iter().filter(|entry| test(entry)).cloned().collect::<Value>()
    };
    assert_eq!(
        column(&all, "id"),
        (1..=all.as_array().unwrap().len()).map(|id| id.to_string()).collect::<Vec<_>>()
    );
    let middle = &all[1_200];
    let at = |entry: &Value| entry["position"].as_u64();
    type Test<'a> = &'a dyn Fn(&Value) -> bool;
    let filters: [(String, Test<'_>); 7] = [
        ("--entity-type Workload".into(), &|entry| entry["entityType"] == "workload"),
        ("--entity-name w7".into(), &|entry| entry["entityName"] == "w7"),
        ("--entity-name w7 --result succeeded".into(), &|entry| {
            entry["entityName"] == "w7" && entry["result"] == "succeeded"
        }),
        ("--subject node-1".into(), &|entry| entry["subject"] == "node-1"),
        ("-p late".into(), &|entry| entry["project"] == "late"),
        (format!("--since {}", middle["time"]), &|entry| {
            entry["time"].as_str() >= middle["time"].as_str()
        }),
        (format!("--since {start} --until {}", middle["position"]), &|entry| {
            (start.as_u64()..=at(middle)).contains(&at(entry))
        }),
    ];
    for (flags, test) in filters {
        let expected = matching(test);
        assert!(
            expected != json!([]) && cluster.ask(&format!("history {flags}")) == expected,
            "{flags}"
        );
    }
    assert_eq!(column(&cluster.ask("history --limit 2 --after 1500"), "id"), ["1501", "1502"]);
    assert_eq!(cluster.ask("history --limit 1001").as_array().unwrap().len(), 1_001);

    assert_eq!(serde_saphyr::from_str::<Value>(&cluster.print("history -o yaml")).unwrap(), all);
    let exported = cluster.print("history -o csv");
    let ids: Vec<_> = csv::Reader::from_reader(exported.as_bytes())
        .records()
        .map(|row| row.unwrap()[0].to_owned())
        .collect();
    assert_eq!(ids, column(&all, "id"));
    assert_eq!(column(&cluster.ask("workload list"), "name").len(), 2_500);
    assert_eq!(column(&cluster.ask(&format!("diff {start}")), "entityName").len(), 2_501);
}

#[test]
fn a_workload_too_large_for_one_page_comes_back_whole() {
    let cluster = Cluster::start("--nodes 20 --gpus 64 --hollow");
    cluster.apply("{kind: Distributed, name: wide, spec: {command: 'true', numWorkers: 400, compute: {gpuDevicesRequest: 64, gpuPortionRequest: 0.05, cpuCoreRequest: 1}}}");
    let pods = cluster.reach("Running", "wide")["pods"].clone();
    assert_eq!(column(&pods, "index"), (0..400).map(|index| index.to_string()).collect::<Vec<_>>());
    assert_eq!(cluster.ask("workload list")[0]["pods"], pods);
}

#[test]
fn following_prints_what_happens_next() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let mut follower = Background(
        cluster
            .command("history --follow --entity-type project -o json")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let mut names = lines
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["entityName"].clone());
    assert_eq!(names.next().unwrap(), "default");
    for name in ["one", "two"] {
        cluster.ask(&format!("project create {name}"));
        assert_eq!(names.next().unwrap(), name);
    }
}

#[test]
fn users_text_stays_text_in_tables_and_spreadsheets() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.refusal("project create '=cmd|x\u{1b}[2J'");
    assert!(cluster.print("history --result failed -o csv").contains(",'=cmd|x\\u{1b}[2J,"));
    assert!(!cluster.print("history --result failed").contains('\u{1b}'));
}

#[test]
fn the_recorded_past_is_rerun_under_other_quotas_and_nodes() {
    let cluster = Cluster::start("--nodes 1 --gpus 1 --hollow");
    cluster.ask("project create owner --gpu-quota 1");
    cluster.ask("training submit loan -g 1 -- true");
    cluster.reach("Running", "loan");
    let since = cluster.ask("status")["position"].as_u64().unwrap() + 1;
    cluster.ask("node label node-1 rack=a");
    cluster.ask("training submit urgent -p owner -g 1 -- true");
    cluster.reach("Running", "urgent -p owner");
    cluster.ask("workload delete urgent -p owner");
    cluster.reach("Running", "loan");

    let rerun = |changes: &str, flags: &str| {
        fs::write(cluster.path("changes.yaml"), changes).unwrap();
        let compared = cluster.ask(&format!("simulate --from-history --with changes.yaml {flags}"));
        assert_eq!(compared["refused"], json!([]));
        ["before", "after"].map(|run| {
            (
                compared[run]["total"]["preemptions"].as_u64().unwrap(),
                compared[run]["total"]["waiting"].as_u64().unwrap(),
            )
        })
    };
    for flags in [String::new(), format!("--since {since}")] {
        assert_eq!(rerun("{kind: Project, name: owner}", &flags), [(1, 0), (0, 1)]);
        assert_eq!(rerun("addNodes: [{name: new, gpus: 1}]", &flags), [(1, 0), (0, 0)]);
        assert_eq!(rerun("nodes: [{gpus: 2}]", &flags), [(1, 0), (0, 0)]);
        assert_eq!(rerun("removeNodes: [node-1]", &flags), [(1, 0), (0, 2)]);
        assert_eq!(
            rerun("objects: [{kind: NodePool, name: default, minRuntime: 1h}]", &flags),
            [(1, 0), (0, 1)]
        );
    }
    assert!(cluster.print("simulate --from-history --with changes.yaml").contains("1 -> 0"));
    fs::write(cluster.path("changes.yaml"), "\nkind: Project\nname: owner\ndepartment: nowhere")
        .unwrap();
    assert!(
        cluster
            .refusal("simulate --from-history --with changes.yaml")
            .1
            .contains("changes.yaml, line 2")
    );
}

#[tokio::test]
async fn newest_first_is_the_same_history_backwards_whatever_the_filter_and_the_page() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for round in 0..4 {
        let project = |number| {
            format!(
                "{{kind: Project, name: p{number}, quota: {{default: {{gpu: {{limit: {round}}}}}}}}}"
            )
        };
        cluster.apply(&format!("[{}]", (0..70).map(project).collect::<Vec<_>>().join(",")));
    }
    let (client, last) =
        (cluster.client().await, cluster.ask("status")["position"].as_u64().unwrap());
    let [since, until] =
        [last - 2, last - 1].map(|position| serde_json::json!({"position": position}));
    for (filter, count) in [
        (serde_json::json!({"entityName": "p7", "limit": 1}), 4),
        (serde_json::json!({"since": since, "until": until, "limit": 9}), 140),
        (serde_json::json!({"entityType": "project", "until": until, "limit": 64}), 211),
    ] {
        let mut both = Vec::new();
        for newest_first in [false, true] {
            let history = allot_bus_schemas::History {
                newest_first,
                ..serde_json::from_value(filter.clone()).unwrap()
            };
            both.push(
                client
                    .ask_all(allot_bus_schemas::question::Kind::History(history))
                    .await
                    .unwrap()
                    .history,
            );
        }
        assert_eq!(both[0].len(), count, "{filter}");
        assert!(both[0].iter().rev().eq(&both[1]), "{filter}");
    }
    assert_eq!(column(&cluster.ask("history --newest-first --limit 1"), "entityName"), ["p69"]);
}
