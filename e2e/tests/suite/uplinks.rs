//! Uplinks: NAT, bridges and overlays. The daemon's host is a network namespace, wired to a second
//! one, the "world", that stands for everything outside.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::thread;

use bulkhead_abi::net::HEADER_BYTES;
use bulkhead_chaos::test_bed::guest::{ECHO_PORT, EXITED, serve_echo};
use bulkhead_e2e::backend::Site;
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::qemu::{Console, QEMU};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_host::program;
use bulkhead_linux_images::Kernel;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use crate::command_line::assert_has;
use crate::machines::machine;
use crate::networks::{member, network, survive_faults};
use crate::objects::refused;

crate::tests! {
    a_connection_through_nat_survives_120_faults [Kvm, Taps, Program("nft"), Program(QEMU)],
    nat_lets_out_and_forwards_and_nothing_else [Kvm, Taps, Program("nft"), Program("conntrack"), Program(QEMU)],
    a_condition_says_why_nat_or_dns_does_not_work [Kvm, Taps, Program("nft"), Program(QEMU)],
    a_flow_ends_with_its_forward_or_its_network [Kvm, Taps, Program("nft"), Program("conntrack"), Program(QEMU)],
    a_bridged_guest_reaches_the_lan_and_not_the_host [Kvm, Taps, Program("nft"), Program(QEMU)],
    an_overlay_joins_one_network_of_two_hosts_and_no_other [Kvm, Taps, Program("nft"), Program(QEMU)],
    no_flush_opens_the_host_to_a_guest_behind_nat [Kvm, Taps, Program("nft")],
    no_flush_opens_the_host_to_a_bridged_guest [Kvm, Taps, Program("nft")],
    no_flush_opens_the_host_to_a_guest_of_an_overlay [Kvm, Taps, Program("nft")],
    a_daemon_may_die_at_each_step_of_an_uplink [Kvm, Taps, Program("nft")],
    an_uplink_is_no_tenant_that_forbids_a_stop [Kvm, Taps, Program("nft"), Program("conntrack")],
    a_bad_uplink_is_refused_or_says_why [Kvm, Taps, Program("nft"), Program("conntrack")],
}

const HOST: &str = "198.51.100.1";
pub const SERVER: &str = "198.51.100.2";
/// A link-local address that the test gives to the world's namespace.
const LINK_LOCAL: &str = "169.254.7.7";
const NAT: &str = "cidr: 10.7.0.0/24, resolvers: [198.51.100.2], uplink: {mode: nat}";

fn echo() {
    let listener = TcpListener::bind(("::", ECHO_PORT)).unwrap();
    thread::spawn(|| serve_echo(listener));
}

/// Runs the test in the host's namespace, and passes it the world's. Both run a TCP echo server,
/// and the world has no route to any machine.
pub fn with_world(test: impl FnOnce(&Namespace) + Send) {
    // Fetch the guest kernel first, since the namespaces have no route out.
    Kernel::get(|_| {}).unwrap();
    let world = Namespace::default();
    Namespace::default().enter(|| {
        world.wire("wire");
        world.enter(|| {
            ip(&format!("address add {SERVER}/24 dev wire\naddress add {LINK_LOCAL}/16 dev wire\naddress add fe80::2/64 dev wire nodad\n"));
            echo();
        });
        ip(&format!("address add {HOST}/24 dev wire\nroute add default via {SERVER}\n"));
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        echo();
        test(&world);
    });
}

fn nft(script: &str) -> String {
    program::run("nft", &["-f", "-"], script).unwrap()
}

#[track_caller]
pub fn reaches(guest: &mut Console, address: &str, port: u16) -> bool {
    guest.succeeds(&format!("echo hello | timeout 3 nc {address} {port} | grep -q hello"))
}

#[track_caller]
fn assert_echoes(address: &str, port: u16) {
    let (mut stream, mut heard) = (TcpStream::connect((address, port)).unwrap(), [0; 5]);
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"hello").and_then(|()| stream.read_exact(&mut heard)).unwrap();
    assert_eq!(&heard, b"hello");
}

