//! Applying the schema's field rules to any object: defaults, limits and references.

use prost_reflect::{DynamicMessage, FieldDescriptor, ReflectMessage, Value};

use crate::field_rule::Format;
use crate::{
    BackupScheduleSpec, BackupStatus, FieldRule, Invalid, Key, Kind, Metadata, Object, VolumeSpec,
    VolumeStatus, duration, nearest, quantity, quoted, rule_of,
};

const MAX_NAME_BYTES: usize = 63;
const MAX_ENTRIES: usize = 32;
const MAX_ANNOTATION_BYTES: usize = 4096;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_DOCUMENT_BYTES: usize = 16 << 10;

fn is_word(text: &str, max_bytes: usize, is_edge: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= max_bytes
        && bytes.first().is_some_and(is_edge)
        && bytes.last().is_some_and(is_edge)
        && bytes.iter().all(|byte| is_edge(byte) || inner.contains(byte))
}

fn is_lower_or_digit(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

/// Whether the text is a valid object name. Such a name is safe as a file's name and inside any
/// option.
pub fn is_name(text: &str) -> bool {
    is_word(text, MAX_NAME_BYTES, is_lower_or_digit, b"-")
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_word(text, MAX_NAME_BYTES, u8::is_ascii_alphanumeric, b"-_.")
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("x", text));
    is_word(prefix, 253, is_lower_or_digit, b"-.") && !name.is_empty() && is_label_value(name)
}

pub fn check_name(field: &str, name: &str) -> Result<(), Invalid> {
    let rule = "up to 63 lower-case letters, digits and inner hyphens";
    match name {
        "" => Err(Invalid::new(field, "is required")),
        _ if is_name(name) => Ok(()),
        _ => Err(Invalid::new(field, format!("{} is not a name: {rule}", quoted(name)))),
    }
}

fn check_metadata(metadata: &Metadata) -> Result<(), Invalid> {
    check_name("metadata.name", &metadata.name)?;
    for (field, entries) in
        [("metadata.labels", &metadata.labels), ("metadata.annotations", &metadata.annotations)]
    {
        if entries.len() > MAX_ENTRIES {
            return Err(Invalid::new(field, format!("can have at most {MAX_ENTRIES} entries")));
        }
        if let Some(key) = entries.keys().find(|key| !is_label_key(key)) {
            return Err(Invalid::new(
                field,
                format!("{} is not a key such as tier or example.com/tier", quoted(key)),
            ));
        }
    }
    if let Some((key, value)) = metadata.labels.iter().find(|(_, value)| !is_label_value(value)) {
        let rule = "up to 63 letters, digits and inner hyphens, dots and underscores";
        return Err(Invalid::new(
            format!("metadata.labels.{key}"),
            format!("{} is not a label's value: {rule}", quoted(value)),
        ));
    }
    if metadata.annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_ANNOTATION_BYTES
    {
        return Err(Invalid::new(
            "metadata.annotations",
            format!("can have at most {MAX_ANNOTATION_BYTES} bytes in all"),
        ));
    }
    Ok(())
}

/// A function that is called for each field of a message.
pub(crate) type Visitor<'a> =
    dyn FnMut(&str, &FieldDescriptor, &mut DynamicMessage) -> Result<(), Invalid> + 'a;

/// Calls `visit` for each field, set or not, with the field's path and the message that contains it. After each field,
/// descends into the messages that the field holds.
pub(crate) fn walk(
    message: &mut DynamicMessage,
    path: &str,
    visit: &mut Visitor,
) -> Result<(), Invalid> {
    for field in message.descriptor().fields() {
        let path = format!("{path}.{}", field.json_name());
        visit(path.trim_start_matches('.'), &field, message)?;
        if !message.has_field(&field) {
            continue;
        }
        match message.get_field_mut(&field) {
            Value::Message(inner) => walk(inner, &path, visit)?,
            Value::List(items) => items
                .iter_mut()
                .filter_map(Value::as_message_mut)
                .try_for_each(|inner| walk(inner, &path, visit))?,
            _ => {}
        }
    }
    Ok(())
}

/// Walks the fields of the object's spec. Returns the whole object, with any changes that `visit` made.
fn walk_spec(object: &Object, visit: &mut Visitor) -> Result<DynamicMessage, Invalid> {
    let mut message = object.dynamic();
    if let Some(Value::Message(spec)) = message.get_field_by_name_mut("spec") {
        walk(spec, "spec", visit)?;
    }
    Ok(message)
}

/// Fills in the defaults, and checks the metadata and every field of the spec.
pub fn admit(object: &mut Object) -> Result<(), Invalid> {
    check_metadata(object.meta())?;
    let completed = walk_spec(object, &mut |path, field, message| {
        let rule = rule_of(field);
        if !message.has_field(field) {
            if rule.required {
                return Err(Invalid::new(path, "is required"));
            }
            let Some(default) = default_value(field, rule) else { return Ok(()) };
            message.set_field(field, default);
        }
        check_value(&message.get_field(field), rule).map_err(|problem| Invalid::new(path, problem))
    })?;
    object.set_dynamic(&completed);
    Ok(())
}

