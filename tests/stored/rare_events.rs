//! Goes on with a recorded log, through the writer and on a clock of its own, for the events that take time or faults.

use std::sync::Arc;

use allot_bus_schemas::{Claims, Command, Origin, Reply, Sealed};
use allot_client::secrets::{Purpose, seal};
use allot_commands::{
    ControlConfig, Sealer,
    writer::{Admission, Request, Term, Writer},
};
use allot_domain::{
    State,
    access::sign_in::{Address, Proven, Vouched},
};
use nkeys::{KeyPair, XKey};
use serde_json::{Value, json};

const MINUTE: i64 = 60_000;

struct Recorder<'a> {
    commits: &'a mut Vec<Vec<u8>>,
    writer: Writer,
    now: i64,
    admin: String,
}

pub fn add(commits: &mut Vec<Vec<u8>>, config: &ControlConfig) {
    let mut state = State::default();
    commits.iter().for_each(|commit| drop(super::apply(&mut state, commit)));
    let sealer =
        Sealer::new(&XKey::new().seed().unwrap(), std::slice::from_ref(&config.sealing_key))
            .unwrap();
    let (now, term) =
        (state.head.time, Term { name: "recorder", sealer: Arc::new(sealer), ..Term::default() });
    let writer = Writer::take_over(state, term, now).unwrap();
    let mut recorder = Recorder { commits, writer, now, admin: config.admin_login.clone() };
    recorder.wait(0);
    recorder.act(json!([{"applyCluster": {"name": "rare"}}]));
    recorder.nodes_and_work();
    recorder.organization();
    recorder.access();
    recorder.floods();
}

fn new_login() -> String {
    KeyPair::new_user().public_key()
}

