#!/usr/bin/env bash
# Every check that needs an NVIDIA GPU, from a source tree: bash benchmarks/check_gpu.sh
# Arguments go to benchmarks.device. A step that fails does not stop the later ones.
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} XLA_PYTHON_CLIENT_PREALLOCATE=false
status=0
run_tests=(python3 -m pytest -q -m "not study")

"${run_tests[@]}" -n 12 tests/engine tests/kernel || status=1
for tool in memcheck racecheck synccheck; do
  # With the platform allocator each array is its own allocation, so memcheck sees its bounds.
  XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool $tool --error-exitcode 1 \
    --report-api-errors no --kernel-name kne=fit \
    "${run_tests[@]}" tests/kernel/test_cuda.py -k runs_on_the_gpu &
  sanitizers+=($!)
done
for process in "${sanitizers[@]}"; do wait "$process" || status=1; done
python3 -m benchmarks.device "$@" || status=1
exit $status
