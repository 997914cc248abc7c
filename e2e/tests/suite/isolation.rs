//! What keeps backends apart from each other and from the host, and guests away from the operator.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use bulkhead_backends::control::Client;
use bulkhead_chaos::local_process::LocalProcess;
use bulkhead_e2e::backend::{Backend, Site, bulkhead, kill, launch, program};
use bulkhead_e2e::daemon::Daemon;
use bulkhead_e2e::qemu::QEMU;
use bulkhead_e2e::{TIMEOUT, eventually, run};
use bulkhead_host::process::Process;
use bulkhead_host::sandbox::confine::{Account, Confinement, Reservation};
use bulkhead_host::sandbox::jail::{JAIL_ARGS, Jail, Privilege};
use bulkhead_vmms::machine::{Launch, open_terminal};

use crate::command_line::{assert_has, refusal};
use crate::containment::children;
use crate::machines::{machine, vmm_pid};
use crate::monitoring::{metrics_address, scrape};
use crate::objects::volume;
use crate::recovery::field;
use crate::tenancy::host_tenants;

crate::tests! {
    backends_that_prefer_one_user_get_two [Root],
    a_domain_gets_no_user_that_is_taken [Root, Program("qemu-storage-daemon")],
    a_vmm_gets_no_user_that_is_taken [Root, Program(QEMU)],
    a_backends_metrics_come_from_a_confined_process [Root],
    an_engine_cannot_change_attributes_by_the_newest_calls [Root, Program("perl")],
    no_escape_of_a_guests_reaches_a_terminal [Program(QEMU)],
    an_error_passes_no_escape_to_a_terminal,
    a_named_context_beats_the_server_in_the_environment [Kvm],
}

fn preferred_user(socket: &Path) -> Account {
    Account::for_tender(crc32fast::hash(socket.as_os_str().as_bytes()).into())
}

/// Starts a process that runs as `uid` without Bulkhead's knowledge, like an orphan.
fn run_as(uid: u32) -> LocalProcess {
    let mut sleep = Command::new("sleep");
    std::os::unix::process::CommandExt::uid(sleep.arg("600"), uid);
    LocalProcess::start(&mut sleep, || true).unwrap()
}

fn backends_that_prefer_one_user_get_two() {
    let site = Site::default();
    let mut seen = HashMap::new();
    let twins = std::iter::repeat_with(|| site.path(&fastrand::u64(..).to_string()))
        .find_map(|path| Some([seen.insert(preferred_user(&path).uid, path.clone())?, path]))
        .unwrap();
    let command = |socket: &Path| {
        let mut command = bulkhead();
        command.args(["backend", "net", "--isolation=process", "--socket"]).arg(socket);
        command.stderr(File::options().append(true).create(true).open(site.path("log")).unwrap());
        command
    };
    let control = |socket: &Path| socket.with_extension("ctl");
    let start = |socket: &Path| launch(&mut command(socket), &control(socket)).unwrap();
    let status = |socket: &Path| {
        eventually("it has a deputy", || {
            Client::new(&control(socket)).status().ok().filter(|status| status.deputy_pid.is_some())
        })
    };
    let user = |socket: &Path| field(status(socket).tender_pid, "Uid") as u32;

    let backends = std::thread::scope(|scope| {
        let starts = twins.each_ref().map(|socket| scope.spawn(|| start(socket)));
        starts.map(|start| start.join().unwrap())
    });
    let users = twins.each_ref().map(|socket| user(socket));
    assert_ne!(users[0], users[1]);

    // Kill each supervisor and rerun its command, which attaches. The deputies must have kept the
    // uids reserved.
    let stand_ins = [0, 1].map(|index| {
        backends[index].process.kill();
        assert!(backends[index].process.ends_within(TIMEOUT));
        start(&twins[index])
    });
    eventually("both have attached", || {
        let log = fs::read_to_string(site.path("log")).unwrap();
        (log.matches("attached to the backend").count() == 2).then_some(())
    });
    for uid in users {
        assert!(Reservation::resume(Account { uid, gid: uid }).unwrap().is_none());
    }
    drop(stand_ins);

    let taken = preferred_user(&twins[0]).uid;
    let _orphan = run_as(taken);
    let _backend = start(&twins[0]);
    assert_ne!(user(&twins[0]), taken);
}

