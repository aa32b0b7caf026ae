//! Appends the events that a real cluster would produce only after a long time or a fault.
//!
//! This module continues a recorded log by driving the control plane's writer directly, on a
//! virtual clock.

use std::sync::Arc;

use allot_bus_schemas::{Claims, Command, Origin, Reply, Sealed};
use allot_client::secrets::{Purpose, seal};
use allot_commands::{
    ControlConfig, Sealer,
    writer::{Admission, Request, Term, Writer},
};
use allot_domain::{
    State,
    access::sign_in::{Address, ProviderClaims, VerifiedSignIn},
};
use nkeys::{KeyPair, XKey};
use serde_json::{Value, json};

const MINUTE_MS: i64 = 60_000;

struct Recorder<'a> {
    commits: &'a mut Vec<Vec<u8>>,
    writer: Writer,
    /// The virtual clock, in milliseconds.
    now: i64,
    admin_login: String,
}

pub fn add(commits: &mut Vec<Vec<u8>>, config: &ControlConfig) {
    let mut state = State::default();
    for commit in commits.iter() {
        super::apply(&mut state, commit);
    }
    // The writer gets a new sealing key (which encrypts secrets in the log), and keeps the
    // cluster's key for opening the earlier secrets.
    let new_key = XKey::new().seed().unwrap();
    let sealer = Sealer::new(&new_key, std::slice::from_ref(&config.sealing_key)).unwrap();
    let term = Term { name: "recorder", sealer: Arc::new(sealer), ..Term::default() };
    let now = state.head.time;
    let writer = Writer::take_over(state, term, now).unwrap();

    let mut recorder = Recorder { commits, writer, now, admin_login: config.admin_login.clone() };
    recorder.wait(0);
    recorder.act(json!([{"applyCluster": {"name": "rare"}}]));
    recorder.record_nodes_and_workloads();
    recorder.record_organization();
    recorder.record_access();
    recorder.record_floods();
}

fn new_login() -> String {
    KeyPair::new_user().public_key()
}

