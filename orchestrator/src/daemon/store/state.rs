//! Every object, in memory, with indexes so that no operation has to scan all objects.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use bulkhead_proto::{Key, Kind, Object, rules};

use crate::daemon::usage::QuotaUsage;

/// A watch can resume across this many deletions.
const REMEMBERED_DELETIONS: usize = 4096;

/// The last thing that happened to an object.
#[derive(Clone)]
pub struct LastChange {
    pub object: Arc<Object>,
    pub is_deletion: bool,
}

/// An object with its cached encodings.
pub struct Stored {
    pub object: Arc<Object>,
    /// The encoded resource, whole and as tenants see it, so that a list only copies bytes.
    pub encoded: Box<[u8]>,
    pub redacted: Box<[u8]>,
}

/// The objects at one revision, and their indexes.
#[derive(Default)]
pub struct StoreState {
    objects: BTreeMap<Key, Stored>,
    /// For each object, those that depend on it, and those derived from it.
    dependents: BTreeMap<Key, BTreeSet<Key>>,
    derived: BTreeMap<Key, BTreeSet<Key>>,
    usage: HashMap<String, QuotaUsage>,
    changes: BTreeMap<u64, LastChange>,
    deletions: VecDeque<u64>,
    pub(super) revision: u64,
    /// Deletions up to this revision are not in `changes`.
    pub(super) forgotten_until: u64,
}

/// The objects that must exist for as long as this one does.
pub fn dependencies(object: &Object) -> Vec<Key> {
    let metadata = object.meta();
    let is_declared = !metadata.namespace.is_empty() && metadata.owner.is_empty();
    let namespace = is_declared.then(|| Key::of_namespace(&metadata.namespace));
    rules::references(object).into_iter().map(|(_, key)| key).chain(namespace).collect()
}

impl StoreState {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.objects.get(key).map(|stored| &stored.object)
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = (&Key, &Arc<Object>)> {
        self.objects.iter().map(|(key, stored)| (key, &stored.object))
    }

    /// The objects of a kind in order, in one namespace or in all, from just after a key.
    pub fn range<'a>(
        &'a self,
        kind: Kind,
        namespace: Option<&'a str>,
        after: Option<Key>,
    ) -> impl Iterator<Item = (&'a Key, &'a Arc<Object>)> {
        self.stored(kind, namespace, after).map(|(key, stored)| (key, &stored.object))
    }

    pub fn stored<'a>(
        &'a self,
        kind: Kind,
        namespace: Option<&'a str>,
        after: Option<Key>,
    ) -> impl Iterator<Item = (&'a Key, &'a Stored)> {
        let first = Key::new(kind, namespace.unwrap_or(""), "");
        let start =
            after.filter(|after| *after > first).map_or(Bound::Included(first), Bound::Excluded);
        // An upper bound for the range: every valid name sorts before this character.
        let beyond = char::MAX.to_string();
        let end = Key::new(kind, namespace.unwrap_or(&beyond), &beyond);
        let is_past = matches!(&start, Bound::Excluded(after) if *after >= end);
        let range = (!is_past).then(|| self.objects.range((start, Bound::Excluded(end))));
        range.into_iter().flatten()
    }

    pub fn dependents(&self, key: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.dependents.get(key).into_iter().flatten()
    }

    pub fn derived(&self, key: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.derived.get(key).into_iter().flatten()
    }

    pub fn usage(&self, namespace: &str) -> QuotaUsage {
        self.usage.get(namespace).copied().unwrap_or_default()
    }

    /// The changes after a revision. None if some of them are forgotten, or the revision is yet to
    /// come.
    pub fn changes_after(&self, revision: u64) -> Option<impl Iterator<Item = (u64, &LastChange)>> {
        let is_known = (self.forgotten_until..=self.revision).contains(&revision);
        is_known.then(|| self.changes_regardless(revision))
    }

    pub fn changes_regardless(&self, revision: u64) -> impl Iterator<Item = (u64, &LastChange)> {
        self.changes
            .range(revision.saturating_add(1)..)
            .map(|(&revision, change)| (revision, change))
    }

    /// Stores or removes an object, and returns the previous one.
    pub(super) fn set(&mut self, key: &Key, object: Option<Arc<Object>>) -> Option<Arc<Object>> {
        let old = self.objects.remove(key).map(|old| old.object);
        if let Some(old) = &old {
            self.index(key, old, false);
        }
        if let Some(object) = object {
            self.index(key, &object, true);
            let [encoded, redacted] =
                [&*object, &object.redacted()].map(|view| view.encode_as_resource().into());
            self.objects.insert(key.clone(), Stored { object, encoded, redacted });
        }
        old
    }

    fn index(&mut self, key: &Key, object: &Arc<Object>, present: bool) {
        for (links, targets) in [
            (&mut self.dependents, dependencies(object)),
            (&mut self.derived, Vec::from_iter(object.owner())),
        ] {
            for target in targets {
                let sources = links.entry(target.clone()).or_default();
                _ = if present { sources.insert(key.clone()) } else { sources.remove(key) };
                if sources.is_empty() {
                    links.remove(&target);
                }
            }
        }
        self.count(&key.namespace, QuotaUsage::of(object), present);
        let revision = object.meta().resource_version;
        if present {
            self.changes
                .insert(revision, LastChange { object: Arc::clone(object), is_deletion: false });
        } else {
            self.changes.remove(&revision);
        }
    }

    /// Adds to a namespace's usage, or takes from it.
    pub(super) fn count(&mut self, namespace: &str, usage: QuotaUsage, adds: bool) {
        let total = self.usage.entry(namespace.into()).or_default();
        *total = total.combine(usage, if adds { u64::saturating_add } else { u64::saturating_sub });
        if *total == QuotaUsage::default() {
            self.usage.remove(namespace);
        }
    }

    pub(super) fn remember_deletion(&mut self, revision: u64, object: Arc<Object>) {
        self.changes.insert(revision, LastChange { object, is_deletion: true });
        self.deletions.push_back(revision);
        if self.deletions.len() > REMEMBERED_DELETIONS
            && let Some(oldest) = self.deletions.pop_front()
        {
            self.changes.remove(&oldest);
            self.forgotten_until = oldest;
        }
    }

    pub(super) fn last_deletion(&self) -> u64 {
        self.deletions.back().copied().unwrap_or(self.forgotten_until)
    }
}
