//! Replicas behind one URL: balancing, waking, scaling and updating.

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

struct Model {
    cluster: Cluster,
    url: String,
    token: String,
}

impl Model {
    /// Its server listens once the files in `gates` exist.
    fn submit(flags: &str, gates: &str) -> Self {
        let cluster = Cluster::start("--nodes 2");
        cluster.ask("project update default --gpu-quota 8");
        let port = if flags.contains("--serving-port") { "" } else { "--serving-port 8000" };
        let view = cluster.ask(&format!(
            "inference submit model -g 1 --working-dir . {port} {flags} -- {} {gates}",
            python("server.py")
        ));
        Self { url: view["url"].as_str().unwrap().to_owned(), token: cluster.bearer(), cluster }
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        web::json(web::get(&format!("{}{path}", self.url), &[("authorization", &self.token)]))
    }

    fn status(&self, path: &str) -> u16 {
        web::status(&format!("{}{path}", self.url), &[("authorization", &self.token)])
    }

    fn view(&self) -> Value {
        self.cluster.ask("inference describe model")
    }

    /// Until it has just so many pods, all ready and up to date.
    #[track_caller]
    fn settle_at(&self, replicas: usize) -> Value {
        wait_for(&format!("{replicas} replicas"), || {
            let view = self.view();
            let (pods, members) = (view["pods"].as_array().unwrap().len(), &view["members"]);
            (pods == replicas && members["running"] == replicas && members["outdated"] == 0)
                .then_some(view)
        })
    }
}

#[test]
fn a_request_goes_to_the_replica_with_the_fewest_open_and_is_counted() {
    let model = Model::submit("--replicas 2", "");
    model.settle_at(2);
    wait_until("both", || model.get("")["pod"] != model.get("")["pod"]);
    thread::scope(|scope| {
        let slow = scope.spawn(|| model.get("?hold=go"));
        let busy = model.cluster.lines("go.held", 1).remove(0);
        let others: BTreeSet<_> = (0..6)
            .map(|_| model.get("v1/x?a=b"))
            .inspect(|seen| assert_eq!(seen["path"], "/v1/x?a=b"))
            .map(|seen| seen["pod"].to_string())
            .collect();
        wait_until("it to be seen open", || model.view()["traffic"]["open"] == 1);
        model.cluster.touch("go");
        assert!(
            others.len() == 1
                && !others.contains(&json!(busy).to_string())
                && slow.join().unwrap()["pod"] == busy
        );
    });
    let traffic = wait_for("the counts", || {
        Some(model.view()["traffic"].take()).filter(|own| own["open"] == 0)
    });
    assert!(
        traffic["requests"].as_u64() >= Some(9)
            && traffic["failures"] == 0
            && traffic["latencyMsP50"].as_f64() < traffic["latencyMsP99"].as_f64(),
        "{traffic}"
    );
}

#[test]
fn a_reply_streams_and_a_silent_one_times_out() {
    let model = Model::submit("", "");
    let response =
        web::get(&format!("{}?stream=go", model.url), &[("authorization", &model.token)]);
    let mut lines = BufReader::new(response.into_body().into_reader()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "first");
    model.cluster.touch("go");
    assert_eq!(lines.map(Result::unwrap).collect::<Vec<_>>(), ["last"]);

    let before = column(&model.view()["pods"], "name");
    model.cluster.ask("inference update model --request-timeout-seconds 1");
    assert_eq!(model.status("?hold=never"), 504);
    let stalled =
        web::get(&format!("{}?stream=never", model.url), &[("authorization", &model.token)]);
    assert!(stalled.into_body().read_to_string().is_err());
    assert_eq!(column(&model.view()["pods"], "name"), before);
}

#[test]
fn it_takes_a_sign_in_unless_it_says_otherwise_and_cannot_act_on_the_gateways_own_host() {
    let model = Model::submit("", "");
    let (cluster, url) = (&model.cluster, &model.url);
    let [ann, bo] = ["ann", "bo"].map(|name| {
        bearer(cluster.robot(name, "viewer", "project/default").command("auth get-token"))
    });
    let statuses = || {
        [
            web::status(url, &[]),
            web::status(url, &[("authorization", &ann)]),
            web::status(url, &[("authorization", &bo)]),
        ]
    };
    assert_eq!(statuses(), [401, 200, 200]);
    let absent = url.replace("/model/", "/absent/");
    assert_eq!(
        [web::status(&absent, &[]), web::status(&absent, &[("authorization", &ann)])],
        [401, 404]
    );

    let reply = web::get(
        &format!("{url}?cookie=a%3D1"),
        &[("authorization", &ann), ("cookie", "allot-session=s; b=2")],
    );
    assert_eq!(
        (header(&reply, "set-cookie").len(), header(&reply, "content-security-policy")),
        (0, vec!["sandbox".into()])
    );
    let seen = web::json(reply)["headers"].take();
    assert!(seen["cookie"].is_null() && seen["authorization"].is_null(), "{seen}");
    let by_header = web::get(
        &format!("{}/x", cluster.url()),
        &[("authorization", &ann), ("allot-workload", "default/model")],
    );
    assert_eq!(web::json(by_header)["path"], "/x");

    for (audience, expected) in
        [("authorized-users=ann", [401, 200, 403]), ("authorization-type=public", [200; 3])]
    {
        cluster.ask(&format!("inference update model --serving-port {audience}"));
        wait_until(audience, || statuses() == expected);
    }
    assert_eq!(column(&model.view()["pods"], "name"), ["model-0"]);
}

