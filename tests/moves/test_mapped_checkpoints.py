"""Models that are moved out of a mapped file."""

import os

import pytest
import safetensors.torch
import torch
from helpers import U, assert_same, data, needs_files_in_place, run_script

from torch_unimem import audit

FORMATS = {
    "torch": (torch.save, lambda path: torch.load(path, mmap=True)),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}


@needs_files_in_place
@pytest.mark.parametrize("written", ["cpu", U])
@pytest.mark.parametrize("kind", FORMATS)
def test_they_move_with_no_copy_and_writes_stay_apart(kind, written, tmp_path):
    save, load = FORMATS[kind]
    save({"w": data(64, 64)}, tmp_path / "file")
    sides = {"cpu": load(tmp_path / "file")["w"]}
    with audit(forbid_copies=True):
        sides[U] = sides["cpu"].to(U)
        assert_same(sides[U] * 2, data(64, 64) * 2)
    sides.pop(written).zero_()
    ((device, other),) = sides.items()
    assert_same(other, data(64, 64), device)


def test_an_open_checkpoint_and_an_array_keep_their_values(tmp_path):
    safetensors.torch.save_file({"w": data(64), "v": data(64)}, tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        file.get_tensor("w").to(U).zero_()
        assert_same(file.get_tensor("w"), data(64), "cpu")
        source = file.get_tensor("v")
        array, moved = source.numpy(), source.to(U)
        array[:] = 0
        assert_same(moved, data(64))


def test_saving_over_their_file_loses_nothing(tmp_path):
    body = f"""
        import safetensors.torch as st
        os.chdir({str(tmp_path)!r})
        os.symlink("file", "link")

        def to_a_handle(state, path):
            with open(path, "wb") as file:
                torch.save(state, file)

        mapped = lambda path: torch.load(path, mmap=True)
        found = []
        for transfer in ("share", "cow"):
            torch.unimem.set_flags(transfer=transfer)
            for save in (torch.save, to_a_handle, st.save_file):
                load = st.load_file if save is st.save_file else mapped
                save({{"w": torch.ones(9000), "b": torch.ones(9000)}}, "file")
                os.chmod("file", 0o640)
                state = {{name: value.to("unimem") for name, value in load("file").items()}}
                state["b"] += 1
                save(state, "file" if save is st.save_file else "link")
                found.append([s[n].sum().item() for s in (state, load("file")) for n in "wb"])
                assert save is st.save_file or os.stat("file").st_mode & 0o777 == 0o640
        torch.save(torch.ones(9000), "file")
        os.link("file", "twin")
        loaded = mapped("file")
        os.chdir("..")
        moved = loaded.to("unimem")
        os.chdir({str(tmp_path)!r})
        for name in ("file", "twin"):
            torch.save(0, name)
        assert moved.sum() == 9000
        print(json.dumps([found, sorted(os.listdir())]))
    """
    assert run_script(body) == [[[9000, 18000] * 2] * 6, ["file", "link", "twin"]]


def test_a_checkpoint_that_was_read_whole_moves_with_no_copy(tmp_path):
    torch.save([data(64), data(64)], tmp_path / "file")
    plain, with_an_array = torch.load(tmp_path / "file")
    array = with_an_array.numpy()
    with audit() as report:
        moved = torch.stack([plain.to(U), with_an_array.to(U)]), with_an_array.to(U)
    array[:] = 0
    assert (report.retags, report.copies) == (1, 2)
    assert_same(moved[0][0], data(64))
    assert_same(moved[1], data(64))


CHANGES = {
    "rewritten": "open(path, 'r+b').write(bytes(os.path.getsize(path)))",
    "emptied": "open(path, 'wb')",
    "truncated": "os.truncate(path, 10)",
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("kind", FORMATS)
def test_another_process_may_change_the_file(kind, change, tmp_path):
    path = str(tmp_path / "file")
    FORMATS[kind][0]({"w": torch.ones(300, 300)}, path)
    other = f"import os; path = {path!r}; {change}"
    sums = run_script(f"""
        import subprocess, safetensors.torch as st
        load = st.load_file if {kind == "safetensors"} else lambda p: torch.load(p, mmap=True)
        moved = load({path!r})["w"].to("unimem")
        sides = moved, load({path!r})["w"].to("unimem").cpu()
        subprocess.run([sys.executable, "-c", {other!r}], check=True)
        print(json.dumps([side.sum().item() for side in sides]))
    """)
    assert sums == [90000] * 2


def test_an_open_that_fails_or_means_another_folder_leaves_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(data(9000), "file")
    before, moved = (tmp_path / "file").read_bytes(), torch.load("file", mmap=True).to(U)
    os.mkdir("out")
    folder, emptying = os.open("out", os.O_RDONLY), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    os.close(os.open("file", emptying, dir_fd=folder))
    os.close(folder)
    with pytest.raises(FileExistsError):
        os.open("file", emptying | os.O_EXCL)
    assert (tmp_path / "file").read_bytes() == before
    assert_same(moved, data(9000))


def test_a_write_to_the_mapping_before_the_move_is_in_the_result(tmp_path):
    torch.save(data(9000), tmp_path / "file")
    assert_same(torch.load(tmp_path / "file", mmap=True).neg_().to(U), -data(9000))
