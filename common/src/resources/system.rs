//! Packages, kernel settings and file systems.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::values::{AbsPath, Line, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pkg {
    /// Without it, every installed package is upgraded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<Name>,
    /// An exact version, or `latest`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: Option<Line>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub provides: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
}

impl Pkg {
    pub fn wants_latest(&self) -> bool {
        self.version.as_ref().is_some_and(|version| version.as_str().eq_ignore_ascii_case("latest"))
    }
}

/// A kernel setting, now and after a reboot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sysctl {
    /// The setting, with dots.
    pub name: Name,
    /// Its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub value: Option<Line>,
    /// Stop setting it at boot. The running kernel keeps its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
}

impl Sysctl {
    /// Sorts after `99-sysctl.conf`, so that it has the last word at boot.
    pub fn boot_file(&self) -> String {
        format!("/etc/sysctl.d/99-z-saltern-{}.conf", self.name)
    }
}

/// A file system, mounted now and after a reboot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// Where it is mounted.
    pub path: AbsPath,
    /// A path under `/dev`, `UUID=...`, `LABEL=...`, or what else the file system takes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub device: Option<Line>,
    /// Its type, such as `ext4`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub filesystem: Option<Name>,
    /// Mount options. The default is `defaults` and `nofail`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<Line>,
    /// Make the file system, if the device is blank.
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: bool,
    /// Unmount it, and take it out of `/etc/fstab`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
}
