// A stand-in for libcuda.so.1, to test the CUDA backend through the real bindings without a GPU.
// Device memory is host memory. Kernels do not run: `driver_log` says what was asked for.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    NO_CONTEXT = 201
};
enum { CONTEXT = 0xc0, STREAM = 0x50, GRAPH = 0x60, EXECUTABLE = 0x70, CHILD = 0x80 };

typedef struct { char *name; int shared_limit; } Function;
typedef struct {
    Function *function;
    unsigned grid[3], block[3], shared;
    long **arguments;
    void *rest[3];
} Node;

char driver_log[1 << 20];
int logged_arguments = 2;  // the real driver learns this from the cubin
static __thread int depth;
static long nodes, streams, capturing;

#define LOG(...) sprintf(driver_log + strlen(driver_log), __VA_ARGS__)
#define REQUIRE(condition) if (depth != 1) return NO_CONTEXT; if (!(condition)) return INVALID_VALUE

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (status) *status = !*function;
    return 0;
}
int cuGetErrorString(int error, const char **text) { *text = "refused"; return 0; }
int cuInit(unsigned flags) { return setting("FAKE_GPUS", 1) ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_VERSION", 99000); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("FAKE_GPUS", 1); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? setting("FAKE_MAJOR", 9) : which == 16 ? 132 : which == 97 ? 232448 : 0;
    if (which == 1 || which == 10) *value = which == 1 ? 1024 : 32;  // block and warp sizes
    return 0;
}
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = CONTEXT; return 0; }
int cuCtxPushCurrent(long context) { depth++; REQUIRE(context == CONTEXT); return 0; }
int cuCtxPopCurrent(long *context) { depth--; return 0; }
int cuStreamCreate(long *stream, unsigned flags) {
    REQUIRE(flags == (streams > 0));  // only the working stream is ordered with the default one
    *stream = STREAM + streams++;
    return 0;
}
int cuStreamSynchronize(long stream) { REQUIRE(stream == STREAM); LOG("synchronize\n"); return 0; }
int cuStreamWaitEvent(long stream, void *event, unsigned flags) {
    REQUIRE(event);
    LOG("%ld waits for %ld\n", stream, *(long *)event);
    return 0;
}
int cuCtxSynchronize(void) { REQUIRE(1); LOG("synchronize all\n"); return 0; }
int cuPointerGetAttribute(int *ordinal, int which, void *at) { *ordinal = 0; return which != 9; }

int cuMemGetInfo(long *free, long *total) {
    REQUIRE(1);
    *free = 1L << 29, *total = 1L << 30;
    return 0;
}
int cuMemAlloc(void **address, size_t size) {
    REQUIRE(size);
    return size > 1L << 30 || posix_memalign(address, 256, size) ? OUT_OF_MEMORY : 0;
}
int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    return cuMemAlloc(address, size);
}
int cuMemFree(void *address) { REQUIRE(address); free(address); LOG("free\n"); return 0; }
#define COPY(name) int name(void *to, void *from, size_t size, long stream) { \
    REQUIRE(stream == (capturing ? capturing : STREAM)); memcpy(to, from, size); return 0; }
COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyDtoHAsync) COPY(cuMemcpyDtoDAsync)

int cuEventCreate(void **event, unsigned flags) { REQUIRE(1); *event = malloc(8); return 0; }
int cuEventRecord(void *event, long stream) { REQUIRE(event); *(long *)event = stream; return 0; }
int cuEventSynchronize(void *event) { REQUIRE(event); return 0; }
int cuEventElapsedTime(float *ms, void *start, void *end) {
    REQUIRE(start != end);
    *ms = 250;
    return 0;
}
int cuEventDestroy(void *event) { REQUIRE(event); free(event); return 0; }

int cuModuleLoadData(long *module, char *image) {
    REQUIRE(image);
    *module = 1;
    return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}
int cuModuleGetFunction(Function **function, long module, char *name) {
    REQUIRE(module == 1);
    *(*function = malloc(sizeof(Function))) = (Function){strdup(name), 48 << 10};
    return 0;
}
int cuFuncSetAttribute(Function *function, int which, int value) {
    REQUIRE(which == 8);
    function->shared_limit = value;
    return 0;
}

static int describe(const char *verb, Node *node) {
    unsigned *grid = node->grid, *block = node->block;
    REQUIRE(node->shared <= node->function->shared_limit && grid[1] < 65536);
    REQUIRE(block[1] == 1 && block[2] == 1 && !node->rest[0] && !node->rest[1] && !node->rest[2]);
    LOG("%s %s %ux%ux%u %u %u", verb, node->function->name, grid[0], grid[1], grid[2], block[0],
        node->shared);
    for (int i = 0; i < logged_arguments; i++) {
        REQUIRE(node->arguments[i] == node->arguments[0] + i);  // as a struct of pointers needs
        LOG(" %ld", *node->arguments[i]);
    }
    LOG("\n");
    return 0;
}
int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j,
                   unsigned k, unsigned shared, long stream, long **arguments, void *extra) {
    REQUIRE(stream == STREAM);
    long *unpacked[512];
    if (extra) {  // PyCUDA gives the arguments as one block
        long **options = extra;
        LOG("%ld bytes ", *options[3]);
        for (int n = 0; n < 512; n++) unpacked[n] = options[1] + n;
        arguments = unpacked, extra = 0;
    }
    return describe("launch", &(Node){function, {x, y, z}, {i, j, k}, shared, arguments, {extra}});
}

