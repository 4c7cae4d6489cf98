#!/usr/bin/env bash
# All that needs a GPU: the tests, compute-sanitizer, MNIST and the benchmark. The stages' limits add up to 475 s.
# Needs minidl with the extra dev and cuda12 or cuda13. The comparison needs a CUDA build of PyTorch.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
"$python" -c 'from minidl import cuda; print(cuda.describe()); raise SystemExit(not cuda.is_available())' || exit 1
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
verdicts=() failed=0

stage() { # a name, a limit in seconds, and a command
  echo "== $1"
  timeout "$2" "${@:3}"
  case $? in
    0) verdicts+=("passed     $1") ;;
    124) verdicts+=("timed out  $1") failed=1 ;;
    127) verdicts+=("not run    $1: $3 is not installed") failed=1 ;;
    *) verdicts+=("FAILED     $1") failed=1 ;;
  esac
}

mnist='
import json, pathlib, subprocess, sys
dtype, folder = sys.argv[1:]
options = f"train --data mnist --epochs 1 --device cuda --dtype {dtype} --out".split()
subprocess.run([sys.executable, "-m", "minidl", *options, folder], check=True)
accuracy = json.loads(pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["test_accuracy"]
sys.exit(accuracy < 0.985)'

pytest=("$python" -m pytest -q -k "gpu and not standin")
stage "tests" 120 "${pytest[@]}" -n 8
stage "compute-sanitizer" 50 compute-sanitizer --error-exitcode 1 "${pytest[@]}" tests/backend/cuda/test_kernels.py
stage "MNIST to 98.5% in float32" 35 "$python" -c "$mnist" float32 "$runs/float32"
stage "MNIST to 98.5% in float16" 20 "$python" -c "$mnist" float16 "$runs/float16"
stage "benchmark" 250 "$python" benchmarks/gpu.py
printf '%s\n' "${verdicts[@]}"
exit $failed
