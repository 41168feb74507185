# Sourced by tests/old-kernel: the emulated machine.

# What the guest needs to mount its root.
BOOT_MODULES=(virtio_pci 9pnet_virtio 9p overlay)

# pack_initramfs FOLDER: packs the folder, with init and its modules, into FOLDER.cpio.
pack_initramfs() {
    local modules=("$KERNEL"/lib/modules/*) module file
    mkdir "$1/modules"
    cp "$TOOLS/usr/bin/busybox" tests/old-kernel.d/init "$1"
    # init looks for it below another root, out of which an absolute link would lead.
    realpath "$KERNEL/lib/modules" >"$1/modules/home"
    for module in "${BOOT_MODULES[@]}"; do with_dependencies "$modules" "/$module.ko"; done |
        awk '!seen[$0]++' | while read -r file; do
        cp "$modules/$file" "$1/modules"
        echo "${file##*/}"
    done >"$1/modules/order"
    (cd "$1" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$1.cpio"
}

# Prints a module's file after those that it needs, or nothing if it is built in.
with_dependencies() {
    local file needed
    awk -v name="$2" 'index($1, name) { sub(":", ""); print }' "$1/modules.dep" | while read -r file needed; do
        for needed in $needed; do with_dependencies "$1" "$needed"; done
        echo "$file"
    done
}

# boot COMMAND...: runs a command in the guest, in this folder, and returns its status.
boot() {
    local work status clock=()
    work=$(mktemp -d)
    trap "rm -rf ${work@Q}" EXIT
    mkdir "$work/root"
    {
        declare -p PATH HOME
        echo "cd ${PWD@Q} && ${*@Q} </dev/null 2>&1 | cat; exit \${PIPESTATUS[0]}"
    } >"$work/root/job"
    pack_initramfs "$work/root"
    # The guest's clock counts instructions, so no test times out because the host is slow or busy.
    # That rules out processors that really run at once.
    ((CPUS > 1)) || clock=(-icount shift=0)
    QEMU_MODULE_DIR=$TOOLS/usr/lib/x86_64-linux-gnu/qemu nice -n 10 "$TOOLS/run/qemu-system-x86_64" \
        -L "$TOOLS/usr/share/qemu" -L "$TOOLS/usr/share/seabios" \
        -nodefaults -no-user-config -no-reboot -display none -nic none \
        -accel tcg -cpu Nehalem -smp "$CPUS" -m 3G "${clock[@]}" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -serial stdio -serial "file:$work/status" \
        -kernel "$KERNEL/vmlinuz" -initrd "$work/root.cpio" \
        -append 'console=ttyS0 loglevel=4 panic=-1 oops=panic mitigations=off init_on_alloc=0 cryptomgr.notests' </dev/null
    status=$(tr -dc 0-9 <"$work/status")
    [[ -n $status ]] || fail "the guest stopped before the end"
    return "$status"
}
