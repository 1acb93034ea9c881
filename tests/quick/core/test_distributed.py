import contextlib
import json
import socket
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from undeterred import core
from undeterred.errors import InvalidExperimentException, RankLost


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def rank_of(size, rank, **options):
    return core.DistributedContext(
        rank=rank,
        size=size,
        local_rank=rank,
        local_size=size,
        cross_rank=0,
        cross_size=1,
        **options,
    )


def collectives(ranks):
    names = ["gather", "allgather", "broadcast"]
    return [getattr(ranks, name + end)(ranks.rank) for end in ("", "_local") for name in names]


@pytest.mark.parametrize("force_tcp", [False, True])
def test_collectives_on_one_machine(on_ranks, port, force_tcp):
    results = on_ranks(3, collectives, force_tcp=force_tcp, pub_port=port - 1, port_offset=1)
    assert results == [[[0, 1, 2], [0, 1, 2], 0] * 2, *[[None, [0, 1, 2], 0] * 2] * 2]


def test_local_collectives_stay_on_their_machine(on_ranks, port):
    everyone = [0, 1, 2, 3]
    assert on_ranks(4, collectives, nodes=2, chief_ip="127.0.0.1", pub_port=port) == [
        [everyone, everyone, 0, [0, 1], [0, 1], 0],
        [None, everyone, 0, None, [0, 1], 0],
        [None, everyone, 0, [2, 3], [2, 3], 2],
        [None, everyone, 0, None, [2, 3], 2],
    ]


def test_one_rank_needs_no_peers():
    assert collectives(core.DummyDistributedContext()) == [[0], [0], 0] * 2


def test_an_object_larger_than_a_socket_holds(on_ranks):
    sizes = on_ranks(3, lambda ranks: [len(part) for part in ranks.allgather(bytes(2**23))])
    assert sizes == [[2**23] * 3] * 3


def test_the_same_ranks_can_form_group_after_group(on_ranks):
    def regroup(ranks):
        for _ in range(200):
            with contextlib.closing(rank_of(2, ranks.rank)) as again:
                again.gather(None)

    assert on_ranks(2, regroup) == [None, None]


def test_a_temporary_folder_too_deep_for_a_socket(on_ranks, tmp_path, monkeypatch):
    deep = tmp_path / ("d" * 120)
    deep.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    assert on_ranks(2, lambda ranks: ranks.allgather(ranks.rank)) == [[0, 1], [0, 1]]


def test_a_rank_that_leaves_is_noticed(on_ranks):
    results = on_ranks(3, lambda ranks: ranks.rank == 2 or ranks.allgather(None))
    assert [type(result) for result in results] == [RankLost, RankLost, bool]


def test_ranks_that_share_a_number_are_refused(on_ranks):
    with ThreadPoolExecutor() as pool:
        errors = [f.exception() for f in [pool.submit(rank_of, 3, rank) for rank in (0, 1, 1)]]
    assert "joined as rank 1 of 3" in str(errors[0])
    assert [type(error) for error in errors[1:]] == [RankLost, RankLost]


def test_callers_without_the_secret_do_not_keep_the_ranks_apart(
    on_ranks, port, monkeypatch, script
):
    monkeypatch.setenv("UNDETERRED_RANK_SECRET", "right")
    monkeypatch.setattr("undeterred.runtime.collectives._HANDSHAKE_SECONDS", 1)
    with ThreadPoolExecutor() as pool, socket.socket() as silent:
        chief = pool.submit(rank_of, 2, 0, force_tcp=True, pub_port=port)
        wait_until(lambda: silent.connect_ex(("127.0.0.1", port)) == 0)
        stranger = script(f"""
            import os
            from undeterred.core import DistributedContext
            os.environ["UNDETERRED_RANK_SECRET"] = "wrong"
            DistributedContext(rank=1, size=2, local_rank=1, local_size=2, cross_rank=0,
                               cross_size=1, force_tcp=True, pub_port={port})
        """)
        worker = rank_of(2, 1, force_tcp=True, pub_port=port)
    assert "The chief holds another secret" in stranger.stderr
    worker.gather("genuine")
    assert chief.result().gather("chief") == ["chief", "genuine"]
    worker.close()
    chief.result().close()


def test_impossible_places_are_refused():
    with pytest.raises(ValueError, match="below its size"):
        rank_of(2, 2)
    with pytest.raises(ValueError, match="chief_ip is needed"):
        core.DistributedContext(
            rank=0, size=2, local_rank=0, local_size=1, cross_rank=0, cross_size=2
        )


def test_no_launcher_is_a_key_error_that_explains_itself(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(KeyError, match=r"^The variable 'WORLD_SIZE' is not set") as caught:
        core.DistributedContext.from_torch_distributed()
    assert isinstance(caught.value, InvalidExperimentException)


def test_horovod_and_tensorflow_factories_with_stand_ins(monkeypatch):
    places = {"rank": 0, "size": 1, "local_rank": 0, "local_size": 1}
    places |= {"cross_rank": 0, "cross_size": 1}
    hvd = types.SimpleNamespace(**{name: value.__int__ for name, value in places.items()})
    assert places.items() <= vars(core.DistributedContext.from_horovod(hvd)).items()

    distribute = types.SimpleNamespace(MirroredStrategy=list, MultiWorkerMirroredStrategy=dict)
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(distribute=distribute))
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert core.DistributedContext.from_tf_config()[1] == []
    cluster = {"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    assert core.DistributedContext.from_tf_config()[1] == {}


def test_the_core_api_loads_no_framework(script):
    result = script("""
        import sys
        import undeterred
        with undeterred.core.init() as context:
            context.train.report_training_metrics(1, context.distributed.broadcast({"a": 1}))
        print("torch" in sys.modules)
    """)
    assert result.stdout == "False\n", result.stderr
