//! Who may call a model, and what happens when a caller or the model's creator loses access.

use std::io::{self, Read};

use super::{python, web};
use crate::system::{
    cluster::{Cluster, wait_until},
    people::Person,
};

/// Submits a model as `creator`, waits until it runs, and returns its URL.
fn serve(cluster: &Cluster, creator: &Person<'_>, name: &str, serving_port: &str) -> String {
    let flags =
        format!("--preemptibility preemptible --working-dir . --serving-port {serving_port}");
    creator.ask(&format!("inference submit {name} {flags} -- {}", python("server.py")));
    cluster.wait_for_phase("Running", name);
    format!("{}/serve/default/default/{name}/", cluster.url())
}

fn token_of(person: &Person<'_>) -> String {
    web::bearer(person.command("auth get-token"))
}

fn status_for(token: &str, url: &str) -> u16 {
    web::status(url, &[("authorization", token)])
}

#[test]
fn a_model_is_for_its_projects_members_unless_its_creator_opens_it() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    cluster.ask("project create other");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    let url = serve(&cluster, &ann, "model", "8000");

    // By default, only those with a role in the model's project may call it.
    let colleague =
        token_of(&cluster.service_account("colleague", "ai-practitioner", "project/default"));
    let viewer = token_of(&cluster.service_account("caller", "viewer", "project/default"));
    let outsider =
        token_of(&cluster.service_account("outsider", "ai-practitioner", "project/other"));
    let auditor = token_of(&cluster.service_account("auditor", "auditor", "account"));
    assert_eq!(status_for(&colleague, &url), 200);
    assert_eq!(status_for(&viewer, &url), 200);
    assert_eq!(status_for(&outsider, &url), 403);
    assert_eq!(status_for(&auditor, &url), 403);
    assert_eq!(web::status(&url, &[]), 401);

    // The creator may open it to everyone who is signed in, but an administrator may not.
    let open_to_all = "inference update model \
                       --serving-port container=8000,authorization-type=authenticatedUsers";
    assert_eq!(cluster.refusal(open_to_all).0, "forbidden");
    ann.ask(open_to_all);
    assert_eq!(status_for(&outsider, &url), 200);

    // An administrator may close it again.
    cluster.ask(
        "inference update model --serving-port container=8000,authorization-type=projectMembers",
    );
    wait_until("the model to be closed", || status_for(&outsider, &url) == 403);
}

#[test]
fn a_streamed_reply_ends_with_its_callers_access_but_not_with_their_token() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default");
    let url = serve(&cluster, &ann, "model", "8000");
    cluster.ask("settings update --token-lifetime 5s");

    // The server sends the line "first", and sends "last" once the file `finish` exists.
    let start_stream = |token: &str| {
        let response = web::get(&format!("{url}?stream=finish"), &[("authorization", token)]);
        let mut reply = response.into_body().into_reader();
        let mut first_line = [0; 6];
        reply.read_exact(&mut first_line).unwrap();
        reply
    };
    let leaving_token =
        token_of(&cluster.service_account("leaving", "ai-practitioner", "project/default"));
    let mut leaving_reply = start_stream(&leaving_token);
    let staying_token =
        token_of(&cluster.service_account("staying", "ai-practitioner", "project/default"));
    let mut staying_reply = start_stream(&staying_token);

    // Disabling a caller cuts their reply off.
    cluster.ask("service-account disable leaving");
    let error = leaving_reply.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);

    // The expiry of a caller's token does not cut a reply off.
    wait_until("the token to expire", || status_for(&staying_token, &url) == 401);
    cluster.touch("finish");
    assert_eq!(io::read_to_string(&mut staying_reply).unwrap(), "last\n");
}

#[test]
fn shutting_someone_out_closes_their_public_endpoints_and_can_stop_their_work() {
    let cluster = Cluster::start("--nodes 1 --trust ann,amy");
    let public_port = "container=8000,authorization-type=public";
    let ann = cluster.user("ann", "ai-practitioner", "project/default");
    let anns_url = serve(&cluster, &ann, "ann", public_port);
    let amy = cluster.user("amy", "ai-practitioner", "project/default");
    let amys_url = serve(&cluster, &amy, "amy", public_port);
    amy.ask("training submit job -- sleep 600");
    amy.ask(
        "training submit published -i nginx --port container=80,service-type=NodePort \
         --node-type absent",
    );
    let phase_of = |name: &str| cluster.ask(&format!("workload describe {name}"))["phase"].take();

    cluster.ask("user disable ann --keep-endpoints");
    assert_eq!(web::status(&anns_url, &[]), 200);

    // Without `--keep-endpoints`, the user's model is closed to the public, and a workload that
    // publishes a port is stopped. Their other work goes on.
    let notes = cluster.ask("user disable amy")["notes"].to_string();
    assert!(notes.contains("now open only to its project's members"), "{notes}");
    assert!(notes.contains("publishes a port"), "{notes}");
    wait_until("the model to be closed", || web::status(&amys_url, &[]) == 401);
    assert_eq!(status_for(&cluster.bearer(), &amys_url), 200);
    cluster.wait_for_phase("Running", "job");
    assert_eq!(phase_of("published"), "Stopped");

    // Once a model's creator is disabled, an administrator decides who may call it.
    cluster.ask("inference update amy --serving-port container=8000,authorization-type=public");
    assert_eq!(web::status(&amys_url, &[]), 200);

    // Deleting a user closes their models too, but stops their workloads only on request.
    cluster.ask("user delete amy --stop-workloads");
    for name in ["amy", "job"] {
        cluster.wait_for_phase("Stopped", name);
    }
    cluster.ask("user delete ann");
    wait_until("the model to be closed", || web::status(&anns_url, &[]) == 401);
    assert_eq!(phase_of("ann"), "Running");
}
