//! RoCEv2 headers and the ICRC.
