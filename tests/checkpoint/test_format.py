import json
from pathlib import Path

import pytest
import torch

from megadiff.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Piece, checkpoint_path
from megadiff.checkpoint.reader import Checkpoint
from megadiff.checkpoint.writer import commit, write_share, write_weights
from megadiff.config.schema import Config
from megadiff.errors import UserError

ARCHITECTURE = Config().architecture(vocab_size=11, eot_id=10)
WHOLE = torch.arange(35.0).view(5, 7)


def write(path, *pieces_by_rank):
    shares = [write_share(path, rank, pieces) for rank, pieces in enumerate(pieces_by_rank)]
    commit(path, shares, ARCHITECTURE, None, step=3, config={}, progress={"tokens": 9})
    return Checkpoint.open(path)


def piece(dim, start, stop, kind="model"):
    return Piece(kind, "w", (5, 7), dim, start, WHOLE.narrow(dim, start, stop - start).contiguous())


@pytest.mark.parametrize("cut", [0, 1])
def test_every_slice_reads_back_whatever_the_cut(tmp_path, cut):
    last = WHOLE.shape[cut]
    saved = write(tmp_path / "c", [piece(cut, 3, last), piece(cut, 0, 1)], [], [piece(cut, 1, 3)])
    assert (saved.step, saved.progress, saved.architecture) == (3, {"tokens": 9}, ARCHITECTURE)
    assert saved.shapes("model") == {"w": (5, 7)}
    for dim, size in enumerate(WHOLE.shape):
        for start in range(size + 1):
            for stop in range(start, size + 1):
                expected = WHOLE.narrow(dim, start, stop - start)
                assert torch.equal(saved.read("model", "w", dim, start, stop), expected)


def test_scalars_and_dtypes_survive(tmp_path):
    weights = {"scalar": torch.tensor(2.5), "half": WHOLE.bfloat16()}
    saved = Checkpoint.open(write_weights(tmp_path / "c", weights, ARCHITECTURE))
    for name, tensor in weights.items():
        torch.testing.assert_close(saved.read("model", name), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("second", [(3, 5), (1, 5), (2, 4)])
def test_pieces_with_a_gap_or_an_overlap_are_never_committed(tmp_path, second):
    with pytest.raises(ValueError, match="do not tile"):
        write(tmp_path / "c", [piece(0, 0, 2)], [piece(0, *second)])
    assert not (tmp_path / "c").exists()


def test_a_run_folder_opens_its_newest_finished_checkpoint(tmp_path):
    with pytest.raises(UserError, match="no checkpoint in"):
        Checkpoint.open(tmp_path)
    for step in (9, 10):
        write_weights(checkpoint_path(tmp_path, step), {"w": WHOLE}, ARCHITECTURE, step=step)
    write_share(checkpoint_path(tmp_path, 11), 0, [piece(0, 0, 5)])
    assert Checkpoint.open(tmp_path).step == 10


@pytest.mark.parametrize("name", ["model-00000.safetensors", MANIFEST])
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_damage_is_named(tmp_path, name, harm):
    file = write(tmp_path / "c", [piece(0, 0, 5)]).path / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= harm == "flip"
    file.write_bytes(data[:-9] if harm == "truncate" else data)
    if harm == "delete":
        file.unlink()
    with pytest.raises(DamagedCheckpoint, match=name):
        Checkpoint.open(tmp_path / "c").verify()


def test_weights_verify_and_read_without_the_optimizer_state(tmp_path):
    saved = write(tmp_path / "c", [piece(0, 0, 5), piece(0, 0, 5, "exp_avg")])
    (saved.path / "exp_avg-00000.safetensors").unlink()
    saved.verify(["model"])
    assert torch.equal(saved.read("model", "w"), WHOLE)


def test_a_checkpoint_written_as_format_1_still_opens():
    saved = Checkpoint.open(Path(__file__).with_name("format_1"))
    saved.verify()
    assert saved.architecture.vocab_size == 11 and torch.equal(saved.read("model", "w"), WHOLE)


def test_a_newer_format_is_refused_and_not_called_damaged(tmp_path):
    manifest = write(tmp_path / "c", [piece(0, 0, 5)]).path / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="upgrade megadiff") as refusal:
        Checkpoint.open(tmp_path / "c")
    assert not isinstance(refusal.value, DamagedCheckpoint)


def test_all_files_have_the_permissions_of_ordinary_ones(tmp_path):
    saved = write(tmp_path / "c", [piece(0, 0, 5)])
    assert len({file.stat().st_mode for file in saved.path.iterdir()}) == 1