fn a_connection_through_nat_survives_120_faults() {
    with_world(|_| {
        let daemon = Daemon::start(&[]);
        daemon.apply(&[daemon.guest_image(), network("lan", NAT), member("a", "")].concat());
        let mut guest = daemon.attach("a");
        guest.expect_lease("10.7.0.2/24 gateway 10.7.0.1 resolvers 198.51.100.2");
        guest.talk_to(SERVER);
        survive_faults(&daemon, &mut guest);
    });
}

/// The host is as under Docker and systemd-resolved: it forwards nothing by default, and names only a local resolver.
fn a_condition_says_why_nat_or_dns_does_not_work() {
    with_world(|_| {
        let site = Site::default();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let stub = site.write("resolv.conf", b"nameserver 127.0.0.53\n");
        for file in ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"] {
            if fs::exists(file).unwrap() {
                mount_bind(&stub, file).unwrap();
            }
        }
        nft(
            "table ip filter {\nchain FORWARD {\ntype filter hook forward priority 0; policy drop\n}\n}\n",
        );
        let daemon = Daemon::start(&[]);
        let lan = network("lan", "cidr: 10.7.0.0/24, uplink: {mode: nat}");
        daemon.apply(&[daemon.guest_image(), lan, member("a", "")].concat());
        let mut guest = daemon.attach("a");
        guest.expect_lease("10.7.0.2/24 gateway 10.7.0.1 resolvers");
        assert_has(&daemon.get("network/lan").to_string(), "NoResolver");
        assert!(!reaches(&mut guest, SERVER, 7));
        eventually("the machine's status names the firewall", || {
            daemon.get("machine/a").to_string().contains("DOCKER-USER").then_some(())
        });

        nft(
            "add rule ip filter FORWARD iifname \"bh*\" accept\nadd rule ip filter FORWARD oifname \"bh*\" accept\n",
        );
        assert!(reaches(&mut guest, SERVER, 7));
        daemon.wait("machine/a", "condition=Uplinked");
        daemon.apply(&network("lan", NAT));
        daemon.wait("network/lan", "condition=HasResolvers");
    });
}

