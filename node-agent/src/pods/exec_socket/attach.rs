//! A session that is attached to the pod's main program.
//!
//! Detaching ends nothing, and the program's input stays open for the next client. The exception is
//! the submitter, who is attached from the start: without a terminal, the end of their input closes
//! the program's input.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    time::Duration,
};

use allot_bus_schemas::{Chunk, Open};
use allot_client::tunnel::{read_message, write_message};
use tokio::{
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    task::spawn_blocking,
    time::sleep,
};

use super::RunningPod;
use crate::{
    lock,
    pods::{console::resize, folder::Folder, output, shim::Pod},
};

/// How often the stored output is checked for more. It is short because a user who types waits this
/// long for the echo.
const OUTPUT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns when the client has gone, or the pod has ended and all its output is sent.
pub async fn run(pod: &Pod, running: &RunningPod, open: &Open, client: UnixStream) {
    let (from_client, to_client) = client.into_split();
    tokio::select! {
        _ = relay_input(running, open, from_client) => {}
        _ = relay_output(&pod.folder, open, to_client) => {}
    }
}

async fn relay_input(
    running: &RunningPod,
    open: &Open,
    mut client: OwnedReadHalf,
) -> io::Result<()> {
    let may_close_stdin = open.from_start && open.terminal.is_none();
    // The first chunk only gives the terminal the client's size.
    let mut chunk = Chunk { resized: open.terminal.clone(), ..Chunk::default() };
    loop {
        let closes_stdin = may_close_stdin && chunk.input_ended;
        let stdin = lock(&running.stdin).as_ref().map(OwnedFd::try_clone).transpose()?;
        if let Some(stdin) = stdin {
            if let Some(size) = &chunk.resized {
                resize(&stdin, size, running.engine);
            }
            // The write fails if the program has closed its input, and the output goes on
            // regardless.
            spawn_blocking(move || File::from(stdin).write_all(&chunk.data)).await.ok();
        }
        if closes_stdin {
            *lock(&running.stdin) = None;
        }
        let Some(next) = read_message(&mut client).await? else { return Ok(()) };
        chunk = next;
    }
}

async fn relay_output(folder: &Folder, open: &Open, mut client: OwnedWriteHalf) -> io::Result<()> {
    let mut offset = if open.from_start { 0 } else { output::start_of_tail(folder.path(), 1)? };
    loop {
        // The exit is read before the output, or the last bytes could be missed.
        let exit = folder.exit();
        let (start, data) = output::read(folder.path(), offset)?;
        if start > offset {
            let notice =
                format!("allot: {} bytes of output are no longer kept\r\n", start - offset);
            let chunk = Chunk { errors: notice.into_bytes(), ..Chunk::default() };
            write_message(&mut client, &chunk).await?;
        }
        offset = start + data.len() as u64;
        if !data.is_empty() {
            write_message(&mut client, &Chunk { data, ..Chunk::default() }).await?;
        } else if let Some(exit) = exit {
            let exit_code = Some(exit.end.exit_code.unwrap_or(1));
            return write_message(&mut client, &Chunk { exit_code, ..Chunk::default() }).await;
        } else {
            sleep(OUTPUT_POLL_INTERVAL).await;
        }
    }
}
