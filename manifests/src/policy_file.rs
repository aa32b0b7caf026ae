//! Reads the file that `allot policy set -f` takes, which is in Run:ai's form.

use std::io::Read;

use allot_bus_schemas::{ApplyPolicy, Refusal, limits::OBJECT_BYTES};
use allot_documents::{Node, Problem};
use serde_json::Value;

const MAX_FILE_BYTES: usize = 4 * OBJECT_BYTES;

const SECTIONS: [&str; 3] = ["defaults", "rules", "imposedAssets"];

pub struct PolicyFile {
    /// The policy, without its scope and its kind of workload, which the file does not hold.
    pub policy: ApplyPolicy,
    source: Node,
    /// Whether the file holds only what belongs under `rules`, as many of Run:ai's examples do.
    is_bare_rules: bool,
}

impl PolicyFile {
    pub fn read(source: impl Read) -> Result<Self, Problem> {
        let documents = allot_documents::parse(source, MAX_FILE_BYTES)?;
        let [document] = documents.as_slice() else {
            let message = "give one document, with `defaults`, `rules` or `imposedAssets`";
            let line = documents.get(1).map(|second| second.line);
            return Err(Problem { line, refusal: Refusal::invalid(message) });
        };

        let content: Value = document.read()?;
        let is_bare_rules =
            content.is_object() && SECTIONS.iter().all(|section| content.get(section).is_none());
        let policy = if is_bare_rules {
            ApplyPolicy { rules: content.to_string(), ..ApplyPolicy::default() }
        } else {
            document.expect_keys(&SECTIONS)?;
            document.read()?
        };
        Ok(Self { policy, source: document.clone(), is_bare_rules })
    }

    /// Finds the line that a refusal of this policy is about.
    pub fn locate(&self, refusal: Refusal) -> Problem {
        let field = refusal.field.as_str();
        let line = if self.is_bare_rules
            && let Some(rule) = field.strip_prefix("rules.")
        {
            Some(self.source.line_of(rule))
        } else if !self.is_bare_rules || SECTIONS.iter().any(|section| field.starts_with(section)) {
            Some(self.source.line_of(field))
        } else {
            None
        };
        Problem { line, refusal }
    }
}
