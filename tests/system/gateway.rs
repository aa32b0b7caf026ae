//! How the gateway treats connections: idle ones, too many of them, those that come through a load
//! balancer, and those to `/bus` from a stranger, meaning a client that has not authenticated.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    thread,
};

use allot_bus_schemas::credentials::SIGN_IN_PATH;

use super::{
    cluster::{ALLOT, Background, Cluster, TIMEOUT, text, wait_for, wait_until},
    tools::in_namespaces,
};

const HEALTH_REQUEST: &str = "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n";

/// A request to open a WebSocket to the bus, which also asks for compression.
pub const UPGRADE_REQUEST: &str = "GET /bus HTTP/1.1\r\nHost: x\r\n\
    Connection: upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
    Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";

const UPGRADE_RESPONSE: &str = "HTTP/1.1 101 \r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";

/// A fixed port is safe, because only tests in their own network namespace start a second gateway.
pub const SECOND_GATEWAY: &str = "127.0.0.1:8000";

pub fn connect_and_send(address: &str, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Returns what arrives until the gateway closes or resets the connection.
#[track_caller]
pub fn read_until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    bytes
}

/// Reads the first line and the headers of an HTTP message, and returns them in lower case.
pub fn read_head(stream: &TcpStream) -> String {
    // A buffer of one byte cannot swallow anything that follows the headers.
    let lines = BufReader::with_capacity(1, stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    head.join("\n").to_lowercase()
}

pub fn start_second_gateway(cluster: &Cluster, flags: &str) -> Background {
    let config = cluster.layout.config("gateway.json");
    let line = format!(
        "gateway --config {} --name second --listen {SECOND_GATEWAY} {flags}",
        config.display()
    );
    let gateway = Background(cluster.command(&line).spawn().unwrap());
    wait_for("the gateway", || TcpStream::connect(SECOND_GATEWAY).ok());
    gateway
}

#[test]
fn the_binary_is_position_independent() {
    // Bytes 16 and 17 of an ELF file give its type, which is `ET_DYN` for such a binary.
    const ET_DYN: [u8; 2] = 3_u16.to_ne_bytes();
    let mut header = [0; 18];
    fs::File::open(ALLOT).unwrap().read_exact(&mut header).unwrap();
    assert_eq!(header[16..], ET_DYN);
}

#[test]
fn silent_idle_and_half_sent_connections_are_closed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let address = cluster.url().replace("http://", "");
    let unfinished_post = |path| {
        format!(
            "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n\
             Content-Length: 9\r\n\r\n{{"
        )
    };
    let openings = [
        // This client sends nothing.
        String::new(),
        // This one never ends its headers.
        "GET / HTTP/1.1\r\nHost: x\r\n".into(),
        // This one goes idle after a whole request.
        HEALTH_REQUEST.into(),
        // This one sends the HTTP/2 preface and its settings, but no request.
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".into(),
        unfinished_post(SIGN_IN_PATH),
        unfinished_post("/api/v2/token"),
        // This one opens a WebSocket to the bus, and never authenticates.
        UPGRADE_REQUEST.into(),
    ];

    // All of the connections are opened before any is read, so that their timeouts overlap.
    let streams = openings.map(|opening| connect_and_send(&address, &opening));
    let answers = streams.map(|stream| text(&read_until_closed(stream)));
    assert!(answers[2].ends_with("alive\n"), "{answers:?}");
    assert!(answers[4].contains("has not come within"), "{answers:?}");
}

#[test]
fn idle_connections_get_tcp_keepalive_probes() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let address = cluster.url().replace("http://", "");
    let stream = connect_and_send(&address, HEALTH_REQUEST);
    read_head(&stream);

    let gateways_end = format!("dport = :{}", stream.local_addr().unwrap().port());
    wait_until("the kernel to keep it alive", || {
        let sockets = Command::new("ss").args(["-Htno", &gateways_end]).output().unwrap();
        text(&sockets.stdout).contains("timer:(keepalive")
    });
}

#[test]
fn connections_are_capped_in_all_and_for_each_client_behind_a_load_balancer() {
    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let _gateway =
            start_second_gateway(&cluster, "--max-connections 8 --load-balancer 127.0.0.0/8");
        // The test acts as the load balancer, and names a client in a PROXY protocol header.
        let try_connect_as = |client: u8| {
            let request = format!("PROXY TCP4 192.0.2.{client} 192.0.2.99 1 2\r\n{HEALTH_REQUEST}");
            let stream = connect_and_send(SECOND_GATEWAY, &request);
            if read_head(&stream).starts_with("http/1.1 200") { Some(stream) } else { None }
        };
        let connect_as = |client: u8| wait_for("a connection", || try_connect_as(client));

        // One client may have a quarter of the eight connections.
        let mut connections = vec![connect_as(1), connect_as(1)];
        assert!(try_connect_as(1).is_none());

        // Six other clients take the rest.
        connections.extend((2..8).map(connect_as));
        assert!(try_connect_as(8).is_none());

        connections.remove(0);
        wait_for("the connection that is free again", || try_connect_as(1));
    });
}

