# Sourced by tests/run: builds the releases from git. What depends only on a release is kept in the cache:
#
#   source/   its files
#   nftsvc    its program
#   api/      what `describe_api` makes of it

RUSTDOC_JSON=$PWD/tests/promises/rustdoc-json

# Prints the folder of each release, oldest first. rustdoc's JSON changes with the compiler, so that is in the name.
release_homes() {
    local rust version commit
    rust=$(rustc --version | cut -d ' ' -f 2)
    grep '^[^#]' tests/promises/releases | while read -r version commit; do
        echo "$CACHE/releases/rust-$rust/$version-$commit"
    done
}

# It downloads the releases' dependencies, so it runs before the stages, which have no network.
install_releases() {
    local home commit
    for home in $(release_homes); do
        commit=${home##*-}
        if [[ ! -d $home/source ]]; then
            git cat-file -e "$commit^{commit}" 2>/dev/null ||
                fail "the released commit $commit is not in this clone: if it is shallow, run git fetch --unshallow"
            mkdir -p "$home/source.part"
            git archive "$commit" | tar --extract --touch --directory "$home/source.part"
            mv "$home/source.part" "$home/source"
        fi
        [[ -x $home/nftsvc && -d $home/api ]] || cargo fetch --locked --manifest-path "$home/source/Cargo.toml"
    done
}

# in_release HOME COMMAND...: runs it in a release's source, where cargo uses the dependencies that are compiled already.
#
# Cargo would take the release's crates for ours, which have the same names, and mix the two up. It keeps apart
# what goes through a workspace wrapper, even one that does nothing.
in_release() {
    (cd "$1/source" && RUSTC_WORKSPACE_WRAPPER=$(command -v env) CARGO_INCREMENTAL=0 "${@:2}")
}

# cargo_into FOLDER COMMAND FLAG...: only the results go to FOLDER, so that those in the target folder stay.
# An example brings in the tests' features, with which the dependencies were compiled.
cargo_into() {
    CARGO_BUILD_BUILD_DIR=$TARGET cargo "${@:2}" "${EVERYTHING[@]}" --example list --target-dir "$1"
}

# describe_api FOLDER: puts there rustdoc's JSON and cargo's metadata for the workspace in the current folder.
describe_api() {
    local work
    work=$(mktemp -d "$TARGET/describe.XXXXXX")
    RUSTDOC=$RUSTDOC_JSON cargo_into "$work" doc --lib --no-deps
    cargo metadata --format-version 1 --no-deps >"$work/doc/cargo-metadata.json"
    mv --no-target-directory "$work/doc" "$1"
    rm -r "$work"
}

describe_our_api() {
    OUR_API=$TARGET/api
    [[ -d $OUR_API ]] || describe_api "$OUR_API"
}

# Sets OUR_API and RELEASED_API. Each release has the API of those before it, so the last stands for all.
describe_apis() {
    local home
    home=$(release_homes | tail -n 1)
    RELEASED_API=$home/api
    describe_our_api
    [[ -d $RELEASED_API ]] || in_release "$home" describe_api "$RELEASED_API"
}

build_release() {
    [[ ! -x $1/nftsvc ]] || return 0
    in_release "$1" cargo_into "$TARGET/released" build --bin nftsvc
    strip -o "$1/nftsvc.part" "$TARGET/released/debug/nftsvc"
    mv "$1/nftsvc.part" "$1/nftsvc"
}
