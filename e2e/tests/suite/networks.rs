//! Networks under the daemon, with real Linux guests.

use bulkhead_backends::control::{Client, Fault};
use bulkhead_chaos::test_bed::guest;
use bulkhead_e2e::backend::{Backend, program};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::qemu::{Console, QEMU, qemu_command};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_host::process::Process;
use bulkhead_linux_images::Kernel;
use bulkhead_vmms::machine::{Host, Vmm};
use rustix::process::Signal;

use crate::command_line::{assert_has, refusal};
use crate::guests::await_progress;
use crate::machines::{machine, vmm_pid};
use crate::objects::{refused, volume};

crate::tests! {
    two_guests_lose_no_ping_through_120_faults [Kvm, Program(QEMU)],
    guests_of_different_features_understand_each_other [Program(QEMU)],
    a_guest_cannot_pass_for_another [Kvm, Program(QEMU)],
    neither_service_waits_for_the_other [Kvm, Program(QEMU)],
    addresses_outlive_the_backend_and_the_daemon [Kvm, Program(QEMU)],
    what_cannot_work_is_refused_with_the_reason [Kvm, Program(QEMU)],
}

pub fn network(name: &str, spec: &str) -> String {
    manifest("Network", &format!("name: {name}"), spec)
}

/// The manifest of a machine on the network `lan`.
pub fn member(name: &str, spec: &str) -> String {
    machine(name, &format!("interfaces: [{{network: lan}}], stopTimeout: 0s, {spec}"))
}

/// Injects 100 faults into the component of `lan` and then kills its tender 20 times, while the guest talks.
pub fn survive_faults(daemon: &Daemon, guest: &mut Console) {
    let control = daemon.control("network/lan");
    let inject = |fault| {
        await_progress(&control, 100);
        assert!(!control.inject(fault).unwrap().recoveries.is_empty());
    };
    [Fault::Crash, Fault::Hang, Fault::Crash, Fault::DropRequest]
        .repeat(25)
        .into_iter()
        .for_each(inject);
    await_progress(&control, 100);
    let traffic = guest.lap().traffic.unwrap();
    assert_eq!(
        [traffic.pings_duplicated, traffic.pings_reordered, traffic.segments_out_of_order],
        [0; 3],
        "{traffic:?}"
    );
    [Fault::KillTender; 20].into_iter().for_each(inject);
    await_progress(&control, 100);
    guest.assert_clean();
    let status = control.status().unwrap();
    print!("[{} frames, {} replayed] ", status.requests_completed, status.requests_replayed);
    assert!(
        status.requests_replayed >= 100
            && status.ports.iter().all(|port| port.dropped["noRoom"] == 0)
    );
}

fn two_guests_lose_no_ping_through_120_faults() {
    let daemon = Daemon::start(&[]);
    let lan =
        network("lan", "cidr: 10.7.0.0/24, gateway: 10.7.0.2, resolvers: [10.7.0.53, 10.9.9.9]");
    daemon.apply(&[daemon.guest_image(), lan, member("a", ""), member("b", "")].concat());
    let [mut a, mut b] = ["a", "b"].map(|name| daemon.attach(name));
    a.expect_lease("10.7.0.3/24 gateway 10.7.0.2 resolvers 10.7.0.53 10.9.9.9");
    b.expect_lease("10.7.0.4/24 gateway 10.7.0.2 resolvers 10.7.0.53 10.9.9.9");
    assert_has(&daemon.run("get machines -o wide"), "lan:10.7.0.4");
    a.talk_to("10.7.0.4");
    survive_faults(&daemon, &mut a);
    let leases =
        daemon.backend("network/lan").ports.into_iter().map(|port| port.lease.unwrap().to_string());
    assert!(leases.eq(["10.7.0.3", "10.7.0.4"]));
    daemon.run("delete all --all");
    daemon.assert_nothing_left();
}

