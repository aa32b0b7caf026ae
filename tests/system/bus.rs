//! What each login can and cannot do on the bus, and other programs as its clients.

use std::{fs, path::Path, process::Command, time::Duration};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    EndCause, ErrorCode, GetAssignments, GetStatus, Named, PodEnd, PodReport, PodRun,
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

use super::cluster::{Cluster, column, text};

fn agent_config(cluster: &Cluster, node: &str) -> Config {
    ConfigFile::load(&cluster.layout.config(&format!("{node}.json"))).unwrap().config
}

/// A plain NATS connection, and the errors that the server sends it.
async fn connect_plainly(config: &Config) -> (async_nats::Client, mpsc::UnboundedReceiver<String>) {
    let (errors, received) = mpsc::unbounded_channel();
    let key = std::sync::Arc::new(config.key().unwrap());
    let sign = move |nonce: Vec<u8>| std::future::ready(Ok(key.sign(&nonce).unwrap()));
    let options = ConnectOptions::with_jwt(fetch_credentials(config).await.unwrap().jwt, sign)
        .event_callback(move |event| {
            if let Event::ServerError(error) = event {
                errors.send(error.to_string()).ok();
            }
            async {}
        });
    (
        options
            .custom_inbox_prefix(subjects::inbox_prefix(&config.login().unwrap()))
            .connect(&config.bus)
            .await
            .unwrap(),
        received,
    )
}

async fn next_error(errors: &mut mpsc::UnboundedReceiver<String>) -> String {
    tokio::time::timeout(Duration::from_secs(60), errors.recv())
        .await
        .unwrap()
        .unwrap()
        .to_lowercase()
}

#[tokio::test]
async fn an_agent_can_neither_read_nor_write_another_nodes_subjects_nor_reach_the_stream() {
    let cluster = Cluster::start("--nodes 2");
    let other = agent_config(&cluster, "node-2").login().unwrap();
    let (agent, mut errors) = connect_plainly(&agent_config(&cluster, "node-1")).await;

    for subject in [
        subjects::placements(&other),
        subjects::outbox(&other),
        "allot.v1.to.*.placements".into(),
        ">".into(),
        "_INBOX.>".into(),
        SUBJECT.into(),
    ] {
        let _subscription = agent.subscribe(subject.clone()).await.unwrap();
        assert!(
            next_error(&mut errors).await.contains("permissions violation for subscription"),
            "{subject}"
        );
    }
    let as_other = subjects::request(&other, Verb::Command, Format::Protobuf);
    for subject in [
        subjects::placements(&other),
        as_other,
        subjects::answer(&other, "1"),
        SUBJECT.into(),
        format!("$JS.API.STREAM.INFO.{STREAM}"),
    ] {
        agent.publish(subject.clone(), "x".into()).await.unwrap();
        assert!(
            next_error(&mut errors).await.contains("permissions violation for publish"),
            "{subject}"
        );
    }
}