fn an_uplink_is_no_tenant_that_forbids_a_stop() {
    with_world(|_| {
        let daemon = Daemon::start(&[]);
        daemon.apply(&network("lan", NAT));
        let control = daemon.control("network/lan");
        let output = daemon.command("stop").arg(control.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    });
}

fn nat_lets_out_and_forwards_and_nothing_else() {
    with_world(|world| {
        // The operator's own table publishes a service, as a container runtime would.
        let theirs = format!(
            "table ip theirs {{\n chain c {{\n type nat hook prerouting priority -100\n ip daddr {HOST} tcp dport 70 dnat to {SERVER}:7\n }}\n}}\n"
        );
        nft(&theirs);
        let (before, daemon) = (nft("list ruleset"), Daemon::start(&[]));
        let forwards = "{hostPort: 8007, machine: a, port: 7}, {hostPort: 8007, protocol: udp, machine: a, port: 7}, \
            {hostAddress: 127.0.0.1, hostPort: 8008, machine: a, port: 7}";
        let lan = network(
            "lan",
            &format!("cidr: 10.7.0.0/24, uplink: {{mode: nat, forwards: [{forwards}]}}"),
        );
        let other = network("other", "cidr: 10.8.0.0/24, uplink: {mode: nat}")
            + &machine("b", "interfaces: [{network: other}], stopTimeout: 0s");
        daemon.apply(&[daemon.guest_image(), lan, member("a", ""), other].concat());
        let [mut a, mut b] = ["a", "b"].map(|name| daemon.attach(name));
        for guest in [&mut a, &mut b] {
            guest.shell(&format!("until ping -c 1 -W 5 {SERVER}; do sleep 0.1; done"));
        }
        assert!(reaches(&mut a, SERVER, 7) && a.succeeds("ping -c 1 -W 30 10.7.0.1"));
        assert_echoes(LINK_LOCAL, 7);
        let guarded = [
            ("10.7.0.1", 7),
            (HOST, 7),
            ("10.8.0.1", 7),
            (LINK_LOCAL, 7),
            ("10.8.0.2", 7),
            (HOST, 70),
        ];
        for (address, port) in guarded {
            assert!(!reaches(&mut a, address, port), "{address}:{port}");
        }

        [("127.0.0.1", 8007), ("127.0.0.1", 8008), (HOST, 8007), ("10.7.0.2", 7)]
            .into_iter()
            .for_each(|(address, port)| assert_echoes(address, port));
        world.enter(|| {
            assert_echoes(HOST, 8007);
            assert!(TcpStream::connect((HOST, 8008)).is_err());
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            socket.send_to(b"hello", (HOST, 8007)).unwrap();
            assert_eq!(socket.recv(&mut [0; 9]).unwrap(), 5);
            // A neighbour that routes to a machine gets nothing that was not forwarded.
            ip(&format!("route add 10.7.0.0/24 via {HOST}\n"));
            assert!(
                TcpStream::connect_timeout(&"10.7.0.2:7".parse().unwrap(), TIMEOUT / 60).is_err()
            );
        });

        assert!(
            !a.succeeds(&format!("arping -c 1 -w 1 {HOST}"))
                && a.succeeds("arping -c 1 -w 30 10.7.0.1")
        );

        // A machine shows that its uplink is down, and is still ready.
        fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
        assert_has(&daemon.wait("machine/a", "condition=Uplinked=false").to_string(), "ip_forward");
        daemon.wait("machine/a", "condition=Ready");
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        daemon.wait("machine/a", "condition=Uplinked");

        // The daemon restores rules and taps that someone else has removed.
        nft(&format!("flush ruleset\n{theirs}"));
        eventually("the tables are back", || {
            (nft("list tables").matches("inet bulkhead-").count() == 2).then_some(())
        });
        let tap =
            daemon.backend("network/lan").ports.into_iter().find_map(|port| port.tap).unwrap();
        ip(&format!("link delete {tap}\n"));
        a.shell(&format!("until ping -c 1 -W 1 {SERVER}; do sleep 0.1; done"));
        assert!(!reaches(&mut a, HOST, 7));

        daemon.apply(&network("lan", "cidr: 10.7.0.0/24"));
        daemon.wait("network/lan", "condition=Ready");
        assert!(
            !reaches(&mut a, SERVER, 7)
                && nft("list tables").matches("inet bulkhead-").count() == 1
        );
        daemon.run("delete all --all");
        daemon.assert_nothing_left();
        assert_eq!(nft("list ruleset"), before);
        eventually("the taps have gone", || (!ip("link show\n").contains(": bh")).then_some(()));
    });
}

fn a_flow_ends_with_its_forward_or_its_network() {
    with_world(|world| {
        let daemon = Daemon::start(&[]);
        let forward = "{hostPort: 8007, protocol: udp, machine: a, port: 7}";
        let lan = network(
            "lan",
            &format!("cidr: 10.7.0.0/24, uplink: {{mode: nat, forwards: [{forward}]}}"),
        );
        daemon.apply(&[daemon.guest_image(), lan, member("a", "")].concat());
        let [caller, called] =
            [0, 9].map(|port| world.enter(|| UdpSocket::bind((SERVER, port)).unwrap()));
        [&caller, &called]
            .iter()
            .for_each(|socket| socket.set_read_timeout(Some(TIMEOUT)).unwrap());
        let mut guest = daemon.attach("a");
        guest.shell(&format!("until ping -c 1 -W 5 {SERVER}; do sleep 0.1; done; timeout 1 tftp -g -r x {SERVER} 9; true"));
        let (_, masqueraded) = called.recv_from(&mut [0; 99]).unwrap();
        caller.send_to(b"hello", (HOST, 8007)).unwrap();
        caller.recv(&mut [0; 9]).unwrap();

        // The ping takes the same path after the datagram, so by its answer the datagram has
        // arrived or been dropped.
        let arrives = |guest: &mut Console, socket: &UdpSocket, to: SocketAddr| {
            guest.shell("grep '^Udp: [0-9]' /proc/net/snmp > /before");
            socket.send_to(b"hello", to).unwrap();
            guest.shell(&format!("until ping -c 1 -W 5 {SERVER}; do sleep 0.1; done"));
            !guest.succeeds("grep '^Udp: [0-9]' /proc/net/snmp | cmp - /before")
        };
        let published = SocketAddr::new(HOST.parse().unwrap(), 8007);
        assert!(
            arrives(&mut guest, &caller, published) && arrives(&mut guest, &called, masqueraded)
        );
        // An existing flow follows its forward to another port, and back.
        for port in [8, 7] {
            let forward = forward.replace("port: 7", &format!("port: {port}"));
            daemon.apply(&network(
                "lan",
                &format!("cidr: 10.7.0.0/24, uplink: {{mode: nat, forwards: [{forward}]}}"),
            ));
            daemon.wait("network/lan", "condition=Uplinked");
            assert!(arrives(&mut guest, &caller, published));
        }
        daemon.apply(&network("lan", NAT));
        daemon.wait("network/lan", "condition=Uplinked");
        assert!(
            !arrives(&mut guest, &caller, published) && arrives(&mut guest, &called, masqueraded)
        );

        daemon.run("delete all --all");
        daemon.apply(
            &(network("next", NAT)
                + &machine("b", "interfaces: [{network: next}], stopTimeout: 0s")),
        );
        let mut guest = daemon.attach("b");
        guest.expect_lease("10.7.0.2/24 gateway 10.7.0.1 resolvers 198.51.100.2");
        assert!(
            !arrives(&mut guest, &caller, published) && !arrives(&mut guest, &called, masqueraded)
        );
    });
}

fn a_bridged_guest_reaches_the_lan_and_not_the_host() {
    with_world(|_| {
        ip(&format!(
            "link add lan0 up type bridge\naddress flush dev wire\nlink set wire master lan0 mtu 2000 address fe:ff:00:00:00:01\n\
            address add {HOST}/24 dev lan0\naddress add fd00::1/64 dev lan0 nodad\n"
        ));
        let of_bridge = || {
            let shown: serde_json::Value = serde_json::from_str(
                &program::run("ip", &["-json", "link", "show", "lan0"], "").unwrap(),
            )
            .unwrap();
            ["address", "mtu"].map(|field| shown[0][field].clone())
        };
        let (before, mut daemon) = (of_bridge(), Daemon::start(&[]));
        let lan = network("lan", "sourceProtection: false, uplink: {mode: bridge, bridge: lan0}");
        daemon.apply(&[daemon.guest_image(), lan, member("a", "")].concat());
        daemon.wait("network/lan", "condition=Uplinked");
        let mut guest = daemon.attach("a");
        guest.shell(
            "echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad; ip address add fd00::9/64 dev eth0",
        );
        guest.shell(
            "ip address add 198.51.100.9/24 dev eth0 && ip route add 169.254.0.0/16 dev eth0",
        );
        guest.shell(&format!("until ping -c 1 -W 5 {SERVER}; do sleep 0.1; done"));
        assert!(reaches(&mut guest, SERVER, 7));
        assert_echoes("198.51.100.9", 7);
        let guarded = [HOST, LINK_LOCAL, "fd00::1", "fe80::2%eth0"];
        for address in guarded {
            assert!(!reaches(&mut guest, address, 7), "{address}");
        }
        guest.shell("ip link set eth0 address 02:00:00:00:00:66");
        guest.shell(&format!("until ping -c 1 -W 5 {SERVER}; do sleep 0.1; done"));
        assert!(!reaches(&mut guest, HOST, 7));
        assert_eq!(of_bridge(), before);

        let tap =
            daemon.backend("network/lan").ports.into_iter().find_map(|port| port.tap).unwrap();
        ip(&format!("link set {tap}h nomaster\n"));
        eventually("it is back on its bridge", || {
            ip(&format!("link show {tap}h\n")).contains("master lan0").then_some(())
        });

        // As a control, put the tap directly on the bridge. Each address is then reachable, so it
        // was the uplink that blocked them.
        let mut console = Serial::of(&daemon);
        daemon.kill();
        nft("flush ruleset");
        ip(&format!("link set {tap} master lan0\nneighbour flush all\n"));
        for address in guarded {
            let reach = format!(
                "ip neigh flush dev eth0; echo hello | timeout 30 nc {address} 7 | grep hello"
            );
            assert!(console.succeeds(&reach), "{address}");
        }

        // A tap that has lost its bridge goes down.
        daemon.replace(&[]);
        ip("link delete lan0\n");
        eventually("it is down", || {
            (!ip("link show up\n").contains(&format!("{tap}:"))).then_some(())
        });
        assert!(nft("list ruleset").contains(&format!("iifname \"{tap}h\" counter packets")));
    });
}

/// A direct connection to the console of a daemon's only machine, which works without the daemon.
struct Serial(UnixStream);

impl Serial {
    fn of(daemon: &Daemon) -> Self {
        let run_dirs = fs::read_dir(daemon.state_dir.join("run")).unwrap().flatten();
        let mut sockets = run_dirs.map(|run_dir| run_dir.path().join("console.sock"));
        Self(UnixStream::connect(sockets.find(|path| path.exists()).unwrap()).unwrap())
    }

    fn succeeds(&mut self, command: &str) -> bool {
        self.0.set_read_timeout(Some(TIMEOUT)).unwrap();
        writeln!(self.0, "{command}").unwrap();
        let mut lines = BufReader::new(&self.0).lines().map(Result::unwrap);
        lines.find(|line| line.contains(EXITED)).unwrap().trim().ends_with(" 0")
    }
}

/// A UDP datagram for port 9 in an Ethernet frame.
fn datagram(macs: [[u8; 6]; 2], from: &str, to: &str) -> Vec<u8> {
    let [from, to] = [from, to].map(|address| address.parse::<Ipv4Addr>().unwrap().octets());
    let mut header = [&[0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0, 0], &from[..], &to].concat();
    smoltcp::wire::Ipv4Packet::new_unchecked(&mut header).fill_checksum();
    [&macs[0][..], &macs[1], &[8, 0], &header, &[0, 9, 0, 9, 0, 8, 0, 0]].concat()
}

fn mac_of(device: &str) -> [u8; 6] {
    let shown = ip(&format!("link show {device}\n"));
    let text = shown.split_once("link/ether ").unwrap().1;
    std::array::from_fn(|index| u8::from_str_radix(&text[3 * index..][..2], 16).unwrap())
}

/// Asserts that no datagram reaches the host through the uplink, even when its nftables rules are
/// flushed while the daemon is down. The datagrams are written straight to the tap, as a
/// compromised switch could. For an overlay they are also sent from `peer`, its other host.
fn assert_fails_closed(spec: &str, source: &str, families: &[&str], peer: Option<&UdpSocket>) {
    let mut daemon = Daemon::start(&[]);
    daemon.apply(&network("lan", spec));
    let prefix = daemon.wait("network/lan", "condition=Uplinked")["status"]["macPrefix"].clone();
    let status = daemon.backend("network/lan");
    let name = status.ports[0].tap.clone().unwrap();
    let tap = tap_of(status.tender_pid.unwrap());
    let own = prefix.as_str().unwrap().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap());
    let own: [u8; 6] = Vec::from_iter(own.chain([0, 2])).try_into().unwrap();
    let listener = UdpSocket::bind("0.0.0.0:9").unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();

    let reaches_host = || {
        let devices = ip("link show\n");
        let devices = devices.lines().filter_map(|line| line.split(": ").nth(1)?.split('@').next());
        let ours = devices.filter(|device| device.starts_with("bh") || *device == "lan0");
        // The last address is a link-local multicast group, which a bridge handles specially.
        for to in ours.map(mac_of).chain([[0xff; 6], [1, 0x80, 0xc2, 0, 0, 0x0e]]) {
            for from in [own, [2, 0, 0, 0, 0, 0x66]] {
                for (source, address) in [(source, HOST), ("0.0.0.0", "255.255.255.255")] {
                    let frame =
                        [vec![0; HEADER_BYTES], datagram([to, from], source, address)].concat();
                    (&tap).write_all(&frame).unwrap();
                    if let Some(peer) = peer {
                        let packet = [&[8, 0, 0, 0, 0, 0, 7, 0], &frame[HEADER_BYTES..]].concat();
                        peer.send_to(&packet, (HOST, 8473)).unwrap();
                    }
                }
            }
        }
        // This end marker takes the same queue, so it arrives after any datagram that got through.
        match peer {
            Some(peer) => peer.send_to(b"end", (HOST, 9)).unwrap(),
            None => listener.send_to(b"end", "127.0.0.1:9").unwrap(),
        };
        std::iter::repeat_with(|| listener.recv(&mut [0; 9]).unwrap())
            .take_while(|&len| len == 0)
            .count()
            > 0
    };
    assert!(!reaches_host());
    let flushes = families.iter().map(|family| format!("flush ruleset {family}"));
    for flush in flushes.chain(["flush ruleset".into()]) {
        daemon.kill();
        let rules = nft("list tables");
        nft(&flush);
        assert!(!reaches_host(), "{flush}");
        assert!(daemon.replace(&[]));
        eventually("the rules are back", || {
            (nft("list tables").len() == rules.len()).then_some(())
        });
    }

    // As a control, detach the tap and give it an address. The same datagrams then reach the host.
    daemon.kill();
    nft("flush ruleset");
    ip(&format!("link set {name} nomaster\naddress add 10.7.0.254/24 dev {name}\n"));
    assert!(reaches_host());
}

