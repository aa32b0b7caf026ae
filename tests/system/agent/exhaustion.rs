//! A node that runs out of disk or of memory.

use std::{fs, path::PathBuf, process::Command};

use super::machine::{Agent, Machine, on_a_machine};
use crate::system::cluster::{column, wait_until};

const PLAIN: &str = "--exclude-gpus all --container-engine none";

fn agent_with_small_disk(machine: &Machine) -> Agent<'_> {
    machine.sh("mkdir n; mount -t tmpfs -o size=32m none n");
    machine.agent(PLAIN)
}

/// It runs in its default working directory.
fn submit(machine: &Machine, name: &str, script: &str) {
    let script = shlex::try_quote(script).unwrap();
    machine
        .cluster
        .ask(&format!("training submit {name} --cpu-core-request 0.01 -- sh -c {script}"));
}

#[test]
fn a_job_that_fills_the_disk_is_ended_and_loses_only_its_newest_file() {
    on_a_machine(&[], |machine| {
        let _agent = agent_with_small_disk(machine);
        submit(machine, "earlier", "head -c 3000000 /dev/zero > model");
        machine.finish("earlier", "Completed");
        machine.submit("good", "until [ -e go ]; do sleep 0.1; done");
        machine.cluster.reach("Running", "good");

        for (name, then) in [("exits", "exit 1"), ("stays", "exec sleep 600")] {
            submit(
                machine,
                name,
                &format!(
                    "head -c 2000000 /dev/zero > sound; sleep 0.1; cat /dev/zero > torn; {then}"
                ),
            );
            let reason = machine.finish(name, "Failed")["reason"].take();
            assert_eq!(reason["code"], "disk-full", "{reason}");
            assert!(
                reason["message"].as_str().unwrap().ends_with("the node deleted torn"),
                "{reason}"
            );
            machine.cluster.print(&format!("cp {name}:sound ."));
        }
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
        machine.cluster.reach("Running", "w");
        machine.sh("cat /dev/zero > n/other 2> /dev/null || touch go");
        machine.finish("w", "Completed");
        let gaps = machine.cluster.ask("workload logs w")["gaps"].take();
        assert!(
            gaps[0]["message"].as_str().unwrap().contains("no room for its last 588895 bytes"),
            "{gaps}"
        );
    });
}

#[test]
fn the_oldest_results_make_room_and_the_history_says_so() {
    on_a_machine(&[], |machine| {
        let _agent = agent_with_small_disk(machine);
        submit(machine, "paused", "head -c 6000000 /dev/zero > model; echo saved; exec sleep 600");
        machine.output("paused", 1);
        machine.cluster.ask("workload suspend paused");
        machine.cluster.reach("Stopped", "paused");
        for name in ["older", "newer"] {
            submit(machine, name, "head -c 6000000 /dev/zero > model");
            machine.finish(name, "Completed");
        }
        machine.sh("head -c 13000000 /dev/zero > n/other");
        wait_until("room", || machine.sh("find n/files -name model | wc -l") == "2");

        let history = machine.cluster.ask("history --entity-type workload");
        let deletions: Vec<_> = history
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["type"] == "results-deleted")
            .cloned()
            .collect();
        assert_eq!(column(&deletions.clone().into(), "entityName"), ["older"]);
        assert!(
            deletions[0]["message"].as_str().unwrap().ends_with("its disk was nearly full"),
            "{deletions:?}"
        );
        for name in ["paused", "newer"] {
            machine.cluster.print(&format!("cp {name}:model ."));
        }
    });
}

/// A memory cgroup of version 1, beneath the test's own.
struct SmallMemory(PathBuf);

impl SmallMemory {
    fn create(bytes: u64) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let parent = memberships.lines().find_map(|line| line.split_once(":memory:")).unwrap().1;
        let folder =
            PathBuf::from(format!("/sys/fs/cgroup/memory{parent}/small-{}", uuid::Uuid::now_v7()));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("memory.limit_in_bytes"), bytes.to_string()).unwrap();
        fs::write(folder.join("memory.swappiness"), "0").unwrap();
        Self(folder)
    }

    fn around(&self, inner: &Command) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", "echo $$ > \"$0\"/cgroup.procs; exec \"$@\""]).arg(&self.0);
        command
            .arg(inner.get_program())
            .args(inner.get_args())
            .current_dir(inner.get_current_dir().unwrap());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }
}

impl Drop for SmallMemory {
    fn drop(&mut self) {
        wait_until("the cgroup to empty", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
fn the_pod_that_is_furthest_over_its_request_is_killed_for_memory() {
    on_a_machine(&["test -e /sys/fs/cgroup/memory/memory.limit_in_bytes", "perl -v"], |machine| {
        let memory = SmallMemory::create(1 << 30);
        machine.enroll("n");
        let command = machine.agent_command("n", &format!("--host-processes {PLAIN}"));
        let _agent = machine.start_agent("n", memory.around(&command));
        let hold = |mebibytes: u32| {
            format!(
                "perl -e 'vec($x, {mebibytes} << 20, 8) = 1; $| = 1; print \"held\\n\"; sleep 600'"
            )
        };
        // The largest process by far, but within its request.
        machine.submit("large --cpu-memory-request 700Mi", &format!("exec {}", hold(600)));
        machine.output("large", 1);
        let reason =
            machine.fail("greedy --cpu-memory-request 50Mi", &format!("exec {}", hold(500)));
        assert_eq!(reason.0, "out-of-memory", "{reason:?}");
        assert_eq!(machine.cluster.ask("workload describe large")["phase"], "Running");
    });
}
