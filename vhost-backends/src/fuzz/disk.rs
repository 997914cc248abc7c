//! The fuzz target for the window of a disk.

use std::rc::Rc;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use bulkhead_abi::blk::DiskPage;
use bulkhead_abi::{Call, Command, Consumer, Producer, Reply, Window, WindowCore};
use bulkhead_host::memory::{self, Shared};
use vm_memory::{Bytes, VolatileMemory};
use zerocopy::IntoBytes;

use super::input::plausible;
use super::rig;
use super::rig::{AVAILABLE, BUFFERS, DISK_BYTES, FuzzRig, MEMORY_BYTES};
use crate::services::blk::grant::{DiskAction, DiskGrant};
use crate::tender::grant::{Answered, identify};
use crate::tender::requests::{RequestOwner, Requests};
use crate::vhost_user::Direction;

/// Whatever a component writes, only the writable buffers of requests in flight change, and the
/// disk keeps its size. Returns how many commands were granted.
pub fn window(bytes: &[u8]) -> usize {
    const LEN: u64 = 1024;
    let mut input = Unstructured::new(bytes);
    let mut rig = FuzzRig::started();
    let mut granted = 0;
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
    // Of the three requests, only the first still awaits a command. The tender has taken the second back, and
    // the third is gone.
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
        let at = plausible(input, LEN)? as u32;
        let written = plausible(input, LEN)? as u32;
        let len = plausible(input, 24)? as u8;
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

    let found = rig.peek(0, MEMORY_BYTES);
    let allowed = writable(0) as usize..(writable(0) + LEN) as usize;
    expected[allowed.clone()].copy_from_slice(&found[allowed]);
    assert!(found == expected, "tenant memory changed outside the grant");
    let content = memory::read_whole(&disk_file).unwrap();
    assert!(
        content.len() as u64 == DISK_BYTES
            && (!read_only || content.iter().all(|&byte| byte == rig::DISK_FILL))
    );
    granted
}
