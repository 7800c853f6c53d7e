/* empty_polls COUNT: polls an empty completion queue so many times, and says so. */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

int main(int argc, char **argv) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(argc == 2 && devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    MUST(cq);
    struct ibv_wc wc;
    for (long left = strtol(argv[1], NULL, 10); left > 0; left--)
        MUST(ibv_poll_cq(cq, 1, &wc) == 0);
    puts("polled");
    return ibv_destroy_cq(cq) || ibv_close_device(context);
}
