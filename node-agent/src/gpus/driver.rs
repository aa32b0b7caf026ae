//! Asks NVIDIA's driver through a helper process, so that a hang or a crash in the driver's library
//! does not reach the agent.
//!
//! The helper is started at the first request, and is replaced after it has failed. One that does
//! not answer is kept, because a process that is stuck in the kernel cannot be killed. No further
//! request is sent to it until its overdue reply has come.

use std::{io, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use super::{
    DriverProblem,
    messages::{Reply, Request},
};
use crate::Helper;

/// After this long without a reply, the driver counts as silent and its GPUs take no new work.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Driver {
    session: Option<Session>,
}

struct Session {
    /// Dropping this kills the helper.
    _helper: Child,
    requests: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
    /// Whether a request has been sent whose reply has not been read.
    is_reply_pending: bool,
}

impl Driver {
    /// Whether a helper is running. A new one knows no device until it has been asked to list them
    /// with `Request::Survey`.
    pub fn is_loaded(&self) -> bool {
        self.session.is_some()
    }

    /// Sends a request, and returns the reply. If the reply to an earlier request is overdue, this
    /// request is not sent, and that reply is returned if it has come.
    pub async fn ask(&mut self, request: &Request) -> Result<Reply, DriverProblem> {
        let failed = |error: io::Error| DriverProblem::Failed(error.to_string());
        let session = match &mut self.session {
            Some(session) => session,
            None => self.session.insert(Session::start().map_err(failed)?),
        };
        let problem = match session.exchange(request).await {
            Ok(None) => return Err(DriverProblem::Silent),
            Ok(Some(Reply::Absent(cause))) => DriverProblem::Absent(cause),
            Ok(Some(Reply::Failed(cause))) => DriverProblem::Failed(cause),
            Ok(Some(reply)) => return Ok(reply),
            Err(error) => failed(error),
        };
        self.session = None;
        Err(problem)
    }
}

impl Session {
    fn start() -> io::Result<Self> {
        let mut helper = Command::from(Helper::WatchGpus.command())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let requests = helper.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let output = helper.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let replies = BufReader::new(output).lines();
        Ok(Self { _helper: helper, requests, replies, is_reply_pending: false })
    }

    /// Returns `Ok(None)` if no reply has come in time.
    async fn exchange(&mut self, request: &Request) -> io::Result<Option<Reply>> {
        let mut wait = Duration::ZERO;
        if !self.is_reply_pending {
            self.is_reply_pending = true;
            let line = serde_json::to_string(request)? + "\n";
            self.requests.write_all(line.as_bytes()).await?;
            wait = REPLY_TIMEOUT;
        }
        let Ok(line) = timeout(wait, self.replies.next_line()).await else { return Ok(None) };
        self.is_reply_pending = false;
        let line = line?.ok_or_else(|| io::Error::other("its library crashed"))?;
        Ok(Some(serde_json::from_str(&line)?))
    }
}
