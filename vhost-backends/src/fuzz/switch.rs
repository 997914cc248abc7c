//! The fuzz target for the window of a switch.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use bulkhead_abi::net::{
    Forward, NetPage, OP_FORWARD, RECORDS_PER_PORT, RecordKey, SCRATCH_IN_BYTES, SCRATCH_OUT_BYTES,
    SCRATCH_OUT_IN_WINDOW,
};
use bulkhead_abi::{MAX_PORTS, Window};
use bulkhead_host::memory::Shared;
use vm_memory::VolatileMemory;

use super::input::plausible;
use super::rig::{BUFFERS, FuzzRig, MEMORY_BYTES};
use crate::services::net::SharedSwitch;
use crate::services::net::grant::{check, rewritten_frames};
use crate::tender::grant::{Answered, identify};
use crate::tender::requests::RequestOwner;
use crate::vhost_user::Direction;

/// Whatever a component commands, the check passes only a command that forwards a frame which awaits one, names
/// ports and records that can exist, and stays within the scratch buffers. Returns how many commands were
/// granted.
pub fn switch(bytes: &[u8]) -> usize {
    let mut input = Unstructured::new(bytes);
    let mut rig = FuzzRig::started();
    // The parts overlap, so that a frame can be longer than the scratch.
    let part = (BUFFERS, input.int_in_range(1..=MEMORY_BYTES - BUFFERS).unwrap_or(1) as u32);
    let mut requests = rig.take_request(&vec![part; input.int_in_range(1..=4).unwrap_or(1)], None);
    let id = requests.offer(0, 7, Duration::ZERO).id;
    let window = Shared::<Window<NetPage>>::create("window").unwrap();
    let state = SharedSwitch::create("switch").unwrap();
    let mut granted = 0;
    let mut attack = |input: &mut Unstructured| -> Result<()> {
        let forward = forward(input, id)?;
        let awaits_command = input.ratio(7, 8)?;
        let awaiting = RequestOwner::Component { event: 7, since: Duration::ZERO };
        requests.set_owner(0, if awaits_command { awaiting } else { RequestOwner::Tender });
        requests[0].commands = 0;
        let Ok(Answered::Request { slot, .. }) = identify(&forward.into(), &requests, 1) else {
            return Ok(());
        };
        if check(&forward, &requests[slot].chain).is_err() {
            return Ok(());
        }
        assert!(forward.op == OP_FORWARD && awaits_command && forward.request == id);

        // The tender indexes with these numbers, and would panic at one that is out of range.
        for (RecordKey { port, index }, value) in forward.records() {
            state.ports[usize::from(port)].journal[usize::from(index)].set(value);
            window.page.ports[usize::from(port)].records[usize::from(index)].store(value, Relaxed);
        }
        let len = requests[slot].chain.len(Direction::Readable) as usize;
        state.ports[0].count_sent(len, forward.discard);
        assert!(usize::from(forward.to) < MAX_PORTS || forward.to >= Forward::MANY);
        assert!(len <= SCRATCH_IN_BYTES || forward.to == Forward::NOBODY);
        let scratch = window.mapping().get_slice(SCRATCH_OUT_IN_WINDOW, SCRATCH_OUT_BYTES);
        scratch.unwrap().subslice(0, forward.rewritten as usize).unwrap();
        // The component also writes the lengths of the frames in the outgoing scratch.
        let mut word = 0;
        for _ in 0..input.int_in_range(0..=3)? {
            let len = plausible(input, 64)?;
            window.page.scratch_out[word].store(len, Relaxed);
            word += 1 + len.min(64).div_ceil(8) as usize;
        }
        let rewritten = if input.ratio(3, 4)? { 8 * word as u32 } else { forward.rewritten };
        let bytes = window.mapping().as_volatile_slice();
        if let Ok(frames) = rewritten_frames(bytes, &Forward { rewritten, ..forward }) {
            assert!(frames.len() <= bulkhead_abi::net::MAX_REWRITTEN_FRAMES);
            assert!(
                frames.iter().map(|frame| 8 + frame.len()).sum::<usize>() <= rewritten as usize
            );
        }
        granted += 1;
        Ok(())
    };
    while !input.is_empty() && attack(&mut input).is_ok() {}
    granted
}

fn forward(input: &mut Unstructured, id: u64) -> Result<Forward> {
    let key = |input: &mut Unstructured| -> Result<RecordKey> {
        let port = near(input, MAX_PORTS as u64)? as u16;
        Ok(RecordKey { port, index: near(input, RECORDS_PER_PORT as u64)? as u16 })
    };
    Ok(Forward {
        op: if input.ratio(7, 8)? { OP_FORWARD } else { input.int_in_range(0..=22)? },
        discard: plausible(input, 7)? as u8,
        to: match input.int_in_range(0..=3)? {
            0 => Forward::NOBODY - input.int_in_range(0..=2)?,
            _ => near(input, MAX_PORTS as u64)? as u16,
        },
        request: if input.ratio(15, 16)? { id } else { id ^ 1 << input.int_in_range(0..=63)? },
        needs: input.arbitrary::<u8>()?.into(),
        rewritten: near(input, SCRATCH_OUT_BYTES as u64)? as u32,
        records: plausible(input, 3)? as u16,
        written: key(input)?,
        value: input.arbitrary::<u8>()?.into(),
        cancelled: key(input)?,
        ..Forward::default()
    })
}

/// Draws a number like [`plausible`], but often within one of `bound`, to find checks that are off by one.
fn near(input: &mut Unstructured, bound: u64) -> Result<u64> {
    if input.ratio(1, 8)? {
        input.int_in_range(bound - 1..=bound + 1)
    } else {
        plausible(input, bound)
    }
}
