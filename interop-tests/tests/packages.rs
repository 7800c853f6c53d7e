//! rfx as it is installed: from the .deb, by `make install`, and by `cargo install --git`.
//!
//! `make packages` makes the first and the last as the user, and then runs the tests for them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{Host, Pair, Process, Run, scratch_dir, workspace_dir};

/// A mount namespace in which changes to the system vanish, and the source tree is hidden.
struct System(Process);

impl System {
    /// Runs the shell command `install` in the source tree, with `$1` as `source`.
    fn with(install: &str, source: &Path) -> Self {
        let script = format!(
            "mount -t tmpfs none /mnt
             for d in usr etc var; do
                 mkdir /mnt/$d /mnt/$d.work
                 mount -t overlay none -o lowerdir=/$d,upperdir=/mnt/$d,workdir=/mnt/$d.work /$d
             done
             {install}
             mount -t tmpfs none \"$PWD\"
             echo ready; read -r _"
        );
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--propagation=private", "sh", "-ec", &script, "sh"]).arg(source);
        let mut holder = unshare.current_dir(workspace_dir()).start();
        holder.wait_for_line("ready");
        Self(holder)
    }

    /// A shell command, with none of the test's environment.
    fn sh(&self, host: &Host, script: &str) -> Command {
        let mut command = host.command("nsenter");
        command.args(["--mount", "--target", &self.0.id().to_string(), "sh", "-ec", script]);
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin");
        command
    }

    /// With `bind`, only this namespace's view changes.
    fn make_read_only(&self, host: &Host) {
        let script = "findmnt -rno TARGET | while read -r path; do
                          mount -o remount,bind,ro \"$path\" 2>&1 || true
                      done
                      for path in / /usr /var/tmp /tmp /run /dev/shm /mnt; do test ! -w $path; done";
        self.sh(host, script).run();
    }

    /// Runs a stock ping-pong over AF_XDP, each side behind the words `launcher`.
    #[track_caller]
    fn pingpong(&self, Pair { a, b }: &Pair, launcher: &str) {
        let devinfo = self.sh(a, &format!("exec {launcher} sh -c 'ibv_devinfo | cat'")).run();
        assert!(devinfo.stdout.contains("xdp link") && devinfo.stderr.is_empty(), "{devinfo}");
        let pingpong = format!("exec {launcher} ibv_rc_pingpong -g 1 -e -c -n 100");
        let mut server = self.sh(a, &pingpong).start();
        server.wait_for_port(18515);
        let client = self.sh(b, &format!("{pingpong} {}", a.ipv4())).run();
        assert!(client.stdout.contains("100 iters") && client.stderr.is_empty(), "{client}");
        server.succeed();
    }

    #[track_caller]
    fn demo_and_pingpong(&self, pair: &Pair) {
        let demo = self.sh(&pair.a, "rfx demo").env("HOME", "/mnt").run();
        assert!(demo.stdout.contains("usec/iter") && demo.stdout.contains("REM_OP_ERR"), "{demo}");
        self.pingpong(pair, "env HOME=/mnt rfx run --");
    }
}

/// `rfx run` as nobody, with what the example unit grants.
fn as_the_service() -> String {
    let unit = include_str!("../../packaging/examples/rfx-example.service");
    let setting = |name| unit.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let granted =
        setting("AmbientCapabilities=").replace("CAP_", ",+").replace(' ', "").to_lowercase();
    format!(
        "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs \
         --pdeathsig=keep --bounding-set=-all{granted} --inh-caps=-all{granted} \
         --ambient-caps=-all{granted} rfx run --link xdp --"
    )
}

/// The example pod's command, as root with only the capabilities that it adds.
fn as_the_pod() -> String {
    let pod = include_str!("../../packaging/examples/pod.yaml");
    let words: Vec<_> = pod.lines().filter_map(|line| line.strip_prefix("        - ")).collect();
    let added = pod.split_once("add: [").unwrap().1.split_once(']').unwrap().0;
    let added = added.to_lowercase().replace(", ", ",+");
    let runtime =
        format!("prlimit --memlock=8388608 setpriv --no-new-privs --bounding-set=-all,+{added}");
    format!("{runtime} {}", words.join(" "))
}

fn made(name: &str) -> PathBuf {
    let path = scratch_dir("packages").join(name);
    assert!(path.exists(), "{} is missing: run `make packages`", path.display());
    path
}

