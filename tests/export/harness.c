// harness LIBRARY CALLS: makes the calls that `support.write_calls` has stored, and compares each output's bytes.
// It does so alone, then in eight threads that each have a context, and then on both sides of a fork.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "count_threads.h"
#include "model.h"

#define REQUIRE(condition, ...) ((condition) ? (void)0 : (fprintf(stderr, __VA_ARGS__), _exit(1)))
enum { THREADS = 8, TENSORS = model_INPUTS + model_OUTPUTS, MOST_CALLS = 8, MOST_AXES = 12 };

typedef struct {
    int64_t dtype, ndim, nbytes, offset, shape[MOST_AXES], strides[MOST_AXES];
} Record;

static struct {
    Record record;
    char *bytes;  // of exactly their size, so that valgrind sees any access beyond
} stored[MOST_CALLS][TENSORS];
static int calls;
static atomic_int compared, pooled;
static pthread_barrier_t all_open;

static __typeof__(model_open) *open_model;
static __typeof__(model_run) *run_model;
static __typeof__(model_error) *error_of;
static __typeof__(model_close) *close_model;
static __typeof__(model_set_thread_pool) *set_pool;

static void read_calls(const char *path) {
    FILE *file = fopen(path, "rb");
    REQUIRE(file, "cannot open %s\n", path);
    for (int n = 0; fread(&stored[n / TENSORS][n % TENSORS].record, sizeof(Record), 1, file); n++) {
        size_t nbytes = stored[n / TENSORS][n % TENSORS].record.nbytes;
        char *bytes = stored[n / TENSORS][n % TENSORS].bytes = malloc(nbytes);
        REQUIRE(fread(bytes, 1, nbytes, file) == nbytes, "%s is cut short\n", path);
        calls = (n + 1) / TENSORS;
    }
    fclose(file);
}

static DLTensor tensor_of(Record *record, char *bytes) {
    DLDataType type = {record->dtype & 255, record->dtype >> 8 & 255, 1};
    return (DLTensor){bytes, {kDLCPU, 0}, record->ndim, type, record->shape, record->strides, record->offset};
}

// The outputs are the caller's memory, which is not initialised, or else the context's.
static void call(model_context *context, int number, bool gives_outputs) {
    DLTensor tensors[TENSORS] = {0};
    for (int n = 0; n < (gives_outputs ? TENSORS : model_INPUTS); n++) {
        Record *record = &stored[number][n].record;
        tensors[n] = tensor_of(record, n < model_INPUTS ? stored[number][n].bytes : malloc(record->nbytes));
    }
    REQUIRE(!run_model(context, tensors, tensors + model_INPUTS), "call %d: %s\n", number, error_of(context));
    for (int n = model_INPUTS; n < TENSORS; n++, compared++) {
        DLTensor *got = &tensors[n], wanted = tensor_of(&stored[number][n].record, stored[number][n].bytes);
        bool is_same = got->ndim == wanted.ndim && !memcmp(&got->dtype, &wanted.dtype, sizeof got->dtype);
        size_t nbytes = stored[number][n].record.nbytes;
        for (int axis = 0; is_same && axis < got->ndim; axis++)
            is_same = got->shape[axis] == wanted.shape[axis] &&
                      (!nbytes || got->shape[axis] == 1 || got->strides[axis] == wanted.strides[axis]);
        char *first = (char *)got->data + got->byte_offset - wanted.byte_offset;
        is_same = is_same && !memcmp(first, wanted.data, nbytes);
        REQUIRE(is_same, "call %d: output %d differs\n", number, n - model_INPUTS);
        if (gives_outputs) free(got->data);
    }
}

static model_context *opened(int threads) {
    model_context *context;
    REQUIRE(!open_model(&context, threads), "%s\n", error_of(context));
    return context;
}

typedef struct {
    void (*task)(void *, int), *argument;
    int index;
} Job;

static void *do_job(void *pointer) {
    Job *job = pointer;
    job->task(job->argument, job->index);
    return NULL;
}

static void thread_for_each(void *counter, int count, void (*task)(void *, int), void *argument) {
    pthread_t threads[count];
    Job jobs[count];
    for (int n = 0; n < count; n++) {
        jobs[n] = (Job){task, argument, n};
        REQUIRE(!pthread_create(&threads[n], NULL, do_job, &jobs[n]), "cannot start a thread\n");
    }
    for (int n = 0; n < count; n++) pthread_join(threads[n], NULL);
    ++*(atomic_int *)counter;
}

static void last_to_first(void *counter, int count, void (*task)(void *, int), void *argument) {
    while (count--) task(argument, count);
    ++*(atomic_int *)counter;
}

// Half of the contexts have no other thread, two have workers, and two have the caller's pool.
static void *serve(void *pointer) {
    int number = (intptr_t)pointer;
    model_context *context = opened(number < 4 ? 1 : 2 + number % 2);
    if (number >= 6) REQUIRE(!set_pool(context, number == 6 ? thread_for_each : last_to_first, &pooled), "no pool\n");
    pthread_barrier_wait(&all_open);
    call(context, number % calls, number % 2);
    close_model(context);
    return NULL;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3, "usage: harness LIBRARY CALLS\n");
    void *library = dlopen(argv[1], RTLD_NOW);
    REQUIRE(library, "%s\n", dlerror());
    open_model = dlsym(library, "model_open"), close_model = dlsym(library, "model_close");
    run_model = dlsym(library, "model_run"), error_of = dlsym(library, "model_error");
    set_pool = dlsym(library, "model_set_thread_pool");
    read_calls(argv[2]);

    int before = count_threads(), status;
    model_context *context = opened(3);
    for (int n = 0; n < calls; n++) call(context, n, true);
    int workers = count_threads() - before;

    pthread_t threads[THREADS];
    pthread_barrier_init(&all_open, NULL, THREADS);
    for (intptr_t n = 0; n < THREADS; n++) REQUIRE(!pthread_create(&threads[n], NULL, serve, (void *)n), "no thread\n");
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);

    pid_t child = fork();
#ifdef NO_WORKERS_IN_CHILD
    static atomic_int uncounted;
    if (!child) set_pool(context, last_to_first, &uncounted);
#endif
    call(context, child ? 0 : calls - 1, false);
    close_model(context);
    for (int n = 0; n < calls * TENSORS; n++) free(stored[n / TENSORS][n % TENSORS].bytes);
    if (child) REQUIRE(waitpid(child, &status, 0) == child && !status, "the child has failed\n");
    printf("%d outputs, %d workers, %d kernels in pools\n", compared, workers, pooled);
}
