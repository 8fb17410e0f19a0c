use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use anyhow::Result;
use saltern_common::facts::Facts;
use saltern_common::{Hash, NodeId};
use serde::{Deserialize, Serialize};

use super::{Store, Writer, json, maybe_parsed, parsed, seconds};
use crate::control::{Health, Hold, Labels};

#[derive(Clone, Debug, Default)]
pub struct NodeRecord {
    pub revision: Option<Hash>,
    pub owed: bool,
    pub health: Health,
    /// The last revision whose checks all passed on it.
    pub proven: Option<Hash>,
    pub drain: Option<Drain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drain {
    Begun,
    Ended,
}

fn record(row: &rusqlite::Row) -> Result<(NodeId, NodeRecord)> {
    let health = json::<Option<_>>(row, 3)?.unwrap_or_default();
    Ok((
        parsed(row, 0)?,
        NodeRecord {
            revision: maybe_parsed(row, 1)?,
            owed: row.get(2)?,
            health,
            proven: maybe_parsed(row, 4)?,
            drain: json(row, 5)?,
        },
    ))
}

impl Writer<'_> {
    pub(super) fn set_labels(&self, node: &NodeId, labels: &Labels) -> Result<()> {
        let sql =
            "INSERT INTO nodes (id, labels) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET labels = ?2";
        self.execute(sql, (node.as_str(), serde_json::to_string(labels)?))
    }
}

impl Store {
    pub fn nodes(&self) -> Result<HashMap<NodeId, NodeRecord>> {
        Ok(self
            .query("SELECT id, revision, owed, health, proven, drain FROM nodes", [], record)?
            .into_iter()
            .collect())
    }

    pub fn node(&self, id: &NodeId) -> Result<NodeRecord> {
        Ok(self
            .first(
                "SELECT id, revision, owed, health, proven, drain FROM nodes WHERE id = ?",
                [id.as_str()],
                record,
            )?
            .map(|(_, it)| it)
            .unwrap_or_default())
    }

    pub fn approved_revisions(&self) -> Result<Vec<Hash>> {
        self.query("SELECT DISTINCT revision FROM nodes WHERE revision IS NOT NULL", [], |row| {
            parsed(row, 0)
        })
    }

    /// Where each node last connected from, and its labels.
    pub fn whereabouts(&self) -> Result<HashMap<NodeId, (Option<IpAddr>, Labels)>> {
        let row = |row: &rusqlite::Row| {
            Ok((
                parsed(row, 0)?,
                (maybe_parsed(row, 1)?, json::<Option<_>>(row, 2)?.unwrap_or_default()),
            ))
        };
        Ok(self.query("SELECT id, address, labels FROM nodes", [], row)?.into_iter().collect())
    }

    pub fn set_labels(&self, labels: &BTreeMap<NodeId, Labels>) -> Result<()> {
        self.write(|writer| {
            labels.iter().try_for_each(|(node, labels)| writer.set_labels(node, labels))
        })
    }

    pub fn facts(&self, id: &NodeId) -> Result<Option<Facts>> {
        Ok(self
            .first("SELECT facts FROM nodes WHERE id = ?", [id.as_str()], |row| json(row, 0))?
            .flatten())
    }

    /// Writes nothing if nothing is new.
    pub fn saw(&self, id: &NodeId, address: IpAddr, facts: &Facts) -> Result<()> {
        self.note(
            "INSERT INTO nodes (id, address, facts) VALUES (?1, ?2, ?3)
             ON CONFLICT DO UPDATE SET address = ?2, facts = ?3 WHERE address IS NOT ?2 OR facts IS NOT ?3",
            (id.as_str(), address.to_string(), serde_json::to_string(facts)?),
        )
    }

    /// The node owes the revision until a run of it has come to an end there.
    pub fn approve(&self, ids: &[&NodeId], revision: Hash) -> Result<()> {
        let sql = "INSERT INTO nodes (id, revision, owed) VALUES (?1, ?2, 1) ON CONFLICT DO UPDATE SET revision = ?2, owed = 1 WHERE revision IS NOT ?2";
        self.write(|writer| {
            ids.iter().try_for_each(|id| writer.execute(sql, (id.as_str(), revision.to_string())))
        })
    }

    /// They are to have their approved revision applied again.
    pub fn owe(&self, ids: &[NodeId]) -> Result<()> {
        self.write(|writer| {
            ids.iter().try_for_each(|id| {
                writer.execute("UPDATE nodes SET owed = 1 WHERE id = ?", [id.as_str()])
            })
        })
    }

