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
        wait_until(wanted.1, || anyone.try_text("GET /readyz", "") == (wanted.0, format!("{}\n", wanted.1)))
    };
    for (service, lack) in
        [("control-1", "no control service writes the log"), ("projections-1", "no projections service answers")]
    {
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
        api.submit("trainings", name, json!({"image": "t:1", "compute": {"gpuDevicesRequest": gpus}}));
    }
    cluster.ask(&format!("channel set hook --webhook {}", Receiver::http().url));
    let robot = cluster.ask("service-account create prometheus");
    cluster.grant("--service-account prometheus", "auditor", "account");
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    let oauth2 = json!({"client_id": robot["clientId"], "client_secret": robot["clientSecret"], "token_url": format!("{}/api/v2/token", cluster.url())});
    let job = json!({"job_name": "allot", "scrape_interval": "1s", "oauth2": oauth2, "static_configs": [{"targets": [cluster.url().trim_start_matches("http://")]}]});
    fs::write(
        cluster.path("prometheus.yml"),
        json!({"rule_files": [deploy.join("alerts.yaml")], "scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    let checked =
        Command::new("promtool").args(["check", "config"]).arg(cluster.path("prometheus.yml")).output().unwrap();
    assert!(checked.status.success(), "{}", text(&checked.stderr));

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=samples",
        &format!("--web.listen-address={address}"),
    ]);
    let _server =
        Background(server.env("NO_PROXY", "*").current_dir(cluster.path("")).stderr(Stdio::null()).spawn().unwrap());
    let query = |expression: &str| {
        let mut command = Command::new("promtool");
        command.args(["query", "instant", "-o", "json", &format!("http://{address}"), expression]);
        serde_json::from_slice::<Value>(&run_with_input(command, b"").stdout).ok()
    };
    let value =
        |expression: &str| wait_for(expression, || query(expression)?[0]["value"][1].as_str().map(str::to_owned));
    for (expression, expected) in [
        ("allot_control_leader", "1"),
        ("allot_pool_gpus", "8"),
        ("allot_project_gpus_quota", "2"),
        ("allot_project_gpus_allocated", "7"),
        ("allot_project_gpus_waiting", "4"),
        ("allot_workloads{phase='Pending'}", "1"),
        ("allot_commit_seconds_count > bool 3", "1"),
        ("allot_commit_seconds_bucket{le='+Inf'} == bool ignoring (le) allot_commit_seconds_count", "1"),
    ] {
        assert_eq!(value(expression), expected, "{expression}");
    }

    let [alerts, dashboard] =
        ["alerts.yaml", "dashboard.json"].map(|name| fs::read_to_string(deploy.join(name)).unwrap());
    for name in [&alerts, &dashboard]
        .iter()
        .flat_map(|own| own.split(|letter: char| !letter.is_alphanumeric() && letter != '_'))
    {
        name.starts_with("allot_").then(|| value(name));
    }
    for panel in serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].as_array().unwrap() {
        assert!(panel["targets"].as_array().unwrap().iter().all(|own| query(&id(&own["expr"])).is_some()), "{panel}");
    }
}
