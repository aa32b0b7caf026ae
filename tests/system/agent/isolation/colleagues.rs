//! Isolation between the members of one project, and between the owner of an `allot up` cluster
//! and its other users, who are called guests.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    process::Command,
};

use nix::sys::signal::Signal;

use crate::system::{
    agent::{
        containers::image,
        machine::{NO_GPUS_OR_CONTAINERS, PODMAN, on_a_machine},
        tenants::tenants,
    },
    cluster::{ALLOT, Background, Cluster, signal, text, wait_until},
    people::Person,
    tools::in_namespaces,
};

/// Runs a command as this person, and returns what it printed.
fn stdout_of(person: &Person<'_>, line: &str) -> String {
    text(&person.command(line).output().unwrap().stdout)
}

#[test]
fn colleagues_cannot_read_enter_or_end_each_others_work() {
    on_a_machine(&[], |machine| {
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let [ann, amy, _] = tenants(machine);
        let script = "echo notes > notes; echo $(id -u) $$ $PWD; exec sleep 600";
        let (_, line) = ann.start("w -e TOKEN=secret", script);
        let words: Vec<_> = line.split(' ').collect();
        let [uid, pid, folder] = words[..] else { panic!("{line}") };
        assert_eq!(ann.person.ask("whoami")["runsAsUid"].to_string(), uid);

        // The script prints a line for each of three files that it can read, and a fourth if it
        // can signal the process. Ann's other pods can do all four, and Amy's none.
        let probe = format!(
            "(for path in /proc/{pid}/environ /proc/{pid}/cmdline {folder}/notes; \
                 do cat $path > /dev/null && echo $path; done
             kill -0 {pid} && echo signal; true) 2> /dev/null"
        );
        assert_eq!(ann.complete("own", &probe).lines().count(), 4);
        assert_eq!(amy.complete("pry", &probe), "");

        for line in
            ["workload exec w -- true", "cp w:notes .", "workload suspend w", "workload delete w"]
        {
            let (_, message) = amy.person.refusal(line);
            assert!(message.contains("keeps that to a workload's creator"), "{line}");
        }

        // A project administrator is exempt, and a setting lifts the restriction for everyone.
        let lead =
            machine.cluster.service_account("lead", "project-administrator", "project/default");
        lead.ask("workload suspend w");
        let verdict = machine.cluster.ask("access check amy resume workload/default/w");
        assert_eq!(verdict["allowed"], false);
        let (code, _) = amy.person.refusal("workload resume w");
        assert_eq!(code, "forbidden");
        machine.cluster.ask("settings update --restrict-to-creator=false");
        amy.person.ask("workload resume w");
    });
}

#[test]
fn a_volume_is_shared_through_the_projects_group_and_only_on_purpose() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("mkdir /run/class");
        let _agent = machine.agent("--container-network none --storage-class local=/run/class");
        let [ann, amy, _] = tenants(machine);
        let new_volume = "--new-pvc claimname=home,path=/data";
        let existing_volume = "--existing-pvc claimname=home,path=/data";

        // `--new-pvc` reuses a volume for its creator, but not for a colleague.
        let script = "mkdir /data/runs; echo ann > /data/runs/log";
        ann.complete(&image(&format!("first {new_volume}")), script);
        ann.complete(&format!("again {new_volume}"), "echo ann > /data/runs/other");
        let (code, message) =
            amy.person.refusal(&format!("training submit taken {new_volume} -- true"));
        assert_eq!(code, "conflict", "{message}");
        assert!(message.contains("ann has already created a volume named home"), "{message}");

        // A colleague who asks for the existing volume can change its files and add others.
        let append =
            "cd /data/runs; echo amy | tee -a log other new > /dev/null; cat log other | xargs";
        let output = amy.complete(&image(&format!("shared {existing_volume}")), append);
        assert_eq!(output, "ann amy ann amy");

        // In version 1 of the agent's on-disk format, a volume's files belong to the project's UID.
        // The agent opens them to the group, and must not follow a link out of the volume while it
        // does so.
        let project_uid = machine.cluster.ask("project describe default")["uid"].take();
        machine.sh(&format!(
            "cd /run/class/allot-volumes; rm *.shared; cd home-*; \
                 mkdir -m 755 old; echo old > old/log
             chown -R {project_uid}:{project_uid} old; \
                 ln -s $T/private link; echo x > $T/private; chmod 600 $T/private"
        ));
        let append = "echo amy >> /data/old/log; touch /data/old/new; cat /data/old/log | xargs";
        assert_eq!(amy.complete(&format!("upgraded {existing_volume}"), append), "old amy");
        assert_eq!(machine.sh("stat -c %a private"), "600");
    });
}

