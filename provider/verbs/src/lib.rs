//! The rdma-core provider and the rfxdv functions.
