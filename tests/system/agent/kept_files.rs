//! How real agents keep a pod's files between attempts, and move them between nodes.

use super::{
    containers::{image, list_containers, with_each_engine},
    machine::{Agent, IMAGE, Machine, NO_GPUS_OR_CONTAINERS, PODMAN, on_a_machine},
};
use crate::system::cluster::{column, wait_until};

/// Counts attempts in a file in the working directory, prints the count and the node, and runs
/// until it is stopped. The output `2 b` means that the first attempt's file has reached node `b`.
const COUNT_ATTEMPTS: &str = "echo x >> count; echo $(wc -l < count) $ALLOT_NODE; exec sleep 600";

/// Settings with which a silent node counts as lost after six seconds.
const SHORT_NODE_TIMEOUTS: &str =
    "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 6s, nodeLostAfter: 6s}}";

/// Submits a script that runs in the pod's default working directory. `command` is the start of
/// the command line, such as `training submit w`.
fn submit(machine: &Machine, command: &str, script: &str) {
    let command_flag = if command.contains("-i ") { "--command" } else { "" };
    let script = shlex::try_quote(script).unwrap();
    let line = format!("{command} --cpu-core-request 0.01 {command_flag} -- sh -c {script}");
    machine.cluster.ask(&line);
}

/// Waits until this attempt has printed at least `lines` lines, and returns them.
fn attempt_output(machine: &Machine, name: &str, attempt: u32, lines: usize) -> Vec<String> {
    machine.output(&format!("{name} --attempt {attempt}"), lines)
}

/// Starts the nodes `a` and `b`. Node `b` is cordoned, so the first attempt runs on `a`.
fn two_agents<'a>(machine: &'a Machine, flags: &str) -> [Agent<'a>; 2] {
    let agents = ["a", "b"].map(|name| machine.agent_named(name, flags));
    machine.cluster.ask("node cordon b");
    agents
}

fn move_pods(machine: &Machine, from: &str, to: &str) {
    machine.cluster.ask(&format!("node uncordon {to}"));
    machine.cluster.ask(&format!("node drain {from}"));
}

/// Checks that an attempt of [`COUNT_ATTEMPTS`] starts without the earlier files, and that its
/// output, its description and its history all give the `cause`.
#[track_caller]
fn assert_starts_afresh(machine: &Machine, name: &str, attempt: u32, cause: &str) {
    let notice = format!("attempt {attempt} starts afresh");
    let is_notice = |message: &String| message.contains(&notice) && message.contains(cause);

    let output = attempt_output(machine, name, attempt, 2);
    assert!(is_notice(&output[0]), "{output:?}");
    assert!(output[1].starts_with("1 "), "{output:?}");

    wait_until("describe to tell of it", || {
        machine.cluster.print(&format!("workload describe {name}")).contains(cause)
    });

    let history = column(&machine.cluster.ask(&format!("history --entity-name {name}")), "message");
    assert!(history.iter().any(is_notice), "{history:?}");
}

#[test]
fn files_follow_a_pod_from_node_to_node_exactly_as_they_were() {
    on_a_machine(&[], |machine| {
        let _agents = two_agents(machine, NO_GPUS_OR_CONTAINERS);
        // The first attempt creates files that are awkward to copy. Every attempt then prints one
        // line with their contents, link count, time, modes and ownership.
        let script = "if [ ! -e count ]; then
                        head -c 5000000 /dev/urandom > weights; ln weights same; \
                            ln -s weights latest; truncate -s 1G sparse
                        mkdir -p 'a b/closed' empty; echo kept > 'a b/closed/file'; \
                            chmod 500 'a b/closed'; touch -d 2020-01-01 weights
                        mkfifo pipe; echo notes > ~/notes; cksum weights > sum
                      fi
                      echo $(cksum weights | cmp - sum && cat ~/notes 'a b/closed/file') \
                           $(stat -c '%h %Y' weights) $(readlink latest) \
                           $(stat -c %a 'a b/closed' .) $(find . ! -user $(id -u) | wc -l) \
                           $(ls -d empty)";
        submit(machine, "workspace submit w --preemptible", &format!("{script}; {COUNT_ATTEMPTS}"));
        let first = attempt_output(machine, "w", 1, 2);
        assert!(first[0].starts_with("notes kept 2 1577"), "{first:?}");
        assert!(first[0].ends_with("weights 500 700 0 empty"), "{first:?}");

        move_pods(machine, "a", "b");
        assert_eq!(attempt_output(machine, "w", 2, 2), [&first[0], "2 b"]);

        // The folder that the first attempt left on `a` is out of date, and must not be used.
        move_pods(machine, "b", "a");
        assert_eq!(attempt_output(machine, "w", 3, 2), [&first[0], "3 a"]);
        assert!(machine.describe("w")["freshStart"].is_null());
    });
}

