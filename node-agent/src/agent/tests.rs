use std::collections::BTreeSet;

use allot_bus_schemas::{Assignment, ErrorCode, Generation, PodRun, limits::HEARTBEAT_MS};

use super::{
    reports::{BATCH_DELAY_MS, MAX_REPORTS_PER_COMMAND},
    retry::PAUSE_MS,
    *,
};

const HEARTBEAT: Effect = Effect::Heartbeat { timeout_ms: HEARTBEAT_MS };
const GENERATION: Generation = Generation { incarnation: 1, number: 1 };

fn key(workload_id: u64) -> RunKey {
    (1, PodRun { workload_id, index: 0, attempt: 1 })
}

/// Inventories are told apart by their CPUs.
fn inventory(cpu_millicores: u64) -> Inventory {
    Inventory { cpu_millicores, ..Inventory::default() }
}

fn inventory_report(cpu_millicores: u64) -> Effect {
    Effect::Report(vec![action::Kind::ReportNode(inventory(cpu_millicores))])
}

/// The answer to a fetch of all the node's pods, with one pod for each of the workloads `0..pods`.
fn whole_set(pods: u64) -> Input {
    let assignment =
        |id| Assignment { placed_at: key(id).0, run: Some(key(id).1), ..Assignment::default() };
    Input::FetchOutcome(Ok(Box::new(Answer {
        generation: Some(GENERATION),
        assignments: (0..pods).map(assignment).collect(),
        ..Answer::default()
    })))
}

fn heartbeat_reply(interval_ms: u64) -> Input {
    Input::HeartbeatOutcome(Some(HeartbeatReply { interval_ms, ..HeartbeatReply::default() }))
}

fn started(workload_id: u64) -> Input {
    Input::RunProgressed { key: key(workload_id), started: true, status: PodStatus::default() }
}

fn ended(workload_id: u64) -> Input {
    Input::RunEnded { key: key(workload_id), end: PodEnd::default() }
}

fn accepted() -> Input {
    Input::ReportOutcome(Ok(()))
}

fn refused(code: ErrorCode) -> Input {
    Input::ReportOutcome(Err(Refusal { code: code.into(), ..Refusal::default() }))
}

/// Returns the workloads whose pods are reported by the only effect.
fn reported_workloads(effects: &[Effect]) -> Vec<u64> {
    let [Effect::Report(actions)] = effects else { panic!("not one report: {effects:?}") };
    let workload_of = |action: &action::Kind| match action {
        action::Kind::ReportPod(report) => report.run.unwrap().workload_id,
        other => panic!("not a pod's report: {other:?}"),
    };
    actions.iter().map(workload_of).collect()
}

struct Driver {
    agent: Agent,
    now_ms: u64,
}

impl Driver {
    /// An agent whose first inventory is in flight.
    fn registering(seed: u64) -> Self {
        let mut agent = Agent::new(inventory(1), [], seed);
        assert_eq!(agent.poll(0), [inventory_report(1)]);
        Self { agent, now_ms: 0 }
    }

    /// An agent that has started its pods, and whose first heartbeat is in flight.
    fn running(seed: u64, pods: u64) -> Self {
        let mut driver = Self::registering(seed);
        assert_eq!(driver.give(accepted()), [Effect::FetchAssignments]);
        assert_eq!(driver.give(whole_set(pods)).last(), Some(&HEARTBEAT));
        driver
    }

    fn give(&mut self, input: Input) -> Vec<Effect> {
        self.agent.handle(self.now_ms, input).unwrap();
        self.agent.poll(self.now_ms)
    }

    /// Moves on to the wake-up time, and checks that nothing happens before it.
    fn wake(&mut self) -> Vec<Effect> {
        self.now_ms = self.agent.wake_at_ms().unwrap();
        assert_eq!(self.agent.poll(self.now_ms - 1), []);
        self.agent.poll(self.now_ms)
    }
}

#[test]
fn nothing_is_fetched_until_the_first_inventory_is_accepted() {
    let mut driver = Driver::registering(0);
    for code in [ErrorCode::Unavailable, ErrorCode::Busy, ErrorCode::NoSpace] {
        assert_eq!(driver.give(refused(code)), []);
        assert_eq!(driver.wake(), [inventory_report(1)]);
    }
    assert_eq!(driver.give(accepted()), [Effect::FetchAssignments]);
}

#[test]
fn a_first_inventory_that_is_refused_for_good_ends_the_agent() {
    let mut driver = Driver::registering(0);
    assert!(driver.agent.handle(0, refused(ErrorCode::Conflict)).is_err());
}

#[test]
fn agents_that_fail_together_retry_at_different_times() {
    let fetch_retry_ms = |seed| {
        let mut driver = Driver::registering(seed);
        driver.give(accepted());
        assert_eq!(driver.give(Input::FetchOutcome(Err(Refusal::busy("busy")))), []);
        assert!(!driver.agent.is_idle());
        assert_eq!(driver.wake(), [Effect::FetchAssignments]);
        driver.now_ms
    };
    let times_ms: BTreeSet<_> = (0..100).map(fetch_retry_ms).collect();
    assert!(times_ms.len() > 80, "{times_ms:?}");
    assert!(times_ms.iter().all(|time_ms| PAUSE_MS.contains(time_ms)));
    assert_eq!(fetch_retry_ms(7), fetch_retry_ms(7));
}

