//! A policy's file, in Run:ai's form.

use std::io::Read;

use allot_bus_schemas::{ApplyPolicy, Refusal, limits::OBJECT_BYTES};
use allot_documents::{Node, Problem};
use serde_json::Value;

const PARTS: [&str; 3] = ["defaults", "rules", "imposedAssets"];

pub struct PolicyFile {
    /// Without its scope and kind.
    pub policy: ApplyPolicy,
    source: Node,
    /// It is only what would stand under `rules`, as many of Run:ai's examples are.
    is_bare: bool,
}

impl PolicyFile {
    pub fn read(source: impl Read) -> Result<Self, Problem> {
        let [source] = <[Node; 1]>::try_from(allot_documents::parse(source, 4 * OBJECT_BYTES)?)
            .map_err(|all| {
                let problem = "give one document, with `defaults`, `rules` or `imposedAssets`";
                Problem {
                    line: all.get(1).map(|second| second.line),
                    refusal: Refusal::invalid(problem),
                }
            })?;
        let whole: Value = source.read()?;
        let is_bare = whole.is_object() && PARTS.iter().all(|part| whole.get(part).is_none());
        let policy = if is_bare {
            ApplyPolicy { rules: whole.to_string(), ..ApplyPolicy::default() }
        } else {
            source.expect_keys(&PARTS).and_then(|()| source.read())?
        };
        Ok(Self { policy, source, is_bare })
    }

    /// Finds the line that a refusal of this policy is about.
    pub fn locate(&self, refusal: Refusal) -> Problem {
        let field =
            refusal.field.strip_prefix("rules.").filter(|_| self.is_bare).unwrap_or(&refusal.field);
        let is_in_file = self.is_bare != (field == refusal.field)
            || PARTS.iter().any(|part| field.starts_with(part));
        Problem { line: is_in_file.then(|| self.source.line_of(field)), refusal }
    }
}
