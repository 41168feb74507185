# Sourced by tests/run and tests/old-kernel: installs what the tests need and the machine lacks, and puts it in PATH.
#
# Debian packages go through apt (and sudo, if not root), Python tools into target/venv, and the
# Kubernetes servers into ~/.cache/nftsvc, unless K8S_BIN names a folder that has them. cargo-deny,
# cargo-semver-checks, what compiles the eBPF programs and what the cluster stage runs go there too.

DEBIAN_PACKAGES=(
    build-essential ca-certificates conntrack containernetworking-plugins curl golang-go iproute2 iptables nftables
    python3-venv
)
PYTHON_TOOLS=(ruff==0.17.8 mypy==2.5.0)
KUBERNETES=(etcd kubernetes-server=1.34.3 kubernetes-node=1.34.3)
CLUSTER_TOOLS=(kubernetes-client=1.34.3 kubernetes-helm=4.2.0 coredns=1.8.4 buildah=1.43.0)
# buildah does not start without netavark.
CONTAINER_RUNTIME=(containerd runc containernetworking-plugins netavark)
CARGO_DENY=0.19.0
OLDEST_RUST=1.88.0
SEMVER_CHECKS=0.51.0
RATTLER=py-rattler==0.28.0

TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/nftsvc

fail() {
    echo "$0: $*" >&2
    exit 2
}

is_installed() {
    dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null | grep -x installed >/dev/null
}

apt_as_root() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" "$@"
}

install_debian_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get, so these must be there already: ${DEBIAN_PACKAGES[*]} libclang" >&2
        return
    fi
    local package missing=()
    for package in "${DEBIAN_PACKAGES[@]}"; do
        is_installed "$package" || missing+=("$package")
    done
    # Any version will do. It is for rustables, the oracle and peer in benches/.
    is_installed 'libclang1-*' && is_installed 'libclang-common-*-dev' || missing+=(libclang-dev)
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}"
    apt_as_root update
    apt_as_root install --yes --no-install-recommends "${missing[@]}"
}

install_rust_tools() {
    command -v cargo >/dev/null || fail "cargo is not in PATH: install Rust with rustup"
    cargo fmt --version &>/dev/null || rustup component add rustfmt
    cargo clippy --version &>/dev/null || rustup component add clippy
    cargo fetch --locked
    # The fuzz targets have a workspace of their own, which starts from the same versions.
    cp Cargo.lock fuzz/
    cargo fetch --manifest-path fuzz/Cargo.toml
}

pip_install() {
    [[ -x $TARGET/venv/bin/pip ]] || python3 -m venv "$TARGET/venv"
    "$TARGET/venv/bin/pip" install --quiet "$@"
}

# Debian does not package micromamba. rattler, conda's own library, is on PyPI and can fetch it.
install_micromamba() {
    pip_install "$RATTLER" && "$TARGET/venv/bin/python" - "$CACHE/micromamba" <<'PYTHON'
import asyncio, sys, rattler

async def main() -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=machine)
    await rattler.install(packages, sys.argv[1], show_progress=False)

asyncio.run(main())
PYTHON
}

# install_from_conda FOLDER PACKAGE...: the versions are in the folder's name, and the marker comes last, so a
# stale or partial copy is never used.
install_from_conda() {
    local home=$1 PATH=$PATH:$CACHE/micromamba/bin
    [[ ! -e $home/complete ]] || return 0
    echo "Installing ${*:2} into $home"
    command -v micromamba >/dev/null || install_micromamba || fail "cannot get micromamba, which installs ${*:2}: put it in PATH"
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$home" --override-channels --channel conda-forge "${@:2}"
    touch "$home/complete"
}

install_kubernetes() {
    local home=$CACHE/k8s-${KUBERNETES[-1]#*=}
    install_from_conda "$home" "${KUBERNETES[@]}"
    K8S_BIN=$home/bin
}

# Unpacked, because installing containerd would start it as a service of the machine.
unpack_container_runtime() {
    local home=$1 archive
    [[ ! -e $home/complete ]] || return 0
    echo "Unpacking ${CONTAINER_RUNTIME[*]} into $home"
    rm -rf "$home"
    mkdir -p "$home"
    apt_as_root update
    (cd "$home" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${CONTAINER_RUNTIME[@]}")
    for archive in "$home"/*.deb; do dpkg-deb --extract "$archive" "$home"; done
    rm "$home"/*.deb
    touch "$home/complete"
}

install_cluster_tools() {
    local versions
    printf -v versions -- '-%s' "${CLUSTER_TOOLS[@]#*=}"
    install_from_conda "$CACHE/cluster$versions" "${CLUSTER_TOOLS[@]}"
    export CLUSTER_BIN=$CACHE/cluster$versions/bin RUNTIME_ROOT=$CACHE/container-runtime
    unpack_container_runtime "$RUNTIME_ROOT"
}

install_cargo_deny() {
    install_from_conda "$CACHE/cargo-deny-$CARGO_DENY" "cargo-deny=$CARGO_DENY"
    PATH=$PATH:$CACHE/cargo-deny-$CARGO_DENY/bin
}

# Without the C compiler that conda-forge would bring along: the machine has one.
install_oldest_rust() {
    local home=$CACHE/rust-$OLDEST_RUST
    install_from_conda "$home" --no-deps "rust=$OLDEST_RUST" "rust-std-$(uname -m)-unknown-linux-gnu=$OLDEST_RUST"
    export OLDEST_RUST_BIN=$home/bin
}

# Neither Debian nor conda-forge has it, and it takes minutes to compile even without optimisation. So it compiles
# in the background, in the time that the stages leave idle, and keeps SEMVER_LOG locked until it is done.
install_semver_checks() {
    local home=$CACHE/cargo-semver-checks-$SEMVER_CHECKS
    export PATH=$home/bin:$PATH SEMVER_LOG=$home/install.log
    [[ ! -x $home/bin/cargo-semver-checks ]] || return 0
    echo "Installing cargo-semver-checks into $home, in the background"
    mkdir -p "$home"
    {
        flock 9
        CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
            nice -n 19 cargo install --locked --root "$home" "cargo-semver-checks@$SEMVER_CHECKS" &>"$SEMVER_LOG" &
    } 9>>"$SEMVER_LOG"
}

install_everything() {
    install_debian_packages
    install_rust_tools
    pip_install "${PYTHON_TOOLS[@]}"
    command -v cargo-deny >/dev/null || install_cargo_deny
    [[ -n ${K8S_BIN-} ]] || install_kubernetes
    K8S_BIN=$(realpath -m "$K8S_BIN")
    PATH=$PATH:$CACHE/micromamba/bin crates/nftsvc-bpf/programs/build --install
    for server in etcd kube-apiserver kube-proxy kubeadm; do
        [[ -x $K8S_BIN/$server ]] || fail "K8S_BIN is $K8S_BIN, which has no $server"
    done
    export K8S_BIN PATH=$TARGET/debug:$TARGET/venv/bin:$PATH:/usr/sbin:/sbin
}
