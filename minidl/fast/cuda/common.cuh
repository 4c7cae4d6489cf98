// Put before every .cu file, after three definitions from launch.py:
//   T     the arrays' element type: Half, float or double
//   V     how many neighbouring elements a thread moves in one load
//   POOL  2 if a norm also pools, otherwise 1
// Blocks are one-dimensional, with a power of two of threads, at most 256. No header is needed, so NVRTC is quick.

#define KERNEL extern "C" __global__ void __launch_bounds__(256)
#define EACH _Pragma("unroll") for (int k = 0; k < V; k++)

typedef long long Index;

struct Half {
  unsigned short bits;
  Half() = default;
#ifdef __CUDACC__
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else  // the tests also compile this source for the CPU
  Half(float value) : bits(__builtin_bit_cast(unsigned short, _Float16(value))) {}
  operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
};

template <class Stored> struct Arithmetic { typedef float Type; };
template <> struct Arithmetic<double> { typedef double Type; };
typedef Arithmetic<T>::Type Real;  // what sums, statistics and parameters are held in

struct alignas(sizeof(T) * V) Pack { T v[V]; };

__device__ inline Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Whether `value` replaces `best` as the maximum so far: the first of equals stays, and so does the first NaN.
__device__ inline bool beats(Real value, Real best) { return value > best || (value != value && best == best); }

// Replaces each of `values` by its sum (or maximum) over the threads with the same threadIdx.x % columns.
// Every thread of the block must call it.
template <bool MAXIMUM = false, class Value, int N> __device__ void reduce(Value (&values)[N], int columns = 1) {
  __shared__ Value cells[N][256];
  int me = threadIdx.x;
  for (int k = 0; k < N; k++) cells[k][me] = values[k];
  __syncthreads();
  for (int step = blockDim.x / 2; step >= columns; step /= 2) {
    if (me < step)
      for (int k = 0; k < N; k++) {
        Value own = cells[k][me], other = cells[k][me + step];
        cells[k][me] = !MAXIMUM ? own + other : beats(other, own) ? other : own;
      }
    __syncthreads();
  }
  for (int k = 0; k < N; k++) values[k] = cells[k][me % columns];
  __syncthreads();
}

// An array of shape (outer, rows, channels), cut up for blocks. A block has `columns` packs of channels side by side,
// and walks down one of `chunks` interleaved shares of the rows. launch.py's Tiling has the same fields.
struct Tiling { int outer, rows, channels, chunks, columns; };

// One thread's part of a Tiling.
struct Place {
  int outer, chunk, packs, pack, first_row, row_step;
  bool inside, writes_sums;

  __device__ Place(const Tiling& t) {
    packs = t.channels / V;
    int tiles = (packs + t.columns - 1) / t.columns, depth = blockDim.x / t.columns;
    outer = blockIdx.x / tiles / t.chunks;
    chunk = blockIdx.x / tiles % t.chunks;
    pack = blockIdx.x % tiles * t.columns + threadIdx.x % t.columns;
    inside = pack < packs;
    writes_sums = inside && threadIdx.x < t.columns;
    first_row = inside ? chunk * depth + threadIdx.x / t.columns : t.rows;
    row_step = t.chunks * depth;
  }

  // Where this thread's pack of a row lies, in an array with `rows` rows.
  __device__ Index at(int row, int rows) const { return (Index(outer) * rows + row) * packs + pack; }
};
