//! Passwords, secrets, keys and tokens: what lets someone in, and what ends that.

use std::fs;

use allot_bus_schemas::{ErrorCode, GetIdentity, question::Kind};
use allot_client::Client;
use nix::sys::signal::Signal;
use serde_json::json;

use super::me;
use crate::system::{
    cluster::{Cluster, column, refusal_of, text, wait_for, wait_until},
    people::{PASSWORD, succeeded},
};

async fn refusal_on(client: &Client) -> Option<ErrorCode> {
    client.ask_all(Kind::Identity(GetIdentity {})).await.err().map(|refusal| refusal.code())
}

#[test]
fn a_temporary_password_opens_nothing_until_it_is_replaced() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let issued = cluster.ask("user create Kim@Example.com --uid 1042 --gid 100");
    let (temporary, person) =
        (issued["temporaryPassword"].as_str().unwrap(), cluster.stranger("kim"));
    for (new, cause) in
        [("", "ALLOT_NEW_PASSWORD"), ("short", "12 to 256"), (temporary, "old password")]
    {
        let (_, message) = refusal_of(&person.with_password("kim@example.com", temporary, new));
        assert!(message.contains(cause), "{message}");
        assert!(!cluster.path("kim.json").exists());
    }
    let identity = succeeded(&person.with_password("KIM@example.com", temporary, PASSWORD));
    assert_eq!(
        (&identity["name"], &identity["uid"], &identity["rules"]),
        (&json!("kim@example.com"), &json!(1042), &json!([]))
    );
    assert_eq!(
        refusal_of(&cluster.stranger("other").with_password("kim@example.com", temporary, "")).0,
        "unauthenticated"
    );

    let elsewhere = cluster.stranger("elsewhere");
    succeeded(&elsewhere.with_password("kim@example.com", PASSWORD, ""));
    let mut change = person.command("-o json user change-password");
    succeeded(
        &change
            .env("ALLOT_PASSWORD", PASSWORD)
            .env("ALLOT_NEW_PASSWORD", "yet another password")
            .output()
            .unwrap(),
    );
    assert_eq!(person.ask("whoami")["method"], "password");
    assert_eq!(elsewhere.refusal("whoami").0, "unauthenticated");
}

#[test]
fn wrong_passwords_bring_a_delay_and_tell_nothing_about_who_exists() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.user("kim", "", "");
    let guesser = cluster.stranger("guesser");
    let guess = |name| refusal_of(&guesser.with_password(name, "a wrong guess", ""));
    assert_eq!(guess("kim"), guess("nobody"));
    for name in ["nobody", "kim"] {
        wait_until("a delay of seconds", || {
            guess(name)
                == (
                    "busy".into(),
                    "too many wrong passwords were given for this user; try again in 4s".into(),
                )
        });
    }
    assert_eq!(refusal_of(&guesser.with_password("kim", PASSWORD, "")).0, "busy");
    wait_until("the delay to end", || guesser.with_password("kim", PASSWORD, "").status.success());
    assert!(!cluster.print("history -o json --events").contains("nobody"));
}

#[tokio::test]
async fn each_way_of_revoking_holds_at_once_on_open_connections_and_tokens() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for (number, revocation) in [
        "service-account rotate-secret NAME",
        "service-account disable NAME",
        "service-account delete NAME",
        "user reset-password NAME",
        "user disable NAME",
        "user delete NAME",
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("subject-{number}");
        let make = if revocation.starts_with("user") { Cluster::user } else { Cluster::robot };
        let person = make(&cluster, &name, "viewer", "account");
        let mut clients = vec![person.client().await];
        if revocation.starts_with("user") {
            let program = cluster.stranger("program");
            succeeded(&program.with_client(&person.ask("access-key create k")));
            clients.push(program.client().await);
        }
        let token = person.ask("auth get-token")["accessToken"].as_str().unwrap().to_owned();
        assert_eq!(me(&cluster.url(), &token).1["name"], name);

        cluster.ask(&revocation.replace("NAME", &name));
        for client in &clients {
            assert_eq!(refusal_on(client).await, Some(ErrorCode::Unauthenticated), "{revocation}");
        }
        assert_eq!(me(&cluster.url(), &token).0, 401, "{revocation}");
        let again = match revocation.starts_with("user") {
            true => person.with_password(&name, PASSWORD, ""),
            false => person.with_client(&person.issued),
        };
        assert_eq!(refusal_of(&again).0, "unauthenticated", "{revocation}");
    }
}

#[test]
fn a_stream_ends_with_its_readers_access_and_carries_nothing_later() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "w",
        "echo before; until [ -e go ]; do sleep 0.01; done; echo after; exec sleep 600",
    );
    let (reader, auditor) =
        (cluster.robot("reader", "", ""), cluster.robot("auditor", "auditor", "account"));
    let rule = cluster.grant("--service-account reader", "viewer", "project/default");
    let mut output = reader.start("workload logs w --follow", "output", "output.errors");
    let mut history = auditor.start("history --follow -o json", "history", "history.errors");
    cluster.lines("output", 1);
    cluster.lines("history", 1);

    cluster.ask(&format!("access-rule delete {rule}"));
    cluster.touch("go");
    cluster.ask("service-account rotate-secret auditor");
    let read = |name: &str| fs::read_to_string(cluster.path(name)).unwrap();
    for (stream, errors, code) in [
        (&mut output, "output.errors", "forbidden"),
        (&mut history, "history.errors", "unauthenticated"),
    ] {
        assert_eq!(wait_for(errors, || stream.0.try_wait().unwrap()).code(), Some(1));
        assert!(read(errors).contains(code), "{}", read(errors));
    }
    assert_eq!(read("output"), "before\n");
    let rotation = &cluster.ask("history --entity-name auditor --action password-reset")[1]["id"];
    assert!(!read("history").contains(&format!("{{\"id\":{rotation},")));
}

