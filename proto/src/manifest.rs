//! Reading manifests: YAML or JSON, with any number of documents.

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind as Type, MessageDescriptor};
use serde_json::Value;

use crate::field_rule::Format;
use crate::{API_VERSION, Invalid, Kind, Object, nearest, quoted, rule_of};

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// Why a manifest file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("a manifest can have at most 1 MiB")]
    TooLarge,
    #[error("not UTF-8 text; save it as UTF-8")]
    Encoding,
    #[error("{0}")]
    Syntax(String),
    /// The first field names the object, as far as the document tells.
    #[error("{0}: {1}")]
    Invalid(String, Invalid),
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Object>, ManifestError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(ManifestError::TooLarge);
    }
    let text = str::from_utf8(bytes).map_err(|_| ManifestError::Encoding)?;
    // Concatenated files can have a byte order mark in the middle.
    let text = &text.replace("\n\u{feff}", "\n");
    // The parser's default budget bounds nesting, documents and what aliases expand to.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| ManifestError::Syntax(error.to_string()))?;
    // What `get` prints for several objects is a list.
    let documents = documents.into_iter().filter(|document| !document.is_null()).flat_map(
        |mut document| match (document["kind"] == "List", document.get_mut("items")) {
            (true, Some(Value::Array(items))) => std::mem::take(items),
            _ => vec![document],
        },
    );
    let read = |(document, number): (Value, usize)| {
        let name = match (document["kind"].as_str(), document["metadata"]["name"].as_str()) {
            (Some(kind), Some(name)) => {
                format!("{:.63}/{:.63}", kind.to_lowercase(), name).escape_debug().to_string()
            }
            _ => format!("document {number}"),
        };
        read_object(document).map_err(|invalid| ManifestError::Invalid(name, invalid))
    };
    documents.zip(1..).map(read).collect()
}

pub fn read_object(mut document: Value) -> Result<Object, Invalid> {
    let Some(fields) = document.as_object_mut() else {
        return Err(Invalid::new("kind", "is missing: the document is not a mapping"));
    };
    fields.remove("status");
    let Some(typed) = fields.get("kind").and_then(Value::as_str) else {
        let misspelt = fields.keys().find(|key| key.eq_ignore_ascii_case("kind") && *key != "kind");
        return Err(misspelt.map_or(Invalid::new("kind", "is required"), |key| {
            Invalid::new(key, "unknown field; did you mean \"kind\"?")
        }));
    };
    let kind = Kind::find(typed)?;
    fields.insert("kind".into(), kind.name().into());
    check_message(&mut document, kind.message(), "")?;
    if document["apiVersion"] != API_VERSION {
        return Err(Invalid::new("apiVersion", format!("must be {API_VERSION}")));
    }
    let message = DynamicMessage::deserialize(kind.message().clone(), document)
        .map_err(|error| Invalid::new("spec", error.to_string()))?;
    message.transcode_to().map_err(|error| Invalid::new("spec", error.to_string()))
}

/// Finds the errors that the deserializer would, but says where each is and what to write instead.
fn check_message(
    value: &mut Value,
    message: &MessageDescriptor,
    path: &str,
) -> Result<(), Invalid> {
    let fields = value.as_object_mut().ok_or_else(|| Invalid::new(path, "must be a mapping"))?;
    for (name, value) in fields {
        let path = format!("{path}.{:.63}", name.escape_debug().to_string());
        let path = path.trim_start_matches('.');
        let Some(field) = message.get_field_by_json_name(name) else {
            let known = message.fields().map(|field| field.json_name().to_owned());
            return Err(Invalid::new(path, format!("unknown field{}", nearest(name, known))));
        };
        match value {
            Value::Null => {}
            Value::Object(entries) if field.is_map() => {
                entries.iter().try_for_each(|(key, value)| {
                    check_text(value, &format!("{path}.{}", key.escape_debug()))
                })?;
            }
            _ if field.is_map() => return Err(Invalid::new(path, "must be a mapping")),
            Value::Array(items) if field.is_list() => {
                items.iter_mut().try_for_each(|item| check_one(item, &field, path))?
            }
            _ if field.is_list() => return Err(Invalid::new(path, "must be a list")),
            _ => check_one(value, &field, path)?,
        }
    }
    Ok(())
}

fn check_one(value: &mut Value, field: &FieldDescriptor, path: &str) -> Result<(), Invalid> {
    let whole_number = |most: u64| match value.as_u64().or_else(|| value.as_str()?.parse().ok()) {
        Some(number) if number <= most => Ok(()),
        _ => Err(Invalid::new(
            path,
            format!("{} is not a whole number from 0 to {most}", shown(value)),
        )),
    };
    match field.kind() {
        Type::Message(message) => check_message(value, &message, path),
        Type::Uint32 => whole_number(u32::MAX.into()),
        Type::Uint64 => whole_number(u64::MAX),
        Type::Bool if value.is_boolean() => Ok(()),
        Type::Bool => {
            Err(Invalid::new(path, format!("{} is neither true nor false", shown(value))))
        }
        // Pass a bare number on as text. The daemon's validation then says whether it needs a unit.
        _ if value.is_number()
            && matches!(rule_of(field).format(), Format::Quantity | Format::Duration) =>
        {
            *value = value.to_string().into();
            Ok(())
        }
        _ => check_text(value, path),
    }
}

