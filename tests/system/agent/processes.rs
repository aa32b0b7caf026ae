//! Host processes: their cgroups, their users, and what they cannot reach.

use std::{fs, os::unix::process::CommandExt};

use nix::sys::signal::Signal;
use serde_json::json;

use super::machine::{Machine, codes, on_a_machine};
use crate::system::cluster::{is_alive, signal, text, wait_until};

/// In cgroup v2 an agent that shares its cgroup with the test has no controllers, unless that is the root.
const CONTROLLERS: &str = "grep -qE :memory:|^0::/$ /proc/self/cgroup";

/// A daemon that has left its session, its environment and its parent behind, and then its shim is killed too.
fn assert_confined_and_wholly_ended(machine: &Machine) {
    machine.add_gpus(3);
    let _agent = machine.agent("--exclude-gpus GPU-2");
    assert_eq!(machine.complete("none", "can /dev/nvidia*"), "nvidiactl");
    let stray = "(setsid env -i sh -c 'trap \"\" TERM; echo $$ > out/stray; exec sleep 300' &)";
    machine.submit(
        "w -g 1",
        &format!("can /dev/nvidia*; echo $PPID; grep -m1 $ALLOT_RUN_TOKEN /proc/self/cgroup; {stray}; exec sleep 300"),
    );
    let (output, stray) = (machine.output("w", 3), machine.cluster.pid_in("out/stray"));
    assert_eq!(output[0], "nvidia7 nvidiactl");
    let cgroup = output[2].rsplit(':').next().unwrap();
    assert!(
        cgroup.starts_with(&machine.sh(&format!(
            "grep ^{}: /proc/self/cgroup | cut -d: -f3",
            output[2].split(':').next().unwrap()
        ))),
        "{cgroup}"
    );
    let count = || {
        machine.sh(&format!(
            "find /sys/fs/cgroup -name {} 2> /dev/null | wc -l",
            cgroup.rsplit('/').next().unwrap()
        ))
    };
    assert_ne!(count(), "0");

    signal(output[1].parse().unwrap(), Signal::SIGKILL);
    wait_until("the next attempt", || {
        machine.cluster.ask("workload describe w")["pods"][0]["attempt"] == 2
    });
    assert!(!is_alive(stray));
    assert_eq!(count(), "0");
}

#[test]
fn with_only_cgroup_v2_a_pod_opens_only_its_gpu_and_leaves_no_process() {
    on_a_machine(&["grep -q cgroup2 /proc/mounts"], |machine| {
        machine.sh("! grep -q ' cgroup ' /proc/mounts || umount --all --types cgroup");
        assert_confined_and_wholly_ended(machine);
    });
}

#[test]
fn with_the_machines_first_kind_of_cgroup_a_pod_opens_only_its_gpu_and_leaves_no_process() {
    on_a_machine(&[], |machine| {
        machine.sh("! grep -q ' cgroup ' /proc/mounts || umount --all --types cgroup2");
        assert_confined_and_wholly_ended(machine);
    });
}

#[test]
fn limits_slow_and_kill_and_the_reason_says_so() {
    on_a_machine(&[CONTROLLERS], |machine| {
        let _agent = machine.agent("");
        let hog = |mebibytes| format!("dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1");
        machine.complete("modest --cpu-memory-limit 100Mi", &hog(50));
        let (code, message) = machine.fail("greedy --cpu-memory-limit 100Mi", &hog(200));
        assert!(code == "out-of-memory" && message.contains("memory limit of 100Mi"), "{message}");
        let waited = machine
            .cluster
            .run(&Machine::line("waited --wait --cpu-memory-limit 100Mi", &hog(200)));
        assert!(text(&waited.stderr).contains("allot: out-of-memory"));
        assert!(
            machine
                .cluster
                .refusal("training submit bytes --cpu-memory-limit 512 -- true")
                .1
                .contains("512Mi")
        );
        assert_eq!(machine.fail("killed --cpu-memory-limit 100Mi", "kill -9 $$").0, "failed");

        let script = "cd $(dirname $(grep -l nr_throttled $(find /sys/fs/cgroup -path \"*$ALLOT_RUN_TOKEN/cpu.stat\" 2> /dev/null)))
                      until grep -q 'nr_throttled [1-9]' cpu.stat; do :; done; cat cpu.cfs_quota_us 2> /dev/null || cut -d' ' -f1 cpu.max";
        assert_eq!(machine.complete("slowed --cpu-core-limit 0.2", script), "20000");
    });
}

