//! How Allot chooses a `nats-server`, and downloads the official release if it needs one. A mirror
//! on loopback stands in for the download site.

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

/// A mirror that serves one archive under every name, with a `SHA256SUMS` file that matches it. The
/// archive holds a working server, but is not the official one, so its digest differs.
struct Mirror {
    url: String,
    /// The digest of the archive that the mirror serves.
    sha256: String,
    _runtime: Runtime,
}

impl Mirror {
    fn start() -> Self {
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
        builder.append_path_with_name(nats_server::find().unwrap(), "release/nats-server").unwrap();
        let archive = builder.into_inner().unwrap().finish().unwrap();
        let sha256 = hex::encode(hash(&archive));
        let checksums = format!("{sha256}  {}\n", Archive::for_this_machine().unwrap().name);

        let serve_file = async move |path: extract::Path<(String, String)>| {
            let (_version, file) = path.0;
            if file == "SHA256SUMS" { checksums.into_bytes() } else { archive }
        };
        let router = Router::new().route("/{version}/{file}", get(serve_file));
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { url, sha256, _runtime: runtime }
    }

    /// Runs `allot bus server`, which prints the path of the server that Allot chooses. With an
    /// empty environment, it can find a server only in this cache or on this mirror.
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

/// Writes a fake `nats-server` that does nothing but print this version, and returns its path.
fn write_fake_server(folder: &Path, version: &str) -> PathBuf {
    fs::create_dir_all(folder).unwrap();
    let server = folder.join("nats-server");
    // A shell writes the file. If this process had it open while another test forked, the child
    // would inherit it, and a file that is open for writing cannot be executed.
    let script = r#"printf '#!/bin/sh\necho nats-server: v%s\n' "$1" > "$0"; chmod +x "$0""#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(&server).arg(version);
    assert!(shell.status().unwrap().success());
    server
}

#[test]
fn the_tests_run_on_a_supported_server() {
    let server = nats_server::find().unwrap();
    assert!(nats_server::version_of(&server).unwrap() >= SUPPORTED_SERVER);
}

#[test]
fn a_release_with_the_expected_digest_is_unpacked() {
    let mirror = Mirror::start();
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive { sha256: mirror.sha256.clone(), ..Archive::for_this_machine().unwrap() };
    let downloaded = archive.download(&mirror.url, folder.path()).unwrap();
    // `assert_eq!` would print both programs.
    assert!(fs::read(downloaded).unwrap() == fs::read(nats_server::find().unwrap()).unwrap());
}

#[test]
fn an_unofficial_archive_is_refused_even_if_the_mirrors_checksums_match_it() {
    let cache = tempfile::tempdir().unwrap();
    let output = Mirror::start().find_server(cache.path());
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains("is not the makers' file"), "{stderr}");
    assert!(!cache.path().join("allot/nats-server").exists());
}

#[test]
fn an_older_cached_server_is_used_only_if_it_cannot_be_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let old_server = write_fake_server(&cache.path().join("allot"), "2.10.27");
    // The download fails, because the mirror's archive is not the official one.
    let output = Mirror::start().find_server(cache.path());
    let stderr = text(&output.stderr);
    assert!(stderr.contains("fetching nats-server"), "{stderr}");
    assert!(stderr.contains("using the unsupported"), "{stderr}");
    assert_eq!(text(&output.stdout).trim(), old_server.to_str().unwrap());
}

#[test]
fn a_server_that_is_too_old_is_refused_with_its_version() {
    let folder = tempfile::tempdir().unwrap();
    let old_server = write_fake_server(folder.path(), "2.9.10");
    let output =
        Command::new(ALLOT).arg("demo").env("ALLOT_NATS_SERVER", old_server).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("is version 2.9.10, and Allot needs 2.15.0"));
}

#[test]
fn an_unsupported_server_causes_a_warning_at_startup_and_in_the_status() {
    let folder = tempfile::tempdir().unwrap();
    let old_server = folder.path().join("nats-server");
    let real_server = nats_server::find().unwrap();
    let real_version = nats_server::version_of(&real_server).unwrap();

    // The test copies the real server, and replaces the version in it with an older one. The two
    // have the same length, so the binary still works.
    let old_version = format!("2.12.{}", real_version.patch);
    let script =
        r#"LC_ALL=C sed "s/$(echo "$2" | sed 's/[.]/[.]/g')/$3/g" "$0" > "$1"; chmod +x "$1""#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]);
    shell.args([&real_server, &old_server]).args([&real_version.to_string(), &old_version]);
    assert!(shell.status().unwrap().success());

    let variables = [("ALLOT_NATS_SERVER", old_server.to_str().unwrap())];
    let cluster = Cluster::start_with("--nodes 1 --hollow", &variables);
    let warning = format!("bus-1 runs nats-server {old_version}, which is unsupported");
    assert!(fs::read_to_string(cluster.path("up.log")).unwrap().contains(&warning));
    wait_until("the warning", || cluster.print("status").contains(&warning));
    assert_eq!(cluster.ask("status")["warnings"].as_array().unwrap().len(), 1);
}
