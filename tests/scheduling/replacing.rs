//! Retries and drains. These depend on what pods report and when, so the tests send the agents'
//! reports themselves, on a virtual clock.

use allot_bus_schemas::{ActorType, Command, EndCause, PodEnd, PodReport, action::Kind};
use allot_domain::{
    Context, Time,
    access::Sender,
    workloads::{Pod, Stage, Workload},
};
use allot_scheduler::Engine;
use serde_json::{Value, json};

use super::{Case, nodes};

/// A cluster whose clock and pod reports the test controls.
struct Site {
    engine: Engine,
    now: Time,
}

impl Site {
    /// Takes over from the simulator once the case's first work runs.
    fn after(case: Case) -> Self {
        Self { engine: case.run_until(1).simulation.engine, now: 1_000 }
    }

    fn execute(&mut self, sender: Sender, command: &Command) {
        self.engine.execute(command, Context::unsealed(self.now, sender)).unwrap();
        self.wait(0);
    }

    fn administer(&mut self, action: Value) {
        let admin = self.engine.state().access.members.keys().next().unwrap().0;
        let command = serde_json::from_value(json!({"actions": [action]})).unwrap();
        self.execute(Sender::new(ActorType::User, admin), &command);
    }

    /// Advances the clock, and lets the scheduler do all that it can.
    fn wait(&mut self, duration_ms: Time) {
        self.now += duration_ms;
        while !self.engine.schedule(self.now, usize::MAX).unwrap().is_empty() {}
    }

    /// Returns the workloads that run pods, oldest first. For a sweep or a service, these are its
    /// members.
    fn pod_owners(&self) -> impl Iterator<Item = &Workload> {
        self.engine
            .state()
            .workloads
            .values()
            .map(|workload| &**workload)
            .filter(|workload| workload.set.is_none())
    }

    /// Reports that each live pod which `is_chosen` has started, and also that it has ended if
    /// `end` is given.
    fn report(&mut self, is_chosen: fn(&Pod) -> bool, end: Option<PodEnd>) {
        let mut reports = Vec::new();
        for workload in self.pod_owners() {
            for pod in workload.pods.iter().filter(|pod| pod.is_live() && is_chosen(pod)) {
                let run = Some(workload.run_of(pod));
                reports.push((
                    pod.node,
                    PodReport { run, started: true, end: end.clone(), ..PodReport::default() },
                ));
            }
        }
        for (node, report) in reports {
            let command =
                Command { actions: vec![Kind::ReportPod(report).into()], ..Command::default() };
            self.execute(Sender::new(ActorType::Node, node.0), &command);
        }
    }

    fn start_pods(&mut self) {
        self.report(|pod| !pod.started, None);
    }

    fn end_stopping_pods(&mut self) {
        self.report(
            |pod| pod.stopping,
            Some(PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() }),
        );
    }

    fn fail_pods(&mut self) {
        self.report(
            |_| true,
            Some(PodEnd {
                cause: EndCause::Exited.into(),
                exit_code: Some(1),
                ..PodEnd::default()
            }),
        );
    }

    /// Returns the node of each replica that receives requests.
    fn serving(&self) -> Vec<&str> {
        self.pod_owners()
            .filter(|replica| replica.is_ready())
            .map(|replica| &*replica.pods[0].node_name)
            .collect()
    }

    fn stages(&self) -> Vec<Stage> {
        self.pod_owners().map(|workload| workload.stage).collect()
    }
}

/// Starts a workload `w` that may be retried 20 times.
fn with_retries(spec: &str) -> Site {
    Site::after(nodes("{gpus: 4}").project("a", 4.0).submit(
        0,
        "a/w",
        1,
        &format!("backoffLimit: 20, {spec}"),
    ))
}

#[test]
fn the_pause_before_a_retry_doubles_up_to_five_minutes_for_jobs_sweeps_and_gangs() {
    for spec in ["", "completions: 1", "numWorkers: 2"] {
        let mut site = with_retries(spec);
        for seconds in [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300] {
            site.fail_pods();
            site.wait(seconds * 1000 - 1);
            assert_eq!(site.stages(), [Stage::Held], "{spec}");
            site.wait(1);
            assert_eq!(site.stages(), [Stage::Placed], "{spec}");
        }

        site.wait(600_000);
        site.fail_pods();
        site.wait(1_000);
        assert_eq!(site.stages(), [Stage::Placed], "a long run starts the pauses afresh");
    }
}

#[test]
fn a_suspended_sweep_does_not_start_the_run_that_was_pausing() {
    let mut site = with_retries("completions: 1");
    site.fail_pods();
    site.administer(json!({"suspendWorkload": {"project": "a", "name": "w"}}));
    assert_eq!(site.stages(), [Stage::Suspended]);
}

/// Starts a service with two replicas on `n-1`, and then drains that node.
fn drained(node_count: u32, quota: f64) -> Site {
    let case = nodes(&format!("{{count: {node_count}, gpus: 2}}")).project("a", quota);
    let mut site = Site::after(case.submit(0, "a/model", 1, "autoscaling: {minReplicas: 2}"));
    assert_eq!(site.serving(), ["n-1", "n-1"]);
    site.administer(json!({"drainNode": {"name": "n-1"}}));
    site
}

#[test]
fn drained_replicas_serve_until_their_replacements_are_ready() {
    let mut site = drained(2, 4.0);
    site.administer(json!({"drainNode": {"name": "n-1"}}));
    assert_eq!(site.serving(), ["n-1", "n-1"]);
    assert_eq!(site.stages(), [Stage::Placed; 4]);
    site.start_pods();
    site.end_stopping_pods();
    assert_eq!(site.serving(), ["n-2", "n-2"]);
    assert_eq!(site.stages(), [Stage::Placed; 2]);
}

#[test]
fn without_spare_quota_drained_replicas_move_one_at_a_time() {
    let mut site = drained(2, 2.0);
    site.end_stopping_pods();
    assert_eq!(site.serving(), ["n-1"]);
    site.start_pods();
    site.end_stopping_pods();
    assert_eq!(site.serving(), ["n-2"]);
    site.start_pods();
    assert_eq!(site.serving(), ["n-2", "n-2"]);
}

#[test]
fn a_drain_ends_when_replacements_have_nowhere_to_go_or_never_get_ready() {
    let mut site = drained(1, 4.0);
    site.end_stopping_pods();
    site.end_stopping_pods();
    assert_eq!(site.stages(), [Stage::Waiting; 2]);

    let mut site = drained(2, 4.0);
    site.wait(15 * 60_000 - 1);
    assert_eq!(site.serving().len(), 2);
    site.wait(1);
    assert_eq!(site.stages(), [Stage::Deleting, Stage::Deleting, Stage::Placed, Stage::Placed]);
}
