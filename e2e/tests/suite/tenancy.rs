//! What a tenant's credentials reach over TCP, and what they do not.

use std::collections::BTreeSet;
use std::process::Command;

use ::bulkhead_client::{Api, Context, objects};
use bulkhead_e2e::daemon::{Daemon, manifest};
use bulkhead_e2e::qemu::{Console, QEMU};
use bulkhead_e2e::{TIMEOUT, run};
use bulkhead_proto::*;
use tonic::Code;

use crate::command_line::{assert_has, refusal};
use crate::machines::{machine, vmm_pid};
use crate::networks::{member, network};
use crate::objects::{block_on, volume};
use crate::shares::share;

crate::tests! {
    no_rpc_gives_a_tenant_anything_of_another [Kvm, Root, Program(QEMU)],
    a_tenant_names_nothing_of_the_host_and_sees_none_of_it [Kvm],
    a_tenant_stays_within_its_quota [Kvm],
    a_tenants_network_has_no_way_out_and_shows_nothing_of_the_host [Kvm],
    revoked_and_foreign_credentials_are_refused,
    a_flood_of_calls_is_refused_and_costs_other_tenants_nothing,
    grpcurl_drives_the_api_by_reflection [Kvm, Program("grpcurl")],
}

/// A daemon with the namespaces `acme` and `rival`, and a context file for each.
pub fn host_tenants(quota: &str) -> Daemon {
    let daemon = Daemon::start(&["--listen", "127.0.0.1:0"]);
    for name in ["acme", "rival"] {
        daemon.apply(&manifest(
            "Namespace",
            &format!("name: {name}"),
            &format!("quota: {{{quota}}}"),
        ));
        daemon.run(&format!("credentials issue {name} -o {name}.yaml"));
    }
    daemon
}

fn context(daemon: &Daemon, tenant: &str) -> Context {
    Context::load(Some(&daemon.site.path(&format!("{tenant}.yaml")))).unwrap()
}

pub fn as_tenant(daemon: &Daemon, tenant: &str, words: &str) -> Command {
    let mut command = daemon.command(words);
    command.env_remove("BULKHEAD_SERVER").env("BULKHEAD_CONTEXT", format!("{tenant}.yaml"));
    command
}

pub fn apply_as(daemon: &Daemon, tenant: &str, manifests: &str) -> Command {
    daemon.site.write("tenant.yaml", manifests.as_bytes());
    as_tenant(daemon, tenant, "apply -f tenant.yaml")
}

/// Calls every RPC with the names of `rival`'s objects in `namespace`, and returns each status code.
async fn reach_for_rival(api: &mut Api, namespace: &str) -> Vec<(&'static str, Code)> {
    let named = |kind: &str, name: &str| Reference {
        kind: kind.into(),
        namespace: namespace.into(),
        name: name.into(),
    };
    let (disk, vm) = (Some(named("Volume", "secret")), Some(named("Machine", "secret")));
    let selection = Some(Selection {
        kind: "Volume".into(),
        namespace: namespace.into(),
        ..Default::default()
    });
    let spec =
        MachineSpec { image: "linux".into(), volumes: vec!["secret".into()], ..Default::default() };
    let thief = Object::new(&Key::new(Kind::Machine, namespace, "thief"), &spec).to_resource();
    let delete = DeleteRequest {
        references: [&vm, &disk].map(|reference| reference.clone().unwrap()).into(),
        ignore_not_found: false,
    };
    let typing = tokio_stream::once(ConsoleInput { machine: vm.clone(), data: b"\n".into() });
    let metadata =
        Metadata { namespace: namespace.into(), name: "thief".into(), ..Default::default() };
    let volume = Some(Volume { metadata: Some(metadata), ..Default::default() });
    let import = ImportRequest { volume, piece: None };
    macro_rules! codes {
        ($($name:literal: $call:expr,)*) => { vec![$(($name, $call.await.map_or_else(|error| error.code(), |_| Code::Ok))),*] };
    }
    codes! {
        "Get": api.get(named("Volume", "secret")),
        "Get": api.get(named("Component", "secret-blk")),
        "Apply": api.apply(ApplyRequest { resources: vec![thief], dry_run: false }),
        "CancelDeletion": api.cancel_deletion(delete.clone()),
        "Delete": api.delete(delete),
        "Logs": api.logs(LogsRequest { reference: vm.clone(), ..Default::default() }),
        "Console": api.console(typing),
        "TakeSnapshot": api.take_snapshot(TakeSnapshotRequest { volume: disk.clone(), name: "thief".into() }),
        "Import": api.import(tokio_stream::once(import.clone())),
        "ImportWithProgress": async { api.import_with_progress(tokio_stream::once(import)).await?.into_inner().message().await },
        "Export": api.export(ExportRequest { snapshot: Some(named("snapshot", "secret")), decrypt: true, ..Default::default() }),
        "Export": api.export(ExportRequest { volume: disk.clone(), ..Default::default() }),
        "Rollback": api.rollback(RollbackRequest { volume: disk.clone(), to: Some(Source { snapshot: "secret".into(), ..Default::default() }) }),
        "Flatten": api.flatten(FlattenRequest { volume: disk.clone(), cancel: false }),
        "Verify": api.verify(named("backup", "secret")),
        "BackupManifests": api.backup_manifests(named("backup", "secret")),
        "AcknowledgeLoss": api.acknowledge_loss(named("volume", "secret")),
        "Inspect": api.inspect(named("Volume", "secret")),
        "Rollout": api.rollout(RolloutRequest { reference: disk.clone(), ..Default::default() }),
        "Rollout": api.rollout(RolloutRequest { reference: vm, ..Default::default() }),
        "Chaos": api.chaos(ChaosRequest { reference: disk, fault: "crash".into(), ..Default::default() }),
        "IssueCredential": api.issue_credential(IssueCredentialRequest { namespace: "rival".into(), ..Default::default() }),
        "List": api.list(ListRequest { selection: selection.clone(), ..Default::default() }),
        "Watch": api.watch(WatchRequest { selection, resource_version: 0 }),
        "Top": api.top(TopRequest { namespace: namespace.into() }),
    }
}

