//! tgt's iSER target, serving one disk on rfx.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use crate::{CounterFile, Counters, Host, Process, Run, Unpacked, wait_until};

/// A running target, whose disk is LUN 1.
#[derive(Debug)]
pub struct IserTarget<'a> {
    host: &'a Host,
    tgt: Unpacked,
    daemon: Process,
    directory: PathBuf,
    counters: CounterFile,
}

impl<'a> IserTarget<'a> {
    /// The target's name.
    pub const NAME: &'static str = "iqn.2014-08.org.example:rfx";
    /// The name of the only initiator that it admits.
    pub const INITIATOR: &'static str = "iqn.2014-08.org.example:initiator";

    /// It runs as nobody, because as root tgtd changes a limit of the whole machine.
    pub fn start(host: &'a Host, disk: &[u8]) -> Self {
        let tgt = Unpacked::new(&["tgt"]);
        let directory = std::env::temp_dir().join(format!("rfx-test-tgt-{}", std::process::id()));
        let file = directory.join("disk");
        fs::create_dir_all(&directory).unwrap();
        fs::write(&file, disk).unwrap();
        for path in [&directory, &file] {
            std::os::unix::fs::chown(path, Some(65534), None).unwrap();
        }
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700)).unwrap();

        let counters = CounterFile::for_anyone("tgt");
        let mut daemon = host.rfx_as_nobody(&[], tgt.path("usr/sbin/tgtd"));
        daemon.args(["--foreground", "--iser", "pool_sz_mb=64"]);
        daemon.env("TGT_IPC_SOCKET", directory.join("socket")).env("RFX_COUNTERS", counters.path());
        let mut this = Self { host, tgt, daemon: daemon.start(), directory, counters };
        wait_until("tgtd answers", || {
            assert!(this.daemon.is_running(), "tgtd: {}", this.daemon.wait());
            this.admin("system --op show").start().wait().status.success()
        });
        this.admin("target --op new --tid 1 --targetname").arg(Self::NAME).run();
        this.admin("logicalunit --op new --tid 1 --lun 1 --backing-store").arg(file).run();
        this.admin("target --op bind --tid 1 --initiator-address ALL").run();
        this.admin("target --op bind --tid 1 --initiator-name").arg(Self::INITIATOR).run();
        this
    }

    /// What tgtd has printed.
    pub fn log(&self) -> String {
        self.daemon.stderr()
    }

    /// Ends it in good order, and returns what is on its disk and what it has counted.
    pub fn stop(mut self) -> (Vec<u8>, Counters) {
        wait_until("its sessions have ended", || {
            self.admin("target --op delete --tid 1").start().wait().status.success()
        });
        self.admin("system --op delete").run();
        self.daemon.succeed();
        let disk = fs::read(self.directory.join("disk")).unwrap();
        fs::remove_dir_all(&self.directory).unwrap();
        (disk, self.counters.totals())
    }

    fn admin(&self, mode: &str) -> Command {
        let mut command = self.host.as_nobody("-all", self.tgt.path("usr/sbin/tgtadm"));
        command.env("TGT_IPC_SOCKET", self.directory.join("socket"));
        command.args(["--lld", "iser", "--mode"]).args(mode.split(' '));
        command
    }
}