/// Linux checks every checksum that the switch makes for the guest that takes no offload.
fn guests_of_different_features_understand_each_other() {
    let (switch, kernel) = (Backend::switch(2, &[]), Kernel::get(|_| {}).unwrap());
    guest::write_initramfs(&switch.path("initramfs"), &kernel, &program()).unwrap();
    let none = "csum=off,guest_csum=off,host_tso4=off,host_tso6=off,guest_tso4=off,guest_tso6=off,host_ecn=off,guest_ecn=off";
    let [mut a, mut b] = [(0, 2, "mq=on"), (1, 1, none)].map(|(port, pairs, features)| {
        let accelerator = Vmm::Qemu.accelerator(&Host::examine()).unwrap();
        let mut qemu = qemu_command(
            accelerator,
            &kernel,
            &switch.path("initramfs"),
            256,
            guest::KERNEL_ARGUMENTS,
        );
        qemu.args([
            "-smp",
            &pairs.to_string(),
            "-chardev",
            &format!("socket,id=c,path={}", switch.port(port).display()),
        ]);
        qemu.args(["-netdev", &format!("vhost-user,id=n,chardev=c,queues={pairs}"), "-device"]);
        qemu.arg(format!(
            "virtio-net-pci,netdev=n,romfile=,vectors=0,mac=02:00:00:00:00:0{port},{features}"
        ));
        Console::spawn(qemu)
    });
    for (guest, number) in [(&mut a, 1), (&mut b, 2)] {
        guest.expect(guest::READY, TIMEOUT);
        guest.shell(&format!(
            "killall udhcpc; echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 mtu 9000 && \
            ip address add 10.7.0.{number}/24 dev eth0 && ip address add fd00::{number}/64 dev eth0"
        ));
    }
    a.shell("[ -d /sys/class/net/eth0/queues/rx-1 ] && head -c 4000000 /dev/urandom > /sent");
    // Reply with a checksum, not an echo: `nc` does not read while it waits to write, so an echo
    // could deadlock.
    b.shell("nc -ll -p 9 -e md5sum &");
    for address in ["10.7.0.2", "fd00::2"] {
        a.shell(&format!("until ping -c 1 -W 5 -s 8900 {address}; do sleep 0.1; done"));
        a.shell(&format!("md5sum < /sent > /sum && nc {address} 9 < /sent | cmp - /sum"));
    }
    let no_checksum_errors = "awk '/^Tcp: [0-9]/ { exit $NF }' /proc/net/snmp";
    [&mut a, &mut b].into_iter().for_each(|guest| guest.shell(no_checksum_errors));
    let status = switch.status();
    let [sender, receiver] = &status.ports[..] else { panic!() };
    assert!(
        receiver.frames_received > sender.frames_sent + 200,
        "nothing was segmented: {status:?}"
    );
    assert!(
        status.ports.iter().all(|port| port.discarded.values().all(|&count| count == 0)),
        "{status:?}"
    );
}

