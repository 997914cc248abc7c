//! What a VMM does with a device besides using it: unplugging, pausing, adding memory, and the config space.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use bulkhead_backends::control::{Fault, Request};
use bulkhead_chaos::test_bed::guest;
use bulkhead_e2e::backend::{Backend, DISK_BYTES, Site, program};
use bulkhead_e2e::engine::QSD;
use bulkhead_e2e::fuse_disk::FuseDisk;
use bulkhead_e2e::qemu::{Console, QEMU, qemu_command, reconnect_option};
use bulkhead_e2e::tenant::{Descriptor, QUEUE_SIZE, REGION_SEAM, Tenant, WRITE, header};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_linux_images::Kernel;
use bulkhead_vmms::machine::{Host, Vmm};
use serde_json::{Value, json};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserInflight};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_blk::*;
use zerocopy::IntoBytes;

use crate::command_line::assert_has;
use crate::switch::plug_in;

crate::tests! {
    every_device_can_be_plugged_again_and_a_paused_disk_grows [Debian13],
    every_device_can_be_plugged_again_under_the_hosts_qemu [Program(QEMU), OnHost, Variable("BULKHEAD_LONG")],
    a_write_cache_stays_off_through_every_fault [Mounts],
    an_engines_write_cache_can_be_turned_off [Mounts, Program(QSD)],
    the_config_space_is_also_where_older_cloud_hypervisors_look,
    a_tenant_may_have_509_memory_regions,
}

/// The offset of `writeback` in a disk's config space.
const WRITEBACK: u32 = 32;

/// A connection to QEMU's monitor.
struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn connect(path: &Path) -> Self {
        let mut monitor = Self(BufReader::new(UnixStream::connect(path).unwrap()));
        monitor.execute("qmp_capabilities", &json!({}));
        monitor
    }

    #[track_caller]
    fn execute(&mut self, command: &str, arguments: &Value) -> Value {
        writeln!(self.0.get_ref(), "{}", json!({"execute": command, "arguments": arguments}))
            .unwrap();
        let lines = (&mut self.0).lines();
        let mut messages = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let answer =
            messages.find(|said| said["event"].is_null() && said["QMP"].is_null()).unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer["return"].clone()
    }

    /// Runs a command of the human monitor, and returns what it printed.
    #[track_caller]
    fn command(&mut self, line: &str) -> String {
        let printed = self.execute("human-monitor-command", &json!({"command-line": line}));
        printed.as_str().unwrap().into()
    }
}

fn every_device_can_be_plugged_again_and_a_paused_disk_grows() {
    replug_and_grow(true);
}

/// QEMU 7.2 does not take up a disk again that it has lost while paused.
fn every_device_can_be_plugged_again_under_the_hosts_qemu() {
    replug_and_grow(false);
}

