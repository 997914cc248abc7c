//! The guest's network load: pings and a checksummed TCP stream, both sent back by a peer.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bulkhead_host::locked;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketType, connect, ipproto, recv, send, socket, sockopt,
};
use serde::{Deserialize, Serialize};

use super::Latencies;

pub const ECHO_PORT: u16 = 7;
const RECHECK: Duration = Duration::from_millis(50);
const BLOCK_BYTES: usize = 32 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);

/// The counts of the network load.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub pings: u64,
    pub pings_answered: u64,
    pub pings_duplicated: u64,
    pub pings_reordered: u64,
    pub bytes_sent: u64,
    pub bytes_verified: u64,
    pub mismatches: u64,
    /// Failed socket calls, such as on a connection that was reset.
    pub errors: u64,
    pub carrier_changes: u64,
    /// The guest kernel's count of TCP segments out of order. A lost segment raises it too.
    pub segments_out_of_order: u64,
}

impl Traffic {
    /// Whether traffic was sent and all of it came back once, intact and in order.
    pub fn is_clean(&self) -> bool {
        let harm = self.pings_duplicated
            + self.pings_reordered
            + self.mismatches
            + self.errors
            + self.carrier_changes;
        harm == 0
            && (self.pings_answered, self.bytes_verified) == (self.pings, self.bytes_sent)
            && self.pings.min(self.bytes_sent) > 0
    }
}

/// Sends back whatever anyone sends.
pub fn serve_echo(listener: TcpListener) {
    for stream in listener.incoming().flatten() {
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
    }
}

pub fn echo_datagrams(socket: &UdpSocket) {
    let mut datagram = [0; 1500];
    while let Ok((len, sender)) = socket.recv_from(&mut datagram) {
        let _ = socket.send_to(&datagram[..len], sender);
    }
}

/// The running threads of the network load.
pub struct NetworkLoad {
    traffic: Arc<Mutex<Traffic>>,
    stop: Arc<AtomicBool>,
    senders: Vec<JoinHandle<()>>,
    carrier_changes: u64,
}

impl NetworkLoad {
    /// Starts the load, once this guest has an address and the peer accepts a connection.
    pub fn start(
        peer: Ipv4Addr,
        ping_interval: Duration,
        latencies: Latencies,
    ) -> io::Result<Self> {
        let (stream, began) = (connect_with_retries(peer)?, Instant::now());
        let pings = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?;
        sockopt::set_socket_recv_buffer_size_force(&pings, 8 << 20)?;
        connect(&pings, &SocketAddrV4::new(peer, 0))?;
        let (echoed, answers) = (stream.try_clone()?, pings.try_clone()?);
        let mut this = Self {
            traffic: Arc::default(),
            stop: Arc::default(),
            senders: Vec::new(),
            carrier_changes: carrier_changes(),
        };

        let mut number = 0;
        this.senders.push(this.repeat(true, move |traffic| {
            thread::sleep(ping_interval);
            number += 1;
            send(&pings, &echo_request(number, began.elapsed()), SendFlags::empty())?;
            locked(traffic).pings += 1;
            Ok(())
        }));
        let (mut newest, mut skipped) = (0, BTreeSet::new());
        this.repeat(false, move |traffic| {
            let mut packet = [0; 64];
            recv(&answers, &mut packet, RecvFlags::empty())?;
            if let Some((number, sent_at)) = echo_reply(&packet) {
                latencies.note(began.elapsed().saturating_sub(sent_at));
                let (mut traffic, is_late) = (locked(traffic), number < newest);
                let is_new = number > newest || skipped.remove(&number);
                // Remember the numbers that were skipped, but only those that were sent. A corrupt number could
                // otherwise fill the memory.
                skipped.extend(newest + 1..number.min(traffic.pings + 1));
                newest = newest.max(number);
                traffic.pings_answered += u64::from(is_new);
                traffic.pings_duplicated += u64::from(!is_new);
                traffic.pings_reordered += u64::from(is_new && is_late);
            }
            Ok(())
        });

        // The first four bytes of each block are a checksum of the rest of that block and of all earlier blocks.
        let (mut block, mut sum) = (vec![0; BLOCK_BYTES], 0);
        fastrand::fill(&mut block);
        this.senders.push(this.repeat(true, move |traffic| {
            block.rotate_left(fastrand::usize(..64));
            sum = chained_sum(sum, &block);
            block[..4].copy_from_slice(&sum.to_le_bytes());
            (&stream).write_all(&block).map(|()| locked(traffic).bytes_sent += BLOCK_BYTES as u64)
        }));
        let (mut block, mut sum) = (vec![0; BLOCK_BYTES], 0);
        this.repeat(false, move |traffic| {
            (&echoed).read_exact(&mut block)?;
            sum = chained_sum(sum, &block);
            let mut traffic = locked(traffic);
            traffic.bytes_verified += BLOCK_BYTES as u64;
            traffic.mismatches += u64::from(block[..4] != sum.to_le_bytes());
            Ok(())
        });
        Ok(this)
    }

