//! The checks on a network, and on a machine's interfaces, that the schema's rules cannot express.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;
use std::{fs, io};

use bulkhead_abi::MAX_PORTS;
use bulkhead_proto::{
    Forward, Invalid, Key, Kind, MachineSpec, Member, NetworkSpec, NetworkStatus, Object, Uplink,
    quoted, rules,
};
use ipnet::Ipv4Net;

use super::plan::{AddressPlan, has_external_uplink, host_addresses, is_nat};
use super::uplink;
use crate::daemon::kinds::controller::Admission;
use crate::daemon::store::StoreState;

/// The allowed prefix lengths. A range can be no larger since an interface's number has 16 bits, and no smaller since
/// it needs room for one interface beside the DHCP server.
const PREFIXES: RangeInclusive<u8> = 16..=30;
/// One port is kept for an uplink.
const MAX_INTERFACES: usize = MAX_PORTS - 1;
const UNUSABLE: [(&str, &str); 4] = [
    ("0.0.0.0/8", "means this host"),
    ("127.0.0.0/8", "is loopback"),
    ("169.254.0.0/16", "is link-local"),
    ("224.0.0.0/3", "is multicast or reserved"),
];

fn refuse<T>(field: &str, problem: impl Into<String>) -> Result<T, Invalid> {
    Err(Invalid::new(field, problem))
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

fn address(field: &str, typed: &str) -> Result<Ipv4Addr, Invalid> {
    typed.parse().or_else(|_| refuse(field, format!("{} is not an IPv4 address", quoted(typed))))
}

fn parse_cidr(typed: &str) -> Result<Ipv4Net, String> {
    // Require the canonical spelling: `Ipv4Net` would read 010 as ten, and other programs read it
    // as eight.
    let is_plain = |cidr: &Ipv4Net| cidr.to_string() == typed;
    let cidr = (typed.parse().ok().filter(is_plain))
        .ok_or_else(|| format!("{} is not an IPv4 range such as 10.0.0.0/24", quoted(typed)))?;
    if !PREFIXES.contains(&cidr.prefix_len()) {
        return Err(format!(
            "the prefix must be from /{} to /{}",
            PREFIXES.start(),
            PREFIXES.end()
        ));
    }
    if cidr != cidr.trunc() {
        return Err(format!("{cidr} is an address inside a range; did you mean {}?", cidr.trunc()));
    }
    unusable(cidr)
        .map_or(Ok(cidr), |(range, reason)| Err(format!("{cidr} is in {range}, which {reason}")))
}

fn unusable(addresses: Ipv4Net) -> Option<(&'static str, &'static str)> {
    UNUSABLE
        .into_iter()
        .find(|(range, _)| range.parse().is_ok_and(|range| overlap(range, addresses)))
}

pub fn check(
    admission @ Admission { state, key, new, old, .. }: &Admission,
) -> Result<(), Invalid> {
    let spec: NetworkSpec = new.spec();
    let is_still_there =
        |member: &Member| state.dependents(key).any(|machine| machine.name == member.machine);
    let mut members = new.status::<NetworkStatus>().members;
    members.retain(is_still_there);
    if let (Some(old), Some(member)) = (old.map(Object::spec::<NetworkSpec>), members.first()) {
        let changes = [("spec.cidr", old.cidr != spec.cidr), ("spec.mtu", old.mtu != spec.mtu)];
        if let Some((field, _)) = changes.into_iter().find(|&(_, has_changed)| has_changed) {
            return refuse(
                field,
                format!("cannot change while machine/{} is on the network", member.machine),
            );
        }
    }
    for typed in &spec.resolvers {
        let resolver = address("spec.resolvers", typed)?;
        if let Some((_, reason)) = unusable(resolver.into()) {
            return refuse(
                "spec.resolvers",
                format!("no guest can reach {resolver}, which {reason}"),
            );
        }
    }
    if spec.cidr.is_empty() {
        if !spec.gateway.is_empty() || !spec.resolvers.is_empty() || is_nat(&spec) {
            return refuse("spec.cidr", "is required for a gateway, resolvers or NAT");
        }
    } else {
        let cidr = parse_cidr(&spec.cidr).or_else(|problem| refuse("spec.cidr", problem))?;
        check_overlap(admission, &spec, cidr)?;
        if !spec.gateway.is_empty() {
            let gateway = address("spec.gateway", &spec.gateway)?;
            if is_nat(&spec) {
                return refuse(
                    "spec.gateway",
                    "under NAT it is the host, at the range's first address",
                );
            }
            if !cidr.contains(&gateway) || [cidr.network(), cidr.broadcast()].contains(&gateway) {
                return refuse(
                    "spec.gateway",
                    format!("{gateway} is not a host's address in {cidr}"),
                );
            }
            let was_given_it = |member: &&Member| {
                let machine = state.get(&Key::new(Kind::Machine, &key.namespace, &member.machine));
                let interfaces = machine
                    .map(|machine| machine.spec::<MachineSpec>().interfaces)
                    .unwrap_or_default();
                member.address == spec.gateway
                    && interfaces.iter().all(|interface| interface.address != spec.gateway)
            };
            if let Some(Member { machine, .. }) = members.iter().find(was_given_it) {
                return refuse(
                    "spec.gateway",
                    format!(
                        "{gateway} was given to machine/{machine}; if that is the router, name the address in its interface"
                    ),
                );
            }
        }
    }
    if let Some(uplink) = &spec.uplink {
        check_uplink(admission, uplink)?;
    }
    check_members(admission, key, "spec.cidr")
}

fn other_networks<'a>(
    state: &'a StoreState,
    key: &'a Key,
    namespace: Option<&'a str>,
) -> impl Iterator<Item = (&'a Key, NetworkSpec)> {
    let others = state.range(key.kind, namespace, None).filter(move |(other, _)| *other != key);
    others.map(|(other, object)| (other, object.spec()))
}

