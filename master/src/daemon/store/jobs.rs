use std::collections::BTreeMap;

use anyhow::Result;
use saltern_common::{JobId, NodeId};
use serde::Serialize;

use super::{Store, seconds};

const JOB_LIFETIME: i64 = 30 * 86_400;
const MOST_JOBS: i64 = 2000;

impl Store {
    pub fn add_job(&self, id: &JobId, operator: &str, command: &str) -> Result<()> {
        self.write(|writer| {
            writer.execute(
                "DELETE FROM jobs WHERE started < ? OR rowid <= (SELECT max(rowid) FROM jobs) - ?",
                [seconds() - JOB_LIFETIME, MOST_JOBS],
            )?;
            writer.execute(
                "INSERT INTO jobs VALUES (?, ?, ?, ?)",
                (id.as_str(), seconds(), operator, command),
            )
        })
    }

    pub fn add_results(
        &self,
        job: &JobId,
        results: &BTreeMap<NodeId, impl Serialize>,
    ) -> Result<()> {
        let sql = "INSERT INTO results SELECT id, ?2, ?3 FROM jobs WHERE id = ?1";
        self.write(|writer| {
            results.iter().try_for_each(|(node, result)| {
                writer.execute(sql, (job.as_str(), node.as_str(), serde_json::to_string(result)?))
            })
        })
    }
}
