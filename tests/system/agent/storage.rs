//! What a container mounts, from real servers on loopback.

use super::{
    containers::{image, with_each_engine},
    machine::{Machine, PODMAN, on_a_machine},
};

const SECRET: &str = "a-secret-of-some-length";

/// Whoever has the secret on a command line, and whichever of the agent's or the engine's files has it.
fn leaks(machine: &Machine) -> String {
    let pattern = SECRET.replace("length", "lengt[h]");
    machine.sh(&format!(
        "pgrep -af '{pattern}' | grep -v 'serve s3' || true; grep -rlas '{pattern}' n n.log /var/lib || true"
    ))
}

fn with_podman(needs: &[&str], flags: &str, test: impl FnOnce(&Machine) + Send) {
    on_a_machine(&[&PODMAN, needs].concat(), |machine| {
        machine.add_image("podman");
        let _agent = machine.agent(&format!("--container-network none {flags}"));
        test(machine);
        assert_eq!(machine.sh("ls /run/allot"), "");
    });
}

#[track_caller]
fn fails_with(machine: &Machine, workload: &str, cause: &str) {
    let (code, message) = machine.fail(&image(workload), "true");
    assert!(code == "not-started" && message.contains(cause), "{workload}: {message}");
}

#[test]
fn secrets_and_files_reach_the_container_and_no_disk_or_command_line() {
    with_each_engine("", |machine, _| {
        let cluster = &machine.cluster;
        cluster.ask(&format!(
            "credential create hub --scope account --from-literal token={SECRET} --from-literal other=o"
        ));
        cluster.ask("config-map create settings --scope account --from-literal level=3 --from-literal 'motd=a b'");
        let flags = format!(
            "w --run-as-uid 1234 -e PLAIN={SECRET} -e 'LINES=a\n$b' --env-secret TOKEN=hub,key=token --env-config-map LEVEL=settings,key=level
             --secret-volume name=hub,path=/hub --config-map-volume name=settings,path=/etc/motd,subpath=motd
             --empty-dir-volume path=/scratch --empty-dir-volume path=/fast,medium=Memory,size=2Mi"
        );
        let script = "echo $PLAIN $TOKEN $(cat /hub/token) | tr a-z A-Z; echo \"$LINES\"; echo $LEVEL $(ls /hub) $(cat /etc/motd)
                      touch /scratch/a /fast/a; touch /hub/a 2> /dev/null || df /fast | awk 'END {print $2}'; exec sleep 300";
        machine.submit(&image(&flags), script);
        assert_eq!(
            machine.output("w", 5),
            [&[SECRET; 3].join(" ").to_uppercase(), "a", "$b", "3 other token a b", "2048"]
        );
        assert_eq!(leaks(machine), "");
        cluster.ask("workload suspend w");
        cluster.reach("Stopped", "w");
        assert_eq!(machine.sh("ls /run/allot; find n/pods -path '*scratch*'"), "");
    });
}

#[test]
fn a_volume_outlives_its_workload_and_draws_the_next_to_a_node_that_has_it() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("mkdir /run/shared /run/own-a /run/own-b");
        let _agents = ["a", "b"].map(|name| {
            let classes =
                format!("--storage-class shared=/run/shared --storage-class local=/run/own-{name}");
            machine.agent_named(name, &format!("--container-network none {classes}"))
        });
        let cluster = &machine.cluster;
        cluster.ask("volume create near --scope project/default --storage-class local --node b");
        let mounts = "--new-pvc claimname=wide,path=/wide,storageclass=shared --existing-pvc claimname=near,path=/near";
        assert_eq!(
            machine.complete(
                &image(&format!("writer {mounts}")),
                "echo kept > /wide/a; touch /near/a; echo $ALLOT_NODE"
            ),
            "b"
        );
        let nodes = ["wide", "near"]
            .map(|name| cluster.ask(&format!("volume describe {name}"))["nodes"].to_string());
        assert_eq!(nodes, [r#"["a","b"]"#, r#"["b"]"#]);

        cluster.ask("node cordon b");
        let script = "cat /data/a; echo $ALLOT_NODE; ! touch /data/b 2> /dev/null";
        assert_eq!(
            machine.complete(&image("reader --datavolume name=wide,mountpath=/data"), script),
            "kept\na"
        );
        assert_eq!(
            machine.submit(&image("stuck --existing-pvc claimname=near,path=/near"), "true")["phase"],
            "Pending"
        );
        assert_eq!(cluster.refusal("volume delete near").0, "conflict");
    });
}

