//! The cluster's security group.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aws_sdk_ec2::types::{
    IpPermission, IpRange, Ipv6Range, ResourceType, SecurityGroupRule, UserIdGroupPair,
};
use saltern_plan::{Firewall, Rule};

use crate::call::{CONSISTENCY_LAG, Failure, call, call_waiting_out};
use crate::{Ec2, tags};

const NOT_FOUND: &str = "InvalidGroup.NotFound";

fn permission(rule: &Rule, group: &str) -> Option<IpPermission> {
    let permission = match rule {
        Rule::AmongNodes => IpPermission::builder()
            .ip_protocol("-1")
            .user_id_group_pairs(UserIdGroupPair::builder().group_id(group).build()),
        Rule::Tcp { port, from } => {
            let tcp = IpPermission::builder()
                .ip_protocol("tcp")
                .from_port((*port).into())
                .to_port((*port).into());
            match from {
                ipnet::IpNet::V4(_) => {
                    tcp.ip_ranges(IpRange::builder().cidr_ip(from.to_string()).build())
                }
                ipnet::IpNet::V6(_) => {
                    tcp.ipv6_ranges(Ipv6Range::builder().cidr_ipv6(from.to_string()).build())
                }
            }
        }
        Rule::Foreign(_) => return None,
    };
    Some(permission.build())
}

fn rule(found: &SecurityGroupRule, group: &str) -> Rule {
    let protocol = found.ip_protocol().unwrap_or_default();
    let referenced = found.referenced_group_info().and_then(|it| it.group_id());
    let source = found
        .cidr_ipv4()
        .or(found.cidr_ipv6())
        .or(referenced)
        .or(found.prefix_list_id())
        .unwrap_or_default();
    let (first, last) = (found.from_port.unwrap_or(-1), found.to_port.unwrap_or(-1));
    match (protocol, u16::try_from(first), source.parse()) {
        ("-1", ..) if source == group => Rule::AmongNodes,
        ("tcp", Ok(port), Ok(from)) if first == last => Rule::Tcp { port, from },
        ("-1", ..) => Rule::Foreign(format!("all traffic from {source}")),
        _ => Rule::Foreign(format!("{} {first}-{last} from {source}", protocol.to_uppercase())),
    }
}

/// Takes "it is so already" for success.
fn tolerating<T>(code: &str, result: Result<T, Failure>) -> Result<(), Failure> {
    result.map(drop).or_else(|failure| if failure.code == code { Ok(()) } else { Err(failure) })
}

impl Ec2 {
    pub(crate) async fn find_group(&self) -> Result<Option<Firewall>> {
        let found = call("DescribeSecurityGroups", || {
            self.client.describe_security_groups().filters(tags::owned_by(&self.owner)).send()
        })
        .await?;
        let ours = found
            .security_groups()
            .iter()
            .find(|group| tags::is_owned_by(group.tags(), &self.owner));
        let Some(id) = ours.and_then(|group| group.group_id()) else {
            return Ok(None);
        };
        let request = self
            .client
            .describe_security_group_rules()
            .filters(tags::filter("group-id", [id]))
            .max_results(1000);
        let listed = call("DescribeSecurityGroupRules", || request.clone().send()).await?;
        let inbound = listed.security_group_rules().iter().filter(|it| it.is_egress != Some(true));
        let rules: BTreeMap<_, _> = inbound
            .filter_map(|it| Some((rule(it, id), it.security_group_rule_id.clone()?)))
            .collect();
        Ok(Some(Firewall { id: id.to_owned(), rules }))
    }

    /// A cluster's group is made before its first node, and deleted after its last.
    pub(crate) async fn find_namesakes_group(&self) -> Result<Option<String>> {
        let request = self.client.describe_security_groups().filters(tags::named_like(&self.owner));
        let found = call("DescribeSecurityGroups", || request.clone().send()).await?;
        let mut groups = found.security_groups().iter();
        let foreign = groups.find(|group| !tags::is_owned_by(group.tags(), &self.owner));
        Ok(foreign.and_then(|group| group.group_id.clone()))
    }

    /// The call has no token, but a name is unique in its VPC, and this one is this master's own.
    pub(crate) async fn create_group(&self) -> Result<String> {
        let name = format!("saltern-{}-{}", self.owner.cluster, self.owner.master.short());
        let request = self
            .client
            .create_security_group()
            .group_name(&name)
            .description(format!("The nodes of the Saltern cluster {}", self.owner.cluster))
            .vpc_id(&self.vpc)
            .tag_specifications(tags::specification(
                ResourceType::SecurityGroup,
                &self.owner,
                None,
            ));
        match call("CreateSecurityGroup", || request.clone().send()).await {
            Err(failure) if failure.code == "InvalidGroup.Duplicate" => {}
            made => return made?.group_id.context("EC2's answer lacks the group's ID"),
        }
        let listed = async {
            loop {
                match self.find_group().await? {
                    Some(group) => return Ok(group.id),
                    None => tokio::time::sleep(std::time::Duration::from_secs(2)).await,
                }
            }
        };
        tokio::time::timeout(CONSISTENCY_LAG, listed).await.with_context(|| {
            format!("the security group {name} exists, but lacks this cluster's tags")
        })?
    }

    pub(crate) async fn change_group(
        &self,
        id: &str,
        allow: &BTreeSet<Rule>,
        revoke: &[String],
    ) -> Result<()> {
        // One rule to a call, since a duplicate would fail its neighbours.
        for permission in allow.iter().filter_map(|rule| permission(rule, id)) {
            let send = || {
                self.client
                    .authorize_security_group_ingress()
                    .group_id(id)
                    .ip_permissions(permission.clone())
                    .send()
            };
            tolerating(
                "InvalidPermission.Duplicate",
                call_waiting_out("AuthorizeSecurityGroupIngress", &[NOT_FOUND], send).await,
            )?;
        }
        for rule in revoke {
            let send = || {
                self.client
                    .revoke_security_group_ingress()
                    .group_id(id)
                    .security_group_rule_ids(rule)
                    .send()
            };
            tolerating(
                "InvalidSecurityGroupRuleId.NotFound",
                call("RevokeSecurityGroupIngress", send).await,
            )?;
        }
        Ok(())
    }

    pub(crate) async fn delete_group(&self, id: &str) -> Result<()> {
        let send = || self.client.delete_security_group().group_id(id).send();
        tolerating(
            NOT_FOUND,
            call_waiting_out("DeleteSecurityGroup", &["DependencyViolation"], send).await,
        )
        .with_context(|| {
            format!(
                "cannot delete the security group {id}; does something outside the cluster use it?"
            )
        })
    }
}