fn no_rpc_gives_a_tenant_anything_of_another() {
    let daemon = host_tenants("");
    daemon.apply(&daemon.guest_image());
    run(&mut apply_as(
        &daemon,
        "rival",
        &(volume("secret", "size: 16Mi")
            + &machine("secret", "volumes: [secret], stopTimeout: 0s")),
    ));
    daemon.attach("secret -n rival");
    daemon.run("volume snapshot secret secret -n rival");
    let before = daemon.wait("machine/secret -n rival", "condition=Ready");

    block_on(async {
        let mut api = context(&daemon, "acme").connect().await.unwrap();
        let denied = reach_for_rival(&mut api, "rival").await;
        assert!(denied.iter().all(|&(_, code)| code == Code::PermissionDenied), "{denied:?}");
        let service = Kind::Volume
            .message()
            .parent_pool()
            .get_service_by_name("bulkhead.v1alpha1.Bulkhead")
            .unwrap();
        let every_rpc: BTreeSet<_> =
            service.methods().map(|method| method.name().to_owned()).collect();
        assert_eq!(BTreeSet::from_iter(denied.iter().map(|(rpc, _)| rpc.to_string())), every_rpc);

        // With no namespace, or the tenant's own, the same names refer to objects that do not exist.
        for namespace in ["", "acme"] {
            let codes = reach_for_rival(&mut api, namespace).await;
            assert!(
                codes.iter().all(
                    |(rpc, code)| (*code == Code::Ok) == ["List", "Watch", "Top"].contains(rpc)
                ),
                "{codes:?}"
            );
        }
        assert!(api.top(TopRequest::default()).await.unwrap().get_ref().usages.is_empty());
        for kind in Kind::ALL {
            let selection = Some(Selection { kind: kind.to_string(), ..Default::default() });
            for page_token in ["", "acme/zzz", "rival/"].map(String::from) {
                let listed = api
                    .list(ListRequest { selection: selection.clone(), page_size: 0, page_token })
                    .await;
                assert!(
                    !format!("{listed:?}").contains("rival")
                        && listed.is_ok() == (kind != Kind::Credential),
                    "{listed:?}"
                );
            }
        }
        assert_eq!(
            api.get(Key::new(Kind::Namespace, "", "rival").reference()).await.unwrap_err().code(),
            Code::PermissionDenied
        );

        // A watch from the first version skips `rival`'s volume, so its first event is the tenant's own.
        let selection = Some(Selection { kind: "Volume".into(), ..Default::default() });
        let mut events =
            api.watch(WatchRequest { selection, resource_version: 1 }).await.unwrap().into_inner();
        run(&mut apply_as(&daemon, "acme", &volume("own", "size: 1Mi")));
        assert_eq!(
            objects(&events.message().await.unwrap().unwrap().resource).next().unwrap().key().name,
            "own"
        );
    });
    assert_eq!(vmm_pid(&daemon.get("machine/secret -n rival")), vmm_pid(&before));
    assert_eq!(daemon.backend("volume/secret -n rival").generation, 1);

    // The same calls work for the objects' owner.
    run(&mut as_tenant(&daemon, "rival", "chaos inject crash volume/secret"));
    assert_has(&run(&mut as_tenant(&daemon, "rival", "top")), "machine/secret");
    let mut console = Console::spawn(as_tenant(&daemon, "rival", "console secret"));
    console.expect("Attached", TIMEOUT);
    console.assert_clean();
    run(&mut as_tenant(&daemon, "rival", "delete all --all"));
}

