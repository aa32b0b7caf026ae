//! What is used, now or over a period.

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
    paging::{Cursor, Page},
};
use crate::usage::{Detail, Key, Survey};

const MAX_POINTS: u32 = 1_000;

struct Asked<'a> {
    state: &'a State,
    grants: &'a Grants,
    cluster: ClusterId,
    get: &'a GetUsage,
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
        let (asked, mut answer) =
            (Asked { state, grants, cluster, get, metrics }, as_of(&state.head));
        asked.check()?;
        let views = block_in_place(|| match (get.period, get.at.and_then(|at| at.kind)) {
            (Some(period), _) => self.over_time(&asked, period),
            (None, None) => Ok(asked.views(self.survey(state, Detail::All))),
            (None, Some(moment)) => {
                let then = if let moment::Kind::Time(time) = moment {
                    time.min(wall_clock())
                } else {
                    state.head.time
                };
                Ok(asked.views(Survey::take(state, &BTreeMap::new(), Detail::All, then)))
            }
        })?;
        if views.iter().any(|view| view.encoded_len() > PAGE_BYTES) {
            return Err(Refusal::too_large(
                "that is too many values; ask for fewer metrics, or fewer points",
            ));
        }
        let next = page.fill(&mut answer.usage, (0..).zip(views).skip(page.start().id as usize));
        answer.next_page = next
            .map(|id| Cursor { position: answer.position, id, part: 0 }.token())
            .unwrap_or_default();
        Ok(answer)
    }

    fn over_time(
        &self,
        asked: &Asked<'_>,
        Period { since, until, points }: Period,
    ) -> Result<Vec<UsageView>, Refusal> {
        /// Of all the parts together.
        const MAX_VALUES: usize = 1_000_000;

        if !(1..=MAX_POINTS).contains(&points) || since < 0 || until <= since {
            let problem =
                format!("give an end that is after its start, and 1 to {MAX_POINTS} points");
            return Err(Refusal::invalid(problem).within("period"));
        }
        let edge = |place: u32| {
            since + (i128::from(until - since) * i128::from(place) / i128::from(points)) as i64
        };
        let (mut all, mut count) = (BTreeMap::<Key, Vec<UsagePoint>>::new(), 0);
        for place in 0..points {
            for (key, integrals) in self
                .usage
                .read(&[asked.get.id], edge(place)..edge(place + 1), &|key| asked.wants(key))?
                .0
            {
                let known = integrals.into_iter().filter(|(_, own)| own.ms > 0.0);
                let values =
                    asked.words(known.filter_map(|(metric, own)| {
                        Some((metric.try_into().ok()?, own.sum / own.ms))
                    }));
                count += values.len();
                all.entry(key)
                    .or_default()
                    .extend((!values.is_empty()).then(|| UsagePoint { time: edge(place), values }));
            }
            if count > MAX_VALUES {
                return Err(Refusal::too_large(
                    "that is over a million values; ask for one pod, or fewer points",
                ));
            }
        }
        Ok(all
            .into_iter()
            .filter_map(|(key, points)| Some(UsageView { points, ..asked.view(key)? }))
            .collect())
    }
}

