// Runs a CUDA kernel's source on the CPU, to test its arithmetic and indexing where there is no GPU.
// A block's threads are coroutines that take turns at each barrier. It shows nothing about speed or the driver.
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

#define MATH(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
MATH(sqrt) MATH(exp) MATH(log) MATH(expm1) MATH(log1p) MATH(sin) MATH(cos) MATH(sinh) MATH(cosh) MATH(tanh)
MATH(erf) MATH(atan) MATH(asinh) MATH(fabs) MATH(floor) MATH(ceil) MATH(rint)
inline float powf(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned THREADS = 256, STACK = 1 << 16;
static char stacks[THREADS][STACK];
static jmp_buf scheduler, threads[THREADS];  // swapcontext would make a system call at each switch
static unsigned started, finished;
static void (*body)(void**);
static void** arguments;

static void yield() {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void resume() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

static void thread_loop() {
  for (;;) {
    yield();
    body(arguments);
    finished++;
  }
}

static void start_thread() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = STACK;
  makecontext(&context, thread_loop, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns false if only some threads of a block reach a barrier.
static bool launch(void (*kernel)(void**), unsigned blocks, unsigned block_size, void** addresses) {
  body = kernel, arguments = addresses, gridDim.x = blocks, blockDim.x = block_size;
  for (; started < block_size; started++) threadIdx.x = started, start_thread();
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (finished = 0; finished < block_size;) {
      // The direction alternates between blocks, so that a missing barrier shows in one of them.
      for (unsigned i = 0; i < block_size; i++) threadIdx.x = blockIdx.x % 2 ? i : block_size - 1 - i, resume();
      if (finished && finished < block_size) return started = 0, false;
    }
  return true;
}

// Calls a kernel with the values at `addresses`, as cuLaunchKernel does.
template <class... Done> void call(void (*kernel)(Done...), void**, void (*)(), Done... values) { kernel(values...); }
template <class... All, class Next, class... Rest, class... Done>
void call(void (*kernel)(All...), void** addresses, void (*)(Next, Rest...), Done... values) {
  call(kernel, addresses + 1, (void (*)(Rest...)) nullptr, values..., *static_cast<Next*>(*addresses));
}

// Two numbers for each parameter, so that the caller can check its arguments: a kind, and a size in bytes.
// The kind is 'i', 'f' or 'V' (a struct), as in NumPy; or 'p' for a pointer, with the size of what it points at.
template <class A> struct Parameter {
  enum { kind = __is_class(A) ? 'V' : __is_same(A, double) ? 'f' : 'i', size = sizeof(A) };
};
template <class A> struct Parameter<A*> { enum { kind = 'p', size = sizeof(A) }; };
template <class... A> void describe(void (*)(A...), int* out) {
  ((*out++ = Parameter<A>::kind, *out++ = Parameter<A>::size), ...);
}

}  // namespace emulator

inline void __syncthreads() { emulator::yield(); }

#define EXPORT(kernel) \
  extern "C" void describe_##kernel(int* out) { emulator::describe(kernel, out); } \
  extern "C" int launch_##kernel(unsigned blocks, unsigned block_size, void** addresses) { \
    return emulator::launch([](void** a) { emulator::call(kernel, a, kernel); }, blocks, block_size, addresses); \
  }
