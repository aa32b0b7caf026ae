//! Sends an admitted request to a pod, and streams the response back.
//!
//! The workload's request timeout bounds the time until the head of the response, which includes
//! any wait for a pod. After that it bounds each silence in the body, so a response may stream for
//! as long as it makes progress. An upgraded connection, such as a WebSocket, has no timeout, but
//! ends when its credential expires. Everything ends when the client's access is revoked.
//!
//! A request is sent again only if that cannot repeat an effect: either none of it was written, or
//! it has a safe method and no body.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use allot_bus_schemas::Refusal;
use allot_client::tunnel::splice;
use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::{self, StatusCode},
    response::Response,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use http_body::{Frame, SizeHint};
use hyper::{
    body::Incoming,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, Sleep, sleep, timeout, timeout_at};

use super::{
    access::Admission,
    backend::Connection,
    headers,
    load::MeteredRequest,
    pool::{Lease, Pool},
};
use crate::{Gateway, responses};

/// How long a request waits for a workload's first route, which lists its ready pods.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(10);

/// The head of a pod's response, with the connection and the lease that its body still needs. The
/// lease counts the request as open at its pod.
struct Exchange {
    response: http::Response<Incoming>,
    connection: Connection,
    lease: Lease,
}

/// Why a request got no response from the workload. It has its own status because no refusal's code
/// maps to 502 or 504.
struct Failure {
    status: StatusCode,
    refusal: Refusal,
}

impl Failure {
    fn refused(refusal: Refusal) -> Self {
        Self { status: responses::status_of(&refusal), refusal }
    }

    fn bad_gateway(message: String) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, refusal: Refusal::unavailable(message) }
    }

    fn timed_out(request_timeout: Duration) -> Self {
        let refusal = Refusal::unavailable(format!(
            "there was no reply within {} seconds; `allot workload why` says if it is ready",
            request_timeout.as_secs()
        ));
        Self { status: StatusCode::GATEWAY_TIMEOUT, refusal }
    }

    fn into_response(self) -> Response {
        let mut response = responses::refuse(self.refusal);
        *response.status_mut() = self.status;
        response
    }
}

pub async fn forward(
    gateway: &Arc<Gateway>,
    admission: Admission,
    mut request: Request,
) -> Result<Response, Refusal> {
    let metered = gateway.begin_request(admission.site)?;
    let request_timeout = timeout(ROUTE_TIMEOUT, metered.pool.request_timeout())
        .await
        .map_err(|_| Refusal::unavailable("the projections service does not answer; try again"))?;
    let deadline = metered.started_at + request_timeout;
    let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();

    let outcome = tokio::select! {
        outcome = timeout_at(deadline, send_with_retries(gateway, &metered.pool, request)) => {
            outcome.unwrap_or_else(|_| Err(Failure::timed_out(request_timeout)))
        }
        () = admission.revoked() => {
            return Err(Refusal::forbidden("your access ended while the request was open"));
        }
    };
    let Exchange { mut response, connection, lease } = match outcome {
        Ok(exchange) => exchange,
        Err(failure) => {
            metered.record_failure();
            return Ok(failure.into_response());
        }
    };
    metered.record_response(response.status());

    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(client_upgrade) = client_upgrade
    {
        let pod_upgrade = upgrade::on(&mut response);
        tokio::spawn(async move {
            // The request stays open, in the meter and at its pod, until the connection ends.
            let _metered = metered;
            let _lease = lease;
            splice_upgraded(client_upgrade, pod_upgrade, admission).await;
        });
        return Ok(response.map(|_| Body::empty()));
    }
    Ok(response.map(|body| {
        Body::new(ResponseBody {
            body,
            revoked: admission.revoked().boxed().fuse(),
            stall_timer: Box::pin(sleep(request_timeout)),
            stall_timeout: request_timeout,
            connection: Some(connection),
            lease,
            _metered: metered,
        })
    }))
}

async fn splice_upgraded(client: OnUpgrade, pod: OnUpgrade, admission: Admission) {
    let Ok((client, pod)) = tokio::try_join!(client, pod) else { return };
    tokio::select! {
        () = splice(TokioIo::new(client), TokioIo::new(pod)) => {}
        () = admission.revoked() => {}
        () = admission.expired() => {}
    }
}

/// Tries pods until one responds, or until the request can no longer be repeated safely.
async fn send_with_retries(
    gateway: &Gateway,
    pool: &Arc<Pool>,
    mut request: Request,
) -> Result<Exchange, Failure> {
    loop {
        let lease = pool.lease(&gateway.pools.pod_needed).await.map_err(Failure::refused)?;
        let idle_connection = lease.backend.take_idle_connection();
        let is_reused = idle_connection.is_some();
        let mut connection = match idle_connection {
            Some(connection) => connection,
            None => match lease.backend.connect(&gateway.client).await {
                Ok(connection) => connection,
                Err(_) if pool.is_serving_port() => {
                    lease.backend.back_off();
                    continue;
                }
                // An exposed port has only one pod, and nothing says when it will listen.
                Err(refusal) => return Err(Failure::bad_gateway(refusal.to_string())),
            },
        };

        headers::set_version(&mut request, lease.backend.http_version());
        let (parts, body) = request.into_parts();
        // The server may close an idle connection just as the request is written to it.
        let can_repeat = is_reused && parts.method.is_safe() && body.is_end_stream();
        let copy = if can_repeat { Some(parts.clone()) } else { None };
        let mut error = match connection.send(Request::from_parts(parts, body)).await {
            Ok(response) => return Ok(Exchange { response, connection, lease }),
            Err(error) => error,
        };
        request = if let Some(unsent) = error.take_message() {
            unsent
        } else if let Some(parts) = copy {
            Request::from_parts(parts, Body::empty())
        } else {
            return Err(Failure::bad_gateway(format!(
                "the workload did not reply ({}); look at its output",
                error.into_error()
            )));
        };
    }
}

/// The body of a pod's response. It fails if it stalls or the client's access is revoked. The
/// request counts as open until this is dropped.
struct ResponseBody {
    body: Incoming,
    revoked: Fuse<BoxFuture<'static, ()>>,
    /// Each frame resets this to `stall_timeout`.
    stall_timer: Pin<Box<Sleep>>,
    stall_timeout: Duration,
    /// This is an `Option` only so that `drop` can move it out.
    connection: Option<Connection>,
    lease: Lease,
    _metered: MeteredRequest,
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.revoked.is_terminated() || self.revoked.poll_unpin(context).is_ready() {
            return Poll::Ready(Some(Err("the caller's access has ended".into())));
        }
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) else {
            ready!(self.stall_timer.as_mut().poll(context));
            return Poll::Ready(Some(Err("the workload's reply has stalled".into())));
        };
        let deadline = Instant::now() + self.stall_timeout;
        self.stall_timer.as_mut().reset(deadline);
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // The body may be unfinished. That is safe, because only a ready connection is reused.
        if let Some(connection) = self.connection.take() {
            self.lease.backend.release(connection);
        }
    }
}