fn a_tenant_names_nothing_of_the_host_and_sees_none_of_it() {
    let daemon = host_tenants("");
    for spec in [
        "hostPath: /etc/passwd",
        "size: 1Mi, socket: {path: /tmp/x}",
        "size: 1Mi, isolation: process",
        "size: 1Mi, recovery: {}",
    ] {
        assert_has(
            &refusal(&mut apply_as(&daemon, "acme", &volume("v", spec))),
            "only the operator may set it",
        );
    }
    for spec in ["hostPath: /etc", "allowPrivileged: true", "translateUids: ['map:0:0:1']"] {
        assert_has(
            &refusal(&mut apply_as(&daemon, "acme", &share("s", spec))),
            "only the operator may set it",
        );
    }
    for forbidden in [
        manifest("Image", "name: mine", "kernel: /etc/shadow"),
        manifest("Namespace", "name: acme", ""),
    ] {
        assert_has(
            &refusal(&mut apply_as(&daemon, "acme", &forbidden)),
            "only the operator may change",
        );
    }

    let odd = daemon.site.write("odd.img", &[]);
    daemon.apply(&manifest("Image", "name: linux", &format!("kernel: {odd:?}")));
    daemon.apply(&manifest("Volume", "name: lent, namespace: acme", &format!("hostPath: {odd:?}")));
    run(&mut apply_as(&daemon, "acme", &(volume("own", "size: 1Mi") + &share("own", ""))));
    daemon.wait("share/own -n acme", "condition=Ready");
    daemon.wait("volume/lent -n acme", "phase=Failed");
    daemon.wait("volume/own -n acme", "condition=Ready");
    for words in [
        "get images,volumes,shares,components,events -o json",
        "describe volumes",
        "status share/own -o json",
        "status volume/own -o json",
    ] {
        assert_has(
            &daemon.run(&format!("{words} -n acme")),
            daemon.site.dir.path().to_str().unwrap(),
        );
        let seen = run(&mut as_tenant(&daemon, "acme", words));
        assert!(
            !seen.contains("/var/tmp") && !seen.contains("Pid\": 1") && seen.contains("own"),
            "{seen}"
        );
    }
    assert_has(
        &refusal(&mut apply_as(&daemon, "acme", &volume("lent", "size: 1Mi"))),
        "only the operator",
    );
    for words in [
        "logs volume/own",
        "rollout upgrade volume/own --binary /bin/true",
        "rollout undo volume/own",
        "chaos inject kill-tender volume/own",
        "delete volume lent",
        "credentials list",
        "delete image linux",
        "delete namespace acme",
    ] {
        assert_has(&refusal(&mut as_tenant(&daemon, "acme", words)), "only the operator");
    }
}

