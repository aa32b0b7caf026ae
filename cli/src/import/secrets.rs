//! Keeping out of the manifests what looks like a secret, in the places where people put one by mistake.

use serde_json::Value;

use super::{
    draft::{Draft, path_to, text},
    report::Status,
};

const ENDINGS: [&str; 7] =
    ["token", "secret", "password", "passwd", "passphrase", "credentials", "apikey"];
const LAST_WORDS: [&str; 4] = ["key", "pass", "pat", "pwd"];

const LOOKS_SECRET: &str = "it looks like a secret; put it in a credential, and refer to that";

/// By its end, so that `HF_TOKEN` is one and `MAX_TOKENS` and `TOKEN_FILE` are not.
fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let last = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    ENDINGS.iter().any(|ending| last.ends_with(ending)) || LAST_WORDS.contains(&last)
}

/// The same text, if a URL in it has a password, or is for HTTP and has a user, which is often a token.
fn without_login(text: &str) -> Option<String> {
    text.match_indices("://").find_map(|(place, _)| {
        let (before, after) = text.split_at(place + 3);
        let login = &after[..after.split(['/', ' ']).next()?.rfind('@')?];
        let is_secret =
            login.contains(':') || before.ends_with("http://") || before.ends_with("https://");
        is_secret.then(|| [before, &after[login.len() + 1..]].concat())
    })
}

/// As in `--token=abc`, `TOKEN=abc` or `--password abc`. A variable's name, or an empty value, is none.
fn holds_a_secret(line: &str) -> bool {
    let is_value =
        |word: &str| word.trim_matches(['\'', '"']).starts_with(|c| c != '$' && c != '-');
    let words: Vec<_> =
        line.split([' ', '\t', '\n', '?', '&']).filter(|word| !word.is_empty()).collect();
    let is_assigned = |word: &&str| {
        word.split_once('=').is_some_and(|(name, value)| names_a_secret(name) && is_value(value))
    };
    without_login(line).is_some()
        || words.iter().any(is_assigned)
        || words.array_windows().any(|[flag, value]| {
            flag.starts_with("--") && !flag.contains('=') && names_a_secret(flag) && is_value(value)
        })
}

/// Before anything else reads it, since a refusal may quote what it refuses.
pub fn remove(draft: &mut Draft, path: &str, value: &mut Value) {
    match value {
        Value::Array(all) => all.retain_mut(|item| {
            let (name, own) =
                (text(&item["name"]), text(if item.is_object() { &item["value"] } else { item }));
            if holds_a_secret(&own) || (names_a_secret(&name) && !own.is_empty()) {
                draft.note(Status::LeftOut, &format!("{path}[{name}]"), LOOKS_SECRET);
                return false;
            }
            remove(draft, path, item);
            true
        }),
        Value::Object(all) => all.retain(|key, own| {
            let path = path_to(path, key);
            let bare = own
                .as_str()
                .filter(|_| key == "repository" || key == "url")
                .and_then(without_login);
            if let Some(bare) = bare {
                *own = bare.into();
                draft.note(
                    Status::Changed,
                    &path,
                    "the login is taken out of the URL; put it in a credential",
                );
            }
            if own.as_str().is_some_and(holds_a_secret) {
                draft.note(Status::LeftOut, &path, LOOKS_SECRET);
                return false;
            }
            remove(draft, &path, own);
            true
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings_by_their_names() {
        assert!(
            ["HF_TOKEN", "PGPASSWORD", "wandb-api-key", "AWS_SECRET_ACCESS_KEY"]
                .into_iter()
                .all(names_a_secret)
        );
        assert!(
            !["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "TOKEN_FILE", "MONKEY"]
                .into_iter()
                .any(names_a_secret)
        );
        let secret = [
            "run --NotebookApp.token=abc",
            "run --password abc",
            "db://a:b@host",
            "https://host/?token=abc",
        ];
        assert!(secret.into_iter().all(holds_a_secret));
        let plain = [
            "--NotebookApp.token='' -x",
            "--token=$TOKEN",
            "--use-token --fast",
            "ssh://git@host/a@b",
        ];
        assert!(!plain.into_iter().any(holds_a_secret));
    }
}
