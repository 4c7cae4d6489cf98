// Every norm, on x arranged as (outer, rows, channels). One statistic covers all rows of one outer index and a group of
// neighbouring channels; weight and bias have a value for each channel. normalization.py arranges the axes.
// With POOL = 2 the rows are an image's pixels, and a Tiling's row stands for a 2x2 window of them.
// Only x is saved: the backward kernels work out again what the ReLU cut and which pixel won.

struct Norm {
  const Real *mean, *residue, *var;  // (outer, groups). `residue` is what rounding took from the mean, or null
  const Real *weight, *bias;         // (channels,), or null
  double eps;
  Index group_width, image_width, relu;
};

constexpr int CELLS = POOL * POOL;

// Where a block's sums for this thread's channels go. `sums` has shape (outer, chunks, 2, channels).
// Only these are double, since most cards do that at 1/32 of the speed or less.
__device__ double* own_sums(double* sums, const Tiling& t, const Place& p) {
  return sums + (Index(p.outer) * t.chunks + p.chunk) * 2 * t.channels + p.pack * V;
}

// Adds up `sums` over a run of (outer, chunk) pairs and a run of channels, times `weight` if there is one.
__device__ void total_sums(const double* sums, int channels, Index first_part, Index parts, int first_channel,
                           int width, const Real* weight, double (&totals)[2]) {
  totals[0] = totals[1] = 0;
  for (Index i = threadIdx.x; i < parts * width; i += blockDim.x) {
    int channel = first_channel + i % width;
    const double* own = sums + (first_part + i / width) * 2 * channels + channel;
    double factor = weight ? weight[channel] : 1;
    totals[0] += factor * own[0];
    totals[1] += factor * own[channels];
  }
  reduce(totals);
}

// Sums are taken around a group's first value, so that a large mean does not cancel the variance.
__device__ double pivot(const T* x, const Tiling& t, int outer, int channel, int group_width) {
  return Real(x[Index(outer) * t.rows * t.channels + channel / group_width * group_width]);
}

// Each block's sums of (x - pivot) and its square. Rows are never pooled here.
KERNEL moments(const Pack* x, Tiling t, int group_width, int center, double* sums) {
  Place p(t);
  Real own_pivot[V] = {}, sum[V] = {}, squares[V] = {};
  if (center && p.first_row < t.rows) {  // a pivot for each thread: one outlier cannot spoil the whole group
    Pack first = x[p.at(p.first_row, t.rows)];
    EACH own_pivot[k] = first.v[k];
  }
  int count = 0;
#pragma unroll 4
  for (int row = p.first_row; row < t.rows; row += p.row_step, count++) {
    Pack values = x[p.at(row, t.rows)];
    EACH {
      Real offset = Real(values.v[k]) - own_pivot[k];
      sum[k] += offset;
      squares[k] += offset * offset;
    }
  }

  // The block's threads move their sums to one pivot near their common mean, and add them up.
  Real common[V] = {}, counts[1] = {Real(count)};
  reduce(counts, t.columns);
  if (center) {
    Pack corner = x[p.inside ? p.at(p.chunk * (blockDim.x / t.columns), t.rows) : 0];
    EACH common[k] = count ? sum[k] + count * (own_pivot[k] - Real(corner.v[k])) : 0;
    reduce(common, t.columns);
    if (count) EACH {
      common[k] = Real(corner.v[k]) + common[k] / counts[0];
      Real shift = own_pivot[k] - common[k], moved = sum[k] + count * shift;
      squares[k] += shift * (sum[k] + moved);
      sum[k] = moved;
    }
    reduce(sum, t.columns);
  }
  reduce(squares, t.columns);
  if (!p.writes_sums) return;
  double* own = own_sums(sums, t, p);
  EACH {
    double shift = center ? common[k] - pivot((const T*)x, t, p.outer, p.pack * V + k, group_width) : 0;
    own[k] = sum[k] + counts[0] * shift;
    own[t.channels + k] = center ? squares[k] + shift * (sum[k] + own[k]) : squares[k];
  }
}

// A block for each statistic. `kept` has three rows (mean, residue, var); the other two outputs are the caller's.
KERNEL finish_moments(const T* x, const double* sums, Tiling t, int group_width, int center, double correction,
                      Real* kept, Real* mean_out, Real* var_out) {
  int groups = t.channels / group_width, i = blockIdx.x, outer = i / groups, channel = i % groups * group_width;
  double totals[2], count = double(t.rows) * group_width;
  total_sums(sums, t.channels, Index(outer) * t.chunks, t.chunks, channel, group_width, nullptr, totals);
  if (threadIdx.x) return;
  double origin = center ? pivot(x, t, outer, channel, group_width) : 0, shift = center ? totals[0] / count : 0;
  double spread = totals[1] - count * shift * shift;
  Real mean = origin + shift;
  kept[i] = mean_out[i] = mean;
  kept[Index(gridDim.x) + i] = (origin - mean) + shift;
  kept[2 * Index(gridDim.x) + i] = var_out[i] = (spread < 0 ? 0 : spread) / (count - correction);
}

// What a thread knows about its V channels.
struct Channels {
  Real mean[V], residue[V], inverse_std[V], gain[V], bias[V];
  int statistic[V];

  __device__ Channels(const Norm& n, const Tiling& t, const Place& p) {
    int width = n.group_width;
    EACH {
      int channel = p.inside ? p.pack * V + k : 0, i = p.outer * (t.channels / width) + channel / width;
      statistic[k] = i;
      mean[k] = n.mean[i];
      residue[k] = n.residue ? n.residue[i] : 0;
      inverse_std[k] = 1 / sqrt(n.var[i] + Real(n.eps));
      gain[k] = n.weight ? n.weight[channel] * inverse_std[k] : inverse_std[k];
      bias[k] = n.bias ? n.bias[channel] : 0;
    }
  }

