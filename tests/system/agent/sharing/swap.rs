//! Pods that do not fit a GPU together. The stand-in refuses memory that its GPU does not have.

use super::{cuda, measure, pod, with_cuda};
use crate::system::{
    agent::machine::{GIB, Machine},
    browser::{self, Browser},
    cluster::wait_until,
    console::enter_as_admin,
    notifications::metrics,
    tools::all_work,
};

const BURSTS: &str = "--gpu-portion-request 0.25 --gpu-portion-limit 1";

/// A node must have the pool's host memory.
fn with_swap(gpus: u32, budget: &str, test: impl FnOnce(&Machine) + Send) {
    with_cuda(gpus, &format!("swap: {{cpuMemory: {budget}}}"), &[], |machine| {
        machine.sh(
            "sed 's/^MemTotal:.*/MemTotal: 1000000000 kB/' /proc/meminfo > meminfo; mount --bind meminfo /proc/meminfo",
        );
        test(machine);
    });
}

fn swapped(machine: &Machine) -> String {
    machine.sh("cd driver; find gpu*/swapped -type f | cut -d / -f 1 | xargs")
}

#[test]
fn two_pods_that_together_exceed_the_gpu_take_turns_and_both_finish() {
    with_swap(1, "200Gi", |machine| {
        let _agent = machine.agent("");
        for name in ["one", "two"] {
            machine
                .submit(&format!("{name} {BURSTS}"), &cuda("info alloc=60 fill kernels=10 check"));
        }
        for name in ["one", "two"] {
            assert_eq!(machine.finish(name, "Completed")["pods"][0]["attempt"], 1);
            assert_eq!(machine.output(name, 1), ["78/78 ok kept"]);
        }
        let turns = machine.sh("cut -d ' ' -f 1 driver/gpu0/kernels | uniq | wc -l");
        assert!(turns.parse::<u32>().unwrap() >= 3, "{turns}");
        measure(machine, "nodes", "gpu-memory-swapped-total-bytes", |bytes| {
            bytes >= (120 * GIB) as f64
        });
    });
}

#[test]
fn an_idle_pod_leaves_all_its_gpus_and_is_back_at_its_next_call_even_under_another_agent() {
    with_swap(2, "200Gi", |machine| {
        let mut agent = machine.agent("");
        let script = format!(
            "{} & {}",
            cuda("alloc=50 say await=never"),
            cuda("device=1 alloc=30 fill say await=out/wake check say await=never")
        );
        machine.submit(
            &format!("notebook --priority high --preemptibility preemptible --gpu-devices-request 2 {BURSTS}"),
            &script,
        );
        machine.output("notebook", 2);
        machine.set("busy-Lock", "");
        machine.submit(&format!("job {BURSTS}"), &cuda("alloc=70 say kernels"));
        assert_eq!(
            (machine.output("job", 1), swapped(machine)),
            (vec!["ok".to_owned()], "gpu0 gpu1".into())
        );
        measure(machine, "workloads notebook", "gpu-memory-swapped-bytes", |bytes| {
            bytes == (80 * GIB) as f64
        });
        assert!(metrics(&machine.cluster).contains("allot_node_gpu_memory_swapped_bytes{"));

        agent.kill();
        machine.cluster.touch("out/wake");
        agent.restart();
        assert_eq!(machine.output("notebook", 3)[2], "kept");
        assert_eq!(["notebook", "job"].map(|name| pod(machine, name)["attempt"].take()), [1, 1]);
    });
}