#[test]
fn a_host_process_runs_as_its_submitter_and_gains_nothing() {
    on_a_machine(&[], |machine| {
        let cluster = &machine.cluster;
        let token = cluster.ask("node join-token --uses 2");
        let line = format!(
            "{} --name n --host-processes",
            token["command"].as_str().unwrap().trim_start_matches("allot agent")
        );
        let agent = machine.start_agent("n", machine.agent_command("n", &line));
        let uid = cluster.ask("whoami")["runsAsUid"].take();
        let gid = cluster.ask("project describe default")["uid"].take();
        assert_eq!(
            machine.complete("anonymous", "id -u > /dev/stderr; id -G"),
            format!("{uid}\n{gid}")
        );

        let script = format!(
            "cat n/identity.json n/pods/*/launch.pb n/pods/*/output.0 /proc/{0}/environ 2> /dev/null; ls n/pods 2> /dev/null
             grep -e CapEff -e NoNewPrivs /proc/self/status
             for file in $(find /sys/fs/cgroup -path \"*$ALLOT_RUN_TOKEN*\" -type f -writable 2> /dev/null); do echo ${{file##*/}}; done | grep -v event_control || true",
            agent.process.id(),
        );
        let command_line =
            std::fs::read_to_string(format!("/proc/{}/cmdline", agent.process.id())).unwrap();
        assert!(!command_line.contains(token["token"].as_str().unwrap()));
        assert_eq!(machine.complete("nosy", &script), "CapEff:\t0000000000000000\nNoNewPrivs:\t1");
        let locking = machine.complete(
            "locking --capability ipc_lock",
            "grep CapEff /proc/self/status; [ $(ulimit -l) = $(ulimit -Hl) ]",
        );
        assert_eq!(locking, "CapEff:\t0000000000004000");

        let robot = cluster.robot("ci", "ai-practitioner", "project/default");
        cluster.ask("service-account update ci --uid 4242 --gid 100 --supplemental-groups 5000");
        robot.ask(
            "training submit own --create-home-dir -- sh -c 'id -u; id -G; touch $PWD/a $HOME/b'",
        );
        assert_eq!(machine.finish("own", "Completed")["pods"][0]["uid"], 4242);
        assert_eq!(machine.output("own", 2), ["4242".to_owned(), format!("100 5000 {gid}")]);
        assert!(
            robot
                .refusal("training submit chosen --run-as-uid 0 -- id")
                .1
                .contains("runs as its submitter")
        );

        cluster.ask("service-account update ci --supplemental-groups 6");
        robot.ask("training submit disk -- id");
        assert!(
            machine.finish("disk", "Failed")["reason"]["message"]
                .as_str()
                .unwrap()
                .contains("has the id 6")
        );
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
        assert!(
            fs::read_to_string(machine.path("n.log"))
                .unwrap()
                .contains("limits cannot be enforced")
        );
        assert_eq!(machine.complete("w -g 1", "id -u"), "4242");
        assert_eq!(
            machine.submit("limited --cpu-memory-limit 1G", "true")["reason"]["code"],
            "never-fits"
        );
        let greedy = "echo 9000000000 > driver/gpu0/processes/$$; exec sleep 300";
        assert_eq!(machine.fail("greedy --gpu-memory-request 1G", greedy).0, "gpu-memory-limit");
    });
}

#[test]
fn in_a_numa_aware_pool_a_pod_that_fits_is_pinned_beside_its_gpu() {
    on_a_machine(&[CONTROLLERS, "taskset --cpu-list 1 true"], |machine| {
        machine.add_gpus(1);
        machine.add_pci_device(1, "switch", 0);
        machine.sh("cd /sys/devices/system/node; mkdir node0; echo 1 > node0/cpulist; echo 'Node 0 MemTotal: 1000000 kB' > node0/meminfo");
        let _agent = machine.agent("");
        let cores = |workload: &str| {
            machine.complete(workload, "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status")
        };
        assert_ne!(cores("unaware -g 1"), "1");
        machine.cluster.apply("{kind: NodePool, name: default, numaAware: true}");
        assert_eq!(cores("pinned -g 1"), "1");
        assert_ne!(cores("many-cores -g 1 --cpu-core-request 1.5"), "1");
        assert_ne!(cores("much-memory -g 1 --cpu-memory-request 1.5G"), "1");
    });
}

#[test]
fn each_gang_in_an_nvlink_domain_has_an_imex_channel_of_its_own_on_all_its_nodes() {
    on_a_machine(&[], |machine| {
        machine.add_gpus(6);
        (0..6).for_each(|index| machine.set(&format!("gpu{index}/clique"), 1));
        machine.sh("mkdir /dev/nvidia-caps-imex-channels; for n in 0 1 2; do mknod -m 666 /dev/nvidia-caps-imex-channels/channel$n c 241 $n; done");
        let _agents = [
            machine.agent_named("a", "--exclude-gpus 0,1,2"),
            machine.agent_named("b", "--exclude-gpus 3,4,5"),
        ];
        machine.cluster.apply("{kind: NodePool, name: default, placement: {gpu: spread}}");
        let script = "can /dev/nvidia-caps-imex-channels/*";
        let channels = |name: &str| {
            let command = [
                "sh",
                "-c",
                &format!(
                    "{}; {script}; echo $ALLOT_NODE; exec sleep 300",
                    super::machine::CAN_OPEN
                ),
            ]
            .map(String::from);
            let spec = json!({"command": command, "numWorkers": 2, "compute": {"gpuDevicesRequest": 1, "cpuCoreRequest": 0.01}});
            machine.cluster.apply(
                &json!({"kind": "Distributed", "name": name, "project": "default", "spec": spec})
                    .to_string(),
            );
            [0, 1].map(|pod| machine.output(&format!("{name} --pod {pod}"), 2).join(" on "))
        };
        assert_eq!(channels("first"), ["channel1 on a", "channel1 on b"]);
        assert_eq!(channels("second"), ["channel2 on a", "channel2 on b"]);
        assert_eq!(machine.complete("alone -g 1", script), "");
        machine.cluster.ask("workload suspend first");
        machine.cluster.reach("Stopped", "first");
        assert_eq!(channels("third"), ["channel1 on a", "channel1 on b"]);
    });
}

#[test]
fn a_pod_heeds_the_signals_that_its_agent_was_told_to_ignore() {
    on_a_machine(&[], |machine| {
        machine.enroll("n");
        let inner = machine.agent_command("n", "--host-processes --exclude-gpus all");
        let mut command = std::process::Command::new("sh");
        command
            .args(["-c", "trap '' HUP QUIT USR1; exec \"$@\"", "sh"])
            .arg(inner.get_program())
            .args(inner.get_args());
        command.current_dir(machine.path(""));
        let _agent = machine.start_agent("n", command);
        let ignored = machine.complete("w", "grep SigIgn /proc/$$/status");
        assert_eq!(
            u64::from_str_radix(ignored.split('\t').nth(1).unwrap(), 16).unwrap() & 0x7fff_ffff,
            0
        );
    });
}
