//! Containers. A name follows from the launch, so a launch that is replayed makes none twice.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bollard::models::{
    ContainerCreateBody, ContainerSummaryStateEnum, EndpointIpamConfig, EndpointSettings,
    HostConfig, ImageInspect, Mount, MountType, NetworkingConfig, RestartPolicy,
    RestartPolicyNameEnum,
};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, InspectImageOptions, ListContainersOptions,
};
use futures_util::TryStreamExt;
use saltern_common::durable;
use saltern_common::values::Size;
use saltern_plan::{Address, Bootstrap, Instance, Launch, Shape, State, VOLUME};
use serde::{Deserialize, Serialize};

use crate::{Docker, MASTER, NETWORK, having, if_found};

const SCRIPT: &str = include_str!("../../../../packaging/container-init.sh");
/// Podman prepares a container for systemd when its command has this path.
const INIT: &str = "/usr/local/sbin/init";

#[derive(Serialize, Deserialize)]
pub struct Request {
    shape: Shape,
    minion_settings: String,
    minion: PathBuf,
}

impl Docker {
    pub(crate) async fn list_containers(&self) -> Result<Vec<Instance>> {
        let filters = having(MASTER, self.setup.owner.master);
        let found = self
            .client
            .list_containers(Some(ListContainersOptions {
                all: true,
                filters,
                ..Default::default()
            }))
            .await?;
        let instances = found.into_iter().filter_map(|it| {
            let is_up = matches!(
                it.state?,
                ContainerSummaryStateEnum::RUNNING | ContainerSummaryStateEnum::RESTARTING
            );
            let record: Instance = self.record(&it.labels?)?;
            // An image that is made from a node gives its labels to other containers.
            let is_original =
                it.names?.iter().any(|name| name.trim_start_matches('/') == record.id.as_str());
            is_original.then_some(Instance {
                state: if is_up { State::Running } else { State::Stopped },
                ..record
            })
        });
        Ok(instances.collect())
    }

    pub(crate) async fn find_image(&self, name: &str) -> Result<Option<ImageInspect>> {
        if_found(self.client.inspect_image(name, None::<InspectImageOptions>).await)
    }

    pub(crate) async fn prepare(&self, shape: &Shape, bootstrap: &Bootstrap) -> Result<Request> {
        let image = shape.get("image").context("there is no image")?;
        if self.find_image(image).await?.is_none() {
            // With no tag, the engine would pull them all.
            let is_tagged = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
            let tag = (!is_tagged).then(|| "latest".to_owned());
            let options =
                CreateImageOptions { from_image: Some(image.clone()), tag, ..Default::default() };
            let pulled =
                self.client.create_image(Some(options), None, None).try_collect::<Vec<_>>().await;
            pulled.with_context(|| {
                format!("cannot pull the image {image}; mend `docker.image`, or pull it yourself")
            })?;
        }
        let minion = bootstrap
            .minion
            .as_ref()
            .context("there is no minion for the containers")?
            .file
            .clone();
        durable::write(&self.script(), SCRIPT)?;
        std::fs::set_permissions(self.script(), PermissionsExt::from_mode(0o755))?;
        Ok(Request { shape: shape.clone(), minion_settings: bootstrap.minion_settings(), minion })
    }

    fn script(&self) -> PathBuf {
        self.setup.data_dir.join("container-init.sh")
    }

    pub(crate) async fn run_containers(&self, launch: &Launch) -> Result<Vec<Instance>> {
        let request: Request = serde_json::from_value(launch.request.clone())?;
        let mut instances = self.list_containers().await?;
        let homes =
            self.setup.pools.values().flat_map(|pool| &pool.homes).flat_map(|homes| homes.values());
        let taken: HashSet<_> =
            instances.iter().flat_map(|it| &it.addresses).chain(homes).copied().collect();
        let mut free =
            self.subnet().hosts().skip(1).map(IpAddr::V4).filter(|it| !taken.contains(it));
        instances.retain(|it| it.launch == launch.id);
        let made: HashSet<_> = instances.iter().map(|it| it.slot.clone()).collect();
        for slot in launch.slots().filter(|slot| !made.contains(slot)) {
            let home = request.shape.get("address").map(|home| home.parse()).transpose()?;
            let Some(address) = home.or_else(|| free.next()) else { break };
            let mut instance = Instance {
                id: format!("{slot}-{}", &launch.id[..8]).parse().map_err(anyhow::Error::msg)?,
                slot,
                launch: launch.id.clone(),
                state: State::Running,
                addresses: vec![address],
                root: None,
                shape: request.shape.clone(),
            };
            instance.shape.insert("address".to_owned(), address.to_string());
            let options = CreateContainerOptions {
                name: Some(instance.id.to_string()),
                ..Default::default()
            };
            self.client
                .create_container(Some(options), self.describe(&instance, &request)?)
                .await?;
            instances.push(instance);
        }
        for instance in &mut instances {
            let started = self.client.start_container(instance.id.as_str(), None).await;
            started.with_context(|| format!("cannot start {}", instance.id))?;
            instance.state = State::Running;
        }
        Ok(instances)
    }

    fn describe(&self, instance: &Instance, request: &Request) -> Result<ContainerCreateBody> {
        let given = |key: &str| instance.shape.get(key).filter(|it| !it.is_empty());
        let mount = |kind, source: String, target: &str| Mount {
            typ: Some(kind),
            source: Some(source),
            target: Some(target.to_owned()),
            read_only: Some(kind == MountType::BIND),
            ..Default::default()
        };
        let mut mounts = vec![
            mount(MountType::BIND, self.script().display().to_string(), INIT),
            mount(
                MountType::BIND,
                request.minion.display().to_string(),
                "/usr/local/lib/saltern-minion",
            ),
        ];
        let paths: BTreeMap<String, String> =
            serde_json::from_str(given("volumes").map_or("{}", String::as_str))?;
        for (name, path) in &paths {
            let volume = Address::new(VOLUME, format!("{}.{name}", instance.slot));
            mounts.push(mount(MountType::VOLUME, self.name_of(&volume), path));
        }
        let network = self.name_of(&Address::new(NETWORK, "cluster"));
        let address =
            EndpointIpamConfig { ipv4_address: given("address").cloned(), ..Default::default() };
        let endpoint = EndpointSettings { ipam_config: Some(address), ..Default::default() };
        let memory =
            given("memory").map(|it| it.parse::<Size>()).transpose().map_err(anyhow::Error::msg)?;
        Ok(ContainerCreateBody {
            image: given("image").cloned(),
            hostname: Some(instance.slot.to_string().replace('_', "-")),
            user: Some("0".to_owned()),
            entrypoint: Some(vec![INIT.to_owned()]),
            cmd: Some(Vec::new()),
            env: Some(vec![format!(
                "MINION_SETTINGS={}instance = \"{}\"",
                request.minion_settings, instance.id
            )]),
            // What tells systemd to halt.
            stop_signal: Some("37".to_owned()),
            labels: self.labels(instance)?,
            host_config: Some(HostConfig {
                mounts: Some(mounts),
                memory: memory.map(|size| size.0 as i64),
                privileged: Some(given("privileged").is_some()),
                network_mode: Some(network.clone()),
                restart_policy: Some(RestartPolicy {
                    name: Some(RestartPolicyNameEnum::UNLESS_STOPPED),
                    ..Default::default()
                }),
                ..Default::default()
            }),
            networking_config: Some(NetworkingConfig {
                endpoints_config: Some([(network, endpoint)].into()),
            }),
            ..Default::default()
        })
    }
}
