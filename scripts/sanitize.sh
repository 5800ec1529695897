#!/usr/bin/env bash
# Builds the transport's C core with the address and the thread sanitizer, and runs the soak on each build.
# Usage: scripts/sanitize.sh [PYTHON [CALLS]]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-.venv/bin/python}
calls=${2:-3000}
include=$("$python" -c "import sysconfig; print(sysconfig.get_paths()['include'])")
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r src/shardwise "$copy"
export PYTHONPATH=$copy OMP_NUM_THREADS=1 SHARDWISE_SINGLE_COPY=1

build() {
    echo "== -fsanitize=$1"
    gcc -shared -fPIC -std=c11 -O1 -g -Wall -Werror -DPy_LIMITED_API=0x030B0000 -I"$include" \
        -fsanitize="$1" -fno-sanitize-recover=all src/shardwise/transport/shm/csrc/*.c \
        -o "$copy/shardwise/transport/_shm.abi3.so"
    "$python" -c "from importlib.util import find_spec; assert find_spec('shardwise').origin.startswith('$copy')"
}

# GCC's sanitizers cannot place their shadow memory among the randomised addresses of recent kernels, hence setarch.
under() {
    local preload
    preload="$(gcc -print-file-name="$1") $(gcc -print-file-name=libstdc++.so.6)"
    timeout -s KILL 1800 setarch -R env LD_PRELOAD="$preload" "$python" "${@:2}"
}

build address,undefined
export ASAN_OPTIONS=detect_leaks=0 # Python and PyTorch never free all they hold; the plain soak watches for leaks
under libasan.so scripts/soak.py --calls "$calls" --ranks 3 --values-only
under libasan.so -m pytest -q -p no:cacheprovider tests/transport/test_{shm,backend,diagnosis}.py \
    -k "kernel or lists or asynchrony or ctrl_c"

build thread
export TSAN_OPTIONS=halt_on_error=1
under libtsan.so scripts/soak.py --calls "$calls" --ranks 3 --values-only --threads
echo "The sanitizers found nothing."
