//! A log that is missing or has been cut short is never taken for a new or a sound one.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{AS_SERVICE, Cluster, assert_says, damage};
use crate::system::cluster::{Background, column, is_alive, signal, text, wait_for, wait_until};

const UP: &str = "up --port 0 --dir state --nodes 1";
const ACCEPT_LOSS: &str = "restore --accept-loss --config state/config/control.json";

impl Cluster {
    fn copy_the_store(&mut self) {
        self.stop(Signal::SIGTERM);
        assert!(
            Command::new("cp")
                .arg("-a")
                .args([self.layout.bus(), self.path("copy")])
                .status()
                .unwrap()
                .success()
        );
        self.resume();
    }

    /// The bus comes back on another store, while the services run on.
    fn swap_the_store(&self, swap: impl FnOnce()) {
        let bus = self.pid_of("bus-1");
        signal(bus, Signal::SIGSTOP);
        fs::remove_dir_all(self.layout.bus()).unwrap();
        swap();
        signal(bus, Signal::SIGKILL);
    }

    #[track_caller]
    fn wait_for_the_halt(&self, command: &str) -> String {
        wait_for("the halt", || {
            Some(text(&self.run(command).stderr)).filter(|said| said.contains("has lost commits"))
        })
    }

    fn try_ask(&self, line: &str) -> Option<Value> {
        serde_json::from_slice(&self.run(&format!("-o json {line}")).stdout).ok()
    }
}

#[test]
fn a_log_that_the_bus_has_cut_short_is_not_used_until_the_loss_is_accepted() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create rotten");
    let saved = cluster.back_up("saved");
    cluster.stop(Signal::SIGTERM);
    // As after a crash, the server must read its messages to know what it has.
    fs::remove_file(cluster.stream_folder(0).join("index.db")).unwrap();
    damage(&cluster.stream_folder(0).join("1.blk"), "rotten");

    let seen = saved["position"].as_u64().unwrap();
    let loss = format!("a service saw position {seen}, but the log ends at position {}", seen - 1);
    assert_says(cluster.refusal(&format!("{UP} --hollow")), &loss);
    cluster.flags += " --accept-loss";
    cluster.resume();
    for question in ["status", "replay"] {
        let recovery = &cluster.ask(question)["lastRecovery"];
        assert_eq!([&recovery["position"], &recovery["lostPosition"]], [seen - 1, seen]);
        assert!(cluster.print(question).contains("accepting the loss"));
    }
    assert!(cluster.print("history").contains("accepted that the log lost its commits"));
    assert_says(
        cluster.refusal(&format!("replay --head {}", saved["head"].as_str().unwrap())),
        "has another hash",
    );
    assert_says(
        cluster.refusal(&format!("backup saved {AS_SERVICE}")),
        "this backup is the way back",
    );
}

#[test]
fn a_missing_log_stops_no_work_and_is_noticed_whichever_folders_went_with_it() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.submit("steady", "echo $$ > steady; exec sleep 600");
    let steady = cluster.pid_in("steady");
    cluster.reach("Running", "steady");
    cluster.back_up("saved");
    cluster.crash();
    for folder in ["bus", "projections", "control"] {
        fs::remove_dir_all(cluster.layout.root().join(folder)).unwrap();
        assert_says(cluster.refusal(UP), "but the log is empty");
    }
    cluster.flags += " --restore saved";
    cluster.resume();
    assert!(is_alive(steady));
    assert_eq!(cluster.reach("Running", "steady")["pods"][0]["attempt"], 1);
}

#[test]
fn services_halt_when_the_log_goes_back_under_them_and_go_on_once_that_is_accepted() {
    let mut cluster = Cluster::start("--nodes 1");
    cluster.copy_the_store();
    assert_says(cluster.refusal(ACCEPT_LOSS), "no service says that the log has lost commits");
    cluster.submit("forgotten", "echo $$ > forgotten; exec sleep 600");
    let forgotten = cluster.pid_in("forgotten");
    cluster.swap_the_store(|| fs::rename(cluster.path("copy"), cluster.layout.bus()).unwrap());

    for command in ["status", "replay", "project create refused"] {
        assert!(cluster.wait_for_the_halt(command).contains("the log ends at position"));
    }
    assert!(is_alive(forgotten));
    let recovery = cluster.ask(ACCEPT_LOSS);
    assert_eq!(wait_for("the services", || cluster.try_ask("status"))["lastRecovery"], recovery);
    wait_until("a command", || cluster.run("project create later").status.success());
    assert_eq!(column(&cluster.ask("project list"), "name"), ["default", "later"]);
    wait_until("the forgotten job to be stopped", || !is_alive(forgotten));
}

#[test]
fn a_log_that_vanishes_under_the_services_is_begun_anew_only_on_request() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.swap_the_store(|| fs::create_dir(cluster.layout.bus()).unwrap());
    for command in ["status", "project create refused"] {
        assert!(cluster.wait_for_the_halt(command).contains("there is no log"));
    }
    assert_eq!(cluster.ask(ACCEPT_LOSS)["position"], 0);
    assert_eq!(wait_for("the services", || cluster.try_ask("project list")), json!([]));
}

#[test]
fn a_control_service_that_remembers_nothing_halts_for_one_that_does() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    cluster.lose_the_log();
    let _bus = cluster.start_the_bus_alone();
    let mut projections =
        cluster.command(&format!("projections --name p --dir state/projections {AS_SERVICE}"));
    let _projections = Background(projections.spawn().unwrap());
    assert_says(
        cluster.refusal("control --name new --config state/config/control.json"),
        "has lost commits",
    );
}

#[test]
fn the_snapshots_of_a_folder_without_head_files_show_a_loss_too() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.copy_the_store();
    cluster.ask("project create forgotten");
    cluster.ask("project list");
    cluster.stop(Signal::SIGTERM);
    for folder in ["control", "projections"] {
        fs::remove_file(cluster.layout.root().join(folder).join("head")).unwrap();
    }
    fs::remove_dir_all(cluster.layout.bus()).unwrap();
    fs::rename(cluster.path("copy"), cluster.layout.bus()).unwrap();
    assert_says(cluster.refusal(&format!("{UP} --hollow")), "has lost commits");
}
