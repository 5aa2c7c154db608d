// calls SCENARIO [ARGUMENT]: uses the C interface of the three exports that test_interface.py makes.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "count_threads.h"
#include "decoder.h"
#include "editor.h"
#include "model.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define SHAPE(...) sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__}
#define STRIDES(...) (int64_t[]){__VA_ARGS__}

enum { ROWS = 200, WIDTH = 16, COLUMNS = 256, UNTOUCHED = -77, INVALID = model_INVALID_ARGUMENT };
static const DLDataType F32 = {kDLFloat, 32, 1}, S32 = {kDLInt, 32, 1}, S64 = {kDLInt, 64, 1}, F64 = {kDLFloat, 64, 1};

static DLTensor tensor(void *data, DLDataType type, int ndim, int64_t *shape) {
    return (DLTensor){data, {kDLCPU, 0}, ndim, type, shape, NULL, 0};
}

static float at(DLTensor of, int64_t row, int64_t column) {
    float *data = (float *)((char *)of.data + of.byte_offset);
    return of.strides ? data[row * of.strides[0] + column * of.strides[1]] : data[row * of.shape[1] + column];
}

// model(x, ids) is (x @ weights, x[ids]).

static model_context *context;
static float x[ROWS * WIDTH], product[ROWS * COLUMNS], picked[2 * WIDTH];
static int32_t ids[2];
static int64_t shapes[4][2];
static DLTensor in[2], out[2];

static void prepare(int rows) {
    memcpy(shapes, (int64_t[4][2]){{rows, WIDTH}, {2}, {rows, COLUMNS}, {2, WIDTH}}, sizeof shapes);
    for (int n = 0; n < ROWS * WIDTH; n++) x[n] = n % 11 - 5;
    for (int n = 0; n < ROWS * COLUMNS; n++) product[n] = picked[n % (2 * WIDTH)] = UNTOUCHED;
    ids[0] = rows - 1, ids[1] = 0;
    in[0] = tensor(x, F32, 2, shapes[0]), in[1] = tensor(ids, S32, 1, shapes[1]);
    out[0] = tensor(product, F32, 2, shapes[2]), out[1] = tensor(picked, F32, 2, shapes[3]);
}

static void check_results(void) {
    CHECK(out[0].shape[0] == in[0].shape[0] && out[1].shape[0] == in[1].shape[0]);
    for (int row = 0; row < in[0].shape[0]; row++)
        for (int column = 0; column < COLUMNS; column++) {
            float sum = 0;
            for (int k = 0; k < WIDTH; k++) sum += at(in[0], row, k) * ((k * COLUMNS + column) % 7 - 3);
            CHECK(at(out[0], row, column) == sum);
        }
    for (int n = 0; n < in[1].shape[0] * WIDTH; n++)
        CHECK(at(out[1], n / WIDTH, n % WIDTH) == at(in[0], ids[n / WIDTH], n % WIDTH));
}

static void works(int rows) {
    prepare(rows);
    CHECK(!model_run(context, in, out));
    check_results();
}

static void check_untouched(void) {
    for (int n = 0; n < ROWS * COLUMNS; n++) CHECK(product[n] == UNTOUCHED && picked[n % (2 * WIDTH)] == UNTOUCHED);
    for (int n = 0; n < ROWS * WIDTH; n++) CHECK(x[n] == n % 11 - 5);
}

static void refused(const char *title, DLTensor *inputs, DLTensor *outputs) {
    DLTensor before[2];
    memcpy(before, out, sizeof out);
    int status = model_run(context, inputs, outputs);
    printf("%s | %d | %s\n", title, status, model_error(context));
    CHECK(!memcmp(before, out, sizeof out));
    check_untouched();
    works(2);
    prepare(3);
}

#define REFUSED(title, ...) (__VA_ARGS__, refused(title, in, out))

