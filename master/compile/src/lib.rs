//! Project files and one node's facts in, that node's catalog out. No network and no clock.

mod check;
pub mod cluster;
mod compilation;
pub mod custom;
mod declarations;
mod decode;
mod diagnostic;
mod document;
pub mod files;
mod fleet;
mod graph;
mod library;
mod project;
pub mod rules;
pub mod schema;
mod scope;
pub mod secrets;
mod state;
pub mod target;
mod template;
mod types;
mod value;
mod vars;

pub use self::compilation::{Compiled, Origin};
pub use self::diagnostic::{Diagnostic, Diagnostics, Severity, did_you_mean, nearest};
pub use self::fleet::{Fleet, Member, node_name};
pub use self::project::{Project, Variable};
