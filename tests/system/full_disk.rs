//! How a cluster behaves when it runs out of storage, and that it recovers when space is freed.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    panic,
    path::{Path, PathBuf},
    process::Stdio,
    sync::mpsc,
    thread,
    time::Duration,
};

use allot_bus_schemas::ErrorCode;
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
    log::create_project,
    tools::{can_run, make_mounts_private},
};

/// Runs a test on a cluster that has a 32 MiB tmpfs at the folder that `mount_point` chooses. The
/// test is skipped without root.
fn with_small_disk(mount_point: fn(&Cluster) -> PathBuf, test: fn(&mut Cluster)) {
    if !can_run("the full disk", &["unshare --mount true"]) {
        return;
    }
    let run_in_namespace = move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        make_mounts_private();
        let mut cluster = Cluster::not_started("--nodes 1", &[]);
        let folder = mount_point(&cluster);
        fs::create_dir_all(&folder).unwrap();
        mount(Some("tmpfs"), &folder, Some("tmpfs"), MsFlags::empty(), Some("size=32m")).unwrap();
        cluster.resume();
        test(&mut cluster);
        cluster.stop(Signal::SIGTERM);
        umount2(&folder, MntFlags::MNT_DETACH).unwrap();
    };
    // `unshare` moves only the calling thread and what it starts, so the test gets its own thread.
    if let Err(payload) = thread::spawn(run_in_namespace).join() {
        panic::resume_unwind(payload);
    }
}

/// Fills the folder's disk with one file, and returns that file's path.
fn fill_disk(folder: &Path) -> PathBuf {
    let filler = folder.join("filler");
    let result = io::copy(&mut io::repeat(1), &mut File::create(&filler).unwrap());
    assert_eq!(result.unwrap_err().kind(), io::ErrorKind::StorageFull);
    filler
}

#[test]
fn a_full_disk_refuses_commands_and_loses_nothing_while_queries_and_work_go_on() {
    with_small_disk(|cluster| cluster.layout.root().to_owned(), fill_and_free_the_whole_disk);
}

fn fill_and_free_the_whole_disk(cluster: &mut Cluster) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(cluster.client());
    let early_command = create_project("early");
    let early_reply = runtime.block_on(client.send(&early_command)).unwrap();
    let mut created_projects = vec!["default".to_owned(), "early".to_owned()];

    // One workload keeps writing output throughout, and the other will end while the disk is full.
    cluster.submit("steady", "echo $$ > steady; while echo busy; do sleep 0.05; done");
    cluster.submit("brief", "echo $$ > brief; until [ -e go ]; do sleep 0.01; done");
    cluster.wait_for_phase("Running", "steady");
    let steady_pid = cluster.wait_for_pid_file("steady");
    cluster.wait_for_phase("Running", "brief");
    let brief_pid = cluster.wait_for_pid_file("brief");

    // The test fills the disk, and creates projects until a command is refused outright.
    let filler = fill_disk(cluster.layout.root());
    let mut names = (0..).map(|number| format!("p{number}"));
    let mut uncertain_projects = Vec::new();
    let (refused_command, refusal) = wait_for("a refusal", || {
        let name = names.next().unwrap();
        let command = create_project(&name);
        match runtime.block_on(client.send(&command)) {
            // A few more commits fit in the last page of the log's file.
            Ok(_) => created_projects.push(name),
            // If the NATS server fails without answering, the first command's outcome is unknown.
            Err(refusal) if refusal.message.starts_with("it may take effect later") => {
                uncertain_projects.push(name)
            }
            Err(refusal) => return Some((command, refusal)),
        }
        None
    });
    let bus_needs_restart = refusal.message.contains("restart nats-server");
    let max_uncertain = if bus_needs_restart { 1 } else { 0 };
    assert!(uncertain_projects.len() <= max_uncertain, "{uncertain_projects:?}");
    assert_eq!(refusal.code(), ErrorCode::NoSpace, "{refusal}");
    assert!(refusal.message.starts_with("nothing was done"), "{refusal}");

    // New commands are refused, but a retry of an earlier one still gets its reply.
    let submission_is_refused = || {
        let line = format!("-o json training submit refused -- echo {}", "x".repeat(8_192));
        let output = cluster.run(&line);
        // Exit status 3 means that the outcome is unknown, which is not a refusal.
        if output.status.code() == Some(3) {
            return false;
        }
        let (code, _) = refusal_of(&output);
        code == "no-space"
    };
    assert!(submission_is_refused());
    assert_eq!(runtime.block_on(client.send(&early_command)), Ok(early_reply));

    // Workloads and queries go on, even across a restart of the control service.
    cluster.touch("go");
    wait_until("a job to end meanwhile", || !is_alive(brief_pid));
    signal(cluster.pid_of("control-1"), Signal::SIGKILL);
    wait_until("the next control service to refuse too", submission_is_refused);
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["steady", "brief"]);
    assert!(is_alive(steady_pid));

    // Once there is space, commands work again, and nothing has been lost or repeated.
    fs::remove_file(filler).unwrap();
    if bus_needs_restart {
        signal(cluster.pid_of("bus-1"), Signal::SIGKILL);
    }
    wait_until("commands to be taken", || cluster.run("department create later").status.success());
    let mut listed_projects = column(&cluster.ask("project list"), "name");
    listed_projects.retain(|name| !uncertain_projects.contains(name));
    assert_eq!(listed_projects, created_projects);
    runtime.block_on(client.send(&refused_command)).unwrap();
    assert_eq!(cluster.wait_for_phase("Completed", "brief")["pods"][0]["attempt"], 1);
    assert_eq!(cluster.wait_for_phase("Running", "steady")["pods"][0]["attempt"], 1);
    assert_eq!(column(&cluster.ask("history --entity-name later"), "type"), ["department-created"]);

    // The log on disk is intact, so it still has its last commit after a crash.
    let head = cluster.ask("replay");
    let head = format!("{}:{}", head["position"], head["commitHash"].as_str().unwrap());
    cluster.crash();
    cluster.resume();
    assert_eq!(cluster.ask(&format!("replay --head {head}"))["matchesLive"], true);
    assert!(is_alive(steady_pid));
}

