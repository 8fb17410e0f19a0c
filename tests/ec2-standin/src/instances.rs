//! Instances, and the rules of their states.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cloud::Cloud;
use crate::offers::{ROOT_DEVICE, architecture, memory};
use crate::podman::Container;
use crate::query::{Answer, Fault, Query, Tags, element, new_id, set, tag_set, text};
use crate::things::Kind;

const WRONG_STATE: &str = "IncorrectInstanceState";

pub struct Instance {
    pub id: String,
    pub state: &'static str,
    pub instance_type: String,
    pub address: Ipv4Addr,
    pub public_address: Option<Ipv4Addr>,
    pub groups: Vec<String>,
    pub is_protected: bool,
    pub tags: Tags,
    pub container: Option<Container>,
    pub subnet: String,
    pub zone: String,
    pub(crate) vpc: String,
    pub(crate) root_volume: String,
    pub(crate) launch_index: usize,
    pub(crate) request: Arc<Query>,
    pub(crate) known_from: Instant,
    /// When it got its state.
    pub(crate) since: Instant,
}

impl Instance {
    /// A parameter of the call that launched it.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.request.get(name)
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.state, "shutting-down" | "terminated")
    }

    /// That goes on while it shuts down.
    pub(crate) fn uses(&self, id: &str) -> bool {
        self.state != "terminated"
            && [&self.subnet, &self.vpc, &self.root_volume]
                .into_iter()
                .chain(&self.groups)
                .any(|it| it == id)
    }

    fn is_spot(&self) -> bool {
        self.parameter("InstanceMarketOptions.MarketType") == Some("spot")
    }

    /// `more` are the elements that come from other things.
    fn xml(&self, more: Option<&String>) -> String {
        let echoed = [
            ("imageId", "ImageId"),
            ("keyName", "KeyName"),
            ("clientToken", "ClientToken"),
            ("instanceLifecycle", "InstanceMarketOptions.MarketType"),
        ];
        let mut fields = vec![
            text("instanceId", &self.id),
            text("amiLaunchIndex", self.launch_index),
            text("instanceType", &self.instance_type),
            text("architecture", architecture(&self.instance_type)),
            element("instanceState", text("name", self.state)),
            tag_set(&self.tags),
        ];
        fields.extend(
            echoed
                .iter()
                .filter_map(|(name, parameter)| Some(text(name, self.parameter(parameter)?))),
        );
        if self.state == "terminated" {
            return fields.concat()
                + &element(
                    "stateReason",
                    text("message", "Client.UserInitiatedShutdown: User initiated shutdown"),
                );
        }
        let root =
            text("deviceName", ROOT_DEVICE) + &element("ebs", text("volumeId", &self.root_volume));
        fields.extend([
            text("privateIpAddress", self.address),
            text("subnetId", &self.subnet),
            text("rootDeviceName", ROOT_DEVICE),
        ]);
        fields.extend([
            set("blockDeviceMapping", [root]),
            set("groupSet", self.groups.iter().map(|id| text("groupId", id))),
        ]);
        let has_elastic_ip = more.is_some_and(|it| it.contains("<ipAddress>"));
        fields.extend(
            self.public_address
                .filter(|_| !has_elastic_ip && self.state == "running")
                .map(|it| text("ipAddress", it)),
        );
        fields.concat() + more.map_or("", String::as_str)
    }
}

