//! The event log is the only source of truth. Everything else can be rebuilt from it, only one
//! writer can append to it, and damage to it is detected.

use std::{fs, path::Path, time::Duration};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    ApplyProject, Command, Commit, ErrorCode, Reply, action::Kind, subjects::Verb,
};
use allot_client::new_command;
use allot_commands::writer::{Request, Term, Writer};
use allot_domain::{State, Touched};
use allot_event_log::{
    HASH_HEADER, Log, STREAM, SUBJECT, advance,
    append::{Fenced, append},
    hash,
};
use async_nats::jetstream::{message::PublishMessage, stream};
use futures_util::{StreamExt, stream::FuturesUnordered};
use nix::sys::signal::Signal;
use prost::Message;

use super::cluster::{Cluster, TIMEOUT, column, signal};

/// Builds a command that creates a project, and is refused if the project exists.
pub fn create_project(name: &str) -> Command {
    let project = ApplyProject { name: name.into(), create_only: true, ..ApplyProject::default() };
    new_command([Kind::ApplyProject(project)])
}

/// Starts a cluster whose log holds a preemption and a refusal. The cluster is then at rest, so it
/// writes no further event unless the test sends a command.
fn cluster_with_history() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.ask("project create owner --gpu-quota 1.5 --memory-quota 1Ti");
    cluster.ask("training submit loan -g 2 -- true");
    cluster.wait_for_phase("Running", "loan");
    cluster.ask("training submit urgent -p owner --gpu-portion-request 0.3 -- true");
    cluster.wait_for_phase("Running", "urgent -p owner");
    cluster.refusal("project create owner");
    cluster
}

/// Replays the whole log, and returns a second writer that starts from the resulting state.
async fn rival_writer(log: &Log) -> Writer {
    let mut state = State::default();
    let mut reader = log.read_after(0);
    let head = log.head().await.unwrap();
    while state.head.position < head {
        let commit = reader.next().await.unwrap();
        advance(&mut state, &commit, &mut Touched::default()).unwrap();
    }
    Writer::take_over(state, Term { name: "rival", ..Term::default() }, wall_clock()).unwrap()
}

async fn stream_config(log: &Log) -> stream::Config {
    let stream = log.jetstream.get_stream(STREAM).await.unwrap();
    stream.cached_info().config.clone()
}

/// Flips one bit in every byte of each file that is directly in the folder.
fn damage_files_in(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_file() {
            let damaged: Vec<_> = fs::read(&path).unwrap().iter().map(|byte| byte ^ 1).collect();
            fs::write(&path, damaged).unwrap();
        }
    }
}

#[test]
fn deleting_or_damaging_the_snapshots_and_the_audit_index_rebuilds_the_same_state() {
    let mut cluster = cluster_with_history();
    let position = cluster.ask("status")["position"].clone();
    let queries = [
        format!("replay --to {position}"),
        format!("history --until {position}"),
        format!("workload list -A --at {position}"),
    ];
    let answers = queries.each_ref().map(|query| cluster.ask(query));
    assert_eq!(answers[0]["matchesLive"], true);

    let projections = cluster.layout.projections();
    let mut restart_and_compare = |while_stopped: &dyn Fn()| {
        cluster.stop(Signal::SIGTERM);
        while_stopped();
        cluster.resume();
        assert_eq!(queries.each_ref().map(|query| cluster.ask(query)), answers);
        assert_eq!(cluster.ask("replay")["matchesLive"], true);
    };

    // The first restart has an intact snapshot.
    restart_and_compare(&|| {
        assert_eq!(fs::read_dir(projections.join("snapshots")).unwrap().count(), 1);
    });
    restart_and_compare(&|| {
        damage_files_in(&projections.join("snapshots"));
        damage_files_in(&projections.join("audit"));
    });
    restart_and_compare(&|| fs::remove_dir_all(&projections).unwrap());
}

