//! The log is the only truth: everything else can be rebuilt, and damage to it is found.

use std::fs;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{ApplyProject, Commit, ErrorCode, Reply, action::Kind, subjects::Verb};
use allot_client::new_command;
use allot_commands::writer::{Request, Term, Writer};
use allot_domain::{State, Touched};
use allot_event_log::{
    HASH_HEADER, Log, STREAM, SUBJECT, advance,
    append::{Fenced, append},
    hash,
};
use async_nats::jetstream::message::PublishMessage;
use futures_util::{StreamExt, stream::FuturesUnordered};
use nix::sys::signal::Signal;
use prost::Message;

use super::cluster::{Cluster, TIMEOUT, column, signal};

fn create_project(name: &str) -> allot_bus_schemas::Command {
    new_command([Kind::ApplyProject(ApplyProject {
        name: name.into(),
        create_only: true,
        ..ApplyProject::default()
    })])
}

/// Settled, so that no event follows unasked.
fn cluster_with_a_past() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.ask("project create owner --gpu-quota 1.5 --memory-quota 1Ti");
    cluster.ask("training submit loan -g 2 -- true");
    cluster.reach("Running", "loan");
    cluster.ask("training submit urgent -p owner --gpu-portion-request 0.3 -- true");
    cluster.reach("Running", "urgent -p owner");
    cluster.refusal("project create owner");
    cluster
}

async fn read_state(log: &Log) -> State {
    let (mut state, mut reader, head) =
        (State::default(), log.read_after(0), log.head().await.unwrap());
    while state.head.position < head {
        advance(&mut state, &reader.next().await.unwrap(), &mut Touched::default()).unwrap();
    }
    state
}

#[test]
fn deleting_or_damaging_every_sled_folder_and_snapshot_rebuilds_the_same_state() {
    let mut cluster = cluster_with_a_past();
    let position = cluster.ask("status")["position"].clone();
    let questions = [
        format!("replay --to {position}"),
        format!("history --until {position}"),
        format!("workload list -A --at {position}"),
    ];
    let answers = questions.each_ref().map(|question| cluster.ask(question));
    assert_eq!(answers[0]["matchesLive"], true);

    let projections = cluster.layout.projections();
    let keep = || assert_eq!(fs::read_dir(projections.join("snapshots")).unwrap().count(), 1);
    let damage = || {
        let files = ["snapshots", "audit"]
            .into_iter()
            .flat_map(|folder| fs::read_dir(projections.join(folder)).unwrap());
        for path in files.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
            fs::write(
                &path,
                fs::read(&path).unwrap().iter().map(|byte| byte ^ 1).collect::<Vec<_>>(),
            )
            .unwrap();
        }
    };
    let delete = || fs::remove_dir_all(&projections).unwrap();
    for meddle in [&keep as &dyn Fn(), &damage, &delete] {
        cluster.stop(Signal::SIGTERM);
        meddle();
        cluster.resume();
        assert_eq!(questions.each_ref().map(|question| cluster.ask(question)), answers);
        assert_eq!(cluster.ask("replay")["matchesLive"], true);
    }
}

#[tokio::test]
async fn a_second_writer_is_fenced_whichever_of_the_two_is_stale() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (log, client) = (cluster.log().await, cluster.client().await);
    let rival = |state| {
        Writer::take_over(state, Term { name: "rival", ..Term::default() }, wall_clock()).unwrap()
    };
    let first_commit = |writer: &mut Writer| writer.step(wall_clock(), || None).commit.unwrap();

    let mut stale = rival(read_state(&log).await);
    client.send(&create_project("real")).await.unwrap();
    let commit = first_commit(&mut stale);
    assert_eq!(append(&log, stale.position(), &commit).await, Err(Fenced));

    // Now the rival wins, and the running writer, which still holds the lease, knows nothing of what it wrote.
    let mut winner = rival(read_state(&log).await);
    let commit = first_commit(&mut winner);
    append(&log, winner.position(), &commit).await.unwrap();
    let mut request = Some(Request::Client {
        login: client.login().to_owned(),
        command: Ok(create_project("contested")),
        trace_parent: None,
    });
    let commit = winner.step(wall_clock(), || request.take()).commit.unwrap();
    append(&log, winner.position(), &commit).await.unwrap();
    assert_eq!(
        append(&log, winner.position(), &commit).await,
        Ok(()),
        "a resent commit is recognised as stored"
    );

    // It learns of that only from this command, and does not leave the sender waiting.
    let command = create_project("contested");
    let reply: Reply =
        client.request(Verb::Command, command.encode_to_vec().into(), TIMEOUT).await.unwrap();
    assert_eq!(reply.refusal.unwrap().code(), ErrorCode::Unavailable);
    assert_eq!(client.send(&command).await.unwrap_err().code(), ErrorCode::Conflict);
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "real", "contested"]);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[tokio::test]
async fn a_retried_command_applies_once_even_across_a_new_writer() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (client, command) = (cluster.client().await, create_project("once"));
    let (first, twin) = tokio::join!(client.send(&command), client.send(&command));
    assert_eq!(first, twin);
    signal(cluster.pid_of("control-1"), Signal::SIGKILL);
    assert_eq!(client.send(&command).await, first);
    assert_eq!(column(&cluster.ask("history --entity-name once"), "commandId"), [command.id]);
}

