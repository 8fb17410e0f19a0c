//! The `[ec2]` table, over which a pool's own `ec2` keys are laid.

use ipnet::IpNet;
use saltern_common::Name;
use saltern_common::values::{Line, Size};
use saltern_plan::Shape;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Nodes that are EC2 instances.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// For the whole cluster.
    pub region: Option<Name>,
    /// The ID of an image that has cloud-init and systemd.
    pub image: Option<Name>,
    /// Such as `m6i.xlarge`.
    pub instance_type: Option<Name>,
    /// The ID of the subnet. The default is one in the default VPC.
    pub subnet: Option<Name>,
    /// The name of a key pair, for SSH.
    pub key_name: Option<Line>,
    /// The name of an IAM instance profile.
    pub instance_profile: Option<Line>,
    /// The size of the root volume. The default is the image's.
    pub root_volume: Option<Size>,
    /// For the whole cluster: what may reach the nodes, besides one another.
    #[serde(default)]
    pub allow: Vec<Allow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allow {
    /// A TCP port.
    pub port: u16,
    /// A network, such as `10.0.0.0/16`.
    #[schemars(with = "String")]
    pub from: IpNet,
}

impl Settings {
    /// What is wrong with a pool's settings: the key, and why.
    pub fn faults(&self, shared: &Self) -> Vec<(&'static str, &'static str)> {
        let lacks_prefix = |value: &Option<Name>, prefix| {
            value.as_ref().is_some_and(|value| !value.as_str().starts_with(prefix))
        };
        let faults = [
            (
                self.region != shared.region,
                "region",
                "`region` is for the whole cluster; set it under [ec2]",
            ),
            (
                self.allow != shared.allow,
                "allow",
                "`allow` is for the whole cluster; set it under [ec2]",
            ),
            (lacks_prefix(&self.image, "ami-"), "image", "an image's ID starts with ami-"),
            (lacks_prefix(&self.subnet, "subnet-"), "subnet", "a subnet's ID starts with subnet-"),
            (
                self.root_volume.is_some_and(|size| size.0 < 1 << 30),
                "root_volume",
                "give the size with its unit, such as \"50GB\"",
            ),
        ];
        faults
            .into_iter()
            .filter(|(is_wrong, ..)| *is_wrong)
            .map(|(_, key, why)| (key, why))
            .collect()
    }

    /// The keys that a launch needs and that are not set.
    pub fn missing(&self) -> Vec<&'static str> {
        let keys = [
            ("region", &self.region),
            ("image", &self.image),
            ("instance_type", &self.instance_type),
        ];
        keys.into_iter().filter(|(_, value)| value.is_none()).map(|(key, _)| key).collect()
    }

    pub(crate) fn shape(&self) -> Shape {
        let [image, instance_type, subnet] = [&self.image, &self.instance_type, &self.subnet]
            .map(|value| value.as_ref().map(Name::as_str));
        shape(image, instance_type, subnet, self.key_name.as_ref().map(Line::as_str))
    }
}

pub fn shape(
    image: Option<&str>,
    instance_type: Option<&str>,
    subnet: Option<&str>,
    key_name: Option<&str>,
) -> Shape {
    let keys = [
        ("image", image),
        ("instance_type", instance_type),
        ("subnet", subnet),
        ("key_name", key_name.or(Some("none"))),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))).collect()
}
