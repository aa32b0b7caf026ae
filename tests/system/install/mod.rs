//! A cluster from `allot init`, on hosts in network namespaces, run as the systemd units run it.

mod hosts;
mod input;

use std::fs;

use allot_bus::clock::wall_clock;
use hosts::{Hosts, on_hosts};
use nix::sys::signal::Signal;
use nkeys::KeyPair;
use serde_json::Value;

use super::{
    cluster::{Background, column, is_alive, signal, wait_for, wait_until},
    kinds::python,
};

const INIT: &str = "allot init --dir site --url https://allot.test --workload-domain apps.test";

/// Joins the host `gpu`, and runs a first job on it.
fn add_a_node(hosts: &Hosts) -> Background {
    let token = wait_for("the cluster", || hosts.try_ask("node join-token"));
    let agent = hosts.start(
        "gpu",
        &format!(
            "{} --ca-file site/ca.pem --name gpu --dir agent --simulate-gpus 2 --trust admin --trust robot",
            token["command"].as_str().unwrap()
        ),
    );
    hosts.sh("laptop", "allot project create default");
    wait_for("the node", || {
        hosts.try_ask("node describe gpu").filter(|node| node["ready"] == true)
    });
    assert_eq!(
        hosts.sh("laptop", "allot training submit first -g 1 --wait -- echo hello"),
        "hello"
    );
    agent
}