/// A copy of the tender's descriptor of its one tap.
fn tap_of(tender: i32) -> fs::File {
    let mut open = fs::read_dir(format!("/proc/{tender}/fd")).unwrap().flatten();
    let tap = open.find(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.ends_with("net/tun")));
    let number = tap.unwrap().file_name().to_str().unwrap().parse().unwrap();
    let tender = bulkhead_host::process::Process::open(tender).unwrap();
    rustix::process::pidfd_getfd(tender, number, rustix::process::PidfdGetfdFlags::empty())
        .unwrap()
        .into()
}

fn no_flush_opens_the_host_to_a_guest_behind_nat() {
    with_world(|_| assert_fails_closed(NAT, "10.7.0.2", &["inet", "netdev"], None));
}

fn no_flush_opens_the_host_to_a_bridged_guest() {
    with_world(|_| {
        ip(&format!(
            "link add lan0 up type bridge\naddress flush dev wire\nlink set wire master lan0\n\
            address add {HOST}/24 dev lan0\n"
        ));
        let spec = "uplink: {mode: bridge, bridge: lan0}";
        assert_fails_closed(spec, "198.51.100.9", &["inet", "netdev", "bridge"], None);
    });
}

fn no_flush_opens_the_host_to_a_guest_of_an_overlay() {
    with_world(|world| {
        let peer = world.enter(|| UdpSocket::bind((SERVER, 0)).unwrap());
        let spec = format!("uplink: {{mode: vxlan, vni: 7, hosts: [{HOST}, {SERVER}]}}");
        assert_fails_closed(&spec, "10.7.0.2", &["inet", "netdev"], Some(&peer));
    });
}

