//! Who may do what, now or at any moment.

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
    paging::{Cursor, Page},
};
use crate::views;

/// `state` is the moment that is asked about, and `grants` are the asker's of today.
pub(super) fn check(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    check: &CheckAccess,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let attempt = Attempt::read(state, grants, cluster, &check.action, &check.object)?;
    let own = Holder::Member(SubjectId(grants.actor.id));
    // Asking about others takes the permission first, so that the answer cannot tell who exists.
    let holder = (!check.subject.is_empty()).then(|| find_holder(state, grants, &check.subject));
    if holder != Some(Ok(own)) {
        let place = grants.place(state, attempt.place.id());
        grants.require(Permission(Noun::AccessRules, Verb::Read), place)?;
    }

    let mut answer = as_of(&state.head);
    if let Some(holder) = holder {
        answer.verdicts.extend(
            attempt.judge(&holder?).map(|finding| verdict(state, grants, &attempt, finding)),
        );
        return Ok(answer);
    }
    let all = attempt.all_who_may().map(|finding| verdict(state, grants, &attempt, finding));
    let (seen, hidden): (Vec<_>, Vec<_>) = all.partition(|verdict| !verdict.rules.is_empty());
    answer.hidden_verdicts = hidden.len() as u64;
    let rest = (0..).zip(seen).skip(page.start().id as usize);
    if let Some(id) = page.fill(&mut answer.verdicts, rest) {
        answer.next_page = Cursor { position: answer.position, id, part: 0 }.token();
    }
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
