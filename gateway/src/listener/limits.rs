//! Limits the number of connections, in total and from each client.
//!
//! A connection counts towards the total as soon as it is accepted. It is charged to its client
//! later, because behind a load balancer the client's address is known only once the PROXY header
//! has been read.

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

use super::is_in_networks;
use crate::lock;

/// One client may hold a quarter of the connections. That share is large because a whole office may
/// come from one address.
const CLIENT_SHARE_DIVISOR: usize = 4;

/// An IPv6 host can choose any address in its /64, so all of those count as one client.
const IPV6_CLIENT_MASK: u128 = u128::MAX << 64;

pub struct Limits {
    permits: Arc<Semaphore>,
    max_per_client: usize,
    /// Trusted proxies carry many clients' connections, so only the total limits them.
    trusted_proxies: Vec<IpNet>,
    count_by_client: Mutex<HashMap<IpAddr, usize>>,
}

/// A connection that counts towards the limits until it is dropped. The stream itself holds the
/// permit, because an upgraded connection outlives the task that served its request.
pub struct CountedStream {
    stream: TcpStream,
    limits: Arc<Limits>,
    charged_to: Option<IpAddr>,
    _permit: OwnedSemaphorePermit,
}

impl Limits {
    pub fn new(max_connections: usize, trusted_proxies: Vec<IpNet>) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(max_connections)),
            max_per_client: max_connections.div_ceil(CLIENT_SHARE_DIVISOR),
            trusted_proxies,
            count_by_client: Mutex::default(),
        }
    }

    /// Counts a connection towards the total, or closes it if the limit has been reached.
    pub fn admit(self: &Arc<Self>, stream: TcpStream) -> Option<CountedStream> {
        let permit = self.permits.clone().try_acquire_owned().ok()?;
        Some(CountedStream { stream, limits: self.clone(), charged_to: None, _permit: permit })
    }

    fn try_charge(&self, client: IpAddr) -> bool {
        let mut count_by_client = lock(&self.count_by_client);
        let count = count_by_client.get(&client).copied().unwrap_or(0);
        if count >= self.max_per_client {
            return false;
        }
        count_by_client.insert(client, count + 1);
        true
    }

    fn refund(&self, client: IpAddr) {
        let mut count_by_client = lock(&self.count_by_client);
        if let Some(count) = count_by_client.remove(&client)
            && count > 1
        {
            count_by_client.insert(client, count - 1);
        }
    }
}

impl CountedStream {
    /// Counts the connection towards its client's share, or closes it if that share is used up.
    pub fn charge_to(mut self, address: IpAddr) -> Option<Self> {
        let address = address.to_canonical();
        if address.is_loopback() || is_in_networks(&self.limits.trusted_proxies, address) {
            return Some(self);
        }
        let client = match address {
            IpAddr::V4(_) => address,
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & IPV6_CLIENT_MASK).into(),
        };
        if !self.limits.try_charge(client) {
            return None;
        }
        self.charged_to = Some(client);
        Some(self)
    }
}

impl Drop for CountedStream {
    fn drop(&mut self) {
        if let Some(client) = self.charged_to {
            self.limits.refund(client);
        }
    }
}

impl AsyncRead for CountedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for CountedStream {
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
