//! Whether the gateway can serve: the bus is there, the projections answer, and a control service writes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{GetReadings, question, readings::LEADER};
use axum::{extract::State, http::StatusCode};
use tokio::{sync::Mutex, time::timeout};

use crate::Gateway;

/// Anyone may ask, so the bus is asked no more often than this.
const KEPT_FOR: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Readiness(Mutex<Option<(Instant, Option<&'static str>)>>);

pub async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, &'static str) {
    let mut kept = gateway.readiness.0.lock().await;
    let lack = match *kept {
        Some((when, lack)) if when.elapsed() < KEPT_FOR => lack,
        _ => {
            let lack = lack(&gateway).await;
            kept.insert((Instant::now(), lack)).1
        }
    };
    lack.map_or((StatusCode::OK, "ready\n"), |lack| (StatusCode::SERVICE_UNAVAILABLE, lack))
}

async fn lack(gateway: &Gateway) -> Option<&'static str> {
    if !gateway.client.is_connected() {
        return Some("the bus cannot be reached\n");
    }
    let Ok(Ok(answer)) =
        timeout(TIMEOUT, gateway.client.ask_all(question::Kind::Readings(GetReadings {}))).await
    else {
        return Some("no projections service answers\n");
    };
    let has_leader = answer
        .readings
        .iter()
        .flat_map(|service| &service.readings)
        .any(|reading| reading.name == LEADER && reading.value > 0.0);
    (!has_leader).then_some("no control service writes the log\n")
}