fn a_tenant_stays_within_its_quota() {
    let daemon = host_tenants("volumes: 2, storage: 10Mi, machines: 2, vcpus: 3, memory: 1Gi");
    daemon.apply(&manifest("Image", "name: linux", &format!("kernel: {:?}", daemon.site.image)));
    let idle = |name, spec: &str| machine(name, &format!("running: false, {spec}"));
    run(&mut apply_as(&daemon, "acme", &(volume("a", "size: 6Mi") + &idle("a", "vcpus: 2"))));
    for (more, error_message) in [
        (
            volume("b", "size: 5Mi"),
            "volume/b: spec.size: the quota of acme for storage is 10Mi, and this makes 11Mi",
        ),
        (volume("a", "size: 11Mi"), "for storage"),
        (volume("b", "size: 1Mi") + &volume("c", "size: 1Mi"), "for volumes is 2"),
        (share("a", "size: 5Mi"), "share/a: spec.size: the quota of acme for storage is 10Mi"),
        (idle("b", "vcpus: 2"), "for vcpus is 3"),
        (idle("b", "memory: 1Gi"), "for memory is 1Gi"),
        (idle("a", "vcpus: 1") + &idle("b", "") + &idle("c", ""), "for machines is 2"),
    ] {
        assert_has(&refusal(&mut apply_as(&daemon, "acme", &more)), error_message);
    }
    // When several applies race for the last of the quota, exactly one succeeds.
    let racers = (0..8).map(|racer| {
        daemon.site.write(
            &format!("{racer}.yaml"),
            volume(&format!("racer{racer}"), "size: 4Mi").as_bytes(),
        );
        as_tenant(&daemon, "acme", &format!("apply -f {racer}.yaml"))
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap()
    });
    assert_eq!(
        racers
            .collect::<Vec<_>>()
            .into_iter()
            .filter_map(|mut racer| racer.wait().unwrap().success().then_some(()))
            .count(),
        1
    );
    run(&mut apply_as(&daemon, "rival", &volume("a", "size: 10Mi")));
    assert_has(
        &refusal(&mut apply_as(
            &daemon,
            "rival",
            &idle("a", "stopTimeout: 18446744073709551615s 1000ms"),
        )),
        "too long",
    );
}

fn a_tenants_network_has_no_way_out_and_shows_nothing_of_the_host() {
    let daemon = host_tenants("networks: 1");
    daemon.apply(&manifest("Image", "name: linux", &format!("kernel: {:?}", daemon.site.image)));
    let uplinked = network("lan", "cidr: 10.7.0.0/24, uplink: {mode: nat}");
    assert_has(
        &refusal(&mut apply_as(&daemon, "acme", &uplinked)),
        "spec.uplink: only the operator",
    );
    let own = network("lan", "cidr: 10.7.0.0/24") + &member("web", "running: false");
    run(&mut apply_as(&daemon, "acme", &own));
    assert_has(
        &refusal(&mut apply_as(&daemon, "acme", &network("second", ""))),
        "the quota of acme for networks is 1",
    );
    assert_has(
        &refusal(&mut apply_as(&daemon, "rival", &member("web", "running: false"))),
        "there is no network/lan",
    );
    run(&mut apply_as(&daemon, "rival", &own));

    run(&mut as_tenant(&daemon, "acme", "wait network/lan --for=jsonpath={.status.ports}=1"));
    let shown = ["chaos inject crash network/lan", "status network/lan -o json", "get all -o yaml"];
    let shown = shown.map(|words| run(&mut as_tenant(&daemon, "acme", words))).concat();
    assert!(
        shown.contains("web/0") && !shown.contains(daemon.state_dir.to_str().unwrap()),
        "{shown}"
    );
    assert_eq!(daemon.backend("network/lan -n acme").recovery_count, 1);
    assert_eq!(daemon.backend("network/lan -n rival").recovery_count, 0);
}

fn revoked_and_foreign_credentials_are_refused() {
    let (daemon, elsewhere) = (host_tenants(""), host_tenants(""));
    let mut watching = Console::spawn(as_tenant(&daemon, "acme", "get namespaces -w"));
    watching.expect("acme", TIMEOUT);
    assert_has(&refusal(&mut daemon.command("delete namespace acme")), "in use by credential/");
    let listed = daemon.run("credentials list");
    let name =
        listed.lines().find(|line| line.contains("acme")).unwrap().split(' ').next().unwrap();
    daemon.run(&format!("credentials revoke {name}"));
    watching.expect("revoked", TIMEOUT);
    assert_has(&refusal(&mut as_tenant(&daemon, "acme", "get volumes")), "revoked");
    run(&mut as_tenant(&daemon, "rival", "get volumes"));

    daemon.run("credentials issue rival --valid-for 0s -o expired.yaml");
    refusal(&mut as_tenant(&daemon, "expired", "get volumes"));
    let (genuine, foreign) = (context(&daemon, "rival"), context(&elsewhere, "rival"));
    block_on(async {
        let forged = Context {
            client_certificate: foreign.client_certificate,
            client_key: foreign.client_key,
            ..genuine.clone()
        };
        if let Ok(mut api) = forged.connect().await {
            api.top(TopRequest::default()).await.unwrap_err();
        }
        let authority = tonic::transport::Certificate::from_pem(&genuine.certificate_authority);
        let tls = tonic::transport::ClientTlsConfig::new().ca_certificate(authority);
        let anonymous = tonic::transport::Endpoint::from_shared(genuine.server.clone())
            .unwrap()
            .tls_config(tls)
            .unwrap();
        let plain =
            tonic::transport::Endpoint::from_shared(genuine.server.replace("https", "http"))
                .unwrap();
        for endpoint in [anonymous, plain] {
            Api::new(endpoint.connect_lazy()).top(TopRequest::default()).await.unwrap_err();
        }
        genuine.connect().await.unwrap().top(TopRequest::default()).await.unwrap();
    });
}

