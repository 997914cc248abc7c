//! Guests under a real libvirt, with the XML of `docs/libvirt.md`.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use bulkhead_backend_main::fleet;
use bulkhead_backends::control::{Client, Fault};
use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_chaos::test_bed::guest::{self, ECHO_PORT, serve_echo};
use bulkhead_e2e::backend::{Backend, Site, program};
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::qemu::Console;
use bulkhead_e2e::{TIMEOUT, eventually, run};
use bulkhead_linux_images::Kernel;

mod session;

use self::session::*;
use crate::guests::await_progress;

crate::tests! {
    the_documented_devices_start_are_hot_plugged_and_survive_faults [Kvm, Taps, Debian13],
    an_ordinary_users_session_maps_the_ids_of_its_shares [Kvm, Debian13],
}

const PAGE: &str = include_str!("../../../docs/libvirt.md");
pub const FOR_QEMU: [&str; 2] = ["--socket-owner", "libvirt-qemu"];
/// The test's root has neither systemd nor a security module for libvirt to use.
const QEMU_CONF: &str = "security_driver = \"none\"\ncgroup_controllers = []\nnamespaces = []\n";

/// The page's block of XML for this element.
pub fn documented(element: &str) -> String {
    let blocks = PAGE.split("```xml\n").filter_map(|rest| rest.split("```").next());
    let block = blocks.into_iter().find(|block| block.starts_with(&format!("<{element}"))).unwrap();
    block.replace("/usr/bin/", &program().with_file_name("").to_string_lossy())
}

/// The system's libvirt daemon, in the Debian 13 root. Its guests end with the test's pid namespace.
pub struct Libvirt {
    _daemons: [LocalProcess; 2],
    pub site: Site,
}

impl Libvirt {
    pub fn start() -> Self {
        let site = open_site();
        fs::write("/etc/libvirt/qemu.conf", QEMU_CONF).unwrap();
        let start = |(name, socket): (&str, &str)| {
            let mut command = Command::new(name);
            command.stderr(File::create(site.path(&format!("{name}.log"))).unwrap());
            LocalProcess::start(&mut command, || fs::exists(socket).unwrap()).unwrap()
        };
        let daemons =
            [("virtlogd", "/run/libvirt/virtlogd-sock"), ("libvirtd", "/run/libvirt/libvirt-sock")];
        Self { _daemons: daemons.map(start), site }
    }

    fn virsh(&self, words: &[&str], xml: &str) -> Command {
        let mut virsh = Command::new("virsh");
        virsh.arg("--connect=qemu:///system").args(words);
        virsh.arg(self.site.write("object.xml", xml.as_bytes()));
        virsh
    }

    /// Boots the test bed's guest with these devices, and attaches to its console.
    pub fn boot(&self, devices: &str) -> Console {
        let domain = domain_xml(&self.site, devices);
        let mut console = Console::spawn(self.virsh(&["create", "--console"], &domain));
        console.expect(guest::READY, TIMEOUT * 2);
        console
    }
}

/// A site that QEMU's user can enter.
pub fn open_site() -> Site {
    let site = Site::default();
    fs::set_permissions(&site.dir, PermissionsExt::from_mode(0o755)).unwrap();
    site
}

/// A domain that boots the test bed's guest, whose files this puts in the site.
pub fn domain_xml(site: &Site, devices: &str) -> String {
    let kernel = Kernel::get(|_| {}).unwrap();
    let [image, initramfs] = ["kernel", "initramfs"].map(|name| site.path(name));
    fs::copy(&kernel.image, &image).unwrap();
    guest::write_initramfs(&initramfs, &kernel, &program()).unwrap();
    format!(
        "<domain type='qemu'>
            <name>web</name>
            <memory unit='MiB'>512</memory>
            {}
            <os>
                <type machine='q35'>hvm</type>
                <kernel>{}</kernel>
                <initrd>{}</initrd>
                <cmdline>console=ttyS0 quiet no_timer_check {}</cmdline>
            </os>
            <features><acpi/></features>
            <devices>
                <controller type='pci' model='pcie-root'/>
                {}
                <controller type='usb' model='none'/>
                <memballoon model='none'/>
                <serial type='pty'/>
                {devices}
            </devices>
        </domain>",
        documented("memoryBacking"),
        image.display(),
        initramfs.display(),
        guest::KERNEL_ARGUMENTS,
        "<controller type='pci' model='pcie-root-port'/>".repeat(7),
    )
}

