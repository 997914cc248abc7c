//! `bulkhead delete`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_proto::{DeleteRequest, Reference, Selection};
use clap::Args;

use super::apply::read_manifests;
use super::session::Query;
use super::wait::{Goal, await_goal};
use super::{CliError, Session};
use bulkhead_client::objects;

/// The arguments of `bulkhead delete`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    query: Query,
    /// The objects of a file, a folder, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with_all = ["words", "selector", "all", "all_namespaces"])]
    files: Vec<PathBuf>,
    /// Every object of the kind
    #[arg(long)]
    all: bool,
    /// Take an object that does not exist for deleted
    #[arg(long)]
    ignore_not_found: bool,
    /// Keep objects whose deletion is still waiting
    #[arg(long)]
    cancel: bool,
    /// Wait until the objects are gone
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = bulkhead_proto::duration::parse)]
    timeout: Duration,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, namespace) = session.open().await?;
        let selections =
            if self.files.is_empty() { self.query.selections(&namespace)? } else { Vec::new() };
        let is_named = selections.iter().all(|selection| !selection.name.is_empty());
        let references: Vec<_> = if !self.files.is_empty() {
            read_manifests(&self.files, session)?
                .iter()
                .map(|(_, object)| object.key().reference())
                .collect()
        } else if is_named {
            selections
                .into_iter()
                .map(|Selection { kind, namespace, name, .. }| Reference { kind, namespace, name })
                .collect()
        } else if self.all
            || self.query.selector.as_ref().is_some_and(|selector| !selector.trim().is_empty())
        {
            let found = self.query.fetch(&mut api, &namespace).await?;
            found
                .iter()
                .filter(|object| object.meta().owner.is_empty())
                .map(|object| object.key().reference())
                .collect()
        } else {
            return Err(CliError::Usage("name the objects, or choose them with -l or --all"));
        };

        let request =
            DeleteRequest { references, ignore_not_found: self.ignore_not_found || !is_named };
        if self.cancel {
            let kept = api.cancel_deletion(request).await?;
            if kept.get_ref().resources.is_empty() {
                return Err(CliError::Usage("none of them is being deleted"));
            }
            let mut kept = objects(&kept.get_ref().resources);
            return Ok(
                kept.try_for_each(|object| writeln!(io::stdout(), "{} is kept", object.key()))?
            );
        }
        let marked: Vec<_> = objects(&api.delete(request).await?.get_ref().resources).collect();
        if self.wait {
            return await_goal(&mut api, marked, &Goal::Deleted, self.timeout).await;
        }
        Ok(marked
            .iter()
            .try_for_each(|object| writeln!(io::stdout(), "{} is being deleted", object.key()))?)
    }
}
