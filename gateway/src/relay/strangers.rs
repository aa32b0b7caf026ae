//! Bounding what a client may send to a NATS server before that server has accepted its credentials.
//!
//! Anyone can open `/bus`, and the servers' WebSocket parser has had faults that one frame could exploit. So until the
//! server has answered a command with something other than an error, only a few small, plain frames get through. What the
//! client has sent beyond those waits, and is passed on once it has signed in.

use std::{io, time::Duration};

use allot_bus_schemas::limits::KIB;
use allot_client::tunnel::pour;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    sync::watch,
    time::timeout,
};

/// A `CONNECT` with the largest JWT that Allot issues is under 4 KiB.
const MAX_BYTES: u64 = 16 * KIB as u64;
const MAX_FRAMES: usize = 32;

/// Clients send `PING` right after `CONNECT`, so this is two round trips on the worst of networks.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(10);

/// A server sends none of these to a client whose credentials it has not accepted.
const SIGNS_OF_ACCEPTANCE: [&[u8]; 4] = [b"PONG", b"+OK", b"MSG ", b"HMSG "];

/// The head of a frame, as RFC 6455 lays it out.
struct Head {
    bytes: Vec<u8>,
    payload_bytes: u64,
}

impl Head {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut bytes = vec![0; 2];
        from.read_exact(&mut bytes).await?;
        let short_length = bytes[1] & 0x7f;
        let length_bytes = match short_length {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let mask_bytes = if bytes[1] & 0x80 == 0 { 0 } else { 4 };
        bytes.resize(2 + length_bytes + mask_bytes, 0);
        from.read_exact(&mut bytes[2..]).await?;
        let long_length = bytes[2..2 + length_bytes]
            .iter()
            .fold(0, |length, byte| (length << 8) | u64::from(*byte));
        Ok(Self {
            payload_bytes: if length_bytes == 0 { short_length.into() } else { long_length },
            bytes,
        })
    }

    /// One of the reserved bits says that a frame is compressed.
    fn has_reserved_bits(&self) -> bool {
        self.bytes[0] & 0x70 != 0
    }

    /// Reads the payload, which must be known to be small, and passes the whole frame on. Returns the payload.
    async fn pass_on(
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

pub async fn relay(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let (mut from_client, mut to_client) = split(client);
    let (mut from_server, mut to_server) = split(server);
    let (accepted, is_accepted) = watch::channel(false);
    let inbound = async {
        pass_bounded(&mut from_client, &mut to_server, is_accepted).await?;
        pour(from_client, to_server).await;
        io::Result::Ok(())
    };
    let outbound = async {
        timeout(SIGN_IN_TIMEOUT, pass_until_accepted(&mut from_server, &mut to_client)).await??;
        accepted.send_replace(true);
        pour(from_server, to_client).await;
        Ok(())
    };
    tokio::try_join!(inbound, outbound).ok();
}

/// Returns once the client has signed in, having passed on all that it has read.
async fn pass_bounded(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    mut is_accepted: watch::Receiver<bool>,
) -> io::Result<()> {
    let mut bytes_left = MAX_BYTES;
    let mut frames_left = MAX_FRAMES;
    loop {
        let head = Head::read(from).await?;
        if *is_accepted.borrow()
            || frames_left == 0
            || head.payload_bytes > bytes_left
            || head.has_reserved_bits()
        {
            is_accepted.wait_for(|is_accepted| *is_accepted).await.map_err(io::Error::other)?;
            to.write_all(&head.bytes).await?;
            return to.flush().await;
        }
        bytes_left -= head.payload_bytes;
        frames_left -= 1;
        head.pass_on(from, to).await?;
    }
}

async fn pass_until_accepted(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    loop {
        let head = Head::read(from).await?;
        // Only messages make a frame this large, and a stranger gets none.
        if head.payload_bytes > 4 * MAX_BYTES {
            to.write_all(&head.bytes).await?;
            return Ok(());
        }
        let payload = head.pass_on(from, to).await?;
        // A control frame's payload is the client's own, sent back, and an error may quote the client too.
        let is_data = head.bytes[0] & 0x08 == 0;
        let mut lines =
            payload.split(|byte| *byte == b'\n').take_while(|line| !line.starts_with(b"-ERR"));
        if is_data
            && lines.any(|line| SIGNS_OF_ACCEPTANCE.iter().any(|sign| line.starts_with(sign)))
        {
            return Ok(());
        }
    }
}
