//! Measures how fast queries about a log of a million events are answered.
//!
//! Run it with `cargo bench --bench history`. The results are in `docs/internals/performance.md`.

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
/// How many jobs each command submits.
const JOBS_PER_COMMAND: u64 = 2;

/// How many jobs exist at once. This is more than the nodes' 800 GPUs can run, so that there is a
/// queue, and some GPUs are reclaimed.
const LIVE_JOBS: u64 = 1_000;
/// How many times each kind of query is timed.
const SAMPLES: u64 = 40;

/// Returns a job's name and project. Squaring the number spreads the jobs unevenly over projects.
fn name_of(number: u64) -> Value {
    let team = number * number / 7 % PROJECTS;
    json!({"name": format!("job-{number}"), "project": format!("team-{team}")})
}

/// Writes the log, and returns the number of jobs. For each half minute of the log's time, one job
/// is submitted, and the one from `LIVE_JOBS` earlier is deleted.
async fn write_log(author: &mut Author) -> u64 {
    for number in 0..NODES {
        author.add_node(&format!("n{number}"), 8).await;
    }
    let project = |number| {
        let quota = json!({"default": {"gpu": {"deserved": 40}}});
        json!({"applyProject": {"name": format!("team-{number}"), "quota": quota}})
    };
    author.send("admin", (0..PROJECTS).map(project).collect()).await;

    let mut jobs = 0;
    while author.state().last_event_id < EVENTS {
        let numbers = jobs..jobs + JOBS_PER_COMMAND;
        let mut actions = Vec::new();
        for number in numbers.clone() {
            if let Some(oldest) = number.checked_sub(LIVE_JOBS) {
                actions.push(json!({"deleteWorkload": name_of(oldest)}));
            }
        }
        for number in numbers {
            let mut job = name_of(number);
            job["kind"] = json!("Training");
            job["spec"] = json!({"command": "true", "compute": {"gpuDevicesRequest": 1}});
            actions.push(json!({"submitWorkload": job}));
        }
        author.send("admin", actions.into()).await;
        jobs += JOBS_PER_COMMAND;
        author.time += 30_000 * JOBS_PER_COMMAND as i64;
    }
    jobs
}

/// Times the first page of `SAMPLES` queries, and prints the result. `question` builds each query
/// from a number in `0..bound`.
async fn measure(client: &Client, label: &str, bound: u64, question: impl Fn(u64) -> Value) {
    let mut times_ms = Vec::new();
    let mut rows = 0;
    for sample in 1..=SAMPLES {
        // Knuth's multiplicative hash scatters the numbers, in the same way in every run.
        let number = sample * 2_654_435_761 % bound;
        let kind: question::Kind = serde_json::from_value(question(number)).unwrap();
        let query = Query { question: Some(kind.into()), ..Query::default() };
        let began = Instant::now();
        let answer = client.query(&query).await.unwrap();
        times_ms.push(began.elapsed().as_secs_f64() * 1000.0);
        rows += answer.history.len() + answer.workloads.len() + answer.consumption.len();
    }
    times_ms.sort_by(f64::total_cmp);
    println!(
        "{label:<50} median {:>8.1} ms, slowest {:>8.1} ms, {} rows",
        times_ms[times_ms.len() / 2],
        times_ms[times_ms.len() - 1],
        rows as u64 / SAMPLES
    );
}

#[tokio::main]
async fn main() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    let mut author = Author::begin(&cluster, wall_clock() - 90 * 24 * 3_600_000).await;
    let jobs = write_log(&mut author).await;
    let commits = author.state().head.position;

    // The first query succeeds once the projections service has read the whole log.
    let began = Instant::now();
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
    measure(&client, "history of one workload", jobs, |number| {
        history(json!({"entityName": format!("job-{number}")}))
    })
    .await;
    measure(&client, "history of one project from a position", commits, |position| {
        history(json!({"project": "team-1", "since": {"position": position}}))
    })
    .await;
    measure(&client, "history of one subject from a position", commits, |position| {
        history(json!({"subject": "n7", "since": {"position": position}}))
    })
    .await;
    measure(&client, "history of an action that is not there", commits, |position| {
        history(json!({"action": "connect", "since": {"position": position}}))
    })
    .await;
    measure(&client, "history of one subject and one action", commits, |position| {
        history(json!({"subject": "n7", "action": "delete", "since": {"position": position}}))
    })
    .await;
    measure(&client, "the newest history until a position", commits, |position| {
        history(json!({"newestFirst": true, "until": {"position": position}}))
    })
    .await;
    measure(
        &client,
        "workloads at a position",
        commits,
        |position| json!({"list": {"type": "workload", "at": {"position": position + 1}}}),
    )
    .await;

    let began = Instant::now();
    cluster.ask("report consumption --since 0");
    println!("consumption over the whole log: {:.1} s", began.elapsed().as_secs_f64());
}
