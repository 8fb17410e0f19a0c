//! Carries out what the gate and the operators decide about keys.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quinn::Connection;
use rustls::pki_types::CertificateDer;
use saltern_common::values::Bytes;
use saltern_common::wire::{Hello, Verdict};
use saltern_common::{Hash, InstanceId, NodeId, tls};
use tokio::time::Instant;

use super::Master;
use super::gate::{self, Case, Claimed, Decision, Token};
use super::links::Link;
use super::revisions::node_of;
use super::store::Store;
use crate::control::{Happening, Key, KeyChange, KeyList, KeyState, now, word};

pub const RETIRING: &str = ".old";

impl Master {
    pub(super) fn judge(
        &self,
        connection: &Connection,
        certificate: &CertificateDer<'_>,
        hello: &Hello,
    ) -> Result<(Verdict, Option<Arc<Link>>)> {
        let (fingerprint, source) =
            (tls::fingerprint(certificate)?, connection.remote_address().ip().to_canonical());
        let certified = self.authority.read(certificate);
        let _gate = self.gate.lock();
        let case = self.case(fingerprint, source, certified.clone(), hello)?;
        let key = |id: &NodeId, instance: Option<&InstanceId>, state| {
            let (source, first_seen) =
                case.key.as_ref().map_or((source, case.now), |key| (key.source, key.first_seen));
            Key {
                id: id.clone(),
                state,
                fingerprint,
                instance: instance.cloned(),
                source,
                first_seen,
            }
        };
        let announce = |key: &Key| {
            self.announce(Happening::new(
                "key",
                Some(&key.id),
                format!("{} from {source} is {}", fingerprint.short(), word(key.state)),
            ))
        };
        let record = |key: Key| match case.key.as_ref() == Some(&key) {
            true => Ok(()),
            false => self.store.put_keys(std::slice::from_ref(&key)).map(|()| announce(&key)),
        };
        let admit = |id: NodeId, instance: Option<InstanceId>| {
            // Facts are refreshed before they matter, so a full disk need not keep a node out.
            self.store
                .saw(&id, source, &hello.facts)
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .ok();
            let is_current = certified
                .is_some_and(|it| it.node == id && it.instance == instance && !it.due_for_renewal);
            let certificate = (!is_current)
                .then(|| self.authority.issue(certificate, &id, instance.as_ref()))
                .transpose()?;
            let link = self.links.add(id.clone(), fingerprint, hello, connection.clone());
            anyhow::Ok((
                Verdict::Accepted {
                    id,
                    certificate: certificate.map(Bytes),
                    bearings: self.bearings()?,
                },
                Some(link),
            ))
        };
        Ok(match gate::decide(&case) {
            Decision::Accept(id, instance) => {
                record(key(&id, instance.as_ref(), KeyState::Accepted))?;
                admit(id, instance)?
            }
            Decision::Join(id, token) => {
                let key = key(&id, None, KeyState::Accepted);
                self.store.join(&token, &key)?;
                announce(&key);
                admit(id, None)?
            }
            Decision::Pend(id, instance) => {
                record(key(&id, instance.as_ref(), KeyState::Pending))?;
                if case.key.is_none()
                    && let Some(dropped) = self.store.bound_pending()?
                {
                    self.links.dismiss(dropped);
                }
                (Verdict::Pending { id }, None)
            }
            Decision::Quarantine(id, instance, first) => {
                let first =
                    self.store.key(first)?.map(|key| Key { state: KeyState::Quarantined, ..key });
                self.withdraw(first.as_slice())?;
                self.store.put_keys(first.as_slice())?;
                record(key(&id, Some(&instance), KeyState::Quarantined))?;
                (
                    Verdict::Refused {
                        reason: "another key has enrolled for its instance; both are quarantined"
                            .to_owned(),
                    },
                    None,
                )
            }
            Decision::TryAgain(reason) => (Verdict::TryAgain { reason: reason.to_owned() }, None),
            Decision::Refuse(reason) => (Verdict::Refused { reason }, None),
        })
    }

    pub(super) fn case(
        &self,
        fingerprint: Hash,
        source: std::net::IpAddr,
        certified: Option<super::authority::Certified>,
        hello: &Hello,
    ) -> Result<Case> {
        let mut case = Case {
            fingerprint,
            source,
            now: now(),
            key: self.store.key(fingerprint)?,
            revoked: self.authority.is_revoked(fingerprint),
            certified: None,
            wanted_id: hello.wanted_id.clone(),
            wanted_id_is_reserved: false,
            wanted_id_is_taken: false,
            claims_an_instance: hello.instance.is_some(),
            token: None,
            enrol_from: Vec::new(),
        };
        if case.key.as_ref().is_some_and(|key| key.state == KeyState::Accepted) {
            return Ok(case);
        }
        if let Some(certified) = certified {
            case.certified =
                self.store.accepted_key(&certified.node)?.is_none().then_some(certified);
        }
        let revision = self.latest_revision()?;
        let cluster = revision.as_ref().map(|revision| revision.project.cluster());
        case.wanted_id_is_reserved =
            cluster.is_some_and(|cluster| cluster.reserves(&hello.wanted_id));
        case.enrol_from =
            cluster.map(|cluster| cluster.master.enrol_from.clone()).unwrap_or_default();
        if let Some(token) = &hello.token {
            case.wanted_id_is_taken = self.store.accepted_key(&hello.wanted_id)?.is_some();
            let found =
                hello.instance.as_ref().map(|id| self.store.instance(id)).transpose()?.flatten();
            let claimed = found.map(|(instance, enrolled_key)| {
                node_of(&instance).map(|node| Claimed { node, instance, enrolled_key })
            });
            case.token = Some(Token {
                launch: self.store.launch_by_token(token)?,
                join: self.store.token(token)?,
                claimed: claimed.transpose()?,
            });
        }
        Ok(case)
    }

