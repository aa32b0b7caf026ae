//! Choosing a `nats-server`, and fetching the makers' release from a mirror on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use allot_bus::service::SUPPORTED_SERVER;
use allot_deploy::nats_server::{self, release::Archive};
use allot_event_log::hash;
use axum::{Router, extract, routing::get};
use flate2::{Compression, write::GzEncoder};
use tokio::runtime::Runtime;

use super::cluster::{ALLOT, Cluster, text, wait_until};

/// Serves a working server under every name, with a `SHA256SUMS` that agrees. It is not the makers' archive.
struct Mirror {
    url: String,
    sha256: String,
    _runtime: Runtime,
}

impl Mirror {
    fn start() -> Self {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
        archive.append_path_with_name(nats_server::find().unwrap(), "release/nats-server").unwrap();
        let archive = archive.into_inner().unwrap().finish().unwrap();
        let sha256 = hex::encode(hash(&archive));
        let sums = format!("{sha256}  {}\n", Archive::for_this_machine().unwrap().name);
        let serve =
            async move |extract::Path((_, file)): extract::Path<(String, String)>| match file
                .as_str()
            {
                "SHA256SUMS" => sums.into_bytes(),
                _ => archive,
            };
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(
            axum::serve(listener, Router::new().route("/{version}/{file}", get(serve)))
                .into_future(),
        );
        Self { url, sha256, _runtime: runtime }
    }

    /// Runs `allot bus server` on a machine that has no server outside this cache.
    fn find_server(&self, cache: &Path) -> Output {
        let mut command = Command::new(ALLOT);
        command
            .args(["bus", "server"])
            .env_clear()
            .env("XDG_CACHE_HOME", cache)
            .env("ALLOT_NATS_RELEASES", &self.url);
        command.output().unwrap()
    }
}

/// Writes a program that only tells this version.
fn server_of_version(folder: &Path, version: &str) -> PathBuf {
    fs::create_dir_all(folder).unwrap();
    let server = folder.join("nats-server");
    // Written by a child, since a file that this process holds open while another test forks cannot be run.
    let write = r#"printf '#!/bin/sh\necho nats-server: v%s\n' "$1" > "$0"; chmod +x "$0""#;
    assert!(
        Command::new("sh")
            .args(["-c", write])
            .arg(&server)
            .arg(version)
            .status()
            .unwrap()
            .success()
    );
    server
}

#[test]
fn the_tests_run_on_a_supported_server() {
    assert!(nats_server::version_of(&nats_server::find().unwrap()).unwrap() >= SUPPORTED_SERVER);
}

#[test]
fn a_release_with_the_expected_digest_is_unpacked() {
    let mirror = Mirror::start();
    let work = tempfile::tempdir().unwrap();
    let archive = Archive { sha256: mirror.sha256.clone(), ..Archive::for_this_machine().unwrap() };
    let fetched = archive.download(&mirror.url, work.path()).unwrap();
    assert!(fs::read(fetched).unwrap() == fs::read(nats_server::find().unwrap()).unwrap());
}

#[test]
fn a_mirror_cannot_vouch_for_its_own_archive() {
    let cache = tempfile::tempdir().unwrap();
    let done = Mirror::start().find_server(cache.path());
    let said = text(&done.stderr);
    assert!(done.status.code() == Some(1) && said.contains("is not the makers' file"), "{said}");
    assert!(!cache.path().join("allot/nats-server").exists());
}

#[test]
fn an_older_cached_server_is_used_only_if_it_cannot_be_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let old = server_of_version(&cache.path().join("allot"), "2.10.27");
    let done = Mirror::start().find_server(cache.path());
    let said = text(&done.stderr);
    assert!(
        said.contains("fetching nats-server") && said.contains("using the unsupported"),
        "{said}"
    );
    assert_eq!(text(&done.stdout).trim(), old.to_str().unwrap());
}

#[test]
fn a_server_that_is_too_old_is_refused_by_its_version() {
    let folder = tempfile::tempdir().unwrap();
    let old = server_of_version(folder.path(), "2.9.10");
    let done = Command::new(ALLOT).arg("demo").env("ALLOT_NATS_SERVER", old).output().unwrap();
    assert!(
        done.status.code() == Some(1)
            && text(&done.stderr).contains("is version 2.9.10, and Allot needs 2.15.0")
    );
}

#[test]
fn an_unsupported_server_is_named_at_the_start_and_in_the_status() {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("nats-server");
    let server = nats_server::find().unwrap();
    let version = nats_server::version_of(&server).unwrap();
    let old_version = format!("2.12.{}", version.patch);
    // A real server that tells an older version of the same length.
    let relabel =
        r#"LC_ALL=C sed "s/$(echo "$2" | sed 's/[.]/[.]/g')/$3/g" "$0" > "$1"; chmod +x "$1""#;
    let mut shell = Command::new("sh");
    shell.args(["-c", relabel]).args([&server, &old]).args([&version.to_string(), &old_version]);
    assert!(shell.status().unwrap().success());

    let cluster =
        Cluster::start_with("--nodes 1 --hollow", &[("ALLOT_NATS_SERVER", old.to_str().unwrap())]);
    let warning = format!("bus-1 runs nats-server {old_version}, which is unsupported");
    assert!(fs::read_to_string(cluster.path("up.log")).unwrap().contains(&warning));
    wait_until("the warning", || cluster.print("status").contains(&warning));
    assert_eq!(cluster.ask("status")["warnings"].as_array().unwrap().len(), 1);
}
