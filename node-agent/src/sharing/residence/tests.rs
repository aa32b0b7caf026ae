//! Pods of one process each, on GPUs of 100, where a move takes a second.

use super::*;

struct Bench {
    residence: Residence<u64>,
    budget: u64,
    now: Duration,
    busy: BTreeSet<u64>,
    moves: Vec<(u64, Duration)>,
    /// In tenths of a second, on its GPUs with all that it asked for.
    worked: BTreeMap<u64, u64>,
}

const STEP: Duration = Duration::from_millis(100);

impl Bench {
    fn new(budget: u64) -> Self {
        let (now, busy, moves, worked) = Default::default();
        Self { residence: Residence::new(), budget, now, busy, moves, worked }
    }

    /// It has a request of 20 on each of the GPUs, and asks for `bytes` of the first.
    fn start(&mut self, pod: u64, gpus: &str, priority: u32, bytes: u64) -> &mut Self {
        let slices = gpus
            .chars()
            .map(|gpu| Slice { uuid: gpu.into(), request: 20, capacity: 100 })
            .collect();
        self.residence.join(pod, slices, priority, self.budget, self.now);
        self.busy.insert(pod);
        self.need(pod, 0, bytes)
    }

    fn need(&mut self, pod: u64, gpu: u32, bytes: u64) -> &mut Self {
        self.residence.hear(pod, pod, Message::Needs(gpu, bytes), self.now);
        self
    }

    /// Returns the effects as words, such as `1-out`. Neither a GPU nor the budget is ever overfilled.
    fn run(&mut self, seconds: u64) -> String {
        let mut words = Vec::new();
        for _ in 0..seconds * 10 {
            self.now += STEP;
            let (residence, now) = (&mut self.residence, self.now);
            self.moves
                .extract_if(.., |(_, ends)| *ends <= now)
                .for_each(|(pod, _)| residence.moved(pod, true, now));
            for pod in &self.busy {
                if residence.0.get(pod).is_some_and(|own| own.needs.is_empty()) {
                    residence.hear(*pod, *pod, Message::Active, now);
                    *self.worked.entry(*pod).or_default() +=
                        u64::from(residence.0[pod].place == Place::In);
                }
            }
            for effect in residence.advance(now) {
                words.push(match effect {
                    Effect::Tell(NOBODY, _) => continue,
                    Effect::Tell(pod, message) => format!("{pod}-{message:?}"),
                    Effect::Requeue(pod) => format!("{pod}-requeue"),
                    Effect::Move(pod, direction) => {
                        self.moves.push((pod, now + 10 * STEP));
                        format!("{pod}-{direction:?}")
                    }
                });
            }
            let sum = |unless, gpu| {
                residence
                    .0
                    .values()
                    .filter(|pod| pod.place != unless)
                    .map(|pod| pod.size_on(gpu))
                    .sum::<u64>()
            };
            assert!(sum(Place::Out, "a") <= 100 && sum(Place::Out, "b") <= 100, "{words:?}");
            let is_doomed = residence.0.values().any(|pod| pod.place == Place::Doomed);
            assert!(
                is_doomed || sum(Place::In, "a") + sum(Place::In, "b") <= self.budget,
                "{words:?}"
            );
        }
        words.join(" ").to_lowercase()
    }
}

#[test]
fn pods_that_fit_together_never_move() {
    assert_eq!(Bench::new(0).start(1, "a", 0, 70).start(2, "a", 9, 30).run(20), "2-room 1-room");
}

#[test]
fn an_idle_pod_makes_way_whatever_its_priority_and_is_back_when_it_next_calls() {
    let mut bench = Bench::new(200);
    bench.start(1, "a", 9, 70).run(1);
    assert_eq!(bench.start(2, "a", 0, 70).run(30), "");
    bench.busy.remove(&1);
    assert_eq!(bench.run(30), "1-out 2-room");
    assert_eq!(bench.residence.swapped(1).collect::<Vec<_>>(), [("a", 70)]);
    bench.busy.insert(1);
    assert_eq!(bench.run(2), "2-out 1-back");
}

