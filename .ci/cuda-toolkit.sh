# Source this to compile the `cuda`, `cudnn` and `nccl` features for an H100 on an x86-64 Linux machine with no GPU.
# The first time, it installs the CUDA 13.0 toolkit from conda-forge with micromamba.
toolkit=${XDG_CACHE_HOME:-$HOME/.cache}/cuda-13.0
if [ ! -x "$toolkit/bin/nvcc" ] || [ ! -e "$toolkit/lib/libcudnn.so" ]; then
  micromamba create --yes --quiet --prefix "$toolkit" --channel conda-forge cuda-version=13.0 \
    cuda-cccl cuda-cudart-dev cuda-driver-dev cuda-nvcc-dev_linux-64 cuda-nvcc-impl cuda-nvcc-tools \
    cuda-nvrtc-dev libcublas-dev libcudnn-dev libcurand-dev nccl
fi
export PATH=$toolkit/bin:$PATH
export CUDA_HOME=$toolkit/targets/x86_64-linux
export CUDA_ROOT=$CUDA_HOME
export CUDA_COMPUTE_CAP=90

# Linking needs only a stub of the driver, cuDNN, NCCL, and the toolkit's own C++ library.
mkdir -p "$toolkit/link"
ln -sf "$CUDA_HOME/lib/stubs/libcuda.so" "$toolkit/link/libcuda.so.1"
ln -sf "$toolkit"/lib/{libcudnn*.so*,libnccl.so*,libstdc++.so.6} "$toolkit/link/"
export LIBRARY_PATH=$CUDA_HOME/lib:$CUDA_HOME/lib/stubs:$toolkit/link
export LD_LIBRARY_PATH=$CUDA_HOME/lib:$toolkit/link${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
