//! Where notifications go. A webhook's whole URL, and any secret, are sealed and never shown again.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    ActionResult, Asset, Channel, ChannelType, EntityType, NoticeKind, Refusal, SetChannel, Values,
    Word, credential_keys as keys,
};
use url::Url;

use super::{Saving, save};
use crate::{
    ClusterId, Time, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_seconds, check_text, check_word},
    secrets::Vault,
};

const MAX_CHANNELS: usize = 100;
const MAX_RECIPIENTS: usize = 50;
const TEXT_BYTES: usize = 2_048;
const DEFAULT_WARNING_SECONDS: u32 = 30 * 60;
const MAX_WARNING_MS: i64 = 7 * 24 * 3_600_000;

pub fn wants(channel: &Channel, kind: NoticeKind) -> bool {
    channel.events.is_empty() || channel.events.iter().any(|word| word == kind.word())
}

pub fn warning_ms(channel: &Channel) -> Time {
    Time::from(if channel.warn_seconds == 0 {
        DEFAULT_WARNING_SECONDS
    } else {
        channel.warn_seconds
    }) * 1000
}

/// Only the plain form, in which nothing can be taken for a header's syntax.
pub fn is_address(text: &str) -> bool {
    let is_plain = |part: &str, marks: &str| {
        part.split('.').all(|word| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        })
    };
    text.len() <= 254
        && text
            .split_once('@')
            .is_some_and(|(user, host)| is_plain(user, "-_+'=") && is_plain(host, "-"))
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
    let (channel, url) = read(set.channel.clone().unwrap_or_default(), &set.secret)?;
    let scope_id = find_scope(&tx.state, grants, cluster, &set.scope)?.id();
    let is_new = tx.state.asset_in(EntityType::Channel, scope_id, &set.name).is_none();
    check_count(tx.state.channels.len() + usize::from(is_new), MAX_CHANNELS, "channels")?;
    let values = [
        (keys::URL.to_owned(), url.as_str().into()),
        (keys::PASSWORD.to_owned(), set.secret.as_str().into()),
    ];
    let asset = Asset {
        r#type: EntityType::Channel.into(),
        name: set.name.clone(),
        scope_id,
        description: set.description.clone(),
        channel: Some(channel),
        ..Asset::default()
    };
    save(tx, vault, asset, &Values { values: values.into() }, Saving::Always)
}

/// Returns it as it may be shown, and its whole URL. No refusal quotes the URL.
fn read(mut channel: Channel, secret: &str) -> Result<(Channel, Url), Refusal> {
    let kind: ChannelType = check_word(channel.r#type, "type")?;
    let (is_mail, Channel { from, to, to_creator, username, .. }) =
        (kind == ChannelType::Email, &channel);
    let url = Url::parse(&channel.url)
        .ok()
        .filter(|url| url.has_host() && channel.url.len() <= TEXT_BYTES);
    let url =
        url.filter(|url| url.username().is_empty() && url.password().is_none()).filter(|url| {
            match is_mail {
                true => {
                    ["smtp", "smtps"].contains(&url.scheme())
                        && url.path().len() <= 1
                        && url.query().is_none()
                }
                false => ["http", "https"].contains(&url.scheme()),
            }
        });
    let form = if is_mail { "smtp://HOST:PORT or smtps://HOST:PORT" } else { "https://HOST/PATH" };
    let url = url.ok_or_else(|| {
        Refusal::invalid(format!("write it as {form}, without a user or a password")).within("url")
    })?;
    let has_mail_fields = !(from.is_empty() && to.is_empty() && username.is_empty()) || *to_creator;
    for (field, is_wrong, problem) in [
        ("type", kind == ChannelType::Unspecified, "give webhook, slack or email"),
        (
            "type",
            !is_mail && has_mail_fields,
            "only e-mail has a sender, recipients and a user name; leave them out",
        ),
        ("from", is_mail && !is_address(from), "give an address such as allot@example.com"),
        (
            "to",
            is_mail && to.is_empty() && !to_creator,
            "give an address, or send to each workload's creator",
        ),
        ("to", !to.iter().all(|own| is_address(own)), "give addresses such as ops@example.com"),
        (
            "secret",
            is_mail && username.is_empty() != secret.is_empty(),
            "give both a user name and its password, or neither",
        ),
        (
            "secret",
            kind == ChannelType::Slack && !secret.is_empty(),
            "Slack's URL is its only secret; leave it out",
        ),
        (
            "secret",
            secret.len().max(username.len()) > TEXT_BYTES,
            "it or the user name is over 2 KiB; shorten it",
        ),
    ] {
        if is_wrong {
            return Err(Refusal::invalid(problem).within(field));
        }
    }
    check_count(to.len(), MAX_RECIPIENTS, "recipients").map_err(|refusal| refusal.within("to"))?;
    if channel.warn_seconds != 0 {
        check_seconds(channel.warn_seconds, MAX_WARNING_MS)
            .map_err(|refusal| refusal.within("warnSeconds"))?;
    }
    let kinds: Result<BTreeSet<_>, _> =
        channel.events.iter().map(|word| NoticeKind::from_word(word)).collect();
    let kinds = kinds.map_err(|problem| Refusal::invalid(problem).within("events"))?;
    channel.events = kinds.into_iter().map(|kind| kind.word().to_owned()).collect();
    channel.url = url[..url::Position::BeforePath].to_owned();
    Ok((channel, url))
}
