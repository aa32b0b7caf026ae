//! A whole cluster in one thread, on a virtual clock, under faults that follow from a seed.
//!
//! The leader with its writer, scheduler and appender, the liveness watch, the log reader's
//! sequencer, the placement feed and the agent are the product's state machines. `control`,
//! `projections` and `agent` only carry out their I/O, as `call` does for the client's retries.
//! `stream`, `network` and `machine` imitate what lies outside Allot. `oracle` checks each step,
//! and `convergence` checks the end.

mod agent;
mod call;
mod chaos;
mod control;
mod convergence;
mod machine;
mod network;
mod oracle;
mod projections;
mod simulation;
mod stream;
mod users;
mod work;

use std::{collections::BTreeMap, env, ops::Range, panic::catch_unwind};

use simulation::Simulation;

const DEFAULT_SEEDS: Range<u64> = 0..200;

/// Situations that must each arise under at least one default seed. Otherwise the test could stop
/// covering one of them and still pass.
const MUST_HAPPEN: &[&str] = &[
    "a message was lost",
    "a message was repeated",
    "a message came late",
    "a control service crashed",
    "a projections service crashed",
    "an agent crashed",
    "a machine restarted",
    "a process froze",
    "a host was cut off",
    "the bus was out",
    "a leader found the bus full",
    "a leader went on after the bus was full",
    "a command was refused for lack of space",
    "a leader that was cut off ignored a heartbeat",
    "a reader noticed a lost delivery",
    "a reader noticed that its consumer was silent",
    "the lease vanished",
    "a clock jumped ahead",
    "a clock jumped back",
    "a GPU failed",
    "a writer was struck with a publish in flight",
    "the outcome of a publish was unknown",
    "a writer found its own commit in its place",
    "two writers led at once",
    "a writer was fenced",
    "a stale writer held back its replies",
    "a command was answered more than once",
    "a caller gave up",
    "a command's id was refused for its date",
    "a node was given up",
    "a node came back with pods that had been given up",
    "an agent adopted a pod",
    "an agent fetched its set after a gap",
    "a change was too large to send",
    "a pod was told of new peers",
    "a GPU was shared",
    "a workload was preempted",
    "a workload was drained off a node",
    "a gang was placed",
    "a gang grew",
    "a gang shrank",
    "a set got a member",
    "a workload completed",
    "a workload was retried",
    "a workload was resumed",
    "a running workload was deleted",
];

/// Returns the seeds in the environment variable `FAULT_SEEDS`, which is one seed or `FROM..TO`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("FAULT_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("FAULT_SEEDS is a number, or FROM..TO");
    Some(
        text.split_once("..").map_or_else(
            || number(&text)..number(&text) + 1,
            |(from, to)| number(from)..number(to),
        ),
    )
}

#[test]
fn every_seed_keeps_the_promises_and_converges() {
    let (mut happened, mut failed) = (BTreeMap::<&str, u64>::new(), Vec::new());
    let traces = env::var_os("FAULT_TRACE").is_some();
    for seed in chosen_seeds().unwrap_or(DEFAULT_SEEDS) {
        match catch_unwind(|| Simulation::play(seed, traces)) {
            Ok(story) => story
                .happened
                .into_iter()
                .for_each(|(what, times)| *happened.entry(what).or_default() += times),
            Err(_) => {
                eprintln!(
                    "seed {seed} failed; to see how: FAULT_SEEDS={seed} FAULT_TRACE=1 cargo test \
                     faults::every"
                );
                failed.push(seed);
            }
        }
    }
    happened.iter().for_each(|(what, times)| println!("{times:>9} times {what}"));
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    let missing: Vec<_> = MUST_HAPPEN.iter().filter(|what| !happened.contains_key(*what)).collect();
    assert!(chosen_seeds().is_some() || missing.is_empty(), "in no seed: {missing:?}");
}

#[test]
fn a_seed_replays_the_same_run() {
    let play = || (0..4).map(|seed| Simulation::play(seed, false)).collect::<Vec<_>>();
    let stories = play();
    assert_eq!(stories, play());
    assert!(stories.windows(2).all(|pair| pair[0].last_commit != pair[1].last_commit));
}
