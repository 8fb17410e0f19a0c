//! QUIC with Saltern's TLS and transport settings, and nothing on top.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use quinn::Connection;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use saltern_common::tls;
use tokio::task::JoinSet;

async fn echo(connection: Connection) -> Result<()> {
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        send.write_all(&receive.read_to_end(64).await?).await?;
    }
}

async fn ask(connection: Connection) -> Result<()> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(b"ping").await?;
    drop(send);
    Ok(receive.read_to_end(64).await.map(drop)?)
}

/// The best of five, since one lost packet would flatter whatever is held against it.
pub async fn round_trip(count: u32) -> Result<Duration> {
    let (mut params, key) =
        (CertificateParams::default(), KeyPair::generate_for(tls::KEY_ALGORITHM)?);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority =
        CertifiedIssuer::self_signed(params, KeyPair::generate_for(tls::KEY_ALGORITHM)?)?;
    let certificate = CertificateParams::default().signed_by(&key, &authority)?.der().clone();
    let server = tls::master_config(vec![certificate.clone(), authority.der().clone()], &key)?;
    let client = tls::minion_config(tls::fingerprint(authority.der())?, certificate, &key)?;
    let server = crate::endpoint(Ipv4Addr::LOCALHOST.into(), Some(server))?;

    let mut connections = Vec::new();
    for endpoint in crate::endpoints(count)? {
        let connecting =
            endpoint.connect_with(client.clone(), server.local_addr()?, tls::MASTER_NAME)?;
        tokio::spawn(async move { echo(connecting.await?).await });
        connections.push(server.accept().await.context("the endpoint has closed")?.await?);
    }
    let mut times = Vec::new();
    for _ in 0..5 {
        let start = Instant::now();
        JoinSet::from_iter(connections.iter().cloned().map(ask))
            .join_all()
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        times.push(start.elapsed());
    }
    times.into_iter().min().context("nothing was timed")
}
