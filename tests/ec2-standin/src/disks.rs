//! Volumes. For a container, a loop device stands for each.

use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use crate::cloud::Cloud;
use crate::offers::ZONES;
use crate::query::{Answer, Fault, Query, Tags};
use crate::things::Kind;

pub struct Disk {
    device: String,
    _file: NamedTempFile,
}

impl Disk {
    /// Small, whatever its volume's size.
    fn new() -> Result<Self> {
        let file = NamedTempFile::new()?;
        file.as_file().set_len(64 << 20)?;
        let attached =
            Command::new("losetup").args(["--find", "--show"]).arg(file.path()).output()?;
        ensure!(
            attached.status.success(),
            "losetup failed: {}",
            String::from_utf8_lossy(&attached.stderr)
        );
        Ok(Self { device: String::from_utf8(attached.stdout)?.trim().to_owned(), _file: file })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("losetup").args(["--detach", &self.device]).status().ok();
    }
}

impl Cloud {
    pub(crate) fn create_volume(&mut self, query: &Query) -> Answer {
        let (zone, size) = (query.required("AvailabilityZone")?, query.number("Size")?);
        Fault::unless(
            ZONES.contains(&zone) && (1..=65_536).contains(&size),
            "InvalidParameterValue",
            "The zone or the size is not valid",
        )?;
        let fields = [
            ("availabilityZone", zone),
            ("size", &size.to_string()),
            ("encrypted", query.get("Encrypted").unwrap_or("false")),
        ];
        Ok(self.create(Kind::Volume, fields, query.tags_for("volume")?))
    }

    pub(crate) fn modify_volume(&mut self, query: &Query) -> Result<(), Fault> {
        let (volume, size) = (self.named(Kind::Volume, query)?, query.number("Size")?);
        Fault::unless(
            volume.get("size").parse().is_ok_and(|old: usize| old <= size),
            "InvalidParameterValue",
            "A volume cannot shrink",
        )?;
        self.things
            .entry(volume.id.clone())
            .and_modify(|it| drop(it.fields.insert("size", size.to_string())));
        Ok(())
    }

    pub(crate) fn attach_volume(&mut self, query: &Query) -> Result<(), Fault> {
        let (volume, instance, device) = (
            self.named(Kind::Volume, query)?,
            self.settled_instance(query, "IncorrectState")?,
            query.required("Device")?,
        );
        Fault::unless(
            self.with(Kind::VolumeAttachment, "volumeId", &volume.id).is_none(),
            "VolumeInUse",
            "The volume is attached already",
        )?;
        Fault::unless(
            volume.get("availabilityZone") == instance.zone,
            "InvalidVolume.ZoneMismatch",
            "The instance is in another zone",
        )?;
        let is_free = !self
            .all(Kind::VolumeAttachment)
            .any(|it| it.get("instanceId") == instance.id && it.get("device") == device);
        Fault::unless(is_free, "InvalidParameterValue", "The attachment point is in use")?;
        let (volume, instance) = (volume.id.clone(), instance.id.clone());
        self.add(
            Kind::VolumeAttachment,
            [
                ("volumeId", &*volume),
                ("instanceId", &instance),
                ("device", device),
                ("status", "attached"),
            ],
            Tags::new(),
        );
        self.plug_disks(&instance).map_err(Fault::internal)
    }

    pub(crate) fn detach_volume(&mut self, query: &Query) -> Result<(), Fault> {
        let link =
            self.with(Kind::VolumeAttachment, "volumeId", &self.named(Kind::Volume, query)?.id);
        let link = link
            .ok_or_else(|| Fault::new("IncorrectState", "The volume is not attached"))?
            .id
            .clone();
        self.remove(&link);
        Ok(())
    }

    /// Does what udev does on a Nitro instance.
    pub(crate) fn plug_disks(&mut self, instance: &str) -> Result<()> {
        let container = self
            .instances
            .iter()
            .find(|it| it.id == instance && self.has_disks)
            .and_then(|it| it.container.as_ref());
        let Some(container) = container else { return Ok(()) };
        let attached =
            self.all(Kind::VolumeAttachment).filter(|it| it.get("instanceId") == instance);
        for id in Vec::from_iter(attached.map(|it| it.get("volumeId").to_owned())) {
            let Some(volume) = self.things.get_mut(&id) else { continue };
            let disk = volume.disk.take().map_or_else(Disk::new, Ok)?;
            let (device, name) = (&volume.disk.insert(disk).device, id.replace('-', ""));
            let minor = device.trim_start_matches("/dev/loop");
            container.shell(&format!(
                "mkdir -p /dev/disk/by-id; test -e {device} || mknod {device} b 7 {minor}
                 ln -sf {device} /dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{name}"
            ))?;
        }
        Ok(())
    }
}
