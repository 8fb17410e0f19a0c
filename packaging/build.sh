#!/usr/bin/env bash
# Builds a deb and an rpm each for the master and the minion, and a tarball of both, and prints the
# folder that has them. Needs dpkg-deb and rpmbuild. `build.sh FOLDER` packs the programs that are
# built there already, such as target/debug, and spends little time on compression.
set -euo pipefail
built=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."

level=1
if [ -z "$built" ]; then
    cargo build --locked --release --package saltern >&2
    built=$(dirname "$(packaging/static-minion.sh)") level=6
fi
minion=$built/saltern-minion-$(uname -m)
out=$built/packages
version=$("$built/saltern" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
rm -rf "$out" && mkdir -p "$out" "$work/man"

# put PACKAGE MODE FILE PATH
put() { install -D -m "$2" "$3" "$work/$1$4"; }
"$built/saltern" manual "$work/man"
gzip -9n "$work"/man/*

put saltern 755 "$built/saltern" /usr/bin/saltern
strip "$work/saltern/usr/bin/saltern"
# The minion of another processor is taken along if it has been put there.
for each in "$built"/saltern-minion-{x86_64,aarch64}; do
    [ ! -e "$each" ] || put saltern 755 "$each" "/usr/bin/${each##*/}"
done
put saltern 644 packaging/saltern@.service /usr/lib/systemd/system/saltern@.service
put saltern 644 packaging/60-saltern.conf /usr/lib/sysctl.d/60-saltern.conf
put saltern 600 packaging/master.env /etc/saltern/master.env
for place in bash:bash-completion/completions/saltern zsh:zsh/site-functions/_saltern \
    zsh:zsh/vendor-completions/_saltern fish:fish/vendor_completions.d/saltern.fish; do
    "$built/saltern" completions "${place%:*}" >"$work/completions"
    put saltern 644 "$work/completions" "/usr/share/${place#*:}"
done
for page in "$work"/man/*; do
    [[ $page = */saltern-minion.1.gz ]] && owner=saltern-minion || owner=saltern
    put "$owner" 644 "$page" "/usr/share/man/man1/${page##*/}"
done
for page in docs/*; do put saltern 644 "$page" "/usr/share/doc/saltern/${page##*/}"; done

put saltern-minion 755 "$minion" /usr/bin/saltern-minion
put saltern-minion 644 packaging/saltern-minion.service /usr/lib/systemd/system/saltern-minion.service
put saltern-minion 600 packaging/minion.toml /etc/saltern/minion.toml

# package NAME SUMMARY DEBIAN_DEPENDS UNITS SETUP. Removing one stops its units, and keeps keys and data.
package() {
    local name=$1 root=$work/$1 settings
    put "$name" 644 LICENSE "/usr/share/doc/$name/copyright"
    settings=$(cd "$root" && find etc -type f -printf '/%p\n')
    local installed="$5
if [ -d /run/systemd/system ]; then systemctl daemon-reload && systemctl try-restart --no-block '$4' || true; fi"
    local removed="if [ -d /run/systemd/system ]; then systemctl stop '$4' || true; fi"

    cat >"$work/$name.spec" <<END
Name: $name
Version: $version
Release: 1
Summary: $2
License: Apache-2.0
%description
$2
%install
cp -a $root/. %{buildroot}
%post
$installed
%preun
if [ "\$1" = 0 ]; then $removed; fi
%files
%config(noreplace) $settings
$(cd "$root" && find usr -type f -printf '/%p\n')
END
    rpmbuild --quiet -bb --define "_topdir $work/rpm" --define "_rpmdir $out" --define '__os_install_post %{nil}' \
        --define '_build_id_links none' --define "_binary_payload w$level.gzdio" \
        --define '_build_name_fmt %%{NAME}-%%{VERSION}.%%{ARCH}.rpm' "$work/$name.spec" >&2

    mkdir -p "$work/all" "$root/DEBIAN" && cp -a "$root/etc" "$root/usr" "$work/all"
    printf '%s\n' "Package: $name" "Version: $version" "Architecture: $(dpkg --print-architecture)" \
        "Maintainer: Saltern" "Section: admin" "Priority: optional" ${3:+"Depends: $3"} "Description: $2" >"$root/DEBIAN/control"
    echo "$settings" >"$root/DEBIAN/conffiles"
    printf '#!/bin/sh\nset -e\n%s\n' "$installed" >"$root/DEBIAN/postinst"
    printf '#!/bin/sh\nset -e\n%s\n' "if [ \"\$1\" = remove ]; then $removed; fi" >"$root/DEBIAN/prerm"
    chmod 755 "$root"/DEBIAN/p*
    dpkg-deb --root-owner-group -Zgzip "-z$level" --build "$root" "$out" >&2
}

glibc=$(objdump -T "$built/saltern" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)
package saltern "Makes machines, configures them, and keeps them that way" "libc6 (>= ${glibc#*_}), libgcc-s1, passwd" 'saltern@*' \
    'getent passwd saltern >/dev/null || useradd --system --user-group --home-dir /var/lib/saltern --shell /sbin/nologin saltern
if [ -d /run/systemd/system ]; then systemctl restart systemd-sysctl.service 2>/dev/null || true; fi'
package saltern-minion "Saltern's agent" "" saltern-minion.service :
tar --create --owner=0 --group=0 --directory "$work/all" etc usr | gzip "-$level" >"$out/saltern-$version-$(uname -m).tar.gz"
echo "$out"
