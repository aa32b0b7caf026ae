//! Telling when a connection is idle: it has no open request. One whose head has only partly arrived is not yet open.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, Bytes, HttpBody};
use http_body::{Frame, SizeHint};
use tokio::{sync::watch, time::timeout};

/// It is hyper's own default for a request's head.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct OpenRequests(watch::Sender<usize>);

/// A request is open until this is dropped.
pub struct OpenRequest(watch::Sender<usize>);

impl OpenRequests {
    pub fn begin(&self) -> OpenRequest {
        self.0.send_modify(|count| *count += 1);
        OpenRequest(self.0.clone())
    }

    pub async fn idle(&self) {
        self.none_for(IDLE_TIMEOUT).await;
    }

    pub async fn none_for(&self, duration: Duration) {
        let mut count = self.0.subscribe();
        loop {
            count.wait_for(|count| *count == 0).await.ok();
            if timeout(duration, count.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl OpenRequest {
    pub fn until_sent(self, body: Body) -> Reply {
        Reply { body, _request: self }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

pub struct Reply {
    body: Body,
    _request: OpenRequest,
}

impl HttpBody for Reply {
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