/// Lets the daemon die after `steps` steps, asserts that no tap is up without its rules, and
/// restarts the daemon. Returns whether it died.
fn interrupt(
    daemon: &mut Daemon,
    steps: u64,
    begin: impl Fn(&Daemon),
    is_done: impl Fn(&Daemon) -> bool,
) -> bool {
    let has_died = crate::daemon_death::run_until_death(daemon, steps, begin, is_done);
    assert!(
        nft("list ruleset").contains("to_host") || !ip("link show up\n").contains(": bh"),
        "after {steps} steps"
    );
    assert!(daemon.replace(&[]));
    has_died
}

fn an_overlay_joins_one_network_of_two_hosts_and_no_other() {
    with_world(|world| {
        let overlay = |vni: u32, hosts: &str| {
            format!("cidr: 10.7.0.0/24, uplink: {{mode: vxlan, vni: {vni}, hosts: [{hosts}]}}")
        };
        let both = format!("{HOST}, {SERVER}");
        let (before, daemons) =
            (nft("list ruleset"), [Daemon::start(&[]), world.enter(|| Daemon::start(&[]))]);
        for (daemon, address) in daemons.iter().zip(["10.7.0.2", "10.7.0.3"]) {
            let guest = machine(
                "a",
                &format!("interfaces: [{{network: lan, address: {address}}}], stopTimeout: 0s"),
            );
            daemon
                .apply(&[daemon.guest_image(), network("lan", &overlay(7, &both)), guest].concat());
        }
        let [mut guest, _other] = daemons.each_ref().map(|daemon| daemon.attach("a"));
        let set = |daemon: &Daemon, vni, hosts: &str| {
            daemon.apply(&network("lan", &overlay(vni, hosts)));
            daemon.wait("network/lan", "condition=Uplinked");
        };
        // The guests lose contact if the VNIs differ, or if one host does not list the other.
        for (vni, hosts) in [(8, both.as_str()), (7, SERVER)] {
            set(&daemons[1], 7, &both);
            guest.shell("until ping -c 1 -W 1 -s 1472 10.7.0.3; do sleep 0.1; done");
            assert!(reaches(&mut guest, "10.7.0.3", 7));
            set(&daemons[1], vni, hosts);
            assert!(!guest.succeeds("ping -c 1 -W 1 10.7.0.3"), "{vni} {hosts}");
        }
        guest.shell(&format!("ip route add {HOST} dev eth0"));
        assert!(!reaches(&mut guest, HOST, 7));

        for (uplink, reason) in [
            (format!("vni: 7, hosts: [{HOST}]"), "is that of network/lan"),
            (format!("vni: 9, hosts: [{SERVER}]"), "an address of this host's"),
            ("vni: 9".into(), "spec.uplink.hosts: is required"),
        ] {
            assert_has(
                &refused(
                    &daemons[0],
                    &network("other", &format!("uplink: {{mode: vxlan, {uplink}}}")),
                ),
                reason,
            );
        }
        daemons[0].run("delete all --all");
        assert!(nft("list ruleset") == before && !ip("link show\n").contains("bh"));
    });
}

