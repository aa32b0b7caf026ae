//! The REST API, which has the paths and the bodies of Run:ai's.
//!
//! The module for each kind of object adds its routes to one `Table`, from which both the router
//! and the OpenAPI document are made. A route only translates. Its queries and commands go over the
//! bus in the caller's name, and the services there authorize them.

mod access_rules;
mod assets;
mod audit;
mod call;
mod clusters;
mod listing;
mod metrics;
mod oauth;
mod openapi;
mod org_units;
mod policies;
mod pools;
mod roles;
mod scopes;
mod serve;
mod subjects;
mod submit;
mod table;
mod telemetry;
mod throttle;
mod tokens;
mod usage;
mod workload_kinds;
mod workload_pages;
mod workloads;

use std::sync::Arc;

use axum::Router;
pub use call::MAX_PAGES;
pub use metrics::Meters;
pub use serve::{read_body, read_body_first, refuse};
pub use throttle::Throttle;

pub fn router() -> Router<Arc<crate::Gateway>> {
    let mut table = table::Table::default();
    tokens::add_routes(&mut table);
    clusters::add_routes(&mut table);
    pools::add_routes(&mut table);
    org_units::add_routes(&mut table);
    subjects::add_routes(&mut table);
    roles::add_routes(&mut table);
    access_rules::add_routes(&mut table);
    workloads::add_routes(&mut table);
    workload_kinds::add_routes(&mut table);
    policies::add_routes(&mut table);
    assets::add_routes(&mut table);
    audit::add_routes(&mut table);
    metrics::add_routes(&mut table);
    usage::add_routes(&mut table);
    telemetry::add_routes(&mut table);
    serve::router(table)
}