#[test]
fn a_pod_whose_files_cannot_follow_says_so_everywhere_and_they_can_still_be_fetched() {
    on_a_machine(&[], |machine| {
        let flags = format!("{NO_GPUS_OR_CONTAINERS} --move-limit 1Mi");
        let [mut agent_a, mut agent_b] = two_agents(machine, &flags);
        let script =
            format!("[ $ALLOT_ATTEMPT = 1 ] && head -c 2000000 /dev/zero > big; {COUNT_ATTEMPTS}");
        submit(machine, "training submit w", &script);
        attempt_output(machine, "w", 1, 1);

        // The first attempt's files are too large to move.
        move_pods(machine, "a", "b");
        assert_starts_afresh(machine, "w", 2, "the --move-limit of b is 1Mi");

        // The second attempt's files are on a node that is lost.
        machine.cluster.apply(SHORT_NODE_TIMEOUTS);
        machine.cluster.ask("node uncordon a");
        agent_b.kill();
        assert_starts_afresh(machine, "w", 3, "they are on b, which is down");

        agent_a.restart();
        machine.cluster.print("cp w:big fetched --attempt 1");
        assert_eq!(machine.sh("wc -c < fetched"), "2000000");
    });
}

#[test]
fn a_pod_waits_for_the_node_that_has_its_files() {
    on_a_machine(&[], |machine| {
        let [mut agent_a, _agent_b] = two_agents(machine, NO_GPUS_OR_CONTAINERS);
        submit(machine, "training submit w", COUNT_ATTEMPTS);
        attempt_output(machine, "w", 1, 1);

        machine.cluster.ask("node drain a");
        wait_until("its pod to end", || machine.cluster.ask("node describe a")["pods"] == 0);
        agent_a.kill();
        machine.cluster.ask("node uncordon b");
        wait_until("it to say what it waits for", || {
            machine.cluster.print("workload why w").contains("waiting up to 5m for a")
        });

        agent_a.restart();
        assert_eq!(attempt_output(machine, "w", 2, 1), ["2 b"]);
    });
}

#[test]
fn files_on_shared_storage_outlive_their_node() {
    on_a_machine(&[], |machine| {
        machine.sh("mkdir /run/shared");
        let flags = format!("{NO_GPUS_OR_CONTAINERS} --storage-class shared=/run/shared");
        let [agent_a, _agent_b] = two_agents(machine, &flags);
        submit(machine, "training submit done", "echo result > model");
        submit(machine, "training submit w", COUNT_ATTEMPTS);
        machine.finish("done", "Completed");
        attempt_output(machine, "w", 1, 1);

        // Node `a` is lost together with its disk.
        machine.cluster.apply(SHORT_NODE_TIMEOUTS);
        machine.cluster.ask("node uncordon b");
        drop(agent_a);
        machine.sh("rm -r a");

        assert_eq!(attempt_output(machine, "w", 2, 1), ["2 b"]);
        machine.cluster.print("cp done:model .");
        assert_eq!(machine.sh("cat model"), "result");
    });
}

/// One way in which a container can get its working directory.
struct WorkingDirCase {
    kind: &'static str,
    /// The workload's name and flags.
    workload: &'static str,
    /// A file of the image or the upload, which must stay visible when the kept directories are
    /// mounted.
    shipped_file: &'static str,
    working_dir: &'static str,
}

