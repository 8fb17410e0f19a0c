//! Saltern's agent. `saltern` links this too, for `apply --local` and for sandbox nodes.

mod accounts;
mod capture;
mod cli;
mod confine;
mod connection;
mod dial;
mod disk;
pub mod facts;
pub mod harness;
mod host;
mod identity;
mod install;
mod jobs;
mod packages;
mod process;
mod resources;
mod services;

use std::process::ExitCode;

pub use cli::command;
pub use connection::Minion;
pub use dial::knock;
pub use host::{Host, Sandbox};
pub use process::Process;

pub const PROGRAM: &str = "saltern-minion";

/// Runs the minion or a service's keeper, if this process was started under one of their names.
/// That lets either binary start both from its own file.
pub fn run_if_named() -> Option<ExitCode> {
    let name = std::env::args_os().next()?;
    (name == PROGRAM || name == services::keeper::PROGRAM).then(main)
}

pub fn main() -> ExitCode {
    accounts::use_built_in_lookups_only();
    if std::env::args_os().next().is_some_and(|name| name == services::keeper::PROGRAM) {
        return services::keeper::main();
    }
    cli::main()
}