impl Cloud {
    /// Also for a change behind Saltern's back.
    pub fn set_state(&mut self, place: usize, state: &'static str) -> anyhow::Result<()> {
        let instance = &mut self.instances[place];
        let (was_on, id) = (matches!(instance.state, "pending" | "running"), instance.id.clone());
        (instance.state, instance.since) = (state, Instant::now());
        match (state, &instance.container) {
            ("shutting-down", _) => instance.container = None,
            ("terminated", _) => {
                instance.container = None;
                self.remove(&id);
            }
            ("stopping" | "stopped", Some(container)) if was_on => container.power(false)?,
            ("pending" | "running", Some(container)) if !was_on => {
                container.power(true).and_then(|()| self.plug_disks(&id))?
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn settle_instances(&mut self) {
        for place in 0..self.instances.len() {
            let next = match self.instances[place].state {
                "pending" => "running",
                "stopping" => "stopped",
                "shutting-down" => "terminated",
                _ => continue,
            };
            if self.instances[place].since.elapsed() >= self.transition {
                self.set_state(place, next).ok();
            }
        }
    }

    fn additions(&self) -> HashMap<&str, String> {
        let mut all: HashMap<_, String> = HashMap::new();
        for link in self.all(Kind::AddressAssociation) {
            *all.entry(link.get("instanceId")).or_default() +=
                &text("ipAddress", self.things[link.get("allocationId")].get("publicIp"));
        }
        for link in self.all(Kind::Profile) {
            let arn =
                format!("arn:aws:iam::{}:instance-profile/{}", self.account, link.get("name"));
            *all.entry(link.get("instanceId")).or_default() +=
                &element("iamInstanceProfile", text("arn", arn));
        }
        all
    }

    pub(crate) fn reservation(&self, instances: Vec<&Instance>) -> String {
        let more = self.additions();
        text("reservationId", new_id("r"))
            + &set("instancesSet", instances.into_iter().map(|it| it.xml(more.get(&*it.id))))
    }

    pub(crate) fn describe_instances(&self, query: &Query) -> Answer {
        let (ids, filters, more) = (query.list("InstanceId"), query.filters()?, self.additions());
        Fault::unless(
            ids.is_empty() || query.get("MaxResults").is_none(),
            "InvalidParameterCombination",
            "MaxResults excludes IDs",
        )?;
        self.places(query)?;
        let mut admitted = Vec::new();
        for it in self.instances.iter().filter(|it| {
            !self.hides_instances
                && it.known_from <= Instant::now()
                && (ids.is_empty() || ids.contains(&&*it.id))
        }) {
            let fields = [
                ("instance-id", &*it.id),
                ("instance-state-name", it.state),
                ("client-token", it.parameter("ClientToken").unwrap_or("")),
            ];
            admitted.extend(filters.admit(&it.tags, &fields)?.then_some(it));
        }
        query.page(
            "reservationSet",
            self.page_size,
            admitted.iter().map(|it| || set("instancesSet", [it.xml(more.get(&*it.id))])),
        )
    }

    pub(crate) fn place_of(&self, id: &str) -> Result<usize, Fault> {
        let place =
            self.instances.iter().position(|it| it.id == id && it.known_from <= Instant::now());
        place.ok_or_else(|| {
            Fault::new(
                "InvalidInstanceID.NotFound",
                format!("The instance ID '{id}' does not exist"),
            )
        })
    }

    fn places(&self, query: &Query) -> Result<Vec<usize>, Fault> {
        query.list("InstanceId").into_iter().map(|id| self.place_of(id)).collect()
    }

    fn instance(&self, query: &Query) -> Result<&Instance, Fault> {
        Ok(&self.instances[self.place_of(query.required("InstanceId")?)?])
    }

    /// `code` is for one that is neither running nor stopped.
    pub(crate) fn settled_instance(&self, query: &Query, code: &str) -> Result<&Instance, Fault> {
        let instance = self.instance(query)?;
        Fault::unless(
            matches!(instance.state, "running" | "stopped"),
            code,
            format!("The instance is {}", instance.state),
        )
        .map(|()| instance)
    }

    /// Those in the state `from` go on, and all must be in one of `allowed`.
    fn move_on(
        &mut self,
        places: Vec<usize>,
        allowed: &[&str],
        (from, to): (&str, &'static str),
    ) -> Result<(), Fault> {
        Fault::unless(
            places.iter().all(|it| allowed.contains(&self.instances[*it].state)),
            WRONG_STATE,
            "An instance is in the wrong state",
        )?;
        let moving: Vec<_> =
            places.into_iter().filter(|it| self.instances[*it].state == from).collect();
        moving.into_iter().try_for_each(|place| self.set_state(place, to)).map_err(Fault::internal)
    }

    pub(crate) fn start_instances(&mut self, query: &Query) -> Result<(), Fault> {
        let places = self.places(query)?;
        let has_room = places
            .iter()
            .all(|it| self.capacity.get(&*self.instances[*it].instance_type) != Some(&0));
        Fault::unless(has_room, "InsufficientInstanceCapacity", "There is no room")?;
        self.move_on(places, &["stopped", "pending", "running"], ("stopped", "pending"))
    }

    pub(crate) fn stop_instances(&mut self, query: &Query) -> Result<(), Fault> {
        let places = self.places(query)?;
        Fault::unless(
            !places.iter().any(|it| self.instances[*it].is_spot()),
            "UnsupportedOperation",
            "A one-time Spot instance cannot be stopped",
        )?;
        self.move_on(places, &["running", "stopping", "stopped"], ("running", "stopping"))
    }

    /// A protected instance saves only those in its own zone.
    pub(crate) fn terminate_instances(&mut self, query: &Query) -> Result<(), Fault> {
        let places = self.places(query)?;
        let saved: Vec<_> = places
            .iter()
            .map(|it| &self.instances[*it])
            .filter(|it| it.is_protected && it.is_live())
            .map(|it| it.zone.clone())
            .collect();
        for place in places {
            if self.instances[place].is_live() && !saved.contains(&self.instances[place].zone) {
                self.set_state(place, "shutting-down").map_err(Fault::internal)?;
            }
        }
        Fault::unless(
            saved.is_empty(),
            "OperationNotPermitted",
            "An instance has termination protection",
        )
    }

    pub(crate) fn describe_attribute(&self, query: &Query) -> Answer {
        Fault::unless(
            query.required("Attribute")? == "disableApiTermination",
            "InvalidParameterValue",
            "The stand-in knows one attribute",
        )?;
        Ok(element("disableApiTermination", text("value", self.instance(query)?.is_protected)))
    }

    pub(crate) fn modify_attribute(&mut self, query: &Query) -> Result<(), Fault> {
        let (place, groups) =
            (self.place_of(query.required("InstanceId")?)?, query.list("GroupId"));
        groups.iter().try_for_each(|id| self.find(Kind::Group, id).map(drop))?;
        let instance = &mut self.instances[place];
        match (
            query.get("InstanceType.Value"),
            query.get("DisableApiTermination.Value"),
            groups.is_empty(),
        ) {
            (Some(name), None, true) => {
                memory(name)?;
                Fault::unless(
                    instance.state == "stopped",
                    WRONG_STATE,
                    "The instance is not stopped",
                )?;
                Fault::unless(
                    architecture(name) == architecture(&instance.instance_type),
                    "InvalidParameterCombination",
                    "The type has another processor",
                )?;
                instance.instance_type = name.to_owned();
            }
            (None, Some(flag), true) if !instance.is_spot() => {
                instance.is_protected = flag == "true"
            }
            (None, None, false) => {
                instance.groups = groups.into_iter().map(str::to_owned).collect()
            }
            _ => {
                return Err(Fault::new(
                    "InvalidParameterCombination",
                    "A call changes one attribute that the instance can have",
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn associate_profile(&mut self, query: &Query) -> Result<(), Fault> {
        let id = self.settled_instance(query, WRONG_STATE)?.id.clone();
        Fault::unless(
            self.with(Kind::Profile, "instanceId", &id).is_none(),
            "IncorrectState",
            "The instance has a profile",
        )?;
        self.add(
            Kind::Profile,
            [
                ("instanceId", &*id),
                ("name", query.required("IamInstanceProfile.Name")?),
                ("state", "associated"),
            ],
            Tags::new(),
        );
        Ok(())
    }

    pub(crate) fn describe_interfaces(&self, query: &Query) -> Answer {
        let (filters, mut items) = (query.filters()?, Vec::new());
        for it in self.instances.iter().filter(|it| it.state != "terminated") {
            let fields: Vec<_> = it
                .groups
                .iter()
                .map(|id| ("group-id", &**id))
                .chain([("group-id", ""), ("subnet-id", &it.subnet)])
                .collect();
            if filters.admit(&Tags::new(), &fields)? {
                items.push(
                    text("networkInterfaceId", format!("en{}", it.id))
                        + &element("attachment", text("instanceId", &it.id)),
                );
            }
        }
        Ok(set("networkInterfaceSet", items))
    }

    pub(crate) fn console_output(&self, query: &Query) -> Answer {
        let instance = self.instance(query)?;
        let output = match &instance.container {
            Some(container) => {
                container.shell("cat /var/log/cloud-init-output.log").unwrap_or_default()
            }
            None => "this instance is only a record, and boots nothing".to_owned(),
        };
        Ok(text("instanceId", &instance.id) + &text("output", BASE64_STANDARD.encode(output)))
    }
}
