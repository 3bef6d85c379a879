# Sourced by the other scripts: makes .venv, installs the checkout in it, and activates it.
# Usage: source scripts/environment.sh [EXTRAS]
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Runs a command that may take minutes, and shows that it is alive.
step() {
  printf '%s ' "$1" >&2
  "${@:2}" &
  local job=$! seconds=0
  trap "kill $job; exit 130" INT TERM
  while kill -0 "$job" 2>/dev/null; do
    sleep 1
    ((++seconds % 10)) || printf '%ss ' "$seconds" >&2
  done
  trap - INT TERM
  echo >&2
  wait "$job"
}

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
step "Installing torch (several GB, the first time)..." \
  pip install --quiet --no-compile "setuptools>=77" ninja numpy "torch>=2.11,<2.17"

# With no GPU, the CUDA kernels would take minutes to build and could not run.
if [ -z "${TORCH_CUDA_ARCH_LIST:-}" ] && ! python -c "import torch; exit(not torch.cuda.device_count())"; then
  echo "No GPU is visible, so the cuda backend is left out. Set TORCH_CUDA_ARCH_LIST to build it." >&2
  export REDUX_BUILD_CUDA=0
fi

# The kernels are built again only when something changes.
wanted=$({
  echo "${TORCH_CUDA_ARCH_LIST:-} ${REDUX_BUILD_CUDA:-} $(command -v nvcc || true)"
  pip show torch | grep ^Version
  find setup.py pyproject.toml csrc -type f | sort | xargs cat
} | cksum)
if [ "$(cat .venv/built 2>/dev/null)" != "$wanted" ] || [ ! -e torch_reduce_ops/_backends/left_out.json ]; then
  rm -f .venv/built
  step "Building the kernels (on two cores: under three minutes, and about five more for each GPU architecture)..." \
    pip install --quiet --no-build-isolation --editable .
  echo "$wanted" >.venv/built
fi
# The package is installed by now, so this adds only what the extras need. They may not replace torch.
[ -z "${1:-}" ] || step "Installing the extras $1..." \
  pip install --quiet --no-compile "torch_reduce_ops[$1]" "$(pip freeze | grep ^torch==)"
