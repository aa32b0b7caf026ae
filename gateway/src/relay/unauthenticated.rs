//! Bounds what a client may send to a NATS server before that server has accepted its credentials.
//!
//! Anyone can open `/bus`, and the servers' WebSocket parser has had faults that one frame could
//! exploit. So at first only a few small, uncompressed frames get through. The relay watches the
//! server's frames for a reply that only an authenticated client gets. Whatever else the client has
//! sent waits until then, and from then on bytes are copied both ways without being parsed. If no
//! such reply comes in time, the connection is closed.

use std::{io, time::Duration};

use allot_bus_schemas::limits::KIB;
use allot_client::tunnel::pour;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    sync::watch,
    time::timeout,
};

/// The limit on all the payloads of an unauthenticated client together. A `CONNECT` with the
/// largest JWT that Allot issues is under 4 KiB.
const MAX_CLIENT_BYTES: u64 = 16 * KIB as u64;
const MAX_CLIENT_FRAMES: usize = 32;

/// A server sends a larger frame only to deliver messages, which an unauthenticated client does not
/// get. Such a frame therefore proves authentication without being read.
const MAX_INSPECTED_SERVER_FRAME_BYTES: u64 = 4 * MAX_CLIENT_BYTES;

/// Clients send `PING` right after `CONNECT`, so this allows for two round trips on the worst of
/// networks.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);

/// A server sends none of these to a client whose credentials it has not accepted.
const AUTHENTICATED_REPLIES: [&[u8]; 4] = [b"PONG", b"+OK", b"MSG ", b"HMSG "];

/// The header of a WebSocket frame, as RFC 6455 lays it out.
struct FrameHeader {
    bytes: Vec<u8>,
    payload_bytes: u64,
}

impl FrameHeader {
    // These are in the first byte.
    const RESERVED_BITS: u8 = 0x70;
    const CONTROL_OPCODE_BIT: u8 = 0x08;
    // These are in the second byte.
    const MASK_BIT: u8 = 0x80;
    const LENGTH_BITS: u8 = 0x7f;

    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut bytes = vec![0; 2];
        from.read_exact(&mut bytes).await?;
        let short_length = bytes[1] & Self::LENGTH_BITS;
        let extended_length_bytes = match short_length {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let mask_bytes = if bytes[1] & Self::MASK_BIT == 0 { 0 } else { 4 };
        bytes.resize(2 + extended_length_bytes + mask_bytes, 0);
        from.read_exact(&mut bytes[2..]).await?;

        let payload_bytes = match &bytes[2..2 + extended_length_bytes] {
            [] => short_length.into(),
            big_endian => {
                big_endian.iter().fold(0, |length, byte| (length << 8) | u64::from(*byte))
            }
        };
        Ok(Self { bytes, payload_bytes })
    }

    /// One of the reserved bits marks a frame as compressed.
    fn has_reserved_bits(&self) -> bool {
        self.bytes[0] & Self::RESERVED_BITS != 0
    }

    fn is_control(&self) -> bool {
        self.bytes[0] & Self::CONTROL_OPCODE_BIT != 0
    }

    /// Reads the payload, forwards the whole frame, and returns the payload. The caller must have
    /// checked that the payload is small.
    async fn forward_frame(
        &self,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<Vec<u8>> {
        let mut payload = vec![0; self.payload_bytes as usize];
        from.read_exact(&mut payload).await?;
        to.write_all(&[self.bytes.as_slice(), &payload].concat()).await?;
        to.flush().await?;
        Ok(payload)
    }
}

/// Relays a WebSocket in both directions until it ends.
pub async fn relay(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let (mut from_client, mut to_client) = split(client);
    let (mut from_server, mut to_server) = split(server);
    let (set_authenticated, is_authenticated) = watch::channel(false);
    let inbound = async {
        limit_until_authenticated(&mut from_client, &mut to_server, is_authenticated).await?;
        pour(from_client, to_server).await;
        io::Result::Ok(())
    };
    let outbound = async {
        let authenticated = inspect_until_authenticated(&mut from_server, &mut to_client);
        timeout(AUTHENTICATION_TIMEOUT, authenticated).await??;
        set_authenticated.send_replace(true);
        pour(from_server, to_client).await;
        Ok(())
    };
    tokio::try_join!(inbound, outbound).ok();
}

/// Forwards the client's frames while they are within the limits, and holds back the first that is
/// not. This returns once the client is authenticated and all that was read has been forwarded.
async fn limit_until_authenticated(
    from_client: &mut (impl AsyncRead + Unpin),
    to_server: &mut (impl AsyncWrite + Unpin),
    mut is_authenticated: watch::Receiver<bool>,
) -> io::Result<()> {
    let mut bytes_left = MAX_CLIENT_BYTES;
    let mut frames_left = MAX_CLIENT_FRAMES;
    loop {
        let header = FrameHeader::read(from_client).await?;
        let is_within_limits =
            frames_left > 0 && header.payload_bytes <= bytes_left && !header.has_reserved_bits();
        if *is_authenticated.borrow() || !is_within_limits {
            is_authenticated.wait_for(|is_set| *is_set).await.map_err(io::Error::other)?;
            to_server.write_all(&header.bytes).await?;
            return to_server.flush().await;
        }
        bytes_left -= header.payload_bytes;
        frames_left -= 1;
        header.forward_frame(from_client, to_server).await?;
    }
}

/// Forwards the server's frames until one shows that it has accepted the client's credentials.
async fn inspect_until_authenticated(
    from_server: &mut (impl AsyncRead + Unpin),
    to_client: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    loop {
        let header = FrameHeader::read(from_server).await?;
        if header.payload_bytes > MAX_INSPECTED_SERVER_FRAME_BYTES {
            return to_client.write_all(&header.bytes).await;
        }
        let payload = header.forward_frame(from_server, to_client).await?;
        // A control frame proves nothing, because its payload may be an echo of the client's.
        if !header.is_control() && has_authenticated_reply(&payload) {
            return Ok(());
        }
    }
}

/// Nothing after an error counts, because an error may quote what the client sent.
fn has_authenticated_reply(payload: &[u8]) -> bool {
    payload
        .split(|byte| *byte == b'\n')
        .take_while(|line| !line.starts_with(b"-ERR"))
        .any(|line| AUTHENTICATED_REPLIES.iter().any(|reply| line.starts_with(reply)))
}
