//! Metrics and health, with a real Prometheus.

use std::{
    fs,
    net::TcpListener,
    path::Path,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, id, start};
use crate::system::{
    cluster::{Background, run_with_input, signal, text, wait_for, wait_until},
    receivers::Receiver,
    tools::all_work,
};

#[test]
fn the_gateway_is_ready_only_while_the_services_behind_it_are() {
    let (cluster, _) = start();
    let anyone = Api::new(&cluster, String::new());
    let says = |wanted: (u16, &str)| {
        wait_until(wanted.1, || {
            anyone.try_text("GET /readyz", "") == (wanted.0, format!("{}\n", wanted.1))
        })
    };
    for (service, lack) in [
        ("control-1", "no control service writes the log"),
        ("projections-1", "no projections service answers"),
    ] {
        says((200, "ready"));
        let pid = cluster.pid_of(service);
        signal(pid, Signal::SIGSTOP);
        says((503, lack));
        assert_eq!(anyone.try_text("GET /healthz", "").0, 200);
        signal(pid, Signal::SIGCONT);
    }
    says((200, "ready"));
}

#[test]
fn prometheus_signs_in_and_scrapes_all_that_the_alerts_and_the_dashboard_ask_for() {
    if !all_work("Prometheus", &["prometheus --version", "promtool --version"]) {
        return;
    }
    let (cluster, api) = start();
    cluster.ask("project update default --gpu-quota 2");
    for (name, gpus) in [("fits", 3), ("waits", 4), ("too", 4)] {
        api.submit(
            "trainings",
            name,
            json!({"image": "t:1", "compute": {"gpuDevicesRequest": gpus}}),
        );
    }
    cluster.ask(&format!("channel set hook --webhook {}", Receiver::http().url));
    let robot = cluster.ask("service-account create prometheus");
    cluster.grant("--service-account prometheus", "auditor", "account");
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    let oauth2 = json!({"client_id": robot["clientId"], "client_secret": robot["clientSecret"], "token_url": format!("{}/api/v2/token", cluster.url())});
    let job = json!({"job_name": "allot", "scrape_interval": "1s", "oauth2": oauth2, "static_configs": [{"targets": [cluster.url().trim_start_matches("http://")]}]});
    // A second gateway has a certificate that is about to expire.
    cluster.print("init --dir site --url https://127.0.0.1 --host 127.0.0.1 --days 10");
    let with_tls = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let files = "site/hosts/127.0.0.1/gateway";
    let mut gateway = cluster.command(&format!(
        "gateway --config state/config/gateway.json --name tls --listen {with_tls} \
         --certificate {files}/certificate.pem --key {files}/key.pem"
    ));
    let _gateway = Background(gateway.spawn().unwrap());
    let mut tls_job =
        json!({"job_name": "tls", "scheme": "https", "tls_config": {"ca_file": "site/ca.pem"}});
    tls_job["scrape_interval"] = "1s".into();
    tls_job["oauth2"] = oauth2;
    tls_job["static_configs"] = json!([{"targets": [with_tls.to_string()]}]);
    let rules = [deploy.join("alerts.yaml")];
    fs::write(
        cluster.path("prometheus.yml"),
        json!({"global": {"evaluation_interval": "1s"}, "rule_files": rules, "scrape_configs": [job, tls_job]})
            .to_string(),
    )
    .unwrap();
    let checked = Command::new("promtool")
        .args(["check", "config"])
        .arg(cluster.path("prometheus.yml"))
        .output()
        .unwrap();
    assert!(checked.status.success(), "{}", text(&checked.stderr));

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=samples",
        &format!("--web.listen-address={address}"),
    ]);
    let _server = Background(
        server
            .env("NO_PROXY", "*")
            .current_dir(cluster.path(""))
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let query = |expression: &str| {
        let mut command = Command::new("promtool");
        command.args(["query", "instant", "-o", "json", &format!("http://{address}"), expression]);
        serde_json::from_slice::<Value>(&run_with_input(command, b"").stdout).ok()
    };
    let value = |expression: &str| {
        wait_for(expression, || query(expression)?[0]["value"][1].as_str().map(str::to_owned))
    };
    for (expression, expected) in [
        ("allot_control_leader", "1"),
        ("allot_pool_gpus", "8"),
        ("allot_project_gpus_quota", "2"),
        ("allot_project_gpus_allocated", "7"),
        ("allot_project_gpus_waiting", "4"),
        ("allot_workloads{phase='Pending'}", "1"),
        ("allot_commit_seconds_count > bool 3", "1"),
        (
            "allot_commit_seconds_bucket{le='+Inf'} == bool ignoring (le) allot_commit_seconds_count",
            "1",
        ),
    ] {
        assert_eq!(value(expression), expected, "{expression}");
    }

    value("ALERTS{alertname='AllotCertificateExpires', of='gateway'}");
    let stale_backup = "ALERTS{alertname='AllotBackupIsStale'}";
    value(stale_backup);
    cluster.ask("backup saved --config state/config/projections.json");
    wait_until("the backup to count", || query(stale_backup) == Some(json!([])));
    assert_eq!(value("allot_bus_store_bytes > bool 1000"), "1");

    let [alerts, dashboard] = ["alerts.yaml", "dashboard.json"]
        .map(|name| fs::read_to_string(deploy.join(name)).unwrap());
    for name in [&alerts, &dashboard]
        .iter()
        .flat_map(|own| own.split(|letter: char| !letter.is_alphanumeric() && letter != '_'))
    {
        name.starts_with("allot_").then(|| value(name));
    }
    for panel in serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].as_array().unwrap() {
        assert!(
            panel["targets"]
                .as_array()
                .unwrap()
                .iter()
                .all(|own| query(&id(&own["expr"])).is_some()),
            "{panel}"
        );
    }
}

#[test]
fn a_filling_store_and_a_filling_disk_raise_their_alerts() {
    if !all_work("Prometheus", &["promtool --version"]) {
        return;
    }
    let series = |name: &str, values: &str| json!({"series": format!("allot_{name}{{service='a'}}"), "values": values});
    let firing = |time: &str, count: usize| {
        let expr = "count(ALERTS{alertstate='firing', alertname=~'Allot(Store|Disk)IsFilling'}) or vector(0)";
        json!({"expr": expr, "eval_time": time, "exp_samples": [{"labels": "{}", "value": count}]})
    };
    let test = json!({
        "interval": "1m",
        "input_series": [
            series("bus_store_bytes", "0+1x100"),
            series("bus_store_limit_bytes", "100+0x100"),
            series("disk_free_bytes", "100-1x100"),
            series("disk_size_bytes", "100+0x100"),
        ],
        "promql_expr_test": [firing("70m", 0), firing("90m", 1), firing("99m", 2)],
    });
    let rules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/alerts.yaml");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), json!({"rule_files": [rules], "tests": [test]}).to_string()).unwrap();
    let done = Command::new("promtool").args(["test", "rules"]).arg(file.path()).output().unwrap();
    assert!(done.status.success(), "{}{}", text(&done.stdout), text(&done.stderr));
}
