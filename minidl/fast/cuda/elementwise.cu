// Sums, and the elementwise ops between convolutions.
// CuPy's own lose the channels-last order, and load one value at a time.

// b repeats after `period` packs, as a bias does.
KERNEL add(const Pack* a, const Pack* b, int packs, int period, Pack* y) {
  int i = thread_number();
  if (i >= packs) return;
  Pack left = a[i], right = b[i % period];
  EACH left.v[k] = Real(left.v[k]) + Real(right.v[k]);
  y[i] = left;
}

// `values` where `gate` is positive or NaN, otherwise 0: the ReLU, and its gradient.
KERNEL gated(const Pack* gate, const Pack* values, int packs, Pack* y) {
  int i = thread_number();
  if (i >= packs) return;
  Pack open = gate[i], result = values[i];
  EACH if (Real(open.v[k]) <= 0) result.v[k] = Real(0);
  y[i] = result;
}

// (outer, rows, channels) -> (outer, chunks, channels)
KERNEL sum_rows(const Pack* x, Tiling t, Pack* y) {
  Place p(t);
  Real sums[V] = {};
#pragma unroll 4
  for (int row = p.first_row; row < t.rows; row += p.row_step) {
    Pack values = x[p.at(row, t.rows)];
    EACH sums[k] += Real(values.v[k]);
  }
  reduce(sums, t.columns);
  Pack result;
  EACH result.v[k] = sums[k];
  if (p.writes_sums) y[p.at(p.chunk, t.chunks)] = result;
}

// SplitMix64, as in backend/random.py. The key is `*live_key` if that is given.
KERNEL uniform(const unsigned long long* live_key, unsigned long long key, int size, Real* y) {
  int i = thread_number();
  if (i >= size) return;
  unsigned long long bits = (live_key ? *live_key : key) + (i + 1ull) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  constexpr int DIGITS = sizeof(Real) == 8 ? 53 : 24;
  y[i] = Real((bits ^ bits >> 31) >> (64 - DIGITS)) / Real(1ull << DIGITS);
}
