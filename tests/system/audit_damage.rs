//! A damaged audit index is rebuilt, and never gives a short answer.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;

use super::cluster::{Cluster, column};

const PROJECTS: usize = 1_500;
const QUESTION: &str = "history --entity-type project --action create";

fn copy(from: &Path, to: &Path) {
    fs::remove_dir_all(to).ok();
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

#[test]
fn the_history_is_whole_wherever_the_index_is_damaged() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    for batch in 0..5 {
        let projects =
            (0..PROJECTS / 5).map(|number| format!("{{kind: Project, name: p{batch}-{number}}}"));
        cluster.apply(&format!("[{}]", projects.collect::<Vec<_>>().join(", ")));
        cluster.ask("history --limit 1");
    }
    let whole = column(&cluster.ask(QUESTION), "entityName");
    assert_eq!(whole.len(), PROJECTS + 1);
    cluster.stop(Signal::SIGTERM);
    let audit = cluster.layout.projections().join("audit");
    copy(&audit, &cluster.path("sound"));

    let mut rebuilds = 0;
    for step in 0..8 {
        copy(&cluster.path("sound"), &audit);
        let mut bytes = fs::read(audit.join("db")).unwrap();
        // The file has unused stretches, so the damage goes where something was written.
        let written: Vec<_> = (0..bytes.len()).filter(|place| bytes[*place] != 0).collect();
        match step {
            0 => bytes.truncate(written[written.len() / 2]),
            _ => bytes[written[written.len() * step / 8]] ^= 0xff,
        }
        fs::write(audit.join("db"), bytes).unwrap();
        cluster.resume();
        assert!(column(&cluster.ask(QUESTION), "entityName") == whole, "step {step}");
        let said = fs::read_to_string(cluster.path("up.log")).unwrap();
        assert!(!said.contains("restarting it"), "step {step}");
        rebuilds += usize::from(said.contains("is damaged, and is being rebuilt"));
        cluster.stop(Signal::SIGTERM);
    }
    assert!(rebuilds > 0);
}
