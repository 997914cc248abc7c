# A machine with one disk. It boots the host's own kernel to the shell of its initramfs, where the
# disk is /dev/vda. On Ubuntu the two files are /boot/vmlinuz and /boot/initrd.img.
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
  stopTimeout: 5s
