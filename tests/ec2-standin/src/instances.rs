//! Instances, and the rules of client tokens.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cloud::{Cloud, IMAGE, ROOT_DEVICE, SUBNET};
use crate::podman::Container;
use crate::query::{Answer, Fault, Query, Tags, element, new_id, set, tag_set, text};

/// Each type, with the memory in MiB that its containers are limited to.
const TYPES: [(&str, u32); 4] =
    [("t3.micro", 1024), ("t3.small", 2048), ("t3.medium", 4096), ("m6i.xlarge", 16_384)];

pub struct Instance {
    pub id: String,
    pub state: &'static str,
    pub address: Ipv4Addr,
    pub tags: Tags,
    pub container: Option<Container>,
    launch_index: usize,
    request: Query,
}

impl Instance {
    /// A parameter of the call that launched it.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.request.get(name)
    }

    pub(crate) fn uses_group(&self, group: &str) -> bool {
        self.state != "terminated" && self.request.list("SecurityGroupId").contains(&group)
    }

    pub fn set_state(&mut self, state: &'static str) -> anyhow::Result<()> {
        match (state, &self.container) {
            ("terminated", _) => self.container = None,
            (_, Some(container)) if state != self.state => container.power(state == "running")?,
            _ => {}
        }
        self.state = state;
        Ok(())
    }

    fn xml(&self) -> String {
        let echoed = [
            ("imageId", "ImageId"),
            ("instanceType", "InstanceType"),
            ("keyName", "KeyName"),
            ("clientToken", "ClientToken"),
        ];
        let mut fields = vec![
            text("instanceId", &self.id),
            text("amiLaunchIndex", self.launch_index),
            tag_set(&self.tags),
        ];
        fields.extend(
            echoed
                .iter()
                .filter_map(|(name, parameter)| Some(text(name, self.parameter(parameter)?))),
        );
        fields.push(element("instanceState", text("name", self.state)));
        fields.push(match self.state {
            "terminated" => element(
                "stateReason",
                text("message", "Client.UserInitiatedShutdown: User initiated shutdown"),
            ),
            _ => text("privateIpAddress", self.address) + &text("subnetId", SUBNET),
        });
        fields.concat()
    }
}

fn reservation<'a>(instances: impl IntoIterator<Item = &'a Instance>) -> String {
    text("reservationId", new_id("r"))
        + &set("instancesSet", instances.into_iter().map(Instance::xml))
}

impl Cloud {
    pub(crate) fn run_instances(&mut self, query: &Query) -> Answer {
        let token = query.required("ClientToken")?;
        match self.launches.get(token) {
            Some(first) if first != query => {
                return Err(Fault::new(
                    "IdempotentParameterMismatch",
                    "The token was used with other parameters",
                ));
            }
            Some(_) => {}
            None => self.launch(query)?,
        }
        self.launches.insert(token.to_owned(), query.clone());
        Ok(reservation(
            self.instances
                .iter()
                .filter(|instance| instance.parameter("ClientToken") == Some(token)),
        ))
    }

