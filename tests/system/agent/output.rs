//! Output: its cap, its tail, earlier attempts, and the copy that outlives the node.

use super::machine::on_a_machine;
use crate::system::cluster::{Cluster, text, wait_until};

#[test]
fn the_tail_and_the_previous_attempt_can_be_asked_for() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "w --backoff-limit 1",
        "seq -f \"$ALLOT_ATTEMPT.%g\" 3; [ $ALLOT_ATTEMPT = 2 ] && until [ -e go ]; do sleep 0.05; done && echo end",
    );
    wait_until("the second attempt", || {
        text(&cluster.run("workload logs w --tail 1").stdout) == "2.3\n"
    });
    assert_eq!(cluster.print("workload logs w --previous --tail 2"), "1.2\n1.3\n");
    assert_eq!(cluster.print("workload logs w --tail 0"), "");

    let mut following = cluster.command("workload logs w --follow --tail 1");
    let mut following =
        following.stdout(std::fs::File::create(cluster.path("followed")).unwrap()).spawn().unwrap();
    cluster.lines("followed", 1);
    cluster.touch("go");
    assert!(following.wait().unwrap().success());
    assert_eq!(cluster.lines("followed", 2), ["2.3", "end"]);
}

#[test]
fn output_is_capped_and_its_copy_outlives_the_node() {
    on_a_machine(&[], |machine| {
        let flags = "--output-limit 1Mi --copy-output-to shared --exclude-gpus all";
        let first = machine.agent(flags);
        let kept = machine.complete("long", "seq 1000000");
        assert!(
            (768 << 10..=1 << 20).contains(&kept.len()) && kept.ends_with("\n1000000"),
            "{}",
            kept.len()
        );
        machine.submit("live", "echo so far; exec sleep 300");
        wait_until("the copy", || {
            machine.sh("cat shared/default/live/*/output.0 2> /dev/null || true") == "so far"
        });

        let _second = machine.agent_named("other", flags);
        drop(first);
        machine.sh("rm -r n");
        assert_eq!(machine.cluster.print("workload logs live"), "so far\n");
        machine.cluster.ask("workload suspend live");
        machine.cluster.apply(
            "{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 6s, nodeLostAfter: 6s}}",
        );
        machine.cluster.reach("Stopped", "live");
        machine.cluster.ask("node delete n");
        assert_eq!(machine.cluster.print("workload logs long --tail 2"), "999999\n1000000\n");
    });
}
