//! The cap on connections, in all and from one client.

use std::{
    collections::HashMap,
    io::{self, IoSlice},
    net::{IpAddr, Ipv6Addr},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use ipnet::IpNet;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
};

use super::is_among;
use crate::lock;

/// One client may have this share of the connections. It is large because a whole office may come from one address.
const CLIENTS_TO_FILL: usize = 4;

pub struct Limits {
    free: Arc<Semaphore>,
    max_per_client: usize,
    /// These carry many clients' connections, so they have no share of their own.
    proxies: Vec<IpNet>,
    by_client: Mutex<HashMap<IpAddr, usize>>,
}

/// A connection that counts until it is dropped. An upgraded one outlives the task that served its request.
pub struct Counted {
    stream: TcpStream,
    limits: Arc<Limits>,
    client: Option<IpAddr>,
    _permit: OwnedSemaphorePermit,
}

impl Limits {
    pub fn new(max_connections: usize, proxies: Vec<IpNet>) -> Self {
        Self {
            free: Arc::new(Semaphore::new(max_connections)),
            max_per_client: max_connections.div_ceil(CLIENTS_TO_FILL),
            proxies,
            by_client: Mutex::default(),
        }
    }

    /// Closes the connection if there is no room for it.
    pub fn admit(self: &Arc<Self>, stream: TcpStream) -> Option<Counted> {
        let permit = self.free.clone().try_acquire_owned().ok()?;
        Some(Counted { stream, limits: self.clone(), client: None, _permit: permit })
    }
}

impl Counted {
    /// Returns false if that client has its share already.
    pub fn charge_to(&mut self, address: IpAddr) -> bool {
        let client = match address.to_canonical() {
            address if address.is_loopback() || is_among(&self.limits.proxies, address) => {
                return true;
            }
            // An IPv6 host has a whole /64 to choose its address from.
            IpAddr::V6(address) => {
                Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).into()
            }
            address => address,
        };
        let mut by_client = lock(&self.limits.by_client);
        let count = by_client.entry(client).or_default();
        *count += 1;
        self.client = Some(client);
        *count <= self.limits.max_per_client
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut by_client = lock(&self.limits.by_client);
        if let Some(client) = self.client
            && let Some(count) = by_client.remove(&client)
            && count > 1
        {
            by_client.insert(client, count - 1);
        }
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
