//! Keeps what looks like a secret out of the manifests.
//!
//! People put secrets in variables, commands and URLs by mistake, and manifests tend to end up in
//! version control. The checks go by names, so they can miss a secret or remove a harmless value.
//! Each removal is reported.

use serde_json::Value;

use super::{
    json::{child_path, text},
    object::RunaiObject,
    report::Status,
};

/// A name is a secret's if it ends in one of these, as `PGPASSWORD` does.
const SECRET_SUFFIXES: [&str; 7] =
    ["token", "secret", "password", "passwd", "passphrase", "credentials", "apikey"];

/// These count only as a name's whole last word, since `MONKEY` is no key.
const SECRET_LAST_WORDS: [&str; 4] = ["key", "pass", "pat", "pwd"];

const LOOKS_SECRET: &str = "it looks like a secret; put it in a credential, and refer to that";

/// Removes the secrets from `value`, which is the part of `object` at `path`.
///
/// This must run before anything else reads the value, because a refusal may quote it.
pub fn remove(object: &mut RunaiObject, path: &str, value: &mut Value) {
    match value {
        Value::Array(items) => items.retain_mut(|item| {
            let name = text(&item["name"]);
            let content = text(if item.is_object() { &item["value"] } else { item });
            if holds_a_secret(&content) || (names_a_secret(&name) && !content.is_empty()) {
                object.note(Status::LeftOut, &format!("{path}[{name}]"), LOOKS_SECRET);
                return false;
            }
            remove(object, path, item);
            true
        }),
        Value::Object(fields) => fields.retain(|field, value| {
            let path = child_path(path, field);
            if (field == "repository" || field == "url")
                && let Some(url) = value.as_str().and_then(without_login)
            {
                *value = url.into();
                let message = "the login is taken out of the URL; put it in a credential";
                object.note(Status::Changed, &path, message);
            }
            if value.as_str().is_some_and(holds_a_secret) {
                object.note(Status::LeftOut, &path, LOOKS_SECRET);
                return false;
            }
            remove(object, &path, value);
            true
        }),
        _ => {}
    }
}

/// Looks only at the end of a name, so `HF_TOKEN` counts, and `MAX_TOKENS` and `TOKEN_FILE` do not.
fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    SECRET_SUFFIXES.iter().any(|suffix| last_word.ends_with(suffix))
        || SECRET_LAST_WORDS.contains(&last_word)
}

/// If a URL in the text has a secret login, returns the text without that login.
///
/// A login is secret if it has a password. In an HTTP URL even a bare user name is, since it is
/// often a token.
fn without_login(text: &str) -> Option<String> {
    for (offset, separator) in text.match_indices("://") {
        let (before, after) = text.split_at(offset + separator.len());
        let authority = after.split(['/', ' ']).next().unwrap_or_default();
        let Some((login, _host)) = authority.rsplit_once('@') else { continue };
        if login.contains(':') || before.ends_with("http://") || before.ends_with("https://") {
            return Some([before, &after[login.len() + 1..]].concat());
        }
    }
    None
}

/// Finds secrets such as `--token=abc`, `TOKEN=abc` and `--password abc`, and logins in URLs.
fn holds_a_secret(line: &str) -> bool {
    let words: Vec<_> =
        line.split([' ', '\t', '\n', '?', '&']).filter(|word| !word.is_empty()).collect();
    let mut assignments = words.iter().filter_map(|word| word.split_once('='));
    let is_assigned = assignments.any(|(name, value)| names_a_secret(name) && is_literal(value));
    let follows_flag = words.array_windows().any(|[flag, value]| {
        flag.starts_with("--") && !flag.contains('=') && names_a_secret(flag) && is_literal(value)
    });
    is_assigned || follows_flag || without_login(line).is_some()
}

/// Whether a word is a value itself, and not empty, a variable such as `$TOKEN`, or the next flag.
fn is_literal(word: &str) -> bool {
    word.trim_matches(['\'', '"']).starts_with(|c| c != '$' && c != '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings_by_their_names() {
        for name in ["HF_TOKEN", "PGPASSWORD", "wandb-api-key", "AWS_SECRET_ACCESS_KEY"] {
            assert!(names_a_secret(name), "{name}");
        }
        for name in ["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "TOKEN_FILE", "MONKEY"] {
            assert!(!names_a_secret(name), "{name}");
        }
        for line in [
            "run --NotebookApp.token=abc",
            "run --password abc",
            "db://a:b@host",
            "https://host/?token=abc",
        ] {
            assert!(holds_a_secret(line), "{line}");
        }
        for line in [
            "--NotebookApp.token='' -x",
            "--token=$TOKEN",
            "--use-token --fast",
            "ssh://git@host/a@b",
        ] {
            assert!(!holds_a_secret(line), "{line}");
        }
    }
}
