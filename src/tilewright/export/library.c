// The C interface of an exported program. It takes tensors apart, owns memory and words the errors.
// All else is the image's own code, the same that runs in Python. `program.h` is written for each export.
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *title, *expected;
    int argument;  // its number among those that the kernels take
    bool has_gaps;
    int trimmed;  // if its shape depends on the data, its rank. The kernels take it as a longer vector.
} Tensor;

// The start of the weights, as `block_file.py` writes it.
typedef struct {
    char magic[8];
    uint32_t version, blocks;
    uint64_t nbytes, checksum;
    char identity[32];
} Header;

#include "public.h"
#include "program.h"
#include "linux.h"

#define EXPORTED __attribute__((visibility("default")))
#define AT(type, address) ((type *)(intptr_t)(address))
#define ADDRESS(pointer) ((int64_t)(intptr_t)(pointer))
#define CALL(function, ...) ((Function *)(code + function##_AT))(__VA_ARGS__)

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

__asm__(".section .rodata\n.balign 8\nplan: .incbin \"plan.bin\"\n"
        ".text\n.balign 64\ncode: .incbin \"code.bin\"\n.balign 4");
extern const char code[] __attribute__((visibility("hidden"))), plan[] __attribute__((visibility("hidden")));

enum { INPUTS = PUBLIC(INPUTS), OUTPUTS = PUBLIC(OUTPUTS), INVALID = PUBLIC(INVALID_ARGUMENT) };
enum { RESULTS = OUTPUTS + HAS_SHAPES };  // the last has the shapes of those that are trimmed
enum { GROWN = -1 };                      // a capacity was too small, and has been raised

typedef struct {
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} Axes;

typedef struct {
    Pages pages;
    Axes axes;
} Result;

typedef struct PUBLIC(context) {
    int failure;  // of opening it
    char message[2048];
    unsigned forks;
    bool is_bound;
    Pages weights, control, locals, table, arena;
    int64_t addresses[2 + CONSTANTS], given[1 + SOURCES];
    Operand operands[ARGUMENTS + 1];
    Axes axes[ARGUMENTS + 1];
    Result results[RESULTS + 1][2];  // two, so that one may be the next run's input
    Result *owned[RESULTS + 1];      // in this run
    PUBLIC(should_stop) * should_stop;
    void *user;
} Context;

static Context unallocated = {0};  // given when there is no memory for one
static const Argument *const wanted = (const Argument *)(plan + sizeof(Plan));

__attribute__((format(printf, 2, 3))) static void say(Context *context, const char *format, ...) {
    size_t length = strlen(context->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message + length, sizeof context->message - length, format, arguments);
    va_end(arguments);
}

#define FAIL(status, ...) (context->message[0] = 0, say(context, __VA_ARGS__), status)

static int no_memory(Context *context, uint64_t nbytes) {
    return FAIL(PUBLIC(OUT_OF_MEMORY), "too little memory for %" PRIu64 " more bytes", nbytes);
}

// Opening

static uint64_t checksum(const uint64_t *words, size_t nbytes) {
    uint64_t total = 0;
    for (size_t page = 0; page < nbytes / PAGE; page++) {
        uint64_t sum = 0;
        for (size_t n = page ? 0 : sizeof(Header) / 8; n < PAGE / 8; n++) sum += words[page * (PAGE / 8) + n];
        total += sum * (2 * page + 1);
    }
    return total;
}

static int map_weights(Context *context, const char *path) {
    uint64_t stamp = 0;
    int problem = map_file(path, &context->weights, &stamp), bad = PUBLIC(BAD_WEIGHTS);
    if (problem == ENOMEM) return no_memory(context, WEIGHTS_BYTES);
    if (problem) return FAIL(bad, "cannot read the weights, %s: %s", path, strerror(problem));
    const Header *header = (const Header *)context->weights.data;
    size_t nbytes = context->weights.nbytes;
    if (nbytes >= sizeof *header && (memcmp(header->magic, MAGIC, 8) || memcmp(header->identity, IDENTITY, 32)))
        return FAIL(bad, "the weights, %s, are damaged or belong to another export", path);
    if (nbytes != WEIGHTS_BYTES) {
        const char *fault = nbytes < WEIGHTS_BYTES ? "cut short" : "too long";
        return FAIL(bad, "the weights, %s, are %s: %zu bytes, of %zu", path, fault, nbytes, (size_t)WEIGHTS_BYTES);
    }
    // A file that still has its writer's stamp has not been touched, and need not be read.
    if (stamp != 1 + header->checksum % 999999999 && checksum((const uint64_t *)header, nbytes) != header->checksum)
        return FAIL(bad, "the weights, %s, are damaged: their checksum is wrong", path);
    return 0;
}

