//! From the settings to all that should exist.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use saltern_plan::{
    Address, Desired, Instance, Known, Observed, Pins, Pool, Resource, Shape, Slot, Wanted, shape,
};

use crate::groups::{self, rule_address};
use crate::kinds::*;
use crate::settings::Settings;
use crate::site::{OWN, Site, Subnet, Target, ZONES};
use crate::volumes::{gibibytes, parse_size, size_text};
use crate::{Ec2, tags};

struct Wishes<'a> {
    ec2: &'a Ec2,
    site: &'a Site,
    found: &'a Observed,
    instances: HashMap<&'a Slot, &'a Instance>,
    resources: BTreeMap<&'a Address, &'a Resource>,
    desired: Desired,
}

impl Ec2 {
    pub(crate) async fn desire(
        &self,
        found: &Observed,
        known: Known<'_>,
        pins: &mut Pins,
    ) -> Result<Desired> {
        let pools: Vec<_> =
            self.setup.pools.iter().filter(|(_, pool)| !pool.slots.is_empty()).collect();
        if pools.is_empty() {
            return Ok(Desired::default());
        }
        // Of two for one node or one address, the one that was recorded last counts.
        let age: HashMap<_, _> = known
            .instances
            .iter()
            .map(|it| it.id.as_str())
            .chain(known.resources.iter().map(|it| &*it.id))
            .zip(0..)
            .collect();
        let (mut instances, mut resources) = (
            Vec::from_iter(found.instances.iter().filter(|it| it.is_live())),
            Vec::from_iter(&found.resources),
        );
        instances.sort_by_key(|it| age.get(it.id.as_str()));
        resources.sort_by_key(|it| age.get(&*it.id));
        let mut wishes = Wishes {
            ec2: self,
            site: self.site().await?,
            found,
            instances: instances.into_iter().map(|it| (&it.slot, it)).collect(),
            resources: resources.into_iter().map(|it| (&it.address, it)).collect(),
            desired: Desired::default(),
        };
        wishes.add_network();
        let everyone = wishes.add_group(OWN, &self.tag_settings(None));
        let among_nodes = Wanted::new(shape([("ports", groups::ALL)]))
            .referring(GROUP, &everyone)
            .referring("from", &everyone);
        wishes
            .desired
            .resources
            .insert(rule_address(&everyone, groups::ALL, groups::MEMBERS), among_nodes);
        for (name, pool) in pools {
            let choice = pool.settings.image.as_ref().context("the pool has no `image`")?;
            let image = self.image_id(choice, found, pins).await?;
            wishes.add_pool(name, pool, &image, &everyone)?;
        }
        Ok(wishes.desired)
    }

    /// For a pool's things, or for the whole cluster's.
    fn tag_settings(&self, pool: Option<(&str, &Settings)>) -> Shape {
        let cluster = &self.setup.owner.cluster;
        let name = pool.map_or(cluster.clone(), |(pool, _)| format!("{cluster}-{pool}"));
        let mut settings = shape([("tags.Name", name)]);
        settings.extend(tags::as_settings(&pool.map_or(&self.setup.shared, |(_, it)| it).tags));
        settings
    }
}

fn fixed_address(slot: &Slot, pool: &Pool<Settings>, found: &Observed) -> Result<Option<Ipv4Addr>> {
    let home = pool.home(slot, found).and_then(|home| match home {
        IpAddr::V4(home) => Some(home),
        IpAddr::V6(_) => None,
    });
    Ok(pool.settings.private_address(slot)?.or(home))
}

/// Takes off the tags and groups that are no longer wanted, and puts back Saltern's own tags.
fn tidy(wanted: &mut Wanted, found: &Shape) {
    for key in found.keys().filter(|key| !wanted.refers.contains_key(*key)) {
        if key.starts_with("tags.") || key.starts_with("security_groups.") {
            wanted.shape.entry(key.clone()).or_default();
        } else if key == tags::LOST {
            wanted.shape.insert(key.clone(), "restored".to_owned());
        }
    }
}

