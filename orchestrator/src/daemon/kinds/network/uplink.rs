//! The host's end of an uplink: a tap device that the backend holds, and the rules that guard it.
//!
//! A new tap is down, and is brought up only once its rules are the only way out of it. The rules
//! and the other devices are removed only after the tap.

use std::net::SocketAddrV4;
use std::time::Duration;
use std::{fs, io};

use bulkhead_backends::config::{Attachment, PortConfig, PortPolicy};
use bulkhead_backends::control::{PortStatus, Request, Status};
use bulkhead_host::program::run;
use bulkhead_proto::{Forward, Member, NetworkSpec};
use serde::{Deserialize, Serialize};

use super::devices::{self, UplinkDevices};
use super::firewall::{self, Published};
use super::nat_checks::{ALLOW_FORWARDING, is_forwarding_blocked};
use super::overlay::Overlay;
use super::plan::{AddressPlan, is_nat, is_overlaid, mac_text, server};
use crate::daemon::conditions::Unmet;
use crate::daemon::kinds::backend::handle::BackendHandle;
use crate::daemon::pass::Pass;
use crate::daemon::run_dir::{RunDir, unless_missing};
use crate::daemon::steps;

/// The `reason` of a failed uplink. The error's text is shown only to the operator.
pub const FAILED: &str = "UplinkFailed";
const PORT: &str = bulkhead_backends::control::UPLINK_PORT;
/// The file in the run directory that describes the uplink. It exists whenever the nftables table
/// may exist.
const SAVED_UPLINK: &str = "uplink.json";
/// How often the host's rules and devices are checked, and so how soon a flushed table is restored.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The devices, rules and sysctls that the host should have for one uplink.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Uplink {
    tap: String,
    /// None in a file from an earlier release, which attached the tap directly to the host.
    devices: Option<UplinkDevices>,
    table: String,
    mtu: u32,
    bridge: Option<String>,
    overlay: Option<Overlay>,
    rules: String,
    published: Vec<Published>,
    /// Commands for `ip -batch`. `settings` has the devices' sysctls.
    commands: String,
    settings: Vec<(String, u8)>,
    /// The machines that a forward names, and that are not on the network.
    missing: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct SavedUplink {
    wanted: Uplink,
    /// Port forwards that have been removed, and whose conntrack entries may still need deleting.
    retired: Vec<Published>,
    /// What the host's rules and devices looked like once `wanted` had been set up.
    observed: Option<String>,
    /// Another table dropped the guests' latest connections, when that was last checked.
    #[serde(default)]
    is_blocked: bool,
}

impl SavedUplink {
    fn read(run_dir: &RunDir) -> Option<Self> {
        serde_json::from_slice(&fs::read(run_dir.path(SAVED_UPLINK)).ok()?).ok()
    }
}

pub fn device_prefix(plan: &AddressPlan) -> String {
    format!("bh{:08x}", u32::from_be_bytes(plan.mac_prefix))
}

pub fn is_port(port: &PortStatus) -> bool {
    port.name == PORT
}

