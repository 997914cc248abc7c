//! A connection to the daemon, as the operator or as a tenant.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use bulkhead_proto::bulkhead_client::BulkheadClient;
use bulkhead_proto::{ListRequest, Object, Resource, Selection};
use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::state_dir::{API_SOCKET, default_state_dir};

/// The name in the daemon's certificate, whatever its address.
pub const SERVER_NAME: &str = "bulkhead";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RATE_LIMIT_RETRIES: u32 = 30;
const RATE_LIMIT_PAUSE: Duration = Duration::from_millis(100);
/// The largest response that is accepted. It fits the answer to the largest apply, with its defaults and statuses.
const MAX_RESPONSE_BYTES: usize = 32 << 20;

/// A client of the daemon's gRPC API.
pub type Api = BulkheadClient<Channel>;

/// Why the daemon could not be reached, or refused a call.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot read the context {}", .0.display())]
    Context(PathBuf, #[source] io::Error),
    #[error("{0:?} is not a server; write unix://PATH or https://HOST:PORT")]
    Server(String),
    #[error(
        "{0} needs credentials; name the file from `bulkhead credentials issue` with --context or BULKHEAD_CONTEXT"
    )]
    NoCredentials(String),
    #[error("cannot reach the daemon at {0} ({1}); is `bulkhead serve` running?")]
    Unreachable(String, String),
    #[error("{}", message_of(.0))]
    Call(Box<tonic::Status>),
}

impl From<tonic::Status> for ClientError {
    fn from(status: tonic::Status) -> Self {
        Self::Call(Box::new(status))
    }
}

/// The innermost cause. The transport's outer errors only repeat each other.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

fn message_of(status: &tonic::Status) -> String {
    match std::error::Error::source(status) {
        Some(cause) => format!("the connection to the daemon failed ({})", root_cause(cause)),
        None => status.message().into(),
    }
}

/// A context file: where the daemon is, and who the user is to it.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Context {
    pub server: String,
    pub namespace: String,
    pub certificate_authority: String,
    pub client_certificate: String,
    pub client_key: String,
}

impl Context {
    /// Reads the named file, or else the user's default context file if there is one.
    pub fn load(named: Option<&Path>) -> Result<Self, ClientError> {
        let config = env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".config")));
        let own =
            config.map(|config| config.join("bulkhead/context.yaml")).filter(|path| path.exists());
        let Some(path) = named.map(PathBuf::from).or(own) else { return Ok(Self::default()) };
        // No snippet in errors, since it could show the private key.
        let parse = |text: String| {
            serde_saphyr::from_str_with_options(
                &text,
                serde_saphyr::options! { with_snippet: false },
            )
            .map_err(io::Error::other)
        };
        fs::read_to_string(&path).and_then(parse).map_err(|error| ClientError::Context(path, error))
    }

    pub fn for_state_dir(dir: &Path) -> Self {
        Self { server: format!("unix://{}", dir.join(API_SOCKET).display()), ..Self::default() }
    }

    pub fn server(&self) -> String {
        if self.server.is_empty() {
            Self::for_state_dir(&default_state_dir()).server
        } else {
            self.server.clone()
        }
    }

    pub async fn channel(&self) -> Result<Channel, ClientError> {
        let server = self.server();
        let unreachable = |error: tonic::transport::Error| {
            ClientError::Unreachable(server.clone(), root_cause(&error))
        };
        let endpoint = Endpoint::from_shared(server.clone())
            .map_err(|_| ClientError::Server(server.clone()))?;
        let endpoint = match server.split_once("://") {
            Some(("unix", _)) => endpoint,
            Some(("https", _)) if self.client_key.is_empty() => {
                return Err(ClientError::NoCredentials(server));
            }
            Some(("https", _)) => {
                let tls = ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(CONNECT_TIMEOUT);
                let tls = tls.ca_certificate(Certificate::from_pem(&self.certificate_authority));
                endpoint
                    .tls_config(
                        tls.identity(Identity::from_pem(
                            &self.client_certificate,
                            &self.client_key,
                        )),
                    )
                    .map_err(unreachable)?
            }
            _ => return Err(ClientError::Server(server)),
        };
        endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(CONNECT_TIMEOUT)
            .connect()
            .await
            .map_err(unreachable)
    }

    pub async fn connect(&self) -> Result<Api, ClientError> {
        Ok(BulkheadClient::new(self.channel().await?).max_decoding_message_size(MAX_RESPONSE_BYTES))
    }
}

/// Converts resources to objects, and leaves out those of a kind that this program is too old to know.
pub fn objects<'a>(
    resources: impl IntoIterator<Item = &'a Resource>,
) -> impl Iterator<Item = Object> {
    resources.into_iter().filter_map(|resource| Object::from_resource(resource).ok())
}

/// Repeats a read while a tenant's rate limit refuses it.
pub async fn paced<T>(
    mut read: impl AsyncFnMut() -> Result<T, tonic::Status>,
) -> Result<T, tonic::Status> {
    for _ in 0..RATE_LIMIT_RETRIES {
        match read().await {
            Err(refusal) if refusal.code() == tonic::Code::ResourceExhausted => {
                tokio::time::sleep(RATE_LIMIT_PAUSE).await
            }
            other => return other,
        }
    }
    read().await
}

/// Lists all pages. Also returns the version from which a watch would miss no change.
pub async fn list_all(
    api: &mut Api,
    selection: &Selection,
) -> Result<(Vec<Object>, u64), ClientError> {
    let (mut all, mut version, mut page_token) = (Vec::new(), None, String::new());
    loop {
        let request = ListRequest { selection: Some(selection.clone()), page_size: 0, page_token };
        let page = paced(async || api.list(request.clone()).await).await?.into_inner();
        all.extend(objects(&page.items));
        let version = *version.get_or_insert(page.resource_version);
        if page.next_page_token.is_empty() {
            return Ok((all, version));
        }
        page_token = page.next_page_token;
    }
}