/// Refuses a range that overlaps another network's, or the host's own addresses or routes. Networks of different
/// namespaces conflict only if both use NAT, or both are on the same bridge.
fn check_overlap(
    Admission { daemon, state, key, new, .. }: &Admission,
    spec: &NetworkSpec,
    cidr: Ipv4Net,
) -> Result<(), Invalid> {
    let scope = Some(key.namespace.as_str()).filter(|_| !has_external_uplink(spec));
    let plan = AddressPlan::new(daemon, new);
    let external_uplink =
        |spec: &NetworkSpec| spec.uplink.clone().map(|uplink| (uplink.mode, uplink.bridge));
    for (other, theirs) in other_networks(state, key, scope) {
        if (other.namespace == key.namespace || external_uplink(&theirs) == external_uplink(spec))
            && theirs.cidr.parse().is_ok_and(|theirs| overlap(cidr, theirs))
        {
            let range = theirs.cidr;
            let namespace = &other.namespace;
            return refuse(
                "spec.cidr",
                format!("{cidr} overlaps {range} of {other} in the namespace {namespace}"),
            );
        }
    }
    let is_for_guests =
        |address: &Ipv4Addr| plan.number_of(*address).is_some() && plan.gateway != Some(*address);
    if has_external_uplink(spec)
        && !is_nat(spec)
        && let Some(address) = host_addresses().find(is_for_guests)
    {
        return refuse(
            "spec.cidr",
            format!("{cidr} has the host's own {address}; leave it out to use the LAN's DHCP"),
        );
    }
    let own_devices = uplink::device_prefix(&plan);
    let routes = if is_nat(spec) {
        fs::read_to_string("/proc/net/route").unwrap_or_default()
    } else {
        String::new()
    };
    let mut routes =
        routes.lines().filter_map(route).filter(|(device, _)| !device.starts_with(&own_devices));
    match routes.find(|&(_, range)| range.prefix_len() >= 8 && overlap(cidr, range)) {
        Some((device, range)) => refuse(
            "spec.cidr",
            format!("{cidr} overlaps {range}, which the host routes through {device}"),
        ),
        None => Ok(()),
    }
}

fn route(line: &str) -> Option<(&str, Ipv4Net)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let address = |index: usize| {
        Some(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_ne_bytes()))
    };
    Some((fields.first()?, Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?))
}

