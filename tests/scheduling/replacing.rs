//! Retries and drains, which depend on what pods report. The tests play the agents' part on a virtual clock.

use allot_bus_schemas::{ActorType, Command, EndCause, PodEnd, PodReport, action::Kind};
use allot_domain::{
    Context, Time,
    access::Sender,
    workloads::{Pod, Stage, Workload},
};
use allot_scheduler::Engine;
use serde_json::{Value, json};

use super::{Case, nodes};

struct Site {
    engine: Engine,
    now: Time,
}

impl Site {
    /// Takes over from the simulator once the case's first work runs.
    fn after(case: Case) -> Self {
        Self { engine: case.until(1).1.engine, now: 1_000 }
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

    fn wait(&mut self, milliseconds: Time) {
        self.now += milliseconds;
        while !self.engine.schedule(self.now, usize::MAX).unwrap().is_empty() {}
    }

    /// Those that have pods of their own, oldest first.
    fn parts(&self) -> impl Iterator<Item = &Workload> {
        self.engine
            .state()
            .workloads
            .values()
            .map(|workload| &**workload)
            .filter(|workload| workload.set.is_none())
    }

    /// Reports on every live pod that is chosen: that it has started, and its end if one is given.
    fn report(&mut self, chosen: fn(&Pod) -> bool, end: Option<PodEnd>) {
        let mut reports = Vec::new();
        for workload in self.parts() {
            for pod in workload.pods.iter().filter(|pod| pod.is_live() && chosen(pod)) {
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

    /// The node of each replica that gets requests.
    fn serving(&self) -> Vec<&str> {
        self.parts()
            .filter(|replica| replica.is_ready())
            .map(|replica| &*replica.pods[0].node_name)
            .collect()
    }

    fn stages(&self) -> Vec<Stage> {
        self.parts().map(|workload| workload.stage).collect()
    }
}

fn failing(form: &str) -> Site {
    Site::after(nodes("{gpus: 4}").project("a", 4.0).submit(
        0,
        "a/w",
        1,
        &format!("backoffLimit: 20, {form}"),
    ))
}

#[test]
fn the_pause_before_a_retry_doubles_up_to_five_minutes_for_jobs_sweeps_and_gangs() {
    for form in ["", "completions: 1", "numWorkers: 2"] {
        let mut site = failing(form);
        for seconds in [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300] {
            site.fail_pods();
            site.wait(seconds * 1000 - 1);
            assert_eq!(site.stages(), [Stage::Held], "{form}");
            site.wait(1);
            assert_eq!(site.stages(), [Stage::Placed], "{form}");
        }
        site.wait(600_000);
        site.fail_pods();
        site.wait(1_000);
        assert_eq!(site.stages(), [Stage::Placed], "a long run starts the pauses afresh");
    }
}

#[test]
fn a_suspended_sweep_does_not_start_the_run_that_was_pausing() {
    let mut site = failing("completions: 1");
    site.fail_pods();
    site.administer(json!({"suspendWorkload": {"project": "a", "name": "w"}}));
    assert_eq!(site.stages(), [Stage::Suspended]);
}

/// A model with two replicas on `n-1`, which is then drained.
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
    assert_eq!((site.serving(), site.stages()), (vec!["n-1", "n-1"], vec![Stage::Placed; 4]));
    site.start_pods();
    site.end_stopping_pods();
    assert_eq!((site.serving(), site.stages()), (vec!["n-2", "n-2"], vec![Stage::Placed; 2]));
}

#[test]
fn without_quota_for_more_drained_replicas_go_one_at_a_time() {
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
