//! From the packages to a master that a team shares, its upgrade, and its move.

use std::path::Path;
use std::process::Command;

use saltern_ec2_standin::podman::{Container, Network};

use crate::rig::{Ran, SALTERN, in_repository, node_image, run, wait_until};

struct Host(Container);

impl Host {
    fn run(&self, script: &str) -> Ran {
        self.0.run(&["sh", "-ec", &format!("mkdir -p /shop; cd /shop; export SALTERN_PASSPHRASE='a long passphrase'; {script}")]).unwrap().into()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.run(script).ok().stdout
    }

    fn wait_until(&self, script: &str) {
        wait_until(script, || self.run(script).code == Some(0));
    }
}

const STATE: &str = r#"
[file."/etc/token"]
content = "{{secrets.token}}"
[service.app]
command = ["sleep", "1000"]
"#;

#[test]
#[ignore = "needs root, Podman and rpmbuild"]
fn a_packaged_master_is_shared_over_ssh_upgrades_its_minion_and_moves_by_backup() {
    let built = Path::new(SALTERN).with_file_name("");
    let packages = run(Command::new(in_repository("packaging/build.sh")).arg(built)).ok().stdout;
    let network = Network::create(node_image()).unwrap();
    let mount = format!("--volume={}:/packages:ro", packages.trim());
    let boot = |name: &str, number, package: &str| {
        let host =
            Host(network.boot(name, network.address(number), b"#!/bin/sh\n", &[&mount]).unwrap());
        host.sh(&format!("cloud-init status --wait; dpkg -i /packages/{package}_*.deb"));
        host
    };
    let [old, new, laptop, web] = [
        ("old", 10, "saltern"),
        ("new", 11, "saltern"),
        ("laptop", 12, "saltern"),
        ("web", 13, "saltern-minion"),
    ]
    .map(|(name, number, package)| boot(name, number, package));
    let [old_address, new_address] = [10, 11].map(|number| network.address(number));
    let key = laptop.sh("ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; echo 'StrictHostKeyChecking accept-new' > ~/.ssh/config; cat ~/.ssh/*.pub");
    for master in [&old, &new] {
        master.sh(
            "ssh-keygen -A; systemctl start ssh; useradd -m -G saltern member; useradd -m outsider",
        );
        master.sh(&format!("for home in /home/member /home/outsider; do mkdir $home/.ssh; echo '{}' > $home/.ssh/authorized_keys; done", key.trim()));
    }
    old.sh(
        "echo SALTERN_LOG_FORMAT=json > /etc/saltern/shop.env; systemctl enable --now saltern@shop",
    );
    old.wait_until("curl -fs http://127.0.0.1:9510/health");
    assert_eq!(old.sh("ps -o user= -C saltern; ls /usr/share/man/man1/saltern-up.1.gz /usr/share/fish/*/saltern.fish | wc -l"), "saltern\n2\n");

    laptop.sh(&format!("mkdir states; printf 'name = \"shop\"\\n[[assign]]\\ntarget = \"*\"\\nroles = [\"app\"]\\n' > cluster.toml; echo '{STATE}' > states/app.toml"));
    laptop.sh(&format!("printf '[master]\\naddress = \"{old_address}:4510\"\\nremote = \"ssh://outsider@{old_address}\"\\n' >> cluster.toml"));
    laptop.run("saltern status").exits(1).says("are you in its group?");
    laptop.sh("sed -i s/outsider/member/ cluster.toml; echo hush-hush | saltern secret set token --role app");
    let commit = laptop.sh("git init -q; git add .; git -c user.name=t -c user.email=t commit -qm t; git rev-parse --short=12 HEAD");
    web.sh(&laptop.sh("saltern up --yes >&2; saltern token create --id web"));
    laptop.wait_until("saltern ping web");
    laptop
        .run("saltern apply && saltern job list")
        .ok()
        .says(&format!("member at {}", commit.trim()));
    laptop.run("saltern master").exits(2).says("ssh://member");
    assert_eq!(
        (web.sh("cat /etc/token"), laptop.sh("ls -A")),
        ("hush-hush".to_owned(), ".git\ncluster.toml\nsecrets.toml\nstates\n".to_owned())
    );
    old.run("curl -fs http://127.0.0.1:9510/metrics").says("saltern_nodes{status=\"healthy\"} 1");
    old.run("journalctl -u saltern@shop -o cat").says("\"node\":\"web\",\"event\":\"joined\"");

    let (service, running) = (web.sh("pgrep -x sleep"), || {
        web.sh("sha256sum < /proc/$(systemctl show --value -p MainPID saltern-minion)/exe")
    });
    let next =
        laptop.sh("(cat /usr/bin/saltern-minion-*; echo next) > /tmp/next; sha256sum < /tmp/next");
    laptop.sh("saltern upgrade web --minion /tmp/next");
    assert_eq!(running(), next);
    laptop
        .run("saltern upgrade web --minion /bin/true")
        .exits(1)
        .says("it has gone back to its old minion");
    assert_eq!(running(), next);
    laptop.sh("saltern upgrade web");
    assert_ne!(running(), next);
    assert_eq!(web.sh("systemctl restart saltern-minion; pgrep -x sleep"), service);
    web.run("saltern-minion --doctor").ok().says("its key is let in, as web");

    laptop.wait_until("saltern ping web");
    laptop.sh(&format!("saltern master addresses {old_address}:4510,{new_address}:4510; saltern backup /tmp/backup; ! grep -q 'PRIVATE KEY' /tmp/backup"));
    laptop.sh(&format!("scp -q /tmp/backup member@{new_address}:/tmp/backup; sed -i s/{old_address}/{new_address}/ cluster.toml"));
    new.sh("chown saltern /tmp/backup; install -d -o saltern -g saltern /var/lib/saltern/shop");
    new.sh("runuser -u saltern -- saltern -C /var/lib/saltern/shop restore /tmp/backup; systemctl start saltern@shop");
    laptop.wait_until("saltern ping web");
    laptop.run("saltern apply").ok().says("2 unchanged");
    old.wait_until("! systemctl is-active saltern@shop");
    old.run("saltern -C /var/lib/saltern/shop down --yes").exits(2).says("restored elsewhere");

    new.sh("dpkg --purge saltern; ! systemctl is-active saltern@shop && test -e /var/lib/saltern/shop/.saltern/ca/key.pem");
    web.sh("dpkg --remove saltern-minion; test -e /var/lib/saltern-minion/minion.key");
    // rpm knows nothing of what Debian has installed.
    new.sh("rpm --install --nodeps /packages/*.rpm; rpm --verify --nodeps saltern saltern-minion");
    new.run("saltern init && saltern up --yes && saltern down --yes").ok().says("3 nodes healthy");
    new.run(
        "mkdir /bare; cp /usr/bin/saltern-minion /bare; chroot /bare /saltern-minion --version",
    )
    .ok()
    .says("saltern-minion");
    new.run("tar tf /packages/*.tar.gz").says("usr/lib/systemd/system/saltern@.service");
}
