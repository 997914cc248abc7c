//! Showing how far long work has come.

use bulkhead_client::{Api, objects, paced};
use bulkhead_proto::{Key, Object, Selection, WatchRequest};
use indicatif::{ProgressBar, ProgressStyle};
use tonic::Code;

use super::CliError;

/// A bar of bytes on the terminal, which goes when it is dropped.
pub fn progress(bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg}{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    ProgressBar::new(bytes)
        .with_style(style.expect("the template is sound"))
        .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Shows the object to `look` now and after each change, until that returns something. The work is the daemon's, so the
/// errors say that it goes on.
pub async fn follow<T>(
    api: &mut Api,
    key: &Key,
    mut look: impl FnMut(&Object) -> Option<T>,
) -> Result<T, CliError> {
    let lost = |error: tonic::Status| match error.code() {
        Code::NotFound => CliError::Gone(key.to_string()),
        _ => CliError::Unfollowed(key.to_string(), error.into()),
    };
    let selection = Selection {
        kind: key.kind.to_string(),
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        ..Selection::default()
    };
    let request = WatchRequest { selection: Some(selection), resource_version: 0 };
    let mut changes =
        paced(async || api.watch(request.clone()).await).await.map_err(lost)?.into_inner();
    loop {
        let found = paced(async || api.get(key.reference()).await).await.map_err(lost)?;
        let found = objects([found.get_ref()]).find(|object| !object.is_being_deleted());
        if let Some(outcome) = look(&found.ok_or(CliError::Gone(key.to_string()))?) {
            return Ok(outcome);
        }
        changes
            .message()
            .await
            .map_err(lost)?
            .ok_or_else(|| lost(tonic::Status::unavailable("the watch has ended")))?;
    }
}
