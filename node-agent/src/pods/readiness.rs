//! A pod's readiness probe. It asks the pod's own listeners, and nothing else.

use std::{sync::Arc, thread, time::Duration};

use allot_bus_schemas::{Finding, Probe, ProbeHandler, Readiness, Scheme, TcpSocket, codes};
use anyhow::{Context, ensure};

use super::{launch::Launch, listeners::Listeners, shim::Pod};

/// Requests may be waiting for a replica, so its port is tried often at first.
const AWAIT_PORT_EVERY: Duration = Duration::from_millis(50);

/// A replica that has none of its own is ready once its port takes connections.
pub fn probe_of(launch: &Launch) -> Option<Probe> {
    let port = launch.assignment.served_ports.first().filter(|_| launch.assignment.awaits_port);
    launch.spec().readiness_probe().cloned().or(port.map(|port| Probe {
        period_seconds: Some(5),
        timeout_seconds: Some(5),
        success_threshold: Some(1),
        failure_threshold: Some(3),
        handler: Some(ProbeHandler { tcp_socket: Some(TcpSocket { port: *port }), http_get: None }),
        ..Probe::default()
    }))
}

/// It goes on, if the pod has one, for as long as the shim does.
pub fn probe(pod: &Arc<Pod>, listeners: Arc<Listeners>) {
    let Some(mut probe) = probe_of(&pod.launch) else { return };
    let handler = probe.handler.get_or_insert_default();
    let ports = handler
        .tcp_socket
        .iter_mut()
        .map(|own| &mut own.port)
        .chain(handler.http_get.iter_mut().map(|own| &mut own.port));
    ports.for_each(|port| *port = pod.ports.actual(*port));
    let is_stated = pod.launch.spec().readiness_probe().is_some();
    let pod = pod.clone();
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(probe.initial_delay_seconds().into()));
        let (mut passing, mut streak, mut has_been_ready) = (false, 0, false);
        loop {
            let outcome = ask(&probe, &listeners);
            streak = if std::mem::replace(&mut passing, outcome.is_ok()) == passing {
                streak + 1
            } else {
                1
            };
            let failures = if has_been_ready { probe.failure_threshold() } else { 1 };
            if streak == u64::from(if passing { probe.success_threshold() } else { failures }) {
                has_been_ready |= passing;
                let unready = if has_been_ready { Readiness::Unready } else { Readiness::Starting };
                pod.note(|state| {
                    state.status.set_readiness(if passing { Readiness::Ready } else { unready });
                    state.status.notice = outcome.err().as_ref().map(failing);
                });
            }
            let period = Duration::from_secs(probe.period_seconds().max(1).into());
            thread::sleep(if is_stated || has_been_ready { period } else { AWAIT_PORT_EVERY });
        }
    });
}

fn failing(error: &anyhow::Error) -> Finding {
    Finding::new(codes::NOT_READY, format!("its readiness probe fails: {error:#}"), "")
}

fn ask(probe: &Probe, listeners: &Listeners) -> anyhow::Result<()> {
    let (handler, patience) = (
        probe.handler.clone().unwrap_or_default(),
        Duration::from_secs(probe.timeout_seconds().into()),
    );
    if let Some(socket) = handler.tcp_socket {
        listeners
            .connect(socket.port, patience)
            .with_context(|| format!("port {}", socket.port))?;
    }
    if let Some(get) = handler.http_get {
        let scheme = if get.scheme() == Scheme::Https { "https" } else { "http" };
        let status = listeners.reach(get.port, |address| {
            Ok(allot_client::http::probe(scheme, address, &get.path, patience)?)
        });
        let asked = format!("GET {} on port {}", get.path, get.port);
        let status = status.context(asked.clone())?;
        ensure!((200..400).contains(&status), "{asked}: the answer is {status}");
    }
    Ok(())
}
