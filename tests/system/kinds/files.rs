//! Getting code in and results out: `--upload`, `cp` and SSH.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use allot_bus::service::Bus;
use allot_domain::{ProjectId, State};
use allot_event_log::{advance, uploads::Uploads};

use super::{binary, python, web, with_a_pod};
use crate::system::{
    cluster::{ALLOT, Background, Cluster, text, wait_until},
    tools::all_work,
};

/// In the test's folder.
#[track_caller]
fn sh(cluster: &Cluster, script: &str) -> String {
    let mut shell = Command::new("sh");
    let done = shell
        .args(["-ec", script])
        .current_dir(cluster.path(""))
        .env("ALLOT_CONFIG", cluster.layout.admin_config())
        .output()
        .unwrap();
    assert!(done.status.success(), "{script}: {}", text(&done.stderr));
    text(&done.stdout)
}

fn add_code(cluster: &Cluster) {
    sh(
        cluster,
        "mkdir -p code/'a b'/empty code/.git code/data; cd code; echo 'echo ran' > run; chmod +x run; ln -s run link; echo x > .git/x",
    );
    fs::write(cluster.path("code/a b/bytes"), binary()).unwrap();
}

#[test]
fn a_pod_starts_in_a_copy_of_the_upload_without_what_is_ignored_and_keeps_it() {
    let cluster = Cluster::start("--nodes 1");
    add_code(&cluster);
    sh(
        &cluster,
        "cd code; head -c 1500000 /dev/urandom > noise; touch data/big x.pt; echo data > .gitignore; echo '*.pt' > .allotignore",
    );
    let (sum, script) = (
        sh(&cluster, "cd code; cat noise a*/bytes | cksum"),
        "sh link; echo $(find . | LC_ALL=C sort); cat noise a*/bytes | cksum; touch left; [ $ALLOT_ATTEMPT = 2 ]",
    );
    let printed = cluster.print(&format!(
        "training submit w --upload code --backoff-limit 1 --wait -- sh -c '{script}'"
    ));
    let listing = |left| {
        format!(
            "ran\n. ./.allotignore ./.gitignore ./a b ./a b/bytes ./a b/empty{left} ./link ./noise ./run\n{sum}"
        )
    };
    assert_eq!(printed, listing("") + &listing(" ./left"));

    let viewer = cluster.robot("viewer", "viewer", "project/default");
    assert_eq!(viewer.refusal("training submit v --upload code -- true").0, "forbidden");
    sh(&cluster, "truncate -s 1G code/huge");
    let (code, message) = cluster.refusal("training submit huge --upload code -- true");
    assert!(code == "too-large" && message.contains("code/huge"), "{message}");
}

