//! Joining this process's standard streams, and its terminal, to a program in a pod.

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

/// Ctrl-P, Ctrl-Q.
const DETACH_KEYS: [u8; 2] = [0x10, 0x11];

/// As a shell gives for SIGINT.
const INTERRUPTED: i32 = 130;

pub fn is_present() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

fn size() -> Terminal {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok();
    let (rows, columns) =
        size.map(|size| (size.ws_row.into(), size.ws_col.into())).unwrap_or_default();
    Terminal { rows, columns, name: std::env::var("TERM").unwrap_or_default() }
}

/// Every key goes to the pod until this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        tcsetattr(io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}

pub async fn run(tunnel: &Tunnel, open: Open, stdin: bool, tty: bool) -> anyhow::Result<ExitCode> {
    let ((input, chunks), mut resizes, stop) =
        (program::channel(), signal(SignalKind::window_change())?, stop_signal()?);
    let (open, raw) =
        (Open { terminal: tty.then(size), ..open }, (stdin && tty).then(Raw::enter).flatten());
    let typing = async {
        match stdin {
            true if open.attach && raw.is_some() => return type_until_detached(&input).await,
            true => program::feed(tokio::io::stdin(), &input).await?,
            false if tty => {}
            false => program::feed(tokio::io::empty(), &input).await?,
        }
        std::future::pending().await
    };
    let resizing = async {
        while resizes.recv().await.is_some() && tty {
            input.send(Chunk { resized: Some(size()), ..Chunk::default() }).await.ok();
        }
        std::future::pending().await
    };
    let code = tokio::select! {
        code = program::run(tunnel, &open, chunks, tokio::io::stdout(), tokio::io::stderr()) => code,
        detached = typing => detached.map(|()| 0).map_err(Into::into),
        never = resizing => never,
        () = stop => Ok(INTERRUPTED),
    };
    drop(raw);
    Ok(u8::try_from(code?).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// The first of the keys is held back until the next shows what it means.
async fn type_until_detached(input: &mpsc::Sender<Chunk>) -> io::Result<()> {
    let ((keys, mut typed), mut held) = (program::channel(), Vec::new());
    let passing = async {
        while let Some(chunk) = typed.recv().await {
            held.extend(chunk.data);
            if held.array_windows().any(|pair| *pair == DETACH_KEYS) {
                return;
            }
            let rest =
                held.split_off(held.len() - usize::from(held.last() == Some(&DETACH_KEYS[0])));
            input
                .send(Chunk { data: std::mem::replace(&mut held, rest), ..Chunk::default() })
                .await
                .ok();
        }
    };
    tokio::select! {
        () = passing => Ok(()),
        ended = program::feed(tokio::io::stdin(), &keys) => ended,
    }
}
