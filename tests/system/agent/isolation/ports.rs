//! Isolation of pods that share their node's network namespace.

use std::net::TcpStream;

use serde_json::Value;

use super::{fetch, serve};
use crate::system::{
    agent::{
        containers::image,
        machine::{NO_GPUS_OR_CONTAINERS, PODMAN, on_a_machine},
        tenants::{Tenant, tenants},
    },
    cluster::wait_for,
    kinds::web,
};

/// Requests the workload's URL as this tenant. Returns the status and the trimmed body.
fn open_url(tenant: &Tenant<'_>, workload: &Value) -> (u16, String) {
    let token = web::bearer(tenant.person.command("auth get-token"));
    let mut response = web::get(workload["url"].as_str().unwrap(), &[("authorization", &token)]);
    let body = response.body_mut().read_to_string().unwrap();
    (response.status().as_u16(), body.trim().to_owned())
}

#[test]
fn two_containers_on_the_nodes_network_never_share_a_served_port() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agent = machine.agent("--allow host-network");
        let [ann, amy, bo] = tenants(machine);

        // Both containers ask for port 8888. The second is given another one in `PORT`.
        let flags = "--host-network --external-url 8888";
        let script = format!("{}; echo $PORT; wait", serve("$PORT"));
        let (first, first_port) =
            ann.start(&image(&format!("first {flags} --readiness-probe 8888")), &script);
        let (second, second_port) =
            bo.start(&image(&format!("second {flags} --readiness-probe 8888")), &script);
        assert_eq!(first_port, "8888");
        assert_ne!(second_port, "8888");
        assert_eq!(open_url(&ann, &first), (200, "first".into()));
        assert_eq!(open_url(&bo, &second), (200, "second".into()));

        // This container ignores `PORT` and cannot bind 8888. Its URL must not lead to the first.
        let (third, _) = amy.start(&image(&format!("third {flags}")), "httpd -p 8888; sleep 600");
        let (status, _) = open_url(&amy, &third);
        assert_eq!(status, 502);
    });
}

#[test]
fn a_url_and_a_probe_reach_nothing_but_their_own_workload() {
    on_a_machine(&["busybox true"], |machine| {
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let [ann, _, bo] = tenants(machine);
        let (idle, port) = ann.start("idle --external-url 8888", "echo $PORT; sleep 600");
        // This server runs as root, so no firewall rule keeps a pod's shim (its supervising
        // process) from connecting to it.
        machine.sh("mkdir www; echo impostor > www/index.html");
        let _impostor = machine.serve(7000, "busybox httpd -f -p 7000 -h www");

        // The URL does not lead to another user's pod that listens at the workload's port.
        let squat = format!("busybox httpd -p {port}; echo $?; sleep 600");
        let (_, exit_status) = bo.start("squatter", &squat);
        assert_eq!(exit_status, "0");
        let (status, page) = open_url(&ann, &idle);
        assert_eq!(status, 502, "{page}");
        assert!(page.contains("none of the pod's processes listens there"), "{page}");

        // Root's server does not satisfy a readiness probe.
        ann.submit("probed --readiness-probe 7000", "sleep 600");
        let reason = wait_for("its probe", || {
            let reason = machine.describe("probed")["reason"].take();
            if reason["code"] == "not-ready" { Some(reason) } else { None }
        });
        let message = reason["message"].as_str().unwrap();
        assert!(message.contains("none of the pod's processes"), "{reason}");

        // A forwarded port does not lead to root's server either.
        let forward = "workload port-forward idle --port 7100:7000";
        let _forward = ann.person.start(forward, "forward.out", "forward.errors");
        wait_for("the forwarded port", || TcpStream::connect("127.0.0.1:7100").ok());
        assert_eq!(machine.sh(&fetch(&["127.0.0.1:7100", "127.0.0.1:7000"])), "closed impostor");
    });
}

#[test]
fn a_host_process_answers_no_other_users_pod() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("ip address add 192.0.2.1/32 dev lo");
        let _agent = machine.agent("--allow host-network");
        let [ann, amy, bo] = tenants(machine);

        // Ann's pod listens at the port behind its URL, and at one that it has not declared.
        let script = format!("{}\n{}; echo $PORT; wait", serve("$PORT"), serve("7000"));
        let (lab, port) = ann.start("lab --external-url 8888", &script);
        assert_eq!(open_url(&ann, &lab), (200, "lab".into()));

        let on_loopback = format!("127.0.0.1:{port}");
        let on_node_address = format!("192.0.2.1:{port}");
        let script = fetch(&[&on_loopback, &on_node_address, "127.0.0.1:7000"]);
        assert_eq!(ann.complete("owner", &script), "lab lab lab");
        assert_eq!(amy.complete("colleague", &script), "closed closed closed");
        assert_eq!(bo.complete("stranger", &script), "closed closed closed");

        // The declared port is closed even to a container that runs as root on the node's network.
        let script = fetch(&[&on_loopback, &on_node_address]);
        assert_eq!(bo.complete(&image("root --host-network"), &script), "closed closed");
    });
}
