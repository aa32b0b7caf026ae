//! Tests of each kind of workload (workspaces, sweeps, gangs and inference), and of the ways to
//! reach their pods. The pods run as host processes under `allot up`.

mod audiences;
mod command_groups;
mod files;
mod gangs;
mod inference;
mod jobs;
mod results;
mod roles;
mod runai_flags;
mod submitting;
pub mod terminal;
mod tunnels;
mod uploads;
pub mod web;
mod workspace_urls;

use std::{collections::BTreeSet, path::Path, process::Command, sync::Arc, thread};

use super::cluster::{Cluster, text};

/// Returns the command line that runs a script in `tests/programs`.
///
/// It names the interpreter by its full path, so that it works whatever a pod's `PATH` is.
pub fn python(program: &str) -> String {
    let output =
        Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output().unwrap();
    let interpreter = text(&output.stdout);
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs").join(program);
    format!("{} {}", interpreter.trim(), script.display())
}

/// Starts a cluster with one running workload, `w`, whose working directory is the test's folder.
fn cluster_with_running_pod() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    cluster.submit("w -g 1 -e GREETING=hello", "exec sleep 600");
    cluster.wait_for_phase("Running", "w");
    cluster
}

/// Returns data for checking that a transfer changes no byte.
///
/// It has every byte value, and the keys that a terminal or `attach` would act on: Ctrl-P Ctrl-Q,
/// CR LF and Ctrl-D. It is larger than a tunnel's flow-control window.
pub fn binary() -> Vec<u8> {
    (0..=255).chain([0x10, 0x11, b'\r', b'\n', 4]).cycle().take(5_000_000).collect()
}

/// Runs `work` while three threads call `request` in a loop. Returns the distinct answers that
/// arrived before `work` ended.
pub fn under_load(request: impl Fn() -> String + Sync, work: impl FnOnce()) -> BTreeSet<String> {
    // The clients stop when this guard is dropped. Unlike setting a flag, that also happens if
    // `work` panics, so a failing test does not hang.
    let work_guard = Arc::new(());
    let work_in_progress = Arc::downgrade(&work_guard);
    let run_client = || {
        let mut answers = BTreeSet::new();
        loop {
            let answer = request();
            if work_in_progress.strong_count() == 0 {
                return answers;
            }
            answers.insert(answer);
        }
    };
    thread::scope(|scope| {
        let clients = [(); 3].map(|()| scope.spawn(run_client));
        work();
        drop(work_guard);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}
