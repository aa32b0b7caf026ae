//! Fetching the makers' release of `nats-server`, from a mirror on loopback.

use std::{fs, process::Command};

use allot::up::nats_server;
use allot_projections::log::hash;
use axum::{Router, extract::Path, routing::get};
use flate2::{Compression, write::GzEncoder};

use super::cluster::{ALLOT, text};

/// Runs the demo on a machine that has no server, and returns its standard error and whether one was cached.
async fn demo_with_mirror(published_sum: fn(&[u8]) -> [u8; 32]) -> (String, bool) {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
    archive.append_path_with_name(nats_server::find().unwrap(), "release/nats-server").unwrap();
    let archive = archive.into_inner().unwrap().finish().unwrap();
    let sum = hex::encode(published_sum(&archive));
    let serve = async move |Path((version, file)): Path<(String, String)>| match file.as_str() {
        "SHA256SUMS" => ["amd64", "arm64"]
            .map(|cpu| format!("{sum}  nats-server-{version}-linux-{cpu}.tar.gz\n"))
            .concat()
            .into_bytes(),
        _ => archive,
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mirror = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/{version}/{file}", get(serve))).into_future());

    let cache = tempfile::tempdir().unwrap();
    let mut demo = tokio::process::Command::new(ALLOT);
    demo.arg("demo").env_clear().env("XDG_CACHE_HOME", cache.path()).env("ALLOT_NATS_RELEASES", mirror);
    let done = demo.output().await.unwrap();
    let cached = cache.path().join("allot/nats-server").exists();
    assert_eq!(done.status.success(), cached, "{}", text(&done.stderr));
    (text(&done.stderr), cached)
}

#[tokio::test]
async fn a_release_that_matches_its_sum_is_fetched_and_used() {
    let (said, cached) = demo_with_mirror(hash).await;
    assert!(cached && said.contains("fetching nats-server"), "{said}");
}

#[tokio::test]
async fn a_release_that_does_not_match_its_sum_is_not_kept() {
    let (said, cached) = demo_with_mirror(|_| [0; 32]).await;
    assert!(!cached && said.contains("does not match its published SHA-256"), "{said}");
}

#[test]
fn a_server_that_is_too_old_is_refused_by_its_version() {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("nats-server");
    // Written by a child, since a file that this process holds open while another test forks cannot be run.
    let write = r#"printf '#!/bin/sh\necho nats-server: v2.9.10\n' > "$0"; chmod +x "$0""#;
    assert!(Command::new("sh").args(["-c", write]).arg(&old).status().unwrap().success() && fs::exists(&old).unwrap());
    let done = Command::new(ALLOT).arg("demo").env("ALLOT_NATS_SERVER", old).output().unwrap();
    assert!(done.status.code() == Some(1) && text(&done.stderr).contains("is version 2.9.10, and Allot needs 2.10.27"));
}
