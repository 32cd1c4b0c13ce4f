import os

# These are read as the libraries are imported. Threads that spin while they wait would fight the
# other test process for the cores.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}

# TEST_ON_GPU=1 runs test/gpu on a card. Most other tests are of promises that only a CPU keeps.
if not os.environ.get("TEST_ON_GPU"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
