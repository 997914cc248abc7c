//! Calls that cannot be made yet: those that conflict with one under way, and those that wait for a lock.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

/// Linux does not announce that a host program has released a lock, so a wait polls with a growing interval.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_millis(50);

/// The most waits for file locks on one port. Each wait occupies a descriptor of the tenant's virtqueue, and
/// the tenant needs some left to send an unlock.
const MAX_WAITS_PER_PORT: usize = 64;
/// The most waits for file locks on all ports together. Each wait occupies a request slot, and a port may take
/// only a part of the slots that are free, so many must stay free.
const MAX_WAITS: usize = bulkhead_abi::MAX_IN_FLIGHT / 2;

/// Something that only one call at a time may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallClaim {
    /// The right to change a directory or a file, by device and inode. The host would make nearly all such
    /// calls run one at a time anyway.
    Inode(u64, u64),
    /// The set of descriptions that hold the locks of a node, by its handle.
    Locks(u64),
    /// The file position of an open file, by its handle.
    Position(u64),
    /// The spare descriptors that a close needs to release many locks at once.
    Descriptions,
}

/// The claims of one call, which it gets all at once or not at all.
pub type CallClaims = [Option<CallClaim>; 2];

struct Wait {
    port: u16,
    retry: Duration,
    /// None while a worker is trying the lock.
    due: Option<Duration>,
}

/// The claims that are held, the calls that queue for them, and the calls that wait for a file lock.
#[derive(Default)]
pub struct CallQueue {
    claimed: HashSet<CallClaim>,
    queue: VecDeque<(usize, CallClaims)>,
    /// The calls that wait for a file lock, by slot.
    waits: BTreeMap<usize, Wait>,
    /// No wait is due before this.
    earliest: Option<Duration>,
}

impl CallQueue {
    fn try_claim(&mut self, claims: CallClaims) -> bool {
        let is_free = claims.iter().flatten().all(|claim| !self.claimed.contains(claim));
        if is_free {
            self.claimed.extend(claims.iter().flatten());
        }
        is_free
    }

    /// Takes the claims, or else queues the slot and returns false. A call does not overtake a queued call
    /// that wants the same claim.
    pub fn claim(&mut self, slot: usize, claims: CallClaims) -> bool {
        let is_behind = |(_, wanted): &(usize, CallClaims)| {
            claims.iter().flatten().any(|&claim| wanted.contains(&Some(claim)))
        };
        let has_claimed = !self.queue.iter().any(is_behind) && self.try_claim(claims);
        if !has_claimed {
            self.queue.push_back((slot, claims));
        }
        has_claimed
    }

    pub fn unclaim(&mut self, claims: CallClaims) {
        for claim in claims.iter().flatten() {
            self.claimed.remove(claim);
        }
    }

    /// Returns the first queued slot that can run, and takes its claims for it.
    pub fn next_runnable(&mut self) -> Option<usize> {
        let mut wanted = HashSet::<CallClaim>::new();
        let place = self.queue.iter().position(|(_, claims)| {
            let is_free = claims
                .iter()
                .flatten()
                .all(|claim| !self.claimed.contains(claim) && !wanted.contains(claim));
            wanted.extend(claims.iter().flatten().filter(|claim| !self.claimed.contains(claim)));
            is_free
        })?;
        self.queue.remove(place).filter(|&(_, claims)| self.try_claim(claims)).map(|(slot, _)| slot)
    }

    /// Schedules another try at a file lock. Returns false if there are too many waits.
    pub fn wait(&mut self, slot: usize, port: u16, now: Duration) -> bool {
        let retry = match self.waits.get(&slot) {
            Some(wait) => LAST_RETRY.min(wait.retry * 2),
            None if self.waits.len() >= MAX_WAITS => return false,
            None if self.waits.values().filter(|wait| wait.port == port).count()
                < MAX_WAITS_PER_PORT =>
            {
                FIRST_RETRY
            }
            None => return false,
        };
        self.waits.insert(slot, Wait { port, retry, due: Some(now + retry) });
        self.earliest = self.earliest.into_iter().chain([now + retry]).min();
        true
    }

    pub fn end_wait(&mut self, slot: usize) {
        self.waits.remove(&slot);
    }

    pub fn is_waiting(&self, slot: usize) -> bool {
        self.waits.get(&slot).is_some_and(|wait| wait.due.is_some())
    }

    pub fn has_waited(&self, slot: usize) -> bool {
        self.waits.contains_key(&slot)
    }

    pub fn waits(&self) -> usize {
        self.waits.len()
    }

    /// Makes the waits that `chosen` picks due at once, after an unlock or an interrupt.
    pub fn retry_now(&mut self, chosen: impl Fn(usize) -> bool) {
        for (_, wait) in
            self.waits.iter_mut().filter(|(slot, wait)| wait.due.is_some() && chosen(**slot))
        {
            wait.due = Some(Duration::ZERO);
            self.earliest = Some(Duration::ZERO);
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.earliest
    }

    pub fn take_due(&mut self, now: Duration) -> Vec<usize> {
        if self.earliest.is_none_or(|earliest| now < earliest) {
            return Vec::new();
        }
        let due = self
            .waits
            .iter_mut()
            .filter_map(|(&slot, wait)| wait.due.take_if(|due| *due <= now).map(|_| slot))
            .collect();
        self.earliest = self.waits.values().filter_map(|wait| wait.due).min();
        due
    }

    /// Removes the chosen calls that are queued or wait for a lock, and returns their slots. A call that a
    /// worker is trying stays.
    pub fn withdraw(&mut self, chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        let waiting = self.waits.keys().copied().filter(|&slot| self.is_waiting(slot));
        let slots: Vec<_> = self
            .queue
            .iter()
            .map(|&(slot, _)| slot)
            .chain(waiting)
            .filter(|&slot| chosen(slot))
            .collect();
        self.queue.retain(|(slot, _)| !slots.contains(slot));
        slots.iter().for_each(|&slot| self.end_wait(slot));
        slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_needs_two_directories_is_not_starved_by_those_that_need_one() {
        let ([a, b, c], mut call_queue) =
            ([1, 2, 3].map(|inode| Some(CallClaim::Inode(0, inode))), CallQueue::default());
        assert!(call_queue.claim(0, [a, None]) && call_queue.claim(1, [b, None]));
        assert!(
            !call_queue.claim(2, [a, b])
                && !call_queue.claim(3, [a, None])
                && call_queue.claim(4, [c, c])
        );
        call_queue.unclaim([a, None]);
        assert_eq!(call_queue.next_runnable(), None);
        assert!(!call_queue.claim(5, [a, None]));
        call_queue.unclaim([b, None]);
        assert_eq!([call_queue.next_runnable(), call_queue.next_runnable()], [Some(2), None]);
        call_queue.unclaim([a, b]);
        assert_eq!([call_queue.next_runnable(), call_queue.next_runnable()], [Some(3), None]);
    }
}
