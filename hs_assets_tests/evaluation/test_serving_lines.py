import shlex

import fsspec

from hs_assets_tests.support.exported_drafts import Exported


def test_the_lines_for_a_draft_in_a_bucket_copy_it_first(target, tmp_path):
    exported = Exported(target, tmp_path, type="dflash")
    bucket = f"memory://{tmp_path.name}/draft"
    fsspec.filesystem("memory").put(exported.folder, bucket, recursive=True)
    exported.folder = bucket
    lines = exported.lines()
    for key, server in (("command", "vllm"), ("sglang_command", "sglang")):
        assert shlex.split(lines[key])[:7] == ["hs-assets", "release", "demo", "--out", "./drafts/demo", "&&", server]
        assert "://" not in lines[key] and lines[key].count("./drafts/demo") == 2
    assert exported.lines(served_from="team/draft")["command"].startswith("vllm serve")
