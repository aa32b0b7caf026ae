//! Listens for the signals that ask the process to stop.

use tokio::signal::unix::{SignalKind, signal};

/// Installs the handlers at once, and returns a future that completes at the next SIGINT or
/// SIGTERM.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
