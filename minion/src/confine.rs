//! Landlock keeps what a sandbox node starts from writing outside the node's folder.

use std::io;

use anyhow::{Context, Result};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, path_beneath_rules,
};

use crate::Sandbox;

const HARMLESS_DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// Rules made before a fork, for the child to take on.
pub struct Confinement(Option<RulesetCreated>);

impl Confinement {
    pub fn new(sandbox: &Sandbox, tmp_sockets: bool) -> Result<Self> {
        let required = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_write(ABI::V1));
        let ruleset = match required {
            Err(_) if sandbox.allow_unconfined => return Ok(Self(None)),
            other => other.context(
                "this kernel has no Landlock, so a command could change files outside the node's \
                 folder; to run it anyway, set `allow_unconfined = true` under [sandbox]",
            )?,
        };
        let writes = AccessFs::from_write(ABI::V3);
        // Java 17 attaches to itself through a socket that it binds in /tmp and then renames.
        let tmp = tmp_sockets.then_some("/tmp");
        let ruleset = ruleset
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(writes)?
            .create()?
            .add_rules(path_beneath_rules([&sandbox.root], writes))?
            .add_rules(path_beneath_rules(HARMLESS_DEVICES, writes))?
            .add_rules(path_beneath_rules(tmp, AccessFs::MakeSock | AccessFs::RemoveFile))?;
        Ok(Self(Some(ruleset)))
    }

    pub fn enforce(&mut self) -> io::Result<()> {
        match self.0.take().map(RulesetCreated::restrict_self) {
            Some(Err(_)) => Err(io::ErrorKind::PermissionDenied.into()),
            _ => Ok(()),
        }
    }
}
