//! The gateway's connections: those that are idle or too many, a load balancer's, and strangers' on `/bus`.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
};

use super::{
    cluster::{ALLOT, Background, Cluster, TIMEOUT, wait_for, wait_until},
    tools::in_namespaces,
};

const UPGRADE: &str = "GET /bus HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
    Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";

fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// What arrives until the gateway closes the connection.
#[track_caller]
fn rest_of(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    bytes
}

fn read_head(stream: &TcpStream) -> String {
    let lines = BufReader::with_capacity(1, stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase()
}

/// A second gateway, on port 8000.
fn start_gateway(cluster: &Cluster, flags: &str) -> Background {
    let config = cluster.layout.config("gateway.json");
    let line = format!(
        "gateway --config {} --name second --listen 127.0.0.1:8000 {flags}",
        config.display()
    );
    let gateway = Background(cluster.command(&line).spawn().unwrap());
    wait_for("the gateway", || TcpStream::connect("127.0.0.1:8000").ok());
    gateway
}

#[test]
fn the_binary_is_position_independent() {
    const SHARED_OBJECT: [u8; 2] = 3_u16.to_ne_bytes();
    let mut header = [0; 18];
    fs::File::open(ALLOT).unwrap().read_exact(&mut header).unwrap();
    assert_eq!(header[16..], SHARED_OBJECT);
}

#[test]
fn silent_idle_and_half_sent_connections_are_closed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let address = cluster.url().replace("http://", "");
    let half_a_body = |path| {
        format!(
            "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{{"
        )
    };
    let openings = [
        String::new(),
        "GET / HTTP/1.1\r\nHost: x\r\n".into(),
        "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n".into(),
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".into(),
        half_a_body(allot_bus_schemas::credentials::SIGN_IN_PATH),
        half_a_body("/api/v2/token"),
        UPGRADE.into(),
    ];
    let streams = openings.map(|opening| send(&address, opening.as_bytes()));
    let answers = streams.map(|stream| String::from_utf8_lossy(&rest_of(stream)).into_owned());
    assert!(
        answers[2].ends_with("alive\n") && answers[4].contains("has not come within"),
        "{answers:?}"
    );
}

#[test]
fn a_peer_that_has_vanished_is_probed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let stream =
        send(&cluster.url().replace("http://", ""), b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n");
    read_head(&stream);
    let filter = format!("dport = :{}", stream.local_addr().unwrap().port());
    wait_until("the kernel to keep it alive", || {
        let sockets = Command::new("ss").args(["-Htno", &filter]).output().unwrap();
        String::from_utf8_lossy(&sockets.stdout).contains("timer:(keepalive")
    });
}

#[test]
fn connections_are_capped_in_all_and_for_each_client_behind_a_load_balancer() {
    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let _gateway = start_gateway(&cluster, "--max-connections 8 --load-balancer 127.0.0.0/8");
        let ask_as = |client: u8| {
            let request = format!(
                "PROXY TCP4 192.0.2.{client} 192.0.2.99 1 2\r\nGET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
            );
            let stream = send("127.0.0.1:8000", request.as_bytes());
            read_head(&stream).starts_with("http/1.1 200").then_some(stream)
        };
        let mut held: Vec<_> =
            [1, 1].map(|client| wait_for("a connection", || ask_as(client))).into();
        assert!(ask_as(1).is_none());
        held.extend((2..8).map(|client| wait_for("a connection", || ask_as(client))));
        assert!(ask_as(8).is_none());
        held.remove(0);
        wait_for("the connection that is free again", || ask_as(1));
    });
}

#[test]
fn the_history_has_the_address_of_a_client_behind_haproxy() {
    in_namespaces(&["haproxy -v", "curl --version"], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let robot = cluster.ask("service-account create robot");
        let _gateway = start_gateway(&cluster, "--load-balancer 127.0.0.1");
        let listen = |port, version| {
            format!("listen {port}\n bind 127.0.0.1:{port}\n server one 127.0.0.1:8000 {version}\n")
        };
        let config = [
            "defaults\n maxconn 9\n timeout connect 9s\n timeout client 9s\n timeout server 9s\n"
                .to_owned(),
            listen(8001, "send-proxy"),
            listen(8002, "send-proxy-v2"),
        ];
        fs::write(cluster.path("haproxy.cfg"), config.concat()).unwrap();
        let _balancer = Background(
            Command::new("haproxy").arg("-f").arg(cluster.path("haproxy.cfg")).spawn().unwrap(),
        );
        let credentials = format!(
            "{}:{}",
            robot["clientId"].as_str().unwrap(),
            robot["clientSecret"].as_str().unwrap()
        );
        for (port, client) in [(8001, "127.0.0.71"), (8002, "127.0.0.72")] {
            let mut curl = Command::new("curl");
            curl.args([
                "-sf",
                "--interface",
                client,
                "-u",
                &credentials,
                "-d",
                "grant_type=client_credentials",
            ]);
            curl.arg(format!("http://127.0.0.1:{port}/api/v2/token"));
            wait_until("a token", || curl.output().unwrap().status.success());
            assert!(cluster.print("history --entity-name robot -o json").contains(client));
        }
    });
}

/// The server here only records, since the point is what would reach a real one's parser.
#[test]
fn a_stranger_gets_only_a_few_small_plain_frames_through_to_the_bus() {
    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let server = TcpListener::bind("127.0.0.1:8001").unwrap();
        let _gateway = start_gateway(&cluster, "--bus-websocket ws://127.0.0.1:8001");
        let frame = |first: u8, bytes: u16| {
            [&[first, 0xfe][..], &bytes.to_be_bytes(), &vec![0; 4 + usize::from(bytes)]].concat()
        };
        let huge = [&[0x82, 0xff][..], &u64::MAX.to_be_bytes(), &[0; 64]].concat();
        let refused = b"\x82\x0f-ERR 'x\r\nPONG\r\n".as_slice();
        let accepted = b"\x82\x06PONG\r\n".as_slice();
        // Each case is what the client sends, what the server says, and how many bytes reach the server.
        let cases = [
            (huge, refused, 0),
            (frame(0xc2, 200), refused, 0),
            (frame(0x02, 10_000).repeat(3), refused, 10_008),
            (frame(0x02, 126).repeat(50), refused, 32 * 134),
            (frame(0x82, 10_000).repeat(3), accepted, 30_024),
        ];
        thread::scope(|scope| {
            for (sent, said, expected) in cases {
                let mut client = send("127.0.0.1:8000", UPGRADE.as_bytes());
                let (mut relayed, _) = server.accept().unwrap();
                assert!(!read_head(&relayed).contains("deflate"));
                relayed
                    .write_all(
                        b"HTTP/1.1 101 \r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
                    )
                    .unwrap();
                assert!(read_head(&client).contains("101"));
                client.write_all(&sent).unwrap();
                relayed.write_all(said).unwrap();
                if said == accepted {
                    client.shutdown(std::net::Shutdown::Write).unwrap();
                }
                scope.spawn(move || {
                    assert_eq!(rest_of(relayed).len(), expected);
                    drop(client);
                });
            }
        });
    });
}
