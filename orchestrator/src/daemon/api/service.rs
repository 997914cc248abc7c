//! The gRPC service, which hands each authenticated call to its handler.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::bulkhead_server::Bulkhead;
use bulkhead_proto::*;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::caller::{AccessMode, Caller, revoked};
use super::error::failed;
use super::export::SnapshotExport;
use super::operation::Cancellation;
use super::read::{self, Watcher};
use super::stream::ResponseSender;
use super::terminal::{self, Log};
use super::{backup, import, operate, rollback, snapshot, write};
use crate::daemon::context::Daemon;

const STREAM_DEPTH: usize = 16;
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon an open stream notices that its credentials have expired. Revocation wakes it at once.
const EXPIRY_CHECK: Duration = Duration::from_secs(60);

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

/// The implementation of the gRPC service.
pub struct Api {
    pub daemon: Arc<Daemon>,
    pub tcp_address: Option<SocketAddr>,
}

impl Api {
    /// Runs a handler, records its duration and censors its error. The handler may block on the
    /// disk or on a backend.
    fn handle<T, U>(
        &self,
        method: &'static str,
        request: Request<T>,
        handler: impl FnOnce(&Daemon, &Caller, T) -> Result<U, Status>,
    ) -> Result<(Caller, U), Status> {
        block_in_place(|| {
            let caller = request.extensions().get::<Caller>().cloned().ok_or_else(revoked)?;
            let began = Instant::now();
            let answer = handler(&self.daemon, &caller, request.into_inner());
            self.daemon.api_calls.note(
                method,
                answer.as_ref().map_or_else(Status::code, |_| Code::Ok),
                began.elapsed(),
            );
            let answer = answer.map_err(|error| caller.censor(error))?;
            Ok((caller, answer))
        })
    }

    /// For a handler that may take long, and that should end when its caller goes away.
    async fn handle_cancellably<T: Send + 'static, U: Send + 'static>(
        &self,
        method: &'static str,
        request: Request<T>,
        handler: fn(&Arc<Daemon>, &Caller, T, &Cancellation) -> Result<U, Status>,
    ) -> Result<(Caller, U), Status> {
        let caller = request.extensions().get::<Caller>().cloned().ok_or_else(revoked)?;
        let (cancellation, _guard) = Cancellation::new();
        let api = Self { daemon: Arc::clone(&self.daemon), ..*self };
        let handling = spawn_blocking(move || {
            api.handle(method, request, |_, caller, request| {
                handler(&api.daemon, caller, request, &cancellation)
            })
        });
        tokio::select! {
            () = credentials_end(&self.daemon, &caller) => Err(revoked()),
            handled = handling => handled.map_err(failed)?,
        }
    }

    fn unary<T, U>(
        &self,
        method: &'static str,
        request: Request<T>,
        handler: impl FnOnce(&Daemon, &Caller, T) -> Result<U, Status>,
    ) -> Answer<U> {
        Ok(Response::new(self.handle(method, request, handler)?.1))
    }

    /// Runs a producer until it ends, the caller hangs up, or the caller's credentials lapse.
    fn stream<T: Send + 'static, F>(
        &self,
        caller: Caller,
        producer: impl FnOnce(Arc<Daemon>, ResponseSender<T>) -> F,
    ) -> Answer<Stream<T>>
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let ((sender, receiver), daemon) = (mpsc::channel(STREAM_DEPTH), Arc::clone(&self.daemon));
        let producing = producer(Arc::clone(&daemon), ResponseSender(sender.clone()));
        tokio::spawn(async move {
            let ended = tokio::select! {
                biased;
                () = sender.closed() => Ok(()),
                () = credentials_end(&daemon, &caller) => Err(revoked()),
                ended = producing => ended,
            };
            // Release the call's slot in its namespace's limit now. The send below blocks if the caller does not read.
            drop(caller);
            if let Err(error) = ended {
                let _ = sender.send(Err(error)).await;
            }
        });
        Ok(Response::new(receiver.into()))
    }
}

async fn credentials_end(daemon: &Daemon, caller: &Caller) {
    if caller.is_operator() {
        return std::future::pending().await;
    }
    let mut revisions = daemon.store.subscribe();
    while block_in_place(|| daemon.store.read(|state| caller.is_valid(state))) {
        let _ = tokio::time::timeout(EXPIRY_CHECK, revisions.changed()).await;
    }
}

#[tonic::async_trait]
impl Bulkhead for Api {
    type WatchStream = Stream<WatchEvent>;
    type LogsStream = Stream<Output>;
    type ConsoleStream = Stream<Output>;
    type ExportStream = Stream<Piece>;
    type VerifyStream = Stream<Verification>;
    type ImportWithProgressStream = Stream<ImportProgress>;

