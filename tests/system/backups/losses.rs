//! A missing log is never mistaken for a new one, nor a truncated log for a complete one.
//!
//! Each service records the last commit that it saw. If the log no longer has that commit, the
//! services halt until an operator restores a backup or accepts the loss.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{AS_SERVICE, Cluster, damage};
use crate::system::cluster::{Background, column, is_alive, signal, text, wait_for, wait_until};

/// This command line starts the test's cluster in the foreground, for tests that expect it to
/// refuse.
const UP: &str = "up --port 0 --dir state --nodes 1";

const ACCEPT_LOSS: &str = "restore --accept-loss --config state/config/control.json";

impl Cluster {
    /// Stops the cluster, copies the bus's store to the folder `copy`, and starts it again.
    fn copy_bus_store(&mut self) {
        self.stop(Signal::SIGTERM);
        let status =
            Command::new("cp").arg("-a").args([self.layout.bus(), self.path("copy")]).status();
        assert!(status.unwrap().success());
        self.resume();
    }

    /// Restarts the bus on the store that `create_store` makes, while the services keep running.
    fn replace_bus_store(&self, create_store: impl FnOnce()) {
        // `allot up` restarts a killed server, so the server is only frozen until the store is
        // ready.
        let bus_pid = self.pid_of("bus-1");
        signal(bus_pid, Signal::SIGSTOP);
        fs::remove_dir_all(self.layout.bus()).unwrap();
        create_store();
        signal(bus_pid, Signal::SIGKILL);
    }

    /// Repeats a command until it fails because the log has lost commits, and returns the message.
    #[track_caller]
    fn wait_for_halt(&self, line: &str) -> String {
        wait_for("the halt", || {
            let errors = text(&self.run(line).stderr);
            if errors.contains("has lost commits") { Some(errors) } else { None }
        })
    }

    /// Returns a command's JSON output, or `None` if it printed none.
    fn try_ask(&self, line: &str) -> Option<Value> {
        serde_json::from_slice(&self.run(&format!("-o json {line}")).stdout).ok()
    }
}

#[test]
fn a_log_that_the_bus_has_truncated_is_not_used_until_the_loss_is_accepted() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create rotten");
    let backup = cluster.back_up("saved");
    cluster.stop(Signal::SIGTERM);

    // Without its index, as after a crash, the server rereads its messages. It then drops the
    // damaged last one.
    fs::remove_file(cluster.stream_folder(0).join("index.db")).unwrap();
    damage(&cluster.first_block(0), "rotten");
    let lost_position = backup["position"].as_u64().unwrap();
    let last_position = lost_position - 1;
    cluster.assert_refusal_contains(
        &format!("{UP} --hollow"),
        &format!(
            "a service saw position {lost_position}, but the log ends at position {last_position}"
        ),
    );

    // An accepted loss stays on record.
    cluster.flags += " --accept-loss";
    cluster.resume();
    for command in ["status", "replay"] {
        let recovery = &cluster.ask(command)["lastRecovery"];
        assert_eq!(recovery["position"], last_position);
        assert_eq!(recovery["lostPosition"], lost_position);
        assert!(cluster.print(command).contains("accepting the loss"));
    }
    assert!(cluster.print("history").contains("accepted that the log lost its commits"));

    // The log has diverged from the backup, which has the lost commit. Backing up into that folder
    // is therefore refused.
    let backup_head = backup["head"].as_str().unwrap();
    cluster.assert_refusal_contains(&format!("replay --head {backup_head}"), "has another hash");
    cluster.assert_refusal_contains(
        &format!("backup saved {AS_SERVICE}"),
        "this backup is the way back",
    );
}

#[test]
fn a_missing_log_stops_no_work_and_is_noticed_even_if_the_services_folders_are_lost_too() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("steady", "echo $$ > steady; exec sleep 600");
    let steady_pid = cluster.wait_for_pid_file("steady");
    cluster.wait_for_phase("Running", "steady");
    cluster.back_up("saved");

    cluster.crash();
    for folder in ["bus", "projections", "control"] {
        fs::remove_dir_all(cluster.layout.root().join(folder)).unwrap();
        cluster.assert_refusal_contains(UP, "but the log is empty");
    }

    cluster.flags += " --restore saved";
    cluster.resume();
    assert!(is_alive(steady_pid));
    assert_eq!(cluster.wait_for_phase("Running", "steady")["pods"][0]["attempt"], 1);
}

#[test]
fn running_services_halt_when_the_log_is_rolled_back_and_go_on_once_that_is_accepted() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.copy_bus_store();
    cluster.assert_refusal_contains(ACCEPT_LOSS, "no service says that the log has lost commits");

    // The bus goes back to the copy, which does not have this job.
    cluster.submit("forgotten", "echo $$ > forgotten; exec sleep 600");
    let forgotten_pid = cluster.wait_for_pid_file("forgotten");
    cluster.replace_bus_store(|| fs::rename(cluster.path("copy"), cluster.layout.bus()).unwrap());

    // Reads and writes are refused, and the job keeps running.
    for command in ["status", "replay", "project create refused"] {
        assert!(cluster.wait_for_halt(command).contains("the log ends at position"));
    }
    assert!(is_alive(forgotten_pid));

    // Once the loss is accepted, commands work again, and the job that the log lacks is stopped.
    let recovery = cluster.ask(ACCEPT_LOSS);
    assert_eq!(wait_for("the services", || cluster.try_ask("status"))["lastRecovery"], recovery);
    wait_until("a command", || cluster.run("project create later").status.success());
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "later"]);
    wait_until("the forgotten job to be stopped", || !is_alive(forgotten_pid));
}

#[test]
fn a_log_that_vanishes_under_running_services_is_recreated_only_on_request() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.replace_bus_store(|| fs::create_dir(cluster.layout.bus()).unwrap());
    for command in ["status", "project create refused"] {
        assert!(cluster.wait_for_halt(command).contains("there is no log"));
    }

    assert_eq!(cluster.ask(ACCEPT_LOSS)["position"], 0);
    assert_eq!(wait_for("the services", || cluster.try_ask("project list")), json!([]));
}

#[test]
fn a_new_control_service_halts_if_another_service_remembers_lost_commits() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    cluster.erase_bus_store();
    let _bus = cluster.start_bus_alone();

    // The projections service has its old folder. The control service has none, so it can learn of
    // the loss only from the projections service.
    let mut projections =
        cluster.command(&format!("projections --name p --dir state/projections {AS_SERVICE}"));
    let _projections = Background(projections.spawn().unwrap());
    cluster.assert_refusal_contains(
        "control --name new --config state/config/control.json",
        "has lost commits",
    );
}

#[test]
fn snapshots_reveal_a_loss_even_if_the_services_have_no_head_files() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.copy_bus_store();
    cluster.ask("project create forgotten");
    // This read makes sure that the projections service has seen the commit.
    cluster.ask("project list");
    cluster.stop(Signal::SIGTERM);

    // The file `head` is where a service records the last commit that it saw.
    for folder in ["control", "projections"] {
        fs::remove_file(cluster.layout.root().join(folder).join("head")).unwrap();
    }
    fs::remove_dir_all(cluster.layout.bus()).unwrap();
    fs::rename(cluster.path("copy"), cluster.layout.bus()).unwrap();
    cluster.assert_refusal_contains(&format!("{UP} --hollow"), "has lost commits");
}
