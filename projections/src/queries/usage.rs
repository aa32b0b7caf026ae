//! Answers queries for usage metrics: at one moment from a [`Survey`] of all objects, or over a
//! period from the stored usage history.

use std::collections::BTreeMap;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, EntityType, GetUsage, Measure, Period, Refusal, UsageLevel as Level, UsagePoint,
    UsageView, Word, limits::PAGE_BYTES, moment,
};
use allot_domain::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, WorkloadId, access::Grants,
};
use prost::Message;
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Page, next_page_token},
};
use crate::usage::{Detail, Key, Survey};

const MAX_POINTS: u32 = 1_000;

/// The most values in an answer about a period, counted over all points and all parts of the
/// object, such as its pods.
const MAX_VALUES: usize = 1_000_000;

struct UsageQuery<'a> {
    state: &'a State,
    grants: &'a Grants,
    cluster: ClusterId,
    get: &'a GetUsage,
    /// The metrics to show. If the list is empty, all are shown.
    metrics: Vec<Measure>,
}

impl Sources {
    pub(super) async fn usage(
        &self,
        present: &State,
        grants: &Grants,
        cluster: ClusterId,
        get: &GetUsage,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let metrics =
            get.metrics.iter().map(|word| Measure::from_word(word)).collect::<Result<_, _>>();
        let metrics = metrics.map_err(|problem| Refusal::invalid(problem).within("metrics"))?;
        let state = &self.state_for(present, get.at, page).await?.state;
        let query = UsageQuery { state, grants, cluster, get, metrics };
        query.check()?;
        let views = block_in_place(|| {
            if let Some(period) = get.period {
                return self.over_time(&query, period);
            }
            let time = match get.at.and_then(|at| at.kind) {
                None => return Ok(query.views(self.survey(state, Detail::All))),
                Some(moment::Kind::Time(time)) => time.min(wall_clock()),
                Some(moment::Kind::Position(_)) => state.head.time,
            };
            // The agents' samples are not kept, so a survey of a past moment has only the metrics
            // that come from the state.
            let no_samples = BTreeMap::new();
            Ok(query.views(Survey::take(state, &no_samples, Detail::All, time)))
        })?;
        if views.iter().any(|view| view.encoded_len() > PAGE_BYTES) {
            return Err(Refusal::too_large(
                "that is too many values; ask for fewer metrics, or fewer points",
            ));
        }
        let mut answer = as_of(&state.head);
        let next = page.fill_by_index(&mut answer.usage, views);
        answer.next_page = next_page_token(answer.position, next);
        Ok(answer)
    }

    /// Cuts the period into equal intervals, and gives each metric's mean in each.
    fn over_time(&self, query: &UsageQuery<'_>, period: Period) -> Result<Vec<UsageView>, Refusal> {
        let Period { since, until, points } = period;
        if !(1..=MAX_POINTS).contains(&points) || since < 0 || until <= since {
            let problem =
                format!("give an end that is after its start, and 1 to {MAX_POINTS} points");
            return Err(Refusal::invalid(problem).within("period"));
        }
        let start_of = |point: u32| {
            since + (i128::from(until - since) * i128::from(point) / i128::from(points)) as i64
        };
        let mut series: BTreeMap<Key, Vec<UsagePoint>> = BTreeMap::new();
        let mut value_count = 0;
        for point in 0..points {
            let interval = start_of(point)..start_of(point + 1);
            let found = self.usage.read(&[query.get.id], interval, &|key| query.wants(key))?;
            for (key, integrals) in found.0 {
                let known = integrals.into_iter().filter(|(_, integral)| integral.ms > 0.0);
                let means = known.filter_map(|(metric, integral)| {
                    Some((metric.try_into().ok()?, integral.sum / integral.ms))
                });
                let values = query.wanted_values(means);
                value_count += values.len();
                let points = series.entry(key).or_default();
                if !values.is_empty() {
                    points.push(UsagePoint { time: start_of(point), values });
                }
            }
            if value_count > MAX_VALUES {
                return Err(Refusal::too_large(
                    "that is over a million values; ask for one pod, or fewer points",
                ));
            }
        }
        let views = series
            .into_iter()
            .filter_map(|(key, points)| Some(UsageView { points, ..query.empty_view(key)? }));
        Ok(views.collect())
    }
}

