#!/usr/bin/env bash
# All that needs a GPU: the tests, compute-sanitizer, MNIST, the benchmark and the speed run. It ends with a summary.
# Needs minidl with the extra dev, and CuPy. The comparisons need a CUDA build of PyTorch.
#   STAGES="tests benchmark"   runs only those, out of: tests sanitizer mnist benchmark speedrun
#   LIMIT=1800                 the seconds that each command may take
#   WORKERS=4                  test processes; by default one for each core, up to 8
#   MNIST=PATH CIFAR10=PATH    data that is there already, instead of a download
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python} limit=${LIMIT:-1800} cores=$(nproc)
stages=${STAGES:-tests sanitizer mnist benchmark speedrun}
for stage in $stages; do
  [[ $stage =~ ^(tests|sanitizer|mnist|benchmark|speedrun)$ ]] || { echo "STAGES has no stage $stage" >&2; exit 2; }
done
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
summary=$runs/summary failed=0

"$python" -c '
import importlib.util, minidl
print("minidl:", minidl.__version__)
print(*(f"{name}: {fact}" for name, fact in minidl.cuda.describe().items()), sep="\n")
print("PyTorch:", importlib.import_module("torch").__version__ if importlib.util.find_spec("torch") else "none")
raise SystemExit(not minidl.cuda.is_available())' >"$summary" || { cat "$summary"; exit 1; }

check() { # a name, a pattern for the lines of output that the summary keeps, and a command
  echo "== $1"
  local start=$SECONDS verdict
  timeout "$limit" "${@:3}" 2>&1 | tee "$runs/output"
  case ${PIPESTATUS[0]} in
    0) verdict=passed ;;
    124) verdict="timed out; raise LIMIT" failed=1 ;;
    127) verdict="not run, as $3 is not installed" failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  printf '\n%s: %s (%d s)\n' "$1" "$verdict" $((SECONDS - start)) >>"$summary"
  grep -E "$2|^[A-Za-z_.]*Error|error:" "$runs/output" | tail -n 40 >>"$summary"
}

mnist='
import json, pathlib, subprocess, sys
dtype, folder, data = sys.argv[1:]
options = f"train --epochs 1 --device cuda --dtype {dtype}".split()
subprocess.run([sys.executable, "-m", "minidl", *options, "--out", folder, "--data", data], check=True)
accuracy = json.loads(pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["test_accuracy"]
print(f"reached {accuracy:.2%}")
sys.exit(accuracy < 0.985)'

pytest=("$python" -m pytest -q --tb=short -k "gpu and not standin")
counts='^(FAILED|ERROR)|[0-9]+ (passed|failed)'
speedrun=(--preset gpu --data "${CIFAR10:-cifar10}")
for stage in $stages; do
  case $stage in
    tests) check tests "$counts" "${pytest[@]}" -n "${WORKERS:-$((cores < 8 ? cores : 8))}" ;;
    sanitizer)
      check compute-sanitizer "$counts|ERROR SUMMARY" \
        compute-sanitizer --error-exitcode 1 "${pytest[@]}" tests/fast/cuda/test_kernels.py ;;
    mnist)
      for dtype in float32 float16; do
        check "MNIST to 98.5% in $dtype" '^reached' "$python" -c "$mnist" $dtype "$runs/$dtype" "${MNIST:-mnist}"
      done ;;
    benchmark) check benchmark '^\|' "$python" -m benchmarks.gpu ;;
    speedrun)
      check "speed run" 'test accuracy' "$python" examples/cifar10_speedrun.py "${speedrun[@]}"
      check "speed run in PyTorch" 'test accuracy' "$python" -m benchmarks.speedrun "${speedrun[@]}" ;;
  esac
done
echo "== Summary"
cat "$summary"
exit $failed
