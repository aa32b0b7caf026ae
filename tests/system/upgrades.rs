//! Each component reports its version, and the log's version cannot be raised until every service
//! that reads the log supports the new one.

use allot_bus::{
    presence::{announce, this_process},
    service::Bus,
};
use allot_bus_schemas::{Component, ComponentKind, LOG_VERSION, VERSION};
use serde_json::json;
use tokio::sync::watch;

use super::cluster::{Cluster, wait_for};

/// Announces a projections service that does not exist, with this name and supported log version.
/// The caller keeps the returned sender for as long as the service should seem to be alive.
fn announce_fake_service(bus: &Bus, name: &str, log_version: u32) -> watch::Sender<Component> {
    let component = Component {
        log_version: Some(log_version),
        ..this_process(ComponentKind::Projections, name)
    };
    let (sender, receiver) = watch::channel(component);
    tokio::spawn(announce(bus.internal.clone(), receiver));
    sender
}

/// The announcements need a worker thread, because the test's own thread blocks on commands.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn status_shows_every_version_and_the_log_version_cannot_exceed_what_a_service_supports() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let status = cluster.ask("status");
    assert_eq!(status["logVersion"], LOG_VERSION);
    for component in status["components"].as_array().unwrap() {
        let kind = &component["kind"];
        let reads_log = kind == "control" || kind == "projections";
        let expected_log_version = if reads_log { json!(LOG_VERSION) } else { json!(null) };
        assert_eq!(component["logVersion"], expected_log_version, "{component}");

        let version = component["version"].as_str().unwrap();
        if kind == "bus" {
            assert!(version.starts_with("2."), "{component}");
        } else {
            assert_eq!(version, VERSION, "{component}");
        }
    }
    assert_eq!(cluster.ask(&format!("log-version raise {LOG_VERSION}"))["result"], "unchanged");

    // A refusal to raise the version names every service that is behind, and no other.
    let bus = Bus::connect(&cluster.control_config().bus, "test").await.unwrap();
    let next_version = LOG_VERSION + 1;
    let _behind = announce_fake_service(&bus, "behind", LOG_VERSION);
    let _ahead = announce_fake_service(&bus, "ahead", next_version);
    cluster.pid_of("ahead");
    let (code, message) = wait_for("the leader to hear of the others", || {
        let (code, message) = cluster.refusal(&format!("log-version raise {next_version}"));
        if message.contains("behind") { Some((code, message)) } else { None }
    });
    assert_eq!(code, "conflict", "{message}");
    assert!(message.contains("not known to behind, control-1, projections-1;"), "{message}");
    assert_eq!(cluster.ask("status")["logVersion"], LOG_VERSION);
}
