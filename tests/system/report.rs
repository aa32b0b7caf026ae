//! `allot report consumption`, against a day that is worked out by hand.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use serde_json::{Value, json};

use super::{author::Author, cluster::Cluster};

const HOUR: i64 = 3_600_000;

fn submit(name: &str, project: &str, compute: Value, pool: &str) -> Value {
    let spec = json!({"command": "true", "compute": compute, "nodePools": [pool]});
    json!({"submitWorkload": {"kind": "Training", "name": name, "project": project, "spec": spec}})
}

fn project(name: &str, department: &str, quota: u32) -> Value {
    json!({"applyProject": {"name": name, "department": department, "quota": {"default": {"gpu": {"deserved": quota}}}}})
}

/// The pool `default` has 8 GPUs. `a` starts in `d` with a quota of 2, and `b` is in `e` with 6.
///
/// | Hours | ann in a | admin in a | admin in b | |
/// |---|---|---|---|---|
/// | 0–1 | 2 | 4 | | |
/// | 1–2 | 2 | 4 | 0.5 in `small` | |
/// | 2–5 | 2 | waits | 6, and 0.5 in `small` | `b` has reclaimed its quota |
/// | 5–6 | 2 | 4 | | |
/// | 6–7 | 2 | 4 | | `a`'s quota is 6 |
/// | 7–8 | 2 | 4 | | `a` is in `e`, and `b` is gone |
async fn a_day(start: i64) -> Cluster {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let mut author = Author::begin(&cluster, start - HOUR).await;
    author.add_user("ann").await;
    author.add_node("big", 8).await;
    author.add_node("little", 1).await;
    let whole = |name, project, gpus: u32| {
        submit(name, project, json!({"gpuDevicesRequest": gpus, "cpuCoreRequest": 3}), "default")
    };
    let delete =
        |name: &str, project: &str| json!({"deleteWorkload": {"name": name, "project": project}});
    let pool = json!({"applyNodePool": {"name": "small", "label": {"key": "kubernetes.io/hostname", "value": "little"}}});
    for (hour, sender, actions) in [
        (
            -1,
            "admin",
            json!([pool, {"applyDepartment": {"name": "d"}}, {"applyDepartment": {"name": "e"}}, project("a", "d", 2), project("b", "e", 6)]),
        ),
        (0, "ann", json!([whole("one", "a", 2)])),
        (0, "admin", json!([whole("two", "a", 4)])),
        (1, "admin", json!([submit("half", "b", json!({"gpuPortionRequest": 0.5}), "small")])),
        (2, "admin", json!([whole("urgent", "b", 6)])),
        (5, "admin", json!([delete("urgent", "b"), delete("half", "b")])),
        (6, "admin", json!([project("a", "d", 6)])),
        (7, "admin", json!([{"deleteProject": {"name": "b"}}, project("a", "e", 6)])),
        (8, "admin", json!([delete("one", "a"), delete("two", "a")])),
    ] {
        author.time = start + hour * HOUR;
        author.send(sender, actions).await;
    }
    author.finish(&mut cluster);
    cluster
}

fn figures(rows: &Value, fields: &[&str]) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| fields.iter().map(|field| row[field].clone()).collect::<Value>())
        .collect()
}

#[tokio::test]
async fn the_totals_are_those_worked_out_by_hand() {
    let start = wall_clock() - 24 * HOUR;
    let cluster = a_day(start).await;
    let report = |flags: &str, fields: &[&str]| {
        figures(&cluster.ask(&format!("report consumption {flags}")), fields)
    };
    let hours = |by: &str| {
        report(&format!("--by {by}"), &[by, "gpuHours", "gpuHoursWithinQuota", "gpuHoursOverQuota"])
    };
    assert_eq!(hours("project"), json!([["a", 36, 24, 12], ["b", 20, 18, 2]]));
    assert_eq!(hours("user"), json!([["admin", 40, 30, 10], ["ann", 16, 12, 4]]));
    assert_eq!(hours("department"), json!([["d", 30, 18, 12], ["e", 26, 24, 2]]));
    assert_eq!(hours("pool"), json!([["default", 54, 42, 12], ["small", 2, 0, 2]]));
    assert_eq!(hours("total"), json!([[null, 56, 42, 14]]));

    let waits = ["waitingHours", "starts", "meanWaitSeconds", "preemptions"];
    assert_eq!(report("", &waits), json!([[3, 3, 3600, 1], [0, 2, 0, 0]]));
    assert_eq!(
        report("-p a", &["cpuCoreHours", "sampledIdleGpuHours", "sampledPercent", "cost"]),
        json!([[39, null, 0, null]])
    );
    assert_eq!(
        report("--price 2 --price small=10 --over-quota-factor 0.5", &["cost"]),
        json!([[60], [46]])
    );

    // A wait counts in full where it ends, and by the hour where it lasts.
    let part = |since: i64, until: i64| {
        let [since, until] = [since, until].map(|hour| format_time(start + hour * HOUR));
        report(
            &format!("-p a --since {since} --until {until}"),
            &[&["gpuHours", "gpuHoursOverQuota"], &waits[..]].concat(),
        )
    };
    assert_eq!(
        [part(1, 3), part(3, 9)],
        [json!([[8, 4, 1, 0, null, 1]]), json!([[22, 4, 2, 1, 10800, 0]])]
    );

    let csv = cluster.print("report consumption --by department,user --department d -o csv");
    assert!(
        csv.starts_with("since,until,department,project,user,pool,gpuHours,")
            && csv.contains(",d,,ann,,14,10,4,"),
        "{csv}"
    );
    let table = cluster.print("report consumption");
    assert!(
        table.contains("36.00") && table.contains("seen in samples") && !table.contains("COST"),
        "{table}"
    );

    let member = cluster.robot("member", "ai-practitioner", "project/a");
    assert_eq!(figures(&member.ask("report consumption --by total"), &["gpuHours"]), json!([[36]]));
    assert_eq!(member.refusal("report consumption -p b").0, "not-found");
    for (flags, said) in [
        ("--price small=1", "the pool default has none"),
        ("--price 1 --price smal=1", "smal"),
        ("--price NaN", "from 0"),
        ("--since 1h --until 2h", "before the period's start"),
        ("--since 1h --until 20h", "before the period's start"),
        ("-p absent", "absent"),
    ] {
        let (_, message) = cluster.refusal(&format!("report consumption {flags}"));
        assert!(message.contains(said), "{flags}: {message}");
    }
}
