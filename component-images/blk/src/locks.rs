//! Tasks taking turns. One that has to wait does so at the tender, where that is no hang.
//!
//! Things are taken in the order of [`Lockable`]'s variants, so no two tasks wait for each other.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering::{Relaxed, Release};

use bulkhead_abi::HostError;
use bulkhead_abi::blk::Op;

use crate::host::{BUFFER_BYTES, BUFFERS_AT, Host};

pub const BUFFERS: usize = 32;
pub const CLAIMS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lockable {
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
pub struct TaskLocks {
    held: RefCell<Vec<Lockable>>,
    /// A bit for each that is in use.
    claims: Cell<u32>,
    buffers: Cell<u32>,
    wanted: RefCell<Vec<Lockable>>,
}

impl TaskLocks {
    fn pool(&self, lockable: Lockable) -> Option<&Cell<u32>> {
        match lockable {
            Lockable::Claim => Some(&self.claims),
            Lockable::Buffer => Some(&self.buffers),
            _ => None,
        }
    }

    fn try_lock(&self, lockable: Lockable) -> Option<usize> {
        if let Some(pool) = self.pool(lockable) {
            let index = pool.get().trailing_ones();
            pool.set(pool.get() | 1u32.checked_shl(index)?);
            return Some(index as usize);
        }
        let mut held = self.held.borrow_mut();
        (!held.contains(&lockable)).then(|| held.push(lockable)).map(|()| 0)
    }

    pub fn is_held(&self, lockable: Lockable) -> bool {
        self.held.borrow().contains(&lockable)
    }
}

pub struct TaskGuard<'a> {
    host: &'a Host,
    lockable: Lockable,
    /// Which one, where there are several.
    pub index: usize,
}

impl TaskGuard<'_> {
    /// A buffer's place in the scratch.
    pub fn at(&self) -> usize {
        BUFFERS_AT + self.index * BUFFER_BYTES
    }
}

impl Drop for TaskGuard<'_> {
    fn drop(&mut self) {
        let locks = &self.host.locks;
        match locks.pool(self.lockable) {
            Some(pool) => pool.set(pool.get() & !(1 << self.index)),
            None => locks.held.borrow_mut().retain(|&lockable| lockable != self.lockable),
        }
        let mut wanted = locks.wanted.borrow_mut();
        if wanted.contains(&self.lockable) {
            wanted.clear();
            self.host.page.wakes.fetch_add(1, Release);
        }
    }
}

impl Host {
    pub async fn lock(&self, lockable: Lockable) -> Result<TaskGuard<'_>, HostError> {
        loop {
            if let Some(index) = self.locks.try_lock(lockable) {
                return Ok(TaskGuard { host: self, lockable, index });
            }
            if !self.locks.wanted.borrow().contains(&lockable) {
                self.locks.wanted.borrow_mut().push(lockable);
            }
            self.call(Op::Wait, 0, 0, self.page.wakes.load(Relaxed) as usize, 0).await?;
        }
    }

    pub fn buffer(&self) -> impl Future<Output = Result<TaskGuard<'_>, HostError>> {
        self.lock(Lockable::Buffer)
    }
}
