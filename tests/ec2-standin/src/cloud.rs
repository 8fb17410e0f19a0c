//! One account's region: a default VPC with one subnet, one image, and whatever has been made.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::Ipv4Addr;

use crate::groups::Group;
use crate::instances::Instance;
use crate::podman::Network;
use crate::query::{Answer, Fault, Query, Tags, element, new_id, set, text};

pub const IMAGE: &str = "ami-0123456789abcdef0";
pub const SUBNET: &str = "subnet-0123456789abcdef0";
pub(crate) const ROOT_DEVICE: &str = "/dev/xvda";

pub struct Cloud {
    pub vpc: String,
    /// Terminated ones stay listed. They come before the network, which must outlive their containers.
    pub instances: Vec<Instance>,
    pub groups: BTreeMap<String, Group>,
    /// The action of every call so far.
    pub calls: Vec<String>,
    /// How many more instances there is room for.
    pub capacity: usize,
    /// The most instances on one page of a listing.
    pub page_size: usize,
    /// While this is set, listings leave instances out, as EC2's may for a while after a launch.
    pub listings_lag: bool,
    /// By action: error codes to give, one to a call, in place of acting.
    pub refusals: HashMap<&'static str, VecDeque<&'static str>>,
    /// By action: how many more times to act and then answer as if that had failed.
    pub lost_replies: HashMap<&'static str, usize>,
    /// Each client token's request.
    pub(crate) launches: HashMap<String, Query>,
    pub(crate) network: Option<Network>,
}

impl Cloud {
    pub(crate) fn new(network: Option<Network>) -> Self {
        let (instances, groups, calls, listings_lag, refusals, lost_replies, launches) =
            Default::default();
        Self {
            vpc: new_id("vpc"),
            capacity: usize::MAX,
            page_size: 1000,
            network,
            instances,
            groups,
            calls,
            listings_lag,
            refusals,
            lost_replies,
            launches,
        }
    }

    /// This machine's address on the instances' network. With no containers, one that nothing dials.
    pub fn host_address(&self) -> Ipv4Addr {
        self.network.as_ref().map_or(Ipv4Addr::new(198, 51, 100, 1), |network| network.address(1))
    }

    pub fn live_instances(&self) -> Vec<&Instance> {
        self.instances.iter().filter(|instance| instance.state != "terminated").collect()
    }

    /// How many of each exist now.
    pub fn instances_and_groups(&self) -> (usize, usize) {
        (self.live_instances().len(), self.groups.len())
    }

    pub fn count_calls(&self, action: &str) -> usize {
        self.calls.iter().filter(|call| *call == action).count()
    }

    pub(crate) fn call(&mut self, query: &Query) -> Answer {
        let action = query.required("Action")?;
        self.calls.push(action.to_owned());
        if let Some(code) = self.refusals.get_mut(action).and_then(VecDeque::pop_front) {
            return Err(Fault::new(code, "The stand-in was told to refuse this call"));
        }
        let body = match action {
            "DescribeVpcs" => self.describe_vpcs(query),
            "DescribeSubnets" => only(query, "SubnetId", SUBNET, "InvalidSubnetID.NotFound")
                .map(|()| set("subnetSet", [text("subnetId", SUBNET) + &text("vpcId", &self.vpc)])),
            "DescribeImages" => {
                only(query, "ImageId", IMAGE, "InvalidAMIID.NotFound").map(|()| describe_image())
            }
            "RunInstances" => self.run_instances(query),
            "DescribeInstances" => self.describe_instances(query),
            "StartInstances" => self.change_states(query, "running"),
            "StopInstances" => self.change_states(query, "stopped"),
            "TerminateInstances" => self.change_states(query, "terminated"),
            "GetConsoleOutput" => self.console_output(query),
            "CreateSecurityGroup" => self.create_group(query),
            "DescribeSecurityGroups" => self.describe_groups(query),
            "DescribeSecurityGroupRules" => self.describe_rules(query),
            "AuthorizeSecurityGroupIngress" => self.authorize(query),
            "RevokeSecurityGroupIngress" => self.revoke(query),
            "DeleteSecurityGroup" => self.delete_group(query),
            _ => Err(Fault::new("InvalidAction", format!("The stand-in does not know {action}"))),
        }?;
        if let Some(left @ 1..) = self.lost_replies.get_mut(action) {
            *left -= 1;
            return Err(Fault::internal("The stand-in acted, and was told to lose its reply"));
        }
        Ok(element(&format!("{action}Response"), text("requestId", "stand-in") + &body))
    }

    fn describe_vpcs(&self, query: &Query) -> Answer {
        let admitted =
            query.admits(&Tags::new(), &[("is-default", "true"), ("vpc-id", &self.vpc)])?;
        Ok(set("vpcSet", admitted.then(|| text("vpcId", &self.vpc) + &text("isDefault", true))))
    }
}

fn only(query: &Query, parameter: &str, known: &str, code: &str) -> Result<(), Fault> {
    query
        .list(parameter)
        .into_iter()
        .find(|id| *id != known)
        .map_or(Ok(()), |id| Err(Fault::new(code, format!("'{id}' does not exist"))))
}

fn describe_image() -> String {
    let architecture = std::env::consts::ARCH.replace("aarch64", "arm64");
    set(
        "imagesSet",
        [text("imageId", IMAGE)
            + &text("architecture", architecture)
            + &text("rootDeviceName", ROOT_DEVICE)],
    )
}
