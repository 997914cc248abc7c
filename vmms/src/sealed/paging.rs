//! Four-level page tables at guest-physical address zero. No entry maps the tables themselves, so
//! the guest can neither read nor change them.

use bulkhead_host::memory::PAGE_BYTES;

use crate::layout::Access;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;

/// A component's page tables, as they are built.
pub struct PageTables(Vec<[u64; 512]>);

impl PageTables {
    pub fn new() -> Self {
        Self(vec![[0; 512]])
    }

    pub fn map(&mut self, address: u64, physical: u64, len: usize, access: Access) {
        // With the accessed and dirty bits already set, the processor never writes a table.
        let rights = match access {
            Access::Read => NO_EXECUTE,
            Access::Write => NO_EXECUTE | WRITABLE | DIRTY,
            Access::Execute => 0,
        };
        for offset in (0..len as u64).step_by(PAGE_BYTES) {
            *self.leaf(address + offset) = (physical + offset) | PRESENT | USER | ACCESSED | rights;
        }
    }

    /// Maps a page that the processor reads on its own, and that ring 3 cannot.
    pub fn map_for_processor(&mut self, address: u64, physical: u64) {
        *self.leaf(address) = physical | PRESENT | ACCESSED | NO_EXECUTE;
    }

    /// Puts a page among the tables, and returns its physical address.
    pub fn add_page(&mut self, content: [u64; 512]) -> u64 {
        self.0.push(content);
        ((self.0.len() - 1) * PAGE_BYTES) as u64
    }

    fn leaf(&mut self, address: u64) -> &mut u64 {
        let index = |level: u32| (address >> (12 + 9 * level)) as usize % 512;
        let mut table = 0;
        for level in [3, 2, 1] {
            if self.0[table][index(level)] == 0 {
                self.0[table][index(level)] =
                    self.add_page([0; 512]) | PRESENT | WRITABLE | USER | ACCESSED;
            }
            table = self.0[table][index(level)] as usize / PAGE_BYTES;
        }
        &mut self.0[table][index(0)]
    }

    pub fn entries(&self) -> &[u64] {
        self.0.as_flattened()
    }
}
