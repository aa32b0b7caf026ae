//! What each login (the public key of a user, a service account or a node) may do on the bus, how
//! its credentials are renewed, and how the bus serves clients other than the command line.

use std::{fs, path::Path, process::Command, sync::Arc, time::Duration};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    EndCause, ErrorCode, GetAssignments, GetStatus, Named, Placements, PodEnd, PodReport, PodRun,
    RenewCredentials, Reply,
    action::Kind,
    credentials::RENEW_PATH,
    question,
    subjects::{self, Format, Verb},
};
use allot_client::{Client, Config, ConfigFile, fetch_credentials, http, new_command};
use allot_commands::credentials::confined_jwt;
use allot_event_log::{STREAM, SUBJECT};
use async_nats::{ConnectOptions, Event};
use futures_util::StreamExt;
use nkeys::KeyPair;
use prost::Message;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    cluster::{Background, Cluster, column, text},
    tools::{can_run, python_packages},
};

const HOUR_MS: i64 = 3_600_000;

fn agent_config(cluster: &Cluster, node: &str) -> Config {
    ConfigFile::load(&cluster.layout.config(&format!("{node}.json"))).unwrap().config
}

/// A NATS connection that bypasses Allot's client, so that a test can try any subject.
struct RawConnection {
    nats: async_nats::Client,
    server_errors: mpsc::UnboundedReceiver<String>,
}

impl RawConnection {
    async fn open(config: &Config) -> Self {
        let key = Arc::new(config.key().unwrap());
        let sign = move |nonce: Vec<u8>| std::future::ready(Ok(key.sign(&nonce).unwrap()));
        let jwt = fetch_credentials(config).await.unwrap().jwt;
        let (error_sender, server_errors) = mpsc::unbounded_channel();
        let options = ConnectOptions::with_jwt(jwt, sign)
            .custom_inbox_prefix(subjects::inbox_prefix(&config.login().unwrap()))
            .event_callback(move |event| {
                if let Event::ServerError(error) = event {
                    error_sender.send(error.to_string()).ok();
                }
                async {}
            });
        let nats = options.connect(&config.bus).await.unwrap();
        Self { nats, server_errors }
    }

    /// Waits for the server's next error, and returns it in lower case.
    async fn next_error(&mut self) -> String {
        let next = tokio::time::timeout(Duration::from_secs(60), self.server_errors.recv());
        next.await.unwrap().unwrap().to_lowercase()
    }
}

#[tokio::test]
async fn an_agent_can_neither_read_nor_write_another_nodes_subjects_nor_reach_the_stream() {
    let cluster = Cluster::start("--nodes 2");
    let other_login = agent_config(&cluster, "node-2").login().unwrap();
    let mut agent = RawConnection::open(&agent_config(&cluster, "node-1")).await;

    for subject in [
        subjects::placements(&other_login),
        subjects::outbox(&other_login),
        "allot.v1.to.*.placements".into(),
        ">".into(),
        "_INBOX.>".into(),
        SUBJECT.into(),
    ] {
        let _subscription = agent.nats.subscribe(subject.clone()).await.unwrap();
        let error = agent.next_error().await;
        assert!(error.contains("permissions violation for subscription"), "{subject}");
    }

    for subject in [
        subjects::placements(&other_login),
        subjects::request(&other_login, Verb::Command, Format::Protobuf),
        subjects::answer(&other_login, "1"),
        SUBJECT.into(),
        format!("$JS.API.STREAM.INFO.{STREAM}"),
    ] {
        agent.nats.publish(subject.clone(), "x".into()).await.unwrap();
        let error = agent.next_error().await;
        assert!(error.contains("permissions violation for publish"), "{subject}");
    }
}

