// Runs a grid on one host thread, with a fiber for each CUDA thread of a block.
//
// Each warp runs as far ahead of the others as the barriers allow, and every other block runs its
// warps and lanes backwards, so that a missing barrier gives wrong numbers. Kernels are compiled to
// call the sanitizers' functions below, which check the place and alignment of each access.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

struct uint3 { unsigned x, y, z; };
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
struct Fiber { jmp_buf place; State state; int line, shuffles; bool exists; };
struct Granule { unsigned short valid_bytes, device; };
const unsigned long HEAP_BYTES = 1ul << 34, GRANULE_BYTES = 256, STACK_BYTES = 1 << 16;

static void* reserve(unsigned long size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static Fiber fibers[1024], *current;
static char* stacks = (char*)reserve(1024 * STACK_BYTES);
static Granule* granules = (Granule*)reserve(HEAP_BYTES / GRANULE_BYTES * sizeof(Granule));
static jmp_buf scheduler;
static unsigned long long offered[2][1024];
static void (*kernel)(void**);
static void** arguments;
static int device;
static bool backwards;
static char fault[200];

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
char* heap = (char*)reserve(HEAP_BYTES);

// `address` is at the start of a granule.
void set_valid(unsigned long address, unsigned long size, int owner, bool is_valid) {
    Granule* granule = granules + (address - (unsigned long)heap) / GRANULE_BYTES;
    for (unsigned long at = 0; at < size; at += GRANULE_BYTES, ++granule) {
        unsigned short held = size - at < GRANULE_BYTES ? size - at : GRANULE_BYTES;
        *granule = {(unsigned short)(is_valid ? held : 0), (unsigned short)owner};
    }
}

// The device that has all of this range, -1 if none has, or -2 if it is the host's.
int owner_of(unsigned long address, unsigned long size) {
    unsigned long first = address - (unsigned long)heap, last = first + size - 1;
    if (first >= HEAP_BYTES) return -2;
    for (unsigned long index = first / GRANULE_BYTES; index < last / GRANULE_BYTES; ++index)
        if (granules[index].valid_bytes < GRANULE_BYTES) return -1;
    Granule end = granules[last / GRANULE_BYTES];
    return last % GRANULE_BYTES < end.valid_bytes ? end.device : -1;
}
}

static void pause(State state, int line) {
    current->state = state, current->line = line;
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static bool report(const char* what) {
    snprintf(fault, sizeof fault, "%s, in thread %u of block (%u, %u, %u)", what, threadIdx.x,
             blockIdx.x, blockIdx.y, blockIdx.z);
    return false;
}

static void fail(const char* what) {
    report(what);
    _longjmp(scheduler, 1);
}

static void serve() {
    for (;; pause(DONE, 0)) kernel(arguments);
}

__attribute__((noinline)) static void start(Fiber& fiber) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + (&fiber - fibers) * STACK_BYTES;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    fiber.exists = true;
    setcontext(&context);
}

__attribute__((noinline)) static bool resume(unsigned thread) {
    threadIdx.x = thread, current = fibers + thread;
    if (!_setjmp(scheduler)) current->exists ? _longjmp(current->place, 1) : start(*current);
    return !fault[0];
}

static bool agree(const Fiber* group, unsigned count) {
    for (unsigned n = 1; n < count; ++n) {
        if (group[n].state != group->state || group[n].line != group->line)
            return report("threads diverged at a shuffle or a barrier");
    }
    return true;
}

static bool run_block() {
    const unsigned warps = blockDim.x / 32;
    backwards = !backwards;
    for (unsigned n = 0; n < blockDim.x; ++n) fibers[n].shuffles = 0;
    do {
        for (unsigned n = 0; n < warps; ++n) {
            const unsigned first = 32 * (backwards ? warps - 1 - n : n);
            do {
                for (unsigned lane = 0; lane < 32; ++lane)
                    if (!resume(first + (backwards ? 31 - lane : lane))) return false;
                if (!agree(fibers + first, 32)) return false;
            } while (fibers[first].state == AT_SHUFFLE);
        }
        if (!agree(fibers, blockDim.x)) return false;
    } while (fibers->state == AT_BARRIER);
    return true;
}

// CuPy compiles with -ftz=true, so subnormal floats count as zero. Here doubles do too.
struct FlushingToZero {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushingToZero() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushingToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

extern "C" {
// Gives what went wrong, or null.
const char* launch(void (*call)(void**), void** given, const uint3* grid, unsigned threads, int on) {
    kernel = call, arguments = given, gridDim = *grid, blockDim = {threads, 1, 1}, device = on;
    fault[0] = 0;
    FlushingToZero flushing;
    const unsigned long count = (unsigned long)grid->x * grid->y * grid->z;
    const bool from_the_end = !backwards;
    for (unsigned long n = 0; n < count; ++n) {
        unsigned long block = from_the_end ? count - 1 - n : n;
        blockIdx = {unsigned(block % grid->x), unsigned(block / grid->x % grid->y),
                    unsigned(block / grid->x / grid->y)};
        if (run_block()) continue;
        for (Fiber& fiber : fibers) fiber.exists = false;
        return fault;
    }
    backwards = from_the_end;  // so the next launch takes the other order
    return nullptr;
}

void wait_for_block(int line) { pause(AT_BARRIER, line); }

// Lanes alternate between two sets of slots, so one that is ahead spoils nothing for the others.
unsigned long long exchange(unsigned mask, unsigned long long bits, int source_lane, int line) {
    if (mask != ~0u) fail("only whole warps are emulated");
    unsigned long long* slots = offered[current->shuffles++ % 2] + threadIdx.x / 32 * 32;
    slots[threadIdx.x % 32] = bits;
    pause(AT_SHUFFLE, line);
    return source_lane < 0 ? bits : slots[source_lane];
}

float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

static inline void check(unsigned long address, unsigned long size) {
    if (address - (unsigned long)heap >= HEAP_BYTES) {  // a local or shared variable
        if (address < 1 << 20) fail("a null pointer");
    } else if (owner_of(address, size) != device) {
        fail("an address outside this device's allocations");
    }
}

#define CHECKS(size) \
    void __asan_load##size##_noabort(unsigned long at) { check(at, size); } \
    void __asan_store##size##_noabort(unsigned long at) { check(at, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(unsigned long at, unsigned long size) { check(at, size); }
void __asan_storeN_noabort(unsigned long at, unsigned long size) { check(at, size); }
void misaligned(void*, void*) { fail("a misaligned address"); }
void __asan_handle_no_return() {}
}
