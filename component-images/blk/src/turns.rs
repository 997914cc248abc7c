//! Tasks taking turns. One that has to wait does so at the tender, where that is no hang.
//!
//! Things are taken in the order of [`Thing`]'s variants, so no two tasks wait for each other.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering::{Relaxed, Release};

use bulkhead_abi::HostError;
use bulkhead_abi::blk::Op;

use crate::host::{BUFFER_BYTES, BUFFERS_AT, Host};

pub const BUFFERS: usize = 32;
pub const CLAIMS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Thing {
    /// The volume's cluster that begins here.
    Cluster(u64),
    /// The L1 entry at this place in the file.
    Table(u64),
    /// Any of the journal's records for allocations.
    Claim,
    Pool,
    /// The aligned piece of a table that direct I/O writes whole.
    Sector(u64),
    /// Any of the buffers.
    Buffer,
    Expander,
    /// A piece of a layer's table that is being loaded.
    Page(usize, u64),
}

#[derive(Default)]
pub struct Turns {
    held: RefCell<Vec<Thing>>,
    /// A bit for each that is in use.
    claims: Cell<u32>,
    buffers: Cell<u32>,
    wanted: RefCell<Vec<Thing>>,
}

impl Turns {
    fn pool(&self, thing: Thing) -> Option<&Cell<u32>> {
        match thing {
            Thing::Claim => Some(&self.claims),
            Thing::Buffer => Some(&self.buffers),
            _ => None,
        }
    }

    fn try_take(&self, thing: Thing) -> Option<usize> {
        if let Some(pool) = self.pool(thing) {
            let index = pool.get().trailing_ones();
            pool.set(pool.get() | 1u32.checked_shl(index)?);
            return Some(index as usize);
        }
        let mut held = self.held.borrow_mut();
        (!held.contains(&thing)).then(|| held.push(thing)).map(|()| 0)
    }

    pub fn is_held(&self, thing: Thing) -> bool {
        self.held.borrow().contains(&thing)
    }
}

pub struct Turn<'a> {
    host: &'a Host,
    thing: Thing,
    /// Which one, where there are several.
    pub index: usize,
}

impl Turn<'_> {
    /// A buffer's place in the scratch.
    pub fn at(&self) -> usize {
        BUFFERS_AT + self.index * BUFFER_BYTES
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let turns = &self.host.turns;
        match turns.pool(self.thing) {
            Some(pool) => pool.set(pool.get() & !(1 << self.index)),
            None => turns.held.borrow_mut().retain(|&thing| thing != self.thing),
        }
        let mut wanted = turns.wanted.borrow_mut();
        if wanted.contains(&self.thing) {
            wanted.clear();
            self.host.page.wakes.fetch_add(1, Release);
        }
    }
}

impl Host {
    pub async fn take(&self, thing: Thing) -> Result<Turn<'_>, HostError> {
        loop {
            if let Some(index) = self.turns.try_take(thing) {
                return Ok(Turn { host: self, thing, index });
            }
            if !self.turns.wanted.borrow().contains(&thing) {
                self.turns.wanted.borrow_mut().push(thing);
            }
            self.call(Op::Wait, 0, 0, self.page.wakes.load(Relaxed) as usize, 0).await?;
        }
    }

    pub fn buffer(&self) -> impl Future<Output = Result<Turn<'_>, HostError>> {
        self.take(Thing::Buffer)
    }
}
