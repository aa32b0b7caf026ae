//! Host processes, which are pods without a container: their cgroups, their users, and what they
//! cannot reach.

use std::{fs, os::unix::process::CommandExt, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{CAN_OPEN, Machine, codes, on_a_machine};
use crate::system::cluster::{is_alive, signal, text, wait_until};

/// A command that works only where the agent can use cgroup controllers: under cgroup v1, or in
/// the root cgroup of v2. Elsewhere in v2 the agent gets none, because it shares its cgroup with
/// the test.
const CGROUP_CONTROLLERS: &str = "grep -qE :memory:|^0::/$ /proc/self/cgroup";

/// Checks that a pod can open only its own GPU, and that none of its processes outlives it.
///
/// The pod starts a daemon that leaves its session, its environment and its parent, and the test
/// then kills the pod's shim, which supervises it. Only the cgroup still ties the daemon to the
/// pod.
fn assert_pod_is_confined_and_fully_stopped(machine: &Machine) {
    machine.add_gpus(3);
    let _agent = machine.agent("--exclude-gpus GPU-2");
    assert_eq!(machine.complete("none", "can /dev/nvidia*"), "nvidiactl");

    let start_daemon =
        "(setsid env -i sh -c 'trap \"\" TERM; echo $$ > out/stray; exec sleep 300' &)";
    let script = format!(
        "can /dev/nvidia*; echo $PPID; grep -m1 $ALLOT_RUN_TOKEN /proc/self/cgroup; \
         {start_daemon}; exec sleep 300"
    );
    machine.submit("w -g 1", &script);
    let output = machine.output("w", 3);
    let daemon = machine.cluster.wait_for_pid_file("out/stray");
    assert_eq!(output[0], "nvidia7 nvidiactl");
    let shim = output[1].parse().unwrap();

    // The pod's cgroup is beneath the test's. Its line has the form `HIERARCHY:CONTROLLERS:PATH`.
    let hierarchy = output[2].split(':').next().unwrap();
    let pod_cgroup = output[2].rsplit(':').next().unwrap();
    let test_cgroup = machine.sh(&format!("grep ^{hierarchy}: /proc/self/cgroup | cut -d: -f3"));
    assert!(pod_cgroup.starts_with(&test_cgroup), "{pod_cgroup}");
    let cgroup_name = pod_cgroup.rsplit('/').next().unwrap();
    let count_cgroups = format!("find /sys/fs/cgroup -name {cgroup_name} 2> /dev/null | wc -l");
    assert_ne!(machine.sh(&count_cgroups), "0");

    signal(shim, Signal::SIGKILL);
    wait_until("the next attempt", || machine.describe("w")["pods"][0]["attempt"] == 2);
    assert!(!is_alive(daemon));
    assert_eq!(machine.sh(&count_cgroups), "0");
}

#[test]
fn with_only_cgroup_v2_a_pod_opens_only_its_gpu_and_leaves_no_process() {
    on_a_machine(&["grep -q cgroup2 /proc/mounts"], |machine| {
        machine.sh("! grep -q ' cgroup ' /proc/mounts || umount --all --types cgroup");
        assert_pod_is_confined_and_fully_stopped(machine);
    });
}

#[test]
fn with_cgroup_v1_if_available_a_pod_opens_only_its_gpu_and_leaves_no_process() {
    on_a_machine(&[], |machine| {
        machine.sh("! grep -q ' cgroup ' /proc/mounts || umount --all --types cgroup2");
        assert_pod_is_confined_and_fully_stopped(machine);
    });
}

#[test]
fn a_memory_limit_kills_with_a_clear_reason_and_a_cpu_limit_throttles() {
    on_a_machine(&[CGROUP_CONTROLLERS], |machine| {
        let cluster = &machine.cluster;
        let _agent = machine.agent("");
        let use_memory =
            |mebibytes| format!("dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1");
        machine.complete("modest --cpu-memory-limit 100Mi", &use_memory(50));

        let (code, message) = machine.fail("greedy --cpu-memory-limit 100Mi", &use_memory(200));
        assert_eq!(code, "out-of-memory", "{message}");
        assert!(message.contains("memory limit of 100Mi"), "{message}");
        let line = Machine::line("waited --wait --cpu-memory-limit 100Mi", &use_memory(200));
        assert!(text(&cluster.run(&line).stderr).contains("allot: out-of-memory"));

        // A limit of 512 bytes is taken for a forgotten unit.
        let (_, message) = cluster.refusal("training submit bytes --cpu-memory-limit 512 -- true");
        assert!(message.contains("512Mi"));

        // A SIGKILL from elsewhere is not blamed on the limit.
        let (code, _) = machine.fail("killed --cpu-memory-limit 100Mi", "kill -9 $$");
        assert_eq!(code, "failed");

        // The script spins until its cgroup has been throttled. It then prints its quota in
        // microseconds, from the file of cgroup v1 or else of v2.
        let script = "cd $(dirname $(grep -l nr_throttled \
                          $(find /sys/fs/cgroup -path \"*$ALLOT_RUN_TOKEN/cpu.stat\" 2> /dev/null)))
                      until grep -q 'nr_throttled [1-9]' cpu.stat; do :; done; \
                          cat cpu.cfs_quota_us 2> /dev/null || cut -d' ' -f1 cpu.max";
        assert_eq!(machine.complete("slowed --cpu-core-limit 0.2", script), "20000");
    });
}

#[test]
fn a_host_process_runs_as_its_submitter_and_gains_no_privileges() {
    on_a_machine(&[], |machine| {
        let cluster = &machine.cluster;
        let token = cluster.ask("node join-token --uses 2");
        let join_flags = token["command"].as_str().unwrap().trim_start_matches("allot agent");
        let flags = format!("{join_flags} --name n --host-processes");
        let agent = machine.start_agent("n", machine.agent_command("n", &flags));
        let agent_pid = agent.process.id();

        // By default a pod has the UID that Allot gave its submitter, and its project's group.
        let uid = cluster.ask("whoami")["runsAsUid"].take();
        let project_gid = cluster.ask("project describe default")["uid"].take();
        let ids = machine.complete("anonymous", "id -u > /dev/stderr; id -G");
        assert_eq!(ids, format!("{uid}\n{project_gid}"));

        // Any user can read a command line, so the join token must not stay in the agent's.
        let command_line = fs::read_to_string(format!("/proc/{agent_pid}/cmdline")).unwrap();
        assert!(!command_line.contains(token["token"].as_str().unwrap()));

        // The script prints whatever it can read of the agent's files, its own privileges, and the
        // files of its cgroup that it can write.
        let script = format!(
            "cat n/identity.json n/pods/*/launch.pb n/pods/*/output.0 /proc/{agent_pid}/environ \
                 2> /dev/null; ls n/pods 2> /dev/null
             grep -e CapEff -e NoNewPrivs /proc/self/status
             for file in $(find /sys/fs/cgroup -path \"*$ALLOT_RUN_TOKEN*\" -type f -writable \
                 2> /dev/null); do echo ${{file##*/}}; done | grep -v event_control || true"
        );
        assert_eq!(machine.complete("nosy", &script), "CapEff:\t0000000000000000\nNoNewPrivs:\t1");

        // A pod that asks for IPC_LOCK gets that capability alone, and the highest memlock limit.
        let script = "grep CapEff /proc/self/status; [ $(ulimit -l) = $(ulimit -Hl) ]";
        let capabilities = machine.complete("locking --capability ipc_lock", script);
        assert_eq!(capabilities, "CapEff:\t0000000000004000");

        // An administrator can set an account's ids, but the submitter cannot choose others.
        let robot = cluster.service_account("ci", "ai-practitioner", "project/default");
        cluster.ask("service-account update ci --uid 4242 --gid 100 --supplemental-groups 5000");
        robot.ask(
            "training submit own --create-home-dir -- sh -c 'id -u; id -G; touch $PWD/a $HOME/b'",
        );
        assert_eq!(machine.finish("own", "Completed")["pods"][0]["uid"], 4242);
        assert_eq!(
            machine.output("own", 2),
            ["4242".to_owned(), format!("100 5000 {project_gid}")]
        );
        let (_, message) = robot.refusal("training submit chosen --run-as-uid 0 -- id");
        assert!(message.contains("runs as its submitter"));

        // The agent refuses a system group, such as `disk`.
        cluster.ask("service-account update ci --supplemental-groups 6");
        robot.ask("training submit disk -- id");
        let failed = machine.finish("disk", "Failed");
        assert!(failed["reason"]["message"].as_str().unwrap().contains("has the id 6"));
    });
}

#[test]
fn an_agent_without_root_says_what_it_cannot_enforce_and_still_runs() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(1);
        machine.enroll("n");
        machine.sh("chown -R 4242 n");
        let mut command = machine.agent_command("n", "--host-processes --container-engine none");
        command.uid(4242).gid(4242);
        let _agent = machine.start_agent("n", command);

        assert_eq!(
            codes(&machine.node()["findings"]),
            ["shared-user", "not-root", "no-limits", "no-device-filter"]
        );
        let log = fs::read_to_string(machine.path("n.log")).unwrap();
        assert!(log.contains("limits cannot be enforced"));
        assert_eq!(machine.complete("w -g 1", "id -u"), "4242");

        // A pod with a memory limit is not placed here, but GPU memory is still watched.
        let limited = machine.submit("limited --cpu-memory-limit 1G", "true");
        assert_eq!(limited["reason"]["code"], "never-fits");
        let script = "echo 9000000000 > driver/gpu0/processes/$$; exec sleep 300";
        let (code, _) = machine.fail("greedy --gpu-memory-request 1G", script);
        assert_eq!(code, "gpu-memory-limit");
    });
}

