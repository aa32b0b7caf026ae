//! Swap: pods that do not fit a GPU together take turns, and the agent moves the GPU memory of
//! those that wait to host memory.
//!
//! The CUDA stand-in refuses to allocate more than its GPU's 80Gi. Two pods can therefore each hold
//! 60Gi only if one of them has really been swapped out.

use super::{cuda, running_pod, wait_for_measure, with_cuda};
use crate::system::{
    agent::machine::{GIB, Machine},
    browser::{self, Browser},
    cluster::wait_until,
    console::sign_in_as_admin,
    notifications::metrics,
    tools::can_run,
};

/// The flags of a pod that requests a quarter of a GPU, and may use all of it.
const BURSTABLE: &str = "--gpu-portion-request 0.25 --gpu-portion-limit 1";

/// Runs `test` in a pool that may use `budget` of each node's host memory for swap.
fn with_swap(gpu_count: u32, budget: &str, test: impl FnOnce(&Machine) + Send) {
    with_cuda(gpu_count, &format!("swap: {{cpuMemory: {budget}}}"), &[], |machine| {
        // A node supports swap only if it has that much memory, so this one claims about 1 TB.
        machine.sh("sed 's/^MemTotal:.*/MemTotal: 1000000000 kB/' /proc/meminfo > meminfo; \
                    mount --bind meminfo /proc/meminfo");
        test(machine);
    });
}

/// Lists the GPU of each process that is swapped out, such as `gpu0 gpu1`.
fn gpus_of_swapped_processes(machine: &Machine) -> String {
    machine.sh("cd driver; find gpu*/swapped -type f | cut -d / -f 1 | xargs")
}

#[test]
fn two_pods_that_together_exceed_the_gpu_take_turns_and_both_finish() {
    with_swap(1, "200Gi", |machine| {
        let _agent = machine.agent("");
        let script = cuda("info alloc=60 fill kernels=10 check");
        for name in ["one", "two"] {
            machine.submit(&format!("{name} {BURSTABLE}"), &script);
        }
        for name in ["one", "two"] {
            assert_eq!(machine.finish(name, "Completed")["pods"][0]["attempt"], 1);
            assert_eq!(machine.output(name, 1), ["78/78 ok kept"]);
        }

        // With only two turns, one pod would simply have run after the other.
        let turns = machine.sh("cut -d ' ' -f 1 driver/gpu0/kernels | uniq | wc -l");
        assert!(turns.parse::<u32>().unwrap() >= 3, "{turns}");
        wait_for_measure(machine, "nodes", "gpu-memory-swapped-total-bytes", |bytes| {
            bytes >= (120 * GIB) as f64
        });
    });
}

#[test]
fn an_idle_pod_is_swapped_out_of_all_its_gpus_and_back_at_its_next_call_even_after_a_restart() {
    with_swap(2, "200Gi", |machine| {
        let mut agent = machine.agent("");
        let on_first_gpu = cuda("alloc=50 say await=never");
        let on_second_gpu = cuda("device=1 alloc=30 fill say await=out/wake check say await=never");
        let notebook = format!(
            "notebook --priority high --preemptibility preemptible --gpu-devices-request 2 \
             {BURSTABLE}"
        );
        machine.submit(&notebook, &format!("{on_first_gpu} & {on_second_gpu}"));
        machine.output("notebook", 2);

        // The job needs one GPU, and the notebook is swapped out of both. The driver times out at
        // the first try to lock a process, so the agent has to try again.
        machine.set("busy-Lock", "");
        machine.submit(&format!("job {BURSTABLE}"), &cuda("alloc=70 say kernels"));
        assert_eq!(machine.output("job", 1), ["ok"]);
        assert_eq!(gpus_of_swapped_processes(machine), "gpu0 gpu1");
        wait_for_measure(machine, "workloads notebook", "gpu-memory-swapped-bytes", |bytes| {
            bytes == (80 * GIB) as f64
        });
        assert!(metrics(&machine.cluster).contains("allot_node_gpu_memory_swapped_bytes{"));

        // The notebook wakes while the agent is down, and the next agent swaps it back in.
        agent.kill();
        machine.cluster.touch("out/wake");
        agent.restart();
        assert_eq!(machine.output("notebook", 3)[2], "kept");
        for name in ["notebook", "job"] {
            assert_eq!(running_pod(machine, name)["attempt"], 1);
        }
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

        for (fault, expected_message) in [
            ("fail-Lock", "swapped out: cuCheckpointProcessLock gave"),
            ("hang-Checkpoint", "swapped out: the driver took more than 3 s"),
            ("fail-Restore", "swapped back: cuCheckpointProcessRestore gave"),
            ("hang-Unlock", "swapped back: the driver took more than 3 s"),
        ] {
            // The first attempt never ends by itself, and the second completes at once.
            let name = fault.to_lowercase();
            let first_attempt = cuda(&format!("alloc=60 say await=out/{name} check await=never"));
            let script = format!("[ $ALLOT_ATTEMPT = 2 ] || exec {first_attempt}");
            machine.submit(&format!("{name} {BURSTABLE}"), &script);
            machine.output(&name, 1);

            // A second pod causes the first to be swapped out. Waking the first swaps it back in.
            machine.set(fault, "");
            let neighbour = format!("beside-{name} {BURSTABLE}");
            assert_eq!(machine.complete(&neighbour, &cuda("alloc=60")), "ok");
            machine.cluster.touch(&format!("out/{name}"));

            machine.finish(&name, "Completed");
            let history = machine.cluster.print(&format!("history --entity-name {name} -o json"));
            assert!(history.contains(expected_message), "{history}");
        }
        assert_eq!(running_pod(machine, "bystander")["attempt"], 1);
    });
}

