//! A pod's files across attempts and nodes, on real agents.

use super::{
    containers::{image, with_each_engine},
    machine::{Agent, IMAGE, Machine, PODMAN, on_a_machine},
};
use crate::system::cluster::{column, wait_for, wait_until};

const PLAIN: &str = "--exclude-gpus all --container-engine none";

/// Counts its attempts in a file of the working directory, and then runs until it is stopped.
const COUNT: &str = "echo x >> count; echo $(wc -l < count) $ALLOT_NODE; exec sleep 600";

/// Submits a script that runs in the pod's default working directory.
fn submit(machine: &Machine, workload: &str, script: &str) {
    let command = if workload.contains("-i ") { "--command" } else { "" };
    let script = shlex::try_quote(script).unwrap();
    machine.cluster.ask(&format!("{workload} --cpu-core-request 0.01 {command} -- sh -c {script}"));
}

/// Waits until this attempt has written so many lines.
fn output_of(machine: &Machine, name: &str, attempt: u32, lines: usize) -> Vec<String> {
    machine.output(&format!("{name} --attempt {attempt}"), lines)
}

fn restart(machine: &Machine, name: &str) {
    machine.cluster.ask(&format!("workload suspend {name}"));
    machine.cluster.reach("Stopped", name);
    machine.cluster.ask(&format!("workload resume {name}"));
}

/// The nodes `a` and `b`, of which only `a` takes work at first.
fn two_agents<'a>(machine: &'a Machine, flags: &str) -> [Agent<'a>; 2] {
    let agents = ["a", "b"].map(|name| machine.agent_named(name, flags));
    machine.cluster.ask("node cordon b");
    agents
}

fn move_from(machine: &Machine, from: &str, to: &str) {
    machine.cluster.ask(&format!("node uncordon {to}"));
    machine.cluster.ask(&format!("node drain {from}"));
}

#[track_caller]
fn assert_starts_afresh(machine: &Machine, name: &str, attempt: u32, why: &str) {
    let output = output_of(machine, name, attempt, 2);
    let said = format!("attempt {attempt} starts afresh");
    assert!(
        output[0].contains(&said) && output[0].contains(why) && output[1].starts_with("1 "),
        "{output:?}"
    );
    wait_until("describe to tell of it", || {
        machine.cluster.print(&format!("workload describe {name}")).contains(why)
    });
    let history = column(&machine.cluster.ask(&format!("history --entity-name {name}")), "message");
    assert!(
        history.iter().any(|message| message.contains(&said) && message.contains(why)),
        "{history:?}"
    );
}

#[test]
fn files_follow_a_pod_from_node_to_node_exactly_as_they_were() {
    on_a_machine(&[], |machine| {
        let _agents = two_agents(machine, PLAIN);
        let script = "if [ ! -e count ]; then
                        head -c 5000000 /dev/urandom > weights; ln weights same; ln -s weights latest; truncate -s 1G sparse
                        mkdir -p 'a b/closed' empty; echo kept > 'a b/closed/file'; chmod 500 'a b/closed'; touch -d 2020-01-01 weights
                        mkfifo pipe; echo notes > ~/notes; cksum weights > sum
                      fi
                      echo $(cksum weights | cmp - sum && cat ~/notes 'a b/closed/file') $(stat -c '%h %Y' weights) \
                           $(readlink latest) $(stat -c %a 'a b/closed' .) $(find . ! -user $(id -u) | wc -l) $(ls -d empty)";
        submit(machine, "workspace submit w --preemptible", &format!("{script}; {COUNT}"));
        let first = output_of(machine, "w", 1, 2);
        assert!(
            first[0].starts_with("notes kept 2 1577")
                && first[0].ends_with("weights 500 700 0 empty"),
            "{first:?}"
        );

        move_from(machine, "a", "b");
        assert_eq!(output_of(machine, "w", 2, 2), [&first[0], "2 b"]);
        // The folder that the first attempt left on `a` is stale by now.
        move_from(machine, "b", "a");
        assert_eq!(output_of(machine, "w", 3, 2), [&first[0], "3 a"]);
        assert!(machine.cluster.ask("workload describe w")["freshStart"].is_null());
    });
}

