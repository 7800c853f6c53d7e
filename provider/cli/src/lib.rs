//! The rfx command.
