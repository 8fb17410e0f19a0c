//! Reads a program's output, keeps the end of it, and passes it on line by line.

use std::collections::VecDeque;

use saltern_common::values::Bytes;
use saltern_common::wire::{Captured, Stream};
use tokio::io::{AsyncRead, AsyncReadExt};

const CHUNK: usize = 32 << 10;

pub type Listener<'a> = &'a (dyn Fn(Stream, &[u8]) + Sync);

pub struct Capture<'a> {
    stream: Stream,
    limit: usize,
    listener: Option<Listener<'a>>,
    kept: VecDeque<u8>,
    cut: u64,
    /// Held back, so that the master sees a secret in one piece.
    unfinished_line: Vec<u8>,
}

impl<'a> Capture<'a> {
    pub fn new(stream: Stream, limit: usize, listener: Option<Listener<'a>>) -> Self {
        Self { stream, limit, listener, kept: VecDeque::new(), cut: 0, unfinished_line: Vec::new() }
    }

    pub async fn read(&mut self, pipe: Option<impl AsyncRead + Unpin>) {
        let Some(mut pipe) = pipe else { return };
        let mut chunk = vec![0; CHUNK];
        while let Ok(size @ 1..) = pipe.read(&mut chunk).await {
            self.kept.extend(&chunk[..size]);
            let excess = self.kept.len().saturating_sub(self.limit);
            self.kept.drain(..excess);
            self.cut += excess as u64;
            if self.listener.is_some() {
                self.unfinished_line.extend(&chunk[..size]);
                let pending = &self.unfinished_line;
                let line_end = pending.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
                self.pass_on(line_end.unwrap_or(if pending.len() >= CHUNK {
                    pending.len()
                } else {
                    0
                }));
            }
        }
    }

    fn pass_on(&mut self, length: usize) {
        if let Some(listener) = self.listener.filter(|_| length > 0) {
            listener(self.stream, self.unfinished_line.drain(..length).as_slice());
        }
    }

    pub fn finish(mut self) -> Captured {
        self.pass_on(self.unfinished_line.len());
        Captured { bytes: Bytes(self.kept.into()), cut: self.cut }
    }
}