#[tokio::test]
async fn an_altered_commit_is_reported_by_position() {
    let cluster = cluster_with_a_past();
    let log = cluster.log().await;
    let position = cluster.ask("history --entity-name owner")[0]["position"].as_u64().unwrap();
    let mut commits = Vec::new();
    for position in 1..=log.head().await.unwrap() {
        commits.push(log.commit_at(position).await.unwrap().unwrap());
    }
    let mut forged = Commit::decode(commits[position as usize - 1].clone()).unwrap();
    forged.events[0].actor = None;
    let forged = forged.encode_to_vec();

    let services = ["control-1", "projections-1"].map(|name| cluster.pid_of(name));
    // A careless forger leaves the commit's own hash as it was, and a careful one mends it.
    for (stated_hash, complaint) in [
        (hash(&commits[position as usize - 1]), "has been altered or damaged"),
        (hash(&forged), "successor"),
    ] {
        services.into_iter().for_each(|pid| signal(pid, Signal::SIGSTOP));
        log.jetstream.delete_stream(STREAM).await.unwrap();
        log.ensure().await.unwrap();
        for (own, bytes) in (1..).zip(&commits) {
            let (bytes, hash) = if own == position {
                (forged.clone().into(), stated_hash)
            } else {
                (bytes.clone(), hash(bytes))
            };
            let message = PublishMessage::build()
                .payload(bytes)
                .header(HASH_HEADER, hex::encode(hash).as_str());
            log.jetstream.send_publish(SUBJECT, message).await.unwrap().await.unwrap();
        }
        services.into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));

        let (_, message) = cluster.refusal("replay");
        assert!(
            message.contains(&format!("position {position} ")) && message.contains(complaint),
            "{message}"
        );
        assert_eq!(cluster.ask(&format!("replay --to {}", position - 1))["position"], position - 1);
    }
}

#[tokio::test]
async fn a_stream_that_is_set_to_drop_commits_is_refused() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let log = cluster.log().await;
    let mut config = log.jetstream.get_stream(STREAM).await.unwrap().cached_info().config.clone();
    config.max_messages = 1_000;
    log.jetstream.update_stream(config).await.unwrap();
    let (_, message) =
        cluster.refusal("control --name control-2 --config state/config/control.json");
    assert!(message.contains("set to drop messages"), "{message}");
}

#[tokio::test]
async fn a_full_command_queue_answers_busy() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (log, client) = (cluster.log().await, cluster.client().await);
    // The stream stays whole but no longer takes commits, so the writer's next one stays in flight.
    let mut config = log.jetstream.get_stream(STREAM).await.unwrap().cached_info().config.clone();
    config.subjects = vec!["elsewhere".into()];
    log.jetstream.update_stream(config).await.unwrap();
    let patience = std::time::Duration::from_secs(120);
    let request = |number| {
        client.request::<Reply>(
            Verb::Command,
            create_project(&format!("p{number}")).encode_to_vec().into(),
            patience,
        )
    };
    let first_reply =
        (0..6_000).map(request).collect::<FuturesUnordered<_>>().next().await.unwrap().unwrap();
    assert_eq!(first_reply.refusal.unwrap().code(), ErrorCode::Busy);
}
