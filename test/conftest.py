import os

# TEST_ON_GPU=1 runs test/gpu on a card. Most other tests are of promises that only a CPU keeps.
if not os.environ.get("TEST_ON_GPU"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # read as they are imported
