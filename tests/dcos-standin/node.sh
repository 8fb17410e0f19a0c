#!/bin/bash
# What the stand-in's dcos_install.sh and dcos_node_upgrade.sh do. They set URL, MASTERS and VERSION.
set -euo pipefail
etc=/opt/mesosphere/etc
note() { echo "$(date +%s.%N) $(hostname) $*" >>/var/log/dcos-standin; }
fail() { echo "$*" >&2 && exit 1; }

case $1 in
install)
    [ ! -e $etc/dcos-version.json ] || fail "Found an existing DC/OS installation."
    [[ $2 =~ ^(master|slave|slave_public)$ ]] || fail "Invalid role $2"
    { getent group docker && getent group nogroup && systemctl is-active docker; } >/dev/null || fail "Preflight checks failed."
    address=$(curl -fsS "$URL/ip-detect" | sh)
    [[ $2 != master || " $MASTERS " = *" $address "* ]] || fail "$address is not in master_list"
    mkdir -p $etc /opt/mesosphere/bin /var/lib/mesos/slave/meta/slaves
    ln -s "agent-$address" /var/lib/mesos/slave/meta/slaves/latest
    echo "${MASTERS%% *} leader.mesos" >>/etc/hosts
    cat >/opt/mesosphere/bin/dcos-shell <<END
#!/bin/sh
[ "\$1 \$2 \$3" = "dcos-check-runner check node-poststart" ] && curl -fsS http://$address:8181/poststart
END
    chmod +x /opt/mesosphere/bin/dcos-shell
    systemd-run --quiet --unit dcos python3 /usr/local/lib/dcos-standin/daemon.py "$2" "$address" "$MASTERS"
    ;;
upgrade)
    grep -q "\"$2\"" $etc/dcos-version.json || fail "ERROR: Expecting to upgrade DC/OS from $2."
    systemctl restart dcos
    ;;
*) fail "unknown step" ;;
esac
note "$1 $VERSION"
echo "{\"version\": \"$VERSION\"}" >$etc/dcos-version.json
