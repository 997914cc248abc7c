//! Who is calling, and what they may reach. Every RPC resolves the names of its objects through [`Caller`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bulkhead_host::locked;
use bulkhead_proto::kind_rule::Tenants;
use bulkhead_proto::{
    CredentialSpec, DEFAULT_NAMESPACE, Key, Kind, Object, Reference, Resource, quoted, timestamp,
    without_paths,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Status};

use super::error::invalid;
use crate::daemon::context::Daemon;
use crate::daemon::pki;
use crate::daemon::store::{StoreState, Stored};

const CALLS_PER_SECOND: f64 = 100.0;
const BURST: f64 = 200.0;
const OPEN_CALLS: usize = 32;

/// The authenticated sender of a call.
#[derive(Clone)]
pub enum Caller {
    Operator,
    Tenant {
        namespace: String,
        credential: Key,
        imports: Arc<Semaphore>,
        _open_call: Arc<OwnedSemaphorePermit>,
    },
}

/// Whether a call reads objects or changes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessMode {
    Read,
    Write,
}

struct NamespaceLimits {
    tokens: f64,
    counted_at: Instant,
    open_calls: Arc<Semaphore>,
    imports: Arc<Semaphore>,
}

/// The limits on each namespace's calls.
#[derive(Default)]
pub struct CallLimits(Mutex<HashMap<String, NamespaceLimits>>);

impl CallLimits {
    /// Authenticates a call and applies its namespace's limits. The operator is whoever can open
    /// the daemon's socket file.
    pub fn admit<T>(&self, daemon: &Daemon, request: &Request<T>) -> Result<Caller, Status> {
        if request.extensions().get::<UdsConnectInfo>().is_some() {
            return Ok(Caller::Operator);
        }
        let (name, digest) = request
            .peer_certs()
            .and_then(|chain| Some(pki::fingerprint(chain.first()?)))
            .ok_or_else(revoked)?;
        let credential = Key::new(Kind::Credential, "", &name);
        let spec = daemon
            .store
            .read(|state| valid_credential(state, &credential))
            .filter(|spec| spec.sha256 == digest);
        let namespace = spec.ok_or_else(revoked)?.namespace;

        let mut by_namespace = locked(&self.0);
        let fresh = || NamespaceLimits {
            tokens: BURST,
            counted_at: Instant::now(),
            open_calls: Arc::new(Semaphore::new(OPEN_CALLS)),
            imports: Arc::new(Semaphore::new(1)),
        };
        let limits = by_namespace.entry(namespace.clone()).or_insert_with(fresh);
        let elapsed = std::mem::replace(&mut limits.counted_at, Instant::now()).elapsed();
        limits.tokens = (limits.tokens + elapsed.as_secs_f64() * CALLS_PER_SECOND).min(BURST);
        if limits.tokens < 1.0 {
            return Err(Status::resource_exhausted(format!(
                "a namespace can make {CALLS_PER_SECOND} calls a second"
            )));
        }
        limits.tokens -= 1.0;
        let permit = Arc::clone(&limits.open_calls).try_acquire_owned();
        let permit = permit.map_err(|_| {
            Status::resource_exhausted(format!("a namespace can have {OPEN_CALLS} calls open"))
        })?;
        Ok(Caller::Tenant {
            namespace,
            credential,
            imports: Arc::clone(&limits.imports),
            _open_call: Arc::new(permit),
        })
    }
}

fn valid_credential(state: &StoreState, key: &Key) -> Option<CredentialSpec> {
    let spec: CredentialSpec =
        state.get(key).filter(|credential| !credential.is_being_deleted())?.spec();
    (spec.expires > timestamp()).then_some(spec)
}

pub fn revoked() -> Status {
    Status::unauthenticated("these credentials have been revoked, or have expired")
}

impl Caller {
    pub fn is_operator(&self) -> bool {
        matches!(self, Self::Operator)
    }

    pub fn is_valid(&self, state: &StoreState) -> bool {
        match self {
            Self::Operator => true,
            Self::Tenant { credential, .. } => valid_credential(state, credential).is_some(),
        }
    }

    /// Takes a tenant's permit to import. Each import costs a thread and an image job, so a namespace may run only one
    /// import at a time.
    pub fn import_permit(&self) -> Result<Option<SemaphorePermit<'_>>, Status> {
        let Self::Tenant { imports, .. } = self else { return Ok(None) };
        let busy = |_| Status::resource_exhausted("a namespace imports one image at a time");
        imports.try_acquire().map(Some).map_err(busy)
    }

    pub fn require_operator(&self, action: &str) -> Result<(), Status> {
        self.is_operator()
            .then_some(())
            .ok_or_else(|| Status::permission_denied(format!("only the operator may {action}")))
    }

    pub fn kind(&self, typed: &str, access: AccessMode) -> Result<Kind, Status> {
        let kind = Kind::find(typed).map_err(invalid)?;
        match (kind.rule().tenants(), access) {
            (Tenants::Write, _) | (Tenants::Read, AccessMode::Read) => Ok(kind),
            (_, AccessMode::Read) => {
                self.require_operator(&format!("see {}", kind.rule().plural)).map(|()| kind)
            }
            (_, AccessMode::Write) => {
                self.require_operator(&format!("change {}", kind.rule().plural)).map(|()| kind)
            }
        }
    }

    /// The namespace that a call is limited to. None means all namespaces, which only the operator may ask for.
    pub fn scope(&self, typed: &str) -> Result<Option<String>, Status> {
        match self {
            Self::Operator => Ok(Some(typed.to_owned()).filter(|typed| !typed.is_empty())),
            Self::Tenant { namespace, .. } if typed.is_empty() || typed == namespace => {
                Ok(Some(namespace.clone()))
            }
            Self::Tenant { namespace, .. } => Err(Status::permission_denied(format!(
                "these credentials are for the namespace {namespace}, not {}",
                quoted(typed)
            ))),
        }
    }

    pub fn key(&self, reference: Option<&Reference>, access: AccessMode) -> Result<Key, Status> {
        let reference =
            reference.ok_or_else(|| Status::invalid_argument("the request names no object"))?;
        let kind = self.kind(&reference.kind, access)?;
        let scope = self.scope(if kind == Kind::Namespace {
            &reference.name
        } else {
            &reference.namespace
        })?;
        Ok(Key::new(kind, scope.as_deref().unwrap_or(DEFAULT_NAMESPACE), &reference.name))
    }

    pub fn key_of_kind(
        &self,
        reference: Option<&Reference>,
        kind: Kind,
        access: AccessMode,
    ) -> Result<Key, Status> {
        let key = self.key(reference, access)?;
        if key.kind == kind {
            Ok(key)
        } else {
            Err(Status::invalid_argument(format!("the call needs a {kind}")))
        }
    }

    /// Hides other tenants' Namespace objects, which are host-wide and so not covered by `scope`.
    pub fn may_see(&self, key: &Key) -> bool {
        key.kind != Kind::Namespace || self.scope(&key.name).is_ok()
    }

    pub fn show(&self, object: &Object) -> Resource {
        if self.is_operator() { object.to_resource() } else { object.redacted().to_resource() }
    }

    pub fn view<'a>(&self, stored: &'a Stored) -> &'a [u8] {
        if self.is_operator() { &stored.encoded } else { &stored.redacted }
    }

    /// Removes the host's paths from an error that goes to a tenant.
    pub fn censor(&self, error: Status) -> Status {
        if self.is_operator() {
            error
        } else {
            Status::with_metadata(
                error.code(),
                without_paths(error.message()),
                error.metadata().clone(),
            )
        }
    }
}
