//! Requests on a raw disk, and the commands that they must give.

use virtio_bindings::virtio_blk::*;

use super::*;

const WRITEBACK: u64 = 1 << VIRTIO_BLK_F_FLUSH;

fn disk() -> DiskSettings {
    DiskSettings {
        bytes: 1 << 20,
        block_bytes: 512,
        serial: *b"serial-0123456789abc",
        ..Default::default()
    }
}

fn request(kind: u32, sector: u64, payload: u32, room: u32) -> Request {
    let head = transmute!([u64::from(kind), sector, 0, 0]);
    Request {
        id: 7,
        features: WRITEBACK,
        readable: 16 + payload,
        writable: room + 1,
        head,
        ..Default::default()
    }
}

fn range(kind: u32, sector: u64, sectors: u32, flags: u32) -> Request {
    let head =
        transmute!([u64::from(kind), 0, sector, u64::from(flags) << 32 | u64::from(sectors)]);
    Request { head, ..request(kind, 0, 16, 0) }
}

fn op(command: Command) -> Op {
    Op::from_repr(command.call.op).unwrap()
}

/// The status of a command that ends its request without a host call.
fn verdict(command: Command) -> u32 {
    assert_eq!((op(command), command.call.completes, command.reply.len), (Op::Reply, 1, 1));
    command.reply.bytes[0].into()
}

#[test]
fn a_read_is_one_command_that_completes() {
    let command = Blk { disk: disk() }.request(&request(VIRTIO_BLK_T_IN, 8, 0, 4096));
    let Call { offset, len, start, completes, request, .. } = command.call;
    assert_eq!(
        (op(command), offset, len, start, completes, request),
        (Op::Read, 4096, 4096, 0, 1, 7)
    );
    assert_eq!(command.reply, Reply::new(4096, [VIRTIO_BLK_S_OK as u8], 4097));
}

#[test]
fn a_tenant_without_flush_hears_of_a_change_only_after_a_flush() {
    let mut blk = Blk { disk: disk() };
    for change in [request(VIRTIO_BLK_T_OUT, 0, 512, 0), range(VIRTIO_BLK_T_WRITE_ZEROES, 0, 1, 0)]
    {
        assert_eq!(blk.request(&change).call.completes, 1);
        let first = blk.request(&Request { features: 0, ..change });
        assert_eq!((first.call.completes, first.reply.len), (0, 0));
        let second = blk.outcome(first.call, Ok(()));
        assert_eq!((op(second), second.call.completes), (Op::Flush, 1));
        assert_eq!(verdict(blk.outcome(second.call, Err(HostError::Failed))), VIRTIO_BLK_S_IOERR);
    }
}

#[test]
fn bad_requests_get_the_status_that_the_specification_names() {
    let mut blk = Blk { disk: disk() };
    for (bad, status) in [
        (request(VIRTIO_BLK_T_IN, 2048, 0, 512), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_IN, u64::MAX, 0, 512), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_IN, u64::MAX / 512, 0, 1024), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_IN, 0, 512, 0), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_OUT, 0, 0, 512), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_OUT, 0, 511, 0), VIRTIO_BLK_S_IOERR),
        (Request { readable: 15, ..request(VIRTIO_BLK_T_FLUSH, 0, 0, 0) }, VIRTIO_BLK_S_IOERR),
        (request(99, 0, 0, 0), VIRTIO_BLK_S_UNSUPP),
        (
            range(VIRTIO_BLK_T_DISCARD, 0, 1, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP),
            VIRTIO_BLK_S_UNSUPP,
        ),
        (range(VIRTIO_BLK_T_WRITE_ZEROES, 0, 1, 2), VIRTIO_BLK_S_UNSUPP),
        (range(VIRTIO_BLK_T_WRITE_ZEROES, 0, u32::MAX, 0), VIRTIO_BLK_S_IOERR),
        (request(VIRTIO_BLK_T_DISCARD, 0, 32, 0), VIRTIO_BLK_S_UNSUPP),
    ] {
        assert_eq!(verdict(blk.request(&bad)), status, "{bad:?}");
    }
}

#[test]
fn a_read_only_disk_refuses_every_change() {
    let mut blk = Blk { disk: DiskSettings { read_only: 1, ..disk() } };
    for change in [
        request(VIRTIO_BLK_T_OUT, 0, 512, 0),
        range(VIRTIO_BLK_T_DISCARD, 0, 1, 0),
        range(VIRTIO_BLK_T_WRITE_ZEROES, 0, 1, 0),
    ] {
        assert_eq!(verdict(blk.request(&change)), VIRTIO_BLK_S_IOERR);
    }
}

#[test]
fn zeroing_falls_back_until_the_host_can_do_it_but_a_discard_does_not() {
    let mut blk = Blk { disk: disk() };
    let mut command =
        blk.request(&range(VIRTIO_BLK_T_WRITE_ZEROES, 2, 4, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP));
    for expected in [Op::Punch, Op::Zero, Op::Fill] {
        assert_eq!((op(command), command.call.offset, command.call.len), (expected, 1024, 2048));
        command = blk.outcome(command.call, Err(HostError::Unsupported));
    }
    assert_eq!(verdict(command), VIRTIO_BLK_S_IOERR);

    let discard = blk.request(&range(VIRTIO_BLK_T_DISCARD, 2, 4, 0));
    assert_eq!(verdict(blk.outcome(discard.call, Err(HostError::Unsupported))), VIRTIO_BLK_S_OK);
}

#[test]
fn the_serial_is_cut_to_the_buffer() {
    let mut blk = Blk { disk: disk() };
    let put = blk.request(&request(VIRTIO_BLK_T_GET_ID, 0, 0, 6));
    assert_eq!(&put.reply.bytes[..put.reply.len.into()], b"serial");
    assert_eq!(blk.outcome(put.call, Ok(())).reply, Reply::new(6, [0], 7));
}
