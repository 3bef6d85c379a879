# Sourced by the other scripts: makes .venv, installs the checkout in it, and activates it.
# Usage: source scripts/environment.sh [EXTRAS]
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
pip install --quiet "setuptools>=77" ninja numpy "torch>=2.11,<2.15"

# The kernels take minutes to compile, so they are built again only when something changes.
wanted=$({
  echo "${TORCH_CUDA_ARCH_LIST:-} ${REDUX_BUILD_CUDA:-} $(command -v nvcc || true)"
  pip show torch | grep ^Version
  find setup.py pyproject.toml csrc -type f | sort | xargs cat
} | cksum)
if [ "$(cat .venv/built 2>/dev/null)" != "$wanted" ] || [ ! -e torch_reduce_ops/_backends/left_out.json ]; then
  echo "Building torch_reduce_ops. With nvcc, this takes a few minutes." >&2
  rm -f .venv/built
  pip install --quiet --no-build-isolation --editable .
  echo "$wanted" >.venv/built
fi
# The package is installed by now, so this adds only what the extras need.
[ -z "${1:-}" ] || pip install --quiet "torch_reduce_ops[$1]"
