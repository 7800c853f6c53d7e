//! libfabric's verbs provider.

use crate::in_both_places;

const PORT: u16 = 47592;

/// Sends 20 checked messages of `size` bytes each way.
fn pingpong(endpoint: &str, size: u64) {
    in_both_places(|ends| {
        let mut commands = ends.commands("fi_pingpong");
        for command in &mut commands {
            command.args(["-p", "verbs", "-e", endpoint, "-c", "-I", "20", "-S"]);
            command.arg(size.to_string());
        }
        let output = ends.run(commands, PORT);
        assert!(output.stdout.contains("=20"), "not every message was answered: {output}");
        ends.assert_carried(20 * size);
    });
}

#[test]
fn msg() {
    pingpong("msg", 64 << 10);
}

#[test]
fn rdm() {
    pingpong("rdm", 512 << 10);
}