static int prepare(Context *context, int threads, const char *path) {
    if (threads < 0 || threads > MAX_THREADS)
        return FAIL(INVALID, "threads: expected 0 to %d, got %d", MAX_THREADS, threads);
    if (!path) return FAIL(INVALID, "path: expected that of the weights, got a null pointer");
    const char *missing = missing_feature();
    if (missing) return FAIL(PUBLIC(UNSUPPORTED), "this library needs %s, and the processor lacks %s", ISA, missing);
    int status = map_weights(context, path);
    if (status) return status;
    context->addresses[0] = ADDRESS(code);
    for (int n = 0; n < CONSTANTS; n++) context->addresses[1 + n] = ADDRESS(context->weights.data + constants_at[n]);
    context->addresses[1 + CONSTANTS] = ADDRESS(runs);

    long cores = threads ? threads : usable_cores();
    context->given[0] = threads = cores < MAX_THREADS ? cores : MAX_THREADS;
    size_t control_bytes = 8 * (SLOTS_AT + (size_t)threads * SLOT_WORDS);
    size_t local_bytes = (size_t)(threads - 1) * THREAD_BYTES;
    if (!reserve(&context->control, control_bytes) || !reserve(&context->locals, local_bytes))
        return no_memory(context, control_bytes + local_bytes);
    int64_t *control = (int64_t *)context->control.data;
    memcpy(control + HOST_AT, host_functions, sizeof host_functions);
    for (size_t n = 1; n < (size_t)threads; n++)
        control[SLOTS_AT + n * SLOT_WORDS + SLOT_LOCAL] = ADDRESS(context->locals.data + (n - 1) * THREAD_BYTES);
    context->forks = forks;
    return 0;
}

EXPORTED int PUBLIC(open_with_weights)(Context **opened, int threads, const char *path) {
    if (!opened) return INVALID;
    Context *context = calloc(1, sizeof *context);
    *opened = context ? context : &unallocated;
    return context ? context->failure = prepare(context, threads, path) : PUBLIC(OUT_OF_MEMORY);
}

EXPORTED int PUBLIC(open)(Context **opened, int threads) {
    return PUBLIC(open_with_weights)(opened, threads, usual_weights());
}

EXPORTED const char *PUBLIC(error)(const Context *context) {
    if (!context) return "context: expected one that has been opened, got a null pointer";
    return context == &unallocated ? "too little memory for a context" : context->message;
}

static int refusal(const Context *context) {
    return !context ? INVALID : context == &unallocated ? PUBLIC(OUT_OF_MEMORY) : context->failure;
}

static int64_t *pool_of(Context *context) {
    int64_t *control = (int64_t *)context->control.data;
    if (context->forks != forks) control[CONTROL_WORKERS] = control[CONTROL_BUSY] = 0, context->forks = forks;
    return control;
}

static void stop_workers(Context *context) {
    int64_t *control = pool_of(context);
    CALL(STOP, ADDRESS(control), 0, 0, 0, 0, 0);
    control[CONTROL_BUSY] = 0;
}

EXPORTED int PUBLIC(set_thread_pool)(Context *context, PUBLIC(parallel_for) * parallel_for, void *user) {
    if (refusal(context)) return refusal(context);
    stop_workers(context);
    pool_of(context)[CONTROL_PARALLEL_FOR] = ADDRESS(parallel_for);
    pool_of(context)[CONTROL_USER] = ADDRESS(user);
    return 0;
}

EXPORTED int PUBLIC(set_should_stop)(Context *context, PUBLIC(should_stop) * should_stop, void *user) {
    if (refusal(context)) return refusal(context);
    context->should_stop = should_stop, context->user = user;
    return 0;
}

static int64_t should_stop(const Context *context) { return context->should_stop(context->user) != 0; }

EXPORTED void PUBLIC(close)(Context *context) {
    if (!context || context == &unallocated) return;
    if (!context->failure) stop_workers(context);
    Pages *all[] = {&context->weights, &context->control, &context->locals, &context->table, &context->arena};
    for (size_t n = 0; n < sizeof all / sizeof *all; n++) release(all[n]);
    for (int n = 0; n < 2 * RESULTS; n++) release(&context->results[n / 2][n % 2].pages);
    free(context);
}

