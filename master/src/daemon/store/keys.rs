use anyhow::Result;
use rusqlite::Row;
use saltern_common::{Hash, NodeId};

use super::{Store, maybe_parsed, parsed, seconds, time};
use crate::control::{Key, KeyState, word};

const MOST_PENDING: i64 = 1000;
/// A minion that is still there asks again.
const PENDING_LIFETIME: i64 = 7 * 86_400;

fn key(row: &Row) -> Result<Key> {
    Ok(Key {
        fingerprint: parsed(row, 0)?,
        id: parsed(row, 1)?,
        state: serde_json::from_value(row.get::<_, String>(2)?.into())?,
        instance: maybe_parsed(row, 3)?,
        source: parsed(row, 4)?,
        first_seen: time(row, 5)?,
    })
}

impl Store {
    pub fn keys(&self) -> Result<Vec<Key>> {
        self.query("SELECT * FROM keys ORDER BY node, first_seen", [], key)
    }

    pub fn key(&self, fingerprint: Hash) -> Result<Option<Key>> {
        self.first("SELECT * FROM keys WHERE fingerprint = ?", [fingerprint.to_string()], key)
    }

    pub fn accepted_key(&self, node: &NodeId) -> Result<Option<Key>> {
        self.first("SELECT * FROM keys WHERE node = ? AND state = 'accepted'", [node.as_str()], key)
    }

    /// Past the limit on pending keys, the address that has the most loses its oldest, so a flood
    /// pushes out only itself.
    pub fn put_keys(&self, keys: &[Key]) -> Result<()> {
        self.write(|writer| {
            for key in keys {
                let (fingerprint, instance) = (key.fingerprint.to_string(), key.instance.as_ref().map(|id| id.as_str()));
                let row = (&fingerprint, key.id.as_str(), word(key.state), instance, key.source.to_string(), key.first_seen as i64);
                writer.execute("INSERT INTO keys VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (fingerprint) DO UPDATE SET node = ?2, state = ?3, instance = ?4", row)?;
                if key.state == KeyState::Accepted {
                    writer.execute("UPDATE instances SET enrolled_key = ? WHERE id = ?", (&fingerprint, instance))?;
                }
            }
            if keys.iter().all(|key| key.state != KeyState::Pending) {
                return Ok(());
            }
            writer.execute("DELETE FROM keys WHERE state = 'pending' AND first_seen < ?", [seconds() - PENDING_LIFETIME])?;
            writer.execute(
                "DELETE FROM keys WHERE (SELECT count(*) FROM keys WHERE state = 'pending') > ? AND rowid = (
                     SELECT min(rowid) FROM keys WHERE state = 'pending' GROUP BY source ORDER BY count(*) DESC, min(rowid) LIMIT 1)",
                [MOST_PENDING],
            )
        })
    }

    /// What is known of a node goes with its key, so that its next owner inherits nothing.
    pub fn delete_keys(&self, keys: &[Key]) -> Result<()> {
        self.write(|writer| {
            keys.iter().try_for_each(|key| {
                writer.execute("DELETE FROM keys WHERE fingerprint = ?", [key.fingerprint.to_string()])?;
                writer.execute("DELETE FROM nodes WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM keys WHERE node = ?1 AND state = 'accepted')", [key.id.as_str()])
            })
        })
    }
}
