//! Fails when something that passes between two releases changes and its version does not.
//!
//! A size or a sample message would miss two counters that swap places, or a type that nobody
//! listed. So this reads the source, and takes a checksum of every definition that can cross a
//! process's boundary, with the constants that it names. Comments, visibility and the order of the
//! definitions do not count.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Expr, ImplItem, Item, Visibility, parse_quote};

/// What one version stands for.
struct Contract {
    constant: &'static str,
    /// The version, and the checksum that it has.
    recorded: (u64, u32),
    /// Every type in these that is serialized or laid out in memory counts.
    sources: &'static [&'static str],
    /// These have a version of their own, and count only where a type in the sources names them.
    others: &'static [&'static str],
    /// These compute a layout by hand, so all their constants and their `encode` and `decode` count.
    by_hand: &'static [&'static str],
}

#[test]
fn what_passes_between_a_backends_processes_changes_only_with_the_format() {
    let contract = Contract {
        constant: "bulkhead_host::ipc::FORMAT",
        recorded: (9, 0x6e6e5251),
        sources: &["host/src", "recovery/src", "vhost-backends/src", "vmms/src"],
        others: &[
            "component-images/abi/src",
            "component-images/linux-abi/src",
            "vhost-backends/src/shared/control",
            "vhost-backends/src/fuzz",
            "vmms/src/driver",
            "vmms/src/machine",
        ],
        by_hand: &[
            "recovery/src/forwarding.rs",
            "recovery/src/ledger.rs",
            "recovery/src/slots.rs",
            "vhost-backends/src/services/blk/state.rs",
            "vhost-backends/src/shared/handles.rs",
            "vhost-backends/src/services/net/backlog.rs",
            "vhost-backends/src/services/net/tap.rs",
            "vhost-backends/src/vhost_user/ledger_file.rs",
            "vhost-backends/src/services/fs/journal.rs",
        ],
    };
    contract.check(bulkhead_host::ipc::FORMAT.into());
}

#[test]
fn a_sealed_components_window_changes_only_with_its_version() {
    let contract = Contract {
        constant: "bulkhead_abi::VERSION",
        recorded: (8, 0x471879f2),
        sources: &["component-images/abi/src"],
        others: &[],
        by_hand: &["component-images/abi/src"],
    };
    contract.check(bulkhead_abi::VERSION.into());
}

#[test]
fn a_domains_window_and_journal_change_only_with_their_version() {
    let contract = Contract {
        constant: "bulkhead_linux_abi::window::VERSION",
        recorded: (1, 0xb4510c02),
        sources: &["component-images/linux-abi/src", "component-images/linux-init/src"],
        others: &[],
        by_hand: &[
            "component-images/linux-init/src/files/journal.rs",
            "component-images/linux-init/src/files/nodes.rs",
            "component-images/linux-init/src/files/replay.rs",
            "component-images/linux-abi/src/queue/mod.rs",
            "component-images/linux-abi/src/window.rs",
        ],
    };
    contract.check(bulkhead_linux_abi::window::VERSION);
}

#[test]
fn only_a_change_that_another_release_would_misread_counts() {
    const SOURCE: &str = "const N: usize = 2; const TIMEOUT: u8 = 1; struct Local { a: u8 }
        #[derive(FromBytes)] struct Page { a: Word, b: [Word; N] }
        #[derive(Deserialize)] enum Order { #[serde(rename = \"x\")] Stop }
        fn hear() { let order: (Order, u8) = ipc::receive(line)?; }";
    let of = |text: &str| checksum(&[Source::parse(text, Part::Source, false)]);
    for (from, to, counts) in [
        ("a: Word, b: [Word; N]", "b: [Word; N], a: Word", true),
        ("= 2", "= 3", true),
        ("\"x\"", "\"y\"", true),
        ("(Order, u8)", "(Order, u16)", true),
        ("struct Local", "#[derive(Serialize)] struct Local", true),
        ("= 1", "= 2", false),
        ("a: u8", "a: u16", false),
        ("a: Word", "/** Why. */ pub a: Word", false),
        ("(FromBytes)", "(Debug, FromBytes)", false),
    ] {
        assert_eq!(of(&SOURCE.replace(from, to)) != of(SOURCE), counts, "{to}");
    }
}

