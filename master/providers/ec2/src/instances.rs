//! Lists, launches, starts and terminates instances.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aws_sdk_ec2::types::{
    self as sdk, BlockDeviceMapping, EbsBlockDevice, Filter, HttpTokensState,
    IamInstanceProfileSpecification, InstanceMetadataOptionsRequest, InstanceStateName,
    ResourceType, VolumeType,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use saltern_common::InstanceId;
use saltern_plan::{Instance, Launch, LaunchError, Slot, State};
use serde::{Deserialize, Serialize};

use crate::call::{call, call_waiting_out};
use crate::{Ec2, Settings, settings, tags};

/// The most values that one filter takes.
const BATCH: usize = 200;
const TERMINATION_PATIENCE: Duration = Duration::from_secs(900);

/// With the launch's own fields, this settles every parameter of the call.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: Settings,
    pub root_device: String,
    pub group: String,
    pub user_data: String,
}

fn texts(ids: &[InstanceId]) -> Option<Vec<String>> {
    Some(ids.iter().map(ToString::to_string).collect())
}

fn state_of(found: &sdk::Instance) -> Option<&InstanceStateName> {
    found.state()?.name()
}

fn launch_index(found: &sdk::Instance) -> Option<usize> {
    found.ami_launch_index?.try_into().ok()
}

fn convert(found: &sdk::Instance, (slot, launch): (Slot, String)) -> Option<Instance> {
    let state = match state_of(found)? {
        InstanceStateName::ShuttingDown | InstanceStateName::Terminated => State::Gone(
            found
                .state_reason()
                .and_then(|reason| reason.message())
                .unwrap_or("it was terminated")
                .to_owned(),
        ),
        InstanceStateName::Stopping | InstanceStateName::Stopped => State::Stopped,
        _ => State::Running,
    };
    let addresses = [found.private_ip_address(), found.public_ip_address(), found.ipv6_address()];
    Some(Instance {
        id: found.instance_id()?.parse().ok()?,
        slot,
        launch,
        state,
        addresses: addresses.into_iter().filter_map(|address| address?.parse().ok()).collect(),
        root: None,
        shape: settings::shape(
            found.image_id(),
            found.instance_type().map(|it| it.as_str()),
            found.subnet_id(),
            found.key_name(),
        ),
    })
}

