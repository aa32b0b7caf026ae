//! The writer's state machine, on a clock of the test's own.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

use allot_bus_schemas::{
    Command, Commit, ErrorCode, Liveness, Origin, Reply, action, change::Kind, limits::MIB,
};
use allot_commands::{
    liveness::Watch,
    writer::{Admission, Request, Term, Writer},
};
use allot_domain::{State, Touched, access::sign_in::VerifiedSignIn, heartbeats::heartbeat_reply};
use allot_event_log::{Stored, advance, hash, snapshots::digest};
use prost::Message;
use serde_json::{Value, json};

const MINUTE: i64 = 60_000;
const ADMIN: &str = "admin";

fn term(name: &str) -> Term<'_> {
    Term { name, admin_login: ADMIN, ..Term::default() }
}

/// A writer, and a reader of all that it has committed.
struct Bench {
    writer: Writer,
    follower: State,
    commits: Vec<Commit>,
    now: i64,
    sent: u64,
}

impl Bench {
    fn new() -> Self {
        let now = 1_000 * MINUTE;
        let writer = Writer::take_over(State::default(), term("first"), now).unwrap();
        let mut bench =
            Self { writer, follower: State::default(), commits: Vec::new(), now, sent: 0 };
        bench.settle();
        bench.act(ADMIN, json!([{"applyProject": {"name": "default"}}]));
        bench
    }

    fn step(&mut self, requests: Vec<Request>) -> Vec<Reply> {
        let mut requests = requests.into_iter();
        let step = self.writer.step(self.now, || requests.next());
        if let Some(bytes) = step.commit {
            assert!(bytes.len() < MIB - 1_024);
            self.commits.push(Commit::decode(bytes.clone()).unwrap());
            let stored = Stored {
                position: self.writer.position(),
                stated_hash: Some(hex::encode(hash(&bytes))),
                bytes,
            };
            advance(&mut self.follower, &stored, &mut Touched::default()).unwrap();
        }
        step.replies
    }

    fn settle(&mut self) {
        while self.writer.due_at().is_some_and(|due| due <= self.now) {
            self.step(Vec::new());
        }
    }

    fn command(&mut self, actions: Value) -> Command {
        self.sent += 1;
        let id = format!(
            "{:08x}-{:04x}-7000-8000-{:012x}",
            self.now >> 16,
            self.now & 0xffff,
            self.sent
        );
        serde_json::from_value(json!({"id": id, "actions": actions})).unwrap()
    }

    fn send(&mut self, login: &str, command: &Command) -> Reply {
        self.step(vec![Request::Client {
            login: login.into(),
            command: Ok(command.clone()),
            trace_parent: None,
        }])
        .remove(0)
    }

    fn act(&mut self, login: &str, actions: Value) {
        let command = self.command(actions);
        assert_eq!(self.send(login, &command).refusal, None);
    }

    /// Enrolls a node, and returns the public key with which its agent sends commands.
    fn add_node(&mut self, name: &str, gpus: usize) -> String {
        let login = nkeys::KeyPair::new_user().public_key();
        self.act(ADMIN, json!([{"enrollNode": {"name": name, "login": login}}]));
        let gpus: Vec<_> = (0..gpus)
            .map(|gpu| json!({"uuid": format!("GPU-{gpu}"), "memoryBytes": 1 << 30}))
            .collect();
        let inventory = json!({
            "gpus": gpus, "cpuMillicores": 1 << 30, "memoryBytes": 1_u64 << 50,
            "features": ["host-processes"],
        });
        self.act(&login, json!([{"reportNode": inventory}]));
        login
    }

    fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.commits
            .iter()
            .flat_map(|commit| &commit.events)
            .map(|event| event.change.as_ref().unwrap().kind.as_ref().unwrap())
    }
}

fn submit(name: &str, project: &str, compute: Value) -> Value {
    json!({"submitWorkload": {
        "name": name, "project": project, "spec": {"command": "true", "compute": compute},
    }})
}

#[test]
fn waiting_commands_and_their_placements_share_one_commit() {
    let mut bench = Bench::new();
    bench.add_node("n", 2);
    let before = bench.commits.len();
    let commands = ["a", "b"]
        .map(|name| bench.command(json!([submit(name, "", json!({"gpuDevicesRequest": 1}))])));
    let replies = bench.step(
        commands
            .map(|command| Request::Client {
                login: ADMIN.into(),
                command: Ok(command),
                trace_parent: None,
            })
            .into(),
    );
    assert_eq!((bench.commits.len(), bench.commits[before].events.len()), (before + 1, 4));
    assert!(replies.iter().all(|reply| reply.position == bench.commits[before].position));
}

