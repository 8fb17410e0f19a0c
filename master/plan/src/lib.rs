//! Machines: a pure planner makes every choice, and an executor carries them out with a journal.

mod executor;
mod model;
mod planner;
mod provider;

pub use self::executor::{Executor, Journal};
pub use self::model::{
    Action, Desired, Firewall, Instance, Launch, Observed, Plan, Rule, Shape, Slot, State, Step,
    WantedPool,
};
pub use self::planner::{Memory, Remembered, plan};
pub use self::provider::{Bootstrap, LaunchError, MinionDownload, Owner, Provider};
