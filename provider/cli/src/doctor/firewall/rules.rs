//! Follows a connection request from an unknown host through a table's chains.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Not;

use rfx_rnic::Prefix;

pub const PORT: u16 = rfx_wire::UDP_PORT;

/// All that is known of the packet. It is UDP for [`PORT`], and starts a new flow.
pub struct Request<'a> {
    pub interface: &'a str,
    pub destination: IpAddr,
}

impl Request<'_> {
    /// `pattern` may end in `wildcard`.
    pub fn arrives_on(&self, pattern: &str, wildcard: char) -> bool {
        match pattern.strip_suffix(wildcard) {
            Some(start) => self.interface.starts_with(start),
            None => self.interface == pattern,
        }
    }

    pub fn is_for(&self, prefix: &str) -> Match {
        let prefix = prefix.parse::<Prefix>();
        prefix.map_or(Match::Maybe, |prefix| prefix.contains(self.destination).into())
    }
}

/// Whether a condition holds. In this order, "and" is the minimum and "or" the maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// It depends on the sender, or on something that is not understood here.
    Maybe,
    Yes,
}

impl Match {
    pub fn any(matches: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        matches.into_iter().map(Into::into).max().unwrap_or(Self::No)
    }
}

impl From<bool> for Match {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl Not for Match {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

pub enum Action {
    Accept,
    Drop,
    /// A program decides.
    Queue,
    Return,
    Jump(String),
    Goto(String),
}

pub struct Rule(pub Match, pub Action);

/// A chain that the kernel starts from, on a packet's way in.
pub struct BaseChain {
    pub name: String,
    pub drops_by_default: bool,
    /// The command that makes it accept the request.
    pub remedy: String,
}

#[derive(Default)]
pub struct Table {
    /// With its family, as nft gives it: `ip filter`.
    pub name: String,
    pub base_chains: Vec<BaseChain>,
    pub chains: HashMap<String, Vec<Rule>>,
}

/// What a base chain does with the request. It gets in only if every one accepts it.
pub struct Hook {
    pub name: String,
    pub may_accept: bool,
    pub may_drop: bool,
    pub remedy: String,
}

/// The ways in which the request may leave a chain.
#[derive(Clone, Copy, Default)]
struct Exits {
    accept: bool,
    drop: bool,
    back: bool,
}

impl Table {
    pub fn hooks(&self) -> impl Iterator<Item = Hook> {
        let mut known = HashMap::new();
        self.base_chains.iter().map(move |chain| {
            let exits = self.exits(&chain.name, &mut known);
            Hook {
                name: format!("chain {} {}", self.name, chain.name),
                may_accept: exits.accept || exits.back && !chain.drops_by_default,
                may_drop: exits.drop || exits.back && chain.drops_by_default,
                remedy: chain.remedy.clone(),
            }
        })
    }

    /// `known` has each chain followed once, however many rules lead to it.
    fn exits<'a>(&'a self, chain: &'a str, known: &mut HashMap<&'a str, Exits>) -> Exits {
        if let Some(&exits) = known.get(chain) {
            return exits;
        }
        let (mut exits, mut reaches_end) = (Exits::default(), true);
        known.insert(chain, exits);
        let rules = self.chains.get(chain).into_iter().flatten();
        for Rule(applies, action) in rules.filter(|rule| rule.0 != Match::No) {
            let none = Exits::default();
            let taken = match action {
                Action::Accept => Exits { accept: true, ..none },
                Action::Drop => Exits { drop: true, ..none },
                Action::Queue => Exits { accept: true, drop: true, ..none },
                Action::Return => Exits { back: true, ..none },
                Action::Jump(target) | Action::Goto(target) => self.exits(target, known),
            };
            let resumes_here = taken.back && matches!(action, Action::Jump(_));
            exits.accept |= taken.accept;
            exits.drop |= taken.drop;
            exits.back |= taken.back && !resumes_here;
            if *applies == Match::Yes && !resumes_here {
                reaches_end = false;
                break;
            }
        }
        exits.back |= reaches_end;
        known.insert(chain, exits);
        exits
    }
}
