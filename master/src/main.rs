//! `saltern`: the master, and the operator's command line.

mod cipher;
mod cli;
mod control;
mod daemon;
mod providers;

fn main() -> std::process::ExitCode {
    saltern_minion::run_if_named().unwrap_or_else(cli::main)
}