impl Contract {
    fn check(&self, version: u64) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let files_of = |places: &[&str]| -> BTreeSet<_> {
            places.iter().flat_map(|place| rust_files(&root.join(place))).collect()
        };
        let [own, others, by_hand] = [self.sources, self.others, self.by_hand].map(files_of);
        let parse = |path: &PathBuf| {
            let part = if others.contains(path) { Part::Other } else { Part::Source };
            Source::parse(&fs::read_to_string(path).unwrap(), part, by_hand.contains(path))
        };
        let found = checksum(&Vec::from_iter(own.union(&others).map(parse)));
        let next = version + u64::from(version == self.recorded.0);
        assert!(
            (version, found) == self.recorded,
            "a layout or a message has changed. Make {} {next}, and put `recorded: ({next}, \
             {found:#010x})` in {}. Keep the version only if no release has it yet, or if nothing \
             but a name in memory has changed.",
            self.constant,
            file!(),
        );
    }
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    assert!(path.exists(), "{} has moved", path.display());
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.ends_with("tests.rs") => Vec::new(),
        Err(_) => {
            Vec::from_iter(path.extension().filter(|&kind| kind == "rs").map(|_| path.into()))
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Source,
    Other,
}

struct Definition {
    name: String,
    text: String,
    /// Otherwise it counts only if one that counts names it.
    always_counts: bool,
}

/// The definitions of one file that can be part of a layout.
struct Source {
    definitions: Vec<Definition>,
    part: Part,
    is_by_hand: bool,
}

/// A type with one of these can cross a process's boundary.
const CROSSING: [&str; 6] =
    ["Serialize", "Deserialize", "FromBytes", "TryFromBytes", "IntoBytes", "FromRepr"];

/// The control protocol's enums that the shared state holds as numbers, so that no type there names them.
const NAMED_BY_NUMBER: [&str; 2] = ["State", "Fault"];

impl Source {
    fn parse(text: &str, part: Part, is_by_hand: bool) -> Self {
        let mut file = syn::parse_file(text).unwrap();
        Strip.visit_file_mut(&mut file);
        let mut source = Self { definitions: Vec::new(), part, is_by_hand };
        source.visit_file(&file);
        source
    }