    /// They are members no more.
    pub fn forget_nodes(&self, ids: &[String]) -> Result<()> {
        self.write(|writer| {
            ids.iter().try_for_each(|id| writer.execute("DELETE FROM nodes WHERE id = ?", [id]))
        })
    }

    pub fn set_drain(&self, id: &NodeId, drain: Option<Drain>) -> Result<()> {
        self.execute(
            "UPDATE nodes SET drain = ? WHERE id = ?",
            (drain.map(|it| serde_json::to_string(&it)).transpose()?, id.as_str()),
        )
    }

    pub fn holds(&self) -> Result<BTreeMap<NodeId, Hold>> {
        let sql = "SELECT id, hold FROM nodes WHERE hold IS NOT NULL AND coalesce(hold ->> 'until' > ?, TRUE)";
        Ok(self
            .query(sql, [seconds()], |row| Ok((parsed(row, 0)?, json(row, 1)?)))?
            .into_iter()
            .collect())
    }

    /// The nodes whose holds ran out after the one time, and by the other.
    pub fn holds_ended(&self, since: u64, now: u64) -> Result<Vec<NodeId>> {
        let sql = "SELECT id FROM nodes WHERE hold ->> 'until' > ? AND hold ->> 'until' <= ?";
        self.query(sql, [since as i64, now as i64], |row| parsed(row, 0))
    }

    pub fn set_hold(&self, ids: &[NodeId], hold: Option<&Hold>) -> Result<()> {
        let sql =
            "INSERT INTO nodes (id, hold) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET hold = ?2";
        let hold = hold.map(serde_json::to_string).transpose()?;
        self.write(|writer| ids.iter().try_for_each(|id| writer.execute(sql, (id.as_str(), &hold))))
    }

    /// Goes back to the revision that the node had, and leaves nothing owed.
    pub fn withdraw_approval(
        &self,
        id: &NodeId,
        revision: Hash,
        earlier: Option<Hash>,
        health: &Health,
    ) -> Result<()> {
        self.execute(
            "UPDATE nodes SET revision = ?3, owed = 0, health = ?4 WHERE id = ?1 AND revision = ?2",
            (
                id.as_str(),
                revision.to_string(),
                earlier.map(|hash| hash.to_string()),
                serde_json::to_string(health)?,
            ),
        )
    }

    pub fn declared(&self, id: &NodeId) -> Result<Vec<String>> {
        Ok(self
            .first("SELECT resources FROM nodes WHERE id = ?", [id.as_str()], |row| {
                json::<Option<_>>(row, 0)
            })?
            .flatten()
            .unwrap_or_default())
    }

    /// With `resources`, the revision was applied, and not only looked at.
    pub fn set_health(
        &self,
        id: &NodeId,
        revision: Hash,
        health: &Health,
        resources: Option<&[&str]>,
    ) -> Result<()> {
        self.note(
            "UPDATE nodes SET health = ?3, resources = coalesce(?4, resources), owed = owed AND ?4 IS NULL,
                 proven = iif(?4 IS NOT NULL AND json_array_length(?3, '$.failed') = 0, ?2, proven) WHERE id = ?1 AND revision = ?2",
            (id.as_str(), revision.to_string(), serde_json::to_string(health)?, resources.map(serde_json::to_string).transpose()?),
        )
    }

    pub fn pool_revision(&self, pool: &str) -> Result<Option<Hash>> {
        Ok(self
            .first("SELECT revision FROM pools WHERE name = ?", [pool], |row| maybe_parsed(row, 0))?
            .flatten())
    }

    pub fn set_pool_revision(&self, pool: &str, revision: Hash) -> Result<()> {
        let sql = "INSERT INTO pools VALUES (?1, ?2, NULL) ON CONFLICT DO UPDATE SET revision = ?2 WHERE revision IS NOT ?2";
        self.execute(sql, (pool, revision.to_string()))
    }

    pub fn pool_machines(&self, pool: &str) -> Result<Option<Hash>> {
        Ok(self
            .first("SELECT machines FROM pools WHERE name = ?", [pool], |row| maybe_parsed(row, 0))?
            .flatten())
    }

    pub fn set_pool_machines(&self, pool: &str, revision: Hash) -> Result<()> {
        let sql = "INSERT INTO pools VALUES (?1, ?2, ?2) ON CONFLICT DO UPDATE SET revision = ?2, machines = ?2";
        self.execute(sql, (pool, revision.to_string()))
    }
}
