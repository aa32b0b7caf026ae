//! Detects when a connection is idle, which means that it has no open request.
//!
//! A request is open from when its whole head (the request line and headers) has arrived until its
//! response has been sent. A client that sends only part of a head is therefore idle, and cannot
//! keep its connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, Bytes, HttpBody};
use http_body::{Frame, SizeHint};
use tokio::{sync::watch, time::timeout};

/// Counts the open requests of one connection.
#[derive(Default)]
pub struct OpenRequests(watch::Sender<usize>);

/// A request is open until this is dropped.
pub struct OpenRequest(watch::Sender<usize>);

impl OpenRequests {
    pub fn begin(&self) -> OpenRequest {
        self.0.send_modify(|count| *count += 1);
        OpenRequest(self.0.clone())
    }

    /// Completes once no request has been open for the whole of `duration`.
    pub async fn idle_for(&self, duration: Duration) {
        let mut count = self.0.subscribe();
        loop {
            // This cannot fail, because `self` holds a sender.
            count.wait_for(|count| *count == 0).await.ok();
            if timeout(duration, count.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl OpenRequest {
    /// Keeps the request open until `body` has been sent.
    pub fn attach_to(self, body: Body) -> TrackedBody {
        TrackedBody { body, _request: self }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// A response's body, which keeps its request open.
pub struct TrackedBody {
    body: Body,
    _request: OpenRequest,
}

impl HttpBody for TrackedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
