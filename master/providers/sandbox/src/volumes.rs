//! A volume is a folder that is moved into its node's root, and out again before the node goes.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use saltern_common::{InstanceId, durable};
use saltern_plan::{Address, NODE, Resource, Shape, VOLUME};
use serde::{Deserialize, Serialize};

use crate::nodes::root_of;
use crate::{Sandbox, folders_in, remove_tree};

pub const ATTACHMENT: &str = "volume_attachment";
const DATA: &str = "data";
const RECORD: &str = "attachment.json";

/// It is written before the move, and so holds only while the data is not at home.
#[derive(Serialize, Deserialize)]
struct Attachment {
    /// From the data folder.
    place: PathBuf,
    shape: Shape,
}

impl Sandbox {
    fn home(&self, volume: &str) -> PathBuf {
        self.data_dir.join("volumes").join(volume)
    }

    fn attachment(&self, volume: &str) -> Result<Option<Attachment>> {
        let record: Option<Attachment> = durable::read_json(&self.home(volume).join(RECORD))?;
        Ok(record.filter(|it| {
            !self.home(volume).join(DATA).exists() && self.data_dir.join(&it.place).is_dir()
        }))
    }

    pub(crate) fn volumes(&self) -> Result<Vec<Resource>> {
        let mut resources = Vec::new();
        for home in folders_in(&self.data_dir.join("volumes"))? {
            let name = home.file_name().unwrap_or_default().to_string_lossy();
            let resource = |kind, shape| Resource {
                address: Address::new(kind, &name),
                id: name.to_string(),
                shape,
            };
            let link = self.attachment(&name)?.map(|it| resource(ATTACHMENT, it.shape));
            if link.is_some() || home.join(DATA).exists() {
                resources.extend([resource(VOLUME, Shape::new())].into_iter().chain(link));
            }
        }
        Ok(resources)
    }

    pub(crate) fn make_volume(&self, volume: &str) -> Result<()> {
        Ok(fs::create_dir_all(self.home(volume).join(DATA))?)
    }

    pub(crate) fn remove_volume(&self, volume: &str) -> Result<()> {
        self.detach(volume)?;
        remove_tree(&self.home(volume))
    }

    pub(crate) fn attach(&self, volume: &str, shape: &Shape) -> Result<()> {
        let node = self
            .recorded()?
            .into_iter()
            .find(|it| shape.get(NODE).is_some_and(|id| id == it.id.as_str()));
        let (node, path) = node.zip(shape.get("path")).context("its node is gone")?;
        let place = root_of(&node).join(path.trim_start_matches('/'));
        let mut inside = place.ancestors().take_while(|it| *it != root_of(&node));
        ensure!(!inside.any(|it| it.is_symlink()), "there is a link on the way to {path}");
        self.detach(volume)?;
        fs::create_dir_all(&place)?;
        let record = Attachment {
            place: place.strip_prefix(&self.data_dir)?.to_owned(),
            shape: shape.clone(),
        };
        durable::write_json(&self.home(volume).join(RECORD), &record)?;
        fs::rename(self.home(volume).join(DATA), &place)
            .with_context(|| format!("cannot put it at {path}"))
    }

    pub(crate) fn detach(&self, volume: &str) -> Result<()> {
        let Some(Attachment { place, .. }) = self.attachment(volume)? else { return Ok(()) };
        Ok(fs::rename(self.data_dir.join(place), self.home(volume).join(DATA))?)
    }

    pub(crate) fn detach_all(&self, instances: &[InstanceId]) -> Result<()> {
        let is_theirs = |it: &&Resource| {
            instances.iter().any(|id| it.shape.get(NODE).is_some_and(|node| node == id.as_str()))
        };
        self.volumes()?.iter().filter(is_theirs).try_for_each(|link| self.detach(&link.id))
    }
}
