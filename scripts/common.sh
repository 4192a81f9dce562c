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

# build_interop PROFILE: compiles interop/ against RocketMQ's store (v4, v5), its client (net4, net5),
# or Chronicle Queue (chronicle). broker4 only fetches a 4.9 broker.
build_interop() {
    need javac:default-jdk-headless mvn:maven
    mvn -B -q -f interop/pom.xml -P "$1" compile dependency:build-classpath >&2
}

classpath() {
    echo "$PWD/target/interop/$1/classes:$(<"target/interop/$1/classpath")"
}

# java_line PROFILE HOME ARGUMENT...: sets the array `java` to a command. RocketMQ's logs and temporary files go under HOME.
java_line() {
    mkdir -p "$2"
    java=(env LC_ALL=C.UTF-8 java -Duser.home="$2" -Djava.io.tmpdir="$2" -XX:MaxDirectMemorySize=8g
        --add-opens java.base/java.nio=ALL-UNNAMED --add-opens java.base/sun.nio.ch=ALL-UNNAMED
        --add-opens java.base/jdk.internal.ref=ALL-UNNAMED -cp "$(classpath "$1")" "${@:3}")
}

# run_interop PROFILE HOME CLASS ARGUMENT...
run_interop() {
    java_line "$1" "$2" "uringlog.interop.$3" "${@:4}"
    "${java[@]}"
}

# on_loopback_only COMMAND...: runs it in a network of its own. A broker listens for replicas on every address.
on_loopback_only() {
    need ip:iproute2
    unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

# need_disk GIB DIRECTORY
need_disk() {
    (($(df --output=avail -BG "$2" | tail -1 | tr -dc 0-9) >= $1)) || fail "it needs $1 GiB of free disk"
}

# make_filesystem KIND IMAGE SIZE: a new ext4 (with a journal), XFS or btrfs in a sparse file.
make_filesystem() {
    need mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs
    rm -f "$2"
    truncate -s "$3" "$2"
    case $1 in
    ext4) mkfs.ext4 -q -m 0 -b 4096 -O has_journal -E lazy_itable_init=0,lazy_journal_init=0 "$2" ;;
    xfs) mkfs.xfs -q "$2" ;;
    btrfs) mkfs.btrfs -q "$2" >/dev/null ;;
    esac
}