#[test]
fn requests_wait_while_it_wakes_and_it_goes_back_to_zero() {
    let model = Model::submit(
        "--min-replicas 0 --initial-replicas 0 --scale-down-delay-seconds 1",
        "loaded",
    );
    assert_eq!(
        (&model.view()["pods"], &model.view()["reason"]["code"]),
        (&json!([]), &json!("scaled-to-zero"))
    );
    thread::scope(|scope| {
        let waiting = [(); 3].map(|()| scope.spawn(|| model.get("")["pod"].take()));
        model.cluster.reach("Initializing", "model");
        model.cluster.touch("loaded");
        assert_eq!(waiting.map(|request| request.join().unwrap()), ["model-0"; 3]);
    });
    assert_eq!(model.settle_at(0)["gpusHeld"], 0);
    assert_eq!(model.get("")["pod"], "model-1");
    assert!(
        column(&model.cluster.ask("history --entity-type workload --entity-name model"), "message")
            .contains(&"scaled to 1: a request waits".to_owned())
    );
}

#[test]
fn it_grows_with_its_open_requests_and_keeps_to_its_hard_limit() {
    let model = Model::submit(
        "--max-replicas 3 --metric concurrency --metric-threshold 2 --concurrency-hard-limit 2 --scale-down-delay-seconds 1",
        "",
    );
    thread::scope(|scope| {
        let held = [(); 7].map(|()| scope.spawn(|| model.status("?hold=go")));
        model.settle_at(3);
        let mut pods = model.cluster.lines("go.held", 6);
        pods.sort();
        model.cluster.touch("go");
        assert_eq!(pods, ["model-0", "model-0", "model-1", "model-1", "model-2", "model-2"]);
        assert_eq!(held.map(|request| request.join().unwrap()), [200; 7]);
    });
    model.settle_at(1);
}

