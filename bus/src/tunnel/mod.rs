//! Byte streams between a client and a node's agent, carried over the bus.
//!
//! A tunnel has three layers. `segments` makes one reliable stream out of messages that may be
//! lost. `link` runs that protocol on the bus. Yamux divides the result into many streams, each
//! with separate flow control. Only the client opens streams, and each begins with an `Open`
//! message and the agent's reply.

mod link;
mod segments;

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    sync::{Arc, OnceLock},
    task::Poll,
};

use allot_bus_schemas::{self as schemas, Open, Refusal, TunnelReply, limits::MIB};
use prost::Message;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_buf, split},
    sync::{mpsc, oneshot, watch},
};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Config, Connection, Mode};

/// A tunnel can have this many streams open at once.
pub const MAX_STREAMS: usize = 1_024;

/// The total of all streams' receive windows. Each stream may have 256 KiB in flight, and busy
/// streams share the rest.
const WINDOWS_BYTES: usize = MAX_STREAMS * 256 * 1024 + 16 * MIB;

/// The maximum size of a message that is framed by [`write_message`].
const MESSAGE_BYTES: usize = MIB;

pub type Stream = Compat<yamux::Stream>;

/// A signed-in connection to the bus, on which one end of a tunnel can run.
pub trait Endpoint: Clone + Send + Sync + 'static {
    fn nats(&self) -> &async_nats::Client;
    fn login(&self) -> &str;
}

fn config() -> Config {
    let mut config = Config::default();
    config.set_max_num_streams(MAX_STREAMS).set_max_connection_receive_window(Some(WINDOWS_BYTES));
    config.set_split_send_size(segments::SEGMENT_BYTES);
    config
}

/// The client's end of a tunnel. Dropping the last clone ends the tunnel and all its streams.
#[derive(Clone)]
pub struct Tunnel {
    /// What the services granted: the tunnel's id, its pod, and what it may carry.
    pub terms: Arc<schemas::Tunnel>,
    openings: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
    /// The reason why the tunnel ended, if it ended abnormally.
    failure: Arc<OnceLock<Refusal>>,
}

/// Drives the connection, and opens a stream for each request, until either ends.
async fn open_streams<T>(
    mut connection: Connection<T>,
    mut requests: mpsc::Receiver<oneshot::Sender<yamux::Stream>>,
) where
    T: futures_util::AsyncRead + futures_util::AsyncWrite + Unpin,
{
    let mut waiting = VecDeque::new();
    poll_fn(|context| {
        while let Poll::Ready(next) = requests.poll_recv(context) {
            let Some(next) = next else { return Poll::Ready(()) };
            waiting.push_back(next);
        }
        loop {
            // This call moves the bytes of all streams. The agent opens no stream, so it is
            // ready only when the connection has ended.
            if connection.poll_next_inbound(context).is_ready() {
                return Poll::Ready(());
            }
            match waiting.front().map(|_| connection.poll_new_outbound(context)) {
                Some(Poll::Ready(Ok(stream))) => {
                    if let Some(requester) = waiting.pop_front() {
                        // The requester may have stopped waiting.
                        requester.send(stream).ok();
                    }
                }
                Some(Poll::Ready(Err(_))) => return Poll::Ready(()),
                Some(Poll::Pending) | None => return Poll::Pending,
            }
        }
    })
    .await;
    poll_fn(|context| connection.poll_close(context)).await.ok();
}

impl Tunnel {
    /// Starts the client's end of a tunnel that the services have granted.
    ///
    /// The tunnel ends when `closing` changes. `closing` is dropped once the agent has been sent
    /// notice of the end, so the owner of its sender can wait for that before exiting.
    pub async fn start(
        endpoint: &impl Endpoint,
        terms: schemas::Tunnel,
        mut closing: watch::Receiver<()>,
    ) -> Result<Self, Refusal> {
        let (link, pipe) = link::Link::new(endpoint, &terms.id, &terms.node_login).await?;
        let (openings, requests) = mpsc::channel(MAX_STREAMS);
        let failure = Arc::new(OnceLock::new());
        let tunnel = Self { terms: Arc::new(terms), openings, failure: failure.clone() };
        let connection = Connection::new(pipe.compat(), config(), Mode::Client);
        tokio::spawn(open_streams(connection, requests));
        tokio::spawn(async move {
            let closed = async {
                closing.changed().await.ok();
                Refusal::conflict("the tunnel has been closed")
            };
            link.run(closed, |refusal| {
                failure.get_or_init(|| refusal);
            })
            .await;
        });
        Ok(tunnel)
    }

