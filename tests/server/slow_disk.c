/* Preloaded into a server, this holds calls back or fails them while certain files exist in $FAULTS. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_on(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static int lies_in(int fd, const char *folder) {
    char link[64];
    char path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, folder) != NULL;
}

/* Waits while the fault is on. It first appends a byte to the fault's file, so that a test can count the calls. */
static void hold(const char *fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    FILE *file = fopen(path, "r+");
    if (file == NULL) return;
    fseek(file, 0, SEEK_END);
    fputc('.', file);
    fclose(file);
    while (is_on(fault)) usleep(2000);
}

int fdatasync(int fd) {
    if (lies_in(fd, "/commitlog/")) {
        hold("hold-syncs");
        if (is_on("fail-syncs")) {
            errno = EIO;
            return -1;
        }
    }
    return syscall(SYS_fdatasync, fd);
}

ssize_t pread64(int fd, void *buffer, size_t len, off64_t at) {
    if (lies_in(fd, "/index/")) hold("hold-index-reads");
    return syscall(SYS_pread64, fd, buffer, len, at);
}
