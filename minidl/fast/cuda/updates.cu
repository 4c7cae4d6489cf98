// In-place updates: optimizers, loss scaling and running statistics. T is float or double.

constexpr int TENSORS = 80, PER_BLOCK = 1024, NORMS = 60;  // updates.py has the same numbers

// Many parameters for one launch. It is passed by value, so that a graph records it, and must stay under 4 KiB.
struct Table {
  unsigned size[TENSORS], end_block[TENSORS];
  T *grad[TENSORS], *weight[TENSORS], *mean[TENSORS], *square[TENSORS];
  float* step[TENSORS];
};

// One block's elements of one tensor.
struct Slice {
  int tensor, first, end;

  __device__ Slice(const Table& table) {
    for (tensor = 0; table.end_block[tensor] <= blockIdx.x;) tensor++;
    int start = (blockIdx.x - (tensor ? table.end_block[tensor - 1] : 0)) * PER_BLOCK;
    first = start + threadIdx.x;
    end = min(start + PER_BLOCK, int(table.size[tensor]));
  }
};

// A number that a schedule may change between the replays of a graph.
struct Setting {
  const double* live;
  double fixed;

  __device__ double value() const { return live ? *live : fixed; }
};

// A thread for each tensor. It has a launch of its own, since every block of a tensor reads the count.
KERNEL count_steps(Table table, const bool* skip) {
  if (!(skip && *skip)) *table.step[threadIdx.x] += 1;
}

KERNEL adam(Table table, Setting rate, Setting beta1, Setting beta2, double eps, double decay, int decoupled,
            int eps_first, const bool* skip) {
  if (skip && *skip) return;
  Slice slice(table);
  T lr = rate.value(), rate1 = 1 - beta1.value(), rate2 = 1 - beta2.value(), t = *table.step[slice.tensor];
  T mean_bias = -expm1(t * log1p(-rate1));  // 1 - beta^t, without cancellation
  T root_bias = sqrt(-expm1(t * log1p(-rate2)));
  T step_size = lr * root_bias / mean_bias, floor = eps_first ? T(eps) : T(eps) * root_bias;
  T kept = decoupled ? 1 - rate.value() * decay : 1, pull = decoupled ? 0 : decay;
  T *weight = table.weight[slice.tensor], *mean = table.mean[slice.tensor], *square = table.square[slice.tensor];
  for (int i = slice.first; i < slice.end; i += blockDim.x) {
    T w = weight[i], g = table.grad[slice.tensor][i], m = mean[i], v = square[i];
    if (pull) g += pull * w;
    mean[i] = m += rate1 * (g - m);
    square[i] = v += rate2 * (g * g - v);
    weight[i] = w * kept - step_size * m / (sqrt(v) + floor);
  }
}

// `mean` holds the velocities, or null without momentum.
KERNEL sgd(Table table, Setting rate, Setting inertia, double decay, int nesterov, const bool* skip) {
  if (skip && *skip) return;
  Slice slice(table);
  T lr = rate.value(), momentum = inertia.value(), pull = decay;
  T *weight = table.weight[slice.tensor], *velocity = table.mean[slice.tensor];
  for (int i = slice.first; i < slice.end; i += blockDim.x) {
    T w = weight[i], g = table.grad[slice.tensor][i];
    if (pull) g += pull * w;
    if (velocity) {
      T moved = velocity[i] = momentum * velocity[i] + g;
      g = nesterov ? g + momentum * moved : moved;
    }
    weight[i] = w - lr * g;
  }
}

// Divides the gradients by `scale`, if given, and sets `overflowed` on meeting inf or NaN.
KERNEL unscale(Table table, const float* scale, bool* overflowed) {
  Slice slice(table);
  T* grad = table.grad[slice.tensor];
  for (int i = slice.first; i < slice.end; i += blockDim.x) {
    T g = grad[i];
    if (scale) grad[i] = g /= *scale;
    if (!isfinite(g)) *overflowed = true;
  }
}

// One thread: what optim/scaler.py does at the end of a step.
KERNEL adjust_scale(const bool* overflowed, T* scale, Index* good_steps, double growth, double backoff,
                    Index interval) {
  Index count = *overflowed ? 0 : *good_steps + 1;
  T grown = *scale * T(growth);
  if (*overflowed) *scale *= T(backoff);
  else if (count >= interval && isfinite(grown)) *scale = grown;
  *good_steps = count >= interval ? 0 : count;
}

struct Running {
  T *running_mean, *running_var;
  Index* batches;  // or null
  const T *mean, *var;
  Index size;
  double momentum, var_scale;  // a negative momentum weighs all batches alike
};
struct Norms { Running each[NORMS]; };

// A block for each norm. A batch with inf or NaN is skipped.
KERNEL update_running(Norms norms) {
  Running r = norms.each[blockIdx.x];
  Index count = r.batches ? *r.batches + 1 : 1;
  float spoiled[1] = {};
  for (int i = threadIdx.x; i < r.size; i += blockDim.x) spoiled[0] += !isfinite(r.mean[i]) || !isfinite(r.var[i]);
  reduce(spoiled);
  if (spoiled[0]) return;
  if (r.batches && threadIdx.x == 0) *r.batches = count;
  T rate = r.momentum < 0 ? 1.0 / count : r.momentum;
  for (int i = threadIdx.x; i < r.size; i += blockDim.x) {
    r.running_mean[i] += rate * (r.mean[i] - r.running_mean[i]);
    r.running_var[i] += rate * (r.var[i] * T(r.var_scale) - r.running_var[i]);
  }
}
