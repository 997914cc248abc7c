//! The custom resource definitions and the tenants' policy, made from the schema of the gRPC API.

use bulkhead_proto::field_rule::Format;
use bulkhead_proto::{Kind, comment, rule_of};
use prost_reflect::{FieldDescriptor, Kind as Type, MessageDescriptor};
use serde_json::{Value, json};

use crate::item::{FINALIZER, GROUP, KINDS, NODE};
use crate::resources::plural;

const POLICY: &str = "tenants.bulkhead.dev";

/// Returns the policy and the definitions as YAML. The policy comes first, so that it is installed before any object
/// can be made.
pub fn yaml() -> String {
    let binding = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": {"name": POLICY},
        "spec": {"policyName": POLICY, "validationActions": ["Deny"]},
    });
    let documents = [policy(), binding].into_iter().chain(KINDS.map(definition));
    let text = documents.map(|document| serde_saphyr::to_string(&document).expect("JSON is YAML"));
    format!("# Made by `bulkhead-kube definitions`.\n{}", Vec::from_iter(text).join("---\n"))
}

fn spec_of(kind: Kind) -> MessageDescriptor {
    let spec = kind.message().get_field_by_name("spec").map(|field| field.kind());
    spec.as_ref().and_then(Type::as_message).expect("every kind has a spec").clone()
}

