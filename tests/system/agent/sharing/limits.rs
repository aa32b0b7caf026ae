//! Cooperative limits: the hook library, which intercepts a pod's CUDA calls, refuses an allocation
//! that would exceed a pod's GPU memory limit. A quarter of a GPU is 20Gi here, and the step `info`
//! of `tests/programs/cuda.py` prints `FREE/TOTAL` in GiB.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{PYTHON, cuda, gpu_uuid, running_pod, wait_for_measure, with_cuda};
use crate::system::{
    agent::machine::{GIB, IMAGE, Machine, PODMAN},
    cluster::{is_alive, signal, wait_until},
    notifications::metrics,
    tools::{can_run, python_packages},
};

const COOPERATIVE_LIMITS: &str = "cooperativeLimits: true";

/// Compiles Rust source into the shared library `libNAME.so` in the test's folder.
fn compile_library(machine: &Machine, name: &str, source: &str) {
    let file = format!("{name}.rs");
    fs::write(machine.path(&file), source).unwrap();
    let status = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"))
        .args([&file, "--edition=2024", "--crate-type=cdylib"])
        .current_dir(machine.path(""))
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn the_limit_holds_for_every_way_of_finding_the_driver_and_of_allocating() {
    with_cuda(1, COOPERATIVE_LIMITS, &[], |machine| {
        let _agent = machine.agent("");

        // Seven kinds of allocation are each tried with three ways of looking up functions.
        let kinds = ["alloc", "managed", "pitched", "async", "pooled", "array", "mapped"];
        let steps = kinds.map(|kind| format!("{kind}=15 {kind}=6 info free info say")).join(" ");
        let script = format!(
            "for way in linked dlsym runtime; do {PYTHON} cuda.py $way {steps} | grep .; done"
        );
        let output = machine.complete("all --gpu-portion-request 0.25", &script);
        assert_eq!(output.lines().collect::<Vec<_>>(), ["ok refused 5/20 20/20"; 21]);

        let run = |name: &str, steps| {
            let workload = format!("{name} --gpu-memory-request 10Gi --gpu-memory-limit 20Gi");
            machine.complete(&workload, &cuda(steps))
        };
        // A pod can allocate exactly its limit, and NVML reports the same limit as CUDA.
        assert_eq!(run("whole", "alloc=20 alloc=1 nvml free nvml"), "ok refused 0/20 20/20");
        // Resetting a context frees its allocations, but not mapped memory.
        assert_eq!(run("reset", "alloc=8 mapped=4 reset info"), "ok ok 16/20");
        // A context that was retained twice ends only at its second release.
        assert_eq!(run("released", "device=0 alloc=8 release info release info"), "ok 12/20 20/20");
        // The driver's errors are passed on: 1 is an invalid value, and 801 is not supported.
        assert_eq!(run("unknown", "free-unknown old-alloc"), "1 801");

        // A pod with a whole GPU does not get the hook library.
        assert_eq!(machine.complete("no-fraction -g 1", "echo \"[$LD_PRELOAD]\""), "[]");
    });
}

#[test]
fn a_pods_processes_count_together_on_each_gpu_and_a_killed_process_frees_its_memory() {
    with_cuda(2, COOPERATIVE_LIMITS, &[], |machine| {
        let mut agent = machine.agent("");

        // Two processes allocate 12Gi and 4Gi on GPU 0. The third sees the GPUs in reverse order,
        // so its device 1 is GPU 0.
        let first = cuda("alloc=12 fork pid say await=never");
        let second = cuda("await=out/first alloc=4 say await=never");
        let third =
            cuda("info device=1 info alloc=5 say await=out/killed info alloc=16 say await=never");
        let reversed_gpus = format!("{},{}", gpu_uuid(1), gpu_uuid(0));
        let script = format!(
            "{first} & {second} & until [ -e out/both ]; do sleep 0.05; done; \
             CUDA_VISIBLE_DEVICES={reversed_gpus} {third}"
        );
        machine.submit("w --gpu-devices-request 2 --gpu-portion-request 0.25", &script);
        let first_pid = machine.output("w", 1)[0].strip_prefix("ok ").unwrap().parse().unwrap();
        assert_eq!(running_pod(machine, "w")["gpuMemoryEnforcement"], "cooperative");
        machine.cluster.touch("out/first");
        machine.output("w", 2);

        // The accounting does not depend on the agent, which is down when the third process is
        // allowed to start.
        agent.kill();
        machine.cluster.touch("out/both");
        agent.restart();
        assert_eq!(machine.output("w", 3)[2], "20/20 4/20 refused");

        // The first process's memory is freed when it is killed, although its child lives on.
        signal(first_pid, Signal::SIGKILL);
        wait_until("the kill", || !is_alive(first_pid));
        machine.cluster.touch("out/killed");
        assert_eq!(machine.output("w", 4)[3], "16/20 ok");

        // The pod uses its whole limit plus the memory of its contexts, and is not killed for that.
        wait_for_measure(machine, "workloads w", "gpu-memory-used-bytes", |bytes| {
            bytes > (20 * GIB) as f64
        });
        assert!(machine.cluster.wait_for_phase("Running", "w")["reason"].is_null());
    });
}

#[test]
fn a_program_that_bypasses_the_hook_library_is_killed_and_the_kill_is_counted() {
    with_cuda(1, COOPERATIVE_LIMITS, &[], |machine| {
        let _agent = machine.agent("");
        let script = format!("LD_PRELOAD= exec {}", cuda("alloc=30 await=never"));
        let (code, _) = machine.fail("sly --gpu-portion-request 0.25", &script);
        assert_eq!(code, "gpu-memory-limit");

        wait_for_measure(machine, "nodes", "gpu-limit-kills", |kills| kills == 1.0);
        let page = metrics(&machine.cluster);
        let sample =
            "allot_node_gpu_limit_kills{cluster=\"default\",node=\"n\",pool=\"default\"} 1.0";
        assert!(page.contains(sample), "{page}");
    });
}

/// Writes a CDI file that gives a container the first GPU, and mounts each host path at its
/// container path. NVIDIA's toolkit brings the driver into a container in the same way.
fn write_cdi_with_mounts(mounts: &[(&str, &str)]) {
    let mounts: Vec<_> = mounts
        .iter()
        .map(|(from, to)| json!({"hostPath": from, "containerPath": to, "options": ["rbind"]}))
        .collect();
    let edits = json!({"deviceNodes": [{"path": "/dev/nvidia7"}], "mounts": mounts});
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": gpu_uuid(0), "containerEdits": edits}],
    });
    fs::write("/run/cdi/nvidia.json", spec.to_string()).unwrap();
}

