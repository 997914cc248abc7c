//! Serves `/metrics` over HTTP. Both the daemon and a standalone backend's exporter process run this code.

mod api;

mod exporter;

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::serve::ListenerExt;
pub use bulkhead_backend_main::exporter::MetricsError;
use bulkhead_backend_main::exporter::spawn_without_signals;
use rustix::net::{Shutdown, shutdown};

pub use self::api::ApiCalls;

pub use self::exporter::{ExporterError, run_exporter};

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The most open connections. A connection beyond that closes the oldest, so that idle clients cannot use up
/// descriptors or keep a scrape out.
const CONNECTIONS: usize = 16;

// The address that `--metrics` listens on. Clap would show a doc comment as help.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct MetricsAddress {
    /// Serve /metrics, to anyone who can connect; a port alone is on loopback [default with no value: 9477]
    #[arg(long = "metrics", value_name = "[IP:]PORT", num_args = 0..=1, default_missing_value = "9477", value_parser = address)]
    pub address: Option<SocketAddr>,
}

fn address(typed: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = |_| {
        typed
            .strip_prefix(':')
            .unwrap_or(typed)
            .parse()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into())
    };
    typed
        .replace("localhost:", "127.0.0.1:")
        .parse()
        .or_else(on_loopback)
        .map_err(|_| "must be a port, or an address and a port such as 127.0.0.1:9477")
}

impl MetricsAddress {
    /// Serves from a thread of this process, one scrape at a time. A backend uses an exporter process instead.
    pub fn serve(
        self,
        scrape: impl Fn() -> String + Send + Sync + 'static,
    ) -> Result<(), MetricsError> {
        let Some(address) = self.address else { return Ok(()) };
        let start = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            tracing::info!("serving metrics on http://{}/metrics", listener.local_addr()?);
            let runtime = new_runtime()?;
            let scrape = Arc::new(move || Some(scrape()));
            spawn_without_signals(move || _ = runtime.block_on(answer(listener, scrape)))
        };
        start().map_err(|error| MetricsError(address, error))
    }
}

fn new_runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()
}

async fn answer(
    listener: TcpListener,
    scrape: Arc<dyn Fn() -> Option<String> + Send + Sync>,
) -> io::Result<()> {
    // Scrapes queue on this lock, so a caller that hangs up while queued leaves no work behind.
    let turn = Arc::new(tokio::sync::Mutex::new(()));
    let get = async move || {
        let turn = turn.lock_owned().await;
        let text = tokio::task::spawn_blocking(move || (scrape(), turn).0).await;
        text.ok()
            .flatten()
            .map(|text| ([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
            .ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    let mut recent = VecDeque::new();
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(move |stream| {
        match stream.as_fd().try_clone_to_owned() {
            Ok(socket) => recent.push_back(socket),
            Err(_) => _ = shutdown(stream, Shutdown::Both),
        }
        let surplus = recent.len().saturating_sub(CONNECTIONS);
        for oldest in recent.drain(..surplus) {
            let _ = shutdown(oldest, Shutdown::Both);
        }
    });
    axum::serve(listener, axum::Router::new().route("/metrics", axum::routing::get(get))).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_that_names_no_host_is_on_loopback() {
        for typed in ["9477", ":9477", "localhost:9477"] {
            assert_eq!(super::address(typed), Ok(([127, 0, 0, 1], 9477).into()));
        }
        assert!(super::address("[::]:1").is_ok() && super::address("0.0.0.0").is_err());
    }
}
