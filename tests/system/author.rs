//! Gives a cluster a long history, without waiting for that much time to pass.
//!
//! [`Author::begin`] freezes the cluster's services and empties its log. The author then runs the
//! real writer and scheduler in the test's process, on a clock that the test sets, and appends
//! their commits to the log. It also plays the part of every node. [`Author::finish`] restarts the
//! cluster, which reads that log as its own.

use std::collections::BTreeMap;

use allot_bus_schemas::{Command, EntityType, Origin};
use allot_commands::writer::{Admission, Request, Term, Writer};
use allot_domain::{State, SubjectId, Time, access::sign_in::VerifiedSignIn};
use allot_event_log::{Log, STREAM, append::append};
use allot_node_agent::Simulated;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use uuid::Uuid;

use super::cluster::{Cluster, is_alive, signal, wait_until};

/// This value only needs to look like a hash, because no password is ever checked against it.
const PASSWORD_HASH: &str = "$argon2id$v=19$m=19456,t=2,p=1$salt$hash";

pub struct Author {
    /// The time of the next commands. The test advances it.
    pub time: Time,
    writer: Writer,
    log: Log,
    /// The login, which is a public key, of each user and node by name.
    logins: BTreeMap<String, String>,
    /// The processes that must have ended before the cluster can start again.
    service_pids: [i32; 3],
}

impl Author {
    /// Freezes the services of a cluster of hollow nodes (simulated nodes that start no processes),
    /// and starts its log again at `time`.
    pub async fn begin(cluster: &Cluster, time: Time) -> Self {
        let control = cluster.pid_of("control-1");
        let projections = cluster.pid_of("projections-1");
        let bus = cluster.pid_of("bus-1");
        signal(control, Signal::SIGSTOP);
        signal(projections, Signal::SIGSTOP);

        let log = cluster.log().await;
        log.jetstream.delete_stream(STREAM).await.unwrap();
        log.ensure().await.unwrap();

        let admin_login = cluster.control_config().admin_login;
        let term = Term { name: "author", admin_login: &admin_login, ..Term::default() };
        let writer = Writer::take_over(State::default(), term, time).unwrap();
        let logins = BTreeMap::from([("admin".into(), admin_login)]);
        let service_pids = [control, projections, bus];
        let mut author = Self { time, writer, log, logins, service_pids };
        // The new writer's first commit needs no request.
        author.run_writer(Vec::new()).await;
        author
    }

    /// Restarts the cluster on the log that the author has written.
    pub fn finish(self, cluster: &mut Cluster) {
        cluster.stop(Signal::SIGKILL);
        wait_until("the services to end", || !self.service_pids.into_iter().any(is_alive));
        // The services halt if the log is not the one that they remember, so they must forget it.
        for service in ["control", "projections"] {
            std::fs::remove_dir_all(cluster.layout.of_replica(service, 0)).unwrap();
        }
        cluster.resume();
    }

    /// Returns the state after the last commit.
    pub fn state(&self) -> &State {
        self.writer.committed_state().unwrap()
    }

    /// Steps the writer and appends its commits, until it has handled every request and nothing
    /// more is due at the current time. The test fails if a request is refused.
    async fn run_writer(&mut self, requests: Vec<Request>) {
        let mut requests = requests.into_iter().peekable();
        loop {
            let step = self.writer.step(self.time, || requests.next());
            for reply in &step.replies {
                assert_eq!(reply.refusal, None);
            }
            if let Some(commit) = step.commit {
                append(&self.log, self.writer.position(), &commit).await.unwrap();
            }
            let is_due = self.writer.due_at().is_some_and(|due| due <= self.time);
            if requests.peek().is_none() && !is_due {
                return;
            }
        }
    }

    fn request(&self, sender: &str, actions: Value) -> Request {
        // The writer checks the time in a command's id, so the id must have the author's time. Only
        // its last bytes, which make it unique, come from an ordinary id.
        let ordinary_id = Uuid::now_v7();
        let unique_bytes = ordinary_id.as_bytes().last_chunk().unwrap();
        let id = uuid::Builder::from_unix_timestamp_millis(self.time as u64, unique_bytes);
        let command = json!({"id": id.into_uuid().to_string(), "actions": actions});
        let command: Command = serde_json::from_value(command).unwrap();
        let login = self.logins[sender].clone();
        Request::Client { login, command: Ok(command), trace_parent: None }
    }

    /// Sends a command as the user or node of this name. Any pods that it causes to start or stop
    /// do so at the same instant.
    pub async fn send(&mut self, sender: &str, actions: Value) {
        let mut requests = vec![self.request(sender, actions)];
        // A pod that stops can free capacity for another, which then has to be reported too.
        while !requests.is_empty() {
            self.run_writer(requests).await;
            requests = self.pod_reports();
        }
    }

    /// Returns the reports by which the nodes say that new pods have started, and that stopping
    /// pods have ended.
    fn pod_reports(&self) -> Vec<Request> {
        let state = self.state();
        let mut reports = Vec::new();
        for node in state.nodes.values() {
            for (workload, pod) in state.pods_on(node) {
                if pod.started && !pod.stopping {
                    continue;
                }
                let end = if pod.stopping { json!({"cause": "interrupted"}) } else { Value::Null };
                let report = json!({"run": workload.run_of(pod), "started": true, "end": end});
                reports.push(self.request(&pod.node_name, json!([{"reportPod": report}])));
            }
        }
        reports
    }

    /// Returns the login of a user or node, and creates it on first use.
    fn login_of(&mut self, name: &str) -> String {
        let new_login = || nkeys::KeyPair::new_user().public_key();
        self.logins.entry(name.into()).or_insert_with(new_login).clone()
    }

    /// Enrolls a node, which then reports this many simulated GPUs.
    pub async fn add_node(&mut self, name: &str, gpus: u32) {
        let login = self.login_of(name);
        self.send("admin", json!([{"enrollNode": {"name": name, "login": login}}])).await;
        let inventory = Simulated { gpus, ..Simulated::default() }.hollow_inventory(name);
        self.send(name, json!([{"reportNode": inventory}])).await;
    }

    /// Creates a user with the `editor` role on the whole account, and signs them in.
    pub async fn add_user(&mut self, name: &str) {
        let actions = json!([
            {"applyUser": {"name": name}},
            {"resetPassword": {"name": name, "hash": PASSWORD_HASH}},
            {"applyAccessRule": {"user": name, "role": "editor", "scope": "account"}},
        ]);
        self.send("admin", actions).await;

        let user = SubjectId(self.state().find(EntityType::User, 0, name).unwrap());
        let proven = VerifiedSignIn::Password {
            user,
            hash: PASSWORD_HASH.into(),
            new_hash: Some("new".into()),
        };
        let admission = Box::new(Admission::SignIn { login: self.login_of(name), proven });
        self.run_writer(vec![Request::Auth { origin: Origin::default(), admission }]).await;
    }
}
