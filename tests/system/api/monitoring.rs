//! The gateway's health checks, and its metrics and alerts as a real Prometheus sees them.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, as_text, start};
use crate::system::{
    cluster::{Background, Cluster, run_with_input, signal, text, wait_for, wait_until},
    receivers::Receiver,
    tools::can_run,
};

/// Returns a loopback address on which nothing is listening.
fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// A Prometheus server, which stops when this is dropped.
struct Prometheus {
    address: SocketAddr,
    _server: Background,
}

impl Prometheus {
    /// Has `promtool` check the configuration, and then starts a server in the test's folder.
    fn start(cluster: &Cluster, config: Value) -> Self {
        let config_file = cluster.path("prometheus.yml");
        fs::write(&config_file, config.to_string()).unwrap();
        let check =
            Command::new("promtool").args(["check", "config"]).arg(config_file).output().unwrap();
        assert!(check.status.success(), "{}", text(&check.stderr));

        let address = free_address();
        let mut server = Command::new("prometheus");
        server.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=samples",
            &format!("--web.listen-address={address}"),
        ]);
        server.env("NO_PROXY", "*").current_dir(cluster.path("")).stderr(Stdio::null());
        Self { address, _server: Background(server.spawn().unwrap()) }
    }

    /// Returns the series that a PromQL expression gives, or `None` if the query fails.
    fn query(&self, expression: &str) -> Option<Value> {
        let url = format!("http://{}", self.address);
        let mut command = Command::new("promtool");
        command.args(["query", "instant", "-o", "json", &url, expression]);
        serde_json::from_slice(&run_with_input(command, b"").stdout).ok()
    }

    /// Waits until the expression gives a series, and returns the value of the first.
    fn wait_for_value(&self, expression: &str) -> String {
        wait_for(expression, || {
            let series = self.query(expression)?;
            // A sample is a pair of a time and a value.
            series[0]["value"][1].as_str().map(str::to_owned)
        })
    }
}

#[test]
fn the_gateway_is_ready_only_while_the_services_behind_it_are() {
    let (cluster, _) = start();
    let anonymous = Api::new(&cluster, String::new());
    let wait_for_readiness = |status: u16, message: &str| {
        let expected = (status, format!("{message}\n"));
        wait_until(message, || anonymous.try_send_text("GET /readyz", "") == expected);
    };
    for (service, message) in [
        ("control-1", "no control service writes the log"),
        ("projections-1", "no projections service answers"),
    ] {
        wait_for_readiness(200, "ready");
        let pid = cluster.pid_of(service);
        signal(pid, Signal::SIGSTOP);
        wait_for_readiness(503, message);
        // The gateway itself is still healthy.
        assert_eq!(anonymous.try_send_text("GET /healthz", "").0, 200);
        signal(pid, Signal::SIGCONT);
    }
    wait_for_readiness(200, "ready");
}

