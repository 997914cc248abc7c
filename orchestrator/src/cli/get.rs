//! `bulkhead get`: lists and watches objects.

use std::io::{self, Write};
use std::time::Duration;

use bulkhead_proto::watch_event::Type;
use bulkhead_proto::{Object, Selection, WatchRequest};
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use tonic::Code;

use super::session::Query;
use super::table::Table;
use super::{CliError, Session};
use crate::plain;
use bulkhead_client::{Api, list_all, objects};

/// How many times a watch tries to reconnect, so that it outlives a restart of the daemon.
const RECONNECTS: u32 = 100;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
    Name,
}

/// The arguments of `bulkhead get`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    query: Query,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// Then print each change
    #[arg(short, long)]
    watch: bool,
    /// Leave out a table's titles
    #[arg(long)]
    no_headers: bool,
    /// Add a column of labels
    #[arg(long)]
    show_labels: bool,
}

pub fn yaml(value: &impl serde::Serialize) -> io::Result<String> {
    serde_saphyr::to_string(value).map_err(io::Error::other)
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, namespace) = session.open().await?;
        let selections = self.query.selections(&namespace)?;
        if self.watch {
            let [selection] = &selections[..] else {
                return Err(CliError::Usage("-w takes one kind or one object"));
            };
            if !selection.name.is_empty() {
                self.query.fetch(&mut api, &namespace).await?;
            }
            return self.follow(&mut api, selection).await;
        }
        let found = self.query.fetch(&mut api, &namespace).await?;
        if matches!(self.output, Some(Format::Json | Format::Yaml))
            && !matches!(&selections[..], [one] if !one.name.is_empty())
        {
            let items: Vec<_> = found.iter().map(|object| object.to_json(false)).collect();
            return Ok(
                self.print_value(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?
            );
        }
        if found.is_empty() {
            let place = if selections[0].namespace.is_empty() {
                String::new()
            } else {
                format!(" in the namespace {namespace}")
            };
            writeln!(io::stderr(), "No resources found{place}.")?;
        }
        let with_kind = selections.iter().any(|selection| selection.kind != selections[0].kind);
        for (index, group) in found.chunk_by(|a, b| a.kind == b.kind).enumerate() {
            if index > 0 && self.output != Some(Format::Name) {
                writeln!(plain::stdout())?;
            }
            self.print(&mut Table { with_kind, ..self.table() }, group)?;
        }
        Ok(())
    }

    fn table(&self) -> Table {
        let (wide, with_namespace) = (self.output == Some(Format::Wide), self.query.all_namespaces);
        Table {
            wide,
            with_namespace,
            with_labels: self.show_labels,
            headless: self.no_headers,
            ..Table::default()
        }
    }

    fn print(&self, table: &mut Table, objects: &[Object]) -> io::Result<()> {
        match self.output {
            None | Some(Format::Wide) => table.print(objects),
            Some(Format::Name) => {
                objects.iter().try_for_each(|object| writeln!(plain::stdout(), "{}", object.key()))
            }
            Some(Format::Json | Format::Yaml) => {
                objects.iter().try_for_each(|object| self.print_value(&object.to_json(false)))
            }
        }
    }

    fn print_value(&self, value: &Value) -> io::Result<()> {
        match self.output {
            Some(Format::Yaml) => {
                write!(plain::stdout(), "{}{}", if self.watch { "---\n" } else { "" }, yaml(value)?)
            }
            _ => writeln!(plain::stdout(), "{value:#}"),
        }
    }

    async fn follow(&self, api: &mut Api, selection: &Selection) -> Result<(), CliError> {
        let (mut table, (found, mut version)) = (self.table(), list_all(api, selection).await?);
        self.print(&mut table, &found)?;
        let mut failures = 0;
        loop {
            let ended = match api
                .watch(WatchRequest {
                    selection: Some(selection.clone()),
                    resource_version: version,
                })
                .await
            {
                Err(error) => error,
                Ok(mut events) => loop {
                    failures = 0;
                    let event = match events.get_mut().message().await {
                        Ok(Some(event)) => event,
                        other => {
                            break other
                                .err()
                                .unwrap_or(tonic::Status::unavailable("the watch has ended"));
                        }
                    };
                    version = version.max(event.resource_version);
                    let mut changed: Vec<_> = objects(&event.resource).collect();
                    if event.r#type() == Type::Deleted
                        && matches!(self.output, None | Some(Format::Wide))
                    {
                        changed
                            .iter_mut()
                            .filter(|object| object.is_being_deleted())
                            .for_each(mark_gone);
                    }
                    self.print(&mut table, &changed)?;
                },
            };
            failures += 1;
            match ended.code() {
                Code::OutOfRange => version = 0,
                Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled
                    if failures < RECONNECTS =>
                {
                    tokio::time::sleep(RECONNECT_INTERVAL).await
                }
                _ => return Err(ended.into()),
            }
        }
    }
}

/// Sets the phase to `Deleted`, so that the object's last row does not say `Terminating` again.
fn mark_gone(object: &mut Object) {
    object.meta_mut().deletion_timestamp.clear();
    object.status.extend(prost::Message::encode_to_vec(&bulkhead_proto::CommonStatus {
        phase: "Deleted".into(),
        ..Default::default()
    }));
}
