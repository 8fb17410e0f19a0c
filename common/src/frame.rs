//! Messages on a stream: four bytes of length, then JSON.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The most that a peer may send before its key is accepted, and the most that facts may take.
pub const HELLO_LIMIT: usize = 256 << 10;
/// The most for any other message: room for a catalog of 100,000 resources.
pub const LIMIT: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection was lost")]
    Lost(#[from] io::Error),
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message was not understood: {0}")]
    NotUnderstood(serde_json::Error),
}

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<(), Error> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message).map_err(Error::NotUnderstood)?;
    let size = frame.len() - 4;
    if size > LIMIT {
        return Err(Error::TooLarge { size, limit: LIMIT });
    }
    frame[..4].copy_from_slice(&(size as u32).to_be_bytes());
    Ok(stream.write_all(&frame).await?)
}

pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T, Error> {
    let size = stream.read_u32().await? as usize;
    if size > limit {
        return Err(Error::TooLarge { size, limit });
    }
    // Memory grows with the bytes that arrive, never with the length that was claimed.
    let mut body = Vec::with_capacity(size.min(64 << 10));
    if stream.take(size as u64).read_to_end(&mut body).await? < size {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    serde_json::from_slice(&body).map_err(Error::NotUnderstood)
}
