//! Reads the output of `iptables-save`.

use super::rules::{Action, BaseChain, Match, PORT, Request, Rule, Table};
use crate::launch::quoted;

/// `program` is the variant of iptables that changes these tables.
pub fn tables(program: &str, saved: &str, request: &Request) -> Vec<Table> {
    let family = if request.destination.is_ipv4() { "ip" } else { "ip6" };
    let table = |section: &str| {
        let mut lines = section.lines().skip_while(|line| !line.starts_with('*'));
        let name = &lines.next()?[1..];
        let mut table = Table { name: format!("{family} {name}"), ..Table::default() };
        for line in lines {
            match words(line)[..] {
                [chain @ (":PREROUTING" | ":INPUT"), policy, ..] => {
                    let (chain, interface) = (&chain[1..], quoted(request.interface));
                    let rule = format!("-i {interface} -p udp --dport {PORT} -j ACCEPT");
                    table.base_chains.push(BaseChain {
                        name: chain.into(),
                        drops_by_default: policy == "DROP",
                        remedy: format!("{program} -t {name} -I {chain} {rule}"),
                    });
                }
                ["-A", chain, ref options @ ..] => {
                    table.chains.entry(chain.into()).or_default().extend(rule(options, request));
                }
                _ => {}
            }
        }
        Some(table)
    };
    saved.split("\nCOMMIT\n").filter_map(table).collect()
}

/// Splits at spaces, except within double quotes.
fn words(line: &str) -> Vec<&str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let separates = |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == ' ' && !is_quoted
    };
    line.split(separates).collect()
}

/// A target that decides nothing, such as `LOG`, reads as a jump to an empty chain.
fn rule(words: &[&str], request: &Request) -> Option<Rule> {
    let mut applies = Match::Yes;
    for (index, &option) in words.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let value = words.get(index + 1).copied().unwrap_or_default();
        let action = match (option, value) {
            ("-j", "ACCEPT") => Action::Accept,
            ("-j", "DROP" | "REJECT") => Action::Drop,
            ("-j", "QUEUE" | "NFQUEUE") => Action::Queue,
            ("-j", "RETURN") => Action::Return,
            ("-j", chain) => Action::Jump(chain.into()),
            ("-g", chain) => Action::Goto(chain.into()),
            _ => {
                let holds = holds(option, value, request);
                applies =
                    applies.min(if words[..index].ends_with(&["!"]) { !holds } else { holds });
                continue;
            }
        };
        return Some(Rule(applies, action));
    }
    None
}

fn holds(option: &str, value: &str, request: &Request) -> Match {
    let lists = |wanted: &[&str]| Match::any(value.split(',').map(|item| wanted.contains(&item)));
    match option {
        "-i" => request.arrives_on(value, '+').into(),
        "-d" => request.is_for(value),
        "-p" => lists(&["udp", "17"]),
        "--dport" | "--dports" => Match::any(value.split(',').map(has_port)),
        "--ctstate" | "--state" => lists(&["NEW"]),
        "--dst-type" => lists(&["LOCAL"]),
        "--pkt-type" => lists(&["unicast"]),
        "--comment" => Match::Yes,
        // These modules match by their options alone. Others may have conditions of their own.
        "-m" => {
            let plain =
                ["udp", "multiport", "conntrack", "state", "addrtype", "pkttype", "comment"];
            lists(&plain).max(Match::Maybe)
        }
        _ => Match::Maybe,
    }
}

fn has_port(range: &str) -> Match {
    let (low, high) = range.split_once(':').unwrap_or((range, range));
    match (low.parse::<u16>(), high.parse()) {
        (Ok(low), Ok(high)) => (low..=high).contains(&PORT).into(),
        _ => Match::Maybe,
    }
}
