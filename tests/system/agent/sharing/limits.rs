//! The hook library refuses what is beyond a pod's limit.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{PYTHON, cuda, measure, pod, uuid, with_cuda};
use crate::system::{
    agent::machine::{GIB, IMAGE, Machine, PODMAN},
    cluster::{is_alive, signal, wait_until},
    notifications::metrics,
    tools::{all_work, python_packages},
};

const POOL: &str = "cooperativeLimits: true";

/// Makes `libNAME.so`.
fn compile(machine: &Machine, name: &str, source: &str) {
    let (file, mut rustc) =
        (format!("{name}.rs"), Command::new(Path::new(env!("CARGO")).with_file_name("rustc")));
    fs::write(machine.path(&file), source).unwrap();
    assert!(
        rustc
            .args([&file, "--edition=2024", "--crate-type=cdylib"])
            .current_dir(machine.path(""))
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn every_way_of_finding_the_driver_and_of_allocating_meets_the_limit() {
    with_cuda(1, POOL, &[], |machine| {
        let _agent = machine.agent("");
        let kinds = ["alloc", "managed", "pitched", "async", "pooled", "array", "mapped"];
        let steps = kinds.map(|kind| format!("{kind}=15 {kind}=6 info free info say")).join(" ");
        let script = format!(
            "for way in linked dlsym runtime; do {PYTHON} cuda.py $way {steps} | grep .; done"
        );
        let output = machine.complete("all --gpu-portion-request 0.25", &script);
        assert_eq!(output.lines().collect::<Vec<_>>(), ["ok refused 5/20 20/20"; 21]);

        let run = |name: &str, steps| {
            machine.complete(
                &format!("{name} --gpu-memory-request 10Gi --gpu-memory-limit 20Gi"),
                &cuda(steps),
            )
        };
        assert_eq!(run("whole", "alloc=20 alloc=1 nvml free nvml"), "ok refused 0/20 20/20");
        assert_eq!(run("reset", "alloc=8 mapped=4 reset info"), "ok ok 16/20");
        assert_eq!(run("released", "device=0 alloc=8 release info release info"), "ok 12/20 20/20");
        // The driver's own answers: an invalid value, and not supported.
        assert_eq!(run("unknown", "free-unknown old-alloc"), "1 801");
        assert_eq!(machine.complete("no-fraction -g 1", "echo \"[$LD_PRELOAD]\""), "[]");
    });
}

#[test]
fn a_pods_processes_count_together_on_each_gpu_and_one_that_is_killed_gives_its_share_back() {
    with_cuda(2, POOL, &[], |machine| {
        let mut agent = machine.agent("");
        let script = format!(
            "{} & {} & until [ -e out/both ]; do sleep 0.05; done; CUDA_VISIBLE_DEVICES={},{} {}",
            cuda("alloc=12 fork pid say await=never"),
            cuda("await=out/first alloc=4 say await=never"),
            uuid(1),
            uuid(0),
            cuda("info device=1 info alloc=5 say await=out/killed info alloc=16 say await=never")
        );
        machine.submit("w --gpu-devices-request 2 --gpu-portion-request 0.25", &script);
        let first = machine.output("w", 1)[0].strip_prefix("ok ").unwrap().parse().unwrap();
        assert_eq!(pod(machine, "w")["gpuMemoryEnforcement"], "cooperative");
        machine.cluster.touch("out/first");
        machine.output("w", 2);

        // None of it needs the agent.
        agent.kill();
        machine.cluster.touch("out/both");
        agent.restart();
        assert_eq!(machine.output("w", 3)[2], "20/20 4/20 refused");
        signal(first, Signal::SIGKILL);
        wait_until("the kill", || !is_alive(first));
        machine.cluster.touch("out/killed");
        assert_eq!(machine.output("w", 4)[3], "16/20 ok");

        // It has all of its limit and its contexts besides, and the watchdog lets it.
        measure(machine, "workloads w", "gpu-memory-used-bytes", |bytes| bytes > (20 * GIB) as f64);
        assert!(machine.cluster.reach("Running", "w")["reason"].is_null());
    });
}

#[test]
fn a_program_that_goes_around_the_library_is_killed_and_counted() {
    with_cuda(1, POOL, &[], |machine| {
        let _agent = machine.agent("");
        let script = format!("LD_PRELOAD= exec {}", cuda("alloc=30 await=never"));
        assert_eq!(machine.fail("sly --gpu-portion-request 0.25", &script).0, "gpu-memory-limit");
        measure(machine, "nodes", "gpu-limit-kills", |kills| kills == 1.0);
        let page = metrics(&machine.cluster);
        assert!(
            page.contains(
                "allot_node_gpu_limit_kills{cluster=\"default\",node=\"n\",pool=\"default\"} 1.0"
            ),
            "{page}"
        );
    });
}

#[test]
fn a_container_gets_the_library_beside_its_own_or_else_runs_watched_and_says_so() {
    with_cuda(1, "timeSlicing: fair", &PODMAN, |machine| {
        // As NVIDIA's toolkit brings the driver into a container. Its processes have other ids, so the GPU is a copy.
        let write_cdi = |folders: &[(&str, &str)]| {
            let mounts = folders.iter().map(
                |(from, to)| json!({"hostPath": from, "containerPath": to, "options": ["rbind"]}),
            );
            let edits = json!({"deviceNodes": [{"path": "/dev/nvidia7"}], "mounts": mounts.collect::<Vec<_>>()});
            let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": uuid(0), "containerEdits": edits}]});
            fs::write("/run/cdi/nvidia.json", spec.to_string()).unwrap();
        };
        write_cdi(&[]);
        machine.add_image("podman");
        machine.sh("cp -a driver /run/copy; cp cuda.py /run/library
                    tar -C image -c . | podman import --change 'ENV PATH=/bin' --change 'ENV LD_PRELOAD=libm.so.6' - localhost/preloads:1");
        let _agent = machine.agent("");

        machine.submit(
            &format!("bare -i {IMAGE} --gpu-portion-request 0.25"),
            "echo \"[$LD_PRELOAD]\"; exec sleep 300",
        );
        assert_eq!(machine.output("bare", 1), ["[]"]);
        assert_eq!(pod(machine, "bare")["gpuMemoryEnforcement"], "watched");
        assert_eq!(machine.cluster.ask("workload describe bare")["reason"]["code"], "only-watched");

        let same =
            ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/run/library"].map(|path| (path, path));
        write_cdi(&[&same[..], &[("/run/copy", cuda_stand_in::FOLDER)]].concat());
        let script =
            format!("echo $LD_PRELOAD; cd /run/library; {}", cuda("alloc=15 alloc=6 say kernels"));
        machine.submit("hooked -i localhost/preloads:1 --gpu-portion-request 0.25", &script);
        assert_eq!(machine.output("hooked", 2), ["libm.so.6:/.allot/libhook.so", "ok refused"]);
        assert_eq!(pod(machine, "hooked")["gpuMemoryEnforcement"], "cooperative");
        assert_eq!(
            machine.cluster.print(&format!(
                "workload exec hooked -- {PYTHON} /run/library/cuda.py dlsym info"
            )),
            "5/20\n"
        );
        measure(machine, "workloads hooked", "gpu-lease-share", |percent| percent > 50.0);
    });
}

#[test]
fn nvidias_runtimes_look_up_the_hooks_and_the_library_needs_no_new_glibc() {
    if !all_work("the CUDA runtimes", &["python3 -m pip --version"]) {
        return;
    }
    let packages = python_packages(
        "cuda-runtimes",
        &["nvidia-cuda-runtime-cu12==12.9.*", "nvidia-cuda-runtime==13.5.*"],
    );
    with_cuda(1, POOL, &["readelf --version"], |machine| {
        let _agent = machine.agent("");
        let hooks = "cuMemAlloc_v2 cuMemAllocAsync cuMemFree_v2 cuMemGetInfo_v2 cuLaunchKernel cuLaunchKernelEx_ptsz cuGraphLaunch";
        for (version, folder) in [(12, "cuda_runtime"), (13, "cu13")] {
            let library = format!("libcudart.so.{version}");
            fs::copy(
                packages.join("nvidia").join(folder).join("lib").join(&library),
                machine.path(&library),
            )
            .unwrap();
            let script =
                format!("cp $LD_PRELOAD out/{version}.so; {PYTHON} runtime.py ./{library} {hooks}");
            assert_eq!(
                machine.complete(&format!("cuda-{version} --gpu-portion-request 0.5"), &script),
                hooks
            );
        }

        let symbols =
            machine.sh("readelf --wide --dyn-syms out/12.so | tail -n +4 | awk '{ print $7, $8 }'");
        let is_as_meant = |line: &str| match line.split_once(' ').unwrap_or_default() {
            ("UND", name) => !name.contains('@'),
            (_, name) => {
                ["cu", "nvml", "dlsym", "allot_"].iter().any(|start| name.starts_with(start))
            }
        };
        assert!(
            symbols.lines().skip(1).all(is_as_meant) && symbols.contains("UND dlopen"),
            "{symbols}"
        );
    });
}

#[test]
fn another_preloaded_library_still_finds_the_next_definition() {
    with_cuda(1, POOL, &[], |machine| {
        let source = r#"unsafe extern "C" { fn dlsym(handle: isize, name: *const i8) -> extern "C" fn() -> u32; }
            #[unsafe(no_mangle)] unsafe extern "C" fn geteuid() -> u32 { unsafe { dlsym(-1, c"geteuid".as_ptr())() + 1 } }"#;
        compile(machine, "shift", source);
        let _agent = machine.agent("");
        let script = "echo $(( $(LD_PRELOAD=$LD_PRELOAD:$PWD/libshift.so id -u) - $(id -u) ))";
        assert_eq!(machine.complete("w --gpu-portion-request 0.5", script), "1");
    });
}

#[test]
fn a_library_may_launch_while_it_loads_and_keeps_names_like_the_drivers() {
    for pool in ["timeSlicing: fair", "swap: {cpuMemory: 1Gi}"] {
        with_cuda(1, pool, &[], |machine| {
            let source = r#"unsafe extern "C" { safe fn cuGraphLaunch(graph: u64, stream: u64) -> u32; safe fn cuCtxSetCurrent(context: u64); }
                #[unsafe(no_mangle)] static cuTable: i32 = 42;
                #[used] #[unsafe(link_section = ".init_array")] static START: extern "C" fn() = start;
                extern "C" fn start() {
                    cuCtxSetCurrent(1);
                    for _ in 0..3 { assert_eq!(cuGraphLaunch(1, 0), 0); std::thread::sleep(std::time::Duration::from_millis(100)) }
                }"#;
            compile(machine, "eager", &format!("#![allow(warnings)] {source}"));
            let _agent = machine.agent("");
            let program = "from ctypes import *; CDLL('libcuda.so.1', RTLD_GLOBAL); print(c_int.in_dll(CDLL('./libeager.so'), 'cuTable').value)";
            assert_eq!(
                machine
                    .complete("w --gpu-portion-request 0.5", &format!("{PYTHON} -c \"{program}\"")),
                "42"
            );
        });
    }
}