    /// Revokes the keys that have had a certificate, and closes the connections of all.
    fn withdraw(&self, keys: &[Key]) -> Result<()> {
        let certified: Vec<_> = keys
            .iter()
            .filter(|key| key.state != KeyState::Pending || key.instance.is_some())
            .map(|key| key.fingerprint)
            .collect();
        self.authority.set_revoked(&certified, true)?;
        keys.iter().for_each(|key| self.links.cut_off(&key.id, key.fingerprint));
        Ok(())
    }

    /// A node's key goes with the node.
    pub(super) fn forget_instances(&self, instances: &[InstanceId]) -> Result<()> {
        self.record_instances(|store| {
            let (gone, mut keys) = (HashSet::<_>::from_iter(instances), store.keys()?);
            keys.retain(|key| {
                key.instance.as_ref().is_some_and(|instance| gone.contains(instance))
            });
            self.withdraw(&keys)?;
            store.delete_keys(&keys)?;
            store.delete_instances(instances)
        })
    }

    /// A node's name is for its newest instance. One that serves on beside that is NAME.old.
    pub(super) fn record_instances(&self, change: impl FnOnce(&Store) -> Result<()>) -> Result<()> {
        let _gate = self.gate.lock();
        change(&self.store)?;
        let instances = self.store.instances()?;
        let slots: HashMap<_, _> = instances.iter().map(|it| (&it.id, &it.slot)).collect();
        let newest: HashMap<_, _> = instances.iter().map(|it| (&it.slot, &it.id)).collect();
        for key in self.store.keys()?.into_iter().filter(|key| key.state == KeyState::Accepted) {
            let Some((id, slot)) = key.instance.as_ref().and_then(|id| slots.get_key_value(id))
            else {
                continue;
            };
            let name =
                if newest[slot] == *id { slot.to_string() } else { format!("{slot}{RETIRING}") };
            if key.id.as_str() != name {
                self.store.rename_key(&key, &name.parse().map_err(anyhow::Error::msg)?)?;
                self.links.cut_off(&key.id, key.fingerprint);
            }
        }
        Ok(())
    }

    pub(super) async fn change_keys(
        &self,
        change: KeyChange,
        fingerprints: &[Hash],
        operator: &str,
    ) -> Result<KeyList> {
        let keys = self.record_change(change, fingerprints)?;
        for key in &keys {
            let detail = format!("{}: {} by {operator}", key.fingerprint.short(), word(change));
            self.announce(Happening::new("key", Some(&key.id), detail));
        }
        // So that the very next command reaches them.
        let at_the_gate = keys
            .iter()
            .filter(|key| change == KeyChange::Accept && self.links.is_waiting(key.fingerprint));
        let at_the_gate = at_the_gate.map(|key| &key.id).collect();
        self.keys_changed.send_replace(());
        self.links.wait_for(at_the_gate, Instant::now() + Duration::from_secs(10)).await;
        Ok(KeyList { keys })
    }

    fn record_change(&self, change: KeyChange, fingerprints: &[Hash]) -> Result<Vec<Key>> {
        let _gate = self.gate.lock();
        let known = |fingerprint: &Hash| {
            self.store
                .key(*fingerprint)?
                .with_context(|| format!("there is no key {}", fingerprint.short()))
        };
        let mut keys = fingerprints.iter().map(known).collect::<Result<Vec<_>>>()?;
        if change == KeyChange::Accept {
            self.check_acceptable(&keys)?;
            keys.iter_mut().for_each(|key| key.state = KeyState::Accepted);
            self.authority.set_revoked(fingerprints, false)?;
        } else {
            self.withdraw(&keys)?;
        }
        if change == KeyChange::Reject {
            keys.iter_mut().for_each(|key| key.state = KeyState::Rejected);
        }
        if change == KeyChange::Delete {
            self.store.delete_keys(&keys)?
        } else {
            self.store.put_keys(&keys)?
        }
        Ok(keys)
    }

    fn check_acceptable(&self, keys: &[Key]) -> Result<()> {
        let (revision, mut names) = (self.latest_revision()?, HashSet::new());
        for Key { id, fingerprint, instance, .. } in keys {
            ensure!(names.insert(id), "several keys ask to be {id}; choose one with --fingerprint");
            if let Some(holder) =
                self.store.accepted_key(id)?.filter(|holder| holder.fingerprint != *fingerprint)
            {
                let old = holder.fingerprint.short();
                anyhow::bail!(
                    "{id} has an accepted key already; if the machine was rebuilt, first run `saltern key delete {id} --fingerprint {old}`"
                );
            }
            let is_reserved =
                revision.as_ref().is_some_and(|revision| revision.project.cluster().reserves(id));
            ensure!(
                instance.is_some() || !is_reserved,
                "the ID {id} is reserved for a pool's node"
            );
        }
        Ok(())
    }
}