static void wrong_calls(void) {
    CHECK(!model_open(&context, 2));
    prepare(3);
    refused("no inputs", NULL, out);
    refused("no outputs", in, NULL);
    REFUSED("no data", in[1].data = NULL);
    REFUSED("no shape", in[0].shape = NULL);
    REFUSED("no shape of an output", out[1].shape = NULL);
    REFUSED("device", in[0].device.device_type = (DLDeviceType)2);
    REFUSED("device of an output", out[0].device.device_type = (DLDeviceType)2);
    REFUSED("type", in[1].dtype = S64);
    REFUSED("lanes", in[0].dtype.lanes = 4);
    REFUSED("type of an output", out[0].dtype = F64);
    REFUSED("rank", in[0].ndim = 1000);
    REFUSED("negative rank", in[0].ndim = -1);
    REFUSED("shape", shapes[0][1] = 15);
    REFUSED("shape of an output", shapes[2][0] = 2);
    REFUSED("strides", in[0].strides = STRIDES(1, 3));
    REFUSED("strides of an output", out[0].strides = STRIDES(0, 1));
    REFUSED("negative size", shapes[0][0] = -3);
    REFUSED("absurd size", shapes[0][0] = INT64_MAX);
    REFUSED("absurd stride", in[0].strides = STRIDES(INT64_MIN, 1));
    REFUSED("stride that wraps", in[0].strides = STRIDES(WIDTH, ((int64_t)1 << 62) + 1));
    REFUSED("absurd result", shapes[0][0] = (int64_t)1 << 52, out[0].data = NULL);
    REFUSED("vast result", shapes[0][0] = (int64_t)1 << 48, out[0].data = NULL);
    REFUSED("output on an input", out[1].data = x + 8);
    REFUSED("output on an output", out[1].data = product + 3 * COLUMNS - 1);

    ids[1] = 3, out[0].data = out[1].data = NULL;  // only the kernel can tell, so the caller's memory might be written
    refused("index", in, out);
    model_close(context);
}

static void wrong_contexts(void) {
    prepare(3);
    CHECK(model_open(NULL, 1) == INVALID && model_open_with_weights(NULL, 1, "") == INVALID);
    CHECK(model_run(NULL, in, out) == INVALID && model_set_thread_pool(NULL, NULL, NULL) == INVALID);
    puts(model_error(NULL));
    model_close(NULL);
    for (int n = 0; n < 3; n++) {
        CHECK((n == 2 ? model_open_with_weights(&context, 1, NULL) : model_open(&context, n ? 1025 : -1)) == INVALID);
        CHECK(model_run(context, in, out) == INVALID && model_set_thread_pool(context, NULL, NULL) == INVALID);
        puts(model_error(context));
        model_close(context);
    }
    check_untouched();
}

static void opening(const char *weights) {
    int status = weights ? model_open_with_weights(&context, 0, weights) : model_open(&context, 0);
    printf("%d | %s\n", status, model_error(context));
    prepare(3);
    CHECK(model_run(context, in, out) == status);
    status ? check_untouched() : check_results();
    model_close(context);
}

static void few_elements(void) {
    CHECK(!model_open(&context, 2));
    prepare(1);  // an axis of one element may have any stride
    in[0].strides = STRIDES(INT64_MIN, 1), out[0].strides = STRIDES(INT64_MAX, 1);
    CHECK(!model_run(context, in, out));
    check_results();

    prepare(0);
    shapes[1][0] = 0, in[0].data = in[1].data = out[0].data = out[1].data = NULL;
    CHECK(!model_run(context, in, out));
    CHECK(out[0].shape[0] == 0 && out[0].shape[1] == COLUMNS && out[1].shape[0] == 0 && out[1].shape[1] == WIDTH);
    model_close(context);
    puts("done");
}

static void in_turn(void *most, int count, void (*task)(void *, int), void *argument) {
    if (count > *(int *)most) *(int *)most = count;
    while (count--) task(argument, count);
}

static void own_pool(void) {
    int most = 0;
    CHECK(!model_open(&context, 3) && !model_set_thread_pool(context, in_turn, &most));
    works(ROWS);
    printf("%d tasks, %d threads\n", most, count_threads());
    most = 0;
    CHECK(!model_set_thread_pool(context, NULL, NULL));
    works(ROWS);
    printf("%d tasks, %d threads\n", most, count_threads());
    CHECK(!model_set_thread_pool(context, in_turn, &most));
    works(ROWS);
    printf("%d tasks\n", most);
    model_close(context);
}

static void allow(size_t more) {
    struct rlimit limit;
    size_t pages;
    getrlimit(RLIMIT_AS, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_AS, &limit);
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%zu", &pages) == 1 && !fclose(file));
    limit.rlim_cur = pages * getpagesize() + more;
    CHECK(!setrlimit(RLIMIT_AS, &limit));
}

