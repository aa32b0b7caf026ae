//! Tests of the swapper, which moves pods' GPU memory to the host and back. Each GPU has 100 bytes,
//! and each pod has one process, whose connection has the pod's number as its id.

use super::*;

const STEP: Duration = Duration::from_millis(100);
const MOVE_TIME: Duration = Duration::from_secs(1);

struct Bench {
    swapper: Swapper<u64>,
    host_budget_bytes: u64,
    now: Duration,
    /// The pods that keep calling the driver.
    busy: BTreeSet<u64>,
    /// The pods that are moving, each with the time at which its move ends.
    moves: Vec<(u64, Duration)>,
    /// For how many steps each pod has been on its GPUs with all that it asked for.
    worked_steps: BTreeMap<u64, u64>,
}

impl Bench {
    fn new(host_budget_bytes: u64) -> Self {
        Self {
            swapper: Swapper::new(),
            host_budget_bytes,
            now: Duration::ZERO,
            busy: BTreeSet::new(),
            moves: Vec::new(),
            worked_steps: BTreeMap::new(),
        }
    }

    /// Adds a busy pod, which allocates `bytes` on its first GPU. Each letter of `gpus` is a GPU,
    /// on which the pod has a request of 20.
    fn start(&mut self, pod: u64, gpus: &str, priority: u32, bytes: u64) -> &mut Self {
        let slice = |gpu: char| Slice { uuid: gpu.into(), request_bytes: 20, capacity_bytes: 100 };
        let slices = gpus.chars().map(slice).collect();
        self.swapper.join(pod, slices, priority, self.host_budget_bytes, self.now);
        self.busy.insert(pod);
        self.allocate(pod, 0, bytes)
    }

    fn allocate(&mut self, pod: u64, gpu: u32, bytes: u64) -> &mut Self {
        self.swapper.receive(pod, pod, Message::Needs(gpu, bytes), self.now);
        self
    }

    /// Lets time pass, and returns the effects as words such as `1-out`.
    fn run(&mut self, seconds: u64) -> String {
        let mut words = Vec::new();
        for _ in 0..seconds * 10 {
            self.step_pods();
            for effect in self.swapper.advance(self.now) {
                match effect {
                    Effect::Send(NO_CONNECTION, _) => {}
                    Effect::Send(pod, message) => words.push(format!("{pod}-{message:?}")),
                    Effect::Requeue(pod) => words.push(format!("{pod}-requeue")),
                    Effect::Move(pod, direction) => {
                        self.moves.push((pod, self.now + MOVE_TIME));
                        words.push(format!("{pod}-{direction:?}"));
                    }
                }
            }
            self.check_nothing_is_overfilled(&words);
        }
        words.join(" ").to_lowercase()
    }

    fn step_pods(&mut self) {
        self.now += STEP;
        let now = self.now;
        for (pod, _) in self.moves.extract_if(.., |(_, ends_at)| *ends_at <= now) {
            self.swapper.finish_move(pod, true, now);
        }
        for &pod in &self.busy {
            if self.swapper.pods.get(&pod).is_some_and(|state| state.pending.is_empty()) {
                self.swapper.receive(pod, pod, Message::Active, now);
                let is_on_gpu = self.swapper.pods[&pod].location == Location::Gpu;
                *self.worked_steps.entry(pod).or_default() += u64::from(is_on_gpu);
            }
        }
    }

    fn check_nothing_is_overfilled(&self, words: &[String]) {
        let pods = || self.swapper.pods.values();
        let bytes_not_in = |location, gpu| -> u64 {
            pods().filter(|pod| pod.location != location).map(|pod| pod.held_on(gpu)).sum()
        };
        for gpu in ["a", "b"] {
            assert!(bytes_not_in(Location::Host, gpu) <= 100, "{words:?}");
        }
        let host_bytes = bytes_not_in(Location::Gpu, "a") + bytes_not_in(Location::Gpu, "b");
        let is_any_dying = pods().any(|pod| pod.location == Location::Dying);
        assert!(is_any_dying || host_bytes <= self.host_budget_bytes, "{words:?}");
    }
}

