/* Calls glob as GNU make 4.2 does when it was built before glibc 2.27: with no gl_lstat. */
#define _GNU_SOURCE
#include <dirent.h>
#include <glob.h>
#include <string.h>
#include <sys/stat.h>

#ifdef __x86_64__
__asm__(".symver glob, glob@GLIBC_2.2.5");
#else
__asm__(".symver glob, glob@GLIBC_2.17");
#endif

int main(void) {
    glob_t found;
    memset(&found, 0xee, sizeof found);
    found.gl_opendir = (void *(*)(const char *))opendir;
    found.gl_readdir = (struct dirent * (*)(void *)) readdir;
    found.gl_closedir = (void (*)(void *))(void (*)(void))closedir;
    found.gl_stat = stat;
    return glob("/sys/class/infiniband/*/node_type", GLOB_ALTDIRFUNC, NULL, &found);
}