#[tokio::test]
async fn a_reply_subject_cannot_make_a_service_write_to_another_node_or_to_the_stream() {
    let cluster = Cluster::start("--nodes 2");
    let [own, other] = ["node-1", "node-2"].map(|node| agent_config(&cluster, node));
    let ((agent, _), (victim, _)) = (connect_plainly(&own).await, connect_plainly(&other).await);
    let feed = subjects::placements(&other.login().unwrap());
    let mut overheard = victim.subscribe(feed.clone()).await.unwrap();
    victim.flush().await.unwrap();

    for verb in [Verb::Command, Verb::Query, Verb::Heartbeat] {
        let subject = subjects::request(&own.login().unwrap(), verb, Format::Json);
        for reply in [feed.clone(), SUBJECT.to_owned()] {
            agent.publish_with_reply(subject.clone(), reply, "{}".into()).await.unwrap();
        }
        agent.request(subject, "{}".into()).await.unwrap();
    }
    cluster.ask("node cordon node-1");
    cluster.submit("w", "true");
    let first =
        allot_bus_schemas::Placements::decode(overheard.next().await.unwrap().payload).unwrap();
    assert_eq!(first.changed[0].workload, "w");
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[tokio::test]
async fn an_agent_speaks_only_for_its_own_pods_and_only_until_it_is_removed() {
    let cluster = Cluster::start("--nodes 2");
    let id = cluster.submit("w -g 1", "exec sleep 600")["id"].as_u64().unwrap();
    assert_eq!(cluster.reach("Running", "w")["pods"][0]["node"], "node-1");
    let config = agent_config(&cluster, "node-2");
    let agent = Client::connect(config.clone()).await.unwrap();

    let end = PodEnd { cause: EndCause::Exited.into(), exit_code: Some(0), ..PodEnd::default() };
    let report = PodReport {
        run: Some(PodRun { workload_id: id, index: 0, attempt: 1 }),
        started: true,
        end: Some(end),
        ..PodReport::default()
    };
    let report = new_command([Kind::ReportPod(report)]);
    agent.send(&report).await.unwrap();
    assert_eq!(cluster.ask("workload describe w")["phase"], "Running");
    assert_eq!(
        cluster.client().await.send(&report).await.unwrap_err().code(),
        ErrorCode::Forbidden
    );

    let own_pods = || agent.ask_all(question::Kind::Assignments(GetAssignments {}));
    assert_eq!(own_pods().await.unwrap().assignments, []);
    let drain = new_command([Kind::DrainNode(Named { name: "node-1".into() })]);
    assert_eq!(agent.send(&drain).await.unwrap_err().code(), ErrorCode::Forbidden);
    assert_eq!(
        agent.ask_all(question::Kind::Status(GetStatus {})).await.unwrap_err().code(),
        ErrorCode::Forbidden
    );
    assert_eq!(
        column(&cluster.ask("history --result failed"), "subject"),
        ["admin", "node-2", "node-2"]
    );

    cluster.ask("node delete node-2");
    assert_eq!(own_pods().await.unwrap_err().code(), ErrorCode::Unauthenticated);
    assert_eq!(fetch_credentials(&config).await.unwrap_err().code(), ErrorCode::Unauthenticated);
}

#[tokio::test]
async fn expired_credentials_are_renewed_unasked_and_saved() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let account = KeyPair::from_seed(&cluster.control_config().clients_account).unwrap();
    let mut file = cluster.admin();
    let login = file.config.login().unwrap();
    let expired = confined_jwt(&account, &login, &login, Some(wall_clock() - 3_600_000)).unwrap();
    // The second file is wrong about its JWT, as it would be on a machine whose clock is behind.
    for believed_end in [wall_clock() - 3_600_000, wall_clock() + 3_600_000] {
        (file.config.jwt, file.config.expires_at) = (Some(expired.clone()), Some(believed_end));
        file.save().unwrap();
        cluster.ask("status");
        assert_ne!(cluster.admin().config.jwt.unwrap(), expired);
    }
}

#[test]
fn the_gateway_renews_only_for_the_holder_of_a_known_key() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (admin, stranger) = (cluster.admin().config, KeyPair::new_user());
    let url = format!("{}{RENEW_PATH}", admin.url);
    let post = |body: String| {
        let request = http::agent_for(&url, Duration::from_secs(60))
            .post(&url)
            .content_type("application/json");
        request.config().http_status_as_error(false).build().send(body).unwrap().status().as_u16()
    };
    let signed = |login: String, key: &KeyPair, time| {
        let mut request = RenewCredentials { login, time, ..RenewCredentials::default() };
        request.signature = key.sign(request.signed_text().as_bytes()).unwrap();
        post(json!(request).to_string())
    };
    assert_eq!(signed(admin.login().unwrap(), &admin.key().unwrap(), wall_clock()), 200);
    assert_eq!(signed(admin.login().unwrap(), &stranger, wall_clock()), 401);
    assert_eq!(signed(stranger.public_key(), &stranger, wall_clock()), 401);
    assert_eq!(
        signed(admin.login().unwrap(), &admin.key().unwrap(), wall_clock() - 3_600_000),
        401
    );
    assert_eq!(
        [post("{".into()), post(json!({"login": "x".repeat(9_000)}).to_string())],
        [400, 413]
    );
}

