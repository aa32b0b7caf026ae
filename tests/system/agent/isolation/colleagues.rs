//! Members of one project, and guests of an `allot up`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::system::{
    agent::{
        containers::image,
        machine::{PODMAN, on_a_machine},
        tenants::tenants,
    },
    cluster::{ALLOT, Background, Cluster, text, wait_until},
    tools::in_namespaces,
};

#[test]
fn colleagues_cannot_read_enter_or_end_each_others_work() {
    on_a_machine(&[], |machine| {
        let _agent = machine.agent("--exclude-gpus all --container-engine none");
        let [ann, amy, _] = tenants(machine);
        let (_, line) = ann.start(
            "w -e TOKEN=secret",
            "echo notes > notes; echo $(id -u) $$ $PWD; exec sleep 600",
        );
        let [uid, pid, folder] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert_eq!(ann.person.ask("whoami")["runsAsUid"].to_string(), uid);

        let pry = format!(
            "for path in /proc/{pid}/environ /proc/{pid}/cmdline {folder}/notes; do cat $path > /dev/null && echo $path; done
             kill -0 {pid} && echo signal; true"
        );
        let pry = format!("({pry}) 2> /dev/null");
        assert_eq!(ann.complete("own", &pry).lines().count(), 4);
        assert_eq!(amy.complete("pry", &pry), "");

        for line in
            ["workload exec w -- true", "cp w:notes .", "workload suspend w", "workload delete w"]
        {
            assert!(
                amy.person.refusal(line).1.contains("keeps that to a workload's creator"),
                "{line}"
            );
        }
        let lead = machine.cluster.robot("lead", "project-administrator", "project/default");
        lead.ask("workload suspend w");
        assert_eq!(amy.person.refusal("workload resume w").0, "forbidden");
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
        let new = "--new-pvc claimname=home,path=/data";
        let existing = "--existing-pvc claimname=home,path=/data";
        ann.complete(
            &image(&format!("first {new}")),
            "mkdir /data/runs; echo ann > /data/runs/log",
        );
        ann.complete(&format!("again {new}"), "echo ann > /data/runs/other");
        let (code, message) = amy.person.refusal(&format!("training submit taken {new} -- true"));
        assert!(
            code == "conflict" && message.contains("ann has already created a volume named home"),
            "{message}"
        );
        let append =
            "cd /data/runs; echo amy | tee -a log other new > /dev/null; cat log other | xargs";
        assert_eq!(amy.complete(&image(&format!("shared {existing}")), append), "ann amy ann amy");

        // This is a volume as format version 1 left it, with files of the project's own UID.
        let project = machine.cluster.ask("project describe default")["uid"].take();
        machine.sh(&format!(
            "cd /run/class/allot-volumes; rm *.shared; cd home-*; mkdir -m 755 old; echo old > old/log
             chown -R {project}:{project} old; ln -s $T/private link; echo x > $T/private; chmod 600 $T/private"
        ));
        let append = "echo amy >> /data/old/log; touch /data/old/new; cat /data/old/log | xargs";
        assert_eq!(amy.complete(&format!("upgraded {existing}"), append), "old amy");
        assert_eq!(machine.sh("stat -c %a private"), "600");
    });
}

#[test]
fn under_allot_up_as_root_a_guest_runs_under_their_own_id_and_reads_no_key() {
    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --trust friend");
        let [guest, friend] = ["guest", "friend"]
            .map(|name| cluster.robot(name, "project-administrator", "project/default"));
        let state = cluster.layout.root().display().to_string();
        let script = format!(
            "id -u; echo kept > $PWD/notes; cat notes; cd /; cat {state}/cluster.json {state}/admin.json | wc -c"
        );
        let run =
            |name| format!("training submit {name} --wait -- sh -c '({script}) 2> /dev/null'");
        let uid = guest.ask("whoami")["runsAsUid"].take();
        assert_eq!(
            text(&guest.command(&run("guests")).output().unwrap().stdout),
            format!("{uid}\nkept\n0\n")
        );
        assert_eq!(guest.run("cp guests:notes copied").status.code(), Some(0));
        assert!(
            text(&friend.command(&run("friends")).output().unwrap().stdout)
                .starts_with("0\nkept\n")
        );

        cluster.submit("owners", "exec sleep 600");
        cluster.reach("Running", "owners");
        assert!(guest.refusal("workload exec owners -- true").1.contains("--trust guest"));
        assert_eq!(
            text(&friend.command("workload exec owners -- id -u").output().unwrap().stdout),
            "0\n"
        );
    });
}

#[test]
fn under_allot_up_without_root_a_guest_is_refused_until_the_owner_trusts_them() {
    in_namespaces(&["setpriv --version"], || {
        let cluster = Cluster::not_started("", &[]);
        fs::set_permissions(cluster.path(""), PermissionsExt::from_mode(0o777)).unwrap();
        fs::copy(ALLOT, cluster.path("allot")).unwrap();
        fs::copy(allot_deploy::nats_server::find().unwrap(), cluster.path("nats-server")).unwrap();
        let start = |flags: &[&str]| {
            let mut up = Command::new("setpriv");
            up.args([
                "--reuid=4321",
                "--regid=4321",
                "--clear-groups",
                "./allot",
                "up",
                "--dir=state",
                "--nodes=1",
            ]);
            up.args(flags)
                .current_dir(cluster.path(""))
                .env("ALLOT_NATS_SERVER", cluster.path("nats-server"));
            let log = fs::File::create(cluster.path("up.log")).unwrap();
            let up = Background(up.env("HOME", cluster.path("")).stdout(log).spawn().unwrap());
            wait_until("allot up", || {
                fs::read_to_string(cluster.path("up.log")).unwrap().starts_with("ready")
            });
            up
        };
        let mut up = start(&[]);
        let guest = cluster.robot("guest", "ai-practitioner", "project/default");
        let submit = "training submit w --wait -- id -u";
        let (code, message) = guest.refusal(submit);
        assert!(code == "forbidden" && message.contains("`allot up --trust guest`"), "{message}");

        crate::system::cluster::signal(up.0.id() as i32, nix::sys::signal::Signal::SIGTERM);
        up.0.wait().unwrap();
        // The commands above ran as root, and have renewed this file.
        std::os::unix::fs::chown(cluster.layout.admin_config(), Some(4321), None).unwrap();
        let _up = start(&["--trust", "Guest"]);
        assert_eq!(text(&guest.command(submit).output().unwrap().stdout), "4321\n");
    });
}
