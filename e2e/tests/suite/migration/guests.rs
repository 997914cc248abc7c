//! A Linux guest that libvirt saves, restores and migrates while it verifies its disk, its share and its traffic.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use bulkhead_backends::control::Client;
use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_chaos::test_bed::guest::{ECHO_PORT, serve_echo};
use bulkhead_e2e::backend::{Backend, Site};
use bulkhead_e2e::image::{self, QEMU_IMG};
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::qemu::Console;
use bulkhead_e2e::{eventually, run};

use super::with_faults;
use crate::guests::await_progress;
use crate::libvirt::{FOR_QEMU, Libvirt, devices, open_site};

crate::tests! {
    libvirt_saves_restores_and_migrates_through_faults [Kvm, Taps, Debian13, Program(QEMU_IMG)],
}

/// Runs a second libvirt, which takes itself for another host. Its sockets are in the directory `$0`.
const OTHER_HOST: &str = r#"
mount --bind "$0" /run/libvirt
mkdir "$0/lib"
mount --bind "$0/lib" /var/lib/libvirt
for dir in /var/cache/libvirt /var/log/libvirt; do mount -t tmpfs -o mode=755 tmpfs $dir; done
echo 'host_uuid = "7c0e5a1e-3f4b-4c7d-9a21-6b8d0f2e4c93"' >"$0/libvirtd.conf"
echo other >/proc/sys/kernel/hostname
virtlogd --daemon --pid-file "$0/virtlogd.pid"
exec libvirtd --config "$0/libvirtd.conf" --pid-file "$0/libvirtd.pid"
"#;

/// Compares two direct reads of the part of the disk that the guest's load leaves alone. Only the backend writes to their
/// buffers. The load's buffers are written by the guest too, and so would be copied even if the backend logged nothing.
const COMPARE_READS: &str = "mkfifo /other; stream() { dd if=/dev/vda iflag=direct bs=$1M skip=$((16 / $1)) 2>/dev/null; }; \
    (while stream 1 >/other & stream 2 | cmp - /other; do :; done; touch /differs) &";

/// A libvirt, with its backends for the guest.
struct Host {
    uri: String,
    /// Its `/var/lib/libvirt`.
    state: PathBuf,
    disk: Backend,
    switch: Backend,
}

impl Host {
    fn virsh(&self, words: &str) -> Command {
        let mut virsh = Command::new("virsh");
        virsh.args(["--connect", &self.uri]).args(words.split(' '));
        virsh
    }

    /// The backend that this libvirt has started for the guest's share, if the guest is here.
    fn share(&self) -> Option<Client> {
        let dirs = fs::read_dir(self.state.join("qemu")).unwrap().flatten();
        let mut sockets = dirs.map(|dir| dir.path().join("fs0-fs.sock.ctl"));
        sockets.find(|socket| socket.exists()).map(|socket| Client::new(&socket))
    }

    fn await_guests_progress(&self) {
        for control in [&self.disk.control, &self.switch.control, &self.share().unwrap()] {
            await_progress(control, 30);
        }
    }

    fn migrate_to(&self, other: &Self, site: &Site) {
        run(&mut self.virsh("migrate-setmaxdowntime web 1"));
        let mut xml = run(&mut self.virsh("dumpxml --migratable web"));
        for (ours, theirs) in [(&self.disk, &other.disk), (&self.switch, &other.switch)] {
            xml = xml.replace(ours.socket.to_str().unwrap(), theirs.socket.to_str().unwrap());
        }
        let xml = site.write("moved.xml", xml.as_bytes());
        let words = format!("migrate --live web {} tcp://10.7.0.1 --xml {xml}", other.uri);
        std::thread::scope(|scope| {
            let migration = scope.spawn(|| run(&mut self.virsh(&words)));
            // Let it end only once every page has been sent, so that what changes after that depends on the log.
            eventually("the first pass is over", || {
                let job = self.virsh("domjobinfo web").output().unwrap().stdout;
                let job = String::from_utf8_lossy(&job);
                let pass = job
                    .lines()
                    .find_map(|line| line.strip_prefix("Iteration:")?.trim().parse().ok());
                (migration.is_finished() || pass > Some(1u64)).then_some(())
            });
            // This fails if the migration has ended already, as a paused guest's may have.
            let _ = self.virsh("migrate-setmaxdowntime web 2000").output();
        });
    }
}

