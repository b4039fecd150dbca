/* Preloaded, it keeps in $DISK what a power cut would leave of the folder $CACHE:
   each file as it was at its last sync, and a deleted one until the folder is synced. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

/* It reads through the caller's descriptor: closing another would drop SQLite's locks. */
static void keep_file(int disk, int fd, const char *name) {
    char partial[32];
    snprintf(partial, sizeof partial, ".%d", gettid());
    int copy = openat(disk, partial, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    off_t offset = 0;
    ssize_t sent;
    while ((sent = sendfile(copy, fd, &offset, 1 << 30)) > 0) {}
    if (sent < 0 || close(copy) || renameat(disk, partial, disk, name)) abort();
}

static void forget_deleted(int disk, int folder) {
    DIR *kept = fdopendir(dup(disk));
    for (struct dirent *each; (each = readdir(kept));)
        if (each->d_name[0] != '.' && faccessat(folder, each->d_name, F_OK, 0))
            unlinkat(disk, each->d_name, 0);
    closedir(kept);
}

int fsync(int fd) {
    char link[32], path[PATH_MAX] = "";
    const char *cache = getenv("CACHE");
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, cache, strlen(cache))) return 0;
    const char *rest = path + strlen(cache);
    int disk = open(getenv("DISK"), O_RDONLY | O_DIRECTORY);
    if (!*rest) forget_deleted(disk, fd);
    else if (strrchr(rest, '/') == rest) keep_file(disk, fd, rest + 1);
    return close(disk);
}

int fdatasync(int fd) { return fsync(fd); }
