//! `--install`: makes this program a service of the machine that it is on.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use saltern_common::durable;

const PROGRAM: &str = "/usr/bin/saltern-minion";
const UNIT_FILE: &str = "/etc/systemd/system/saltern-minion.service";
pub const UNIT: &str = include_str!("../../packaging/saltern-minion.service");

pub fn install(settings_file: &Path, settings: &str) -> Result<()> {
    ensure!(nix::unistd::Uid::effective().is_root(), "only root can install the minion");
    ensure!(
        Path::new("/run/systemd/system").is_dir(),
        "this machine has no systemd; start the minion with the same options but for --install"
    );
    let files = [
        (Path::new(PROGRAM), fs::read("/proc/self/exe")?, 0o755),
        (Path::new(UNIT_FILE), UNIT.into(), 0o644),
        (settings_file, settings.into(), 0o600),
    ];
    for (path, bytes, mode) in files {
        durable::write(path, bytes)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    // cloud-init would wait for ever for a unit that comes after it.
    for arguments in
        ["daemon-reload", "enable --quiet saltern-minion", "restart --no-block saltern-minion"]
    {
        let status = Command::new("systemctl")
            .args(arguments.split(' '))
            .status()
            .context("cannot run systemctl")?;
        ensure!(status.success(), "`systemctl {arguments}` ended with {status}");
    }
    println!("The minion is installed and started; `journalctl -u saltern-minion` shows its log.");
    Ok(())
}
