//! The audit index answers `allot history`. If it is damaged it is rebuilt, and never gives an
//! incomplete answer.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;

use super::cluster::{Cluster, column};

const PROJECTS: usize = 1_500;
const BATCHES: usize = 5;
const DAMAGE_ROUNDS: usize = 8;

fn replace_with_copy(source: &Path, destination: &Path) {
    fs::remove_dir_all(destination).ok();
    assert!(Command::new("cp").arg("-a").args([source, destination]).status().unwrap().success());
}

fn created_projects(cluster: &Cluster) -> Vec<String> {
    column(&cluster.ask("history --entity-type project --action create"), "entityName")
}

/// Truncates the file in round 0. Each later round inverts one byte, further into the file.
fn damage(file: &Path, round: usize) {
    let mut bytes = fs::read(file).unwrap();
    // The file has unused stretches of zeros, so the damage goes where something was written.
    let used_offsets: Vec<_> = (0..bytes.len()).filter(|offset| bytes[*offset] != 0).collect();
    if round == 0 {
        bytes.truncate(used_offsets[used_offsets.len() / 2]);
    } else {
        let offset = used_offsets[used_offsets.len() * round / DAMAGE_ROUNDS];
        bytes[offset] ^= 0xff;
    }
    fs::write(file, bytes).unwrap();
}

#[test]
fn the_history_is_complete_wherever_the_index_is_damaged() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    for batch in 0..BATCHES {
        let projects: Vec<_> = (0..PROJECTS / BATCHES)
            .map(|number| format!("{{kind: Project, name: p{batch}-{number}}}"))
            .collect();
        cluster.apply(&format!("[{}]", projects.join(", ")));
        cluster.ask("history --limit 1");
    }
    let expected = created_projects(&cluster);
    // The extra project is `default`.
    assert_eq!(expected.len(), PROJECTS + 1);

    cluster.stop(Signal::SIGTERM);
    let index = cluster.layout.projections().join("audit");
    let intact_index = cluster.path("sound");
    replace_with_copy(&index, &intact_index);

    let mut rebuilds = 0;
    for round in 0..DAMAGE_ROUNDS {
        replace_with_copy(&intact_index, &index);
        damage(&index.join("db"), round);
        cluster.resume();
        // `assert_eq!` would print both long lists.
        assert!(created_projects(&cluster) == expected, "round {round}");

        // The service must cope with the damage without crashing.
        let up_log = fs::read_to_string(cluster.path("up.log")).unwrap();
        assert!(!up_log.contains("restarting it"), "round {round}");
        if up_log.contains("is damaged, and is being rebuilt") {
            rebuilds += 1;
        }
        cluster.stop(Signal::SIGTERM);
    }
    assert!(rebuilds > 0);
}
