#!/bin/bash
# Stands in for DC/OS's installer, by its documented flags, outputs and exit codes. A test sets the version.
set -euo pipefail
version=@VERSION@

systemctl is-active --quiet docker || { echo "docker should be installed and running. Aborting." && exit 1; }
settings=$(python3 - <<'END'
import ipaddress, sys, yaml

config = yaml.safe_load(open("genconf/config.yaml"))
masters = config.get("master_list", [])
errors = {key: "Must set it" for key in ("bootstrap_url", "cluster_name", "master_discovery") if key not in config}
if config.get("bootstrap_url", "").endswith("/"):
    errors["bootstrap_url"] = "Must not end in a slash"
if len({ipaddress.IPv4Address(it) for it in masters}) not in (1, 3, 5, 7, 9):
    errors["master_list"] = "Must have 1, 3, 5, 7 or 9 distinct addresses"
if not open("genconf/ip-detect").read().startswith("#!"):
    errors["ip_detect_contents"] = "Must start with a shebang"
if errors:
    sys.exit("\n".join(f"{key}: {message}" for key, message in errors.items()))
print(f"export URL={config['bootstrap_url']} MASTERS='{' '.join(masters)}'")
END
)
eval "$settings"

script() {
    printf '#!/bin/bash\n%s VERSION=%s\nexec bash /usr/local/lib/dcos-standin/node.sh %s "$@"\n' "$settings" "$version" "$1"
}
mkdir -p genconf/serve
cp genconf/ip-detect genconf/serve/
if [ "${1:-}" = --generate-node-upgrade-script ]; then
    place=upgrade/$RANDOM$RANDOM
    mkdir -p "genconf/serve/$place"
    script "upgrade $2" >"genconf/serve/$place/dcos_node_upgrade.sh"
    echo "Node upgrade script URL: $URL/$place/dcos_node_upgrade.sh"
else
    script install >genconf/serve/dcos_install.sh
fi
