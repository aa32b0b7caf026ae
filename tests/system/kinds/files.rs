//! Getting code into a pod and results out of it, with `--upload`, `cp` and SSH.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use allot_bus::service::Bus;
use allot_domain::{ProjectId, State};
use allot_event_log::{advance, uploads::Uploads};

use super::{binary, cluster_with_running_pod, python, web};
use crate::system::{
    cluster::{ALLOT, Background, Cluster, text, wait_until},
    tools::can_run,
};

/// Runs a shell script in the test's folder, and returns its output. The script must succeed.
#[track_caller]
fn sh(cluster: &Cluster, script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(cluster.path(""))
        .env("ALLOT_CONFIG", cluster.layout.admin_config())
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", text(&output.stderr));
    text(&output.stdout)
}

/// Creates the folder `code` with things that a copy can get wrong: a name with a space, an empty
/// folder, an executable, a symbolic link, a `.git` folder and a large binary file.
fn create_code_folder(cluster: &Cluster) {
    sh(
        cluster,
        "mkdir -p code/'a b'/empty code/.git code/data; cd code; \
         echo 'echo ran' > run; chmod +x run; ln -s run link; echo x > .git/x",
    );
    fs::write(cluster.path("code/a b/bytes"), binary()).unwrap();
}

#[test]
fn a_pod_starts_in_a_copy_of_the_upload_without_ignored_files_and_keeps_it_for_a_retry() {
    let cluster = Cluster::start("--nodes 1");
    create_code_folder(&cluster);
    sh(
        &cluster,
        "cd code; head -c 1500000 /dev/urandom > noise; touch data/big x.pt; \
         echo data > .gitignore; echo '*.pt' > .allotignore",
    );
    let checksum = sh(&cluster, "cd code; cat noise a*/bytes | cksum");

    // The first attempt creates the file `left` and fails. The second attempt must find that file.
    let script = "sh link; echo $(find . | LC_ALL=C sort); cat noise a*/bytes | cksum; \
                  touch left; [ $ALLOT_ATTEMPT = 2 ]";
    let printed = cluster.print(&format!(
        "training submit w --upload code --backoff-limit 1 --wait -- sh -c '{script}'"
    ));
    let attempt_output = |leftover| {
        format!(
            "ran\n\
             . ./.allotignore ./.gitignore ./a b ./a b/bytes ./a b/empty{leftover} \
             ./link ./noise ./run\n\
             {checksum}"
        )
    };
    assert_eq!(printed, attempt_output("") + &attempt_output(" ./left"));

    // A viewer may not upload, and an upload that is too large is refused with the file to blame.
    let viewer = cluster.service_account("viewer", "viewer", "project/default");
    assert_eq!(viewer.refusal("training submit v --upload code -- true").0, "forbidden");
    sh(&cluster, "truncate -s 1G code/huge");
    let (code, message) = cluster.refusal("training submit huge --upload code -- true");
    assert_eq!(code, "too-large", "{message}");
    assert!(message.contains("code/huge"), "{message}");
}

