//! Questions about a log of a million events: `cargo bench --bench history`. `docs/internals/performance.md` has the results.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where it failed")]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system"]
mod system {
    pub mod author;
    pub mod cluster;
}

use std::time::{Duration, Instant};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{Query, question};
use allot_client::Client;
use serde_json::{Value, json};
use system::{author::Author, cluster::Cluster};

const EVENTS: u64 = 1_000_000;
const PROJECTS: u64 = 20;
const NODES: u64 = 100;
const AT_A_TIME: u64 = 2;

/// More than the nodes' 800 GPUs can run, so that there is a queue, and some is reclaimed.
const LISTED: u64 = 1_000;
const ASKED: u64 = 40;

fn name_of(number: u64) -> Value {
    json!({"name": format!("job-{number}"), "project": format!("team-{}", number * number / 7 % PROJECTS)})
}

/// A job is submitted, and the one from a thousand before is deleted, every half minute.
async fn write(author: &mut Author) -> u64 {
    for number in 0..NODES {
        author.add_node(&format!("n{number}"), 8).await;
    }
    let project = |number| json!({"applyProject": {"name": format!("team-{number}"), "quota": {"default": {"gpu": {"deserved": 40}}}}});
    author.send("admin", (0..PROJECTS).map(project).collect()).await;
    let mut jobs = 0;
    while author.state().last_event_id < EVENTS {
        let submit = |number| {
            let mut own = name_of(number);
            (own["kind"], own["spec"]) = (
                json!("Training"),
                json!({"command": "true", "compute": {"gpuDevicesRequest": 1}}),
            );
            json!({"submitWorkload": own})
        };
        let deleted = (jobs..jobs + AT_A_TIME).filter_map(|number| {
            Some(json!({"deleteWorkload": name_of(number.checked_sub(LISTED)?)}))
        });
        author.send("admin", deleted.chain((jobs..jobs + AT_A_TIME).map(submit)).collect()).await;
        (jobs, author.time) = (jobs + AT_A_TIME, author.time + 30_000 * AT_A_TIME as i64);
    }
    jobs
}

/// Asks for the first page of each. The numbers are spread over `0..below` in no order.
async fn time(client: &Client, what: &str, below: u64, question: impl Fn(u64) -> Value) {
    let (mut times, mut items) = (Vec::new(), 0);
    for turn in 1..=ASKED {
        let kind: question::Kind =
            serde_json::from_value(question(turn * 2_654_435_761 % below)).unwrap();
        let (query, began) =
            (Query { question: Some(kind.into()), ..Query::default() }, Instant::now());
        let answer = client.query(&query).await.unwrap();
        times.push(began.elapsed().as_secs_f64() * 1000.0);
        items += answer.history.len() + answer.workloads.len() + answer.consumption.len();
    }
    times.sort_by(f64::total_cmp);
    println!(
        "{what:<50} median {:>8.1} ms, slowest {:>8.1} ms, {} rows",
        times[times.len() / 2],
        times[times.len() - 1],
        items as u64 / ASKED
    );
}

#[tokio::main]
async fn main() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let mut author = Author::begin(&cluster, wall_clock() - 90 * 24 * 3_600_000).await;
    let jobs = write(&mut author).await;
    let (commits, began) = (author.state().head.position, Instant::now());
    println!("{} events in {commits} commits, of {jobs} jobs", author.state().last_event_id);
    author.finish(&mut cluster);
    while !cluster.run("history --entity-name absent").status.success() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    println!("starting, with no snapshot and no index: {:.1} s", began.elapsed().as_secs_f64());

    let client = cluster.client().await;
    let history = |mut filter: Value| {
        filter["limit"] = json!(100);
        json!({"history": filter})
    };
    time(&client, "history of one workload", jobs, |number| {
        history(json!({"entityName": format!("job-{number}")}))
    })
    .await;
    time(&client, "history of one project from a position", commits, |at| {
        history(json!({"project": "team-1", "since": {"position": at}}))
    })
    .await;
    time(&client, "history of one subject from a position", commits, |at| {
        history(json!({"subject": "n7", "since": {"position": at}}))
    })
    .await;
    time(&client, "history of an action that is not there", commits, |at| {
        history(json!({"action": "connect", "since": {"position": at}}))
    })
    .await;
    time(&client, "history of one subject and one action", commits, |at| {
        history(json!({"subject": "n7", "action": "delete", "since": {"position": at}}))
    })
    .await;
    time(&client, "the newest history until a position", commits, |at| {
        history(json!({"newestFirst": true, "until": {"position": at}}))
    })
    .await;
    time(
        &client,
        "workloads at a position",
        commits,
        |at| json!({"list": {"type": "workload", "at": {"position": at + 1}}}),
    )
    .await;
    let began = Instant::now();
    cluster.ask("report consumption --since 0");
    println!("consumption over the whole log: {:.1} s", began.elapsed().as_secs_f64());
}
