//! What has been applied, and the rollouts that are under way.

use anyhow::Result;
use saltern_common::{Hash, JobId};

use super::{Store, json, parsed, seconds, time};
use crate::control::Applying;
use crate::daemon::configure::Unfinished;

const LONGEST_HISTORY: i64 = 200;

impl Store {
    /// Newest first.
    pub fn history(&self) -> Result<Vec<Applying>> {
        self.query(
            "SELECT revision, at, operator, command, ok FROM history ORDER BY number DESC",
            [],
            |row| {
                Ok(Applying {
                    revision: parsed(row, 0)?,
                    time: time(row, 1)?,
                    operator: row.get(2)?,
                    command: row.get(3)?,
                    ok: row.get(4)?,
                })
            },
        )
    }

    /// The same again, with the same outcome, is not worth an entry.
    pub fn add_history(
        &self,
        revision: Hash,
        operator: &str,
        command: &str,
        ok: bool,
    ) -> Result<()> {
        self.write(|writer| {
            writer.execute(
                "INSERT INTO history (revision, at, operator, command, ok) SELECT ?1, ?2, ?3, ?4, ?5 WHERE NOT EXISTS
                 (SELECT 1 FROM history WHERE number = (SELECT max(number) FROM history) AND (revision, command, ok) = (?1, ?4, ?5))",
                (revision.to_string(), seconds(), operator, command, ok),
            )?;
            writer.execute("DELETE FROM history WHERE number <= (SELECT max(number) FROM history) - ?", [LONGEST_HISTORY])
        })
    }

    pub fn rollouts(&self) -> Result<Vec<(JobId, Unfinished)>> {
        self.query("SELECT job, rollout FROM rollouts ORDER BY job", [], |row| {
            Ok((parsed(row, 0)?, json(row, 1)?))
        })
    }

    /// It takes the place of the one that it goes on with.
    pub fn add_rollout(&self, job: &JobId, rollout: &Unfinished) -> Result<()> {
        self.write(|writer| {
            let rollout = serde_json::to_string(rollout)?;
            writer.execute("DELETE FROM rollouts WHERE rollout = ?", [&rollout])?;
            writer.execute("INSERT INTO rollouts VALUES (?, ?)", [job.as_str(), &rollout])
        })
    }

    pub fn end_rollout(&self, job: &JobId) -> Result<()> {
        self.execute("DELETE FROM rollouts WHERE job = ?", [job.as_str()])
    }

    /// Nothing that was under way is taken up again, and nothing is healed.
    pub fn abandon_cluster(&self) -> Result<()> {
        self.write(|writer| {
            ["DELETE FROM rollouts", "DELETE FROM pools"]
                .iter()
                .try_for_each(|sql| writer.execute(sql, []))
        })
    }
}