impl<'a> Wishes<'a> {
    fn add(&mut self, address: Address, mut wanted: Wanted, tags: &Shape) -> Address {
        wanted.shape.extend(tags.clone());
        if let Some(found) = self.resources.get(&address) {
            tidy(&mut wanted, &found.shape);
        }
        self.desired.resources.insert(address.clone(), wanted);
        address
    }

    fn tie(&mut self, kind: &str, name: &str, ends: [&Address; 2]) -> &mut Wanted {
        let wanted =
            ends.iter().fold(Wanted::default(), |wanted, end| wanted.referring(&end.kind, end));
        self.desired.resources.entry(Address::new(kind, name)).or_insert(wanted)
    }

    fn add_network(&mut self) {
        let (site, tags) = (self.site, &self.ec2.tag_settings(None));
        let Target::Own(vpc) = &site.vpc else { return };
        let in_vpc = |settings| Wanted::new(settings).referring(VPC, vpc);
        self.add(vpc.clone(), Wanted::new(shape([("cidr", site.networks[0])])), tags);
        let gateway = self.add(Address::new(GATEWAY, OWN), Wanted::default(), tags);
        let table = self.add(Address::new(ROUTE_TABLE, OWN), in_vpc(Shape::new()), tags);
        self.tie(GATEWAY_ATTACHMENT, OWN, [&gateway, vpc]);
        self.tie(ROUTE, OWN, [&table, &gateway]).uses.push(Address::new(GATEWAY_ATTACHMENT, OWN));
        for Subnet { zone, cidr, .. } in &site.common {
            let settings = shape([("zone", zone.clone()), ("cidr", cidr.to_string())]);
            let subnet = self.add(Address::new(SUBNET, zone), in_vpc(settings), tags);
            self.tie(ROUTE_ASSOCIATION, zone, [&table, &subnet])
                .uses
                .push(Address::new(ROUTE, OWN));
        }
    }

    fn add_group(&mut self, name: &str, tags: &Shape) -> Address {
        self.add(Address::new(GROUP, name), self.site.vpc.put(VPC, Wanted::default()), tags)
    }

    fn add_pool(
        &mut self,
        name: &str,
        pool: &Pool<Settings>,
        image: &str,
        everyone: &Address,
    ) -> Result<()> {
        let (settings, tags) =
            (&pool.settings, self.ec2.tag_settings(Some((name, &pool.settings))));
        let group = self.add_group(&format!("pool.{name}"), &tags);
        for allow in &settings.allow {
            for ports in allow
                .port
                .as_ref()
                .map_or(&pool.ports[..], std::slice::from_ref)
                .iter()
                .map(ToString::to_string)
            {
                let rule = Wanted::new(shape([("ports", &*ports), ("from", allow.from.as_str())]));
                self.desired.resources.insert(
                    rule_address(&group, &ports, allow.from.as_str()),
                    rule.referring(GROUP, &group),
                );
            }
        }

        let mut node = Wanted { unstoppable: settings.spot, ..Wanted::new(tags.clone()) };
        node.shape.extend(settings.shape(image));
        for group in [everyone, &group] {
            node = node.referring(&format!("security_groups.{}", group.name), group);
        }
        if let Some(key) = &settings.public_key {
            let key_pair = self.add(
                self.ec2.key_pair_address(key),
                Wanted::default(),
                &self.ec2.tag_settings(None),
            );
            node.shape.insert("key_name".to_owned(), key_pair.name.clone());
            node.uses.push(key_pair);
        }
        pool.slots.iter().try_for_each(|slot| self.add_node(slot, pool, node.clone(), &tags))
    }

