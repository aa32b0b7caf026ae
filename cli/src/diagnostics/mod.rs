//! `allot diagnostics`: collects what the caller can see of a cluster into an archive for support.
//! The archive contains no secrets, because only the fields in [`allowed`] are copied.

mod allowed;
mod bundle;
mod collect;

use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::PathBuf};

use allot_bus_schemas::Refusal;
use bundle::Bundle;
use clap::Args;

use crate::{output::Output, session::Session};

#[derive(Args)]
#[command(after_help = "Examples:\n  allot diagnostics\n  \
        allot diagnostics --cluster east --to east.tar.gz")]
pub struct Diagnostics {
    /// The file to write, which must not exist yet [default: allot-diagnostics-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
}

impl Diagnostics {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let now = chrono::Utc::now();
        let path = self.to.unwrap_or_else(|| {
            now.format("allot-diagnostics-%Y%m%dT%H%M%SZ.tar.gz").to_string().into()
        });
        let cannot_write = |error: std::io::Error| {
            Refusal::invalid(format!(
                "cannot write {}: {error}; name a new file with --to",
                path.display()
            ))
        };
        if path.as_os_str() == "-" {
            return Err(Refusal::invalid(
                "a bundle is not written to standard output; name a file with --to",
            )
            .into());
        }
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .map_err(cannot_write)?;
        let mut bundle = Bundle::new(now.timestamp_millis());
        collect::all(session, &mut bundle).await;
        let mut manifest = bundle.write(file).map_err(cannot_write)?;
        manifest.file = Some(path.display().to_string());
        output.one(&manifest, || manifest.to_text())
    }
}
