//! Security groups and their inbound rules.

use std::collections::BTreeMap;

use crate::cloud::Cloud;
use crate::query::{Answer, Fault, Query, Tags, element, new_id, set, tag_set, text};

pub struct Group {
    pub name: String,
    pub tags: Tags,
    /// By ID.
    pub rules: BTreeMap<String, Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub protocol: String,
    pub ports: (String, String),
    /// A network, or a group's ID.
    pub source: String,
}

impl Rule {
    fn xml(&self, id: &str, group: &str, egress: bool) -> String {
        let source = match &self.source {
            source if source.starts_with("sg-") => {
                element("referencedGroupInfo", text("groupId", source))
            }
            source if source.contains(':') => text("cidrIpv6", source),
            source => text("cidrIpv4", source),
        };
        let ports = text("fromPort", &self.ports.0) + &text("toPort", &self.ports.1);
        [
            text("securityGroupRuleId", id),
            text("groupId", group),
            text("isEgress", egress),
            text("ipProtocol", &self.protocol),
            ports,
            source,
        ]
        .concat()
    }
}

impl Cloud {
    fn group(&mut self, query: &Query) -> Result<&mut Group, Fault> {
        let id = query.required("GroupId")?;
        self.groups.get_mut(id).ok_or_else(|| {
            Fault::new("InvalidGroup.NotFound", format!("The security group '{id}' does not exist"))
        })
    }

    pub(crate) fn create_group(&mut self, query: &Query) -> Answer {
        let name = query.required("GroupName")?.to_owned();
        query.required("GroupDescription")?;
        if query.get("VpcId").is_some_and(|vpc| vpc != self.vpc) {
            return Err(Fault::new("InvalidVpcID.NotFound", "The VPC does not exist"));
        }
        if self.groups.values().any(|group| group.name == name) {
            return Err(Fault::new(
                "InvalidGroup.Duplicate",
                format!("The security group '{name}' already exists"),
            ));
        }
        let id = new_id("sg");
        self.groups.insert(
            id.clone(),
            Group { name, tags: query.tags_for("security-group")?, rules: BTreeMap::new() },
        );
        Ok(text("return", true) + &text("groupId", id))
    }

    pub(crate) fn describe_groups(&self, query: &Query) -> Answer {
        let mut items = Vec::new();
        for (id, group) in &self.groups {
            if query.admits(
                &group.tags,
                &[("group-id", id), ("group-name", &group.name), ("vpc-id", &self.vpc)],
            )? {
                items.push(
                    [
                        text("groupId", id),
                        text("groupName", &group.name),
                        text("vpcId", &self.vpc),
                        tag_set(&group.tags),
                    ]
                    .concat(),
                );
            }
        }
        Ok(set("securityGroupInfo", items))
    }

    pub(crate) fn describe_rules(&self, query: &Query) -> Answer {
        let open_egress = Rule {
            protocol: "-1".to_owned(),
            ports: ("-1".to_owned(), "-1".to_owned()),
            source: "0.0.0.0/0".to_owned(),
        };
        let mut items = Vec::new();
        for (id, group) in &self.groups {
            if query.admits(&Tags::new(), &[("group-id", id)])? {
                items.push(open_egress.xml("sgr-0egress", id, true));
                items
                    .extend(group.rules.iter().map(|(rule_id, rule)| rule.xml(rule_id, id, false)));
            }
        }
        Ok(set("securityGroupRuleSet", items))
    }

    pub(crate) fn authorize(&mut self, query: &Query) -> Answer {
        let mut rules = Vec::new();
        for permission in query.structures("IpPermissions") {
            let port = |key| permission.get(key).unwrap_or("-1").to_owned();
            let protocol = permission.required("IpProtocol")?;
            for (list, key) in
                [("IpRanges", "CidrIp"), ("Ipv6Ranges", "CidrIpv6"), ("Groups", "GroupId")]
            {
                for source in permission.structures(list) {
                    rules.push(Rule {
                        protocol: protocol.to_owned(),
                        ports: (port("FromPort"), port("ToPort")),
                        source: source.required(key)?.to_owned(),
                    });
                }
            }
        }
        let group = self.group(query)?;
        if rules.is_empty() {
            return Err(Fault::new("MissingParameter", "No rule was given"));
        }
        if group.rules.values().any(|rule| rules.contains(rule)) {
            return Err(Fault::new("InvalidPermission.Duplicate", "The rule already exists"));
        }
        group.rules.extend(rules.into_iter().map(|rule| (new_id("sgr"), rule)));
        Ok(text("return", true))
    }

    pub(crate) fn revoke(&mut self, query: &Query) -> Answer {
        let group = self.group(query)?;
        for id in query.list("SecurityGroupRuleId") {
            group.rules.remove(id).ok_or_else(|| {
                Fault::new(
                    "InvalidSecurityGroupRuleId.NotFound",
                    format!("The rule '{id}' does not exist"),
                )
            })?;
        }
        Ok(text("return", true))
    }

    pub(crate) fn delete_group(&mut self, query: &Query) -> Answer {
        self.group(query)?;
        let id = query.required("GroupId")?;
        if self.instances.iter().any(|instance| instance.uses_group(id)) {
            return Err(Fault::new(
                "DependencyViolation",
                format!("resource {id} has a dependent object"),
            ));
        }
        self.groups.remove(id);
        Ok(text("return", true))
    }
}
