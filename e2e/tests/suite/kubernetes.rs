//! Two nodes under a real control plane, driven by `kubectl`.

use std::fs;

use bulkhead_backends::control::Fault;
use bulkhead_e2e::cluster::{Cluster, Node, repository};
use bulkhead_e2e::daemon::manifest;
use bulkhead_e2e::eventually;
use bulkhead_e2e::namespace::{Namespace, ip};
use bulkhead_e2e::qemu::QEMU;
use bulkhead_linux_images::Kernel;
use serde_json::Value;

use crate::backups::Vault;
use crate::command_line::assert_has;
use crate::guests::await_progress;
use crate::machines::{machine, vmm_pid};
use crate::needs::Need::{self, *};
use crate::networks::{member, network};
use crate::objects::{connect, volume};

const NEEDS: &[Need] = &[
    Kvm,
    Taps,
    Program("nft"),
    Program(QEMU),
    Program("etcd"),
    Program("kube-apiserver"),
    Program("kube-controller-manager"),
    Program("kube-scheduler"),
    Program("kubectl"),
];

pub fn tests() -> Vec<libtest_mimic::Trial> {
    vec![
        crate::trial(
            "kubernetes::machines_on_two_nodes_outlast_faults_and_the_control_plane",
            NEEDS,
            machines_on_two_nodes_outlast_faults_and_the_control_plane,
        ),
        crate::trial(
            "kubernetes::the_examples_apply_and_a_tenant_stays_off_the_hosts",
            NEEDS,
            the_examples_apply_and_a_tenant_stays_off_the_hosts,
        ),
        crate::trial(
            "kubernetes::a_scheduled_backup_restores_on_another_node",
            NEEDS,
            a_scheduled_backup_restores_on_another_node,
        ),
    ]
}

fn with_cluster(test: impl FnOnce(&mut Cluster, &mut [Node; 2]) + Send) {
    // Fetch the guest kernel first, since the namespace has no route out.
    Kernel::get(|_| {}).unwrap();
    Namespace::default().enter(|| {
        let mut cluster = Cluster::start();
        let mut nodes = [cluster.add_node("left", 11), cluster.add_node("right", 12)];
        test(&mut cluster, &mut nodes);
    });
}

fn home(cluster: &Cluster, object: &str) -> Value {
    cluster.get(object)["status"]["placement"]["node"].take()
}

fn names(node: &Node, kinds: &str) -> String {
    node.daemon.run(&format!("get {kinds} -A -o name"))
}

