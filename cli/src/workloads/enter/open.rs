//! `open`: a link that signs a browser in to one workload.

use allot_bus_schemas::{Refusal, WorkloadLink};
use allot_client::workload_link;
use clap::Args;

use crate::{
    objects::At,
    output::{Cell, Output, Rows},
    session::Session,
    workloads::Target,
};

#[derive(Args)]
pub struct OpenUrl {
    #[command(flatten)]
    pub workload: Target,
    /// Which of its ports [default: the first]
    #[arg(long)]
    port: Option<u32>,
    /// Only print the link. It lasts a minute, and whoever opens it is let in as you
    #[arg(long)]
    no_browser: bool,
}

impl Rows for WorkloadLink {
    const COLUMNS: &[&str] = &["url"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.url).into()]]
    }
}

impl OpenUrl {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let view = self.workload.describe(session, At::default()).await?;
        let port = view
            .spec
            .unwrap_or_default()
            .served_ports()
            .find(|own| self.port.is_none_or(|port| port == *own));
        let port = port.ok_or_else(|| {
            Refusal::not_found(
                "it exposes no such port; submit it with --external-url, or use `port-forward`",
            )
        })?;
        let url = view.urls.get(&port).ok_or_else(|| {
            Refusal::not_found("no gateway gives workloads host names; use `port-forward`, or ask for `allot gateway --workload-domain`")
        })?;
        let link = workload_link(&Session::config()?.config, url).await?;
        crate::console::show(&link, self.no_browser, output)
    }
}
