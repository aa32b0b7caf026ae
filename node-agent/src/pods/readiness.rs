//! A pod's readiness probe. It connects only to the pod's own listeners.

use std::{sync::Arc, thread, time::Duration};

use allot_bus_schemas::{Finding, Probe, ProbeHandler, Readiness, Scheme, TcpSocket, codes};
use anyhow::{Context, ensure};

use super::{launch::Launch, listeners::Listeners, shim::Pod};

/// How often the port of a replica (one copy of a served model) is tried until it first answers.
/// Requests may be waiting for the replica, so this is much shorter than the probe's period.
const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns the pod's probe. A replica whose spec has none is ready once its port takes connections.
pub fn probe_of(launch: &Launch) -> Option<Probe> {
    if let Some(probe) = launch.spec().readiness_probe() {
        return Some(probe.clone());
    }
    if !launch.assignment.awaits_port {
        return None;
    }
    let port = *launch.assignment.served_ports.first()?;
    Some(Probe {
        period_seconds: Some(5),
        timeout_seconds: Some(5),
        success_threshold: Some(1),
        failure_threshold: Some(3),
        handler: Some(ProbeHandler { tcp_socket: Some(TcpSocket { port }), http_get: None }),
        ..Probe::default()
    })
}

/// Starts the pod's probe, if it has one. The probe runs for as long as this process, the pod's
/// shim, does.
pub fn start(pod: &Arc<Pod>, listeners: Arc<Listeners>) {
    let Some(mut probe) = probe_of(&pod.launch) else { return };
    let handler = probe.handler.get_or_insert_default();
    if let Some(socket) = &mut handler.tcp_socket {
        socket.port = pod.ports.actual(socket.port);
    }
    if let Some(get) = &mut handler.http_get {
        get.port = pod.ports.actual(get.port);
    }
    let pod = pod.clone();
    thread::spawn(move || probe_forever(&pod, &probe, &listeners));
}

fn probe_forever(pod: &Pod, probe: &Probe, listeners: &Listeners) {
    let is_specified = pod.launch.spec().readiness_probe().is_some();
    let period = Duration::from_secs(probe.period_seconds().max(1).into());
    let mut has_been_ready = false;
    let mut passed_last_time = false;
    // How many checks in a row have had the same result.
    let mut streak = 0_u64;

    thread::sleep(Duration::from_secs(probe.initial_delay_seconds().into()));
    loop {
        let result = check(probe, listeners);
        let passed = result.is_ok();
        streak = if passed == passed_last_time { streak + 1 } else { 1 };
        passed_last_time = passed;

        let (threshold, readiness) = if passed {
            (probe.success_threshold(), Readiness::Ready)
        } else if has_been_ready {
            (probe.failure_threshold(), Readiness::Unready)
        } else {
            // The first failure is recorded at once, so that users see why the pod is not ready.
            (1, Readiness::Starting)
        };
        if streak == u64::from(threshold) {
            has_been_ready |= passed;
            pod.update_best_effort(|state| {
                state.status.set_readiness(readiness);
                state.status.notice = result.err().as_ref().map(failure_notice);
            });
        }
        thread::sleep(if is_specified || has_been_ready { period } else { STARTUP_POLL_INTERVAL });
    }
}

fn failure_notice(error: &anyhow::Error) -> Finding {
    Finding::new(codes::NOT_READY, format!("its readiness probe fails: {error:#}"), "")
}

fn check(probe: &Probe, listeners: &Listeners) -> anyhow::Result<()> {
    let Some(handler) = &probe.handler else { return Ok(()) };
    let timeout = Duration::from_secs(probe.timeout_seconds().into());
    if let Some(socket) = &handler.tcp_socket {
        listeners.connect(socket.port, timeout).with_context(|| format!("port {}", socket.port))?;
    }
    if let Some(get) = &handler.http_get {
        let scheme = if get.scheme() == Scheme::Https { "https" } else { "http" };
        let request = format!("GET {} on port {}", get.path, get.port);
        let send = |address| Ok(allot_client::http::probe(scheme, address, &get.path, timeout)?);
        let status = listeners.reach(get.port, send).context(request.clone())?;
        ensure!((200..400).contains(&status), "{request}: the answer is {status}");
    }
    Ok(())
}
