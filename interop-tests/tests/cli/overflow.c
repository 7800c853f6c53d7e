// Names the first device, and then makes a mistake for AddressSanitizer to find.

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) {
    return "exitcode=9";
}
#endif

int main(int argc, char **argv) {
    (void)argv;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0])
        return 2;
    puts(ibv_get_device_name(devices[0]));
    fflush(stdout);
    ibv_free_device_list(devices);

    volatile char *block = malloc(argc);
    block[argc] = 0;
    free((void *)block);
    return 0;
}
