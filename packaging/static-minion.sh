#!/usr/bin/env bash
# Builds the statically linked minion that EC2 instances are given, puts it beside `saltern` as
# saltern-minion-ARCH, and prints its path. Usage: static-minion.sh [release|dev]
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-release} in
release) profile=minion beside=release ;;
dev) profile=dev beside=debug ;;
*) echo "usage: static-minion.sh [release|dev]" >&2 && exit 2 ;;
esac
target=$(rustc --print host-tuple)
target_dir=${CARGO_TARGET_DIR:-$PWD/target}
program=$target_dir/$beside/saltern-minion-${target%%-*}

# With --target, the flag reaches neither build scripts nor macros.
RUSTFLAGS="-C target-feature=+crt-static -C strip=symbols" \
    cargo build --locked --profile "$profile" --target "$target" --package saltern-minion >&2
install -D "$target_dir/$target/${profile/dev/debug}/saltern-minion" "$program"
echo "$program"