fn a_guest_cannot_pass_for_another() {
    let daemon = Daemon::start(&[]);
    let lan = |spec: &str| network("lan", &format!("cidr: 10.7.0.0/24, mtu: 9000, {spec}"));
    daemon
        .apply(&[daemon.guest_image(), lan(""), member("a", "vcpus: 2"), member("b", "")].concat());
    let [mut a, mut b] = ["a", "b"].map(|name| daemon.attach(name));
    a.expect_lease("10.7.0.2/24 gateway  resolvers");
    b.expect_lease("10.7.0.3/24 gateway  resolvers");
    let forged = || daemon.backend("network/lan").ports[0].discarded["forged"];
    a.shell("ping -c 1 -W 30 -s 8900 10.7.0.3 && ip address add 10.7.0.99/24 dev eth0");
    // The other guest answers once duplicate address detection has cleared its link-local address.
    a.shell("until ping -6 -c 2 -I eth0 ff02::1 | grep DUP; do sleep 0.1; done");
    assert_eq!(forged(), 0);
    assert!(!a.succeeds("ping -c 1 -W 1 -I 10.7.0.99 10.7.0.3") && forged() > 0);
    let before = forged();
    assert!(
        !a.succeeds("ip link set eth0 address 02:00:00:00:00:66 && ping -c 1 -W 1 10.7.0.3")
            && forged() > before
    );

    daemon.apply(&lan("sourceProtection: false"));
    daemon.wait("network/lan", "condition=Ready");
    a.shell("until ping -c 1 -W 1 -I 10.7.0.99 10.7.0.3; do :; done");

    // A rate limit reaches a running guest too: 20 frames of 9 KB take 2.7 s at 64 KiB a second.
    daemon.apply(&lan("sourceProtection: false, rateLimit: 64Ki"));
    daemon.wait("network/lan", "condition=Ready");
    let start = std::time::Instant::now();
    a.shell("ping -q -A -c 20 -W 30 -s 8900 -I 10.7.0.99 10.7.0.3 | grep ' 0% packet loss'");
    print!("[{:?} under the limit] ", start.elapsed());
    assert!(start.elapsed().as_secs() >= 2);
}

fn neither_service_waits_for_the_other() {
    let (daemon, patient) = (Daemon::start(&[]), "recovery: {stuckAfter: 1h}");
    let services = network("lan", &format!("cidr: 10.7.0.0/24, {patient}"))
        + &volume("data", &format!("size: 16Mi, {patient}"));
    daemon.apply(
        &[daemon.guest_image(), services, member("a", "volumes: [data]"), member("b", "")].concat(),
    );
    let mut guest = daemon.attach("a");
    guest.talk_to("10.7.0.3");
    let [disk, switch] = ["volume/data", "network/lan"].map(|object| daemon.control(object));
    for (failing, other) in [(&disk, &switch), (&switch, &disk)] {
        let generation = |control: &Client| control.status().unwrap().generation;
        let before = generation(other);
        (0..20).for_each(|_| _ = failing.inject(Fault::Crash).unwrap());
        // Stop the tender, to stand for a recovery that never ends.
        let tender = Process::open(failing.status().unwrap().tender_pid.unwrap()).unwrap();
        tender.signal(Signal::STOP);
        await_progress(other, 1000);
        tender.kill();
        await_progress(failing, 100);
        assert_eq!(generation(other), before);
    }
    guest.assert_clean();
}

fn addresses_outlive_the_backend_and_the_daemon() {
    let mut daemon = Daemon::start(&[]);
    let fixed = machine(
        "fixed",
        "interfaces: [{network: lan, address: 10.7.0.2}, {network: open}], running: false",
    );
    daemon.apply(
        &[daemon.guest_image(), network("lan", "cidr: 10.7.0.0/24"), network("open", ""), fixed]
            .concat(),
    );
    daemon.apply(&(member("b", "") + &member("c", "")));
    let pid = vmm_pid(&daemon.wait("machine/b", "condition=Ready"));
    // QEMU 7.2 forgets what a driver negotiates while the backend is away, so wait until both
    // guests have loaded their drivers.
    daemon.attach("b").expect_lease("10.7.0.3/24 gateway  resolvers");
    daemon.attach("c").expect_lease("10.7.0.4/24 gateway  resolvers");
    daemon.run("delete machine fixed");

    // Total loss, while there is no daemon either.
    daemon.kill();
    daemon.kill_processes(|line| line.contains("/control"));
    daemon.replace(&[]);
    daemon.apply(&member("a", "running: false"));
    daemon.attach("b").shell("until ping -c 1 -W 1 10.7.0.4; do sleep 0.1; done");
    let addresses = || {
        ["a", "b", "c"]
            .map(|name| daemon.get(&format!("machine/{name}"))["status"]["addresses"][0].clone())
    };
    eventually("each has its address", || {
        (addresses() == ["lan:10.7.0.2", "lan:10.7.0.3", "lan:10.7.0.4"]).then_some(())
    });
    assert_eq!(vmm_pid(&daemon.get("machine/b")), pid);
    // An interface keeps its address when it moves to another position in the machine's list.
    daemon.run("delete machine a");
    daemon.apply(&machine("c", "interfaces: [{network: open}, {network: lan}], stopTimeout: 0s"));
    let moved = eventually("it has two", || {
        daemon.get("machine/c")["status"]["addresses"][1].as_str().map(String::from)
    });
    assert_eq!(moved, "lan:10.7.0.4");
    daemon.apply(&member("c", ""));
    assert_has(&daemon.run("top networks"), "network/lan");
    assert_has(&daemon.run("logs network/lan"), "serving a switch");
    daemon.run("rollout upgrade component/lan-net --probation 10ms");
    daemon.attach("b").shell("until ping -c 1 -W 1 10.7.0.4; do sleep 0.1; done");
}