const WORKING_DIR_CASES: [WorkingDirCase; 7] = [
    WorkingDirCase {
        kind: "training",
        workload: "in-root -i rooted:1",
        shipped_file: "top",
        working_dir: "/allot/work",
    },
    WorkingDirCase {
        kind: "training",
        workload: "in-app -i app:1",
        shipped_file: "code",
        working_dir: "/app",
    },
    WorkingDirCase {
        kind: "training",
        workload: "named -i rooted:1 --working-dir /new/folder",
        shipped_file: "/top",
        working_dir: "/new/folder",
    },
    WorkingDirCase {
        kind: "training",
        workload: "uploaded -i app:1 --upload code",
        shipped_file: "code",
        working_dir: "/upload",
    },
    WorkingDirCase {
        kind: "training",
        workload: "scratch -i rooted:1 --empty-dir-volume path=/s --working-dir /s",
        shipped_file: "/top",
        working_dir: "/s",
    },
    WorkingDirCase {
        kind: "workspace",
        workload: "lab -i app:1 --preemptible",
        shipped_file: "~/.profile",
        working_dir: "/app",
    },
    WorkingDirCase {
        kind: "workspace",
        workload: "own-home -i app:1 --preemptible --create-home-dir",
        shipped_file: "code",
        working_dir: "/app",
    },
];

/// Runs two attempts of the case, and checks that the second attempt and `allot cp` see the files.
fn assert_files_are_kept(machine: &Machine, case: WorkingDirCase) {
    let WorkingDirCase { kind, workload, shipped_file, working_dir } = case;
    let name = workload.split(' ').next().unwrap();

    // Each attempt appends an `x` to each of these files, and then prints them all.
    let files = if kind == "workspace" { "count ~/count" } else { "count" };
    let script = format!(
        "echo x | tee -a {files} > /dev/null; echo $PWD $(cat {shipped_file} {files}); \
         exec sleep 600"
    );
    let expected_output = |attempt: usize| {
        let marks = " x".repeat(attempt * files.split(' ').count());
        format!("{working_dir} shipped{marks}")
    };

    submit(machine, &format!("{kind} submit {workload} --termination-grace-period 0"), &script);
    assert_eq!(attempt_output(machine, name, 1, 1), [expected_output(1)]);
    machine.suspend(name);
    machine.cluster.ask(&format!("workload resume {name}"));
    assert_eq!(attempt_output(machine, name, 2, 1), [expected_output(2)]);

    machine.suspend(name);
    let absolute_path = format!("{working_dir}/count");
    for path in files.split(' ').chain([absolute_path.as_str()]) {
        machine.cluster.print(&format!("cp {name}:{path} copy"));
        assert_eq!(machine.sh("cat copy; rm copy"), "x\nx", "{name}:{path}");
    }
}

#[test]
fn a_container_keeps_its_working_directory_and_a_workspace_its_home() {
    with_each_engine("", |machine, engine| {
        // The image `rooted:1` starts in `/` as root, and `app:1` starts in `/app` as `ann`.
        machine.sh(&format!(
            "mkdir -p image/app image/home/ann code; \
                 echo shipped | tee image/app/code image/home/ann/.profile image/top > code/code
             chown -R 1500 image/home/ann; \
                 echo ann:x:1500:1500::/home/ann:/bin/sh >> image/etc/passwd
             tar -C image -c . | {engine} import -c 'ENV PATH=/bin' - rooted:1
             tar -C image -c . | \
                 {engine} import -c 'ENV PATH=/bin' -c 'WORKDIR /app' -c 'USER ann' - app:1"
        ));
        for case in WORKING_DIR_CASES {
            assert_files_are_kept(machine, case);
        }

        let (_, message) = machine.cluster.refusal("cp in-app:/etc/passwd .");
        assert!(message.contains("was not kept"));
        assert_eq!(list_containers(machine, engine), "");
    });
}

#[test]
fn a_containers_files_keep_their_owners_when_moved_and_cp_cannot_escape_their_folder() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agents = two_agents(machine, "--exclude-gpus all --container-network none");

        // The pod gives a file to another user, and makes a link to an agent's folder on the node.
        let agent_folder = machine.path("a").display().to_string();
        let script = format!(
            "[ -e count ] || {{ touch theirs; chown 77:78 theirs; ln -s {agent_folder} out; }}; \
             stat -c %u:%g theirs; {COUNT_ATTEMPTS}"
        );
        let command = format!("training submit {} --termination-grace-period 0", image("w"));
        submit(machine, &command, &script);
        attempt_output(machine, "w", 1, 2);
        move_pods(machine, "a", "b");
        assert_eq!(attempt_output(machine, "w", 2, 2), ["77:78", "2 b"]);

        // `allot cp` follows neither the link nor `..`.
        machine.suspend("w");
        machine.sh("touch planted");
        for paths in ["w:out/identity.json .", "planted w:out/planted", "w:../attempts.pb ."] {
            machine.cluster.refusal(&format!("cp {paths}"));
        }
        machine.sh("[ ! -e identity.json ]; [ ! -e a/planted ]");
    });
}