#[test]
fn equals_take_turns_and_one_that_needs_the_whole_gpu_is_not_passed_over() {
    let mut bench = Bench::new(300);
    bench
        .start(1, "a", 0, 50)
        .start(2, "a", 0, 50)
        .start(3, "a", 0, 50)
        .start(4, "a", 0, 100)
        .run(600);
    assert!(bench.worked.values().all(|time| *time > 1000), "{:?}", bench.worked);
}

#[test]
fn priority_does_not_keep_a_pod_from_its_request() {
    let mut bench = Bench::new(200);
    bench.start(1, "a", 9, 90).start(2, "a", 0, 20).run(100);
    assert!(bench.worked.values().all(|time| *time > 300), "{:?}", bench.worked);
}

#[test]
fn a_small_pod_is_neither_moved_for_nothing_nor_kept_out_by_two_that_take_turns() {
    let mut bench = Bench::new(200);
    assert!(
        !bench
            .start(1, "a", 0, 10)
            .start(2, "a", 9, 60)
            .start(3, "a", 9, 60)
            .run(100)
            .contains("1-out")
    );
    bench.residence.move_out(1, bench.now);
    bench.moves.push((1, bench.now));
    assert!(bench.run(20).contains("1-back"));
}

#[test]
fn a_pod_leaves_all_its_gpus_together_and_returns_unasked_when_there_has_been_room() {
    let mut bench = Bench::new(300);
    bench.start(1, "ab", 0, 70).run(1);
    bench.need(1, 1, 60).run(1);
    bench.busy.clear();
    assert_eq!(bench.start(2, "b", 0, 70).run(20), "1-out 2-room");
    assert_eq!(bench.residence.swapped(1).collect::<Vec<_>>(), [("a", 70), ("b", 60)]);
    bench.residence.leave(2);
    assert_eq!([bench.run(9), bench.run(2)], ["", "1-back"]);
}

#[test]
fn beyond_the_budget_a_borrower_is_refused_and_an_owner_has_the_borrower_requeued() {
    let mut bench = Bench::new(100);
    bench.start(1, "a", 0, 90).run(1);
    assert_eq!(bench.start(2, "a", 0, 30).run(1), "2-noroom");
    assert_eq!(bench.need(2, 0, 20).run(10), "1-requeue");
    bench.residence.leave(1);
    assert_eq!(bench.run(1), "2-room");
}

#[test]
fn a_pinned_pod_keeps_its_request_and_stays() {
    let mut bench = Bench::new(300);
    bench.start(1, "a", 0, 0).run(1);
    bench.busy.clear();
    bench.residence.pin(1);
    bench.run(5);
    assert_eq!(bench.start(2, "a", 9, 81).run(5), "2-noroom");
    assert_eq!(bench.need(2, 0, 80).run(5), "2-room");
}

#[test]
fn a_failed_move_holds_up_only_those_who_need_that_memory() {
    let mut bench = Bench::new(300);
    bench.start(1, "a", 0, 70).run(1);
    bench.residence.move_out(1, bench.now);
    bench.residence.moved(1, false, bench.now);
    assert_eq!(bench.start(2, "a", 9, 70).start(3, "a", 0, 10).run(10), "3-room");
    bench.residence.leave(1);
    assert_eq!(bench.run(1), "2-room");
}

#[test]
fn whatever_equal_pods_ask_for_none_waits_for_ever() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(1000);
        for pod in 0..5 {
            bench
                .start(pod, ["a", "b", "ab", "ba"][random.usize(..4)], 0, random.u64(1..=100))
                .run(random.u64(..8));
        }
        for _ in 0..5 {
            bench.need(random.u64(..5), random.u32(..2), random.u64(1..=50)).run(random.u64(..8));
        }
        bench.worked.clear();
        bench.run(120);
        assert!(
            (0..5).all(|pod| bench.worked.get(&pod) > Some(&0)),
            "seed {seed}: {:?}",
            bench.worked
        );
    }
}
