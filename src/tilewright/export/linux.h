// Everything of an exported library that assumes Linux.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { HUGE_PAGE = 2 << 20, PATH_BYTES = 2 * PATH_MAX };

typedef struct {
    char *data;
    size_t nbytes;
} Pages;

static void *const host_functions[] = {HOST_FUNCTIONS};
static char weights_paths[2][PATH_BYTES];  // beside the library's file, and beside a link to it
static unsigned forks;                     // that have led to this process, each of which left the workers behind
static int64_t runs[2];                    // of all contexts, and a word of entropy

static void count_fork(void) { forks++; }

// At load, since the name may be relative to a working directory that then changes.
__attribute__((constructor)) static void locate(void) {
    Dl_info found;
    char real[PATH_MAX], given[PATH_MAX];
    pthread_atfork(NULL, NULL, count_fork);
    syscall(SYS_getrandom, &runs[1], sizeof *runs, 0);
    if (!dladdr((void *)locate, &found)) return;
    if (realpath(found.dli_fname, real)) {
        *strrchr(real, '/') = 0;
        snprintf(weights_paths[0], PATH_BYTES, "%s/%s", real, WEIGHTS_NAME);
    }
    snprintf(given, sizeof given, "%s", found.dli_fname);
    char *slash = strrchr(given, '/');
    if (slash) slash[1] = 0;
    if (realpath(slash ? given : ".", real)) snprintf(weights_paths[1], PATH_BYTES, "%s/%s", real, WEIGHTS_NAME);
}

static const char *usual_weights(void) {
    return weights_paths[access(weights_paths[0], F_OK) != 0 && access(weights_paths[1], F_OK) == 0];
}

static void release(Pages *pages) {
    if (pages->data) munmap(pages->data, pages->nbytes);
    *pages = (Pages){0};
}

// Makes room for so many bytes. It keeps what it had if that is enough, and if the system refuses.
static bool reserve(Pages *pages, size_t nbytes) {
    if (pages->data && pages->nbytes >= nbytes) return true;
    size_t grain = nbytes < HUGE_PAGE ? (size_t)getpagesize() : HUGE_PAGE;
    nbytes = (nbytes + (pages->data ? nbytes / 8 : 0)) / grain * grain + grain;  // what grows will grow again
    char *data = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return false;
    if (grain == HUGE_PAGE) madvise(data, nbytes, MADV_HUGEPAGE);
    release(pages);
    *pages = (Pages){data, nbytes};
    return true;
}

// Returns 0 or an error number. `stamp` gets the nanoseconds of its time of change.
static int map_file(const char *path, Pages *pages, uint64_t *stamp) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), problem = 0;
    if (file < 0) return errno;
    if (fstat(file, &status)) problem = errno;
    else if (!S_ISREG(status.st_mode)) problem = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    else if (status.st_size) {
        char *data = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0);
        if (data == MAP_FAILED) problem = errno;
        else *pages = (Pages){data, status.st_size}, *stamp = status.st_mtim.tv_nsec;
    }
    close(file);
    return problem;
}

static long number_in(const char *path, const char *format) {
    long number = 0;
    FILE *file = fopen(path, "re");
    if (file && fscanf(file, format, &number) != 1) number = 0;
    if (file) fclose(file);
    return number;
}

// Those that the process was given, or as many as its container's share of their time keeps busy.
static long usable_cores(void) {
    cpu_set_t masks[8];
    long cores = sched_getaffinity(0, sizeof masks, masks) ? 1 : CPU_COUNT_S(sizeof masks, masks);
    long quota = number_in("/sys/fs/cgroup/cpu.max", "%ld"), period = number_in("/sys/fs/cgroup/cpu.max", "%*s %ld");
    if (!period) {
        quota = number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "%ld");
        period = number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "%ld");
    }
    return quota > 0 && period > 0 && quota / period < cores ? (quota + period - 1) / period : cores;
}

// The first that the kernels need and this machine lacks, or null.
static const char *missing_feature(void) {
#ifdef __x86_64__
    static const struct {
        const char *name;
        unsigned leaf, subleaf, word, bit, state;
    } features[] = {FEATURES{0}};
    unsigned words[4], saved = 0, most = __get_cpuid_max(0, NULL);
    __cpuid(1, words[0], words[1], words[2], words[3]);
    if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    for (int n = 0; features[n].name; n++) {
        __cpuid_count(features[n].leaf, features[n].subleaf, words[0], words[1], words[2], words[3]);
        bool is_there = features[n].leaf <= most && words[features[n].word] >> features[n].bit & 1;
        if (!is_there || (saved & features[n].state) != features[n].state) return features[n].name;
    }
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (HAS_TILES && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return "the system's permission for AMX";
#else
    static const struct {
        const char *name;
        unsigned word, bit;
    } features[] = {FEATURES{0}};
    for (int n = 0; features[n].name; n++)
        if (!(getauxval(features[n].word) >> features[n].bit & 1)) return features[n].name;
    if (SVE_BITS && 8 * (prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK) != SVE_BITS) return "vectors of that width";
#endif
    return NULL;
}
