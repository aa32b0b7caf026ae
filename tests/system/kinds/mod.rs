//! Workspaces, sweeps, gangs and inference, and the ways into their pods, as host processes under `allot up`.

mod audiences;
mod families;
mod files;
mod gangs;
mod inference;
mod jobs;
mod results;
mod roles;
mod scripts;
mod sites;
mod submitting;
pub mod terminal;
mod tunnels;
mod uploads;
pub mod web;

use std::{
    collections::BTreeSet, iter::repeat_with, path::Path, process::Command, sync::Arc, thread,
};

use super::cluster::{Cluster, text};

/// The words that run one of `tests/programs`, whatever a pod's `PATH` has.
pub fn python(program: &str) -> String {
    let found =
        Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output().unwrap();
    format!(
        "{} {}",
        text(&found.stdout).trim(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs").join(program).display()
    )
}

/// With a workload `w` that runs in the test's folder.
fn with_a_pod() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    cluster.submit("w -g 1 -e GREETING=hello", "exec sleep 600");
    cluster.reach("Running", "w");
    cluster
}

/// Every value of a byte, and more than a tunnel's window.
pub fn binary() -> Vec<u8> {
    (0..=255).chain([0x10, 0x11, b'\r', b'\n', 4]).cycle().take(5_000_000).collect()
}

/// Three clients ask all through the work. Returns the answers that they got.
pub fn under_load(ask: impl Fn() -> String + Sync, work: impl FnOnce()) -> BTreeSet<String> {
    // It goes even if the work panics.
    let working = Arc::new(());
    let is_working = Arc::downgrade(&working);
    thread::scope(|scope| {
        let client = || {
            repeat_with(&ask).take_while(|_| is_working.strong_count() > 0).collect::<BTreeSet<_>>()
        };
        let (clients, working) = ([(); 3].map(|()| scope.spawn(client)), working);
        work();
        drop(working);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}
