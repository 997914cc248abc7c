//! The requests in flight, and who must act next on each.

use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::{Command, MAX_IN_FLIGHT, SLOT_BITS, slot_of};

use crate::vhost_user::{Chain, Taken, TenantMemory};

/// Who must act next on a request.
#[derive(Debug, Clone, Copy)]
pub enum RequestOwner {
    /// The request waits to be offered to this generation.
    Tender,
    /// The component owes a command for the event with this number.
    Component { event: u64, since: Duration },
    /// This command's host call is under way, or its frame waits behind its port's earlier frames.
    Host(Command),
}

/// A request that the tender has taken from a port, and has not released.
pub struct InFlight {
    /// Rises in submission order, and survives replay.
    pub serial: u64,
    /// The component's name for the request, or zero until it is offered. No id is used twice, so none
    /// outlives its generation.
    pub id: u64,
    pub taken_at: Duration,
    pub port: u16,
    pub queue: u16,
    pub head: u16,
    pub chain: Rc<Chain>,
    /// How many commands the component has given for it in this generation.
    pub commands: u32,
    /// Its ring has stopped or its frontend has gone. The tender drops the request when it next owns it, and
    /// leaves it in the ledger.
    pub orphaned: bool,
    owner: RequestOwner,
}

impl InFlight {
    pub fn owner(&self) -> RequestOwner {
        self.owner
    }

    pub fn is_at_component(&self) -> bool {
        matches!(self.owner, RequestOwner::Component { .. })
    }
}

/// The table of requests in flight. A request's index in it is its *slot*.
#[derive(Default)]
pub struct Requests {
    slots: Vec<Option<InFlight>>,
    free: Vec<usize>,
    /// Chain allocations that are kept for reuse. The allocator is slow when a whole batch of chains is freed and
    /// allocated at once.
    spare_chains: Vec<Rc<Chain>>,
    no_memory: Rc<TenantMemory>,
    last_serial: u64,
    at_component: usize,
}

impl Requests {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() == MAX_IN_FLIGHT
    }

    pub fn at_component(&self) -> usize {
        self.at_component
    }

    #[inline(always)]
    pub fn insert(
        &mut self,
        port: u16,
        Taken { queue, head, chain }: Taken,
        now: Duration,
    ) -> usize {
        self.last_serial += 1;
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let mut spare = self.spare_chains.pop();
        let chain = match spare.as_mut().and_then(Rc::get_mut) {
            Some(place) => {
                *place = chain;
                spare.expect("it has a place")
            }
            None => Rc::new(chain),
        };
        let serial = self.last_serial;
        self.slots[slot] = Some(InFlight {
            serial,
            id: 0,
            taken_at: now,
            port,
            queue,
            head,
            chain,
            commands: 0,
            orphaned: false,
            owner: RequestOwner::Tender,
        });
        slot
    }

    /// Adds a request of the tender's own, with no buffers. It counts as the first port's, from a queue that no port
    /// may have.
    pub fn insert_own(&mut self, queue: u16, now: Duration) -> usize {
        self.insert(0, Taken { queue, head: 0, chain: Chain::empty(&self.no_memory) }, now)
    }

    #[inline]
    pub fn remove(&mut self, slot: usize) {
        self.set_owner(slot, RequestOwner::Tender);
        self.free.push(slot);
        let mut chain = self.slots[slot].take().expect("the slot is in use").chain;
        if let Some(own) = Rc::get_mut(&mut chain) {
            *own = Chain::empty(&self.no_memory);
            self.spare_chains.push(chain);
        }
    }

    /// Gives the request a new id, and makes the component its owner.
    #[inline]
    pub fn offer(&mut self, slot: usize, event: u64, now: Duration) -> &mut InFlight {
        self.set_owner(slot, RequestOwner::Component { event, since: now });
        let request = &mut self[slot];
        request.id = event << SLOT_BITS | slot as u64;
        request.commands = 0;
        request
    }

    #[inline(always)]
    pub fn set_owner(&mut self, slot: usize, owner: RequestOwner) {
        let request = &mut self[slot];
        let was_at_component = request.is_at_component();
        request.owner = owner;
        let is_at_component = request.is_at_component();
        self.at_component =
            self.at_component + usize::from(is_at_component) - usize::from(was_at_component);
    }

    /// The slot of the request that a component named.
    #[inline]
    pub fn find(&self, id: u64) -> Option<usize> {
        let slot = slot_of(id);
        self.slots.get(slot)?.as_ref().filter(|request| request.id == id && id != 0).map(|_| slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &InFlight)> {
        self.slots.iter().enumerate().filter_map(|(slot, request)| Some((slot, request.as_ref()?)))
    }

    /// The slots whose requests match, in submission order.
    pub fn select(&self, wanted: impl Fn(&InFlight) -> bool) -> Vec<usize> {
        let mut slots: Vec<_> =
            self.iter().filter(|(_, request)| wanted(request)).map(|(slot, _)| slot).collect();
        slots.sort_unstable_by_key(|&slot| self[slot].serial);
        slots
    }

    /// The number and the time of the oldest event that awaits a command.
    pub fn oldest_unanswered(&self) -> Option<(u64, Duration)> {
        let unanswered = self.iter().filter_map(|(_, request)| match request.owner {
            RequestOwner::Component { event, since } => Some((event, since)),
            RequestOwner::Tender | RequestOwner::Host(_) => None,
        });
        unanswered.min()
    }
}

/// Panics on an empty slot, so it is only for slots that the tender itself keeps. An id from a component
/// goes through `find`.
impl std::ops::Index<usize> for Requests {
    type Output = InFlight;

    fn index(&self, slot: usize) -> &InFlight {
        self.slots[slot].as_ref().expect("the slot is in use")
    }
}

impl std::ops::IndexMut<usize> for Requests {
    fn index_mut(&mut self, slot: usize) -> &mut InFlight {
        self.slots[slot].as_mut().expect("the slot is in use")
    }
}
