// Calls an exported model on the tensors in a file. It prints when the first result came, and the best call's seconds.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *taken(FILE *file, size_t nbytes) {
    void *data = malloc(nbytes + 1);
    if (fread(data, 1, nbytes, file) != nbytes) exit(1);
    return data;
}

// The arguments are the file, the number of calls, and where the first output goes.
int main(int count, char **arguments) {
    if (count != 4) return 2;
    static DLTensor inputs[model_INPUTS], outputs[model_OUTPUTS];
    FILE *file = fopen(arguments[1], "rb");
    for (DLTensor *input = inputs; input < inputs + model_INPUTS; input++) {
        int64_t *head = taken(file, 32), *shape = taken(file, 8 * head[2]);  // a type's code and bits, axes, bytes
        *input = (DLTensor){taken(file, head[3]), {kDLCPU, 0}, head[2], {head[0], head[1], 1}, shape, NULL, 0};
    }
    model_context *context;
    if (model_open(&context, 0) || model_run(context, inputs, outputs)) return puts(model_error(context)), 1;
    double first = now(), best = 1e9;
    for (int call = atoi(arguments[2]); call--;) {
        double start = now();
        model_run(context, inputs, outputs);
        double spent = now() - start;
        best = spent < best ? spent : best;
    }
    printf("%.6f %.9f\n", first, best);
    return fwrite(outputs->data, outputs->shape[0] * outputs->strides[0] * 4, 1, fopen(arguments[3], "wb")) != 1;
}