fn a_flood_of_calls_is_refused_and_costs_other_tenants_nothing() {
    let daemon = host_tenants("");
    block_on(async {
        let [mut acme, mut rival] = [
            context(&daemon, "acme").connect().await.unwrap(),
            context(&daemon, "rival").connect().await.unwrap(),
        ];
        let mut refusal = None;
        for _ in 0..5000 {
            refusal = refusal.or(acme.top(TopRequest::default()).await.err());
        }
        assert_has(refusal.unwrap().message(), "100 calls a second");

        let (watch, mut open) = (
            WatchRequest {
                selection: Some(Selection { kind: "vm".into(), ..Default::default() }),
                resource_version: 0,
            },
            Vec::new(),
        );
        for _ in 0..32 {
            open.push(rival.watch(watch.clone()).await.unwrap());
        }
        assert_has(rival.watch(watch).await.unwrap_err().message(), "32 calls open");
        let huge = Reference { name: "x".repeat(3 << 20), ..Default::default() };
        assert_eq!(
            daemon.context().connect().await.unwrap().get(huge).await.unwrap_err().code(),
            Code::OutOfRange
        );
    });
    bulkhead_e2e::eventually("the closed calls are returned", || {
        as_tenant(&daemon, "rival", "get vm").output().unwrap().status.success().then_some(())
    });
}

fn grpcurl_drives_the_api_by_reflection() {
    let daemon = host_tenants("");
    let call = |transport: &[&str], data: &str, verb: &[&str]| {
        run(Command::new("grpcurl")
            .args(["-d", data])
            .args(transport)
            .args(verb)
            .current_dir(&daemon.site.dir))
    };
    let socket = daemon.context().server;
    let operator = ["-plaintext", &socket];
    assert_has(&call(&operator, "", &["list"]), "bulkhead.v1alpha1.Bulkhead");
    assert_has(&call(&operator, "", &["describe", "bulkhead.v1alpha1.VolumeSpec"]), "host_path");
    assert_has(&call(&operator, "{}", &["grpc.health.v1.Health/Check"]), "SERVING");

    let acme = context(&daemon, "acme");
    for (file, pem) in [
        ("ca", &acme.certificate_authority),
        ("cert", &acme.client_certificate),
        ("key", &acme.client_key),
    ] {
        daemon.site.write(file, pem.as_bytes());
    }
    let tenant = [
        "-cacert",
        "ca",
        "-cert",
        "cert",
        "-key",
        "key",
        acme.server.trim_start_matches("https://"),
    ];
    let rpc = |name: &str, data: &str| {
        call(&tenant, data, &[&format!("bulkhead.v1alpha1.Bulkhead/{name}")])
    };
    assert_has(
        &rpc(
            "Apply",
            r#"{"resources": [{"volume": {"metadata": {"name": "data"}, "spec": {"size": "64Mi"}}}]}"#,
        ),
        "CREATED",
    );
    daemon.wait("volume/data -n acme", "condition=Ready");
    assert_has(&rpc("List", r#"{"selection": {"kind": "volumes"}}"#), r#""phase": "Ready""#);
    assert_has(
        &rpc("Chaos", r#"{"reference": {"kind": "volume", "name": "data"}, "fault": "crash"}"#),
        "injected crash",
    );
    assert_has(
        &rpc("Delete", r#"{"references": [{"kind": "volume", "name": "data"}]}"#),
        "deletionTimestamp",
    );
    daemon.run("wait volume/data -n acme --for=delete");
}
