//! Minions' connections: the handshake, the gate, and what an accepted node may ask for.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use aws_lc_rs::hmac;
use nix::sys::socket::{setsockopt, sockopt};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use rustls::pki_types::CertificateDer;
use saltern_common::wire::{Ask, Delivery, Hello, PROTOCOL_VERSION, Verdict};
use saltern_common::{Hash, frame, tls};
use saltern_compile::Origin;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Master;
use super::links::Link;
use super::store::Setting;
use crate::control::Listen;

/// Connections that have yet to say who they are. Beyond half of this, addresses must be proved.
const MOST_HANDSHAKES: usize = 512;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const UDP_BUFFER: usize = 8 << 20;

impl Master {
    pub(super) fn bind(&self, listen: Listen) -> Result<Endpoint> {
        let kept_port = self
            .store
            .setting(Setting::Port)?
            .filter(|_| self.store.keys().is_ok_and(|keys| !keys.is_empty()));
        let address = listen
            .address
            .unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, kept_port.unwrap_or(0))));
        let socket =
            UdpSocket::bind(address).with_context(|| format!("cannot listen on UDP {address}"))?;
        if listen.address.is_none() {
            self.store.set(Setting::Port, Some(socket.local_addr()?.port()))?;
        }
        // The kernel grants no more than its own maximum.
        setsockopt(&socket, sockopt::RcvBuf, &UDP_BUFFER)?;
        setsockopt(&socket, sockopt::SndBuf, &UDP_BUFFER)?;

        // With the same keys after a restart, the master can tell each minion at once that its connection is gone.
        let reset_key =
            hmac::Key::new(hmac::HMAC_SHA256, self.authority.derive_key("stateless reset").bytes());
        let id_key = self
            .authority
            .derive_key("connection IDs")
            .bytes()
            .iter()
            .fold(0, |key, byte| key << 8 | u64::from(*byte));
        let mut config = quinn::EndpointConfig::new(Arc::new(reset_key));
        config.cid_generator(move || {
            Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key))
        });
        config.min_reset_interval(Duration::from_micros(20));
        Ok(Endpoint::new(
            config,
            Some(self.authority.server_config()?),
            socket,
            Arc::new(quinn::TokioRuntime),
        )?)
    }

    pub(super) async fn accept_minions(self: Arc<Self>, endpoint: Endpoint) {
        let handshakes = Arc::new(Semaphore::new(MOST_HANDSHAKES));
        while let Some(incoming) = endpoint.accept().await {
            if handshakes.available_permits() < MOST_HANDSHAKES / 2
                && !incoming.remote_address_validated()
            {
                incoming.retry().ok();
                continue;
            }
            let Ok(permit) = handshakes.clone().try_acquire_owned() else {
                incoming.refuse();
                continue;
            };
            let master = self.clone();
            tokio::spawn(async move {
                let source = incoming.remote_address();
                match Box::pin(master.let_in(incoming, permit)).await {
                    Ok(link) => master.serve_node(link).await,
                    Err(error) => tracing::debug!("{source} was not let in: {error:#}"),
                }
            });
        }
    }

    /// Until this returns, nothing reads any stream of the peer's but its first.
    async fn let_in(
        &self,
        incoming: quinn::Incoming,
        permit: OwnedSemaphorePermit,
    ) -> Result<Arc<Link>> {
        let greet = async {
            let connection = incoming.await?;
            let (send, mut receive) = connection.accept_bi().await?;
            let hello: serde_json::Value = frame::receive(&mut receive, frame::HELLO_LIMIT).await?;
            anyhow::Ok((connection, send, hello))
        };
        let (connection, mut send, hello) = tokio::time::timeout(HELLO_TIMEOUT, greet).await??;
        drop(permit);
        if hello["protocol"] != PROTOCOL_VERSION {
            let reason = format!(
                "it speaks protocol {}, and the master {PROTOCOL_VERSION}",
                hello["protocol"]
            );
            return turn_away(send, Verdict::Refused { reason }).await;
        }
        let hello: Hello = serde_json::from_value(hello)?;
        let certificate = certificate_of(&connection)?;
        let _waiting = self.links.note_waiting(tls::fingerprint(&certificate)?, &connection);
        let mut changes = self.keys_changed.subscribe();
        let mut last = None;
        loop {
            let (verdict, link) = self.judge(&connection, &certificate, &hello)?;
            if matches!(verdict, Verdict::Refused { .. } | Verdict::TryAgain { .. }) {
                return turn_away(send, verdict).await;
            }
            if last.as_ref() != Some(&verdict) {
                // If this fails, the connection is closed, and that ends what follows.
                frame::send(&mut send, last.insert(verdict)).await.ok();
            }
            if let Some(link) = link {
                return Ok(link);
            }
            tokio::select! {
                changed = changes.changed() => changed?,
                why = connection.closed() => return Err(why.into()),
            }
        }
    }

    async fn serve_node(self: Arc<Self>, link: Arc<Link>) {
        tracing::info!("{} connected from {}", link.node, link.connection.remote_address());
        tokio::spawn(self.clone().catch_up(link.node.clone()));
        while let Ok(streams) = link.connection.accept_bi().await {
            let (master, link) = (self.clone(), link.clone());
            tokio::spawn(async move {
                if let Err(error) = master.answer(&link, streams).await {
                    tracing::warn!("a request of {}'s failed: {error:#}", link.node);
                }
            });
        }
        self.links.remove(&link);
        tracing::info!("{} disconnected", link.node);
    }

    async fn answer(
        &self,
        link: &Link,
        (send, mut receive): (SendStream, RecvStream),
    ) -> Result<()> {
        let Ask::Fetch(hashes) = frame::receive(&mut receive, frame::HELLO_LIMIT).await?;
        let mut send = tokio::io::BufWriter::with_capacity(64 << 10, send);
        for hash in hashes {
            match self.content_for(link, hash).await {
                Ok((blob, size)) => {
                    frame::send(&mut send, &Delivery::Follows(size)).await?;
                    blob.send(size, &mut send).await?;
                }
                Err(error) => {
                    frame::send(&mut send, &Delivery::Unavailable(format!("{error:#}"))).await?
                }
            }
        }
        Ok(send.flush().await?)
    }

    async fn content_for(
        &self,
        link: &Link,
        hash: Hash,
    ) -> Result<(saltern_common::content::Blob, u64)> {
        let blob = match link
            .granted(hash)
            .context("no catalog under way on this node names that content")?
        {
            Origin::AtHand(blob) => blob,
            Origin::Url(url) => self.blobs.fetch(&url, hash).await?,
        };
        let size = blob.size()?;
        Ok((blob, size))
    }
}

fn certificate_of(connection: &Connection) -> Result<CertificateDer<'static>> {
    let chain = connection
        .peer_identity()
        .and_then(|identity| identity.downcast::<Vec<CertificateDer>>().ok());
    chain.and_then(|chain| chain.into_iter().next()).context("the peer showed no certificate")
}

/// Closing at once could drop the verdict on its way.
async fn turn_away<T>(mut send: SendStream, verdict: Verdict) -> Result<T> {
    frame::send(&mut send, &verdict).await?;
    send.finish()?;
    tokio::time::timeout(Duration::from_secs(2), send.stopped()).await.ok();
    bail!("{verdict:?}")
}
