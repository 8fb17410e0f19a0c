#!/usr/bin/env bash
# Builds the statically linked minion that EC2 instances are given, puts it beside `saltern` as
# saltern-minion-ARCH, and prints its path. Usage: static-minion.sh [release|dev]
set -euo pipefail
cd "$(dirname "$0")/.."

profile=${1:-release}
folder=${profile/dev/debug}
target=$(rustc --print host-tuple)
target_dir=${CARGO_TARGET_DIR:-$PWD/target}

# With --target, the flag reaches neither build scripts nor macros.
RUSTFLAGS="-C target-feature=+crt-static -C strip=symbols" \
    cargo build --locked --profile "$profile" --target "$target" --package saltern-minion >&2
install -D "$target_dir/$target/$folder/saltern-minion" "$target_dir/$folder/saltern-minion-${target%%-*}"
echo "$target_dir/$folder/saltern-minion-${target%%-*}"