fn libvirt_saves_restores_and_migrates_through_faults() {
    Namespace::default().enter(|| {
        let libvirt = Libvirt::start();
        let other_run = open_site();
        let mut command = Command::new("unshare");
        command.args(["--mount", "--uts", "sh", "-ec", OTHER_HOST]).arg(other_run.dir.path());
        command.stderr(File::create(other_run.path("log")).unwrap());
        let other_socket = other_run.path("libvirt-sock");
        let _other = LocalProcess::start(&mut command, || other_socket.exists()).unwrap();

        let storage = open_site();
        let mut content = vec![0; 128 << 20];
        fastrand::fill(&mut content[16 << 20..]);
        storage.write("content", &content);
        image::make(&storage.dir, "convert -f raw -O qcow2 content disk.img");
        ip("link add lan type bridge\naddress add 10.7.0.1/24 dev lan\nlink set lan up\nlink set lo up\n");
        let uris = ["qemu:///system".into(), format!("qemu+unix:///system?socket={}", other_socket.display())];
        let mut places = [("sw0", "/var/lib/libvirt".into()), ("sw1", other_run.path("lib"))].into_iter();
        let hosts = uris.map(|uri| {
            let (tap, state) = places.next().unwrap();
            let switch = open_site().serve_switch(1, &[&["--tap", tap], &FOR_QEMU[..]].concat());
            ip(&format!("link set {tap} master lan up\n"));
            let site = Site { image: storage.image.clone(), ..open_site() };
            let disk = site.serve(&[&["--format", "qcow2", "--migratable"], &FOR_QEMU[..]].concat());
            Host { uri, state, disk, switch }
        });
        let listener = TcpListener::bind(("10.7.0.1", ECHO_PORT)).unwrap();
        std::thread::spawn(|| serve_echo(listener));

        let mut guest = libvirt.boot(&devices(0, &hosts[0].disk, &hosts[0].switch).concat());
        guest.shell("ip address add 10.7.0.2/24 dev eth0");
        guest.talk_to("10.7.0.1");
        guest.churn("work");
        guest.shell(COMPARE_READS);
        hosts[0].await_guests_progress();

        let saved = libvirt.site.path("saved");
        run(hosts[0].virsh("save web").arg(&saved));
        eventually("the share has ended with its guest", || hosts[0].share().is_none().then_some(()));
        run(hosts[0].virsh("restore").arg(&saved));
        fs::remove_file(saved).unwrap();
        hosts[0].await_guests_progress();

        let inject_everywhere = |fault| {
            let own = hosts.iter().flat_map(|host| [&host.disk, &host.switch]);
            // A share ends with its VMM, perhaps in the middle of this.
            own.inspect(|backend| _ = backend.control.inject(fault).unwrap()).count()
                + hosts.iter().filter_map(Host::share).filter(|share| share.inject(fault).is_ok()).count()
        };
        let mut faults = 0;
        for round in 0..2 {
            let [from, to] = [round, 1 - round].map(|index| &hosts[index]);
            // A paused guest's backends are not told that it migrates.
            let is_paused = round == 1;
            if is_paused {
                run(&mut from.virsh("suspend web"));
            }
            faults += with_faults(|| from.migrate_to(to, &libvirt.site), inject_everywhere);
            if is_paused {
                run(&mut to.virsh("resume web"));
            }
            to.await_guests_progress();
        }
        print!("[{faults} faults] ");
        let mut guest = Console::spawn(hosts[0].virsh("console web"));
        guest.expect("Escape character", bulkhead_e2e::TIMEOUT);
        guest.shell("[ ! -e /differs ]");
        guest.assert_clean_after_moving();
    });
}
