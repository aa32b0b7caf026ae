//! Replicas of a model behind one URL: load balancing, scaling from zero, autoscaling and updates.
//!
//! Each replica runs `tests/programs/server.py`, which replies with JSON that describes its pod and
//! the request. A query parameter makes it slow:
//!
//! - `?hold=FILE` appends the pod's name to `FILE.held`, and replies once `FILE` exists.
//! - `?stream=FILE` sends the line "first" at once, and the line "last" once `FILE` exists.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    thread,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    python, under_load,
    web::{self, bearer, header},
};
use crate::system::cluster::{Cluster, column, signal, wait_for, wait_until};

/// A cluster with one inference workload, which is named `model`.
struct Model {
    cluster: Cluster,
    url: String,
    /// The administrator's `Authorization` header.
    token: String,
}

impl Model {
    /// Starts a cluster and submits the model, without waiting for it to run.
    ///
    /// A replica listens only once the files named in `awaited_files` exist, which lets a test
    /// decide how long the model takes to load.
    fn submit(flags: &str, awaited_files: &str) -> Self {
        let cluster = Cluster::start("--nodes 2");
        cluster.ask("project update default --gpu-quota 8");
        let port_flag = if flags.contains("--serving-port") { "" } else { "--serving-port 8000" };
        let view = cluster.ask(&format!(
            "inference submit model -g 1 --working-dir . {port_flag} {flags} -- {} {awaited_files}",
            python("server.py")
        ));
        Self { url: view["url"].as_str().unwrap().to_owned(), token: cluster.bearer(), cluster }
    }

    /// Sends a request as the administrator, and returns the reply, whose status must be 200.
    #[track_caller]
    fn get(&self, path: &str) -> Value {
        web::json(web::get(&format!("{}{path}", self.url), &[("authorization", &self.token)]))
    }

    /// Sends a request as the administrator, and returns the reply's status.
    fn status(&self, path: &str) -> u16 {
        web::status(&format!("{}{path}", self.url), &[("authorization", &self.token)])
    }

    fn describe(&self) -> Value {
        self.cluster.ask("inference describe model")
    }

    /// Waits until the model has exactly this many pods, all ready and up to date. Returns its
    /// description.
    #[track_caller]
    fn wait_for_replicas(&self, replicas: usize) -> Value {
        wait_for(&format!("{replicas} replicas"), || {
            let view = self.describe();
            let pod_count = view["pods"].as_array().unwrap().len();
            let members = &view["members"];
            let is_stable =
                pod_count == replicas && members["running"] == replicas && members["outdated"] == 0;
            if is_stable { Some(view) } else { None }
        })
    }
}

#[test]
fn a_request_goes_to_the_least_busy_replica_and_is_counted() {
    let model = Model::submit("--replicas 2", "");
    model.wait_for_replicas(2);
    wait_until("both replicas to serve", || model.get("")["pod"] != model.get("")["pod"]);

    // While one replica holds a request open, every other request goes to the other replica.
    thread::scope(|scope| {
        let slow_request = scope.spawn(|| model.get("?hold=go"));
        let busy_pod = model.cluster.lines("go.held", 1).remove(0);
        let mut answering_pods = BTreeSet::new();
        for _ in 0..6 {
            let reply = model.get("v1/x?a=b");
            assert_eq!(reply["path"], "/v1/x?a=b");
            answering_pods.insert(reply["pod"].to_string());
        }
        wait_until("the open request to be counted", || model.describe()["traffic"]["open"] == 1);
        model.cluster.touch("go");
        assert_eq!(answering_pods.len(), 1);
        assert!(!answering_pods.contains(&json!(busy_pod).to_string()));
        assert_eq!(slow_request.join().unwrap()["pod"], busy_pod);
    });

    let traffic = wait_for("no request to be open", || {
        let traffic = model.describe()["traffic"].take();
        if traffic["open"] == 0 { Some(traffic) } else { None }
    });
    assert!(traffic["requests"].as_u64() >= Some(9), "{traffic}");
    assert_eq!(traffic["failures"], 0, "{traffic}");
    assert!(traffic["latencyMsP50"].as_f64() < traffic["latencyMsP99"].as_f64(), "{traffic}");
}

