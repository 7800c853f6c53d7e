//! VLAN interfaces, whose frames a device tags itself and sends on the parent.

/// An 802.1Q interface whose parent is in the same network namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vlan {
    pub id: u16,
    /// The index of the interface that carries it.
    pub parent: u32,
    /// Its `egress-qos-map`: from a socket's priority to the tag's.
    pub priorities: Vec<(u32, u32)>,
}

impl Vlan {
    /// The priority that the kernel would give a socket's frames with this traffic class.
    pub fn priority(&self, traffic_class: u8) -> u8 {
        // By the "low delay" and "throughput" bits of RFC 1349.
        let of_socket = [0, 2, 6, 4][usize::from(traffic_class >> 3 & 3)];
        self.priorities
            .iter()
            .find(|(from, _)| *from == of_socket)
            .map_or(0, |&(_, to)| to as u8 & 7)
    }
}
