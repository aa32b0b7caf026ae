//! What happens when a node runs out of disk space or memory.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use super::machine::{Agent, Machine, NO_GPUS_OR_CONTAINERS, on_a_machine, wrap_command};
use crate::system::cluster::{column, wait_until};

/// Starts the node `n`, with its folder on a file system of 32Mi.
fn agent_with_small_disk(machine: &Machine) -> Agent<'_> {
    machine.sh("mkdir n; mount -t tmpfs -o size=32m none n");
    machine.agent(NO_GPUS_OR_CONTAINERS)
}

/// Submits a script that runs in the pod's default working directory, which is on the small disk.
fn submit(machine: &Machine, name: &str, script: &str) {
    let script = shlex::try_quote(script).unwrap();
    let line = format!("training submit {name} --cpu-core-request 0.01 -- sh -c {script}");
    machine.cluster.ask(&line);
}

#[test]
fn a_job_that_fills_the_disk_is_ended_and_loses_only_its_newest_file() {
    on_a_machine(&[], |machine| {
        let _agent = agent_with_small_disk(machine);
        submit(machine, "earlier", "head -c 3000000 /dev/zero > model");
        machine.finish("earlier", "Completed");
        machine.submit("good", "until [ -e go ]; do sleep 0.1; done");
        machine.cluster.wait_for_phase("Running", "good");

        // The outcome is the same whether the job exits after the failed write or keeps running.
        for (name, ending) in [("exits", "exit 1"), ("stays", "exec sleep 600")] {
            let script = format!(
                "head -c 2000000 /dev/zero > sound; sleep 0.1; cat /dev/zero > torn; {ending}"
            );
            submit(machine, name, &script);
            let reason = machine.finish(name, "Failed")["reason"].take();
            assert_eq!(reason["code"], "disk-full", "{reason}");
            let message = reason["message"].as_str().unwrap();
            assert!(message.ends_with("the node deleted torn"), "{reason}");
            machine.cluster.print(&format!("cp {name}:sound ."));
        }

        // Running jobs, earlier results and later jobs are unharmed.
        machine.cluster.touch("go");
        machine.finish("good", "Completed");
        machine.cluster.print("cp earlier:model .");
        assert_eq!(machine.complete("next", "echo fine"), "fine");
    });
}

#[test]
fn a_job_ends_on_a_disk_that_stays_full_and_says_what_output_it_lost() {
    on_a_machine(&[], |machine| {
        let _agent = agent_with_small_disk(machine);
        machine.submit("w", "until [ -e go ]; do sleep 0.1; done; seq 100000");
        machine.cluster.wait_for_phase("Running", "w");

        // `cat` fails once the disk is full, and only then does the job print.
        machine.sh("cat /dev/zero > n/other 2> /dev/null || touch go");
        machine.finish("w", "Completed");
        let gaps = machine.cluster.ask("workload logs w")["gaps"].take();
        let message = gaps[0]["message"].as_str().unwrap();
        assert!(message.contains("no room for its last 588895 bytes"), "{gaps}");
    });
}

#[test]
fn the_oldest_results_are_deleted_to_free_space_and_the_history_says_so() {
    on_a_machine(&[], |machine| {
        let _agent = agent_with_small_disk(machine);
        // The oldest files belong to a suspended workload, which still needs them.
        submit(machine, "paused", "head -c 6000000 /dev/zero > model; echo saved; exec sleep 600");
        machine.output("paused", 1);
        machine.suspend("paused");
        for name in ["older", "newer"] {
            submit(machine, name, "head -c 6000000 /dev/zero > model");
            machine.finish(name, "Completed");
        }

        machine.sh("head -c 13000000 /dev/zero > n/other");
        wait_until("a deletion", || machine.sh("find n/files -name model | wc -l") == "2");

        let history = machine.cluster.ask("history --entity-type workload");
        let entries = history.as_array().unwrap();
        let deletions: Value =
            entries.iter().filter(|entry| entry["type"] == "results-deleted").cloned().collect();
        assert_eq!(column(&deletions, "entityName"), ["older"]);
        let message = deletions[0]["message"].as_str().unwrap();
        assert!(message.ends_with("its disk was nearly full"), "{deletions}");
        for name in ["paused", "newer"] {
            machine.cluster.print(&format!("cp {name}:model ."));
        }
    });
}

/// A cgroup v1 memory cgroup beneath the test's own cgroup. Its limit stands for a node's total
/// memory.
struct MemoryCgroup {
    folder: PathBuf,
}

impl MemoryCgroup {
    fn create(limit_bytes: u64) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (_, parent) = memberships.lines().find_map(|line| line.split_once(":memory:")).unwrap();
        let folder =
            PathBuf::from(format!("/sys/fs/cgroup/memory{parent}/small-{}", uuid::Uuid::now_v7()));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("memory.limit_in_bytes"), limit_bytes.to_string()).unwrap();
        fs::write(folder.join("memory.swappiness"), "0").unwrap();
        Self { folder }
    }

    /// Returns a command that runs `inner` in this cgroup.
    fn wrap(&self, inner: &Command) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", "echo $$ > \"$0\"/cgroup.procs; exec \"$@\""]).arg(&self.folder);
        wrap_command(shell, inner)
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        wait_until("the cgroup to empty", || fs::remove_dir(&self.folder).is_ok());
    }
}

#[test]
fn the_pod_that_is_furthest_over_its_request_is_killed_for_memory() {
    on_a_machine(&["test -e /sys/fs/cgroup/memory/memory.limit_in_bytes", "perl -v"], |machine| {
        let cgroup = MemoryCgroup::create(1 << 30);
        machine.enroll("n");
        let command =
            machine.agent_command("n", &format!("--host-processes {NO_GPUS_OR_CONTAINERS}"));
        let _agent = machine.start_agent("n", cgroup.wrap(&command));
        let use_memory = |mebibytes: u32| {
            format!(
                "exec perl -e 'vec($x, {mebibytes} << 20, 8) = 1; \
                 $| = 1; print \"held\\n\"; sleep 600'"
            )
        };

        // By size alone the kernel would kill this process, but it is within its request.
        machine.submit("large --cpu-memory-request 700Mi", &use_memory(600));
        machine.output("large", 1);

        let (code, message) = machine.fail("greedy --cpu-memory-request 50Mi", &use_memory(500));
        assert_eq!(code, "out-of-memory", "{message}");
        assert_eq!(machine.describe("large")["phase"], "Running");
    });
}