fn a_daemon_may_die_at_each_step_of_an_uplink() {
    with_world(|_| {
        let mut daemon = Daemon::start(&[]);
        let succeeds = |daemon: &Daemon, words: &str| {
            daemon.command(words).output().is_ok_and(|output| output.status.success())
        };
        for steps in 1.. {
            let is_up = |daemon: &Daemon| {
                succeeds(daemon, "wait network/lan --for=condition=Uplinked --timeout=20ms")
            };
            let died_creating = interrupt(
                &mut daemon,
                steps,
                |daemon| _ = daemon.try_apply(&network("lan", NAT)),
                is_up,
            );
            daemon.apply(&network("lan", NAT));
            daemon.wait("network/lan", "condition=Uplinked");
            assert!(
                nft("list ruleset").contains("masquerade")
                    && ip("address show up\n").contains("10.7.0.1/24")
            );

            let delete = |daemon: &Daemon| _ = succeeds(daemon, "delete network lan --wait=false");
            let is_gone =
                |daemon: &Daemon| succeeds(daemon, "wait network/lan --for=delete --timeout=20ms");
            let died_deleting = interrupt(&mut daemon, steps, delete, is_gone);
            daemon.run("delete network lan --ignore-not-found");
            daemon.assert_nothing_left();
            assert!(
                nft("list ruleset").is_empty() && !ip("link show\n").contains(": bh"),
                "after {steps} steps"
            );
            if !died_creating && !died_deleting {
                print!("[{steps} steps] ");
                return assert!(steps > 10);
            }
        }
    });
}