#[test]
fn under_allot_up_as_root_a_guest_runs_under_their_own_id_and_reads_no_key() {
    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --trust friend");
        let [guest, friend] = ["guest", "friend"]
            .map(|name| cluster.service_account(name, "project-administrator", "project/default"));

        // The script prints its UID, a file that it has written, and how many bytes of the
        // cluster's keys it can read.
        let state = cluster.layout.root().display().to_string();
        let script = format!(
            "id -u; echo kept > $PWD/notes; cat notes; \
             cd /; cat {state}/cluster.json {state}/admin.json | wc -c"
        );
        let submit =
            |name| format!("training submit {name} --wait -- sh -c '({script}) 2> /dev/null'");
        let uid = guest.ask("whoami")["runsAsUid"].take();
        assert_eq!(stdout_of(&guest, &submit("guests")), format!("{uid}\nkept\n0\n"));
        assert_eq!(guest.run("cp guests:notes copied").status.code(), Some(0));
        assert!(stdout_of(&friend, &submit("friends")).starts_with("0\nkept\n"));

        // The owner's pods run as root, so only a trusted user may enter them.
        cluster.submit("owners", "exec sleep 600");
        cluster.wait_for_phase("Running", "owners");
        let (_, message) = guest.refusal("workload exec owners -- true");
        assert!(message.contains("--trust guest"));
        assert_eq!(stdout_of(&friend, "workload exec owners -- id -u"), "0\n");
    });
}

/// Starts the copy of `allot up` in the test's folder as user 4321, and waits until it is ready.
fn start_up_without_root(cluster: &Cluster, flags: &[&str]) -> Background {
    let log = fs::File::create(cluster.path("up.log")).unwrap();
    let process = Command::new("setpriv")
        .args(["--reuid=4321", "--regid=4321", "--clear-groups"])
        .args(["./allot", "up", "--dir=state", "--nodes=1"])
        .args(flags)
        .current_dir(cluster.path(""))
        .env("ALLOT_NATS_SERVER", cluster.path("nats-server"))
        .env("HOME", cluster.path(""))
        .stdout(log)
        .spawn();
    let up = Background(process.unwrap());
    wait_until("allot up", || {
        fs::read_to_string(cluster.path("up.log")).unwrap().starts_with("ready")
    });
    up
}

#[test]
fn under_allot_up_without_root_a_guest_is_refused_until_the_owner_trusts_them() {
    in_namespaces(&["setpriv --version"], || {
        // The programs are copied to a folder that user 4321 can reach.
        let cluster = Cluster::not_started("", &[]);
        fs::set_permissions(cluster.path(""), PermissionsExt::from_mode(0o777)).unwrap();
        fs::copy(ALLOT, cluster.path("allot")).unwrap();
        fs::copy(allot_deploy::nats_server::find().unwrap(), cluster.path("nats-server")).unwrap();

        let mut up = start_up_without_root(&cluster, &[]);
        let guest = cluster.service_account("guest", "ai-practitioner", "project/default");
        let submit = "training submit w --wait -- id -u";
        let (code, message) = guest.refusal(submit);
        assert_eq!(code, "forbidden", "{message}");
        assert!(message.contains("`allot up --trust guest`"), "{message}");

        signal(up.0.id() as i32, Signal::SIGTERM);
        up.0.wait().unwrap();
        // The commands above ran as root, and rewrote this file when they renewed their token.
        chown(cluster.layout.admin_config(), Some(4321), None).unwrap();
        let _up = start_up_without_root(&cluster, &["--trust", "Guest"]);
        assert_eq!(stdout_of(&guest, submit), "4321\n");
    });
}
