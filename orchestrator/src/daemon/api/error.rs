//! Turning the daemon's errors into gRPC statuses.

use bulkhead_proto::Invalid;
use tonic::Status;

use crate::daemon::store::StoreError;

pub fn invalid(problem: Invalid) -> Status {
    Status::invalid_argument(problem.to_string())
}

pub fn failed(error: impl std::error::Error + 'static) -> Status {
    Status::failed_precondition(bulkhead_host::describe(&error))
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        Self::internal(bulkhead_host::describe(&error))
    }
}
