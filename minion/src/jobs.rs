//! Answers the master's requests. A job that has started goes on even if its stream is lost.

use std::sync::Arc;

use anyhow::{Result, bail};
use quinn::{Connection, RecvStream, SendStream};
use saltern_common::content::{self, Blob};
use saltern_common::wire::{Ask, Delivery, Progress, Reply, Request, Task};
use saltern_common::{Hash, frame};
use tokio::sync::mpsc;

use crate::facts;
use crate::harness::{Engine, Source, Spool};
use crate::process::Process;

/// Progress beyond this is dropped while the master is slow to read; the final reply has it all.
const PROGRESS_QUEUE: usize = 1024;
/// Hashes in one request, so that the master can keep its limit on a minion's messages low.
const FETCH_BATCH: usize = 3000;

pub async fn answer(
    engine: Arc<Engine>,
    connection: Connection,
    (mut send, mut receive): (SendStream, RecvStream),
) {
    let reply = match frame::receive(&mut receive, frame::LIMIT).await {
        Ok(request) => carry_out(engine, connection, request, &mut send).await,
        Err(frame::Error::NotUnderstood(why)) => Err(anyhow::anyhow!(
            "this minion, version {}, is too old for the request and did none of it: {why}",
            env!("CARGO_PKG_VERSION")
        )),
        Err(error) => Err(error.into()),
    };
    let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
    if let Err(error) = frame::send(&mut send, &reply).await {
        tracing::warn!("cannot reply to the master: {error}");
    }
}

async fn carry_out(
    engine: Arc<Engine>,
    connection: Connection,
    request: Request,
    send: &mut SendStream,
) -> Result<Reply> {
    match request {
        Request::Ping => Ok(Reply::Pong),
        Request::Facts => {
            let facts = tokio::task::spawn_blocking(move || facts::gather(&engine.host)).await??;
            Ok(Reply::Facts(facts.into()))
        }
        Request::Job { task: Task::Run(run), .. } => {
            let process = Process::new(&engine.host, run.command.argv()).timeout(run.timeout);
            Ok(Reply::Ran(process.output().await?))
        }
        Request::Job { task: Task::Apply { catalog, phase }, .. } => {
            let (reporter, mut progress) = mpsc::channel(PROGRESS_QUEUE);
            let work = tokio::task::spawn_blocking(move || {
                let report = |progress: Progress| drop(reporter.try_send(progress));
                engine.run(&catalog, phase, &FromMaster(connection), &report)
            });
            while let Some(progress) = progress.recv().await {
                frame::send(send, &Reply::Progress(progress)).await.ok();
            }
            Ok(Reply::Applied(work.await??))
        }
    }
}

struct FromMaster(Connection);

impl Source for FromMaster {
    fn fetch(&self, hashes: &[Hash], spool: &mut Spool) -> Result<()> {
        let fetch = async {
            for batch in hashes.chunks(FETCH_BATCH) {
                self.fetch_batch(batch, spool).await?;
            }
            Ok(())
        };
        tokio::runtime::Handle::current().block_on(fetch)
    }
}

impl FromMaster {
    async fn fetch_batch(&self, hashes: &[Hash], spool: &mut Spool) -> Result<()> {
        let (mut send, receive) = self.0.open_bi().await?;
        frame::send(&mut send, &Ask::Fetch(hashes.to_vec())).await?;
        let mut receive = tokio::io::BufReader::with_capacity(64 << 10, receive);
        for &hash in hashes {
            let blob = match frame::receive(&mut receive, frame::HELLO_LIMIT).await {
                Ok(Delivery::Unavailable(why)) => Err(why),
                Ok(Delivery::Follows(size)) if spool.claim_memory(size) => Ok(Blob::Memory(
                    content::receive(&mut receive, hash, size, Vec::new()).await?.into(),
                )),
                Ok(Delivery::Follows(size)) => {
                    let path = spool.folder()?.join(hash.to_string());
                    content::receive(&mut receive, hash, size, std::fs::File::create(&path)?)
                        .await?;
                    Ok(Blob::File(path))
                }
                Err(error) => bail!("cannot fetch content from the master: {error}"),
            };
            spool.put(hash, blob);
        }
        Ok(())
    }
}
