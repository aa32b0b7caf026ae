//! Signing in with passwords, client secrets, access keys and tokens, and revoking each of them.
//!
//! Most tests start their cluster with `--hollow`, whose nodes report pods as running but start no
//! processes.

use std::{fs, time::Duration};

use allot_bus_schemas::{ErrorCode, GetIdentity, question::Kind};
use allot_client::Client;
use nix::sys::signal::Signal;
use serde_json::json;

use super::identify;
use crate::system::{
    cluster::{Cluster, column, refusal_of, text, wait_for, wait_until},
    people::{PASSWORD, succeeded},
};

/// Sends a query over an open connection. Returns the error code, or `None` if it is answered.
async fn query_error(client: &Client) -> Option<ErrorCode> {
    let answer = client.ask_all(Kind::Identity(GetIdentity {})).await;
    answer.err().map(|refusal| refusal.code())
}

#[test]
fn a_temporary_password_gives_no_access_until_it_is_replaced() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let issued = cluster.ask("user create Kim@Example.com --uid 1042 --gid 100");
    let temporary = issued["temporaryPassword"].as_str().unwrap();
    let person = cluster.signed_out("kim");

    // Without an acceptable new password, no session is saved.
    for (new_password, cause) in
        [("", "ALLOT_NEW_PASSWORD"), ("short", "12 to 256"), (temporary, "old password")]
    {
        let login = person.login_with_password("kim@example.com", temporary, new_password);
        let (_, message) = refusal_of(&login);
        assert!(message.contains(cause), "{message}");
        assert!(!cluster.path("kim.json").exists());
    }

    // The user's name is not case-sensitive, and the temporary password works only once.
    let identity = succeeded(&person.login_with_password("KIM@example.com", temporary, PASSWORD));
    assert_eq!(identity["name"], json!("kim@example.com"));
    assert_eq!(identity["uid"], json!(1042));
    assert_eq!(identity["rules"], json!([]));
    let second_use =
        cluster.signed_out("other").login_with_password("kim@example.com", temporary, "");
    assert_eq!(refusal_of(&second_use).0, "unauthenticated");

    // Changing the password ends the user's other sessions.
    let other_machine = cluster.signed_out("elsewhere");
    succeeded(&other_machine.login_with_password("kim@example.com", PASSWORD, ""));
    let mut change = person.command("-o json user change-password");
    change.env("ALLOT_PASSWORD", PASSWORD).env("ALLOT_NEW_PASSWORD", "yet another password");
    succeeded(&change.output().unwrap());
    assert_eq!(person.ask("whoami")["method"], "password");
    assert_eq!(other_machine.refusal("whoami").0, "unauthenticated");
}

#[test]
fn wrong_passwords_cause_a_delay_and_do_not_reveal_which_users_exist() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("kim", "", "");
    let guesser = cluster.signed_out("guesser");
    let guess = |name| refusal_of(&guesser.login_with_password(name, "a wrong guess", ""));
    assert_eq!(guess("kim"), guess("nobody"));

    for name in ["nobody", "kim"] {
        wait_until("a delay of seconds", || {
            let (code, message) = guess(name);
            code == "busy"
                && message == "too many wrong passwords were given for this user; try again in 4s"
        });
    }

    // During the delay, even the right password is refused.
    assert_eq!(refusal_of(&guesser.login_with_password("kim", PASSWORD, "")).0, "busy");
    wait_until("the delay to end", || {
        guesser.login_with_password("kim", PASSWORD, "").status.success()
    });

    // The history must not record an unknown user name, because it could be a password that was
    // typed into the wrong field.
    assert!(!cluster.print("history -o json --events").contains("nobody"));
}

