//! Whether the host's firewall lets connection requests and datagrams in.
//!
//! A test packet would need a forged sender, so the rules are read instead.

mod iptables;
mod nft;
mod rules;

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use rfx_link::Interface;

use self::rules::{Hook, PORT, Request};
use super::Level::Warn;
use super::{Finding, fine};

pub fn check(interface: &Interface) -> Finding {
    let ruleset = output_of("nft", &["--json", "list", "ruleset"])
        .and_then(|text| serde_json::from_str(&text).map_err(|error| format!("nft: {error}")));
    let mut hooks = Vec::new();
    for destination in destinations(interface) {
        let request = Request { interface: &interface.name, destination };
        let found = hooks_on_the_way(ruleset.as_ref().ok(), &request);
        hooks.extend(found.into_iter().map(|hook| (destination, hook)));
    }

    let (closed, open): (Vec<_>, Vec<_>) = hooks.iter().partition(|(_, hook)| !hook.may_accept);
    let choosy: Vec<_> = open.into_iter().filter(|(_, hook)| hook.may_drop).collect();
    let names = |hooks: &[&(IpAddr, Hook)]| list(hooks.iter().map(|(_, it)| &it.name), " and ");
    if !closed.is_empty() {
        let addresses = list(closed.iter().map(|(address, _)| address), " and ");
        let commands = list(closed.iter().map(|(_, hook)| &hook.remedy), "; ");
        Warn.found(
            format!(
                "UDP {PORT} to {addresses} is kept out by {}: programs can connect out, but \
                 cannot be called",
                names(&closed)
            ),
            format!("{commands}, or the same for the peers' addresses alone"),
        )
    } else if !choosy.is_empty() {
        fine(format!("some of UDP {PORT} gets in; the rules of {} choose which", names(&choosy)))
    } else if let Err(why) = ruleset {
        fine(format!("not known, since {why}; a listener needs UDP {PORT} let in"))
    } else {
        fine(format!("no rule keeps UDP {PORT} out"))
    }
}

/// The first address of each IP version. A link-local one counts only if there is no other.
fn destinations(interface: &Interface) -> Vec<IpAddr> {
    let first = |wanted: fn(&IpAddr) -> bool| interface.addresses.iter().copied().find(wanted);
    let ipv4 = first(IpAddr::is_ipv4);
    let ipv6 = first(|address| matches!(address, IpAddr::V6(it) if !it.is_unicast_link_local()));
    let ipv6 = ipv6.or(first(IpAddr::is_ipv6).filter(|_| ipv4.is_none()));
    ipv4.into_iter().chain(ipv6).collect()
}

fn hooks_on_the_way(ruleset: Option<&serde_json::Value>, request: &Request) -> Vec<Hook> {
    let program = if request.destination.is_ipv4() { "iptables" } else { "ip6tables" };
    let saved_by = |backend| {
        let program = format!("{program}-{backend}");
        let text = output_of(&format!("{program}-save"), &[]).unwrap_or_default();
        iptables::tables(&program, &text, request)
    };
    let mut tables = saved_by("legacy");
    let mut translated = saved_by("nft");
    let Some(ruleset) = ruleset else {
        return tables.iter().chain(&translated).flat_map(rules::Table::hooks).collect();
    };
    // nft does not show what iptables' extensions match, so iptables is asked about those tables.
    for (table, has_extensions) in nft::tables(ruleset, request) {
        let clearer = translated.iter().position(|it| has_extensions && it.name == table.name);
        tables.push(clearer.map_or(table, |index| translated.swap_remove(index)));
    }
    tables.iter().flat_map(rules::Table::hooks).collect()
}

/// An ordinary user's `PATH` lacks the directory that these programs are in.
fn output_of(program: &str, arguments: &[&str]) -> Result<String, String> {
    let run = |path: &Path| Command::new(path).args(arguments).output();
    match run(program.as_ref()).or_else(|_| run(&Path::new("/usr/sbin").join(program))) {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(_) => Err(format!("{program} cannot list the rules, which takes CAP_NET_ADMIN")),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(format!("{program} is not installed"))
        }
        Err(error) => Err(format!("{program} cannot be run: {error}")),
    }
}

/// Joins `items`, each once.
fn list(items: impl Iterator<Item = impl ToString>, separator: &str) -> String {
    let mut unique = Vec::new();
    for item in items.map(|item| item.to_string()) {
        if !unique.contains(&item) {
            unique.push(item);
        }
    }
    unique.join(separator)
}
