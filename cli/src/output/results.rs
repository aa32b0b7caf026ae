//! Prints what a command did, or what a dry run says that it would do.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ActionResult, EvictionView, Outcome, Preview, Reason, Word, WorkloadSpec, fields::SPEC,
};
use serde::Serialize;
use serde_json::json;

use super::{Cell, Output, Rows, in_brief, printable, say};

/// Summarizes on one line the fields of a spec that describe a pod. It names environment variables
/// but leaves out their values.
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

/// The printed form of one action's result. Unlike the message on the bus, it has every field even
/// when empty, so that scripts can rely on them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ActionReport<'a> {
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

/// What a dry run predicts for a workload: where it would run, or why it would wait.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Forecast<'a> {
    node_pool: &'a Option<String>,
    nodes: &'a [String],
    reason: &'a Option<Reason>,
    evictions: &'a [EvictionView],
    eviction_count: u64,
}

impl<'a> ActionReport<'a> {
    fn from_result(result: &'a ActionResult) -> Self {
        let ActionResult { kind, name, id, spec, master_spec, leader_spec, notes, .. } = result;
        Self {
            kind,
            name,
            id: if *id == 0 { None } else { Some(*id) },
            result: result.result().word(),
            spec,
            master_spec,
            leader_spec,
            notes,
            forecast: None,
        }
    }

    fn from_preview(preview: &'a Preview) -> Option<Self> {
        let Preview { result, node_pool, nodes, reason, evictions, eviction_count } = preview;
        let forecast =
            Forecast { node_pool, nodes, reason, evictions, eviction_count: *eviction_count };
        Some(Self { forecast: Some(forecast), ..Self::from_result(result.as_ref()?) })
    }

    /// Returns the lines of detail that follow the result.
    fn remarks(&self) -> Vec<String> {
        let mut remarks = self.notes.to_vec();
        if self.master_spec.is_some() || self.leader_spec.is_some() {
            let roles = [
                ("master", self.master_spec),
                ("leader", self.leader_spec),
                ("each worker", self.spec),
            ];
            for (role, spec) in roles {
                if let Some(spec) = spec {
                    remarks.push(format!("{role}: {}", pod_in_brief(spec)));
                }
            }
        }
        if let Some(forecast) = &self.forecast
            && self.result == Outcome::Created.word()
        {
            remarks.extend(forecast.remarks());
        }
        remarks
    }

    fn to_text(&self) -> String {
        let would = if self.forecast.is_some() { "would be " } else { "" };
        let mut text = printable(&format!("{} {} {would}{}", self.kind, self.name, self.result));
        for remark in self.remarks() {
            text += &format!("\n  {}", printable(&remark));
        }
        text
    }
}

impl Forecast<'_> {
    fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(pool) = self.node_pool {
            remarks.push(format!("it would run on {} in pool {pool}", self.nodes.join(", ")));
        }
        if let Some(reason) = self.reason {
            remarks.push(format!("it would wait ({}): {}", reason.code, reason.message));
        }
        for eviction in self.evictions {
            remarks.push(format!("victim {}: {}", eviction.victim, eviction.message));
        }
        let unlisted = self.eviction_count.saturating_sub(self.evictions.len() as u64);
        if unlisted > 0 {
            remarks.push(format!("and {unlisted} more victims"));
        }
        remarks
    }
}

impl Rows for ActionReport<'_> {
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

/// An action's result, with the secrets that the command generated for it.
#[derive(Serialize)]
struct Issued<'a> {
    #[serde(flatten)]
    report: ActionReport<'a>,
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
    /// Prints a result with newly generated secrets. The cluster stores only their hashes, so this
    /// is the only time that they can be shown.
    pub fn issued(self, result: &ActionResult, secrets: &[(&str, String)]) -> anyhow::Result<()> {
        let issued = Issued {
            report: ActionReport::from_result(result),
            secrets: secrets.iter().map(|(field, value)| (*field, value)).collect(),
        };
        self.one(&issued, || {
            let secrets = super::facts(secrets.iter().map(|(field, value)| (*field, value.into())));
            format!("{}\n\n{secrets}\n\nThis is shown only now.", issued.report.to_text())
        })
    }

    /// Prints the result of a command that has one action. JSON gets an object, not a list.
    pub fn result(self, results: &[ActionResult]) -> anyhow::Result<()> {
        for report in results.iter().map(ActionReport::from_result) {
            self.one(&report, || report.to_text())?;
        }
        Ok(())
    }

    /// Like [`Self::result`], for a dry run.
    pub fn preview(self, previews: &[Preview]) -> anyhow::Result<()> {
        for report in previews.iter().filter_map(ActionReport::from_preview) {
            self.one(&report, || report.to_text())?;
        }
        Ok(())
    }

    /// Prints the results of a command that may have several actions. JSON gets a list.
    pub fn results(self, results: &[ActionResult]) -> anyhow::Result<()> {
        let reports: Vec<_> = results.iter().map(ActionReport::from_result).collect();
        self.reports(&reports)
    }

    /// Like [`Self::results`], for a dry run.
    pub fn previews(self, previews: &[Preview]) -> anyhow::Result<()> {
        let reports: Vec<_> = previews.iter().filter_map(ActionReport::from_preview).collect();
        self.reports(&reports)
    }

    fn reports(self, reports: &[ActionReport<'_>]) -> anyhow::Result<()> {
        if !self.is_table() {
            return self.list(reports);
        }
        for report in reports {
            say(&report.to_text())?;
        }
        Ok(())
    }
}
