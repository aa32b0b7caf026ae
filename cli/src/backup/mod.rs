//! `allot backup` and `allot restore`.
//!
//! The log holds password hashes and encrypted secrets, so both commands connect to the bus with a
//! service's credentials, and not as a user.

mod loss;
mod restore;
mod save;

mod summary;

mod usage;

use std::path::{Path, PathBuf};

use allot_bus::service::{Bus, BusConfig, read_config};
use allot_bus_schemas::{LogHead, Moment, Refusal};
use allot_commands::ControlConfig;
use allot_deploy::Layout;
use anyhow::{Context, ensure};
use clap::Args;

use restore::Plan;
use summary::Summary;

use crate::{
    moments,
    output::{self, Output},
};

pub use loss::{KnownLog, LogStart};

#[derive(Args)]
struct AsService {
    /// A control or projections service's configuration [default: that of `allot up` in its default
    /// folder]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl AsService {
    fn read(&self) -> anyhow::Result<BusConfig> {
        let path = self
            .config
            .clone()
            .unwrap_or_else(|| Layout::default_folder().config("projections.json"));
        read_config(&path).context(
            "give --config a service's file, such as config/projections.json in the folder of \
             `allot up`",
        )
    }

    fn read_control_config(&self) -> anyhow::Result<ControlConfig> {
        let path =
            self.config.clone().unwrap_or_else(|| Layout::default_folder().config("control.json"));
        read_config(&path).context(
            "give --config a control service's file, such as /etc/allot/control/config.json",
        )
    }
}

async fn connect(config: &BusConfig, name: &str) -> Result<Bus, Refusal> {
    let unreachable = |error| Refusal::unavailable(format!("{error:#}; check that it is up"));
    let bus = Bus::connect(config, name).await.map_err(unreachable)?;
    bus.survey_servers().await;
    Ok(bus)
}

#[derive(Args)]
#[command(after_help = "Examples:\n  \
    allot backup /backups/allot --config /etc/allot/projections/config.json\n  \
    allot backup /backups/allot --verify")]
pub struct Backup {
    /// A new folder, or the folder of an earlier backup to bring up to date
    folder: PathBuf,
    #[command(flatten)]
    service: AsService,
    /// Only check the backup in the folder. This needs no cluster and changes nothing
    #[arg(long, conflicts_with = "config")]
    verify: bool,
    /// With --verify, fail unless the backup contains this commit. Give the position and hash that
    /// an earlier backup or replay printed
    #[arg(
        long,
        requires = "verify",
        value_name = moments::HEAD_NAME,
        value_parser = moments::parse_head
    )]
    head: Option<LogHead>,
}

impl Backup {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let summary = if self.verify {
            let plan = Plan::read(&self.folder, None, self.head.as_ref())?;
            usage::verify(&plan.folder)?;
            plan.summary(0)?
        } else {
            save::run(&connect(&self.service.read()?, "backup").await?, &self.folder).await?
        };
        summary.print(output)
    }
}

#[derive(Args)]
#[command(
    after_help = "The bus must be up, and every control and projections service stopped. For the \
    cluster of `allot up`, use `allot up --restore`.\n\nExample:\n  \
    allot restore /backups/allot --config /etc/allot/projections/config.json"
)]
pub struct Restore {
    /// The backup's folder. An interrupted restore of the same backup is resumed
    #[arg(required_unless_present = "accept_loss")]
    folder: Option<PathBuf>,
    #[command(flatten)]
    service: AsService,
    /// Stop at this log position or time [default: the backup's end]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    to: Option<Moment>,
    /// Fail unless the backup contains this commit. Give the position and hash that an earlier
    /// backup or replay printed
    #[arg(long, value_name = moments::HEAD_NAME, value_parser = moments::parse_head)]
    head: Option<LogHead>,
    /// Add the backup's usage history to that of the running services, and leave the log as it is
    #[arg(long, conflicts_with = "to")]
    usage_only: bool,
    /// Let services that have halted because the log lost commits continue without a backup. Give a
    /// control service's --config
    #[arg(long, conflicts_with_all = ["folder", "to", "head", "usage_only"])]
    accept_loss: bool,
}

impl Restore {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let Some(folder) = &self.folder else {
            let config = self.service.read_control_config()?;
            return loss::accept_for_halted_services(
                &connect(&config.bus, "restore").await?,
                &config,
                output,
            )
            .await;
        };
        let bus = connect(&self.service.read()?, "restore").await?;
        if self.usage_only {
            return Plan::read(folder, None, self.head.as_ref())?
                .restore_only_usage(&bus)
                .await?
                .print(output);
        }
        restore::refuse_if_in_use(&bus).await?;
        Plan::read(folder, self.to, self.head.as_ref())?.carry_out(&bus).await?.print(output)
    }
}

// These are flags of `allot up`.
#[derive(Args, Clone, Default)]
pub struct RestoreFirst {
    /// Restore this backup into the empty log before starting. DIR must have the cluster.json of
    /// the cluster that was backed up
    #[arg(long, value_name = "BACKUP")]
    restore: Option<PathBuf>,
    /// Restore only as far as this log position or time
    #[arg(
        long,
        requires = "restore",
        value_name = moments::VALUE_NAME,
        value_parser = moments::parse
    )]
    restore_to: Option<Moment>,
    /// Go on with a log that has lost commits, or begin a new one if it is gone
    #[arg(long, conflicts_with = "restore")]
    accept_loss: bool,
}

impl RestoreFirst {
    /// Restores the backup if one was given, and then checks that the log has lost no commits. Call
    /// this after the bus has started, and before any service has.
    pub async fn run(
        &self,
        control_config: &Path,
        restore_admin: bool,
        known_log: KnownLog,
    ) -> anyhow::Result<LogStart> {
        let config: ControlConfig = read_config(control_config)?;
        let bus = connect(&config.bus, "restore").await?;
        if let Some(folder) = self.restore.clone() {
            self.restore_from(folder, &bus, &config, restore_admin).await?;
        }
        let log = restore::open_log(&bus).await?;
        log.refuse_if_half_restored().await?;
        known_log.check(&log, &config.admin_login, self.accept_loss).await
    }

    async fn restore_from(
        &self,
        folder: PathBuf,
        bus: &Bus,
        config: &ControlConfig,
        restore_admin: bool,
    ) -> anyhow::Result<()> {
        restore::refuse_if_in_use(bus).await?;
        // The backup is read on another thread, so that Ctrl-C works meanwhile.
        let to = self.restore_to;
        let plan = tokio::task::spawn_blocking(move || Plan::read(&folder, to, None)).await??;
        ensure!(
            restore_admin || plan.state.access.logins.contains_key(&config.admin_login),
            "the backup does not know this folder's key for `admin`; put its cluster's \
             cluster.json in the folder, or add --restore-admin if that is lost"
        );
        let known_keys =
            allot_commands::Sealer::new(&config.sealing_key, &config.earlier_sealing_keys)?
                .public_keys();
        let summary = plan.carry_out(bus).await?;
        for key in summary
            .sealing_keys
            .iter()
            .filter(|key| key.secrets > 0 && !known_keys.contains(&key.public_key))
        {
            output::note(&format!(
                "cluster.json lacks the sealing key {}, so {} secrets cannot be opened; set them \
                 again",
                key.public_key, key.secrets
            ));
        }
        summary.warn();
        output::note(&format!("restored to position {}", summary.position));
        Ok(())
    }
}