#[tokio::test]
async fn whichever_of_two_writers_is_stale_is_fenced() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let log = cluster.log().await;
    let client = cluster.client().await;
    let first_commit = |writer: &mut Writer| writer.step(wall_clock(), || None).commit.unwrap();

    // The cluster's writer commits after this rival has read the log, so the rival is fenced: the
    // log refuses its commit.
    let mut stale = rival_writer(&log).await;
    client.send(&create_project("real")).await.unwrap();
    let commit = first_commit(&mut stale);
    assert_eq!(append(&log, stale.position(), &commit).await, Err(Fenced));

    // This rival commits first. The cluster's writer still holds the lease, and does not notice.
    let mut winner = rival_writer(&log).await;
    let commit = first_commit(&mut winner);
    append(&log, winner.position(), &commit).await.unwrap();
    let mut request = Some(Request::Client {
        login: client.login().to_owned(),
        command: Ok(create_project("contested")),
        trace_parent: None,
    });
    let commit = winner.step(wall_clock(), || request.take()).commit.unwrap();
    append(&log, winner.position(), &commit).await.unwrap();
    let resent = append(&log, winner.position(), &commit).await;
    assert_eq!(resent, Ok(()), "a resent commit is recognised as stored");

    // The cluster's writer learns that it is stale only when it tries to commit this command. It
    // still answers the sender, with `Unavailable`, and the retry is decided on the state that
    // includes the rival's commits.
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
    let client = cluster.client().await;
    let command = create_project("once");
    let (first_reply, second_reply) = tokio::join!(client.send(&command), client.send(&command));
    assert_eq!(first_reply, second_reply);

    signal(cluster.pid_of("control-1"), Signal::SIGKILL);
    assert_eq!(client.send(&command).await, first_reply);
    assert_eq!(column(&cluster.ask("history --entity-name once"), "commandId"), [command.id]);
}

#[tokio::test]
async fn an_altered_commit_is_reported_by_position() {
    let cluster = cluster_with_history();
    let log = cluster.log().await;
    let forged_position =
        cluster.ask("history --entity-name owner")[0]["position"].as_u64().unwrap();
    let mut commits = Vec::new();
    for position in 1..=log.head().await.unwrap() {
        commits.push(log.commit_at(position).await.unwrap().unwrap());
    }

    // The forgery hides who created the project.
    let original = &commits[forged_position as usize - 1];
    let mut forged = Commit::decode(original.clone()).unwrap();
    forged.events[0].actor = None;
    let forged = forged.encode_to_vec();

    let services = ["control-1", "projections-1"].map(|name| cluster.pid_of(name));
    // With its original hash in the header, the forged commit itself fails the check. With a
    // corrected hash, it no longer matches the hash that the next commit records for it.
    let cases = [(hash(original), "has been altered or damaged"), (hash(&forged), "successor")];
    for (forged_header_hash, expected_error) in cases {
        // The services are frozen while the test rewrites the log.
        for pid in services {
            signal(pid, Signal::SIGSTOP);
        }
        log.jetstream.delete_stream(STREAM).await.unwrap();
        log.ensure().await.unwrap();
        for (position, commit) in (1..).zip(&commits) {
            let (payload, header_hash) = if position == forged_position {
                (forged.clone().into(), forged_header_hash)
            } else {
                (commit.clone(), hash(commit))
            };
            let message = PublishMessage::build()
                .payload(payload)
                .header(HASH_HEADER, hex::encode(header_hash).as_str());
            let acknowledgement = log.jetstream.send_publish(SUBJECT, message).await.unwrap();
            acknowledgement.await.unwrap();
        }
        for pid in services {
            signal(pid, Signal::SIGCONT);
        }

        let (_, message) = cluster.refusal("replay");
        assert!(message.contains(&format!("position {forged_position} ")), "{message}");
        assert!(message.contains(expected_error), "{message}");
        let last_intact = forged_position - 1;
        assert_eq!(cluster.ask(&format!("replay --to {last_intact}"))["position"], last_intact);
    }
}

#[tokio::test]
async fn a_stream_that_is_set_to_drop_commits_is_refused() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let log = cluster.log().await;
    let mut config = stream_config(&log).await;
    config.max_messages = 1_000;
    log.jetstream.update_stream(config).await.unwrap();

    let (_, message) =
        cluster.refusal("control --name control-2 --config state/config/control.json");
    assert!(message.contains("set to drop messages"), "{message}");
}

#[tokio::test]
async fn a_full_command_queue_answers_busy() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let log = cluster.log().await;
    let client = cluster.client().await;
    // With another subject, the stream keeps its commits but takes no new ones. The writer's next
    // commit therefore stays in flight, and commands queue up behind it.
    let mut config = stream_config(&log).await;
    config.subjects = vec!["elsewhere".into()];
    log.jetstream.update_stream(config).await.unwrap();

    let timeout = Duration::from_secs(120);
    let send = |number| {
        let payload = create_project(&format!("p{number}")).encode_to_vec();
        client.request::<Reply>(Verb::Command, payload.into(), timeout)
    };
    let first_reply = {
        let mut replies: FuturesUnordered<_> = (0..6_000).map(send).collect();
        replies.next().await.unwrap().unwrap()
    };
    assert_eq!(first_reply.refusal.unwrap().code(), ErrorCode::Busy);
}