#[tokio::test]
async fn every_revocation_takes_effect_at_once_on_open_connections_and_tokens() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let revocations = [
        "service-account rotate-secret NAME",
        "service-account disable NAME",
        "service-account delete NAME",
        "user reset-password NAME",
        "user disable NAME",
        "user delete NAME",
    ];
    for (number, revocation) in revocations.into_iter().enumerate() {
        let name = format!("subject-{number}");
        let is_user = revocation.starts_with("user");
        let person = if is_user {
            cluster.user(&name, "viewer", "account")
        } else {
            cluster.service_account(&name, "viewer", "account")
        };

        // The subject opens a connection and gets a token. A user also connects with an access key.
        let mut clients = vec![person.client().await];
        if is_user {
            let program = cluster.signed_out("program");
            succeeded(&program.login_with_client_secret(&person.ask("access-key create k")));
            clients.push(program.client().await);
        }
        let token = person.ask("auth get-token")["accessToken"].as_str().unwrap().to_owned();
        assert_eq!(identify(&cluster.url(), &token).body["name"], name);

        // After the revocation none of those works, and neither does signing in again.
        cluster.ask(&revocation.replace("NAME", &name));
        for client in &clients {
            assert_eq!(query_error(client).await, Some(ErrorCode::Unauthenticated), "{revocation}");
        }
        assert_eq!(identify(&cluster.url(), &token).status, 401, "{revocation}");
        let new_login = if is_user {
            person.login_with_password(&name, PASSWORD, "")
        } else {
            person.login_with_client_secret(&person.issued)
        };
        assert_eq!(refusal_of(&new_login).0, "unauthenticated", "{revocation}");
    }
}

#[test]
fn a_stream_ends_when_its_reader_loses_access_and_delivers_nothing_later() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "w",
        "echo before; until [ -e go ]; do sleep 0.01; done; echo after; exec sleep 600",
    );

    // One service account follows the workload's output, and another follows the history.
    let reader = cluster.service_account("reader", "", "");
    let auditor = cluster.service_account("auditor", "auditor", "account");
    let rule_id = cluster.grant("--service-account reader", "viewer", "project/default");
    let mut output = reader.start("workload logs w --follow", "output", "output.errors");
    let mut history = auditor.start("history --follow -o json", "history", "history.errors");
    cluster.lines("output", 1);
    cluster.lines("history", 1);

    // The workload writes its second line only after the reader has lost access.
    cluster.ask(&format!("access-rule delete {rule_id}"));
    cluster.touch("go");
    cluster.ask("service-account rotate-secret auditor");
    let read = |name: &str| fs::read_to_string(cluster.path(name)).unwrap();
    for (follower, errors_file, code) in [
        (&mut output, "output.errors", "forbidden"),
        (&mut history, "history.errors", "unauthenticated"),
    ] {
        let exit = wait_for(errors_file, || follower.0.try_wait().unwrap());
        assert_eq!(exit.code(), Some(1));
        assert!(read(errors_file).contains(code), "{}", read(errors_file));
    }
    assert_eq!(read("output"), "before\n");

    // The auditor does not even receive the event that revoked its secret.
    let rotations = cluster.ask("history --entity-name auditor --action password-reset");
    let rotation_id = &rotations[1]["id"];
    assert!(!read("history").contains(&format!("{{\"id\":{rotation_id},")));
}

#[tokio::test]
async fn a_session_outlasts_its_tokens_and_ends_at_logout() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("settings update --token-lifetime 5s");
    let person = cluster.user("kim", "viewer", "account");
    let client = person.client().await;
    let token = person.ask("auth get-token")["accessToken"].as_str().unwrap().to_owned();
    assert_eq!(identify(&cluster.url(), &token).status, 200);

    // The connection keeps working while the token expires and the client renews its credentials.
    let first_jwt = person.config().config.jwt;
    while identify(&cluster.url(), &token).status != 401 || person.config().config.jwt == first_jwt
    {
        assert_eq!(query_error(&client).await, None);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(query_error(&client).await, None);

    // Logging out ends the connection, and the credentials that were made from the session.
    let bus_credentials = person.ask("bus credentials");
    person.ask("logout");
    assert_eq!(query_error(&client).await, Some(ErrorCode::Unauthenticated));
    assert_eq!(identify(&cluster.url(), bus_credentials["jwt"].as_str().unwrap()).status, 401);
    assert_eq!(cluster.ask("user describe kim")["sessions"], 0);
    assert!(!cluster.path("kim.json").exists());
}

#[test]
fn only_a_genuine_bearer_token_is_accepted() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let token = cluster.print("auth get-token");
    assert_eq!(identify(&cluster.url(), token.trim()).body["name"], "admin");

    let (signed_part, _) = token.rsplit_once('.').unwrap();
    let with_wrong_signature = format!("{signed_part}.{}", "A".repeat(86));
    // This JWT is genuine, but it is valid only together with the administrator's private key.
    let bound_to_a_key = cluster.admin().config.jwt.unwrap();
    for wrong_token in ["x", &with_wrong_signature, &bound_to_a_key] {
        assert_eq!(identify(&cluster.url(), wrong_token).status, 401);
    }
}

