//! Clusters that `allot init` has configured, run with the commands of the packaged systemd units
//! on the simulated machines of [`hosts`].

mod hosts;
mod input;

use std::{fs, path::Path};

use allot_bus::clock::wall_clock;
use hosts::{Hosts, exec_start, on_hosts};
use nix::sys::signal::Signal;
use nkeys::KeyPair;
use serde_json::Value;

use super::{
    cluster::{Background, column, is_alive, signal, wait_for, wait_until},
    kinds::python,
    tools::can_run,
};

const INIT: &str = "allot init --dir site --url https://allot.test --workload-domain apps.test";

/// These units run on each control-plane host.
const UNITS: [&str; 4] = ["bus", "control", "projections", "gateway"];

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Joins the machine `gpu` to the cluster, runs a first job on it, and returns its agent.
fn add_node(hosts: &Hosts) -> Background {
    let token = wait_for("the cluster", || hosts.try_ask("node join-token"));
    let join_command = format!(
        "{} --ca-file site/ca.pem --name gpu --dir agent --simulate-gpus 2 \
         --trust admin --trust robot",
        token["command"].as_str().unwrap()
    );
    let agent = hosts.start("gpu", &join_command);
    hosts.sh("laptop", "allot project create default");
    wait_for("the node", || {
        hosts.try_ask("node describe gpu").filter(|node| node["ready"] == true)
    });
    let printed = hosts.sh("laptop", "allot training submit first -g 1 --wait -- echo hello");
    assert_eq!(printed, "hello");
    agent
}

