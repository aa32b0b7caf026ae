//! The gateway's questions: who may visit a workload, which of its pods are ready, and a tunnel to one.

use std::time::Duration;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, Connect, ErrorCode, GetRoute, Passage, Purpose, Query, Refusal, Route, Site, Visit,
    Word, WorkloadName, question::Kind, sites::short_name, subjects::GATEWAY,
};
use allot_domain::{
    State, WorkloadId,
    access::authenticate,
    workloads::{Stage, Workload, check_visitor, request_timeout_seconds},
};
use tokio::time::{Instant, sleep};

use super::{Sources, as_of};

const ROUTE_TIMEOUT: Duration = Duration::from_secs(2);

/// Between two looks at a route, however many commits there are.
const PAUSE: Duration = Duration::from_millis(5);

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
        let visitor = (!visit.login.is_empty())
            .then(|| authenticate(state, &visit.login, wall_clock()))
            .transpose()?;
        let name = WorkloadName { project: visit.project, name: visit.name };
        let found = match visit.workload_id {
            0 => state
                .find_cluster(cluster)
                .and_then(|cluster| state.find_workload(cluster, &name))
                .ok(),
            id => state
                .workloads
                .get(&WorkloadId(id))
                .filter(|own| own.member_of.is_none() && short_name(own.name()) == name.name)
                .cloned(),
        };
        // A stranger does not learn which workloads there are.
        let hide = |refusal: Refusal| match visitor {
            None if refusal.code() == ErrorCode::NotFound => Refusal::wants_token(),
            _ => refusal,
        };
        let workload = found.ok_or_else(|| hide(gone()))?;
        let serving = workload.spec().serving_port.as_ref().map(|own| own.container);
        let port = Some(visit.port).filter(|port| *port != 0).or(serving).unwrap_or(0);
        let outcome = check_visitor(state, &workload, port, visitor.as_ref()).map_err(hide);
        if let Some((refusal, visitor)) = outcome
            .as_ref()
            .err()
            .filter(|own| own.code() == ErrorCode::Forbidden)
            .zip(visitor.as_ref())
        {
            let (project, name) =
                (state.project_name(workload.project()).to_owned(), workload.name().to_owned());
            let attempt = Kind::Visit(Visit { project, name, ..Visit::default() });
            self.report(state, visitor, state.cluster_name(workload.cluster.0), &attempt, refusal)
                .await;
        }
        let site = Site {
            workload_id: workload.id().0,
            port: if serving == Some(port) { 0 } else { port },
        };
        outcome.map(|()| Answer { site: Some(site), ..as_of(&state.head) })
    }

    async fn route(&self, mut state: State, get: GetRoute) -> Result<Answer, Refusal> {
        let (site, deadline) = (get.site.unwrap_or_default(), Instant::now() + ROUTE_TIMEOUT);
        loop {
            let route = state
                .workloads
                .get(&WorkloadId(site.workload_id))
                .map(|own| route_of(&state, own, site.port));
            let route = Some(route.unwrap_or_else(|| Route {
                closed: Some(gone()),
                request_timeout_seconds: 1,
                ..Route::default()
            }));
            if route != get.known || Instant::now() >= deadline {
                return Ok(Answer { route, ..as_of(&state.head) });
            }
            sleep(PAUSE).await;
            self.live.progress.wait(state.head.position + 1, deadline - Instant::now()).await?;
            state = self.live.state();
        }
    }

    /// Its port is zero for the serving port, which an older replica may have at another number.
    async fn connect_gateway(&self, state: &State, connect: Connect) -> Result<Answer, Refusal> {
        let (run, asked) =
            (connect.run.unwrap_or_default(), connect.passage.unwrap_or_default().ports);
        let found = state.workloads.get(&WorkloadId(run.workload_id)).and_then(|workload| {
            let pod = workload.pod(0).filter(|pod| pod.is_held() && workload.run_of(pod) == run)?;
            let port = match asked.as_slice() {
                [0] => workload.spec().serving_port.as_ref()?.container,
                _ => workload.spec().served_ports().find(|port| asked == [*port])?,
            };
            Some((workload, pod, port))
        });
        let (workload, pod, port) =
            found.ok_or_else(|| Refusal::not_found("that pod no longer serves that port"))?;
        let passage =
            Passage { purpose: Purpose::Serve.into(), ports: vec![port], ..Passage::default() };
        self.introduce(state, workload, pod, GATEWAY, passage).await
    }
}

fn gone() -> Refusal {
    Refusal::not_found(
        "there is no such workload; `allot workload describe` shows a workload's URLs",
    )
}

fn route_of(state: &State, workload: &Workload, port: u32) -> Route {
    let (spec, is_served) = (workload.spec(), port == 0);
    let parts = workload
        .set
        .is_none()
        .then_some(workload)
        .into_iter()
        .chain(state.active_members(workload).map(|own| &**own));
    let runs = parts
        .filter(|part| if is_served { part.is_ready() } else { part.stage == Stage::Placed })
        .filter_map(|part| {
            let pod = part.pod(0).filter(|pod| pod.is_held() && pod.started)?;
            state.nodes.get(&pod.node)?.ready.then(|| part.run_of(pod))
        });
    // A page keeps its session with one pod.
    let runs: Vec<_> = runs.take(if is_served { usize::MAX } else { 1 }).collect();
    let may_come = is_served && matches!(workload.stage, Stage::Held | Stage::Supervising);
    let closed = (runs.is_empty() && !may_come).then(|| {
        let (name, phase) = (workload.name(), workload.phase().word());
        Refusal::unavailable(format!(
            "workload {name} is {phase}; `allot workload why {name}` says why"
        ))
    });
    Route {
        runs,
        protocol: spec.serving_port.as_ref().filter(|_| is_served).map_or(0, |own| own.protocol),
        request_timeout_seconds: request_timeout_seconds(spec),
        concurrency_hard_limit: spec
            .autoscaling
            .filter(|_| is_served)
            .map_or(0, |own| own.concurrency_hard_limit()),
        closed,
    }
}
