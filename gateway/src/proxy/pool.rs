//! Balances requests among the pods that are ready behind one port of one workload.
//!
//! The first request for a port creates its pool. A task then long-polls the projections service
//! for the port's route, which lists the ready pods, and removes the pool once it has been idle for
//! a while. A request takes a [`Lease`] on the pod with the fewest open requests. If all pods are
//! full, or the workload is scaled to zero, the request waits here.
//!
//! Each pod's [`Backend`] keeps its idle connections. The pooling client of `hyper-util` cannot do
//! that job, for three reasons:
//!
//! - It drops a request that it could not send. The proxy needs that request back, with its unread
//!   body, to send it to another pod.
//! - Its errors do not say whether the connection was reused, which decides whether a safe request
//!   may be repeated.
//! - It sends all HTTP/2 requests for a host on one connection, where they would queue behind the
//!   server's limit on streams.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{GetRoute, Refusal, Route, Site, question};
use allot_client::tunnel::MAX_STREAMS;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    backend::{Backend, FAILURE_BACKOFF},
    load::{Meter, MeteredRequest},
};
use crate::{Gateway, lock};

/// Each pool costs a task and an open query.
const MAX_POOLS: usize = 1_024;

/// A pool is removed when it has had no open request for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The pause after a query for a route has failed.
const ROUTE_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Each open request uses a stream of the pod's tunnel, and a tunnel ends if it has too many. Half
/// of its limit leaves a wide margin.
const MAX_OPEN_REQUESTS_PER_POD: u32 = (MAX_STREAMS / 2) as u32;

#[derive(Default)]
pub struct Pools {
    pub(super) by_site: Mutex<HashMap<Site, Arc<Pool>>>,
    /// Notified when a request finds no pod at all. The load is then reported at once, so
    /// that the autoscaler can start one.
    pub(super) pod_needed: Notify,
}

#[derive(Default)]
pub struct Pool {
    pub site: Site,
    pub meter: Mutex<Meter>,
    state: Mutex<PoolState>,
    /// Notified when a route arrives or a lease ends, so a waiting request may find a pod.
    changed: Notify,
}

#[derive(Default)]
struct PoolState {
    /// `None` until the projections service first answers.
    route: Option<Route>,
    /// The pod that was chosen longest ago is first, so equally busy pods are chosen in rotation.
    members: Vec<Member>,
}

struct Member {
    backend: Arc<Backend>,
    open_requests: u32,
}

/// One open request at a pod. A lease keeps the pod's tunnel open even after the pod has left the
/// pool, so that the request can finish.
pub struct Lease {
    pool: Arc<Pool>,
    pub backend: Arc<Backend>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        for member in &mut lock(&self.pool.state).members {
            if Arc::ptr_eq(&member.backend, &self.backend) {
                member.open_requests -= 1;
            }
        }
        self.pool.changed.notify_one();
    }
}

impl Pools {
    /// Removes a pool that has been idle for long enough, and returns whether it did. Requests
    /// begin under the same lock, so none is left with a pool that gets no more routes.
    fn remove_if_idle(&self, pool: &Pool) -> bool {
        let mut pools = lock(&self.by_site);
        let is_idle = lock(&pool.meter).has_been_idle_for(IDLE_TIMEOUT);
        if is_idle {
            pools.remove(&pool.site);
        }
        is_idle
    }
}

impl Gateway {
    /// Counts a request as open in the pool of its site (one port of one workload), which is
    /// created if there is none.
    pub(super) fn begin_request(self: &Arc<Self>, site: Site) -> Result<MeteredRequest, Refusal> {
        let mut pools = lock(&self.pools.by_site);
        if pools.len() >= MAX_POOLS && !pools.contains_key(&site) {
            return Err(Refusal::busy(
                "the gateway serves as many workloads as it can; add another gateway",
            ));
        }
        let pool = pools.entry(site).or_insert_with(|| {
            let pool = Arc::new(Pool { site, ..Pool::default() });
            tokio::spawn(self.clone().watch_route(pool.clone()));
            pool
        });
        MeteredRequest::begin(pool)
    }