fn replug_and_grow(pauses_for_total_loss: bool) {
    let mut disk = Backend::start(&[]);
    let share = Backend::share(1, &[]);
    let switch = Backend::switch(2, &[]);
    let entropy = Site::default().serve_sockets("rng", 1, &[]);
    let [mut neighbour] = plug_in(&switch, [bulkhead_e2e::nic::PLAIN]);
    let kernel = Kernel::get(|_| {}).unwrap();
    guest::write_initramfs(&disk.path("initramfs"), &kernel, &program()).unwrap();
    let accelerator = Vmm::Qemu.accelerator(&Host::examine()).unwrap();
    let mut qemu =
        qemu_command(accelerator, &kernel, &disk.path("initramfs"), 256, guest::KERNEL_ARGUMENTS);
    qemu.args(["-qmp", &format!("unix:{},server=on,wait=off", disk.path("qmp").display())]);
    let devices = [
        (
            "vhost-user-blk-pci,chardev=c0",
            format!("{},{}", disk.socket.display(), reconnect_option()),
        ),
        ("vhost-user-fs-pci,chardev=c1,tag=share", share.socket.display().to_string()),
        ("vhost-user-rng-pci,chardev=c2", entropy.socket.display().to_string()),
        ("virtio-net-pci,netdev=n,romfile=,vectors=0", switch.port(1).display().to_string()),
    ];
    for (number, (_, path)) in devices.iter().enumerate() {
        qemu.args(["-chardev", &format!("socket,id=c{number},path={path}")]);
        qemu.args(["-device", &format!("pcie-root-port,id=p{number},chassis={number}")]);
    }
    qemu.args(["-netdev", "vhost-user,id=n,chardev=c3"]);
    let mut console = Console::spawn(qemu);
    console.expect(guest::READY, TIMEOUT);
    let mut monitor = Monitor::connect(&disk.path("qmp"));

    for round in 0..2 {
        for number in (0..devices.len()).filter(|_| round > 0) {
            assert_eq!(monitor.command(&format!("device_del d{number}")), "");
            eventually("the guest has let go of the device", || {
                let left = monitor.execute("qom-list", &json!({"path": "/machine/peripheral"}));
                (!left.to_string().contains(&format!("\"d{number}\""))).then_some(())
            });
        }
        for (number, (device, _)) in devices.iter().enumerate() {
            // QEMU frees the chardev a moment after the device has gone.
            let line = format!("device_add {device},id=d{number},bus=p{number}");
            let said = eventually("the chardev is free", || {
                Some(monitor.command(&line)).filter(|said| !said.contains("in use"))
            });
            assert_eq!(said, "");
        }
        console.shell(
            "until [ $(ls -d /sys/bus/virtio/devices/*/driver | wc -l) = 4 -a -e /dev/vda -a \
            -e /sys/class/net/eth0 ] && head -c 16 /dev/hwrng > /random; do sleep 0.1; done",
        );
        console.shell(&format!(
            "echo {round} | dd of=/dev/vda conv=fsync && mkdir -p /mnt && \
            until mount -t virtiofs share /mnt; do sleep 0.1; done && echo {round} > /mnt/file && \
            umount /mnt && ip address add 10.7.0.2/24 dev eth0 && ip link set eth0 up"
        ));
        for file in [disk.image.clone(), share.shared().join("file")] {
            assert!(std::fs::read(file).unwrap().starts_with(format!("{round}\n").as_bytes()));
        }
        console.shell(&format!("ping -c 1 -W 9 10.7.0.1{round} > /dev/null &"));
        while neighbour.receive().frame.get(38..42) != Some(&[10, 7, 0, 10 + round]) {}
        // Each new device starts with its write cache on.
        console.shell(
            "cd /sys/block/vda; grep back cache_type && echo write through > cache_type && \
            grep through cache_type",
        );
    }
    for backend in [&disk, &share, &entropy, &switch] {
        assert_eq!(backend.status().last_port_error, None);
    }

    // QEMU ignores a growth while the machine is paused.
    monitor.command("stop");
    disk.ask(&Request::Resize(20 << 20));
    disk.inject(Fault::KillTender);
    monitor.command("cont");
    console.shell("until grep -qx 40960 /sys/block/vda/size; do sleep 0.1; done");
    // Nor does it ask for the size when it reconnects.
    if pauses_for_total_loss {
        monitor.command("stop");
    }
    disk.kill_all();
    std::fs::File::options().write(true).open(&disk.image).unwrap().set_len(24 << 20).unwrap();
    disk.run_again();
    monitor.command("cont");
    console.shell("until grep -qx 49152 /sys/block/vda/size; do sleep 0.1; done");
    console.shell("grep through /sys/block/vda/cache_type");
}

pub fn set_write_cache(tenant: &mut Tenant, is_on: bool) {
    tenant.frontend.set_config(WRITEBACK, VhostUserConfigFlags::WRITABLE, &[is_on.into()]).unwrap();
}

/// Whether the host's disk is flushed before a write completes.
pub fn writes_through(disk: &FuseDisk, tenant: &mut Tenant) -> bool {
    let before = disk.medium().flushes;
    tenant.write(0, &[1; 512]);
    disk.medium().flushes > before
}

