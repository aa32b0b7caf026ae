//! Servers on loopback that keep what they are sent: one of HTTP, and one of SMTP.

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

#[derive(Clone, Default)]
pub struct Received {
    /// The request's path, or the commands that came before the message.
    pub envelope: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub status: u16,
}

#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    status: Arc<AtomicU16>,
    received: Arc<Mutex<Vec<Received>>>,
}

type Stream = BufReader<TcpStream>;

fn line(stream: &mut Stream) -> Option<String> {
    stream.lines().next()?.ok()
}

fn headers(stream: &mut Stream) -> BTreeMap<String, String> {
    let lines = std::iter::from_fn(|| line(stream))
        .take_while(|own| !own.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
        .replace("\n ", " ");
    lines
        .lines()
        .filter_map(|own| own.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect()
}

impl Receiver {
    fn start(scheme: &str, status: u16, serve: fn(&Self, &mut Stream) -> Option<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = Self {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            status: Arc::new(status.into()),
            received: Arc::default(),
        };
        let shared = own.clone();
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| _ = serve(&shared, &mut BufReader::new(stream)))
        });
        own
    }

    pub fn http() -> Self {
        Self::start("http", 200, |own, stream| {
            let (envelope, headers) =
                (line(stream)?.split(' ').nth(1)?.to_owned(), headers(stream));
            let (mut body, status) =
                (vec![0; headers.get("content-length")?.parse().ok()?], own.status.load(SeqCst));
            stream.read_exact(&mut body).ok()?;
            let head = format!(
                "HTTP/1.1 {status} \r\nlocation: /elsewhere\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            );
            own.received.lock().unwrap().push(Received { envelope, headers, body, status });
            stream.get_mut().write_all(head.as_bytes()).ok()
        })
    }

    /// It has no mailbox at `gone.example.com`, and those at `full.example.com` are full.
    pub fn smtp() -> Self {
        Self::start("smtp", 250, |own, stream| {
            let (mut envelope, mut reply) = (String::new(), "220 ready".to_owned());
            loop {
                write!(stream.get_mut(), "{reply}\r\n").ok()?;
                let command = line(stream)?;
                envelope += &format!("{command}\n");
                reply = match command.get(..4)? {
                    "EHLO" => "250-hello\r\n250 AUTH PLAIN".into(),
                    "AUTH" => "235 welcome".into(),
                    "RCPT" if command.contains("@gone.example.com") => "550 no such mailbox".into(),
                    "RCPT" if command.contains("@full.example.com") => "452 no room".into(),
                    "QUIT" => return write!(stream.get_mut(), "221 bye\r\n").ok(),
                    "DATA" => {
                        write!(stream.get_mut(), "354 go on\r\n").ok()?;
                        let (headers, status) = (headers(stream), own.status.load(SeqCst));
                        let body = std::iter::from_fn(|| line(stream))
                            .take_while(|own| own != ".")
                            .collect::<Vec<_>>()
                            .join("\n")
                            .into();
                        own.received.lock().unwrap().push(Received {
                            envelope: envelope.clone(),
                            headers,
                            body,
                            status,
                        });
                        format!("{status} noted")
                    }
                    _ => "250 fine".into(),
                };
            }
        })
    }

    pub fn answer(&self, status: u16) {
        self.status.store(status, SeqCst);
    }

    pub fn all(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    /// The first that has this text and was given this answer.
    #[track_caller]
    pub fn expect(&self, wanted: &str, status: u16) -> Received {
        wait_for(wanted, || {
            self.all()
                .into_iter()
                .find(|own| own.status == status && text(&own.body).contains(wanted))
        })
    }
}
