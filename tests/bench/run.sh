#!/usr/bin/env bash
# Installs Salt, CFEngine and Terraform, and times Saltern beside them. For Debian 12, as root, with
# Rust and micromamba. `run.sh ping tree` runs only those workloads, and `--alone` leaves the peers out.
set -euo pipefail
cd "$(dirname "$0")/../.."
peers=target/peers

command -v cf-agent >/dev/null || apt-get install --yes --no-install-recommends cfengine3
[ -e $peers/salt/bin/salt ] || { python3 -m venv $peers/salt && $peers/salt/bin/pip install --quiet salt; }
[ -e target/moto/bin/moto_server ] ||
    { python3 -m venv target/moto && target/moto/bin/pip install --quiet 'moto[ec2]==5.2.7' flask flask-cors; }
[ -e $peers/terraform/bin/terraform ] || micromamba create --quiet --yes --prefix "$PWD/$peers/terraform" \
    --override-channels --channel conda-forge terraform terraform-provider-aws
cargo build --locked --release --workspace
packaging/static-minion.sh >/dev/null

# Without their compiled files, the Python peers would look slower than they are.
unset PYTHONDONTWRITEBYTECODE
exec python3 -B tests/bench/main.py "$@"
