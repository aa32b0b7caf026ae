//! Talking to a program in a pod: chunks of input go in, and its output and status come out.

use std::io;

use allot_bus_schemas::{Chunk, Open};
use allot_client::tunnel::{Tunnel, read_message, write_message};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    sync::mpsc,
};

const READ_BYTES: usize = 32 * 1024;

pub fn channel() -> (mpsc::Sender<Chunk>, mpsc::Receiver<Chunk>) {
    mpsc::channel(4)
}

/// Until it ends, which is then said too.
pub async fn feed(
    mut source: impl AsyncRead + Unpin,
    input: &mpsc::Sender<Chunk>,
) -> io::Result<()> {
    loop {
        let mut data = Vec::with_capacity(READ_BYTES);
        let input_ended = source.read_buf(&mut data).await? == 0;
        if input.send(Chunk { data, input_ended, ..Chunk::default() }).await.is_err() || input_ended
        {
            return Ok(());
        }
    }
}

/// Returns its exit code.
pub async fn run(
    tunnel: &Tunnel,
    open: &Open,
    mut input: mpsc::Receiver<Chunk>,
    mut output: impl AsyncWrite + Unpin,
    mut errors: impl AsyncWrite + Unpin,
) -> anyhow::Result<i32> {
    let (mut from, mut to) = split(tunnel.open(open).await?);
    let sending = async {
        while let Some(chunk) = input.recv().await {
            if write_message(&mut to, &chunk).await.is_err() {
                break;
            }
        }
        std::future::pending().await
    };
    let receiving = async {
        loop {
            let chunk: Chunk =
                read_message(&mut from).await.ok().flatten().ok_or_else(|| tunnel.failure())?;
            pass(&chunk.data, &mut output).await?;
            pass(&chunk.errors, &mut errors).await?;
            if let Some(code) = chunk.exit_code {
                return Ok(code);
            }
        }
    };
    tokio::select! {
        ended = receiving => ended,
        never = sending => never,
    }
}

async fn pass(bytes: &[u8], to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    to.write_all(bytes).await?;
    to.flush().await
}
