//! Archives.

use std::io::Write;

use crate::rig::{Local, fingerprint_of, tar_gz};

const STATE: &str = "[archive.\"@/app\"]\nsource = \"app.bin\"\nstrip_components = 1\n";

#[test]
fn every_format_is_known_by_its_content() {
    let mut tar = Vec::new();
    std::io::copy(&mut flate2::read::GzDecoder::new(&tar_gz(&[("top/a/f", "text")])[..]), &mut tar)
        .unwrap();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("top/a/f", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(b"text").unwrap();
    let packed = [
        tar_gz(&[("top/a/f", "text")]),
        liblzma::encode_all(&tar[..], 1).unwrap(),
        zstd::encode_all(&tar[..], 1).unwrap(),
    ];
    for archive in packed.into_iter().chain([zip.finish().unwrap().into_inner(), tar]) {
        let local = Local::new(STATE);
        local.0.write("app.bin", archive);
        local.apply(&[]).ok();
        assert_eq!(local.read("app/a/f"), "text");
    }
}

#[test]
fn a_changed_archive_is_unpacked_and_takes_away_only_the_old_ones_files() {
    let local = Local::new(&format!("{STATE}[file.\"@/app/conf\"]\ncontent = \"ours\"\n"));
    local.0.write(
        "app.bin",
        tar_gz(&[("v1/lib/old.jar", ""), ("v1/bin/run", "1"), ("v1/conf", "theirs")]),
    );
    local.apply(&[]).ok();
    local.0.write("out/app/bin/data", "the program's own");
    assert_eq!(local.applied(0, "changed"), [""; 0]);
    local.0.write("app.bin", tar_gz(&[("v2/bin/run", "2"), ("v2/conf", "theirs")]));
    assert_eq!(local.applied(0, "changed"), ["archive:@/app"]);
    assert_eq!(
        ["bin/run", "bin/data", "conf"].map(|name| local.read(&format!("app/{name}"))),
        ["2", "the program's own", "ours"]
    );
    assert!(!local.out("app/lib").exists());
}

#[test]
fn a_half_unpacked_archive_never_counts() {
    let local = Local::new(STATE);
    local.0.write("app.bin", tar_gz(&[("top/a", "1"), ("top/z", "1")]));
    local.apply(&[]).ok();
    let next = tar_gz(&[("top/a", "2"), ("top/m", "2"), ("top/z", "2")]);

    local.0.write("app.bin", &next[..next.len() - 4]);
    local.apply(&[]).exits(1).says("cannot unpack");
    assert_eq!(
        (local.read("app/a"), local.out("app").read_dir().unwrap().count()),
        ("1".to_owned(), 2)
    );

    // This stops it between its first file and its last.
    local.0.write("out/app/m/in-the-way", "");
    local.0.write("app.bin", &next);
    local.apply(&[]).exits(1);
    assert_eq!([local.read("app/a"), local.read("app/z")], ["2", "1"]);
    std::fs::remove_dir_all(local.out("app/m")).unwrap();
    assert_eq!(local.applied(0, "changed"), ["archive:@/app"]);
    assert_eq!(local.read("app/z"), "2");
}

#[test]
fn an_archive_cannot_write_outside_its_target() {
    let local = Local::new(&STATE.replace("= 1", "= 0"));
    local.0.write("outside/f", "as it was");
    let outside = local.0.path("outside").display().to_string();
    let (link, before) = (format!("-> {outside}"), fingerprint_of(&local.0.path("outside")));
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("../../outside/f", zip::write::SimpleFileOptions::default()).unwrap();
    let attempts = [
        (tar_gz(&[("../../outside/f", "x")]), 1),
        (zip.finish().unwrap().into_inner(), 1),
        (tar_gz(&[("way", &link), ("way/f", "x")]), 1),
        (tar_gz(&[(&format!("{outside}/f"), "x")]), 0),
        // One archive leaves a link, and the next has a folder of that name.
        (tar_gz(&[("way", &link)]), 0),
        (tar_gz(&[("way/f", "x")]), 0),
    ];
    for (archive, code) in attempts {
        local.0.write("app.bin", archive);
        local.apply(&[]).exits(code);
        assert_eq!(fingerprint_of(&local.0.path("outside")), before);
    }
}