fn check_overlay(Admission { state, key, .. }: &Admission, uplink: &Uplink) -> Result<(), Invalid> {
    let is_wanted = uplink.mode == "vxlan";
    for (field, is_given) in
        [("spec.uplink.vni", uplink.vni != 0), ("spec.uplink.hosts", !uplink.hosts.is_empty())]
    {
        if is_given != is_wanted {
            return refuse(
                field,
                if is_wanted {
                    "is required with the mode vxlan"
                } else {
                    "goes with the mode vxlan"
                },
            );
        }
    }
    if !is_wanted {
        return Ok(());
    }
    let hosts = uplink
        .hosts
        .iter()
        .map(|host| address("spec.uplink.hosts", host))
        .collect::<Result<Vec<_>, _>>()?;
    if !host_addresses().any(|own| hosts.contains(&own)) {
        return refuse("spec.uplink.hosts", "must have an address of this host's");
    }
    let has_it = |(_, spec): &(_, NetworkSpec)| {
        spec.uplink.as_ref().is_some_and(|other| other.vni == uplink.vni)
    };
    other_networks(state, key, None).find(has_it).map_or(Ok(()), |(other, _)| {
        refuse(
            "spec.uplink.vni",
            format!("is that of {other} in the namespace {}", other.namespace),
        )
    })
}

fn check_uplink(
    admission @ Admission { daemon, state, key, old, .. }: &Admission,
    uplink: &Uplink,
) -> Result<(), Invalid> {
    if !daemon.host.is_root {
        return refuse("spec.uplink", "needs a daemon that runs as root");
    }
    match (uplink.mode.as_str(), uplink.bridge.as_str()) {
        ("bridge", "") => return refuse("spec.uplink.bridge", "is required with the mode bridge"),
        ("bridge" | "vxlan", _) if !uplink.forwards.is_empty() => {
            return refuse("spec.uplink.forwards", "go with the mode nat");
        }
        ("bridge", name) => bulkhead_host::tap::check_name(name)
            .or_else(|problem| refuse("spec.uplink.bridge", problem))?,
        (_, "") => {}
        _ => return refuse("spec.uplink.bridge", "goes with the mode bridge"),
    }
    check_overlay(admission, uplink)?;
    if !uplink.forwards.is_empty()
        && bulkhead_host::program::run("conntrack", &["--version"], "").is_err()
    {
        return refuse(
            "spec.uplink.forwards",
            "need the program conntrack on the host; install the package of that name",
        );
    }
    let had = old.and_then(|old| old.spec::<NetworkSpec>().uplink).unwrap_or_default().forwards;
    for (index, forward) in uplink.forwards.iter().enumerate() {
        rules::check_name("spec.uplink.forwards.machine", &forward.machine)?;
        let at = address("spec.uplink.forwards.hostAddress", &forward.host_address)?;
        if !(at.is_unspecified()
            || at.is_loopback()
            || had.contains(forward)
            || host_addresses().any(|own| own == at))
        {
            return refuse(
                "spec.uplink.forwards.hostAddress",
                format!("{at} is not an address of the host's"),
            );
        }
        let clashes = |other: &Forward| {
            (&other.protocol, other.host_port) == (&forward.protocol, forward.host_port)
                && other.host_address.parse().is_ok_and(|theirs: Ipv4Addr| {
                    theirs == at || theirs.is_unspecified() || at.is_unspecified()
                })
        };
        let has_clash = |spec: &NetworkSpec| {
            spec.uplink.iter().flat_map(|uplink| &uplink.forwards).any(clashes)
        };
        let place = (at, forward.host_port as u16);
        let bound = || {
            if forward.protocol == "tcp" {
                TcpListener::bind(place).map(drop)
            } else {
                UdpSocket::bind(place).map(drop)
            }
        };
        let problem = match other_networks(state, key, None).find(|(_, spec)| has_clash(spec)) {
            Some((other, _)) => {
                format!("is forwarded by {other} in the namespace {}", other.namespace)
            }
            None if uplink.forwards[..index].iter().any(clashes) => "is listed twice".into(),
            // Refuse a port that is in use, since the forward would divert the traffic of the host's own service.
            None if !had.contains(forward)
                && bound().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) =>
            {
                "is in use on the host".into()
            }
            None => continue,
        };
        return refuse(
            "spec.uplink.forwards.hostPort",
            format!("{} port {} {problem}", forward.protocol, forward.host_port),
        );
    }
    Ok(())
}

