//! Which index each address has in the GID table. Programs hold on to indexes, so none moves.

use std::net::Ipv6Addr;

use rfx_link::Interface;

use super::gid_of;

const EMPTY: Ipv6Addr = Ipv6Addr::UNSPECIFIED;
/// Index 0 is for the link-local address that the MAC gives, and this one for IPv4.
const IPV4: usize = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Gids {
    pub present: [Ipv6Addr; Interface::MAX_GIDS],
    /// Who had each index last. An address that returns gets its own again, if that is free.
    last: [Ipv6Addr; Interface::MAX_GIDS],
}

impl Gids {
    pub const NONE: Self = Self { present: [EMPTY; _], last: [EMPTY; _] };

    /// The table once `interface` has changed. An address that finds no room is left out.
    pub fn after(&self, interface: &Interface) -> Self {
        let link_local = interface.gids()[0];
        let others =
            interface.addresses.iter().copied().map(gid_of).filter(|&gid| gid != link_local);
        let others: Vec<_> = others.collect();
        let mut last = self.last;
        let mut present = last.map(|gid| if others.contains(&gid) { gid } else { EMPTY });
        (present[0], last[0]) = (link_local, EMPTY);

        for gid in others {
            if present.contains(&gid) {
                continue;
            }
            let free = |index: &usize| present[*index] == EMPTY;
            let rest = (IPV4 + 1..present.len()).filter(free);
            let index = gid.to_ipv4_mapped().and(Some(IPV4)).filter(free);
            if let Some(index) = index.or_else(|| rest.min_by_key(|&index| last[index] != EMPTY)) {
                (present[index], last[index]) = (gid, gid);
            }
        }
        Self { present, last }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table from index 1 on, after the interface has had each of `lists`.
    fn table(lists: &[&str]) -> String {
        let gids = lists.iter().fold(Gids::NONE, |gids, list| {
            let addresses = list.split_whitespace().map(|text| text.parse().unwrap()).collect();
            gids.after(&Interface { addresses, ..Interface::default() })
        });
        let words = gids.present[1..].iter().map(|gid| gid.to_canonical().to_string());
        words.collect::<Vec<_>>().join(" ").trim_end_matches(" ::").into()
    }

    #[test]
    fn no_address_moves() {
        let first = "10.0.0.1 10.0.0.2 fd00::1";
        assert_eq!(table(&[first]), first);
        assert_eq!(table(&[first, "10.0.0.2 fd00::2 fd00::1"]), ":: 10.0.0.2 fd00::1 fd00::2");
        assert_eq!(table(&[first, "fd00::1", "10.0.0.9 fd00::1"]), "10.0.0.9 :: fd00::1");
        assert_eq!(table(&[first, "", "fd00::2", "fd00::1 10.0.0.2 10.0.0.1"]), first);
    }

    #[test]
    fn a_full_table_keeps_what_it_has_and_reuses_what_is_freed() {
        let full: String = (2..32).map(|n| format!(" fd00::{n}")).collect();
        assert_eq!(table(&[&full, &format!("fd00::99{full}")]), format!("::{full}"));
        let swapped = full.replace("::7", "::99");
        assert_eq!(table(&[&full, &swapped]), format!("::{swapped}"));
    }
}
