import os

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run two at a time, and start processes of their own
