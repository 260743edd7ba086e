/* The CUDA runtime: the calls that nvcc generates to register and launch kernels, and those that ask about them. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "validation.h"
#include "ledger.h"
#include "memory.h"

/* Arguments of <<<...>>> may launch kernels themselves. */
enum { MAX_NESTED_LAUNCHES = 16 };

typedef struct Variable {
    const void *symbol;
    size_t size;
    void *storage;
    struct Variable *next;
} Variable;

static _Atomic(Variable *) variables;
static _Thread_local Launch configurations[MAX_NESTED_LAUNCHES];
static _Thread_local unsigned pushed;

Module *__cudaRegisterFatBinary(const void *wrapper) { return register_module(unwrapped(wrapper)); }

void __cudaRegisterFatBinaryEnd(Module *module) {}

char __cudaInitModule(Module *module) { return 1; }

/* This runs at exit too, while other threads may still be launching, so nothing is freed. */
void __cudaUnregisterFatBinary(Module *module) { module->unloaded = true; }

void __cudaRegisterFunction(Module *module, const void *stub, char *on_device, const char *name) {
    register_kernel(module, stub, name);
}

void __cudaRegisterVar(Module *module, const void *symbol, char *on_device, const char *name, int external,
                       size_t size) {
    Variable *variable = malloc(sizeof *variable);
    *variable = (Variable){.symbol = symbol, .size = size};
    while (!atomic_compare_exchange_weak(&variables, &variable->next, variable)) continue;
}

void __cudaRegisterManagedVar(Module *module, void **pointer, char *on_device, const char *name, int external,
                              size_t size) {
    *pointer = calloc(1, size);
}

static int symbol_address(void **address, const void *symbol) {
    Variable *variable = variables;
    while (variable && variable->symbol != symbol) variable = variable->next;
    if (!variable) return cudaErrorInvalidSymbol;
    return (variable->storage ? 0 : allocate(&variable->storage, variable->size, ON_DEVICE))
               ?: PUT(address, variable->storage);
}

cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) {
    return RUNTIME(symbol_address(address, symbol));
}

cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size, size_t offset,
                                    enum cudaMemcpyKind kind, cudaStream_t stream) {
    void *to = NULL;
    return RUNTIME(symbol_address(&to, symbol) ?: copy((char *)to + offset, from, size, stream));
}

cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                               enum cudaMemcpyKind kind) {
    return cudaMemcpyToSymbolAsync(symbol, from, size, offset, kind, NULL);
}

cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset, enum cudaMemcpyKind kind) {
    void *from = NULL;
    return RUNTIME(symbol_address(&from, symbol) ?: copy(to, (char *)from + offset, size, NULL));
}

static Launch plain_launch(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return (Launch){
        .grid = grid, .block = block, .shared = shared, .stream = stream, .shape_error = cudaErrorInvalidConfiguration};
}

static Launch configured_launch(const cudaLaunchConfig_t *config) {
    Launch launch = plain_launch(config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
    for (unsigned index = 0; index < config->numAttrs; index++) {
        const cudaLaunchAttribute *attribute = &config->attrs[index];
        if (attribute->id != cudaLaunchAttributeClusterDimension) continue;
        launch.cluster = (dim3){attribute->val.clusterDim.x, attribute->val.clusterDim.y, attribute->val.clusterDim.z};
    }
    return launch;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configurations[pushed++ % MAX_NESTED_LAUNCHES] = plain_launch(grid, block, shared, stream);
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    const Launch *launch = &configurations[--pushed % MAX_NESTED_LAUNCHES];
    *grid = launch->grid;
    *block = launch->block;
    *shared = launch->shared;
    *stream = launch->stream;
    return cudaSuccess;
}

/* A kernel has one handle, under all of CUDA's names for it. */
static cudaError_t same_handle(const void **handle, const void *stub) { return PUT(handle, stub); }
EXPORT_AS(__cudaGetKernel, same_handle);
EXPORT_AS(cudaGetKernel, same_handle);
EXPORT_AS(cudaGetFuncBySymbol, same_handle);

static cudaError_t launch_kernel(const void *handle, dim3 grid, dim3 block, void **arguments, size_t shared,
                                 cudaStream_t stream) {
    Launch launch = plain_launch(grid, block, shared, stream);
    return RUNTIME(validate_launch(handle, &launch));
}
EXPORT_AS(cudaLaunchKernel, launch_kernel);
EXPORT_AS(cudaLaunchCooperativeKernel, launch_kernel);
EXPORT_AS(__cudaLaunchKernel, launch_kernel);
EXPORT_AS(__cudaLaunchKernel_ptsz, launch_kernel);

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *handle, void **arguments) {
    Launch launch = configured_launch(config);
    return RUNTIME(validate_launch(handle, &launch));
}

/* Only the fields that every CUDA 12 and 13 caller has room for. */
static int read_attributes(struct cudaFuncAttributes *out, const void *handle) {
    int shared = 0;
    if (!out) return cudaErrorInvalidValue;
    memset(out, 0, offsetof(struct cudaFuncAttributes, clusterDimMustBeSet));
    int error = kernel_attribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
                    ?: kernel_attribute(&out->maxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
                    ?: kernel_attribute(&out->numRegs, CU_FUNC_ATTRIBUTE_NUM_REGS, handle)
                    ?: kernel_attribute(&out->ptxVersion, CU_FUNC_ATTRIBUTE_PTX_VERSION, handle)
                    ?: kernel_attribute(&out->binaryVersion, CU_FUNC_ATTRIBUTE_BINARY_VERSION, handle)
                    ?: kernel_attribute(&out->maxDynamicSharedSizeBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, handle);
    out->sharedSizeBytes = shared;
    return error;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *handle) {
    return RUNTIME(read_attributes(attributes, handle));
}

static cudaError_t set_attribute(const void *handle, int attribute, int value) {
    return RUNTIME(set_kernel_attribute(handle, attribute, value));
}
EXPORT_AS(cudaFuncSetAttribute, set_attribute);
EXPORT_AS(cudaKernelSetAttributeForDevice, set_attribute);

cudaError_t cudaFuncSetCacheConfig(const void *handle, enum cudaFuncCache preference) { return RUNTIME(0); }

static cudaError_t occupancy(int *blocks, const void *handle, int threads, size_t shared) {
    return RUNTIME(resident_blocks(blocks, handle, threads, shared));
}
EXPORT_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, occupancy);
EXPORT_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, occupancy);

cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *handle, const cudaLaunchConfig_t *config) {
    Launch launch = configured_launch(config);
    return RUNTIME(resident_clusters(clusters, handle, &launch));
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int *size, const void *handle, const cudaLaunchConfig_t *config) {
    return RUNTIME(largest_cluster(size, handle));
}

#if CUDART_VERSION >= 12080
cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code, enum cudaJitOption *jit_options,
                                void **jit_values, unsigned jit_count, enum cudaLibraryOption *options, void **values,
                                unsigned count) {
    const char *caller = library_at(__builtin_return_address(0));
    return RUNTIME(PUT(library, (cudaLibrary_t)load_module(code, caller)));
}

cudaError_t cudaLibraryLoadFromFile(cudaLibrary_t *library, const char *path, enum cudaJitOption *jit_options,
                                    void **jit_values, unsigned jit_count, enum cudaLibraryOption *options,
                                    void **values, unsigned count) {
    return RUNTIME(load_module_file((Module **)library, path));
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
    return RUNTIME(kernel_named((Kernel **)kernel, (Module *)library, name));
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) { return RUNTIME(unload_module((Module *)library)); }
#endif
