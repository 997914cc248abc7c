//! The loop that both the controller and the agent run.

use std::time::Duration;

use crate::error::Error;

/// The pause between two rounds, each of which looks at every object.
pub const ROUND: Duration = Duration::from_millis(500);

/// A round is given up after this long, since a network partition shows only as silence.
const ROUND_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs `round` for ever, and logs each new error. Each round starts from the current state, so a round that fails or
/// times out needs no undoing.
pub async fn repeat(mut round: impl AsyncFnMut() -> Result<(), Error>) -> ! {
    let mut last_trouble = None;
    loop {
        let result = tokio::time::timeout(ROUND_TIMEOUT, round())
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let trouble = result.err().map(|error| error.to_string());
        match &trouble {
            same if *same == last_trouble => {}
            Some(trouble) => tracing::warn!("{trouble}"),
            None => tracing::info!("all is well again"),
        }
        last_trouble = trouble;
        tokio::time::sleep(ROUND).await;
    }
}