    fn add(&mut self, name: &dyn ToString, tokens: &dyn ToTokens, always_counts: bool) {
        let (name, text) = (name.to_string(), tokens.to_token_stream().to_string());
        if !["FORMAT", "VERSION", "_"].contains(&&*name) {
            self.definitions.push(Definition { name, text, always_counts });
        }
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        let is_own = self.part == Part::Source;
        let has = |attributes: &[Attribute], names: &[&str]| {
            words(&text_of(attributes)).any(|word| names.contains(&word))
        };
        match item {
            Item::Mod(module) if has(&module.attrs, &["test"]) => return,
            Item::Struct(syn::ItemStruct { attrs, ident, .. })
            | Item::Enum(syn::ItemEnum { attrs, ident, .. }) => {
                // The numbers of an enum's variants can be stored without any trait.
                let is_numbered = matches!(item, Item::Enum(choice) if has(attrs, &["repr"])
                    || self.is_by_hand && choice.variants.iter().all(|one| one.fields.is_empty()));
                if is_numbered || has(attrs, &CROSSING) {
                    let is_named = NAMED_BY_NUMBER.iter().any(|name| ident == name);
                    self.add(ident, item, is_own || is_named && has(attrs, &["FromRepr"]));
                } else if self.is_by_hand {
                    self.add(ident, item, false);
                }
            }
            Item::Const(constant) => self.add(&constant.ident, item, self.is_by_hand),
            Item::Type(alias) => self.add(&alias.ident, item, self.is_by_hand),
            Item::Impl(block) => {
                let name = block.trait_.as_ref().map(|(_, path, _)| text_of(&[path]));
                if name.is_some_and(|name| words(&name).any(|word| CROSSING.contains(&word))) {
                    self.add(&text_of(&[&block.self_ty]), item, is_own);
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        match item {
            ImplItem::Const(constant) => self.add(&constant.ident, item, self.is_by_hand),
            ImplItem::Fn(syn::ImplItemFn { sig, .. })
                if self.is_by_hand
                    && (sig.constness.is_some()
                        || sig.ident == "encode"
                        || sig.ident == "decode") =>
            {
                self.add(&"", item, true);
            }
            _ => {}
        }
        visit::visit_impl_item(self, item);
    }

    /// A message can be a tuple, which has no definition but the type that it is received as.
    fn visit_local(&mut self, local: &syn::Local) {
        if let (syn::Pat::Type(typed), Some(value)) = (&local.pat, &local.init)
            && text_of(&[&value.expr]).starts_with("ipc :: receive")
        {
            self.add(&"", &typed.ty, self.part == Part::Source);
        }
        visit::visit_local(self, local);
    }

    fn visit_expr(&mut self, expression: &Expr) {
        if let Expr::Path(path) = expression
            && text_of(&[path]).starts_with("ipc :: receive ::")
        {
            self.add(&"", path, self.part == Part::Source);
        }
        visit::visit_expr(self, expression);
    }
}

/// Removes what no other process can observe.
struct Strip;

impl VisitMut for Strip {
    fn visit_visibility_mut(&mut self, visibility: &mut Visibility) {
        *visibility = Visibility::Inherited;
    }

    fn visit_attributes_mut(&mut self, attributes: &mut Vec<Attribute>) {
        let is_one_of = |attribute: &Attribute, names: &[&str]| {
            names.iter().any(|name| attribute.path().is_ident(name))
        };
        attributes.retain(|attribute| is_one_of(attribute, &["cfg", "derive", "repr", "serde"]));
        for attribute in attributes.iter_mut().filter(|one| is_one_of(one, &["derive"])) {
            let text = text_of(&[&attribute]);
            let kept = words(&text).filter(|word| CROSSING.contains(word));
            let kept = kept.map(|word| quote::format_ident!("{word}"));
            *attribute = parse_quote!(#[derive(#(#kept),*)]);
        }
    }

    /// The formatter adds a comma when the fields no longer fit a line.
    fn visit_fields_named_mut(&mut self, fields: &mut syn::FieldsNamed) {
        fields.named.pop_punct();
        visit_mut::visit_fields_named_mut(self, fields);
    }
}

fn text_of(parts: &[impl ToTokens]) -> String {
    parts.iter().map(|part| part.to_token_stream().to_string()).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

/// A name means its own file's definition. Failing that it means the sources', and then any other.
fn checksum(sources: &[Source]) -> u32 {
    let all = || {
        sources.iter().enumerate().flat_map(|(file, source)| {
            source.definitions.iter().map(move |definition| (file, definition))
        })
    };
    let mut pending: Vec<_> = all().filter(|(_, definition)| definition.always_counts).collect();
    let mut counted = BTreeSet::new();
    while let Some((file, definition)) = pending.pop() {
        if !counted.insert((&definition.text, file)) {
            continue;
        }
        for word in words(&definition.text) {
            let named: Vec<_> = all().filter(|(_, other)| other.name == word).collect();
            let distance = |other: usize| (other != file, sources[other].part != Part::Source);
            let nearest = named.iter().map(|&(other, _)| distance(other)).min();
            pending.extend(named.iter().filter(|&&(other, _)| Some(distance(other)) == nearest));
        }
    }
    let texts: Vec<_> = counted.iter().map(|(text, _)| text.as_str()).collect();
    crc32fast::hash(texts.join("\n").as_bytes())
}