#[tokio::test]
async fn a_reply_subject_cannot_make_a_service_write_to_another_node_or_to_the_stream() {
    let cluster = Cluster::start("--nodes 2");
    let sender_config = agent_config(&cluster, "node-1");
    let target_config = agent_config(&cluster, "node-2");
    let sender = RawConnection::open(&sender_config).await.nats;
    let target = RawConnection::open(&target_config).await.nats;
    let target_subject = subjects::placements(&target_config.login().unwrap());
    let mut target_messages = target.subscribe(target_subject.clone()).await.unwrap();
    target.flush().await.unwrap();

    for verb in [Verb::Command, Verb::Query, Verb::Heartbeat] {
        let subject = subjects::request(&sender_config.login().unwrap(), verb, Format::Json);
        for reply_to in [target_subject.clone(), SUBJECT.to_owned()] {
            sender.publish_with_reply(subject.clone(), reply_to, "{}".into()).await.unwrap();
        }
        // The answer to an ordinary request shows that the service has received the two messages
        // above.
        sender.request(subject, "{}".into()).await.unwrap();
    }

    // The first message that reaches the target is a real placement, and the log is intact.
    cluster.ask("node cordon node-1");
    cluster.submit("w", "true");
    let first_message = target_messages.next().await.unwrap();
    let placements = Placements::decode(first_message.payload).unwrap();
    assert_eq!(placements.changed[0].workload, "w");
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[tokio::test]
async fn an_agent_can_report_only_its_own_pods_and_only_until_its_node_is_deleted() {
    let cluster = Cluster::start("--nodes 2");
    let workload_id = cluster.submit("w -g 1", "exec sleep 600")["id"].as_u64().unwrap();
    assert_eq!(cluster.wait_for_phase("Running", "w")["pods"][0]["node"], "node-1");
    let config = agent_config(&cluster, "node-2");
    let agent = Client::connect(config.clone()).await.unwrap();

    // A report of the pod's exit is ignored from another node, and refused from the administrator.
    let end = PodEnd { cause: EndCause::Exited.into(), exit_code: Some(0), ..PodEnd::default() };
    let report = PodReport {
        run: Some(PodRun { workload_id, index: 0, attempt: 1 }),
        started: true,
        end: Some(end),
        ..PodReport::default()
    };
    let report = new_command([Kind::ReportPod(report)]);
    agent.send(&report).await.unwrap();
    assert_eq!(cluster.ask("workload describe w")["phase"], "Running");
    let refusal = cluster.client().await.send(&report).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Forbidden);

    // The agent sees only its own pods, and can neither drain a node nor read the cluster's status.
    let get_assignments = || agent.ask_all(question::Kind::Assignments(GetAssignments {}));
    assert_eq!(get_assignments().await.unwrap().assignments, []);
    let drain = new_command([Kind::DrainNode(Named { name: "node-1".into() })]);
    assert_eq!(agent.send(&drain).await.unwrap_err().code(), ErrorCode::Forbidden);
    let refusal = agent.ask_all(question::Kind::Status(GetStatus {})).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Forbidden);
    let refused_subjects = column(&cluster.ask("history --result failed"), "subject");
    assert_eq!(refused_subjects, ["admin", "node-2", "node-2"]);

    cluster.ask("node delete node-2");
    assert_eq!(get_assignments().await.unwrap_err().code(), ErrorCode::Unauthenticated);
    assert_eq!(fetch_credentials(&config).await.unwrap_err().code(), ErrorCode::Unauthenticated);
}

#[tokio::test]
async fn expired_credentials_are_renewed_automatically_and_saved() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let account_key = KeyPair::from_seed(&cluster.control_config().clients_account).unwrap();
    let mut file = cluster.admin();
    let login = file.config.login().unwrap();
    let expired_jwt =
        confined_jwt(&account_key, &login, &login, Some(wall_clock() - HOUR_MS)).unwrap();

    // In the second case the client believes that its JWT is still valid, as it would on a machine
    // whose clock is behind.
    for believed_expiry in [wall_clock() - HOUR_MS, wall_clock() + HOUR_MS] {
        file.config.jwt = Some(expired_jwt.clone());
        file.config.expires_at = Some(believed_expiry);
        file.save().unwrap();
        cluster.ask("status");
        assert_ne!(cluster.admin().config.jwt.unwrap(), expired_jwt);
    }
}

#[test]
fn the_gateway_renews_credentials_only_for_the_holder_of_a_known_key() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let admin = cluster.admin().config;
    let admin_login = admin.login().unwrap();
    let admin_key = admin.key().unwrap();
    let unknown_key = KeyPair::new_user();
    let url = format!("{}{RENEW_PATH}", admin.url);

    // Both closures return the HTTP status.
    let post = |body: String| {
        let agent = http::agent_for(&url, Duration::from_secs(60));
        let request = agent.post(&url).content_type("application/json");
        let request = request.config().http_status_as_error(false).build();
        request.send(body).unwrap().status().as_u16()
    };
    let renew = |login: &str, key: &KeyPair, time| {
        let mut request =
            RenewCredentials { login: login.to_owned(), time, ..RenewCredentials::default() };
        request.signature = key.sign(request.signed_text().as_bytes()).unwrap();
        post(json!(request).to_string())
    };

    assert_eq!(renew(&admin_login, &admin_key, wall_clock()), 200);
    assert_eq!(renew(&admin_login, &unknown_key, wall_clock()), 401);
    assert_eq!(renew(&unknown_key.public_key(), &unknown_key, wall_clock()), 401);
    assert_eq!(renew(&admin_login, &admin_key, wall_clock() - HOUR_MS), 401);
    assert_eq!(post("{".into()), 400);
    assert_eq!(post(json!({"login": "x".repeat(9_000)}).to_string()), 413);
}

