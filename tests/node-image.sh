#!/usr/bin/env bash
# Makes the Debian image that the system tests' nodes boot, with systemd and cloud-init, and prints
# its name. Needs root, podman and mmdebstrap. The image is kept until this file changes.
set -euo pipefail
CONTAINERS_CONF=$(dirname "$0")/ec2-standin/containers.conf
export CONTAINERS_CONF

image="localhost/saltern-node:$(sha256sum <"$0" | cut -c1-12)"
if ! podman image exists "$image"; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    # cloud-init must never ask a metadata address.
    cat >"$work/90-seed.cfg" <<'END'
datasource_list: [NoCloud, None]
network: {config: disabled}
growpart: {mode: "off"}
resize_rootfs: false
ssh_genkeytypes: []
cloud_config_modules: []
END
    # Nodes have no network but the tests' own, so the packages that tests install come with them.
    cat >"$work/local-packages.sh" <<'END'
set -eu
mkdir -p /srv/debian
cd /srv/debian
apt-get install -qy --download-only -o Dir::Cache::archives=/srv/debian nginx-light
apt-ftparchive packages . >Packages
END
    # shellcheck disable=SC2016 # mmdebstrap gives its hooks the new root as $1
    mmdebstrap --quiet --variant=minbase \
        --aptopt='Acquire::Check-Valid-Until "false"' \
        --include=systemd,systemd-sysv,dbus,cloud-init,curl,iproute2,procps,git,e2fsprogs,cron \
        --include=apt-utils,gpg,gpg-agent,dnf,dnf-plugins-core,rpm,createrepo-c,openssh-server \
        --customize-hook="copy-in $work/90-seed.cfg /etc/cloud/cloud.cfg.d" \
        --customize-hook="chroot \"\$1\" sh <$work/local-packages.sh" \
        --customize-hook='echo "deb [trusted=yes] file:/srv/debian ./" >"$1/etc/apt/sources.list"' \
        --customize-hook='chroot "$1" systemctl mask apt-daily.timer apt-daily-upgrade.timer' \
        --customize-hook='chroot "$1" systemctl disable --quiet ssh.service' \
        --customize-hook='chroot "$1" systemctl mask networking.service systemd-sysctl.service' \
        bookworm "$work/root.tar" >&2
    podman import --quiet "$work/root.tar" "$image" >&2
fi
echo "$image"
