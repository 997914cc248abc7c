//! The API's listeners: a socket file for the operator, and TCP with mutual TLS for tenants.

mod backup;
mod caller;
mod error;
mod export;
mod import;
mod operate;
mod operation;
mod read;
mod report;
mod reservation;
mod rollback;
mod service;
mod snapshot;
mod stream;
mod terminal;
mod write;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::supervisor::notify_ready;
use bulkhead_client::state_dir::API_SOCKET;
use bulkhead_host::program::reap_children;
use bulkhead_proto::DESCRIPTORS;
use bulkhead_proto::bulkhead_server::BulkheadServer;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::block_in_place;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Request;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use self::caller::CallLimits;
use self::service::Api;
use super::context::Daemon;
use super::error::DaemonError;

const MAX_OPERATOR_REQUEST_BYTES: usize = 2 << 20;
/// The largest request from a tenant. It is small, since a decoded request can take hundreds of times its size in
/// memory.
const MAX_TENANT_REQUEST_BYTES: usize = 128 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(30);

async fn routes(api: Api, max_request_bytes: usize) -> Result<Routes, DaemonError> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<BulkheadServer<Api>>().await;
    let reflection = || {
        let descriptors = [DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET].into_iter();
        descriptors.fold(tonic_reflection::server::Builder::configure(), |builder, set| {
            builder.register_encoded_file_descriptor_set(set)
        })
    };
    Ok(Routes::new(BulkheadServer::new(api).max_decoding_message_size(max_request_bytes))
        .add_service(health)
        .add_service(reflection().build_v1().map_err(io::Error::other)?)
        .add_service(reflection().build_v1alpha().map_err(io::Error::other)?))
}

/// Serves until a signal arrives. Calls `when_listening` once every listener is bound.
pub async fn serve(
    daemon: Arc<Daemon>,
    listen: Option<SocketAddr>,
    when_listening: impl FnOnce() -> io::Result<()>,
) -> Result<(), DaemonError> {
    let [mut terminated, mut interrupted, mut child_ended] = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::child())?,
    ];
    let tcp = listen
        .map(|address| {
            TcpIncoming::bind(address)
                .map_err(|error| DaemonError::Listen(address.to_string(), error))
        })
        .transpose()?;
    let tcp_address = tcp.as_ref().map(TcpIncoming::local_addr).transpose()?;
    let api = || Api { daemon: Arc::clone(&daemon), tcp_address };
    // Every call passes this interceptor before its body is decoded, health and reflection calls
    // too.
    let gate = Arc::new(CallLimits::default());
    let holder = Arc::clone(&daemon);
    let gate = InterceptorLayer::new(move |mut request: Request<()>| {
        let caller = block_in_place(|| gate.admit(&holder, &request)).inspect_err(|refusal| {
            holder.api_calls.note("unadmitted", refusal.code(), Duration::ZERO)
        })?;
        request.extensions_mut().insert(caller);
        Ok(request)
    });

    let tenants = match tcp.zip(tcp_address) {
        None => None,
        Some((tcp, address)) => {
            let (certificate, key) = daemon.authority.issue_for_server(address.ip())?;
            let tls = ServerTlsConfig::new()
                .identity(Identity::from_pem(certificate.pem(), key.serialize_pem()))
                .client_ca_root(Certificate::from_pem(&daemon.authority.certificate))
                .timeout(HANDSHAKE_TIMEOUT);
            let server = Server::builder()
                .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
                .http2_keepalive_interval(Some(KEEPALIVE));
            tracing::info!("listening for tenants on https://{address}");
            Some(
                server
                    .tls_config(tls)?
                    .layer(gate.clone())
                    .add_routes(routes(api(), MAX_TENANT_REQUEST_BYTES).await?)
                    .serve_with_incoming(tcp.with_nodelay(Some(true))),
            )
        }
    };
    // Remove any old socket. This daemon holds the state directory's lock, so that socket is a dead daemon's.
    let socket = daemon.layout.root.join(API_SOCKET);
    let _ = std::fs::remove_file(&socket);
    daemon.reserve.make_room();
    let listener = UnixListener::bind(&socket)
        .map_err(|error| DaemonError::Listen(socket.display().to_string(), error))?;
    let operator = Server::builder()
        .layer(gate)
        .add_routes(routes(api(), MAX_OPERATOR_REQUEST_BYTES).await?)
        .serve_with_incoming(UnixListenerStream::new(listener));

    when_listening()?;
    tracing::info!("listening for the operator on unix://{}", socket.display());
    notify_ready();
    tokio::spawn(async move {
        while child_ended.recv().await.is_some() {
            block_in_place(reap_children);
        }
    });
    let ended = tokio::select! {
        ended = operator => ended,
        Some(ended) = async { Some(tenants?.await) } => ended,
        _ = terminated.recv() => Ok(()),
        _ = interrupted.recv() => Ok(()),
    };
    let _ = std::fs::remove_file(socket);
    Ok(ended?)
}
