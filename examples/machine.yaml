# A machine with a disk and a share, on a network that has no way out. It boots the host's own kernel to
# the shell of its initramfs, where the disk is /dev/vda and `ipconfig -d all` gets an address in 10 s.
# A guest that has the module virtiofs mounts the share with `mount -t virtiofs work DIRECTORY`.
# On Ubuntu the two files are /boot/vmlinuz and /boot/initrd.img.
apiVersion: bulkhead.dev/v1alpha1
kind: Image
metadata:
  name: linux
spec:
  kernel: /vmlinuz
  initrd: /initrd.img
  cmdline: quiet
---
apiVersion: bulkhead.dev/v1alpha1
kind: Volume
metadata:
  name: data
  labels:
    app: web
spec:
  size: 1Gi
---
apiVersion: bulkhead.dev/v1alpha1
kind: Network
metadata:
  name: lan
spec:
  cidr: 10.88.0.0/24
---
apiVersion: bulkhead.dev/v1alpha1
kind: Share
metadata:
  name: work
---
apiVersion: bulkhead.dev/v1alpha1
kind: Machine
metadata:
  name: web
  labels:
    app: web
spec:
  vmm: qemu
  image: linux
  vcpus: 1
  memory: 512Mi
  volumes: [data]
  interfaces:
    - network: lan
  mounts:
    - share: work
  stopTimeout: 5s