    fn add_node(
        &mut self,
        slot: &Slot,
        pool: &Pool<Settings>,
        mut node: Wanted,
        tags: &Shape,
    ) -> Result<()> {
        let settings = &pool.settings;
        if let Some(subnet) = self.subnet_for(slot, pool)? {
            node = subnet.target.put("subnets", node);
            node.uses
                .extend(self.site.is_own().then(|| Address::new(ROUTE_ASSOCIATION, &subnet.zone)));
            self.add_volumes(slot, pool, &subnet.zone, tags)?;
        }
        let address = fixed_address(slot, pool, self.found)?;
        node.shape.extend(address.map(|it| ("private_addresses".to_owned(), it.to_string())));
        if settings.elastic_ip {
            let address = self.add(Address::new(ELASTIC_IP, slot), Wanted::default(), tags);
            self.tie(IP_ASSOCIATION, &address.name, [&address, &slot.address()]);
        }
        if let Some(Instance { shape: found, .. }) = self.instances.get(slot) {
            tidy(&mut node, found);
            let kept_type =
                found.get("instance_type").filter(|found| settings.types().any(|it| it == *found));
            node.shape.extend(kept_type.map(|it| ("instance_type".to_owned(), it.clone())));
            // These come from other calls, which may not have told.
            node.shape.retain(|key, _| {
                found.contains_key(key)
                    || !["root_volume", "termination_protection"].contains(&&**key)
            });
        }
        self.desired.nodes.insert(slot.clone(), node);
        Ok(())
    }

    /// `None` leaves the choice to EC2, which knows the zones that have the instance's type.
    fn subnet_for(&self, slot: &Slot, pool: &Pool<Settings>) -> Result<Option<&'a Subnet>> {
        let (settings, site) = (&pool.settings, self.site);
        let is_default = settings.subnets.is_empty() && !site.is_own();
        let mut subnets = site.subnets_for(settings);
        if let Some(address) = fixed_address(slot, pool, self.found)? {
            subnets.retain(|it| it.cidr.contains(&address));
            ensure!(
                !subnets.is_empty(),
                "{address}, the private address of {slot}, is in none of its pool's subnets"
            );
        } else if is_default && pool.volumes.is_empty() {
            return Ok(None);
        }
        let mut volumes =
            pool.volumes.iter().filter_map(|it| self.resources.get(&it.address(slot)));
        if let Some(zone) = volumes.find_map(|it| it.shape.get("zone")) {
            subnets.retain(|it| it.zone == *zone);
            ensure!(
                !subnets.is_empty(),
                "{slot} has a volume in {zone}, so it needs a subnet in that zone"
            );
        }
        let current = self.instances.get(slot).and_then(|it| it.shape.get("subnets"));
        let id = |subnet: &'a Subnet| match &subnet.target {
            Target::Id(id) => Some(id),
            Target::Own(address) => self.resources.get(address).map(|it| &it.id),
        };
        let kept = subnets.iter().copied().find(|it| current.is_some() && id(it) == current);
        subnets.truncate(if is_default { ZONES } else { usize::MAX });
        Ok(kept.or_else(|| subnets.get((slot.index as usize - 1) % subnets.len().max(1)).copied()))
    }

    fn add_volumes(
        &mut self,
        slot: &Slot,
        pool: &Pool<Settings>,
        zone: &str,
        tags: &Shape,
    ) -> Result<()> {
        let prefix = Address::new(VOLUME_ATTACHMENT, format!("{slot}."));
        let attached = self
            .resources
            .range::<&Address, _>(&prefix..)
            .take_while(|(it, _)| it.kind == prefix.kind && it.name.starts_with(&prefix.name));
        let attached: HashMap<_, _> = attached
            .filter_map(|(address, it)| {
                Some((address.name.clone(), it.shape.get("device")?.clone()))
            })
            .collect();
        let mut free = ('f'..='z')
            .map(|letter| format!("/dev/sd{letter}"))
            .filter(|name| !attached.values().any(|it| it == name));
        for volume in &pool.volumes {
            let (address, size) = (volume.address(slot), gibibytes(volume.size));
            if let Some(old) = self.resources.get(&address).and_then(|it| it.shape.get("size")) {
                ensure!(
                    parse_size(old)? <= size,
                    "the {address} has {old}, and a volume cannot shrink; raise its `size` again"
                );
            }
            let device = attached.get(&address.name).cloned().or_else(|| free.next());
            let device = device.with_context(|| format!("{slot} has too many volumes"))?;
            self.add(
                address.clone(),
                Wanted::new(shape([("size", size_text(size)), ("zone", zone.to_owned())])),
                tags,
            );
            self.tie(VOLUME_ATTACHMENT, &address.name, [&address, &slot.address()])
                .shape
                .insert("device".to_owned(), device);
        }
        Ok(())
    }
}