#[test]
#[ignore = "`make packages` runs it"]
fn from_the_deb() {
    let pair @ Pair { a, b } = &Pair::new();
    let system = System::with("dpkg --no-triggers -i \"$1\"/*.deb", &made("deb"));
    system.demo_and_pingpong(pair);

    let build =
        "cc /usr/share/doc/rfx/examples/commit.c -o /mnt/commit $(pkg-config --cflags --libs rfx)";
    system.sh(a, build).run();
    assert!(system.sh(a, "readelf -d /mnt/commit").run().stdout.contains("[librfx.so.1]"));
    let mut receiver = system.sh(a, "exec rfx run -- /mnt/commit").start();
    receiver.wait_for_port(18516);
    let sender = system.sh(b, "rfx run -- /mnt/commit 192.0.2.1").run();
    assert_eq!(sender.stdout, "2: success\n4: success\n7: remote operation error\n");
    receiver.succeed();

    let unit = system
        .sh(a, "systemd-analyze verify /usr/share/doc/rfx/examples/rfx-example.service")
        .run();
    assert!(!unit.stderr.contains("rfx"), "{unit}");
    let manual = system.sh(a, "man --warnings rfx-inspect").run();
    assert!(manual.stdout.contains("EXIT STATUS") && manual.stderr.is_empty(), "{manual}");
    let complete = ". /usr/share/bash-completion/completions/rfx; COMP_WORDS=(rfx doc); COMP_CWORD=1; \
                    _rfx rfx doc rfx; echo $COMPREPLY";
    assert_eq!(system.sh(a, &format!("bash -c '{complete}'")).run().stdout, "doctor\n");
    let notices = system.sh(a, "cat /usr/share/doc/rfx/copyright").run().stdout;
    assert!(
        ["rustix", "smoltcp", "Permission is hereby granted"]
            .iter()
            .all(|name| notices.contains(name))
    );

    system.make_read_only(a);
    system.pingpong(pair, &as_the_service());
    system.pingpong(pair, &as_the_pod());
}

#[test]
#[ignore = "`make packages` runs it"]
fn from_a_git_url() {
    let pair @ Pair { a, b: _ } = &Pair::new();
    let system = System::with("cp \"$1\"/bin/* /usr/local/bin", &made("cargo"));
    system.demo_and_pingpong(pair);
    let by_env = system
        .sh(a, "eval \"$(rfx env)\"; echo $LD_PRELOAD; ibv_devices")
        .env("HOME", "/mnt")
        .run();
    assert!(
        by_env.stdout.starts_with("/mnt/.cache/rfx/") && by_env.stdout.contains("rfx0"),
        "{by_env}"
    );

    // A library that another user could replace must not be preloaded.
    for spoil in ["chmod 777", "chown 65534"] {
        let script = format!(
            "export HOME=$(mktemp -dp /mnt); {spoil} $HOME; mkdir $HOME/.cache; {spoil} $HOME/.cache; rfx run printenv LD_PRELOAD"
        );
        assert!(system.sh(a, &script).run().stdout.starts_with("/proc/self/fd/"));
    }

    system.make_read_only(a);
    system.pingpong(pair, &as_the_service());
    let refusal = system.sh(a, "rfx env").start().wait();
    assert!(
        refusal.status.code() == Some(125) && refusal.stderr.contains("XDG_CACHE_HOME"),
        "{refusal}"
    );
}

#[test]
fn make_install_stages_a_tree_that_works_and_uninstall_removes_it() {
    let Pair { a, b: _b } = Pair::new();
    fs::remove_dir_all(scratch_dir("staged")).unwrap();
    let stage = scratch_dir("staged");
    let make = |target| {
        let mut make = Command::new("make");
        // `-o` keeps cargo from building as root.
        make.args(["-o", "build", target, "PREFIX=/opt/rfx"])
            .arg(format!("DESTDIR={}", stage.display()));
        make.env_remove("MAKEFLAGS").current_dir(workspace_dir()).run();
    };
    make("install");
    let devices = a.command(stage.join("opt/rfx/bin/rfx")).args(["run", "ibv_devices"]).run();
    assert!(devices.stdout.contains("rfx0"), "{devices}");
    let mut pkg_config = Command::new("pkg-config");
    pkg_config
        .args(["--cflags", "--libs", "rfx"])
        .env("PKG_CONFIG_PATH", stage.join("opt/rfx/lib/pkgconfig"));
    let flags = pkg_config.run().stdout;
    assert!(
        flags.contains("-I/opt/rfx/include") && flags.contains("-L/opt/rfx/lib -lrfx -libverbs"),
        "{flags}"
    );
    make("uninstall");
    assert_eq!(Command::new("find").arg(stage).args(["!", "-type", "d"]).run().stdout, "");
}