#[test]
fn a_reply_is_streamed_and_a_stalled_one_times_out() {
    let model = Model::submit("", "");
    let response =
        web::get(&format!("{}?stream=go", model.url), &[("authorization", &model.token)]);
    let mut lines = BufReader::new(response.into_body().into_reader()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "first");
    model.cluster.touch("go");
    assert_eq!(lines.map(Result::unwrap).collect::<Vec<_>>(), ["last"]);

    // The timeout applies both before a reply starts and in the middle of one. Changing it replaces
    // no pod.
    let pods_before = column(&model.describe()["pods"], "name");
    model.cluster.ask("inference update model --request-timeout-seconds 1");
    assert_eq!(model.status("?hold=never"), 504);
    let stalled =
        web::get(&format!("{}?stream=never", model.url), &[("authorization", &model.token)]);
    assert!(stalled.into_body().read_to_string().is_err());
    assert_eq!(column(&model.describe()["pods"], "name"), pods_before);
}

#[test]
fn a_model_needs_a_sign_in_by_default_and_is_isolated_from_the_gateways_origin() {
    let model = Model::submit("", "");
    let Model { cluster, url, .. } = &model;
    let [ann_token, bo_token] = ["ann", "bo"].map(|name| {
        bearer(cluster.service_account(name, "viewer", "project/default").command("auth get-token"))
    });
    let statuses = || {
        let anonymous = web::status(url, &[]);
        let ann = web::status(url, &[("authorization", &ann_token)]);
        let bo = web::status(url, &[("authorization", &bo_token)]);
        [anonymous, ann, bo]
    };
    assert_eq!(statuses(), [401, 200, 200]);

    // An anonymous caller cannot tell whether a model exists.
    let absent_url = url.replace("/model/", "/absent/");
    assert_eq!(web::status(&absent_url, &[]), 401);
    assert_eq!(web::status(&absent_url, &[("authorization", &ann_token)]), 404);

    // The model shares its origin with the console. So it can set no cookie, its pages are
    // sandboxed, and it sees none of the caller's credentials.
    let reply = web::get(
        &format!("{url}?cookie=a%3D1"),
        &[("authorization", &ann_token), ("cookie", "allot-session=s; b=2")],
    );
    assert!(header(&reply, "set-cookie").is_empty());
    assert_eq!(header(&reply, "content-security-policy"), ["sandbox"]);
    let received_headers = web::json(reply)["headers"].take();
    assert!(received_headers["cookie"].is_null(), "{received_headers}");
    assert!(received_headers["authorization"].is_null(), "{received_headers}");

    // A header can name the model instead of the path.
    let routed_by_header = web::get(
        &format!("{}/x", cluster.url()),
        &[("authorization", &ann_token), ("allot-workload", "default/model")],
    );
    assert_eq!(web::json(routed_by_header)["path"], "/x");

    // Changing who may call the model replaces no pod.
    for (audience, expected) in
        [("authorized-users=ann", [401, 200, 403]), ("authorization-type=public", [200; 3])]
    {
        cluster.ask(&format!("inference update model --serving-port {audience}"));
        wait_until(audience, || statuses() == expected);
    }
    assert_eq!(column(&model.describe()["pods"], "name"), ["model-0"]);
}

#[test]
fn requests_wait_while_a_model_scales_up_from_zero_and_it_scales_back_when_idle() {
    let model = Model::submit(
        "--min-replicas 0 --initial-replicas 0 --scale-down-delay-seconds 1",
        "loaded",
    );
    assert_eq!(model.describe()["pods"], json!([]));
    assert_eq!(model.describe()["reason"]["code"], "scaled-to-zero");

    thread::scope(|scope| {
        let requests = [(); 3].map(|()| scope.spawn(|| model.get("")["pod"].take()));
        model.cluster.wait_for_phase("Initializing", "model");
        model.cluster.touch("loaded");
        assert_eq!(requests.map(|request| request.join().unwrap()), ["model-0"; 3]);
    });

    // The idle model releases its GPU, and the next request starts a new replica.
    assert_eq!(model.wait_for_replicas(0)["gpusHeld"], 0);
    assert_eq!(model.get("")["pod"], "model-1");
    let history = model.cluster.ask("history --entity-type workload --entity-name model");
    assert!(column(&history, "message").contains(&"scaled to 1: a request waits".to_owned()));
}

