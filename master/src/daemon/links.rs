//! The accepted nodes that are connected now.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quinn::Connection;
use saltern_common::wire::{Progress, Reply, Request};
use saltern_common::{Hash, NodeId, frame};
use saltern_compile::Origin;
use tokio::sync::broadcast;
use tokio::time::Instant;

use crate::control::{NodeResult, Status};

pub type Contents = Arc<HashMap<Hash, Origin>>;

pub struct Link {
    pub node: NodeId,
    pub fingerprint: Hash,
    pub connection: Connection,
    /// Applies take turns, in the order in which they came.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    /// What the catalogs under way on the node name. It may fetch nothing else.
    grants: Mutex<Vec<Contents>>,
}

/// Why a request has no answer of the kind that was wanted.
pub struct NoAnswer(pub Status, pub String);

impl<T: Default> From<NoAnswer> for NodeResult<T> {
    fn from(NoAnswer(status, why): NoAnswer) -> Self {
        Self::bare(status, why)
    }
}

impl NoAnswer {
    pub fn offline() -> Self {
        Self(Status::Offline, "it is not connected".to_owned())
    }

    pub fn unexpected() -> Self {
        Self(Status::Failed, "the minion answered another question".to_owned())
    }
}

impl From<anyhow::Error> for NoAnswer {
    fn from(error: anyhow::Error) -> Self {
        Self(Status::Failed, format!("{error:#}"))
    }
}

/// Runs when it is dropped.
pub struct Cleanup<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Cleanup<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Link {
    pub fn granted(&self, hash: Hash) -> Option<Origin> {
        self.grants.lock().iter().find_map(|contents| contents.get(&hash).cloned())
    }

    pub fn grant(&self, contents: Contents) -> Cleanup<impl FnMut()> {
        self.grants.lock().push(contents.clone());
        Cleanup(move || self.grants.lock().retain(|other| !Arc::ptr_eq(other, &contents)))
    }

    /// The answer comes on the request's own stream, so no node can answer for another.
    pub async fn request(
        &self,
        request: &Request,
        patience: Duration,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Reply, NoAnswer> {
        let exchange = async {
            let (mut send, mut receive) =
                self.connection.open_bi().await.map_err(|_| NoAnswer::offline())?;
            let failed = |error| match (error, request) {
                (frame::Error::Lost(_), Request::Job { .. }) => NoAnswer(
                    Status::Interrupted,
                    "the connection was lost; the job may or may not have finished".to_owned(),
                ),
                (frame::Error::Lost(_), _) => NoAnswer::offline(),
                (other, _) => NoAnswer(Status::Failed, other.to_string()),
            };
            frame::send(&mut send, request).await.map_err(failed)?;
            drop(send);
            loop {
                match frame::receive(&mut receive, frame::LIMIT).await.map_err(failed)? {
                    Reply::Progress(progress) => on_progress(progress),
                    Reply::Failed(why) => return Err(NoAnswer(Status::Failed, why)),
                    reply => return Ok(reply),
                }
            }
        };
        let late = || {
            NoAnswer(
                Status::TimedOut,
                format!("no answer in {}", humantime::format_duration(patience)),
            )
        };
        tokio::time::timeout(patience, exchange).await.map_err(|_| late())?
    }
}

pub struct Links {
    links: Mutex<HashMap<NodeId, Arc<Link>>>,
    /// Connections at the gate, one to a key.
    waiting: Mutex<HashMap<Hash, Connection>>,
    joins: broadcast::Sender<NodeId>,
}

impl Default for Links {
    fn default() -> Self {
        Self {
            links: Mutex::default(),
            waiting: Mutex::default(),
            joins: broadcast::Sender::new(4096),
        }
    }
}

impl Links {
    pub fn get(&self, node: &NodeId) -> Option<Arc<Link>> {
        self.links.lock().get(node).filter(|link| link.connection.close_reason().is_none()).cloned()
    }

    pub fn reach(&self, node: &NodeId) -> Result<Arc<Link>, NoAnswer> {
        self.get(node).ok_or_else(NoAnswer::offline)
    }

    pub fn add(&self, node: NodeId, fingerprint: Hash, connection: Connection) -> Arc<Link> {
        let link = Arc::new(Link {
            node: node.clone(),
            fingerprint,
            connection,
            turn: Default::default(),
            grants: Mutex::default(),
        });
        let old = self.links.lock().insert(node.clone(), link.clone());
        old.iter().for_each(|old| old.connection.close(0u32.into(), b"its key connected again"));
        self.joins.send(node).ok();
        link
    }

    pub fn remove(&self, link: &Arc<Link>) {
        let mut links = self.links.lock();
        if links.get(&link.node).is_some_and(|current| Arc::ptr_eq(current, link)) {
            links.remove(&link.node);
        }
    }

    /// Closes that key's connection, and no other.
    pub fn cut_off(&self, node: &NodeId, fingerprint: Hash) {
        let link = self.get(node).filter(|link| link.fingerprint == fingerprint);
        for connection in link
            .map(|link| link.connection.clone())
            .into_iter()
            .chain(self.waiting.lock().remove(&fingerprint))
        {
            connection.close(0u32.into(), b"its key was withdrawn");
        }
    }

    pub fn note_waiting(
        &self,
        fingerprint: Hash,
        connection: &Connection,
    ) -> Cleanup<impl FnMut() + use<'_>> {
        if let Some(old) = self.waiting.lock().insert(fingerprint, connection.clone()) {
            old.close(0u32.into(), b"its key connected again");
        }
        let id = connection.stable_id();
        Cleanup(move || {
            let mut waiting = self.waiting.lock();
            if waiting.get(&fingerprint).is_some_and(|current| current.stable_id() == id) {
                waiting.remove(&fingerprint);
            }
        })
    }

    pub fn is_waiting(&self, fingerprint: Hash) -> bool {
        self.waiting.lock().contains_key(&fingerprint)
    }

    pub fn joins(&self) -> broadcast::Receiver<NodeId> {
        self.joins.subscribe()
    }

    /// Returns when all of them are connected, or at the deadline.
    pub async fn wait_for(&self, mut nodes: Vec<&NodeId>, deadline: Instant) {
        let mut joins = self.joins();
        while let Some(node) = nodes.last() {
            if self.get(node).is_some() {
                nodes.pop();
            } else if tokio::time::timeout_at(deadline, joins.recv()).await.is_err() {
                return;
            }
        }
    }
}
