//! Keeping a service's warnings up to date. `allot status` shows them, and each is logged when it
//! first appears.

use std::time::Duration;

use allot_bus::{clock, service::Bus};
use allot_bus_schemas::Component;
use tokio::{sync::watch, time::sleep};

use crate::Log;

/// A check costs one request to the bus, and a few more while a replica is damaged.
const CHECK_EVERY: Duration = Duration::from_secs(2);

/// Keeps the warnings in `component` current, and never returns. `service_warnings` gives the
/// warnings that are particular to this kind of service.
pub async fn keep_warnings(
    bus: Bus,
    log: Log,
    component: watch::Sender<Component>,
    service_warnings: impl Fn() -> Vec<String>,
) {
    let name = component.borrow().name.clone();
    let mut damaged_replicas = log.watch_damaged_replicas();
    loop {
        let mut warnings: Vec<_> =
            bus.servers().iter().filter_map(|server| server.warning()).collect();
        warnings.extend(clock::warning(&name));
        warnings.extend(log.replica_warnings());
        warnings.extend(service_warnings());
        warnings.sort();
        component.send_if_modified(|component| {
            for new in warnings.iter().filter(|warning| !component.warnings.contains(warning)) {
                tracing::warn!("{new}");
            }
            std::mem::replace(&mut component.warnings, warnings) != component.warnings
        });

        tokio::select! {
            _ = damaged_replicas.changed() => {}
            () = sleep(CHECK_EVERY) => {
                bus.survey_servers().await;
                log.recheck_damaged_replicas().await;
            }
        }
    }
}
