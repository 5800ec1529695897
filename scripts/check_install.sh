#!/usr/bin/env bash
# Installs the committed project outside the checkout in every way that a user might, and trains with each install.
# Usage: scripts/check_install.sh [TORCH_VERSION]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv venv
. venv/bin/activate
pip install -q "torch==${1:-2.13.0}" build
git clone -q "$checkout" source
python -m build --outdir dist source >/dev/null

# Trains with what is installed, and checks which transport carried the job.
trains_over() {
    timeout -s KILL 300 shardwise train --steps 2 >log 2>&1 || { cat log; exit 1; }
    grep -qi "$1" log || { cat log; exit 1; }
    echo "ok: $2"
}
install() {
    pip uninstall -qy shardwise
    pip install -q --no-cache-dir "$1"
}

install dist/*.whl
trains_over "shared memory" "the wheel"
cp source/LICENSE notes.txt
(shardwise train distilbert/distilgpt2 --data notes.txt 2>&1 || true) | grep -F "shardwise[hf]"
install dist/*.tar.gz
trains_over "shared memory" "the sdist"
CC=false install dist/*.tar.gz
trains_over gloo "the sdist without a compiler"
install "git+file://$checkout"
trains_over "shared memory" "git"
install "$(echo dist/*.whl)[hf]"
trains_over "shared memory" "the wheel with hf"
