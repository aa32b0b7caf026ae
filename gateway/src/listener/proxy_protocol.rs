//! Reads a client's address from the header that a TCP load balancer sends first on a connection,
//! in version 1 or 2 of the PROXY protocol.
//!
//! No byte beyond the header is read, so the stream can go straight on to TLS or HTTP.

use std::{io, net::SocketAddr};

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The protocol sets this limit for a header of version 1.
const MAX_V1_HEADER_BYTES: usize = 107;

/// Returns `None` if the header names no client, as with a load balancer's health check.
pub async fn read_client(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    // No header of version 1 is shorter than the signature of version 2.
    let mut start = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut start).await?;
    if start == v2::PROTOCOL_PREFIX {
        read_rest_of_v2(stream, start).await
    } else {
        read_rest_of_v1(stream, start).await
    }
}

/// A header of version 1 is one line of text.
async fn read_rest_of_v1(
    stream: &mut (impl AsyncRead + Unpin),
    mut line: Vec<u8>,
) -> io::Result<Option<SocketAddr>> {
    while line.starts_with(b"PROXY") && !line.ends_with(b"\n") && line.len() < MAX_V1_HEADER_BYTES {
        line.push(stream.read_u8().await?);
    }
    let header = v1::Header::try_from(line.as_slice()).map_err(io::Error::other)?;
    Ok(match header.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

/// After the signature, version 2 has two bytes for the command and the address family, and two for
/// the length of the rest.
async fn read_rest_of_v2(
    stream: &mut (impl AsyncRead + Unpin),
    mut bytes: Vec<u8>,
) -> io::Result<Option<SocketAddr>> {
    let command_and_family = stream.read_u16().await?;
    let length = stream.read_u16().await?;
    bytes.extend(command_and_family.to_be_bytes());
    bytes.extend(length.to_be_bytes());
    stream.take(length.into()).read_to_end(&mut bytes).await?;

    let header = v2::Header::try_from(bytes.as_slice()).map_err(io::Error::other)?;
    if header.command == v2::Command::Local {
        return Ok(None);
    }
    Ok(match header.addresses {
        v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
        v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
        _ => None,
    })
}