fn machines_on_two_nodes_outlast_faults_and_the_control_plane() {
    with_cluster(|cluster, nodes| {
        // No node has enough memory for both machines, so they land on different nodes.
        let manifests = [
            nodes[0].daemon.guest_image(),
            network("lan", "cidr: 10.7.0.0/24"),
            volume("data", "size: 16Mi"),
            member("a", "memory: 320Mi, volumes: [data]"),
            member("b", "memory: 320Mi"),
            manifest("Volume", "name: idle, annotations: {bulkhead.dev/node: left}", "size: 1Mi"),
        ]
        .concat();
        cluster.apply(&manifests);
        cluster.wait("machine/a machine/b volume/data volume/idle network/lan", "condition=Ready");
        if home(cluster, "machine/a") != nodes[0].name {
            nodes.swap(0, 1);
        }
        let homes = || ["machine/a", "volume/data", "machine/b"];
        let expected = [nodes[0].name, nodes[0].name, nodes[1].name];
        assert_eq!(homes().map(|object| home(cluster, object)), expected);
        assert_has(&cluster.kubectl("get machines"), nodes[1].name);
        let pids = |nodes: &[Node; 2]| {
            [(0, "machine/a"), (1, "machine/b")]
                .map(|(index, name)| vmm_pid(&nodes[index].daemon.get(name)).unwrap())
        };
        let address = |name: &str| {
            cluster.get(name)["status"]["addresses"][0].as_str().unwrap().replace("lan:", "")
        };
        let (started, [own, peer]) = (pids(nodes), ["machine/a", "machine/b"].map(address));
        assert_ne!(own, peer);

        let (mut a, mut b) = (nodes[0].daemon.attach("a"), nodes[1].daemon.attach("b"));
        b.shell(&format!("until ping -c 1 -W 5 {own}; do sleep 0.1; done"));
        a.talk_to(&peer);
        let switches = nodes.each_ref().map(|node| node.daemon.control("network/lan"));
        for switch in switches.iter().cycle().take(40) {
            await_progress(switch, 50);
            assert!(!switch.inject(Fault::Crash).unwrap().recoveries.is_empty());
        }
        for node in nodes.iter_mut() {
            cluster.start_agent(node);
            cluster.wait(
                "network/lan",
                &format!("jsonpath={{.status.nodes.{}.recoveries}}=20", node.name),
            );
        }

        cluster.kill_api_server();
        nodes[0].daemon.run("chaos inject crash volume/data");
        nodes[0].daemon.await_progress("volume/data", 100);
        cluster.start_api_server();
        cluster.wait("volume/data", "jsonpath={.status.recoveries}=1");
        eventually("the event has come", || {
            cluster.kubectl("events --for volume/data").contains("began after crash").then_some(())
        });
        await_progress(&switches[1], 50);
        assert!(a.assert_clean().traffic.unwrap().bytes_verified > 0);

        // Cut off the second node. Its machine must not start on the first node, even when it is
        // deleted by force and declared again small enough to fit.
        ip(&format!("link set {} nomaster\n", nodes[1].name));
        cluster.wait("machine/b", "jsonpath={.status.phase}=Lost");
        cluster.kubectl("delete machine/b --wait=false");
        cluster.kubectl(r#"patch machine/b --type=merge -p {"metadata":{"finalizers":null}}"#);
        cluster.apply(&member("b", "memory: 128Mi"));
        cluster.wait("machine/b", "jsonpath={.status.phase}=Lost");
        assert_eq!(home(cluster, "machine/b"), nodes[1].name);
        cluster.apply(&member("b", "memory: 320Mi"));
        cluster.wait(
            "machine/b",
            &format!("jsonpath={{.status.placement.reserved.bytes}}={}", 320 << 20),
        );
        assert_eq!(names(&nodes[0], "machines"), "machine/a\n");

        // Replace the control plane with an empty one, and later apply the same manifests to it.
        let idle = |nodes: &[Node; 2]| {
            let left = nodes.iter().find(|node| node.name == "left").unwrap();
            left.daemon.get("volume/idle")["metadata"]["createdVersion"].take()
        };
        let made = idle(nodes);
        cluster.start_afresh();
        ip(&format!("link set {} master lan\n", nodes[1].name));
        nodes.iter().for_each(|node| cluster.register(node));
        eventually("both agents report", || {
            (cluster.kubectl("get leases -n bulkhead-system -o name").lines().count() == 2)
                .then_some(())
        });
        // Once this volume is ready, the agent has run full rounds without seeing `idle` in the
        // cluster, and must not have deleted it.
        cluster.apply(&manifest(
            "Volume",
            "name: new, annotations: {bulkhead.dev/node: left}",
            "size: 1Mi",
        ));
        cluster.wait("volume/new", "condition=Ready");
        assert_eq!(idle(nodes), made);
        cluster.apply(&manifests);
        cluster.wait("machine/a machine/b volume/data volume/idle", "condition=Ready");
        cluster.wait("machine/a machine/b", "condition=Accepted");
        cluster.kubectl("delete volume/idle volume/new --timeout=60s");
        assert_eq!(
            (homes().map(|object| home(cluster, object)), pids(nodes)),
            (expected.map(Value::from), started)
        );
        b.shell(&format!("until ping -c 1 -W 5 {own}; do sleep 0.1; done"));

        cluster.kubectl("delete machines,networks --all --timeout=60s");
        cluster.kubectl("delete crd volumes.bulkhead.dev --timeout=60s");
        for (node, left) in nodes.iter().zip(["volume/data\n", ""]) {
            eventually("only the volume is left", || {
                (names(node, "volumes,networks,machines") == left).then_some(())
            });
            node.namespace.enter(|| assert!(!ip("link show\n").contains("bh")));
        }
        assert_eq!(nodes[0].daemon.get("volume/data")["status"]["phase"], "Ready");
    });
}

fn the_examples_apply_and_a_tenant_stays_off_the_hosts() {
    with_cluster(|cluster, nodes| {
        cluster.kubectl(&format!("apply -f {}", repository("examples").display()));
        // Apply the image again, with the path of the test's kernel.
        cluster.apply(&nodes[0].daemon.guest_image());
        cluster.wait("machine/web volume/data share/work network/lan", "condition=Ready");
        let node = home(cluster, "machine/web");
        assert_eq!(
            ["volume/data", "share/work", "volume/scratch"].map(|object| home(cluster, object)),
            [node.clone(), node.clone(), Value::Null]
        );
        let table = cluster.kubectl("get machines");
        assert_eq!(
            Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace().take(5)),
            ["web", "Running", "qemu", "1", "512Mi"],
            "{table}"
        );
        assert!(
            !cluster
                .kubectl("get volumes,shares -o yaml")
                .contains(nodes[0].daemon.site.dir.path().parent().unwrap().to_str().unwrap())
        );
        assert_eq!(
            cluster.get("resourcequota/bulkhead -n acme")["spec"]["hard"]["requests.memory"],
            "4Gi"
        );

        an_agent_writes_only_for_its_node(cluster, node.as_str().unwrap());

        // A machine waits for room on its volume's node, even though the other node is empty.
        cluster.kubectl("delete machine/web --timeout=60s");
        cluster.apply(&machine("first", "memory: 320Mi, mounts: [{share: work}], running: false"));
        cluster.wait("machine/first", "jsonpath={.status.phase}=Stopped");
        cluster.apply(&machine("second", "memory: 320Mi, volumes: [data], running: false"));
        cluster.wait("machine/second", "jsonpath={.status.conditions[0].reason}=Unschedulable");
        cluster.kubectl("delete machine/first --timeout=60s");
        cluster.wait("machine/second", "jsonpath={.status.phase}=Stopped");
        assert_eq!(home(cluster, "machine/second"), node);
        // Resize the machine, on a node that has no room for its old and new pods at once.
        for mebibytes in [400, 256] {
            cluster.apply(&machine(
                "second",
                &format!("memory: {mebibytes}Mi, volumes: [data], running: false"),
            ));
            cluster.wait(
                "machine/second",
                &format!("jsonpath={{.status.placement.reserved.bytes}}={}", mebibytes << 20),
            );
        }
        // A machine whose spec has become invalid still reserves its memory.
        cluster.apply(&machine("second", "memory: 1Mi, volumes: [data], running: false"));
        cluster.wait("machine/second", "condition=Accepted=False");
        cluster.kubectl("delete pods --all --wait=false");
        eventually("its pod is back", || {
            let sizes = cluster.kubectl("get pods -o jsonpath={..requests.memory}");
            sizes.split(' ').any(|size| size == "256Mi").then_some(())
        });
        cluster.kubectl("delete machine/second volume/data volume/scratch --timeout=60s");
        assert!(nodes.iter().all(|node| names(node, "volumes,machines").is_empty()));

        cluster.kubectl("create rolebinding tenant -n acme --clusterrole edit --user tenant");
        cluster.apply(&manifest("Volume", "name: given, namespace: acme", "hostPath: /dev/null"));
        let attempt = |words: &str, manifest: &str| {
            fs::write(cluster.site.path("theirs"), manifest).unwrap();
            let output = cluster.try_kubectl("tenant", &format!("-n acme {words}"));
            (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
        };
        assert_eq!(attempt("apply -f theirs", &volume("own", "size: 1Gi")), None);
        cluster.wait("volume/own -n acme", "jsonpath={.status.phase}=Pending");
        for (manifest, reason) in [
            (volume("disk", "hostPath: /dev/sda"), "spec.hostPath: only the operator"),
            (
                volume("own", "size: 1Gi, encryption: {keyFile: /etc/shadow}"),
                "spec.encryption: only the operator",
            ),
            (volume("given", "size: 1Gi"), "spec.hostPath: only the operator"),
            (manifest("Share", "name: root", "hostPath: /"), "spec.hostPath: only the operator"),
            (
                network("out", "uplink: {mode: bridge, bridge: lan}"),
                "spec.uplink: only the operator",
            ),
            (
                manifest(
                    "Volume",
                    "name: pinned, annotations: {bulkhead.dev/node: left}",
                    "size: 1Gi",
                ),
                "only the operator may choose a node",
            ),
            (manifest("Image", "name: mine", "kernel: /etc/shadow"), "Forbidden"),
            (machine("odd", "vmm: bochs"), "supported values"),
            (machine("odd", "memory: 1GB"), "spec.memory"),
            (machine("odd", "memroy: 1Gi"), "unknown field"),
        ] {
            assert_has(&attempt("apply -f theirs", &manifest).expect(&manifest), reason);
        }
        for (words, reason) in [
            ("delete volume/given", "only the operator"),
            (
                r#"patch volume/own --type=merge -p {"metadata":{"finalizers":null}}"#,
                "only the operator may remove",
            ),
            (
                r#"patch volume/own --subresource=status --type=merge -p {"status":{"placement":{"node":"left"}}}"#,
                "Forbidden",
            ),
        ] {
            assert_has(&attempt(words, "").expect(words), reason);
        }

        assert_eq!(
            attempt("apply -f theirs", &machine("theirs", "vmm: qemu, running: false")),
            None
        );
        cluster.wait("machine/theirs -n acme", "jsonpath={.status.phase}=Stopped");
        assert_has(&attempt("delete pods --all", "").unwrap(), "only the operator may make");
        for (words, reason) in [
            ("run other --image any", "only machines' pods"),
            (
                "run other --image any --privileged -l bulkhead.dev/machine=other",
                "no volume, secret or privilege",
            ),
        ] {
            let refusal = cluster.try_kubectl("controller", words).stderr;
            assert_has(&String::from_utf8(refusal).unwrap(), reason);
        }

        assert_eq!(
            attempt("apply -f theirs", &machine("greedy", "vcpus: 4, running: false")),
            None
        );
        cluster.wait("machine/greedy -n acme", "jsonpath={.status.conditions[0].reason}=Refused");
        assert_has(
            &attempt("apply -f theirs", &machine("third", "running: false")).unwrap(),
            "exceeded quota",
        );
        cluster.kubectl("delete namespace acme --timeout=60s");
        assert!(nodes.iter().all(|node| names(node, "volumes,machines").is_empty()));

        // A share that the node has lost must not be recreated as an empty directory.
        nodes.iter().find(|one| node == one.name).unwrap().daemon.run("delete share/work");
        cluster.wait("share/work", "jsonpath={.status.phase}=Lost");
        assert!(nodes.iter().all(|node| names(node, "shares").is_empty()));

        // A spec that a tenant could have written must not take over a volume that the operator declared.
        cluster.apply(&manifest(
            "Volume",
            "name: slow, annotations: {bulkhead.dev/node: left}",
            "size: 1Mi, limits: {iops: 100}",
        ));
        cluster.wait("volume/slow", "condition=Ready");
        nodes[0].agent.take().unwrap().terminate();
        cluster.kubectl("delete volume/slow --wait=false");
        cluster.kubectl(r#"patch volume/slow --type=merge -p {"metadata":{"finalizers":null}}"#);
        cluster.apply(&volume("slow", "size: 1Mi"));
        cluster.start_agent(&mut nodes[0]);
        cluster.wait("volume/slow", "jsonpath={.status.conditions[0].reason}=NotStarted");
        cluster.kubectl("delete volume/slow --timeout=60s");
        assert_eq!(nodes[0].daemon.get("volume/slow")["spec"]["limits"]["iops"], 100);

        // The cluster may neither use nor delete a volume that a node's operator made by hand.
        nodes.iter().for_each(|node| _ = node.daemon.apply(&volume("private", "size: 1Mi")));
        cluster.apply(
            &(volume("private", "size: 2Mi")
                + &machine("thief", "volumes: [private], running: false")),
        );
        cluster.wait(
            "volume/private machine/thief",
            "jsonpath={.status.conditions[0].reason}=NotStarted",
        );
        cluster.kubectl("delete machine/thief volume/private --timeout=60s");
        assert!(
            nodes.iter().all(|node| node.daemon.get("volume/private")["spec"]["size"] == "1Mi")
        );

        nothing_that_bulkhead_writes_has_a_path(cluster);
        a_quota_of_storage_holds_across_nodes(cluster, nodes);
    });
}

/// `home` is the node of `machine/web` and `volume/data`.
fn an_agent_writes_only_for_its_node(cluster: &Cluster, home: &str) {
    let other = if home == "left" { "right" } else { "left" };
    let (own, stranger) = (format!("agent-{home}"), format!("agent-{other}"));
    let assert_refused = |user: &str, words: &str, reason: &str| {
        assert_has(&String::from_utf8(cluster.try_kubectl(user, words).stderr).unwrap(), reason);
    };
    for (user, object, field, reason) in [
        (&*stranger, "volume/data", "/status/phase", "only its own node's statuses"),
        (&stranger, "network/lan", "/status/phase", "only its own node's statuses"),
        (
            &stranger,
            "network/lan",
            &format!("/status/nodes/{home}"),
            "only its own node's statuses",
        ),
        (&own, "volume/data", "/status/placement/node", "may not change a placement"),
        ("agent", "volume/data", "/status/phase", "needs the token of a pod"),
    ] {
        let (kind, name) = object.split_once('/').unwrap();
        let path = format!("/apis/bulkhead.dev/v1alpha1/namespaces/default/{kind}s/{name}/status");
        let refusal = eventually("the write is not out of date", || {
            let mut changed = cluster.get(object);
            *changed.pointer_mut(field)? = other.into();
            cluster.site.write("changed", changed.to_string().as_bytes());
            let output = cluster.try_kubectl(user, &format!("replace --raw {path} -f changed"));
            String::from_utf8(output.stderr).ok().filter(|refusal| !refusal.contains("Conflict"))
        });
        assert_has(&refusal, reason);
    }
    // Use server-side apply, since `kubectl patch` first reads the object, which an agent may not do.
    let apply = "apply --server-side --force-conflicts --validate=false -f changed";
    let lease = format!(
        "{{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {{name: {home}, namespace: bulkhead-system}}}}"
    );
    let event = format!(
        "{{apiVersion: v1, kind: Event, metadata: {{name: news}}, source: {{host: {home}}}, \
        involvedObject: {{apiVersion: bulkhead.dev/v1alpha1, kind: Volume, namespace: default, name: data}}}}"
    );
    for (user, change, reason) in [
        (&stranger, lease, "only its own node's lease"),
        (&stranger, event, "only its own node's events"),
        (&own, volume("data", "size: 8Gi"), "may only release"),
    ] {
        cluster.site.write("changed", format!("---\n{change}").as_bytes());
        assert_refused(user, apply, reason);
    }
}

/// Each of these objects fails because of a host path in its manifest. No status, event or other
/// object that Bulkhead writes may reveal the path.
fn nothing_that_bulkhead_writes_has_a_path(cluster: &Cluster) {
    let on_left = |name| format!("name: {name}, annotations: {{bulkhead.dev/node: left}}");
    cluster.apply(
        &[
            manifest("Image", "name: absent", "disk: /hidden/disk"),
            manifest("Volume", &on_left("clone"), "size: 1Mi, source: {image: absent}"),
            manifest("Volume", &on_left("device"), "hostPath: /hidden/device"),
            manifest(
                "Volume",
                &on_left("locked"),
                "size: 32Mi, encryption: {keyFile: /hidden/key}",
            ),
            manifest("Share", &on_left("tree"), "hostPath: /hidden/tree"),
        ]
        .concat(),
    );
    let objects = "volume/clone volume/device volume/locked share/tree";
    let statuses = eventually("their node has reported on each", || {
        let reasons =
            cluster.kubectl(&format!("get {objects} -o jsonpath={{..conditions[0].reason}}"));
        let is_reported = |reason: &&str| !["Placed", "Starting"].contains(reason);
        (reasons.split_whitespace().filter(is_reported).count() == 4)
            .then(|| cluster.kubectl(&format!("get {objects} -o jsonpath={{..status}}")))
    });
    assert_has(&statuses, "host path");
    let written = statuses + &cluster.kubectl("get events,pods,leases,resourcequotas -A -o yaml");
    assert!(!written.contains("/hidden"), "{written}");
}

fn a_quota_of_storage_holds_across_nodes(cluster: &mut Cluster, nodes: &[Node; 2]) {
    let on = |node: &Node, kind: &str, name: &str, spec: &str| {
        let annotations = format!("annotations: {{bulkhead.dev/node: {}}}", node.name);
        manifest(kind, &format!("name: {name}, namespace: small, {annotations}"), spec)
    };
    let disk = |node: &Node, size: &str| on(node, "Volume", node.name, &format!("size: {size}"));
    let await_size = |cluster: &Cluster, node: &Node, size: &str| {
        let goal = format!("jsonpath={{.status.size}}={size}");
        cluster.wait(&format!("volume/{} -n small", node.name), &goal);
    };
    let await_no_room = |cluster: &Cluster, node: &Node, amount: &str| {
        eventually("its status says that it has no room", || {
            let status = cluster.get(&format!("volume/{} -n small", node.name))["status"].take();
            status
                .to_string()
                .contains(&format!("no room has been found for {amount}"))
                .then_some(())
        });
    };
    let await_part = |node: &Node, part: &str| {
        eventually("the node has its part", || {
            (node.daemon.get("namespace/small")["spec"]["quota"]["storage"] == part).then_some(())
        });
    };
    cluster.apply(&manifest("Namespace", "name: small", "quota: {storage: 64Mi}"));
    cluster.wait("tenant/small", "condition=Ready");

    // Declare a volume on each node at once. Only one of them fits in the quota.
    cluster.apply(&nodes.each_ref().map(|node| disk(node, "40Mi")).concat());
    let has_disk = |node: &&Node| names(node, "volumes").contains(&format!("volume/{}", node.name));
    let first = eventually("one is made", || nodes.iter().find(has_disk));
    let second = nodes.iter().find(|node| node.name != first.name).unwrap();
    await_part(first, "64Mi");
    await_no_room(cluster, second, "40Mi");
    assert!(!has_disk(&second));

    // A restarted controller moves unused quota between nodes, even after the Tenant object is deleted.
    cluster.kubectl("delete tenant/small");
    cluster.start_controller();
    cluster.apply(&(disk(first, "40Mi") + &disk(second, "8Mi")));
    await_size(cluster, second, "8Mi");
    await_part(first, "48Mi");
    await_part(second, "16Mi");

    // A snapshot reduces the other node's part of the quota, as do the files of a share without a size.
    second.daemon.run(&format!("volume snapshot -n small {} kept", second.name));
    await_part(first, "44Mi");
    cluster.apply(&(disk(first, "52Mi") + &on(second, "Share", "files", "")));
    await_no_room(cluster, first, "12Mi");
    cluster.wait("share/files -n small", "condition=Ready");
    let share = second.daemon.get("share/files -n small");
    let directory = std::path::Path::new(share["status"]["directory"].as_str().unwrap());
    fs::write(directory.join("file"), vec![1; 3 << 20]).unwrap();
    eventually("the share's files count against the other node", || {
        let quota = first.daemon.get("namespace/small")["spec"]["quota"]["storage"].take();
        (bulkhead_proto::quantity::bytes(quota.as_str()?) < 43 << 20).then_some(())
    });
    let status = cluster.get(&format!("volume/{} -n small", first.name))["status"].take();
    assert_eq!([&status["phase"], &status["size"]], ["Ready", "40Mi"]);

    // Quota that is freed on one node goes to the volume that waits on the other.
    second.daemon.run("delete -n small snapshot/kept");
    await_size(cluster, first, "52Mi");
}

fn a_scheduled_backup_restores_on_another_node() {
    with_cluster(|cluster, [left, right]| {
        let vault = Vault::new();
        let on = |node: &str, name: &str, spec: &str| {
            manifest(
                "Volume",
                &format!("name: {name}, annotations: {{bulkhead.dev/node: {node}}}"),
                spec,
            )
        };
        cluster.apply(&(vault.manifest("") + &on("left", "data", "size: 16Mi")));
        cluster.wait("volume/data", "condition=Ready");
        connect(&left.daemon, "volume/data").write(4096, &[7; 4096]);
        cluster.apply(&manifest(
            "BackupSchedule",
            "name: nightly",
            "repository: vault, volume: data",
        ));
        cluster.wait("schedule/nightly", "condition=Ready");
        assert_eq!(home(cluster, "schedule/nightly"), "left");
        let backup = cluster.get("schedule/nightly")["status"]["lastBackup"].take();

        // A new daemon lists the repository at once, and not only within a minute.
        assert!(right.daemon.replace(&[]));
        cluster.apply(&on("right", "restored", &format!("source: {{backup: {backup}}}")));
        cluster.wait("volume/restored", "condition=Restored");
        assert_eq!(cluster.get("volume/restored")["status"]["size"], "16Mi");
        assert_eq!(connect(&right.daemon, "volume/restored").read(4096, 4096), [7; 4096]);

        cluster.kubectl("delete schedule/nightly repository/vault");
        for node in [left, right] {
            eventually("the node has forgotten it", || {
                names(node, "repositories,backups").is_empty().then_some(())
            });
        }
        assert_eq!(vault.files("backups").len(), 1);
    });
}
