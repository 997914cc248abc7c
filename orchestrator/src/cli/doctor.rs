//! `bulkhead doctor`: what this host can run.

use std::io::{self, Write};

use bulkhead_backend_main::executable::Executable;
use bulkhead_host::sandbox::confine::Confinement;
use bulkhead_host::{program, tap};
use bulkhead_vmms::machine::{Accelerator, Host, Vmm};
use strum::VariantArray;
use tabwriter::TabWriter;

use super::{CliError, Session};

pub async fn run(session: &Session) -> Result<(), CliError> {
    let (host, mut out) = (Host::examine(), TabWriter::new(io::stdout()));
    let mut report = |what: &str, finding: Result<String, String>| {
        let (verdict, text) = match &finding {
            Ok(text) => ("ok", text),
            Err(text) => ("missing", text),
        };
        writeln!(out, "{what}\t{verdict}\t{text}").map(|()| finding.is_ok())
    };

    let program = Executable::backend().map_err(|error| error.to_string());
    let has_program = report("bulkhead-backend", program.map(|_| "runs every backend".into()))?;
    let uring = bulkhead_backends::check_io_uring()
        .map_err(|error| format!("{error}; set the sysctl kernel.io_uring_disabled to 0"));
    let has_uring = report("io_uring", uring.map(|()| "moves the data of every volume".into()))?;
    // Try Landlock on a throwaway thread: it confines only the thread that asks for it.
    let landlock =
        std::thread::spawn(|| Confinement { account: None, landlock: true }.apply()).join();
    let landlock = landlock
        .ok()
        .and_then(Result::ok)
        .ok_or("add landlock to the kernel's lsm= parameter".into());
    let has_landlock = report("Landlock", landlock.map(|()| "confines tenders and VMMs".into()))?;
    let advice = "load the kvm module and join the group kvm, or give volumes, networks and shares `isolation: process`";
    let kvm = bulkhead_vmms::check_kvm().map_err(|error| format!("/dev/kvm: {error}; {advice}"));
    report("microVMs", kvm.map(|()| "each component gets its own".into()))?;

    for &vmm in Vmm::VARIANTS {
        let finding =
            vmm.accelerator(&host).map(|accelerator| match (accelerator, &host.linux_kvm) {
                (Accelerator::Tcg, Err(reason)) => {
                    format!("runs machines slowly, by emulation: {reason}")
                }
                _ => "runs machines with KVM".into(),
            });
        report(&vmm.to_string(), finding)?;
    }
    let tool = |(program, flag, package)| {
        program::run(program, &[flag], "")
            .map(drop)
            .map_err(|_| format!("install the package {package}"))
    };
    let uplinks = [
        ("ip", "-Version", "iproute2"),
        ("nft", "--version", "nftables"),
        ("conntrack", "--version", "conntrack"),
    ]
    .into_iter()
    .try_for_each(tool);
    let uplinks = uplinks.and(
        tap::host_routes()
            .then_some(())
            .ok_or("for NAT, set the sysctl net.ipv4.ip_forward to 1".into()),
    );
    report("uplinks", uplinks.map(|()| "networks can be bridged, or routed with NAT".into()))?;
    let users = if host.is_root {
        Ok("each tender and each VMM gets its own".into())
    } else {
        Err("all runs as you; run the daemon as root to give each its own".into())
    };
    report("users", users)?;
    let context = session.context()?;
    report(
        "daemon",
        context
            .connect()
            .await
            .map(|_| format!("answers at {}", context.server()))
            .map_err(|error| error.to_string()),
    )?;
    out.flush()?;
    if has_program && has_uring && has_landlock { Ok(()) } else { Err(CliError::Unfit) }
}
