/* Answers what torch asks of CUDA even when no tensor has values: there is one sm_90 device, and it is idle.
 * A call that allocates or launches is left to the real runtime, where it fails. */
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdint.h>

#define ANSWER(call, ...) cudaError_t call { __VA_ARGS__; return cudaSuccess; }

static void *new_handle(void) {
    static atomic_uintptr_t count;
    return (void *)(64 * ++count);
}

ANSWER(cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
ANSWER(cudaGetLastError(void))
ANSWER(cudaGetDeviceCount(int *count), *count = 1)
ANSWER(cudaGetDevice(int *index), *index = 0)
ANSWER(cudaSetDevice(int index))
ANSWER(cudaGetDeviceProperties(struct cudaDeviceProp *found, int index),
       *found = (struct cudaDeviceProp){.name = "fake", .major = 9, .warpSize = 32, .multiProcessorCount = 1})
ANSWER(cudaDeviceSynchronize(void))

ANSWER(cudaHostRegister(void *start, size_t size, unsigned flags))
ANSWER(cudaHostUnregister(void *start))

ANSWER(cudaDeviceGetStreamPriorityRange(int *low, int *high), *low = 0, *high = -1)
ANSWER(cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority), *stream = new_handle())
ANSWER(cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags))
ANSWER(cudaStreamSynchronize(cudaStream_t stream))
ANSWER(cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status),
       *status = cudaStreamCaptureStatusNone)
ANSWER(cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                size_t *count),
       *status = cudaStreamCaptureStatusNone)

ANSWER(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags), *event = new_handle())
ANSWER(cudaEventRecord(cudaEvent_t event, cudaStream_t stream))
ANSWER(cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags))
ANSWER(cudaEventQuery(cudaEvent_t event))
ANSWER(cudaEventSynchronize(cudaEvent_t event))
ANSWER(cudaEventDestroy(cudaEvent_t event))

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = 1;
    return 0;
}
