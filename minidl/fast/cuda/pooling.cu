// Max and average pooling of (samples, height, width, channels). A thread has one pack of one pixel.

struct Axis {
  int length, places, size, stride, padding, dilation;  // `places` is the output's length

  __device__ int source(int place, int tap) const { return place * stride - padding + tap * dilation; }
  __device__ bool has(int position) const { return position >= 0 && position < length; }

  // The range of the places whose window may cover a position.
  __device__ int first_place(int position) const {
    int reach = position + padding - (size - 1) * dilation;
    return reach <= 0 ? 0 : (reach + stride - 1) / stride;
  }
  __device__ int last_place(int position) const { return min((position + padding) / stride, places - 1); }

  // How many cells of an undilated window are no padding.
  __device__ int inside(int place) const { return min(source(place, size), length) - max(source(place, 0), 0); }
};

struct Pooling {
  int samples, packs, count_padding;
  Axis down, across;

  __device__ int divisor(int row, int column) const {
    return count_padding ? down.size * across.size : down.inside(row) * across.inside(column);
  }
};

struct Pixel {
  int sample, row, column, pack;

  __device__ Pixel(int i, int height, int width, int packs)
      : sample(i / packs / width / height), row(i / packs / width % height),
        column(i / packs % width), pack(i % packs) {}
};

// With `winners` the maximum, and each winner's number in its image. Without, the average.
KERNEL forward(const Pack* x, Pooling g, Pack* y, int* winners) {
  int i = thread_number();
  Pixel out(i, g.down.places, g.across.places, g.packs);
  if (out.sample >= g.samples) return;
  Real result[V];
  int winner[V];
  EACH result[k] = winners ? log(Real(0)) : 0, winner[k] = -1;  // padding counts as -inf
  for (int tap_row = 0; tap_row < g.down.size; tap_row++)
    for (int tap_column = 0; tap_column < g.across.size; tap_column++) {
      int row = g.down.source(out.row, tap_row), column = g.across.source(out.column, tap_column);
      if (!g.down.has(row) || !g.across.has(column)) continue;
      int pixel = row * g.across.length + column;
      Pack values = x[(Index(out.sample) * g.down.length * g.across.length + pixel) * g.packs + out.pack];
      EACH {
        Real value = values.v[k];
        if (!winners) result[k] += value;
        else if (winner[k] < 0 || beats(value, result[k])) result[k] = value, winner[k] = pixel;
      }
    }
  Pack pooled;
  EACH pooled.v[k] = winners ? result[k] : result[k] / g.divisor(out.row, out.column);
  y[i] = pooled;
  if (winners) EACH winners[Index(i) * V + k] = winner[k];
}

// Each input pixel gathers from the windows over it, so no two threads write to one place.
KERNEL backward(const Pack* dy, const int* winners, Pooling g, Pack* dx) {
  int i = thread_number();
  Pixel in(i, g.down.length, g.across.length, g.packs);
  if (in.sample >= g.samples) return;
  Real sums[V] = {};
  for (int row = g.down.first_place(in.row); row <= g.down.last_place(in.row); row++)
    for (int column = g.across.first_place(in.column); column <= g.across.last_place(in.column); column++) {
      Index at = ((Index(in.sample) * g.down.places + row) * g.across.places + column) * g.packs + in.pack;
      Pack upstream = dy[at];
      EACH {
        if (!winners) sums[k] += Real(upstream.v[k]) / g.divisor(row, column);
        else if (winners[at * V + k] == in.row * g.across.length + in.column) sums[k] += Real(upstream.v[k]);
      }
    }
  Pack result;
  EACH result.v[k] = sums[k];
  dx[i] = result;
}
