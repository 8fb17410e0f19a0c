//! Nodes as minion processes on this machine, each with its own folder and loopback address.

mod processes;

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use saltern_common::values::Size;
use saltern_common::{Hash, InstanceId, durable};
use saltern_plan::{
    Bootstrap, Desired, Instance, Launch, LaunchError, Observed, Provider, Slot, State, WantedPool,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Nodes that are processes on this machine.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The memory that each node reports. It is not a limit.
    pub memory: Size,
    /// Run commands even where the kernel has no Landlock to confine them.
    pub allow_unconfined: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { memory: Size(1536 << 20), allow_unconfined: false }
    }
}

pub struct Sandbox {
    /// Has a folder for each node.
    pub folder: PathBuf,
    /// Each pool's count and settings.
    pub pools: BTreeMap<String, (u32, Settings)>,
}

#[derive(Serialize, Deserialize)]
struct Request {
    minion_settings: String,
    settings: Settings,
}

fn shape(settings: &Settings) -> saltern_plan::Shape {
    [
        ("memory", settings.memory.to_string()),
        ("allow_unconfined", settings.allow_unconfined.to_string()),
    ]
    .map(|(key, value)| (key.to_owned(), value))
    .into()
}

impl Sandbox {
    fn node_folder(&self, slot: &Slot) -> PathBuf {
        self.folder.join(slot.to_string())
    }

    fn recorded(&self) -> Result<Vec<Instance>> {
        let folders = durable::if_found(self.folder.read_dir())?.into_iter().flatten();
        folders
            .filter_map(|folder| {
                folder
                    .map_err(Into::into)
                    .and_then(|it| durable::read_json(&it.path().join("instance.json")))
                    .transpose()
            })
            .collect()
    }

    fn folders_of(&self, ids: &[InstanceId]) -> Result<Vec<PathBuf>> {
        Ok(self
            .recorded()?
            .iter()
            .filter(|it| ids.contains(&it.id))
            .map(|it| self.node_folder(&it.slot))
            .collect())
    }

    /// Projects start at different places in 127.0.0.0/8, so that their services can use the same ports.
    fn free_address(&self, taken: &HashSet<IpAddr>) -> Result<IpAddr> {
        let &[a, b, ..] = Hash::of(self.folder.as_os_str().as_encoded_bytes()).bytes();
        let first = Ipv4Addr::new(127, 1 + a % 250, b, 1).to_bits();
        let addresses = (first..).map(Ipv4Addr::from_bits).take_while(Ipv4Addr::is_loopback);
        let usable = addresses.filter(|address| !matches!(address.octets()[3], 0 | 255));
        usable
            .map(IpAddr::V4)
            .find(|address| !taken.contains(address))
            .context("no loopback address is left")
    }

    fn make(&self, launch: &Launch, slot: Slot, address: IpAddr) -> Result<Instance> {
        let Request { minion_settings, settings } = serde_json::from_value(launch.request.clone())?;
        let folder = self.node_folder(&slot);
        let root = folder.join("root");
        for inner in ["tmp", "root"] {
            fs::create_dir_all(root.join(inner))
                .with_context(|| format!("cannot make {}", root.display()))?;
        }
        let id: InstanceId =
            format!("sb-{}", Hash::random().short()).parse().map_err(anyhow::Error::msg)?;
        let own = format!(
            "id = \"{slot}\"\ninstance = \"{id}\"\ndata_dir = {}\n\n\
             [sandbox]\nroot = {}\naddress = \"{address}\"\nmemory = {}\nallow_unconfined = {}\n",
            serde_json::to_string(&folder.join("minion"))?,
            serde_json::to_string(&root)?,
            settings.memory.0,
            settings.allow_unconfined,
        );
        durable::write(&folder.join(processes::SETTINGS), minion_settings + &own)?;
        let root = Some(root.display().to_string());
        let instance = Instance {
            id,
            slot,
            launch: launch.id.clone(),
            state: State::Running,
            addresses: vec![address],
            root,
            shape: shape(&settings),
        };
        durable::write_json(&folder.join("instance.json"), &instance)?;
        processes::start_minion(&folder)?;
        Ok(instance)
    }
}

#[async_trait]
impl Provider for Sandbox {
    fn place(&self) -> String {
        self.folder.display().to_string()
    }

    fn listing_lag(&self) -> Duration {
        Duration::ZERO
    }

    fn desired(&self) -> Desired {
        let pool = |(name, (count, settings)): (&String, &(u32, Settings))| {
            (name.clone(), WantedPool { count: *count, shape: shape(settings) })
        };
        Desired { pools: self.pools.iter().map(pool).collect(), firewall: None }
    }

    async fn observe(&self, _: &[Instance]) -> Result<Observed> {
        let running = processes::folders_with_a_minion()?;
        let mut instances = self.recorded()?;
        for instance in
            instances.iter_mut().filter(|it| !running.contains(&self.node_folder(&it.slot)))
        {
            instance.state = State::Stopped;
        }
        Ok(Observed { instances, firewall: None })
    }

    async fn draft(
        &self,
        pool: &str,
        bootstrap: &Bootstrap,
        _: Option<&str>,
    ) -> Result<serde_json::Value> {
        let (_, settings) = self.pools.get(pool).context("there is no such pool")?;
        Ok(serde_json::to_value(Request {
            minion_settings: bootstrap.minion_settings(),
            settings: settings.clone(),
        })?)
    }

    async fn launch(&self, launch: &Launch) -> Result<Vec<Instance>, LaunchError> {
        let mut instances = self.recorded()?;
        let mut taken: HashSet<_> = instances.iter().flat_map(|it| it.addresses.clone()).collect();
        instances.retain(|it| it.launch == launch.id);
        for slot in launch.slots() {
            if !instances.iter().any(|it| it.slot == slot) {
                let address = self.free_address(&taken)?;
                taken.insert(address);
                instances.push(self.make(launch, slot, address)?);
            }
        }
        Ok(instances)
    }

    async fn start(&self, instances: &[InstanceId]) -> Result<()> {
        self.folders_of(instances)?.iter().try_for_each(|folder| processes::start_minion(folder))
    }

    async fn terminate(&self, instances: &[InstanceId]) -> Result<()> {
        let folders = self.folders_of(instances)?;
        processes::end_all(&folders).await?;
        for folder in folders {
            // The record goes last, so that an interrupted removal is taken up again.
            for inner in ["root", "minion", ""] {
                remove_tree(folder.join(inner))?;
            }
        }
        Ok(())
    }

    async fn console(&self, instance: &InstanceId) -> Result<String> {
        let folder = self
            .folders_of(std::slice::from_ref(instance))?
            .pop()
            .context("there is no such node")?;
        Ok(std::io::read_to_string(File::open(folder.join(processes::LOG))?)?)
    }
}

/// States may have made folders that their own user cannot write in.
fn remove_tree(top: PathBuf) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let mut folders = vec![top.clone()];
    while let Some(folder) = folders.pop() {
        if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
            folders.extend(folder.read_dir()?.flatten().map(|entry| entry.path()));
        }
    }
    durable::if_found(fs::remove_dir_all(&top))
        .map(drop)
        .with_context(|| format!("cannot remove {}", top.display()))
}
