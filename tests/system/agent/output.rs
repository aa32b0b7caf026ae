//! A pod's output: its size limit, its last lines, earlier attempts, and the copy on shared storage
//! that outlives the node.

use std::fs::File;

use super::machine::on_a_machine;
use crate::system::cluster::{Cluster, text, wait_until};

#[test]
fn logs_shows_the_last_lines_and_the_previous_attempt() {
    let cluster = Cluster::start("--nodes 1");
    // Each attempt prints three lines. The first attempt then fails, and the second waits for `go`.
    let script = "seq -f \"$ALLOT_ATTEMPT.%g\" 3; \
                  [ $ALLOT_ATTEMPT = 2 ] && until [ -e go ]; do sleep 0.05; done && echo end";
    cluster.submit("w --backoff-limit 1", script);
    wait_until("the second attempt", || {
        text(&cluster.run("workload logs w --tail 1").stdout) == "2.3\n"
    });
    assert_eq!(cluster.print("workload logs w --previous --tail 2"), "1.2\n1.3\n");
    assert_eq!(cluster.print("workload logs w --tail 0"), "");

    let mut follow = cluster.command("workload logs w --follow --tail 1");
    follow.stdout(File::create(cluster.path("followed")).unwrap());
    let mut follower = follow.spawn().unwrap();
    cluster.lines("followed", 1);
    cluster.touch("go");
    assert!(follower.wait().unwrap().success());
    assert_eq!(cluster.lines("followed", 2), ["2.3", "end"]);
}

#[test]
fn output_is_capped_and_its_copy_outlives_the_node() {
    on_a_machine(&[], |machine| {
        let flags = "--output-limit 1Mi --copy-output-to shared --exclude-gpus all";
        let first_agent = machine.agent(flags);

        // Between 768Ki and 1Mi of the newest output is kept.
        let kept = machine.complete("long", "seq 1000000");
        assert!((768 << 10..=1 << 20).contains(&kept.len()), "{}", kept.len());
        assert!(kept.ends_with("\n1000000"), "{}", kept.len());

        // Output is copied while its pod still runs.
        machine.submit("live", "echo so far; exec sleep 300");
        wait_until("the copy", || {
            machine.sh("cat shared/default/live/*/output.0 2> /dev/null || true") == "so far"
        });

        // Another node serves the copy when the first node is down.
        let _second_agent = machine.agent_named("other", flags);
        drop(first_agent);
        machine.sh("rm -r n");
        assert_eq!(machine.cluster.print("workload logs live"), "so far\n");

        // The copy is still served after the first node has been deleted.
        machine.cluster.ask("workload suspend live");
        machine.cluster.apply(
            "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 6s, nodeLostAfter: 6s}}",
        );
        machine.cluster.wait_for_phase("Stopped", "live");
        machine.cluster.ask("node delete n");
        assert_eq!(machine.cluster.print("workload logs long --tail 2"), "999999\n1000000\n");
    });
}
