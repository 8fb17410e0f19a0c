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
    let length =
        u32::try_from(size).map_err(|_| Error::TooLarge { size, limit: u32::MAX as usize })?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
    }

    fn framed(messages: &[String]) -> Vec<u8> {
        let mut bytes = Vec::new();
        messages.iter().for_each(|message| block_on(send(&mut bytes, message)).unwrap());
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4510), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn messages_arrive_whole_wherever_the_stream_is_split(messages: Vec<String>, at: prop::sample::Index) {
            let bytes = framed(&messages);
            let (first, second) = bytes.split_at(at.index(bytes.len() + 1));
            let mut stream = first.chain(second);
            for message in messages {
                prop_assert_eq!(block_on(receive::<String>(&mut stream, LIMIT)).unwrap(), message);
            }
        }

        #[test]
        fn a_frame_that_is_cut_short_is_never_a_message(message: String, at: prop::sample::Index) {
            let bytes = framed(&[message]);
            let received = block_on(receive::<String>(&mut &bytes[..at.index(bytes.len())], LIMIT));
            prop_assert!(matches!(received, Err(Error::Lost(_))));
        }

        #[test]
        fn no_more_is_read_than_the_length_and_the_limit_allow(size in 0..200u32, rest: Vec<u8>, limit in 0..200usize) {
            let bytes = [&size.to_be_bytes()[..], &rest].concat();
            let mut stream = &bytes[..];
            let received = block_on(receive::<crate::wire::Request>(&mut stream, limit));
            let is_over = size as usize > limit;
            prop_assert_eq!(matches!(received, Err(Error::TooLarge { .. })), is_over);
            prop_assert_eq!(rest.len() - stream.len(), if is_over { 0 } else { rest.len().min(size as usize) });
        }
    }
}
