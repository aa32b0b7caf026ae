//! The readiness probe. The gateway is ready when it is connected to the bus, a projections service
//! answers, and a control service is the leader.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{GetReadings, question, readings::LEADER};
use axum::{extract::State, http::StatusCode};
use tokio::{sync::Mutex, time::timeout};

use crate::Gateway;

/// Anyone may call the probe, so its result is cached to spare the bus.
const CACHE_TTL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Readiness {
    /// The lock is held during a check, so concurrent probes share one check.
    last_check: Mutex<Option<Check>>,
}

#[derive(Clone, Copy)]
struct Check {
    finished_at: Instant,
    result: Result<(), &'static str>,
}

pub async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, &'static str) {
    let mut last_check = gateway.readiness.last_check.lock().await;
    let result = match *last_check {
        Some(check) if check.finished_at.elapsed() < CACHE_TTL => check.result,
        _ => {
            let result = check_cluster(&gateway).await;
            *last_check = Some(Check { finished_at: Instant::now(), result });
            result
        }
    };
    match result {
        Ok(()) => (StatusCode::OK, "ready\n"),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
    }
}

async fn check_cluster(gateway: &Gateway) -> Result<(), &'static str> {
    if !gateway.client.is_connected() {
        return Err("the bus cannot be reached\n");
    }
    let query = gateway.client.ask_all(question::Kind::Readings(GetReadings {}));
    let Ok(Ok(answer)) = timeout(TIMEOUT, query).await else {
        return Err("no projections service answers\n");
    };
    let has_leader = answer
        .readings
        .iter()
        .flat_map(|service| &service.readings)
        .any(|reading| reading.name == LEADER && reading.value > 0.0);
    if has_leader { Ok(()) } else { Err("no control service writes the log\n") }
}
