//! What a switch's faults do to the frames that pass through it.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};

use bulkhead_backends::control::{Fault, Request, Rollout};
use bulkhead_e2e::backend::{Backend, Site};
use bulkhead_e2e::frames::{checked_segment, mac, number_of, numbered, tcp};
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::nic::{FULL, Nic, PLAIN};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_faulty::SWITCH_ATTACKS;
use bulkhead_host::process::Process;
use bulkhead_images::faulty;
use bulkhead_recovery::{Cause, Failpoint};
use rustix::process::Signal;

use crate::switch::{addresses, introduce, plug_in};
use crate::takeover::doom;

crate::tests! {
    component_faults_lose_duplicate_and_reorder_nothing,
    a_tenders_death_loses_and_repeats_nothing,
    a_successor_goes_on_from_the_segment_that_was_next,
    frames_from_a_tap_arrive_once_through_500_kills [Taps],
    a_tap_loses_nothing_when_the_tender_dies [Taps],
    ports_take_turns_with_the_scratch,
    a_hostile_switch_is_contained,
    the_same_command_resumes_after_total_loss,
}

/// A checked stream of numbered frames from one port to the next, which takes no offloads. Every
/// fourth frame needs a checksum, so it goes through the scratch and could be overtaken. More
/// frames are in flight than a ring holds, so many pass through the backlog.
pub struct Stream {
    received: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Stream {
    pub fn start(switch: &Backend, port: usize) -> Self {
        const WINDOW: u64 = 600;
        let [mut sender, mut receiver] = [(port, FULL), (port + 1, PLAIN)]
            .map(|(port, features)| Nic::connect(&switch.port(port), features));
        introduce(&mut receiver, port as u32 + 1);
        let [from, to] = [port, port + 1].map(|port| mac(port as u32));
        let (received, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (shown, stopping) = (Arc::clone(&received), Arc::clone(&stop));
        let thread = thread::spawn(move || {
            let (mut sent, mut next) = (0u64, 0);
            while !stopping.load(Relaxed) || next < sent {
                while sent < next + WINDOW && !stopping.load(Relaxed) {
                    let (header, frame) = match sent % 4 {
                        0 => tcp([from, to], addresses(0), 1, &sent.to_le_bytes(), None),
                        _ => ([0; 10], numbered(from, to, sent, 60 + sent as usize % 1400)),
                    };
                    sender.send_on(0, header, &frame);
                    sent += 1;
                }
                if next == sent {
                    continue;
                }
                let frame = receiver.receive().frame;
                let number = match frame[12] {
                    8 => u64::from_le_bytes(
                        *checked_segment(&frame).payload().first_chunk().unwrap(),
                    ),
                    _ => number_of(&frame),
                };
                assert!(number == next, "frame {number} came in place of {next}");
                next += 1;
                shown.store(next, Relaxed);
            }
        });
        Self { received, stop, thread }
    }

    #[track_caller]
    fn await_frames(&self, count: u64) {
        let goal = self.received.load(Relaxed) + count;
        eventually("frames have come", || {
            (self.received.load(Relaxed) >= goal || self.thread.is_finished()).then_some(())
        });
        assert!(!self.thread.is_finished());
    }

    pub fn finish(self) {
        self.await_frames(1);
        self.stop.store(true, Relaxed);
        self.thread.join().unwrap();
        print!("[{} frames] ", self.received.load(Relaxed));
    }
}

fn component_faults_lose_duplicate_and_reorder_nothing() {
    let switch = Backend::switch(4, &[]);
    // The two streams compete for the scratch.
    let streams = [0, 2].map(|port| Stream::start(&switch, port));
    for round in 0..1000 {
        streams[round % 2].await_frames(300);
        switch.inject(match round % 20 {
            0 => Fault::Hang,
            1..5 => Fault::DropRequest,
            _ => Fault::Crash,
        });
    }
    streams.into_iter().for_each(Stream::finish);
    let replayed = switch.status().requests_replayed;
    print!("[{replayed} replayed] ");
    assert!(replayed > 2000);
}

fn a_tenders_death_loses_and_repeats_nothing() {
    use Failpoint::*;
    let switch = Backend::switch(2, &[]);
    let stream = Stream::start(&switch, 0);
    for at in [
        RequestTaken,
        FrameDelivered,
        BacklogDelivered,
        CompletionAnnounced,
        UsedEntryWritten,
        UsedIndexPublished,
        LedgerCleared,
    ] {
        for skip in [0, 1, 7, 100] {
            assert!(doom(&switch, at, skip).ends_within(TIMEOUT), "{at:?} was never reached");
            stream.await_frames(500);
        }
    }
    for round in 0..100 {
        match round % 10 {
            0 => _ = switch.ask(&Request::Rollout(Rollout::Restart)),
            _ => _ = switch.inject(Fault::KillTender),
        }
        stream.await_frames(500);
    }
    stream.finish();
}

fn a_successor_goes_on_from_the_segment_that_was_next() {
    const SEGMENTS: u8 = 4;
    let switch = Backend::switch(3, &[]);
    let [mut sender, mut receivers @ ..] = plug_in(&switch, [FULL, PLAIN, PLAIN]);
    let payload: Vec<_> = (0..SEGMENTS).flat_map(|segment| [segment; 1000]).collect();
    // No port has this destination address, so the frame is flooded to both receivers.
    let (header, frame) = tcp([mac(0), mac(9)], addresses(0), 1, &payload, Some(1000));
    for skip in 0..2 * u64::from(SEGMENTS) {
        let tender = doom(&switch, Failpoint::FrameDelivered, skip);
        sender.send_on(0, header, &frame);
        sender.settle();
        assert!(tender.ends_within(TIMEOUT));
        for receiver in &mut receivers {
            let frames = std::iter::from_fn(|| receiver.try_receive());
            let segments: Vec<_> =
                frames.map(|received| checked_segment(&received.frame).payload()[0]).collect();
            assert_eq!(segments, Vec::from_iter(0..SEGMENTS), "after delivery {skip}");
        }
    }
}

/// No failpoint can lie inside a system call, so this kills the tender at arbitrary moments while
/// it is busy with its taps.
fn frames_from_a_tap_arrive_once_through_500_kills() {
    const WINDOW: u64 = 200;
    Namespace::default().enter(|| {
        std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap();
        let switch = Backend::switch(1, &["--tap", "sw0", "--tap", "sw1"]);
        ip("link set sw0 up
            link set sw1 up
            address add 10.0.0.2/24 dev sw0
            neighbour add 10.0.0.1 lladdr 02:00:00:00:00:09 dev sw0\n");
        let [mut nic] = plug_in(&switch, [PLAIN]);
        let host = UdpSocket::bind("10.0.0.2:7").unwrap();
        let datagram = |number: u64| numbered(mac(0), mac(0), number, 30 + number as usize % 100);
        let (mut sent, mut next) = (0, 0);
        thread::scope(|scope| {
            let killer =
                scope.spawn(|| (0..500).for_each(|_| _ = switch.inject(Fault::KillTender)));
            while !killer.is_finished() || next < sent {
                while sent < next + WINDOW && !killer.is_finished() {
                    host.send_to(&datagram(sent), "10.0.0.1:7").unwrap();
                    sent += 1;
                }
                while next < sent {
                    let found = number_of(&nic.receive().frame[42..]);
                    assert!(found == next, "frame {found} came in place of {next}");
                    next += 1;
                }
            }
        });
        print!("[{sent} frames] ");
        // The switch has never seen that address, so the other tap gets every frame too.
        let written = || {
            let devices = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
            let counts = devices.split_once("sw1:").unwrap().1;
            counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
        };
        eventually("the other tap has every frame", || (written() >= sent).then_some(()));
        assert_eq!(written(), sent);
    });
}

fn a_tap_loses_nothing_when_the_tender_dies() {
    Namespace::default().enter(|| {
        let switch = Backend::switch(1, &["--tap", "sw0"]);
        std::fs::write("/proc/sys/net/ipv6/conf/sw0/disable_ipv6", "1").unwrap();
        ip("link set sw0 address 02:00:00:00:00:01 up
            address add 10.0.0.2/24 dev sw0
            neighbour add 10.0.0.1 lladdr 02:00:00:00:00:00 dev sw0\n");
        let [mut nic] = plug_in(&switch, [PLAIN]);
        let host = UdpSocket::bind("10.0.0.2:7").unwrap();
        host.set_read_timeout(Some(TIMEOUT)).unwrap();
        let datagram = |number: u64| numbered(mac(0), mac(0), number, 30 + number as usize % 1400);
        let mut numbers = 0..;
        for round in 0..20 {
            let tender =
                (round % 2 == 0).then(|| doom(&switch, Failpoint::FrameRead, fastrand::u64(..50)));
            let batch: Vec<_> = numbers.by_ref().take(100).collect();
            batch
                .iter()
                .for_each(|&number| _ = host.send_to(&datagram(number), "10.0.0.1:7").unwrap());
            for &number in &batch {
                let mut frame = nic.receive().frame;
                assert!(frame[42..] == datagram(number), "in place of {number}: {frame:x?}");
                // Send the frame back with its addresses swapped, so that the host's kernel
                // verifies the checksum.
                frame[..12].rotate_left(6);
                frame[26..34].rotate_left(4);
                nic.send(&frame);
                let mut echo = [0; 2000];
                let len = host.recv(&mut echo).unwrap();
                assert_eq!(number_of(&echo[..len]), number);
            }
            nic.settle();
            match tender {
                Some(tender) => assert!(tender.ends_within(TIMEOUT)),
                None => _ = switch.inject(Fault::Crash),
            }
        }
        // If the tender dies just after a write to the tap, its successor must not repeat the write.
        host.send_to(&datagram(0), "10.0.0.1:7").unwrap();
        let mut frame = nic.receive().frame;
        frame[..12].rotate_left(6);
        frame[26..34].rotate_left(4);
        let tender = doom(&switch, Failpoint::FrameDelivered, 0);
        nic.send(&frame);
        nic.settle();
        assert!(tender.ends_within(TIMEOUT));
        assert_eq!(host.recv(&mut [0; 2000]).unwrap(), datagram(0).len());
        host.set_nonblocking(true).unwrap();
        assert!(host.recv(&mut [0; 2000]).is_err());
        assert!(ip("link show sw0\n").contains("LOWER_UP"));
        switch.ask(&Request::RemovePort("sw0".into()));
        eventually("the device has gone", || (!ip("link show\n").contains("sw0")).then_some(()));
    });
}

fn ports_take_turns_with_the_scratch() {
    const FRAMES: usize = 100;
    let switch = Backend::switch(3, &[]);
    let [first, second, mut receiver] = plug_in(&switch, [FULL, FULL, PLAIN]);
    // Stop the tender while both senders queue their frames, so that it finds both rings loaded.
    let tender = Process::open(switch.status().tender_pid.unwrap()).unwrap();
    tender.signal(Signal::STOP);
    let mut senders = [first, second];
    for (port, sender) in (0..).zip(&mut senders) {
        let (header, frame) = tcp([mac(port), mac(2)], addresses(0), 1, &[0; 8], None);
        (0..FRAMES).for_each(|_| sender.send_on(0, header, &frame));
    }
    tender.signal(Signal::CONT);
    let from_first = (0..FRAMES).filter(|_| receiver.receive().frame[6..12] == mac(0)).count();
    assert!(from_first.abs_diff(FRAMES / 2) < FRAMES / 4, "{from_first} of {FRAMES}");
}

fn a_hostile_switch_is_contained() {
    let site = Site::default();
    let image = site.write("component", faulty::UNRULY);
    let switch = site.serve_switch(2, &["--component-image", &image]);
    let [mut sender, mut receiver] = [0, 1].map(|port| Nic::connect(&switch.port(port), FULL));
    for attack in 0..SWITCH_ATTACKS {
        [attack, 100 + attack]
            .iter()
            .for_each(|&number| sender.send(&numbered(mac(0), mac(1), number, 100)));
        assert_eq!(number_of(&receiver.receive().frame), 100 + attack);
        let status = switch.status();
        let cause = if attack == SWITCH_ATTACKS - 1 { Cause::Crash } else { Cause::BadCommand };
        assert_eq!(
            (status.requests_poisoned, status.recoveries.last().unwrap().cause),
            (attack + 1, cause)
        );
    }
    assert!(
        switch.status().recoveries.iter().all(|recovery| recovery.step.is_some()),
        "the tender died"
    );
}

fn the_same_command_resumes_after_total_loss() {
    let mut switch = Backend::switch(2, &[]);
    let [mut sender, mut receiver] = plug_in(&switch, [FULL, FULL]);
    switch.kill_all();
    (0..100).for_each(|number| sender.send(&numbered(mac(0), mac(1), number, 100)));
    switch.run_again();
    receiver.reconnect(&switch.port(1)).unwrap();
    sender.reconnect(&switch.port(0)).unwrap();
    assert!((0..100).all(|number| number_of(&receiver.receive().frame) == number));
}
