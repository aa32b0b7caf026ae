//! No password, secret or token is stored or printed by any service.

use std::{fs, path::Path};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::system::{
    cluster::{Background, Cluster, refusal_of, text},
    people::{PASSWORD, succeeded},
};

fn contents(folder: &Path) -> Vec<(String, String)> {
    let of_entry = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => contents(&path),
        path => vec![(path.display().to_string(), text(&fs::read(&path).unwrap_or_default()))],
    };
    fs::read_dir(folder).unwrap().flat_map(of_entry).collect()
}

/// Stops the cluster, so that the index and a snapshot are on disk.
pub fn assert_nowhere(mut cluster: Cluster, secrets: &[String]) {
    let questions = [
        "history --events",
        "diff 1",
        "user list",
        "service-account list",
        "access-key list",
        "identity-provider list",
    ];
    let answers =
        questions.map(|question| (question.to_owned(), cluster.ask(question).to_string()));
    for (question, answer) in &answers {
        assert!(
            !["argon2", "\"hash\"", "\"data\""].iter().any(|form| answer.contains(form)),
            "{question}: {answer}"
        );
    }
    cluster.stop(Signal::SIGTERM);
    let mut places = contents(cluster.layout.root());
    for part in ["jetstream", "audit", "snapshots"] {
        assert!(
            places.iter().any(|(path, held)| path.contains(part) && held.contains("admin")),
            "nothing was read of {part}"
        );
    }
    places.extend(
        answers
            .into_iter()
            .chain([("output".into(), fs::read_to_string(cluster.path("up.log")).unwrap())]),
    );
    for (place, held) in places {
        assert!(
            secrets.iter().all(|secret| secret.len() >= 12 && !held.contains(secret)),
            "{place} holds a secret"
        );
    }
}

#[test]
fn nothing_secret_is_in_the_stream_the_index_the_snapshots_or_the_output() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (person, robot) =
        (cluster.user("kim", "editor", "account"), cluster.robot("ci", "viewer", "account"));
    let (key, join) = (person.ask("access-key create k"), cluster.ask("node join-token"));
    let program = cluster.stranger("program");
    succeeded(&program.with_client(&key));
    let token = person.ask("auth get-token");
    super::me(&cluster.url(), token["accessToken"].as_str().unwrap());
    let line = join["command"].as_str().unwrap().replacen("allot ", "", 1)
        + " --name fresh --dir fresh --simulate-gpus 1";
    let agent: Background = program.start(&line, "state/agent.out", "state/agent.errors");
    cluster.pid_of("fresh");
    drop(agent);

    // People mistype passwords, and type them into the wrong box.
    refusal_of(&program.with_password("kim", "a password of their owm", ""));
    refusal_of(&program.with_password("password-in-the-name-box", "x", ""));
    cluster
        .apply("{kind: IdentityProvider, name: idp, issuer: 'https://idp.example', clientId: c}");
    let mut set = cluster.command("-o json identity-provider set-secret idp");
    succeeded(&set.env("ALLOT_PROVIDER_SECRET", "the provider's secret").output().unwrap());

    let (reset, rotated) =
        (cluster.ask("user reset-password kim"), cluster.ask("service-account rotate-secret ci"));
    let fields = ["temporaryPassword", "clientSecret", "token", "accessToken"];
    let issued = [&person.issued, &robot.issued, &key, &join, &token, &reset, &rotated];
    let secret_in =
        |issued: &Value| fields.iter().find_map(|field| issued[field].as_str()).unwrap().to_owned();
    let mut secrets = issued.map(secret_in).to_vec();
    secrets.extend(
        [PASSWORD, "a password of their owm", "password-in-the-name-box", "the provider's secret"]
            .map(str::to_owned),
    );
    secrets.extend(
        [&person, &robot, &program]
            .map(|own| own.config().config)
            .into_iter()
            .flat_map(|own| [own.seed, own.jwt.unwrap()]),
    );
    assert_nowhere(cluster, &secrets);
}
