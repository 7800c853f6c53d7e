//! Captures as the usual compressors write them.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use crate::formats::save;
use crate::recorded::rxe;
use crate::{Report, inspect};

/// Returns `None` if the tool is not installed. gzip has to be.
fn compress(tool: &str, bytes: &[u8]) -> Option<Vec<u8>> {
    let plain = save(&format!("before-{tool}"), bytes);
    // The fastest level has the smallest blocks.
    let flags: &[_] = if tool == "lz4" { &["-c", "-B4"] } else { &["-c", "-1"] };
    match Command::new(tool).args(flags).arg(plain).output() {
        Err(error) if error.kind() == ErrorKind::NotFound && tool != "gzip" => None,
        output => Some(output.unwrap().stdout),
    }
}

#[test]
fn each_compression_is_read_whole_in_parts_and_up_to_its_damage() {
    let file = rxe("rc_write_long_ackreq");
    let (plain, expected) = (fs::read(&file).unwrap(), Report::of(&file));
    for tool in ["gzip", "zstd", "lz4", "xz", "bzip2"] {
        let Some(whole) = compress(tool, &plain) else { continue };
        let parts = [&plain[..999], &plain[999..]].map(|part| compress(tool, part).unwrap());
        for bytes in [&whole, &parts.concat()] {
            assert_eq!(Report::of(&save(tool, bytes)), expected, "{tool}");
        }

        let output = inspect().arg(save(tool, &whole[..whole.len() - 3])).output().unwrap();
        let (stdout, stderr) = (str::from_utf8(&output.stdout), str::from_utf8(&output.stderr));
        assert_eq!(output.status.code(), Some(3), "{tool}: {stderr:?}");
        assert!(stderr.unwrap().contains(&format!("its {tool} stream is")), "{stderr:?}");
        assert!(Report::parse(stdout.unwrap()).summary("roce") > 0, "{tool}");

        for at in (1..40).map(|step| step * whole.len() / 41) {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x55;
            let output = inspect().arg(save(tool, &damaged)).output().unwrap();
            let is_harmless = || Report::parse(str::from_utf8(&output.stdout).unwrap()) == expected;
            assert!(matches!(output.status.code(), Some(3 | 125)) || is_harmless(), "{tool} {at}");
        }
    }
}

#[test]
fn a_window_of_a_gibibyte_is_refused() {
    let file = save("wide", &[0x28, 0xb5, 0x2f, 0xfd, 0, 20 << 3, 1, 0, 0]);
    let output = inspect().arg(file).output().unwrap();
    assert!(str::from_utf8(&output.stderr).unwrap().contains("needs more than 128 MiB"));
}
