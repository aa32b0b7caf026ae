//! A visitor at the pod's own program. Leaving ends nothing: its input stays open for the next.
//!
//! Only the submitter, who is there from the start, ends that input when their own ends.

use std::{fs::File, io::Write, os::fd::OwnedFd, time::Duration};

use allot_bus_schemas::{Chunk, Open};
use allot_client::tunnel::{read_message, write_message};
use tokio::{net::UnixStream, task::spawn_blocking, time::sleep};

use super::Inside;
use crate::{
    lock,
    pods::{console::resize, output, shim::Pod},
};

const POLL: Duration = Duration::from_millis(10);

pub async fn run(pod: &Pod, inside: &Inside, open: &Open, visitor: UnixStream) {
    let ((mut from, mut to), _stay) = (visitor.into_split(), pod.sessions.subscribe());
    let input = async {
        let mut chunk = Chunk { resized: open.terminal.clone(), ..Chunk::default() };
        loop {
            let (has_ended, own) = (
                chunk.input_ended && open.from_start && open.terminal.is_none(),
                lock(&inside.input).as_ref().map(OwnedFd::try_clone),
            );
            if let Some(input) = own.transpose().ok()? {
                chunk.resized.iter().for_each(|size| resize(&input, size, inside.engine));
                spawn_blocking(move || File::from(input).write_all(&chunk.data)).await.ok();
            }
            lock(&inside.input).take_if(|_| has_ended);
            chunk = read_message(&mut from).await.ok()??;
        }
    };
    let output = async {
        let path = pod.folder.path();
        let mut offset = if open.from_start { 0 } else { output::start_of_tail(path, 1).ok()? };
        loop {
            // Before the output, or its last bytes could be missed.
            let exit = pod.folder.exit();
            let (start, data) = output::read(path, offset).ok()?;
            if start > offset {
                let errors =
                    format!("allot: {} bytes of output are no longer kept\r\n", start - offset)
                        .into_bytes();
                write_message(&mut to, &Chunk { errors, ..Chunk::default() }).await.ok()?;
            }
            offset = start + data.len() as u64;
            match exit {
                _ if !data.is_empty() => {
                    write_message(&mut to, &Chunk { data, ..Chunk::default() }).await.ok()?
                }
                Some(exit) => {
                    return write_message(
                        &mut to,
                        &Chunk { exit_code: exit.end.exit_code.or(Some(1)), ..Chunk::default() },
                    )
                    .await
                    .ok();
                }
                None => sleep(POLL).await,
            }
        }
    };
    let _: Option<()> = tokio::select! {
        ended = input => ended,
        ended = output => ended,
    };
}
