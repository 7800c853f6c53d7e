/* Poses as a libibverbs whose private ABI is yet to be invented, and starts to list devices. */
#include <linux/netlink.h>
#include <stdlib.h>
#include <sys/socket.h>

void verbs_register_driver_99(void) {
    abort();
}

__attribute__((constructor)) static void list_devices(void) {
    socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
}