    /// Repeats the step on a new thread until it fails. A sender also stops when the load is
    /// stopped.
    fn repeat(
        &self,
        is_sender: bool,
        mut step: impl FnMut(&Mutex<Traffic>) -> io::Result<()> + Send + 'static,
    ) -> JoinHandle<()> {
        let (traffic, stop) = (Arc::clone(&self.traffic), Arc::clone(&self.stop));
        thread::spawn(move || {
            while !(is_sender && stop.load(Relaxed)) {
                if let Err(error) = step(&traffic) {
                    println!("bulkhead-guest: {error}");
                    return locked(&traffic).errors += 1;
                }
            }
        })
    }

    pub fn so_far(&self) -> Traffic {
        Traffic {
            carrier_changes: carrier_changes() - self.carrier_changes,
            segments_out_of_order: tcp_counter("TCPOFOQueue").unwrap_or(u64::MAX),
            ..*locked(&self.traffic)
        }
    }

    /// Stops sending, and waits for the replies that are still on their way.
    pub fn finish(mut self) -> Traffic {
        self.stop.store(true, Relaxed);
        self.senders.drain(..).for_each(|sender| _ = sender.join());
        let deadline = Instant::now() + TIMEOUT;
        while !self.so_far().is_clean() && Instant::now() < deadline {
            thread::sleep(RECHECK);
        }
        self.so_far()
    }
}

fn connect_with_retries(peer: Ipv4Addr) -> io::Result<TcpStream> {
    let deadline = Instant::now() + TIMEOUT * 4;
    loop {
        match TcpStream::connect((peer, ECHO_PORT)) {
            Err(_) if Instant::now() < deadline => thread::sleep(RECHECK),
            connected => return connected,
        }
    }
}

fn chained_sum(before: u32, block: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(before);
    hasher.update(&block[4..]);
    hasher.finalize()
}

fn echo_request(number: u64, sent_at: Duration) -> Vec<u8> {
    const ECHO_REQUEST: u64 = 8;
    let mut message =
        [ECHO_REQUEST, number, sent_at.as_micros() as u64].map(u64::to_le_bytes).concat();
    let sum: u32 =
        message.as_chunks().0.iter().map(|&pair| u32::from(u16::from_le_bytes(pair))).sum();
    let folded = (sum >> 16) + (sum & 0xffff);
    message[2..4].copy_from_slice(&(!(folded + (folded >> 16)) as u16).to_le_bytes());
    message
}

/// Returns the ping's number, and when it was sent.
fn echo_reply(packet: &[u8]) -> Option<(u64, Duration)> {
    const IP_HEADER_BYTES: usize = 20;
    let [[0, ..], number, micros, ..] = *packet[IP_HEADER_BYTES..].as_chunks::<8>().0 else {
        return None;
    };
    Some((u64::from_le_bytes(number), Duration::from_micros(u64::from_le_bytes(micros))))
}

fn carrier_changes() -> u64 {
    let count = fs::read_to_string("/sys/class/net/eth0/carrier_changes").ok();
    count.and_then(|count| count.trim().parse().ok()).expect("the kernel counts carrier changes")
}

fn tcp_counter(name: &str) -> Option<u64> {
    let text = fs::read_to_string("/proc/net/netstat").ok()?;
    let mut lines = text.lines().map(str::split_whitespace);
    lines.next()?.zip(lines.next()?).find(|&(title, _)| title == name)?.1.parse().ok()
}
