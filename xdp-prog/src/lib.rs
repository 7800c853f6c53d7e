//! The XDP program that steers RoCEv2 to rfx, and its loader.
