//! Turning the daemon's errors into gRPC statuses.

use bulkhead_proto::Invalid;
use tonic::{Code, Status};

use crate::daemon::kinds::snapshot::copy::SnapshotError;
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

impl From<SnapshotError> for Status {
    fn from(error: SnapshotError) -> Self {
        let code = match error {
            SnapshotError::Aborted(_) => Code::Aborted,
            SnapshotError::Refused(_) | SnapshotError::Io(_) => Code::FailedPrecondition,
            SnapshotError::NoAnswer(_) => Code::Unavailable,
            SnapshotError::NoRoom(_) => Code::ResourceExhausted,
            SnapshotError::PathTaken(_) => Code::AlreadyExists,
            SnapshotError::Store(_) => Code::Internal,
        };
        Self::new(code, bulkhead_host::describe(&error))
    }
}
