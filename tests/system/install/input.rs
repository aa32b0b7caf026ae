//! Which options `allot init` and the gateway refuse, and what a second `allot init` keeps.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use super::read_json;
use crate::system::{
    cluster::{ALLOT, text},
    tools::can_run,
};

/// Runs an `allot` command in this folder. If it fails, the error is what it printed.
fn run(folder: &Path, line: &str) -> Result<(), String> {
    let output =
        Command::new(ALLOT).args(shlex::split(line).unwrap()).current_dir(folder).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(text(&output.stderr)) }
}

#[test]
fn invalid_options_are_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, expected) in [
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
            "--url https://x --host a --nats tls://far --nats-websocket wss://far \
             --nats-ca-file /dev/null",
            "no certificate",
        ),
        ("--url https://x --host a --max-store 100", "give at least 1Gi"),
        (
            "--url https://x --host a --nats tls://far --nats-websocket wss://far --max-store 9Gi",
            "Allot's own servers",
        ),
        ("--url https://x --host a --nats-operator-key /dev/null", "add --nats"),
    ] {
        let message = run(folder.path(), &format!("init --dir site {flags}")).unwrap_err();
        assert!(message.contains(expected), "{flags}: {message}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_second_run_keeps_the_keys_the_options_and_the_operators_own_certificate() {
    let folder = tempfile::tempdir().unwrap();
    let site = folder.path().join("site");
    let init = |flags: &str| run(folder.path(), &format!("init --dir site {flags}"));
    let read = |name: &str| fs::read_to_string(site.join(name)).unwrap();
    init("--url https://x:8443 --host a --own-certificate").unwrap();
    fs::write(site.join("hosts/a/gateway/certificate.pem"), "mine").unwrap();

    // A run without options renews the certificates that Allot issued, and keeps the rest.
    let kept_files = [
        "keys.json",
        "admin.json",
        "ca.pem",
        "hosts/a/environment",
        "hosts/a/gateway/certificate.pem",
    ];
    let contents_before = kept_files.map(read);
    let old_bus_certificate = read("hosts/a/bus/certificate.pem");
    init("").unwrap();
    assert_eq!(kept_files.map(read), contents_before);
    assert_ne!(read("hosts/a/bus/certificate.pem"), old_bus_certificate);
    assert!(read("hosts/a/environment").contains("--listen=0.0.0.0:8443"));
    assert_eq!(fs::metadata(site.join("keys.json")).unwrap().permissions().mode() & 0o777, 0o600);

    // The hosts cannot be changed this way.
    assert!(init("--host a --host b --host c").unwrap_err().contains("the log is on a;"));

    // Rotating the sealing key (which encrypts secrets in the log) keeps the old one, which earlier
    // secrets still need.
    let control_config_path = site.join("hosts/a/control/config.json");
    let old_sealing_key = read_json(&control_config_path)["sealingKey"].take();
    init("--rotate-sealing-key").unwrap();
    let control_config = read_json(&control_config_path);
    assert_eq!(control_config["earlierSealingKeys"][0], old_sealing_key);
    assert_ne!(control_config["sealingKey"], old_sealing_key);

    // The gateway refuses plain HTTP on a public address, and a certificate that it cannot parse.
    let gateway_error = |flags: &str| {
        let line = format!("gateway --config gateway/config.json --name g {flags}");
        run(&site.join("hosts/a"), &line).unwrap_err()
    };
    assert!(gateway_error("--listen 192.0.2.1:80").contains("in the clear"));
    let invalid_certificate =
        "--listen 127.0.0.1:0 --certificate gateway/certificate.pem --key bus/key.pem";
    assert!(gateway_error(invalid_certificate).contains("in PEM"));

    // A site (the folder that `allot init` writes) that has lost its keys is not silently given new
    // ones.
    fs::remove_file(site.join("keys.json")).unwrap();
    assert!(init("--url https://x --host a").unwrap_err().contains("restore that file"));
}

#[test]
fn replicas_get_a_store_limit_which_a_renewal_keeps() {
    let folder = tempfile::tempdir().unwrap();
    let limit_after_init = |flags: &str| {
        run(folder.path(), &format!("init --dir site {flags}")).unwrap();
        let config =
            fs::read_to_string(folder.path().join("site/hosts/c/bus/server.conf")).unwrap();
        let limit = config.lines().find_map(|line| line.trim().strip_prefix("max_file_store: "));
        limit.unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(limit_after_init("--url https://x --host a --host b --host c"), 16 << 30);
    assert_eq!(limit_after_init("--max-store 200Gi"), 200 << 30);
    assert_eq!(limit_after_init("--days 30"), 200 << 30);

    // A site whose `keys.json` records no limit gets the default.
    let keys_path = folder.path().join("site/keys.json");
    let mut keys = read_json(&keys_path);
    keys.as_object_mut().unwrap().remove("maxStoreBytes").unwrap();
    fs::write(keys_path, keys.to_string()).unwrap();
    assert_eq!(limit_after_init(""), 16 << 30);
}

#[test]
fn the_authority_can_vouch_only_for_the_clusters_names_and_a_new_one_takes_consent() {
    if !can_run("name constraints", &["openssl version"]) {
        return;
    }
    let temporary_folder = tempfile::tempdir().unwrap();
    let folder = temporary_folder.path();
    run(folder, "init --dir site --url https://allot.example.com --host a.example.com").unwrap();
    let keys_path = folder.join("site/keys.json");
    let mut keys = read_json(&keys_path);
    fs::write(folder.join("key.pem"), keys["authority"]["key"].as_str().unwrap()).unwrap();

    // `is_accepted` signs a certificate for the name with the certificate authority's key, and
    // returns whether a client that trusts the authority would accept it.
    let is_accepted = |name: &str| {
        let script = format!(
            "openssl req -x509 -new -key key.pem -subj /CN=x -CA site/ca.pem -CAkey key.pem \
                 -addext subjectAltName={name} > x.pem
             openssl verify -CAfile site/ca.pem x.pem"
        );
        let output = Command::new("sh").args(["-ec", &script]).current_dir(folder).output();
        output.unwrap().status.success()
    };
    let names =
        ["DNS:allot.example.com", "DNS:bank.example.com", "IP:192.0.2.1", "DNS:*.apps.example.com"];
    assert_eq!(names.map(is_accepted), [true, false, false, false]);

    // A further name has to be permitted explicitly.
    let add_domain = "init --dir site --workload-domain apps.example.com";
    assert!(run(folder, add_domain).unwrap_err().contains("--permit-name apps.example.com"));
    run(folder, "init --dir site --permit-name apps.example.com").unwrap();
    run(folder, add_domain).unwrap();
    assert_eq!(names.map(is_accepted), [true, false, false, true]);

    // Format version 1 of `keys.json` records no permitted names, and its authority may sign for
    // any name. A renewal constrains such an authority, and keeps its key.
    keys["authority"].as_object_mut().unwrap().remove("permittedNames");
    fs::write(&keys_path, keys.to_string()).unwrap();
    run(folder, "init --dir site --url https://192.0.2.1").unwrap();
    assert_eq!(names.map(is_accepted), [false, false, true, false]);
}
