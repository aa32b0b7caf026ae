//! Tests with real software: JupyterLab, torchrun, Open MPI, gRPC, a language model and API
//! clients. They are ignored by default. `.ci/frameworks` installs the software and runs them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    gangs::NETWORK_TOOLS,
    machine::{IMAGE, Machine, PODMAN, on_a_machine},
};
use crate::system::{
    browser::Browser,
    cluster::{Cluster, column, text, wait_for, wait_until},
    kinds::{under_load, web},
};

fn repository_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(relative)
        .canonicalize()
        .expect("run .ci/frameworks")
}

/// Returns the folder into which `.ci/frameworks` installs the software.
fn install_prefix() -> String {
    repository_path("target/frameworks").display().to_string()
}

/// Returns the folder of the Python programs that these tests run.
fn programs_folder() -> String {
    repository_path("tests/programs").display().to_string()
}

/// Runs `test` with the nodes `n1` and `n2`, and passes it the flags for a container. That
/// container has the installed software on its `PATH`, starts in a copy of the Python programs'
/// folder, and sees the test's folder `out` as `/out`.
fn on_two_nodes(test: impl FnOnce(&Machine, &str) + Send) {
    on_a_machine(&[PODMAN.as_slice(), &NETWORK_TOOLS].concat(), |machine| {
        // The software is dynamically linked, so the image gets the host's loader and C library.
        machine.sh("mkdir -p homes image/lib64 image/usr/bin; ln -s /bin/env image/usr/bin; \
                        cp -L /lib64/ld-linux* image/lib64
                    for name in c m dl pthread rt util resolv; \
                        do cp -L --parents /lib/*-linux-gnu/lib$name.so.? image; done");
        machine.add_image("podman");

        let prefix = install_prefix();
        let programs = programs_folder();
        let out = machine.path("out").display().to_string();
        let _agents = machine.two_nodes(&format!(
            "--allow host-path-read:{prefix},host-path:{out} --storage-class homes={}",
            machine.path("homes").display()
        ));
        let mounts = format!(
            "--host-path path={prefix},mount={prefix} --host-path path={out},mount=/out,readwrite"
        );
        let container = format!(
            "-i {IMAGE} {mounts} --upload {programs} -e PATH={prefix}/bin:/bin -e USER=researcher \
             --create-home-dir"
        );
        test(machine, &container);
    });
}

/// Waits until the workload prints a line that contains `wanted`, and returns that line.
/// `workload` is a name followed by any flags of `allot workload logs`.
#[track_caller]
fn wait_for_line(machine: &Machine, workload: &str, wanted: &str) -> String {
    let name = workload.split(' ').next().unwrap();
    wait_for(&format!("{wanted:?} from {workload}"), || {
        let output = machine.logs(workload);
        let view = machine.describe(name);
        assert_ne!(view["phase"], "Failed", "{} {output}", view["reason"]);
        output.lines().find(|line| line.contains(wanted)).map(str::to_owned)
    })
}

#[test]
#[ignore = "heavy"]
fn torchrun_is_preempted_saves_a_checkpoint_resumes_and_finishes() {
    on_two_nodes(|machine, container| {
        let cluster = &machine.cluster;
        cluster.ask(&format!(
            "training pytorch submit fit --workers 1 -g 1 {container} -c -- torchrun train.py /out"
        ));
        let starts = ["fit", "fit --pod 1"].map(|pod| wait_for_line(machine, pod, "starts at"));
        let nodes = column(&machine.describe("fit")["pods"], "node");
        assert_ne!(nodes[0], nodes[1]);
        assert_eq!(
            starts,
            [0, 1].map(|rank| format!("rank {rank} of 2 on {} starts at step 0", nodes[rank]))
        );
        wait_for_line(machine, "fit", "at step 100");

        // After the preemption, training resumes at the step at which it stopped.
        machine.complete(&format!("urgent -g 1 --priority medium -i {IMAGE}"), "true");
        let stopped = wait_for_line(machine, "fit --attempt 1", "stopped at step");
        let step = stopped.split(' ').nth(3).unwrap();
        let resumed = wait_for_line(machine, "fit --attempt 2", "starts at");
        assert!(resumed.ends_with(&format!("starts at step {step}")));

        cluster.touch("out/enough");
        assert_eq!(machine.finish("fit", "Completed")["preemptions"], 1);
        assert!(wait_for_line(machine, "fit --pod 1", "finished").ends_with("3.00x + 1.00"));
    });
}

#[test]
#[ignore = "heavy"]
fn elastic_torchrun_grows_and_shrinks_within_one_attempt() {
    on_two_nodes(|machine, container| {
        let cluster = &machine.cluster;
        cluster.ask("node cordon n2");
        let elastic = "--no-master --min-replicas 1 --max-replicas 2 -g 1";
        cluster.ask(&format!(
            "training pytorch submit fit {elastic} {container} -c -- torchrun train.py /out"
        ));
        wait_for_line(machine, "fit", "rank 0 of 1");

        cluster.ask("node uncordon n2");
        wait_for_line(machine, "fit --pod 1", "of 2 on n2");

        cluster.ask("node drain n2");
        wait_until("it to go on alone", || {
            cluster.print("workload logs fit").matches("rank 0 of 1").count() >= 2
        });
        cluster.touch("out/enough");
        assert_eq!(column(&machine.finish("fit", "Completed")["pods"], "attempt"), ["1"]);
    });
}

#[test]
#[ignore = "heavy"]
fn open_mpi_runs_across_containers_and_across_host_processes() {
    // `ring.py` prints the pod of each rank, and then a sum to which all the ranks contribute.
    let expected = "ring-1 ring-1 ring-2 ring-2 1000000";
    on_two_nodes(|machine, container| {
        machine.cluster.ask(&format!(
            "training mpi submit ring --workers 2 --slots-per-worker 2 -g 1 {container} \
             -c -- mpirun python ring.py"
        ));
        // Pod 0 is the launcher, and the others are the workers.
        assert_eq!(column(&machine.finish("ring", "Completed")["pods"], "node")[1..], ["n1", "n2"]);
        assert_eq!(wait_for_line(machine, "ring", "ring-1"), expected);

        // The same job runs as host processes in a second cluster.
        let flags = format!(
            "--workers 2 --slots-per-worker 2 --upload {} -e PATH={}/bin:/usr/bin:/bin \
             --create-home-dir",
            programs_folder(),
            install_prefix()
        );
        let printed = Cluster::start("--nodes 2")
            .print(&format!("training mpi submit ring {flags} --wait -- mpirun python ring.py"));
        assert!(printed.contains(expected), "{printed}");
    });
}

/// JavaScript for a JupyterLab page. It starts a kernel, sends it `CODE` over a WebSocket, and
/// replaces the page's text with what the code prints.
const RUN_IN_KERNEL: &str = "fetch('/api/kernels', {method: 'POST', \
        headers: {'X-XSRFToken': document.cookie.match(/_xsrf=([^;]+)/)[1]}})
    .then(reply => reply.json()).then(kernel => {
        const socket = new WebSocket(`ws://${location.host}/api/kernels/${kernel.id}/channels`);
        const header = {msg_id: 'm', msg_type: 'execute_request', session: 's', username: '', \
            version: '5.3'};
        socket.onopen = () => socket.send(JSON.stringify({header, parent_header: {}, metadata: {}, \
            channel: 'shell', content: {code: CODE, silent: false}}));
        socket.onmessage = event => { const text = JSON.parse(event.data).content.text; \
            if (text) document.body.innerText = text; };
    })";

#[test]
#[ignore = "heavy"]
fn jupyterlab_runs_code_in_a_browser_and_keeps_its_volume_through_a_suspension() {
    on_two_nodes(|machine, container| {
        let cluster = &machine.cluster;
        let browser = Browser::start();
        let flags =
            "--new-pvc claimname=home,storageclass=homes,path=/notes --readiness-probe 8888";
        cluster.ask(&format!(
            "workspace submit lab --template jupyter --preemptible {container} {flags}"
        ));

        // The first attempt writes a file, and the second reads it.
        for (code, expected) in [
            ("open('/notes/n', 'w').write('6*7'); print('saved', 1 + 1)", "saved 2"),
            ("print('read', eval(open('/notes/n').read()))", "read 42"),
        ] {
            let url = cluster.wait_for_phase("Running", "lab")["url"].take();
            assert_eq!(web::status(&format!("{}api/kernels", url.as_str().unwrap()), &[]), 401);

            browser.open(cluster.ask("workspace open lab")["url"].as_str().unwrap());
            browser.wait_for_text("Notebook");
            browser.evaluate(&RUN_IN_KERNEL.replace("CODE", &format!("{code:?}"))).unwrap();
            browser.wait_for_text(expected);

            cluster.ask("workspace suspend lab");
            cluster.wait_for_phase("Stopped", "lab");
            cluster.ask("workspace resume lab");
        }
    });
}

#[test]
#[ignore = "heavy"]
fn a_language_model_answers_every_request_through_an_update_and_a_scale_down() {
    let cluster = Cluster::start("--nodes 2");
    let prefix = install_prefix();
    let flags = "-g 1 --preemptibility preemptible --serving-port 8000 --replicas 2 \
                 -e VERSION=1 -e HF_HUB_OFFLINE=1 -e USER=server --create-home-dir";
    let view = cluster.ask(&format!(
        "inference submit chat {flags} -- {prefix}/bin/python {}/model.py {prefix}/model",
        programs_folder()
    ));
    let url = view["url"].as_str().unwrap();
    let token = cluster.bearer();
    let wait_for_replicas = |names: &[&str]| {
        wait_until("its replicas", || {
            let pods = cluster.ask("inference describe chat")["pods"].take();
            column(&pods, "name") == names
                && column(&pods, "phase").iter().all(|phase| phase == "Running")
        })
    };
    wait_for_replicas(&["chat-0", "chat-1"]);

    // Each request checks the answer, and returns the version of the replica that gave it.
    let send_prompt = || {
        let mut reply =
            web::send("POST", url, &[("authorization", &token)], b"The capital of France is");
        assert!(reply.body_mut().read_to_string().unwrap().contains("Paris"));
        web::header(&reply, "version").concat()
    };
    let versions = under_load(send_prompt, || {
        cluster.ask("inference update chat -e VERSION=2");
        wait_for_replicas(&["chat-2", "chat-3"]);
        cluster.ask("inference update chat --replicas 1");
        wait_for_replicas(&["chat-2"]);
    });
    assert_eq!(versions, BTreeSet::from(["1".into(), "2".into()]));

    let traffic = cluster.ask("inference describe chat")["traffic"].take();
    assert_eq!(traffic["failures"], 0, "{traffic}");
    assert!(traffic["requests"].as_u64() > Some(10), "{traffic}");
}

#[test]
#[ignore = "heavy"]
fn grpc_streams_both_ways_and_keeps_its_status() {
    let cluster = Cluster::start("--nodes 1");
    let python = format!("{}/bin/python", install_prefix());
    let program = format!("{}/shout.py", programs_folder());
    cluster.ask(&format!(
        "inference submit voice --serving-port container=9000,protocol=grpc -- {python} {program}"
    ));

    let run_client = |token: &str| {
        let url = cluster.url();
        let address = url.trim_start_matches("http://");
        let output = Command::new(&python).args([&program, address, token]).output().unwrap();
        text(&output.stdout)
    };
    assert_eq!(run_client(&cluster.bearer()), "ONE\nTWO\nOUT_OF_RANGE\n");
    assert_eq!(run_client("none"), "UNAUTHENTICATED\n");
}

#[test]
#[ignore = "heavy"]
fn runapy_works_and_schemathesis_finds_no_server_error() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    let account = cluster.ask("service-account create client");
    let bin = format!("{}/clients/bin", install_prefix());
    cluster.grant("--service-account client", "system-administrator", "account");

    let mut runapy = Command::new(format!("{bin}/python"));
    runapy.arg(format!("{}/runapy_calls.py", programs_folder())).arg(cluster.url());
    runapy.args(["clientId", "clientSecret"].map(|field| account[field].as_str().unwrap()));

    let mut schemathesis = Command::new(format!("{bin}/schemathesis"));
    schemathesis.args([
        "run",
        &format!("{}/api/openapi.json", cluster.url()),
        "--header",
        &format!("Authorization: {}", cluster.bearer()),
    ]);
    let options = "--checks not_a_server_error,response_schema_conformance --phases fuzzing \
                   --max-examples 10 --seed 1";
    schemathesis.args(options.split(' '));
    // With these operations the fuzzer could take away its own access.
    schemathesis.args([
        "--exclude-operation-id-regex",
        "^(delete_(users|authorization)|post_users_id|post_authorization_access_rules_batch$)",
    ]);

    for mut command in [runapy, schemathesis] {
        let output = command.current_dir(cluster.path("")).output().unwrap();
        assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
    }
}
