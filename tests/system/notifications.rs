//! Notification channels: webhooks, Slack and mail, each sent to a server on loopback.

use std::{fs, process::Command};

use allot_bus_schemas::units::parse_time;
use hmac::{Hmac, Mac};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, signal, text, wait_until},
    kinds::web,
    receivers::{Received, Receiver},
};

fn parse_notice(request: &Received) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

/// Summarizes the notices that a webhook has accepted, in order. Each summary is the notice's kind
/// and its workload or node, such as `running loan`. A notice that was sent twice appears once.
pub fn story(hook: &Receiver) -> Vec<String> {
    let mut accepted: Vec<_> =
        hook.all().iter().filter(|request| request.status == 200).map(parse_notice).collect();
    accepted.dedup();

    let summarize = |notice: &Value| {
        // A notice names a workload, a node or neither, so a missing field is left out.
        let field = |name: &str| notice[name].as_str().unwrap_or_default();
        format!("{} {}{}", field("kind"), field("workload"), field("node")).trim().to_owned()
    };
    accepted.iter().map(summarize).collect()
}

/// Fetches the gateway's `/metrics` page, as Prometheus would.
pub fn metrics(cluster: &Cluster) -> String {
    let url = format!("{}/metrics", cluster.url());
    let mut response = web::get(&url, &[("authorization", &cluster.bearer())]);
    response.body_mut().read_to_string().unwrap()
}

/// Returns the value of a metric for the cluster's only channel, if the metric is reported.
fn channel_metric(cluster: &Cluster, name: &str) -> Option<f64> {
    let page = metrics(cluster);
    let line = page.lines().find(|line| line.starts_with(&format!("{name}{{")))?;
    Some(line.rsplit(' ').next().unwrap().parse().unwrap())
}

/// Returns how many deliveries to the cluster's only channel have failed since the last success.
fn failed_tries(cluster: &Cluster) -> f64 {
    channel_metric(cluster, "allot_notification_failed_tries").unwrap_or(0.0)
}

#[test]
fn a_webhook_gets_signed_notices_in_order_and_only_for_its_scope() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    let hook = Receiver::http();
    cluster.ask("project create owner --gpu-quota 1");
    fs::write(cluster.path("key"), "a-signing-key\n").unwrap();
    cluster.ask(&format!(
        "channel set hook --scope project/default --webhook {}/a-secret-path --secret-file key",
        hook.url
    ));

    // `loan` is preempted by a workload outside the channel's scope. It then runs again, and fails.
    cluster.submit(
        "loan -g 1",
        "test $ALLOT_ATTEMPT = 1 && exec sleep 600; until test -e end; do sleep 0.1; done; exit 3",
    );
    cluster.wait_for_phase("Running", "loan");
    cluster.ask("training submit urgent -p owner -g 1 --wait -- true");
    cluster.wait_for_phase("Running", "loan");
    cluster.touch("end");
    let failure = hook.expect("has failed", 200);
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

    // A notice says what happened, and is signed with the key, without the file's final newline.
    let notice = parse_notice(&failure);
    assert_eq!(notice["message"], "Workload default/loan has failed: pod 0 exited with status 3");
    assert_eq!(notice["user"], "admin");
    let hmac = Hmac::<sha2::Sha256>::new_from_slice(b"a-signing-key").unwrap();
    let signature = hmac.chain_update(&failure.body).finalize().into_bytes();
    assert_eq!(failure.headers["allot-signature"], format!("sha256={}", hex::encode(signature)));
    assert_eq!(failure.envelope, "/a-secret-path");

    // The URL's path and the key are neither shown nor stored in the clear.
    let queries = ["channel describe hook", "channel list", "history --events"];
    let shown = queries.map(|line| cluster.ask(line).to_string()).concat();
    assert!(shown.contains(&hook.url));
    assert!(!shown.contains("a-secret") && !shown.contains("a-signing"));
    let mut grep = Command::new("grep");
    grep.args(["-rlE", "a-secret-path|a-signing-key"]).arg(cluster.layout.root());
    assert_eq!(text(&grep.output().unwrap().stdout), "");
}

