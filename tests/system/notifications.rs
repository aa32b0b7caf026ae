//! Channels, against receivers on loopback.

use std::fs;

use hmac::{Hmac, Mac};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, signal, text, wait_until},
    kinds::web,
    receivers::{Received, Receiver},
};

fn notice(received: &Received) -> Value {
    serde_json::from_slice(&received.body).unwrap()
}

/// Of those that were taken, without repeats.
pub fn story(hook: &Receiver) -> Vec<String> {
    let mut taken: Vec<_> = hook.all().iter().filter(|own| own.status == 200).map(notice).collect();
    taken.dedup();
    let word = |own: &Value| own.as_str().unwrap_or_default().to_owned();
    taken
        .iter()
        .map(|own| {
            format!("{} {}{}", word(&own["kind"]), word(&own["workload"]), word(&own["node"]))
                .trim()
                .into()
        })
        .collect()
}

/// As Prometheus would see them.
pub fn metrics(cluster: &Cluster) -> String {
    let mut response =
        web::get(&format!("{}/metrics", cluster.url()), &[("authorization", &cluster.bearer())]);
    response.body_mut().read_to_string().unwrap()
}

/// Of the only channel.
fn failed_tries(cluster: &Cluster) -> f64 {
    let text = metrics(cluster);
    let line = text.lines().find(|line| line.starts_with("allot_notification_failed_tries{"));
    line.map_or(0.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

#[test]
fn a_webhook_is_told_in_order_of_its_own_scope_and_nothing_else() {
    let (cluster, hook) = (Cluster::start("--nodes 1 --gpus 1"), Receiver::http());
    cluster.ask("project create owner --gpu-quota 1");
    fs::write(cluster.path("key"), "a-signing-key\n").unwrap();
    cluster.ask(&format!(
        "channel set hook --scope project/default --webhook {}/a-secret-path --secret-file key",
        hook.url
    ));
    cluster.submit(
        "loan -g 1",
        "test $ALLOT_ATTEMPT = 1 && exec sleep 600; until test -e end; do sleep 0.1; done; exit 3",
    );
    cluster.reach("Running", "loan");
    cluster.ask("training submit urgent -p owner -g 1 --wait -- true");
    cluster.reach("Running", "loan");
    cluster.touch("end");
    let failed = hook.expect("has failed", 200);
    cluster.ask("workload delete loan");
    hook.expect("was deleted", 200);
    assert_eq!(
        story(&hook),
        [
            "channel-set",
            "submitted loan",
            "running loan",
            "evicted loan",
            "running loan",
            "failed loan",
            "deleted loan"
        ]
    );
    assert!(!text(&hook.expect("evicted", 200).body).contains("urgent"));

    let said = notice(&failed);
    assert_eq!(
        [&said["message"], &said["user"]],
        ["Workload default/loan has failed: pod 0 exited with status 3", "admin"]
    );
    let signature = Hmac::<sha2::Sha256>::new_from_slice(b"a-signing-key")
        .unwrap()
        .chain_update(&failed.body)
        .finalize();
    assert_eq!(
        failed.headers["allot-signature"],
        format!("sha256={}", hex::encode(signature.into_bytes()))
    );
    assert_eq!(failed.envelope, "/a-secret-path");

    let shown = ["channel describe hook", "channel list", "history --events"]
        .map(|line| cluster.ask(line).to_string())
        .concat();
    assert!(
        shown.contains(&hook.url) && !shown.contains("a-secret") && !shown.contains("a-signing")
    );
    let search = std::process::Command::new("grep")
        .args(["-rlE", "a-secret-path|a-signing-key"])
        .arg(cluster.layout.root())
        .output();
    assert_eq!(text(&search.unwrap().stdout), "");
}

#[test]
fn notices_wait_out_a_failing_receiver_and_a_crash_of_the_cluster() {
    let (mut cluster, hook) = (Cluster::start("--nodes 1"), Receiver::http());
    hook.answer(307);
    cluster.ask(&format!("channel set hook --webhook {} --events completed", hook.url));
    hook.expect("channel-set", 307);
    hook.answer(503);
    cluster.ask("training submit first --wait -- true");
    wait_until("the failures to show", || failed_tries(&cluster) > 0.0);
    cluster.crash();
    cluster.resume();
    cluster.ask("training submit second --wait -- true");
    hook.answer(200);
    hook.expect("second", 200);
    assert_eq!(story(&hook), ["channel-set", "completed first", "completed second"]);
    assert!(hook.all().iter().all(|own| own.envelope == "/"));

    // One that the receiver objects to holds up no other.
    hook.answer(400);
    cluster.ask("training submit third --wait -- true");
    hook.expect("third", 400);
    hook.answer(200);
    cluster.ask("training submit fourth --wait -- true");
    hook.expect("fourth", 200);
    assert_eq!(story(&hook)[3..], ["completed fourth"]);
}

#[test]
fn a_time_limit_is_warned_of_once_for_each_channel() {
    let (cluster, [early, late]) =
        (Cluster::start("--nodes 1"), [(); 2].map(|()| Receiver::http()));
    for (name, hook, warn) in [("early", &early, "1h"), ("late", &late, "3s")] {
        cluster.ask(&format!(
            "channel set {name} --webhook {} --warn {warn} --events time-limit-near,failed",
            hook.url
        ));
    }
    cluster.ask("training submit long --time-limit 2h -- sleep 600");
    cluster.ask("training submit brief --time-limit 6s -- sleep 600");
    for (hook, lead) in [(early, 6_000), (late, 3_000)] {
        hook.expect("has failed", 200);
        assert_eq!(story(&hook), ["channel-set", "time-limit-near brief", "failed brief"]);
        let warning = notice(&hook.expect("time-limit-near", 200));
        let [time, end] = ["time", "endsAt"].map(|field| {
            allot_bus_schemas::units::parse_time(warning[field].as_str().unwrap()).unwrap()
        });
        assert_eq!(end - time, lead);
    }
}

#[test]
fn slack_is_told_of_a_node_that_goes_and_comes_back() {
    let (cluster, slack) = (Cluster::start("--nodes 1"), Receiver::http());
    cluster.apply("{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s}}");
    cluster.ask(&format!("channel set ops --slack {}/T0/B0", slack.url));
    let agent = cluster.pid_of("node-1");
    signal(agent, Signal::SIGSTOP);
    assert_eq!(
        notice(&slack.expect("Node", 200)),
        json!({"text": "Node node-1 has stopped answering", "mrkdwn": false})
    );
    signal(agent, Signal::SIGCONT);
    slack.expect("Node node-1 answers again", 200);
    cluster.ask("training submit w -- '<!channel>'");
    assert!(text(&slack.expect("has failed", 200).body).contains("&lt;!channel&gt;"));
}

#[test]
fn mail_goes_to_its_recipients_and_to_the_creator_whose_mailbox_may_be_gone() {
    let (cluster, server) = (Cluster::start("--nodes 1"), Receiver::smtp());
    fs::write(cluster.path("password"), "sesame").unwrap();
    server.answer(451);
    let flags = "--from allot@example.com --to old@gone.example.com,ops@example.com --to-creator --username relay --secret-file password --events completed";
    cluster.ask(&format!("channel set mail --smtp {} {flags}", server.url));
    server.expect("is set", 451);
    server.answer(250);
    for (user, name) in [("user@gone.example.com", "first"), ("user@example.com", "second")] {
        cluster
            .user(user, "ai-practitioner", "project/default")
            .ask(&format!("training submit {name} --wait -- true"));
    }
    wait_until("the creator's copy", || {
        server.all().iter().any(|own| own.envelope.contains("RCPT TO:<user@example.com>"))
    });
    let taken: Vec<_> = server.all().into_iter().filter(|own| own.status == 250).collect();
    let letters: Vec<_> = taken
        .iter()
        .map(|own| format!("{}: {}", own.headers["to"], own.headers["subject"]))
        .collect();
    let expected = [
        "ops@example.com: [Allot] This channel is set, as mail",
        "ops@example.com: [Allot] Workload default/first has completed",
        "ops@example.com: [Allot] Workload default/second has completed",
        "user@example.com: [Allot] Workload default/second has completed",
    ];
    assert_eq!(letters, expected);
    assert!(
        taken[0]
            .envelope
            .contains("AUTH PLAIN AHJlbGF5AHNlc2FtZQ==\nMAIL FROM:<allot@example.com>"),
        "{}",
        taken[0].envelope
    );
}

#[test]
fn mail_that_the_server_refuses_for_good_counts_as_failing_until_some_is_delivered() {
    let (cluster, server) = (Cluster::start("--nodes 1"), Receiver::smtp());
    server.answer(554);
    cluster.ask(&format!(
        "channel set mail --smtp {} --from a@example.com --to b@example.com --events completed",
        server.url
    ));
    cluster.ask("training submit lost --wait -- true");
    wait_until("both notices to be dropped", || failed_tries(&cluster) == 2.0);
    server.answer(250);
    cluster.ask("training submit told --wait -- true");
    wait_until("a delivery", || failed_tries(&cluster) == 0.0);
    let mut metrics = super::kinds::web::get(
        &format!("{}/metrics", cluster.url()),
        &[("authorization", &cluster.bearer())],
    );
    let metrics = metrics.body_mut().read_to_string().unwrap();
    let dropped =
        metrics.lines().find(|line| line.starts_with("allot_notifications_dropped{")).unwrap();
    assert_eq!(dropped.rsplit(' ').next().unwrap().parse(), Ok(2.0));
}

#[test]
fn a_full_mailbox_is_tried_again_without_repeating_anything_to_the_others() {
    let (cluster, server) = (Cluster::start("--nodes 1 --hollow"), Receiver::smtp());
    cluster.ask(&format!(
        "channel set mail --smtp {} --from allot@example.com --to a@full.example.com,ops@example.com",
        server.url
    ));
    wait_until("a third try", || failed_tries(&cluster) >= 3.0);
    assert_eq!(
        server.all().iter().map(|own| &own.headers["to"]).collect::<Vec<_>>(),
        ["ops@example.com"]
    );
}

#[test]
fn a_sweep_is_told_of_as_one() {
    let (cluster, hook) = (Cluster::start("--nodes 1"), Receiver::http());
    cluster.ask(&format!("channel set hook --webhook {} --events running,failed", hook.url));
    let program = cluster.path("later");
    cluster.ask(&format!(
        "training submit sweep --runs 3 --parallelism 1 --backoff-limit 0 -- {}",
        program.display()
    ));
    hook.expect("has failed", 200);
    cluster.submit("good --runs 3 --parallelism 1", "sleep 1");
    cluster.reach("Completed", "good");
    cluster.submit("last", "sleep 600");
    hook.expect("default/last", 200);
    assert_eq!(story(&hook), ["channel-set", "failed sweep", "running good", "running last"]);
}

#[test]
fn only_administrators_of_the_account_choose_destinations_and_only_sound_ones() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let lead = cluster.robot("lead", "system-administrator", "project/default");
    for line in
        ["channel set mine --scope project/default --webhook http://127.0.0.1:1", "channel list"]
    {
        assert_eq!(lead.refusal(line).0, "forbidden");
    }
    let mail = "--smtp smtp://127.0.0.1:1 --from allot@example.com";
    for (flags, field) in [
        ("--webhook file:///hush", "url"),
        ("--webhook http://user:hush@127.0.0.1:1", "url"),
        ("--slack http://127.0.0.1:1/hush --to ops@example.com", "type"),
        ("--webhook http://127.0.0.1:1/hush --events everything", "events"),
        ("--webhook http://127.0.0.1:1 --warn 8d", "warnSeconds"),
        (mail, "to"),
        (&format!("{mail} --to 'ops@example.com\nBcc: more@example.com'"), "to"),
        (&format!("{mail} --to-creator --username relay"), "secret"),
    ] {
        let (code, message) = cluster.refusal(&format!("channel set c {flags}"));
        assert!(
            code == "invalid" && message.starts_with(field) && !message.contains("hush"),
            "{flags}: {message}"
        );
    }
    assert_eq!(cluster.ask("channel list"), json!([]));
}
