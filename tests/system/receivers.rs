//! Minimal HTTP and SMTP servers on loopback, which record what they are sent.
//!
//! They stand in for webhooks, trace collectors and mail servers. A test chooses the status with
//! which they answer, and can change it at any time.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
    thread,
};

use super::cluster::{text, wait_for};

/// One HTTP request, or one mail message.
#[derive(Clone, Default)]
pub struct Received {
    /// For HTTP, the request's path. For SMTP, the commands that came before the message.
    pub envelope: String,
    /// The headers, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    /// The status with which the server answered.
    pub status: u16,
}

/// A handle to a server. The server runs until the test process exits.
#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    status: Arc<AtomicU16>,
    received: Arc<Mutex<Vec<Received>>>,
}

type Stream = BufReader<TcpStream>;

fn read_line(stream: &mut Stream) -> Option<String> {
    stream.lines().next()?.ok()
}

/// Reads up to a line that equals `terminator`, or to the stream's end, and joins the lines.
fn read_lines_until(stream: &mut Stream, terminator: &str) -> String {
    let mut lines = Vec::new();
    while let Some(line) = read_line(stream)
        && line != terminator
    {
        lines.push(line);
    }
    lines.join("\n")
}

fn read_headers(stream: &mut Stream) -> BTreeMap<String, String> {
    // A long mail header is folded, so that it continues on lines that start with a space.
    let unfolded = read_lines_until(stream, "").replace("\n ", " ");
    unfolded
        .lines()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect()
}

impl Receiver {
    /// Starts an HTTP server that answers 200 at first.
    pub fn http() -> Self {
        Self::start("http", 200, Self::serve_http)
    }

    /// Starts an SMTP server that answers 250 to each message at first. It refuses recipients at
    /// `gone.example.com` permanently, and those at `full.example.com` temporarily.
    pub fn smtp() -> Self {
        Self::start("smtp", 250, Self::serve_smtp)
    }

    /// Serves one connection at a time. `serve` returns `None` to give up on a connection.
    fn start(scheme: &str, status: u16, serve: fn(&Self, &mut Stream) -> Option<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver = Self {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            status: Arc::new(status.into()),
            received: Arc::default(),
        };
        let server = receiver.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                serve(&server, &mut BufReader::new(stream));
            }
        });
        receiver
    }

    fn serve_http(&self, stream: &mut Stream) -> Option<()> {
        let request_line = read_line(stream)?;
        let path = request_line.split(' ').nth(1)?.to_owned();
        let headers = read_headers(stream);
        let body_bytes = headers.get("content-length")?.parse().ok()?;
        let status = self.status.load(SeqCst);
        let mut body = vec![0; body_bytes];
        stream.read_exact(&mut body).ok()?;
        self.received.lock().unwrap().push(Received { envelope: path, headers, body, status });

        // The location lets a test answer with a redirect, and see whether the sender follows it.
        let response = format!(
            "HTTP/1.1 {status} \r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\
             connection: close\r\n\r\n"
        );
        stream.get_mut().write_all(response.as_bytes()).ok()
    }

    fn serve_smtp(&self, stream: &mut Stream) -> Option<()> {
        let mut commands = String::new();
        let mut reply = "220 ready".to_owned();
        loop {
            write!(stream.get_mut(), "{reply}\r\n").ok()?;
            let command = read_line(stream)?;
            commands += &format!("{command}\n");
            reply = match command.get(..4)? {
                "EHLO" => "250-hello\r\n250 AUTH PLAIN".into(),
                "AUTH" => "235 welcome".into(),
                "RCPT" if command.contains("@gone.example.com") => "550 no such mailbox".into(),
                "RCPT" if command.contains("@full.example.com") => "452 no room".into(),
                "QUIT" => return write!(stream.get_mut(), "221 bye\r\n").ok(),
                "DATA" => {
                    write!(stream.get_mut(), "354 go on\r\n").ok()?;
                    let headers = read_headers(stream);
                    let status = self.status.load(SeqCst);
                    let body = read_lines_until(stream, ".").into_bytes();
                    let message = Received { envelope: commands.clone(), headers, body, status };
                    self.received.lock().unwrap().push(message);
                    format!("{status} noted")
                }
                _ => "250 fine".into(),
            };
        }
    }

    /// Sets the status with which later requests or messages are answered.
    pub fn answer(&self, status: u16) {
        self.status.store(status, SeqCst);
    }

    /// Returns everything that has been received, oldest first.
    pub fn all(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    /// Waits for a request or message that has this text in its body and was answered with this
    /// status, and returns the first such one.
    #[track_caller]
    pub fn expect(&self, wanted: &str, status: u16) -> Received {
        let is_match = |received: &Received| {
            received.status == status && text(&received.body).contains(wanted)
        };
        wait_for(wanted, || self.all().into_iter().find(is_match))
    }
}
