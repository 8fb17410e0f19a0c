//! `examples/web`, on machines with systemd and Debian's nginx.

#![cfg(feature = "ec2")]

use saltern_ec2_standin::StandIn;

use crate::rig::{Project, node_image, static_minion};

#[test]
#[ignore = "needs root and Podman"]
fn the_web_tier_serves_a_page_over_tls_from_every_backend() {
    let stand_in = StandIn::start(0, Some(node_image())).unwrap();
    let project = Project::from_example("web");
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(["www.example.com".to_owned()])
        .unwrap()
        .self_signed(&key)
        .unwrap();
    project
        .saltern_with_input(
            &["secret", "set", "tls_key", "--role", "web.proxy"],
            &key.serialize_pem(),
        )
        .ok();
    project
        .saltern_with_input(
            &["secret", "set", "tls_certificate", "--role", "web.proxy"],
            &certificate.pem(),
        )
        .ok();
    project.saltern(&["set", "web.admins.ops.ssh_keys=[\"ssh-ed25519 AAAA ops\"]"]).ok();
    let project = crate::ec2::on_ec2(project, &stand_in, &static_minion());
    project.saltern(&["up", "--yes"]).ok();

    let on_proxy = |script: &str| {
        let cloud = stand_in.cloud();
        let proxy = cloud
            .instances
            .iter()
            .find(|instance| instance.tags["saltern:pool"] == "proxy")
            .unwrap();
        proxy.container.as_ref().unwrap().shell(script).unwrap()
    };
    let served_by = |wanted: &[&str]| {
        let get = "curl -sS --cacert /etc/nginx/tls/certificate.pem --resolve www.example.com:443:127.0.0.1 https://www.example.com/";
        let pages = on_proxy(&format!(
            "for try in $(seq 24); do {get}; done | grep -o 'backend-[0-9]*' | sort -u"
        ));
        pages.lines().eq(wanted.iter().copied())
    };
    crate::rig::wait_until("both backends serve", || served_by(&["backend-01", "backend-02"]));
    assert_eq!(
        on_proxy("stat -c '%a %U' /etc/nginx/tls/key.pem; cat ~ops/.ssh/authorized_keys"),
        "600 root\nssh-ed25519 AAAA ops\n"
    );
    project.saltern(&["plan", "--exit-code"]).ok();

    let nginx = on_proxy("systemctl show nginx -p MainPID");
    project.saltern(&["set", "pool.backend.count=1"]).ok();
    project.saltern(&["up", "--yes", "--allow-destroy"]).ok().says("service:nginx  reload");
    crate::rig::wait_until("one backend serves", || served_by(&["backend-01"]));
    assert_eq!(on_proxy("systemctl show nginx -p MainPID"), nginx);
}
