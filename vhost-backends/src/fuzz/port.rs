//! The fuzz targets for what a frontend and its tenant write: messages and virtqueues.

use std::os::unix::fs::FileExt;

use arbitrary::{Result, Unstructured};
use zerocopy::IntoBytes;

use super::input::plausible;
use super::rig::{AVAILABLE, FuzzRig, MEMORY_BYTES, QUEUE_SIZE, USED};

/// Whatever a frontend says, the port lives to serve the next one. Returns how many messages it took.
pub fn messages(bytes: &[u8]) -> usize {
    let mut input = Unstructured::new(bytes);
    let mut rig = FuzzRig::started();
    let mut accepted = 0;
    let mut talk = |input: &mut Unstructured| -> Result<()> {
        let request = input.int_in_range(0..=45)?;
        let words = *input.choose(&[0, 1, 1, 1, 1, 3, 5, 5, 9])?;
        let word = |input: &mut Unstructured| match input.int_in_range(0..=2)? {
            0 => Ok(plausible(input, 2)? | plausible(input, QUEUE_SIZE)? << 32),
            1 => Ok(plausible(input, MEMORY_BYTES >> 12)? << 12),
            _ => plausible(input, 2),
        };
        let body = (0..words).map(|_| word(input)).collect::<Result<Vec<_>>>()?;
        let choices = [&rig.memory, &rig.eventfd, &rig.ledger].map(Clone::clone);
        let fds = (0..*input.choose(&[0, 1, 1, 2])?)
            .map(|_| input.choose(&choices).cloned())
            .collect::<Result<Vec<_>>>()?;
        rig.send(request, &body, &fds);
        rig.complete_all();
        if rig.is_connected() {
            accepted += 1
        } else {
            rig.start()
        }
        Ok(())
    };
    while !input.is_empty() && talk(&mut input).is_ok() {}
    rig.start();
    assert!(rig.is_connected());
    accepted
}

/// Whatever the rings and the ledger hold, a chain stays inside the tenant's memory and each
/// completion is counted once. Returns how many chains were sound.
pub fn virtqueue(bytes: &[u8]) -> usize {
    let mut input = Unstructured::new(bytes);
    let mut rig = FuzzRig::started();
    let mut sound = 0;
    let mut churn = |input: &mut Unstructured| -> Result<()> {
        for index in 0..QUEUE_SIZE {
            let address = if input.ratio(1, 3)? {
                plausible(input, QUEUE_SIZE)? << 4
            } else {
                plausible(input, MEMORY_BYTES)?
            };
            let len = plausible(input, 32)? as u32;
            let flags = input.choose(&[0, 1, 1, 2, 2, 2, 3, 4, 7])?;
            let next = plausible(input, QUEUE_SIZE)?;
            rig.describe(index, address, len.wrapping_mul(8), *flags, next as u16);
            rig.poke(AVAILABLE + 4 + 2 * index, (plausible(input, QUEUE_SIZE)? as u16).as_bytes());
        }
        let used = rig.word(USED + 2);
        rig.poke(AVAILABLE + 2, used.wrapping_add(plausible(input, 4)? as u16).as_bytes());
        if input.ratio(1, 4)? {
            rig.ledger
                .write_all_at(
                    plausible(input, 1 << 17)?.as_bytes(),
                    8 * input.int_in_range(2..=QUEUE_SIZE + 3)?,
                )
                .unwrap();
        }
        let rejected = rig.shared.rejected.get();
        let completed = rig.complete_all();
        sound += completed;
        // A rejected chain's failure status may be written over the used ring itself, so the used index is
        // checked only if no chain was rejected.
        if rig.shared.rejected.get() == rejected {
            assert_eq!(rig.word(USED + 2).wrapping_sub(used), completed as u16);
        }
        rig.restart_queue();
        Ok(())
    };
    while !input.is_empty() && churn(&mut input).is_ok() {}
    assert!(rig.is_connected());
    assert!(rig.peek(MEMORY_BYTES, 4096) == [0; 4096], "the file changed beyond the region");
    sound
}