fn a_write_cache_stays_off_through_every_fault() {
    let disk = FuseDisk::mount();
    let mut backend = Site::with_image(&disk.path).serve(&["--format", "raw"]);
    let mut tenant = Tenant::connect(&backend.socket);
    assert!(tenant.config(WRITEBACK, 1) == [1] && !writes_through(&disk, &mut tenant));
    for is_on in [false, true, false] {
        set_write_cache(&mut tenant, is_on);
        for fault in [Fault::Crash, Fault::KillTender] {
            backend.inject(fault);
            assert_eq!(writes_through(&disk, &mut tenant), !is_on, "{fault:?}");
        }
        // At a guest's reset QEMU asks for a new ledger, and keeps the setting.
        tenant.frontend.get_vring_base(0).unwrap();
        let shape = VhostUserInflight::new(0, 0, 1, QUEUE_SIZE);
        tenant.ledger = Some(tenant.frontend.get_inflight_fd(&shape).unwrap());
        tenant.start_queue().unwrap();
        backend.kill_all();
        backend.run_again();
        tenant.reconnect(&backend.socket).unwrap();
        assert_eq!(writes_through(&disk, &mut tenant), !is_on);
        assert_eq!(tenant.request(&header(VIRTIO_BLK_T_FLUSH, 0), 0).0, VIRTIO_BLK_S_OK);
        assert_eq!(writes_through(&disk, &mut tenant), !is_on);
        assert_eq!(tenant.config(WRITEBACK, 1), [u8::from(is_on)]);
    }

    // A VMM that restores a snapshot brings no ledger, so only a flush shows that the cache is on.
    tenant.ledger = None;
    tenant.reconnect(&backend.socket).unwrap();
    assert!(writes_through(&disk, &mut tenant));
    assert_eq!(tenant.request(&header(VIRTIO_BLK_T_FLUSH, 0), 0).0, VIRTIO_BLK_S_OK);
    backend.inject(Fault::KillTender);
    assert!(!writes_through(&disk, &mut tenant));
}

fn an_engines_write_cache_can_be_turned_off() {
    let disk = FuseDisk::mount();
    let flags = ["--format", "raw", "--engine", QSD, "--isolation", "process"];
    let backend = Site::with_image(&disk.path).serve(&flags);
    let mut tenant = Tenant::connect(&backend.socket);
    assert!(tenant.config(WRITEBACK, 1) == [1] && !writes_through(&disk, &mut tenant));
    set_write_cache(&mut tenant, false);
    backend.inject(Fault::Crash);
    assert!(writes_through(&disk, &mut tenant));
}

fn the_config_space_is_also_where_older_cloud_hypervisors_look() {
    let backend = Backend::start(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    let space = tenant.config(0x100, 60);
    assert!(space == tenant.config(0, 60) && space.starts_with((DISK_BYTES / 512).as_bytes()));
}

fn a_tenant_may_have_509_memory_regions() {
    let backend = Backend::start(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    assert_eq!(tenant.frontend.get_max_mem_slots().unwrap(), 509);
    tenant.write(0, &[7; 512]);
    // Each further region shows one page of the tenant's memory again, at a higher address.
    let first = tenant.regions()[0];
    let region = |number: u64| VhostUserMemoryRegionInfo {
        guest_phys_addr: (1000 - number) << 30,
        userspace_addr: number << 30,
        memory_size: 4096,
        mmap_offset: 2 * REGION_SEAM + number * 4096,
        ..first
    };
    (2..509).for_each(|number| _ = tenant.frontend.add_mem_region(&region(number)).unwrap());
    tenant.frontend.remove_mem_region(&region(300)).unwrap();
    tenant.frontend.add_mem_region(&region(509)).unwrap();
    backend.inject(Fault::KillTender);
    for number in 2..=509 {
        let VhostUserMemoryRegionInfo { guest_phys_addr, mmap_offset, .. } = region(number);
        let data = Descriptor { address: guest_phys_addr, len: 512, flags: WRITE, next: 0 };
        let head = tenant.buffer(&header(VIRTIO_BLK_T_IN, 0), 0, 1);
        let status = tenant.buffer(&[0xff], WRITE, 1);
        let head = tenant.link(&[head, data, status]);
        tenant.offer(head);
        tenant.collect();
        assert_eq!(tenant.peek(mmap_offset, 512) == [7; 512], number != 300, "{number}");
    }
    assert!(tenant.frontend.add_mem_region(&region(510)).is_err());
    assert_has(&backend.status().last_port_error.unwrap(), "more than 509 memory regions");
}
