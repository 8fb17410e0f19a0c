//! The HTTP client, for downloads and health checks.

use std::io::{ErrorKind, Read};
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Trusts the system's certificates and follows the usual proxy variables.
pub fn client() -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crate::tls::provider())
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("saltern/", env!("CARGO_PKG_VERSION")))
}

pub(crate) fn download(url: &str) -> Result<impl Read + use<>, ureq::Error> {
    let agent = client()
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(60)))
        .timeout_recv_body(Some(Duration::from_secs(3600)))
        .build()
        .new_agent();
    Ok(agent.get(url).call()?.into_body().into_reader())
}

/// Whether a failed download is worth another try.
pub(crate) fn may_pass(error: &anyhow::Error) -> bool {
    let cut = |error: &std::io::Error| {
        matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
    };
    match error.downcast_ref() {
        Some(ureq::Error::StatusCode(status)) => *status == 429 || *status >= 500,
        Some(ureq::Error::Timeout(_)) => true,
        Some(ureq::Error::Io(error)) => cut(error),
        _ => error.downcast_ref().is_some_and(cut),
    }
}

/// A URL without its user, password and query, which may be credentials.
pub fn shown(url: &str) -> String {
    let url = url.split('?').next().unwrap_or(url);
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    let host_end = rest.find('/').unwrap_or(rest.len());
    let host_start = rest[..host_end].rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[host_start..])
}

#[test]
fn a_shown_url_has_no_credentials() {
    assert_eq!(shown("https://me:pw@host/a@b?token=1"), "https://host/a@b");
}
