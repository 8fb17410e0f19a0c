use anyhow::Result;
use rusqlite::Row;
use saltern_common::{Hash, NodeId};

use super::{Store, Writer, maybe_parsed, parsed, time};
use crate::control::{Key, KeyState, word};

const MOST_PENDING: i64 = 1000;

const RESET: &str = "UPDATE nodes SET (address, facts, revision, owed, resources, health, drain, proven) = (NULL, NULL, NULL, 0, NULL, NULL, NULL, NULL)";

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

impl Writer<'_> {
    pub(super) fn put_key(&self, key: &Key) -> Result<()> {
        let (fingerprint, instance) =
            (key.fingerprint.to_string(), key.instance.as_ref().map(|id| id.as_str()));
        self.execute(
            "INSERT INTO keys VALUES (?1, ?2, ?3, ?4, ?5, ?6)
             ON CONFLICT (fingerprint) DO UPDATE SET node = ?2, state = ?3, instance = ?4",
            (
                &fingerprint,
                key.id.as_str(),
                word(key.state),
                instance,
                key.source.to_string(),
                key.first_seen as i64,
            ),
        )?;
        let enrolled = instance.filter(|_| key.state == KeyState::Accepted);
        self.execute("UPDATE instances SET enrolled_key = ? WHERE id = ?", (&fingerprint, enrolled))
    }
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

    pub fn put_keys(&self, keys: &[Key]) -> Result<()> {
        self.write(|writer| keys.iter().try_for_each(|key| writer.put_key(key)))
    }

    /// Past the limit on pending keys, the address that has the most loses its oldest, so a flood
    /// pushes out only itself. Gives the key that was dropped.
    pub fn bound_pending(&self) -> Result<Option<Hash>> {
        self.first(
            "DELETE FROM keys WHERE (SELECT count(*) FROM keys WHERE state = 'pending') > ?
                 AND rowid = (SELECT min(rowid) FROM keys WHERE state = 'pending'
                              GROUP BY source ORDER BY count(*) DESC, min(rowid) LIMIT 1)
             RETURNING fingerprint",
            [MOST_PENDING],
            |row| parsed(row, 0),
        )
    }

    pub fn expire_pending(&self, seen_before: i64) -> Result<Vec<Hash>> {
        self.query(
            "DELETE FROM keys WHERE state = 'pending' AND first_seen < ? RETURNING fingerprint",
            [seen_before],
            |row| parsed(row, 0),
        )
    }

    pub fn rename_key(&self, key: &Key, id: &NodeId) -> Result<()> {
        self.write(|writer| {
            writer.execute(
                "UPDATE keys SET node = ? WHERE fingerprint = ?",
                [id.as_str(), &key.fingerprint.to_string()],
            )?;
            writer.execute(&format!("{RESET} WHERE id = ?"), [key.id.as_str()])
        })
    }

    /// What is known of a node goes with its key, so that the name's next owner inherits nothing.
    /// Only a pool's node keeps its labels, for its next instance.
    pub fn delete_keys(&self, keys: &[Key]) -> Result<()> {
        let is_unowned = "NOT EXISTS (SELECT 1 FROM keys WHERE node = ?1 AND state = 'accepted')";
        let forget = format!("DELETE FROM nodes WHERE id = ?1 AND {is_unowned}");
        let reset = format!("{RESET} WHERE id = ?1 AND {is_unowned}");
        let stop_waiting = format!(
            "UPDATE targets SET state = 'done', result = json_remove(result, '$.provisional')
             WHERE node = ?1 AND state = 'unheard' AND {is_unowned}"
        );
        self.write(|writer| {
            keys.iter().try_for_each(|key| {
                writer.execute(
                    "DELETE FROM keys WHERE fingerprint = ?",
                    [key.fingerprint.to_string()],
                )?;
                writer.execute(
                    if key.instance.is_some() { &reset } else { &forget },
                    [key.id.as_str()],
                )?;
                writer.execute(&stop_waiting, [key.id.as_str()])
            })
        })
    }
}

#[test]
fn a_pending_key_expires_and_an_accepted_one_does_not() {
    let store = Store::open(":memory:".as_ref()).unwrap();
    let key = |name: &str, state, first_seen| Key {
        id: name.parse().unwrap(),
        state,
        fingerprint: Hash::of(name),
        instance: None,
        source: [10, 0, 0, 1].into(),
        first_seen,
    };
    store
        .put_keys(&[
            key("old", KeyState::Pending, 10),
            key("new", KeyState::Pending, 30),
            key("kept", KeyState::Accepted, 10),
        ])
        .unwrap();
    assert_eq!(store.expire_pending(20).unwrap(), [Hash::of("old")]);
    assert_eq!(store.keys().unwrap().len(), 2);
}
