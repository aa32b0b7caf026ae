//! Printing what a command did, or what a dry run says that it would do.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ActionResult, EvictionView, Outcome, Preview, Reason, Word, WorkloadSpec, fields::SPEC,
};
use serde::Serialize;
use serde_json::json;

use super::{Cell, Output, Rows, in_brief, printable, say};

/// What a spec says of one pod, on one line. The values of its variables are left out.
fn pod_in_brief(spec: &WorkloadSpec) -> String {
    let mut fields = json!(spec);
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, _| SPEC.iter().any(|field| field.name == name && field.describes_pod));
        if let Some(variables) = fields.get_mut("environmentVariables") {
            *variables =
                spec.environment_variables.iter().map(|variable| variable.name.as_str()).collect();
        }
    }
    in_brief(&fields)
}

/// Unlike the message on the bus, it prints every field.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Done<'a> {
    kind: &'a str,
    name: &'a str,
    id: Option<u64>,
    result: &'a str,
    spec: &'a Option<Box<WorkloadSpec>>,
    master_spec: &'a Option<Box<WorkloadSpec>>,
    leader_spec: &'a Option<Box<WorkloadSpec>>,
    notes: &'a [String],
    #[serde(flatten)]
    forecast: Option<Forecast<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Forecast<'a> {
    node_pool: &'a Option<String>,
    nodes: &'a [String],
    reason: &'a Option<Reason>,
    evictions: &'a [EvictionView],
    eviction_count: u64,
}

impl<'a> Done<'a> {
    fn of(result: &'a ActionResult) -> Self {
        let ActionResult { kind, name, id, spec, master_spec, leader_spec, notes, .. } = result;
        Self {
            kind,
            name,
            id: Some(*id).filter(|id| *id != 0),
            result: result.result().word(),
            spec,
            master_spec,
            leader_spec,
            notes,
            forecast: None,
        }
    }

    fn foreseen(preview: &'a Preview) -> Option<Self> {
        let Preview { result, node_pool, nodes, reason, evictions, eviction_count } = preview;
        let forecast =
            Forecast { node_pool, nodes, reason, evictions, eviction_count: *eviction_count };
        Some(Self { forecast: Some(forecast), ..Self::of(result.as_ref()?) })
    }

    fn remarks(&self) -> Vec<String> {
        let mut remarks = self.notes.to_vec();
        if self.master_spec.is_some() || self.leader_spec.is_some() {
            for (role, spec) in [
                ("master", self.master_spec),
                ("leader", self.leader_spec),
                ("each worker", self.spec),
            ] {
                remarks
                    .extend(spec.as_deref().map(|spec| format!("{role}: {}", pod_in_brief(spec))));
            }
        }
        let Some(forecast) =
            self.forecast.as_ref().filter(|_| self.result == Outcome::Created.word())
        else {
            return remarks;
        };
        remarks.extend(
            forecast.node_pool.as_ref().map(|pool| {
                format!("it would run on {} in pool {pool}", forecast.nodes.join(", "))
            }),
        );
        remarks.extend(
            forecast
                .reason
                .as_ref()
                .map(|reason| format!("it would wait ({}): {}", reason.code, reason.message)),
        );
        remarks.extend(
            forecast
                .evictions
                .iter()
                .map(|eviction| format!("victim {}: {}", eviction.victim, eviction.message)),
        );
        let unlisted = forecast.eviction_count.saturating_sub(forecast.evictions.len() as u64);
        remarks.extend((unlisted > 0).then(|| format!("and {unlisted} more victims")));
        remarks
    }

    fn sentence(&self) -> String {
        let would = if self.forecast.is_some() { "would be " } else { "" };
        let lines = [format!("{} {} {would}{}", self.kind, self.name, self.result)].into_iter();
        let lines = lines.chain(self.remarks().into_iter().map(|remark| format!("  {remark}")));
        lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
    }
}

impl Rows for Done<'_> {
    const COLUMNS: &'static [&'static str] = &["kind", "name", "result", "notes"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.kind.into(),
            self.name.into(),
            self.result.into(),
            self.remarks().join("; ").into(),
        ]]
    }
}

/// What a command did, with the secrets that were made for it.
#[derive(Serialize)]
struct Issued<'a> {
    #[serde(flatten)]
    done: Done<'a>,
    #[serde(flatten)]
    secrets: BTreeMap<&'a str, &'a String>,
}

impl Rows for Issued<'_> {
    const COLUMNS: &'static [&'static str] = &["field", "value"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.secrets.iter().map(|(field, value)| vec![(*field).into(), (*value).into()]).collect()
    }
}

impl Output {
    pub fn issued(self, result: &ActionResult, secrets: &[(&str, String)]) -> anyhow::Result<()> {
        let issued = Issued {
            done: Done::of(result),
            secrets: secrets.iter().map(|(field, value)| (*field, value)).collect(),
        };
        self.one(&issued, || {
            let secrets = super::facts(secrets.iter().map(|(field, value)| (*field, value.into())));
            format!("{}\n\n{secrets}\n\nThis is shown only now.", issued.done.sentence())
        })
    }

    /// Of a command with one action.
    pub fn result(self, results: &[ActionResult]) -> anyhow::Result<()> {
        results.iter().map(Done::of).try_for_each(|done| self.one(&done, || done.sentence()))
    }

    pub fn preview(self, previews: &[Preview]) -> anyhow::Result<()> {
        previews
            .iter()
            .filter_map(Done::foreseen)
            .try_for_each(|done| self.one(&done, || done.sentence()))
    }

    pub fn results(self, results: &[ActionResult]) -> anyhow::Result<()> {
        self.all_done(&results.iter().map(Done::of).collect::<Vec<_>>())
    }

    pub fn previews(self, previews: &[Preview]) -> anyhow::Result<()> {
        self.all_done(&previews.iter().filter_map(Done::foreseen).collect::<Vec<_>>())
    }

    fn all_done(self, all: &[Done<'_>]) -> anyhow::Result<()> {
        if self.is_table() {
            Ok(all.iter().try_for_each(|done| say(&done.sentence()))?)
        } else {
            self.list(all)
        }
    }
}
