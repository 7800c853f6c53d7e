/* Usage: squatter INTERFACE. Keeps an XDP program attached until standard input ends. */
#include <err.h>
#include <linux/bpf.h>
#include <net/if.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static const struct bpf_insn pass[] = {
        {.code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_0, .imm = XDP_PASS},
        {.code = BPF_JMP | BPF_EXIT},
    };
    static union bpf_attr load = {.prog_type = BPF_PROG_TYPE_XDP, .prog_name = "squatter"}, attach;
    load.insns = (uintptr_t)pass;
    load.insn_cnt = 2;
    load.license = (uintptr_t) "MIT";

    attach.link_create.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    attach.link_create.target_ifindex = if_nametoindex(argv[argc - 1]);
    attach.link_create.attach_type = BPF_XDP;
    if (syscall(SYS_bpf, BPF_LINK_CREATE, &attach, sizeof attach) < 0)
        err(1, "cannot attach");
    puts("attached");
    fflush(stdout);
    return getchar() != EOF;
}