/// Returns the value of every series with this name on a page of Prometheus metrics.
fn gauges(metrics: &str, name: &str) -> Vec<f64> {
    let series = metrics.lines().filter(|line| line.starts_with(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

/// Returns the NATS servers that `allot status` lists.
fn bus_servers(status: &Value) -> Vec<&Value> {
    let components = status["components"].as_array().unwrap();
    components.iter().filter(|component| component["kind"] == "bus").collect()
}

/// Returns the name of the NATS server that leads the log, if one does.
fn log_leader(status: &Value) -> Option<Value> {
    let leader = bus_servers(status).into_iter().find(|server| server["leader"] == true)?;
    Some(leader["name"].clone())
}

#[test]
fn three_hosts_serve_a_laptop_by_https_alone_through_a_renewal_and_a_partition() {
    on_hosts(|hosts| {
        hosts.sh("laptop", &format!("{INIT} --host a.test --host b.test --host c.test"));
        let units_by_host =
            ["a", "b", "c"].map(|host| UNITS.map(|unit| hosts.start_unit(host, unit)));
        let _agent = add_node(hosts);
        // The components are four units on each of three hosts, and the node.
        let status = wait_for("every component", || {
            hosts
                .try_ask("status")
                .filter(|status| status["components"].as_array().unwrap().len() == 13)
        });
        assert_eq!(status["url"], "https://allot.test");

        // A client trusts the cluster's private certificate authority only when told to, and then
        // remembers that authority.
        let robot = hosts.try_ask("service-account create robot").unwrap();
        hosts.sh(
            "laptop",
            "allot access-rule create --service-account robot --role ai-practitioner \
             --scope project/default",
        );
        let as_robot = |script: &str| {
            let secret = &robot["clientSecret"];
            hosts.sh(
                "laptop",
                &format!("export ALLOT_CONFIG=robot.json ALLOT_CLIENT_SECRET={secret}; {script}"),
            )
        };
        let login =
            format!("allot login --url https://allot.test --client-id {}", robot["clientId"]);
        assert!(as_robot(&format!("! {login} 2>&1")).contains("give that with --ca-file"));
        as_robot(&format!("{login} --ca-file site/ca.pem; {login}"));

        // Through port 443 alone, the laptop can exec in a workspace, and open it over HTTP/2.
        as_robot(&format!(
            "allot workspace submit lab --preemptible --external-url 8888 --readiness-probe 8888 \
             -- {}",
            python("server.py")
        ));
        let workspace = wait_for("the workspace", || {
            hosts.try_ask("workload describe lab").filter(|view| view["phase"] == "Running")
        });
        assert_eq!(as_robot("echo through | allot workload exec lab --stdin -- cat"), "through");
        let open_workspace = format!(
            "curl -sS --cacert site/ca.pem --connect-to ::allot.test: -o /dev/null \
             -w '%{{http_code}} %{{http_version}}' \
             -H \"Authorization: Bearer $(allot auth get-token)\" {}",
            workspace["url"]
        );
        assert_eq!(as_robot(&open_workspace), "200 2");

        // A renewal changes every certificate, but no key that a client relies on.
        renew_certificates(hosts, &units_by_host);
        assert_eq!(as_robot(&open_workspace), "200 2");

        check_metrics_after_renewal(hosts);
        check_backup_unit(hosts);
        check_bus_requires_tls(hosts);
        check_partition_of_log_leader(hosts);
    });
}

/// Issues certificates that last 30 days, and waits until the gateway and the bus serve them.
fn renew_certificates(hosts: &Hosts, units_by_host: &[[Background; UNITS.len()]]) {
    let expiry_on_port = |port: u16| {
        let script = format!(
            "openssl s_client -connect a.test:{port} < /dev/null 2> /dev/null \
             | openssl x509 -noout -enddate"
        );
        hosts.sh("gpu", &script)
    };
    // These are the gateway's port and the bus's WebSocket port.
    let expiries = || [443, 4223].map(expiry_on_port);

    let old_expiries = expiries();
    hosts.sh("laptop", "allot init --dir site --days 30");
    // The bus has to be told to reload, while the gateway notices by itself.
    for [bus, ..] in units_by_host {
        signal(bus.0.id() as i32, Signal::SIGHUP);
    }
    wait_until("new certificates", || {
        expiries().iter().all(|expiry| !old_expiries.contains(expiry))
    });
}

/// The metrics must show the new certificates' expiry, and each NATS server's store limit.
fn check_metrics_after_renewal(hosts: &Hosts) {
    let scrape = "curl -sS --cacert site/ca.pem \
                  -H \"Authorization: Bearer $(allot auth get-token)\" https://a.test/metrics";
    let in_30_days = (wall_clock() / 1000 + 30 * 86_400) as f64;
    let expected_expiry = in_30_days - 3_600.0..=in_30_days;
    wait_until("the metrics to show the gateway's and each server's new certificate", || {
        let metrics = hosts.sh("laptop", scrape);
        let expiries = gauges(&metrics, "allot_certificate_expiry_timestamp_seconds");
        expiries.len() == 4 && expiries.iter().all(|expiry| expected_expiry.contains(expiry))
    });
    let metrics = hosts.sh("laptop", scrape);
    assert_eq!(gauges(&metrics, "allot_bus_store_limit_bytes"), [(16_u64 << 30) as f64; 3]);
}

/// The backup unit's command, run on one host, must save the usage history of all three.
fn check_backup_unit(hosts: &Hosts) {
    let backup = exec_start(include_str!("../../../deploy/systemd/allot-backup.service"));
    hosts.sh("b", &backup.replace("/var/backups/allot", "backup"));
    let manifest = read_json(&hosts.path("backup/backup.json"));
    assert_eq!(manifest["usageUntil"].as_object().unwrap().len(), 3, "{manifest}");
}

/// The bus must require TLS on its client port, and a certificate on the port between servers.
fn check_bus_requires_tls(hosts: &Hosts) {
    let greeting = hosts.sh("gpu", "bash -c 'head -n 1 < /dev/tcp/a.test/4222'");
    assert!(greeting.contains("\"tls_required\":true"), "{greeting}");
    let refusal =
        hosts.sh("gpu", "openssl s_client -quiet -connect a.test:6222 < /dev/null 2>&1 || true");
    assert!(refusal.contains("certificate required"), "{refusal}");
}

/// Cuts the host that leads the log off from the other two, though not from the node or the laptop.
/// The cluster must go on taking work, and a running job must not be disturbed.
fn check_partition_of_log_leader(hosts: &Hosts) {
    hosts.sh(
        "laptop",
        "allot training submit steady --working-dir . -- sh -c 'echo $$ >> steady; exec sleep 600'",
    );
    let steady_pid =
        wait_for("the job", || fs::read_to_string(hosts.path("steady")).ok()?.trim().parse().ok());

    let old_leader = log_leader(&hosts.try_ask("status").unwrap()).unwrap();
    let isolated_host = old_leader.as_str().unwrap().trim_end_matches(".test");
    hosts.sh(
        isolated_host,
        "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; \
              add rule ip cut in iif eth0 ip saddr 192.0.2.1-192.0.2.3 drop; \
              add chain ip cut out { type filter hook output priority 0; }; \
              add rule ip cut out oif eth0 ip daddr 192.0.2.1-192.0.2.3 drop'",
    );
    wait_for("another leader", || {
        log_leader(&hosts.try_ask("status")?).filter(|leader| *leader != old_leader)
    });

    // The command id makes it safe to retry the submission.
    let command_id = uuid::Uuid::now_v7();
    wait_for("a submission to be accepted", || {
        hosts.try_ask(&format!("training submit meanwhile --command-id {command_id} -- true"))
    });
    wait_for("the submitted job to complete", || {
        hosts.try_ask("workload describe meanwhile").filter(|view| view["phase"] == "Completed")
    });

    hosts.sh(isolated_host, "nft delete table ip cut");
    wait_for("the host to be back", || {
        hosts.try_ask("status").filter(|status| bus_servers(status).len() == 3)
    });
    assert!(is_alive(steady_pid));
    let history = wait_for("the history", || hosts.try_ask("history --entity-name steady"));
    assert_eq!(column(&history, "type"), ["workload-submitted", "workload-placed", "pod-started"]);
    assert_eq!(wait_for("a replay", || hosts.try_ask("replay"))["matchesLive"], true);
}

#[test]
fn external_nats_servers_work_with_or_without_a_nats_operator_of_their_own() {
    on_hosts(|hosts| {
        // A second folder from `allot init` stands in for the external NATS installation. It
        // supplies a certificate authority, a server's configuration and a NATS operator key.
        hosts.sh("laptop", "allot init --dir theirs --url https://b.test --host b.test");
        let their_keys = read_json(&hosts.path("theirs/keys.json"));
        let operator_seed = their_keys["keys"]["operator"].as_str().unwrap();
        fs::write(hosts.path("operator"), operator_seed).unwrap();
        fs::write(hosts.path("user"), KeyPair::new_user().seed().unwrap()).unwrap();

        // Only an operator's key can sign Allot's NATS accounts.
        let init = format!(
            "{INIT} --host a.test --nats tls://b.test:4222 --nats-websocket wss://b.test:4223 \
             --nats-ca-file theirs/ca.pem --nats-replicas 1"
        );
        let refusal = hosts.sh("laptop", &format!("! {init} --nats-operator-key user 2>&1"));
        assert!(refusal.contains("not an operator's"), "{refusal}");
        hosts.sh("laptop", &format!("{init}; allot init --dir site --nats-operator-key operator"));

        // A server that has an operator adds Allot's two accounts to those that it preloads.
        let read = |name: &str| fs::read_to_string(hosts.path(name)).unwrap();
        let their_config = read("theirs/hosts/b.test/bus/server.conf")
            .replace("/etc/allot", "theirs/hosts/b.test");
        let preload_entry = |account: &str| {
            let jwt = read(&format!("site/allot-{account}.jwt"));
            let keys = read_json(&hosts.path("site/keys.json"));
            let seed = keys["keys"][format!("{account}Account")].as_str().unwrap();
            let public_key = KeyPair::from_seed(seed).unwrap().public_key();
            format!("{public_key}: {jwt:?}\n")
        };
        let preload = format!(
            "resolver_preload: {{\n{}{}",
            preload_entry("services"),
            preload_entry("clients")
        );
        let with_their_operator = their_config.replace("resolver_preload: {\n", &preload);

        // A server that has no operator includes the file that `allot init` wrote.
        let before_operator = their_config.split("operator:").next().unwrap();
        let without_their_operator = format!("{before_operator}include site/nats-accounts.conf");

        for (number, config) in [with_their_operator, without_their_operator].iter().enumerate() {
            fs::write(hosts.path("server.conf"), config).unwrap();
            let _server = hosts.start("b", "/usr/lib/allot/nats-server --config server.conf");
            let _units =
                ["control", "projections", "gateway"].map(|unit| hosts.start_unit("a", unit));
            wait_for("a command", || hosts.try_ask(&format!("department create d{number}")));
        }
    });
}

#[test]
fn a_laptop_that_can_reach_only_a_proxy_signs_in_and_uses_the_bus_through_it() {
    if !can_run("a proxy", &["tinyproxy -v"]) {
        return;
    }
    on_hosts(|hosts| {
        hosts.sh("laptop", "allot init --dir site --url https://a.test --host a.test");
        let _units = UNITS.map(|unit| hosts.start_unit("a", unit));
        let robot = wait_for("the cluster", || hosts.try_ask("service-account create robot"));

        // The proxy runs on `gpu`, and the laptop loses its direct route to the cluster.
        fs::write(hosts.path("proxy.conf"), "Port 443\nBasicAuth kim open-sesame\n").unwrap();
        let _proxy = hosts.start("gpu", "tinyproxy -d -c proxy.conf > /dev/null");
        hosts.sh("laptop", "nft add rule ip out out ip daddr 192.0.2.1 reject");
        // The laptop may still reach its own loopback address.
        hosts.sh("laptop", "nft insert rule ip out out oif lo accept");

        let login = format!(
            "allot login --url https://a.test --ca-file site/ca.pem --client-id {}",
            robot["clientId"]
        );
        let signs_in_with = |variables: &str| {
            let secret = &robot["clientSecret"];
            let script = format!(
                "export ALLOT_CONFIG=robot.json ALLOT_CLIENT_SECRET={secret} {variables}; \
                 {login} 2>&1 || true"
            );
            hosts.sh("laptop", &script).contains("Signed in as")
        };
        // The password is percent-encoded, so the client has to decode it.
        let proxy = "http://kim:open%2Dsesame@gpu.test:443";
        wait_until("a sign-in through the proxy", || {
            signs_in_with(&format!("HTTPS_PROXY={proxy} no_proxy=example.com"))
        });

        // The proxy is not used if it is set only for plain HTTP, or if `NO_PROXY` covers the host.
        assert!(!signs_in_with(&format!("HTTP_PROXY={proxy} http_proxy={proxy}")));
        assert!(!signs_in_with(&format!("https_proxy={proxy} NO_PROXY='example.com, .test'")));
    });
}

/// The users reach the bus through the gateway's `/bus` route, and trust only the cluster's
/// name-constrained certificate authority.
#[test]
fn two_users_behind_a_proxy_run_work_and_cannot_read_each_others() {
    if !can_run("a proxy", &["tinyproxy -v"]) {
        return;
    }
    on_hosts(|hosts| {
        hosts.sh("laptop", "allot init --dir site --url https://a.test --host a.test");
        let _units = UNITS.map(|unit| hosts.start_unit("a", unit));
        let _agent = add_node(hosts);
        let accounts = ["ann", "bo"].map(|name| {
            hosts.try_ask(&format!("project create {name}")).unwrap();
            let account = hosts.try_ask(&format!("service-account create {name}")).unwrap();
            let role = format!("--role ai-practitioner --scope project/{name}");
            hosts.try_ask(&format!("access-rule create --service-account {name} {role}")).unwrap();
            (name, account)
        });

        // The proxy runs on `b`, and the laptop loses its direct route to the cluster.
        fs::write(hosts.path("proxy.conf"), "Port 443\n").unwrap();
        let _proxy = hosts.start("b", "tinyproxy -d -c proxy.conf > /dev/null");
        hosts.sh("laptop", "nft add rule ip out out ip daddr 192.0.2.1 reject");
        // The client passes its WebSocket to the proxy through a port on loopback.
        hosts.sh("laptop", "nft insert rule ip out out oif lo accept");
        let run_as = |name: &str, line: &str| {
            let variables = format!("ALLOT_CONFIG={name}.json https_proxy=http://b.test:443");
            hosts.sh("laptop", &format!("export {variables}; {line} 2>&1 || true"))
        };

        for (name, account) in &accounts {
            let login = format!(
                "ALLOT_CLIENT_SECRET={} allot login --url https://a.test --ca-file site/ca.pem \
                 --client-id {}",
                account["clientSecret"], account["clientId"]
            );
            wait_until("a sign-in", || run_as(name, &login).contains("Signed in as"));
            let submit = format!("allot training submit w -p {name} --wait -- echo {name}s-output");
            let printed = run_as(name, &submit);
            assert!(printed.contains(&format!("{name}s-output")), "{printed}");
        }
        let read_anns = "allot -o json workload logs w -p ann";
        assert!(run_as("ann", read_anns).contains("anns-output"));
        let printed = run_as("bo", read_anns);
        // Bo is not even told that the project exists.
        assert!(printed.contains("there is no project"), "{printed}");
    });
}
