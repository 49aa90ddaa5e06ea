import os

from hs_assets.stages.compile_cache import use_compile_cache


def test_a_shared_cache_is_split_by_gpu_model_and_the_users_own_variables_stand(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3'; echo 'NVIDIA H100 80GB HBM3'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as patch:
        variables = {"HS_ASSETS_COMPILE_CACHE": "/shared", "TRITON_CACHE_DIR": "/mine"}
        patch.setattr(os, "environ", variables | {"PATH": str(tmp_path)})
        use_compile_cache()
        found = [os.environ[name] for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
    assert found == ["/shared/NVIDIA-H100-80GB-HBM3", "/shared/NVIDIA-H100-80GB-HBM3", "/mine"]
