// tiny: a program that tilewright has compiled, for x86_64 processors with sse41.
// Link with -ltiny, and keep tiny.weights beside the library.
//
// Inputs, in order:
//   input 0 (batch['ids'][0]): s32 {kDLInt, 32, 1}, shape (count)
//   input 1 (batch['x']): f32 {kDLFloat, 32, 1}, shape (rows, 8)
//   input 2 (scale): f64 {kDLFloat, 64, 1}, shape ()
//
// Outputs, in order:
//   output 0 (out[0]): f32 {kDLFloat, 32, 1}, shape (rows, 5)
//   output 1 (out[1]['rows']): f32 {kDLFloat, 32, 1}, shape (count, 8)
//
// A name in a shape stands for any size, which the inputs tell. Strides count elements, and null strides mean
// row-major. A tensor must have the strides that are listed above, and be row-major if none are.
#ifndef TILEWRIGHT_tiny_H
#define TILEWRIGHT_tiny_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// As DLPack has them. A program that uses DLPack's own header includes that first.
#if !defined(DLPACK_DLPACK_H_) && !defined(TILEWRIGHT_DLTENSOR)
#define TILEWRIGHT_DLTENSOR
typedef enum { kDLCPU = 1 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;
typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;
typedef struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} DLTensor;
#endif

enum { tiny_INPUTS = 3, tiny_OUTPUTS = 2 };

// What the functions return, besides 0 for success. After each, tiny_error has the cause.
enum {
    tiny_INVALID_ARGUMENT = 1,
    tiny_UNSUPPORTED = 2,  // this processor lacks an instruction
    tiny_BAD_WEIGHTS = 3,
    tiny_OUT_OF_MEMORY = 4,
    tiny_OVERLAP = 5  // a tensor that is written lies among another's addresses
};

// It serves one thread at a time. Contexts, and processes, share the weights' pages.
// A forked child may go on using one, unless it was running at the fork.
typedef struct tiny_context tiny_context;

// `threads` share each kernel, the caller among them: 0 is as many as the process may use. Results do not depend on it.
// If it fails it still gives a context, for tiny_error and tiny_close.
int tiny_open(tiny_context **context, int threads);

// The same, with the weights in another place.
int tiny_open_with_weights(tiny_context **context, int threads, const char *path);

// An output whose `data` is null is filled in whole, with memory that the context owns until its next run. That run
// may take it as an input. A call with wrong tensors writes nothing. An index that is out of range shows only while
// the kernels run, so what they write is then unspecified.
int tiny_run(tiny_context *context, const DLTensor *inputs, DLTensor *outputs);

// Of the last call that did not return 0.
const char *tiny_error(const tiny_context *context);

void tiny_close(tiny_context *context);

// A thread pool: it calls `task(argument, index)` once for each index below `count`, and returns when all have.
// They may run in any order and on any threads, since none waits for another.
typedef void tiny_parallel_for(void *user, int count, void (*task)(void *argument, int index), void *argument);

// From now on the context starts no thread, and gives this pool up to `threads` tasks at a time. Null undoes it.
int tiny_set_thread_pool(tiny_context *context, tiny_parallel_for *parallel_for, void *user);

#ifdef __cplusplus
}
#endif

#endif