    /// Keeps a pool's route up to date. While the projections service does not answer, the last
    /// route stays in use.
    async fn watch_route(self: Arc<Self>, pool: Arc<Pool>) {
        while !self.pools.remove_if_idle(&pool) {
            // This is a long poll: the service delays its answer, unless the route differs from the
            // known one.
            let known = lock(&pool.state).route.clone();
            let question = question::Kind::Route(GetRoute { site: Some(pool.site), known });
            match self.client.ask_all(question).await {
                Ok(answer) => pool.set_route(answer.route.unwrap_or_default()),
                Err(_) => sleep(ROUTE_RETRY_DELAY).await,
            }
        }
    }
}

impl Pool {
    /// Whether this pool is for an inference workload's serving port, rather than an exposed port.
    pub fn is_serving_port(&self) -> bool {
        self.site.port == 0
    }

    fn set_route(&self, route: Route) {
        let mut state = lock(&self.state);
        state.members.retain(|member| route.runs.contains(&member.backend.run));
        // Answers come regularly even when nothing changes, so they also serve as the timer for
        // closing idle connections.
        for member in &state.members {
            member.backend.close_expired_connections();
        }
        for run in &route.runs {
            if state.members.iter().all(|member| member.backend.run != *run) {
                let backend = Arc::new(Backend::new(*run, self.site.port, route.protocol()));
                state.members.insert(0, Member { backend, open_requests: 0 });
            }
        }
        state.route = Some(route);
        self.changed.notify_waiters();
    }

    /// Returns the workload's timeout for requests. This waits until the route is known.
    pub async fn request_timeout(&self) -> Duration {
        loop {
            let changed = self.changed.notified();
            if let Some(route) = &lock(&self.state).route {
                return Duration::from_secs(route.request_timeout_seconds.into());
            }
            changed.await;
        }
    }

    /// Waits until a pod has capacity, and leases it. `pod_needed` is notified once if the pool has
    /// no pod at all. This fails if the route says that no pod will come.
    pub async fn lease(self: &Arc<Self>, pod_needed: &Notify) -> Result<Lease, Refusal> {
        let mut has_asked_for_pod = false;
        loop {
            let mut changed = pin!(self.changed.notified());
            let is_any_backing_off = {
                let mut state = lock(&self.state);
                if let Some(Route { closed: Some(refusal), .. }) = &state.route {
                    return Err(refusal.clone());
                }
                let now = Instant::now();
                if let Some(backend) = state.take_least_busy(now) {
                    return Ok(Lease { pool: self.clone(), backend });
                }
                if state.members.is_empty() && !has_asked_for_pod {
                    has_asked_for_pod = true;
                    pod_needed.notify_one();
                }
                // The request joins the queue before it unlocks, so it cannot miss a lease's end.
                changed.as_mut().enable();
                state.members.iter().any(|member| member.backend.is_backing_off(now))
            };
            if is_any_backing_off {
                // Nothing sends a notification when a backoff ends.
                timeout(FAILURE_BACKOFF, changed).await.ok();
            } else {
                changed.await;
            }
        }
    }
}

impl PoolState {
    /// Chooses the available pod with the fewest open requests, and counts one more request there.
    fn take_least_busy(&mut self, now: Instant) -> Option<Arc<Backend>> {
        let limit = self.max_open_requests_per_pod();
        let (index, _) = self
            .members
            .iter()
            .enumerate()
            .filter(|(_, member)| member.open_requests < limit)
            .filter(|(_, member)| !member.backend.is_backing_off(now))
            .min_by_key(|(_, member)| member.open_requests)?;
        let mut member = self.members.remove(index);
        member.open_requests += 1;
        let backend = member.backend.clone();
        self.members.push(member);
        Some(backend)
    }

    fn max_open_requests_per_pod(&self) -> u32 {
        match &self.route {
            Some(route) if route.concurrency_hard_limit > 0 => {
                route.concurrency_hard_limit.min(MAX_OPEN_REQUESTS_PER_POD)
            }
            _ => MAX_OPEN_REQUESTS_PER_POD,
        }
    }
}
