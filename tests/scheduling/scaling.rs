//! The autoscaler's answers to a steady load, on a virtual clock.

use allot_bus_schemas::{Load, LoadReport};
use allot_commands::autoscaler::Autoscaler;

use super::nodes;

/// Feeds the autoscaler a load report each second, for a service that starts with `replicas`.
///
/// `requests_at` gives the number of requests in each second, and each takes `latency_ms`. Returns
/// the second of the first change and the number of replicas that it asks for, or `None` if nothing
/// changes within 1,000 seconds.
fn first_change(
    replicas: u32,
    rules: &str,
    latency_ms: u64,
    requests_at: impl Fn(i64) -> u64,
) -> Option<(i64, u32)> {
    let autoscaling = format!("{{initialReplicas: {replicas}, maxReplicas: 8, {rules}}}");
    let spec = format!("servingPort: {{container: 80}}, autoscaling: {autoscaling}");
    let step = format!(
        "at: 0, apply: {{kind: Inference, name: model, \
         spec: {{preemptibility: preemptible, {spec}}}}}"
    );
    let end = nodes("{name: n}").step(&step).run_until(1);

    let mut autoscaler = Autoscaler::default();
    for second in 0..1_000 {
        let requests = requests_at(second);
        let busy_microseconds = requests * latency_ms * 1_000;
        let load = Load {
            workload_id: end["model"].id,
            requests,
            open_microseconds: busy_microseconds,
            latency_microseconds: busy_microseconds,
            ..Load::default()
        };
        let report = LoadReport { gateway: "g".into(), loads: vec![load] };
        let changes = autoscaler.take(report, end.simulation.state(), second * 1_000);
        if let Some(change) = changes.first() {
            return Some((second, change.replicas));
        }
    }
    None
}

#[test]
fn throughput_and_concurrency_aim_at_a_share_of_the_threshold() {
    let rules = "metric: throughput, metricThreshold: 10";
    assert_eq!(first_change(2, rules, 1, |_| 14), None);
    assert_eq!(first_change(2, rules, 1, |_| 15), Some((4, 3)));
    assert_eq!(
        first_change(2, &format!("{rules}, metricThresholdPercentage: 100"), 1, |_| 20),
        None
    );
    assert_eq!(first_change(2, rules, 1, |_| 10_000), Some((0, 8)));
    assert_eq!(
        first_change(2, "metric: concurrency, metricThreshold: 10", 500, |_| 30),
        Some((4, 3))
    );
}

#[test]
fn latency_at_most_doubles_the_replicas_and_takes_one_away_at_a_time() {
    let change =
        |latency_ms| first_change(3, "metric: latency, metricThreshold: 100", latency_ms, |_| 5);
    assert_eq!(
        [10, 60, 100, 120, 900].map(change),
        [Some((65, 2)), None, None, Some((5, 4)), Some((5, 6))]
    );
}

#[test]
fn a_service_shrinks_after_the_delay_and_reaches_zero_only_after_the_retention_too() {
    let rules = "minReplicas: 0, metric: throughput, metricThreshold: 10, \
         scaleDownDelaySeconds: 30, scaleToZeroRetentionSeconds: 100";
    assert_eq!(
        [3, 1].map(|replicas| first_change(replicas, rules, 1, |_| 0)),
        [Some((31, 1)), Some((131, 0))]
    );
    assert_eq!(first_change(1, rules, 1, |second| u64::from(second % 120 == 0)), None);
}

#[test]
fn a_request_scales_a_service_from_zero_to_its_activation_replicas() {
    let rules = "minReplicas: 0, activationReplicas: 3, metric: concurrency, metricThreshold: 10";
    assert_eq!(first_change(0, rules, 1, |second| u64::from(second == 7)), Some((7, 3)));
}
