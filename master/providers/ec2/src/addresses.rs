//! Elastic IP addresses.

use anyhow::Result;
use aws_sdk_ec2::types::{DomainType, Filter, ResourceType};
use saltern_plan::{Address, NODE, Shape};

use crate::Ec2;
use crate::call::NOT_FOUND;
use crate::kinds::{ELASTIC_IP, IP_ASSOCIATION, field};
use crate::observe::{Link, Listed};

impl Ec2 {
    pub(crate) async fn list_addresses(&self, filter: Filter) -> Result<Vec<Listed>> {
        let list = || self.client.describe_addresses().filters(filter.clone()).send();
        let found = self.calls.of("DescribeAddresses").send(list).await?;
        let listed = found.addresses().iter().map(|it| {
            let (id, node) = (it.allocation_id(), it.instance_id().filter(|it| !it.is_empty()));
            let link = node.map(|_| {
                Link::new(IP_ASSOCIATION, it.association_id(), [(ELASTIC_IP, id), (NODE, node)])
            });
            Listed {
                links: link.into_iter().collect(),
                ..Listed::new(id, it.tags(), [("address", it.public_ip())])
            }
        });
        Ok(listed.collect())
    }

    pub(crate) async fn allocate_address(
        &self,
        address: &Address,
        shape: &Shape,
    ) -> Result<Option<String>> {
        let tags = self.tagged(ResourceType::ElasticIp, address, shape);
        let request =
            self.client.allocate_address().domain(DomainType::Vpc).tag_specifications(tags);
        Ok(self
            .calls
            .of("AllocateAddress")
            .making()
            .send(|| request.clone().send())
            .await?
            .allocation_id)
    }

    pub(crate) async fn release_address(&self, id: &str) -> Result<bool> {
        let release = || self.client.release_address().allocation_id(id).send();
        self.calls
            .of("ReleaseAddress")
            .waiting_out(&["InvalidIPAddress.InUse"])
            .remove(release)
            .await
    }

    pub(crate) async fn associate_address(&self, shape: &Shape) -> Result<()> {
        let request = self
            .client
            .associate_address()
            .allocation_id(field(shape, ELASTIC_IP)?)
            .instance_id(field(shape, NODE)?)
            .allow_reassociation(false);
        // An instance that is still pending is refused as `InvalidInstanceID`.
        let call = self.calls.of("AssociateAddress").waiting_out(&[
            NOT_FOUND,
            "InvalidInstanceID",
            "IncorrectInstanceState",
        ]);
        self.give_to_node(ELASTIC_IP, shape, call, "Resource.AlreadyAssociated", || {
            request.clone().send()
        })
        .await
    }

    pub(crate) async fn disassociate_address(&self, id: &str) -> Result<bool> {
        self.calls
            .of("DisassociateAddress")
            .remove(|| self.client.disassociate_address().association_id(id).send())
            .await
    }
}
