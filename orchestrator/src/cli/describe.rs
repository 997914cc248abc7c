//! `bulkhead describe`: an object in full, with its events.

use std::io::{self, Write};

use bulkhead_proto::{CommonStatus, EventSpec, Kind, Object, Selection};
use clap::Args;
use serde_json::Value;
use tabwriter::TabWriter;

use super::session::Query;
use super::{CliError, Session, table};
use crate::plain;
use bulkhead_client::list_all;

/// The arguments of `bulkhead describe`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    query: Query,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, namespace) = session.open().await?;
        for (index, object) in self.query.fetch(&mut api, &namespace).await?.iter().enumerate() {
            let (key, owner) = (object.key(), &object.meta().owner);
            let namespace =
                if key.kind == Kind::Namespace { key.name.clone() } else { key.namespace.clone() };
            let owner = if owner.is_empty() { key.to_string() } else { owner.clone() };
            let events = list_all(
                &mut api,
                &Selection { kind: "Event".into(), namespace, owner, ..Selection::default() },
            )
            .await?
            .0;
            write!(plain::stdout(), "{}", if index > 0 { "\n\n" } else { "" })?;
            print(object, events)?;
        }
        Ok(())
    }
}

fn print(object: &Object, mut events: Vec<Object>) -> io::Result<()> {
    let (mut out, mut json, metadata) =
        (TabWriter::new(plain::stdout()), object.to_json(false), object.meta());
    for (title, value) in [
        ("Name", &metadata.name),
        ("Namespace", &metadata.namespace),
        ("Kind", &object.kind),
        ("Owner", &metadata.owner),
        ("Created", &metadata.creation_timestamp),
        ("Phase", &table::phase(object)),
    ] {
        if !value.is_empty() {
            writeln!(out, "{title}:\t{value}")?;
        }
    }
    if let Some(status) = json["status"].as_object_mut() {
        status.retain(|name, _| {
            !["phase", "conditions", "observedGeneration"].contains(&name.as_str())
        });
    }
    let sections = [
        ("Labels", &json["metadata"]["labels"]),
        ("Annotations", &json["metadata"]["annotations"]),
        ("Spec", &json["spec"]),
        ("Status", &json["status"]),
    ];
    sections.into_iter().try_for_each(|(title, value)| print_tree(&mut out, title, value, 0))?;

    writeln!(out, "Conditions:\n  TYPE\tSTATUS\tSINCE\tREASON\tMESSAGE")?;
    for condition in object.status::<CommonStatus>().conditions {
        let since = table::age(&condition.last_transition_time);
        writeln!(
            out,
            "  {}\t{}\t{since}\t{}\t{}",
            condition.r#type, condition.status, condition.reason, condition.message
        )?;
    }
    writeln!(
        out,
        "{}",
        if events.is_empty() {
            "Events: <none>"
        } else {
            "Events:\n  TYPE\tREASON\tAGE\tCOUNT\tMESSAGE"
        }
    )?;
    events.sort_by_key(|event| event.meta().resource_version);
    for EventSpec { r#type, reason, message, count, last_time } in events.iter().map(Object::spec) {
        writeln!(out, "  {type}\t{reason}\t{}\t{count}\t{message}", table::age(&last_time))?;
    }
    out.flush()
}

fn print_tree(out: &mut impl Write, name: &str, value: &Value, indent: usize) -> io::Result<()> {
    match value {
        Value::Null => Ok(()),
        Value::Object(fields) if fields.is_empty() => Ok(()),
        Value::Object(fields) => {
            writeln!(out, "{:indent$}{name}:", "")?;
            fields.iter().try_for_each(|(name, value)| print_tree(out, name, value, indent + 2))
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            writeln!(out, "{:indent$}{name}:", "")?;
            items.iter().try_for_each(|item| {
                let fields = item.as_object().into_iter().flatten();
                let pairs: Vec<_> =
                    fields.map(|(name, value)| format!("{name}={}", table::cell(value))).collect();
                writeln!(out, "{:indent$}  - {}", "", pairs.join(" "))
            })
        }
        _ => writeln!(out, "{:indent$}{name}:\t{}", "", table::cell(value)),
    }
}
