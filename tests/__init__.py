import os

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run two at a time, and start processes of their own
for _library in ("ORT", "HF_HUB", "MLFLOW"):
    os.environ[f"{_library}_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