#[test]
fn a_host_process_mounts_volumes_and_cp_reaches_them() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("mkdir /run/volumes input; echo sample > input/a");
        let _agent = machine.agent(
            "--exclude-gpus all --container-network none --storage-class local=/run/volumes",
        );
        let cluster = &machine.cluster;
        for name in ["sets", "runs"] {
            cluster.ask(&format!("volume create {name} --scope project/default"));
        }
        cluster.print("cp input volume/sets:");

        // The mount points do not exist on the node, and must not be created there. The rest of
        // the node's files stay visible to the pod.
        let mounts = "--datavolume name=sets,mountpath=/absent/sets \
                      --existing-pvc claimname=runs,path=/etc/absent";
        let script = "cat /absent/sets/input/a | tee /etc/absent/result; \
                      ! touch /absent/sets/b 2> /dev/null; touch out/seen; ls /etc/passwd";
        assert_eq!(machine.complete(&format!("w {mounts}"), script), "sample\n/etc/passwd");
        machine.sh("[ ! -e /absent ]; [ ! -e /etc/absent ]; [ -e out/seen ]");

        // Both `allot cp` and a container can read the result, and each copy is in the history.
        cluster.print("cp volume/runs:result .");
        assert_eq!(machine.sh("cat result"), "sample");
        let reader = format!("reader -i {IMAGE} --existing-pvc claimname=runs,path=/runs");
        assert_eq!(machine.complete(&reader, "cat /runs/result"), "sample");
        let history =
            column(&cluster.ask("history --entity-type volume --action connect"), "message");
        assert_eq!(history, ["opened to copy files to it", "opened to copy files from it"]);

        // Neither a member of another project nor a viewer may copy it.
        cluster.ask("project create other");
        let outsider = cluster.service_account("outsider", "ai-practitioner", "project/other");
        let (code, _) = outsider.refusal("cp volume/runs:result . -p other");
        assert_eq!(code, "not-found");
        let viewer = cluster.service_account("viewer", "viewer", "project/default");
        let (code, _) = viewer.refusal("cp volume/runs:result .");
        assert_eq!(code, "forbidden");
    });
}

#[test]
fn results_expire_but_not_while_the_workload_can_run_again() {
    on_a_machine(&[], |machine| {
        let _agent = machine.agent(&format!("{NO_GPUS_OR_CONTAINERS} --keep-results-for 1s"));
        submit(machine, "training submit paused", COUNT_ATTEMPTS);
        attempt_output(machine, "paused", 1, 1);
        machine.suspend("paused");

        submit(machine, "training submit done", "touch model");
        machine.finish("done", "Completed");
        wait_until("the result to go", || machine.sh("ls n/pods; find n -name model").is_empty());
        let (_, message) = machine.cluster.refusal("cp done:model .");
        assert!(message.contains("n no longer has them"), "{message}");

        // The suspended workload's files are older, and are still there.
        machine.cluster.ask("workload resume paused");
        assert_eq!(attempt_output(machine, "paused", 2, 1), ["2 n"]);
    });
}

#[test]
fn a_working_directory_in_format_version_1_is_still_used() {
    on_a_machine(&[], |machine| {
        let mut agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        submit(machine, "training submit w", COUNT_ATTEMPTS);
        attempt_output(machine, "w", 1, 1);
        machine.suspend("w");

        // In version 1 of the agent's on-disk format, the working directory is inside the pod's
        // folder.
        agent.kill();
        machine.sh("mv n/files/*/work n/pods/*/; rm -r n/files");
        agent.restart();

        machine.cluster.print("cp w:count .");
        machine.cluster.ask("workload resume w");
        assert_eq!(attempt_output(machine, "w", 2, 1), ["2 n"]);
    });
}
