//! Runs a program in a pod over a tunnel: sends it input, and receives its output and exit code.

use std::io;

use allot_bus_schemas::{Chunk, Open};
use allot_client::tunnel::{Tunnel, read_message, write_message};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    sync::mpsc,
};

const READ_BYTES: usize = 32 * 1024;

/// Creates a channel for a program's input. The channel holds only a few chunks, so that the sender
/// waits for a program that reads slowly.
pub fn channel() -> (mpsc::Sender<Chunk>, mpsc::Receiver<Chunk>) {
    mpsc::channel(4)
}

/// Sends everything from `source` as input. The last chunk marks the end of the input.
pub async fn feed(
    mut source: impl AsyncRead + Unpin,
    input: &mpsc::Sender<Chunk>,
) -> io::Result<()> {
    loop {
        let mut data = Vec::with_capacity(READ_BYTES);
        let input_ended = source.read_buf(&mut data).await? == 0;
        let chunk = Chunk { data, input_ended, ..Chunk::default() };
        if input.send(chunk).await.is_err() || input_ended {
            return Ok(());
        }
    }
}

/// Starts the program that `open` describes, and returns its exit code.
pub async fn run(
    tunnel: &Tunnel,
    open: &Open,
    mut input: mpsc::Receiver<Chunk>,
    mut output: impl AsyncWrite + Unpin,
    mut errors: impl AsyncWrite + Unpin,
) -> anyhow::Result<i32> {
    let (mut from_pod, mut to_pod) = split(tunnel.open(open).await?);
    let sending = async {
        while let Some(chunk) = input.recv().await {
            if write_message(&mut to_pod, &chunk).await.is_err() {
                break;
            }
        }
        // The program may keep running after its input has ended.
        std::future::pending().await
    };
    let receiving = async {
        loop {
            let chunk: Chunk =
                read_message(&mut from_pod).await.ok().flatten().ok_or_else(|| tunnel.failure())?;
            write_and_flush(&chunk.data, &mut output).await?;
            write_and_flush(&chunk.errors, &mut errors).await?;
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

async fn write_and_flush(bytes: &[u8], to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    to.write_all(bytes).await?;
    to.flush().await
}
