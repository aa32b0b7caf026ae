//! A disk that is really full, under the folder of `allot up` or a part of it.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    process::Stdio,
    sync::mpsc,
    thread,
    time::Duration,
};

use allot_bus_schemas::{ApplyProject, ErrorCode, action::Kind};
use allot_client::new_command;
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use serde_json::Value;

use super::{
    cluster::{
        Background, Cluster, TIMEOUT, column, is_alive, refusal_of, signal, wait_for, wait_until,
    },
    tools::all_work,
};

fn with_small_disk(under: fn(&Cluster) -> PathBuf, test: fn(&mut Cluster)) {
    if !all_work("the full disk", &["unshare --mount true"]) {
        return;
    }
    let inside = move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        let mut cluster = Cluster::not_started("--nodes 1", &[]);
        let folder = under(&cluster);
        fs::create_dir_all(&folder).unwrap();
        mount(Some("tmpfs"), &folder, Some("tmpfs"), MsFlags::empty(), Some("size=32m")).unwrap();
        cluster.resume();
        test(&mut cluster);
        cluster.stop(Signal::SIGTERM);
        umount2(&folder, MntFlags::MNT_DETACH).unwrap();
    };
    thread::spawn(inside).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// Returns the file that takes the room.
fn fill(folder: &Path) -> PathBuf {
    let filler = folder.join("filler");
    let filled = io::copy(&mut io::repeat(1), &mut File::create(&filler).unwrap());
    assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);
    filler
}

#[test]
fn a_full_disk_refuses_commands_and_loses_nothing_while_queries_and_work_go_on() {
    with_small_disk(|cluster| cluster.layout.root().to_owned(), fill_and_empty);
}

#[test]
fn whoever_follows_the_history_misses_nothing_that_its_index_had_no_room_for() {
    with_small_disk(|cluster| cluster.layout.projections(), follow_through_a_full_disk);
}

fn follow_through_a_full_disk(cluster: &mut Cluster) {
    let mut follow = cluster.command("history --follow --entity-type project -o json");
    let mut follower = Background(follow.stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let (sender, shown) = mpsc::channel();
    thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
    let next = |patience| {
        Some(serde_json::from_str::<Value>(&shown.recv_timeout(patience).ok()?).unwrap()["entityName"].clone())
    };
    assert_eq!(next(TIMEOUT).unwrap(), "default");

    let filler = fill(&cluster.layout.projections());
    // Sled takes writes until it first fails to flush them.
    let is_shown = |name: &String| {
        cluster.ask(&format!("project create {name}"));
        next(Duration::from_secs(3)).inspect(|shown| assert_eq!(shown, name)).is_some()
    };
    let held_up =
        (0..10_000).map(|number| format!("p{number}")).find(|name| !is_shown(name)).unwrap();
    assert_eq!(column(&cluster.ask("project list"), "name").last(), Some(&held_up));

    fs::remove_file(filler).unwrap();
    cluster.ask("project create later");
    assert_eq!([next(TIMEOUT).unwrap(), next(TIMEOUT).unwrap()], [held_up.as_str(), "later"]);
}

#[test]
fn a_bus_at_its_own_limit_refuses_commands_until_that_is_raised() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let restart_with = |old: &str, new: &str| {
        let (path, bus) = (cluster.layout.config("bus.conf"), cluster.pid_of("bus-1"));
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
        signal(bus, Signal::SIGTERM);
        wait_until("the bus to end", || !is_alive(bus));
    };
    restart_with("1024TB", "100KB");
    let submit = |number: usize| {
        cluster
            .run(&format!("-o json training submit w{number} -g 9 -- echo {}", "x".repeat(30_000)))
    };
    let (taken, refused) =
        (0..10).map(submit).enumerate().find(|(_, done)| !done.status.success()).unwrap();
    let (code, message) = refusal_of(&refused);
    assert!(
        taken > 0 && code == "no-space" && message.contains("raise its `max_file_store`"),
        "{message}"
    );
    assert_eq!(cluster.ask("workload list").as_array().unwrap().len(), taken);

    restart_with("100KB", "1024TB");
    wait_until("the command to be taken", || submit(taken).status.success());
    assert_eq!(cluster.ask("workload list").as_array().unwrap().len(), taken + 1);
}

fn fill_and_empty(cluster: &mut Cluster) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(cluster.client());
    let create = |name: &str| {
        new_command([Kind::ApplyProject(ApplyProject {
            name: name.into(),
            create_only: true,
            ..ApplyProject::default()
        })])
    };
    let (early, mut projects) = (create("early"), vec!["default".to_owned(), "early".to_owned()]);
    let first_answer = runtime.block_on(client.send(&early)).unwrap();
    cluster.submit("steady", "echo $$ > steady; while echo busy; do sleep 0.05; done");
    cluster.submit("brief", "echo $$ > brief; until [ -e go ]; do sleep 0.01; done");
    let [steady, brief] =
        ["steady", "brief"].map(|name| (cluster.reach("Running", name), cluster.pid_in(name)).1);

    let filler = fill(cluster.layout.root());
    let (mut names, mut undecided) = ((0..).map(|number| format!("p{number}")), Vec::new());
    let (command, refusal) = wait_for("a refusal", || {
        let name = names.next().unwrap();
        let command = create(&name);
        match runtime.block_on(client.send(&command)) {
            // The last page of the log's file still has room for a few.
            Ok(_) => projects.push(name),
            // A server that fails in silence leaves the outcome of the first command open.
            Err(refusal) if refusal.message.starts_with("it may take effect later") => {
                undecided.push(name)
            }
            Err(refusal) => return Some((command, refusal)),
        }
        None
    });
    assert!(
        undecided.len() <= usize::from(refusal.message.contains("restart nats-server")),
        "{undecided:?}"
    );
    assert!(
        refusal.code() == ErrorCode::NoSpace && refusal.message.starts_with("nothing was done"),
        "{refusal}"
    );
    let is_refused = || {
        let done =
            cluster.run(&format!("-o json training submit refused -- echo {}", "x".repeat(8_192)));
        done.status.code() != Some(3) && refusal_of(&done).0 == "no-space"
    };
    assert!(is_refused());
    assert_eq!(runtime.block_on(client.send(&early)), Ok(first_answer));

    cluster.touch("go");
    wait_until("a job to end meanwhile", || !is_alive(brief));
    signal(cluster.pid_of("control-1"), Signal::SIGKILL);
    wait_until("the next control service to refuse too", is_refused);
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["steady", "brief"]);
    assert!(is_alive(steady));

    fs::remove_file(filler).unwrap();
    if refusal.message.contains("restart nats-server") {
        signal(cluster.pid_of("bus-1"), Signal::SIGKILL);
    }
    wait_until("commands to be taken", || cluster.run("department create later").status.success());
    let mut listed = column(&cluster.ask("project list"), "name");
    listed.retain(|name| !undecided.contains(name));
    assert_eq!(listed, projects);
    runtime.block_on(client.send(&command)).unwrap();
    assert_eq!(cluster.reach("Completed", "brief")["pods"][0]["attempt"], 1);
    assert_eq!(cluster.reach("Running", "steady")["pods"][0]["attempt"], 1);
    assert_eq!(column(&cluster.ask("history --entity-name later"), "type"), ["department-created"]);

    let head = cluster.ask("replay");
    cluster.crash();
    cluster.resume();
    let again = cluster.ask(&format!(
        "replay --head {}:{}",
        head["position"],
        head["commitHash"].as_str().unwrap()
    ));
    assert!(again["matchesLive"] == true && is_alive(steady));
}
