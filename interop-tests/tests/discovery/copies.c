/* Loads each libibverbs that is named, and makes objects on its first device. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define CALL(name, ...) ((__typeof__(&(name)))dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
        struct ibv_device **devices = library ? CALL(ibv_get_device_list, NULL) : NULL;
        struct ibv_context *context = devices && *devices ? CALL(ibv_open_device, *devices) : NULL;
        struct ibv_comp_channel *channel = context ? CALL(ibv_create_comp_channel, context) : NULL;
        struct ibv_cq *cq = channel ? CALL(ibv_create_cq, context, 4, NULL, channel, 0) : NULL;
        if (!cq)
            return 1;
        struct ibv_qp_init_attr_ex shape = {
            .send_cq = cq,
            .recv_cq = cq,
            .qp_type = IBV_QPT_RC,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = CALL(ibv_alloc_pd, context),
            .send_ops_flags = IBV_QP_EX_WITH_SEND,
        };
        struct ibv_qp *qp = verbs_get_ctx(context)->create_qp_ex(context, &shape);
        if (!qp || !CALL(ibv_qp_to_qp_ex, qp))
            return 2;
        puts(context->device->name);
    }
    return 0;
}
