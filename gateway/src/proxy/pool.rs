//! The pods that are ready behind one port of one workload, and choosing among them.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{GetRoute, Refusal, Route, Site, question};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{backend::Backend, load::Meter};
use crate::{Gateway, lock};

const MAX_POOLS: usize = 1_024;
const KEPT_UNUSED: Duration = Duration::from_secs(60);
const ASK_AGAIN: Duration = Duration::from_millis(500);

/// Well within the streams that a tunnel can have.
const MAX_OPEN_AT_A_POD: u32 = 512;

/// A pod that could not be reached is left alone for this long.
pub const SHUNNED_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Pools {
    pub(super) all: Mutex<HashMap<Site, Arc<Pool>>>,
    /// Notified when a request finds no pod at all.
    pub(super) wanting: Notify,
}

#[derive(Default)]
pub struct Pool {
    pub site: Site,
    pub meter: Mutex<Meter>,
    known: Mutex<Known>,
    /// Notified when a waiting request may find a pod.
    vacancy: Notify,
}

#[derive(Default)]
struct Known {
    route: Option<Route>,
    /// With their open requests. The one that was chosen longest ago is first.
    backends: Vec<(Arc<Backend>, u32)>,
}

/// One open request at a pod. The pod's tunnel lasts as long as any of these, even when it has left the pool.
pub struct Lease {
    pool: Arc<Pool>,
    pub backend: Arc<Backend>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut known = lock(&self.pool.known);
        known
            .backends
            .iter_mut()
            .filter(|(own, _)| Arc::ptr_eq(own, &self.backend))
            .for_each(|(_, open)| *open -= 1);
        self.pool.vacancy.notify_one();
    }
}

impl Gateway {
    pub(super) fn pool(self: &Arc<Self>, site: Site) -> Result<Arc<Pool>, Refusal> {
        let mut all = lock(&self.pools.all);
        if all.len() >= MAX_POOLS && !all.contains_key(&site) {
            return Err(Refusal::busy(
                "the gateway serves as many workloads as it can; add another gateway",
            ));
        }
        let new = || {
            let pool = Arc::new(Pool { site, ..Pool::default() });
            tokio::spawn(self.clone().follow(pool.clone()));
            pool
        };
        Ok(all.entry(site).or_insert_with(new).clone())
    }

    /// While the projections do not answer, the last route stands.
    async fn follow(self: Arc<Self>, pool: Arc<Pool>) {
        // The map has one reference, and this task another.
        while Arc::strong_count(&pool) > 2 || lock(&pool.meter).changed_at.elapsed() < KEPT_UNUSED {
            let known = lock(&pool.known).route.clone();
            match self
                .client
                .ask_all(question::Kind::Route(GetRoute { site: Some(pool.site), known }))
                .await
            {
                Ok(answer) => pool.take(answer.route.unwrap_or_default()),
                Err(_) => sleep(ASK_AGAIN).await,
            }
        }
        lock(&self.pools.all).remove(&pool.site);
    }
}

impl Pool {
    fn take(&self, route: Route) {
        let mut known = lock(&self.known);
        known.backends.retain(|(backend, _)| route.runs.contains(&backend.run));
        known.backends.iter().for_each(|(backend, _)| backend.close_idle());
        for run in &route.runs {
            if known.backends.iter().all(|(backend, _)| backend.run != *run) {
                known
                    .backends
                    .insert(0, (Arc::new(Backend::new(*run, self.site.port, route.protocol())), 0));
            }
        }
        known.route = Some(route);
        self.vacancy.notify_waiters();
    }

    pub async fn request_timeout(&self) -> Duration {
        loop {
            let changed = self.vacancy.notified();
            if let Some(route) = &lock(&self.known).route {
                return Duration::from_secs(route.request_timeout_seconds.into());
            }
            changed.await;
        }
    }

    /// At the pod with the fewest open requests. It waits for one that has room, and `wanting` is told if there is none.
    pub async fn lease(self: &Arc<Self>, wanting: &Notify) -> Result<Lease, Refusal> {
        let mut has_told = false;
        loop {
            let mut vacancy = pin!(self.vacancy.notified());
            let is_shunning = {
                let Known { route, backends } = &mut *lock(&self.known);
                if let Some(refusal) = route.as_ref().and_then(|route| route.closed.clone()) {
                    return Err(refusal);
                }
                let limit =
                    route.as_ref().map(|own| own.concurrency_hard_limit).filter(|limit| *limit > 0);
                let (limit, now) =
                    (limit.unwrap_or(u32::MAX).min(MAX_OPEN_AT_A_POD), Instant::now());
                let open = backends
                    .iter()
                    .enumerate()
                    .filter(|(_, (own, open))| *open < limit && !own.is_shunned(now));
                if let Some((place, _)) = open.min_by_key(|(_, (_, open))| *open) {
                    let (backend, open) = backends.remove(place);
                    backends.push((backend.clone(), open + 1));
                    return Ok(Lease { pool: self.clone(), backend });
                }
                if backends.is_empty() && !std::mem::replace(&mut has_told, true) {
                    wanting.notify_one();
                }
                vacancy.as_mut().enable();
                backends.iter().any(|(own, _)| own.is_shunned(now))
            };
            if is_shunning {
                timeout(SHUNNED_FOR, vacancy).await.ok();
            } else {
                vacancy.await;
            }
        }
    }
}