#[test]
fn an_upload_leaves_out_exactly_what_git_would_and_is_never_empty() {
    if !all_work("an upload from a repository", &["git --version"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1");
    sh(
        &cluster,
        "mkdir -p home/repo/sub/build home/repo/logs home/repo/nested; echo '*' | tee home/.gitignore > home/.allotignore
         cd home/repo; git init -q; printf '*.json\\nlogs/\\nbuild\\n' > .gitignore; echo local > .git/info/exclude; echo '*.pt' > .allotignore
         touch tracked.json ignored.json local logs/tracked logs/other sub/new.py sub/ignored.json sub/x.pt sub/build/out
         git add -f tracked.json logs/tracked
         cd nested; git init -q; echo secret > .gitignore; touch secret its.json",
    );
    let upload = |name: &str, folder: &str| {
        let done = cluster
            .run(&format!("training submit {name} --upload {folder} --wait -- sh -c 'echo $(find * -type f | sort)'"));
        (text(&done.stdout), text(&done.stderr))
    };
    let (files, notes) = upload("whole", "home/repo");
    assert_eq!(files, "logs/tracked nested/.gitignore nested/its.json sub/new.py tracked.json\n");
    assert!(notes.contains("the upload has 7 files and 31 bytes"), "{notes}");
    assert_eq!(upload("part", "home/repo/sub").0, "new.py\n");
    let (_, message) = cluster.refusal("training submit none --upload home/repo/sub/build -- true");
    assert!(message.contains("has no file to upload"), "{message}");
}

#[test]
fn a_node_fetches_an_upload_once_for_all_the_runs_of_a_sweep() {
    let cluster = Cluster::start("--nodes 1");
    add_code(&cluster);
    let cache = cluster.layout.node("node-1").join("uploads");
    let script =
        format!("stat -c %i {}/* >> {}; sh run", cache.display(), cluster.path("inodes").display());
    cluster.ask(&format!(
        "training submit sweep --runs 8 --parallelism 4 --upload code -- sh -c '{script}'"
    ));
    cluster.reach("Completed", "sweep");
    let inodes = cluster.lines("inodes", 8);
    assert!(inodes.len() == 8 && inodes.iter().all(|inode| *inode == inodes[0]), "{inodes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_is_kept_while_a_workload_names_it_and_only_for_its_project() {
    let cluster = Cluster::start("--nodes 1");
    add_code(&cluster);
    let upload = cluster.ask("training submit w --upload code -- true")["spec"]["upload"].take();
    cluster.ask("project create other");
    cluster.apply(&format!(
        "{{kind: Training, name: w, project: other, spec: {{command: 'true', upload: {upload}}}}}"
    ));
    assert!(
        cluster.reach("Failed", "w -p other")["reason"]["message"]
            .as_str()
            .unwrap()
            .contains("its upload is not stored")
    );

    let (log, mut state) = (cluster.log().await, State::default());
    let mut reader = log.read_after(0);
    while state.head.position < log.head().await.unwrap() {
        advance(&mut state, &reader.next().await.unwrap(), &mut Default::default()).unwrap();
    }
    let uploads = Uploads::new(&Bus::connect(&cluster.control_config().bus, "test").await.unwrap());
    let project = ProjectId(cluster.ask("project describe default")["id"].as_u64().unwrap());
    for (state, before, is_kept) in [
        (&state, i64::MAX, true),
        (&State::default(), 0, true),
        (&State::default(), i64::MAX, false),
    ] {
        uploads.sweep(state, before).await.unwrap();
        assert_eq!(
            uploads.read(project, upload["sha256"].as_str().unwrap(), 0).await.is_ok(),
            is_kept
        );
    }
}

#[test]
fn cp_copies_files_and_folders_both_ways_as_cp_would() {
    let cluster = with_a_pod();
    add_code(&cluster);
    sh(&cluster, "mkdir in out");
    for line in [
        "code w:in",
        "code/run w:in/-renamed",
        "w:in/code out",
        "w:in/code out",
        "w:in/code other",
        "w:in/-renamed out",
        "w:in/code/. other",
        "code/. w:contents",
        "code/. w:contents",
        "w:contents/. back",
    ] {
        cluster.print(&format!("cp {line}"));
    }
    sh(
        &cluster,
        "for copy in in/code out/code other contents back; do diff -r --no-dereference code $copy; done; cmp code/run out/-renamed",
    );
    assert_eq!(
        fs::metadata(cluster.path("other/run")).unwrap().permissions().mode() & 0o100,
        0o100
    );
    for (line, cause) in [
        ("w:absent out", "absent"),
        ("absent w:", "cannot read absent"),
        ("code w:absent/", "is no folder"),
        ("code out", "WORKLOAD:PATH"),
        ("w:code absent/x", "cannot write in absent"),
    ] {
        let (_, message) = cluster.refusal(&format!("cp {line}"));
        assert!(message.contains(cause), "{line}: {message}");
    }
    assert_eq!(sh(&cluster, "find . -name '.allot-cp-*'"), "");
}

#[test]
fn a_pod_cannot_make_cp_write_what_was_not_asked_for() {
    let cluster = Cluster::start("--nodes 1");
    sh(
        &cluster,
        "mkdir bin out; echo x > planted; printf '#!/bin/sh\\nexec /bin/tar -cf - ./planted' > bin/tar; chmod +x bin/tar",
    );
    cluster.submit(
        &format!("w -e PATH={}:/usr/bin:/bin", cluster.path("bin").display()),
        "exec sleep 600",
    );
    cluster.reach("Running", "w");
    assert!(cluster.refusal("cp w:model out").1.contains("something else"));
    assert_eq!(sh(&cluster, "ls -A out"), "");
}

#[test]
fn ssh_scp_and_rsync_work_through_the_proxy_command() {
    if !all_work("SSH", &["ssh -V", "rsync --version", "test -x /usr/lib/openssh/sftp-server"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1");
    cluster.ask(&format!(
        "training submit w --working-dir . --external-url 8000 --readiness-probe 8000 -- {}",
        python("server.py")
    ));
    cluster.reach("Running", "w");
    add_code(&cluster);
    let help = cluster.print("workload ssh-proxy --help");
    let lines = help
        .split_once("Example:")
        .unwrap()
        .1
        .replace("ProxyCommand allot", &format!("ProxyCommand {ALLOT}"));
    fs::write(
        cluster.path("ssh"),
        format!("{lines}\nUserKnownHostsFile {}\nBatchMode yes\n", cluster.path("hosts").display()),
    )
    .unwrap();

    assert_eq!(
        sh(
            &cluster,
            "echo in | ssh -F ssh w.default.allot 'echo $ALLOT_POD $(cat); exit 4' || echo $?"
        ),
        "w-0 in\n4\n"
    );
    assert_eq!(
        sh(&cluster, "ssh -F ssh -tt w.allot 'test -t 0 && echo terminal' < /dev/null").trim(),
        "terminal"
    );
    sh(&cluster, "rsync -a -e 'ssh -F ssh' code/ w.allot:synced; diff -r code synced");
    sh(
        &cluster,
        "scp -F ssh code/a*/bytes w.allot:sent; scp -F ssh w.allot:sent fetched; cmp code/a*/bytes fetched",
    );

    // As VS Code reaches its server: a port of the pod, by way of the same connection.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut forward = Command::new("ssh");
    forward
        .args(["-F", "ssh", "-N", "-L", &format!("127.0.0.1:{port}:localhost:8000"), "w.allot"])
        .current_dir(cluster.path(""));
    let _forward =
        Background(forward.env("ALLOT_CONFIG", cluster.layout.admin_config()).spawn().unwrap());
    wait_until("ssh", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    assert_eq!(web::json(web::get(&format!("http://127.0.0.1:{port}/"), &[]))["pod"], "w-0");
}
