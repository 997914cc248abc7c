//! Compares a guest's pause in a live migration: on Bulkhead's disk and switch, and on QEMU's own devices.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bulkhead_chaos::test_bed::guest;
use bulkhead_e2e::backend::{Backend, Site, WITH_HEARTBEATS, program};
use bulkhead_e2e::image::qemu_img;
use bulkhead_e2e::qemu::{Console, qemu_command};
use bulkhead_e2e::{TIMEOUT, eventually};
use bulkhead_linux_images::Kernel;

use crate::guest::accelerator;
use crate::table::{Reach, Table, interleave, millis};

const TICK: &str = "written";
/// The guest says each time that it has written a block, so its pause includes any wait for the disk.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
ip link set eth0 up
while dd if=/dev/zero of=/dev/vda bs=4k count=1 seek=$((RANDOM % 256)) oflag=direct 2>/dev/null; do echo written; done
"#;

pub fn compare(table: &mut Table) {
    let kernel = Kernel::get(|_| {}).unwrap();
    let files = Site::default();
    let initramfs = files.path("initramfs");
    let mut archive = guest::begin_initramfs(&initramfs, &kernel, &program()).unwrap();
    archive.add_file("/init", INIT.as_bytes()).unwrap();
    archive.finish().unwrap();
    for format in ["raw", "qcow2"] {
        let [ours, theirs] = interleave(|index| {
            let site = Site::default();
            qemu_img(&site.dir, &format!("create -f {format} disk.img 1G"));
            let [monitor, stream] = ["monitor", "stream"].map(|name| site.path(name));
            let mut backends = Vec::new();
            let mut start = |role: String| {
                let devices = if index == 0 {
                    serve(&site, format, &mut backends)
                } else {
                    let image = site.image.display();
                    format!(
                        "-drive if=virtio,format={format},file={image} -netdev hubport,id=net,hubid=0"
                    )
                };
                let mut qemu = qemu_command(accelerator(), &kernel, &initramfs, 512, "");
                qemu.args(devices.split_whitespace()).args(role.split(' '));
                qemu.args(["-device", "virtio-net-pci,netdev=net,romfile=,vectors=0"]);
                Console::spawn(qemu)
            };
            let mut source =
                start(format!("-monitor unix:{},server=on,wait=off", monitor.display()));
            (0..100).for_each(|_| _ = source.expect(TICK, TIMEOUT));
            let mut destination = start(format!("-incoming unix:{}", stream.display()));
            eventually("the destination listens", || stream.exists().then_some(()));
            let mut monitor = UnixStream::connect(monitor).unwrap();
            writeln!(monitor, "migrate_set_parameter downtime-limit 30").unwrap();
            writeln!(monitor, "migrate -d unix:{}", stream.display()).unwrap();
            millis(pause(&mut source, &mut destination))
        });
        let measure = format!("guest: ms of pause in a live migration, {format}");
        table.add(&measure, ours, Some(("QEMU's devices", theirs)), Reach::AtMost(1.2));
    }
}

/// Starts one side's backends, and returns QEMU's arguments for them.
fn serve(site: &Site, format: &str, backends: &mut Vec<Backend>) -> String {
    let flags = [WITH_HEARTBEATS, &["--migratable", "--format", format]].concat();
    let (disk, switch) =
        (Site::with_image(&site.image).serve(&flags), Backend::switch(1, WITH_HEARTBEATS));
    let arguments = format!(
        "-chardev socket,id=disk,path={} -device vhost-user-blk-pci,chardev=disk \
        -chardev socket,id=net,path={} -netdev vhost-user,id=net,chardev=net",
        disk.socket.display(),
        switch.socket.display()
    );
    backends.extend([disk, switch]);
    arguments
}

/// The time from the guest's last write at the source until its second at the destination. The first may have been
/// completed before it moved.
fn pause(source: &mut Console, destination: &mut Console) -> Duration {
    std::thread::scope(|scope| {
        let arrival = scope.spawn(|| {
            (0..2).for_each(|_| _ = destination.expect(TICK, TIMEOUT));
            Instant::now()
        });
        let mut last = Instant::now();
        while !arrival.is_finished() {
            if source.await_line(TICK, Duration::from_millis(100)).is_some() {
                last = Instant::now();
            }
        }
        arrival.join().unwrap() - last
    })
}
