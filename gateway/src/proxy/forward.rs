//! One request's way to a pod and back.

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
use hyper::{body::Incoming, upgrade};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, Sleep, sleep, timeout, timeout_at};

use super::{
    backend::Connection,
    headers,
    load::Count,
    pool::{Lease, Pool},
    visits::Admission,
};
use crate::{Gateway, responses};

/// For the first word of where a workload is.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn forward(
    gateway: &Arc<Gateway>,
    admission: Admission,
    mut request: Request,
) -> Result<Response, Refusal> {
    let (pool, began) = (gateway.pool(admission.site)?, Instant::now());
    let mut count = Count::begin(&pool)?;
    let patience = timeout(ROUTE_TIMEOUT, pool.request_timeout()).await;
    let patience = patience
        .map_err(|_| Refusal::unavailable("the projections service does not answer; try again"))?;
    let downstream = request.extensions_mut().remove::<upgrade::OnUpgrade>();

    let outcome = tokio::select! {
        outcome = timeout_at(began + patience, exchange(gateway, &pool, request)) => outcome,
        () = admission.revoked() => return Err(Refusal::forbidden("your access ended while the request was open")),
    };
    let outcome = outcome.unwrap_or_else(|_| {
        let message = format!(
            "there was no reply within {} seconds; `allot workload why` says if it is ready",
            patience.as_secs()
        );
        Err((StatusCode::GATEWAY_TIMEOUT, Refusal::unavailable(message)))
    });
    count.answer(
        outcome.as_ref().map_or(true, |(response, ..)| response.status().is_server_error()),
    );
    let (mut response, connection, lease) = match outcome {
        Ok(answered) => answered,
        Err((status, refusal)) => {
            let mut response = responses::refuse(refusal);
            *response.status_mut() = status;
            return Ok(response);
        }
    };
    if let Some(downstream) =
        downstream.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
    {
        let upstream = upgrade::on(&mut response);
        tokio::spawn(async move {
            let (_held, Ok((one, other))) =
                ((count, lease), tokio::try_join!(downstream, upstream))
            else {
                return;
            };
            tokio::select! {
                () = splice(TokioIo::new(one), TokioIo::new(other)) => {}
                () = admission.revoked() => {}
                () = admission.expired() => {}
            }
        });
        return Ok(response.map(|_| Body::empty()));
    }
    let (connection, silence) = (Some(connection), Box::pin(sleep(patience)));
    let revoked = admission.revoked().boxed().fuse();
    Ok(response.map(|body| {
        Body::new(Reply { body, revoked, silence, patience, connection, lease, _count: count })
    }))
}

type Failure = (StatusCode, Refusal);

/// It goes to another pod for as long as none has seen it.
async fn exchange(
    gateway: &Gateway,
    pool: &Arc<Pool>,
    mut request: Request,
) -> Result<(http::Response<Incoming>, Connection, Lease), Failure> {
    let bad = |problem: &dyn std::fmt::Display| {
        (StatusCode::BAD_GATEWAY, Refusal::unavailable(problem.to_string()))
    };
    loop {
        let lease = pool
            .lease(&gateway.pools.wanting)
            .await
            .map_err(|refusal| (responses::status_of(&refusal), refusal))?;
        let (mut connection, is_reused) = match lease.backend.reuse() {
            Some(connection) => (connection, true),
            None => match lease.backend.connect(&gateway.client).await {
                Ok(connection) => (connection, false),
                // An exposed port has one pod, and nothing tells when that will listen.
                Err(refusal) if pool.site.port != 0 => return Err(bad(&refusal)),
                Err(_) => {
                    lease.backend.shun();
                    continue;
                }
            },
        };
        headers::for_version(&mut request, lease.backend.speaks_http2());
        let (parts, body) = request.into_parts();
        // The server may have closed the connection just then.
        let copy =
            (is_reused && parts.method.is_safe() && body.is_end_stream()).then(|| parts.clone());
        match connection.send(Request::from_parts(parts, body)).await {
            Ok(response) => return Ok((response, connection, lease)),
            Err(mut error) => {
                let unseen = error
                    .take_message()
                    .or(copy.map(|parts| Request::from_parts(parts, Body::empty())));
                request = unseen.ok_or_else(|| {
                    bad(&format!(
                        "the workload did not reply ({}); look at its output",
                        error.into_error()
                    ))
                })?;
            }
        }
    }
}

/// The request is open until this is dropped.
struct Reply {
    body: Incoming,
    revoked: Fuse<BoxFuture<'static, ()>>,
    silence: Pin<Box<Sleep>>,
    patience: Duration,
    connection: Option<Connection>,
    lease: Lease,
    _count: Count,
}

impl HttpBody for Reply {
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
            ready!(self.silence.as_mut().poll(context));
            return Poll::Ready(Some(Err("the workload's reply has stalled".into())));
        };
        let next = Instant::now() + self.patience;
        self.silence.as_mut().reset(next);
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.connection
            .take()
            .into_iter()
            .for_each(|connection| self.lease.backend.keep(connection));
    }
}