    fn launch(&mut self, query: &Query) -> Result<(), Fault> {
        let invalid =
            |what: &str| Fault::new("InvalidParameterValue", format!("{what} is not valid"));
        let user_data = BASE64_STANDARD
            .decode(query.get("UserData").unwrap_or(""))
            .ok()
            .filter(|data| data.len() <= 16 << 10);
        let user_data = user_data.ok_or_else(|| invalid("UserData"))?;
        let (_, memory) = TYPES
            .iter()
            .find(|(name, _)| query.get("InstanceType") == Some(name))
            .ok_or_else(|| invalid("InstanceType"))?;
        let count = query.number("MaxCount")?.min(self.capacity);
        let rules = [
            (query.required("ClientToken")?.len() <= 64, "InvalidParameterValue"),
            (query.required("ImageId")? == IMAGE, "InvalidAMIID.NotFound"),
            (
                query.get("SubnetId").is_none_or(|subnet| subnet == SUBNET),
                "InvalidSubnetID.NotFound",
            ),
            (
                query.list("SecurityGroupId").iter().all(|id| self.groups.contains_key(*id)),
                "InvalidGroup.NotFound",
            ),
            (
                query.get("BlockDeviceMapping.1.DeviceName").is_none_or(|name| name == ROOT_DEVICE),
                "InvalidBlockDeviceMapping",
            ),
            (count >= query.number("MinCount")?.max(1), "InsufficientInstanceCapacity"),
        ];
        if let Some((_, code)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(Fault::new(code, "The launch cannot be made"));
        }
        let tags = query.tags_for("instance")?;
        self.capacity -= count;
        for launch_index in 0..count {
            let (id, number) = (new_id("i"), 10 + self.instances.len() as u32);
            let boot = self.network.as_ref().map(|network| {
                network.boot(&id, number, &user_data, &[&format!("--memory={memory}m")])
            });
            let container = boot.transpose().map_err(Fault::internal)?;
            let address = Ipv4Addr::from_bits(self.host_address().to_bits() - 1 + number);
            self.instances.push(Instance {
                id,
                state: "running",
                address,
                tags: tags.clone(),
                container,
                launch_index,
                request: query.clone(),
            });
        }
        Ok(())
    }

    pub(crate) fn describe_instances(&self, query: &Query) -> Answer {
        let mut admitted = Vec::new();
        for instance in self.instances.iter().filter(|_| !self.listings_lag) {
            let fields = [("instance-id", &*instance.id), ("instance-state-name", instance.state)];
            admitted.extend(query.admits(&instance.tags, &fields)?.then_some(instance));
        }
        let most = query.get("MaxResults").map_or(Ok(1000), |_| query.number("MaxResults"))?;
        if !(5..=1000).contains(&most) {
            return Err(Fault::new("InvalidParameterValue", "MaxResults must be from 5 to 1000"));
        }
        let first = query.get("NextToken").map_or(Ok(0), |_| query.number("NextToken"))?;
        let end = first + most.min(self.page_size);
        let next = if end < admitted.len() { text("nextToken", end) } else { String::new() };
        Ok(set(
            "reservationSet",
            admitted.into_iter().take(end).skip(first).map(|instance| reservation([instance])),
        ) + &next)
    }

    fn place_of(&self, id: &str) -> Result<usize, Fault> {
        let place = self.instances.iter().position(|instance| instance.id == id);
        place.ok_or_else(|| {
            Fault::new(
                "InvalidInstanceID.NotFound",
                format!("The instance ID '{id}' does not exist"),
            )
        })
    }

    pub(crate) fn change_states(&mut self, query: &Query, state: &'static str) -> Answer {
        let places = query
            .list("InstanceId")
            .into_iter()
            .map(|id| self.place_of(id))
            .collect::<Result<Vec<_>, _>>()?;
        if state != "terminated"
            && places.iter().any(|place| self.instances[*place].state == "terminated")
        {
            return Err(Fault::new("IncorrectInstanceState", "The instance is terminated"));
        }
        places
            .iter()
            .try_for_each(|place| self.instances[*place].set_state(state))
            .map_err(Fault::internal)?;
        Ok(set(
            "instancesSet",
            places.iter().map(|place| text("instanceId", &self.instances[*place].id)),
        ))
    }

    pub(crate) fn console_output(&self, query: &Query) -> Answer {
        let instance = &self.instances[self.place_of(query.required("InstanceId")?)?];
        let output = match &instance.container {
            Some(container) => {
                container.shell("cat /var/log/cloud-init-output.log").unwrap_or_default()
            }
            None => "this instance is only a record, and boots nothing".to_owned(),
        };
        Ok(text("instanceId", &instance.id) + &text("output", BASE64_STANDARD.encode(output)))
    }
}