#[test]
fn a_pod_whose_files_cannot_follow_says_so_everywhere_and_they_can_still_be_fetched() {
    on_a_machine(&[], |machine| {
        let [mut a, mut b] = two_agents(machine, &format!("{PLAIN} --move-limit 1Mi"));
        submit(
            machine,
            "training submit w",
            &format!("[ $ALLOT_ATTEMPT = 1 ] && head -c 2000000 /dev/zero > big; {COUNT}"),
        );
        output_of(machine, "w", 1, 1);
        move_from(machine, "a", "b");
        assert_starts_afresh(machine, "w", 2, "the --move-limit of b is 1Mi");

        machine.cluster.apply(
            "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 6s, nodeLostAfter: 6s}}",
        );
        machine.cluster.ask("node uncordon a");
        b.kill();
        assert_starts_afresh(machine, "w", 3, "they are on b, which is down");

        a.restart();
        machine.cluster.print("cp w:big fetched --attempt 1");
        assert_eq!(machine.sh("wc -c < fetched"), "2000000");
    });
}

#[test]
fn a_pod_waits_for_the_node_that_has_its_files() {
    on_a_machine(&[], |machine| {
        let [mut a, _b] = two_agents(machine, PLAIN);
        submit(machine, "training submit w", COUNT);
        output_of(machine, "w", 1, 1);
        machine.cluster.ask("node drain a");
        wait_until("its pod to end", || machine.cluster.ask("node describe a")["pods"] == 0);
        a.kill();
        machine.cluster.ask("node uncordon b");
        wait_until("it to say what it waits for", || {
            machine.cluster.print("workload why w").contains("waiting up to 5m for a")
        });
        a.restart();
        assert_eq!(output_of(machine, "w", 2, 1), ["2 b"]);
    });
}

#[test]
fn files_on_shared_storage_outlive_their_node() {
    on_a_machine(&[], |machine| {
        machine.sh("mkdir /run/shared");
        let [a, _b] = two_agents(machine, &format!("{PLAIN} --storage-class shared=/run/shared"));
        submit(machine, "training submit done", "echo result > model");
        submit(machine, "training submit w", COUNT);
        machine.finish("done", "Completed");
        output_of(machine, "w", 1, 1);
        machine.cluster.apply(
            "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 6s, nodeLostAfter: 6s}}",
        );
        machine.cluster.ask("node uncordon b");
        drop(a);
        machine.sh("rm -r a");
        assert_eq!(output_of(machine, "w", 2, 1), ["2 b"]);
        machine.cluster.print("cp done:model .");
        assert_eq!(machine.sh("cat model"), "result");
    });
}

#[test]
fn a_container_keeps_its_working_directory_and_a_workspace_its_home() {
    with_each_engine("", |machine, list| {
        let engine = list.split(" ps").next().unwrap();
        machine.sh(&format!(
            "mkdir -p image/app image/home/ann code; echo shipped | tee image/app/code image/home/ann/.profile image/top > code/code
             chown -R 1500 image/home/ann; echo ann:x:1500:1500::/home/ann:/bin/sh >> image/etc/passwd
             tar -C image -c . | {engine} import -c 'ENV PATH=/bin' - rooted:1
             tar -C image -c . | {engine} import -c 'ENV PATH=/bin' -c 'WORKDIR /app' -c 'USER ann' - app:1"
        ));
        let cases = [
            ("training", "in-root -i rooted:1", "top", "/allot/work"),
            ("training", "in-app -i app:1", "code", "/app"),
            ("training", "named -i rooted:1 --working-dir /new/folder", "/top", "/new/folder"),
            ("training", "uploaded -i app:1 --upload code", "code", "/upload"),
            (
                "training",
                "scratch -i rooted:1 --empty-dir-volume path=/s --working-dir /s",
                "/top",
                "/s",
            ),
            ("workspace", "lab -i app:1 --preemptible", "~/.profile", "/app"),
            ("workspace", "own-home -i app:1 --preemptible --create-home-dir", "code", "/app"),
        ];
        for (kind, workload, shipped, working_dir) in cases {
            let name = workload.split(' ').next().unwrap();
            let files = if kind == "workspace" { "count ~/count" } else { "count" };
            let script = format!(
                "echo x | tee -a {files} > /dev/null; echo $PWD $(cat {shipped} {files}); exec sleep 600"
            );
            submit(
                machine,
                &format!("{kind} submit {workload} --termination-grace-period 0"),
                &script,
            );
            let expected = |attempt: usize| {
                format!("{working_dir} shipped{}", " x".repeat(attempt * files.split(' ').count()))
            };
            assert_eq!(output_of(machine, name, 1, 1), [expected(1)]);
            restart(machine, name);
            assert_eq!(output_of(machine, name, 2, 1), [expected(2)]);
            machine.cluster.ask(&format!("workload suspend {name}"));
            machine.cluster.reach("Stopped", name);
            for path in files.split(' ').chain([format!("{working_dir}/count").as_str()]) {
                machine.cluster.print(&format!("cp {name}:{path} copy"));
                assert_eq!(machine.sh("cat copy; rm copy"), "x\nx", "{name}:{path}");
            }
        }
        assert!(machine.cluster.refusal("cp in-app:/etc/passwd .").1.contains("was not kept"));
        assert_eq!(machine.sh(list), "");
    });
}