// The limit rises a page at a time, so each allocation fails in its turn. No worker finds room for its stack.
static void scarce_memory(void) {
    char last[2048] = "";
    int status = 1;
    prepare(ROWS);
    out[0].data = NULL;
    for (size_t more = 0; status; more += 4096) {
        allow(more);
        if (!(status = model_open(&context, 2))) break;
        CHECK(status == model_OUT_OF_MEMORY && model_run(context, in, out) == status);
        if (strcmp(last, model_error(context))) printf("open | %s\n", strcpy(last, model_error(context)));
        model_close(context);
    }
    for (size_t more = 0; allow(more), (status = model_run(context, in, out)); more += 4096) {
        CHECK(status == model_OUT_OF_MEMORY && !out[0].data && picked[0] == UNTOUCHED);
        if (strcmp(last, model_error(context))) printf("run | %s\n", strcpy(last, model_error(context)));
    }
    check_results();
    model_close(context);
}

// decoder(cache, token) is the cache with one more row, and the sum of that row by row.
static void growing_cache(void) {
    decoder_context *decoder;
    float token[512];
    DLTensor inputs[] = {tensor(NULL, F32, SHAPE(0, 512)), tensor(token, F32, SHAPE(1, 512))}, outputs[2];
    CHECK(!decoder_open(&decoder, 2) && !model_open(&context, 2));
    for (int step = 0; step < 50; step++) {
        for (int n = 0; n < 512; n++) token[n] = step + n;
        outputs[0].data = outputs[1].data = NULL;
        if (step % 7 == 6) {  // a wrong call leaves the cache as it is
            inputs[1].ndim = 1;
            CHECK(decoder_run(decoder, inputs, outputs) == decoder_INVALID_ARGUMENT);
            inputs[1].ndim = 2;
            works(2);
        }
        CHECK(!decoder_run(decoder, inputs, outputs) && outputs[0].shape[0] == step + 1);
        for (int n = 0; n < (step + 1) * 512; n++) CHECK(at(outputs[0], n / 512, n % 512) == n / 512 + n % 512);
        CHECK(((float *)outputs[1].data)[1] == (step + 1) * (step + 2) / 2);
        inputs[0] = outputs[0];
    }
    printf("%d rows\n", (int)inputs[0].shape[0]);
    decoder_close(decoder);
    model_close(context);
}

// editor(table, position, scale) multiplies that row of the table, and gives the table and its rows up to there.
static void in_place(void) {
    editor_context *editor;
    float table[4][3] = {{1, 2, 9}, {3, 4, 9}, {5, 6, 9}, {7, 8, 9}};
    int64_t position, positions[] = {1, 3, 1, 4, -1, INT64_MAX, INT64_MIN, 0, 0, 0};
    double scale = 2;
    DLTensor inputs[] = {
        tensor(table, F32, SHAPE(4, 2)), tensor(&position, S64, 0, NULL), tensor(&scale, F64, 0, NULL)};
    CHECK(!editor_open(&editor, 1));
    for (int n = 0; n < 10; n++, scale++) {
        DLTensor outputs[2] = {{.data = n == 8 ? x : NULL}};
        position = positions[n], inputs[0].strides = STRIDES(n == 7 ? 1 : 3, 1);
        int status = editor_run(editor, inputs, outputs);
        if (status) printf("%d | %s\n", status, editor_error(editor));
        else printf("%d rows, to %g\n", (int)outputs[1].shape[0], at(outputs[1], position, 1));
        CHECK(status || (outputs[0].data == table && outputs[0].strides[0] == 3));
    }
    for (int n = 0; n < 12; n++) printf("%g%c", table[n / 3][n % 3], n < 11 ? ' ' : '\n');
    editor_close(editor);
}

int main(int argc, char **argv) {
#define SCENARIO(name, ...) if (argc > 1 && !strcmp(argv[1], #name)) name(__VA_ARGS__)
    SCENARIO(wrong_calls);
    SCENARIO(wrong_contexts);
    SCENARIO(opening, argv[2]);
    SCENARIO(few_elements);
    SCENARIO(own_pool);
    SCENARIO(scarce_memory);
    SCENARIO(growing_cache);
    SCENARIO(in_place);
}