int cuGraphCreate(long *graph, unsigned flags) { REQUIRE(1); *graph = GRAPH, nodes = 0; return 0; }
int cuGraphAddKernelNode(long *made, long graph, long *after, size_t count, Node *node) {
    REQUIRE(graph == GRAPH);
    *made = ++nodes;
    for (size_t i = 0; i < count; i++) LOG("edge %ld %ld\n", after[i], *made);
    return describe("node", node);
}
int cuStreamBeginCapture(long stream, int mode) {
    REQUIRE(!capturing);
    capturing = stream;
    return 0;
}
int cuStreamEndCapture(long stream, long *graph) {
    REQUIRE(stream == capturing);
    *graph = CHILD, capturing = 0;
    return 0;
}
int cuGraphAddChildGraphNode(long *made, long graph, long *after, size_t count, long child) {
    REQUIRE(graph == GRAPH && child == CHILD);
    *made = ++nodes;
    for (size_t i = 0; i < count; i++) LOG("edge %ld %ld\n", after[i], *made);
    LOG("child\n");
    return 0;
}
int cuGraphAddDependencies(long graph, long *from, long *to, long *edge, size_t count) {
    REQUIRE(graph == GRAPH && count == 1 && *edge == 0x010001);  // the programmatic port and type
    LOG("programmatic %ld %ld\n", *from, *to);
    return 0;
}
int cuGraphInstantiateWithFlags(long *made, long graph, long flags) {
    REQUIRE(graph == GRAPH && !flags);
    *made = EXECUTABLE;
    return 0;
}
int cuGraphExecKernelNodeSetParams(long executable, long made, Node *node) {
    REQUIRE(executable == EXECUTABLE);
    LOG("%ld ", made);
    return describe("becomes", node);
}
#define QUEUE(name, verb) int name(long executable, long stream) { \
    REQUIRE(executable == EXECUTABLE && stream == STREAM); LOG(verb "\n"); return 0; }
QUEUE(cuGraphUpload, "upload") QUEUE(cuGraphLaunch, "replay")
int cuGraphExecDestroy(long executable) { REQUIRE(executable == EXECUTABLE); return 0; }
int cuGraphDestroy(long graph) {
    REQUIRE(graph == GRAPH || graph == CHILD);
    if (graph == GRAPH) LOG("destroy\n");
    return 0;
}

// What PyCUDA calls besides, and the names under which it links.
int cuModuleLoadDataEx(long *module, char *image) { return cuModuleLoadData(module, image); }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceComputeCapability(int *major, int *minor) { *major = 9, *minor = 0; return 0; }
int nothing(void) { return 0; }
#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target);
#define V2(name) ALIAS(name##_v2, name)
V2(cuCtxPushCurrent) V2(cuCtxPopCurrent) V2(cuMemGetInfo) V2(cuMemAlloc) V2(cuMemFree)
V2(cuMemcpyHtoDAsync) V2(cuMemcpyDtoHAsync) V2(cuMemcpyDtoDAsync) V2(cuEventDestroy)
V2(cuEventElapsedTime) ALIAS(cuStreamDestroy_v2, nothing) ALIAS(cuModuleUnload, nothing)
ALIAS(cuMemFreeHost, nothing) ALIAS(cuDevicePrimaryCtxRelease_v2, nothing)
ALIAS(cuCtxDetach, cuCtxPopCurrent)

// NCCL too, for a job of one rank.
typedef struct { char bytes[128]; } UniqueId;
const char *ncclGetErrorString(int error) { return "refused"; }
int ncclGetUniqueId(UniqueId *id) { memset(id, 7, sizeof *id); return 0; }
int ncclCommInitRank(long *communicator, int size, UniqueId id, int rank) {
    REQUIRE(size == 1 && !rank && id.bytes[0] == 7 && id.bytes[127] == 7);
    *communicator = 1L << 40;
    return 0;
}
static int collective(char *name, size_t count, int type, long communicator, long stream) {
    REQUIRE(communicator == 1L << 40 && stream == (capturing ? capturing : STREAM));
    LOG("%s %zu of type %d%s\n", name, count, type, capturing ? " captured" : "");
    return 0;
}
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, long ranks, long stream) {
    return op ? INVALID_VALUE : collective("all_reduce", count, type, ranks, stream);
}
int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, long ranks,
                      long stream) {
    return op ? INVALID_VALUE : collective("reduce_scatter", count, type, ranks, stream);
}
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, long ranks, long stream) {
    return root ? INVALID_VALUE : collective("broadcast", count, type, ranks, stream);
}
int ncclAllGather(void *from, void *to, size_t count, int type, long ranks, long stream) {
    return collective("all_gather", count, type, ranks, stream);
}
