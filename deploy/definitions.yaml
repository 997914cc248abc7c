# Made by `bulkhead-kube definitions`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenants.bulkhead.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - bulkhead.dev
      apiVersions:
      - "*"
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - networks
      - volumes
      - shares
      - machines
      - schedules
  matchConditions:
  - name: tenant
    expression: "!authorizer.group('bulkhead.dev').resource('hosts').check('operate').allowed()"
  variables:
  - name: fields
    expression: "[object, oldObject].map(o, o == null ? [] : o.spec.filter(field, request.kind.kind + '.' + field in [\"Network.uplink\",\"Network.isolation\",\"Network.recovery\",\"Network.scheduling\",\"Volume.hostPath\",\"Volume.isolation\",\"Volume.recovery\",\"Volume.socket\",\"Volume.engine\",\"Volume.vmm\",\"Volume.domain\",\"Volume.backing\",\"Volume.encryption\",\"Volume.limits\",\"Volume.scheduling\",\"Share.hostPath\",\"Share.allowPrivileged\",\"Share.translateUids\",\"Share.translateGids\",\"Share.isolation\",\"Share.recovery\",\"Share.engine\",\"Share.vmm\",\"Share.domain\",\"Share.volume\",\"Share.scheduling\"]))"
  - name: nodes
    expression: "[object, oldObject].map(o, o == null ? [] : [o.metadata.?annotations[?'bulkhead.dev/node'].orValue('')].filter(node, node != ''))"
  - name: finalized
    expression: "[object, oldObject].map(o, o == null ? [] : o.metadata.?finalizers.orValue([]).filter(name, name == 'bulkhead.dev/node'))"
  - name: named
    expression: variables.fields[0] + variables.fields[1]
  - name: keepsSpec
    expression: request.operation == 'UPDATE' && object.spec == oldObject.spec
  - name: goesWithNamespace
    expression: request.operation == 'DELETE' && namespaceObject.status.phase == 'Terminating'
  validations:
  - expression: variables.keepsSpec || variables.goesWithNamespace || size(variables.named) == 0
    messageExpression: "'spec.' + string(variables.named[0]) + ': only the operator may set it, or change an object that has it'"
    reason: Forbidden
  - expression: request.operation == 'DELETE' || variables.nodes[0] == variables.nodes[1]
    messageExpression: "'only the operator may choose a node'"
    reason: Forbidden
  - expression: >-
      request.operation != 'UPDATE' || size(variables.finalized[0]) >=
      size(variables.finalized[1]) ||
      authorizer.group('bulkhead.dev').resource('hosts').check('finalize').allowed()
    messageExpression: "'only the operator may remove the finalizer'"
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tenants.bulkhead.dev
spec:
  policyName: tenants.bulkhead.dev
  validationActions:
  - Deny
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tenants.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Cluster
  names:
    kind: Namespace
    plural: tenants
    singular: tenant
    shortNames: []
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: >-
          Holds one tenant's objects. It can be deleted only when it is empty and has no
          credentials.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              quota:
                type: object
                properties:
                  volumes:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                    description: With their snapshots.
                  storage:
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                    description: >-
                      The volumes, snapshots and shares, added up. Each counts the greater of its
                      size and what it holds on the host.
                  machines:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                  vcpus:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                  memory:
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                    description: The memory of the machines, added up.
                  networks:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                  shares:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                  backups:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                    description: With their schedules.
                description: The most that the namespace may declare or hold. What is left out is unlimited.
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: repositories.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Cluster
  names:
    kind: Repository
    plural: repositories
    singular: repository
    shortNames:
    - repo
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: PATH
      jsonPath: .spec.path
      type: string
      priority: 1
    - name: ENDPOINT
      jsonPath: .spec.s3.endpoint
      type: string
      priority: 1
    - name: BUCKET
      jsonPath: .spec.s3.bucket
      type: string
      priority: 1
    - name: NAMESPACES
      jsonPath: .spec.namespaces
      type: string
      priority: 1
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: "Where backups are kept: a directory or an S3 bucket, which several hosts can share. Deleting it deletes no backup."
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              path:
                type: string
                maxLength: 1024
                pattern: ^/
                description: A directory, which must exist.
              s3:
                type: object
                properties:
                  endpoint:
                    type: string
                    maxLength: 1024
                    description: Such as https://s3.eu-west-1.amazonaws.com.
                  bucket:
                    type: string
                    maxLength: 1024
                    description: It must exist.
                  credentialsFile:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: >-
                      In the form of ~/.aws/credentials, or lines such as AWS_ACCESS_KEY_ID=... It is
                      read each time that it is needed.
                  region:
                    type: string
                    maxLength: 1024
                    default: us-east-1
                  prefix:
                    type: string
                    maxLength: 1024
                    description: A folder within the bucket.
                  caFile:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: The authorities to trust, in PEM, in place of the host's.
                required:
                - endpoint
                - bucket
                - credentialsFile
                description: In place of a path.
              namespaces:
                type: array
                items:
                  type: string
                  maxLength: 1024
                maxItems: 1000
                description: >-
                  The namespaces that may use it, or "*" for all. Without any, only the namespace
                  default may.
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: images.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Cluster
  names:
    kind: Image
    plural: images
    singular: image
    shortNames:
    - img
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: DISK
      jsonPath: .spec.disk
      type: string
      priority: 1
    - name: KERNEL
      jsonPath: .spec.kernel
      type: string
      priority: 1
    - name: INITRD
      jsonPath: .spec.initrd
      type: string
      priority: 1
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: "What the operator offers to every namespace: a kernel or firmware for machines, or a disk for volumes to clone."
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              kernel:
                type: string
                maxLength: 1024
                pattern: ^/
                description: The kernel's file. It is read each time that a machine starts.
              initrd:
                type: string
                maxLength: 1024
                pattern: ^/
              cmdline:
                type: string
                maxLength: 1024
                description: Kernel arguments for the machines that have none of their own.
              firmware:
                type: string
                maxLength: 1024
                pattern: ^/
                description: "In place of a kernel: the firmware that boots a machine's first volume."
              disk:
                type: string
                maxLength: 1024
                pattern: ^/
                description: >-
                  A disk image, which may be compressed. Bulkhead copies it once, so that nothing
                  changes beneath its clones.
              format:
                type: string
                maxLength: 1024
                enum:
                - raw
                - qcow2
                description: >-
                  Without one, the disk is unpacked and converted as its signature calls for.
                  With raw, its bytes are taken as they are.
              isolation:
                type: string
                maxLength: 1024
                enum:
                - microvm
                - process
                description: "Where the disk is examined: in a microVM unless this says otherwise."
              firmwareVariables:
                type: string
                maxLength: 1024
                pattern: ^/
                description: "What each machine's UEFI variable store begins as. Without one: the firmware's own, or its file with VARS for CODE."
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networks.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Namespaced
  names:
    kind: Network
    plural: networks
    singular: network
    shortNames:
    - net
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: CIDR
      jsonPath: .spec.cidr
      type: string
      priority: 0
    - name: MTU
      jsonPath: .spec.mtu
      type: string
      priority: 1
    - name: RATE LIMIT
      jsonPath: .spec.rateLimit
      type: string
      priority: 1
    - name: NODE
      jsonPath: .status.placement.node
      type: string
      priority: 1
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: A switch for the machines of one namespace, served by a component of its own.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              cidr:
                type: string
                maxLength: 1024
                description: >-
                  The IPv4 range, from /16 to /30, whose addresses DHCP hands out. Without one
                  there is no DHCP.
              gateway:
                type: string
                maxLength: 1024
                description: >-
                  The router that DHCP names. Under NAT it is the host, at the range's first
                  address.
              resolvers:
                type: array
                items:
                  type: string
                  maxLength: 1024
                maxItems: 3
                description: >-
                  The name servers that DHCP names. Under NAT the default is the host's own, but
                  for local ones.
              mtu:
                type: integer
                minimum: 1280
                maximum: 9216
                default: 1500
              sourceProtection:
                type: boolean
                default: true
                description: Drop what a machine sends from a MAC or IP address that is not its own.
              rateLimit:
                x-kubernetes-int-or-string: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                description: The bytes a second that each interface may send.
              uplink:
                type: object
                properties:
                  mode:
                    type: string
                    maxLength: 1024
                    enum:
                    - nat
                    - bridge
                    description: >-
                      Routed by the host, with its address; joined to one of its bridges; or joined
                      to the same network on other hosts.
                  bridge:
                    type: string
                    maxLength: 1024
                    description: The bridge's name.
                  forwards:
                    type: array
                    items:
                      type: object
                      properties:
                        protocol:
                          type: string
                          maxLength: 1024
                          enum:
                          - tcp
                          - udp
                          default: tcp
                        hostAddress:
                          type: string
                          maxLength: 1024
                          default: "0.0.0.0"
                          description: One of the host's IPv4 addresses; 0.0.0.0 is all of them.
                        hostPort:
                          type: integer
                          minimum: 0
                          maximum: 65535
                        machine:
                          type: string
                          maxLength: 1024
                        port:
                          type: integer
                          minimum: 0
                          maximum: 65535
                          description: The machine's port.
                      required:
                      - hostPort
                      - machine
                      - port
                    maxItems: 256
                    description: Ports of the host that lead to a machine, under NAT.
                required:
                - mode
                description: A way out of the network. Without one there is none.
              isolation:
                type: string
                maxLength: 1024
                enum:
                - microvm
                - process
                description: "Where the component runs: in a microVM unless this says otherwise."
              recovery:
                type: object
                properties:
                  hangBudget:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 25ms
                    description: Processor time that the component may use without answering.
                  stuckAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 1s
                    description: How long the tender may go without a heartbeat.
                  rejuvenateAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 24h
                    description: Restore the component at this age; 0s never does.
                  rejuvenateRequests:
                    type: integer
                    minimum: 0
                    description: Restore it after this many requests; 0 never does.
                  rejuvenateHeapPercent:
                    type: integer
                    minimum: 0
                    maximum: 100
                    default: 50
                    description: Restore it when this share of its heap is in use; 0 never does.
                  allowChaos:
                    type: boolean
                    description: Accept the injected faults that can damage data.
              scheduling:
                type: object
                properties:
                  cgroup:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: The directory of a cgroup that you have made.
                  cpus:
                    type: string
                    maxLength: 1024
                    description: The processors that they may use, such as 2-3,8.
                  pollLimit:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    description: "How long the tender and the component poll for more work, and up to five times that while the host is slow to serve it: 200us unless this says otherwise. 0s never polls."
            default: {}
            x-kubernetes-validations:
            - rule: "(has(self.uplink) ? self.uplink.mode : '') == (has(oldSelf.uplink) ? oldSelf.uplink.mode : '')"
              message: the uplink's mode cannot change
            - rule: "has(self.cidr) ? has(oldSelf.cidr) && self.cidr == oldSelf.cidr : !has(oldSelf.cidr)"
              message: cidr cannot change
            - rule: "has(self.mtu) ? has(oldSelf.mtu) && self.mtu == oldSelf.mtu : !has(oldSelf.mtu)"
              message: mtu cannot change
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumes.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Namespaced
  names:
    kind: Volume
    plural: volumes
    singular: volume
    shortNames:
    - vol
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: SIZE
      jsonPath: .status.size
      type: string
      priority: 0
    - name: MACHINE
      jsonPath: .status.machine
      type: string
      priority: 0
    - name: PROGRESS
      jsonPath: .status.progress
      type: string
      priority: 1
    - name: FORMAT
      jsonPath: .status.format
      type: string
      priority: 1
    - name: ATTACHED
      jsonPath: .status.attached
      type: string
      priority: 1
    - name: NODE
      jsonPath: .status.placement.node
      type: string
      priority: 0
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: A disk, served by a component of its own.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              size:
                x-kubernetes-int-or-string: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                description: >-
                  The size of a sparse file that Bulkhead makes, and deletes with the volume. It
                  never shrinks. With a backup as the source, the default is the backup's.
              hostPath:
                type: string
                maxLength: 1024
                pattern: ^/
                description: "In place of a size: an image or a block device of the operator's, which is never deleted."
              readOnly:
                type: boolean
              cache:
                type: string
                maxLength: 1024
                enum:
                - cached
                - direct
                default: cached
                description: Go through the host's page cache, or use O_DIRECT.
              onFull:
                type: string
                maxLength: 1024
                enum:
                - hold
                - error
                default: hold
                description: What a write does when the host disk is full.
              isolation:
                type: string
                maxLength: 1024
                enum:
                - microvm
                - process
                description: "Where the component runs: in a microVM unless this says otherwise."
              recovery:
                type: object
                properties:
                  hangBudget:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 25ms
                    description: Processor time that the component may use without answering.
                  stuckAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 1s
                    description: How long the tender may go without a heartbeat.
                  rejuvenateAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 24h
                    description: Restore the component at this age; 0s never does.
                  rejuvenateRequests:
                    type: integer
                    minimum: 0
                    description: Restore it after this many requests; 0 never does.
                  rejuvenateHeapPercent:
                    type: integer
                    minimum: 0
                    maximum: 100
                    default: 50
                    description: Restore it when this share of its heap is in use; 0 never does.
                  allowChaos:
                    type: boolean
                    description: Accept the injected faults that can damage data.
              socket:
                type: object
                properties:
                  path:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                  owner:
                    type: string
                    maxLength: 1024
                    description: USER or USER:GROUP, by name or number.
                  mode:
                    type: string
                    maxLength: 1024
                    default: "600"
                    description: In octal.
                required:
                - path
                description: For a VMM of the operator's own. No machine can use a volume that has one.
              format:
                type: string
                maxLength: 1024
                enum:
                - raw
                - qcow2
                description: >-
                  Without one it is raw, or qcow2 with a source. A hostPath that does not look
                  raw needs one.
              engine:
                type: string
                maxLength: 1024
                enum:
                - qemu-storage-daemon
                - spdk
                description: >-
                  A stock daemon that serves it, in a Linux VM or under process isolation on the
                  host.
              vmm:
                type: string
                maxLength: 1024
                enum:
                - qemu
                - cloud-hypervisor
                - firecracker
                description: "What runs the engine's VM: QEMU unless this says otherwise."
              domain:
                type: object
                properties:
                  image:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: >-
                      From `bulkhead image build`. Without one, where that puts it for the daemon's
                      user.
                  memory:
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                    description: Of the VM. Without it 256Mi, or 512Mi for spdk.
                  keep:
                    type: string
                    maxLength: 1024
                    enum:
                    - nothing
                    - kernel
                    - daemon
                    - spare
                    default: spare
                    description: "How far the next domain gets before it is needed: not at all, to a snapshot, or to a running spare."
                  deadline:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 3s
                    description: How long the engine may leave a request unanswered while it waits for no disk.
              source:
                type: object
                properties:
                  image:
                    type: string
                    maxLength: 1024
                  snapshot:
                    type: string
                    maxLength: 1024
                  backup:
                    type: string
                    maxLength: 1024
                  volume:
                    type: string
                    maxLength: 1024
                    description: >-
                      Which volume of a machine's backup. Without it, the only one, or the one of the
                      same name.
                description: >-
                  What it begins as. It is a thin clone of an image or a snapshot, which stays
                  until the volume is flattened or deleted. A backup stays until all of it has been
                  restored.
              backing:
                type: array
                items:
                  type: object
                  properties:
                    path:
                      type: string
                      maxLength: 1024
                      pattern: ^/
                    format:
                      type: string
                      maxLength: 1024
                      enum:
                      - raw
                      - qcow2
                      - luks
                  required:
                  - path
                  - format
                maxItems: 15
                description: "For a hostPath in qcow2: the files beneath it, the nearest first. No other is opened."
              encryption:
                type: object
                properties:
                  keyFile:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: >-
                      Every byte of it is the passphrase. It is read each time that the backend
                      starts.
                required:
                - keyFile
              limits:
                type: object
                properties:
                  iops:
                    type: integer
                    minimum: 0
                    maximum: 4294967295
                    description: Requests a second.
                  bandwidth:
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                    description: Bytes a second.
              scheduling:
                type: object
                properties:
                  cgroup:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: The directory of a cgroup that you have made.
                  cpus:
                    type: string
                    maxLength: 1024
                    description: The processors that they may use, such as 2-3,8.
                  pollLimit:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    description: "How long the tender and the component poll for more work, and up to five times that while the host is slow to serve it: 200us unless this says otherwise. 0s never polls."
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: shares.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Namespaced
  names:
    kind: Share
    plural: shares
    singular: share
    shortNames:
    - fs
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: SIZE
      jsonPath: .spec.size
      type: string
      priority: 0
    - name: MACHINES
      jsonPath: .status.machines
      type: string
      priority: 0
    - name: HELD
      jsonPath: .status.held
      type: string
      priority: 1
    - name: CACHE
      jsonPath: .spec.cache
      type: string
      priority: 1
    - name: NODE
      jsonPath: .status.placement.node
      type: string
      priority: 0
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: >-
          A directory that machines mount over virtio-fs, served by a component of its
          own.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              hostPath:
                type: string
                maxLength: 1024
                pattern: ^/
                description: >-
                  A directory of the operator's, which is never deleted. Without one, Bulkhead
                  makes a directory, and deletes it with the share.
              readOnly:
                type: boolean
              cache:
                type: string
                maxLength: 1024
                enum:
                - shared
                - never
                - auto
                - metadata
                - always
                default: shared
                description: >-
                  What a guest may keep. With any but shared and never, it may not see another's
                  writes at once. With shared and no hostPath, a machine keeps as much as with auto
                  while no other is attached.
              allowPrivileged:
                type: boolean
                description: >-
                  Let a guest leave device nodes, set-id programs and file capabilities, which
                  work on the host too.
              translateUids:
                type: array
                items:
                  type: string
                  maxLength: 1024
                maxItems: 32
                description: >-
                  Rules such as map:GUEST:HOST:COUNT. An id that none covers is the same on the
                  host.
              translateGids:
                type: array
                items:
                  type: string
                  maxLength: 1024
                maxItems: 32
              isolation:
                type: string
                maxLength: 1024
                enum:
                - microvm
                - process
                description: "Where the component runs: in a microVM unless this says otherwise."
              recovery:
                type: object
                properties:
                  hangBudget:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 25ms
                    description: Processor time that the component may use without answering.
                  stuckAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 1s
                    description: How long the tender may go without a heartbeat.
                  rejuvenateAfter:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 24h
                    description: Restore the component at this age; 0s never does.
                  rejuvenateRequests:
                    type: integer
                    minimum: 0
                    description: Restore it after this many requests; 0 never does.
                  rejuvenateHeapPercent:
                    type: integer
                    minimum: 0
                    maximum: 100
                    default: 50
                    description: Restore it when this share of its heap is in use; 0 never does.
                  allowChaos:
                    type: boolean
                    description: Accept the injected faults that can damage data.
              engine:
                type: string
                maxLength: 1024
                enum:
                - virtiofsd
                description: "A stock daemon that serves it to one machine: on a volume in a Linux VM, or on a directory under process isolation."
              vmm:
                type: string
                maxLength: 1024
                enum:
                - qemu
                - cloud-hypervisor
                - firecracker
                description: "What runs the engine's VM: QEMU unless this says otherwise."
              domain:
                type: object
                properties:
                  image:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: >-
                      From `bulkhead image build`. Without one, where that puts it for the daemon's
                      user.
                  memory:
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                    description: Of the VM. Without it 256Mi, or 512Mi for spdk.
                  keep:
                    type: string
                    maxLength: 1024
                    enum:
                    - nothing
                    - kernel
                    - daemon
                    - spare
                    default: spare
                    description: "How far the next domain gets before it is needed: not at all, to a snapshot, or to a running spare."
                  deadline:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    default: 3s
                    description: How long the engine may leave a request unanswered while it waits for no disk.
              volume:
                type: string
                maxLength: 1024
                description: "In place of a directory: the volume that the engine's VM mounts. A blank one gets an ext4 filesystem."
              scheduling:
                type: object
                properties:
                  cgroup:
                    type: string
                    maxLength: 1024
                    pattern: ^/
                    description: The directory of a cgroup that you have made.
                  cpus:
                    type: string
                    maxLength: 1024
                    description: The processors that they may use, such as 2-3,8.
                  pollLimit:
                    type: string
                    pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                    description: "How long the tender and the component poll for more work, and up to five times that while the host is slow to serve it: 200us unless this says otherwise. 0s never polls."
              size:
                x-kubernetes-int-or-string: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                description: >-
                  The most that a directory of Bulkhead's may hold. Without one, what the
                  namespace's quota has left.
              locks:
                type: string
                maxLength: 1024
                enum:
                - host
                - guest
                description: "Who keeps file locks: the host unless this says otherwise. In a guest a signal can end a wait for one, but nobody else sees it, so the share then takes one machine."
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: machines.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Namespaced
  names:
    kind: Machine
    plural: machines
    singular: machine
    shortNames:
    - vm
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: VMM
      jsonPath: .spec.vmm
      type: string
      priority: 0
    - name: VCPUS
      jsonPath: .spec.vcpus
      type: string
      priority: 0
    - name: MEMORY
      jsonPath: .spec.memory
      type: string
      priority: 0
    - name: RESTARTS
      jsonPath: .status.restarts
      type: string
      priority: 0
    - name: IMAGE
      jsonPath: .spec.image
      type: string
      priority: 1
    - name: VOLUMES
      jsonPath: .spec.volumes
      type: string
      priority: 1
    - name: ADDRESSES
      jsonPath: .status.addresses
      type: string
      priority: 1
    - name: ACCELERATOR
      jsonPath: .status.accelerator
      type: string
      priority: 1
    - name: NODE
      jsonPath: .status.placement.node
      type: string
      priority: 0
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required: []
        description: A virtual machine.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              vmm:
                type: string
                maxLength: 1024
                enum:
                - qemu
                - cloud-hypervisor
                - firecracker
                default: qemu
              image:
                type: string
                maxLength: 1024
                description: >-
                  The Image whose kernel or firmware to boot. Without one, QEMU's BIOS boots the
                  first volume.
              vcpus:
                type: integer
                minimum: 1
                maximum: 64
                default: 1
              memory:
                x-kubernetes-int-or-string: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGT])?$
                default: 256Mi
                description: In whole mebibytes.
              volumes:
                type: array
                items:
                  type: string
                  maxLength: 1024
                maxItems: 16
                description: >-
                  Names of volumes, which the guest sees as vda, vdb and so on. A volume serves
                  one machine.
              cmdline:
                type: string
                maxLength: 1024
                description: Kernel arguments, in place of the image's. The serial console is set up anyway.
              restartPolicy:
                type: string
                maxLength: 1024
                enum:
                - Always
                - OnFailure
                - Never
                default: Always
                description: When to start the machine again after its VMM has exited.
              running:
                type: boolean
                default: true
                description: False stops the machine and keeps it declared.
              stopTimeout:
                type: string
                pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                default: 30s
                description: How long the guest has to shut down after its power button is pressed.
              interfaces:
                type: array
                items:
                  type: object
                  properties:
                    network:
                      type: string
                      maxLength: 1024
                    address:
                      type: string
                      maxLength: 1024
                      description: An address in the network's cidr. Without one, it gets the lowest that is free.
                    guestOffloads:
                      type: boolean
                      description: >-
                        False gives the guest only whole frames with their checksums, as XDP needs.
                        That takes QEMU.
                  required:
                  - network
                maxItems: 8
                description: The guest sees them in this order.
              mounts:
                type: array
                items:
                  type: object
                  properties:
                    share:
                      type: string
                      maxLength: 1024
                    tag:
                      type: string
                      maxLength: 1024
                      description: >-
                        Up to 36 letters, digits, dots, hyphens and underscores. Without one, the
                        share's name.
                  required:
                  - share
                maxItems: 4
                description: >-
                  A guest mounts each with `mount -t virtiofs TAG DIRECTORY`. Firecracker has no
                  such device.
              cloudInit:
                type: object
                properties:
                  sshAuthorizedKeys:
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                    maxItems: 16
                    description: Public keys for the image's default user.
                  userData:
                    type: string
                    maxLength: 16384
                    description: "Such as a #cloud-config document."
                  networkConfig:
                    type: string
                    maxLength: 16384
                    description: Without one, the first interface uses DHCP.
                description: >-
                  Given to the guest on a small disk after its volumes. cloud-init takes a change
                  for a new instance.
            default: {}
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schedules.bulkhead.dev
spec:
  group: bulkhead.dev
  scope: Namespaced
  names:
    kind: BackupSchedule
    plural: schedules
    singular: backupschedule
    shortNames:
    - schedule
    categories:
    - bulkhead
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: STATUS
      jsonPath: .status.phase
      type: string
      priority: 0
    - name: VOLUME
      jsonPath: .spec.volume
      type: string
      priority: 0
    - name: MACHINE
      jsonPath: .spec.machine
      type: string
      priority: 0
    - name: EVERY
      jsonPath: .spec.every
      type: string
      priority: 0
    - name: LAST
      jsonPath: .status.lastBackup
      type: string
      priority: 0
    - name: NEXT
      jsonPath: .status.nextTime
      type: string
      priority: 1
    - name: REPOSITORY
      jsonPath: .spec.repository
      type: string
      priority: 1
    - name: NODE
      jsonPath: .status.placement.node
      type: string
      priority: 0
    - name: AGE
      jsonPath: .metadata.creationTimestamp
      type: date
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        required:
        - spec
        description: Makes backups at intervals, and deletes its old ones. Deleting it deletes none.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
                pattern: ^[a-z0-9-]+$
          spec:
            type: object
            properties:
              repository:
                type: string
                maxLength: 1024
              volume:
                type: string
                maxLength: 1024
              machine:
                type: string
                maxLength: 1024
                description: "In place of a volume: all of this machine's."
              every:
                type: string
                pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                default: 24h
                description: >-
                  The first backup is made at once, and the others at multiples of this since
                  midnight UTC of 1 January 1970. A tenant's is at least 5m.
              offset:
                type: string
                pattern: ^(0|([0-9.]+ ?[a-zµ]+ ?)+)$
                description: Added to each of those times. With 3h, a daily backup is made at 03:00 UTC.
              keep:
                type: object
                properties:
                  last:
                    type: integer
                    minimum: 0
                    maximum: 1000
                    description: The newest so many.
                  daily:
                    type: integer
                    minimum: 0
                    maximum: 1000
                    description: >-
                      The newest of each of the last so many days, weeks and months that have one, in
                      UTC.
                  weekly:
                    type: integer
                    minimum: 0
                    maximum: 1000
                  monthly:
                    type: integer
                    minimum: 0
                    maximum: 1000
                description: Without it, the last 7.
              suspend:
                type: boolean
                description: Make and delete no backup for now.
            required:
            - repository
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
