//! Checks `allot report consumption` against a day that is simple enough to add up on paper.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use serde_json::{Value, json};

use super::{author::Author, cluster::Cluster};

const HOUR_MS: i64 = 3_600_000;

fn submit(name: &str, project: &str, compute: Value, pool: &str) -> Value {
    let spec = json!({"command": "true", "compute": compute, "nodePools": [pool]});
    json!({"submitWorkload": {"kind": "Training", "name": name, "project": project, "spec": spec}})
}

fn submit_whole_gpus(name: &str, project: &str, gpus: u32) -> Value {
    submit(name, project, json!({"gpuDevicesRequest": gpus, "cpuCoreRequest": 3}), "default")
}

fn delete_workload(name: &str, project: &str) -> Value {
    json!({"deleteWorkload": {"name": name, "project": project}})
}

fn apply_project(name: &str, department: &str, gpu_quota: u32) -> Value {
    let quota = json!({"default": {"gpu": {"deserved": gpu_quota}}});
    json!({"applyProject": {"name": name, "department": department, "quota": quota}})
}

/// Returns a cluster whose history is the eight hours after `start` that the table shows.
///
/// The pool `default` has 8 GPUs, and the pool `small` has one. Project `a` begins in department
/// `d` with a quota of 2 GPUs, and project `b` is in department `e` with a quota of 6. The table
/// gives the GPUs that each user holds in each project.
///
/// | Hours | ann in `a` | admin in `a` | admin in `b` | Notes |
/// |---|---|---|---|---|
/// | 0–1 | 2 | 4 | | |
/// | 1–2 | 2 | 4 | 0.5 in `small` | |
/// | 2–5 | 2 | waits | 6, and 0.5 in `small` | `b` has reclaimed its quota |
/// | 5–6 | 2 | 4 | | |
/// | 6–7 | 2 | 4 | | `a`'s quota is 6 |
/// | 7–8 | 2 | 4 | | `a` is in `e`, and `b` is gone |
async fn cluster_with_a_known_day(start: i64) -> Cluster {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let mut author = Author::begin(&cluster, start - HOUR_MS).await;
    author.add_user("ann").await;
    author.add_node("big", 8).await;
    author.add_node("little", 1).await;

    let small_pool_label = json!({"key": "kubernetes.io/hostname", "value": "little"});
    let organization = json!([
        {"applyNodePool": {"name": "small", "label": small_pool_label}},
        {"applyDepartment": {"name": "d"}},
        {"applyDepartment": {"name": "e"}},
        apply_project("a", "d", 2),
        apply_project("b", "e", 6),
    ]);
    for (hour, sender, actions) in [
        (-1, "admin", organization),
        (0, "ann", json!([submit_whole_gpus("one", "a", 2)])),
        (0, "admin", json!([submit_whole_gpus("two", "a", 4)])),
        (1, "admin", json!([submit("half", "b", json!({"gpuPortionRequest": 0.5}), "small")])),
        (2, "admin", json!([submit_whole_gpus("urgent", "b", 6)])),
        (5, "admin", json!([delete_workload("urgent", "b"), delete_workload("half", "b")])),
        (6, "admin", json!([apply_project("a", "d", 6)])),
        (7, "admin", json!([{"deleteProject": {"name": "b"}}, apply_project("a", "e", 6)])),
        (8, "admin", json!([delete_workload("one", "a"), delete_workload("two", "a")])),
    ] {
        author.time = start + hour * HOUR_MS;
        author.send(sender, actions).await;
    }
    author.finish(&mut cluster);
    cluster
}

/// Reduces each row of a report to an array of the values of these fields.
fn select_fields(rows: &Value, fields: &[&str]) -> Value {
    let select = |row: &Value| fields.iter().map(|field| row[field].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(select).collect()
}

#[tokio::test]
async fn the_report_has_the_totals_of_a_known_day() {
    let start = wall_clock() - 24 * HOUR_MS;
    let cluster = cluster_with_a_known_day(start).await;
    let report = |flags: &str, fields: &[&str]| {
        select_fields(&cluster.ask(&format!("report consumption {flags}")), fields)
    };

    let gpu_hours_by = |group: &str| {
        let fields = [group, "gpuHours", "gpuHoursWithinQuota", "gpuHoursOverQuota"];
        report(&format!("--by {group}"), &fields)
    };
    assert_eq!(gpu_hours_by("project"), json!([["a", 36, 24, 12], ["b", 20, 18, 2]]));
    assert_eq!(gpu_hours_by("user"), json!([["admin", 40, 30, 10], ["ann", 16, 12, 4]]));
    assert_eq!(gpu_hours_by("department"), json!([["d", 30, 18, 12], ["e", 26, 24, 2]]));
    assert_eq!(gpu_hours_by("pool"), json!([["default", 54, 42, 12], ["small", 2, 0, 2]]));
    assert_eq!(gpu_hours_by("total"), json!([[null, 56, 42, 14]]));

    // Without `--by`, the report has one row for each project.
    let wait_fields = ["waitingHours", "starts", "meanWaitSeconds", "preemptions"];
    assert_eq!(report("", &wait_fields), json!([[3, 3, 3600, 1], [0, 2, 0, 0]]));
    let other_fields = ["cpuCoreHours", "sampledIdleGpuHours", "sampledPercent", "cost"];
    assert_eq!(report("-p a", &other_fields), json!([[39, null, 0, null]]));
    let prices = "--price 2 --price small=10 --over-quota-factor 0.5";
    assert_eq!(report(prices, &["cost"]), json!([[60], [46]]));

    // The wait from hour 2 to hour 5 spans two periods. `waitingHours` divides it between them,
    // while `meanWaitSeconds` counts all of it in the period in which it ends.
    let period_fields = [&["gpuHours", "gpuHoursOverQuota"], &wait_fields[..]].concat();
    let report_period = |since_hour: i64, until_hour: i64| {
        let since = format_time(start + since_hour * HOUR_MS);
        let until = format_time(start + until_hour * HOUR_MS);
        report(&format!("-p a --since {since} --until {until}"), &period_fields)
    };
    assert_eq!(report_period(1, 3), json!([[8, 4, 1, 0, null, 1]]));
    assert_eq!(report_period(3, 9), json!([[22, 4, 2, 1, 10800, 0]]));

    // The report is also available as CSV and as a table.
    let csv = cluster.print("report consumption --by department,user --department d -o csv");
    assert!(csv.starts_with("since,until,department,project,user,pool,gpuHours,"), "{csv}");
    assert!(csv.contains(",d,,ann,,14,10,4,"), "{csv}");
    let table = cluster.print("report consumption");
    assert!(table.contains("36.00") && table.contains("seen in samples"), "{table}");
    assert!(!table.contains("COST"), "{table}");

    // A member of one project sees only that project's consumption.
    let member = cluster.service_account("member", "ai-practitioner", "project/a");
    let members_total = member.ask("report consumption --by total");
    assert_eq!(select_fields(&members_total, &["gpuHours"]), json!([[36]]));
    let (code, _) = member.refusal("report consumption -p b");
    assert_eq!(code, "not-found");

    for (flags, expected_error) in [
        ("--price small=1", "the pool default has none"),
        ("--price 1 --price smal=1", "smal"),
        ("--price NaN", "from 0"),
        ("--since 1h --until 2h", "before the period's start"),
        ("--since 1h --until 20h", "before the period's start"),
        ("-p absent", "absent"),
    ] {
        let (_, message) = cluster.refusal(&format!("report consumption {flags}"));
        assert!(message.contains(expected_error), "{flags}: {message}");
    }
}
