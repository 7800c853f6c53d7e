//! Reads the JSON of `nft list ruleset`, which libnftables-json(5) describes.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::rules::{Action, BaseChain, Match, PORT, Request, Rule, Table};
use crate::launch::quoted;

/// The tables that see `request`, and whether each uses extensions of iptables.
pub fn tables(ruleset: &Value, request: &Request) -> Vec<(Table, bool)> {
    let family = if request.destination.is_ipv4() { "ip" } else { "ip6" };
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for (kind, object) in items(&ruleset["nftables"]).iter().filter_map(tagged) {
        if object["family"] == family || object["family"] == "inet" {
            let table = &object[if kind == "table" { "name" } else { "table" }];
            let name = format!("{} {}", text(&object["family"]), text(table));
            by_table.entry(name).or_default().push((kind, object));
        }
    }
    by_table.into_iter().filter_map(|(name, objects)| table(name, &objects, request)).collect()
}

fn table(name: String, objects: &[(&str, &Value)], request: &Request) -> Option<(Table, bool)> {
    let sets = objects.iter().filter(|(kind, _)| matches!(*kind, "set" | "map"));
    let sets = sets.map(|(_, set)| (text(&set["name"]), &set["elem"])).collect();
    let reader = Reader { request, sets };
    let (mut table, mut has_extensions) = (Table { name, ..Table::default() }, false);
    for &(kind, object) in objects {
        match kind {
            "table" if items(&object["flags"]).iter().any(|flag| flag == "dormant") => return None,
            "chain" if matches!(text(&object["hook"]), "prerouting" | "input") => {
                let (name, interface) = (text(&object["name"]).to_owned(), request.interface);
                let rule = format!("iifname \"{interface}\" udp dport {PORT} accept");
                let command = format!("insert rule {} {name} {rule}", table.name);
                let remedy = format!("nft {}", quoted(&command));
                let drops_by_default = object["policy"] == "drop";
                table.base_chains.push(BaseChain { name, drops_by_default, remedy });
            }
            "rule" => {
                let statements = items(&object["expr"]);
                has_extensions |= statements.iter().any(|it| it.get("xt").is_some());
                let chain = table.chains.entry(text(&object["chain"]).into()).or_default();
                chain.extend(reader.rules(statements));
            }
            _ => {}
        }
    }
    Some((table, has_extensions))
}

/// What an expression gives for the request.
enum Field {
    /// It names a header that the request lacks, so its rule cannot match.
    Absent,
    Unknown,
    /// A constant, by nft's name for it and by number.
    Symbol(&'static str, u64),
    Port,
    Interface,
    Destination,
}

struct Reader<'a> {
    request: &'a Request<'a>,
    /// The elements of the table's named sets and maps.
    sets: HashMap<&'a str, &'a Value>,
}