impl Recorder<'_> {
    fn state(&self) -> &State {
        self.writer.committed_state().unwrap()
    }

    fn step(&mut self, requests: Vec<Request>) -> Vec<Reply> {
        let mut requests = requests.into_iter();
        let step = self.writer.step(self.now, || requests.next());
        self.commits.extend(step.commit.map(Vec::from));
        step.replies
    }

    fn wait(&mut self, time: i64) {
        self.now += time;
        self.step(Vec::new());
        while self.writer.due_at().is_some_and(|due| due <= self.now) {
            self.step(Vec::new());
        }
    }

    #[track_caller]
    fn take(&mut self, request: Request) -> Reply {
        let reply = self.step(vec![request]).remove(0);
        assert_eq!(reply.refusal, None);
        self.wait(1_000);
        reply
    }

    fn command(&self, actions: Value) -> Command {
        let id = uuid::Builder::from_unix_timestamp_millis(self.now as u64, &[0; 10])
            .into_uuid()
            .to_string();
        serde_json::from_value(json!({"id": id, "actions": actions})).unwrap()
    }

    #[track_caller]
    fn send(&mut self, login: &str, actions: Value) -> Reply {
        let is_in_rare = login == self.admin && self.state().find_cluster("rare").is_ok();
        let command = Command {
            cluster: if is_in_rare { "rare" } else { "" }.into(),
            ..self.command(actions)
        };
        self.take(Request::Client { login: login.into(), command: Ok(command), trace_parent: None })
    }

    /// Returns the id of what the last action was about.
    #[track_caller]
    fn act(&mut self, actions: Value) -> u64 {
        self.send(&self.admin.clone(), actions).results.pop().unwrap().id
    }

    #[track_caller]
    fn admit(&mut self, admission: Admission) {
        self.take(Request::Auth { origin: Origin::default(), admission: Box::new(admission) });
    }

    fn nodes_and_work(&mut self) {
        let (hash, agent) = ("0".repeat(64), new_login());
        let token = self
            .act(json!([{"createJoinToken": {"hash": hash, "validForSeconds": 600, "uses": 2}}]));
        self.admit(Admission::SignIn {
            login: agent.clone(),
            proven: Proven::Join { hash, name: "n".into() },
        });
        self.act(json!([{"deleteJoinToken": {"name": token.to_string()}}]));
        let inventory = |withheld: Value| {
            let gpu = |number| json!({"uuid": format!("GPU-{number}"), "memoryBytes": 1 << 30});
            let mut gpus = [0, 1].map(gpu);
            gpus[1]["withheld"] = withheld;
            let (cores, features) = (64_000, ["host-processes"]);
            json!([{"reportNode": {"gpus": gpus, "cpuMillicores": cores, "memoryBytes": 1_u64 << 40, "features": features}}])
        };
        let submit = |name: &str, project: &str, gpus: u32| {
            let spec = json!({"command": "true", "compute": {"gpuDevicesRequest": gpus}});
            json!([{"submitWorkload": {"name": name, "project": project, "spec": spec}}])
        };
        let delete = |name: &str, project: &str| json!([{"deleteWorkload": {"name": name, "project": project}}]);
        self.send(&agent, inventory(json!({"condition": "faulty", "message": "fell off the bus"})));
        self.act(json!([
            {"applyProject": {"name": "guest"}},
            {"applyProject": {"name": "owner", "quota": {"default": {"gpu": {"deserved": 2}}}}},
        ]));

        let spec = json!({"command": "true", "numWorkers": 1, "maxReplicas": 2, "compute": {"gpuDevicesRequest": 1}});
        let elastic = self.act(
            json!([{"submitWorkload": {"kind": "Distributed", "name": "elastic", "project": "guest", "spec": spec}}]),
        );
        self.send(&agent, inventory(Value::Null));
        let (run, status) =
            (json!({"workloadId": elastic, "attempt": 1}), json!({"readiness": "ready"}));
        self.send(&agent, json!([{"reportPod": {"run": run, "started": true, "status": status}}]));
        let deletion = json!({"run": {"workloadId": elastic + 1_000, "attempt": 1}, "output": true, "bytes": 9, "reason": "no room"});
        self.send(&agent, json!([{"reportDeletion": deletion}]));
        self.wait(20 * MINUTE);
        self.act(submit("claim", "owner", 1));
        self.act(json!([{"cordonNode": {"name": "n"}}]));
        self.act(delete("claim", "owner"));
        self.act(json!([{"uncordonNode": {"name": "n"}}]));

        self.act(json!([{"updateQuota": {"type": "project", "name": "guest", "quota": {"gpu": {"deserved": 2}}}}]));
        self.act(submit("large", "guest", 2));
        self.wait(20 * MINUTE);
        let node =
            self.state().find_node(self.state().find_cluster("rare").unwrap(), "n").unwrap().id.0;
        for liveness in ["silent", "lost"] {
            self.take(Request::Internal(
                self.command(json!([{"markNode": {"nodeId": node, "liveness": liveness}}])),
            ));
        }
        self.act(json!([{"deleteNode": {"name": "n"}}]));
    }

    fn organization(&mut self) {
        for level in ["rack", "row"] {
            self.act(json!([
                {"applyTopology": {"name": "t", "levels": [level]}},
                {"applyNodePool": {"name": "p", "label": {"key": "k", "value": level}}},
                {"applyAsset": {"type": "environment", "name": "e", "scope": "cluster/rare", "spec": {"image": level}}},
            ]));
        }
        self.act(json!([
            {"applyDepartment": {"name": "d"}},
            {"updateQuota": {"type": "department", "name": "d", "quota": {"gpu": {"deserved": 1}}}},
        ]));
        self.act(json!([{"deleteDepartment": {"name": "d"}}, {"deleteNodePool": {"name": "p"}}, {"deleteTopology": {"name": "t"}}]));
    }

    fn access(&mut self) {
        let provider =
            json!({"name": "idp", "issuer": "https://idp.example", "clientId": "another"});
        let key = self.state().access.sealing_key.to_string();
        let sealed = |purpose| -> Sealed { seal(&key, purpose, "secret").unwrap() };
        self.act(json!([
            {"applyIdentityProvider": provider},
            {"setProviderSecret": {"name": "idp", "secret": sealed(Purpose::ClientSecret)}},
        ]));
        let (login, settings) =
            (new_login(), self.state().access.provider.as_ref().unwrap().settings.clone());
        let vouched = || {
            let claims =
                Claims { subject: "s".into(), groups: vec!["g".into()], ..Claims::default() };
            let refresh_token = Some(sealed(Purpose::RefreshToken));
            let address = Address { verified: Some("ann@example.com".into()), unverified: None };
            Box::new(Vouched { provider: settings.clone(), address, claims, refresh_token })
        };
        self.admit(Admission::SignIn { login: login.clone(), proven: Proven::Sso(vouched()) });
        self.admit(Admission::Recheck { login, vouched: vouched() });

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
        self.wait(MINUTE);
        self.take(Request::Internal(self.command(json!([{"expire": {}}]))));
    }

    fn floods(&mut self) {
        let refused = |_| Request::Client {
            login: new_login(),
            command: Ok(self.command(json!([]))),
            trace_parent: None,
        };
        let failed = |_| Request::Auth {
            origin: Origin { address: "192.0.2.1".into(), ..Origin::default() },
            admission: Box::new(Admission::SignIn {
                login: new_login(),
                proven: Proven::Client { id: None, hash: String::new() },
            }),
        };
        let requests = (0..61).map(refused).chain((0..21).map(failed)).collect();
        self.step(requests);
        self.wait(2 * MINUTE);
    }
}
