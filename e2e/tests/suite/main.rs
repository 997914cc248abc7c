//! The end-to-end suite: the real binary, real KVM, independent frontends and real Linux guests.
//!
//! A test whose needs this host does not meet says why, and is counted as ignored. In CI it fails
//! instead, unless the need is one that CI cannot meet.
#![cfg(test)]

mod adoption;
mod background;
mod backup_faults;
mod backups;
mod bad_images;
mod bad_input;
mod booting;
mod chaos;
mod cloud;
mod command_line;
mod compression;
mod containers;
mod containment;
mod daemon_death;
mod disk;
mod doctor;
mod domain_files;
mod domains;
mod engines;
mod entropy;
mod escalation;
mod fencing;
mod file_containment;
mod file_operations;
mod file_recovery;
mod files;
mod frontends;
mod full_disk;
mod guests;
mod host_disk;
mod host_storage;
mod identity;
mod images;
mod imports;
mod installation;
mod ipv6;
mod isolation;
mod kubernetes;
mod libvirt;
mod long_operations;
mod lost_writes;
mod luks2;
mod machine_health;
mod machines;
mod migration;
mod model;
mod monitoring;
mod needs;
mod nested;
mod networks;
mod objects;
mod old_state;
mod platform;
mod polling;
mod power_loss;
mod qcow2_features;
mod recovery;
mod rollbacks;
mod rollout;
mod scheduling;
mod shares;
mod switch;
mod switch_recovery;
mod takeover;
mod tenancy;
mod uplinks;
mod volumes;
mod xdp;

use std::sync::mpsc;
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use needs::Need;

/// A frontend waits for its answers without a timeout, so a broken backend would hang the suite.
const TEST_DEADLINE: Duration = Duration::from_secs(600);

/// Lists a module's tests, each with its needs.
#[macro_export]
macro_rules! tests {
    ($($test:ident $([$($need:expr),*])?,)*) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            #[allow(unused_imports)]
            use $crate::needs::Need::*;
            vec![$($crate::trial(concat!(module_path!(), "::", stringify!($test)), &[$($($need),*)?], $test)),*]
        }
    };
}

fn trial(path: &'static str, needs: &'static [Need], test: fn()) -> Trial {
    let name = path.trim_start_matches("suite::");
    Trial::ignorable_test(name, move || {
        if let Some(lack) = needs.iter().find_map(|need| need.lack()) {
            let is_excused = needs.iter().any(|need| need.is_optional() && need.lack().is_some());
            if needs::is_ci() && !is_excused {
                return Err(format!("CI may not skip this test: {lack}").into());
            }
            return Ok(Completion::ignored_with(lack));
        }
        if let Some(outcome) = background::outcome(name) {
            return outcome.map(|()| Completion::Completed);
        }
        if platform::moves_to_debian13(needs) {
            return platform::run_in_debian13(name).map(|()| Completion::Completed);
        }
        let (_running, finished) = mpsc::channel::<()>();
        std::thread::spawn(move || {
            if finished.recv_timeout(TEST_DEADLINE + model::duration())
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                eprintln!("{path} hangs");
                std::process::exit(1);
            }
        });
        test();
        Ok(Completion::Completed)
    })
}

fn main() {
    if let Ok(name) = std::env::var(nested::INNER_TEST) {
        return nested::run_inner(&name);
    }
    if let Some(fixture) = std::env::var_os(old_state::WRITE_FIXTURE) {
        return old_state::write_fixture(fixture.as_ref());
    }
    if let Some(lack) = Need::Kvm.lack() {
        assert!(!needs::is_ci(), "CI must run real microVMs: {lack}");
        println!("note: {lack}; the tests that can do so fall back to --isolation process");
    }
    let mut arguments = Arguments::from_args();
    if !arguments.list {
        println!("BULKHEAD_SEED={}", bulkhead_e2e::seed());
    }
    // Run one test at a time by default, since each keeps two processors busy.
    arguments.test_threads.get_or_insert(1);
    let modules = [
        needs::tests,
        platform::tests,
        command_line::tests,
        doctor::tests,
        disk::tests,
        bad_input::tests,
        host_disk::tests,
        host_storage::tests,
        fencing::tests,
        power_loss::tests,
        images::tests,
        bad_images::tests,
        qcow2_features::tests,
        luks2::tests,
        compression::tests,
        recovery::tests,
        escalation::tests,
        takeover::tests,
        rollout::tests,
        containment::tests,
        isolation::tests,
        switch::tests,
        switch_recovery::tests,
        ipv6::tests,
        files::tests,
        file_containment::tests,
        file_operations::tests,
        file_recovery::tests,
        entropy::tests,
        engines::tests,
        domain_files::tests,
        guests::tests,
        libvirt::tests,
        migration::dirty_log::tests,
        migration::disks::tests,
        migration::shares::tests,
        migration::guests::tests,
        frontends::tests,
        objects::tests,
        scheduling::tests,
        polling::tests,
        machines::tests,
        machine_health::tests,
        volumes::tests,
        imports::tests,
        backups::tests,
        backup_faults::tests,
        rollbacks::tests,
        booting::tests,
        lost_writes::tests,
        full_disk::tests,
        identity::tests,
        long_operations::tests,
        model::tests,
        cloud::tests,
        networks::tests,
        xdp::tests,
        uplinks::tests,
        shares::tests,
        domains::tests,
        monitoring::tests,
        chaos::tests,
        installation::tests,
        daemon_death::tests,
        old_state::tests,
        adoption::tests,
        tenancy::tests,
        kubernetes::tests,
        containers::tests,
        nested::tests,
    ];
    let mut trials: Vec<_> = modules.iter().flat_map(|tests| tests()).collect();
    if arguments.filter.is_none()
        && arguments.skip.is_empty()
        && !arguments.list
        && !arguments.ignored
    {
        background::start(&mut trials);
    }
    libtest_mimic::run(&arguments, trials).exit()
}