/// The values of every series of this name.
fn gauges(metrics: &str, name: &str) -> Vec<f64> {
    let series = metrics.lines().filter(|line| line.starts_with(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn parts(status: &Value, kind: &str) -> Vec<Value> {
    status["components"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|part| part["kind"] == kind)
        .cloned()
        .collect()
}

#[test]
fn three_hosts_serve_a_laptop_by_https_alone_through_a_renewal_and_a_partition() {
    on_hosts(|hosts| {
        hosts.sh("laptop", &format!("{INIT} --host a.test --host b.test --host c.test"));
        let units = ["a", "b", "c"].map(|host| {
            ["bus", "control", "projections", "gateway"].map(|unit| hosts.unit(host, unit))
        });
        let _agent = add_a_node(hosts);
        let status = wait_for("every part", || {
            hosts
                .try_ask("status")
                .filter(|status| status["components"].as_array().unwrap().len() == 13)
        });
        assert_eq!(status["url"], "https://allot.test");

        // A person trusts the private authority only when told to.
        let robot = hosts.try_ask("service-account create robot").unwrap();
        hosts.sh(
            "laptop",
            "allot access-rule create --service-account robot --role ai-practitioner --scope project/default",
        );
        let (id, secret) = (&robot["clientId"], &robot["clientSecret"]);
        let person = |script: &str| {
            hosts.sh(
                "laptop",
                &format!("export ALLOT_CONFIG=robot.json ALLOT_CLIENT_SECRET={secret}; {script}"),
            )
        };
        let login = format!("allot login --url https://allot.test --client-id {id}");
        assert!(person(&format!("! {login} 2>&1")).contains("give that with --ca-file"));
        person(&format!("{login} --ca-file site/ca.pem; {login}"));
        person(&format!(
            "allot workspace submit lab --preemptible --external-url 8888 --readiness-probe 8888 -- {}",
            python("server.py")
        ));
        let lab = wait_for("the workspace", || {
            hosts.try_ask("workload describe lab").filter(|own| own["phase"] == "Running")
        });
        assert_eq!(person("echo through | allot workload exec lab --stdin -- cat"), "through");
        let visit = format!(
            "curl -sS --cacert site/ca.pem --connect-to ::allot.test: -o /dev/null -w '%{{http_code}} %{{http_version}}' \
             -H \"Authorization: Bearer $(allot auth get-token)\" {}",
            lab["url"]
        );
        assert_eq!(person(&visit), "200 2");

        // Renewing changes every certificate, and no key that anybody relies on.
        let expiries = || {
            let ask = |port| {
                format!(
                    "openssl s_client -connect a.test:{port} < /dev/null 2> /dev/null | openssl x509 -noout -enddate"
                )
            };
            [443, 4223].map(|port| hosts.sh("gpu", &ask(port)))
        };
        let before = expiries();
        hosts.sh("laptop", "allot init --dir site --days 30");
        units.iter().for_each(|[bus, ..]| signal(bus.0.id() as i32, Signal::SIGHUP));
        wait_until("new certificates", || expiries().iter().all(|after| !before.contains(after)));
        assert_eq!(person(&visit), "200 2");
        let scrape = "curl -sS --cacert site/ca.pem -H \"Authorization: Bearer $(allot auth get-token)\" https://a.test/metrics";
        let within_30_days = (wall_clock() / 1000 + 30 * 86_400) as f64;
        wait_until("the metrics to show the gateway's and each server's new certificate", || {
            let page = hosts.sh("laptop", scrape);
            let expiries = gauges(&page, "allot_certificate_expiry_timestamp_seconds");
            expiries.len() == 4
                && expiries
                    .iter()
                    .all(|time| (within_30_days - 3_600.0..=within_30_days).contains(time))
        });
        let page = hosts.sh("laptop", scrape);
        assert_eq!(gauges(&page, "allot_bus_store_limit_bytes"), [(16_u64 << 30) as f64; 3]);

        // The timer's command saves the usage history of all three hosts.
        let unit = include_str!("../../../deploy/systemd/allot-backup.service");
        let backup = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        hosts.sh("b", &backup.replace("/var/backups/allot", "backup"));
        let manifest: Value =
            serde_json::from_slice(&fs::read(hosts.path("backup/backup.json")).unwrap()).unwrap();
        assert_eq!(manifest["usageUntil"].as_object().unwrap().len(), 3, "{manifest}");
        assert!(
            hosts
                .sh("gpu", "bash -c 'head -n 1 < /dev/tcp/a.test/4222'")
                .contains("\"tls_required\":true")
        );
        let stranger = hosts
            .sh("gpu", "openssl s_client -quiet -connect a.test:6222 < /dev/null 2>&1 || true");
        assert!(stranger.contains("certificate required"), "{stranger}");

        // The host that leads the log is cut off from the other two, though not from the node or the laptop.
        hosts.sh("laptop", "allot training submit steady --working-dir . -- sh -c 'echo $$ >> steady; exec sleep 600'");
        let steady = wait_for("the job", || {
            fs::read_to_string(hosts.path("steady")).ok()?.trim().parse().ok()
        });
        let leader = |status: &Value| {
            parts(status, "bus")
                .into_iter()
                .find(|bus| bus["leader"] == true)
                .map(|bus| bus["name"].clone())
        };
        let first = leader(&hosts.try_ask("status").unwrap()).unwrap();
        let host = first.as_str().unwrap().trim_end_matches(".test");
        hosts.sh(
            host,
            "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; \
                        add rule ip cut in iif eth0 ip saddr 192.0.2.1-192.0.2.3 drop; \
                        add chain ip cut out { type filter hook output priority 0; }; \
                        add rule ip cut out oif eth0 ip daddr 192.0.2.1-192.0.2.3 drop'",
        );
        wait_for("another leader", || {
            hosts.try_ask("status").and_then(|status| leader(&status)).filter(|own| *own != first)
        });
        let id = uuid::Uuid::now_v7();
        wait_for("a command", || {
            hosts.try_ask(&format!("training submit meanwhile --command-id {id} -- true"))
        });
        wait_for("its job", || {
            hosts.try_ask("workload describe meanwhile").filter(|own| own["phase"] == "Completed")
        });
        hosts.sh(host, "nft delete table ip cut");
        wait_for("the host to be back", || {
            hosts.try_ask("status").filter(|status| parts(status, "bus").len() == 3)
        });
        assert!(is_alive(steady));
        let history = wait_for("the history", || hosts.try_ask("history --entity-name steady"));
        assert_eq!(
            column(&history, "type"),
            ["workload-submitted", "workload-placed", "pod-started"]
        );
        assert_eq!(wait_for("a replay", || hosts.try_ask("replay"))["matchesLive"], true);
    });
}

#[test]
fn servers_that_somebody_else_runs_will_do_with_an_operator_of_their_own_or_without() {
    on_hosts(|hosts| {
        // Another cluster's files stand for theirs: its authority, its server and its operator.
        hosts.sh("laptop", "allot init --dir theirs --url https://b.test --host b.test");
        let keys: Value =
            serde_json::from_slice(&fs::read(hosts.path("theirs/keys.json")).unwrap()).unwrap();
        fs::write(hosts.path("operator"), keys["keys"]["operator"].as_str().unwrap()).unwrap();
        fs::write(hosts.path("user"), KeyPair::new_user().seed().unwrap()).unwrap();
        let init = format!(
            "{INIT} --host a.test --nats tls://b.test:4222 --nats-websocket wss://b.test:4223 --nats-ca-file theirs/ca.pem --nats-replicas 1"
        );
        assert!(
            hosts
                .sh("laptop", &format!("! {init} --nats-operator-key user 2>&1"))
                .contains("not an operator's")
        );
        hosts.sh("laptop", &format!("{init}; allot init --dir site --nats-operator-key operator"));
        let read = |name: &str| fs::read_to_string(hosts.path(name)).unwrap();
        let theirs = read("theirs/hosts/b.test/bus/server.conf")
            .replace("/etc/allot", "theirs/hosts/b.test");
        let account = |name: &str| {
            let (jwt, seed) = (read(&format!("site/allot-{name}.jwt")), read("site/keys.json"));
            let seed = serde_json::from_str::<Value>(&seed).unwrap()["keys"]
                [format!("{name}Account")]
            .take();
            format!(
                "{}: {jwt:?}\n",
                KeyPair::from_seed(seed.as_str().unwrap()).unwrap().public_key()
            )
        };
        let added = theirs.replace(
            "resolver_preload: {\n",
            &format!("resolver_preload: {{\n{}{}", account("services"), account("clients")),
        );
        let included =
            format!("{}include site/nats-accounts.conf", theirs.split("operator:").next().unwrap());

        for (number, config) in [added, included].iter().enumerate() {
            fs::write(hosts.path("server.conf"), config).unwrap();
            let _server = hosts.start("b", "/usr/lib/allot/nats-server --config server.conf");
            let _units = ["control", "projections", "gateway"].map(|unit| hosts.unit("a", unit));
            wait_for("a command", || hosts.try_ask(&format!("department create d{number}")));
        }
    });
}

#[test]
fn a_laptop_that_can_reach_only_a_proxy_signs_in_and_uses_the_bus_through_it() {
    if !super::tools::all_work("a proxy", &["tinyproxy -v"]) {
        return;
    }
    on_hosts(|hosts| {
        hosts.sh("laptop", "allot init --dir site --url https://a.test --host a.test");
        let _units = ["bus", "control", "projections", "gateway"].map(|unit| hosts.unit("a", unit));
        let robot = wait_for("the cluster", || hosts.try_ask("service-account create robot"));
        fs::write(hosts.path("proxy.conf"), "Port 443\nBasicAuth kim open-sesame\n").unwrap();
        let _proxy = hosts.start("gpu", "tinyproxy -d -c proxy.conf > /dev/null");
        hosts.sh("laptop", "nft add rule ip out out ip daddr 192.0.2.1 reject");
        // It may still reach its own loopback address.
        hosts.sh("laptop", "nft insert rule ip out out oif lo accept");

        let login = format!(
            "allot login --url https://a.test --ca-file site/ca.pem --client-id {}",
            robot["clientId"]
        );
        let attempt = |variables: &str| {
            let secret = &robot["clientSecret"];
            let script = format!(
                "export ALLOT_CONFIG=robot.json ALLOT_CLIENT_SECRET={secret} {variables}; {login} 2>&1 || true"
            );
            hosts.sh("laptop", &script).contains("Signed in as")
        };
        let proxy = "http://kim:open%2Dsesame@gpu.test:443";
        wait_until("a sign-in through the proxy", || {
            attempt(&format!("HTTPS_PROXY={proxy} no_proxy=example.com"))
        });
        assert!(!attempt(&format!("HTTP_PROXY={proxy} http_proxy={proxy}")));
        assert!(!attempt(&format!("https_proxy={proxy} NO_PROXY='example.com, .test'")));
    });
}