// Running

static const Tensor *tensor_of(int64_t argument) {
    const Tensor *tensor = tensors;
    while (tensor->argument != argument) tensor++;
    return tensor;
}

// Its bytes, and then each axis's size and stride.
static const int64_t *layout_of(const Context *context, int argument) {
    return AT(int64_t, AT(int64_t, ((Table *)context->table.data)->layouts)[argument]);
}

static void say_list(Context *context, const char *before, const int64_t *numbers, int64_t count, int step) {
    say(context, "%s(", before);
    for (int64_t n = 0; n < count; n++) say(context, "%s%" PRId64, n ? ", " : "", numbers[n * step]);
    say(context, ")");
}

static int mismatch(Context *context, int argument, bool is_bound) {
    const Operand *got = &context->operands[argument];
    const Axes *axes = &context->axes[argument];
    FAIL(0, "%s: expected %s", tensor_of(argument)->title, tensor_of(argument)->expected);
    if (is_bound) {
        say_list(context, "; in this call the shape ", layout_of(context, argument) + 1, got->ndim, 2);
        say_list(context, " and the strides ", layout_of(context, argument) + 2, got->ndim, 2);
    } else if (wanted[argument].is_written)
        say(context, ", with a place of its own for each element");
    say_list(context, "; got the shape ", axes->shape, got->ndim, 1);
    say_list(context, " and the strides ", axes->strides, got->ndim, 1);
    return INVALID;
}

static void set_operand(Context *context, int argument, int64_t data) {
    const Argument *own = &wanted[argument];
    int64_t shape = ADDRESS(context->axes[argument].shape), strides = ADDRESS(context->axes[argument].strides);
    context->operands[argument] = (Operand){data, own->dtype, own->ndim, shape, strides, own->itemsize, 0, 0};
}

// Whether its elements lie so close together that no offset in bytes overflows.
static bool is_compact(const Axes *axes, int ndim) {
    int64_t span = 0, reach;
    for (int axis = 0; axis < ndim; axis++) {
        if (__builtin_mul_overflow(axes->shape[axis] - 1, axes->strides[axis], &reach)) return false;
        if (reach < -MAX_ELEMENTS || reach > MAX_ELEMENTS || (span += llabs(reach)) > MAX_ELEMENTS) return false;
    }
    return true;
}

// It copies the axes, which may be those of one of the context's own results.
static int take(Context *context, const Tensor *own, const DLTensor *tensor) {
    const Argument *argument = &wanted[own->argument];
    Axes *axes = &context->axes[own->argument];
    DLDataType type = tensor->dtype;
    int64_t dtype = type.code | type.bits << 8 | (int64_t)type.lanes << 16, count = 1;
    if (tensor->device.device_type != kDLCPU)
        return FAIL(INVALID, "%s: expected the device kDLCPU, got %d", own->title, (int)tensor->device.device_type);
    if (dtype != argument->dtype)
        return FAIL(INVALID, "%s: expected %s; got the type {%d, %d, %d}", own->title, own->expected, type.code,
                    type.bits, type.lanes);
    if (tensor->ndim != argument->ndim)
        return FAIL(INVALID, "%s: expected %s; got a shape of %d axes", own->title, own->expected, (int)tensor->ndim);
    if (tensor->ndim && !tensor->shape) return FAIL(INVALID, "%s: expected a shape, got a null pointer", own->title);
    bool is_empty = false;
    for (int axis = tensor->ndim; axis--;) {
        int64_t size = axes->shape[axis] = tensor->shape[axis];
        axes->strides[axis] = tensor->strides && size > 1 ? tensor->strides[axis] : count;  // else it means nothing
        if (size < 0 || __builtin_mul_overflow(count, size ? size : 1, &count) || count > MAX_ELEMENTS)
            return FAIL(INVALID, "%s: expected sizes of zero or more, and at most 2**56 elements", own->title);
        is_empty |= !size;
    }
    if (!tensor->data && !is_empty) return FAIL(INVALID, "%s: expected data, got a null pointer", own->title);
    if (!is_empty && !is_compact(axes, tensor->ndim))
        return FAIL(INVALID, "%s: expected strides that span at most 2**56 elements", own->title);
    set_operand(context, own->argument, (uintptr_t)tensor->data + tensor->byte_offset);
    return 0;
}

