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
enum { CONTEXT = 0xc0, STREAM = 0x50, GRAPH = 0x60, EXECUTABLE = 0x70 };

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
static long nodes;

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
    return 0;
}
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = CONTEXT; return 0; }
int cuCtxPushCurrent(long context) { depth++; REQUIRE(context == CONTEXT); return 0; }
int cuCtxPopCurrent(long *context) { depth--; return 0; }
int cuStreamCreate(long *stream, unsigned flags) {
    REQUIRE(flags == 1);
    *stream = STREAM;
    return 0;
}
int cuStreamSynchronize(long stream) { REQUIRE(stream == STREAM); LOG("synchronize\n"); return 0; }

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
    REQUIRE(stream == STREAM); memcpy(to, from, size); return 0; }
COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyDtoHAsync) COPY(cuMemcpyDtoDAsync)

int cuEventCreate(void **event, unsigned flags) { REQUIRE(1); *event = malloc(1); return 0; }
int cuEventRecord(void *event, long stream) { REQUIRE(event && stream == STREAM); return 0; }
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
    return describe("launch", &(Node){function, {x, y, z}, {i, j, k}, shared, arguments, {extra}});
}

int cuGraphCreate(long *graph, unsigned flags) { REQUIRE(1); *graph = GRAPH, nodes = 0; return 0; }
int cuGraphAddKernelNode(long *made, long graph, long *after, size_t count, Node *node) {
    REQUIRE(graph == GRAPH);
    *made = ++nodes;
    for (size_t i = 0; i < count; i++) LOG("edge %ld %ld\n", after[i], *made);
    return describe("node", node);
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
int cuGraphDestroy(long graph) { REQUIRE(graph == GRAPH); LOG("destroy\n"); return 0; }
