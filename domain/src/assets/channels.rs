//! Notification channels: the webhooks, Slack channels and mail servers that notices are sent to.
//!
//! A webhook's URL is often its only credential. The whole URL and any secret are therefore sealed
//! (encrypted), and only the URL's scheme, host and port are stored in the clear and shown.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    ActionResult, Asset, Channel, ChannelType, EntityType, NoticeKind, Refusal, SetChannel, Values,
    Word, credential_keys as keys,
};
use url::{Position, Url};

use super::{IfExists, save};
use crate::{
    ClusterId, Time, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_seconds, check_text, check_word},
    secrets::Vault,
};

const MAX_CHANNELS: usize = 100;
const MAX_RECIPIENTS: usize = 50;

/// The longest URL, user name or secret.
const MAX_TEXT_BYTES: usize = 2_048;

/// The longest e-mail address that SMTP can carry.
const MAX_ADDRESS_BYTES: usize = 254;

const DEFAULT_WARNING_SECONDS: u32 = 30 * 60;
const MAX_WARNING_MS: i64 = 7 * 24 * 3_600_000;

/// Whether the channel subscribes to this kind of notice. One that lists no kinds gets them all.
pub fn wants(channel: &Channel, kind: NoticeKind) -> bool {
    channel.events.is_empty() || channel.events.iter().any(|word| word == kind.word())
}

/// Returns how long before a workload reaches its time limit the channel is warned.
pub fn warning_ms(channel: &Channel) -> Time {
    let seconds = match channel.warn_seconds {
        0 => DEFAULT_WARNING_SECONDS,
        seconds => seconds,
    };
    Time::from(seconds) * 1000
}

/// Whether the text is a plain e-mail address. Display names, quotes and comments are refused, so
/// that nothing in an address can be mistaken for the syntax of a mail header.
pub fn is_address(text: &str) -> bool {
    let is_plain = |part: &str, marks: &str| {
        part.split('.').all(|word| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        })
    };
    let Some((user, host)) = text.split_once('@') else { return false };
    text.len() <= MAX_ADDRESS_BYTES && is_plain(user, "-_+'=") && is_plain(host, "-")
}

pub(crate) fn set(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    set: &SetChannel,
) -> Result<ActionResult, Refusal> {
    check_name(&set.name)?;
    check_text(&set.description).map_err(|refusal| refusal.within("description"))?;
    let mut channel = set.channel.clone().unwrap_or_default();
    check_word::<ChannelType>(channel.r#type, "type")?;
    let url = read_url(&channel)?;
    check_fields(&channel, &set.secret)?;
    channel.events = sorted_events(&channel.events)?;
    channel.url = url[..Position::BeforePath].to_owned();

    let scope_id = find_scope(&tx.state, grants, cluster, &set.scope)?.id();
    let is_new = tx.state.asset_in(EntityType::Channel, scope_id, &set.name).is_none();
    check_count(tx.state.channels.len() + usize::from(is_new), MAX_CHANNELS, "channels")?;
    let mut secrets = Values::default();
    secrets.values.insert(keys::URL.to_owned(), url.as_str().into());
    secrets.values.insert(keys::PASSWORD.to_owned(), set.secret.as_str().into());
    let asset = Asset {
        r#type: EntityType::Channel.into(),
        name: set.name.clone(),
        scope_id,
        description: set.description.clone(),
        channel: Some(channel),
        ..Asset::default()
    };
    save(tx, vault, asset, &secrets, IfExists::AlwaysUpdate)
}

/// Parses the channel's URL. A refusal never quotes the URL, because refusals are kept in the log.
fn read_url(channel: &Channel) -> Result<Url, Refusal> {
    let is_mail = channel.r#type() == ChannelType::Email;
    let suits_type = |url: &Url| {
        if is_mail {
            matches!(url.scheme(), "smtp" | "smtps")
                && url.path().len() <= 1
                && url.query().is_none()
        } else {
            matches!(url.scheme(), "http" | "https")
        }
    };
    if channel.url.len() <= MAX_TEXT_BYTES
        && let Ok(url) = Url::parse(&channel.url)
        && url.has_host()
        && url.username().is_empty()
        && url.password().is_none()
        && suits_type(&url)
    {
        return Ok(url);
    }
    let form = if is_mail { "smtp://HOST:PORT or smtps://HOST:PORT" } else { "https://HOST/PATH" };
    Err(Refusal::invalid(format!("write it as {form}, without a user or a password")).within("url"))
}

fn check_fields(channel: &Channel, secret: &str) -> Result<(), Refusal> {
    let refuse = |field, problem: &str| Err(Refusal::invalid(problem).within(field));
    let Channel { from, to, to_creator, username, .. } = channel;
    match channel.r#type() {
        ChannelType::Unspecified => return refuse("type", "give webhook, slack or email"),
        ChannelType::Email => {
            if !is_address(from) {
                return refuse("from", "give an address such as allot@example.com");
            }
            if to.is_empty() && !to_creator {
                return refuse("to", "give an address, or send to each workload's creator");
            }
            if !to.iter().all(|address| is_address(address)) {
                return refuse("to", "give addresses such as ops@example.com");
            }
            if username.is_empty() != secret.is_empty() {
                return refuse("secret", "give both a user name and its password, or neither");
            }
        }
        ChannelType::Webhook | ChannelType::Slack => {
            if !from.is_empty() || !to.is_empty() || !username.is_empty() || *to_creator {
                let problem =
                    "only e-mail has a sender, recipients and a user name; leave them out";
                return refuse("type", problem);
            }
            if channel.r#type() == ChannelType::Slack && !secret.is_empty() {
                return refuse("secret", "Slack's URL is its only secret; leave it out");
            }
        }
    }
    if secret.len().max(username.len()) > MAX_TEXT_BYTES {
        return refuse("secret", "it or the user name is over 2 KiB; shorten it");
    }
    check_count(to.len(), MAX_RECIPIENTS, "recipients").map_err(|refusal| refusal.within("to"))?;
    if channel.warn_seconds != 0 {
        check_seconds("warnSeconds", channel.warn_seconds, MAX_WARNING_MS)?;
    }
    Ok(())
}

/// Returns the kinds of notice in their stored spelling, in order and without repeats.
fn sorted_events(words: &[String]) -> Result<Vec<String>, Refusal> {
    let mut kinds = BTreeSet::new();
    for word in words {
        let kind = NoticeKind::from_word(word);
        kinds.insert(kind.map_err(|problem| Refusal::invalid(problem).within("events"))?);
    }
    Ok(kinds.into_iter().map(|kind| kind.word().to_owned()).collect())
}
