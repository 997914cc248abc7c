//! Where a repository is, and opening it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::{Invalid, Object, RepositorySpec, RepositoryStatus, S3};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use prost::Message;
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::credentials::Credentials;
use crate::error::{RepositoryError, Result};
use crate::store::Store;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for many chunks at once on a slow line.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_SETTING_BYTES: u64 = 1 << 20;

/// A repository's spec, and the id that it must have.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// An encoded `RepositorySpec`.
    spec: Vec<u8>,
    /// Empty if the repository has never been reached.
    pub(crate) id: String,
}

/// Reads a small file. A named pipe in its place gives no bytes, and does not block.
fn read_setting(what: &'static str, path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path))
        .and_then(|file| file.take(MAX_SETTING_BYTES).read_to_end(&mut bytes))
        .map_err(|error| RepositoryError::Setting(what, error))?;
    Ok(bytes)
}

fn endpoint(s3: &S3) -> Result<Url, Invalid> {
    let refuse = |problem| Invalid::new("spec.s3.endpoint", problem);
    let url = Url::parse(&s3.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or(refuse("must be a URL that begins with https:// or http://"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(refuse("cannot have credentials in it; put them in the credentialsFile"));
    }
    if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
        return Err(refuse("must be only the server; give the bucket and the prefix on their own"));
    }
    Ok(url)
}

impl Location {
    pub fn of(repository: &Object) -> Self {
        Self { spec: repository.spec.clone(), id: repository.status::<RepositoryStatus>().id }
    }

    /// Checks what can be checked of a bucket's settings without reading a file.
    pub fn check(s3: &S3) -> Result<(), Invalid> {
        endpoint(s3)?;
        let is_plain = |text: &str| {
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
                && !text.starts_with('.')
        };
        let rule = "can have only letters, digits, dots, hyphens and underscores";
        for (field, text) in [("spec.s3.bucket", &s3.bucket), ("spec.s3.region", &s3.region)] {
            if !is_plain(text) {
                return Err(Invalid::new(field, rule));
            }
        }
        if !s3.prefix.split('/').all(is_plain) {
            return Err(Invalid::new("spec.s3.prefix", format!("{rule}, and slashes")));
        }
        Ok(())
    }

    fn spec(&self) -> RepositorySpec {
        RepositorySpec::decode(self.spec.as_slice()).unwrap_or_default()
    }

    pub(crate) fn directory(&self) -> Option<PathBuf> {
        Some(self.spec()).filter(|spec| spec.s3.is_none()).map(|spec| spec.path.into())
    }

    pub(crate) fn port(&self) -> Option<u16> {
        endpoint(&self.spec().s3?).ok()?.port_or_known_default()
    }

    /// Reads the credentials and prepares a client, without a request. A request that S3 says to repeat is tried again
    /// up to `retries` times.
    pub(crate) fn open(&self, retries: usize) -> Result<Store> {
        let spec = self.spec();
        let unusable = |error| RepositoryError::Setting("the repository's settings", error);
        let Some(s3) = spec.s3 else {
            let directory = File::open(&spec.path).map_err(|_| RepositoryError::Vanished)?;
            let files = LocalFileSystem::new_with_prefix(&spec.path);
            let files = files.map_err(|error| unusable(error.into()))?.with_fsync(true);
            return Ok(Store::new(Arc::new(files), self, Some(directory), vec![spec.path]));
        };
        let text = read_setting("the file of credentials", &s3.credentials_file)?;
        let text = String::from_utf8(text)
            .map_err(|_| RepositoryError::Credentials("is not UTF-8 text"))?;
        let Credentials { key_id, secret, token } = Credentials::parse(&text)?;
        let url = endpoint(&s3).map_err(|problem| unusable(io::Error::other(problem)))?;
        let is_plain = url.scheme() == "http";
        let mut client = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_no_system_certificates(is_plain || !s3.ca_file.is_empty())
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_timeout(REQUEST_TIMEOUT);
        if !s3.ca_file.is_empty() {
            let authorities =
                Certificate::from_pem_bundle(&read_setting("the caFile", &s3.ca_file)?);
            let authorities = authorities.map_err(|error| unusable(error.into()))?;
            client = authorities.into_iter().fold(client, ClientOptions::with_root_certificate);
        }
        #[expect(
            deprecated,
            reason = "the API's TLS uses ring too, and a second library would be built for this alone"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let origin = url.origin().ascii_serialization();
        let mut builder = AmazonS3Builder::new()
            .with_client_options(client)
            .with_endpoint(&origin)
            .with_bucket_name(&s3.bucket)
            .with_region(&s3.region)
            .with_access_key_id(&key_id)
            .with_secret_access_key(&secret)
            .with_retry(RetryConfig {
                backoff: BackoffConfig { max_backoff: MAX_BACKOFF, ..Default::default() },
                max_retries: retries,
                retry_timeout: RETRY_TIMEOUT,
            });
        if let Some(token) = &token {
            builder = builder.with_token(token);
        }
        let bucket = builder.build().map_err(|error| unusable(error.into()))?;
        let objects = Arc::new(PrefixStore::new(bucket, Path::from(s3.prefix)));
        let host = url.host_str().unwrap_or_default().into();
        let hidden = token.into_iter().chain([secret, key_id, origin, host]).collect();
        Ok(Store::new(objects, self, None, hidden))
    }
}