impl UsageQuery<'_> {
    /// Returns the kind of object that an id refers to at the query's level. For example, the level
    /// `Gpu` is keyed by the id of a node.
    fn kind(&self) -> EntityType {
        match self.get.level() {
            Level::Unspecified | Level::Cluster => EntityType::Cluster,
            Level::Pool => EntityType::NodePool,
            Level::Node | Level::Gpu => EntityType::Node,
            Level::Department | Level::DepartmentPool => EntityType::Department,
            Level::Project | Level::ProjectPool => EntityType::Project,
            Level::Workload | Level::Pod | Level::PodGpu => EntityType::Workload,
        }
    }

    /// Refuses filters that do not fit the level, and names and ids that the caller cannot see.
    fn check(&self) -> Result<(), Refusal> {
        let Self { state, grants, get, .. } = self;
        let kind = self.kind();
        if get.period.is_some() && get.id == 0 {
            return Err(Refusal::invalid("give the id of one object with it").within("period"));
        }
        if get.pod.is_some() && !matches!(get.level(), Level::Pod | Level::PodGpu) {
            return Err(Refusal::invalid("this level has no pods").within("pod"));
        }

        let mut project = None;
        if !get.project.is_empty() {
            if !matches!(kind, EntityType::Workload | EntityType::Project) {
                let problem = "it is only for workloads and projects";
                return Err(Refusal::invalid(problem).within("project"));
            }
            project =
                Some(grants.find(state, EntityType::Project, self.cluster.0, &get.project)?);
        }
        if !get.name.is_empty() {
            match (kind, project) {
                (EntityType::Workload, None) => {
                    let problem = "give it with a workload's name";
                    return Err(Refusal::invalid(problem).within("project"));
                }
                (EntityType::Workload, Some(project)) => {
                    grants.find(state, kind, project, &get.name)?;
                }
                (EntityType::Cluster, _) => {
                    grants.find_cluster(state, &get.name)?;
                }
                _ => {
                    grants.find(state, kind, self.cluster.0, &get.name)?;
                }
            }
        }
        if get.id != 0 && self.empty_view(Key::whole(get.level(), get.id)).is_none() {
            return Err(Refusal::not_found(format!(
                "there is no {} with the id {} whose usage you may see; list them for their ids",
                kind.word(),
                get.id
            )));
        }
        Ok(())
    }

    fn wants(&self, key: &Key) -> bool {
        let get = self.get;
        key.level == get.level()
            && (get.id == 0 || get.id == key.id)
            && get.pod.is_none_or(|pod| key.part[0] == u64::from(pod))
    }

    /// Returns the wanted metrics by name. They are rounded, because sums of shares are not exact.
    fn wanted_values(&self, values: impl Iterator<Item = (Measure, f64)>) -> BTreeMap<String, f64> {
        values
            .filter(|(metric, _)| self.metrics.is_empty() || self.metrics.contains(metric))
            .map(|(metric, value)| (metric.word().to_owned(), (value * 1e6).round() / 1e6))
            .collect()
    }

    fn views(&self, survey: Survey) -> Vec<UsageView> {
        let matches = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
        let mut views = Vec::new();
        for (key, values) in survey.0 {
            if self.wants(&key)
                && let Some(view) = self.empty_view(key)
                && matches(&self.get.name, &view.name)
                && matches(&self.get.project, view.project())
            {
                views.push(UsageView { values: self.wanted_values(values.iter()), ..view });
            }
        }
        views
    }

    /// Returns a view with the key's names and no values.
    ///
    /// Returns `None` if the object does not exist, is hidden, or is in another cluster.
    fn empty_view(&self, key: Key) -> Option<UsageView> {
        let Key { id, level, part } = key;
        let state = self.state;
        let (_, scope) = state.permission_scope_of(id)?;
        let place = state.place(scope)?;
        if place.cluster != self.cluster.0 || !self.grants.sees(state, id) {
            return None;
        }

        let mut view = UsageView { level: level.into(), id, ..UsageView::default() };
        let mut pool = None;
        if matches!(level, Level::ProjectPool | Level::DepartmentPool) {
            pool = Some(PoolId(part[0]));
        }
        view.name = match self.kind() {
            EntityType::Cluster => state.clusters.get(&ClusterId(id))?.name.clone(),
            EntityType::NodePool => {
                state.pools.get(&PoolId(id))?;
                pool = Some(PoolId(id));
                state.pool_name(PoolId(id)).to_owned()
            }
            EntityType::Department => state.departments.get(&DepartmentId(id))?.name.clone(),
            EntityType::Project => state.projects.get(&ProjectId(id))?.name.clone(),
            EntityType::Node => {
                let node = state.nodes.get(&NodeId(id))?;
                pool = Some(node.pool);
                view.node = Some(node.name.to_string());
                if level == Level::Gpu {
                    view.gpu = Some(part[0] as u32);
                }
                node.name.to_string()
            }
            _ => {
                let workload = state.workloads.get(&WorkloadId(id))?;
                pool = workload.pool;
                if level != Level::Workload {
                    let pod_number = part[0] as u32;
                    view.pod = Some(pod_number);
                    if let Some((member, index)) = state.part_with(workload, pod_number) {
                        pool = member.pool;
                        view.node = member.pod(index).map(|pod| pod.node_name.to_string());
                    }
                }
                if level == Level::PodGpu {
                    view.gpu = Some(part[1] as u32);
                }
                workload.name().to_owned()
            }
        };

        if let Some(department) = state.departments.get(&DepartmentId(place.department)) {
            view.department_id = Some(place.department);
            view.department = Some(department.name.clone());
        }
        if let Some(project) = state.projects.get(&ProjectId(place.project)) {
            view.project = Some(project.name.clone());
        }
        if let Some(pool) = pool {
            view.pool_id = Some(pool.0);
            view.pool = Some(state.pool_name(pool).to_owned());
        }
        Some(view)
    }
}
