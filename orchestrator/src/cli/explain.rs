//! `bulkhead explain`: a kind's fields, from the `.proto` files.

use std::io::{self, Write};

use bulkhead_proto::field_rule::Format;
use bulkhead_proto::{API_VERSION, Invalid, Kind, comment, nearest, quoted, rule_of};
use clap::Args;
use prost_reflect::{FieldDescriptor, Kind as Type, MessageDescriptor};
use tabwriter::TabWriter;

use super::CliError;

/// The arguments of `bulkhead explain`.
#[derive(Args)]
pub struct Options {
    /// Such as machine or volume.spec.recovery; without one, the kinds are listed
    #[arg(value_name = "KIND[.FIELD]")]
    path: Option<String>,
    /// Include the fields of fields
    #[arg(long)]
    recursive: bool,
}

fn inner(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field.kind().as_message().filter(|_| !field.is_map()).cloned()
}

fn about(message: &MessageDescriptor) -> String {
    comment(&message.parent_file(), message.path())
}

impl Options {
    pub fn run(self) -> Result<(), CliError> {
        let mut out = TabWriter::new(io::stdout());
        let Some(path) = &self.path else {
            writeln!(out, "KIND\tPLURAL\tSHORT\tDESCRIPTION")?;
            for kind in Kind::ALL {
                writeln!(
                    out,
                    "{}\t{}\t{}\t{}",
                    kind.name(),
                    kind.rule().plural,
                    kind.rule().short_name,
                    about(kind.message())
                )?;
            }
            return Ok(out.flush()?);
        };
        let mut names = path.split('.');
        let kind = Kind::find(names.next().unwrap_or_default())?;
        let (mut message, mut field) = (Some(kind.message().clone()), None);
        for name in names {
            let fields: Vec<_> = message.iter().flat_map(MessageDescriptor::fields).collect();
            let unknown = || {
                format!(
                    "there is no field {}{}",
                    quoted(name),
                    nearest(name, fields.iter().map(FieldDescriptor::json_name))
                )
            };
            let found = fields
                .iter()
                .find(|field| field.json_name() == name)
                .ok_or_else(|| Invalid::new(name, unknown()))?;
            (message, field) = (inner(found), Some(found.clone()));
        }
        writeln!(out, "KIND:\t{}\nVERSION:\t{API_VERSION}\n", kind.name())?;
        if let Some(field) = &field {
            print_field(&mut out, field, 0, false)?;
        }
        if let Some(message) = message {
            writeln!(
                out,
                "{}\nFIELDS:",
                Some(about(&message))
                    .filter(|text| !text.is_empty())
                    .map_or_else(String::new, |text| text + "\n")
            )?;
            message
                .fields()
                .try_for_each(|field| print_field(&mut out, &field, 2, self.recursive))?;
        }
        Ok(out.flush()?)
    }
}

fn print_field(
    out: &mut impl Write,
    field: &FieldDescriptor,
    indent: usize,
    recursive: bool,
) -> io::Result<()> {
    let rule = rule_of(field);
    let sort = match (field.kind(), rule.format()) {
        _ if field.is_map() => "mapping",
        (Type::Message(_), _) => "object",
        (Type::Bool, _) => "true or false",
        (Type::String, Format::Quantity) => "size",
        (Type::String, Format::Duration) => "time",
        (Type::String, Format::Path) => "path",
        (Type::String, _) => "text",
        _ => "number",
    };
    let facts = [
        ("", if rule.required { "required" } else { "" }),
        ("one of ", &rule.one_of.join(", ")),
        ("default ", &rule.default_value),
        ("at least ", &rule.least),
        ("at most ", &rule.most),
        ("", if rule.operator_only { "operator only" } else { "" }),
    ];
    let facts: String = facts
        .iter()
        .filter(|(_, fact)| !fact.is_empty())
        .map(|(label, fact)| format!("; {label}{fact}"))
        .collect();
    writeln!(
        out,
        "{:indent$}{} <{}{sort}{facts}>",
        "",
        field.json_name(),
        if field.is_list() { "list of " } else { "" }
    )?;
    let text = comment(&field.parent_file(), field.path());
    if !text.is_empty() {
        writeln!(out, "{:indent$}    {text}", "")?;
    }
    let nested = inner(field).filter(|_| recursive);
    nested
        .iter()
        .flat_map(MessageDescriptor::fields)
        .try_for_each(|field| print_field(out, &field, indent + 2, true))
}
