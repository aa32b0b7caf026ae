mod bus;
pub mod cluster;
mod command_line;
mod history;
mod log;
mod nats_server;
mod organization;
mod recovery;
mod workloads;
