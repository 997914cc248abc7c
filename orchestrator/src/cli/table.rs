//! Objects as rows, with the columns that their kind declares.

use std::io::{self, Write};
use std::time::SystemTime;

use bulkhead_proto::{CommonStatus, Kind, Object};
use serde_json::Value;

const GAP: usize = 3;

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.replace(char::is_control, " "),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

pub fn phase(object: &Object) -> String {
    match object.status::<CommonStatus>().phase {
        _ if object.is_being_deleted() => "Terminating".into(),
        phase if phase.is_empty() => "Pending".into(),
        phase => phase,
    }
}

pub fn age(timestamp: &str) -> String {
    let elapsed = humantime::parse_rfc3339(timestamp)
        .ok()
        .and_then(|then| SystemTime::now().duration_since(then).ok());
    match elapsed.unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}

/// Prints objects as rows. It keeps its column widths between calls, so that a watch can add rows.
#[derive(Default)]
pub struct Table {
    pub wide: bool,
    pub with_namespace: bool,
    pub with_kind: bool,
    pub with_labels: bool,
    pub headless: bool,
    pub widths: Vec<usize>,
}

impl Table {
    fn row(&self, kind: Kind, object: Option<&Object>) -> Vec<String> {
        let mut row = Vec::new();
        let mut add = |title: &str, value: &dyn Fn(&Object) -> String| {
            row.push(object.map_or(title.into(), |object| {
                Some(value(object)).filter(|text| !text.is_empty()).unwrap_or("<none>".into())
            }));
        };
        if self.with_namespace && !kind.rule().host_wide {
            add("NAMESPACE", &|object| object.meta().namespace.clone());
        }
        add("NAME", &|object| {
            if self.with_kind { object.key().to_string() } else { object.meta().name.clone() }
        });
        let json = object.map(|object| object.to_json(true)).unwrap_or_default();
        for wide in [false, true].into_iter().filter(|&wide| self.wide || !wide) {
            for column in kind.rule().columns.iter().filter(|column| column.wide == wide) {
                let value = column.path.split('.').fold(&json, |parent, name| &parent[name]);
                add(&column.title, &|object| {
                    if column.path == "status.phase" { phase(object) } else { cell(value) }
                });
            }
            if !wide && kind != Kind::Event {
                add("AGE", &|object| age(&object.meta().creation_timestamp));
            }
        }
        if self.with_labels {
            add("LABELS", &|object| {
                object
                    .meta()
                    .labels
                    .iter()
                    .map(|(key, value)| format!("{key}={value}"))
                    .collect::<Vec<_>>()
                    .join(",")
            });
        }
        row
    }

    /// Prints a row for each object. All must be of one kind. The first call prints the titles too.
    pub fn print(&mut self, objects: &[Object]) -> io::Result<()> {
        let Some(kind) = objects.first().map(Object::kind) else { return Ok(()) };
        let titles = (self.widths.is_empty() && !self.headless).then(|| self.row(kind, None));
        let rows: Vec<_> = titles
            .into_iter()
            .chain(objects.iter().map(|object| self.row(kind, Some(object))))
            .collect();
        self.widths.resize(rows[0].len(), 0);
        for row in &rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        let line = |row: &Vec<String>| {
            row.iter()
                .zip(&self.widths)
                .map(|(cell, width)| format!("{cell:0$}", width + GAP))
                .collect::<String>()
        };
        io::stdout().write_all(
            rows.iter()
                .map(|row| line(row).trim_end().to_owned() + "\n")
                .collect::<String>()
                .as_bytes(),
        )
    }
}
