# Sourced by tests/old-kernel: unpacks packages of any Debian release into the cache. Nothing is installed,
# and the machine's own package lists stay as they are.

MIRROR=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1)}
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

# debian RELEASE PROGRAM ARGUMENT...: runs apt-get or apt-cache as on an empty system of that release.
debian() {
    local state=$CACHE/debian/$1/apt
    local options=(
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o Dir::State::Lists="$state/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$state"
        -o APT::Architecture=amd64 -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -qq
    )
    # A list that is a day old may name versions that the mirror has dropped.
    if [[ -z $(find "$state/updated" -mtime -1 2>/dev/null) ]]; then
        [[ -n $MIRROR ]] || fail "apt knows no Debian mirror: set DEBIAN_MIRROR"
        mkdir -p "$state"/{lists,archives}/partial
        echo "deb [signed-by=$KEYRING] $MIRROR $1 main" >"$state/sources.list"
        apt-get "${options[@]}" --error-on=any update >&2
        touch "$state/updated"
    fi
    "$2" "${options[@]}" "${@:3}"
}

# unpack RELEASE FOLDER PACKAGE...: with all that they depend on, their C library included.
unpack() {
    local archives=$CACHE/debian/$1/apt/archives archive
    [[ ! -e $2/complete ]] || return 0
    echo "Unpacking ${*:3} of Debian $1 into $2"
    rm -rf "$2" "$archives"/*.deb
    debian "$1" apt-get install --download-only --yes --no-install-recommends "${@:3}" >/dev/null
    mkdir -p "$2"
    for archive in "$archives"/*.deb; do dpkg-deb --extract "$archive" "$2"; done
    rm "$archives"/*.deb
    # Up to Debian 12, some libraries are in /lib.
    [[ ! -d $2/lib ]] || cp -al "$2/lib" "$2/usr"
    touch "$2/complete"
}

# wrap FOLDER PROGRAM: writes FOLDER/run/NAME, which runs an unpacked program with the libraries beside it.
wrap() {
    local libraries=$1/usr/lib/x86_64-linux-gnu wrapper=$1/run/${2##*/}
    mkdir -p "$1/run"
    printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' \
        "$libraries/ld-linux-x86-64.so.2" "$libraries" "$1/$2" >"$wrapper"
    chmod +x "$wrapper"
}

# unpack_kernel RELEASE FOLDER: leaves vmlinuz, and lib/modules without the drivers of hardware.
unpack_kernel() {
    local package
    [[ ! -e $2/complete ]] || return 0
    package=$(debian "$1" apt-cache depends -q=0 linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
    echo "Unpacking $package of Debian $1 into $2"
    rm -rf "$2"
    mkdir -p "$2"
    (cd "$2" && debian "$1" apt-get download "$package")
    dpkg-deb --fsys-tarfile "$2"/*.deb | tar -x -C "$2" --transform 's,^\./usr/lib/,lib/,'
    rm "$2"/*.deb
    mv "$2"/boot/vmlinuz-* "$2/vmlinuz"
    local modules=("$2"/lib/modules/*)
    find "$modules"/kernel/{drivers,sound} -type f \
        ! -path '*/virtio/*' ! -name 'veth.*' ! -name 'dummy.*' ! -name 'tun.*' ! -name '*vlan.*' ! -name 'vxlan.*' -delete
    "$TOOLS/usr/bin/busybox" depmod -b "$2" "${modules##*/}"
    touch "$2/complete"
}
