import json
import uuid

import pytest

from undeterred import client, core
from undeterred.errors import CheckpointNotFound, InvalidExperimentException, StorageError


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != "metadata.json")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def listed():
    return client.get_trial(1).list_checkpoints()


@pytest.fixture
def together(on_ranks):
    """Call a function with each rank's `CheckpointContext` and number."""

    def run(size, function):
        def train(ranks):
            with core.init(distributed=ranks) as context:
                return function(context.checkpoint, ranks.rank)

        return on_ranks(size, train)

    return run


def test_a_checkpoint_is_listed_once_its_block_ends(context):
    metadata = {"steps_completed": 5}
    with context.checkpoint.store_path(metadata) as (path, storage_id):
        fill(path, {"sub/weights": "w"})
        metadata["late"] = True
        assert listed() == []
    assert [(c.uuid, c.metadata) for c in listed()] == [(storage_id, metadata)]
    with context.checkpoint.restore_path(storage_id) as restored:
        assert contents(restored) == {"sub/weights": "w"}
        assert json.loads((restored / "metadata.json").read_text()) == metadata


def test_a_file_name_that_is_not_utf8_is_named_and_nothing_is_kept(context, tmp_path):
    source = fill(tmp_path / "source", {"sub/caf\udce9": "w"})
    with pytest.raises(StorageError, match=r"sub/caf.udce9.*not UTF-8"):
        context.checkpoint.upload(source)
    with pytest.raises(StorageError, match="not UTF-8"), context.checkpoint.store_path() as made:
        fill(made[0], {"\udcff/weights": "w"})
    assert listed() == [] and not any(made[0].parent.iterdir())


def test_a_failed_block_leaves_nothing(context):
    with pytest.raises(ZeroDivisionError), context.checkpoint.store_path() as (path, storage_id):
        fill(path, {"half": "w"})
        raise ZeroDivisionError
    assert listed() == [] and not path.exists()
    with pytest.raises(CheckpointNotFound):
        context.checkpoint.get_metadata(storage_id)


def test_selectors_see_relative_paths(context, tmp_path):
    source = fill(tmp_path / "source", {"a": "1", "sub/b": "2", "sub/c": "3"})
    storage_id = context.checkpoint.upload(source, selector=lambda name: name != "sub/c")
    assert not (source / "metadata.json").exists()
    context.checkpoint.download(storage_id, tmp_path / "all")
    context.checkpoint.download(storage_id, tmp_path / "some", selector=lambda n: n == "sub/b")
    assert contents(tmp_path / "all") == {"a": "1", "sub/b": "2"}
    assert contents(tmp_path / "some") == {"sub/b": "2"}
    with context.checkpoint.restore_path(storage_id, selector=lambda name: name == "a") as path:
        assert contents(path) == {"a": "1"}
    assert not path.exists()