#[test]
fn notices_survive_a_failing_receiver_and_a_crash_of_the_cluster() {
    let mut cluster = Cluster::start("--nodes 1");
    let hook = Receiver::http();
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
    // The redirect was never followed.
    assert!(hook.all().iter().all(|request| request.envelope == "/"));

    // A notice that the receiver rejects as a bad request is dropped, and delays no other.
    hook.answer(400);
    cluster.ask("training submit third --wait -- true");
    hook.expect("third", 400);
    hook.answer(200);
    cluster.ask("training submit fourth --wait -- true");
    hook.expect("fourth", 200);
    assert_eq!(story(&hook)[3..], ["completed fourth"]);
}

#[test]
fn each_channel_gets_one_warning_before_a_time_limit() {
    let cluster = Cluster::start("--nodes 1");
    let early_hook = Receiver::http();
    let late_hook = Receiver::http();
    for (name, hook, warn) in [("early", &early_hook, "1h"), ("late", &late_hook, "3s")] {
        cluster.ask(&format!(
            "channel set {name} --webhook {} --warn {warn} --events time-limit-near,failed",
            hook.url
        ));
    }
    cluster.ask("training submit long --time-limit 2h -- sleep 600");
    cluster.ask("training submit brief --time-limit 6s -- sleep 600");

    // `brief` has less than an hour in all, so the early channel is warned as soon as it starts.
    for (hook, expected_lead_ms) in [(early_hook, 6_000), (late_hook, 3_000)] {
        hook.expect("has failed", 200);
        assert_eq!(story(&hook), ["channel-set", "time-limit-near brief", "failed brief"]);
        let warning = parse_notice(&hook.expect("time-limit-near", 200));
        let warned_at = parse_time(warning["time"].as_str().unwrap()).unwrap();
        let ends_at = parse_time(warning["endsAt"].as_str().unwrap()).unwrap();
        assert_eq!(ends_at - warned_at, expected_lead_ms);
    }
}

#[test]
fn slack_is_notified_when_a_node_stops_answering_and_when_it_returns() {
    let cluster = Cluster::start("--nodes 1");
    let slack = Receiver::http();
    cluster.apply("{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s}}");
    cluster.ask(&format!("channel set ops --slack {}/T0/B0", slack.url));

    let agent_pid = cluster.pid_of("node-1");
    signal(agent_pid, Signal::SIGSTOP);
    assert_eq!(
        parse_notice(&slack.expect("Node", 200)),
        json!({"text": "Node node-1 has stopped answering", "mrkdwn": false})
    );
    signal(agent_pid, Signal::SIGCONT);
    slack.expect("Node node-1 answers again", 200);

    // A user's text is escaped, because Slack would read this as a mention of the whole channel.
    cluster.ask("training submit w -- '<!channel>'");
    assert!(text(&slack.expect("has failed", 200).body).contains("&lt;!channel&gt;"));
}

#[test]
fn mail_reaches_the_recipients_and_the_creator_and_skips_mailboxes_that_do_not_exist() {
    let cluster = Cluster::start("--nodes 1");
    let server = Receiver::smtp();
    fs::write(cluster.path("password"), "sesame").unwrap();

    // The first message fails temporarily, and has to be retried.
    server.answer(451);
    let flags = "--from allot@example.com --to old@gone.example.com,ops@example.com --to-creator \
                 --username relay --secret-file password --events completed";
    cluster.ask(&format!("channel set mail --smtp {} {flags}", server.url));
    server.expect("is set", 451);
    server.answer(250);

    for (address, workload) in [("user@gone.example.com", "first"), ("user@example.com", "second")]
    {
        let creator = cluster.user(address, "ai-practitioner", "project/default");
        creator.ask(&format!("training submit {workload} --wait -- true"));
    }
    wait_until("the creator's copy", || {
        server.all().iter().any(|message| message.envelope.contains("RCPT TO:<user@example.com>"))
    });

    let mut accepted = server.all();
    accepted.retain(|message| message.status == 250);
    let summaries: Vec<_> = accepted
        .iter()
        .map(|message| format!("{}: {}", message.headers["to"], message.headers["subject"]))
        .collect();
    let expected = [
        "ops@example.com: [Allot] This channel is set, as mail",
        "ops@example.com: [Allot] Workload default/first has completed",
        "ops@example.com: [Allot] Workload default/second has completed",
        "user@example.com: [Allot] Workload default/second has completed",
    ];
    assert_eq!(summaries, expected);

    // The argument of `AUTH PLAIN` is the user name `relay` and the password `sesame`, in Base64.
    let envelope = &accepted[0].envelope;
    let expected_commands = "AUTH PLAIN AHJlbGF5AHNlc2FtZQ==\nMAIL FROM:<allot@example.com>";
    assert!(envelope.contains(expected_commands), "{envelope}");
}

