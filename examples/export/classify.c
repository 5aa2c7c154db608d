// Names what a photograph shows, with the library that export_resnet.py has written to FOLDER.
//
//   cc examples/export/classify.c -IFOLDER -LFOLDER -lresnet -Wl,-rpath,'$ORIGIN' -o FOLDER/classify
//   FOLDER/classify FOLDER/photograph.ppm FOLDER/labels.txt
#include <stdio.h>
#include <stdlib.h>

#include "resnet.h"

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage: classify PHOTOGRAPH.ppm LABELS.txt");
    FILE *photograph = fopen(argv[1], "rb"), *labels = fopen(argv[2], "r");
    if (!photograph || !labels) fail("cannot open the photograph or the labels");

    unsigned width, height;
    if (fscanf(photograph, "P6 %5u %5u 255", &width, &height) != 2 || fgetc(photograph) != '\n')
        fail("expected a binary PPM file with 8 bits and no comments");
    size_t count = (size_t)height * width;
    uint8_t *pixels = malloc(3 * count);
    if (!pixels || fread(pixels, 3, count, photograph) != count) fail("cannot read the pixels");

    // resnet.h lists the inputs and outputs. The context provides an output that has no data.
    int64_t shape[] = {height, width, 3};
    DLTensor image = {.data = pixels, .device = {kDLCPU, 0}, .ndim = 3, .dtype = {kDLUInt, 8, 1}, .shape = shape};
    DLTensor outputs[resnet_OUTPUTS] = {0};
    resnet_context *context;
    if (resnet_open(&context, 0) || resnet_run(context, &image, outputs)) fail(resnet_error(context));
    int32_t best = *(int32_t *)outputs[0].data;
    float probability = *(float *)outputs[1].data;
    resnet_close(context);

    char label[256];
    for (int line = 0; line <= best; line++)
        if (!fgets(label, sizeof label, labels)) fail("there are too few labels");
    printf("%.1f%%  %s", 100 * probability, label);

    free(pixels);
    fclose(photograph);
    fclose(labels);
}
