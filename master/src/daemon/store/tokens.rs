use anyhow::Result;
use saltern_common::Hash;

use super::{Store, json, seconds};
use crate::control::{JoinToken, Key};

impl Store {
    /// Only the token's hash is kept.
    pub fn add_token(&self, secret: &str, token: &JoinToken) -> Result<()> {
        self.execute(
            "INSERT INTO tokens VALUES (?, ?)",
            (Hash::of(secret).to_string(), serde_json::to_string(token)?),
        )
    }

    pub fn token(&self, secret: &str) -> Result<Option<JoinToken>> {
        self.first(
            "SELECT token FROM tokens WHERE hash = ?",
            [Hash::of(secret).to_string()],
            |row| json(row, 0),
        )
    }

    /// Those that can still be used.
    pub fn tokens(&self) -> Result<Vec<JoinToken>> {
        self.query("SELECT token FROM tokens WHERE token ->> 'expires' >= ? AND token ->> 'uses' > 0 ORDER BY rowid", [seconds()], |row| json(row, 0))
    }

    pub fn delete_token(&self, name: &str) -> Result<()> {
        self.execute("DELETE FROM tokens WHERE token ->> 'name' = ?", [name])
    }

    pub fn prune_tokens(&self, expired_before: i64) -> Result<()> {
        self.execute("DELETE FROM tokens WHERE token ->> 'expires' < ?", [expired_before])
    }

    /// The use, the key and the labels are one write.
    pub fn join(&self, token: &JoinToken, key: &Key) -> Result<()> {
        self.write(|writer| {
            writer.execute("UPDATE tokens SET token = json_set(token, '$.uses', token ->> 'uses' - 1) WHERE token ->> 'name' = ?", [&token.name])?;
            writer.put_key(key)?;
            writer.set_labels(&key.id, &token.labels)
        })
    }
}
