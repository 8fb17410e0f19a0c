//! The script that cloud-init runs on an instance's first boot.

use anyhow::{Context, Result, ensure};
use saltern_plan::Bootstrap;

const SCRIPT: &str = include_str!("../../../../packaging/bootstrap.sh");

const LARGEST: usize = 16 << 10;

pub fn script(bootstrap: &Bootstrap) -> Result<String> {
    let minion =
        bootstrap.minion.as_ref().context("there is no minion for the instances to fetch")?;
    let mut script = "#!/bin/sh\n".to_owned();
    let (sum, settings) = (minion.sha256.to_string(), bootstrap.minion_settings());
    for (name, value) in
        [("MINION_URL", &*minion.url), ("MINION_SHA256", &sum), ("MINION_SETTINGS", &settings)]
    {
        script += &format!("{name}={}\n", shlex::try_quote(value)?);
    }
    script += SCRIPT.trim_start_matches("#!/bin/sh\n");
    ensure!(script.len() <= LARGEST, "the user-data would pass EC2's limit of {LARGEST} bytes");
    Ok(script)
}
