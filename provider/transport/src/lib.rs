//! The RC transport and the commit gate, as pure state machines.
