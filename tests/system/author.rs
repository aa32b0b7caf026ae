//! Giving a cluster a long past: the real writer and scheduler fill its log, on a clock of the test's.

use std::collections::BTreeMap;

use allot_bus_schemas::{Command, EntityType, Origin};
use allot_commands::writer::{Admission, Request, Term, Writer};
use allot_domain::{State, SubjectId, Time, access::sign_in::Proven};
use allot_event_log::{Log, STREAM, append::append};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::{Cluster, is_alive, signal, wait_until};

const PASSWORD_HASH: &str = "$argon2id$v=19$m=19456,t=2,p=1$salt$hash";

pub struct Author {
    pub time: Time,
    writer: Writer,
    log: Log,
    /// By the names of users and nodes.
    logins: BTreeMap<String, String>,
    services: [i32; 3],
}

impl Author {
    /// Holds up the services of a cluster of hollow nodes, and begins its log afresh.
    pub async fn begin(cluster: &Cluster, time: Time) -> Self {
        let services = ["control-1", "projections-1", "bus-1"].map(|name| cluster.pid_of(name));
        services[..2].iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
        let (log, admin) = (cluster.log().await, cluster.control_config().admin_login);
        log.jetstream.delete_stream(STREAM).await.unwrap();
        log.ensure().await.unwrap();
        let term = Term { name: "author", admin_login: &admin, ..Term::default() };
        let writer = Writer::take_over(State::default(), term, time).unwrap();
        let mut author =
            Self { time, writer, log, logins: [("admin".into(), admin)].into(), services };
        author.step(Vec::new()).await;
        author
    }

    /// Starts the cluster again, on that log.
    pub fn finish(self, cluster: &mut Cluster) {
        cluster.stop(Signal::SIGKILL);
        wait_until("the services to end", || !self.services.into_iter().any(is_alive));
        // The services would rightly halt at a log that is not the one they remember.
        for service in ["control", "projections"] {
            std::fs::remove_dir_all(cluster.layout.of_replica(service, 0)).unwrap();
        }
        cluster.resume();
    }

    pub fn state(&self) -> &State {
        self.writer.committed_state().unwrap()
    }

    async fn step(&mut self, requests: Vec<Request>) {
        let mut requests = requests.into_iter().peekable();
        loop {
            let step = self.writer.step(self.time, || requests.next());
            step.replies.iter().for_each(|reply| assert_eq!(reply.refusal, None));
            if let Some(commit) = step.commit {
                append(&self.log, self.writer.position(), &commit).await.unwrap();
            }
            if requests.peek().is_none() && self.writer.due_at().is_none_or(|due| due > self.time) {
                return;
            }
        }
    }

    fn request(&self, sender: &str, actions: Value) -> Request {
        let id = uuid::Builder::from_unix_timestamp_millis(
            self.time as u64,
            uuid::Uuid::now_v7().as_bytes().last_chunk().unwrap(),
        );
        let command: Command =
            serde_json::from_value(json!({"id": id.into_uuid().to_string(), "actions": actions}))
                .unwrap();
        Request::Client {
            login: self.logins[sender].clone(),
            command: Ok(command),
            trace_parent: None,
        }
    }

    /// The nodes then start and stop their pods at once.
    pub async fn send(&mut self, sender: &str, actions: Value) {
        let mut requests = vec![self.request(sender, actions)];
        while !requests.is_empty() {
            self.step(requests).await;
            let state = self.state();
            let pods = state
                .nodes
                .values()
                .flat_map(|node| state.pods_on(node))
                .filter(|(_, pod)| pod.stopping || !pod.started);
            let reports = pods.map(|(workload, pod)| {
                let end = pod.stopping.then(|| json!({"cause": "interrupted"}));
                self.request(
                    &pod.node_name,
                    json!([{"reportPod": {"run": workload.run_of(pod), "started": true, "end": end}}]),
                )
            });
            requests = reports.collect();
        }
    }

    fn new_login(&mut self, name: &str) -> String {
        self.logins
            .entry(name.into())
            .or_insert_with(|| nkeys::KeyPair::new_user().public_key())
            .clone()
    }

    pub async fn add_node(&mut self, name: &str, gpus: u32) {
        let login = self.new_login(name);
        self.send("admin", json!([{"enrollNode": {"name": name, "login": login}}])).await;
        let inventory =
            allot_node_agent::Simulated { gpus, ..Default::default() }.hollow_inventory(name);
        self.send(name, json!([{"reportNode": inventory}])).await;
    }

    /// An editor of the account, who is signed in.
    pub async fn add_user(&mut self, name: &str) {
        let rule = json!({"user": name, "role": "editor", "scope": "account"});
        let password = json!({"name": name, "hash": PASSWORD_HASH});
        self.send(
            "admin",
            json!([{"applyUser": {"name": name}}, {"resetPassword": password}, {"applyAccessRule": rule}]),
        )
        .await;
        let user = SubjectId(self.state().find(EntityType::User, 0, name).unwrap());
        let proven =
            Proven::Password { user, hash: PASSWORD_HASH.into(), new_hash: Some("new".into()) };
        let admission = Box::new(Admission::SignIn { login: self.new_login(name), proven });
        self.step(vec![Request::Auth { origin: Origin::default(), admission }]).await;
    }
}
