// Cross-entropy of logits (samples, classes). An ignored label adds nothing, and nor does one out of range: inside a
// captured step that is reported only later, and must not be used as an index.

struct Labels {
  const Index* values;
  Index classes, ignored;
  double smoothing;

  __device__ bool counts(int sample) const {
    return values[sample] != ignored && values[sample] >= 0 && values[sample] < classes;
  }
};

// A block for each sample. `saved` gets its largest logit, and log(sum(exp(logits - that))).
KERNEL sample_losses(const T* logits, Labels labels, Real* losses, Real* saved) {
  int sample = blockIdx.x;
  const T* row = logits + sample * labels.classes;
  Real peak[1] = {row[0]}, sums[2] = {};
  for (int c = threadIdx.x; c < labels.classes; c += blockDim.x)
    if (beats(row[c], peak[0])) peak[0] = row[c];
  reduce<true>(peak);
  for (int c = threadIdx.x; c < labels.classes; c += blockDim.x) {
    sums[0] += exp(Real(row[c]) - peak[0]);
    sums[1] += Real(row[c]) - peak[0];
  }
  reduce(sums);
  if (threadIdx.x) return;
  Real log_total = log(sums[0]), loss = 0, smoothing = labels.smoothing;
  if (labels.counts(sample)) {
    loss = log_total - (Real(row[labels.values[sample]]) - peak[0]);
    if (smoothing) loss = (1 - smoothing) * loss + smoothing * (log_total - sums[1] / labels.classes);
  }
  losses[sample] = loss;
  saved[2 * Index(sample)] = peak[0];
  saved[2 * Index(sample) + 1] = log_total;
}

// One block: the sum of the losses over `divisor`, which is 1 or, for a mean, the number of labels that count.
KERNEL total_loss(const Real* losses, Labels labels, int samples, int mean, Real* total, Real* divisor) {
  double sums[2] = {};
  for (int sample = threadIdx.x; sample < samples; sample += blockDim.x) {
    sums[0] += losses[sample];
    sums[1] += labels.counts(sample);
  }
  reduce(sums);
  if (threadIdx.x) return;
  *divisor = mean && sums[1] ? sums[1] : 1;
  *total = sums[0] / *divisor;
}

// (softmax - target) * dy. With a `divisor` dy is one number, otherwise one for each sample.
KERNEL backward(const T* logits, Labels labels, const Real* saved, const Real* dy, const Real* divisor, int size,
                T* dx) {
  int i = thread_number(), classes = labels.classes, sample = i / classes;
  if (i >= size) return;
  Real smoothing = labels.smoothing, factor = !labels.counts(sample) ? 0 : divisor ? *dy / *divisor : dy[sample];
  Real target = smoothing / classes + (i % classes == labels.values[sample] ? 1 - smoothing : 0);
  dx[i] = factor * (exp(Real(logits[i]) - saved[2 * Index(sample)] - saved[2 * Index(sample) + 1]) - target);
}
