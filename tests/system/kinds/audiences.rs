//! Who may call a model, and what ends when they or its creator lose their access.

use std::io::Read;

use super::{python, web};
use crate::system::{
    cluster::{Cluster, wait_until},
    people::Person,
};

fn serve(cluster: &Cluster, creator: &Person<'_>, name: &str, port: &str) -> String {
    let flags = format!("--preemptibility preemptible --working-dir . --serving-port {port}");
    creator.ask(&format!("inference submit {name} {flags} -- {}", python("server.py")));
    cluster.reach("Running", name);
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
    let ann = cluster.robot("ann", "ai-practitioner", "project/default");
    let url = serve(&cluster, &ann, "model", "8000");
    let callers = [
        ("colleague", "ai-practitioner", "project/default"),
        ("caller", "viewer", "project/default"),
        ("outsider", "ai-practitioner", "project/other"),
        ("auditor", "auditor", "account"),
    ];
    let tokens = callers.map(|(name, role, scope)| token_of(&cluster.robot(name, role, scope)));
    assert_eq!(tokens.each_ref().map(|token| status_for(token, &url)), [200, 200, 403, 403]);
    assert_eq!(web::status(&url, &[]), 401);

    let open = "inference update model --serving-port container=8000,authorization-type=authenticatedUsers";
    assert_eq!(cluster.refusal(open).0, "forbidden");
    ann.ask(open);
    assert_eq!(status_for(&tokens[2], &url), 200);
    cluster.ask(
        "inference update model --serving-port container=8000,authorization-type=projectMembers",
    );
    wait_until("it to be closed", || status_for(&tokens[2], &url) == 403);
}

#[test]
fn a_streamed_reply_ends_with_its_callers_access_but_not_with_their_token() {
    let cluster = Cluster::start("--nodes 1 --trust ann");
    let url = serve(
        &cluster,
        &cluster.robot("ann", "ai-practitioner", "project/default"),
        "model",
        "8000",
    );
    cluster.ask("settings update --token-lifetime 5s");
    let [mut leaving, mut staying] = ["leaving", "staying"].map(|name| {
        let token = token_of(&cluster.robot(name, "ai-practitioner", "project/default"));
        let response = web::get(&format!("{url}?stream=finish"), &[("authorization", &token)]);
        let mut reply = response.into_body().into_reader();
        reply.read_exact(&mut [0; 6]).unwrap();
        (reply, token)
    });
    cluster.ask("service-account disable leaving");
    let error = leaving.0.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::UnexpectedEof);

    wait_until("the token to expire", || status_for(&staying.1, &url) == 401);
    cluster.touch("finish");
    assert_eq!(std::io::read_to_string(&mut staying.0).unwrap(), "last\n");
}

#[test]
fn shutting_someone_out_closes_their_public_endpoints_and_can_stop_their_work() {
    let cluster = Cluster::start("--nodes 1 --trust ann,amy");
    let [(_, anns), (amy, amys)] = ["ann", "amy"].map(|name| {
        let person = cluster.user(name, "ai-practitioner", "project/default");
        let url = serve(&cluster, &person, name, "container=8000,authorization-type=public");
        (person, url)
    });
    amy.ask("training submit job -- sleep 600");
    amy.ask("training submit published -i nginx --port container=80,service-type=NodePort --node-type absent");
    let phase = |name: &str| cluster.ask(&format!("workload describe {name}"))["phase"].take();

    cluster.ask("user disable ann --keep-endpoints");
    assert_eq!(web::status(&anns, &[]), 200);
    let notes = cluster.ask("user disable amy")["notes"].to_string();
    assert!(
        notes.contains("now open only to its project's members")
            && notes.contains("publishes a port"),
        "{notes}"
    );
    wait_until("the model to be closed", || web::status(&amys, &[]) == 401);
    assert_eq!(status_for(&cluster.bearer(), &amys), 200);
    cluster.reach("Running", "job");
    assert_eq!(phase("published"), "Stopped");

    // Once its creator has gone, an administrator decides who may call it.
    cluster.ask("inference update amy --serving-port container=8000,authorization-type=public");
    assert_eq!(web::status(&amys, &[]), 200);
    cluster.ask("user delete amy --stop-workloads");
    for name in ["amy", "job"] {
        cluster.reach("Stopped", name);
    }
    cluster.ask("user delete ann");
    wait_until("the model to be closed", || web::status(&anns, &[]) == 401);
    assert_eq!(phase("ann"), "Running");
}