impl Uplink {
    pub fn of<'a>(
        spec: &NetworkSpec,
        plan: &AddressPlan,
        members: impl Iterator<Item = &'a Member> + Clone,
    ) -> Option<Self> {
        let granted = spec.uplink.as_ref()?;
        // The tap's name depends on the mode, the bridge and the range, so that old rules never
        // apply to a different uplink.
        let sort = crc32fast::hash(
            format!("{} {} {}", granted.mode, granted.bridge, spec.cidr).as_bytes(),
        );
        let tap = format!("{}{:04x}", device_prefix(plan), sort as u16);
        let mtu = spec.mtu();
        let table = format!("bulkhead-{:08x}", u32::from_be_bytes(plan.mac_prefix));
        let mut uplink = Self { mtu, ..Self::default() };
        let devices = UplinkDevices::of(&tap);
        let UplinkDevices { far, host_end, .. } = &devices;
        if let Some(cidr) = plan.cidr.filter(|_| is_nat(spec)) {
            let mut publish = |forward: &Forward| {
                let member = members.clone().find(|member| member.machine == forward.machine);
                uplink.missing.extend(member.is_none().then(|| forward.machine.clone()));
                Some(Published {
                    protocol: if forward.protocol == "udp" { "udp" } else { "tcp" }.into(),
                    on_host: SocketAddrV4::new(
                        forward.host_address.parse().ok()?,
                        forward.host_port as u16,
                    ),
                    on_machine: SocketAddrV4::new(
                        member?.address.parse().ok()?,
                        forward.port as u16,
                    ),
                })
            };
            let published: Vec<_> = granted.forwards.iter().filter_map(&mut publish).collect();
            uplink.rules = firewall::nat(&table, [&tap, far, host_end], cidr, &published);
            uplink.commands = format!(
                "link set dev {host_end} address {} up\naddress replace {}/{} dev {host_end}\n",
                mac_text(plan.server_mac()),
                server(cidr),
                cidr.prefix_len()
            );
            let settings = [
                ("forwarding", 1),
                // Keep ARP from telling a guest the host's other addresses.
                ("arp_ignore", 1),
                ("arp_announce", 2),
                // For a forward that is used from the host's own loopback.
                ("route_localnet", u8::from(!published.is_empty())),
            ];
            uplink.settings.extend(
                settings.map(|(name, value)| (format!("ipv4/conf/{host_end}/{name}"), value)),
            );
            uplink.published = published;
        } else if is_overlaid(spec) {
            let overlay = Overlay::new(format!("{}vx", device_prefix(plan)), granted);
            uplink.rules = overlay.rules(&table, &tap, far);
            let raise = |device| format!("link set dev {device} arp off up\n");
            uplink.commands = [host_end, &overlay.device].map(raise).concat();
            uplink.overlay = Some(overlay);
        } else {
            let range = [0, u16::MAX.into()].map(|number| mac_text(plan.mac(number)));
            uplink.rules = firewall::bridged(&table, [&tap, far, host_end], &range);
            // Give the port a high address, since a bridge takes the lowest address of its ports as
            // its own.
            let [_, first, second, third, ..] = plan.server_mac();
            let highest = [0xfe, 0xff, 0xff, first, second, third];
            uplink.commands = format!(
                "link set dev {host_end} address {} master {} up\n",
                mac_text(highest),
                granted.bridge
            );
            uplink.bridge = Some(granted.bridge.clone());
        }
        uplink.commands += &format!("link set dev {far} up\nlink set dev {tap} up\n");
        let mut uplink = Self { tap, table, devices: Some(devices), ..uplink };
        let without_ipv6 = |device| (format!("ipv6/conf/{device}/disable_ipv6"), 1);
        let settings = Vec::from_iter(uplink.device_names().map(without_ipv6));
        uplink.settings.extend(settings);
        Some(uplink)
    }

    fn device_names(&self) -> impl Iterator<Item = &String> {
        let overlay = self.overlay.iter().map(|overlay| &overlay.device);
        self.devices.iter().flat_map(UplinkDevices::names).chain([&self.tap]).chain(overlay)
    }

    /// Removes the devices that `next` has no use for.
    fn remove_devices(&self, next: &Self) -> io::Result<()> {
        if let Some(overlay) = &self.overlay
            && !next.overlay.as_ref().is_some_and(|next| next.has_device_of(overlay))
        {
            overlay.remove()?;
        }
        if let Some(devices) = self.devices.as_ref().filter(|_| self.tap != next.tap) {
            // Delete the tap explicitly: the backend may not have closed it yet, and it must not outlast its sink.
            devices::remove(&self.tap)?;
            devices.remove()?;
        }
        Ok(())
    }

    pub fn port(&self) -> PortConfig {
        PortConfig {
            name: PORT.into(),
            attachment: Attachment::Tap { name: self.tap.clone(), namespace: None },
            policy: PortPolicy { mtu: Some(self.mtu), ..PortPolicy::default() },
        }
    }

    fn is_nat(&self) -> bool {
        self.bridge.is_none() && self.overlay.is_none()
    }

    /// Sets the host up, unless it is as it was left. Returns whether another table blocks the guests' traffic.
    fn ensure(&self, pass: &mut Pass, run_dir: &RunDir) -> io::Result<bool> {
        let record = SavedUplink::read(run_dir).unwrap_or_default();
        let is_due = pass.timers.is_check_due(CHECK_INTERVAL);
        if record.wanted == *self
            && record.observed.is_some()
            && (!is_due || self.observe().ok() == record.observed)
        {
            if !is_due || !self.is_nat() {
                return Ok(record.is_blocked);
            }
            let is_blocked = is_forwarding_blocked(&self.table)?;
            if is_blocked != record.is_blocked {
                run_dir.write(
                    SAVED_UPLINK,
                    &serde_json::to_vec(&SavedUplink { is_blocked, ..record })?,
                )?;
            }
            return Ok(is_blocked);
        }
        record.wanted.remove_devices(self)?;
        let mut retired = [record.retired, record.wanted.published].concat();
        retired.retain(|forward| !self.published.contains(forward));
        let keep = |retired, observed| {
            run_dir.write(
                SAVED_UPLINK,
                &serde_json::to_vec(&SavedUplink {
                    wanted: self.clone(),
                    retired,
                    observed,
                    is_blocked: false,
                })?,
            )
        };
        keep(retired.clone(), None)?;
        self.set_up()
            .inspect_err(|_| _ = run("ip", &["link", "set", "dev", &self.tap, "down"], ""))?;
        retired.iter().try_for_each(end_flows)?;
        keep(Vec::new(), Some(self.observe()?)).map(|()| false)
    }

    fn set_up(&self) -> io::Result<()> {
        if let Some(overlay) = &self.overlay {
            overlay.make_device()?;
        }
        if let Some(devices) = &self.devices {
            devices.make(&self.tap)?;
            if let Some(overlay) = &self.overlay {
                overlay.redirect_to(&devices.far)?;
            }
        }
        run("nft", &["-f", "-"], &self.rules)?;
        steps::done();
        for (setting, value) in &self.settings {
            match fs::write(format!("/proc/sys/net/{setting}"), value.to_string()) {
                // The kernel has no IPv6.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                written => written?,
            }
        }
        let mtu = self.bridge.as_deref().map_or(Ok(self.mtu.into()), mtu_of_bridge)?;
        let set_mtu = |device| format!("link set dev {device} mtu {mtu}\n");
        let first = String::from_iter(self.device_names().map(set_mtu));
        run("ip", &["-batch", "-"], &(first + &self.commands))?;
        if let Some(overlay) = &self.overlay {
            overlay.list_peers()?;
        }
        steps::done();
        Ok(())
    }

    fn observe(&self) -> io::Result<String> {
        let families = ["inet", "netdev"].into_iter().chain(self.bridge.as_ref().map(|_| "bridge"));
        let tables = families.map(|family| {
            run("nft", &["--stateless", "--terse", "list", "table", family, &self.table], "")
        });
        let setting = |(setting, _): &(String, u8)| {
            Ok(fs::read_to_string(format!("/proc/sys/net/{setting}")).unwrap_or_default())
        };
        let show = |device| format!("address show dev {device}\n");
        let devices =
            run("ip", &["-batch", "-"], &String::from_iter(self.device_names().map(show)));
        let redirection = self.overlay.iter().map(Overlay::show_redirection);
        tables
            .chain([devices])
            .chain(redirection)
            .chain(self.settings.iter().map(setting))
            .collect()
    }

    /// Reports what only the operator can mend: routing that is off or blocked, or a forward to a missing
    /// machine.
    fn check_prerequisites(&self, is_blocked: bool) -> Result<(), Unmet> {
        if self.is_nat() && !bulkhead_host::tap::host_routes() {
            return Err((
                "NoForwarding",
                "the host routes nothing; the operator can set the sysctl net.ipv4.ip_forward to 1"
                    .into(),
            ));
        }
        if is_blocked {
            return Err((
                "ForwardingBlocked",
                format!(
                    "the host's firewall drops the guests' new connections; the operator can {ALLOW_FORWARDING}"
                ),
            ));
        }
        self.missing.first().map_or(Ok(()), |machine| {
            Err((
                "NoMachine",
                format!("a port is forwarded to machine/{machine}, which is not on the network"),
            ))
        })
    }
}

