//! Running programs as an ordinary user.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::target_dir;
use crate::{Host, rfx_binary};

/// The build may lie where only root can reach it, so nobody's programs see it here too.
const MOUNT_POINT: &str = "/mnt";

/// The name by which nobody's programs find `path`, if that is part of the build.
pub fn for_nobody(path: impl AsRef<Path>) -> PathBuf {
    let within = path.as_ref().strip_prefix(target_dir());
    within.map_or(path.as_ref().into(), |within| Path::new(MOUNT_POINT).join(within))
}

impl Host {
    /// As [`Self::command`], as the user nobody with `capabilities`, such as `-all` or `+net_raw`.
    pub fn as_nobody(&self, capabilities: &str, program: impl AsRef<OsStr>) -> Command {
        self.as_nobody_after("true", capabilities, program)
    }

    /// As [`Self::as_nobody`], once root has run the shell's `line` in the same namespaces.
    pub fn as_nobody_after(
        &self,
        line: &str,
        capabilities: &str,
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = self.command("unshare");
        let script = format!(r#"{line}; mount --bind "$0" {MOUNT_POINT}; exec "$@""#);
        command.args(["--uts", "sh", "-ec", &script]).arg(target_dir());
        command.args([
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "--pdeathsig=keep",
        ]);
        command.args(["--inh-caps", capabilities, "--ambient-caps", capabilities]);
        command.arg(for_nobody(program.as_ref())).current_dir("/");
        command.env("HOME", "/nonexistent").env("RFX_RECORDS", "off");
        command
    }

    /// As [`Self::rfx`], as the user nobody with no capability.
    pub fn rfx_as_nobody(&self, flags: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = self.as_nobody("-all", rfx_binary());
        command.arg("run").args(flags).arg("--").arg(for_nobody(program.as_ref()));
        command
    }
}