static int bind_sizes(Context *context) {
    Table *table = (Table *)context->table.data;
    if (context->is_bound && !memcmp(AT(int64_t, table->given), context->given, sizeof context->given)) return 0;
    context->is_bound = false;
    int64_t status = SMALL_TABLE;
    for (size_t nbytes = 8 * ((const Plan *)plan)->table_words; status == SMALL_TABLE;) {
        if (!reserve(&context->table, nbytes)) return no_memory(context, nbytes);
        table = (Table *)context->table.data;
        int64_t addresses = ADDRESS(context->addresses), given = ADDRESS(context->given);
        status = CALL(BIND, ADDRESS(plan), addresses, given, ADDRESS(table), context->table.nbytes / 8, 0);
        nbytes = 3 * (size_t)(table->free - ADDRESS(table));
    }
    if (status) return FAIL(INVALID, "%s", status > 0 ? requirements[status - 1] : TOO_LARGE_MESSAGE);
    context->is_bound = true;
    return 0;
}

static bool is_lent(const Pages *pages, const DLTensor *tensors, int count) {
    for (int n = 0; n < count; n++)
        if ((uintptr_t)tensors[n].data - (uintptr_t)pages->data < pages->nbytes) return true;
    return false;
}

// Gives an output the context's own memory.
static int provide(Context *context, int output, const DLTensor *inputs, const DLTensor *outputs) {
    const Tensor *own = &tensors[INPUTS + output];
    const Argument *argument = &wanted[own->argument];
    const int64_t *layout = layout_of(context, own->argument);
    Result *result = context->results[output];
    for (; is_lent(&result->pages, inputs, INPUTS) || is_lent(&result->pages, outputs, OUTPUTS); result++)
        if (result != context->results[output])
            return FAIL(PUBLIC(OVERLAP), "%s: expected no tensor that was its result before the last run", own->title);
    if (!reserve(&result->pages, layout[0])) return no_memory(context, layout[0]);
    if (own->has_gaps) memset(result->pages.data, 0, layout[0]);
    Axes *axes = &context->axes[own->argument];
    int64_t data = ADDRESS(result->pages.data);
    for (int axis = 0; axis < argument->ndim; axis++) {
        int64_t size = axes->shape[axis] = layout[1 + 2 * axis], stride = axes->strides[axis] = layout[2 + 2 * axis];
        if (stride < 0 && layout[0]) data -= (size - 1) * stride * argument->itemsize;
    }
    set_operand(context, own->argument, data);
    context->owned[output] = result;
    return 0;
}

static int take_all(Context *context, const DLTensor *inputs, const DLTensor *outputs) {
    int64_t operands = ADDRESS(context->operands), found;
    int status = 0;
    if (INPUTS && !inputs) return FAIL(INVALID, "inputs: expected %d, got a null pointer", INPUTS);
    if (OUTPUTS && !outputs) return FAIL(INVALID, "outputs: expected %d, got a null pointer", OUTPUTS);
    for (int n = 0; n < INPUTS; n++)
        if ((status = take(context, &tensors[n], &inputs[n]))) return status;
    if ((found = CALL(SOLVE, ADDRESS(plan), operands, INPUTS, ADDRESS(context->given), 0, 0)))
        return mismatch(context, found - 1, false);
    if ((status = bind_sizes(context))) return status;
    int64_t table = ADDRESS(context->table.data);
    if ((found = CALL(CHECK, table, operands, INPUTS, 0, 0, 0))) return mismatch(context, found - 1, true);
    for (int n = 0; n < RESULTS && !status; n++) {
        const Tensor *own = &tensors[INPUTS + n];
        context->owned[n] = NULL;
        if (n == OUTPUTS || own->trimmed)
            status = provide(context, n, inputs, outputs);
        else if (own->argument >= INPUTS)
            status = outputs[n].data ? take(context, own, &outputs[n]) : provide(context, n, inputs, outputs);
        else if (outputs[n].data && outputs[n].data != inputs[own->argument].data)
            status = FAIL(INVALID, "%s: expected null data, since it is %s", own->title, tensors[own->argument].title);
    }
    if (status) return status;
    if ((found = CALL(CHECK, table, operands, ARGUMENTS, 0, 0, 0))) return mismatch(context, found - 1, true);
    if (!(found = CALL(OVERLAP, ADDRESS(plan), operands, 0, 0, 0, 0))) return 0;
    return FAIL(PUBLIC(OVERLAP), "%s: expected memory of its own, since it is written", tensor_of(found - 1)->title);
}