fn definition(kind: Kind) -> Value {
    let mut spec = message_schema(&spec_of(kind));
    if spec.get("required").is_none() {
        spec["default"] = json!({});
    }
    if kind == Kind::Network {
        // The controller chooses VXLAN numbers and hosts, so users cannot set them.
        let uplink = &mut spec["properties"]["uplink"]["properties"];
        uplink["mode"]["enum"] = json!(["nat", "bridge"]);
        if let Some(fields) = uplink.as_object_mut() {
            fields.retain(|name, _| name != "vni" && name != "hosts");
        }
        let mode = |spec| format!("(has({spec}.uplink) ? {spec}.uplink.mode : '')");
        let fixed = |field| {
            format!(
                "has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
            )
        };
        spec["x-kubernetes-validations"] = json!([
            {"rule": format!("{} == {}", mode("self"), mode("oldSelf")), "message": "the uplink's mode cannot change"},
            {"rule": fixed("cidr"), "message": "cidr cannot change"},
            {"rule": fixed("mtu"), "message": "mtu cannot change"},
        ]);
    }
    let schema = json!({
        "type": "object",
        "required": Vec::from_iter(spec.get("required").map(|_| "spec")),
        "description": comment(&kind.message().parent_file(), kind.message().path()),
        "properties": {
            "metadata": {"type": "object", "properties": {
                "name": {"type": "string", "maxLength": 63, "pattern": "^[a-z0-9-]+$"},
            }},
            "spec": spec,
            "status": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        },
    });
    // The short name `ns` already means the cluster's own namespaces.
    let short_names = Vec::from_iter((kind != Kind::Namespace).then_some(&kind.rule().short_name));
    let singular = if kind == Kind::Namespace { "tenant".into() } else { kind.lower() };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{GROUP}", plural(kind))},
        "spec": {
            "group": GROUP,
            "scope": if kind.rule().host_wide { "Cluster" } else { "Namespaced" },
            "names": {"kind": kind.name(), "plural": plural(kind), "singular": singular, "shortNames": short_names, "categories": ["bulkhead"]},
            "versions": [{
                "name": "v1alpha1",
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns(kind),
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn columns(kind: Kind) -> Vec<Value> {
    // Leave out columns that would be empty. A node does not publish host paths, and a kind that is
    // copied to several nodes has no single status beyond its phase.
    let is_reported = |path: &str| match kind {
        Kind::Namespace | Kind::Repository | Kind::Image | Kind::Network => {
            path == "status.phase" || path.starts_with("spec.")
        }
        _ => !["status.socket", "status.directory"].contains(&path),
    };
    let column = |title: &str, path: &str, kind: &str, wide: bool| json!({"name": title, "jsonPath": format!(".{path}"), "type": kind, "priority": u8::from(wide)});
    let own = kind.rule().columns.iter().filter(|own| is_reported(&own.path));
    let mut columns =
        Vec::from_iter(own.map(|own| column(&own.title, &own.path, "string", own.wide)));
    columns.extend(
        (!kind.rule().host_wide)
            .then(|| column("NODE", "status.placement.node", "string", kind == Kind::Network)),
    );
    columns.push(column("AGE", "metadata.creationTimestamp", "date", false));
    columns
}

fn message_schema(message: &MessageDescriptor) -> Value {
    let properties =
        message.fields().map(|field| (field.json_name().to_owned(), field_schema(&field)));
    let mut schema = json!({"type": "object", "properties": Value::from_iter(properties)});
    let required = message
        .fields()
        .filter(|field| rule_of(field).required)
        .map(|field| field.json_name().to_owned());
    set(
        &mut schema,
        "required",
        Some(Vec::from_iter(required)).filter(|required| !required.is_empty()),
    );
    schema
}

fn set(schema: &mut Value, keyword: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        schema[keyword] = value.into();
    }
}

/// The OpenAPI schema of one field. It has no bounds for sizes and times: the controller checks those, and reports a
/// violation in the status.
fn field_schema(field: &FieldDescriptor) -> Value {
    let rule = rule_of(field);
    let [least, most] = [&rule.least, &rule.most].map(|bound| bound.parse::<u64>().ok());
    let mut schema = match (field.kind(), rule.format()) {
        (Type::Message(message), _) => message_schema(&message),
        (Type::Bool, _) => json!({"type": "boolean"}),
        (Type::Uint32, _) => {
            json!({"type": "integer", "minimum": least.unwrap_or(0), "maximum": most.unwrap_or(u32::MAX.into())})
        }
        (Type::Uint64, _) => json!({"type": "integer", "minimum": 0}),
        (_, Format::Quantity) => {
            json!({"x-kubernetes-int-or-string": true, "pattern": r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$"})
        }
        (_, Format::Duration) => {
            json!({"type": "string", "pattern": r"^(0|([0-9.]+ ?[a-zµ]+ ?)+)$"})
        }
        (_, Format::Path) => json!({"type": "string", "maxLength": 1024, "pattern": "^/"}),
        (_, Format::Document) => json!({"type": "string", "maxLength": 16 << 10}),
        (_, Format::Text | Format::Message) => json!({"type": "string", "maxLength": 1024}),
    };
    set(&mut schema, "enum", Some(rule.one_of.clone()).filter(|choices| !choices.is_empty()));
    let default = Some(&rule.default_value).filter(|text| !text.is_empty()).and_then(|text| {
        match field.kind() {
            Type::String => Some(Value::from(text.as_str())),
            _ => text.parse().ok(),
        }
    });
    set(&mut schema, "default", default);
    if field.is_list() {
        schema = json!({"type": "array", "items": schema});
        set(&mut schema, "maxItems", most);
    }
    let description = comment(&field.parent_file(), field.path());
    set(&mut schema, "description", Some(description).filter(|text| !text.is_empty()));
    schema
}

/// The admission policy for tenants. As over gRPC, a tenant cannot set an operator-only field, and cannot change or
/// delete an object in which such a field is set.
fn policy() -> Value {
    let kinds = Vec::from_iter(KINDS.into_iter().filter(|kind| !kind.rule().host_wide));
    let fields = Vec::from_iter(kinds.iter().flat_map(|&kind| {
        let fields = Vec::from_iter(spec_of(kind).fields()).into_iter();
        fields
            .filter(|field| rule_of(field).operator_only)
            .map(move |field| format!("{}.{}", kind.name(), field.json_name()))
    }));
    let may =
        |verb| format!("authorizer.group('{GROUP}').resource('hosts').check('{verb}').allowed()");
    let variable = |name, expression: String| json!({"name": name, "expression": expression});
    let of_both = |what: &str| format!("[object, oldObject].map(o, o == null ? [] : {what})");
    let rule = |expression: &str, message: &str| json!({"expression": expression, "messageExpression": message, "reason": "Forbidden"});
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": POLICY},
        "spec": {
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [{
                "apiGroups": [GROUP],
                "apiVersions": ["*"],
                "operations": ["CREATE", "UPDATE", "DELETE"],
                "resources": Vec::from_iter(kinds.iter().copied().map(plural)),
            }]},
            "matchConditions": [variable("tenant", format!("!{}", may("operate")))],
            "variables": [
                variable("fields", of_both(&format!("o.spec.filter(field, request.kind.kind + '.' + field in {})", json!(fields)))),
                variable("nodes", of_both(&format!("[o.metadata.?annotations[?'{NODE}'].orValue('')].filter(node, node != '')"))),
                variable("finalized", of_both(&format!("o.metadata.?finalizers.orValue([]).filter(name, name == '{FINALIZER}')"))),
                variable("named", "variables.fields[0] + variables.fields[1]".into()),
                variable("keepsSpec", "request.operation == 'UPDATE' && object.spec == oldObject.spec".into()),
                variable("goesWithNamespace", "request.operation == 'DELETE' && namespaceObject.status.phase == 'Terminating'".into()),
            ],
            "validations": [
                rule("variables.keepsSpec || variables.goesWithNamespace || size(variables.named) == 0", "'spec.' + string(variables.named[0]) + ': only the operator may set it, or change an object that has it'"),
                rule("request.operation == 'DELETE' || variables.nodes[0] == variables.nodes[1]", "'only the operator may choose a node'"),
                rule(
                    &format!("request.operation != 'UPDATE' || size(variables.finalized[0]) >= size(variables.finalized[1]) || {}", may("finalize")),
                    "'only the operator may remove the finalizer'",
                ),
            ],
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifest_is_what_the_schema_gives() {
        let shipped = include_str!("../../deploy/definitions.yaml");
        assert!(
            shipped == yaml(),
            "run `cargo run -p bulkhead-kube definitions > deploy/definitions.yaml`"
        );
    }

    #[test]
    fn no_field_of_the_operators_lies_deeper_than_the_policy_looks() {
        fn hides_one(field: &FieldDescriptor) -> bool {
            let inner = field
                .kind()
                .as_message()
                .map(|message| Vec::from_iter(message.fields()))
                .unwrap_or_default();
            inner.iter().any(|inner| rule_of(inner).operator_only || hides_one(inner))
        }
        for kind in KINDS {
            for field in spec_of(kind).fields().filter(|field| !rule_of(field).operator_only) {
                assert!(!hides_one(&field), "{}", field.full_name());
            }
        }
    }
}