/// For a machine: each of its networks must still have an address for every interface.
pub fn check_interfaces(admission @ Admission { key, new, .. }: &Admission) -> Result<(), Invalid> {
    let networks =
        new.spec::<MachineSpec>().interfaces.into_iter().map(|interface| interface.network);
    let mut networks = networks.map(|name| Key::new(Kind::Network, &key.namespace, &name));
    networks.try_for_each(|network| check_members(admission, &network, "spec.interfaces"))
}

fn check_members(
    admission @ Admission { state, .. }: &Admission,
    network: &Key,
    field: &str,
) -> Result<(), Invalid> {
    let Some(object) = state.get(network) else { return Ok(()) };
    let spec: NetworkSpec = object.spec();
    // If one request has both the machine and a bad network, the network's own check reports the
    // problem.
    if !spec.cidr.is_empty() && parse_cidr(&spec.cidr).is_err() {
        return Ok(());
    }
    let plan = AddressPlan::new(admission.daemon, object);
    let members = object.status::<NetworkStatus>().members;
    let mut interfaces = Vec::new();
    for machine in state.dependents(network).take(MAX_INTERFACES + 1) {
        let own = state
            .get(machine)
            .map(|machine| machine.spec::<MachineSpec>().interfaces)
            .unwrap_or_default();
        let own = own.into_iter().filter(|interface| interface.network == network.name);
        interfaces.extend(own.map(|interface| (machine, interface.address)));
    }
    let is_gateway = |typed: &str| typed.parse().is_ok_and(|named| Some(named) == plan.gateway);
    let room = plan.free_numbers().take(MAX_INTERFACES).count();
    if interfaces.len() > MAX_INTERFACES
        || interfaces.iter().filter(|(_, typed)| !is_gateway(typed)).count() > room
    {
        return refuse(field, format!("{network} has room for {room} interfaces"));
    }
    let field = if admission.key == network { field } else { "spec.interfaces.address" };
    for (index, (machine, typed)) in
        interfaces.iter().enumerate().filter(|(_, (_, typed))| !typed.is_empty())
    {
        if admission.key != network && admission.key != *machine {
            continue;
        }
        let named = address(field, typed)?;
        let is_its =
            |(other, (_, theirs)): &(usize, &(&Key, String))| *other != index && theirs == typed;
        let holder = interfaces
            .iter()
            .enumerate()
            .find(is_its)
            .map(|(_, (other, _))| &other.name)
            .or_else(|| {
                let stays = |name: &str| {
                    interfaces.iter().any(|(other, theirs)| other.name == name && theirs.is_empty())
                };
                let has_it = members
                    .iter()
                    .find(|member| member.address == *typed && member.machine != machine.name);
                has_it.map(|member| &member.machine).filter(|name| stays(name))
            });
        match (plan.cidr, plan.number_of(named), holder) {
            (None, ..) => {
                return refuse(
                    field,
                    format!("{machine} names an address, and {network} has no cidr"),
                );
            }
            (Some(cidr), None, _) => {
                return refuse(
                    field,
                    format!(
                        "{named} is not in {cidr}, or is one of its first two addresses or its last"
                    ),
                );
            }
            (.., Some(holder)) => {
                return refuse(field, format!("{named} is the address of machine/{holder}"));
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_cidr_is_refused_with_the_reason() {
        assert!(parse_cidr("10.1.2.0/24").is_ok());
        for (typed, reason) in [
            ("10.1.2.0", "such as 10.0.0.0/24"),
            ("10.010.2.0/24", "is not an IPv4 range"),
            ("fd00::/64", "is not an IPv4 range"),
            ("10.1.2.0/33", "is not an IPv4 range"),
            ("10.0.0.0/8", "from /16 to /30"),
            ("10.1.2.0/31", "from /16 to /30"),
            ("10.1.2.3/24", "did you mean 10.1.2.0/24?"),
            ("127.1.0.0/16", "loopback"),
            ("169.254.1.0/24", "link-local"),
            ("239.0.0.0/24", "multicast"),
        ] {
            assert!(parse_cidr(typed).unwrap_err().contains(reason), "{typed}");
        }
    }
}
