//! Open MPI and MPICH, over UCX.

use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rfx_interop::{
    CProgram, CounterFile, Host, Output, Pair, Run, Unpacked, for_nobody, rfx_binary, scratch_dir,
    workspace_dir,
};

const SOURCE: &str = "interop-tests/tests/programs/collectives.c";
/// In the largest all-to-all, each of a host's two ranks sends this many frames to each other rank.
const FRAMES: u64 = 256;

#[test]
fn four_ranks_on_two_hosts() {
    four_ranks(false);
}

#[test]
fn four_ranks_of_an_ordinary_user() {
    four_ranks(true);
}

/// A shell on `host`, which has a name of its own there.
fn shell(host: &Host, as_nobody: bool, line: &str) -> Command {
    let rename = format!("hostname {}", host.ipv4());
    let mut shell = if as_nobody {
        host.as_nobody_after(&rename, "-all", "sh")
    } else {
        host.command("unshare")
    };
    if !as_nobody {
        shell.args(["--uts", "sh", "-ec", &format!(r#"{rename}; exec sh "$@""#), "sh"]);
    }
    shell.args(["-ec", line]);
    shell
}

fn four_ranks(as_nobody: bool) {
    let flags = Command::new("mpicc.openmpi").arg("--showme").run().stdout;
    let program = CProgram::new("collectives", &[SOURCE]);
    let program = flags.split_whitespace().skip(1).fold(program, CProgram::flag).build();
    let seen = |path: PathBuf| if as_nobody { for_nobody(path) } else { path };

    let (Pair { a, b }, rsh) = (Pair::new(), scratch_dir("bin").join("rsh"));
    fs::copy(workspace_dir().join("interop-tests/tests/programs/rsh"), &rsh).unwrap();
    let files = ["a", "b"].map(CounterFile::for_anyone);
    let mut mpirun = shell(&a, as_nobody, r#"exec "$0" "$@""#);
    mpirun.args(["mpirun.openmpi", "--allow-run-as-root", "--leave-session-attached"]);
    mpirun.args(["--bind-to", "none", "--mca", "plm_rsh_agent"]).arg(seen(rsh));
    // The ranks may have fewer cores than four between them.
    mpirun.args(["--mca", "pml", "ucx", "--mca", "mpi_yield_when_idle", "1"]);
    for (index, (host, file)) in [&a, &b].into_iter().zip(&files).enumerate() {
        mpirun.args((index > 0).then_some(":"));
        mpirun.args(["-n", "2", "--host", &format!("{}:2", host.ipv4())]);
        mpirun.args(["-x", "UCX_TLS=rc,self"]);
        mpirun.args(["-x", &format!("RFX_COUNTERS={}", file.path().display())]);
        mpirun.arg(seen(rfx_binary())).args(["run", "--"]).arg(seen(program.clone()));
    }
    let mut mpirun = mpirun.start();
    let request = mpirun.wait_for_line("start there: ");
    let _daemon = shell(&b, as_nobody, request.split_once(": ").unwrap().1).start();
    check(&mpirun.succeed(), files, as_nobody);
}

#[test]
fn four_ranks_of_mpich() {
    let mpich = Unpacked::new(&["mpich", "libmpich-dev"]);
    let headers = mpich.path(format!("usr/include/{ARCH}-linux-gnu/mpich"));
    let program = CProgram::new("collectives-mpich", &[SOURCE]).flag("-isystem").flag(headers);
    let program = program.flag("-L").flag(mpich.libraries()).flag("-lmpich").build();

    let Pair { a, b } = Pair::new();
    let files = ["a", "b"].map(CounterFile::new);
    let on = |host: &Host, line: &str| {
        let mut shell = shell(host, false, line);
        shell.env("LD_LIBRARY_PATH", mpich.library_path()).env("UCX_TLS", "rc,self");
        shell
    };
    let mut mpiexec = on(&a, r#"exec "$0" "$@""#);
    mpiexec.arg(mpich.path("usr/bin/mpiexec.hydra")).args(["-launcher", "manual", "-hosts"]);
    mpiexec.arg(format!("{}:2,{}:2", a.ipv4(), b.ipv4())).args(["-n", "4"]);
    let mut mpiexec = mpiexec.arg(rfx_binary()).args(["run", "--"]).arg(program).start();
    let _proxies = [(&a, &files[0]), (&b, &files[1])].map(|(host, file)| {
        let request = mpiexec.wait_for_line("HYDRA_LAUNCH: ");
        on(host, request.split_once(": ").unwrap().1).env("RFX_COUNTERS", file.path()).start()
    });
    check(&mpiexec.succeed(), files, false);
}

fn check(output: &Output, files: [CounterFile; 2], as_nobody: bool) {
    for rank in 0..4 {
        assert!(output.stdout.contains(&format!("rank {rank} of 4: correct")), "{output}");
    }
    for counters in files.map(CounterFile::totals) {
        let from_afar = counters["xdp_rx_frames"] + counters["udp_rx_frames"];
        // Between hosts, a frame holds more than a packet.
        assert!(from_afar >= 4 * FRAMES * 1024 / 1500, "{counters:?}");
        assert!(counters["local_rx_frames"] >= 2 * FRAMES, "{counters:?}");
        assert_eq!(counters["xdp_rx_frames"] == 0, as_nobody);
    }
}
