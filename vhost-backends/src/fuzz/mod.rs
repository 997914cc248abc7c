//! Fuzz targets for the three things that an outsider writes: messages, virtqueues and the window,
//! which has one for each service.
//! Each drives the real code, and panics if a promise breaks.
#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

mod rig;
mod share;
mod switch;

use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use bulkhead_abi::blk::DiskPage;
use bulkhead_abi::{Call, Command, Consumer, Producer, Reply, Window, WindowCore};
use bulkhead_host::memory::{self, Shared};
use vm_memory::{Bytes, VolatileMemory};
use zerocopy::IntoBytes;

use self::rig::{AVAILABLE, BUFFERS, DISK_BYTES, FuzzRig, MEMORY_BYTES, QUEUE_SIZE, USED};
pub use self::share::share;
pub use self::switch::switch;
use crate::services::blk::grant::{DiskAction, DiskGrant};
use crate::tender::grant::{Answered, identify};
use crate::tender::requests::{RequestOwner, Requests};
use crate::vhost_user::Direction;

/// Mostly below `bound`, where values mean something, and sometimes anything.
fn plausible(input: &mut Unstructured, bound: u64) -> Result<u64> {
    match input.int_in_range(0..=15)? {
        0 => input.arbitrary(),
        1 => Ok(u64::MAX - input.int_in_range(0..=bound)?),
        _ => input.int_in_range(0..=bound),
    }
}