#[test]
fn prometheus_signs_in_and_scrapes_every_metric_that_the_alerts_and_the_dashboard_use() {
    if !can_run("Prometheus", &["prometheus --version", "promtool --version"]) {
        return;
    }
    let (cluster, api) = start();
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");

    // The two nodes can run only two of these workloads, so one of those with 4 GPUs waits.
    cluster.ask("project update default --gpu-quota 2");
    for (name, gpus) in [("fits", 3), ("waits", 4), ("too", 4)] {
        let spec = json!({"image": "t:1", "compute": {"gpuDevicesRequest": gpus}});
        api.submit("trainings", name, spec);
    }
    // The notification metrics need a channel to report on.
    cluster.ask(&format!("channel set hook --webhook {}", Receiver::http().url));

    // Prometheus signs in as a service account.
    let robot = cluster.ask("service-account create prometheus");
    cluster.grant("--service-account prometheus", "auditor", "account");
    let oauth2 = json!({
        "client_id": robot["clientId"],
        "client_secret": robot["clientSecret"],
        "token_url": format!("{}/api/v2/token", cluster.url()),
    });
    let job = json!({
        "job_name": "allot",
        "scrape_interval": "1s",
        "oauth2": oauth2,
        "static_configs": [{"targets": [cluster.url().trim_start_matches("http://")]}],
    });

    // A second gateway has a certificate that is about to expire.
    cluster.print("init --dir site --url https://127.0.0.1 --host 127.0.0.1 --days 10");
    let tls_address = free_address();
    let tls_folder = "site/hosts/127.0.0.1/gateway";
    let mut gateway = cluster.command(&format!(
        "gateway --config state/config/gateway.json --name tls --listen {tls_address} \
         --certificate {tls_folder}/certificate.pem --key {tls_folder}/key.pem"
    ));
    let _gateway = Background(gateway.spawn().unwrap());
    let tls_job = json!({
        "job_name": "tls",
        "scheme": "https",
        "tls_config": {"ca_file": "site/ca.pem"},
        "scrape_interval": "1s",
        "oauth2": oauth2,
        "static_configs": [{"targets": [tls_address.to_string()]}],
    });

    let config = json!({
        "global": {"evaluation_interval": "1s"},
        "rule_files": [deploy.join("alerts.yaml")],
        "scrape_configs": [job, tls_job],
    });
    let prometheus = Prometheus::start(&cluster, config);
    for (expression, expected) in [
        ("allot_control_leader", "1"),
        ("allot_pool_gpus", "8"),
        ("allot_project_gpus_quota", "2"),
        ("allot_project_gpus_allocated", "7"),
        ("allot_project_gpus_waiting", "4"),
        ("allot_workloads{phase='Pending'}", "1"),
        ("allot_commit_seconds_count > bool 3", "1"),
        (
            "allot_commit_seconds_bucket{le='+Inf'} == bool ignoring (le) \
             allot_commit_seconds_count",
            "1",
        ),
    ] {
        assert_eq!(prometheus.wait_for_value(expression), expected, "{expression}");
    }

    // The certificate and the lack of a backup each raise an alert, and a backup clears the second
    // alert.
    prometheus.wait_for_value("ALERTS{alertname='AllotCertificateExpires', of='gateway'}");
    let stale_backup = "ALERTS{alertname='AllotBackupIsStale'}";
    prometheus.wait_for_value(stale_backup);
    cluster.ask("backup saved --config state/config/projections.json");
    wait_until("the backup to count", || prometheus.query(stale_backup) == Some(json!([])));
    assert_eq!(prometheus.wait_for_value("allot_bus_store_bytes > bool 1000"), "1");

    // Every metric that the alerts or the dashboard name exists.
    let alerts = fs::read_to_string(deploy.join("alerts.yaml")).unwrap();
    let dashboard = fs::read_to_string(deploy.join("dashboard.json")).unwrap();
    for content in [&alerts, &dashboard] {
        for word in content.split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
            if word.starts_with("allot_") {
                prometheus.wait_for_value(word);
            }
        }
    }

    // Every query of the dashboard is valid.
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            assert!(prometheus.query(&as_text(&target["expr"])).is_some(), "{panel}");
        }
    }
}

#[test]
fn a_filling_store_and_a_filling_disk_raise_their_alerts() {
    if !can_run("Prometheus", &["promtool --version"]) {
        return;
    }
    let series = |name: &str, values: &str| {
        let selector = format!("allot_{name}{{service='a'}}");
        json!({"series": selector, "values": values})
    };
    let expect_firing = |time: &str, count: usize| {
        let expression = "count(ALERTS{alertstate='firing', \
                          alertname=~'Allot(Store|Disk)IsFilling'}) or vector(0)";
        json!({
            "expr": expression,
            "eval_time": time,
            "exp_samples": [{"labels": "{}", "value": count}],
        })
    };

    // In promtool's notation, `0+1x100` starts at 0 and adds 1 at each of 100 steps. So the store
    // and the disk each fill by 1% a minute. The store's alert fires after 10 minutes above 75%,
    // and the disk's after 10 minutes above 85%.
    let test = json!({
        "interval": "1m",
        "input_series": [
            series("bus_store_bytes", "0+1x100"),
            series("bus_store_limit_bytes", "100+0x100"),
            series("disk_free_bytes", "100-1x100"),
            series("disk_size_bytes", "100+0x100"),
        ],
        "promql_expr_test": [
            expect_firing("70m", 0),
            expect_firing("90m", 1),
            expect_firing("99m", 2),
        ],
    });
    let rules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/alerts.yaml");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), json!({"rule_files": [rules], "tests": [test]}).to_string()).unwrap();
    let output =
        Command::new("promtool").args(["test", "rules"]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
}
