//! The REST API, on Run:ai's paths and bodies.
//!
//! Each module adds its routes to one table, from which both the router and the OpenAPI document are made. A route only
//! translates: what it asks and sends goes over the bus in the caller's name, and is authorized there.

mod assets;
mod audit;
pub mod bodies;
mod call;
mod clusters;
mod credentials;
mod listing;
mod metrics;
mod oauth;
mod openapi;
mod policies;
mod pools;
mod queues;
mod rules;
mod scopes;
mod serve;
mod spec;
mod subjects;
mod submit;
mod table;
mod telemetry;
mod tokens;
mod turns;
mod usage;
mod workloads;

use std::sync::Arc;

use axum::Router;
pub use call::MAX_PAGES;
pub use metrics::Meters;
pub use serve::{read_body_first, refuse};
pub use turns::Turns;

pub fn router() -> Router<Arc<crate::Gateway>> {
    let mut table = table::Table::default();
    for add in [
        tokens::add,
        clusters::add,
        pools::add,
        queues::add,
        subjects::add,
        rules::add,
        workloads::add,
        submit::add,
        policies::add,
        assets::add,
        audit::add,
        metrics::add,
        usage::add,
        telemetry::add,
    ] {
        add(&mut table);
    }
    serve::router(table)
}
