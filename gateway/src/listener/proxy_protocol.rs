//! Reading a client's address from the header that a TCP load balancer sends first, in version 1 or 2 of the PROXY protocol.

use std::{io, net::SocketAddr};

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The protocol's own bound for version 1.
const MAX_LINE_BYTES: usize = 107;

/// Reads no byte beyond the header. Returns `None` if it names no client, as with a health check.
pub async fn read_client(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    // No header of version 1 is shorter than the signature of version 2.
    let mut header = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        header.extend(stream.read_u16().await?.to_be_bytes());
        let length = stream.read_u16().await?;
        header.extend(length.to_be_bytes());
        stream.take(length.into()).read_to_end(&mut header).await?;
        let header = v2::Header::try_from(header.as_slice()).map_err(io::Error::other)?;
        return Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(both) => Some((both.source_address, both.source_port).into()),
            v2::Addresses::IPv6(both) => Some((both.source_address, both.source_port).into()),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY") && !header.ends_with(b"\n") && header.len() < MAX_LINE_BYTES
    {
        header.push(stream.read_u8().await?);
    }
    Ok(match v1::Header::try_from(header.as_slice()).map_err(io::Error::other)?.addresses {
        v1::Addresses::Tcp4(both) => Some((both.source_address, both.source_port).into()),
        v1::Addresses::Tcp6(both) => Some((both.source_address, both.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}
