//! Several processes on one interface, the choice of link, and `fork`.

mod processes {
    mod choice;
    mod devices;
    mod offload;
    mod programs;
    mod sharing;
    mod udp;
}
