//! New instances fetch the minion over HTTP, and check its hash. Nothing else is served.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::extract::{self, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use saltern_common::{Hash, durable};
use saltern_compile::cluster::Cluster;
use saltern_plan::MinionDownload;

use super::Master;
use crate::control::Usage;

/// Binds at once, so that a port that is taken is an error at the start.
pub async fn serve(master: Arc<Master>, address: SocketAddr) -> Result<impl Future<Output = ()>> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on TCP {address}"))?;
    let routes = axum::Router::new()
        .route("/minion/{hash}", axum::routing::get(send_minion))
        .with_state(master);
    Ok(async move { axum::serve(listener, routes).await.ok().unwrap_or_default() })
}

async fn send_minion(
    State(master): State<Arc<Master>>,
    extract::Path(hash): extract::Path<Hash>,
) -> Result<impl IntoResponse, StatusCode> {
    let file = tokio::fs::File::open(master.served_minion(hash))
        .await
        .map_err(|_| StatusCode::NOT_FOUND)?;
    let size = file.metadata().await.map_err(|_| StatusCode::NOT_FOUND)?.len();
    Ok((
        [(header::CONTENT_LENGTH, size)],
        Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 64 << 10)),
    ))
}

/// The file of the minion for a processor, once it is seen to be a program for that processor.
pub fn find_minion(cluster: &Cluster, architecture: &str) -> Result<PathBuf> {
    let path = match &cluster.master.minion {
        Some(path) => path.as_path().to_owned(),
        None => std::env::current_exe()?.with_file_name(format!("saltern-minion-{architecture}")),
    };
    let mut header = [0; 20];
    std::fs::File::open(&path)
        .and_then(|mut file| std::io::Read::read_exact(&mut file, &mut header))
        .with_context(|| {
            Usage(format!(
                "new instances need a static minion; build one with packaging/static-minion.sh, \
             or name one with `minion` under [master]. Cannot read {}",
                path.display()
            ))
        })?;
    // The ELF header's magic number and e_machine.
    let built_for = match (&header[..4], u16::from_le_bytes([header[18], header[19]])) {
        (b"\x7fELF", 62) => "x86_64",
        (b"\x7fELF", 183) => "aarch64",
        _ => "something else",
    };
    ensure!(
        built_for == architecture,
        Usage(format!(
            "the image is for {architecture}, and {} is for {built_for}",
            path.display()
        ))
    );
    Ok(path)
}

impl Master {
    fn served_minion(&self, hash: Hash) -> PathBuf {
        self.data_dir.join("minions").join(hash.to_string())
    }

    /// Takes a copy, so that a rebuild cannot change what the hash in the user-data stands for.
    pub(super) fn publish_minion(
        &self,
        cluster: &Cluster,
        file: &Path,
        master_address: &str,
    ) -> Result<MinionDownload> {
        let bytes =
            std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        let sha256 = Hash::of(&bytes);
        if !self.served_minion(sha256).exists() {
            durable::write(&self.served_minion(sha256), bytes)?;
        }
        let url = cluster
            .master
            .minion_url
            .clone()
            .unwrap_or_else(|| format!("http://{master_address}/minion/{sha256}"));
        Ok(MinionDownload { url, sha256 })
    }
}
