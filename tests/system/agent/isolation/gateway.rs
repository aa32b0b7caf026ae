//! Two users reach their workloads through a gateway, which keeps them and strangers apart.

use std::fs;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use url::Url;

use super::serve;
use crate::system::{
    agent::{
        machine::{NO_GPUS_OR_CONTAINERS, on_a_machine},
        tenants::{Tenant, tenants},
    },
    cluster::text,
    gateway::{
        SECOND_GATEWAY, UPGRADE_REQUEST, connect_and_send, read_head, read_until_closed,
        start_second_gateway,
    },
    kinds::web,
};

/// Starts a workload whose page is its name, and returns its URL.
fn start_site(tenant: &Tenant<'_>, name: &str) -> String {
    let script = format!("{}; echo up; wait", serve("$PORT"));
    let (workload, _) = tenant.start(&format!("{name} --external-url 8888"), &script);
    workload["url"].as_str().unwrap().to_owned()
}

/// Returns the PROXY protocol header by which a load balancer names the client 192.0.2.`client`.
fn from_client(client: u8) -> String {
    format!("PROXY TCP4 192.0.2.{client} 192.0.2.99 1 2\r\n")
}

#[test]
fn a_stranger_who_holds_all_the_connections_that_they_can_keeps_no_user_out() {
    on_a_machine(&["busybox true"], |machine| {
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let [ann, _, bo] = tenants(machine);
        let anns_site = start_site(&ann, "anns-site");
        let bos_site = start_site(&bo, "bos-site");

        // The second gateway relays `/bus` to the same NATS server as the first.
        let status = machine.cluster.ask("status");
        let mut components = status["components"].as_array().unwrap().iter();
        let first_gateway =
            &components.find(|component| component["kind"] == "gateway").unwrap()["pid"];
        let arguments = fs::read_to_string(format!("/proc/{first_gateway}/cmdline")).unwrap();
        let bus = arguments.split('\0').find(|word| word.starts_with("--bus-websocket")).unwrap();
        let flags = format!("--max-connections 8 --load-balancer 127.0.0.0/8 {bus}");
        let _gateway = start_second_gateway(&machine.cluster, &flags);

        // Each request comes from the user's address, through the load balancer.
        let request_as = |tenant: &Tenant<'_>, client: u8, site: &str| {
            let token = web::bearer(tenant.person.command("auth get-token"));
            let request = format!(
                "{}GET / HTTP/1.1\r\nHost: {}\r\nAuthorization: {token}\r\n\
                 Connection: close\r\n\r\n",
                from_client(client),
                Url::parse(site).unwrap().authority()
            );
            text(&read_until_closed(connect_and_send(SECOND_GATEWAY, &request)))
        };

        // The stranger may hold two connections. One connects to the bus and shows no credential,
        // and the other stops halfway through its second request.
        let stranger = from_client(66);
        let to_bus = connect_and_send(SECOND_GATEWAY, &format!("{stranger}{UPGRADE_REQUEST}"));
        assert!(read_head(&to_bus).starts_with("http/1.1 101"));
        let requests = "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET / HTTP/1.1\r\nHo";
        let half_sent = connect_and_send(SECOND_GATEWAY, &format!("{stranger}{requests}"));
        assert!(read_head(&half_sent).starts_with("http/1.1 200"));

        assert!(request_as(&ann, 1, &anns_site).contains("anns-site\n"));
        assert!(request_as(&bo, 2, &bos_site).contains("bos-site\n"));
        assert!(request_as(&bo, 2, &anns_site).starts_with("HTTP/1.1 403"));

        // The gateway closes both of the stranger's connections, and goes on serving the users.
        read_until_closed(to_bus);
        read_until_closed(half_sent);
        assert!(request_as(&ann, 1, &anns_site).contains("anns-site\n"));
    });
}

#[test]
fn a_token_from_the_token_route_opens_only_its_holders_workload() {
    on_a_machine(&["busybox true"], |machine| {
        let _agent = machine.agent(NO_GPUS_OR_CONTAINERS);
        let [ann, _, bo] = tenants(machine);
        let site = start_site(&ann, "site");

        let status_for = |tenant: &Tenant<'_>| {
            let field = |name: &str| tenant.person.issued[name].as_str().unwrap();
            let credentials = format!("{}:{}", field("clientId"), field("clientSecret"));
            let headers = [
                ("content-type", "application/x-www-form-urlencoded"),
                ("authorization", &format!("Basic {}", STANDARD.encode(credentials))),
            ];
            let route = format!("{}/api/v2/token", machine.cluster.url());
            let grant: Value =
                web::json(web::send("POST", &route, &headers, b"grant_type=client_credentials"));
            let token = format!("Bearer {}", grant["access_token"].as_str().unwrap());
            web::status(&site, &[("authorization", &token)])
        };
        assert_eq!(status_for(&ann), 200);
        assert_eq!(status_for(&bo), 403);
    });
}