fn what_cannot_work_is_refused_with_the_reason() {
    let daemon = Daemon::start(&[]);
    let on = |name: &str, interfaces: &str| {
        machine(name, &format!("running: false, interfaces: [{interfaces}]"))
    };
    daemon.apply(
        &[
            daemon.guest_image(),
            network("lan", "cidr: 10.7.0.0/29"),
            network("open", ""),
            on("a", "{network: lan}"),
        ]
        .concat(),
    );
    eventually("it has an address", || {
        daemon.get("machine/a")["status"]["addresses"][0].as_str().map(drop)
    });
    for (manifests, reason) in [
        (
            network("n", "cidr: 10.7.0.5/24"),
            "spec.cidr: 10.7.0.5/24 is an address inside a range; did you mean 10.7.0.0/24?",
        ),
        (network("n", "cidr: 10.7.0.0/16"), "overlaps 10.7.0.0/29 of network/lan"),
        (network("n", "cidr: 10.8.0.0/24") + &network("m", "cidr: 10.8.0.128/25"), "overlaps"),
        (
            network("n", "cidr: 10.8.0.0/24, gateway: 10.9.0.1"),
            "spec.gateway: 10.9.0.1 is not a host's address",
        ),
        (network("n", "cidr: 10.8.0.0/24, resolvers: [dns.example]"), "is not an IPv4 address"),
        (
            network("n", "cidr: 10.8.0.0/24, resolvers: [127.0.0.53]"),
            "no guest can reach 127.0.0.53",
        ),
        (network("lan", "cidr: 10.7.0.0/29, gateway: 10.7.0.2"), "was given to machine/a"),
        (network("n", "gateway: 10.9.0.1"), "spec.cidr: is required"),
        (network("n", "rateLimit: 100"), "below the least"),
        (network("lan", "cidr: 10.6.0.0/24"), "cannot change while machine/a is on the network"),
        (on("b", "{network: lab}"), "did you mean \"lan\""),
        (on("b", "{network: lan, address: 10.7.0.2}"), "is the address of machine/a"),
        (on("b", "{network: lan, address: 10.7.0.1}"), "is not in 10.7.0.0/29, or is one of"),
        (on("b", "{network: open, address: 10.7.0.3}"), "has no cidr"),
        (
            on("b", &["{network: lan, address: 10.7.0.3}"; 2].join(",")),
            "is the address of machine/b",
        ),
        (on("b", &["{network: lan}"; 5].join(",")), "has room for 5 interfaces"),
    ] {
        assert_has(&refused(&daemon, &manifests), reason);
    }
    assert_has(&refusal(&mut daemon.command("delete network lan")), "in use by machine/a");
    assert_has(&refusal(&mut daemon.command("chaos inject slow-disk network/open")), "has no disk");
    // Networks in different namespaces are separate, so their ranges may overlap.
    daemon.apply(
        &(manifest("Namespace", "name: other", "")
            + &manifest("Network", "name: lan, namespace: other", "cidr: 10.7.0.0/24")),
    );
}
