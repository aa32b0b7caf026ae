//! Connects this process's standard streams and terminal to a program in a pod.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use allot_bus_schemas::{Chunk, Open, Terminal};
use allot_client::tunnel::Tunnel;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::program;
use crate::signals::stop_signal;

/// Ctrl-P followed by Ctrl-Q, as in Docker.
const DETACH_KEYS: [u8; 2] = [0x10, 0x11];

/// The status that a shell reports for a program that SIGINT has ended.
const INTERRUPTED: i32 = 130;

/// What the program in the pod is connected to, besides standard output and standard error.
#[derive(Clone, Copy)]
pub struct Streams {
    pub stdin: bool,
    pub tty: bool,
}

pub fn is_present() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

fn size() -> Terminal {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin()));
    // Without a local terminal, the size is unknown and is sent as zero.
    let (rows, columns) = size.map_or((0, 0), |size| (size.ws_row.into(), size.ws_col.into()));
    Terminal { rows, columns, name: std::env::var("TERM").unwrap_or_default() }
}

/// Keeps the terminal in raw mode, in which every key goes to the pod, until it is dropped.
struct RawMode {
    original: Termios,
}

impl RawMode {
    /// Returns `None` if standard input is not a terminal.
    fn enter() -> Option<Self> {
        let original = tcgetattr(io::stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok()?;
        Some(Self { original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(io::stdin(), OptionalActions::Drain, &self.original).ok();
    }
}

/// Runs the program until it exits, the user detaches, or this process is asked to stop.
pub async fn run(
    tunnel: &Tunnel,
    mut open: Open,
    Streams { stdin, tty }: Streams,
) -> anyhow::Result<ExitCode> {
    let (input, chunks) = program::channel();
    let mut resizes = signal(SignalKind::window_change())?;
    let stop = stop_signal()?;
    if tty {
        open.terminal = Some(size());
    }
    let raw_mode = if stdin && tty { RawMode::enter() } else { None };

    let typing = async {
        if open.attach && raw_mode.is_some() {
            return type_until_detached(&input).await;
        }
        if stdin {
            program::feed(tokio::io::stdin(), &input).await?;
        } else if !tty {
            // The program sees the end of its input at once, instead of waiting for some.
            program::feed(tokio::io::empty(), &input).await?;
        }
        std::future::pending().await
    };
    let resizing = async {
        while tty && resizes.recv().await.is_some() {
            input.send(Chunk { resized: Some(size()), ..Chunk::default() }).await.ok();
        }
        std::future::pending().await
    };
    let running = program::run(tunnel, &open, chunks, tokio::io::stdout(), tokio::io::stderr());
    let exit_code = tokio::select! {
        exit_code = running => exit_code?,
        detached = typing => detached.map(|()| 0)?,
        never = resizing => never,
        () = stop => INTERRUPTED,
    };
    Ok(u8::try_from(exit_code).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Forwards keys until the user types [`DETACH_KEYS`].
async fn type_until_detached(input: &mpsc::Sender<Chunk>) -> io::Result<()> {
    let (keys, mut typed) = program::channel();
    let forwarding = async {
        let mut held_back = Vec::new();
        while let Some(chunk) = typed.recv().await {
            let mut data = std::mem::take(&mut held_back);
            data.extend(chunk.data);
            if data.array_windows().any(|pair| *pair == DETACH_KEYS) {
                return;
            }
            // A final Ctrl-P waits for the next key, which shows whether it is meant for the pod.
            if data.last() == Some(&DETACH_KEYS[0]) {
                held_back = data.split_off(data.len() - 1);
            }
            input.send(Chunk { data, ..Chunk::default() }).await.ok();
        }
    };
    tokio::select! {
        () = forwarding => Ok(()),
        ended = program::feed(tokio::io::stdin(), &keys) => ended,
    }
}