#[test]
fn a_containers_files_move_with_their_owners_and_no_link_leads_a_copy_out() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agents = two_agents(machine, "--exclude-gpus all --container-network none");
        let outside = machine.path("a").display().to_string();
        let script = format!(
            "[ -e count ] || {{ touch theirs; chown 77:78 theirs; ln -s {outside} out; }}; stat -c %u:%g theirs; {COUNT}"
        );
        submit(
            machine,
            &format!("training submit {} --termination-grace-period 0", image("w")),
            &script,
        );
        output_of(machine, "w", 1, 2);
        move_from(machine, "a", "b");
        assert_eq!(output_of(machine, "w", 2, 2), ["77:78", "2 b"]);

        machine.cluster.ask("workload suspend w");
        machine.cluster.reach("Stopped", "w");
        machine.sh("touch planted");
        for line in ["w:out/identity.json .", "planted w:out/planted", "w:../attempts.pb ."] {
            machine.cluster.refusal(&format!("cp {line}"));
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
        let mounts = "--datavolume name=sets,mountpath=/absent/sets --existing-pvc claimname=runs,path=/etc/absent";
        let script = "cat /absent/sets/input/a | tee /etc/absent/result; ! touch /absent/sets/b 2> /dev/null; touch out/seen; ls /etc/passwd";
        assert_eq!(machine.complete(&format!("w {mounts}"), script), "sample\n/etc/passwd");
        machine.sh("[ ! -e /absent ]; [ ! -e /etc/absent ]; [ -e out/seen ]");

        cluster.print("cp volume/runs:result .");
        assert_eq!(machine.sh("cat result"), "sample");
        let reader = format!("reader -i {IMAGE} --existing-pvc claimname=runs,path=/runs");
        assert_eq!(machine.complete(&reader, "cat /runs/result"), "sample");
        let history =
            column(&cluster.ask("history --entity-type volume --action connect"), "message");
        assert_eq!(history, ["opened to copy files to it", "opened to copy files from it"]);

        cluster.ask("project create other");
        let outsider = cluster.robot("outsider", "ai-practitioner", "project/other");
        assert_eq!(outsider.refusal("cp volume/runs:result . -p other").0, "not-found");
        assert_eq!(
            cluster
                .robot("viewer", "viewer", "project/default")
                .refusal("cp volume/runs:result .")
                .0,
            "forbidden"
        );
    });
}

#[test]
fn results_go_when_their_time_is_up_but_not_while_the_workload_can_run_again() {
    on_a_machine(&[], |machine| {
        let _agent = machine.agent(&format!("{PLAIN} --keep-results-for 1s"));
        submit(machine, "training submit paused", COUNT);
        output_of(machine, "paused", 1, 1);
        machine.cluster.ask("workload suspend paused");
        machine.cluster.reach("Stopped", "paused");
        submit(machine, "training submit done", "touch model");
        machine.finish("done", "Completed");
        let message = wait_for("the result to go", || {
            let is_gone = machine.sh("ls n/pods; find n -name model").is_empty();
            is_gone.then(|| machine.cluster.refusal("cp done:model .").1)
        });
        assert!(message.contains("n no longer has them"), "{message}");
        machine.cluster.ask("workload resume paused");
        assert_eq!(output_of(machine, "paused", 2, 1), ["2 n"]);
    });
}

#[test]
fn a_working_directory_in_format_version_1_is_carried_on() {
    on_a_machine(&[], |machine| {
        let mut agent = machine.agent(PLAIN);
        submit(machine, "training submit w", COUNT);
        output_of(machine, "w", 1, 1);
        machine.cluster.ask("workload suspend w");
        machine.cluster.reach("Stopped", "w");
        agent.kill();
        machine.sh("mv n/files/*/work n/pods/*/; rm -r n/files");
        agent.restart();
        machine.cluster.print("cp w:count .");
        machine.cluster.ask("workload resume w");
        assert_eq!(output_of(machine, "w", 2, 1), ["2 n"]);
    });
}