#[test]
fn a_model_scales_with_its_open_requests_and_keeps_to_its_concurrency_limit() {
    let model = Model::submit(
        "--max-replicas 3 --metric concurrency --metric-threshold 2 --concurrency-hard-limit 2 \
         --scale-down-delay-seconds 1",
        "",
    );
    // Three replicas take two requests each, so the seventh request has to wait.
    thread::scope(|scope| {
        let requests = [(); 7].map(|()| scope.spawn(|| model.status("?hold=go")));
        model.wait_for_replicas(3);
        let mut pods = model.cluster.lines("go.held", 6);
        pods.sort();
        model.cluster.touch("go");
        assert_eq!(pods, ["model-0", "model-0", "model-1", "model-1", "model-2", "model-2"]);
        assert_eq!(requests.map(|request| request.join().unwrap()), [200; 7]);
    });
    model.wait_for_replicas(1);
}

#[test]
fn an_update_and_a_scale_down_drop_no_request_however_long_it_takes() {
    let model = Model::submit("--replicas 2 -e VERSION=1", "");
    model.wait_for_replicas(2);
    let request_version = || {
        let response = web::send("POST", &model.url, &[("authorization", &model.token)], b"x");
        web::json(response)["version"].to_string()
    };
    let fully_updated = json!({
        "wanted": 2, "waiting": 0, "running": 2, "completed": 0, "failed": 0, "outdated": 0,
    });

    thread::scope(|scope| {
        // This request stays open on an old replica until the new replicas have taken over.
        let slow_request = scope.spawn(|| model.get("?hold=go")["version"].take());
        model.cluster.lines("go.held", 1);

        let versions = under_load(request_version, || {
            model.cluster.ask("inference update model -e VERSION=2");
            wait_until("the new replicas", || model.describe()["members"] == fully_updated);
            model.cluster.touch("go");
            model.wait_for_replicas(2);
            model.cluster.ask("inference update model --replicas 1");
            model.wait_for_replicas(1);
        });
        assert_eq!(slow_request.join().unwrap(), "1");
        assert_eq!(versions.len(), 2);
    });

    assert_eq!(model.cluster.ask("inference update model -e VERSION=2")["result"], "unchanged");
    assert_eq!(model.cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn a_drain_starts_the_replacement_first_and_drops_no_request() {
    let model = Model::submit("", "loaded");
    model.cluster.touch("loaded");
    let node = column(&model.wait_for_replicas(1)["pods"], "node").remove(0);
    // The replacement will not be ready until this file exists again.
    std::fs::remove_file(model.cluster.path("loaded")).unwrap();

    thread::scope(|scope| {
        let slow_request = scope.spawn(|| model.get("?hold=go")["pod"].take());
        model.cluster.lines("go.held", 1);

        // The old replica serves while its replacement loads.
        model.cluster.ask(&format!("node drain {node}"));
        wait_until("the replacement", || model.describe()["pods"].as_array().unwrap().len() == 2);
        assert_eq!(model.get("")["pod"], "model-0");

        // The old replica still finishes its open request after the replacement has taken over.
        model.cluster.touch("loaded");
        wait_until("the replacement to take over", || model.get("")["pod"] == "model-1");
        model.cluster.touch("go");
        assert_eq!(slow_request.join().unwrap(), "model-0");
    });

    assert_ne!(column(&model.wait_for_replicas(1)["pods"], "node"), [node]);
    assert_eq!(model.cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn an_update_without_a_spare_gpu_goes_through_and_requests_wait_for_it() {
    let model = Model::submit("-e VERSION=1", "");
    model.wait_for_replicas(1);
    model.cluster.ask("project update default --gpu-quota 1");
    model.cluster.ask("inference update model -e VERSION=2");
    wait_until("the new version", || {
        assert_eq!(model.status(""), 200);
        model.get("")["version"] == "2"
    });
    model.wait_for_replicas(1);
}

#[test]
fn an_update_that_never_gets_ready_leaves_the_old_replica_serving_and_can_be_undone() {
    let model = Model::submit("-e VERSION=1", "");
    model.wait_for_replicas(1);
    model.cluster.ask("inference update model --initialization-timeout-seconds 1 -- sleep 600");
    wait_until("the update to time out", || {
        model.describe()["reason"]["code"] == "initialization-timeout"
    });
    assert_eq!(model.get("")["pod"], "model-0");

    // A second update undoes the first.
    model.cluster.ask(&format!(
        "inference update model --initialization-timeout-seconds 600 -- {}",
        python("server.py")
    ));
    model.wait_for_replicas(1);
    assert_eq!(model.get("")["version"], "1");

    // A colleague may change neither what the model runs nor who may call it.
    let colleague = model.cluster.service_account("other", "ai-practitioner", "project/default");
    for update in [
        "inference update model -- env",
        "inference update model -e VERSION=1",
        "inference update model --serving-port container=8000,authorization-type=public",
    ] {
        assert_eq!(colleague.refusal(update).0, "forbidden", "{update}");
    }

    // Where workloads are not restricted to their creators, a colleague may scale the model, but
    // still may not change what it runs.
    model.cluster.ask("settings update --restrict-to-creator=false");
    assert_eq!(colleague.refusal("inference update model -- env").0, "forbidden");
    assert_eq!(colleague.ask("inference update model --replicas 2")["result"], "updated");
    model.wait_for_replicas(2);
    for _ in 0..2 {
        assert_eq!(model.get("")["version"], "1");
    }
}

#[test]
fn an_update_that_keeps_crashing_takes_no_old_replica_away() {
    let model = Model::submit("--replicas 2", "");
    model.wait_for_replicas(2);
    model.cluster.ask("inference update model -- false");
    wait_until("three retries", || model.describe()["retries"].as_u64() >= Some(3));

    let view = model.describe();
    assert_eq!(view["members"]["running"], 2);
    assert_eq!(view["members"]["outdated"], 2);
    wait_until("the failing replica to be named", || {
        let view = model.describe();
        view["reason"]["remedy"].as_str().is_some_and(|remedy| remedy.contains("--pod 2"))
    });
}

#[test]
fn a_model_that_never_gets_ready_fails_and_its_url_answers_503() {
    let model = Model::submit("--initialization-timeout-seconds 1", "never");
    assert_eq!(model.status(""), 503);
    assert_eq!(
        model.cluster.wait_for_phase("Failed", "model")["reason"]["code"],
        "initialization-timeout"
    );
}

#[test]
fn a_model_is_served_through_the_loss_of_a_replica_an_agent_and_the_projections() {
    let model = Model::submit("", "");

    let replica_pid = model.get("")["pid"].as_i64().unwrap() as i32;
    signal(replica_pid, Signal::SIGKILL);
    assert_eq!(model.status(""), 200);
    assert_eq!(model.describe()["retries"], 1);

    let node = column(&model.wait_for_replicas(1)["pods"], "node").remove(0);
    let agent_pid = model.cluster.pid_of(&node);
    signal(agent_pid, Signal::SIGKILL);
    assert_eq!(model.status(""), 200);

    // The service is resumed before the assertion, so that a failure does not leave it stopped.
    let projections_pid = model.cluster.pid_of("projections-1");
    signal(projections_pid, Signal::SIGSTOP);
    let status = model.status("");
    signal(projections_pid, Signal::SIGCONT);
    assert_eq!(status, 200);
}

#[test]
fn a_leader_takes_the_requests_and_each_replica_has_its_own_workers() {
    let cluster = Cluster::start("--nodes 2");
    let worker_command = "sh -c 'echo $ALLOT_POD $LWS_WORKER_INDEX/$LWS_GROUP_SIZE $VERSION \
                          >> workers; exec sleep 600'";
    let flags = format!(
        "--replicas 2 --workers 1 --serving-port 8000 -e VERSION=1 --working-dir . \
         --worker-command \"{worker_command}\""
    );
    let submitted = cluster
        .ask(&format!("inference distributed submit model {flags} -- {}", python("server.py")));
    let url = submitted["url"].as_str().unwrap().to_owned();
    let model = Model { url, token: cluster.bearer(), cluster };
    let wait_for_workers =
        |count| model.cluster.lines("workers", count).into_iter().collect::<BTreeSet<_>>();

    // Pods 0 and 2 are the leaders, and pods 1 and 3 are their workers.
    assert_eq!(wait_for_workers(2), ["model-1 1/2 1", "model-3 1/2 1"].map(String::from).into());
    assert!(["model-0", "model-2"].contains(&model.get("")["pod"].as_str().unwrap()));

    // An update replaces both leaders and workers.
    model.cluster.ask("inference update model -e VERSION=2");
    assert!(wait_for_workers(4).contains("model-7 1/2 2"));
    wait_until("a new leader", || model.get("")["version"] == "2");

    // New resources apply to both roles, but a new command applies only to the leader.
    model.cluster.ask("inference update model --cpu-core-request 2 -- serve");
    let view = model.describe();
    assert_eq!(view["leaderSpec"]["command"][0], "serve");
    assert_eq!(view["leaderSpec"]["compute"]["cpuCoreRequest"], json!(2));
    assert_eq!(view["spec"]["command"][0], "sh");
    assert_eq!(view["spec"]["compute"]["cpuCoreRequest"], json!(2));
}
