//! What a container can mount: secrets, config maps, volumes, Git repositories, S3 buckets and NFS
//! shares. The Git and S3 servers are real ones, on loopback.

use super::{
    containers::{image, with_each_engine},
    machine::{Machine, PODMAN, on_a_machine},
};

const SECRET: &str = "a-secret-of-some-length";

/// Lists the processes that have [`SECRET`] on their command line, other than the test's S3
/// server, and the files of the agent or the engine that contain it.
fn find_leaks(machine: &Machine) -> String {
    // The brackets keep the pattern from matching the command line of the search itself.
    let pattern = SECRET.replace("length", "lengt[h]");
    machine.sh(&format!(
        "pgrep -af '{pattern}' | grep -v 'serve s3' || true; \
         grep -rlas '{pattern}' n n.log /var/lib || true"
    ))
}

/// Runs `test` with an agent that uses podman, and then checks that its pods have left no mounts.
fn with_podman(needs: &[&str], agent_flags: &str, test: impl FnOnce(&Machine) + Send) {
    on_a_machine(&[&PODMAN, needs].concat(), |machine| {
        machine.add_image("podman");
        let _agent = machine.agent(&format!("--container-network none {agent_flags}"));
        test(machine);
        assert_eq!(machine.sh("ls /run/allot"), "");
    });
}

#[track_caller]
fn assert_does_not_start(machine: &Machine, workload: &str, cause: &str) {
    let (code, message) = machine.fail(&image(workload), "true");
    assert!(code == "not-started" && message.contains(cause), "{workload}: {message}");
}

#[test]
fn secrets_and_config_maps_reach_the_container_and_secrets_stay_off_disks_and_command_lines() {
    with_each_engine("", |machine, _| {
        let cluster = &machine.cluster;
        cluster.ask(&format!(
            "credential create hub --scope account \
             --from-literal token={SECRET} --from-literal other=o"
        ));
        cluster.ask(
            "config-map create settings --scope account \
             --from-literal level=3 --from-literal 'motd=a b'",
        );

        let workload = format!(
            "w --run-as-uid 1234 -e PLAIN={SECRET} -e 'LINES=a\n$b' \
             --env-secret TOKEN=hub,key=token --env-config-map LEVEL=settings,key=level
             --secret-volume name=hub,path=/hub \
             --config-map-volume name=settings,path=/etc/motd,subpath=motd
             --empty-dir-volume path=/scratch --empty-dir-volume path=/fast,medium=Memory,size=2Mi"
        );
        // The script prints the secret in upper case, so that its own output is not a leak.
        let script = "echo $PLAIN $TOKEN $(cat /hub/token) | tr a-z A-Z; echo \"$LINES\"; \
                          echo $LEVEL $(ls /hub) $(cat /etc/motd)
                      touch /scratch/a /fast/a; \
                          touch /hub/a 2> /dev/null || df /fast | awk 'END {print $2}'; \
                          exec sleep 300";
        machine.submit(&image(&workload), script);
        assert_eq!(
            machine.output("w", 5),
            [&[SECRET; 3].join(" ").to_uppercase(), "a", "$b", "3 other token a b", "2048"]
        );
        assert_eq!(find_leaks(machine), "");

        machine.suspend("w");
        assert_eq!(machine.sh("ls /run/allot; find n/pods -path '*scratch*'"), "");
    });
}

#[test]
fn a_volume_outlives_its_workload_and_later_workloads_run_on_a_node_that_has_it() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("mkdir /run/shared /run/own-a /run/own-b");
        let _agents = ["a", "b"].map(|name| {
            let classes =
                format!("--storage-class shared=/run/shared --storage-class local=/run/own-{name}");
            machine.agent_named(name, &format!("--container-network none {classes}"))
        });
        let cluster = &machine.cluster;

        // The volume `near` is only on node `b`, and `wide` is on storage that both nodes share.
        cluster.ask("volume create near --scope project/default --storage-class local --node b");
        let mounts = "--new-pvc claimname=wide,path=/wide,storageclass=shared \
                      --existing-pvc claimname=near,path=/near";
        let script = "echo kept > /wide/a; touch /near/a; echo $ALLOT_NODE";
        assert_eq!(machine.complete(&image(&format!("writer {mounts}")), script), "b");
        let nodes = ["wide", "near"]
            .map(|name| cluster.ask(&format!("volume describe {name}"))["nodes"].to_string());
        assert_eq!(nodes, [r#"["a","b"]"#, r#"["b"]"#]);

        // Without node `b`, a reader of `wide` runs on `a`, and a reader of `near` has to wait.
        cluster.ask("node cordon b");
        let reader = image("reader --datavolume name=wide,mountpath=/data");
        let script = "cat /data/a; echo $ALLOT_NODE; ! touch /data/b 2> /dev/null";
        assert_eq!(machine.complete(&reader, script), "kept\na");
        let stuck =
            machine.submit(&image("stuck --existing-pvc claimname=near,path=/near"), "true");
        assert_eq!(stuck["phase"], "Pending");
        let (code, _) = cluster.refusal("volume delete near");
        assert_eq!(code, "conflict");
    });
}

