import json
import sys

import pytest

from tests import compare_cuda


def test_only_a_build_whose_cuda_changed_is_reported(tmp_path, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(
            sys, "argv", ["compare_cuda", *map(str, args), "-k=kernel ", "--count=2", "--jobs=1"]
        )
        compare_cuda.main()

    run("--save", saved := tmp_path / "cuda.json")
    before = json.loads(saved.read_text())
    saved.write_text(json.dumps(before | {"kernel 1": before["kernel 1"] + "\nan older line"}))
    with pytest.raises(SystemExit, match="True"):
        run(saved)
    assert capsys.readouterr().out.endswith("-an older line\n1 of 2 builds differ\n  kernel 1\n")
