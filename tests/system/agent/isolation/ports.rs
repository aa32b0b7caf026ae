//! Pods that share their node's network.

use super::{serve, visit};
use crate::system::{
    agent::{
        containers::image,
        machine::{PODMAN, on_a_machine},
        tenants::{Tenant, tenants},
    },
    cluster::wait_for,
    kinds::web,
};

fn open(tenant: &Tenant<'_>, workload: &serde_json::Value) -> (u16, String) {
    let token = web::bearer(tenant.person.command("auth get-token"));
    let mut response = web::get(workload["url"].as_str().unwrap(), &[("authorization", &token)]);
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap().trim().to_owned())
}

#[test]
fn two_containers_on_the_nodes_network_never_share_a_served_port() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        let _agent = machine.agent("--allow host-network");
        let [ann, amy, bo] = tenants(machine);
        let flags = "--host-network --external-url 8888";
        let script = format!("{}; echo $PORT; wait", serve("$PORT"));
        let (first, first_port) =
            ann.start(&image(&format!("first {flags} --readiness-probe 8888")), &script);
        let (second, second_port) =
            bo.start(&image(&format!("second {flags} --readiness-probe 8888")), &script);
        assert!(first_port == "8888" && second_port != "8888", "{first_port} {second_port}");
        assert_eq!(
            [open(&ann, &first), open(&bo, &second)],
            [(200, "first".into()), (200, "second".into())]
        );

        // This image ignores `PORT`, so it listens nowhere.
        let (third, _) = amy.start(&image(&format!("third {flags}")), "httpd -p 8888; sleep 600");
        assert_eq!(open(&amy, &third).0, 502);
    });
}

#[test]
fn a_url_and_a_probe_reach_nothing_but_their_own_workload() {
    on_a_machine(&["busybox true"], |machine| {
        let _agent = machine.agent("--exclude-gpus all --container-engine none");
        let [ann, _, bo] = tenants(machine);
        let (idle, port) = ann.start("idle --external-url 8888", "echo $PORT; sleep 600");
        // A server of root's is one that no firewall rule would keep the shim from.
        machine.sh("mkdir www; echo impostor > www/index.html");
        let _impostor = machine.serve(7000, "busybox httpd -f -p 7000 -h www");
        bo.start("squatter", &format!("busybox httpd -f -p {port} & sleep 1; echo up; wait"));
        let (status, page) = open(&ann, &idle);
        assert!(
            status == 502 && page.contains("none of the pod's processes listens there"),
            "{page}"
        );

        ann.submit("probed --readiness-probe 7000", "sleep 600");
        let reason = wait_for("its probe", || {
            let reason = machine.cluster.ask("workload describe probed")["reason"].take();
            if reason["code"] == "not-ready" { Some(reason) } else { None }
        });
        assert!(
            reason["message"].as_str().unwrap().contains("none of the pod's processes"),
            "{reason}"
        );

        let _forward = ann.person.start(
            "workload port-forward idle --port 7100:7000",
            "forward.out",
            "forward.errors",
        );
        wait_for("the forwarded port", || std::net::TcpStream::connect("127.0.0.1:7100").ok());
        assert_eq!(machine.sh(&visit(&["127.0.0.1:7100", "127.0.0.1:7000"])), "closed impostor");
    });
}

#[test]
fn a_host_process_answers_no_other_users_pod() {
    on_a_machine(&PODMAN, |machine| {
        machine.add_image("podman");
        machine.sh("ip address add 192.0.2.1/32 dev lo");
        let _agent = machine.agent("--allow host-network");
        let [ann, amy, bo] = tenants(machine);
        let script = format!("{}\n{}; echo $PORT; wait", serve("$PORT"), serve("7000"));
        let (lab, port) = ann.start("lab --external-url 8888", &script);
        assert_eq!(open(&ann, &lab), (200, "lab".into()));

        let served = [format!("127.0.0.1:{port}"), format!("192.0.2.1:{port}")];
        let script = visit(&[&served[0], &served[1], "127.0.0.1:7000"]);
        assert_eq!(ann.complete("owner", &script), "lab lab lab");
        assert_eq!(amy.complete("colleague", &script), "closed closed closed");
        assert_eq!(bo.complete("stranger", &script), "closed closed closed");
        assert_eq!(
            bo.complete(&image("root --host-network"), &visit(&[&served[0], &served[1]])),
            "closed closed"
        );
    });
}
