//! The link layer on veth pairs: what it carries, what it leaves alone, and how it fails.

mod link {
    mod baseline;
    mod cancellation;
    mod end;
    mod errors;
    mod frames;
    mod hellos;
    mod jumbo;
    mod kernel;
    mod lifetime;
    mod local;
    mod next_hop;
    mod packet;
    mod peeking;
    mod sharing;
    mod tx_queues;
}