#[tokio::test]
async fn malformed_commands_are_refused_with_the_cause_and_their_payload_stays_out_of_the_log() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let client = cluster.client().await;
    let send = async |format, payload: Vec<u8>| {
        client
            .nats()
            .request(subjects::request(client.login(), Verb::Command, format), payload.into())
            .await
            .unwrap()
            .payload
    };
    let id = || uuid::Uuid::now_v7().to_string();
    let project = json!([{"applyProject": {"name": "p"}}]);
    for (command, cause) in [
        (json!("hunter2"), "not a valid Command"),
        (json!({"id": id(), "actions": [{"applyProject": {"nmae": "hunter2"}}]}), "nmae"),
        (json!({"id": id(), "actions": []}), "no actions"),
        (json!({"id": "1", "actions": project}), "UUIDv7"),
        (json!({"id": "017f22e2-79b0-7cc3-98c4-dc0c0c07398f", "actions": project}), "old"),
        (
            json!({"id": id(), "actions": [{"submitWorkload": {"name": "w", "project": "nowhere", "spec": {"command": "echo hunter2"}}}]}),
            "nowhere",
        ),
    ] {
        let reply: Value =
            serde_json::from_slice(&send(Format::Json, command.to_string().into()).await).unwrap();
        assert!(reply["refusal"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    let from_the_future = [
        new_command([Kind::CordonNode(Named { name: "node-1".into() })]).encode_to_vec(),
        vec![0xf8, 0x07, 1],
    ]
    .concat();
    let reply = Reply::decode(send(Format::Protobuf, from_the_future).await).unwrap();
    assert!(reply.refusal.unwrap().message.contains("does not know"));

    let history = cluster.ask("history --result failed --events");
    assert_eq!(history.as_array().unwrap().len(), 7);
    let log = cluster.log().await;
    for position in 1..=log.head().await.unwrap() {
        let stored = text(&log.commit_at(position).await.unwrap().unwrap());
        assert!(!stored.contains("hunter2") && !stored.contains(&cluster.admin().config.seed));
    }
}

#[test]
fn an_agent_that_was_enrolled_by_hand_joins_and_runs_only_what_it_was_allowed() {
    let cluster = Cluster::start("--nodes 1 --gpus 0");
    cluster.ask("node enroll extra --config extra.json");
    let agent = |flags: &str| {
        super::cluster::Background(
            cluster
                .command(&format!(
                    "agent --config extra.json --dir extra --simulate-gpus 2 {flags}"
                ))
                .spawn()
                .unwrap(),
        )
    };
    let idle = agent("");
    cluster.pid_of("extra");
    assert_eq!(cluster.ask("training submit w -g 2 -- true")["reason"]["code"], "never-fits");
    drop(idle);
    let _willing = agent("--host-processes");
    assert_eq!(cluster.reach("Completed", "w")["pods"][0]["node"], "extra");
}

/// Installs `nats-py` under `target`, once.
#[test]
fn the_python_example_submits_a_job_and_follows_its_events() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples");
    if !super::tools::all_work("the Python example", &["python3 -m pip --version"]) {
        return;
    }
    let requirements = fs::read_to_string(examples.join("requirements.txt")).unwrap();
    let packages =
        super::tools::python_packages("python", &requirements.lines().collect::<Vec<_>>());

    let cluster = Cluster::start("--nodes 1");
    fs::write(cluster.path("bus.json"), cluster.print("bus credentials --file me.creds -o json"))
        .unwrap();
    let done = Command::new("python3")
        .env("PYTHONPATH", packages)
        .arg(examples.join("submit.py"))
        .arg(cluster.path("bus.json"))
        .args(["from-python", "echo", "hello"])
        .output()
        .unwrap();
    assert!(done.status.success(), "{}", text(&done.stderr));
    let types: Vec<_> = text(&done.stdout)
        .lines()
        .map(|line| line.split_whitespace().nth(1).unwrap().to_owned())
        .collect();
    assert_eq!(
        types,
        ["workload-submitted", "workload-placed", "pod-started", "pod-ended", "workload-completed"]
    );
    assert_eq!(cluster.print("workload logs from-python"), "hello\n");
    assert_eq!(cluster.ask("workload describe from-python")["createdBy"], "admin");
}
