//! What is not a node: the provider's resources, and custom ones.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use saltern_plan::{Address, Resource};

use super::{Setting, Store, Writer, json, seconds, time};
use crate::control::word;
use crate::daemon::customs::Record;

/// Longer than any listing lags.
const TOMBSTONE_LIFETIME: i64 = 86_400;

fn put_resource(writer: &Writer, resource: &Resource) -> Result<()> {
    writer.execute(
        "INSERT INTO resources VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET resource = ?3 WHERE resource IS NOT ?3",
        (&resource.id, seconds(), serde_json::to_string(resource)?),
    )
}

impl Store {
    /// Oldest first.
    pub fn resources(&self) -> Result<Vec<Resource>> {
        self.query(
            "SELECT resource FROM resources WHERE resource IS NOT NULL ORDER BY rowid",
            [],
            |row| json(row, 0),
        )
    }

    /// With the time of each.
    pub fn deleted_resources(&self) -> Result<Vec<(String, u64)>> {
        self.query("SELECT id, recorded FROM resources WHERE resource IS NULL", [], |row| {
            Ok((row.get(0)?, time(row, 1)?))
        })
    }

    /// When each instance and resource was first recorded.
    pub fn recording_times(&self) -> Result<HashMap<String, u64>> {
        let sql = "SELECT id, recorded FROM instances UNION ALL SELECT id, recorded FROM resources";
        Ok(self.query(sql, [], |row| Ok((row.get(0)?, time(row, 1)?)))?.into_iter().collect())
    }

    pub fn recording_time(&self, id: &str) -> Result<Option<u64>> {
        self.first("SELECT recorded FROM resources WHERE id = ?", [id], |row| time(row, 0))
    }

    pub fn delete_resource(&self, id: &str, remember: bool) -> Result<()> {
        self.write(|writer| {
            writer.execute("DELETE FROM resources WHERE id = ?", [id])?;
            writer.execute(
                "INSERT INTO resources SELECT ?, ?, NULL WHERE ?",
                (id, seconds(), remember),
            )
        })
    }

    pub fn add_creation(&self, address: &Address) -> Result<()> {
        self.execute(
            "INSERT OR REPLACE INTO creations VALUES (?, ?)",
            (serde_json::to_string(address)?, seconds()),
        )
    }

    pub fn answer_creation(&self, address: &Address, made: Option<&Resource>) -> Result<()> {
        self.write(|writer| {
            made.into_iter().try_for_each(|resource| put_resource(writer, resource))?;
            writer.execute(
                "DELETE FROM creations WHERE address = ?",
                [serde_json::to_string(address)?],
            )
        })
    }

    /// With the time of each.
    pub fn unanswered_creations(&self) -> Result<Vec<(Address, u64)>> {
        self.query("SELECT address, at FROM creations", [], |row| {
            Ok((json(row, 0)?, time(row, 1)?))
        })
    }

    /// A plan has found `resources`, among all those whose IDs are `present`. That settles every call that
    /// was interrupted, but for the `open` launches.
    pub fn reconcile(
        &self,
        resources: &[Resource],
        present: &HashSet<String>,
        open: &[String],
    ) -> Result<()> {
        self.write(|writer| {
            writer.execute(
                "DELETE FROM resources WHERE iif(resource IS NULL, recorded < ?, id NOT IN (SELECT value FROM json_each(?)))",
                (seconds() - TOMBSTONE_LIFETIME, serde_json::to_string(present)?),
            )?;
            resources.iter().try_for_each(|resource| put_resource(writer, resource))?;
            writer.execute("DELETE FROM creations", [])?;
            writer.execute(
                "UPDATE launches SET request = NULL WHERE request IS NOT NULL AND id NOT IN (SELECT value FROM json_each(?))",
                [serde_json::to_string(open)?],
            )
        })
    }

    /// With nothing left, the cluster is free to take another name, provider or image.
    pub fn forget_empty_cluster(&self) -> Result<()> {
        self.execute(
            "DELETE FROM settings WHERE name IN (?, ?) AND NOT EXISTS (SELECT 1 FROM instances
                 UNION ALL SELECT 1 FROM resources WHERE resource IS NOT NULL UNION ALL SELECT 1 FROM customs)",
            [word(Setting::Deployment), word(Setting::Pins)],
        )
    }

    /// Oldest first.
    pub fn customs(&self) -> Result<Vec<(String, Record)>> {
        self.query("SELECT name, record FROM customs ORDER BY rowid", [], |row| {
            Ok((row.get(0)?, json(row, 1)?))
        })
    }

    pub fn custom(&self, name: &str) -> Result<Option<Record>> {
        self.first("SELECT record FROM customs WHERE name = ?", [name], |row| json(row, 0))
    }

    pub fn put_custom(&self, name: &str, record: &Record) -> Result<()> {
        let sql = "INSERT INTO customs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2 WHERE record != ?2";
        self.execute(sql, (name, serde_json::to_string(record)?))
    }

    pub fn delete_custom(&self, name: &str) -> Result<()> {
        self.execute("DELETE FROM customs WHERE name = ?", [name])
    }
}