#[test]
fn an_update_and_a_scale_down_drop_no_request_however_long() {
    let model = Model::submit("--replicas 2 -e VERSION=1", "");
    model.settle_at(2);
    thread::scope(|scope| {
        let slow = scope.spawn(|| model.get("?hold=go")["version"].take());
        model.cluster.lines("go.held", 1);
        let ask = || {
            web::json(web::send("POST", &model.url, &[("authorization", &model.token)], b"x"))["version"].to_string()
        };
        let versions = under_load(ask, || {
            model.cluster.ask("inference update model -e VERSION=2");
            wait_until("the new replicas", || {
                model.view()["members"]
                    == json!({"wanted": 2, "waiting": 0, "running": 2, "completed": 0, "failed": 0, "outdated": 0})
            });
            model.cluster.touch("go");
            model.settle_at(2);
            model.cluster.ask("inference update model --replicas 1");
            model.settle_at(1);
        });
        assert_eq!((slow.join().unwrap(), versions.len()), (json!("1"), 2));
    });
    assert_eq!(model.cluster.ask("inference update model -e VERSION=2")["result"], "unchanged");
    assert_eq!(model.cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn a_drain_starts_the_replacement_first_and_drops_no_request() {
    let model = Model::submit("", "loaded");
    model.cluster.touch("loaded");
    let node = column(&model.settle_at(1)["pods"], "node").remove(0);
    std::fs::remove_file(model.cluster.path("loaded")).unwrap();
    thread::scope(|scope| {
        let slow = scope.spawn(|| model.get("?hold=go")["pod"].take());
        model.cluster.lines("go.held", 1);
        model.cluster.ask(&format!("node drain {node}"));
        wait_until("the replacement", || model.view()["pods"].as_array().unwrap().len() == 2);
        assert_eq!(model.get("")["pod"], "model-0");
        model.cluster.touch("loaded");
        wait_until("it to take over", || model.get("")["pod"] == "model-1");
        model.cluster.touch("go");
        assert_eq!(slow.join().unwrap(), "model-0");
    });
    assert_ne!(column(&model.settle_at(1)["pods"], "node"), [node]);
    assert_eq!(model.cluster.ask("replay")["matchesLive"], true);
}

#[test]
fn an_update_on_its_only_gpu_goes_through_and_requests_wait_for_it() {
    let model = Model::submit("-e VERSION=1", "");
    model.settle_at(1);
    model.cluster.ask("project update default --gpu-quota 1");
    model.cluster.ask("inference update model -e VERSION=2");
    wait_until("the new version", || {
        assert_eq!(model.status(""), 200);
        model.get("")["version"] == "2"
    });
    model.settle_at(1);
}

#[test]
fn an_update_that_never_gets_ready_leaves_the_old_replica_serving_and_can_be_undone() {
    let model = Model::submit("-e VERSION=1", "");
    model.settle_at(1);
    model.cluster.ask("inference update model --initialization-timeout-seconds 1 -- sleep 600");
    wait_until("its failure", || model.view()["reason"]["code"] == "initialization-timeout");
    assert_eq!(model.get("")["pod"], "model-0");
    model.cluster.ask(&format!(
        "inference update model --initialization-timeout-seconds 600 -- {}",
        python("server.py")
    ));
    model.settle_at(1);
    assert_eq!(model.get("")["version"], "1");

    let other = model.cluster.robot("other", "ai-practitioner", "project/default");
    assert_eq!(
        [
            other.refusal("inference update model -- env").0,
            other.refusal("inference update model -e VERSION=1").0
        ],
        ["forbidden"; 2]
    );
    assert_eq!(
        other
            .refusal(
                "inference update model --serving-port container=8000,authorization-type=public"
            )
            .0,
        "forbidden"
    );
    model.cluster.ask("settings update --restrict-to-creator=false");
    assert_eq!(other.refusal("inference update model -- env").0, "forbidden");
    assert_eq!(other.ask("inference update model --replicas 2")["result"], "updated");
    model.settle_at(2);
    assert_eq!([model.get("")["version"].take(), model.get("")["version"].take()], ["1"; 2]);
}

#[test]
fn an_update_that_keeps_crashing_takes_no_old_replica_away() {
    let model = Model::submit("--replicas 2", "");
    model.settle_at(2);
    model.cluster.ask("inference update model -- false");
    wait_until("its retries", || model.view()["retries"].as_u64() >= Some(3));
    let view = model.view();
    assert_eq!((&view["members"]["running"], &view["members"]["outdated"]), (&json!(2), &json!(2)));
    wait_until("the failing replica to be named", || {
        model.view()["reason"]["remedy"].as_str().is_some_and(|own| own.contains("--pod 2"))
    });
}

#[test]
fn one_that_never_gets_ready_fails_and_says_so_at_its_url() {
    let model = Model::submit("--initialization-timeout-seconds 1", "never");
    assert_eq!(model.status(""), 503);
    assert_eq!(model.cluster.reach("Failed", "model")["reason"]["code"], "initialization-timeout");
}

#[test]
fn it_is_served_through_the_loss_of_a_replica_an_agent_and_the_projections() {
    let model = Model::submit("", "");
    signal(model.get("")["pid"].as_i64().unwrap() as i32, Signal::SIGKILL);
    assert_eq!((model.status(""), &model.view()["retries"]), (200, &json!(1)));
    let node = column(&model.settle_at(1)["pods"], "node").remove(0);
    signal(model.cluster.pid_of(&node), Signal::SIGKILL);
    assert_eq!(model.status(""), 200);
    let projections = model.cluster.pid_of("projections-1");
    signal(projections, Signal::SIGSTOP);
    let status = model.status("");
    signal(projections, Signal::SIGCONT);
    assert_eq!(status, 200);
}

#[test]
fn a_leader_takes_the_requests_and_each_replica_has_its_own_workers() {
    let cluster = Cluster::start("--nodes 2");
    let worker = "sh -c 'echo $ALLOT_POD $LWS_WORKER_INDEX/$LWS_GROUP_SIZE $VERSION >> workers; exec sleep 600'";
    let flags = format!(
        "--replicas 2 --workers 1 --serving-port 8000 -e VERSION=1 --working-dir . --worker-command \"{worker}\""
    );
    let url =
        cluster
            .ask(&format!("inference distributed submit model {flags} -- {}", python("server.py")))
            ["url"]
            .take();
    let model = Model { url: url.as_str().unwrap().to_owned(), token: cluster.bearer(), cluster };
    let workers =
        |count| model.cluster.lines("workers", count).into_iter().collect::<BTreeSet<_>>();
    assert_eq!(workers(2), ["model-1 1/2 1", "model-3 1/2 1"].map(String::from).into());
    assert!(["model-0", "model-2"].contains(&model.get("")["pod"].as_str().unwrap()));
    model.cluster.ask("inference update model -e VERSION=2");
    assert!(workers(4).contains("model-7 1/2 2"));
    wait_until("a new leader", || model.get("")["version"] == "2");
    model.cluster.ask("inference update model --cpu-core-request 2 -- serve");
    let view = model.view();
    let of = |holder: &str| {
        json!([view[holder]["command"][0], view[holder]["compute"]["cpuCoreRequest"]])
    };
    assert_eq!([of("leaderSpec"), of("spec")], [json!(["serve", 2]), json!(["sh", 2])]);
}
