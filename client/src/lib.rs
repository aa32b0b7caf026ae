//! The typed client of Allot's bus.
//!
//! The client enforces no rules itself: the control service checks everything that it sends.
//!
//! ```no_run
//! use allot_bus_schemas::{EntityType, List, Refusal, question};
//! use allot_client::{Client, ConfigFile};
//!
//! async fn count_workloads() -> Result<usize, Refusal> {
//!     let client = Client::connect(ConfigFile::load("admin.json".as_ref())?).await?;
//!     let list = List { r#type: EntityType::Workload.into(), ..List::default() };
//!     Ok(client.ask_all(question::Kind::List(list)).await?.workloads.len())
//! }
//! ```

mod client;
mod config;
mod connect;
pub mod folders;
pub mod secrets;
mod sign_in;
pub mod tunnel;

pub use allot_bus::{http, tls, trace};
pub use client::{Client, Pages, new_command};
pub use config::{Config, ConfigFile, write_private};
pub use sign_in::{begin_sso, fetch_credentials, fetch_token, renewal, sign_in, workload_link};
