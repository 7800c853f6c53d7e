//! Tests of rfx against stock programs and real peers.