  __device__ Real centered(T value, int k) const { return Real(value) - mean[k] - residue[k]; }
};

// The pixels behind one output row.
struct Window {
  Index at[CELLS];
  Pack cells[CELLS];

  __device__ Window(const Pack* x, const Norm& n, const Tiling& t, const Place& p, int row) {
    int width = n.image_width, across = width / POOL;
    int corner = POOL == 1 ? row : row / across * POOL * width + row % across * POOL;
#pragma unroll
    for (int j = 0; j < CELLS; j++) {
      at[j] = p.at(corner + j / POOL * width + j % POOL, t.rows * CELLS);
      cells[j] = x[at[j]];
    }
  }
};

// One channel's output for a Window, and where it came from.
struct Winner {
  Real value, centered;
  int cell;
  bool cut;

  __device__ Winner(const Window& window, const Channels& c, int k, bool relu) {
#pragma unroll
    for (int j = 0; j < CELLS; j++) {
      Real offset = c.centered(window.cells[j].v[k], k);
      Real y = T(fma(offset, c.gain[k], c.bias[k]));  // rounded as stored, so that ties fall as without fusion
      if (j == 0 || beats(y, value)) value = y, centered = offset, cell = j;
    }
    cut = relu && value <= 0;
  }
};

KERNEL forward(const Pack* __restrict__ x, Norm n, Tiling t, Pack* __restrict__ y) {
  Place p(t);
  Channels c(n, t, p);
#pragma unroll 2
  for (int row = p.first_row; row < t.rows; row += p.row_step) {
    Window window(x, n, t, p, row);
    Pack result;
    EACH {
      Winner winner(window, c, k, n.relu);
      result.v[k] = winner.cut ? 0 : winner.value;
    }
    y[p.at(row, t.rows)] = result;
  }
}

// Each block's sums of g and g * xhat, where g is the gradient before the ReLU and the pool.
KERNEL gradient_sums(const Pack* x, const Pack* dy, Norm n, Tiling t, double* sums) {
  Place p(t);
  Channels c(n, t, p);
  Real sum[V] = {}, products[V] = {};
#pragma unroll 2
  for (int row = p.first_row; row < t.rows; row += p.row_step) {
    Window window(x, n, t, p, row);
    Pack upstream = dy[p.at(row, t.rows)];
    EACH {
      Winner winner(window, c, k, n.relu);
      Real g = winner.cut ? 0 : Real(upstream.v[k]);
      sum[k] += g;
      products[k] += g * winner.centered;
    }
  }
  reduce(sum, t.columns);
  reduce(products, t.columns);
  if (!p.writes_sums) return;
  double* own = own_sums(sums, t, p);
  EACH {
    own[k] = sum[k];
    own[t.channels + k] = products[k] * c.inverse_std[k];
  }
}

// A block for each statistic writes sum(weight g) * mean_factor and sum(weight g xhat) * var_factor to the two rows of
// `through`. Any further blocks write one channel's dbias and dweight.
KERNEL finish_gradients(const double* sums, Norm n, Tiling t, double mean_factor, double var_factor, Real* through,
                        Real* dbias, Real* dweight) {
  int width = n.group_width, groups = t.channels / width, statistics = t.outer * groups, i = blockIdx.x;
  double totals[2];
  if (i < statistics) {
    total_sums(sums, t.channels, Index(i / groups) * t.chunks, t.chunks, i % groups * width, width, n.weight, totals);
    if (threadIdx.x) return;
    through[i] = mean_factor ? totals[0] * mean_factor : 0;
    through[Index(statistics) + i] = totals[1] * var_factor;
  } else {
    total_sums(sums, t.channels, 0, Index(t.outer) * t.chunks, i - statistics, 1, nullptr, totals);
    if (threadIdx.x) return;
    dbias[i - statistics] = totals[0];
    dweight[i - statistics] = totals[1];
  }
}

// dx = (weight g - through[0] - xhat through[1]) / std. `through` is null if the statistics did not come from x.
KERNEL input_gradient(const Pack* __restrict__ x, const Pack* __restrict__ dy, Norm n, Tiling t, const Real* through,
                      Pack* __restrict__ dx) {
  Place p(t);
  Channels c(n, t, p);
  Real offset[V] = {}, slope[V] = {};
  if (through) EACH {
    Index statistics = t.outer * (t.channels / int(n.group_width));
    offset[k] = through[c.statistic[k]] * c.inverse_std[k];
    slope[k] = through[statistics + c.statistic[k]] * c.inverse_std[k] * c.inverse_std[k];
  }
  for (int row = p.first_row; row < t.rows; row += p.row_step) {
    Window window(x, n, t, p, row);
    Pack upstream = dy[p.at(row, t.rows)], result[CELLS];
    EACH {
      Winner winner(window, c, k, n.relu);
      Real direct = winner.cut ? 0 : Real(upstream.v[k]) * c.gain[k];
#pragma unroll
      for (int j = 0; j < CELLS; j++) {
        Real indirect = through ? offset[k] + c.centered(window.cells[j].v[k], k) * slope[k] : 0;
        result[j].v[k] = (j == winner.cell ? direct : 0) - indirect;
      }
    }
#pragma unroll
    for (int j = 0; j < CELLS; j++) dx[window.at[j]] = result[j];
  }
}
