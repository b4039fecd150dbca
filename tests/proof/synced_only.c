/* Preloaded, it keeps in $DISK what a power cut would leave of the folder $CACHE:
   each file as it was at its last sync, and a deleted one until its folder is synced.
   A subfolder is kept only if $DISK already has it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

/* It reads through the caller's descriptor if it can: closing another would drop SQLite's locks. */
static void keep_file(int disk, int fd, const char *link, const char *name) {
    char partial[32];
    snprintf(partial, sizeof partial, ".%d", gettid());
    int source = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(link, O_RDONLY) : fd;
    int copy = openat(disk, partial, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    off_t offset = 0;
    ssize_t sent;
    while ((sent = sendfile(copy, source, &offset, 1 << 30)) > 0) {}
    if (sent < 0 || close(copy) || (renameat(disk, partial, disk, name) && errno != ENOENT)) abort();
    if (source != fd) close(source);
}

static void forget_deleted(int disk, int folder, const char *name) {
    DIR *kept = fdopendir(openat(disk, name, O_RDONLY | O_DIRECTORY));
    if (!kept) return;
    for (struct dirent *each; (each = readdir(kept));)
        if (each->d_name[0] != '.' && faccessat(folder, each->d_name, F_OK, 0))
            unlinkat(dirfd(kept), each->d_name, 0);
    closedir(kept);
}

int fsync(int fd) {
    char link[32], path[PATH_MAX] = "";
    struct stat found;
    const char *cache = getenv("CACHE");
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, cache, strlen(cache))) return 0;
    const char *name = path[strlen(cache)] ? path + strlen(cache) + 1 : ".";
    int disk = open(getenv("DISK"), O_RDONLY | O_DIRECTORY);
    if (fstat(fd, &found)) abort();
    if (S_ISDIR(found.st_mode)) forget_deleted(disk, fd, name);
    else keep_file(disk, fd, link, name);
    return close(disk);
}

int fdatasync(int fd) { return fsync(fd); }