#[test]
fn pods_that_fit_together_never_move() {
    assert_eq!(
        Bench::new(0).start(1, "a", 0, 70).start(2, "a", 9, 30).run(20),
        "2-granted 1-granted"
    );
}

#[test]
fn an_idle_pod_makes_way_whatever_its_priority_and_is_back_when_it_next_calls() {
    let mut bench = Bench::new(200);
    bench.start(1, "a", 9, 70).run(1);
    assert_eq!(bench.start(2, "a", 0, 70).run(30), "");
    bench.busy.remove(&1);
    assert_eq!(bench.run(30), "1-out 2-granted");
    assert_eq!(bench.swapper.swapped_bytes(1), [("a", 70)]);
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
    assert!(bench.worked_steps.values().all(|steps| *steps > 1000), "{:?}", bench.worked_steps);
}

#[test]
fn priority_does_not_keep_a_pod_from_its_request() {
    let mut bench = Bench::new(200);
    bench.start(1, "a", 9, 90).start(2, "a", 0, 20).run(100);
    assert!(bench.worked_steps.values().all(|steps| *steps > 300), "{:?}", bench.worked_steps);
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
    bench.swapper.move_out(1, bench.now);
    bench.moves.push((1, bench.now));
    assert!(bench.run(20).contains("1-back"));
}

#[test]
fn a_pod_leaves_all_its_gpus_together_and_returns_unasked_when_there_has_been_room() {
    let mut bench = Bench::new(300);
    bench.start(1, "ab", 0, 70).run(1);
    bench.allocate(1, 1, 60).run(1);
    bench.busy.clear();
    assert_eq!(bench.start(2, "b", 0, 70).run(20), "1-out 2-granted");
    assert_eq!(bench.swapper.swapped_bytes(1), [("a", 70), ("b", 60)]);
    bench.swapper.leave(2);
    assert_eq!([bench.run(9), bench.run(2)], ["", "1-back"]);
}

#[test]
fn beyond_the_budget_a_borrower_is_refused_and_an_owner_has_the_borrower_requeued() {
    let mut bench = Bench::new(100);
    bench.start(1, "a", 0, 90).run(1);
    assert_eq!(bench.start(2, "a", 0, 30).run(1), "2-denied");
    assert_eq!(bench.allocate(2, 0, 20).run(10), "1-requeue");
    bench.swapper.leave(1);
    assert_eq!(bench.run(1), "2-granted");
}

#[test]
fn a_pinned_pod_keeps_its_request_and_stays() {
    let mut bench = Bench::new(300);
    bench.start(1, "a", 0, 0).run(1);
    bench.busy.clear();
    bench.swapper.pin(1);
    bench.run(5);
    assert_eq!(bench.start(2, "a", 9, 81).run(5), "2-denied");
    assert_eq!(bench.allocate(2, 0, 80).run(5), "2-granted");
}

#[test]
fn a_failed_move_holds_up_only_those_who_need_that_memory() {
    let mut bench = Bench::new(300);
    bench.start(1, "a", 0, 70).run(1);
    bench.swapper.move_out(1, bench.now);
    bench.swapper.finish_move(1, false, bench.now);
    assert_eq!(bench.start(2, "a", 9, 70).start(3, "a", 0, 10).run(10), "3-granted");
    bench.swapper.leave(1);
    assert_eq!(bench.run(1), "2-granted");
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
            bench
                .allocate(random.u64(..5), random.u32(..2), random.u64(1..=50))
                .run(random.u64(..8));
        }
        bench.worked_steps.clear();
        bench.run(120);
        assert!(
            (0..5).all(|pod| bench.worked_steps.get(&pod) > Some(&0)),
            "seed {seed}: {:?}",
            bench.worked_steps
        );
    }
}
