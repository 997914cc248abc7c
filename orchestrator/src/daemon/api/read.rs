//! Get, list and watch.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bulkhead_proto::selector::Selector;
use bulkhead_proto::watch_event::Type;
use bulkhead_proto::{
    EncodedPage, Key, Kind, ListRequest, Object, Selection, WatchEvent, WatchRequest, nearest,
};
use prost::bytes::Bytes;
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::invalid;
use super::stream::ResponseSender;
use crate::daemon::context::Daemon;
use crate::daemon::store::StoreState;

const DEFAULT_PAGE: usize = 500;
const MAX_PAGE: usize = 1000;
/// Well below the 4 MiB that gRPC clients accept by default.
const MAX_PAGE_BYTES: usize = 2 << 20;
const SUGGESTED_FROM: usize = 1000;
const WATCH_BATCH: usize = 256;

/// The name nearest to that of a missing object, among those that the caller may see.
pub fn suggestion(state: &StoreState, caller: &Caller, missing: &Key) -> String {
    let neighbours = state.range(missing.kind, Some(&missing.namespace), None).take(SUGGESTED_FROM);
    nearest(
        &missing.name,
        neighbours.filter(|(key, _)| caller.may_see(key)).map(|(key, _)| &key.name),
    )
}

pub fn find(state: &StoreState, caller: &Caller, key: &Key) -> Result<Arc<Object>, Status> {
    state.get(key).cloned().ok_or_else(|| {
        let place = if key.namespace.is_empty() {
            String::new()
        } else {
            format!(" in the namespace {:.63}", key.namespace.escape_debug().to_string())
        };
        Status::not_found(format!(
            "there is no {:.200}{place}{}",
            key.to_string(),
            suggestion(state, caller, key)
        ))
    })
}

/// Which objects a list or a watch is about.
pub struct ObjectFilter {
    caller: Caller,
    kind: Kind,
    namespace: Option<String>,
    labels: Selector,
    selection: Selection,
}

impl ObjectFilter {
    pub fn new(caller: &Caller, selection: Option<Selection>) -> Result<Self, Status> {
        let selection = selection.unwrap_or_default();
        Ok(Self {
            kind: caller.kind(&selection.kind, AccessMode::Read)?,
            namespace: caller.scope(&selection.namespace)?,
            labels: Selector::parse(&selection.label_selector).map_err(invalid)?,
            caller: caller.clone(),
            selection,
        })
    }

    /// Applies every part of the filter but the labels, which can change.
    fn covers(&self, key: &Key, object: &Object) -> bool {
        let is = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        key.kind == self.kind
            && (self.kind.rule().host_wide
                || is(self.namespace.as_deref().unwrap_or(""), &key.namespace))
            && is(&self.selection.name, &key.name)
            && (self.selection.owner.is_empty() || self.selection.owner == object.meta().owner)
            && self.caller.may_see(key)
    }

    fn matches(&self, key: &Key, object: &Object) -> bool {
        self.covers(key, object)
            && (self.labels.is_empty() || self.labels.matches(&object.meta().labels))
    }
}

pub fn list(daemon: &Daemon, caller: &Caller, request: ListRequest) -> Result<EncodedPage, Status> {
    let filter = ObjectFilter::new(caller, request.selection)?;
    let size = match request.page_size as usize {
        0 => DEFAULT_PAGE,
        size @ ..=MAX_PAGE => size,
        _ => return Err(Status::invalid_argument(format!("pageSize: can be at most {MAX_PAGE}"))),
    };
    let after = match request.page_token.split_once('/') {
        Some((namespace, name)) => Some(Key::new(filter.kind, namespace, name)),
        None if request.page_token.is_empty() => None,
        None => return Err(Status::invalid_argument("pageToken: is not one that a page gave")),
    };
    Ok(daemon.store.read(|state| {
        let candidates = state.stored(filter.kind, filter.namespace.as_deref(), after);
        let mut rest =
            candidates.filter(|(key, stored)| filter.matches(key, &stored.object)).peekable();
        let mut items = Vec::with_capacity(size);
        let mut bytes = 0;
        let mut last = None;
        while let Some((key, stored)) =
            rest.next_if(|_| items.len() < size && bytes < MAX_PAGE_BYTES)
        {
            items.push(caller.view(stored));
            (bytes, last) = (bytes + caller.view(stored).len(), Some(key));
        }
        let last = last.filter(|_| rest.peek().is_some());
        EncodedPage {
            items: gather(&items),
            next_page_token: last
                .map_or_else(String::new, |last| format!("{}/{}", last.namespace, last.name)),
            resource_version: state.revision(),
        }
    }))
}