fn a_bad_uplink_is_refused_or_says_why() {
    with_world(|_| {
        let daemon = Daemon::start(&[]);
        let nat = |cidr: &str, forwards: &str| {
            format!("cidr: {cidr}, uplink: {{mode: nat, forwards: [{forwards}]}}")
        };
        let forward = |port: u32| format!("{{hostPort: {port}, machine: web, port: 80}}");
        daemon.apply(&manifest("Namespace", "name: other", ""));
        daemon.apply(&manifest(
            "Network",
            "name: lan, namespace: other",
            &nat("10.7.0.0/24", &forward(8080)),
        ));
        daemon.apply(&manifest(
            "Network",
            "name: bridged, namespace: other",
            "cidr: 10.9.0.0/24, uplink: {mode: bridge, bridge: b}",
        ));
        for (spec, reason) in [
            (nat("10.7.0.0/16", ""), "overlaps 10.7.0.0/24 of network/lan in the namespace other"),
            (
                nat("198.51.100.128/25", ""),
                "overlaps 198.51.100.0/24, which the host routes through wire",
            ),
            (nat("10.8.0.0/24", &forward(8080)), "tcp port 8080 is forwarded by network/lan"),
            (nat("10.8.0.0/24", &forward(7)), "tcp port 7 is in use on the host"),
            (nat("10.8.0.0/24", &[forward(80), forward(80)].join(",")), "is listed twice"),
            (nat("10.8.0.0/24", &forward(70_000)), "above the most"),
            (
                nat("10.8.0.0/24", "{hostAddress: 198.51.100.2, hostPort: 1, machine: a, port: 1}"),
                "is not an address of the host's",
            ),
            (
                "cidr: 198.51.0.0/16, uplink: {mode: bridge, bridge: b}".into(),
                "has the host's own 198.51.100.1",
            ),
            ("cidr: 10.9.0.0/16, uplink: {mode: bridge, bridge: b}".into(), "overlaps 10.9.0.0/24"),
            ("uplink: {mode: nat}".into(), "spec.cidr: is required"),
            ("uplink: {mode: bridge}".into(), "spec.uplink.bridge: is required"),
            ("uplink: {mode: bridge, bridge: 'lan0 down'}".into(), "must be up to 15 letters"),
        ] {
            assert_has(&refused(&daemon, &network("n", &spec)), reason);
        }
        let says = |object: &str, reason: &str| {
            eventually(reason, || {
                daemon.run(&format!("describe {object}")).contains(reason).then_some(())
            });
        };
        says("network/lan -n other", "machine/web, which is not on the network");
        fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
        says("network/lan -n other", "net.ipv4.ip_forward");
        daemon.apply(&network("n", "uplink: {mode: bridge, bridge: wire}"));
        says("network/n", "uplinkError:  wire is not a bridge");
        assert_eq!(daemon.run("describe network/n").matches("is not a bridge").count(), 1);

        // Another daemon's network of the same name has a table of its own.
        let second = Daemon::start(&[]);
        second.apply(&network("n", "uplink: {mode: bridge, bridge: wire}"));
        eventually("there are four", || {
            (nft("list tables").matches("inet bulkhead-").count() == 4).then_some(())
        });
    });
}
