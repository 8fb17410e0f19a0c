//! Nodes as EC2 instances. This is the only crate that knows the AWS SDK.

mod call;
mod groups;
mod instances;
mod settings;
mod tags;
mod user_data;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::Image;
use saltern_common::InstanceId;
use saltern_plan::{
    Bootstrap, Desired, Instance, Launch, LaunchError, Observed, Owner, Provider, Rule, WantedPool,
};

use self::call::call;
pub use self::settings::Settings;

pub struct Ec2 {
    client: Client,
    owner: Owner,
    region: String,
    vpc: String,
    shared: Settings,
    /// Each pool's count and settings.
    pools: BTreeMap<String, (u32, Settings)>,
}

impl Ec2 {
    /// Finds credentials as the AWS CLI does, and proves them by looking up the network.
    pub async fn connect(
        owner: Owner,
        shared: Settings,
        pools: BTreeMap<String, (u32, Settings)>,
    ) -> Result<Self> {
        let region = shared.region.as_ref().context("[ec2] has no `region`")?.to_string();
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(10))
            .operation_timeout(Duration::from_secs(90));
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(Region::new(region.clone()))
            .timeout_config(timeouts.build())
            // The SDK's own retries would hide a lack of capacity.
            .retry_config(RetryConfig::disabled())
            .load()
            .await;
        let client = Client::new(&config);
        let vpc = find_vpc(
            &client,
            pools.values().map(|(_, settings)| settings).chain(pools.is_empty().then_some(&shared)),
        )
        .await?;
        Ok(Self { client, owner, region, vpc, shared, pools })
    }

    fn settings(&self, pool: &str) -> Result<&Settings> {
        self.pools
            .get(pool)
            .map(|(_, settings)| settings)
            .with_context(|| format!("there is no pool {pool}"))
    }

    async fn image(&self, pool: &str) -> Result<Image> {
        let id = self.settings(pool)?.image.as_ref().context("the pool has no `image`")?;
        let found =
            call("DescribeImages", || self.client.describe_images().image_ids(id.as_str()).send())
                .await?;
        found
            .images
            .unwrap_or_default()
            .pop()
            .with_context(|| format!("there is no image {id} in {}", self.region))
    }
}

async fn find_vpc(client: &Client, pools: impl Iterator<Item = &Settings>) -> Result<String> {
    let mut vpcs = BTreeSet::new();
    for subnet in pools.map(|settings| settings.subnet.as_ref()).collect::<BTreeSet<_>>() {
        let vpc = match subnet {
            Some(subnet) => {
                let found = call("DescribeSubnets", || {
                    client.describe_subnets().subnet_ids(subnet.as_str()).send()
                })
                .await?;
                found
                    .subnets()
                    .first()
                    .and_then(|it| it.vpc_id.clone())
                    .with_context(|| format!("there is no subnet {subnet}"))?
            }
            None => {
                let found = call("DescribeVpcs", || {
                    client.describe_vpcs().filters(tags::filter("is-default", ["true"])).send()
                })
                .await?;
                found
                    .vpcs()
                    .first()
                    .and_then(|it| it.vpc_id.clone())
                    .context("the region has no default VPC; set `subnet` under [ec2]")?
            }
        };
        vpcs.insert(vpc);
    }
    ensure!(vpcs.len() == 1, "the pools' subnets must be in one VPC, and they are in {vpcs:?}");
    vpcs.pop_first().context("there is no VPC")
}

#[async_trait]
impl Provider for Ec2 {
    /// A VPC belongs to one account, so this tells accounts apart too.
    fn place(&self) -> String {
        format!("{} in {}", self.vpc, self.region)
    }

    fn listing_lag(&self) -> Duration {
        call::CONSISTENCY_LAG
    }

    fn desired(&self) -> Desired {
        let pool = |(name, (count, settings)): (&String, &(u32, Settings))| {
            (name.clone(), WantedPool { count: *count, shape: settings.shape() })
        };
        let allowed =
            self.shared.allow.iter().map(|it| Rule::Tcp { port: it.port, from: it.from.trunc() });
        let has_nodes = self.pools.values().any(|(count, _)| *count > 0);
        Desired {
            pools: self.pools.iter().map(pool).collect(),
            firewall: has_nodes.then(|| allowed.chain([Rule::AmongNodes]).collect()),
        }
    }

    async fn namesake(&self) -> Result<Option<String>> {
        let group = self.find_namesakes_group().await?;
        Ok(group.map(|id| format!("the security group {id} in {}", self.region)))
    }

    async fn observe(&self, known: &[Instance]) -> Result<Observed> {
        let (instances, firewall) =
            tokio::try_join!(self.list_instances(known), self.find_group())?;
        Ok(Observed { instances, firewall })
    }

    async fn draft(
        &self,
        pool: &str,
        bootstrap: &Bootstrap,
        firewall: Option<&str>,
    ) -> Result<serde_json::Value> {
        let request = instances::Request {
            settings: self.settings(pool)?.clone(),
            root_device: self
                .image(pool)
                .await?
                .root_device_name
                .context("the image has no root device")?,
            group: firewall.context("the cluster has no security group")?.to_owned(),
            user_data: user_data::script(bootstrap)?,
        };
        Ok(serde_json::to_value(request)?)
    }

    async fn launch(&self, launch: &Launch) -> Result<Vec<Instance>, LaunchError> {
        self.run_instances(launch).await
    }

    async fn start(&self, instances: &[InstanceId]) -> Result<()> {
        self.start_instances(instances).await
    }

    async fn terminate(&self, instances: &[InstanceId]) -> Result<()> {
        self.terminate_instances(instances).await
    }

    async fn console(&self, instance: &InstanceId) -> Result<String> {
        let found = call("GetConsoleOutput", || {
            self.client.get_console_output().instance_id(instance.as_str()).send()
        })
        .await?;
        let bytes = base64::Engine::decode(
            &base64::prelude::BASE64_STANDARD,
            found.output().unwrap_or_default(),
        )?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    async fn architecture(&self, pool: &str) -> Result<Option<String>> {
        let architecture =
            self.image(pool).await?.architecture.context("the image has no architecture")?;
        Ok(Some(architecture.as_str().replace("arm64", "aarch64")))
    }

    async fn create_firewall(&self) -> Result<String> {
        self.create_group().await
    }

    async fn change_firewall(
        &self,
        id: &str,
        allow: &BTreeSet<Rule>,
        revoke: &[String],
    ) -> Result<()> {
        self.change_group(id, allow, revoke).await
    }

    async fn delete_firewall(&self, id: &str) -> Result<()> {
        self.delete_group(id).await
    }
}
