#!/usr/bin/env bash
# guest.sh COMMAND [ARGUMENT...] runs a command in an emulated machine that has a soft-RoCE device, and exits with
# its status. The guest boots Debian's kernel over this machine's files, read-only, and has no network but itself.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

for tool in qemu-system-x86_64 busybox cpio modprobe depmod rdma apt-get; do
  command -v "$tool" >/dev/null || {
    echo "The RDMA guest needs $tool, and Debian on x86-64. Install:" \
      "qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers" >&2
    exit 1
  }
done

modules=(virtio_pci 9pnet_virtio 9p dummy veth sch_tbf crc32_generic rdma_rxe)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gradwire/guest/$(cksum <<<"${modules[*]}" | cut -d' ' -f1)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Keeps the kernel, and the few modules that the guest loads, numbered in the order of their dependencies.
fetch_kernel() {
  local package release module count=100
  package=$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
  echo "Fetching ${package:?apt knows no linux-image-amd64; run apt-get update}"
  (cd "$work" && apt-get download -qq "$package")
  dpkg-deb --fsys-tarfile "$work"/*.deb | tar -x -C "$work" --wildcards \
    '*/vmlinuz*' '*/modules.*' '*/kernel/crypto/*' '*/kernel/lib/*' '*/kernel/net/*' '*/kernel/fs/*' \
    '*/drivers/virtio/*' '*/drivers/infiniband/*' '*/drivers/net/dummy.*' '*/drivers/net/veth.*'
  [[ -d $work/lib ]] || ln -s usr/lib "$work/lib"
  release=$(ls "$work/lib/modules")
  depmod -b "$work" "$release"
  mkdir -p "$work/kept/modules"
  modprobe -d "$work" -S "$release" --show-depends -a "${modules[@]}" |
    awk '$1 == "insmod" && !listed[$2]++ {print $2}' |
    while read -r module; do cp "$module" "$work/kept/modules/$((count++))-${module##*/}"; done
  cp "$work"/boot/vmlinuz-* "$work/kept/vmlinuz"
  mkdir -p "${cache%/*}"
  mv -T "$work/kept" "$cache"
}
[[ -d $cache ]] || fetch_kernel

mkdir -p "$work/initrd/host" "$work/result"
cp -r "$cache/modules" "$(command -v busybox)" "$work/initrd"
cat >"$work/initrd/init" <<'INIT'
#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /host/run
/busybox mount -t devtmpfs devtmpfs /host/dev
/busybox cp /busybox /main /host/run
exec /busybox switch_root /host /bin/bash /run/main
INIT
chmod +x "$work/initrd/init"
{
  printf 'export PATH=%q PYTHONPATH=%q HOME=/run TMPDIR=/run IN_RDMA_GUEST=1\n' "$PATH" "${PYTHONPATH:-}"
  cat <<'SETUP'
mkdir /dev/shm /run/result
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t 9p -o trans=virtio result /run/result
ln -s /proc/self/fd /dev/fd
ulimit -l unlimited
ip link set lo up
ip link add fabric type dummy
ip address add 192.0.2.1/24 dev fabric
ip link set fabric up
rdma link add rxe0 type rxe netdev fabric
SETUP
  printf 'cd %q && %s\n' "$PWD" "${*@Q}"
  echo 'echo $? >/run/result/status; /run/busybox poweroff -f'
} >"$work/initrd/main"
(cd "$work/initrd" && find . | cpio --quiet --create --format=newc >../initrd.cpio)

timeout --foreground 1200 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G \
  -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$cache/vmlinuz" -initrd "$work/initrd.cpio" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
  -virtfs local,mount_tag=host,path=/,readonly=on,security_model=none,multidevs=remap \
  -virtfs "local,mount_tag=result,path=$work/result,security_model=none" </dev/null
[[ -s $work/result/status ]] || { echo "The guest stopped before the command did." >&2; exit 1; }
exit "$(<"$work/result/status")"