/// Refuses a value that is not a string. A number cannot be converted back: YAML has already read `1.10` as `1.1`.
fn check_text(value: &Value, path: &str) -> Result<(), Invalid> {
    match value {
        Value::String(_) => Ok(()),
        Value::Array(_) | Value::Object(_) => {
            Err(Invalid::new(path, format!("must be text, not {}", shown(value))))
        }
        _ => Err(Invalid::new(path, "must be text; put it in quotes")),
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::String(text) => quoted(text),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a mapping".into(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MachineSpec, rules};

    const HEAD: &str = "apiVersion: bulkhead.dev/v1alpha1\nkind: Machine\n";

    fn admitted(text: &str) -> Result<Vec<Object>, String> {
        let mut objects = parse(text.as_bytes()).map_err(|error| error.to_string())?;
        objects.iter_mut().try_for_each(rules::admit).map_err(|error| error.to_string())?;
        Ok(objects)
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = format!(
            "{HEAD}metadata:\n  name: no\n  labels: {{a: b, c: d}}\nspec:\n  image: linux\n  vcpus: 2\n"
        );
        let expected = admitted(&clean).unwrap();
        let spec: MachineSpec = expected[0].spec();
        assert_eq!(
            (spec.vcpus, spec.running, spec.memory.as_str(), spec.vmm.as_str()),
            (Some(2), Some(true), "256Mi", "qemu")
        );
        let json = expected[0].to_json(false);
        for variant in [
            format!("\u{feff}{clean}"),
            format!("\u{feff}# first\n---\n\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!(
                "# A machine\n---\n---\n{}\n---\n# nothing\n...\n",
                clean.replace('\n', "  # why\n")
            ),
            format!(
                "{HEAD}metadata: {{name: no, labels: {{c: d, <<: &common {{a: b}}}}}}\nspec: {{image: linux, vcpus: '2', volumes: }}"
            ),
            format!("{json:#}").replace("  ", "\t"),
            format!("{{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [{json}]}}"),
        ] {
            assert_eq!(admitted(&variant), Ok(expected.clone()), "{variant}");
        }
    }

    #[test]
    fn a_mistake_names_its_field_and_the_nearest_choice() {
        let with_spec =
            |spec: &str| format!("{HEAD}metadata: {{name: web}}\nspec: {{image: linux, {spec}}}");
        let with_metadata =
            |metadata: &str| format!("{HEAD}metadata: {{{metadata}}}\nspec: {{image: linux}}");
        let laughs = (1..12)
            .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)))
            .collect::<String>();
        for (text, error_message) in [
            (
                with_spec("memroy: 1Gi"),
                "machine/web: spec.memroy: unknown field; did you mean \"memory\"?",
            ),
            (with_spec("memory: 1GB"), "spec.memory: \"GB\" is not a unit; did you mean \"1Gi\"?"),
            (with_spec("memory: 512"), "spec.memory: 512 is below the least, 64Mi"),
            (with_spec("vmm: firecraker"), "did you mean \"firecracker\"?"),
            (with_spec("vcpus: 0"), "spec.vcpus: 0 is below the least, 1"),
            (with_spec("vcpus: 1.5"), "spec.vcpus: 1.5 is not a whole number"),
            (with_spec("stopTimeout: 30"), "spec.stopTimeout: \"30\" is not a time with a unit"),
            (with_spec("stopTimeout: 18446744073709551615s 1000ms"), "too long a time"),
            (with_spec("stopTimeout: 1844674407 3709551615s 1000ms"), "too long a time"),
            (with_spec("volumes: data"), "spec.volumes: must be a list"),
            (with_spec("cmdline: \"a\\nb\""), "spec.cmdline: must be one line"),
            (with_spec("image: other"), "duplicate"),
            (with_metadata("name: ../etc"), "metadata.name: \"../etc\" is not a name"),
            (with_metadata("name: 'a,path=x'"), "is not a name"),
            (
                with_metadata("name: a, labels: {version: 1.10}"),
                "metadata.labels.version: must be text; put it in quotes",
            ),
            (with_metadata("name: a, labels: {a: b/c}"), "is not a label's value"),
            (with_metadata(""), "metadata.name: is required"),
            (with_spec("").replace("Machine", "Mashine"), "did you mean \"Machine\"?"),
            (with_spec("").replace("v1alpha1", "v1"), "apiVersion: must be bulkhead.dev/v1alpha1"),
            ("just words".into(), "document 1: kind: is missing"),
            ("[".repeat(10_000), "line 1"),
            (format!("a0: &a0 x\n{laughs}"), "line"),
            (" ".repeat(MAX_FILE_BYTES + 1), "at most 1 MiB"),
        ] {
            let message = admitted(&text).unwrap_err();
            assert!(message.contains(error_message), "{message}");
        }
    }
}
