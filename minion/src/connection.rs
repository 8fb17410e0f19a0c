//! Finds the master, enrols, and comes back whenever the connection is lost.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use quinn::{Connection, Endpoint};
use saltern_common::wire::{Bearings, Finding, Hello, Verdict};
use saltern_common::{Hash, InstanceId, NodeId, durable, frame, tls};
use tracing::{info, warn};

use crate::dial::{Dialler, Session};
use crate::harness::Engine;
use crate::identity::Identity;
use crate::jobs::Jobs;
use crate::{Host, facts};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Minion {
    masters: Vec<String>,
    master_fingerprint: Hash,
    wanted_id: NodeId,
    pub token: Option<String>,
    pub instance: Option<InstanceId>,
    /// Without one, each connection gets its own.
    pub endpoint: Option<Endpoint>,
    identity: Identity,
    pub(crate) jobs: Arc<Jobs>,
    session: Hash,
    bearings: Mutex<Bearings>,
    /// The address that last answered.
    favourite: Mutex<String>,
}

fn bearings_file(host: &Host) -> PathBuf {
    host.data_dir.join("bearings.json")
}

impl Minion {
    pub fn open(
        masters: Vec<String>,
        master_fingerprint: Hash,
        wanted_id: NodeId,
        host: Host,
    ) -> Result<Self> {
        let (identity, session) = (Identity::open(&host.data_dir)?, Hash::random());
        let bearings = Mutex::new(durable::read_json(&bearings_file(&host))?.unwrap_or_default());
        let ((token, instance, endpoint, favourite), jobs) =
            (Default::default(), Jobs::open(Engine::new(host))?);
        Ok(Self {
            masters,
            master_fingerprint,
            wanted_id,
            token,
            instance,
            endpoint,
            identity,
            jobs,
            session,
            bearings,
            favourite,
        })
    }

    pub async fn stay_connected(&self) {
        loop {
            let (session, since) = (self.connect().await, Instant::now());
            while let Ok(streams) = session.0.accept_bi().await {
                tokio::spawn(self.jobs.clone().answer(session.0.clone(), streams));
            }
            warn!(
                "the master is gone: {}; trying again",
                session.0.close_reason().map(|why| why.to_string()).unwrap_or_default()
            );
            pause(if since.elapsed() > Duration::from_secs(1) {
                SHORTEST_PAUSE
            } else {
                Duration::from_secs(1)
            })
            .await;
        }
    }

    /// Returns when the master has let it in.
    pub(crate) async fn connect(&self) -> Session {
        let (mut wait, mut last_complaint) = (SHORTEST_PAUSE, String::new());
        loop {
            let attempt = async {
                let session = self.dial_any().await?;
                self.enrol(&session.0).await.map(|()| session)
            };
            let complaint = match Box::pin(attempt).await {
                Ok(session) => return session,
                Err(error) => format!("{error:#}"),
            };
            if complaint != last_complaint {
                warn!("{complaint}; trying again");
                last_complaint = complaint;
            }
            pause(wait).await;
            wait = (wait * 2).min(LONGEST_PAUSE);
        }
    }

    /// Those in its own settings stay, so that a wrong list from the master cannot strand it.
    fn addresses(&self) -> Vec<String> {
        let (mut all, favourite) = (self.bearings.lock().masters.clone(), self.favourite.lock());
        all.extend(Vec::from_iter(self.masters.iter().filter(|it| !all.contains(it)).cloned()));
        all.sort_by_key(|it| *it != *favourite);
        all
    }

    fn dialler(&self, is_thorough: bool) -> Result<Dialler> {
        let config = tls::minion_config(
            self.master_fingerprint,
            self.identity.certificate()?,
            &self.identity.key,
        )?;
        let local = self.jobs.engine.host.sandbox.as_ref().map(|it| it.address);
        Ok(Dialler { config, endpoint: self.endpoint.clone(), local, is_thorough })
    }

    async fn dial_any(&self) -> Result<Session> {
        let (dialler, mut failures) = (self.dialler(false)?, Vec::new());
        for master in self.addresses() {
            match dialler.dial(&master).await {
                Ok(session) => {
                    *self.favourite.lock() = master;
                    return Ok(session);
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!(failures.join("; "))
    }

    fn hello(&self) -> Hello {
        let (token, instance, generation) =
            (self.token.clone(), self.instance.clone(), self.bearings.lock().generation);
        Hello { token, instance, generation, ..Hello::new(self.wanted_id.clone(), self.session) }
    }

    async fn enrol(&self, connection: &Connection) -> Result<()> {
        // A broken file of facts must not lock the operator out. An apply will report it.
        let facts = facts::gather(&self.jobs.engine.host).unwrap_or_default();
        let (mut send, mut receive) = connection.open_bi().await?;
        frame::send(&mut send, &Hello { kept_jobs: self.jobs.kept()?, facts, ..self.hello() })
            .await?;
        loop {
            match frame::receive(&mut receive, frame::HELLO_LIMIT).await? {
                Verdict::Accepted { id, certificate, bearings } => {
                    let kept =
                        certificate.map_or(Ok(()), |der| self.identity.keep_certificate(&der.0));
                    kept.and(self.keep_bearings(bearings))
                        .inspect_err(|error| warn!("{error:#}"))
                        .ok();
                    info!("connected to {} as {id}", connection.remote_address());
                    return Ok(());
                }
                Verdict::Pending { id } => info!(
                    "pending, with the key {}: on the master, run `saltern key accept {id}`",
                    self.identity.fingerprint()
                ),
                Verdict::TryAgain { reason } => bail!(reason),
                Verdict::Refused { reason } => bail!("the master refused this minion: {reason}"),
            }
        }
    }

    fn keep_bearings(&self, new: Bearings) -> Result<()> {
        let mut bearings = self.bearings.lock();
        if *bearings == new {
            return Ok(());
        }
        *bearings = new;
        durable::write_json(&bearings_file(&self.jobs.engine.host), &*bearings)
            .context("cannot keep the master's addresses")
    }

    /// It leaves a minion that is running here undisturbed.
    pub(crate) async fn diagnose(&self) -> Result<Vec<Finding>> {
        let (dialler, mut findings) = (self.dialler(true)?, Vec::new());
        for master in self.addresses() {
            match dialler.probe(&master, self.hello()).await {
                Ok(diagnosis) => {
                    findings.push(Finding::good(format!(
                        "{master} answers, and is the master with this fingerprint"
                    )));
                    findings.extend([
                        diagnosis.standing,
                        Finding::of_clock("this machine", diagnosis.skew),
                    ]);
                }
                Err(error) => findings.push(Finding::bad(format!("{error:#}"))),
            }
        }
        Ok(findings)
    }
}

/// Jitter keeps a fleet from coming back all at once.
async fn pause(longest: Duration) {
    tokio::time::sleep(longest.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
}
