# shellcheck shell=bash
# Shared by the scripts. It moves to the project's root, and defines `bin` once `build` has run.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# need COMMAND:DEBIAN-PACKAGE ...: installs the packages of the commands that are missing.
need() {
    local tool missing=()
    for tool in "$@"; do
        command -v "${tool%%:*}" >/dev/null || missing+=("${tool##*:}")
    done
    ((${#missing[@]})) || return 0
    [[ $EUID == 0 ]] || fail "install these first: ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
}

build() {
    cargo build --release --locked --quiet
    # shellcheck disable=SC2034
    bin=$PWD/target/release/uringlog
}

# build_interop LINE: compiles interop/ against RocketMQ v4 or v5.
build_interop() {
    need javac:default-jdk-headless mvn:maven
    mvn -B -q -f interop/pom.xml -P "$1" compile dependency:build-classpath >&2
}

# run_interop LINE HOME CLASS ARGUMENT...: RocketMQ writes its logs under HOME.
run_interop() {
    local built=$PWD/target/interop/$1
    LC_ALL=C.UTF-8 java -Duser.home="$2" -XX:MaxDirectMemorySize=8g \
        --add-opens java.base/java.nio=ALL-UNNAMED --add-opens java.base/sun.nio.ch=ALL-UNNAMED \
        --add-opens java.base/jdk.internal.ref=ALL-UNNAMED \
        -cp "$built/classes:$(<"$built/classpath")" "uringlog.interop.$3" "${@:4}"
}

# make_filesystem KIND IMAGE SIZE: a new ext4 (with a journal) or XFS in a sparse file.
make_filesystem() {
    need mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs
    rm -f "$2"
    truncate -s "$3" "$2"
    case $1 in
    ext4) mkfs.ext4 -q -m 0 -b 4096 -O has_journal -E lazy_itable_init=0,lazy_journal_init=0 "$2" ;;
    xfs) mkfs.xfs -q "$2" ;;
    esac
}