    /// Opens a stream. Having more than [`MAX_STREAMS`] open at once ends the tunnel.
    pub async fn open(&self, open: &Open) -> Result<Stream, Refusal> {
        let opened = async {
            let (asker, answer) = oneshot::channel();
            self.openings.send(asker).await.ok()?;
            let mut stream = answer.await.ok()?.compat();
            write_message(&mut stream, open).await.ok()?;
            let reply: TunnelReply = read_message(&mut stream).await.ok()??;
            Some((reply, stream))
        };
        let (reply, stream) = opened.await.ok_or_else(|| self.failure())?;
        reply.refusal.map_or(Ok(stream), Err)
    }

    pub fn is_closed(&self) -> bool {
        self.openings.is_closed()
    }

    pub async fn closed(&self) -> Refusal {
        self.openings.closed().await;
        self.failure()
    }

    /// Returns the reason why a stream ended before it should have.
    pub fn failure(&self) -> Refusal {
        self.failure.get().cloned().unwrap_or_else(|| {
            Refusal::conflict("the pod has ended; `allot workload why` says why")
        })
    }
}

/// The agent's end of a tunnel.
pub struct Entrance<E> {
    link: link::Link<E>,
    pipe: tokio::io::DuplexStream,
}

impl<E: Endpoint> Entrance<E> {
    /// Subscribes to the tunnel, so that nothing that the client sends from now on is missed.
    pub async fn new(endpoint: &E, terms: &schemas::Tunnel) -> Result<Self, Refusal> {
        let (link, pipe) = link::Link::new(endpoint, &terms.id, &terms.login).await?;
        Ok(Self { link, pipe })
    }

    /// Passes each new stream to `take`, until the client closes the tunnel or falls silent, or
    /// `revoked` completes.
    pub async fn serve(self, mut take: impl FnMut(Stream), revoked: impl Future<Output = Refusal>) {
        let mut connection = Connection::new(self.pipe.compat(), config(), Mode::Server);
        let streams = async move {
            while let Some(Ok(stream)) =
                poll_fn(|context| connection.poll_next_inbound(context)).await
            {
                take(stream.compat());
            }
        };
        tokio::join!(streams, self.link.run(revoked, drop));
    }
}

/// Copies bytes both ways until both directions have ended. A failure in one direction does not cut
/// off what the other has yet to carry.
pub async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let (from_one, to_one) = split(one);
    let (from_other, to_other) = split(other);
    tokio::join!(pour(from_one, to_other), pour(from_other, to_one));
}

/// Copies one direction of a [`splice`]. A failure ends the stream, as the end of the input does.
pub async fn pour(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    copy_buf(&mut BufReader::with_capacity(segments::SEGMENT_BYTES / 2, from), &mut to).await.ok();
    to.shutdown().await.ok();
}

/// Writes a message, preceded by its length as four big-endian bytes.
pub async fn write_message(
    to: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> io::Result<()> {
    let length = u32::try_from(message.encoded_len()).map_err(io::Error::other)?;
    to.write_all(&[&length.to_be_bytes()[..], &message.encode_to_vec()].concat()).await?;
    to.flush().await
}

/// Reads what [`write_message`] wrote. Returns `None` at the end of the stream.
pub async fn read_message<T: Message + Default>(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<T>> {
    let length = match from.read_u32().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        length => length? as usize,
    };
    if length > MESSAGE_BYTES {
        return Err(io::Error::other("a message in the tunnel is over 1 MiB"));
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).await?;
    Ok(Some(T::decode(bytes.as_slice())?))
}
