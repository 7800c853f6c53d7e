//! libfabric's verbs provider.

use std::sync::Mutex;

use crate::in_both_places;

const PORT: u16 = 47592;

/// Sends 20 checked messages of `size` bytes each way.
fn pingpong(endpoint: &str, size: u64, variables: &[(&str, &str)]) {
    // fi_pingpong fails if it loses its core, and its peer's disconnect then reaches it together
    // with the last message. Each run spins on two cores, so they take turns.
    static ALONE: Mutex<()> = Mutex::new(());
    let _turn = ALONE.lock();
    in_both_places(|ends| {
        let mut commands = ends.commands("fi_pingpong");
        for command in &mut commands {
            command.args(["-p", "verbs", "-e", endpoint, "-c", "-I", "20", "-S"]);
            command.arg(size.to_string()).envs(variables.iter().copied());
        }
        let output = ends.run(commands, PORT);
        assert!(output.stdout.contains("=20"), "not every message was answered: {output}");
        ends.assert_carried(20 * size);
    });
}

#[test]
fn msg() {
    pingpong("msg", 64 << 10, &[]);
}

#[test]
fn rdm() {
    pingpong("rdm", 512 << 10, &[]);
}

/// libfabric overwrites the same functions of the C library that rfx hooks.
#[test]
fn rdm_with_its_memory_hooks() {
    pingpong("rdm", 512 << 10, &[("FI_MR_CACHE_MONITOR", "memhooks")]);
}