impl Ec2 {
    async fn describe(&self, filter: Filter) -> Result<Vec<sdk::Instance>> {
        let (mut instances, mut token) = (Vec::new(), None);
        loop {
            let request = self
                .client
                .describe_instances()
                .filters(filter.clone())
                .max_results(1000)
                .set_next_token(token);
            let page = call("DescribeInstances", || request.clone().send()).await?;
            instances.extend(
                page.reservations
                    .into_iter()
                    .flatten()
                    .flat_map(|it| it.instances.unwrap_or_default()),
            );
            token = page.next_token.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(instances);
            }
        }
    }

    /// By filter, since one unknown ID would fail a call that names them.
    async fn describe_by_id(&self, ids: &[InstanceId]) -> Result<Vec<sdk::Instance>> {
        let mut instances = Vec::new();
        for batch in ids.chunks(BATCH) {
            instances.extend(self.describe(tags::filter("instance-id", batch)).await?);
        }
        Ok(instances)
    }

    pub(crate) async fn list_instances(&self, known: &[Instance]) -> Result<Vec<Instance>> {
        let mut found = self.describe(tags::owned_by(&self.owner)).await?;
        found.retain(|it| tags::is_owned_by(it.tags(), &self.owner));
        let listed: HashSet<_> = found.iter().filter_map(sdk::Instance::instance_id).collect();
        let unlisted: Vec<_> = known
            .iter()
            .filter(|it| !listed.contains(it.id.as_str()))
            .map(|it| it.id.clone())
            .collect();
        found.extend(self.describe_by_id(&unlisted).await?);

        let known: HashMap<_, _> =
            known.iter().map(|it| (it.id.as_str(), (it.slot.clone(), it.launch.clone()))).collect();
        let mut instances = Vec::new();
        for found in &found {
            let id = found.instance_id().unwrap_or_default();
            let is_gone = matches!(
                state_of(found),
                Some(InstanceStateName::Terminated | InstanceStateName::ShuttingDown)
            );
            match known
                .get(id)
                .cloned()
                .or_else(|| tags::identify(found.tags(), launch_index(found)?))
            {
                Some(identity) => instances.extend(convert(found, identity)),
                None => ensure!(
                    is_gone || !tags::is_owned_by(found.tags(), &self.owner),
                    "{id} has this cluster's tag, but not those that say which node it is"
                ),
            }
        }
        Ok(instances)
    }

    pub(crate) async fn run_instances(
        &self,
        launch: &Launch,
    ) -> Result<Vec<Instance>, LaunchError> {
        let Request { settings, root_device, group, user_data } =
            serde_json::from_value(launch.request.clone())
                .context("the journal's request is damaged")?;
        let size =
            settings.root_volume.map(|size| size.0.div_ceil(1 << 30).min(i32::MAX as u64) as i32);
        let volume = EbsBlockDevice::builder()
            .encrypted(true)
            .delete_on_termination(true)
            .volume_type(VolumeType::Gp3)
            .set_volume_size(size);
        let profile = settings
            .instance_profile
            .map(|name| IamInstanceProfileSpecification::builder().name(name.as_str()).build());
        let request = self
            .client
            .run_instances()
            .client_token(&launch.id)
            .min_count(1)
            .max_count(launch.indexes.len() as i32)
            .set_image_id(settings.image.map(|it| it.to_string()))
            .set_instance_type(settings.instance_type.map(|it| it.as_str().into()))
            .set_subnet_id(settings.subnet.map(|it| it.to_string()))
            .set_key_name(settings.key_name.map(|it| it.to_string()))
            .set_iam_instance_profile(profile)
            .security_group_ids(group)
            .user_data(BASE64_STANDARD.encode(user_data))
            .metadata_options(
                InstanceMetadataOptionsRequest::builder()
                    .http_tokens(HttpTokensState::Required)
                    .build(),
            )
            .block_device_mappings(
                BlockDeviceMapping::builder().device_name(root_device).ebs(volume.build()).build(),
            )
            .tag_specifications(tags::specification(
                ResourceType::Instance,
                &self.owner,
                Some(launch),
            ))
            .tag_specifications(tags::specification(
                ResourceType::Volume,
                &self.owner,
                Some(launch),
            ));
        let made = match call_waiting_out("RunInstances", &["InvalidGroup.NotFound"], || {
            request.clone().send()
        })
        .await
        {
            Ok(made) => made,
            Err(failure) if failure.may_have_acted => {
                return Err(LaunchError::Unsure(failure.into()));
            }
            Err(failure) => return Err(LaunchError::Refused(failure.into())),
        };
        let instance = |found: &sdk::Instance| {
            convert(found, (launch.slots().nth(launch_index(found)?)?, launch.id.clone()))
        };
        Ok(made
            .instances()
            .iter()
            .map(instance)
            .collect::<Option<_>>()
            .context("EC2's answer lacks an instance's ID, state or launch index")?)
    }

    pub(crate) async fn start_instances(&self, ids: &[InstanceId]) -> Result<()> {
        for batch in ids.chunks(BATCH) {
            // An instance that is still stopping cannot be started yet.
            let send = || self.client.start_instances().set_instance_ids(texts(batch)).send();
            call_waiting_out("StartInstances", &["IncorrectInstanceState"], send).await?;
        }
        Ok(())
    }

    pub(crate) async fn terminate_instances(&self, ids: &[InstanceId]) -> Result<()> {
        for batch in ids.chunks(BATCH) {
            let send = || self.client.terminate_instances().set_instance_ids(texts(batch)).send();
            call_waiting_out("TerminateInstances", &["InvalidInstanceID.NotFound"], send).await?;
        }
        let (deadline, mut pause) =
            (Instant::now() + TERMINATION_PATIENCE, Duration::from_millis(100));
        loop {
            let found = self.describe_by_id(ids).await?;
            let Some(left) =
                found.iter().find(|it| state_of(it) != Some(&InstanceStateName::Terminated))
            else {
                return Ok(());
            };
            ensure!(
                Instant::now() < deadline,
                "{} has still not terminated",
                left.instance_id().unwrap_or_default()
            );
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(3));
        }
    }
}