#[tokio::test]
async fn malformed_commands_are_refused_with_the_cause_and_their_payload_stays_out_of_the_log() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let client = cluster.client().await;
    let send = async |format, payload: Vec<u8>| {
        let subject = subjects::request(client.login(), Verb::Command, format);
        client.nats().request(subject, payload.into()).await.unwrap().payload
    };

    // The word `hunter2` stands for a secret that the sender has included by mistake.
    let new_id = || uuid::Uuid::now_v7().to_string();
    let old_id = "017f22e2-79b0-7cc3-98c4-dc0c0c07398f";
    let valid_action = json!({"applyProject": {"name": "p"}});
    let misspelled_field = json!({"applyProject": {"nmae": "hunter2"}});
    let unknown_project = json!({
        "submitWorkload": {"name": "w", "project": "nowhere", "spec": {"command": "echo hunter2"}},
    });
    for (command, cause) in [
        (json!("hunter2"), "not a valid Command"),
        (json!({"id": new_id(), "actions": [misspelled_field]}), "nmae"),
        (json!({"id": new_id(), "actions": []}), "no actions"),
        (json!({"id": "1", "actions": [valid_action]}), "UUIDv7"),
        (json!({"id": old_id, "actions": [valid_action]}), "old"),
        (json!({"id": new_id(), "actions": [unknown_project]}), "nowhere"),
    ] {
        let reply = send(Format::Json, command.to_string().into()).await;
        let reply: Value = serde_json::from_slice(&reply).unwrap();
        assert!(reply["refusal"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }

    // A newer client might send a field that this version does not know. These bytes are field 127.
    let cordon = new_command([Kind::CordonNode(Named { name: "node-1".into() })]);
    let mut with_unknown_field = cordon.encode_to_vec();
    with_unknown_field.extend([0xf8, 0x07, 1]);
    let reply = Reply::decode(send(Format::Protobuf, with_unknown_field).await).unwrap();
    assert!(reply.refusal.unwrap().message.contains("does not know"));

    // The log records all seven refusals, but no secret.
    let history = cluster.ask("history --result failed --events");
    assert_eq!(history.as_array().unwrap().len(), 7);
    let log = cluster.log().await;
    for position in 1..=log.head().await.unwrap() {
        let commit = text(&log.commit_at(position).await.unwrap().unwrap());
        assert!(!commit.contains("hunter2"));
        assert!(!commit.contains(&cluster.admin().config.seed));
    }
}

#[test]
fn a_manually_enrolled_agent_joins_and_runs_host_processes_only_if_told_to() {
    let cluster = Cluster::start("--nodes 1 --gpus 0");
    cluster.ask("node enroll extra --config extra.json");
    let start_agent = |flags: &str| {
        let line = format!("agent --config extra.json --dir extra --simulate-gpus 2 {flags}");
        Background(cluster.command(&line).spawn().unwrap())
    };

    {
        let _agent = start_agent("");
        cluster.pid_of("extra");
        assert_eq!(cluster.ask("training submit w -g 2 -- true")["reason"]["code"], "never-fits");
    }

    let _agent = start_agent("--host-processes");
    assert_eq!(cluster.wait_for_phase("Completed", "w")["pods"][0]["node"], "extra");
}

/// The first run of this test installs `nats-py` under `target`.
#[test]
fn the_python_example_submits_a_job_and_follows_its_events() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples");
    if !can_run("the Python example", &["python3 -m pip --version"]) {
        return;
    }
    let requirements = fs::read_to_string(examples.join("requirements.txt")).unwrap();
    let packages = python_packages("python", &requirements.lines().collect::<Vec<_>>());

    let cluster = Cluster::start("--nodes 1");
    let connection_details = cluster.print("bus credentials --file me.creds -o json");
    fs::write(cluster.path("bus.json"), connection_details).unwrap();
    let output = Command::new("python3")
        .env("PYTHONPATH", packages)
        .arg(examples.join("submit.py"))
        .arg(cluster.path("bus.json"))
        .args(["from-python", "echo", "hello"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));

    // The example prints a line for each event, whose second word is the event's type.
    let stdout = text(&output.stdout);
    let event_types: Vec<_> =
        stdout.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(
        event_types,
        ["workload-submitted", "workload-placed", "pod-started", "pod-ended", "workload-completed"]
    );
    assert_eq!(cluster.print("workload logs from-python"), "hello\n");
    assert_eq!(cluster.ask("workload describe from-python")["createdBy"], "admin");
}