impl Asked<'_> {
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

    fn check(&self) -> Result<(), Refusal> {
        let (Self { state, grants, get, .. }, kind) = (self, self.kind());
        for (field, is_wrong, problem) in [
            ("period", get.period.is_some() && get.id == 0, "give the id of one object with it"),
            (
                "pod",
                get.pod.is_some() && !matches!(get.level(), Level::Pod | Level::PodGpu),
                "this level has no pods",
            ),
            (
                "project",
                !get.project.is_empty()
                    && !matches!(kind, EntityType::Workload | EntityType::Project),
                "it is only for workloads and projects",
            ),
        ] {
            if is_wrong {
                return Err(Refusal::invalid(problem).within(field));
            }
        }
        let project = (!get.project.is_empty())
            .then(|| grants.find(state, EntityType::Project, self.cluster.0, &get.project));
        match (kind, project.transpose()?) {
            _ if get.name.is_empty() => {}
            (EntityType::Workload, None) => {
                return Err(Refusal::invalid("give it with a workload's name").within("project"));
            }
            (EntityType::Workload, Some(project)) => {
                grants.find(state, kind, project, &get.name)?;
            }
            (EntityType::Cluster, _) => drop(grants.find_cluster(state, &get.name)?),
            _ => drop(grants.find(state, kind, self.cluster.0, &get.name)?),
        }
        if get.id != 0 && self.view(Key::whole(get.level(), get.id)).is_none() {
            let missing = format!(
                "there is no {} with the id {} whose usage you may see; list them for their ids",
                kind.word(),
                get.id
            );
            return Err(Refusal::not_found(missing));
        }
        Ok(())
    }

    fn wants(&self, key: &Key) -> bool {
        let get = self.get;
        key.level == get.level()
            && [0, key.id].contains(&get.id)
            && get.pod.is_none_or(|pod| key.part[0] == u64::from(pod))
    }

    fn words(&self, values: impl Iterator<Item = (Measure, f64)>) -> BTreeMap<String, f64> {
        let wanted =
            values.filter(|(metric, _)| self.metrics.is_empty() || self.metrics.contains(metric));
        // Sums of shares are not exact.
        wanted
            .map(|(metric, value)| (metric.word().to_owned(), (value * 1e6).round() / 1e6))
            .collect()
    }

    fn views(&self, survey: Survey) -> Vec<UsageView> {
        let is = |wanted: &str, own: &str| wanted.is_empty() || wanted == own;
        let wanted = survey.0.into_iter().filter(|(key, _)| self.wants(key));
        let views = wanted.filter_map(|(key, own)| {
            Some(UsageView { values: self.words(own.iter()), ..self.view(key)? })
        });
        views
            .filter(|view| is(&self.get.name, &view.name) && is(&self.get.project, view.project()))
            .collect()
    }

    /// `None` if it is hidden, or in another cluster.
    fn view(&self, Key { id, level, part: [first, second, _] }: Key) -> Option<UsageView> {
        let state = self.state;
        let place = state
            .place(state.guard_of(id)?.1)
            .filter(|place| place.cluster == self.cluster.0 && self.grants.sees(state, id))?;
        let mut view = UsageView { level: level.into(), id, ..UsageView::default() };
        let mut pool =
            matches!(level, Level::ProjectPool | Level::DepartmentPool).then_some(PoolId(first));
        view.name = match self.kind() {
            EntityType::Cluster => state.clusters.get(&ClusterId(id))?.name.clone(),
            EntityType::NodePool => state
                .pool_name(*pool.insert(state.pools.get_key_value(&PoolId(id))?.0.to_owned()))
                .to_owned(),
            EntityType::Department => state.departments.get(&DepartmentId(id))?.name.clone(),
            EntityType::Project => state.projects.get(&ProjectId(id))?.name.clone(),
            EntityType::Node => {
                let node = state.nodes.get(&NodeId(id))?;
                (pool, view.gpu) = (Some(node.pool), (level == Level::Gpu).then_some(first as u32));
                view.node.insert(node.name.to_string()).clone()
            }
            _ => {
                let workload = state.workloads.get(&WorkloadId(id))?;
                (view.pod, view.gpu) = (
                    (level != Level::Workload).then_some(first as u32),
                    (level == Level::PodGpu).then_some(second as u32),
                );
                let part = view.pod.and_then(|number| state.part_with(workload, number));
                view.node = part
                    .and_then(|(part, index)| part.pod(index))
                    .map(|pod| pod.node_name.to_string());
                pool = part.map_or(workload.pool, |(part, _)| part.pool);
                workload.name().to_owned()
            }
        };
        let department = state.departments.get(&DepartmentId(place.department));
        (view.department_id, view.department) =
            department.map(|own| (place.department, own.name.clone())).unzip();
        view.project = state.projects.get(&ProjectId(place.project)).map(|own| own.name.clone());
        (view.pool_id, view.pool) =
            pool.map(|pool| (pool.0, state.pool_name(pool).to_owned())).unzip();
        Some(view)
    }
}