#[test]
fn a_swap_that_fails_or_hangs_at_any_step_requeues_only_that_workload() {
    with_swap(1, "200Gi", |machine| {
        let _agent = machine.agent("--swap-timeout 3s");
        machine.submit(
            "bystander --priority high --preemptibility preemptible --gpu-portion-request 0.1",
            &cuda("alloc=5 say kernels"),
        );
        machine.output("bystander", 1);
        for (fault, told) in [
            ("fail-Lock", "swapped out: cuCheckpointProcessLock gave"),
            ("hang-Checkpoint", "swapped out: the driver took more than 3 s"),
            ("fail-Restore", "swapped back: cuCheckpointProcessRestore gave"),
            ("hang-Unlock", "swapped back: the driver took more than 3 s"),
        ] {
            let name = fault.to_lowercase();
            let script = format!(
                "[ $ALLOT_ATTEMPT = 2 ] || exec {}",
                cuda(&format!("alloc=60 say await=out/{name} check await=never"))
            );
            machine.submit(&format!("{name} {BURSTS}"), &script);
            machine.output(&name, 1);
            machine.set(fault, "");
            assert_eq!(
                machine.complete(&format!("beside-{name} {BURSTS}"), &cuda("alloc=60")),
                "ok"
            );
            machine.cluster.touch(&format!("out/{name}"));
            machine.finish(&name, "Completed");
            let history = machine.cluster.print(&format!("history --entity-name {name} -o json"));
            assert!(history.contains(told), "{history}");
        }
        assert_eq!(pod(machine, "bystander")["attempt"], 1);
    });
}

#[test]
fn the_budget_refuses_a_borrower_and_makes_one_give_way_to_an_owner() {
    with_swap(1, "80Gi", |machine| {
        let _agent = machine.agent("");
        let script = format!("[ $ALLOT_ATTEMPT = 2 ] || exec {}", cuda("alloc=70 say await=never"));
        machine.submit(&format!("borrower {BURSTS}"), &script);
        machine.output("borrower", 1);
        assert_eq!(
            machine.complete(&format!("owner {BURSTS}"), &cuda("alloc=30 alloc=15")),
            "refused ok"
        );
        machine.finish("borrower", "Completed");
        assert!(
            machine
                .cluster
                .print("history --entity-name borrower -o json")
                .contains("swap.cpuMemory is used up")
        );
        wait_until("nothing to be swapped", || swapped(machine).is_empty());
    });
}

#[test]
fn what_could_not_be_moved_is_refused_or_held_to_its_request_and_what_is_freed_makes_room() {
    with_swap(1, "80Gi", |machine| {
        let _agent = machine.agent("");
        let (code, message) = machine.fail(
            &format!("own-preload {BURSTS}"),
            &format!("LD_PRELOAD=libm.so.6 exec {}", cuda("alloc=30 await=never")),
        );
        assert!(code == "gpu-memory-limit" && message.contains("limit of 19.5Gi"), "{message}");
        machine.submit(
            &format!("first {BURSTS}"),
            &cuda("managed=1 alloc=10 alloc=60 free say await=never"),
        );
        assert_eq!(machine.output("first", 1), ["unsupported ok ok"]);
        assert_eq!(
            machine.complete(&format!("second {BURSTS}"), &cuda("alloc=68 alloc=5")),
            "ok refused"
        );
    });
}

#[test]
fn the_console_shows_kills_and_what_is_swapped_out() {
    if !all_work("the console", &[browser::NEEDS]) {
        return;
    }
    with_swap(1, "200Gi", |machine| {
        let _agent = machine.agent("");
        machine.fail(
            "sly --gpu-portion-request 0.25",
            &format!("LD_PRELOAD= exec {}", cuda("alloc=30 await=never")),
        );
        for name in ["first", "second"] {
            machine.submit(&format!("{name} {BURSTS}"), &cuda("alloc=60 say await=never"));
            machine.output(name, 1);
        }
        let browser = Browser::start();
        enter_as_admin(&machine.cluster, &browser);
        browser.open(&format!("{}/nodes/n", machine.cluster.url()));
        let cells = "[...document.querySelectorAll('main tr > :nth-last-child(-n+2)')].map(own => own.textContent).join()";
        browser.wait_until(&format!("{cells} == 'Swapped out,Limit kills,60Gi,1'"));
    });
}