/// Whatever a frontend says, the port lives to serve the next one. Returns how many messages it took.
pub fn messages(bytes: &[u8]) -> usize {
    let (mut input, mut rig, mut accepted) = (Unstructured::new(bytes), FuzzRig::started(), 0);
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
    let (mut input, mut rig, mut sound) = (Unstructured::new(bytes), FuzzRig::started(), 0);
    let mut churn = |input: &mut Unstructured| -> Result<()> {
        for index in 0..QUEUE_SIZE {
            let address = if input.ratio(1, 3)? {
                plausible(input, QUEUE_SIZE)? << 4
            } else {
                plausible(input, MEMORY_BYTES)?
            };
            let (len, flags, next) = (
                plausible(input, 32)? as u32,
                input.choose(&[0, 1, 1, 2, 2, 2, 3, 4, 7])?,
                plausible(input, QUEUE_SIZE)?,
            );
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
        // A status byte may be aimed at the used ring itself.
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

/// Whatever a component writes, only the writable buffers of requests in flight change, and the
/// disk keeps its size. Returns how many commands were granted.
pub fn window(bytes: &[u8]) -> usize {
    const LEN: u64 = 1024;
    let (mut input, mut rig, mut granted) = (Unstructured::new(bytes), FuzzRig::started(), 0);
    let read_only = input.arbitrary().unwrap_or(false);
    let (disk_file, mut disk) = rig.disk(read_only);
    let grant = DiskGrant {
        bytes: DISK_BYTES,
        read_only,
        layers: input.arbitrary::<bool>().unwrap_or(false).into(),
    };
    let writable = |request: u64| BUFFERS + request * 4 * LEN + 2 * LEN;
    for request in 0..3 {
        rig.describe(
            2 * request,
            writable(request) - 2 * LEN,
            LEN as u32,
            1,
            2 * request as u16 + 1,
        );
        rig.describe(2 * request + 1, writable(request), LEN as u32, 2, 0);
        rig.poke(AVAILABLE + 4 + 2 * request, (2 * request as u16).as_bytes());
    }
    rig.poke(AVAILABLE + 2, 3u16.as_bytes());
    let mut requests = Requests::default();
    rig.port.pop(3, 3, |taken| _ = requests.insert(0, taken, Duration::ZERO));
    let ids = [0, 1, 2].map(|slot| requests.offer(slot, 7 + slot as u64, Duration::ZERO).id);
    // Of the three, one is the component's no longer, and one is gone.
    requests.set_owner(1, RequestOwner::Tender);
    requests.remove(2);
    let mut expected = rig.peek(0, MEMORY_BYTES);

    let window = Shared::<Window<DiskPage>>::create("window").unwrap();
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    let mut attack = |input: &mut Unstructured| -> Result<()> {
        let call = Call {
            op: if input.ratio(3, 4)? {
                input.int_in_range(0..=9)?
            } else {
                input.int_in_range(10..=22)?
            },
            request: if input.ratio(1, 16)? {
                input.arbitrary()?
            } else {
                *input.choose(&[ids[0], ids[0], ids[1], ids[2]])?
            },
            resource: input.ratio(1, 16)?.into(),
            start: plausible(input, LEN)? as u32,
            offset: plausible(input, DISK_BYTES)?,
            len: plausible(input, LEN)? as u32,
            ..Call::default()
        };
        let (at, written, len) = (
            plausible(input, LEN)? as u32,
            plausible(input, LEN)? as u32,
            plausible(input, 24)? as u8,
        );
        let _ = producer.push(
            &window.commands,
            Command { call, reply: Reply { at, written, len, bytes: [0xff; 23] } }.encode(),
        );
        producer.publish(&window.commands);
        if input.ratio(1, 8)? {
            let place =
                std::mem::offset_of!(WindowCore, commands) + input.int_in_range(0..=1024)?;
            window
                .mapping()
                .as_volatile_slice()
                .write_obj(input.arbitrary::<u64>()?, place)
                .unwrap();
        }
        while let Ok(Some(entry)) = consumer.pop(&window.commands) {
            let command = Command::decode(entry);
            let Ok(Answered::Request { slot, .. }) =
                identify(&command, &requests, grant.max_commands())
            else {
                continue;
            };
            let Ok(action) = grant.check(&command, |direction| requests[slot].chain.len(direction))
            else {
                continue;
            };
            let (chain, reply) = (&requests[slot].chain, command.reply);
            assert!(reply.written <= chain.len(Direction::Writable));
            chain.write(reply.at, &reply.bytes[..reply.len.into()]);
            if let DiskAction::Call(call) = action {
                disk.start(slot, call, Rc::clone(chain), Duration::ZERO);
                while disk.submit(Duration::ZERO) || disk.next_report(Duration::ZERO).is_none() {}
            }
            granted += 1;
        }
        window.reset();
        (producer, consumer) = Default::default();
        Ok(())
    };
    while !input.is_empty() && attack(&mut input).is_ok() {}

    let (found, allowed) =
        (rig.peek(0, MEMORY_BYTES), writable(0) as usize..(writable(0) + LEN) as usize);
    expected[allowed.clone()].copy_from_slice(&found[allowed]);
    assert!(found == expected, "tenant memory changed outside the grant");
    let content = memory::read_whole(&disk_file).unwrap();
    assert!(
        content.len() as u64 == DISK_BYTES
            && (!read_only || content.iter().all(|&byte| byte == rig::DISK_FILL))
    );
    granted
}

#[cfg(test)]
mod tests {
    /// Also insists that the input gets past the first checks.
    fn run_seeded(target: fn(&[u8]) -> usize, seeds: u64) {
        let run = |seed| {
            let mut bytes = [0; 4096];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            target(&bytes)
        };
        let reached: usize = (0..seeds).map(run).sum();
        assert!(reached > 200, "only {reached} inputs got through");
    }

    #[test]
    fn seeded_messages() {
        run_seeded(super::messages, 30);
    }

    #[test]
    fn seeded_virtqueues() {
        run_seeded(super::virtqueue, 300);
    }

    #[test]
    fn seeded_windows() {
        run_seeded(super::window, 1000);
    }

    #[test]
    fn seeded_shares() {
        run_seeded(super::share, 300);
    }

    #[test]
    fn seeded_switches() {
        run_seeded(super::switch, 300);
    }
}
