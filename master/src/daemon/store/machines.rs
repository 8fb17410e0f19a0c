use std::collections::HashSet;

use anyhow::{Context, Result};
use saltern_common::{Hash, InstanceId};
use saltern_plan::{Instance, Launch};

use super::{Store, Writer, json, maybe_parsed, seconds, time};

const INTENT_LIFETIME: i64 = 90 * 86_400;

#[derive(Clone, Debug)]
pub struct LaunchRecord {
    pub id: String,
    pub created: u64,
    pub answered: bool,
}

fn put_instance(writer: &Writer, instance: &Instance) -> Result<()> {
    writer.execute(
        "INSERT INTO instances VALUES (?1, ?2, NULL, ?3) ON CONFLICT DO UPDATE SET instance = ?3 WHERE instance != ?3",
        (instance.id.as_str(), seconds(), serde_json::to_string(instance)?),
    )
}

impl Store {
    /// Oldest first.
    pub fn instances(&self) -> Result<Vec<Instance>> {
        self.query("SELECT instance FROM instances ORDER BY rowid", [], |row| json(row, 0))
    }

    /// A node that waits for its next instance is a member still. Its last one comes before all others.
    pub fn instances_and_vacancies(&self) -> Result<Vec<Instance>> {
        let instances = self.instances()?;
        let taken: HashSet<_> = instances.iter().map(|it| &it.slot).collect();
        let mut all: Vec<Instance> =
            self.query("SELECT vacated FROM nodes WHERE vacated IS NOT NULL", [], |row| {
                json(row, 0)
            })?;
        all.retain(|it| !taken.contains(&it.slot));
        all.extend(instances);
        Ok(all)
    }

    /// With the key that has enrolled for it.
    pub fn instance(&self, id: &InstanceId) -> Result<Option<(Instance, Option<Hash>)>> {
        self.first(
            "SELECT instance, enrolled_key FROM instances WHERE id = ?",
            [id.as_str()],
            |row| Ok((json(row, 0)?, maybe_parsed(row, 1)?)),
        )
    }

    pub fn put_instances(&self, instances: &[Instance]) -> Result<()> {
        self.write(|writer| {
            instances.iter().try_for_each(|instance| put_instance(writer, instance))
        })
    }

    pub fn delete_instances(&self, ids: &[InstanceId]) -> Result<()> {
        self.write(|writer| {
            for id in ids {
                writer.execute(
                    "INSERT INTO nodes (id, vacated) SELECT printf('%s-%02d', instance ->> '$.slot.pool', instance ->> '$.slot.index'), instance
                     FROM instances WHERE id = ? ON CONFLICT DO UPDATE SET vacated = excluded.vacated",
                    [id.as_str()],
                )?;
                writer.execute("DELETE FROM instances WHERE id = ?", [id.as_str()])?;
            }
            writer.execute("DELETE FROM launches WHERE request IS NULL AND id NOT IN (SELECT instance ->> 'launch' FROM instances)", [])
        })
    }

    pub fn add_intent(&self, steps: &[String]) -> Result<()> {
        self.write(|writer| {
            writer.execute("DELETE FROM intents WHERE at < ?", [seconds() - INTENT_LIFETIME])?;
            writer.execute(
                "INSERT INTO intents VALUES (?, ?)",
                (seconds(), serde_json::to_string(steps)?),
            )
        })
    }

    pub fn add_launch(&self, launch: &Launch, token: &str) -> Result<()> {
        self.execute(
            "INSERT INTO launches VALUES (?, ?, ?, ?)",
            (&launch.id, Hash::of(token).to_string(), seconds(), serde_json::to_string(launch)?),
        )
    }

    pub fn launch_by_token(&self, token: &str) -> Result<Option<LaunchRecord>> {
        let record = |row: &rusqlite::Row| {
            Ok(LaunchRecord { id: row.get(0)?, created: time(row, 1)?, answered: row.get(2)? })
        };
        self.first(
            "SELECT id, created, request IS NULL FROM launches WHERE token_hash = ?",
            [Hash::of(token).to_string()],
            record,
        )
    }

    /// With the time of each.
    pub fn unanswered_launches(&self) -> Result<Vec<(Launch, u64)>> {
        self.query("SELECT request, created FROM launches WHERE request IS NOT NULL", [], |row| {
            Ok((json(row, 0)?, time(row, 1)?))
        })
    }

    pub fn unanswered_launch(&self, id: &str) -> Result<Launch> {
        let found = self.first(
            "SELECT request FROM launches WHERE id = ? AND request IS NOT NULL",
            [id],
            |row| json(row, 0),
        )?;
        found.with_context(|| format!("the journal has no open launch {id}"))
    }

    pub fn answer_launch(&self, id: &str, instances: &[Instance]) -> Result<()> {
        self.write(|writer| {
            instances.iter().try_for_each(|instance| put_instance(writer, instance))?;
            writer.execute("UPDATE launches SET request = NULL WHERE id = ?", [id])
        })
    }
}