def test_an_upload_needs_a_folder(context, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        context.checkpoint.upload(tmp_path / "absent")
    for shard in (False, True):
        with pytest.raises(RuntimeError, match="ckpt_dir can be None only"):
            context.checkpoint.upload(None, shard=shard)
    assert listed() == []


def test_metadata_includes_later_edits(context, tmp_path):
    storage_id = context.checkpoint.upload(fill(tmp_path / "s", {"a": "1"}), {"epoch": 1})
    client.get_checkpoint(storage_id).add_metadata({"approved": True})
    assert context.checkpoint.get_metadata(storage_id) == {"epoch": 1, "approved": True}


def test_a_deleted_checkpoint_is_gone(context):
    with context.checkpoint.store_path() as (path, storage_id):
        fill(path, {"a": "1"})
    context.checkpoint.delete(storage_id)
    assert listed() == [] and not path.exists()
    with (
        pytest.raises(CheckpointNotFound, match="deleted"),
        context.checkpoint.restore_path(storage_id),
    ):
        pass


@pytest.mark.parametrize(
    "form",
    [
        lambda folder: folder,
        lambda folder: str(folder),
        lambda folder: folder.as_uri(),
        lambda folder: {"type": "directory", "container_path": str(folder)},
        lambda folder: {"type": "shared_fs", "host_path": folder.parent, "storage_path": "kept"},
    ],
    ids=["path", "text", "url", "directory", "shared_fs"],
)
def test_checkpoints_go_to_the_storage_that_is_given(form, tmp_path):
    with core.init(checkpoint_storage=form(tmp_path / "kept")) as context:
        storage_id = context.checkpoint.upload(fill(tmp_path / "source", {"a": "1"}))
    assert contents(tmp_path / "kept") == {f"{storage_id}/a": "1"}
    listed()[0].download(tmp_path / "back")
    assert contents(tmp_path / "back") == {"a": "1"}


@pytest.mark.parametrize("storage", ["hdfs://cluster/prefix", {"type": "hdfs"}])
def test_unknown_storage_is_refused_before_a_trial_is_made(storage):
    with pytest.raises(InvalidExperimentException, match=r"hdfs\S* is not supported"):
        core.init(checkpoint_storage=storage)
    assert client.list_experiments() == []


def test_a_checkpoint_of_another_store_is_found_in_the_storage_folder(tmp_path):
    storage_id = str(uuid.uuid4())
    fill(tmp_path / "kept" / storage_id, {"a": "1", "metadata.json": '{"steps_completed": 2}'})
    with core.init(checkpoint_storage=tmp_path / "kept") as context:
        assert context.checkpoint.get_metadata(storage_id) == {"steps_completed": 2}
        with context.checkpoint.restore_path(storage_id) as path:
            assert contents(path) == {"a": "1"}


def test_a_checkpoint_shows_the_metrics_of_trials_that_used_it(tmp_path):
    with core.init() as training:
        checkpoint = client.get_checkpoint(
            training.checkpoint.upload(fill(tmp_path / "s", {"a": ""}))
        )
    with core.init() as inference:
        inference.experimental.report_task_using_checkpoint(checkpoint)
        inference.train.report_metrics("inference", 1, {"f1": 0.5})
    assert [(m.trial_id, m.metrics) for m in checkpoint.get_metrics()] == [(2, {"f1": 0.5})]


def test_only_the_chief_saves_without_shards(together, tmp_path):
    source = fill(tmp_path / "source", {"a": "1"})
    storage_id, error = together(2, lambda checkpoint, _: checkpoint.upload(source))
    assert "Rank 1 cannot save" in str(error)
    assert [c.uuid for c in listed()] == [storage_id]


def test_shards_written_in_place_merge(together):
    def save(checkpoint, rank):
        metadata = {"steps_completed": 1, "ranks": {str(rank): rank}}
        with checkpoint.store_path(metadata, shard=True) as (path, storage_id):
            fill(path, {f"shards/{rank}": str(rank)})
        with checkpoint.restore_path(storage_id) as path:
            return storage_id, contents(path), checkpoint.get_metadata(storage_id)

    results = together(3, save)
    (saved,) = listed()
    files = {"shards/0": "0", "shards/1": "1", "shards/2": "2"}
    metadata = {"steps_completed": 1, "ranks": {"0": 0, "1": 1, "2": 2}}
    assert results == [(saved.uuid, files, metadata)] * 3


def test_uploaded_shards_merge_and_a_rank_may_have_none(together, tmp_path):
    def save(checkpoint, rank):
        own = fill(tmp_path / str(rank), {f"sub/{rank}": "own", "config": "same"})
        return checkpoint.upload(own if rank else None, {f"from{rank}": 1}, shard=True)

    results = together(3, save)
    (saved,) = listed()
    assert results == [saved.uuid] * 3
    assert saved.metadata == {"from0": 1, "from1": 1, "from2": 1}
    saved.download(tmp_path / "back")
    assert contents(tmp_path / "back") == {"sub/1": "own", "sub/2": "own", "config": "same"}


@pytest.mark.parametrize(
    ("files", "metadata", "message"),
    [
        ([{"w": "0"}, {"w": "1"}], [{}, {}], "the file 'w'"),
        ([{"w/a": "0"}, {"w": "1"}], [{}, {}], "whether 'w' is a file or a folder"),
        ([{"a": "0"}, {"b": "1"}], [{"n": {"k": 0}}, {"n": {"k": 1}}], "metadata 'n' 'k'"),
    ],
)
def test_conflicting_shards_raise_on_every_rank(together, tmp_path, home, files, metadata, message):
    def save(checkpoint, rank):
        checkpoint.upload(fill(tmp_path / str(rank), files[rank]), metadata[rank], shard=True)

    for error in together(2, save):
        assert isinstance(error, RuntimeError) and f"Ranks disagree on {message}" in str(error)
    assert listed() == [] and not list(home.glob("checkpoints/*"))


def test_a_rank_that_fails_while_writing_leaves_no_checkpoint_and_is_the_error_shown(
    together, home
):
    def save(checkpoint, rank):
        with checkpoint.store_path(shard=True) as (path, _):
            fill(path, {str(rank): "w"})
            if rank == 1:
                raise OSError("bad shard")

    chief, worker = together(2, save)
    assert "Another rank exited" in str(chief) and str(worker) == "bad shard"
    assert listed() == [] and not list(home.glob("checkpoints/*"))
    assert client.get_trial(1).error.endswith("OSError: bad shard")


def test_a_shared_download_holds_what_any_rank_selects(together, tmp_path):
    source = fill(tmp_path / "source", {"0": "a", "1": "b", "neither": "c"})

    def load(checkpoint, rank):
        storage_id = checkpoint.upload(source, shard=True)
        checkpoint.download(storage_id, tmp_path / "shared", selector=str(rank).__eq__)
        shared = contents(tmp_path / "shared")
        if rank == 1:
            alone = core.DownloadMode.NoSharedDownload
            checkpoint.download(storage_id, tmp_path / "own", alone, selector="1".__eq__)
        return shared

    assert together(2, load) == [{"0": "a", "1": "b"}] * 2
    assert contents(tmp_path / "own") == {"1": "b"}