    async fn get(&self, request: Request<Reference>) -> Answer<Resource> {
        self.unary("Get", request, |daemon, caller, reference| {
            let key = caller.key(Some(&reference), AccessMode::Read)?;
            daemon
                .store
                .read(|state| read::find(state, caller, &key))
                .map(|object| caller.show(&object))
        })
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<EncodedPage> {
        self.unary("List", request, read::list)
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Answer<ApplyResponse> {
        self.unary("Apply", request, write::apply)
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Answer<DeleteResponse> {
        self.unary("Delete", request, write::delete)
    }

    async fn cancel_deletion(&self, request: Request<DeleteRequest>) -> Answer<DeleteResponse> {
        self.unary("CancelDeletion", request, write::cancel_deletion)
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Answer<Self::WatchStream> {
        let (caller, watcher) = self.handle("Watch", request, Watcher::new)?;
        self.stream(caller, |daemon, responses| watcher.run(daemon, responses))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Answer<Self::LogsStream> {
        let (caller, log) = self.handle("Logs", request, Log::open)?;
        self.stream(caller, |daemon, responses| log.run(daemon, responses))
    }

    async fn console(
        &self,
        request: Request<Streaming<ConsoleInput>>,
    ) -> Answer<Self::ConsoleStream> {
        let (caller, mut input) = self.handle("Console", request, |_, _, input| Ok(input))?;
        let first = tokio::select! {
            biased;
            () = credentials_end(&self.daemon, &caller) => return Err(revoked()),
            () = tokio::time::sleep(FIRST_MESSAGE_TIMEOUT) => return Err(Status::deadline_exceeded("the call named no machine")),
            first = input.message() => first?.unwrap_or_default(),
        };
        let socket = block_in_place(|| {
            terminal::console_socket(&self.daemon, &caller, first.machine.as_ref())
        })?;
        self.stream(caller, |_, responses| terminal::relay(socket, first.data, input, responses))
    }

    async fn inspect(&self, request: Request<Reference>) -> Answer<BackendReport> {
        self.unary("Inspect", request, operate::inspect)
    }

    async fn rollout(&self, request: Request<RolloutRequest>) -> Answer<BackendReport> {
        self.unary("Rollout", request, operate::rollout)
    }

    async fn chaos(&self, request: Request<ChaosRequest>) -> Answer<BackendReport> {
        self.unary("Chaos", request, operate::chaos)
    }

    async fn top(&self, request: Request<TopRequest>) -> Answer<TopResponse> {
        self.unary("Top", request, operate::top)
    }

    async fn take_snapshot(&self, request: Request<TakeSnapshotRequest>) -> Answer<Resource> {
        let taken = self.handle_cancellably("TakeSnapshot", request, snapshot::take_snapshot);
        Ok(Response::new(taken.await?.1))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Answer<Resource> {
        Ok(Response::new(self.handle_cancellably("Rollback", request, rollback::rollback).await?.1))
    }

    async fn flatten(&self, request: Request<FlattenRequest>) -> Answer<Resource> {
        Ok(Response::new(self.handle_cancellably("Flatten", request, rollback::flatten).await?.1))
    }

    async fn verify(&self, request: Request<Reference>) -> Answer<Self::VerifyStream> {
        let (caller, verifier) = self.handle("Verify", request, backup::Verifier::new)?;
        self.stream(caller, |daemon, responses| verifier.run(daemon, responses))
    }

    async fn backup_manifests(&self, request: Request<Reference>) -> Answer<Manifests> {
        let read = self.handle_cancellably("BackupManifests", request, backup::manifests);
        Ok(Response::new(read.await?.1))
    }

    async fn acknowledge_loss(&self, request: Request<Reference>) -> Answer<BackendReport> {
        self.unary("AcknowledgeLoss", request, operate::acknowledge_loss)
    }

    async fn import(&self, request: Request<Streaming<ImportRequest>>) -> Answer<Resource> {
        let (caller, messages) = self.handle("Import", request, |_, _, messages| Ok(messages))?;
        tokio::select! {
            biased;
            () = credentials_end(&self.daemon, &caller) => Err(revoked()),
            imported = import::import(&self.daemon, &caller, messages, None) => {
                imported.map(Response::new).map_err(|error| caller.censor(error))
            }
        }
    }

    async fn import_with_progress(
        &self,
        request: Request<Streaming<ImportRequest>>,
    ) -> Answer<Self::ImportWithProgressStream> {
        let (caller, messages) =
            self.handle("ImportWithProgress", request, |_, _, messages| Ok(messages))?;
        self.stream(caller.clone(), |daemon, responses| async move {
            let progress = Some(ResponseSender(responses.0.clone()));
            let imported = import::import(&daemon, &caller, messages, progress).await;
            let volume = Some(imported.map_err(|error| caller.censor(error))?);
            responses.send(ImportProgress { volume, ..Default::default() }).await
        })
    }

    async fn export(&self, request: Request<ExportRequest>) -> Answer<Self::ExportStream> {
        let (caller, export) =
            self.handle_cancellably("Export", request, SnapshotExport::open).await?;
        self.stream(caller.clone(), |daemon, responses| export.run(daemon, caller, responses))
    }

    async fn issue_credential(
        &self,
        request: Request<IssueCredentialRequest>,
    ) -> Answer<IssuedCredential> {
        let server = self.tcp_address.map_or_else(String::new, |address| {
            if address.ip().is_unspecified() {
                format!(
                    "https://{}:{}",
                    rustix::system::uname().nodename().to_string_lossy(),
                    address.port()
                )
            } else {
                format!("https://{address}")
            }
        });
        self.unary("IssueCredential", request, |daemon, caller, request| {
            Ok(IssuedCredential { server, ..operate::issue_credential(daemon, caller, request)? })
        })
    }
}
