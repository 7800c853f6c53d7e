//! Open MPI over UCX.

use std::process::Command;

use rfx_interop::{CProgram, CounterFile, Pair, Run, rfx_binary, workspace_dir};

/// In the largest all-to-all, each of a host's two ranks sends this many frames to each other rank.
const FRAMES: u64 = 256;

#[test]
fn four_ranks_on_two_hosts() {
    let flags = Command::new("mpicc.openmpi").arg("--showme").run().stdout;
    let program = CProgram::new("collectives", &["interop-tests/tests/programs/collectives.c"]);
    let program = flags.split_whitespace().skip(1).fold(program, CProgram::flag).build();

    let Pair { a, b } = Pair::new();
    let files = ["a", "b"].map(CounterFile::new);
    let mut mpirun = a.command("mpirun.openmpi");
    mpirun.env("FAR_NAMESPACE", b.namespace_path());
    mpirun.args(["--allow-run-as-root", "--leave-session-attached", "--bind-to", "none"]);
    mpirun.args(["--mca", "plm_rsh_agent"]);
    mpirun.arg(workspace_dir().join("interop-tests/tests/programs/rsh"));
    // The ranks may have fewer cores than four between them.
    mpirun.args(["--mca", "pml", "ucx", "--mca", "mpi_yield_when_idle", "1"]);
    for (index, (host, file)) in [&a, &b].into_iter().zip(&files).enumerate() {
        mpirun.args((index > 0).then_some(":"));
        mpirun.args(["-n", "2", "--host", &format!("{}:2", host.ipv4())]);
        mpirun.args(["-x", "UCX_TLS=rc,self"]);
        mpirun.args(["-x", &format!("RFX_COUNTERS={}", file.path().display())]);
        mpirun.arg(rfx_binary()).args(["run", "--"]).arg(&program);
    }
    let output = mpirun.run();

    for rank in 0..4 {
        assert!(output.stdout.contains(&format!("rank {rank} of 4: correct")), "{output}");
    }
    for counters in files.map(CounterFile::totals) {
        let from_afar = counters["xdp_rx_frames"] + counters["packet_rx_frames"];
        // Between hosts, a frame holds more than a packet.
        assert!(from_afar >= 4 * FRAMES * 1024 / 1500, "{counters:?}");
        assert!(counters["local_rx_frames"] >= 2 * FRAMES, "{counters:?}");
    }
}
