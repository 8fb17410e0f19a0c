#!/usr/bin/env bash
# Packs conda-forge's Presto 0.284 and its Java 8 into archives for the presto role, and prints the
# arguments for `saltern set` that select them, one to a line. Needs micromamba the first time.
set -euo pipefail

version=0.284
cache="${XDG_CACHE_HOME:-$HOME/.cache}/saltern/presto-$version"

if [ ! -d "$cache" ]; then
    mkdir -p "$(dirname "$cache")"
    work=$(mktemp -d "$cache.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    echo "Fetching Presto $version and Java 8 from conda-forge..." >&2
    micromamba create --quiet --yes --prefix "$work/env" --override-channels --channel conda-forge \
        "presto-server=$version" >&2
    mkdir "$work/packed"
    pack() {
        local name=$1 from=$2
        shift 2
        tar --create --directory "$from" --transform "s,^,$name/,S" --dereference "$@" |
            gzip --fast >"$work/packed/$name.tar.gz"
    }
    # Three connectors, of the forty that make the full release so large.
    pack presto "$work/env/opt/presto-server" bin lib plugin/{tpch,jmx,memory}
    pack java "$work/env" bin/java jre lib/{tools.jar,libjli.so}
    mv --no-target-directory "$work/packed" "$cache"
fi

sum() { sha256sum <"$cache/$1.tar.gz" | cut -d' ' -f1; }
cat <<END
presto.version="$version"
presto.archive=file://$cache/presto.tar.gz
presto.sha256=$(sum presto)
presto.java.version=8
presto.java.archive=file://$cache/java.tar.gz
presto.java.sha256=$(sum java)
END