#[test]
fn in_a_numa_aware_pool_a_pod_that_fits_is_pinned_beside_its_gpu() {
    on_a_machine(&[CGROUP_CONTROLLERS, "taskset --cpu-list 1 true"], |machine| {
        // The GPU's NUMA node has only core 1, and about 1G of memory.
        machine.add_gpus(1);
        machine.add_pci_device(1, "switch", 0);
        machine.sh("cd /sys/devices/system/node; mkdir node0; echo 1 > node0/cpulist; \
                    echo 'Node 0 MemTotal: 1000000 kB' > node0/meminfo");
        let _agent = machine.agent("");
        let allowed_cores = |workload: &str| {
            machine.complete(workload, "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status")
        };
        assert_ne!(allowed_cores("unaware -g 1"), "1");

        machine.cluster.apply("{kind: NodePool, name: default, numaAware: true}");
        assert_eq!(allowed_cores("pinned -g 1"), "1");
        assert_ne!(allowed_cores("many-cores -g 1 --cpu-core-request 1.5"), "1");
        assert_ne!(allowed_cores("much-memory -g 1 --cpu-memory-request 1.5G"), "1");
    });
}

/// Processes on different nodes of an NVLink domain can share GPU memory if they can open the same
/// IMEX channel, so two gangs must never have the same one.
#[test]
fn each_gang_in_an_nvlink_domain_has_an_imex_channel_of_its_own_on_all_its_nodes() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(6);
        for index in 0..6 {
            machine.set(&format!("gpu{index}/clique"), 1);
        }
        machine.sh("mkdir /dev/nvidia-caps-imex-channels; for n in 0 1 2; \
                    do mknod -m 666 /dev/nvidia-caps-imex-channels/channel$n c 241 $n; done");
        let _agents = [
            machine.agent_named("a", "--exclude-gpus 0,1,2"),
            machine.agent_named("b", "--exclude-gpus 3,4,5"),
        ];
        machine.cluster.apply("{kind: NodePool, name: default, placement: {gpu: spread}}");

        // Starts a gang of two pods, and returns the channel and the node of each.
        let print_channels = "can /dev/nvidia-caps-imex-channels/*";
        let start_gang = |name: &str| {
            let script = format!("{CAN_OPEN}; {print_channels}; echo $ALLOT_NODE; exec sleep 300");
            let spec = json!({
                "command": ["sh", "-c", script],
                "numWorkers": 2,
                "compute": {"gpuDevicesRequest": 1, "cpuCoreRequest": 0.01},
            });
            let manifest =
                json!({"kind": "Distributed", "name": name, "project": "default", "spec": spec});
            machine.cluster.apply(&manifest.to_string());
            [0, 1].map(|pod| machine.output(&format!("{name} --pod {pod}"), 2).join(" on "))
        };
        assert_eq!(start_gang("first"), ["channel1 on a", "channel1 on b"]);
        assert_eq!(start_gang("second"), ["channel2 on a", "channel2 on b"]);
        assert_eq!(machine.complete("alone -g 1", print_channels), "");

        // A channel is reused once its gang has stopped.
        machine.suspend("first");
        assert_eq!(start_gang("third"), ["channel1 on a", "channel1 on b"]);
    });
}

#[test]
fn a_pod_does_not_inherit_the_signals_that_its_agent_ignores() {
    on_a_machine(&[], |machine| {
        machine.enroll("n");
        let agent_command = machine.agent_command("n", "--host-processes --exclude-gpus all");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", "trap '' HUP QUIT USR1; exec \"$@\"", "sh"])
            .arg(agent_command.get_program())
            .args(agent_command.get_args())
            .current_dir(machine.path(""));
        let _agent = machine.start_agent("n", shell);

        let line = machine.complete("w", "grep SigIgn /proc/$$/status");
        let ignored_signals = u64::from_str_radix(line.split('\t').nth(1).unwrap(), 16).unwrap();
        // The lowest 31 bits are the standard signals, and the others are real-time signals.
        assert_eq!(ignored_signals & 0x7fff_ffff, 0);
    });
}
