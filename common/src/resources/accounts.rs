//! Users and groups.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::values::{AbsPath, Line, is_default};

/// A user account.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct User {
    /// The account's name.
    pub name: Name,
    /// Make it a system account, with no login shell and no home folder unless they are given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub system: bool,
    /// Its number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uid: Option<u32>,
    /// Its main group. The default is one of its own name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<Name>,
    /// Groups that it must be in. It stays in any others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Vec<Name>,
    /// Its home folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub home: Option<AbsPath>,
    /// Its shell.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shell: Option<AbsPath>,
    /// Its full name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<Line>,
    /// All the lines of its `authorized_keys`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ssh_keys: Option<Vec<Line>>,
    /// Remove the account, and keep its files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
}

/// A group of users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// The group's name.
    pub name: Name,
    /// Make it a system group.
    #[serde(default, skip_serializing_if = "is_default")]
    pub system: bool,
    /// Its number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gid: Option<u32>,
    /// Remove the group.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
}