/// The XML of a disk, an interface and a share. With `number` 1 they can go beside those with 0.
pub fn devices(number: usize, disk: &Backend, switch: &Backend) -> [String; 3] {
    fs::create_dir(disk.shared()).unwrap();
    [
        (documented("disk").replace("/run/web-disk.sock", &disk.socket.to_string_lossy()))
            .replace("'vda'", ["'vda'", "'vdb'"][number]),
        (documented("interface").replace("/run/web-net.sock", &switch.socket.to_string_lossy()))
            .replace(":01'", [":01'", ":02'"][number]),
        (documented("filesystem").replace("/srv/work", &disk.shared().to_string_lossy()))
            .replace("'work'", ["'work'", "'more'"][number]),
    ]
}

/// The backends that libvirt has started.
fn shares() -> Vec<Client> {
    let all = fleet::discover().into_iter().map(|control| Client::new(&control));
    all.filter(|client| client.status().is_ok_and(|status| status.share.is_some())).collect()
}

fn the_documented_devices_start_are_hot_plugged_and_survive_faults() {
    Namespace::default().enter(|| {
        let libvirt = Libvirt::start();
        let disks = [(); 2].map(|()| open_site().serve(&FOR_QEMU));
        let switches = [0, 1].map(|number| {
            let tap = format!("sw{number}");
            let switch = open_site().serve_switch(1, &[&["--tap", &tap], &FOR_QEMU[..]].concat());
            ip(&format!("address add 10.7.{number}.1/24 dev {tap}\nlink set {tap} up\n"));
            switch
        });
        let listener = TcpListener::bind(("10.7.0.1", ECHO_PORT)).unwrap();
        std::thread::spawn(|| serve_echo(listener));

        let mut guest = libvirt.boot(&devices(0, &disks[0], &switches[0]).concat());
        guest.shell("ip address add 10.7.0.2/24 dev eth0");
        guest.talk_to("10.7.0.1");
        guest.churn("work");
        let share = shares().pop().unwrap();
        for fault in [Fault::Crash, Fault::KillTender].repeat(3) {
            for control in [&disks[0].control, &switches[0].control, &share] {
                await_progress(control, 20);
                control.inject(fault).unwrap();
            }
        }
        guest.assert_clean();
        drop(guest);
        run(Command::new("virsh").args(["--connect=qemu:///system", "destroy", "web"]));
        eventually("the share has ended with its guest", || shares().is_empty().then_some(()));

        let mut guest = libvirt.boot("");
        let plugged = devices(1, &disks[1], &switches[1]);
        for round in 0..2 {
            for device in &plugged {
                run(&mut libvirt.virsh(&["attach-device", "web"], device));
            }
            guest.shell(
                "mkdir -p /more; until [ -b /dev/vda -a -d /sys/class/net/eth0 ] && mount -t virtiofs more /more; do sleep 0.1; done; \
                ip link set eth0 up; ip address add 10.7.1.2/24 dev eth0",
            );
            for control in [&disks[1].control, &switches[1].control, &shares().pop().unwrap()] {
                control.inject(Fault::KillTender).unwrap();
            }
            guest.shell(&format!(
                "echo {round} >/more/file && echo {round} | dd of=/dev/vda conv=fsync && ping -c 1 -W 30 10.7.1.1 && umount /more"
            ));
            let expected = format!("{round}\n").into_bytes();
            assert_eq!(fs::read(disks[1].shared().join("file")).unwrap(), expected);
            assert!(fs::read(&disks[1].image).unwrap().starts_with(&expected));
            for device in &plugged {
                run(&mut libvirt.virsh(&["detach-device", "web"], device));
            }
            eventually("the devices have gone", || {
                let is_connected = disks[1].status().connected || switches[1].status().ports[0].connected;
                (!is_connected && shares().is_empty()).then_some(())
            });
        }
    });
}