#[test]
fn a_container_gets_the_hook_library_after_its_own_preloads_or_else_is_only_watched() {
    with_cuda(1, "timeSlicing: fair", &PODMAN, |machine| {
        write_cdi_with_mounts(&[]);
        machine.add_image("podman");
        // The stand-in names its files after pids, which differ inside a container. The container
        // therefore gets a copy of the driver's folder.
        machine.sh("cp -a driver /run/copy; cp cuda.py /run/library
                    tar -C image -c . | podman import --change 'ENV PATH=/bin' \
                        --change 'ENV LD_PRELOAD=libm.so.6' - localhost/preloads:1");
        let _agent = machine.agent("");

        // The plain image has no glibc, so it cannot load the hook library.
        machine.submit(
            &format!("bare -i {IMAGE} --gpu-portion-request 0.25"),
            "echo \"[$LD_PRELOAD]\"; exec sleep 300",
        );
        assert_eq!(machine.output("bare", 1), ["[]"]);
        assert_eq!(running_pod(machine, "bare")["gpuMemoryEnforcement"], "watched");
        assert_eq!(machine.describe("bare")["reason"]["code"], "only-watched");

        // The next container gets the host's glibc and Python, and the stand-ins.
        let host_paths = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/run/library"];
        let mut mounts = host_paths.map(|path| (path, path)).to_vec();
        mounts.push(("/run/copy", cuda_stand_in::FOLDER));
        write_cdi_with_mounts(&mounts);
        let script =
            format!("echo $LD_PRELOAD; cd /run/library; {}", cuda("alloc=15 alloc=6 say kernels"));
        machine.submit("hooked -i localhost/preloads:1 --gpu-portion-request 0.25", &script);
        assert_eq!(machine.output("hooked", 2), ["libm.so.6:/.allot/libhook.so", "ok refused"]);
        assert_eq!(running_pod(machine, "hooked")["gpuMemoryEnforcement"], "cooperative");

        // An exec session shares the pod's limit, and the pod gets its time slices.
        let exec = format!("workload exec hooked -- {PYTHON} /run/library/cuda.py dlsym info");
        assert_eq!(machine.cluster.print(&exec), "5/20\n");
        wait_for_measure(machine, "workloads hooked", "gpu-lease-share", |percent| percent > 50.0);
    });
}

#[test]
fn nvidias_runtimes_look_up_the_hooks_and_the_library_needs_no_new_glibc() {
    if !can_run("the CUDA runtimes", &["python3 -m pip --version"]) {
        return;
    }
    let packages = python_packages(
        "cuda-runtimes",
        &["nvidia-cuda-runtime-cu12==12.9.*", "nvidia-cuda-runtime==13.5.*"],
    );
    with_cuda(1, COOPERATIVE_LIMITS, &["readelf --version"], |machine| {
        let _agent = machine.agent("");

        // `runtime.py` prints those of the names that the runtime resolved to the hook library.
        let hooks = "cuMemAlloc_v2 cuMemAllocAsync cuMemFree_v2 cuMemGetInfo_v2 cuLaunchKernel \
                     cuLaunchKernelEx_ptsz cuGraphLaunch";
        for (version, folder) in [(12, "cuda_runtime"), (13, "cu13")] {
            let library = format!("libcudart.so.{version}");
            let installed = packages.join("nvidia").join(folder).join("lib").join(&library);
            fs::copy(installed, machine.path(&library)).unwrap();
            let script =
                format!("cp $LD_PRELOAD out/{version}.so; {PYTHON} runtime.py ./{library} {hooks}");
            let workload = format!("cuda-{version} --gpu-portion-request 0.5");
            assert_eq!(machine.complete(&workload, &script), hooks);
        }

        // Each line is a symbol's section, which is `UND` for an import, and its name. No import
        // may name a glibc version (`name@GLIBC_2.34`), and only the hooks may be exported.
        let symbols =
            machine.sh("readelf --wide --dyn-syms out/12.so | tail -n +4 | awk '{ print $7, $8 }'");
        for line in symbols.lines().skip(1) {
            let is_allowed = match line.split_once(' ') {
                Some(("UND", name)) => !name.contains('@'),
                Some((_, name)) => {
                    ["cu", "nvml", "dlsym", "allot_"].iter().any(|prefix| name.starts_with(prefix))
                }
                None => false,
            };
            assert!(is_allowed, "{line} in {symbols}");
        }
        assert!(symbols.contains("UND dlopen"), "{symbols}");
    });
}

/// The hook library replaces `dlsym`, whose answer to `RTLD_NEXT` (-1) depends on who calls it.
#[test]
fn another_preloaded_library_still_finds_the_next_definition() {
    with_cuda(1, COOPERATIVE_LIMITS, &[], |machine| {
        // This library wraps `geteuid`, and adds one to the result.
        let source = "unsafe extern \"C\" { \
                fn dlsym(handle: isize, name: *const i8) -> extern \"C\" fn() -> u32; }
            #[unsafe(no_mangle)] unsafe extern \"C\" fn geteuid() -> u32 { \
                unsafe { dlsym(-1, c\"geteuid\".as_ptr())() + 1 } }";
        compile_library(machine, "shift", source);
        let _agent = machine.agent("");
        let script = "echo $(( $(LD_PRELOAD=$LD_PRELOAD:$PWD/libshift.so id -u) - $(id -u) ))";
        assert_eq!(machine.complete("w --gpu-portion-request 0.5", script), "1");
    });
}

#[test]
fn a_library_can_launch_kernels_while_it_loads_and_export_names_that_look_like_the_drivers() {
    for pool_settings in ["timeSlicing: fair", "swap: {cpuMemory: 1Gi}"] {
        with_cuda(1, pool_settings, &[], |machine| {
            // The library launches from its constructor, while the loader's lock is held. It also
            // exports `cuTable`, which the hook library must not mistake for a driver function.
            let source = "unsafe extern \"C\" { \
                    safe fn cuGraphLaunch(graph: u64, stream: u64) -> u32; \
                    safe fn cuCtxSetCurrent(context: u64); }
                #[unsafe(no_mangle)] static cuTable: i32 = 42;
                #[used] #[unsafe(link_section = \".init_array\")] \
                    static START: extern \"C\" fn() = start;
                extern \"C\" fn start() {
                    cuCtxSetCurrent(1);
                    for _ in 0..3 { assert_eq!(cuGraphLaunch(1, 0), 0); \
                        std::thread::sleep(std::time::Duration::from_millis(100)) }
                }";
            compile_library(machine, "eager", &format!("#![allow(warnings)] {source}"));
            let _agent = machine.agent("");

            let program = "from ctypes import *; CDLL('libcuda.so.1', RTLD_GLOBAL); \
                           print(c_int.in_dll(CDLL('./libeager.so'), 'cuTable').value)";
            let script = format!("{PYTHON} -c \"{program}\"");
            assert_eq!(machine.complete("w --gpu-portion-request 0.5", &script), "42");
        });
    }
}
