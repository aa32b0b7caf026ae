//! Each component says what it is, and the log's version waits for all that read it.

use allot_bus::{
    presence::{announce, this_process},
    service::Bus,
};
use allot_bus_schemas::{Component, ComponentKind, LOG_VERSION, VERSION};
use serde_json::json;
use tokio::sync::watch;

use super::cluster::{Cluster, wait_for};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn status_shows_every_version_and_the_log_is_not_raised_beyond_a_service() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let status = cluster.ask("status");
    assert_eq!(status["logVersion"], LOG_VERSION);
    for part in status["components"].as_array().unwrap() {
        let reads_log = part["kind"] == "control" || part["kind"] == "projections";
        assert_eq!(part["logVersion"], json!(reads_log.then_some(LOG_VERSION)), "{part}");
        let version = part["version"].as_str().unwrap();
        assert!(
            if part["kind"] == "bus" { version.starts_with("2.") } else { version == VERSION },
            "{part}"
        );
    }
    assert_eq!(cluster.ask(&format!("log-version raise {LOG_VERSION}"))["result"], "unchanged");

    let (bus, next) =
        (Bus::connect(&cluster.control_config().bus, "test").await.unwrap(), LOG_VERSION + 1);
    let _alive = [("behind", LOG_VERSION), ("ahead", next)].map(|(name, version)| {
        let component = Component {
            log_version: Some(version),
            ..this_process(ComponentKind::Projections, name)
        };
        let (alive, component) = watch::channel(component);
        tokio::spawn(announce(bus.internal.clone(), component));
        alive
    });
    cluster.pid_of("ahead");
    let raise = || {
        Some(cluster.refusal(&format!("log-version raise {next}")))
            .filter(|own| own.1.contains("behind"))
    };
    let (code, message) = wait_for("the leader to hear of the others", raise);
    assert!(
        code == "conflict" && message.contains("not known to behind, control-1, projections-1;"),
        "{message}"
    );
    assert_eq!(cluster.ask("status")["logVersion"], LOG_VERSION);
}
