#!/usr/bin/env bash
# Builds Saltern, brings up a Presto coordinator and two workers on sandbox nodes, and runs a query.
# Usage: quickstart.sh [PROJECT-FOLDER]. With SALTERN set, that program is used and none is built.
set -euo pipefail

top=$(cd "$(dirname "$0")/.." && pwd)
project=${1:-quickstart}
step() { printf '\n==> %s\n' "$*"; }

if ! command -v python3 >/dev/null; then
    echo "error: Presto's launcher needs python3" >&2
    exit 1
fi
if [ -z "${SALTERN:-}" ]; then
    step "Building Saltern, without EC2"
    cargo build --manifest-path "$top/Cargo.toml" --locked --release --package saltern --no-default-features
    SALTERN=${CARGO_TARGET_DIR:-$top/target}/release/saltern
fi
saltern() { "$SALTERN" -C "$project" "$@"; }

if [ ! -e "$project/cluster.toml" ]; then
    # Three small servers on one machine start sooner with only the quick compiler.
    settings=('presto.jvm_options=["-XX:TieredStopAtLevel=1"]')
    if command -v micromamba >/dev/null; then
        step "Packing conda-forge's Presto and Java"
        packed=$("$top/scripts/presto-archives.sh")
        mapfile -t -O 1 settings <<<"$packed"
    else
        step "micromamba is not installed, so Presto comes from Maven Central (750 MB) and needs this machine's JDK 17"
    fi
    step "Writing the project in $project"
    saltern init presto >/dev/null
    saltern set "${settings[@]}"
fi

step "Bringing the cluster up"
saltern up --yes

query='SELECT count(*) FROM tpch.tiny.lineitem'
url=$(saltern output url)
step "$query"
"$top/scripts/presto-sql" "$url" "$query"

cat <<END

Presto is serving at $url. To go on:

  export PATH=$(printf %q "$(dirname "$SALTERN"):$top/scripts"):\$PATH
  cd $(printf %q "$project")
  presto-sql $url 'SELECT * FROM system.runtime.nodes'
  saltern run pool=worker -- uptime
  saltern set workers=3 && saltern up

To stop it and remove its nodes:

  $(printf '%q -C %q' "$SALTERN" "$project") down
END