#[tokio::test]
async fn tokens_run_out_while_the_session_goes_on_and_the_session_ends_at_logout() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("settings update --token-lifetime 5s");
    let person = cluster.user("kim", "viewer", "account");
    let (client, token) = (
        person.client().await,
        person.ask("auth get-token")["accessToken"].as_str().unwrap().to_owned(),
    );
    assert_eq!(me(&cluster.url(), &token).0, 200);
    let first = person.config().config.jwt;
    while me(&cluster.url(), &token).0 != 401 || person.config().config.jwt == first {
        assert_eq!(refusal_on(&client).await, None);
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    assert_eq!(refusal_on(&client).await, None);

    let made = person.ask("bus credentials");
    person.ask("logout");
    assert_eq!(refusal_on(&client).await, Some(ErrorCode::Unauthenticated));
    assert_eq!(me(&cluster.url(), made["jwt"].as_str().unwrap()).0, 401);
    assert_eq!(cluster.ask("user describe kim")["sessions"], 0);
    assert!(!cluster.path("kim.json").exists());
}

#[test]
fn only_a_genuine_bearer_token_is_taken() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let token = cluster.print("auth get-token");
    assert_eq!(me(&cluster.url(), token.trim()).1["name"], "admin");
    let (signed, _) = token.rsplit_once('.').unwrap();
    let bound_to_a_key = cluster.admin().config.jwt.unwrap();
    for wrong in ["x", &format!("{signed}.{}", "A".repeat(86)), &bound_to_a_key] {
        assert_eq!(me(&cluster.url(), wrong).0, 401);
    }
}

#[test]
fn an_access_key_expires_and_cannot_make_another() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (person, program) =
        (cluster.user("kim", "ai-practitioner", "project/default"), cluster.stranger("program"));
    assert_eq!(person.refusal("access-key create long --valid-for 400d").0, "invalid");
    let brief = person.ask("access-key create brief --valid-for 1s");
    succeeded(&program.with_client(&person.ask("access-key create lasting")));
    assert_eq!(program.ask("training submit w -- true")["createdBy"], "kim");
    assert_eq!(program.refusal("access-key create more").0, "forbidden");

    wait_until("the key to expire", || {
        column(&person.ask("access-key list"), "name") == ["lasting"]
    });
    assert_eq!(refusal_of(&program.with_client(&brief)).0, "unauthenticated");
    cluster.ask("access-key delete lasting --user kim");
    assert_eq!(program.refusal("whoami").0, "unauthenticated");
}

#[test]
fn disabling_a_user_lists_their_work_which_goes_on() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let person = cluster.user("kim", "ai-practitioner", "project/default");
    person.ask("training submit theirs -- true");
    cluster.submit("other", "true");
    cluster.reach("Running", "theirs");
    assert_eq!(
        cluster.ask("user disable kim")["notes"],
        json!(["their workload default/theirs in cluster default is Running, and goes on"])
    );
    cluster.ask("user enable kim");
    assert_eq!(person.refusal("whoami").0, "unauthenticated");
    succeeded(&person.with_password("kim", PASSWORD, ""));
    cluster.ask("user delete kim");
    assert_eq!(column(&cluster.ask("workload list -A --user kim"), "name"), ["theirs"]);
}

#[test]
fn login_keeps_clear_of_the_administrators_key_and_is_then_used_by_default() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let issued = cluster.ask("service-account create ci");
    let login = || {
        let mut login = cluster.command(&format!(
            "-o json login --url {} --client-id {}",
            cluster.url(),
            issued["clientId"]
        ));
        login.env("ALLOT_CLIENT_SECRET", issued["clientSecret"].as_str().unwrap());
        login
    };
    assert!(refusal_of(&login().output().unwrap()).1.contains("would destroy it"));
    assert!(cluster.refusal("logout").1.contains("no session"));
    assert_eq!(cluster.ask("whoami")["name"], "admin");

    for mut command in [login(), cluster.command("-o json whoami")] {
        let done = command
            .env_remove("ALLOT_CONFIG")
            .env("XDG_CONFIG_HOME", cluster.path("home"))
            .output()
            .unwrap();
        assert_eq!(succeeded(&done)["name"], "ci");
    }
}

#[test]
fn the_first_administrator_can_be_retired_and_restored() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    assert_eq!(cluster.refusal("user delete admin").0, "conflict");
    cluster.user("kim", "system-administrator", "account").ask("user delete admin");
    assert_eq!(cluster.refusal("status").0, "unauthenticated");

    cluster.stop(Signal::SIGTERM);
    let plain = cluster.command("up --port 0 --nodes 1 --hollow --dir state").output().unwrap();
    assert!(text(&plain.stderr).contains("--restore-admin"), "{}", text(&plain.stderr));
    cluster.flags += " --restore-admin";
    cluster.resume();
    assert_eq!(
        column(&cluster.ask("history --entity-name admin --action create"), "subject"),
        ["control"; 4]
    );
    assert_eq!(cluster.stranger("kim").ask("whoami")["name"], "kim");
}