/// Copies the items into one allocation.
fn gather(items: &[&[u8]]) -> Vec<Bytes> {
    const CACHE_LINE: usize = 64;
    // Touch each cache line first. A large store is not in the processor's cache, and these misses
    // overlap, while those of the copy would not.
    for item in items {
        for byte in item.iter().step_by(CACHE_LINE).chain(item.last()) {
            std::hint::black_box(*byte);
        }
    }
    let mut page = Bytes::from(items.concat());
    items.iter().map(|item| page.split_to(item.len())).collect()
}

/// A watch's position in the store's index of changes. Events are read from the store and are not queued, so a slow
/// watcher costs no memory, and still sees the last state of every object.
pub struct Watcher {
    filter: ObjectFilter,
    seen: u64,
    /// Changes up to this revision make up the initial listing, which leaves out deletions.
    starting_until: u64,
    /// The revisions between the one that the watch resumed from and the one at which it opened.
    missed: RangeInclusive<u64>,
    /// Under a label selector, the objects that the watcher may believe to match.
    shown: Option<BTreeSet<Key>>,
}

impl Watcher {
    pub fn new(daemon: &Daemon, caller: &Caller, request: WatchRequest) -> Result<Self, Status> {
        let filter = ObjectFilter::new(caller, request.selection)?;
        let seen = request.resource_version;
        daemon.store.read(|state| {
            if seen != 0 && state.changes_after(seen).is_none() {
                return Err(too_old());
            }
            // Find the objects that the client may have seen matching. If an object has changed since the revision that
            // the watch resumes from, its old labels are unknown, so assume that it matched.
            let may_match = |(key, object): &(&Key, &Arc<Object>)| {
                let has_changed = object.meta().resource_version > seen;
                object.meta().created_version <= seen
                    && filter.covers(key, object)
                    && (has_changed || filter.matches(key, object))
            };
            let range = state.range(filter.kind, filter.namespace.as_deref(), None);
            let shown = (!filter.labels.is_empty())
                .then(|| range.filter(may_match).map(|(key, _)| key.clone()).collect());
            Ok(Self {
                starting_until: if seen == 0 { state.revision() } else { 0 },
                missed: seen..=state.revision(),
                filter,
                seen,
                shown,
            })
        })
    }

    /// Returns the next events, and whether there may be more already.
    fn advance(&mut self, state: &StoreState) -> Result<(Vec<WatchEvent>, bool), Status> {
        if state.changes_after(self.seen.max(self.starting_until)).is_none() {
            return Err(too_old());
        }
        let mut events = Vec::new();
        let since = self.seen;
        for (revision, change) in state.changes_regardless(since).take(WATCH_BATCH) {
            self.seen = revision;
            let key = change.object.key();
            let object = &change.object;
            if !self.filter.covers(&key, object)
                || (change.is_deletion && revision <= self.starting_until)
            {
                continue;
            }
            let has_labels = self.filter.labels.matches(&object.meta().labels);
            let is_in = has_labels && !change.is_deletion;
            let was_in = match &mut self.shown {
                Some(shown) if is_in => !shown.insert(key),
                // The object was deleted while the client was away, so the labels that the client saw are unknown.
                // Report the deletion if the client could have known the object.
                Some(_) if change.is_deletion && self.missed.contains(&revision) => {
                    has_labels || object.meta().created_version <= *self.missed.start()
                }
                Some(shown) => shown.remove(&key) || has_labels,
                None => {
                    change.is_deletion
                        || (object.meta().created_version <= since
                            && revision > self.starting_until)
                }
            };
            let kind = match (was_in, is_in) {
                (false, false) => continue,
                (false, true) => Type::Added,
                (true, true) => Type::Modified,
                (true, false) => Type::Deleted,
            };
            events.push(WatchEvent {
                r#type: kind.into(),
                resource: Some(self.filter.caller.show(object)),
                resource_version: revision,
            });
        }
        Ok((events, self.seen != since))
    }

    pub async fn run(
        mut self,
        daemon: Arc<Daemon>,
        responses: ResponseSender<WatchEvent>,
    ) -> Result<(), Status> {
        let mut revisions = daemon.store.subscribe();
        loop {
            revisions.mark_unchanged();
            let (events, has_more) =
                tokio::task::block_in_place(|| daemon.store.read(|state| self.advance(state)))?;
            for event in events {
                responses.send(event).await?;
            }
            if !has_more && revisions.changed().await.is_err() {
                return Ok(());
            }
        }
    }
}

fn too_old() -> Status {
    Status::out_of_range("the changes since that resourceVersion are not known; list again")
}
