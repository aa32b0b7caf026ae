//! Answers the gateway, which proxies requests to workloads.
//!
//! The gateway asks three things: whether someone may reach a workload's port (`visit`), which pods
//! serve that port (`route`), and for a tunnel to one of them (`connect`). A route query is a long
//! poll, which is answered as soon as the route differs from the one that the gateway has.

use std::time::Duration;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, Connect, ErrorCode, GetRoute, Passage, Purpose, Query, Refusal, Route, Site, Visit,
    Word, WorkloadName, question::Kind, sites::short_name, subjects::GATEWAY,
};
use allot_domain::{
    State, WorkloadId,
    access::authenticate,
    workloads::{Stage, Workload, check_caller, request_timeout_seconds},
};
use tokio::time::{Instant, sleep};

use super::{Sources, as_of};

/// How long a route query waits for a change.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(2);

/// A waiting query recomputes its route no more often than this, however many commits there are.
const MIN_ROUTE_INTERVAL: Duration = Duration::from_millis(5);

/// Stands for an inference workload's serving port, whose number may differ from one revision to
/// the next.
const SERVING_PORT: u32 = 0;

impl Sources {
    pub(super) async fn answer_gateway(&self, query: Query) -> Result<Answer, Refusal> {
        let (state, _) = self.present().await?;
        match query.question.and_then(|question| question.kind) {
            Some(Kind::Visit(visit)) => self.visit(&state, &query.cluster, visit).await,
            Some(Kind::Route(get)) => self.route(state, get).await,
            Some(Kind::Connect(connect)) => self.connect_gateway(&state, connect).await,
            Some(Kind::Readings(_)) => {
                Ok(Answer { readings: self.readings.all(), ..as_of(&state.head) })
            }
            _ => Err(Refusal::forbidden(
                "the gateway may ask only `visit`, `route`, `connect` and `readings`",
            )),
        }
    }

    async fn visit(&self, state: &State, cluster: &str, visit: Visit) -> Result<Answer, Refusal> {
        let visitor = if visit.login.is_empty() {
            None
        } else {
            Some(authenticate(state, &visit.login, wall_clock())?)
        };
        let name = WorkloadName { project: visit.project, name: visit.name };
        let found = match visit.workload_id {
            0 => state
                .find_cluster(cluster)
                .and_then(|cluster| state.find_workload(cluster, &name))
                .ok(),
            id => state
                .workloads
                .get(&WorkloadId(id))
                .filter(|workload| workload.member_of.is_none())
                .filter(|workload| short_name(workload.name()) == name.name)
                .cloned(),
        };
        // Someone who has not signed in must not learn which workloads exist.
        let hide_from_anonymous = |refusal: Refusal| match visitor {
            None if refusal.code() == ErrorCode::NotFound => Refusal::token_required(),
            _ => refusal,
        };
        let workload = found.ok_or_else(|| hide_from_anonymous(no_such_workload()))?;
        let serving_port = workload.spec().serving_port.as_ref().map(|port| port.container);
        let port = match visit.port {
            SERVING_PORT => serving_port.unwrap_or(SERVING_PORT),
            port => port,
        };
        if let Err(refusal) = check_caller(state, &workload, port, visitor.as_ref()) {
            if refusal.code() == ErrorCode::Forbidden
                && let Some(visitor) = &visitor
            {
                let attempt = Kind::Visit(Visit {
                    project: state.project_name(workload.project()).to_owned(),
                    name: workload.name().to_owned(),
                    ..Visit::default()
                });
                let cluster = state.cluster_name(workload.cluster.0);
                self.report_refusal(state, visitor, cluster, &attempt, &refusal).await;
            }
            return Err(hide_from_anonymous(refusal));
        }
        let site = Site {
            workload_id: workload.id().0,
            port: if serving_port == Some(port) { SERVING_PORT } else { port },
        };
        Ok(Answer { site: Some(site), ..as_of(&state.head) })
    }

