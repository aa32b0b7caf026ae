//! What `allot init` and the gateway refuse, and what a second run keeps.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use crate::system::cluster::{ALLOT, text};

fn run(folder: &Path, line: &str) -> Result<(), String> {
    let done =
        Command::new(ALLOT).args(shlex::split(line).unwrap()).current_dir(folder).output().unwrap();
    if done.status.success() { Ok(()) } else { Err(text(&done.stderr)) }
}

#[test]
fn a_wrong_plan_is_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, complaint) in [
        ("", "give --url and --host"),
        ("--url http://x --host a", "give https://HOST"),
        ("--url https://x/path --host a", "with no path"),
        ("--url https://x --host a --host b", "give 1, 3 or 5"),
        ("--url https://x --host a --host A --host b", "given twice"),
        ("--url https://x --host ../a", "a host's name"),
        ("--url https://x --host a:4222", "without a port"),
        ("--url https://x --host a --workload-domain 'a$b'", "give a domain"),
        (
            "--url https://x --host a --nats nats://far:4222 --nats-websocket wss://far",
            "give tls://",
        ),
        ("--url https://x --host a --nats tls://far:4222 --nats-websocket ws://far", "give wss://"),
        (
            "--url https://x --host a --nats tls://far --nats-websocket wss://far --nats-ca-file /dev/null",
            "no certificate",
        ),
        ("--url https://x --host a --max-store 100", "give at least 1Gi"),
        (
            "--url https://x --host a --nats tls://far --nats-websocket wss://far --max-store 9Gi",
            "Allot's own servers",
        ),
        ("--url https://x --host a --nats-operator-key /dev/null", "add --nats"),
    ] {
        let said = run(folder.path(), &format!("init --dir site {flags}")).unwrap_err();
        assert!(said.contains(complaint), "{flags}: {said}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_second_run_keeps_the_keys_the_plan_and_a_certificate_of_your_own() {
    let folder = tempfile::tempdir().unwrap();
    let (site, init) = (folder.path().join("site"), |flags: &str| {
        run(folder.path(), &format!("init --dir site {flags}"))
    });
    let read = |name: &str| fs::read_to_string(site.join(name)).unwrap();
    init("--url https://x:8443 --host a --own-certificate").unwrap();
    fs::write(site.join("hosts/a/gateway/certificate.pem"), "mine").unwrap();
    let kept = || {
        [
            "keys.json",
            "admin.json",
            "ca.pem",
            "hosts/a/environment",
            "hosts/a/gateway/certificate.pem",
        ]
        .map(read)
    };
    let (before, certificate) = (kept(), read("hosts/a/bus/certificate.pem"));
    init("").unwrap();
    assert_eq!(kept(), before);
    assert_ne!(read("hosts/a/bus/certificate.pem"), certificate);
    assert!(read("hosts/a/environment").contains("--listen=0.0.0.0:8443"));
    assert_eq!(fs::metadata(site.join("keys.json")).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(init("--host a --host b --host c").unwrap_err().contains("the log is on a;"));

    let sealing =
        || serde_json::from_str::<serde_json::Value>(&read("hosts/a/control/config.json")).unwrap();
    let old = sealing()["sealingKey"].take();
    init("--rotate-sealing-key").unwrap();
    assert!(sealing()["earlierSealingKeys"][0] == old && sealing()["sealingKey"] != old);

    let gateway = |flags: &str| {
        run(
            &site.join("hosts/a"),
            &format!("gateway --config gateway/config.json --name g {flags}"),
        )
        .unwrap_err()
    };
    assert!(gateway("--listen 192.0.2.1:80").contains("in the clear"));
    assert!(
        gateway("--listen 127.0.0.1:0 --certificate gateway/certificate.pem --key bus/key.pem")
            .contains("in PEM")
    );
    fs::remove_file(site.join("keys.json")).unwrap();
    assert!(init("--url https://x --host a").unwrap_err().contains("restore that file"));
}

#[test]
fn replicas_get_a_store_limit_which_a_renewal_keeps() {
    let folder = tempfile::tempdir().unwrap();
    let limit_after = |flags: &str| {
        run(folder.path(), &format!("init --dir site {flags}")).unwrap();
        let config =
            fs::read_to_string(folder.path().join("site/hosts/c/bus/server.conf")).unwrap();
        config
            .lines()
            .find_map(|line| line.trim().strip_prefix("max_file_store: "))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert_eq!(limit_after("--url https://x --host a --host b --host c"), 16 << 30);
    assert_eq!(limit_after("--max-store 200Gi"), 200 << 30);
    assert_eq!(limit_after("--days 30"), 200 << 30);

    // The record of a site that has never had a limit.
    let record = folder.path().join("site/keys.json");
    let mut site: serde_json::Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    site.as_object_mut().unwrap().remove("maxStoreBytes").unwrap();
    fs::write(record, site.to_string()).unwrap();
    assert_eq!(limit_after(""), 16 << 30);
}

#[test]
fn the_authority_can_vouch_only_for_the_clusters_names_and_a_new_one_takes_consent() {
    if !crate::system::tools::all_work("name constraints", &["openssl version"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    run(folder, "init --dir site --url https://allot.example.com --host a.example.com").unwrap();
    let record = folder.join("site/keys.json");
    let mut keys: serde_json::Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    fs::write(folder.join("key.pem"), keys["authority"]["key"].as_str().unwrap()).unwrap();
    let can_vouch = |name: &str| {
        let script = format!(
            "openssl req -x509 -new -key key.pem -subj /CN=x -CA site/ca.pem -CAkey key.pem -addext subjectAltName={name} > x.pem
             openssl verify -CAfile site/ca.pem x.pem"
        );
        Command::new("sh")
            .args(["-ec", &script])
            .current_dir(folder)
            .output()
            .unwrap()
            .status
            .success()
    };
    let names =
        ["DNS:allot.example.com", "DNS:bank.example.com", "IP:192.0.2.1", "DNS:*.apps.example.com"];
    assert_eq!(names.map(can_vouch), [true, false, false, false]);

    let add_domain = "init --dir site --workload-domain apps.example.com";
    assert!(run(folder, add_domain).unwrap_err().contains("--permit-name apps.example.com"));
    run(folder, "init --dir site --permit-name apps.example.com").unwrap();
    run(folder, add_domain).unwrap();
    assert_eq!(names.map(can_vouch), [true, false, false, true]);

    // Format version 1 recorded no names, and its authority may vouch for any. A renewal constrains it, with the same key.
    keys["authority"].as_object_mut().unwrap().remove("permittedNames");
    fs::write(&record, keys.to_string()).unwrap();
    run(folder, "init --dir site --url https://192.0.2.1").unwrap();
    assert_eq!(names.map(can_vouch), [false, false, true, false]);
}