impl Reader<'_> {
    /// A verdict map gives a rule for each of its entries.
    fn rules(&self, statements: &[Value]) -> Vec<Rule> {
        let mut applies = Match::Yes;
        for statement in statements {
            if let Some(action) = action(statement) {
                return vec![Rule(applies, action)];
            }
            applies = applies.min(match tagged(statement) {
                Some(("match", test)) => self.holds(test),
                Some(("vmap", map)) => {
                    let key = self.field(&map["key"]);
                    let rule = |entry: &Value| {
                        Some(Rule(applies.min(self.is_in(&key, &entry[0])), action(&entry[1])?))
                    };
                    return self
                        .elements(&map["data"])
                        .into_iter()
                        .flatten()
                        .filter_map(rule)
                        .collect();
                }
                Some(("counter" | "log" | "mangle" | "notrack", _)) => Match::Yes,
                _ => Match::Maybe,
            });
        }
        Vec::new()
    }

    fn holds(&self, test: &Value) -> Match {
        let (field, right) = (self.field(&test["left"]), &test["right"]);
        let order = right.as_u64().map(|right| u64::from(PORT).cmp(&right));
        match (&field, text(&test["op"]), order) {
            (Field::Absent, ..) => Match::No,
            (_, "==" | "in", _) => self.is_in(&field, right),
            (_, "!=", _) => !self.is_in(&field, right),
            (Field::Port, "<", Some(order)) => order.is_lt().into(),
            (Field::Port, "<=", Some(order)) => order.is_le().into(),
            (Field::Port, ">", Some(order)) => order.is_gt().into(),
            (Field::Port, ">=", Some(order)) => order.is_ge().into(),
            _ => Match::Maybe,
        }
    }

    fn field(&self, expression: &Value) -> Field {
        const UDP: Field = Field::Symbol("udp", libc::IPPROTO_UDP as u64);
        let Some((kind, details)) = tagged(expression) else { return Field::Unknown };
        let (ip, version) = match self.request.destination.is_ipv4() {
            true => ("ip", Field::Symbol("ipv4", libc::NFPROTO_IPV4 as u64)),
            false => ("ip6", Field::Symbol("ipv6", libc::NFPROTO_IPV6 as u64)),
        };
        match (kind, text(&details["key"])) {
            ("meta", "l4proto") => UDP,
            ("meta", "nfproto") => version,
            ("meta", "iif" | "iifname") => Field::Interface,
            ("meta", "pkttype") => Field::Symbol("host", libc::PACKET_HOST.into()),
            // The numbers are the bits that nft gives these.
            ("ct", "state") => Field::Symbol("new", 8),
            // A translated request would fail its ICRC, so it has no status that rules ask for.
            ("ct", "status") => Field::Symbol("", 0),
            ("payload", _) => match (text(&details["protocol"]), text(&details["field"])) {
                ("udp" | "th", "dport") => Field::Port,
                (header, "protocol" | "nexthdr") if header == ip => UDP,
                (header, "daddr") if header == ip => Field::Destination,
                (header, _) if [ip, "udp", "th", "ether", "vlan", ""].contains(&header) => {
                    Field::Unknown
                }
                _ => Field::Absent,
            },
            _ => Field::Unknown,
        }
    }

    /// Whether `field` equals `value`, or lies in that range, prefix or set.
    fn is_in(&self, field: &Field, value: &Value) -> Match {
        if let Some(elements) = self.elements(value) {
            return Match::any(elements.iter().map(|element| self.is_in(field, element)));
        }
        match (field, tagged(value)) {
            (Field::Absent, _) => Match::No,
            (_, Some(("elem", element))) => self.is_in(field, &element["val"]),
            (Field::Symbol(name, number), None) => (value == name || value == number).into(),
            (Field::Port, None) if value.is_u64() => (value == PORT).into(),
            (Field::Port, Some(("range", ends))) => match (ends[0].as_u64(), ends[1].as_u64()) {
                (Some(low), Some(high)) => (low..=high).contains(&PORT.into()).into(),
                _ => Match::Maybe,
            },
            (Field::Interface, None) => self.request.arrives_on(text(value), '*').into(),
            (Field::Destination, None) => self.request.is_for(text(value)),
            (Field::Destination, Some(("prefix", prefix))) => {
                self.request.is_for(&format!("{}/{}", text(&prefix["addr"]), prefix["len"]))
            }
            _ => Match::Maybe,
        }
    }

    /// The members of a list of flags, or of a set that is written out or named.
    fn elements<'a>(&'a self, value: &'a Value) -> Option<&'a [Value]> {
        match value {
            Value::Array(flags) => Some(flags),
            Value::String(name) => self.sets.get(name.strip_prefix('@')?).copied().map(items),
            _ => value.get("set").map(items),
        }
    }
}

fn action(statement: &Value) -> Option<Action> {
    Some(match tagged(statement)? {
        ("accept", _) => Action::Accept,
        ("drop" | "reject", _) => Action::Drop,
        ("xt", target) if target["name"] == "REJECT" => Action::Drop,
        ("queue", _) => Action::Queue,
        ("return", _) => Action::Return,
        ("jump", to) => Action::Jump(text(&to["target"]).into()),
        ("goto", to) => Action::Goto(text(&to["target"]).into()),
        _ => return None,
    })
}

/// nft writes each object as `{"kind": details}`.
fn tagged(value: &Value) -> Option<(&str, &Value)> {
    value.as_object()?.iter().next().map(|(kind, details)| (kind.as_str(), details))
}

/// nft writes a list of one without its brackets.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
