//! Prometheus metrics and a health endpoint.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;

use super::store::Setting;
use super::{Master, downloads};
use crate::control::{VERSION, word};

const USUAL_PORT: u16 = 9510;

/// By default it is on loopback, at the usual port, or at any if another master has that.
pub async fn bind(given: Option<SocketAddr>) -> Result<TcpListener> {
    let usual = [USUAL_PORT, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let addresses = given.as_ref().map_or(&usual[..], std::slice::from_ref);
    let listener = TcpListener::bind(addresses).await;
    listener.with_context(|| format!("cannot listen for metrics on {}", addresses[0]))
}

pub async fn serve(master: Arc<Master>, listener: TcpListener) {
    let failed = |error: anyhow::Error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n"));
    let health = async move |State(master): State<Arc<Master>>| {
        master.store.setting::<u16>(Setting::Port).map(|_| "ok\n").map_err(failed)
    };
    let metrics = async move |State(master): State<Arc<Master>>| {
        master
            .metrics()
            .await
            .map(|text| ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text))
            .map_err(failed)
    };
    let routes = axum::Router::new().route("/health", get(health)).route("/metrics", get(metrics));
    downloads::serve_routes(routes.with_state(master), listener).await;
}

fn family(
    name: &str,
    kind: &str,
    help: &str,
    label: &str,
    counts: BTreeMap<String, u64>,
) -> String {
    let samples = counts
        .iter()
        .map(|(value, count)| format!("saltern_{name}{{{label}=\"{value}\"}} {count}\n"));
    format!(
        "# HELP saltern_{name} {help}\n# TYPE saltern_{name} {kind}\n{}",
        samples.collect::<String>()
    )
}

fn tally(words: impl Iterator<Item = String>) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    words.for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

impl Master {
    async fn metrics(self: &Arc<Self>) -> Result<String> {
        let nodes = self.status(&"*".parse().map_err(anyhow::Error::msg)?, false).await?.nodes;
        let families = [
            family(
                "info",
                "gauge",
                "The master's version.",
                "version",
                [(VERSION.to_owned(), 1)].into(),
            ),
            family(
                "nodes",
                "gauge",
                "Nodes, as `status` has them.",
                "status",
                tally(nodes.values().map(|it| word(it.status))),
            ),
            family(
                "keys",
                "gauge",
                "Keys that the master has seen.",
                "state",
                tally(self.store.keys()?.iter().map(|it| word(it.state))),
            ),
            family(
                "events_total",
                "counter",
                "Events since the master started.",
                "event",
                self.event_counts.lock().clone(),
            ),
            family(
                "results_total",
                "counter",
                "Nodes' results since the master started.",
                "status",
                self.result_counts.lock().clone(),
            ),
        ];
        Ok(families.concat())
    }
}