#[test]
fn an_access_key_expires_and_cannot_create_another() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let person = cluster.user("kim", "ai-practitioner", "project/default");
    let program = cluster.signed_out("program");
    assert_eq!(person.refusal("access-key create long --valid-for 400d").0, "invalid");
    let short_lived_key = person.ask("access-key create brief --valid-for 1s");

    // A program that signs in with a key acts as the key's owner.
    succeeded(&program.login_with_client_secret(&person.ask("access-key create lasting")));
    assert_eq!(program.ask("training submit w -- true")["createdBy"], "kim");
    assert_eq!(program.refusal("access-key create more").0, "forbidden");

    // A key stops working when it expires or is deleted.
    wait_until("the key to expire", || {
        column(&person.ask("access-key list"), "name") == ["lasting"]
    });
    assert_eq!(
        refusal_of(&program.login_with_client_secret(&short_lived_key)).0,
        "unauthenticated"
    );
    cluster.ask("access-key delete lasting --user kim");
    assert_eq!(program.refusal("whoami").0, "unauthenticated");
}

#[test]
fn disabling_a_user_lists_their_workloads_and_leaves_them_running() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let person = cluster.user("kim", "ai-practitioner", "project/default");
    person.ask("training submit theirs -- true");
    cluster.submit("other", "true");
    cluster.wait_for_phase("Running", "theirs");
    assert_eq!(
        cluster.ask("user disable kim")["notes"],
        json!(["their workload default/theirs in cluster default is Running, and goes on"])
    );

    // Enabling the user does not restore their session, but they can sign in again.
    cluster.ask("user enable kim");
    assert_eq!(person.refusal("whoami").0, "unauthenticated");
    succeeded(&person.login_with_password("kim", PASSWORD, ""));

    // The workload outlasts its creator's deletion too.
    cluster.ask("user delete kim");
    assert_eq!(column(&cluster.ask("workload list -A --user kim"), "name"), ["theirs"]);
}

#[test]
fn login_never_overwrites_the_administrators_key_and_its_session_becomes_the_default() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let issued = cluster.ask("service-account create ci");
    let login = || {
        let mut command = cluster.command(&format!(
            "-o json login --url {} --client-id {}",
            cluster.url(),
            issued["clientId"]
        ));
        command.env("ALLOT_CLIENT_SECRET", issued["clientSecret"].as_str().unwrap());
        command
    };

    // `ALLOT_CONFIG` names the administrator's file, which neither command may change.
    assert!(refusal_of(&login().output().unwrap()).1.contains("would destroy it"));
    assert!(cluster.refusal("logout").1.contains("no session"));
    assert_eq!(cluster.ask("whoami")["name"], "admin");

    // Without that variable, `login` saves its session where the next command finds it.
    for mut command in [login(), cluster.command("-o json whoami")] {
        command.env_remove("ALLOT_CONFIG").env("XDG_CONFIG_HOME", cluster.path("home"));
        assert_eq!(succeeded(&command.output().unwrap())["name"], "ci");
    }
}

#[test]
fn the_first_administrator_can_be_deleted_and_restored() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");

    // The first administrator can be deleted only once there is another.
    assert_eq!(cluster.refusal("user delete admin").0, "conflict");
    cluster.user("kim", "system-administrator", "account").ask("user delete admin");
    assert_eq!(cluster.refusal("status").0, "unauthenticated");

    // A plain restart does not bring them back, but it names the flag that does.
    cluster.stop(Signal::SIGTERM);
    let restart = cluster.command("up --port 0 --nodes 1 --hollow --dir state").output().unwrap();
    assert!(text(&restart.stderr).contains("--restore-admin"), "{}", text(&restart.stderr));

    // The control service creates the user and its access rule again. With the two from the first
    // start, that makes four entries in the history.
    cluster.flags += " --restore-admin";
    cluster.resume();
    assert_eq!(
        column(&cluster.ask("history --entity-name admin --action create"), "subject"),
        ["control"; 4]
    );
    assert_eq!(cluster.signed_out("kim").ask("whoami")["name"], "kim");
}
