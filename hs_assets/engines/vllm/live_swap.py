"""Lets a running `vllm serve` follow the folder that `hs-assets release --out` keeps."""

CURRENT_LINK = ".current"  # in that folder, to the copy that is in force
RELEASE_FILE = "release.json"