#[test]
fn a_command_with_one_refused_action_applies_none() {
    let mut bench = Bench::new();
    let command =
        bench.command(json!([{"applyProject": {"name": "p"}}, submit("w", "nowhere", json!({}))]));
    assert_eq!(bench.send(ADMIN, &command).refusal.unwrap().action, Some(1));
    assert_eq!(bench.follower.projects.len(), 1);
}

#[test]
fn an_answer_is_remembered_for_15_minutes_and_the_id_is_refused_after() {
    let mut bench = Bench::new();
    let command = bench.command(json!([submit("w", "later", json!({}))]));
    let first = bench.send(ADMIN, &command);
    bench.act(ADMIN, json!([{"applyProject": {"name": "later"}}]));
    bench.now += 14 * MINUTE;
    assert_eq!(bench.send(ADMIN, &command), first, "even a refusal is given again");
    bench.now += 2 * MINUTE;
    assert_eq!(bench.send(ADMIN, &command).refusal.unwrap().field, "id");
    assert!(
        !bench.follower.receipts.has_older_than(bench.now) && bench.follower.workloads.is_empty()
    );
}

#[test]
fn a_flood_of_refusals_is_summarised() {
    let mut bench = Bench::new();
    for _ in 0..200 {
        let command = bench.command(json!([{"deleteProject": {"name": "nowhere"}}]));
        assert_eq!(bench.send(ADMIN, &command).refusal.unwrap().code(), ErrorCode::NotFound);
    }
    bench.now += MINUTE;
    bench.step(Vec::new());
    assert_eq!(bench.kinds().filter(|kind| matches!(kind, Kind::CommandRefused(_))).count(), 60);
    assert!(matches!(
        bench.kinds().last(),
        Some(Kind::RefusalsSummarised(summary)) if summary.count == 140
    ));
}

#[test]
fn a_clock_that_jumps_back_does_not_take_the_log_with_it() {
    let mut bench = Bench::new();
    let before = bench.now;
    bench.now -= MINUTE;
    bench.act(ADMIN, json!([{"applyProject": {"name": "p"}}]));
    assert_eq!(bench.follower.head.time, before);
}

#[test]
fn a_clock_that_was_an_hour_ahead_neither_stops_commands_nor_lets_one_apply_twice() {
    let mut bench = Bench::new();
    let early = bench.command(json!([submit("w", "", json!({}))]));
    assert_eq!(bench.send(ADMIN, &early).refusal, None);
    bench.now += 60 * MINUTE;
    bench.writer = Writer::take_over(bench.follower.clone(), term("ahead"), bench.now).unwrap();
    bench.settle();
    bench.now -= 59 * MINUTE;

    let deletion = bench.command(json!([{"deleteWorkload": {"name": "w"}}]));
    let first = bench.send(ADMIN, &deletion);
    assert_eq!(first.refusal, None);
    assert_eq!(bench.send(ADMIN, &deletion), first);
    assert_eq!(bench.send(ADMIN, &early).refusal.unwrap().field, "id");
    assert!(bench.follower.workloads.is_empty());
}

#[test]
fn a_heartbeat_shows_the_agent_that_a_late_report_has_undone_a_newer_one() {
    let mut bench = Bench::new();
    let agent = bench.add_node("n", 1);
    bench.act(ADMIN, json!([submit("w", "", json!({}))]));
    let run =
        json!({"workloadId": bench.follower.workloads.keys().next().unwrap().0, "attempt": 1});
    let pod = |readiness| json!({"reportPod": {"run": run, "started": true, "status": {"readiness": readiness}}});
    let mut inventory = json!(*bench.follower.nodes.values().next().unwrap().inventory);
    let sound = json!({"reportNode": inventory});
    inventory["gpus"][0]["withheld"] = json!({"condition": "faulty"});
    let faulty = json!({"reportNode": inventory});
    inventory["memoryBytes"] = json!(1_u64 << 40);
    let smaller = json!({"reportNode": inventory});

    for (older, newer) in
        [(pod("starting"), pod("ready")), (sound, faulty.clone()), (faulty, smaller)]
    {
        let [older, newer] = [older, newer].map(|action| bench.command(json!([action])));
        let [before, undone, restated, again] = [&newer, &older, &newer, &newer].map(|report| {
            assert_eq!(bench.send(&agent, report).refusal, None);
            heartbeat_reply(&bench.follower, bench.follower.nodes.values().next().unwrap())
                .report_revision
        });
        assert_ne!(before, undone);
        assert_eq!(restated, again, "an agent that reports the same again would never rest");
    }
}