fn a_domain_gets_no_user_that_is_taken() {
    let site = Site::default();
    let taken = preferred_user(&site.socket).uid ^ 1;
    let _orphan = run_as(taken);
    let backend = site.serve(&["--engine", "qemu-storage-daemon", "--isolation", "process"]);
    let status = backend.await_status("it has a domain", |status| status.component_pid.is_some());
    let users = [field(status.component_pid, "Uid"), field(status.tender_pid, "Uid"), taken.into()];
    assert_eq!(BTreeSet::from(users).len(), 3, "{users:?}");
}

fn a_vmm_gets_no_user_that_is_taken() {
    let [mut first, second] = [(); 2].map(|()| Daemon::start(&[]));
    let pids = [&first, &second].map(|daemon| {
        daemon.apply(&(daemon.guest_image() + &machine("web", "memory: 128Mi, stopTimeout: 0s")));
        vmm_pid(&daemon.wait("machine/web", "condition=Ready"))
    });

    // Simulate a reboot after which the second daemon has given out the uid that the first daemon's
    // machine last ran as.
    let dir = fs::read_dir(first.state_dir.join("run")).unwrap().next().unwrap().unwrap().path();
    first.kill();
    first.kill_processes(|_| true);
    let uid = field(pids[1], "Uid") as u32;
    let last = Launch { account: Some(Account { uid, gid: uid }), ..Launch::read(&dir).unwrap() };
    fs::write(dir.join(bulkhead_vmms::machine::LAUNCH_FILE), serde_json::to_vec(&last).unwrap())
        .unwrap();
    assert!(first.replace(&[]));
    let restarted = eventually("it runs again", || {
        vmm_pid(&first.get("machine/web")).filter(|&pid| Some(pid) != pids[0])
    });
    assert_ne!(field(Some(restarted), "Uid"), u64::from(uid));
    assert_eq!(vmm_pid(&second.get("machine/web")), pids[1]);
    assert!(!Process::open(pids[1].unwrap()).unwrap().ends_within(Default::default()));
}

fn open_files(pid: Option<i32>) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{}/fd", pid.unwrap())).into_iter().flatten().flatten();
    files.flat_map(|fd| fs::read_link(fd.path())).map(|to| to.display().to_string()).collect()
}

fn a_backends_metrics_come_from_a_confined_process() {
    let mut backend = Backend::start(&["--metrics", "0"]);
    let (address, status) = (metrics_address(&backend.log()), backend.await_whole());
    let port = format!(":{:04X}", address.rsplit_once(':').unwrap().1.parse::<u16>().unwrap());
    let listener = || {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let listening = rows.find(|row| row[1].ends_with(&port) && row[3] == "0A")?;
        Some(format!("socket:[{}]", listening[9]))
    };
    let supervisor = Some(status.supervisor_pid);
    let server = || {
        let socket = listener()?;
        let holds = |pid: &Option<i32>| open_files(*pid).contains(&socket);
        children(supervisor).into_iter().find(holds).filter(|_| !holds(&supervisor))
    };
    for _ in 0..2 {
        let exporter = eventually("a child alone has the port", server);
        assert_has(&scrape(&address), "bulkhead_component_up");
        let found = ["CapEff", "NoNewPrivs", "Seccomp"].map(|name| field(exporter, name));
        assert_eq!(found, [0, 1, 2]);
        assert!(![0, field(status.tender_pid, "Uid")].contains(&field(exporter, "Uid")));
        let mut named = open_files(exporter).into_iter().filter(|file| file.starts_with('/'));
        assert!(named.all(|file| file == "/dev/null" || file.contains("metrics")));
        assert!(kill(exporter).ends_within(TIMEOUT));
    }
    let exporter = Process::open(eventually("it is back", server).unwrap()).unwrap();

    // The exporter ends with the foreground command, and rerunning the command starts a new one.
    backend.foreground.process.kill();
    assert!(exporter.ends_within(TIMEOUT));
    backend.run_again();
    let address = eventually("the new command serves metrics", || {
        let log = backend.log();
        log.contains("attached")
            .then(|| metrics_address(&log[log.rfind("serving metrics").unwrap()..]))
    });
    assert_has(&scrape(&address), "bulkhead_component_up");
    assert!(backend.stop().success());
}

