//! The access grid: every predefined role, in every kind of scope, tries every command and query.
//!
//! The result is a snapshot, so any change to who may do what shows in review. The rows are in
//! `grid_cases.rs`.

use allot_bus_schemas::{ActorType, ErrorCode, Question, Refusal, Word};
use allot_domain::{
    SubjectId, Transaction,
    access::{
        Grants, PREDEFINED_ROLES, Sender, authenticate, authorize_question,
        check::Attempt,
        sign_in::{VerifiedSignIn, sign_in},
    },
};
use serde_json::{Value, json};

use super::{
    Account, PASSWORD_HASH,
    grid_cases::{commands, create_objects, kind_name, questions},
    login,
};

const SCOPES: [&str; 6] =
    ["account", "cluster/default", "department/d", "project/p", "project/q", "cluster/west"];

const LEGEND: &str = concat!(
    "Each cell has a mark for the role held in: ",
    "account, cluster/default, department/d, project/p, project/q, cluster/west.\n",
    "Objects are in project p, or else in its department d, its cluster or the account. ",
    "Project q is in another department.\n",
    "# allowed   ",
    ". forbidden, and told which permission is missing   ",
    "? told that there is no such object",
);

/// The width of the column that names each row.
const NAME_WIDTH: usize = 44;

/// Returns a copy of the account in which the user `x` has only this role, and `x` as a sender who
/// has signed in.
fn signed_in(base: &Account, role: &str, scope: &str) -> (Account, Sender) {
    let mut account = base.clone();
    account.add_user("x", role, scope);
    account.set_up(json!({"resetPassword": {"name": "x", "hash": PASSWORD_HASH}}));
    let user = SubjectId(account.sender("x").actor.id);
    let mut tx = Transaction::by(ActorType::Control, account.state, 0);
    let proven =
        VerifiedSignIn::Password { user, hash: PASSWORD_HASH.into(), new_hash: Some("new".into()) };
    assert!(sign_in(&mut tx, &login('X'), proven).is_ok());
    let sender = authenticate(&tx.state, &login('X'), 0).unwrap();
    (Account { state: tx.state }, sender)
}

/// Returns the mark for an outcome, as `LEGEND` explains it.
fn mark(outcome: Result<(), Refusal>) -> char {
    let Err(refusal) = outcome else {
        return '#';
    };
    match refusal.code() {
        ErrorCode::Forbidden => '.',
        ErrorCode::NotFound => '?',
        // The sender may delete the object, but it is in use.
        ErrorCode::Conflict if refusal.message.contains("delete") => '#',
        _ => panic!("the case is refused for a reason other than access: {refusal:?}"),
    }
}

fn ask(account: &Account, sender: &Sender, question: &Value) -> Result<(), Refusal> {
    let question: Question = serde_json::from_value(question.clone()).unwrap();
    let state = &account.state;
    let cluster = state.find_cluster("").unwrap();
    authorize_question(state, &Grants::of(state, sender), cluster, &question.kind.unwrap())
}

#[test]
fn the_grid_of_role_by_scope_by_action_is_as_agreed() {
    let mut base = Account::new();
    let ids = create_objects(&mut base);
    let roles: Vec<_> = PREDEFINED_ROLES.iter().map(|(role, ..)| role.word()).collect();
    let columns: Vec<_> =
        roles.iter().map(|role| SCOPES.map(|scope| signed_in(&base, role, scope))).collect();
    let agent = authenticate(&base.state, &login('N'), 0).unwrap();

    // The heading has a line for each column.
    let mut lines = vec![LEGEND.to_owned(), String::new()];
    for (column, role) in roles.iter().chain(&["a node's agent"]).enumerate() {
        lines.push(format!("{:NAME_WIDTH$}{}{role}", "", "|       ".repeat(column)));
    }

    let mut add_row = |name: String, attempt: &dyn Fn(&Account, &Sender) -> Result<(), Refusal>| {
        let mut line = format!("{name:NAME_WIDTH$}");
        for column in &columns {
            for (account, sender) in column {
                line.push(mark(attempt(account, sender)));
            }
            line.push_str("  ");
        }
        line.push(mark(attempt(&base, &agent)));
        lines.push(line);
    };
    for (detail, action) in commands(ids) {
        add_row(format!("{} {detail}", kind_name(&action)), &|account, sender| {
            account.clone().send_as(sender.clone(), action.clone())?;
            Ok(())
        });
    }
    for (detail, question) in questions() {
        add_row(format!("ask {} {detail}", kind_name(&question)), &|account, sender| {
            ask(account, sender, &question)
        });
    }

    // These rows ask directly whether the sender holds a permission.
    for (action, object) in
        [("exec", "workload/p/training"), ("administer", "project/p"), ("backup", "account")]
    {
        add_row(format!("holds {action}"), &|Account { state }, sender| {
            let everything = Grants::of(state, &base.sender("admin"));
            let attempt =
                Attempt::read(state, &everything, state.find_cluster("")?, action, object)?;
            Grants::of(state, sender).require(attempt.permission, attempt.place)
        });
    }
    insta::assert_snapshot!(lines.join("\n"));
}
