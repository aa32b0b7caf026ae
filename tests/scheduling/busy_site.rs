//! A small busy site under the oracle.
//!
//! The scheduler skips most searches there, because it remembers why they failed. After every input
//! the oracle checks that a scheduler which remembers nothing would not start or evict anything
//! more.

use allot_bus_schemas::{
    NodePoolSettings, Strategies, Strategy, SubmitWorkload, WorkloadName, action::Kind,
};
use allot_domain::{Time, workloads::Stage};
use allot_node_agent::Simulated;
use allot_scheduler::Engine;
use allot_simulator::{BusySite, Change, Scenario, Simulation, Step};

use super::oracle;

const NODES: u32 = 24;
const INPUT_PAIRS: usize = 20;

/// At this pace, workloads wait long enough to reserve nodes halfway through.
const PAUSE_MS: Time = 30_000;

fn step(at: Time, change: Change) -> Step {
    Step { at, change, line: None }
}

fn submission(at: Time, job: SubmitWorkload) -> Step {
    step(at, Change::act(Kind::SubmitWorkload(Box::new(job))))
}

fn empty_site(site: &BusySite, node_count: u32, pool: NodePoolSettings) -> Scenario {
    let mut setup = Vec::new();
    for number in 0..node_count {
        let name = format!("n-{number}");
        let inventory = Simulated::default().hollow_inventory(&name);
        setup.push(step(0, Change::NodeJoins(name.clone(), inventory)));
        setup.push(step(0, Change::act(BusySite::label_node(name, number))));
    }
    setup.extend(site.organization(pool).into_iter().map(|kind| step(0, Change::act(kind))));
    Scenario { setup, steps: Vec::new(), until: None, restart_cost: 0 }
}

/// Fills the site, and then deletes a job and submits one, in turns.
fn play_with_churn(seed: u64, pool: NodePoolSettings) {
    let mut site = BusySite::new(NODES, seed);
    let mut scenario = empty_site(&site, NODES, pool);
    let backlog = site.backlog(BusySite::DEMAND);
    scenario.steps.extend(backlog.iter().map(|job| submission(0, job.clone())));
    let mut at = 0;
    for job in backlog.into_iter().take(INPUT_PAIRS) {
        let oldest = WorkloadName { project: job.project, name: job.name };
        scenario.steps.push(step(at + PAUSE_MS, Change::act(Kind::DeleteWorkload(oldest))));
        at += 2 * PAUSE_MS;
        scenario.steps.push(submission(at, site.job()));
    }

    let (simulation, _) = oracle::play(scenario);
    assert!(simulation.refused.is_empty(), "{:?}", simulation.refused);
    let workloads = || simulation.state().workloads.values();
    assert!(workloads().any(|workload| workload.stage == Stage::Waiting));
    assert!(workloads().any(|workload| workload.preemptions > 0));
}

#[test]
fn no_start_or_eviction_is_missed_under_binpack() {
    play_with_churn(1, NodePoolSettings::default());
}

#[test]
fn no_start_or_eviction_is_missed_under_least_waste() {
    let placement = Some(Strategies { gpu: Strategy::LeastWaste.into(), ..Strategies::default() });
    play_with_churn(2, NodePoolSettings { placement, ..NodePoolSettings::default() });
}

#[test]
fn no_start_or_eviction_is_missed_with_a_minimum_runtime() {
    let min_runtime = Some("100s".to_owned());
    play_with_churn(3, NodePoolSettings { min_runtime, ..NodePoolSettings::default() });
}

#[test]
fn failed_searches_use_up_a_pass_and_the_next_pass_goes_on_from_there() {
    let node_count = 120;
    let mut site = BusySite::new(node_count, 1);
    let pool = NodePoolSettings { min_runtime: Some("1h".into()), ..NodePoolSettings::default() };
    let mut scenario = empty_site(&site, node_count, pool);
    scenario.until = Some(PAUSE_MS);

    // The first half of the projects fill the site. The others then search in vain for their
    // quotas, because of the minimum runtime.
    let mut jobs = site.backlog(2.0 * BusySite::DEMAND);
    jobs.sort_by(|a, b| a.project.cmp(&b.project));
    let late_jobs = jobs.split_off(jobs.len() / 2);
    scenario.steps.extend(jobs.into_iter().map(|job| submission(0, job)));
    scenario.steps.extend(late_jobs.into_iter().map(|job| submission(PAUSE_MS, job)));
    let settled = Simulation::play(scenario, |_, _| {}).unwrap();

    // A new engine has to repeat every search, and each pass has the budget of one event.
    let mut engine = Engine::new(settled.state().clone());
    let mut passes = 0;
    while engine.has_more_to_do() {
        assert_eq!(engine.schedule(PAUSE_MS, 1).unwrap(), []);
        passes += 1;
        assert!(passes < 1_000, "the passes make no progress");
    }
    assert!(passes > 1);
}