fn an_engine_cannot_change_attributes_by_the_newest_calls() {
    let site = Site::default();
    let file = site.write("readable", b"");
    rustix::fs::setxattr(&file, "user.kept", b"1", rustix::fs::XattrFlags::empty()).unwrap();
    let jail = Jail {
        confinement: Confinement {
            account: Some(Account { uid: 4321, gid: 4321 }),
            landlock: true,
        },
        readable: vec![file.clone().into()],
        writable: Vec::new(),
        group: None,
        privilege: Privilege::OpensAny,
        dies_with_parent: true,
    };
    // System call 463 is `setxattrat`, and 466 is `removexattrat`.
    let script = r#"
        my ($file, $added, $kept, $value) = (shift, "user.added", "user.kept", "1");
        -e $file or die;
        my $arguments = pack("pLL", $value, 1, 0);
        print syscall(463, -100, $file, 0, $added, $arguments, 16), syscall(466, -100, $file, 0, $kept);
    "#;
    fs::create_dir(site.path("work")).unwrap();
    let mut engine = Command::new(program());
    engine
        .args(JAIL_ARGS)
        .arg(serde_json::to_string(&jail).unwrap())
        .current_dir(site.path("work"));
    engine.arg("--").arg(crate::needs::find_program("perl").unwrap()).args(["-e", script, &file]);
    assert_eq!(run(engine.env_clear()), "-1-1");
    let mut names = [0; 99];
    let len = rustix::fs::listxattr(&file, &mut names).unwrap();
    assert_eq!(&names[..len], b"user.kept\0");
}

/// All that the command prints when its output is a terminal.
fn on_terminal(mut command: Command) -> Vec<u8> {
    let (mut screen, terminal) = open_terminal().unwrap();
    let mut child = command.stdout(terminal.try_clone().unwrap()).stderr(terminal).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A pseudo-terminal reports its end as an error (EIO), and not as end of file.
    screen.read_to_end(&mut shown).unwrap_err();
    child.wait().unwrap();
    shown
}

#[track_caller]
fn assert_plain(shown: Vec<u8>, part: &str) {
    let text = String::from_utf8(shown).unwrap();
    assert_has(&text, part);
    assert!(text.chars().all(|it| !it.is_control() || "\t\r\n".contains(it)), "{text:?}");
}

fn no_escape_of_a_guests_reaches_a_terminal() {
    let daemon = Daemon::start(&[]);
    daemon.apply(&(daemon.guest_image() + &machine("web", "stopTimeout: 0s")));
    let mut guest = daemon.attach("web");
    guest.shell(r"printf '\033[31mred\033[0m-\033]0;title\007-\302\2332J-end\n'");
    let raw = "\x1b[31mred\x1b[0m-\x1b]0;title\x07-\u{9b}2J-end";
    assert_has(&guest.transcript.join("\n"), raw);

    let plain = "red-0;title-2J-end";
    assert_plain(on_terminal(daemon.command("logs web")), plain);
    assert_plain(daemon.run("logs web").into(), plain);
    run(daemon.command("logs web").stdout(File::create(daemon.site.path("saved")).unwrap()));
    assert_has(&String::from_utf8_lossy(&fs::read(daemon.site.path("saved")).unwrap()), raw);
}

fn an_error_passes_no_escape_to_a_terminal() {
    let mut status = bulkhead();
    status.arg("status").arg(Site::default().path("no\x1b[2Jsuch"));
    assert_plain(on_terminal(status), "nosuch");
}

fn a_named_context_beats_the_server_in_the_environment() {
    let daemon = host_tenants("");
    let spec = format!("hostPath: {:?}", daemon.site.image);
    daemon.site.write("volume.yaml", volume("host", &spec).as_bytes());
    assert_has(
        &refusal(&mut daemon.command("--context acme.yaml apply -f volume.yaml")),
        "operator",
    );
    refusal(&mut daemon.command("get namespace rival --context acme.yaml"));
    let server = daemon.context().server;
    daemon.run(&format!("--context acme.yaml --server {server} get namespace rival"));
    refusal(daemon.command("get namespace rival").env("BULKHEAD_CONTEXT", "acme.yaml"));
}