#[test]
fn following_the_history_misses_no_event_while_the_audit_index_has_no_space() {
    with_small_disk(|cluster| cluster.layout.projections(), follow_history_through_a_full_disk);
}

fn follow_history_through_a_full_disk(cluster: &mut Cluster) {
    let mut follow = cluster.command("history --follow --entity-type project -o json");
    let mut follower = Background(follow.stdout(Stdio::piped()).spawn().unwrap());
    // A thread passes the lines through a channel, so that the test can wait with a timeout.
    let lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let (line_sender, line_receiver) = mpsc::channel();
    thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| line_sender.send(line)));
    let next_project = |timeout| {
        let line = line_receiver.recv_timeout(timeout).ok()?;
        let event: Value = serde_json::from_str(&line).unwrap();
        Some(event["entityName"].clone())
    };
    assert_eq!(next_project(TIMEOUT).unwrap(), "default");

    // The index accepts writes until it first fails to flush them, so the test creates projects
    // until the follower does not print one.
    let filler = fill_disk(&cluster.layout.projections());
    let mut delayed = None;
    for number in 0..10_000 {
        let name = format!("p{number}");
        cluster.ask(&format!("project create {name}"));
        let Some(printed) = next_project(Duration::from_secs(3)) else {
            delayed = Some(name);
            break;
        };
        assert_eq!(printed, name);
    }
    let delayed = delayed.unwrap();
    assert_eq!(column(&cluster.ask("project list"), "name").last(), Some(&delayed));

    fs::remove_file(filler).unwrap();
    cluster.ask("project create later");
    assert_eq!(next_project(TIMEOUT).unwrap(), delayed);
    assert_eq!(next_project(TIMEOUT).unwrap(), "later");
}

#[test]
fn a_bus_at_its_storage_limit_refuses_commands_until_the_limit_is_raised() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    // `allot up` restarts the NATS server, which then reads the edited file.
    let change_storage_limit = |old: &str, new: &str| {
        let path = cluster.layout.config("bus.conf");
        let bus_pid = cluster.pid_of("bus-1");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(&path, config.replace(old, new)).unwrap();
        signal(bus_pid, Signal::SIGTERM);
        wait_until("the bus to end", || !is_alive(bus_pid));
    };
    let submit_large = |number: usize| {
        let padding = "x".repeat(30_000);
        cluster.run(&format!("-o json training submit w{number} -g 9 -- echo {padding}"))
    };

    change_storage_limit("1024TB", "100KB");
    let mut submissions = (0..10).map(submit_large).enumerate();
    let (accepted_count, refused) =
        submissions.find(|(_, output)| !output.status.success()).unwrap();
    let (code, message) = refusal_of(&refused);
    assert!(accepted_count > 0, "{message}");
    assert_eq!(code, "no-space", "{message}");
    assert!(message.contains("raise its `max_file_store`"), "{message}");
    assert_eq!(cluster.ask("workload list").as_array().unwrap().len(), accepted_count);

    change_storage_limit("100KB", "1024TB");
    wait_until("the command to be taken", || submit_large(accepted_count).status.success());
    assert_eq!(cluster.ask("workload list").as_array().unwrap().len(), accepted_count + 1);
}
