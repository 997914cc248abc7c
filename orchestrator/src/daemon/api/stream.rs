//! Sending a streamed response.

use tokio::sync::mpsc;
use tonic::Status;

/// The sending end of a streamed answer.
pub struct ResponseSender<T>(pub mpsc::Sender<Result<T, Status>>);

impl<T> ResponseSender<T> {
    pub async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}
