//! A client of the node's daemon. The agent calls the daemon with the operator's rights.

use std::path::Path;

use bulkhead_proto::bulkhead_client::BulkheadClient;
use bulkhead_proto::{ApplyRequest, DeleteRequest, Key, Kind, ListRequest, Object, Selection};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::Held;
use crate::error::Error;
use crate::item::KINDS;

const MAX_PAGE_BYTES: usize = 32 << 20;

/// A gRPC client of the node's daemon.
pub struct DaemonClient(BulkheadClient<Channel>);

/// Separates the daemon's refusal of one object, as the inner error, from a failure of the daemon
/// itself.
fn unless_refused<T>(result: Result<T, Status>) -> Result<Result<T, String>, Error> {
    use Code::{FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted};
    match result {
        Err(status)
            if matches!(
                status.code(),
                InvalidArgument | FailedPrecondition | ResourceExhausted | NotFound
            ) =>
        {
            Ok(Err(status.message().into()))
        }
        other => Ok(Ok(other?)),
    }
}

impl DaemonClient {
    /// The client connects at its first call, and again after the daemon has restarted.
    pub fn at(state_dir: &Path) -> Result<Self, Error> {
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", state_dir.join("api.sock").display()))?;
        Ok(Self(
            BulkheadClient::new(endpoint.connect_lazy()).max_decoding_message_size(MAX_PAGE_BYTES),
        ))
    }

    pub async fn list(&mut self) -> Result<Held, Error> {
        let mut held = Held::new();
        for kind in KINDS.into_iter().chain([Kind::VolumeSnapshot, Kind::Component, Kind::Event]) {
            let selection = Some(Selection { kind: kind.to_string(), ..Selection::default() });
            let mut request = ListRequest { selection, ..ListRequest::default() };
            loop {
                let page = self.0.list(request.clone()).await?.into_inner();
                held.extend(
                    page.items
                        .iter()
                        .flat_map(Object::from_resource)
                        .map(|object| (object.key(), object)),
                );
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
        }
        Ok(held)
    }

    pub async fn get(&mut self, key: &Key) -> Result<Option<Object>, Error> {
        let found = unless_refused(self.0.get(key.reference()).await)?;
        Ok(found.ok().and_then(|found| Object::from_resource(found.get_ref()).ok()))
    }

    pub async fn apply(&mut self, object: &Object) -> Result<Result<Object, String>, Error> {
        let request = ApplyRequest { resources: vec![object.to_resource()], dry_run: false };
        Ok(unless_refused(self.0.apply(request).await)?.and_then(|response| {
            let stored = response.into_inner().results.pop().and_then(|result| result.resource);
            Object::from_resource(&stored.unwrap_or_default())
                .map_err(|invalid| invalid.to_string())
        }))
    }

    pub async fn delete(&mut self, key: &Key) -> Result<Result<(), String>, Error> {
        let request = DeleteRequest { references: vec![key.reference()], ignore_not_found: true };
        unless_refused(self.0.delete(request).await.map(drop))
    }
}
