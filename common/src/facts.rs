//! What a node says about itself. Facts are claims: they steer the node's own resources only.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub hostname: String,
    pub os: Os,
    pub kernel: String,
    pub arch: String,
    pub cpu: Cpu,
    /// In bytes; a container's limit where that is lower than the machine's.
    pub memory: u64,
    pub disks: Vec<Disk>,
    pub addresses: Vec<IpAddr>,
    pub init: Init,
    pub package_manager: PackageManager,
    /// The operator's own facts, by file name.
    pub custom: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Os {
    pub id: String,
    /// `debian`, `redhat`, or else the same as `id`.
    pub family: String,
    pub version: String,
    pub codename: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    pub count: usize,
    pub model: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub device: String,
    pub mount: String,
    pub filesystem: String,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    Systemd,
    #[default]
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PackageManager {
    Apt,
    Dnf,
    Yum,
    #[default]
    None,
}
