//! Every experiment that `rfx demo --help` lists runs, and shows both its fault and its cure.

use std::fs;
use std::process::Command;

use rfx_interop::{Host, Run, librfx, rfx_binary, scratch_dir};

fn experiments() -> Vec<String> {
    let help = Command::new(rfx_binary()).args(["demo", "--help"]).run().stdout;
    let names = help.lines().filter_map(|line| line.trim().strip_prefix("- ")?.split_once(':'));
    names.map(|(name, _)| name.to_owned()).collect()
}

/// Each fails by itself if a run does not show what it says. `DEMO=NAME` runs only that one.
#[test]
fn each_experiment_runs_from_an_installed_copy() {
    let (host, directory) = (Host::new(1), scratch_dir("demos"));
    Command::new("cp").args([rfx_binary(), librfx()]).arg(&directory).run();
    let temporary = scratch_dir("demos-tmp");

    let mut names = experiments();
    assert_eq!(names.remove(0), "tour", "which has a test of its own");
    if let Ok(only) = std::env::var("DEMO") {
        names = vec![only];
    }
    for name in names {
        let mut demo = host.command(directory.join("rfx"));
        let output = demo.args(["demo", &name]).current_dir("/").env("TMPDIR", &temporary).run();
        println!("{}", output.stdout);
        assert!(output.stderr.is_empty() && !output.stdout.contains('\x1b'), "{output}");
        let (without, with) = (output.stdout.find("\nWithout "), output.stdout.rfind("\nWith "));
        assert!(without.is_some() && without < with, "{output}");
        assert_eq!(host.ip("-o link show").lines().count(), 1, "{name} left an interface");
        assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "{name} left a file");
    }
}