#[test]
fn an_upload_leaves_out_exactly_what_git_would_and_is_never_empty() {
    if !can_run("an upload from a repository", &["git --version"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1");
    // The ignore files in `home` are outside the repository, so they must not count. Files that
    // git tracks are uploaded even if a pattern matches them, and `nested` has its own rules.
    sh(
        &cluster,
        "mkdir -p home/repo/sub/build home/repo/logs home/repo/nested; \
             echo '*' | tee home/.gitignore > home/.allotignore
         cd home/repo; git init -q; printf '*.json\\nlogs/\\nbuild\\n' > .gitignore; \
             echo local > .git/info/exclude; echo '*.pt' > .allotignore
         touch tracked.json ignored.json local logs/tracked logs/other \
             sub/new.py sub/ignored.json sub/x.pt sub/build/out
         git add -f tracked.json logs/tracked
         cd nested; git init -q; echo secret > .gitignore; touch secret its.json",
    );
    let upload_and_list = |name: &str, folder: &str| {
        cluster.run(&format!(
            "training submit {name} --upload {folder} --wait \
             -- sh -c 'echo $(find * -type f | sort)'"
        ))
    };

    let whole_repository = upload_and_list("whole", "home/repo");
    assert_eq!(
        text(&whole_repository.stdout),
        "logs/tracked nested/.gitignore nested/its.json sub/new.py tracked.json\n"
    );
    let notes = text(&whole_repository.stderr);
    assert!(notes.contains("the upload has 7 files and 31 bytes"), "{notes}");

    let subfolder = upload_and_list("part", "home/repo/sub");
    assert_eq!(text(&subfolder.stdout), "new.py\n");

    let (_, message) = cluster.refusal("training submit none --upload home/repo/sub/build -- true");
    assert!(message.contains("has no file to upload"), "{message}");
}

#[test]
fn a_node_fetches_an_upload_once_for_all_the_runs_of_a_sweep() {
    let cluster = Cluster::start("--nodes 1");
    create_code_folder(&cluster);

    // Each run records the inode of the node's cached copy, which a second fetch would replace.
    let cache = cluster.layout.node("node-1").join("uploads");
    let script =
        format!("stat -c %i {}/* >> {}; sh run", cache.display(), cluster.path("inodes").display());
    cluster.ask(&format!(
        "training submit sweep --runs 8 --parallelism 4 --upload code -- sh -c '{script}'"
    ));
    cluster.wait_for_phase("Completed", "sweep");

    let inodes = cluster.lines("inodes", 8);
    assert_eq!(inodes.len(), 8, "{inodes:?}");
    assert!(inodes.iter().all(|inode| *inode == inodes[0]), "{inodes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_is_kept_while_a_workload_uses_it_and_is_private_to_its_project() {
    let cluster = Cluster::start("--nodes 1");
    create_code_folder(&cluster);
    let upload = cluster.ask("training submit w --upload code -- true")["spec"]["upload"].take();

    // Another project cannot use the upload, even if it knows the digest.
    cluster.ask("project create other");
    cluster.apply(&format!(
        "{{kind: Training, name: w, project: other, spec: {{command: 'true', upload: {upload}}}}}"
    ));
    let failed = cluster.wait_for_phase("Failed", "w -p other");
    assert!(failed["reason"]["message"].as_str().unwrap().contains("its upload is not stored"));

    // Rebuild the cluster's state from its log, in order to run the garbage collection directly.
    let log = cluster.log().await;
    let mut live_state = State::default();
    let mut reader = log.read_after(0);
    while live_state.head.position < log.head().await.unwrap() {
        advance(&mut live_state, &reader.next().await.unwrap(), &mut Default::default()).unwrap();
    }
    let bus = Bus::connect(&cluster.control_config().bus, "test").await.unwrap();
    let uploads = Uploads::new(&bus);
    let project = ProjectId(cluster.ask("project describe default")["id"].as_u64().unwrap());
    let sha256 = upload["sha256"].as_str().unwrap();

    // An upload is removed only if no workload uses it and it was stored before the cut-off time.
    uploads.sweep(&live_state, i64::MAX).await.unwrap();
    assert!(uploads.read(project, sha256, 0).await.is_ok());
    uploads.sweep(&State::default(), 0).await.unwrap();
    assert!(uploads.read(project, sha256, 0).await.is_ok());
    uploads.sweep(&State::default(), i64::MAX).await.unwrap();
    assert!(uploads.read(project, sha256, 0).await.is_err());
}

#[test]
fn cp_copies_files_and_folders_both_ways_as_unix_cp_would() {
    let cluster = cluster_with_running_pod();
    create_code_folder(&cluster);
    sh(&cluster, "mkdir in out");

    // Some copies are repeated, so that their destination exists the second time.
    for arguments in [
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
        cluster.print(&format!("cp {arguments}"));
    }
    sh(
        &cluster,
        "for copy in in/code out/code other contents back; \
         do diff -r --no-dereference code $copy; done; \
         cmp code/run out/-renamed",
    );
    let mode = fs::metadata(cluster.path("other/run")).unwrap().permissions().mode();
    assert_eq!(mode & 0o100, 0o100, "the copy must still be executable");

    // A copy that fails says why, and leaves no temporary files.
    for (arguments, cause) in [
        ("w:absent out", "absent"),
        ("absent w:", "cannot read absent"),
        ("code w:absent/", "is not a folder"),
        ("code out", "WORKLOAD:PATH"),
        ("w:code absent/x", "cannot write in absent"),
    ] {
        let (_, message) = cluster.refusal(&format!("cp {arguments}"));
        assert!(message.contains(cause), "{arguments}: {message}");
    }
    assert_eq!(sh(&cluster, "find . -name '.allot-cp-*'"), "");
}

#[test]
fn a_pod_cannot_make_cp_write_what_was_not_asked_for() {
    let cluster = Cluster::start("--nodes 1");
    // The pod's `tar` sends the file `planted`, whichever file it is asked for.
    sh(
        &cluster,
        "mkdir bin out; echo x > planted; \
         printf '#!/bin/sh\\nexec /bin/tar -cf - ./planted' > bin/tar; chmod +x bin/tar",
    );
    let workload = format!("w -e PATH={}:/usr/bin:/bin", cluster.path("bin").display());
    cluster.submit(&workload, "exec sleep 600");
    cluster.wait_for_phase("Running", "w");

    let (_, message) = cluster.refusal("cp w:model out");
    assert!(message.contains("something else"), "{message}");
    assert_eq!(sh(&cluster, "ls -A out"), "");
}

#[test]
fn ssh_scp_and_rsync_work_through_the_proxy_command() {
    if !can_run("SSH", &["ssh -V", "rsync --version", "test -x /usr/lib/openssh/sftp-server"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1");
    cluster.ask(&format!(
        "training submit w --working-dir . --external-url 8000 --readiness-probe 8000 -- {}",
        python("server.py")
    ));
    cluster.wait_for_phase("Running", "w");
    create_code_folder(&cluster);

    // The SSH configuration is the example from `--help`, so that the example is tested too.
    let help = cluster.print("workload ssh-proxy --help");
    let (_, example) = help.split_once("Example:").unwrap();
    let example = example.replace("ProxyCommand allot", &format!("ProxyCommand {ALLOT}"));
    let known_hosts = cluster.path("hosts");
    let ssh_config =
        format!("{example}\nUserKnownHostsFile {}\nBatchMode yes\n", known_hosts.display());
    fs::write(cluster.path("ssh"), ssh_config).unwrap();

    // A remote command gets its input, returns its status, and can have a terminal.
    let remote_command =
        "echo in | ssh -F ssh w.default.allot 'echo $ALLOT_POD $(cat); exit 4' || echo $?";
    assert_eq!(sh(&cluster, remote_command), "w-0 in\n4\n");
    let terminal_check = "ssh -F ssh -tt w.allot 'test -t 0 && echo terminal' < /dev/null";
    assert_eq!(sh(&cluster, terminal_check).trim(), "terminal");

    sh(&cluster, "rsync -a -e 'ssh -F ssh' code/ w.allot:synced; diff -r code synced");
    sh(
        &cluster,
        "scp -F ssh code/a*/bytes w.allot:sent; scp -F ssh w.allot:sent fetched; \
         cmp code/a*/bytes fetched",
    );

    // VS Code reaches its server by forwarding a port of the pod over the SSH connection.
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut forward = Command::new("ssh");
    forward
        .args(["-F", "ssh", "-N", "-L", &format!("127.0.0.1:{port}:localhost:8000"), "w.allot"])
        .current_dir(cluster.path(""))
        .env("ALLOT_CONFIG", cluster.layout.admin_config());
    let _forward = Background(forward.spawn().unwrap());
    wait_until("ssh to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let reply = web::json(web::get(&format!("http://127.0.0.1:{port}/"), &[]));
    assert_eq!(reply["pod"], "w-0");
}