#[test]
fn a_repository_is_fetched_at_a_revision_over_http_and_ssh() {
    with_podman(&["git --version", "test -x /usr/sbin/sshd"], "", |machine| {
        // The repository has three commits, of which the second is tagged `v2`. The files `known`
        // and `forged` list the SSH server's real host key and a wrong one.
        let first_commit = machine.sh(&format!(
            "git init -q -b main code; commit() {{ echo $1 > code/version; git -C code add .; \
                   git -C code -c user.name=t -c user.email=t@example.com commit -qm $1; }}
               commit one; git -C code rev-parse HEAD; commit two; git -C code tag v2; commit three
               mkdir -p www/cgi-bin /run/sshd; echo /cgi-bin:kim:{SECRET} > httpd.conf
               printf '#!/bin/sh\\nGIT_PROJECT_ROOT=%s GIT_HTTP_EXPORT_ALL=1 \
                   exec git http-backend\\n' $T > www/cgi-bin/git; chmod +x www/cgi-bin/git
               for name in host key; do ssh-keygen -q -t ed25519 -N '' -f $name; done
               echo \"[127.0.0.1]:2200 $(cat host.pub)\" > known; \
                   echo \"[127.0.0.1]:2200 $(cat key.pub)\" > forged"
        ));
        let sshd_options =
            "-o ListenAddress=127.0.0.1 -o StrictModes=no -o AuthorizedKeysFile=$T/key.pub";
        let sshd = format!("/usr/sbin/sshd -De -f /dev/null -p 2200 -h $T/host {sshd_options}");
        let _servers = [
            machine.serve(8000, "busybox httpd -f -p 127.0.0.1:8000 -h www -c $T/httpd.conf"),
            machine.serve(2200, &sshd),
        ];
        for credential in [
            &format!("password --from-literal username=kim --from-literal password={SECRET}"),
            "key --type ssh-key --from-file privateKey=key --from-file knownHosts=known",
            "fooled --type ssh-key --from-file privateKey=key --from-file knownHosts=forged",
        ] {
            machine.cluster.ask(&format!("credential create {credential} --scope account"));
        }

        // One pod mounts a commit, a tag and the default branch.
        let http = "repository=http://127.0.0.1:8000/cgi-bin/git/code";
        let ssh = format!("repository=ssh://root@127.0.0.1:2200{}", machine.path("code").display());
        let mounts = format!(
            "--git-sync {http},path=/a,secret=password,rev={first_commit} \
             --git-sync {ssh},path=/b,secret=key,rev=v2 \
             --git-sync {http},path=/c,secret=password"
        );
        let workload = image(&format!("w --run-as-uid 1234 {mounts}"));
        let script = "cat /a/version /b/version /c/version; touch /a/new";
        assert_eq!(machine.complete(&workload, script), "one\ntwo\nthree");

        for (workload, cause) in [
            (format!("typo --git-sync {http},path=/a,secret=password,rev=v9"), "v9"),
            (format!("anonymous --git-sync {http},path=/a"), "Username"),
            (
                format!("fooled --git-sync {ssh},path=/a,secret=fooled"),
                "Host key verification failed",
            ),
        ] {
            assert_does_not_start(machine, &workload, cause);
        }
        assert_eq!(find_leaks(machine), "");
    });
}

#[test]
fn a_bucket_is_read_and_written_with_its_key() {
    let needs = ["rclone serve s3 --help", "fusermount3 --version", "test -c /dev/fuse"];
    with_podman(&needs, "", |machine| {
        machine.sh("mkdir -p buckets/sets/train; echo sample > buckets/sets/train/a");
        let rclone =
            format!("rclone serve s3 --auth-key the-id,{SECRET} --addr 127.0.0.1:9000 buckets");
        let _server = machine.serve(9000, &rclone);
        for (name, key) in [("right", SECRET), ("wrong", "x")] {
            let values =
                format!("--from-literal accessKeyId=the-id --from-literal secretAccessKey={key}");
            machine.cluster.ask(&format!(
                "credential create {name} --scope account --type access-key {values}"
            ));
        }
        let mount = |fields: &str| format!("--s3 url=http://127.0.0.1:9000,path=/data,{fields}");

        // All that the pod wrote has reached the bucket by the time the workload completes.
        let script = "cat /data/a; head -c 30000000 /dev/zero > /data/result";
        let workload = format!("w --run-as-uid 1234 {}", mount("bucket=sets/train,secret=right"));
        assert_eq!(machine.complete(&image(&workload), script), "sample");
        assert_eq!(machine.sh("wc -c < buckets/sets/train/result"), "30000000");

        let wrong_key = format!("wrong {}", mount("bucket=sets,secret=wrong"));
        assert_does_not_start(machine, &wrong_key, "SignatureDoesNotMatch");
        let absent_bucket = format!("absent {}", mount("bucket=other,secret=right"));
        assert_does_not_start(machine, &absent_bucket, "not found");

        // The key does not leak while the bucket is mounted.
        let workload = format!("held {}", mount("bucket=sets,secret=right"));
        machine.submit(&image(&workload), "ls /data; exec sleep 300");
        assert_eq!(machine.output("held", 1), ["train"]);
        assert_eq!(find_leaks(machine), "");
        machine.suspend("held");
    });
}

#[test]
fn an_nfs_server_must_be_allowed_and_a_failed_mount_is_the_workloads_reason() {
    with_podman(&["mount.nfs -V"], "--allow nfs:127.0.0.1", |machine| {
        let not_allowed = image("other --nfs server=127.0.0.2,path=/e,mountpath=/data");
        let (_, message) = machine.cluster.refusal(&Machine::line(&not_allowed, "true"));
        assert!(message.contains("needs nfs:127.0.0.2,"));

        // This address is allowed, but no server listens there.
        let unreachable = "down --nfs server=127.0.0.1,path=/e,mountpath=/data";
        assert_does_not_start(machine, unreachable, "cannot mount /data: mount.nfs: ");
    });
}
