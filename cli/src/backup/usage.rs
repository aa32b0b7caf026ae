//! A backup's usage history: one file for each span (a minute, an hour or a day) that has samples.
//! The file is named `TIER-START`, where the tier is a number that stands for the span's length.
//!
//! A file holds length-delimited entries, followed by their SHA-256, and is always replaced as a
//! whole. It keeps the most complete entries that any projections service has offered.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use allot_bus::service::Bus;
use allot_bus_schemas::Refusal;
use allot_client::write_private;
use allot_domain::Time;
use allot_event_log::{
    Log,
    backup::{Folder, sync_folder},
    hash,
};
use allot_projections::usage_backup::{self, Entry, Offer, Unpacker, spans_kept};
use anyhow::{Context, bail};
use prost::Message;

use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    tier: u32,
    start: Time,
}

impl Span {
    fn of(entry: &Entry) -> Self {
        Self { tier: entry.tier, start: entry.start }
    }

    fn path(self, folder: &Folder) -> PathBuf {
        folder.usage().join(format!("{}-{}", self.tier, self.start))
    }
}

/// Lists the spans in order of tier and time. A backup that has never held usage has no folder for
/// it.
fn spans(folder: &Folder) -> io::Result<Vec<Span>> {
    let named = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (tier, start) = name.split_once('-')?;
        Some(Span { tier: tier.parse().ok()?, start: start.parse().ok()? })
    };
    let mut spans: Vec<_> = match fs::read_dir(folder.usage()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries?.flatten().filter_map(named).collect(),
    };
    spans.sort_unstable();
    Ok(spans)
}

pub fn count(folder: &Folder) -> io::Result<u64> {
    Ok(spans(folder)?.len() as u64)
}

fn read(path: &Path) -> anyhow::Result<Vec<Entry>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    match bytes.split_last_chunk() {
        Some((entries, checksum)) if hash(entries) == *checksum => Unpacker::default().add(entries),
        _ => bail!(Refusal::conflict(format!(
            "{} is damaged; back up again, take it from another copy, or delete it to do without \
             those samples",
            path.display()
        ))),
    }
}

pub fn verify(folder: &Folder) -> anyhow::Result<()> {
    spans(folder)?.into_iter().try_for_each(|span| read(&span.path(folder)).map(drop))
}

pub async fn save(folder: &mut Folder, bus: &Bus) -> anyhow::Result<()> {
    let mut progress = folder.manifest.usage_until.clone();
    for span in spans(folder)? {
        if read(&span.path(folder)).is_err_and(|error| error.is::<Refusal>()) {
            // The file is damaged, so the whole history must be fetched again. The reset is saved
            // at once, in case this backup is interrupted.
            progress.clear();
            folder.save_usage_progress(progress.clone())?;
            fs::remove_file(span.path(folder))?;
        }
    }
    let offers = usage_backup::offers(&bus.internal, &progress).await?;
    if offers.is_empty() {
        output::note(
            "no projections service answers, so the backup's usage history is not brought up to \
             date",
        );
    }
    for offer in offers {
        copy(folder, bus, &offer)
            .await
            .with_context(|| format!("cannot copy the usage history of {}", offer.service))?;
        progress.insert(offer.service, offer.until);
    }
    prune(folder)?;
    sync_folder(&folder.usage())?;
    Ok(folder.save_usage_progress(progress)?)
}

async fn copy(folder: &Folder, bus: &Bus, offer: &Offer) -> anyhow::Result<()> {
    let mut of_one_span: Vec<Entry> = Vec::new();
    let take = |entry: Entry| {
        if of_one_span.first().is_some_and(|first| Span::of(first) != Span::of(&entry)) {
            merge(folder, std::mem::take(&mut of_one_span))?;
        }
        of_one_span.push(entry);
        Ok(())
    };
    offer.read(&bus.internal, take).await?;
    merge(folder, of_one_span)
}

/// Merges entries, which must all be of one span, into that span's file.
fn merge(folder: &Folder, offered: Vec<Entry>) -> anyhow::Result<()> {
    let Some(path) = offered.first().map(|entry| Span::of(entry).path(folder)) else {
        return Ok(());
    };
    let mut by_group: BTreeMap<_, _> =
        read(&path)?.into_iter().map(|entry| (entry.group, entry)).collect();
    let mut has_changed = false;
    for entry in offered {
        if entry.covers_more_than(by_group.get(&entry.group).map_or(&[], |saved| &saved.records))? {
            by_group.insert(entry.group, entry);
            has_changed = true;
        }
    }
    if has_changed {
        let mut bytes: Vec<_> =
            by_group.values().flat_map(Entry::encode_length_delimited_to_vec).collect();
        bytes.extend(hash(&bytes));
        write_private(&path, &bytes)
            .with_context(|| format!("cannot write {}; make room", path.display()))?;
    }
    Ok(())
}

/// Keeps as many spans of each tier as a projections service does.
fn prune(folder: &Folder) -> io::Result<()> {
    for of_tier in spans(folder)?.chunk_by(|one, other| one.tier == other.tier) {
        for span in of_tier.iter().rev().skip(spans_kept(of_tier[0].tier as usize)) {
            fs::remove_file(span.path(folder))?;
        }
    }
    Ok(())
}

/// Restores the usage history. A damaged file is skipped with a note, so that it costs only its own
/// samples.
pub async fn restore(folder: &Folder, log: &Log) -> anyhow::Result<()> {
    let spans = spans(folder)?;
    if spans.is_empty() {
        return Ok(());
    }
    let entries = spans.into_iter().flat_map(|span| {
        read(&span.path(folder)).unwrap_or_else(|error| {
            output::note(&format!("left out: {error:#}"));
            Vec::new()
        })
    });
    usage_backup::restore(log, entries.map(Ok)).await
}