    async fn route(&self, mut state: State, get: GetRoute) -> Result<Answer, Refusal> {
        let site = get.site.unwrap_or_default();
        let deadline = Instant::now() + ROUTE_TIMEOUT;
        loop {
            let route = match state.workloads.get(&WorkloadId(site.workload_id)) {
                Some(workload) => route_of(&state, workload, site.port),
                None => Route {
                    closed: Some(no_such_workload()),
                    request_timeout_seconds: 1,
                    ..Route::default()
                },
            };
            if get.known.as_ref() != Some(&route) || Instant::now() >= deadline {
                return Ok(Answer { route: Some(route), ..as_of(&state.head) });
            }
            sleep(MIN_ROUTE_INTERVAL).await;
            self.live.progress.wait(state.head.position + 1, deadline - Instant::now()).await?;
            state = self.live.state();
        }
    }

    /// Gives the gateway a tunnel to a port of a workload's first pod. The port must be the spec's
    /// serving port, or the port of one of its exposed URLs.
    async fn connect_gateway(&self, state: &State, connect: Connect) -> Result<Answer, Refusal> {
        let run = connect.run.unwrap_or_default();
        let asked_ports = connect.passage.unwrap_or_default().ports;
        let not_served = || Refusal::not_found("that pod no longer serves that port");
        let workload = state.workloads.get(&WorkloadId(run.workload_id)).ok_or_else(not_served)?;
        let pod = workload.pod(0).filter(|pod| pod.is_charged() && workload.run_of(pod) == run);
        let pod = pod.ok_or_else(not_served)?;
        let spec = workload.spec();
        let port = match asked_ports[..] {
            [SERVING_PORT] => spec.serving_port.as_ref().map(|port| port.container),
            [asked] => spec.served_ports().find(|port| *port == asked),
            _ => None,
        };
        let port = port.ok_or_else(not_served)?;
        let passage =
            Passage { purpose: Purpose::Serve.into(), ports: vec![port], ..Passage::default() };
        self.offer_to_pod(state, workload, pod, GATEWAY, passage).await
    }
}

fn no_such_workload() -> Refusal {
    Refusal::not_found(
        "there is no such workload; `allot workload describe` shows a workload's URLs",
    )
}

fn route_of(state: &State, workload: &Workload, port: u32) -> Route {
    let spec = workload.spec();
    let is_serving_port = port == SERVING_PORT;
    let parts: Vec<&Workload> = if workload.set.is_some() {
        state.active_members(workload).map(|member| &**member).collect()
    } else {
        vec![workload]
    };
    let mut route =
        Route { request_timeout_seconds: request_timeout_seconds(spec), ..Route::default() };
    for part in parts {
        let takes_requests =
            if is_serving_port { part.is_ready() } else { part.stage == Stage::Placed };
        if takes_requests
            && let Some(pod) = part.pod(0)
            && pod.is_charged()
            && pod.started
            && state.nodes.get(&pod.node).is_some_and(|node| node.ready)
        {
            route.runs.push(part.run_of(pod));
            // Any other port is a web page, which keeps its session with one pod.
            if !is_serving_port {
                break;
            }
        }
    }
    if is_serving_port {
        route.protocol = spec.serving_port.as_ref().map_or(0, |port| port.protocol);
        route.concurrency_hard_limit =
            spec.autoscaling.map_or(0, |autoscaling| autoscaling.concurrency_hard_limit());
    }
    // A service that may yet get a replica stays open, so that requests wait for it.
    let may_get_replica =
        is_serving_port && matches!(workload.stage, Stage::Held | Stage::Supervising);
    if route.runs.is_empty() && !may_get_replica {
        let name = workload.name();
        let phase = workload.phase().word();
        route.closed = Some(Refusal::unavailable(format!(
            "workload {name} is {phase}; `allot workload why {name}` says why"
        )));
    }
    route
}
