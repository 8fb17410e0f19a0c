//! Finds the master, enrols, and comes back whenever the connection is lost.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use quinn::{Connection, Endpoint};
use saltern_common::wire::{Hello, PROTOCOL_VERSION, Verdict};
use saltern_common::{Hash, InstanceId, NodeId, frame, tls};
use tracing::{info, warn};

use crate::harness::Engine;
use crate::identity::Identity;
use crate::jobs::Jobs;
use crate::{Host, facts};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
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
}

/// Says goodbye however the session ends, so that the master knows at once.
struct Session(Connection);

impl Drop for Session {
    fn drop(&mut self) {
        self.0.close(0u32.into(), b"the minion left");
    }
}

impl Minion {
    pub fn open(
        masters: Vec<String>,
        master_fingerprint: Hash,
        wanted_id: NodeId,
        host: Host,
    ) -> Result<Self> {
        let (identity, session) = (Identity::open(&host.data_dir)?, Hash::random());
        let (token, instance, endpoint) = Default::default();
        Ok(Self {
            masters,
            master_fingerprint,
            wanted_id,
            token,
            instance,
            endpoint,
            identity,
            jobs: Jobs::open(Engine::new(host))?,
            session,
        })
    }

    pub async fn stay_connected(&self) {
        info!("this minion's key is {}", self.identity.fingerprint());
        let mut pause = SHORTEST_PAUSE;
        let mut last_complaint = String::new();
        loop {
            let error = match self.dial_any().await {
                Ok(session) => {
                    let since = Instant::now();
                    let Err(error) = self.serve(&session.0).await;
                    if since.elapsed() > LONGEST_PAUSE {
                        (pause, last_complaint) = (SHORTEST_PAUSE, String::new());
                    }
                    error
                }
                Err(error) => error,
            };
            let complaint = format!("{error:#}");
            if complaint != last_complaint {
                warn!("{complaint}; trying again");
                last_complaint = complaint;
            }
            // Jitter keeps a fleet from coming back all at once.
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Names are resolved anew at each try, since the master may have moved.
    async fn dial_any(&self) -> Result<Session> {
        let mut failures = Vec::new();
        for master in &self.masters {
            match tokio::net::lookup_host(master).await {
                Err(error) => failures.push(format!("cannot resolve {master}: {error}")),
                Ok(addresses) => {
                    for address in addresses {
                        match self.dial(address).await {
                            Ok(session) => return Ok(session),
                            Err(error) => {
                                failures.push(format!("cannot connect to {address}: {error:#}"))
                            }
                        }
                    }
                }
            }
        }
        Err(anyhow!(failures.join("; ")))
    }

    async fn dial(&self, master: SocketAddr) -> Result<Session> {
        let local: IpAddr = match (&self.jobs.engine.host.sandbox, master) {
            (Some(sandbox), _) => sandbox.address,
            (None, SocketAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            (None, SocketAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let certificate = self.identity.certificate()?;
        let config = tls::minion_config(self.master_fingerprint, certificate, &self.identity.key)?;
        let endpoint =
            self.endpoint.clone().map_or_else(|| Endpoint::client((local, 0).into()), Ok)?;
        let connecting = endpoint.connect_with(config, master, tls::MASTER_NAME)?;
        let connected = tokio::time::timeout(DIAL_TIMEOUT, connecting).await;
        Ok(Session(connected.ok().context("no answer; is the master up, and UDP open to it?")??))
    }

    async fn serve(&self, connection: &Connection) -> Result<std::convert::Infallible> {
        self.enrol(connection).await?;
        loop {
            let streams = connection.accept_bi().await.context("the master is gone")?;
            tokio::spawn(self.jobs.clone().answer(connection.clone(), streams));
        }
    }

    async fn enrol(&self, connection: &Connection) -> Result<()> {
        let host = &self.jobs.engine.host;
        let hello = Hello {
            protocol: PROTOCOL_VERSION,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            wanted_id: self.wanted_id.clone(),
            session: self.session,
            kept_jobs: self.jobs.kept()?,
            token: self.token.clone(),
            instance: self.instance.clone(),
            // A broken file of facts must not lock the operator out. An apply will report it.
            facts: facts::gather(host).unwrap_or_default(),
        };
        let (mut send, mut receive) = connection.open_bi().await?;
        frame::send(&mut send, &hello).await?;
        loop {
            match frame::receive(&mut receive, frame::HELLO_LIMIT).await? {
                Verdict::Accepted { id, certificate } => {
                    if let Some(Err(error)) =
                        certificate.map(|der| self.identity.keep_certificate(&der.0))
                    {
                        warn!("{error:#}");
                    }
                    info!("connected to {} as {id}", connection.remote_address());
                    return Ok(());
                }
                Verdict::Pending { id } => {
                    info!("pending: on the master, run `saltern key accept {id}`")
                }
                Verdict::TryAgain { reason } => bail!(reason),
                Verdict::Refused { reason } => bail!("the master refused this minion: {reason}"),
            }
        }
    }
}
