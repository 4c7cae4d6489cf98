// Layer and RMS norm, where each statistic covers one run of neighbouring values: a row of x (rows, width).
// Weight and bias have shape (groups, width), and row i takes those of group i % groups.

struct RowNorm {
  const Real *weight, *bias;  // or null
  Real* kept;                 // (rows, 3): the mean, what rounding took from it, and 1 / std
  double eps, mean_factor, var_factor;  // the factors turn sums into statistics; the first is 0 without centring
  Index rows, width, groups, together, relu;  // a block works on `together` rows
};

// One thread's part of a row.
struct Row {
  int number, first, end, step;
  Index start, channels;  // its first pack in x, and its first value in the weight

  __device__ Row(const RowNorm& n) {
    int together = n.together, packs = int(n.width) / V;
    number = blockIdx.x * together + threadIdx.x % together;
    first = threadIdx.x / together, end = number < n.rows ? packs : 0, step = blockDim.x / together;
    start = Index(number) * packs, channels = number % int(n.groups) * n.width;
  }
};

// One value on its way through the norm.
struct Value {
  Real standard, weight, y;
  bool cut;

  __device__ Value(T x, const Real* kept, const RowNorm& n, Index channel) {
    standard = (Real(x) - kept[0] - kept[1]) * kept[2];
    weight = n.weight ? n.weight[channel] : 1;
    y = T(fma(standard, weight, n.bias ? n.bias[channel] : Real(0)));  // rounded as stored
    cut = n.relu && y <= 0;
  }
};

KERNEL row_forward(const Pack* __restrict__ x, RowNorm n, Real* mean_out, Real* var_out, Pack* __restrict__ y) {
  Row row(n);
  Real mean = 0, mean_factor = n.mean_factor;
  if (mean_factor) {  // a first estimate, around which the squares cannot cancel
    Real pivot = row.end ? Real(x[row.start].v[0]) : 0, sum[1] = {};
    for (int i = row.first; i < row.end; i += row.step) {
      Pack values = x[row.start + i];
      EACH sum[0] += Real(values.v[k]) - pivot;
    }
    reduce(sum, n.together);
    mean = pivot + sum[0] * mean_factor;
  }
  Real sums[2] = {};
  for (int i = row.first; i < row.end; i += row.step) {
    Pack values = x[row.start + i];
    EACH {
      Real offset = Real(values.v[k]) - mean;
      sums[0] += offset;
      sums[1] += offset * offset;
    }
  }
  reduce(sums, n.together);
  Real residue = mean_factor ? sums[0] * mean_factor : 0, spread = mean_factor ? sums[1] - sums[0] * residue : sums[1];
  Real var = (spread < 0 ? 0 : spread) * Real(n.var_factor), kept[3] = {mean, residue, 1 / sqrt(var + Real(n.eps))};
  if (row.end && row.first == 0) {
    for (int j = 0; j < 3; j++) n.kept[3 * Index(row.number) + j] = kept[j];
    mean_out[row.number] = mean + residue;
    var_out[row.number] = var;
  }
  for (int i = row.first; i < row.end; i += row.step) {
    Pack values = x[row.start + i];
    EACH {
      Value value(values.v[k], kept, n, row.channels + i * V + k);
      values.v[k] = value.cut ? 0 : value.y;
    }
    y[row.start + i] = values;
  }
}

// dx = (g - sum(g) mean_factor - xhat sum(g xhat) var_factor) / std, where g is the gradient of xhat.
KERNEL row_input_gradient(const Pack* __restrict__ x, const Pack* __restrict__ dy, RowNorm n, Pack* __restrict__ dx) {
  Row row(n);
  Real kept[3], sums[2] = {};
  for (int j = 0; j < 3; j++) kept[j] = row.end ? n.kept[3 * Index(row.number) + j] : 0;
  for (int i = row.first; i < row.end; i += row.step) {
    Pack values = x[row.start + i], upstream = dy[row.start + i];
    EACH {
      Value value(values.v[k], kept, n, row.channels + i * V + k);
      Real g = value.cut ? 0 : Real(upstream.v[k]) * value.weight;
      sums[0] += g;
      sums[1] += g * value.standard;
    }
  }
  reduce(sums, n.together);
  Real offset = n.mean_factor ? sums[0] * Real(n.mean_factor) : 0, slope = sums[1] * Real(n.var_factor);
  for (int i = row.first; i < row.end; i += row.step) {
    Pack values = x[row.start + i], upstream = dy[row.start + i];
    EACH {
      Value value(values.v[k], kept, n, row.channels + i * V + k);
      Real g = value.cut ? 0 : Real(upstream.v[k]) * value.weight;
      values.v[k] = (g - offset - value.standard * slope) * kept[2];
    }
    dx[row.start + i] = values;
  }
}

// Each block's share of dweight and dbias, in `sums` (2, chunks, channels). The Tiling has a row for all the groups.
KERNEL row_weight_sums(const Pack* x, const Pack* dy, RowNorm n, Tiling t, Real* sums) {
  Place p(t);
  int group = p.pack * V / int(n.width);
  Real products[V] = {}, sum[V] = {};
  for (int row = p.first_row; row < t.rows; row += p.row_step) {
    Pack values = x[p.at(row, t.rows)], upstream = dy[p.at(row, t.rows)];
    EACH {
      Value value(values.v[k], n.kept + 3 * (row * n.groups + group), n, p.pack * V + k);
      Real g = value.cut ? 0 : Real(upstream.v[k]);
      products[k] += g * value.standard;
      sum[k] += g;
    }
  }
  reduce(products, t.columns);
  reduce(sum, t.columns);
  if (p.writes_sums) EACH {
    sums[Index(p.chunk) * t.channels + p.pack * V + k] = products[k];
    sums[Index(t.chunks + p.chunk) * t.channels + p.pack * V + k] = sum[k];
  }
}