#[test]
fn the_history_has_the_address_of_a_client_behind_haproxy() {
    in_namespaces(&["haproxy -v", "curl --version"], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let account = cluster.ask("service-account create robot");
        let _gateway = start_second_gateway(&cluster, "--load-balancer 127.0.0.1");

        // HAProxy has one port for each version of the PROXY protocol.
        let defaults =
            "defaults\n maxconn 9\n timeout connect 9s\n timeout client 9s\n timeout server 9s\n";
        let listen = |port, option| {
            format!(
                "listen {port}\n bind 127.0.0.1:{port}\n server one {SECOND_GATEWAY} {option}\n"
            )
        };
        let sections =
            [defaults.to_owned(), listen(8001, "send-proxy"), listen(8002, "send-proxy-v2")];
        let config_path = cluster.path("haproxy.cfg");
        fs::write(&config_path, sections.concat()).unwrap();
        let _haproxy =
            Background(Command::new("haproxy").arg("-f").arg(&config_path).spawn().unwrap());

        let client_id = account["clientId"].as_str().unwrap();
        let client_secret = account["clientSecret"].as_str().unwrap();
        let credentials = format!("{client_id}:{client_secret}");
        for (port, client_address) in [(8001, "127.0.0.71"), (8002, "127.0.0.72")] {
            let mut curl = Command::new("curl");
            curl.args(["-sf", "--interface", client_address]);
            curl.args(["-u", &credentials, "-d", "grant_type=client_credentials"]);
            curl.arg(format!("http://127.0.0.1:{port}/api/v2/token"));
            wait_until("a token", || curl.output().unwrap().status.success());
            assert!(cluster.print("history --entity-name robot -o json").contains(client_address));
        }
    });
}

/// Builds a client's WebSocket frame, with a 16-bit length, and zeros as its mask and payload. Its
/// header takes 8 bytes.
fn websocket_frame(first_byte: u8, payload_bytes: u16) -> Vec<u8> {
    let mut frame = vec![first_byte, 0xfe];
    frame.extend(payload_bytes.to_be_bytes());
    frame.extend(vec![0; 4 + usize::from(payload_bytes)]);
    frame
}

/// The test takes the place of the NATS server, and counts the bytes that would reach its parser.
#[test]
fn a_stranger_gets_only_a_few_small_plain_frames_through_to_the_bus() {
    // These are first bytes of binary frames.
    const FINAL: u8 = 0x82;
    const FRAGMENT: u8 = 0x02;
    const COMPRESSED: u8 = 0xc2;
    // These are the server's answers to a client's credentials. A `PONG` that follows an error must
    // not count as acceptance.
    const REFUSED: &[u8] = b"\x82\x0f-ERR 'x\r\nPONG\r\n";
    const ACCEPTED: &[u8] = b"\x82\x06PONG\r\n";

    in_namespaces(&[], || {
        let cluster = Cluster::start("--nodes 1 --hollow");
        let server = TcpListener::bind("127.0.0.1:8001").unwrap();
        let _gateway = start_second_gateway(&cluster, "--bus-websocket ws://127.0.0.1:8001");

        let frame_of_max_length = [&[FINAL, 0xff][..], &u64::MAX.to_be_bytes(), &[0; 64]].concat();
        // Each case is what the client sends, what the server answers, and how many bytes reach the
        // server. The limits for a stranger are 16 KiB and 32 frames.
        let cases = [
            (frame_of_max_length, REFUSED, 0),
            (websocket_frame(COMPRESSED, 200), REFUSED, 0),
            (websocket_frame(FRAGMENT, 10_000).repeat(3), REFUSED, 10_008),
            (websocket_frame(FRAGMENT, 126).repeat(50), REFUSED, 32 * 134),
            (websocket_frame(FINAL, 10_000).repeat(3), ACCEPTED, 30_024),
        ];
        thread::scope(|scope| {
            for (frames, answer, expected_bytes) in cases {
                // The gateway relays the handshake, without the request for compression.
                let mut client = connect_and_send(SECOND_GATEWAY, UPGRADE_REQUEST);
                let (mut relayed, _) = server.accept().unwrap();
                assert!(!read_head(&relayed).contains("deflate"));
                relayed.write_all(UPGRADE_RESPONSE.as_bytes()).unwrap();
                assert!(read_head(&client).contains("101"));

                client.write_all(&frames).unwrap();
                relayed.write_all(answer).unwrap();
                if answer == ACCEPTED {
                    client.shutdown(Shutdown::Write).unwrap();
                }
                // The gateway may close a connection only at a timeout, so the cases wait together.
                scope.spawn(move || {
                    let _keep_open = client;
                    assert_eq!(read_until_closed(relayed).len(), expected_bytes);
                });
            }
        });
    });
}