#[test]
fn permanently_refused_mail_is_dropped_and_counts_as_failing_until_the_next_delivery() {
    let cluster = Cluster::start("--nodes 1 --trust ann --trust bo");
    let [ann, bo] =
        ["ann", "bo"].map(|name| cluster.user(name, "ai-practitioner", "project/default"));
    let server = Receiver::smtp();
    server.answer(554);
    cluster.ask(&format!(
        "channel set mail --smtp {} --from a@example.com --to b@example.com --events completed",
        server.url
    ));
    ann.ask("training submit lost --wait -- true");
    // One notice says that the channel is set, and the other that `lost` has completed.
    wait_until("both notices to be dropped", || failed_tries(&cluster) == 2.0);

    server.answer(250);
    bo.ask("training submit told --wait -- true");
    wait_until("a delivery", || failed_tries(&cluster) == 0.0);
    assert_eq!(channel_metric(&cluster, "allot_notifications_dropped"), Some(2.0));
}

#[test]
fn a_full_mailbox_is_retried_without_repeating_the_mail_to_other_recipients() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let server = Receiver::smtp();
    cluster.ask(&format!(
        "channel set mail --smtp {} --from allot@example.com \
         --to a@full.example.com,ops@example.com",
        server.url
    ));
    wait_until("a third try", || failed_tries(&cluster) >= 3.0);

    let messages = server.all();
    let recipients: Vec<_> = messages.iter().map(|message| &message.headers["to"]).collect();
    assert_eq!(recipients, ["ops@example.com"]);
}

#[test]
fn a_sweep_causes_one_notice_for_all_of_its_runs() {
    let cluster = Cluster::start("--nodes 1");
    let hook = Receiver::http();
    cluster.ask(&format!("channel set hook --webhook {} --events running,failed", hook.url));

    let missing_program = cluster.path("later");
    cluster.ask(&format!(
        "training submit sweep --runs 3 --parallelism 1 --backoff-limit 0 -- {}",
        missing_program.display()
    ));
    hook.expect("has failed", 200);
    cluster.submit("good --runs 3 --parallelism 1", "sleep 1");
    cluster.wait_for_phase("Completed", "good");

    // Notices arrive in order, so none about the sweeps can follow the one about this workload.
    cluster.submit("last", "sleep 600");
    hook.expect("default/last", 200);
    assert_eq!(story(&hook), ["channel-set", "failed sweep", "running good", "running last"]);
}

#[test]
fn only_account_administrators_manage_channels_and_invalid_channels_are_refused() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let project_admin = cluster.service_account("lead", "system-administrator", "project/default");
    for line in
        ["channel set mine --scope project/default --webhook http://127.0.0.1:1", "channel list"]
    {
        let (code, _) = project_admin.refusal(line);
        assert_eq!(code, "forbidden");
    }

    // Each refusal starts with the field at fault. None repeats `hush`, which stands for a secret.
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
        assert_eq!(code, "invalid", "{flags}: {message}");
        assert!(message.starts_with(field), "{flags}: {message}");
        assert!(!message.contains("hush"), "{flags}: {message}");
    }
    assert_eq!(cluster.ask("channel list"), json!([]));
}
