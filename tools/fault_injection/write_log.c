/* Preloaded into a writer, this appends to the file $WRITE_LOG every call that changes or syncs
 * something under the directory $WRITE_LOG_DIRECTORY. A record is four 64-bit numbers (the call, an
 * offset, the length of a name, the length of some data), then the name and the data. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { WRITE, DURABLE_WRITE, SYNC, RENAME, UNLINK };

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void record(int call, const char *path, off_t offset, const void *data, size_t size) {
    static int log = -1;
    const char *directory = getenv("WRITE_LOG_DIRECTORY");
    if (strncmp(path, directory, strlen(directory))) return;
    if (log < 0) log = open(getenv("WRITE_LOG"), O_WRONLY | O_APPEND);
    const char *name = path + strlen(directory);
    uint64_t header[] = {call, offset, strlen(name), size};
    struct iovec parts[] = {{header, sizeof header}, {(void *)name, header[2]}, {(void *)data, size}};
    if (syscall(SYS_writev, log, parts, 3) < 0) abort();
}

static void record_descriptor(int call, int descriptor, off_t offset, const void *data, size_t size) {
    char link[40], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0) return;
    if (call == WRITE && (fcntl(descriptor, F_GETFL) & O_DSYNC)) call = DURABLE_WRITE;
    record(call, path, offset, data, size);
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t offset) {
    ssize_t written = REAL(pwrite64)(descriptor, data, size, offset);
    if (written > 0) record_descriptor(WRITE, descriptor, offset, data, written);
    return written;
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return pwrite64(descriptor, data, size, offset);
}

ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    off_t offset = lseek(descriptor, 0, SEEK_CUR);
    ssize_t written = REAL(writev)(descriptor, parts, count);
    for (int part = 0; written > 0 && part < count; offset += parts[part++].iov_len)
        record_descriptor(WRITE, descriptor, offset, parts[part].iov_base, parts[part].iov_len);
    return written;
}

/* The log stands for the disk, so the real one need not be waited for. */
int fsync(int descriptor) {
    record_descriptor(SYNC, descriptor, 0, "", 0);
    return 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }

int rename(const char *from, const char *to) {
    int failed = REAL(rename)(from, to);
    const char *name = strrchr(to, '/');
    if (!failed && name) record(RENAME, from, 0, name, strlen(name));
    return failed;
}

int unlink(const char *path) {
    int failed = REAL(unlink)(path);
    if (!failed) record(UNLINK, path, 0, "", 0);
    return failed;
}