#[test]
fn a_repository_is_fetched_at_a_revision_over_http_and_ssh() {
    with_podman(&["git --version", "test -x /usr/sbin/sshd"], "", |machine| {
        let first = machine.sh(&format!(
            r#"git init -q -b main code; commit() {{ echo $1 > code/version; git -C code add .; git -C code -c user.name=t -c user.email=t@example.com commit -qm $1; }}
               commit one; git -C code rev-parse HEAD; commit two; git -C code tag v2; commit three
               mkdir -p www/cgi-bin /run/sshd; echo /cgi-bin:kim:{SECRET} > httpd.conf
               printf '#!/bin/sh\nGIT_PROJECT_ROOT=%s GIT_HTTP_EXPORT_ALL=1 exec git http-backend\n' $T > www/cgi-bin/git; chmod +x www/cgi-bin/git
               for name in host key; do ssh-keygen -q -t ed25519 -N '' -f $name; done
               echo "[127.0.0.1]:2200 $(cat host.pub)" > known; echo "[127.0.0.1]:2200 $(cat key.pub)" > forged"#
        ));
        let options =
            "-o ListenAddress=127.0.0.1 -o StrictModes=no -o AuthorizedKeysFile=$T/key.pub";
        let _servers = [
            machine.serve(8000, "busybox httpd -f -p 127.0.0.1:8000 -h www -c $T/httpd.conf"),
            machine.serve(
                2200,
                &format!("/usr/sbin/sshd -De -f /dev/null -p 2200 -h $T/host {options}"),
            ),
        ];
        for credential in [
            &format!("password --from-literal username=kim --from-literal password={SECRET}"),
            "key --type ssh-key --from-file privateKey=key --from-file knownHosts=known",
            "fooled --type ssh-key --from-file privateKey=key --from-file knownHosts=forged",
        ] {
            machine.cluster.ask(&format!("credential create {credential} --scope account"));
        }
        let http = "repository=http://127.0.0.1:8000/cgi-bin/git/code";
        let ssh = format!("repository=ssh://root@127.0.0.1:2200{}", machine.path("code").display());
        let mounts = format!(
            "--git-sync {http},path=/a,secret=password,rev={first} --git-sync {ssh},path=/b,secret=key,rev=v2 --git-sync {http},path=/c,secret=password"
        );
        let script = "cat /a/version /b/version /c/version; touch /a/new";
        assert_eq!(
            machine.complete(&image(&format!("w --run-as-uid 1234 {mounts}")), script),
            "one\ntwo\nthree"
        );
        fails_with(
            machine,
            &format!("typo --git-sync {http},path=/a,secret=password,rev=v9"),
            "v9",
        );
        fails_with(machine, &format!("anonymous --git-sync {http},path=/a"), "Username");
        fails_with(
            machine,
            &format!("fooled --git-sync {ssh},path=/a,secret=fooled"),
            "Host key verification failed",
        );
        assert_eq!(leaks(machine), "");
    });
}

#[test]
fn a_bucket_is_read_and_written_with_its_key() {
    with_podman(
        &["rclone serve s3 --help", "fusermount3 --version", "test -c /dev/fuse"],
        "",
        |machine| {
            machine.sh("mkdir -p buckets/sets/train; echo sample > buckets/sets/train/a");
            let _server = machine.serve(
                9000,
                &format!(
                    "rclone serve s3 --auth-key the-id,{SECRET} --addr 127.0.0.1:9000 buckets"
                ),
            );
            for (name, key) in [("right", SECRET), ("wrong", "x")] {
                let values = format!(
                    "--from-literal accessKeyId=the-id --from-literal secretAccessKey={key}"
                );
                machine.cluster.ask(&format!(
                    "credential create {name} --scope account --type access-key {values}"
                ));
            }
            let bucket =
                |fields: &str| format!("--s3 url=http://127.0.0.1:9000,path=/data,{fields}");
            let script = "cat /data/a; head -c 30000000 /dev/zero > /data/result";
            let workload =
                format!("w --run-as-uid 1234 {}", bucket("bucket=sets/train,secret=right"));
            assert_eq!(machine.complete(&image(&workload), script), "sample");
            assert_eq!(machine.sh("wc -c < buckets/sets/train/result"), "30000000");
            fails_with(
                machine,
                &format!("wrong {}", bucket("bucket=sets,secret=wrong")),
                "SignatureDoesNotMatch",
            );
            fails_with(
                machine,
                &format!("absent {}", bucket("bucket=other,secret=right")),
                "not found",
            );
            machine.submit(
                &image(&format!("held {}", bucket("bucket=sets,secret=right"))),
                "ls /data; exec sleep 300",
            );
            assert_eq!(
                (machine.output("held", 1), leaks(machine)),
                (vec!["train".to_owned()], String::new())
            );
            machine.cluster.ask("workload suspend held");
            machine.cluster.reach("Stopped", "held");
        },
    );
}

#[test]
fn nfs_takes_consent_for_its_server_and_a_failed_mount_is_the_reason() {
    with_podman(&["mount.nfs -V"], "--allow nfs:127.0.0.1", |machine| {
        let other =
            Machine::line(&image("other --nfs server=127.0.0.2,path=/e,mountpath=/data"), "true");
        assert!(machine.cluster.refusal(&other).1.contains("needs nfs:127.0.0.2,"));
        fails_with(
            machine,
            "down --nfs server=127.0.0.1,path=/e,mountpath=/data",
            "cannot mount /data: mount.nfs: ",
        );
    });
}