#[test]
fn a_temporary_login_ends_on_time_and_cannot_prolong_itself() {
    let mut bench = Bench::new();
    let [child, grandchild] = [(); 2].map(|()| nkeys::KeyPair::new_user().public_key());
    bench.act(ADMIN, json!([{"createLogin": {"login": child, "validForSeconds": 60}}]));
    bench.act(&child, json!([{"createLogin": {"login": grandchild, "validForSeconds": 3_600}}]));
    let wildcard = bench.command(json!([{"createLogin": {"login": ">", "validForSeconds": 60}}]));
    assert_eq!(bench.send(ADMIN, &wildcard).refusal.unwrap().code(), ErrorCode::Invalid);
    bench.now += MINUTE;
    let command = bench.command(json!([{"applyProject": {"name": "p"}}]));
    assert_eq!(
        bench.send(&grandchild, &command).refusal.unwrap().code(),
        ErrorCode::Unauthenticated
    );
}

#[test]
fn an_eviction_too_large_for_one_commit_spans_several_and_a_new_writer_can_finish_it() {
    const PER_NODE: usize = 640;
    const NODES: usize = 8;
    let mut bench = Bench::new();
    (0..NODES).for_each(|node| drop(bench.add_node(&format!("n{node}"), 64)));
    for node in 0..NODES {
        bench.act(
            ADMIN,
            (0..PER_NODE)
                .map(|job| submit(&format!("w{node}-{job}"), "", json!({"gpuPortionRequest": 0.1})))
                .collect(),
        );
    }
    bench.settle();
    let spec =
        json!({"command": "true", "numWorkers": NODES, "compute": {"gpuDevicesRequest": 64}});
    let owner = json!({"name": "owner", "quota": {"default": {"gpu": {"deserved": 64 * NODES}}}});
    let gang = json!({"submitWorkload": {
        "kind": "Distributed", "name": "gang", "project": "owner", "spec": spec,
    }});
    // These large submissions leave little room in the commit for the scheduler's events.
    let bulky = |name| {
        let spec = json!({"image": "i", "args": ["x".repeat(250_000)]});
        json!({"submitWorkload": {"name": name, "spec": spec}})
    };
    let commands =
        [json!([{"applyProject": owner}, gang, bulky("a")]), json!([bulky("b"), bulky("c")])]
            .map(|actions| bench.command(actions));
    bench.step(
        commands
            .map(|command| Request::Client {
                login: ADMIN.into(),
                command: Ok(command),
                trace_parent: None,
            })
            .into(),
    );
    let evicted = |bench: &Bench| {
        bench.kinds().filter(|kind| matches!(kind, Kind::WorkloadEvicted(_))).count()
    };
    let (halfway, so_far) = (bench.follower.clone(), evicted(&bench));
    assert!(0 < so_far && so_far < NODES * PER_NODE, "{so_far}");
    bench.settle();
    assert_eq!(evicted(&bench), NODES * PER_NODE);
    assert_eq!(digest(&bench.follower), digest(bench.writer.committed_state().unwrap()));

    bench.writer = Writer::take_over(halfway.clone(), term("second"), bench.now).unwrap();
    bench.follower = halfway;
    bench.settle();
    assert!(
        bench
            .follower
            .workloads
            .values()
            .all(|workload| workload.pods.iter().all(|pod| pod.stopping))
    );
}

#[test]
fn silence_counts_only_while_the_leader_could_have_heard() {
    let mut bench = Bench::new();
    bench.add_node("n", 1);
    bench.act(ADMIN, json!([submit("w", "", json!({}))]));
    let state = &bench.follower;
    let marks = |watch: &mut Watch, now| -> Vec<_> {
        let kinds = watch.transitions(state, now).into_iter().filter_map(|action| action.kind);
        kinds
            .filter_map(|kind| {
                if let action::Kind::MarkNode(mark) = kind { Some(mark.liveness()) } else { None }
            })
            .collect()
    };
    let mut watch = Watch::new(0);
    watch.hear(state.nodes.values().next().unwrap(), 1_000, 3_000);
    assert_eq!(
        [20_999, 21_000, 301_000].map(|now| marks(&mut watch, now)),
        [vec![], vec![Liveness::Silent], vec![Liveness::Lost]]
    );
    watch.restart_clocks(300_000);
    assert_eq!(marks(&mut watch, 301_000), []);
    watch.hear(state.nodes.values().next().unwrap(), 400_000, 10_000);
    assert_eq!(
        [426_999, 427_000].map(|now| marks(&mut watch, now)),
        [vec![], vec![Liveness::Silent]]
    );
}