/// Deletes the connection-tracking entries of a removed forward. Otherwise a client that keeps its
/// port would still be sent to the old machine.
fn end_flows(Published { protocol, on_host, on_machine }: &Published) -> io::Result<()> {
    let host_port = on_host.port();
    let address = on_machine.ip();
    let port = on_machine.port();
    let filter = format!(
        "-D --dst-nat -p {protocol} --dport {host_port} --reply-src {address} --reply-port-src {port}"
    );
    match run("conntrack", &Vec::from_iter(filter.split(' ')), "") {
        Err(error) if !error.to_string().contains(" 0 flow entries") => Err(error),
        _ => Ok(()),
    }
}

/// Reads the MTU of the operator's bridge. The uplink takes that MTU, since a port with a smaller MTU would lower the
/// bridge's.
fn mtu_of_bridge(name: &str) -> io::Result<u64> {
    let shown: serde_json::Value =
        serde_json::from_str(&run("ip", &["-json", "-details", "link", "show", "dev", name], "")?)?;
    let mtu = shown[0]["mtu"].as_u64().filter(|_| shown[0]["linkinfo"]["info_kind"] == "bridge");
    mtu.ok_or_else(|| io::Error::other(format!("{name} is not a bridge")))
}

/// Sets up, repairs or removes the host's end of the uplink. Returns the state of the condition `Uplinked`, or None if
/// the network has no uplink and nothing failed.
pub fn reconcile(
    uplink: Option<&Uplink>,
    pass: &mut Pass,
    backend: &BackendHandle,
    status: &Status,
    refusal: Option<&str>,
) -> Option<Result<(), Unmet>> {
    let failed = |error: io::Error| (FAILED, error.to_string());
    // After a refusal the tender may not have applied the port table, so a tap that was removed
    // from it may still exist.
    let is_settled = refusal.is_none();
    let Some(uplink) = uplink else {
        return is_settled
            .then(|| withdraw_rules(&backend.run_dir).map_err(failed))
            .filter(Result::is_err);
    };
    let port =
        status.ports.iter().find(|port| is_port(port) && port.tap.as_ref() == Some(&uplink.tap));
    if port.is_none_or(|port| !port.connected) {
        // Someone has deleted the tap. Remove its port, so that the next pass creates the tap again.
        if is_settled {
            let _ = backend.control.ask(&Request::RemovePort(PORT.into()));
        }
        return Some(Err((FAILED, refusal.unwrap_or("its tap device has been deleted").into())));
    }
    Some(
        uplink
            .ensure(pass, &backend.run_dir)
            .map_err(failed)
            .and_then(|is_blocked| uplink.check_prerequisites(is_blocked)),
    )
}

pub fn withdraw_rules(run_dir: &RunDir) -> io::Result<()> {
    if let Some(record) = SavedUplink::read(run_dir) {
        record.wanted.remove_devices(&Uplink::default())?;
        match run("nft", &["-f", "-"], &firewall::removal(&record.wanted.table)) {
            // Without `nft`, no table was ever made.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed.map(|_| steps::done())?,
        }
        record.retired.iter().chain(&record.wanted.published).try_for_each(end_flows)?;
        unless_missing(fs::remove_file(run_dir.path(SAVED_UPLINK)))?;
    }
    Ok(())
}
