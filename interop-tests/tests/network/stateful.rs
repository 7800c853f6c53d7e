//! A stateful firewall that opens only the server's UDP port 4791, between any two links.

use rfx_interop::{Host, Run};

use crate::net::{FAR_V4, Net, rfx, rping};

fn filter(host: &Host, hook: &str, opening: &str) {
    let chain = format!(
        "type filter hook {hook} priority 0; meta l4proto udp ct state != established {opening} drop"
    );
    host.command("nft").arg(format!("table inet t {{ chain c {{ {chain}; }}; }}")).run();
}

#[test]
fn two_devices_connect_on_any_links() {
    for (client, server) in
        [("udp", "udp"), ("udp", "auto"), ("auto", "udp"), ("auto", "auto"), ("packet", "xdp")]
    {
        for extensions in ["on", "off"] {
            // A new router each time knows of no earlier flow.
            let net = Net::routed();
            filter(&net.a, "input", "");
            filter(&net.middle, "forward", "iifname . udp dport != { near . 4791 }");
            let [client, server] =
                [client, server].map(|link| ["--link", link, "--extensions", extensions]);
            rping((&net.b, &server), (&net.a, &client), FAR_V4, FAR_V4);

            // By hand, and where the extensions are on, with work that needs them.
            let line = "ibv_rc_pingpong -g 1 -c -e -s 65536 -n 20";
            let commits = ["--commit", "polled", "--require-commit"]
                .into_iter()
                .filter(|_| extensions == "on");
            let [client, server] =
                [client, server].map(|it| Vec::from_iter(it.into_iter().chain(commits.clone())));
            let mut serving = rfx(&net.b, &server, line).start();
            serving.wait_for_port(18515);
            let outputs = [rfx(&net.a, &client, line).arg(FAR_V4).run(), serving.succeed()];
            assert!(outputs.iter().all(|output| !output.stdout.contains("invalid")));
        }
    }
}
