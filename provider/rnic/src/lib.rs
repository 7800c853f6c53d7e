//! A software RDMA NIC whose ACK can wait for the program's commit.
