//! Checks who may do an action, now or at any past moment.

use allot_bus_schemas::{Answer, CheckAccess, Refusal, Verdict};
use allot_domain::{
    ClusterId, State, SubjectId,
    access::{
        Grants, Holder, Noun, Permission, Verb,
        check::{Attempt, Finding, find_holder},
    },
};

use super::{
    as_of,
    paging::{Page, next_page_token},
};
use crate::views;

/// Checks the named subject, or else lists everyone who may do the action.
///
/// `state` is the state at the moment asked about, while `grants` are the caller's permissions now.
pub(super) fn check(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    check: &CheckAccess,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let attempt = Attempt::read(state, grants, cluster, &check.action, &check.object)?;
    let caller = Holder::Member(SubjectId(grants.actor.id));
    let subject = if check.subject.is_empty() {
        None
    } else {
        Some(find_holder(state, grants, &check.subject))
    };
    // The permission is checked before a missing subject is reported, so that the answer does not
    // reveal who exists.
    if subject != Some(Ok(caller)) {
        let place = grants.place(state, attempt.place.id());
        grants.require(Permission(Noun::AccessRules, Verb::Read), place)?;
    }

    let mut answer = as_of(&state.head);
    let to_verdict = |finding| verdict(state, grants, &attempt, finding);
    if let Some(subject) = subject {
        answer.verdicts.extend(attempt.judge(&subject?).map(to_verdict));
        return Ok(answer);
    }
    // Subjects who are allowed only by rules that the caller may not see are counted, not named.
    let (visible, hidden): (Vec<_>, Vec<_>) =
        attempt.all_who_may().map(to_verdict).partition(|verdict| !verdict.rules.is_empty());
    answer.hidden_verdicts = hidden.len() as u64;
    let next = page.fill_by_index(&mut answer.verdicts, visible);
    answer.next_page = next_page_token(answer.position, next);
    Ok(answer)
}

fn verdict(state: &State, grants: &Grants, attempt: &Attempt<'_>, finding: Finding) -> Verdict {
    let rules = views::rules_seen(state, grants, finding.rules.iter());
    let needed = format!("{} in {}", attempt.permission, state.scope_text(attempt.place));
    let message = match (finding.obstacle, rules.first()) {
        (Some(obstacle), _) => obstacle,
        (None, Some(rule)) => {
            format!(
                "rule {} gives {needed}: {} is {} in {}",
                rule.id, rule.subject, rule.role, rule.scope
            )
        }
        (None, None) if finding.rules.is_empty() => format!("no rule gives {needed}"),
        (None, None) => format!("a rule that you may not see gives {needed}"),
    };
    Verdict {
        subject_type: finding.actor.r#type,
        subject: finding.name,
        allowed: !finding.rules.is_empty(),
        permission: attempt.permission.to_string(),
        rules,
        message,
    }
}