fn default_value(field: &FieldDescriptor, rule: &FieldRule) -> Option<Value> {
    let text = Some(&rule.default_value).filter(|text| !text.is_empty())?;
    match field.kind() {
        prost_reflect::Kind::Bool => text.parse().ok().map(Value::Bool),
        prost_reflect::Kind::Uint32 => text.parse().ok().map(Value::U32),
        _ => Some(Value::String(text.clone())),
    }
}

fn check_value(value: &Value, rule: &FieldRule) -> Result<(), String> {
    let number = |text: &str| text.parse::<u128>().map_err(|error| error.to_string());
    match value {
        Value::List(items) => {
            check_bounds(&items.len().to_string(), rule, number)
                .map_err(|_| format!("can have at most {} entries", rule.most))?;
            items.iter().filter_map(Value::as_str).try_for_each(|text| check_text(text, rule))
        }
        Value::String(text) => check_text(text, rule),
        Value::U32(value) => check_bounds(&value.to_string(), rule, number),
        _ => Ok(()),
    }
}

fn check_text(text: &str, rule: &FieldRule) -> Result<(), String> {
    if rule.format() == Format::Document {
        let fits = text.len() <= MAX_DOCUMENT_BYTES;
        return fits.then_some(()).ok_or(format!("can have at most {MAX_DOCUMENT_BYTES} bytes"));
    }
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        return Err(format!("must be one line of at most {MAX_TEXT_BYTES} bytes"));
    }
    if !rule.one_of.is_empty() && !rule.one_of.iter().any(|choice| choice == text) {
        return Err(format!(
            "{} is not one of {}{}",
            quoted(text),
            rule.one_of.join(", "),
            nearest(text, &rule.one_of)
        ));
    }
    match rule.format() {
        Format::Quantity => check_bounds(text, rule, |text| quantity::parse(text).map(u128::from)),
        Format::Duration => {
            check_bounds(text, rule, |text| duration::parse(text).map(|time| time.as_nanos()))
        }
        Format::Path if !text.starts_with('/') => {
            Err(format!("{} is not an absolute path", quoted(text)))
        }
        Format::Path | Format::Text | Format::Message | Format::Document => Ok(()),
    }
}

fn check_bounds(
    text: &str,
    rule: &FieldRule,
    measure: impl Fn(&str) -> Result<u128, String>,
) -> Result<(), String> {
    let value = measure(text)?;
    if measure(&rule.least).is_ok_and(|least| value < least) {
        return Err(format!("{text} is below the least, {}", rule.least));
    }
    if measure(&rule.most).is_ok_and(|most| value > most) {
        return Err(format!("{text} is above the most, {}", rule.most));
    }
    Ok(())
}

/// The objects that this one needs, each with the field that names it.
pub fn references(object: &Object) -> Vec<(String, Key)> {
    match object.kind() {
        // Once a volume has a layout, the source in its spec says only what it began as.
        Kind::Volume if let Some(layout) = object.status::<VolumeStatus>().layout => {
            let spec = VolumeSpec { source: layout.source, ..Default::default() };
            named_in_spec(&Object::new(&object.key(), &spec))
        }
        // A repository can go while it has backups. They stay in it, and the daemon forgets them.
        Kind::Backup if object.status::<BackupStatus>().stored && !object.is_being_deleted() => {
            Vec::new()
        }
        _ => named_in_spec(object),
    }
}

fn named_in_spec(object: &Object) -> Vec<(String, Key)> {
    let mut found = Vec::new();
    let _ = walk_spec(object, &mut |path, field, message| {
        let refers_to = &rule_of(field).refers_to;
        if !refers_to.is_empty() && message.has_field(field) {
            let kind = Kind::find(refers_to).expect("the schema refers only to its own kinds");
            let value = message.get_field(field);
            let names = value
                .as_list()
                .unwrap_or(std::slice::from_ref(&value))
                .iter()
                .filter_map(Value::as_str);
            found.extend(
                names.map(|name| (path.to_owned(), Key::new(kind, &object.meta().namespace, name))),
            );
        }
        Ok(())
    });
    found
}

/// The host's files that the spec names.
pub fn paths(object: &Object) -> Vec<String> {
    let mut found = Vec::new();
    let _ = walk_spec(object, &mut |_, field, message| {
        if rule_of(field).format() == Format::Path && message.has_field(field) {
            found.extend(message.get_field(field).as_str().map(String::from));
        }
        Ok(())
    });
    found
}

/// Refuses a spec that sets a field which is the operator's alone.
pub fn check_open_to_tenants(object: &Object) -> Result<(), Invalid> {
    walk_spec(object, &mut |path, field, message| {
        if rule_of(field).operator_only && message.has_field(field) {
            Err(Invalid::new(path, "only the operator may set it"))
        } else {
            Ok(())
        }
    })
    .map(drop)
}

/// Refuses a schedule that is too frequent for a tenant.
pub fn check_tenants_schedule(schedule: &Object) -> Result<(), Invalid> {
    let every = duration::parse(&schedule.spec::<BackupScheduleSpec>().every).unwrap_or_default();
    let is_rare = every >= std::time::Duration::from_secs(300);
    is_rare
        .then_some(())
        .ok_or(Invalid::new("spec.every", "only the operator may set less than 5m"))
}