#[test]
fn a_silent_node_is_noticed_within_the_timeout_however_many_nodes_there_are() {
    let mut bench = Bench::new();
    bench.add_node("n", 1);
    let mut state = bench.follower.clone();
    let node = state.nodes.values().next().unwrap().clone();
    state
        .nodes
        .extend((1..5_000).map(|number| (allot_domain::NodeId(node.id.0 + number), node.clone())));
    let mut watch = Watch::new(0);
    let mut is_silent = |now| !watch.transitions(&state, now).is_empty();
    assert_eq!([0, 19_999, 20_000].map(&mut is_silent), [false, false, true]);
    watch.restart_clocks(100_000);
    assert_eq!(
        [119_999, 120_000].map(|now| !watch.transitions(&state, now).is_empty()),
        [false, true]
    );
}

#[test]
fn a_flood_of_failed_sign_ins_costs_one_event_a_minute() {
    let mut bench = Bench::new();
    let fail = |bench: &mut Bench, count: usize| {
        let attempt = |number: usize| Request::Auth {
            origin: Origin { address: format!("192.0.2.{}", number % 200), ..Origin::default() },
            admission: Box::new(Admission::SignIn {
                login: format!("U{}", "A".repeat(55)),
                proven: VerifiedSignIn::Client { id: None, hash: String::new() },
            }),
        };
        let replies = bench.step((0..count).map(attempt).collect());
        assert!(
            replies
                .iter()
                .all(|reply| reply.refusal.as_ref().unwrap().code() == ErrorCode::Unauthenticated)
        );
        bench.now += MINUTE;
        bench.step(Vec::new());
    };
    [500, 500, 500, 0, 3].into_iter().for_each(|count| fail(&mut bench, count));
    let counts = bench.kinds().filter_map(|kind| match kind {
        Kind::SignInFailed(_) => Some(1),
        Kind::SignInFailuresSummarised(summary) if summary.addresses.len() == 10 => {
            Some(summary.count)
        }
        _ => None,
    });
    assert_eq!(counts.collect::<Vec<_>>(), [vec![1; 20], vec![480, 500, 500], vec![1; 3]].concat());
}

#[test]
fn a_commit_that_is_taken_back_leaves_no_trace_and_its_command_can_be_sent_again() {
    let mut bench = Bench::new();
    let [stored, lost] =
        ["stored", "lost"].map(|name| bench.command(json!([{"applyProject": {"name": name}}])));
    let request = |command: &Command| Request::Client {
        login: ADMIN.into(),
        command: Ok(command.clone()),
        trace_parent: None,
    };
    let answer = bench.send(ADMIN, &stored);
    let mut waiting = Some(request(&lost));
    assert!(bench.writer.step(bench.now, || waiting.take()).commit.is_some());
    bench.writer.roll_back(bench.follower.clone(), bench.now).unwrap();
    assert_eq!(
        [&stored, &lost].map(|command| bench.writer.recall(&request(command))),
        [Some(answer), None]
    );
    bench.settle();
    assert_eq!(
        (bench.follower.projects.len(), digest(&bench.follower)),
        (2, digest(bench.writer.committed_state().unwrap()))
    );
    assert_eq!((bench.send(ADMIN, &lost).refusal, bench.follower.projects.len()), (None, 3));
}

#[test]
fn a_commit_has_the_version_of_the_log_and_not_that_of_its_writer() {
    let mut bench = Bench::new();
    assert!(
        bench.commits.iter().all(|commit| commit.min_version == allot_bus_schemas::LOG_VERSION)
    );
    bench.follower.log_version = 7;
    let mut writer = Writer::take_over(bench.follower, term("second"), bench.now).unwrap();
    assert_eq!(
        Commit::decode(writer.step(bench.now, || None).commit.unwrap()).unwrap().min_version,
        7
    );
}

#[test]
fn a_report_from_before_a_restore_is_not_taken_for_the_run_that_now_has_its_ids() {
    let mut bench = Bench::new();
    let agent = bench.add_node("n", 1);
    bench.act(ADMIN, json!([submit("w", "", json!({}))]));
    let (id, now) = (*bench.follower.workloads.keys().next().unwrap(), bench.now);
    for (placed_at, is_finished) in [(now - MINUTE, false), (now, true)] {
        let (run, end) =
            (json!({"workloadId": id.0, "attempt": 1}), json!({"cause": "exited", "exitCode": 0}));
        let placed_at = allot_bus_schemas::units::format_time(placed_at);
        let report = json!({"run": run, "started": true, "end": end, "placedAt": placed_at});
        bench.act(&agent, json!([{"reportPod": report}]));
        assert_eq!(bench.follower.workloads[&id].phase().is_finished(), is_finished);
    }
}
