//! No service stores or prints a password, secret or token.

use std::{fs, path::Path};

use nix::sys::signal::Signal;

use super::identify;
use crate::system::{
    cluster::{Cluster, refusal_of, text},
    people::{PASSWORD, succeeded},
};

/// A file or a command's output, into which a secret could have leaked.
struct Place {
    name: String,
    content: String,
}

/// Reads every file under the folder.
fn read_all_files(folder: &Path) -> Vec<Place> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(read_all_files(&path));
        } else {
            // An entry that cannot be read, such as a socket, has no content to search.
            let bytes = fs::read(&path).unwrap_or_default();
            files.push(Place { name: path.display().to_string(), content: text(&bytes) });
        }
    }
    files
}

/// Asserts that none of the secrets is in the cluster's files, in its services' output, or in its
/// answers about history and credentials. The answers must not hold hashes of secrets either.
///
/// This stops the cluster, so that the audit index and a snapshot are on disk. Each secret must be
/// at least 12 bytes long.
pub fn assert_secrets_not_leaked(mut cluster: Cluster, secrets: &[String]) {
    let questions = [
        "history --events",
        "diff 1",
        "user list",
        "service-account list",
        "access-key list",
        "identity-provider list",
    ];
    let answers = questions.map(|question| Place {
        name: question.to_owned(),
        content: cluster.ask(question).to_string(),
    });
    for Place { name, content } in &answers {
        for sign_of_a_stored_secret in ["argon2", "\"hash\"", "\"data\""] {
            assert!(!content.contains(sign_of_a_stored_secret), "{name}: {content}");
        }
    }

    cluster.stop(Signal::SIGTERM);
    let mut places = read_all_files(cluster.layout.root());
    // The search proves something only if text can be found in each of these stores.
    for store in ["jetstream", "audit", "snapshots"] {
        let is_searchable =
            places.iter().any(|file| file.name.contains(store) && file.content.contains("admin"));
        assert!(is_searchable, "nothing was read of {store}");
    }
    places.extend(answers);
    let service_output = fs::read_to_string(cluster.path("up.log")).unwrap();
    places.push(Place { name: "output".into(), content: service_output });

    for Place { name, content } in places {
        for secret in secrets {
            assert!(secret.len() >= 12, "a secret is too short to search for");
            assert!(!content.contains(secret), "{name} holds a secret");
        }
    }
}

#[test]
fn no_secret_is_in_the_stream_the_index_the_snapshots_or_the_output() {
    let cluster = Cluster::start("--nodes 1 --hollow");

    // Each kind of credential is issued and used.
    let person = cluster.user("kim", "editor", "account");
    let robot = cluster.service_account("ci", "viewer", "account");
    let access_key = person.ask("access-key create k");
    let join_token = cluster.ask("node join-token");
    let program = cluster.signed_out("program");
    succeeded(&program.login_with_client_secret(&access_key));
    let bearer_token = person.ask("auth get-token");
    identify(&cluster.url(), bearer_token["accessToken"].as_str().unwrap());
    let agent_line = join_token["command"].as_str().unwrap().replacen("allot ", "", 1)
        + " --name fresh --dir fresh --simulate-gpus 1";
    // The agent's output goes into the cluster's folder, so that it is searched too.
    let agent = program.start(&agent_line, "state/agent.out", "state/agent.errors");
    cluster.pid_of("fresh");
    drop(agent);

    // People mistype passwords, and type them into the wrong box.
    let mistyped_password = "a password of their owm";
    let misplaced_password = "password-in-the-name-box";
    refusal_of(&program.login_with_password("kim", mistyped_password, ""));
    refusal_of(&program.login_with_password(misplaced_password, "x", ""));

    let provider_secret = "the provider's secret";
    cluster
        .apply("{kind: IdentityProvider, name: idp, issuer: 'https://idp.example', clientId: c}");
    let mut set_secret = cluster.command("-o json identity-provider set-secret idp");
    succeeded(&set_secret.env("ALLOT_PROVIDER_SECRET", provider_secret).output().unwrap());

    let reset = cluster.ask("user reset-password kim");
    let rotated = cluster.ask("service-account rotate-secret ci");

    // The secrets are those that Allot issued, those that were typed, and the clients' own keys.
    let mut secrets = Vec::new();
    let secret_fields = ["temporaryPassword", "clientSecret", "token", "accessToken"];
    for issued in
        [&person.issued, &robot.issued, &access_key, &join_token, &bearer_token, &reset, &rotated]
    {
        let secret = secret_fields.iter().find_map(|field| issued[field].as_str()).unwrap();
        secrets.push(secret.to_owned());
    }
    for typed in [PASSWORD, mistyped_password, misplaced_password, provider_secret] {
        secrets.push(typed.to_owned());
    }
    for client in [&person, &robot, &program] {
        let config = client.config().config;
        secrets.push(config.seed);
        secrets.push(config.jwt.unwrap());
    }
    assert_secrets_not_leaked(cluster, &secrets);
}
