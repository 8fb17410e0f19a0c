//! The resource types that a minion knows. Their doc comments feed `saltern schema`.

mod accounts;
mod commands;
mod paths;
mod system;

use serde::{Deserialize, Serialize};

pub use self::accounts::{Group, User};
pub use self::commands::{Check, Cmd, Restart, Service, unit_name};
pub use self::paths::{Access, Archive, Dir, Edit, File, Git, Link};
pub use self::system::{Mount, Pkg, Sysctl};
use crate::content::Content;

/// How many replaced versions of a file are kept.
pub const DEFAULT_BACKUPS: u8 = 3;

/// Hands the list of resource types to another macro. This is where a new type is registered.
#[macro_export]
macro_rules! resource_types {
    ($with:ident) => {
        $with!(
            Archive, Check, Cmd, Dir, Edit, File, Git, Group, Link, Mount, Pkg, Service, Sysctl,
            Unknown, User
        );
    };
}

macro_rules! declare_spec {
    ($($type:ident),*) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Spec {
            $($type($type)),*
        }

        $(impl From<$type> for Spec {
            fn from(resource: $type) -> Self {
                Self::$type(resource)
            }
        })*
    };
}
resource_types!(declare_spec);

/// Stands for a resource that was rendered from a placeholder. It can be previewed, never applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unknown {}

impl Spec {
    pub fn content(&self) -> Option<&Content> {
        match self {
            Self::File(file) => file.content.as_ref(),
            Self::Archive(archive) => archive.content.as_ref(),
            _ => None,
        }
    }
}