#[test]
fn gaps_in_the_feed_cause_one_fetch_at_a_time() {
    let change_after_gap = |number| {
        Input::Placements(Placements {
            generation: Some(Generation { number, ..GENERATION }),
            previous_number: Some(number - 1),
            ..Placements::default()
        })
    };
    let mut driver = Driver::running(0, 0);
    assert_eq!(driver.give(change_after_gap(5)), [Effect::FetchAssignments]);
    assert_eq!(driver.give(change_after_gap(6)), []);
    // This set is older than the changes, as it is when a projection lags.
    assert_eq!(driver.give(whole_set(0)), [Effect::FetchAssignments]);
}

#[test]
fn starts_that_come_close_together_share_a_command() {
    let mut driver = Driver::running(0, 2);
    assert_eq!(driver.give(started(0)), []);
    driver.now_ms += 5;
    assert_eq!(driver.give(started(1)), []);
    assert_eq!(reported_workloads(&driver.wake()), [0, 1]);
    assert_eq!(driver.now_ms, BATCH_DELAY_MS);
    assert_eq!(driver.give(accepted()), []);
    assert!(driver.agent.is_idle());
}

#[test]
fn an_end_is_reported_at_once() {
    let mut driver = Driver::running(0, 2);
    driver.give(started(0));
    assert_eq!(reported_workloads(&driver.give(ended(1))), [0, 1]);
}

#[test]
fn many_reports_are_split_over_several_commands() {
    let pods = MAX_REPORTS_PER_COMMAND as u64 + 1;
    let mut driver = Driver::running(0, pods);
    for id in 0..pods {
        driver.agent.handle(0, ended(id)).unwrap();
    }
    assert_eq!(reported_workloads(&driver.agent.poll(0)).len(), MAX_REPORTS_PER_COMMAND);
    assert_eq!(reported_workloads(&driver.give(accepted())), [pods - 1]);
}

#[test]
fn a_refused_report_is_sent_again_with_what_has_happened_since() {
    let mut driver = Driver::running(0, 2);
    driver.give(ended(0));
    assert_eq!(driver.give(refused(ErrorCode::Unavailable)), []);
    assert_eq!(driver.give(ended(1)), []);
    assert_eq!(reported_workloads(&driver.wake()), [0, 1]);
}

#[test]
fn an_end_never_overtakes_an_inventory_that_came_before_it() {
    let mut driver = Driver::running(0, 2);
    driver.agent.handle(0, Input::Inventory(inventory(2).into())).unwrap();
    assert_eq!(driver.give(ended(0)), [inventory_report(2)]);
    driver.give(refused(ErrorCode::Unavailable));
    assert_eq!(driver.wake(), [inventory_report(2)]);

    driver.give(Input::Inventory(inventory(3).into()));
    driver.give(ended(1));
    assert_eq!(reported_workloads(&driver.give(accepted())), [0]);
    assert_eq!(driver.give(accepted()), [inventory_report(3)]);
    assert_eq!(reported_workloads(&driver.give(accepted())), [1]);
}

#[test]
fn a_later_inventory_that_is_refused_for_good_does_not_hold_back_the_pods() {
    let mut driver = Driver::running(0, 1);
    driver.agent.handle(0, Input::Inventory(inventory(2).into())).unwrap();
    driver.give(ended(0));
    assert_eq!(driver.give(refused(ErrorCode::Conflict)), []);
    assert_eq!(reported_workloads(&driver.wake()), [0]);
    assert_eq!(driver.give(accepted()), []);
}

#[test]
fn a_new_report_revision_waits_for_the_report_in_flight_and_then_repeats_everything() {
    let mut driver = Driver::running(0, 1);
    driver.give(started(0));
    driver.wake();
    let reply = HeartbeatReply {
        generation: Some(GENERATION),
        report_revision: 9,
        ..HeartbeatReply::default()
    };
    assert_eq!(driver.give(Input::HeartbeatOutcome(Some(reply))), []);
    assert_eq!(driver.give(accepted()), [inventory_report(1)]);
    assert_eq!(reported_workloads(&driver.give(accepted())), [0]);
}

#[test]
fn heartbeats_follow_the_interval_in_the_reply_and_the_default_without_one() {
    let mut driver = Driver::running(0, 0);
    driver.now_ms += 100;
    driver.give(heartbeat_reply(30_000));
    assert_eq!(driver.wake(), [HEARTBEAT]);
    assert_eq!(driver.now_ms, 30_000);

    driver.give(heartbeat_reply(0));
    assert_eq!(driver.wake(), [HEARTBEAT]);
    assert_eq!(driver.now_ms, 30_000 + HEARTBEAT_MS);

    driver.give(Input::HeartbeatOutcome(None));
    assert_eq!(driver.wake(), [HEARTBEAT]);
    assert_eq!(driver.now_ms, 30_000 + 2 * HEARTBEAT_MS);
}

#[test]
fn heartbeats_spread_out_after_an_outage_and_are_never_late() {
    let first_wait_ms = |seed| {
        let mut driver = Driver::running(seed, 0);
        driver.give(Input::HeartbeatOutcome(None));
        driver.wake();
        let recovered_at_ms = driver.now_ms;
        driver.give(heartbeat_reply(30_000));
        driver.wake();
        driver.give(heartbeat_reply(30_000));
        assert_eq!(driver.agent.wake_at_ms(), Some(driver.now_ms + 30_000));
        driver.now_ms - recovered_at_ms
    };
    let waits_ms: BTreeSet<_> = (0..100).map(first_wait_ms).collect();
    assert!(waits_ms.len() > 90, "{waits_ms:?}");
    assert!(waits_ms.iter().all(|wait_ms| (HEARTBEAT_MS..=30_000).contains(wait_ms)));
}