// A result whose shape depends on the data is made in the context's memory. A caller who knows the shape gets a copy.
static int hand_over(Context *context, int output, DLTensor made, DLTensor *given) {
    const Tensor *own = &tensors[INPUTS + output];
    const Result *results = context->results[output];
    if (!given->data || is_lent(&results[0].pages, given, 1) || is_lent(&results[1].pages, given, 1))
        return *given = made, 0;
    bool fits = given->device.device_type == kDLCPU && given->ndim == made.ndim && given->shape;
    size_t nbytes = made.shape[0] * made.strides[0] * wanted[own->argument].itemsize;
    for (int axis = 0; fits && axis < made.ndim; axis++)
        fits = given->shape[axis] == made.shape[axis] &&
               (!given->strides || !nbytes || made.shape[axis] == 1 || given->strides[axis] == made.strides[axis]);
    if (fits && !memcmp(&given->dtype, &made.dtype, sizeof made.dtype))
        return memcpy((char *)given->data + given->byte_offset, made.data, nbytes), 0;
    FAIL(0, "%s: expected null data, or %s", own->title, own->expected);
    say_list(context, "; in this call the shape ", made.shape, made.ndim, 1);
    return INVALID;
}

static int run_once(Context *context, const DLTensor *inputs, const DLTensor *outputs) {
    int status = take_all(context, inputs, outputs);
    if (status) return status;
    Table *table = (Table *)context->table.data;
    size_t nbytes = THREAD_BYTES + (size_t)table->scratch_bytes;
    if (!reserve(&context->arena, nbytes)) return no_memory(context, nbytes);
    int64_t arena = ADDRESS(context->arena.data), control = ADDRESS(pool_of(context));
    int64_t stop = context->should_stop ? ADDRESS(should_stop) : 0;
    int64_t fault = CALL(RUN, ADDRESS(table), ADDRESS(context->operands), arena, control, stop, ADDRESS(context));
    if (fault == RUN_STOPPED) return FAIL(PUBLIC(STOPPED), "stopped, as the caller asked");
    if (fault > 0 && capacity_of[fault - 1]) {
        int64_t size = AT(Table, arena + THREAD_BYTES + table->frame)->wanted;
        context->given[capacity_of[fault - 1]] = size > INT64_MAX / 2 ? INT64_MAX : size + size / 2;
        return GROWN;
    }
    return fault ? FAIL(INVALID, "%s", fault > 0 ? faults[fault - 1] : TOO_LARGE_MESSAGE) : 0;
}

// Starts again until the capacities are enough. Those of earlier runs may be too much for this one.
static int run_within_capacity(Context *context, const DLTensor *inputs, const DLTensor *outputs) {
    for (bool may_shrink = HAS_CAPACITIES;; may_shrink = false) {
        int status = GROWN;
        while (status == GROWN) status = run_once(context, inputs, outputs);
        if (!may_shrink || (status != INVALID && status != PUBLIC(OUT_OF_MEMORY))) return status;
        memset(context->given + 1, 0, SOURCES * sizeof *context->given);
    }
}

EXPORTED int PUBLIC(run)(Context *context, const DLTensor *inputs, DLTensor *outputs) {
    int status = refusal(context);
    if (status || (status = run_within_capacity(context, inputs, outputs))) return status;
    const int64_t *shape = HAS_SHAPES ? AT(int64_t, context->operands[ARGUMENTS - HAS_SHAPES].data) : NULL;
    for (int n = 0; n < OUTPUTS && !status; n++) {
        int argument = tensors[INPUTS + n].argument;
        const Operand *operand = &context->operands[argument];
        Result *result = context->owned[n];
        if (argument < INPUTS) outputs[n] = inputs[argument];
        if (!result) continue;
        Axes *axes = memcpy(&result->axes, &context->axes[argument], sizeof *axes);
        DLDataType type = {operand->dtype & 255, operand->dtype >> 8 & 255, 1};
        void *data = AT(void, operand->data);
        int rank = tensors[INPUTS + n].trimmed;
        for (int64_t axis = rank, count = 1; axis--; count *= shape[axis])
            axes->shape[axis] = shape[axis], axes->strides[axis] = count;
        DLTensor made = {data, {kDLCPU, 0}, rank ? rank : operand->ndim, type, axes->shape, axes->strides, 0};
        if (rank)
            status = hand_over(context, n, made, &outputs[n]), shape += rank;
        else
            outputs[n] = made;
    }
    return status;
}