impl Recorder<'_> {
    fn state(&self) -> &State {
        self.writer.committed_state().unwrap()
    }

    /// Gives the writer one batch of requests, and records the commit if it makes one.
    fn step(&mut self, requests: Vec<Request>) -> Vec<Reply> {
        let mut requests = requests.into_iter();
        let step = self.writer.step(self.now, || requests.next());
        if let Some(commit) = step.commit {
            self.commits.push(commit.into());
        }
        step.replies
    }

    /// Advances the clock, and lets the writer do all that has become due.
    fn wait(&mut self, duration_ms: i64) {
        self.now += duration_ms;
        self.step(Vec::new());
        while self.writer.due_at().is_some_and(|due| due <= self.now) {
            self.step(Vec::new());
        }
    }

    /// Sends a request that must be accepted, and then lets a second pass.
    #[track_caller]
    fn accept(&mut self, request: Request) -> Reply {
        let reply = self.step(vec![request]).remove(0);
        assert_eq!(reply.refusal, None);
        self.wait(1_000);
        reply
    }

    /// Builds a command. Its id has the virtual clock's time, so that the writer takes it for a
    /// fresh one.
    fn command(&self, actions: Value) -> Command {
        let id = uuid::Builder::from_unix_timestamp_millis(self.now as u64, &[0; 10])
            .into_uuid()
            .to_string();
        serde_json::from_value(json!({"id": id, "actions": actions})).unwrap()
    }

    /// Sends a client's command. The administrator's commands go to the cluster `rare` once that
    /// exists.
    #[track_caller]
    fn send(&mut self, login: &str, actions: Value) -> Reply {
        let is_for_rare = login == self.admin_login && self.state().find_cluster("rare").is_ok();
        let cluster = if is_for_rare { "rare" } else { "" };
        let command = Command { cluster: cluster.into(), ..self.command(actions) };
        self.accept(Request::Client {
            login: login.into(),
            command: Ok(command),
            trace_parent: None,
        })
    }

    /// Sends a command as the administrator. Returns the id of the last action's object.
    #[track_caller]
    fn act(&mut self, actions: Value) -> u64 {
        self.send(&self.admin_login.clone(), actions).results.pop().unwrap().id
    }

    #[track_caller]
    fn admit(&mut self, admission: Admission) {
        self.accept(Request::Auth { origin: Origin::default(), admission: Box::new(admission) });
    }

    fn record_nodes_and_workloads(&mut self) {
        // A node joins with a token.
        let hash = "0".repeat(64);
        let agent = new_login();
        let token = self
            .act(json!([{"createJoinToken": {"hash": hash, "validForSeconds": 600, "uses": 2}}]));
        self.admit(Admission::SignIn {
            login: agent.clone(),
            proven: VerifiedSignIn::Join { hash, name: "n".into() },
        });
        self.act(json!([{"deleteJoinToken": {"name": token.to_string()}}]));

        let inventory = |withheld: Value| {
            let gpu = |number| json!({"uuid": format!("GPU-{number}"), "memoryBytes": 1 << 30});
            let mut gpus = [0, 1].map(gpu);
            gpus[1]["withheld"] = withheld;
            json!([{"reportNode": {
                "gpus": gpus,
                "cpuMillicores": 64_000,
                "memoryBytes": 1_u64 << 40,
                "features": ["host-processes"],
            }}])
        };
        let submit = |name: &str, project: &str, gpus: u32| {
            let spec = json!({"command": "true", "compute": {"gpuDevicesRequest": gpus}});
            json!([{"submitWorkload": {"name": name, "project": project, "spec": spec}}])
        };
        let delete = |name: &str, project: &str| {
            json!([
                {"deleteWorkload": {"name": name, "project": project}},
            ])
        };

        // One of the node's two GPUs is faulty.
        self.send(&agent, inventory(json!({"condition": "faulty", "message": "fell off the bus"})));
        self.act(json!([
            {"applyProject": {"name": "guest"}},
            {"applyProject": {"name": "owner", "quota": {"default": {"gpu": {"deserved": 2}}}}},
        ]));

        // An elastic workload starts on the good GPU, and can grow once the other has recovered.
        let spec = json!({
            "command": "true",
            "numWorkers": 1,
            "maxReplicas": 2,
            "compute": {"gpuDevicesRequest": 1},
        });
        let elastic = self.act(json!([{"submitWorkload": {
            "kind": "Distributed",
            "name": "elastic",
            "project": "guest",
            "spec": spec,
        }}]));
        self.send(&agent, inventory(Value::Null));
        let run = json!({"workloadId": elastic, "attempt": 1});
        let status = json!({"readiness": "ready"});
        self.send(&agent, json!([{"reportPod": {"run": run, "started": true, "status": status}}]));
        let deletion = json!({
            "run": {"workloadId": elastic + 1_000, "attempt": 1},
            "output": true,
            "bytes": 9,
            "reason": "no room",
        });
        self.send(&agent, json!([{"reportDeletion": deletion}]));
        self.wait(20 * MINUTE_MS);

        // The owner reclaims a GPU, and then deletes its workload while the node is cordoned.
        self.act(submit("claim", "owner", 1));
        self.act(json!([{"cordonNode": {"name": "n"}}]));
        self.act(delete("claim", "owner"));
        self.act(json!([{"uncordonNode": {"name": "n"}}]));

        // A workload waits long enough to reserve the node.
        self.act(json!([{
            "updateQuota": {"type": "project", "name": "guest", "quota": {"gpu": {"deserved": 2}}},
        }]));
        self.act(submit("large", "guest", 2));
        self.wait(20 * MINUTE_MS);

        // The node is lost, and then deleted.
        let cluster = self.state().find_cluster("rare").unwrap();
        let node = self.state().find_node(cluster, "n").unwrap().id.0;
        for liveness in ["silent", "lost"] {
            self.accept(Request::Internal(
                self.command(json!([{"markNode": {"nodeId": node, "liveness": liveness}}])),
            ));
        }
        self.act(json!([{"deleteNode": {"name": "n"}}]));
    }

    fn record_organization(&mut self) {
        // The first round creates these objects, and the second updates them.
        for level in ["rack", "row"] {
            self.act(json!([
                {"applyTopology": {"name": "t", "levels": [level]}},
                {"applyNodePool": {"name": "p", "label": {"key": "k", "value": level}}},
                {"applyAsset": {
                    "type": "environment",
                    "name": "e",
                    "scope": "cluster/rare",
                    "spec": {"image": level},
                }},
            ]));
        }
        self.act(json!([
            {"applyDepartment": {"name": "d"}},
            {"updateQuota": {"type": "department", "name": "d", "quota": {"gpu": {"deserved": 1}}}},
        ]));
        self.act(json!([
            {"deleteDepartment": {"name": "d"}},
            {"deleteNodePool": {"name": "p"}},
            {"deleteTopology": {"name": "t"}},
        ]));
    }

    fn record_access(&mut self) {
        // The identity provider changes, and a user signs in through it and is checked again.
        let provider =
            json!({"name": "idp", "issuer": "https://idp.example", "clientId": "another"});
        let key = self.state().access.sealing_key.to_string();
        let sealed = |purpose| -> Sealed { seal(&key, purpose, "secret").unwrap() };
        self.act(json!([
            {"applyIdentityProvider": provider},
            {"setProviderSecret": {"name": "idp", "secret": sealed(Purpose::ClientSecret)}},
        ]));
        let login = new_login();
        let settings = self.state().access.provider.as_ref().unwrap().settings.clone();
        let vouched = || {
            let claims =
                Claims { subject: "s".into(), groups: vec!["g".into()], ..Claims::default() };
            let refresh_token = Some(sealed(Purpose::RefreshToken));
            let address = Address { verified: Some("ann@example.com".into()), unverified: None };
            Box::new(ProviderClaims { provider: settings.clone(), address, claims, refresh_token })
        };
        self.admit(Admission::SignIn {
            login: login.clone(),
            proven: VerifiedSignIn::Sso(vouched()),
        });
        self.admit(Admission::Recheck { login, vouched: vouched() });

        // `recording.rs` created the service account, the users and the access key named below.
        let rule = self.act(json!([
            {"applyRole": {"name": "brief", "permissionSets": ["nodesReadAccess"]}},
            {"applyAccessRule": {"group": "g", "role": "brief", "scope": "account"}},
        ]));
        self.act(json!([
            {"updateRole": {"name": "brief", "disabled": true}},
            {"updateServiceAccount": {"name": "robot", "disabled": true}},
            {"createLogin": {"login": new_login(), "validForSeconds": 60}},
            {"recordExport": {"what": "history", "format": "csv", "rows": 1}},
        ]));
        self.act(json!([
            {"deleteAccessRule": {"name": rule.to_string()}},
            {"deleteRole": {"name": "brief"}},
            {"deleteAccessKey": {"name": "k", "user": "person"}},
            {"deleteServiceAccount": {"name": "robot"}},
            {"deleteUser": {"name": "u"}},
            {"deleteIdentityProvider": {"name": "idp"}},
        ]));

        // The login that was valid for 60 seconds expires.
        self.wait(MINUTE_MS);
        self.accept(Request::Internal(self.command(json!([{"expire": {}}]))));
    }

    /// The writer records only so many refused commands and failed sign-ins in a minute, and
    /// summarizes the rest. This exceeds each limit by one, so that the log gets both summaries.
    fn record_floods(&mut self) {
        let refused = |_| Request::Client {
            login: new_login(),
            command: Ok(self.command(json!([]))),
            trace_parent: None,
        };
        let failed = |_| Request::Auth {
            origin: Origin { address: "192.0.2.1".into(), ..Origin::default() },
            admission: Box::new(Admission::SignIn {
                login: new_login(),
                proven: VerifiedSignIn::Client { id: None, hash: String::new() },
            }),
        };
        let requests = (0..61).map(refused).chain((0..21).map(failed)).collect();
        self.step(requests);
        self.wait(2 * MINUTE_MS);
    }
}