#[test]
fn a_full_swap_budget_refuses_memory_above_a_request_and_evicts_a_borrower_for_memory_within_one() {
    with_swap(1, "80Gi", |machine| {
        let _agent = machine.agent("");
        let script = format!("[ $ALLOT_ATTEMPT = 2 ] || exec {}", cuda("alloc=70 say await=never"));
        machine.submit(&format!("borrower {BURSTABLE}"), &script);
        machine.output("borrower", 1);

        // Neither allocation fits the budget, but the second is within the pod's request.
        let output = machine.complete(&format!("owner {BURSTABLE}"), &cuda("alloc=30 alloc=15"));
        assert_eq!(output, "refused ok");

        machine.finish("borrower", "Completed");
        let history = machine.cluster.print("history --entity-name borrower -o json");
        assert!(history.contains("swap.cpuMemory is used up"));
        wait_until("nothing to be swapped", || gpus_of_swapped_processes(machine).is_empty());
    });
}

#[test]
fn unswappable_memory_is_refused_or_held_to_the_request_and_freed_memory_returns_to_the_budget() {
    with_swap(1, "80Gi", |machine| {
        let _agent = machine.agent("");

        // A process without the hook library, which intercepts CUDA calls, cannot be swapped, so
        // its request is its limit.
        let script = format!("LD_PRELOAD=libm.so.6 exec {}", cuda("alloc=30 await=never"));
        let (code, message) = machine.fail(&format!("own-preload {BURSTABLE}"), &script);
        assert_eq!(code, "gpu-memory-limit", "{message}");
        assert!(message.contains("limit of 19.5Gi"), "{message}");

        // Managed memory cannot be swapped either, so it is refused.
        let script = cuda("managed=1 alloc=10 alloc=60 free say await=never");
        machine.submit(&format!("first {BURSTABLE}"), &script);
        assert_eq!(machine.output("first", 1), ["unsupported ok ok"]);

        // The first pod has freed 60Gi and kept 10Gi, which leaves 70Gi of the budget.
        let output = machine.complete(&format!("second {BURSTABLE}"), &cuda("alloc=68 alloc=5"));
        assert_eq!(output, "ok refused");
    });
}

#[test]
fn the_console_shows_kills_and_what_is_swapped_out() {
    if !can_run("the console", &[browser::NEEDS]) {
        return;
    }
    with_swap(1, "200Gi", |machine| {
        // One pod is killed for its memory, and one is swapped out.
        let _agent = machine.agent("");
        let script = format!("LD_PRELOAD= exec {}", cuda("alloc=30 await=never"));
        machine.fail("sly --gpu-portion-request 0.25", &script);
        for name in ["first", "second"] {
            machine.submit(&format!("{name} {BURSTABLE}"), &cuda("alloc=60 say await=never"));
            machine.output(name, 1);
        }

        let browser = Browser::start();
        sign_in_as_admin(&machine.cluster, &browser);
        browser.open(&format!("{}/nodes/n", machine.cluster.url()));
        let last_two_columns = "[...document.querySelectorAll('main tr > :nth-last-child(-n+2)')]\
                                .map(cell => cell.textContent).join()";
        browser.wait_until(&format!("{last_two_columns} == 'Swapped out,Limit kills,60Gi,1'"));
    });
}
